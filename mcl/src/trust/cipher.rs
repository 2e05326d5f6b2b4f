//! The [`Cipher`] trait, through which the core encrypts without doing cryptography or drawing randomness itself. The
//! site crate implements it with real keys, and the core has a transparent implementation for the simulator.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::access::Holder;

/// The key of one body. It encrypts nothing else.
pub type ContentKey = [u8; 32];

/// A content key in a form from which only one site can recover it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WrappedKey {
    /// HPKE's encapsulated key. It stays the same for one reader until the writer's agent restarts.
    pub encapsulated: [u8; 32],
    /// The start of the reader's public key, so that a site whose key has been replaced can tell without decrypting.
    pub reader: [u8; 4],
    /// The content key, masked with a secret that HPKE exports.
    pub masked: [u8; 32],
}

/// The version of the format of a stick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StickFormat {
    /// The format that release 0.1.0 reads.
    V1,
    /// The format that uses HPKE.
    V2,
}

impl StickFormat {
    /// The format of an encrypted page, which its last byte shows.
    pub fn of(page: &[u8]) -> Self {
        if page.last().is_some_and(|&last| last >= 2) { Self::V2 } else { Self::V1 }
    }
}

/// Encrypts and decrypts with one site's key. The functions that decrypt in place return whether the data was intact and
/// for this key.
pub trait Cipher {
    /// A secret that only this site's key yields, and that is always the same for one purpose.
    fn secret(&self, purpose: &'static str) -> [u8; 32];

    /// Bytes that this site has never drawn before.
    fn salt(&self) -> [u8; 16];

    /// Encrypts the value of a row of the store. The result is tied to the row's key.
    fn encrypt_row(&self, key: &[u8], value: &mut Vec<u8>);

    /// Reverses [`encrypt_row`](Self::encrypt_row).
    fn decrypt_row(&self, key: &[u8], value: &mut Vec<u8>) -> bool;

    /// Encrypts a body, except for its first byte, which is only authenticated.
    fn encrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>);

    /// Reverses [`encrypt_body`](Self::encrypt_body).
    fn decrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>) -> bool;

    /// Wraps a content key for `reader`. `context` must be a hash of what the key has encrypted.
    fn wrap(&self, reader: &Holder, key: &ContentKey, context: &[u8; 32]) -> WrappedKey;

    /// Recovers a content key. Returns `None` if it is for another site's key. The result is a wrong key unless
    /// `writer` wrapped it with this `context`.
    fn unwrap(&self, writer: &SiteName, wrapped: &WrappedKey, context: &[u8; 32]) -> Option<ContentKey>;

    /// Encrypts a page of a stick so that only `reader` can decrypt it. With no reader, any site of the mesh can.
    fn encrypt_page(&self, format: StickFormat, reader: Option<&Holder>, data: &[u8]) -> Bytes;

    /// Decrypts a page of either format. Returns `None` if this site may not read it, or if it has been altered.
    fn decrypt_page(&self, page: &[u8]) -> Option<Bytes>;
}
