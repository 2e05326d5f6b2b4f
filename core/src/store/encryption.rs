//! The site's cipher, and what the core builds from it: encrypted bodies, and hashes that only this site can compute.
//!
//! A body that is meant for other sites is encrypted once, with a content key of its own. Its origin and its destinations
//! store it as it is sent, followed by that key in a form which only the site can read. So the one encryption serves
//! every link and every disk.

use std::rc::Rc;

use bytes::Bytes;
use waypost_mcl::trust::{Cipher, ContentKey};

use super::row::ROW_OVERHEAD;
use crate::model::compression;

const SALT: usize = 16;

/// The bytes that encryption adds to a body.
pub(crate) const TAG: usize = 16;

/// The bytes after a stored ciphertext: a salt, and the content key masked with what that salt derives.
const TRAILER: usize = SALT + size_of::<ContentKey>();

/// The most bytes that a body gains on its way to the disk. A buffer with so much spare capacity is not copied.
pub(crate) const BODY_OVERHEAD: usize = TAG + TRAILER + ROW_OVERHEAD;

#[derive(Clone)]
pub(crate) struct Encryption {
    pub(crate) cipher: Rc<dyn Cipher>,
    /// The secret from which a salt derives a content key.
    content_secret: [u8; 32],
    /// The secret from which a salt derives the mask of a stored content key.
    mask_secret: [u8; 32],
    /// The key of [`blind`](Self::blind).
    blinding_secret: [u8; 32],
}

/// An encrypted body that this site can read, in the form in which it is stored.
pub(crate) struct KeyedCiphertext(pub(crate) Bytes);

impl KeyedCiphertext {
    /// Takes a stored body that this site has made or that has arrived for it, unless it is plain.
    pub(crate) fn of(stored: &Bytes) -> Option<Self> {
        (compression::is_encrypted(stored) && stored.len() > TRAILER).then(|| Self(stored.clone()))
    }

    /// The bytes that are sent.
    pub(crate) fn on_wire(&self) -> Bytes {
        self.0.slice(..self.0.len() - TRAILER)
    }

    pub(crate) fn hash(&self) -> [u8; 32] {
        blake3::hash(&self.on_wire()).into()
    }
}

impl Encryption {
    pub(crate) fn new(cipher: Rc<dyn Cipher>) -> Self {
        let [content_secret, mask_secret, blinding_secret] =
            ["waypost 2 content keys", "waypost 2 masks", "waypost 2 blinding"].map(|it| cipher.secret(it));
        Self { cipher, content_secret, mask_secret, blinding_secret }
    }

    /// A hash from which nobody without this site's key can tell the data, even by guessing it.
    pub(crate) fn blind(&self, data: &[u8]) -> [u8; 16] {
        *blake3::keyed_hash(&self.blinding_secret, data)
            .as_bytes()
            .first_chunk()
            .expect("a hash has 32 bytes")
    }

    /// Encrypts a packed body with a new content key.
    pub(crate) fn encrypt(&self, packed: Vec<u8>) -> KeyedCiphertext {
        self.encrypt_with(self.cipher.salt(), packed)
    }

    /// Encrypts a body that is stored plain. The result is the same each time for one `id`, so that a transfer which was
    /// cut off can resume. The salt depends on the content too, so no key is ever used for two different texts.
    pub(crate) fn encrypt_repeatably(&self, id: u64, packed: &[u8]) -> KeyedCiphertext {
        // The first byte is not valid UTF-8, so the salt is never the blinded form of a text.
        let salt = self.blind(&[&[0xff][..], &id.to_be_bytes(), blake3::hash(packed).as_bytes()].concat());
        self.encrypt_with(salt, packed.to_vec())
    }

    fn encrypt_with(&self, salt: [u8; SALT], mut body: Vec<u8>) -> KeyedCiphertext {
        body.reserve_exact(BODY_OVERHEAD);
        body[0] |= compression::ENCRYPTED;
        let key = blake3::keyed_hash(&self.content_secret, &salt).into();
        self.cipher.encrypt_body(&key, &mut body);
        self.add_trailer(body, salt, &key)
    }

    /// Prepares a ciphertext that has arrived for this site to be stored.
    pub(crate) fn with_key(&self, on_wire: &[u8], key: &ContentKey) -> KeyedCiphertext {
        let mut body = Vec::with_capacity(on_wire.len() + BODY_OVERHEAD);
        body.extend_from_slice(on_wire);
        self.add_trailer(body, self.cipher.salt(), key)
    }

    fn add_trailer(&self, mut body: Vec<u8>, salt: [u8; SALT], key: &ContentKey) -> KeyedCiphertext {
        body.extend(salt.into_iter().chain(self.mask(&salt, key)));
        KeyedCiphertext(body.into())
    }

    /// Masks a content key, or removes its mask.
    fn mask(&self, salt: &[u8], key: &[u8]) -> ContentKey {
        let mask = blake3::keyed_hash(&self.mask_secret, salt);
        std::array::from_fn(|index| key[index] ^ mask.as_bytes()[index])
    }

    pub(crate) fn key_of(&self, KeyedCiphertext(stored): &KeyedCiphertext) -> ContentKey {
        let (salt, masked) = stored[stored.len() - TRAILER..].split_at(SALT);
        self.mask(salt, masked)
    }

    /// Decrypts a body as it is sent. Returns the packed body, unless the key is wrong or the bytes have been changed.
    pub(crate) fn decrypt(&self, key: &ContentKey, on_wire: &[u8]) -> Option<Bytes> {
        let mut body = on_wire.to_vec();
        self.cipher.decrypt_body(key, &mut body).then_some(())?;
        body[0] &= !compression::ENCRYPTED;
        Some(body.into())
    }

    /// The packed form of a stored body that this site has made or received, which it may have stored encrypted.
    pub(crate) fn plain(&self, stored: Bytes) -> Option<Bytes> {
        KeyedCiphertext::of(&stored)
            .map_or(Some(stored), |own| self.decrypt(&self.key_of(&own), &own.on_wire()))
    }
}
