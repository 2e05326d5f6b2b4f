//! An in-memory implementation of the core's [`Tables`], for the simulator and for tests of the core.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::rc::Rc;

use bytes::Bytes;

use crate::model::{StoreError, Tables, WriteBatch};

/// Values of at least this many bytes are kept compressed. Simulated bodies repeat themselves, so a disk can then hold far more
/// than the machine's memory.
const COMPRESSED_FROM: usize = 4096;

#[derive(Clone, Debug)]
enum Value {
    Plain(Bytes),
    /// The compressed bytes, and the length of the value.
    Compressed(Box<[u8]>, usize),
}

impl Value {
    fn new(bytes: &Bytes) -> Self {
        if bytes.len() < COMPRESSED_FROM {
            return Self::Plain(bytes.clone());
        }
        let compressed = zstd::bulk::compress(bytes, 1).expect("any bytes can be compressed");
        Self::Compressed(compressed[..].into(), bytes.len())
    }

    fn bytes(&self) -> Bytes {
        match self {
            Self::Plain(bytes) => bytes.clone(),
            Self::Compressed(bytes, length) => {
                zstd::bulk::decompress(bytes, *length).expect("this disk has compressed the value").into()
            }
        }
    }
}

/// A handle to rows in memory. Clones share the rows, so a test can keep one to restart a core on the same data.
#[derive(Clone, Debug, Default)]
pub struct MemoryDisk(Rc<RefCell<BTreeMap<Bytes, Value>>>);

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
                Some(value) => rows.insert(key.clone(), Value::new(value)),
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
        self.0.borrow().iter().map(|(key, value)| (key.clone(), value.bytes())).collect()
    }

    /// Shows every value to `visit`, without having them all in memory at once.
    pub fn for_each_value(&self, mut visit: impl FnMut(&[u8])) {
        self.0.borrow().values().for_each(|value| visit(&value.bytes()));
    }
}

impl Tables for MemoryDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        Ok(self.0.borrow().get(key).map(Value::bytes))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.0.borrow();
        let range = rows.range::<[u8], _>((Included(from), Excluded(to)));
        Ok(range.take(limit).map(|(key, value)| (key.clone(), value.bytes())).collect())
    }
}
