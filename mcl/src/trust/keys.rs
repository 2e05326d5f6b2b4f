//! Ed25519 keys: one for the mesh, and one for each site and client.
//!
//! Signatures use dalek instead of ring, because every hop verifies every parcel and dalek is faster at that.

use std::fmt;

use ed25519_dalek::{Signer, SigningKey, Verifier, VerifyingKey};
use ring::rand::SystemRandom;
use serde::{Deserialize, Serialize};

/// The bytes of a signature.
type Signature = [u8; 64];

/// Bytes from the system's source of randomness.
pub fn random<const N: usize>() -> [u8; N] {
    ring::rand::generate(&SystemRandom::new()).expect("the system has a source of randomness").expose()
}

/// The hash that is signed instead of the data. It includes a purpose, so that a signature cannot be reused for
/// another.
pub struct Digest(blake3::Hash);

impl Digest {
    pub fn new(purpose: &'static str, parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key(purpose);
        for part in parts {
            hasher.update(&(part.len() as u64).to_be_bytes()).update(part);
        }
        Self(hasher.finalize())
    }
}

/// A public key.
///
/// It prints as its first four bytes, which is enough for a person to tell meshes apart. With `{:#}` it prints sixteen,
/// which is enough to detect a forged key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The same key for X25519, converted as libsodium does. Returns `None` if the key is invalid or weak.
    pub fn to_x25519(&self) -> Option<[u8; 32]> {
        self.strong().map(|key| key.to_montgomery().to_bytes())
    }

    fn strong(&self) -> Option<VerifyingKey> {
        VerifyingKey::from_bytes(&self.0).ok().filter(|key| !key.is_weak())
    }

    pub fn has_signed(&self, digest: &Digest, signature: &Signature) -> bool {
        VerifyingKey::from_bytes(&self.0)
            .and_then(|key| key.verify(digest.0.as_bytes(), &signature.into()))
            .is_ok()
    }
}

impl From<[u8; 32]> for PublicKey {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl From<PublicKey> for [u8; 32] {
    fn from(key: PublicKey) -> Self {
        key.0
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..if f.alternate() { 16 } else { 4 }].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// A private key. It does not implement `Debug`, so that it cannot be logged by accident.
#[derive(Deserialize)]
#[serde(from = "[u8; 32]")]
pub struct SecretKey {
    seed: [u8; 32],
    pair: SigningKey,
}

impl SecretKey {
    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair.verifying_key().to_bytes())
    }

    pub fn sign(&self, digest: &Digest) -> Signature {
        self.pair.sign(digest.0.as_bytes()).to_bytes()
    }

    /// Derives another secret, which is the same for the same arguments and reveals nothing about this key.
    pub fn derive(&self, purpose: &'static str, detail: &[u8]) -> [u8; 32] {
        Digest::new(purpose, &[&self.seed, detail]).0.into()
    }

    /// The private half of [`PublicKey::to_x25519`].
    pub fn to_x25519(&self) -> [u8; 32] {
        self.pair.to_scalar_bytes()
    }

    /// The X25519 secret that is shared with the holder of `other`, unless that key is invalid or weak.
    pub fn agree(&self, other: &PublicKey) -> Option<[u8; 32]> {
        Some(other.strong()?.to_montgomery().mul_clamped(self.to_x25519()).to_bytes())
    }

    /// The key in PKCS #8 form, which TLS libraries take (RFC 8410, section 7).
    pub fn to_pkcs8(&self) -> Vec<u8> {
        const HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        [HEADER, &self.seed].concat()
    }
}

impl From<[u8; 32]> for SecretKey {
    fn from(seed: [u8; 32]) -> Self {
        Self { seed, pair: SigningKey::from_bytes(&seed) }
    }
}

impl From<&SecretKey> for [u8; 32] {
    fn from(key: &SecretKey) -> Self {
        key.seed
    }
}

impl Serialize for SecretKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.seed.serialize(serializer)
    }
}
