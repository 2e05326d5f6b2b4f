//! A site's identity, and the signing and encryption that the core does with it through [`Trust`].
//!
//! A site's signature consists of its certificate, followed by the signature made with its key. Any member of the mesh
//! can therefore verify it without having met the site.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use waypost_mcl::access::Holder;
use waypost_mcl::trust::{Certified, Claims, Digest, Keyring, Paper, PublicKey, Role, SecretKey, random};
use waypost_mcl::trust::{MAX_SIGNATURE, Member, Purpose, Statement, Trust};
use waypost_routing::SiteName;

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
    let (leaf, relay_only) = (role == Role::Leaf, role == Role::RelayOnly);
    (!matches!(role, Role::Client(_))).then_some(Member { name, lineage, leaf, relay_only })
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
            .derive("waypost 1 site key", &[&generation.to_be_bytes(), name.as_str().as_bytes()].concat())
            .into()
    }

    /// Derives the first key for `name`, and certifies it.
    pub fn enrol(&self, name: SiteName, role: Role) -> Keyring {
        let key = self.key_for(&name, 0);
        let certificate =
            Claims::Certificate { name, key: key.public(), generation: 0, role }.sign(&self.0, &[]);
        Keyring { mesh: self.0.public(), certificate, key }
    }

    pub(crate) fn first_identity(&self, name: SiteName, role: Role) -> Identity {
        let shared = self.0.derive("waypost 1 shared key", &[]);
        Identity::try_from((self.enrol(name, role), shared.into())).expect("the key has just been certified")
    }
}

/// A site's private key, with a certificate that is known to be for that key.
#[derive(Deserialize)]
#[serde(try_from = "(Keyring, SecretKey)")]
pub struct Identity {
    member: Member,
    keys: Keyring,
    /// A secret that all sites of the mesh have, and no client. It lets a site encrypt for one whose key it does not
    /// know.
    pub(crate) shared: SecretKey,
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
        Ok(Self { member, keys, shared })
    }
}

impl Serialize for Identity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.keys, &self.shared).serialize(serializer)
    }
}

/// Implements [`Trust`] with real keys: signs, verifies, encrypts and decrypts for the core.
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

    /// Derives the cipher for one message. Each salt gives a key that is used only once, so the nonce can be fixed.
    ///
    /// The salt is the public half of an ephemeral key. When encrypting for a single reader, `agreed` is the secret
    /// that the ephemeral key and the reader's key agree on.
    fn cipher(&self, salt: &[u8; 32], agreed: Option<[u8; 32]>) -> (LessSafeKey, Nonce) {
        let key =
            self.identity.shared.derive("waypost 1 seal", &[*salt, agreed.unwrap_or_default()].concat());
        let key = UnboundKey::new(&CHACHA20_POLY1305, &key).expect("the key has the right length");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12]))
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
            Paper::Certificate(certified) => Statement::Certificate(certified.lineage),
            Paper::Revocation(revocation, signers) => Statement::Revocation(revocation, signers),
        })
    }

    fn encrypt(&self, reader: Option<&Holder>, data: &[u8]) -> Bytes {
        let (ephemeral, mut sealed) = (SecretKey::from(random()), data.to_vec());
        // If the reader's key is invalid, use a random secret, so that nobody can decrypt the data.
        let agreed = reader.map(|reader| ephemeral.agree(&reader.key.into()).unwrap_or_else(random));
        let (key, nonce) = self.cipher(&ephemeral.public().into(), agreed);
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).expect("a page is not too long");
        [&sealed, ephemeral.public().as_bytes(), &[u8::from(agreed.is_some())]].concat().into()
    }

    fn decrypt(&self, sealed: &[u8]) -> Option<Bytes> {
        let (sealed, [salt @ .., for_one]) = sealed.split_last_chunk::<33>()?;
        let agreed = if *for_one == 0 { None } else { Some(self.identity.keys.key.agree(&(*salt).into())?) };
        let ((key, nonce), mut data) = (self.cipher(salt, agreed), sealed.to_vec());
        let length = key.open_in_place(nonce, Aad::empty(), &mut data).ok()?.len();
        Some(Bytes::from(data).split_to(length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(mesh: &MeshKey, name: &str, leaf: bool) -> Signer {
        Signer::new(Arc::new(
            mesh.first_identity(name.parse().unwrap(), if leaf { Role::Leaf } else { Role::Site }),
        ))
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
    fn data_encrypted_for_one_site_is_unreadable_to_others() {
        let mesh = MeshKey::generate();
        let [shop, hq, thief] = ["shop", "hq", "thief"].map(|name| signer(&mesh, name, false));
        let stranger = signer(&MeshKey::generate(), "hq", false);
        let readers = |sealed: Bytes| {
            [&hq, &thief, &stranger].map(|it| it.decrypt(&sealed).is_some_and(|it| it == "pay"))
        };
        assert_eq!(readers(shop.encrypt(Some(&hq.member().lineage.holder), b"pay")), [true, false, false]);
        assert_eq!(readers(shop.encrypt(None, b"pay")), [true, true, false]);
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
