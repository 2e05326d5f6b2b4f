//! The rows as the last commit left them: the checkpoint in redb, the overlay on it, and the large values in the data
//! file.
//!
//! The commit thread keeps one view up to date, and the core reads it through a [`SharedView`]. A backup reads a clone.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use bytes::Bytes;

use super::data_file::{DataFile, Extent};
use super::file::Snapshot;
use super::overlay::Overlay;
use waypost_core::{StoreError, Tables};

#[derive(Clone)]
pub(super) struct View {
    pub(super) checkpoint: Snapshot,
    pub(super) overlay: Overlay,
    pub(super) data: DataFile,
    /// The bytes that the large values take.
    pub(super) large_bytes: u64,
    /// A token that every clone shares. While a clone exists, the blocks of deleted values must not be reused.
    clones: Arc<()>,
}

impl View {
    pub(super) fn new(checkpoint: Snapshot, overlay: Overlay, data: DataFile) -> Self {
        Self { checkpoint, overlay, data, large_bytes: 0, clones: Arc::default() }
    }

    pub(super) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.clones) > 1
    }

    /// The total size of the rows, in bytes, apart from the changes in the overlay.
    pub(super) fn live(&self) -> u64 {
        self.checkpoint.live + self.large_bytes
    }

    fn value(&self, key: &[u8], stored: Bytes) -> Result<Bytes, StoreError> {
        let Some(extent) = Extent::of_row(key, &stored) else { return Ok(stored) };
        self.data.note_use(extent);
        Ok(self.data.read_value(extent)?)
    }
}

impl Tables for View {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.overlay.get(&self.checkpoint, key)?.map(|stored| self.value(key, stored)).transpose()
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.overlay.scan(&self.checkpoint, (from, to), limit)?.into_iter();
        rows.map(|(key, stored)| self.value(&key, stored).map(|value| (key, value))).collect()
    }
}

/// The view of the last commit. The commit thread does no I/O while it holds the lock for writing, so a reader never
/// waits for a sync.
#[derive(Clone)]
pub(super) struct SharedView(Arc<RwLock<View>>);

impl SharedView {
    pub(super) fn new(view: View) -> Self {
        Self(Arc::new(RwLock::new(view)))
    }

    pub(super) fn read(&self) -> RwLockReadGuard<'_, View> {
        self.0.read().expect("nothing panics while it holds this lock")
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, View> {
        self.0.write().expect("nothing panics while it holds this lock")
    }
}

impl Tables for SharedView {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.read().get(key)
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        self.read().scan(from, to, limit)
    }
}
