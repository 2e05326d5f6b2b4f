//! A store's rows as pages of bytes, and back.

use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use redb::ReadableTable;
use waypost_mcl::wire;

use super::file::{File, SIZE, Snapshot};
use crate::core::StoreError;

/// The bytes at which a page is closed.
const PAGE_BYTES: usize = 256 << 10;

/// The bytes of rows that are loaded in one commit.
const COMMIT_BYTES: usize = 4 << 20;

/// Reads the rows as they were at one moment, whatever is committed meanwhile.
pub(crate) struct Dump {
    snapshot: Snapshot,
    after: Vec<u8>,
}

impl Dump {
    pub(super) fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, after: SIZE.into() }
    }

    /// That of a store which no agent has open, unless the site has none yet.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>, StoreError> {
        super::incident::finish_replacing(path, &Default::default())?;
        if !path.try_exists()? {
            return Ok(None);
        }
        // redb writes to a file that it opens.
        super::check_format(path)?;
        Ok(Some(Self::new(File::open(path, &Arc::default())?.snapshot()?)))
    }

    /// The next rows, each encoded as a key and a value. With `None`, there are no more.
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
        Ok(Self { file: File::create(path, &Arc::default())?, rows: Vec::new(), bytes: 0 })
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

    /// Makes all that has been added durable.
    pub(crate) fn commit(&mut self) -> Result<(), StoreError> {
        self.file.commit(self.rows.iter().map(|[key, value]| (&key[..], Some(&value[..]))))?;
        (self.rows, self.bytes) = (Vec::new(), 0);
        Ok(())
    }
}
