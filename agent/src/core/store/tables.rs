//! The narrow interface between the core and a disk: one ordered map from bytes to bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

/// Rows to write, or with `None` to delete, all or none. No key is empty.
pub type WriteBatch = Arc<BTreeMap<Bytes, Option<Bytes>>>;

/// Why the store cannot be read. The core that met it is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The disk, or the database on it, failed.
    #[error("the store cannot be used: {0}")]
    Disk(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// A row fails its checksum, does not decode, or is missing.
    #[error("the store is damaged ({0}); the agent salvages it when it runs")]
    Damaged(String),
    /// The store has a format that this agent does not know: this one.
    #[error("the store has format {0}, which is newer than this agent; upgrade waypost")]
    Newer(u32),
}

/// Reads what has been committed. It does not show a batch before that is durable.
pub trait Tables {
    /// The value under `key`.
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError>;

    /// The first `limit` rows with `from <= key < to`, in the order of their keys. `from` is below `to`.
    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError>;
}
