//! The narrow interface between the core and a disk: one ordered map from bytes to bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::error::StoreError;

/// Rows to write atomically. A value of `None` deletes the row. No key is empty.
pub type WriteBatch = Arc<BTreeMap<Bytes, Option<Bytes>>>;

/// Reads the committed rows. A batch must not be visible before it is durable.
pub trait Tables {
    /// Returns the value under `key`.
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError>;

    /// Returns the first `limit` rows with `from <= key < to`, in key order. `from` is always below `to`.
    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError>;
}
