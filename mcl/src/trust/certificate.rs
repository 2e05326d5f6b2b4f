//! A certificate is its encoded [`Claims`] and the mesh key's signature. It holds no date, so trust does not
//! depend on a clock.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Digest, PublicKey, SecretKey};
use crate::{SiteName, wire};

/// What the mesh key says of the holder of a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Claims {
    /// It is a site, which may link to others and sign records and parcels.
    Site { name: SiteName, key: PublicKey, leaf: bool },
    /// It may use agents from another machine, and do nothing that a site does.
    Client { name: SiteName, key: PublicKey },
}

impl Claims {
    /// What a certificate says, if the key of `mesh` has signed it.
    pub fn check(mesh: &PublicKey, certificate: &[u8]) -> Option<Self> {
        let (claims, signature) = certificate.split_last_chunk()?;
        mesh.has_signed(&digest(claims), signature).then(|| wire::decode(claims).ok())?
    }

    pub fn name(&self) -> &SiteName {
        let (Self::Site { name, .. } | Self::Client { name, .. }) = self;
        name
    }

    pub fn key(&self) -> &PublicKey {
        let (Self::Site { key, .. } | Self::Client { key, .. }) = self;
        key
    }
}

fn digest(claims: &[u8]) -> Digest {
    Digest::new("waypost 1 certificate", &[claims])
}

/// A private key, its certificate, and the mesh that they belong to.
#[derive(Serialize, Deserialize)]
pub struct Keyring {
    pub mesh: PublicKey,
    pub certificate: Bytes,
    pub key: SecretKey,
}

impl Keyring {
    /// Has the mesh key sign `claims`, which are about `key`.
    pub fn certify(mesh: &SecretKey, claims: &Claims, key: SecretKey) -> Self {
        let claims = wire::encode(claims);
        let certificate = [&claims[..], &mesh.sign(&digest(&claims))].concat().into();
        Self { mesh: mesh.public(), certificate, key }
    }

    /// What the certificate says, if it is of the mesh and for the key.
    pub fn claims(&self) -> Option<Claims> {
        Claims::check(&self.mesh, &self.certificate).filter(|claims| *claims.key() == self.key.public())
    }
}
