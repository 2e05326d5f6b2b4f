//! Commits batches, and frees the disk space that a drained backlog leaves behind. The commit thread owns the
//! [`Writer`].
//!
//! redb reuses free pages but seldom releases them, and its compaction blocks all readers and writers. So a store that
//! is mostly empty is *shrunk*: it is copied to a new file in steps between commits, and the finished copy replaces it.
//! A nearly full disk may have no space for a copy, so there the file is also *trimmed*: holes are punched over its
//! free pages.

use std::fs;
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use redb::ReadableTable;
use tokio::time::Instant;

use super::file::{File, SIZE, Snapshot};
use super::incident;
use super::sync_marker::{SyncMarker, Synced};
use super::volume::{self, Volume};
use super::{removal, salvage};
use waypost_core::{WriteBatch, restored_row};

/// How long the store must stay mostly empty before it is shrunk. Steady traffic empties and refills it all the time.
const SHRINK_DELAY: Duration = Duration::from_secs(5);

/// The pause after a failed copy. The likeliest cause is a lack of space.
const AFTER_FAILURE: Duration = Duration::from_secs(600);

/// Wasted space up to this many bytes is never worth a copy.
const SLACK_BYTES: u64 = 4 << 20;

/// How long a store that has gained wasted space waits before it considers a trim.
const TRIM_DELAY: Duration = Duration::from_secs(1);

/// The least new waste that is worth a trim. For a large store the threshold is a thirty-second of its rows.
const TRIM_BYTES: u64 = 1 << 20;

/// The most bytes that one step of a copy moves, which bounds how long a commit waits behind it.
const STEP_BYTES: usize = 1 << 20;
const STEP_ROWS: usize = 4096;

/// A copy in progress: a new file that holds every row up to the key `up_to`.
struct Copy {
    file: File,
    up_to: Vec<u8>,
}

pub(in crate::driver) struct Writer {
    path: PathBuf,
    pub(super) file: File,
    marker: SyncMarker,
    /// The most bytes that the file has held. Shrinking only after half of that has gone keeps the total cost of copies
    /// below the cost of the writes.
    peak: u64,
    shrink_at: Option<Instant>,
    copy: Option<Copy>,
    /// The smallest gap between the file's size on disk and the size of its rows since it was last trimmed.
    overhead: u64,
    trim_at: Option<Instant>,
}

/// The path at which a new store file is built before it is renamed to `path`. A crash therefore cannot leave a partial
/// store, and a store file that is empty is never mistaken for a new site's.
pub(super) fn draft(path: &Path) -> PathBuf {
    path.with_extension("new")
}

