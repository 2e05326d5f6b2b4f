//! One redb database file, with the single table that holds the core's rows.
//!
//! Each commit also updates the [`SIZE`] row. The writer, the salvage and the backup's dump and load all use redb
//! through this module.

use std::fs;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Weak};

use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use waypost_site::files;

use super::change::Change;
use super::checked_file::CheckedFile;
use super::layout::{self, BLOCK};
use super::rewrite;
use super::sync_marker::{Synced, Version};
use super::volume::{self, Volume};

pub(super) const TABLE: &str = "rows";
const ROWS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new(TABLE);

/// The key of the row that holds the total size of all other rows, and the store's [`Version`]. The row shares a page
/// with the core's first row, which every commit writes anyway.
pub(super) const SIZE: &[u8] = &[];

/// Decodes the [`SIZE`] row. In store format 1 the row has no version.
pub(super) fn size_and_version(row: &[u8]) -> (u64, Option<Version>) {
    let mut numbers = row.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let (size, version) = (numbers.next().unwrap_or(0), numbers.next().zip(numbers.next()));
    (size, version.map(|(store, commits)| Version { store, commits }))
}

/// The size of redb's page cache, in bytes. The operating system caches the file too, so a larger one gains little.
const CACHE_BYTES: usize = 8 << 20;

/// The store size from which commits use redb's quick repair. That costs a second sync for each commit, but saves
/// reading every row after a crash. Tests use a lower threshold, so that small stores cross it.
const QUICK_REPAIR_BYTES: u64 = if cfg!(test) { 1 << 20 } else { 128 << 20 };

type Rows = ReadOnlyTable<&'static [u8], &'static [u8]>;

/// A read-only view of the rows after one commit. A snapshot keeps its file open.
#[derive(Clone)]
pub(super) struct Snapshot {
    rows: Arc<Rows>,
    /// The total size of the keys and values, in bytes.
    pub(super) live: u64,
    _reading: Arc<()>,
    _database: Arc<Database>,
}

impl Deref for Snapshot {
    type Target = Rows;

    fn deref(&self) -> &Rows {
        &self.rows
    }
}

pub(super) struct File {
    database: Arc<Database>,
    checked: CheckedFile,
    live: u64,
    /// The version that the next commit will store.
    pub(super) version: Version,
    /// A token that every snapshot of the last commit holds.
    reading: Arc<()>,
    /// The tokens of earlier commits. While one is alive, a snapshot is still reading that commit.
    read_earlier: Vec<Weak<()>>,
}

impl File {
    /// Opens the file, and repairs it after a crash. Everything in the opened file is durable.
    pub(super) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let checked = CheckedFile::new(files::private().read(true).open(path)?, volume.clone())?;
        let header = checked.header()?;
        if !header.is_intact {
            return Err(layout::damage("the file does not have a store's header").into());
        }
        rewrite::last_commit(&checked, &header, Synced::read(path))?;
        // If the last commit may be torn, only redb can decide whether to keep it, so its checksums are loaded
        // afterwards.
        if header.is_complete {
            checked.load_checksums()?;
        }
        let mut file = Self::on(checked)?;
        if !header.is_complete {
            file.checked.load_checksums()?;
        }
        if let Some((live, version)) = file.snapshot()?.get(SIZE)?.map(|row| size_and_version(row.value())) {
            (file.live, file.version) = (live, version.unwrap_or(file.version));
        }
        Ok(file)
    }

    /// Creates an empty store file, overwriting any file at `path`.
    pub(super) fn create(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let handle = files::private().read(true).create(true).truncate(true).open(path)?;
        let mut file = Self::on(CheckedFile::new(handle, volume.clone())?)?;
        file.commit([])?;
        Ok(file)
    }

    fn on(checked: CheckedFile) -> Result<Self, redb::Error> {
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(checked.clone())?;
        Ok(Self {
            database: Arc::new(database),
            checked,
            live: 0,
            version: Version::of_new_store(),
            reading: Arc::default(),
            read_earlier: Vec::new(),
        })
    }

    /// Writes rows atomically and durably. A value of `None` deletes its row.
    pub(super) fn commit<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<(), redb::Error> {
        self.read_earlier.retain(|reading| reading.strong_count() > 0);
        self.read_earlier.push(Arc::downgrade(&std::mem::take(&mut self.reading)));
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
        let numbers = [self.live, self.version.store, self.version.commits].map(u64::to_le_bytes);
        rows.insert(SIZE, numbers.as_flattened())?;
        drop(rows);
        transaction.set_quick_repair(self.live >= QUICK_REPAIR_BYTES);
        Ok(transaction.commit()?)
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot, redb::Error> {
        let rows = Arc::new(self.database.begin_read()?.open_table(ROWS)?);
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

    /// The record of the last commit, for the sync marker.
    pub(super) fn synced(&self) -> io::Result<Synced> {
        let transaction = self.checked.header()?.commits[0].map_or(0, |commit| commit.number);
        Ok(Synced { version: self.version, transaction })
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
