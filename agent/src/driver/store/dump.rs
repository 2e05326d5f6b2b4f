//! Converts a store's rows to pages of bytes for a backup, and builds a store from such pages for a restore.

use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use redb::ReadableTable;
use waypost_mcl::wire;

use super::file::{File, SIZE, Snapshot};
use super::store_error;
use waypost_core::StoreError;

/// A page ends with the row that brings it to this many bytes.
const PAGE_BYTES: usize = 256 << 10;

/// How many bytes of rows are loaded in one commit.
const COMMIT_BYTES: usize = 4 << 20;

/// Reads a snapshot of the rows, which later commits do not affect.
pub(crate) struct Dump {
    snapshot: Snapshot,
    after: Vec<u8>,
}

impl Dump {
    pub(super) fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, after: SIZE.into() }
    }

    /// Starts a dump of a store that no agent has open. Returns `None` if the site has no store yet.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>, StoreError> {
        super::incident::finish_replacing(path, &Default::default())?;
        if !path.try_exists()? {
            return Ok(None);
        }
        // redb writes to any file that it opens, so first make sure that a newer version did not write this one.
        super::check_format(path)?;
        Ok(Some(Self::new(
            File::open(path, &Arc::default()).map_err(store_error)?.snapshot().map_err(store_error)?,
        )))
    }

    /// Returns the next page of rows, each encoded as a key and a value, or `None` after the last.
    pub(crate) fn next_page(&mut self) -> Result<Option<Bytes>, redb::Error> {
        let (mut page, after) = (Vec::new(), self.after.clone());
        for row in self.snapshot.range((Excluded(&after[..]), Unbounded))? {
            let (key, value) = row?;
            let row = [key.value(), value.value()].map(Bytes::copy_from_slice);
            wire::encode_into(&mut page, &row);
            self.after = key.value().into();
            if page.len() >= PAGE_BYTES {
                break;
            }
        }
        Ok((!page.is_empty()).then(|| page.into()))
    }
}

/// Makes a store from the pages of a [`Dump`].
pub(crate) struct Load {
    file: File,
    rows: Vec<[Bytes; 2]>,
    bytes: usize,
}

impl Load {
    pub(crate) fn create(path: &Path) -> Result<Self, StoreError> {
        Ok(Self {
            file: File::create(path, &Arc::default()).map_err(store_error)?,
            rows: Vec::new(),
            bytes: 0,
        })
    }

    pub(crate) fn add(&mut self, mut page: &[u8]) -> Result<(), StoreError> {
        self.bytes += page.len();
        while !page.is_empty() {
            let (row, rest) =
                wire::decode_first(page).map_err(|error| StoreError::Damaged(error.to_string()))?;
            self.rows.push(row);
            page = rest;
        }
        if self.bytes >= COMMIT_BYTES { self.commit() } else { Ok(()) }
    }

    /// Makes all the rows that have been added durable.
    pub(crate) fn commit(&mut self) -> Result<(), StoreError> {
        self.file
            .commit(self.rows.iter().map(|[key, value]| (&key[..], Some(&value[..]))))
            .map_err(store_error)?;
        (self.rows, self.bytes) = (Vec::new(), 0);
        Ok(())
    }
}
