//! One redb database file, with the single table that holds the rows of the last checkpoint.
//!
//! Each commit also updates the [`HEAD`] row. The writer, the salvage and the backup's dump and load all use redb
//! through this module.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use waypost_site::files;

use super::change::Change;
use super::checked_file::CheckedFile;
use super::layout::{self, BLOCK};
use super::sync_marker::Version;
use super::volume::{self, Volume};
use waypost_core::{StoreError, Tables};

pub(super) const TABLE: &str = "rows";
const ROWS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new(TABLE);

/// The key of the row that holds a [`Head`].
pub(super) const HEAD: &[u8] = &[];

/// What the file says about itself. In store format 1 it has only `live`.
pub(super) struct Head {
    /// The total size of all the other rows' keys and values, in bytes.
    live: u64,
    pub(super) version: Option<Version>,
    extents: Vec<Range<u64>>,
}

impl Head {
    pub(super) fn decode(row: &[u8]) -> Self {
        let numbers = Vec::from_iter(row.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        match numbers[..] {
            [live, store, commits, salt, ref extents @ ..] => Self {
                live,
                version: Some(Version { store, commits, salt }),
                extents: extents.as_chunks().0.iter().map(|&[start, end]| start..end).collect(),
            },
            _ => Self { live: numbers.first().copied().unwrap_or(0), version: None, extents: Vec::new() },
        }
    }
}

/// The size of redb's page cache, in bytes. The operating system caches the file too, so a larger one gains little.
const CACHE_BYTES: usize = 8 << 20;

/// The path at which a new file is built before it is renamed to `path`. A crash therefore cannot leave a partial
/// store, and a store file that is empty is never mistaken for a new site's.
pub(super) fn draft(path: &Path) -> PathBuf {
    path.with_extension("new")
}

/// Tells damage to the file from a failure of the disk.
fn store_error(error: impl Into<redb::Error>) -> StoreError {
    match error.into() {
        redb::Error::Corrupted(cause) => StoreError::Damaged(cause),
        redb::Error::Io(error) => error.into(),
        error @ (redb::Error::UpgradeRequired(_)
        | redb::Error::TableDoesNotExist(_)
        | redb::Error::TableTypeMismatch(_)) => StoreError::Damaged(error.to_string()),
        error => StoreError::Disk(error.into()),
    }
}

/// The rows after one commit, as they are stored. A snapshot keeps its file open.
#[derive(Clone)]
pub(super) struct Snapshot {
    rows: Arc<ReadOnlyTable<&'static [u8], &'static [u8]>>,
    /// The total size of the keys and values, in bytes.
    pub(super) live: u64,
    _reading: Arc<()>,
    _database: Arc<Database>,
}

impl Tables for Snapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        Ok(self.rows.get(key).map_err(store_error)?.map(|value| Bytes::copy_from_slice(value.value())))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let copied = self.rows.range(from..to).map_err(store_error)?.take(limit).map(|row| {
            let (key, value) = row.map_err(store_error)?;
            Ok((Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value())))
        });
        copied.collect()
    }
}

pub(super) struct File {
    database: Arc<Database>,
    checked: CheckedFile,
    live: u64,
    /// The version that the next commit will store.
    pub(super) version: Version,
    /// The ranges of the data file that hold large values, as the next commit will store them.
    pub(super) extents: Vec<Range<u64>>,
    /// A token that every snapshot of the last commit holds.
    reading: Arc<()>,
    /// The tokens of earlier commits. While one is alive, a snapshot is still reading that commit.
    read_earlier: Vec<Weak<()>>,
}