impl Writer {
    /// Opens the store at `path`, or creates one. Writes a report if the store lacks commits that were confirmed.
    pub(in crate::driver) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let _ = fs::remove_file(draft(path));
        incident::finish_replacing(path, volume)?;
        let is_missing = !path.try_exists()?;
        if is_missing {
            drop(File::create(&draft(path), volume)?);
            fs::rename(draft(path), path)?;
        }
        // The last run may have ended between a rename and its sync.
        volume.sync_name(path)?;
        let file = File::open(path, volume)?;
        let mut writer = Self {
            path: path.into(),
            peak: file.allocated(),
            file,
            marker: SyncMarker::of(path),
            shrink_at: None,
            copy: None,
            overhead: 0,
            trim_at: None,
        };
        let found = writer.file.version;
        match Synced::read(path).map(|synced| synced.version).filter(|&confirmed| !found.includes(confirmed))
        {
            Some(confirmed) => {
                // Write the report first, because the commit updates the sync marker and so destroys the evidence.
                salvage::report_rollback(path, volume, (!is_missing).then_some(found), confirmed)?;
                writer.file.version = confirmed;
                let [key, value] = restored_row();
                writer.commit(&WriteBatch::new([(key, Some(value))].into()))?;
            }
            None => writer.note_sync()?,
        }
        writer.schedule_maintenance();
        Ok(writer)
    }

    fn note_sync(&mut self) -> io::Result<()> {
        self.marker.note(self.file.volume(), self.file.synced()?);
        Ok(())
    }

    /// Whether a restart would open this file.
    pub(super) fn is_at_path(&self) -> io::Result<bool> {
        removal::is_at_path(self.file.handle(), &self.path, self.volume())
    }

    /// Copies a file that has been removed back to the store's path. Call [`reopen`](Self::reopen) before the next
    /// commit.
    pub(super) fn put_back(&mut self) -> io::Result<()> {
        self.copy = None;
        removal::put_back(self.file.handle(), &self.path, self.volume())
    }

    /// Switches to the file that has been put back. Returns the old file, which must stay open while it is being read.
    pub(super) fn reopen(&mut self) -> Result<File, redb::Error> {
        let file = File::open(&self.path, self.volume())?;
        let old = std::mem::replace(&mut self.file, file);
        self.note_sync()?;
        Ok(old)
    }

    /// Saves the file's contents if it has been removed. Call this before the file is closed.
    pub(super) fn save_if_removed(&mut self) -> io::Result<()> {
        if self.is_at_path().unwrap_or(true) {
            Ok(())
        } else if self.volume().check_folder().is_ok() {
            self.put_back()
        } else {
            removal::rescue(self.file.handle(), &self.path, self.volume());
            Ok(())
        }
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot, redb::Error> {
        self.file.snapshot()
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        self.file.volume()
    }

    pub(super) fn commit(&mut self, batch: &WriteBatch) -> Result<(), redb::Error> {
        let changes = || batch.iter().map(|(key, value)| (&key[..], value.as_deref()));
        self.file.version.commits += 1;
        self.file.commit(changes())?;
        self.file.check_not_overwritten()?;
        self.note_sync()?;
        if let Some(Copy { file, up_to }) = &mut self.copy
            && let Err(error) = file.commit(changes().take_while(|(key, _)| *key <= &up_to[..]))
        {
            self.give_up(&error);
        }
        self.schedule_maintenance();
        Ok(())
    }

    /// Schedules or cancels the next trim and the next shrink, according to how much space the file wastes.
    fn schedule_maintenance(&mut self) {
        let (live, allocated) = (self.file.live(), self.file.allocated());
        self.overhead = self.overhead.min(allocated.saturating_sub(live));
        let is_wasteful = allocated > live + self.overhead + TRIM_BYTES.max(live / 32);
        self.trim_at = is_wasteful.then(|| self.trim_at.unwrap_or_else(|| Instant::now() + TRIM_DELAY));
        self.peak = self.peak.max(live);
        let has_drained = 2 * live < self.peak;
        let is_mostly_empty = allocated > live.saturating_mul(3).saturating_add(SLACK_BYTES);
        if has_drained && is_mostly_empty {
            self.shrink_at.get_or_insert_with(|| Instant::now() + SHRINK_DELAY);
        } else if self.copy.is_none() {
            self.shrink_at = None;
        }
    }

    /// When to call [`trim`](Self::trim).
    pub(super) fn trim_at(&self) -> Option<Instant> {
        self.trim_at
    }

    /// Releases the free pages, if the disk's free space is less than the store's size or than the largest reserve.
    pub(super) fn trim(&mut self) -> Result<(), redb::Error> {
        self.trim_at = None;
        let is_short = self.volume().free() < self.file.allocated().max(volume::reserve_for(u64::MAX));
        if is_short && self.file.trim()? {
            self.overhead = u64::MAX;
        }
        self.schedule_maintenance();
        Ok(())
    }

    /// When to call [`shrink`](Self::shrink).
    pub(super) fn shrink_at(&self) -> Option<Instant> {
        self.shrink_at
    }

    /// Runs one step of the copy. After the last step, returns the old file, which must stay open while it is being
    /// read.
    pub(super) fn shrink(&mut self) -> Result<Option<File>, redb::Error> {
        if !self.copy_more().inspect_err(|error| self.give_up(error)).unwrap_or(false) {
            return Ok(None);
        }
        let Copy { file, .. } = self.copy.take().expect("the copy has just been finished");
        (self.peak, self.shrink_at, self.overhead) = (file.live(), None, u64::MAX);
        let old = std::mem::replace(&mut self.file, file);
        // Until the new name is durable, a power cut could bring back the old file without later commits.
        self.volume().sync_name(&self.path)?;
        self.note_sync()?;
        Ok(Some(old))
    }

    /// Copies the next rows. Returns whether the copy is complete and has replaced the store.
    fn copy_more(&mut self) -> Result<bool, redb::Error> {
        let volume = self.file.volume();
        // A copy must not use up the reserve.
        let space_for_copy = if self.copy.is_some() { 0 } else { 2 * self.file.live() };
        if volume.free() < 2 * SLACK_BYTES + space_for_copy {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(Copy { file: File::create(&draft(&self.path), volume)?, up_to: SIZE.into() }),
        };
        let snapshot = self.file.snapshot()?;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for row in snapshot.range((Excluded(&copy.up_to[..]), Unbounded))?.take(STEP_ROWS) {
            let (key, value) = row?;
            bytes += value.value().len();
            rows.push((key, value));
            if bytes >= STEP_BYTES {
                break;
            }
        }
        copy.file.version = self.file.version;
        copy.file.commit(rows.iter().map(|(key, value)| (key.value(), Some(value.value()))))?;
        let whole = rows.len() < STEP_ROWS && bytes < STEP_BYTES;
        if let Some(last) = rows.last().map(|(key, _)| key.value().to_vec()) {
            drop(rows);
            copy.up_to = last;
        }
        if whole {
            if !removal::is_at_path(copy.file.handle(), &draft(&self.path), volume)? {
                return Err(io::Error::other("the new copy has been removed").into());
            }
            fs::rename(draft(&self.path), &self.path)?;
        }
        Ok(whole)
    }

    fn give_up(&mut self, error: &redb::Error) {
        tracing::warn!("cannot shrink the store: {error}; nothing is lost, and it is tried again later");
        (self.copy, self.shrink_at) = (None, Some(Instant::now() + AFTER_FAILURE));
        let _ = fs::remove_file(draft(&self.path));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use bytes::Bytes;
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn rows(writer: &Writer) -> BTreeMap<Bytes, Bytes> {
        let snapshot = writer.snapshot().unwrap();
        let rows = snapshot.range((Excluded(SIZE), Unbounded)).unwrap().map(Result::unwrap);
        rows.map(|(key, value)| (key.value().to_vec().into(), value.value().to_vec().into())).collect()
    }

    fn key(number: u16) -> Bytes {
        number.to_be_bytes().to_vec().into()
    }

    /// Fills a store with 40 MB, and then deletes all but an eighth.
    fn drained(path: &Path) -> Writer {
        let mut writer = Writer::open(path, &Arc::default()).unwrap();
        let full = (0..640).map(|number| (key(number), Some(vec![number as u8; 63_000].into())));
        writer.commit(&WriteBatch::new(full.collect())).unwrap();
        assert_eq!(writer.shrink_at(), None);
        let gone = (0..640).filter(|number| number % 8 > 0).map(|number| (key(number), None));
        writer.commit(&WriteBatch::new(gone.collect())).unwrap();
        assert!(writer.shrink_at().is_some());
        writer
    }

    #[test]
    fn shrinking_keeps_commits_made_between_steps_and_survives_a_crash() {
        for seed in 0..4 {
            let (dir, mut rng) = (tempfile::tempdir().unwrap(), ChaCha8Rng::seed_from_u64(seed));
            let path = dir.path().join("store.redb");
            let mut writer = drained(&path);
            let (mut model, before, mut steps) = (rows(&writer), writer.file.allocated(), 0);
            while writer.shrink().unwrap().is_none() {
                let change = |_| (key(rng.random_range(0..700)), rng.random_bool(0.7).then(|| key(steps)));
                let batch = WriteBatch::new((0..20).map(change).collect());
                writer.commit(&batch).unwrap();
                for (key, value) in BTreeMap::clone(&batch) {
                    drop(if let Some(value) = value { model.insert(key, value) } else { model.remove(&key) });
                }
                steps += 1;
                if u64::from(steps) == seed {
                    drop(writer);
                    writer = Writer::open(&path, &Arc::default()).unwrap();
                    assert!(writer.shrink_at().is_some() && !draft(&path).exists());
                }
            }
            assert!(steps >= 3 && writer.file.allocated() < before / 4 && writer.shrink_at().is_none());
            drop(writer);
            let writer = Writer::open(&path, &Arc::default()).unwrap();
            assert!(rows(&writer) == model, "seed {seed}");
            let live: usize = model.iter().map(|(key, value)| key.len() + value.len()).sum();
            assert_eq!(writer.file.live(), live as u64);
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn trimming_takes_no_page_that_is_in_use_or_is_being_read() {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), ChaCha8Rng::seed_from_u64(1));
        let path = dir.path().join("store.redb");
        let mut writer = drained(&path);
        let (mut model, before) = (rows(&writer), writer.file.allocated());
        for round in 0..30 {
            let earlier = writer.snapshot().unwrap();
            let share = if round % 10 < 6 { 0.9 } else { 0.02 };
            let change = |_| {
                let value = vec![round; [1, 900, 900, 5000][rng.random_range(0..4)]];
                (key(rng.random_range(600..3000)), rng.random_bool(share).then(|| value.into()))
            };
            let batch = WriteBatch::new((0..1500).map(change).collect());
            writer.commit(&batch).unwrap();
            for (key, value) in BTreeMap::clone(&batch) {
                drop(if let Some(value) = value { model.insert(key, value) } else { model.remove(&key) });
            }
            assert!(!writer.file.trim().unwrap());
            drop(earlier);
            assert!(writer.file.trim().unwrap());
            // A copy of the file is what a crash would leave.
            fs::copy(&path, dir.path().join("crashed")).unwrap();
            assert!(
                round % 5 > 0
                    || rows(&Writer::open(&dir.path().join("crashed"), &Arc::default()).unwrap()) == model
            );
        }
        assert!(writer.file.allocated() < before / 4);
        drop(writer);
        assert!(rows(&Writer::open(&path, &Arc::default()).unwrap()) == model);
    }

    #[test]
    fn failed_shrink_leaves_the_store_usable() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store.redb");
        let mut writer = drained(&path);
        fs::create_dir(draft(&path)).unwrap();
        assert!(writer.shrink().unwrap().is_none());
        writer.commit(&WriteBatch::new([(key(1), Some(key(1)))].into())).unwrap();
        assert!(writer.shrink_at().unwrap() > Instant::now() + AFTER_FAILURE / 2);
        assert_eq!(rows(&writer).len(), 81);
    }
}
