//! An implementation of [`Cipher`] that hides nothing, for the simulator and for tests of the core.
//!
//! Data stays readable, so that a checker can find messages in frames and rows. But bodies grow as they do under real
//! encryption, and nothing decrypts with the wrong key.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use waypost_mcl::access::{CertificateId, Holder};
use waypost_mcl::trust::{Cipher, ContentKey, StickFormat, WrappedKey};
use waypost_routing::SiteName;

/// A cipher for which the id of a certificate stands for its key.
pub struct TransparentCipher {
    id: CertificateId,
    salts: Cell<u128>,
}

impl TransparentCipher {
    /// Makes the cipher of the site whose certificate has this id.
    pub fn of(id: CertificateId) -> Rc<dyn Cipher> {
        Rc::new(Self { id, salts: Cell::new(0) })
    }
}

/// Removes a suffix, and returns whether it was there.
fn strip(data: &mut Vec<u8>, suffix: &[u8]) -> bool {
    data.strip_suffix(suffix).map(<[u8]>::len).map(|length| data.truncate(length)).is_some()
}

impl Cipher for TransparentCipher {
    fn secret(&self, purpose: &'static str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.id)
    }

    fn salt(&self) -> [u8; 16] {
        self.salts.replace(self.salts.get() + 1).to_le_bytes()
    }

    fn encrypt_row(&self, _: &[u8], value: &mut Vec<u8>) {
        value.extend_from_slice(&self.id[..4]);
    }

    fn decrypt_row(&self, _: &[u8], value: &mut Vec<u8>) -> bool {
        strip(value, &self.id[..4])
    }

    fn encrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>) {
        body.extend_from_slice(&key[..16]);
    }

    fn decrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>) -> bool {
        body.len() > 16 && strip(body, &key[..16])
    }

    fn wrap(&self, reader: &Holder, key: &ContentKey, _: &[u8; 32]) -> WrappedKey {
        WrappedKey {
            encapsulated: std::array::from_fn(|index| reader.id[index % 16]),
            reader: [0; 4],
            masked: *key,
        }
    }

    fn unwrap(&self, _: &SiteName, wrapped: &WrappedKey, _: &[u8; 32]) -> Option<ContentKey> {
        wrapped.encapsulated.starts_with(&self.id).then_some(wrapped.masked)
    }

    fn encrypt_page(&self, _: StickFormat, _: Option<&Holder>, data: &[u8]) -> Bytes {
        Bytes::copy_from_slice(data)
    }

    fn decrypt_page(&self, page: &[u8]) -> Option<Bytes> {
        Some(Bytes::copy_from_slice(page))
    }
}
