//! Certificates, and the signatures that rest on them.
//!
//! A certificate is its encoded [`Claims`] and the mesh key's signature. A site's signature is its
//! certificate and its own key's signature. Neither holds a date, so trust does not depend on a clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::wire;

use super::keys::{Digest, PublicKey, SecretKey, random};
use crate::core::{MAX_SIGNATURE, Member, Purpose, Trust};
use waypost_routing::SiteName;

/// The most certificates that are remembered as checked. Beyond them, one is forgotten for each new one.
const CHECKED_CERTIFICATES: usize = 4096;

#[derive(Serialize, Deserialize)]
enum Claims {
    V1 { name: SiteName, key: PublicKey, leaf: bool },
}

fn claims_digest(claims: &[u8]) -> Digest {
    Digest::new("waypost 1 certificate", &[claims])
}

/// The certificate is signed too, so that nobody can swap it for another of the same key.
fn data_digest(purpose: Purpose, certificate: &[u8], data: &[u8]) -> Digest {
    let purpose = match purpose {
        Purpose::Record => "waypost 1 record",
        Purpose::Label => "waypost 1 label",
    };
    Digest::new(purpose, &[certificate, data])
}

/// What a certificate says, if the key of `mesh` has signed it.
pub(crate) fn check_certificate(mesh: &PublicKey, certificate: &[u8]) -> Option<(Member, PublicKey)> {
    let (claims, signature) = certificate.split_last_chunk()?;
    if !mesh.has_signed(&claims_digest(claims), signature) {
        return None;
    }
    let Claims::V1 { name, key, leaf } = wire::decode(claims).ok()?;
    Some((Member { name, leaf }, key))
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
        let claims = Claims::V1 { name: member.name.clone(), key: key.public(), leaf: member.leaf };
        let claims = wire::encode(&claims);
        let certificate = [&claims[..], &self.0.sign(&claims_digest(&claims))].concat().into();
        Identity { member, credentials: Credentials { mesh: self.public(), certificate, key } }
    }
}

#[derive(Serialize, Deserialize)]
struct Credentials {
    mesh: PublicKey,
    certificate: Bytes,
    key: SecretKey,
}

/// A site's private key, with a certificate that is known to be for that key.
#[derive(Deserialize)]
#[serde(try_from = "Credentials")]
pub struct Identity {
    member: Member,
    credentials: Credentials,
}

impl Identity {
    /// What the certificate says.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// The public key of the mesh.
    pub fn mesh(&self) -> &PublicKey {
        &self.credentials.mesh
    }

    pub(crate) fn certificate(&self) -> &Bytes {
        &self.credentials.certificate
    }

    pub(crate) fn key(&self) -> &SecretKey {
        &self.credentials.key
    }
}

impl TryFrom<Credentials> for Identity {
    type Error = &'static str;

    fn try_from(credentials: Credentials) -> Result<Self, Self::Error> {
        match check_certificate(&credentials.mesh, &credentials.certificate) {
            Some((member, key)) if key == credentials.key.public() => Ok(Self { member, credentials }),
            _ => Err("the certificate is not for this key"),
        }
    }
}

impl Serialize for Identity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.credentials.serialize(serializer)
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
}

impl Trust for Notary {
    fn member(&self) -> &Member {
        self.identity.member()
    }

    fn sign(&self, purpose: Purpose, data: &[u8]) -> Bytes {
        let certificate = &self.identity.certificate()[..];
        [certificate, &self.identity.key().sign(&data_digest(purpose, certificate, data))].concat().into()
    }

    fn verify(&mut self, purpose: Purpose, data: &[u8], signature: &[u8]) -> Option<Member> {
        if signature.len() > MAX_SIGNATURE {
            return None;
        }
        let (certificate, signature) = signature.split_last_chunk()?;
        if !self.checked.contains_key(certificate) {
            let claims = check_certificate(self.identity.mesh(), certificate)?;
            if self.checked.len() == CHECKED_CERTIFICATES {
                self.checked.pop_first();
            }
            self.checked.insert(certificate.to_vec(), claims);
        }
        let (member, key) = &self.checked[certificate];
        key.has_signed(&data_digest(purpose, certificate, data), signature).then(|| member.clone())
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
    fn a_certificate_is_of_no_use_without_its_key() {
        let mesh = MeshKey::generate();
        let (shop, mut hq) = (notary(&mesh, "shop", false), notary(&mesh, "hq", false));
        let borrowed = &hq.identity.certificate()[..];
        let forged = shop.identity.key().sign(&data_digest(Purpose::Label, borrowed, b"pay"));
        let forged = [borrowed, &forged].concat();
        assert_eq!(hq.verify(Purpose::Label, b"pay", &forged), None);
    }
}
