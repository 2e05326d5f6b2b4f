//! One redb file, with one table.

use std::fs;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Weak};

use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use waypost_site::files;

use super::change::Change;
use super::guard::Guard;
use super::layout::{self, BLOCK};
use super::rewrite;
use super::volume::{self, Volume};
use super::witness::{Synced, Version};

pub(super) const TABLE: &str = "rows";
const ROWS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new(TABLE);

/// The key of the row that counts the bytes of all others, and holds the store's [`Version`]. It shares a page with the
/// core's first row, which every commit writes anyway.
pub(super) const SIZE: &[u8] = &[];

/// Reads that row. In format 1 it has no version.
pub(super) fn size_and_version(row: &[u8]) -> (u64, Option<Version>) {
    let mut numbers = row.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let (size, version) = (numbers.next().unwrap_or(0), numbers.next().zip(numbers.next()));
    (size, version.map(|(store, commits)| Version { store, commits }))
}

/// The bytes of redb's page cache. The system's cache stands behind it, so more would buy little.
const CACHE_BYTES: usize = 8 << 20;

/// After a crash redb reads every row, unless each commit pays for a second sync. From this size on, it does.
/// Tests cross that line with small stores.
const QUICK_REPAIR_BYTES: u64 = if cfg!(test) { 1 << 20 } else { 128 << 20 };

type Rows = ReadOnlyTable<&'static [u8], &'static [u8]>;

/// The rows as one commit left them. It keeps its file open.
#[derive(Clone)]
pub(super) struct Snapshot {
    rows: Arc<Rows>,
    /// The bytes of its keys and values.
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
    guard: Guard,
    live: u64,
    /// What the next commit stores.
    pub(super) version: Version,
    /// Shared by the snapshots of the last commit, and the same of each earlier one that may still have any.
    reading: Arc<()>,
    read_earlier: Vec<Weak<()>>,
}

impl File {
    /// After a crash this repairs the file. All that the opened file holds is durable.
    pub(super) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let guard = Guard::new(files::private().read(true).open(path)?, volume.clone())?;
        let header = guard.header()?;
        if !header.is_sound {
            return Err(layout::damage("its header is not a store's").into());
        }
        rewrite::last_commit(&guard, &header, Synced::read(path))?;
        // Of a commit that may be torn, only redb can say whether it stands.
        if header.is_settled {
            guard.survey()?;
        }
        let mut file = Self::on(guard)?;
        if !header.is_settled {
            file.guard.survey()?;
        }
        if let Some((live, version)) = file.snapshot()?.get(SIZE)?.map(|row| size_and_version(row.value())) {
            (file.live, file.version) = (live, version.unwrap_or(file.version));
        }
        Ok(file)
    }

    /// Makes an empty one, in place of whatever is at `path`.
    pub(super) fn create(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let handle = files::private().read(true).create(true).truncate(true).open(path)?;
        let mut file = Self::on(Guard::new(handle, volume.clone())?)?;
        file.commit([])?;
        Ok(file)
    }

    fn on(guard: Guard) -> Result<Self, redb::Error> {
        let database = Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(guard.clone())?;
        Ok(Self {
            database: Arc::new(database),
            guard,
            live: 0,
            version: Version::of_new_store(),
            reading: Arc::default(),
            read_earlier: Vec::new(),
        })
    }

    /// Writes rows, or with `None` deletes them, durably and all or none.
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

    /// Gives the file system every block that the last commit does not use. Returns `false`, and does nothing, while
    /// an earlier one is being read.
    pub(super) fn trim(&self) -> io::Result<bool> {
        if self.read_earlier.iter().any(|reading| reading.strong_count() > 0) {
            return Ok(false);
        }
        let unsynced = self.guard.unsynced();
        let (file, mut used) = (&self.guard.file, unsynced.clone());
        layout::survey(file, &mut |page, _| used.insert(page.bytes()))?;
        for unused in used.gaps(&(BLOCK as u64..file.metadata()?.len())) {
            // Where the system cannot do this, the space comes back when the store is next copied.
            let _ = self.guard.change(Change::Punch { at: unused.start, length: unused.end - unused.start });
        }
        // Some file systems let others have the blocks only then.
        self.guard.change(Change::SyncAll).map(|()| true)
    }

    /// The bytes of its keys and values.
    pub(super) fn live(&self) -> u64 {
        self.live
    }

    /// What a witness should say of the last commit.
    pub(super) fn synced(&self) -> io::Result<Synced> {
        let transaction = self.guard.header()?.commits[0].map_or(0, |commit| commit.number);
        Ok(Synced { version: self.version, transaction })
    }

    pub(super) fn check_not_overwritten(&self) -> io::Result<()> {
        self.guard.check_not_overwritten()
    }

    pub(super) fn handle(&self) -> &fs::File {
        &self.guard.file
    }

    pub(super) fn allocated(&self) -> u64 {
        volume::allocated(&self.guard.file)
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        &self.guard.volume
    }
}
