//! A site's identity, and the signing that the core does with it through [`Trust`].
//!
//! A site's signature consists of its certificate, followed by the signature made with its key. Any member of the mesh
//! can therefore verify it without having met the site.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::access::{Holder, Revocation};
use waypost_mcl::trust::{Certified, Claims, Digest, Keyring, Paper, PublicKey, Role, SecretKey, random};
use waypost_mcl::trust::{Cipher, MAX_SIGNATURE, Member, Purpose, Statement, Trust};
use waypost_routing::SiteName;

use crate::cipher::SiteCipher;

/// The most certificates in the cache of verified ones. When the cache is full, each new one evicts another.
const CHECKED_CERTIFICATES: usize = 32_768;

/// The digest that a site signs. It covers the certificate, so that nobody can substitute another for the same key.
fn data_digest(purpose: Purpose, certificate: &[u8], data: &[u8]) -> Digest {
    let purpose = match purpose {
        Purpose::Record => "waypost 1 record",
        Purpose::ParcelHeader => "waypost 1 label",
        Purpose::Stick => "waypost 1 stick",
    };
    Digest::new(purpose, &[certificate, data])
}

/// The site that a certificate is for. Returns `None` for a client's certificate, since clients are not members.
pub fn member(Certified { lineage, role }: Certified) -> Option<Member> {
    let name = lineage.holder.name.clone();

    (!matches!(role, Role::Client(_))).then_some(Member { name, lineage, role: (&role).into() })
}

/// The mesh's root key, which signs the certificates that make sites members.
#[derive(Serialize, Deserialize)]
pub struct MeshKey(pub(crate) SecretKey);

impl MeshKey {
    /// Generates the key of a new mesh.
    pub fn generate() -> Self {
        Self(random().into())
    }

    /// Derives a site's key from its name and generation, so that inviting a name twice gives the same identity.
    pub(crate) fn key_for(&self, name: &SiteName, generation: u64) -> SecretKey {
        self.0
            .derive("waypost 1 site key", &[&generation.to_be_bytes(), name.ascii().as_bytes()].concat())
            .into()
    }

    /// Derives the first key for `name`, and certifies it.
    pub fn enrol(&self, name: SiteName, role: Role) -> Keyring {
        self.certify(name, role, 0)
    }

    fn certify(&self, name: SiteName, role: Role, generation: u64) -> Keyring {
        let key = self.key_for(&name, generation);
        let certificate =
            Claims::Certificate { name, key: key.public(), generation, role }.sign(&self.0, &[]);
        Keyring { mesh: self.0.public(), certificate, key }
    }

    /// Signs the statement that makes the holder of a certificate an admin.
    pub(crate) fn appoint(&self, holder: &Holder) -> Bytes {
        Claims::Revocation(Revocation::appointment(holder)).sign(&self.0, &[])
    }

    pub(crate) fn identity(&self, name: SiteName, role: Role, generation: u64) -> Identity {
        let shared = self.0.derive("waypost 1 shared key", &[]);
        Identity::try_from((self.certify(name, role, generation), shared.into()))
            .expect("the key has just been certified")
    }
}

/// A site's private key, with a certificate that is known to be for that key.
#[derive(Deserialize)]
#[serde(try_from = "(Keyring, SecretKey)")]
pub struct Identity {
    member: Member,
    keys: Keyring,
    /// A secret that all sites of the mesh have, and no client. It hides from strangers whom a stick is for.
    pub(crate) shared: SecretKey,
    /// The key that encrypts the store, if that is an earlier key of the site.
    store_key: Option<SecretKey>,
}

impl Identity {
    /// The site's name and role, from its certificate.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// The public key of the mesh.
    pub fn mesh(&self) -> &PublicKey {
        &self.keys.mesh
    }

    /// Has the store encrypted with the key of an `earlier` identity, if there is one.
    pub(crate) fn with_store_key_of(self, earlier: Option<Self>) -> Self {
        Self { store_key: earlier.map(|earlier| earlier.keys.key), ..self }
    }

    /// The key from which the secrets of the store are derived.
    pub(crate) fn store_key(&self) -> &SecretKey {
        self.store_key.as_ref().unwrap_or(&self.keys.key)
    }

    #[doc(hidden)]
    pub fn keys(&self) -> &Keyring {
        &self.keys
    }
}

impl TryFrom<(Keyring, SecretKey)> for Identity {
    type Error = &'static str;

    fn try_from((keys, shared): (Keyring, SecretKey)) -> Result<Self, Self::Error> {
        let member = keys
            .certified()
            .and_then(member)
            .ok_or("the certificate is not a site's certificate for this key")?;
        Ok(Self { member, keys, shared, store_key: None })
    }
}

impl Serialize for Identity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.keys, &self.shared).serialize(serializer)
    }
}

