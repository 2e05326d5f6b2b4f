//! Converts a store's rows to pages of bytes for a backup, and builds a store from such pages for a restore.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use waypost_mcl::wire;

use super::data_file::DataFile;
use super::file::{File, HEAD};
use super::overlay::Overlay;
use super::overlay::{PAST_CORE_KEYS, after};
use super::recovery::Journalled;
use super::view::View;
use super::{incident, raw_reader};
use waypost_core::{StoreError, Tables};

/// A page ends with the row that brings it to this many bytes.
const PAGE_BYTES: usize = 256 << 10;

/// How many rows are read at a time.
const ROWS_PER_READ: usize = 8;

/// How many bytes of rows are loaded in one commit.
const COMMIT_BYTES: usize = 4 << 20;

/// Reads all the rows of one commit.
pub(crate) struct Dump {
    rows: Box<dyn Tables + Send>,
    read_ahead: VecDeque<(Bytes, Bytes)>,
    /// The key of the last row that has been put in a page.
    last: Bytes,
}

impl Dump {
    /// Starts a dump of `rows`, which must not change.
    pub(super) fn new(rows: Box<dyn Tables + Send>) -> Self {
        Self { rows, read_ahead: VecDeque::new(), last: HEAD.into() }
    }

    /// Starts a dump of a store that no agent has open. Returns `None` if the site has no store yet.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>, StoreError> {
        let volume = Arc::default();
        incident::finish_replacing(path, &volume)?;
        if !path.try_exists()? {
            return Ok(None);
        }
        // redb writes to any file that it opens, so first make sure that a newer version did not write this one.
        raw_reader::check_format(path)?;
        let (file, data) = (File::open(path, &volume)?, DataFile::open_to_read(path, &volume)?);
        let journalled = Journalled::read(path, &data, file.version)?;
        if journalled.lost().is_some() {
            return Err(StoreError::Damaged("it lacks commits that were confirmed".into()));
        }
        Ok(Some(Self::new(Box::new(View::new(file.snapshot()?, Overlay::of(journalled.commits), data)))))
    }

    /// Returns the next page of rows, each encoded as a key and a value, or `None` after the last.
    pub(crate) fn next_page(&mut self) -> Result<Option<Bytes>, StoreError> {
        let mut page = Vec::new();
        while page.len() < PAGE_BYTES {
            if self.read_ahead.is_empty() {
                self.read_ahead = self.rows.scan(&after(&self.last), PAST_CORE_KEYS, ROWS_PER_READ)?.into();
            }
            let Some((key, value)) = self.read_ahead.pop_front() else { break };
            wire::encode_into(&mut page, &[&key, &value]);
            self.last = key;
        }
        Ok((!page.is_empty()).then(|| page.into()))
    }
}

/// The key and the value of each row on a page of a [`Dump`].
pub(super) fn rows_of(mut page: &[u8]) -> Result<Vec<[Bytes; 2]>, StoreError> {
    let mut rows = Vec::new();
    while !page.is_empty() {
        let (row, rest) = wire::decode_first(page).map_err(|error| StoreError::Damaged(error.to_string()))?;
        rows.push(row);
        page = rest;
    }
    Ok(rows)
}

/// Makes a store from the pages of a [`Dump`]. All its rows go to redb, so that it is one file which can be renamed
/// into place.
pub(crate) struct Load {
    file: File,
    rows: Vec<[Bytes; 2]>,
    bytes: usize,
}

impl Load {
    pub(crate) fn create(path: &Path) -> Result<Self, StoreError> {
        Ok(Self { file: File::create(path, &Arc::default())?, rows: Vec::new(), bytes: 0 })
    }

    pub(crate) fn add(&mut self, page: &[u8]) -> Result<(), StoreError> {
        self.bytes += page.len();
        self.rows.extend(rows_of(page)?);
        if self.bytes >= COMMIT_BYTES { self.commit() } else { Ok(()) }
    }

    /// Makes all the rows that have been added durable.
    pub(crate) fn commit(&mut self) -> Result<(), StoreError> {
        self.file.commit(self.rows.iter().map(|[key, value]| (&key[..], Some(&value[..]))))?;
        (self.rows, self.bytes) = (Vec::new(), 0);
        Ok(())
    }
}
