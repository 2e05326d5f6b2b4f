//! The site's cipher, and what the core builds from it: encrypted bodies, and hashes that only this site can compute.
//!
//! A body that is meant for other sites is encrypted once, with a content key of its own. It is stored as it will be
//! sent, followed by the salt from which the site derives that key again. So the one encryption serves the disk and
//! every destination.

use std::rc::Rc;

use bytes::Bytes;
use waypost_mcl::trust::{Cipher, ContentKey};

use super::row::ROW_OVERHEAD;
use crate::model::compression;

const SALT: usize = 16;

/// The most bytes that a body gains on its way to the disk. A buffer with so much spare capacity is not copied.
pub(crate) const BODY_OVERHEAD: usize = 16 + SALT + ROW_OVERHEAD;

#[derive(Clone)]
pub(crate) struct Encryption {
    pub(crate) cipher: Rc<dyn Cipher>,
    /// The secret from which a salt derives a content key.
    content_secret: [u8; 32],
    /// The key of [`blind`](Self::blind).
    blinding_secret: [u8; 32],
}

/// One of this site's encrypted bodies, in the form in which it is stored.
pub(crate) struct OwnCiphertext(pub(crate) Bytes);

impl OwnCiphertext {
    /// Takes a stored body that this site has made, unless it is plain.
    pub(crate) fn of(stored: &Bytes) -> Option<Self> {
        (compression::is_encrypted(stored) && stored.len() > SALT).then(|| Self(stored.clone()))
    }

    /// The bytes that are sent.
    pub(crate) fn on_wire(&self) -> Bytes {
        self.0.slice(..self.0.len() - SALT)
    }

    pub(crate) fn hash(&self) -> [u8; 32] {
        blake3::hash(&self.on_wire()).into()
    }
}

impl Encryption {
    pub(crate) fn new(cipher: Rc<dyn Cipher>) -> Self {
        let [content_secret, blinding_secret] =
            ["waypost 2 content keys", "waypost 2 blinding"].map(|it| cipher.secret(it));
        Self { cipher, content_secret, blinding_secret }
    }

    /// A hash from which nobody without this site's key can tell the data, even by guessing it.
    pub(crate) fn blind(&self, data: &[u8]) -> [u8; 16] {
        *blake3::keyed_hash(&self.blinding_secret, data)
            .as_bytes()
            .first_chunk()
            .expect("a hash has 32 bytes")
    }

    /// Encrypts a packed body with a new content key.
    pub(crate) fn encrypt(&self, packed: Vec<u8>) -> OwnCiphertext {
        self.encrypt_with(self.cipher.salt(), packed)
    }

    /// Encrypts a body that is stored plain. The result is the same each time for one `id`, so that a transfer which was
    /// cut off can resume. The salt depends on the content too, so no key is ever used for two different texts.
    pub(crate) fn encrypt_repeatably(&self, id: u64, packed: &[u8]) -> OwnCiphertext {
        // The first byte is not valid UTF-8, so the salt is never the blinded form of a text.
        let salt = self.blind(&[&[0xff][..], &id.to_be_bytes(), blake3::hash(packed).as_bytes()].concat());
        self.encrypt_with(salt, packed.to_vec())
    }

    fn encrypt_with(&self, salt: [u8; SALT], mut body: Vec<u8>) -> OwnCiphertext {
        body.reserve_exact(BODY_OVERHEAD);
        body[0] |= compression::ENCRYPTED;
        self.cipher.encrypt_body(&self.content_key(&salt), &mut body);
        body.extend_from_slice(&salt);
        OwnCiphertext(body.into())
    }

    fn content_key(&self, salt: &[u8]) -> ContentKey {
        blake3::keyed_hash(&self.content_secret, salt).into()
    }

    pub(crate) fn key_of(&self, OwnCiphertext(stored): &OwnCiphertext) -> ContentKey {
        self.content_key(&stored[stored.len() - SALT..])
    }

    /// Decrypts a body as it is sent. Returns the packed body, unless the key is wrong or the bytes have been changed.
    pub(crate) fn decrypt(&self, key: &ContentKey, on_wire: &[u8]) -> Option<Bytes> {
        let mut body = Vec::with_capacity(on_wire.len() + ROW_OVERHEAD);
        body.extend_from_slice(on_wire);
        self.cipher.decrypt_body(key, &mut body).then_some(())?;
        body[0] &= !compression::ENCRYPTED;
        Some(body.into())
    }

    /// The packed form of a stored body that this site has made or received, which it may have stored encrypted.
    pub(crate) fn plain(&self, stored: Bytes) -> Option<Bytes> {
        OwnCiphertext::of(&stored)
            .map_or(Some(stored), |own| self.decrypt(&self.key_of(&own), &own.on_wire()))
    }
}