impl File {
    /// Opens the file, and repairs it after a crash. Everything in the opened file is durable.
    pub(super) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        Self::of_handle(files::private().read(true).open(path)?, volume)
    }

    /// As [`open`](Self::open), for a file that the system has opened for reading and writing.
    pub(super) fn of_handle(handle: fs::File, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        let checked = CheckedFile::new(handle, volume.clone())?;
        let header = checked.header()?;
        if !header.is_intact {
            return Err(layout::damage("the file does not have a store's header").into());
        }
        // The last commit of release 0.1.0 may be torn. Only redb can decide whether to keep it, so its checksums are
        // loaded afterwards.
        if header.is_complete {
            checked.load_checksums()?;
        }
        let mut file = Self::on(checked)?;
        if !header.is_complete {
            file.checked.load_checksums()?;
        }
        if let Some(Head { live, version, extents }) =
            file.snapshot()?.get(HEAD)?.map(|row| Head::decode(&row))
        {
            (file.live, file.version, file.extents) = (live, version.unwrap_or(file.version), extents);
        }
        Ok(file)
    }

    /// Creates an empty store file, overwriting any file at `path`.
    pub(super) fn create(path: &Path, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        let handle = files::private().read(true).create(true).truncate(true).open(path)?;
        let mut file = Self::on(CheckedFile::new(handle, volume.clone())?)?;
        file.commit([])?;
        Ok(file)
    }

    fn on(checked: CheckedFile) -> Result<Self, StoreError> {
        let database = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .create_with_backend(checked.clone())
            .map_err(store_error)?;
        Ok(Self {
            database: Arc::new(database),
            checked,
            live: 0,
            version: Version::of_new_store(),
            extents: Vec::new(),
            reading: Arc::default(),
            read_earlier: Vec::new(),
        })
    }

    /// Writes rows atomically and durably. A value of `None` deletes its row.
    pub(super) fn commit<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<(), StoreError> {
        self.read_earlier.retain(|reading| reading.strong_count() > 0);
        self.read_earlier.push(Arc::downgrade(&std::mem::take(&mut self.reading)));
        self.write(changes).map_err(store_error)
    }

    fn write<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<(), redb::Error> {
        let mut transaction = self.database.begin_write()?;
        let mut rows = transaction.open_table(ROWS)?;
        for (key, value) in changes {
            let old = match value {
                Some(value) => rows.insert(key, value)?,
                None => rows.remove(key)?,
            };
            let size = |value: Option<usize>| value.map_or(0, |length| (key.len() + length) as u64);
            let (new, old) = (size(value.map(<[u8]>::len)), size(old.map(|old| old.value().len())));
            self.live = self.live.saturating_add(new).saturating_sub(old);
        }
        let Version { store, commits, salt } = self.version;
        let extents = self.extents.iter().flat_map(|range| [range.start, range.end]);
        let numbers = [self.live, store, commits, salt].into_iter().chain(extents);
        rows.insert(HEAD, &Vec::from_iter(numbers.flat_map(u64::to_le_bytes))[..])?;
        drop(rows);
        // This makes redb commit in two phases. It then never reads every row after a crash, never adopts pages whose
        // sync has failed, and never takes a damaged commit for a torn one and drops it, with the journal after it.
        transaction.set_quick_repair(true);
        Ok(transaction.commit()?)
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot, StoreError> {
        let transaction = self.database.begin_read().map_err(store_error)?;
        let rows = Arc::new(transaction.open_table(ROWS).map_err(store_error)?);
        Ok(Snapshot {
            rows,
            live: self.live,
            _reading: self.reading.clone(),
            _database: self.database.clone(),
        })
    }

    /// Returns to the file system every block that the last commit does not use. While a snapshot of an earlier commit
    /// exists, this does nothing and returns `false`.
    pub(super) fn trim(&self) -> io::Result<bool> {
        if self.read_earlier.iter().any(|reading| reading.strong_count() > 0) {
            return Ok(false);
        }
        let unsynced = self.checked.unsynced();
        let (file, mut used) = (&self.checked.file, unsynced.clone());
        layout::walk(file, &mut |page, _| used.insert(page.bytes()))?;
        for unused in used.gaps(&(BLOCK as u64..file.metadata()?.len())) {
            // On a system that cannot punch holes, the space is freed when the store is next copied.
            let _ =
                self.checked.change(Change::Punch { at: unused.start, length: unused.end - unused.start });
        }
        // Some file systems make the freed blocks available only after a sync.
        self.checked.change(Change::SyncAll).map(|()| true)
    }

    /// The total size of the keys and values, in bytes.
    pub(super) fn live(&self) -> u64 {
        self.live
    }

    pub(super) fn check_not_overwritten(&self) -> io::Result<()> {
        self.checked.check_not_overwritten()
    }

    pub(super) fn handle(&self) -> &fs::File {
        &self.checked.file
    }

    pub(super) fn allocated(&self) -> u64 {
        volume::allocated(&self.checked.file)
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        &self.checked.volume
    }
}
