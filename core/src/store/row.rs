//! The form in which a row's value is written to the disk: encrypted, and followed by a checksum.
//!
//! Some values are not encrypted: the row that has the store's format, bodies that are ciphertext already, and the rows
//! that release 0.1.0 wrote. The checksum tells the two forms apart. It can be verified without the site's key, so a
//! wrong key is never mistaken for damage.

use bytes::Bytes;
use waypost_mcl::trust::Cipher;

use crate::model::{Result, StoreError};

/// The checksum of an encrypted value is XORed with this.
const ENCRYPTED: u32 = 0x5ea1_ed02;

/// The most bytes that this module adds to a value. A buffer with so much spare capacity is not copied.
pub(crate) const ROW_OVERHEAD: usize = 32;

/// The checksum covers the key too, so that an intact row under the wrong key is detected.
fn checksum(key: &[u8], value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize()
}

/// Turns a value into its stored form, which is encrypted if there is a cipher.
pub(super) fn write(cipher: Option<&dyn Cipher>, key: &[u8], value: Bytes) -> Bytes {
    let needed = if cipher.is_some() { ROW_OVERHEAD } else { size_of::<u32>() };
    let copy = |value: &[u8]| {
        let mut copy = Vec::with_capacity(value.len() + needed);
        copy.extend_from_slice(value);
        copy
    };
    let mut value = match value.try_into_mut() {
        Ok(unshared) if unshared.capacity() - unshared.len() >= needed => unshared.into(),
        Ok(full) => copy(&full),
        Err(shared) => copy(&shared),
    };
    let mark = cipher.map(|cipher| cipher.encrypt_row(key, &mut value)).map_or(0, |()| ENCRYPTED);
    value.extend_from_slice(&(checksum(key, &value) ^ mark).to_le_bytes());
    value.into()
}

/// Verifies a stored value's checksum. Returns what precedes the checksum, and whether that is encrypted.
fn verify<'a>(key: &[u8], stored: &'a [u8]) -> Option<(&'a [u8], bool)> {
    let (value, &sum) = stored.split_last_chunk()?;
    let mark = u32::from_le_bytes(sum) ^ checksum(key, value);
    [0, ENCRYPTED].contains(&mark).then_some((value, mark == ENCRYPTED))
}

/// Whether a stored row passes its checksum.
pub fn is_valid(key: &[u8], stored: &Bytes) -> bool {
    verify(key, stored).is_some()
}

/// Verifies a stored value, and decrypts it if it is encrypted. Returns `None` if it fails its checksum.
pub(super) fn read(cipher: Option<&dyn Cipher>, key: &[u8], stored: &Bytes) -> Result<Option<Bytes>> {
    let Some((value, is_encrypted)) = verify(key, stored) else { return Ok(None) };
    if !is_encrypted {
        return Ok(Some(stored.slice_ref(value)));
    }
    let mut value = value.to_vec();
    let is_readable = cipher.is_some_and(|cipher| cipher.decrypt_row(key, &mut value));
    if is_readable { Ok(Some(value.into())) } else { Err(StoreError::OtherKey) }
}
