//! An in-memory implementation of the core's [`Tables`], for the simulator and for tests of the core.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::rc::Rc;

use bytes::Bytes;

use crate::model::{StoreError, Tables, WriteBatch};

/// A handle to rows in memory. Clones share the rows, so a test can keep one to restart a core on the same data.
#[derive(Clone, Debug, Default)]
pub struct MemoryDisk(Rc<RefCell<BTreeMap<Bytes, Bytes>>>);

impl MemoryDisk {
    /// Makes an empty disk.
    pub fn new() -> Self {
        Self::default()
    }

    /// Commits a batch.
    pub fn apply(&self, batch: &WriteBatch) {
        let mut rows = self.0.borrow_mut();
        for (key, value) in batch.iter() {
            match value {
                Some(value) => rows.insert(key.clone(), value.clone()),
                None => rows.remove(key),
            };
        }
    }

    /// Makes an independent copy of the disk, as a backup would.
    pub fn snapshot(&self) -> Self {
        Self(Rc::new(RefCell::clone(&self.0)))
    }

    /// Returns every row, in key order.
    pub fn rows(&self) -> Vec<(Bytes, Bytes)> {
        self.0.borrow().clone().into_iter().collect()
    }
}

impl Tables for MemoryDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        Ok(self.0.borrow().get(key).cloned())
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.0.borrow();
        let range = rows.range::<[u8], _>((Included(from), Excluded(to)));
        Ok(range.take(limit).map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}