/// Implements [`Trust`] with real keys.
pub struct Signer {
    identity: Arc<Identity>,
    /// The certificates that have been verified. Without this cache, each signature would cost twice as much to verify.
    checked: BTreeMap<Vec<u8>, Member>,
}

impl Signer {
    /// Makes a signer that signs as `identity`, and trusts the members of its mesh.
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { identity, checked: BTreeMap::new() }
    }
}

impl Trust for Signer {
    fn member(&self) -> &Member {
        self.identity.member()
    }

    fn sign(&self, purpose: Purpose, data: &[u8]) -> Bytes {
        let certificate = &self.identity.keys.certificate[..];
        [certificate, &self.identity.keys.key.sign(&data_digest(purpose, certificate, data))].concat().into()
    }

    fn verify(&mut self, purpose: Purpose, data: &[u8], signature: &[u8]) -> Option<Member> {
        if signature.len() > MAX_SIGNATURE {
            return None;
        }
        let (certificate, signature) = signature.split_last_chunk()?;
        if !self.checked.contains_key(certificate) {
            let signer = Certified::check(self.identity.mesh(), certificate).and_then(member)?;
            if self.checked.len() == CHECKED_CERTIFICATES {
                self.checked.pop_first();
            }
            self.checked.insert(certificate.to_vec(), signer);
        }
        let member = &self.checked[certificate];
        let key = PublicKey::from(member.lineage.holder.key);
        key.has_signed(&data_digest(purpose, certificate, data), signature).then(|| member.clone())
    }

    fn read(&self, paper: &[u8]) -> Option<Statement> {
        Some(match Paper::check(self.identity.mesh(), paper)? {
            Paper::Certificate(certified) => {
                Statement::Certificate(certified.lineage, (&certified.role).into())
            }
            Paper::Revocation(revocation, signers) => Statement::Revocation(revocation, signers),
        })
    }

    fn cipher(&self) -> Rc<dyn Cipher> {
        Rc::new(SiteCipher::new(self.identity.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(mesh: &MeshKey, name: &str, leaf: bool) -> Signer {
        Signer::new(Arc::new(mesh.identity(
            name.parse().unwrap(),
            if leaf { Role::Leaf } else { Role::Site },
            0,
        )))
    }

    #[test]
    fn signature_is_valid_for_one_mesh_purpose_and_text() {
        let mesh = MeshKey::generate();
        let (shop, mut hq) = (signer(&mesh, "shop", true), signer(&mesh, "hq", false));
        let signature = shop.sign(Purpose::ParcelHeader, b"pay 10");

        assert_eq!(hq.verify(Purpose::ParcelHeader, b"pay 10", &signature).as_ref(), Some(shop.member()));
        assert_eq!(hq.verify(Purpose::ParcelHeader, b"pay 99", &signature), None);
        assert_eq!(hq.verify(Purpose::Record, b"pay 10", &signature), None);
        assert_eq!(
            signer(&MeshKey::generate(), "hq", false).verify(Purpose::ParcelHeader, b"pay 10", &signature),
            None
        );
    }

    #[test]
    fn no_byte_of_a_signature_can_be_changed_or_cut() {
        let mut site = signer(&MeshKey::generate(), "shop", false);
        let signature = site.sign(Purpose::Record, b"links");
        for at in 0..signature.len() {
            let mut changed = signature.to_vec();
            changed[at] ^= 1;
            assert_eq!(site.verify(Purpose::Record, b"links", &changed), None, "changed at {at}");
            assert_eq!(site.verify(Purpose::Record, b"links", &signature[..at]), None, "cut at {at}");
        }
    }

    #[test]
    fn signature_by_a_client_is_rejected() {
        let mesh = MeshKey::generate();
        let (till, mut hq) =
            (mesh.enrol("till".parse().unwrap(), Role::Client(None)), signer(&mesh, "hq", false));
        for purpose in [Purpose::ParcelHeader, Purpose::Record] {
            let signature = till.key.sign(&data_digest(purpose, &till.certificate, b"pay"));
            assert_eq!(hq.verify(purpose, b"pay", &[&till.certificate[..], &signature].concat()), None);
        }
        assert!(Identity::try_from((till, random().into())).is_err());
    }

    #[test]
    fn borrowed_certificate_is_rejected() {
        let mesh = MeshKey::generate();
        let (shop, mut hq) = (signer(&mesh, "shop", false), signer(&mesh, "hq", false));
        let borrowed = &hq.identity.keys.certificate[..];
        let forged = shop.identity.keys.key.sign(&data_digest(Purpose::ParcelHeader, borrowed, b"pay"));
        let forged = [borrowed, &forged].concat();
        assert_eq!(hq.verify(Purpose::ParcelHeader, b"pay", &forged), None);
    }
}
