//! Who a site is, and the signatures that rest on it.
//!
//! A site's signature is its certificate and its own key's signature.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use waypost_mcl::trust::{Claims, Digest, Keyring, PublicKey, SecretKey, random};
use waypost_routing::SiteName;

use crate::core::{MAX_SIGNATURE, Member, Purpose, Trust};

/// The most certificates that are remembered as checked. Beyond them, one is forgotten for each new one.
const CHECKED_CERTIFICATES: usize = 4096;

/// The certificate is signed too, so that nobody can swap it for another of the same key.
fn data_digest(purpose: Purpose, certificate: &[u8], data: &[u8]) -> Digest {
    let purpose = match purpose {
        Purpose::Record => "waypost 1 record",
        Purpose::Label => "waypost 1 label",
        Purpose::Stick => "waypost 1 stick",
    };
    Digest::new(purpose, &[certificate, data])
}

/// The site that `claims` are about, and its key. A client is no member.
fn as_member(claims: Claims) -> Option<(Member, PublicKey)> {
    match claims {
        Claims::Site { name, key, leaf } => Some((Member { name, leaf }, key)),
        Claims::Client { .. } => None,
    }
}

/// The key that makes sites members of a mesh.
#[derive(Serialize, Deserialize)]
pub(crate) struct MeshKey(SecretKey);

impl MeshKey {
    pub(crate) fn generate() -> Self {
        Self(random().into())
    }

    pub(super) fn public(&self) -> PublicKey {
        self.0.public()
    }

    /// A site's key follows from its name, so a name that is invited twice has one identity.
    pub(crate) fn enrol(&self, member: Member) -> Identity {
        let key = SecretKey::from(self.0.derive("waypost 1 site key", member.name.as_str().as_bytes()));
        let claims = Claims::Site { name: member.name.clone(), key: key.public(), leaf: member.leaf };
        let shared = self.0.derive("waypost 1 shared key", &[]).into();
        Identity { member, keys: Keyring::certify(&self.0, &claims, key), shared }
    }

    /// A client's key follows from its name too, and is not that of a site of the same name.
    pub(crate) fn enrol_client(&self, name: SiteName) -> Keyring {
        let key = SecretKey::from(self.0.derive("waypost 1 client key", name.as_str().as_bytes()));
        Keyring::certify(&self.0, &Claims::Client { name, key: key.public() }, key)
    }
}

/// A site's private key, with a certificate that is known to be for that key.
#[derive(Deserialize)]
#[serde(try_from = "(Keyring, SecretKey)")]
pub struct Identity {
    member: Member,
    keys: Keyring,
    /// What all the mesh's sites have, and no client. It seals for a site that has never been met.
    shared: SecretKey,
}

impl Identity {
    /// What the certificate says.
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
        let (member, _) =
            keys.claims().and_then(as_member).ok_or("the certificate is not a site's for this key")?;
        Ok(Self { member, keys, shared })
    }
}

impl Serialize for Identity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.keys, &self.shared).serialize(serializer)
    }
}

/// [`Trust`] with real keys.
pub struct Notary {
    identity: Arc<Identity>,
    /// Checking a certificate costs as much as checking the signature that it comes with.
    checked: BTreeMap<Vec<u8>, (Member, PublicKey)>,
}

impl Notary {
    /// Signs as `identity`, and trusts the members of its mesh.
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { identity, checked: BTreeMap::new() }
    }

    /// Each salt gives a key that is used once, so the nonce need not vary.
    fn cipher(&self, salt: &[u8; 32]) -> (LessSafeKey, Nonce) {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.identity.shared.derive("waypost 1 seal", salt));
        (LessSafeKey::new(key.expect("the key has the right length")), Nonce::assume_unique_for_key([0; 12]))
    }
}

impl Trust for Notary {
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
            let claims = Claims::check(self.identity.mesh(), certificate).and_then(as_member)?;
            if self.checked.len() == CHECKED_CERTIFICATES {
                self.checked.pop_first();
            }
            self.checked.insert(certificate.to_vec(), claims);
        }
        let (member, key) = &self.checked[certificate];
        key.has_signed(&data_digest(purpose, certificate, data), signature).then(|| member.clone())
    }

    fn seal(&self, data: &[u8]) -> Bytes {
        let (salt, mut sealed) = (random(), data.to_vec());
        let (key, nonce) = self.cipher(&salt);
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).expect("a page is not too long");
        sealed.extend(salt);
        sealed.into()
    }

    fn unseal(&self, sealed: &[u8]) -> Option<Bytes> {
        let (sealed, salt) = sealed.split_last_chunk()?;
        let ((key, nonce), mut data) = (self.cipher(salt), sealed.to_vec());
        let length = key.open_in_place(nonce, Aad::empty(), &mut data).ok()?.len();
        Some(Bytes::from(data).split_to(length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notary(mesh: &MeshKey, name: &str, leaf: bool) -> Notary {
        Notary::new(Arc::new(mesh.enrol(Member { name: name.parse().unwrap(), leaf })))
    }

    #[test]
    fn a_signature_holds_for_one_mesh_purpose_and_text() {
        let mesh = MeshKey::generate();
        let (shop, mut hq) = (notary(&mesh, "shop", true), notary(&mesh, "hq", false));
        let signature = shop.sign(Purpose::Label, b"pay 10");

        assert_eq!(hq.verify(Purpose::Label, b"pay 10", &signature).as_ref(), Some(shop.member()));
        assert_eq!(hq.verify(Purpose::Label, b"pay 99", &signature), None);
        assert_eq!(hq.verify(Purpose::Record, b"pay 10", &signature), None);
        assert_eq!(
            notary(&MeshKey::generate(), "hq", false).verify(Purpose::Label, b"pay 10", &signature),
            None
        );
    }

    #[test]
    fn no_byte_of_a_signature_can_be_changed_or_cut() {
        let mut site = notary(&MeshKey::generate(), "shop", false);
        let signature = site.sign(Purpose::Record, b"links");
        for at in 0..signature.len() {
            let mut changed = signature.to_vec();
            changed[at] ^= 1;
            assert_eq!(site.verify(Purpose::Record, b"links", &changed), None, "changed at {at}");
            assert_eq!(site.verify(Purpose::Record, b"links", &signature[..at]), None, "cut at {at}");
        }
    }

    #[test]
    fn a_client_signs_nothing() {
        let mesh = MeshKey::generate();
        let (till, mut hq) = (mesh.enrol_client("till".parse().unwrap()), notary(&mesh, "hq", false));
        for purpose in [Purpose::Label, Purpose::Record] {
            let signature = till.key.sign(&data_digest(purpose, &till.certificate, b"pay"));
            assert_eq!(hq.verify(purpose, b"pay", &[&till.certificate[..], &signature].concat()), None);
        }
        assert!(Identity::try_from((till, random().into())).is_err());
    }

    #[test]
    fn a_certificate_is_of_no_use_without_its_key() {
        let mesh = MeshKey::generate();
        let (shop, mut hq) = (notary(&mesh, "shop", false), notary(&mesh, "hq", false));
        let borrowed = &hq.identity.keys.certificate[..];
        let forged = shop.identity.keys.key.sign(&data_digest(Purpose::Label, borrowed, b"pay"));
        let forged = [borrowed, &forged].concat();
        assert_eq!(hq.verify(Purpose::Label, b"pay", &forged), None);
    }
}
