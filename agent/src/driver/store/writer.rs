//! Committing, and giving back the disk that a drained backlog leaves behind.
//!
//! redb reuses free pages but seldom returns them, and its compaction stops all readers and writers until it
//! is done. So a store that has become mostly empty is copied to a new file instead, a piece at a time between
//! commits, and the copy takes its name once it is whole. A disk that is short of space may have none for a copy,
//! so there the free pages are also cut out of the file as it stands.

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
use super::volume::{self, Volume};
use super::witness::{Synced, Witness};
use super::{removal, salvage};
use crate::core::{WriteBatch, restored_row};

/// How long the store must stay mostly empty. Steady traffic empties and fills it all the time.
const CALM: Duration = Duration::from_secs(5);

/// The pause after a copy has failed, most likely for want of space.
const AFTER_FAILURE: Duration = Duration::from_secs(600);

/// The waste that is never worth a copy.
const SLACK_BYTES: u64 = 4 << 20;

/// How often a store that has gained this much waste, or a thirty-second of what it holds, looks whether its disk
/// is short of space.
const TRIM: (Duration, u64) = (Duration::from_secs(1), 1 << 20);

/// What one step copies, and so the most that a commit waits behind.
const STEP_BYTES: usize = 1 << 20;
const STEP_ROWS: usize = 4096;

/// A new file that holds every row up to a key.
struct Copy {
    file: File,
    up_to: Vec<u8>,
}

pub(in crate::driver) struct Writer {
    path: PathBuf,
    pub(super) file: File,
    witness: Witness,
    /// The most that the file has held. Waiting until half of that has gone keeps the cost of all copies
    /// below that of the writes.
    peak: u64,
    shrink_at: Option<Instant>,
    copy: Option<Copy>,
    /// The least that the file has taken beyond its rows since it was last trimmed.
    overhead: u64,
    trim_at: Option<Instant>,
}

/// Where a file is built, so that a crash cannot leave half of a store, and a store that has been emptied is
/// never mistaken for a new site's.
pub(super) fn draft(path: &Path) -> PathBuf {
    path.with_extension("new")
}

impl Writer {
    /// Opens the store at `path`, or makes one. If it lacks commits that were confirmed, that is reported.
    pub(in crate::driver) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, redb::Error> {
        let _ = fs::remove_file(draft(path));
        incident::finish_replacing(path, volume)?;
        let is_missing = !path.try_exists()?;
        if is_missing {
            drop(File::create(&draft(path), volume)?);
            fs::rename(draft(path), path)?;
        }
        // The last run may have ended between a renaming and its sync.
        volume.sync_name(path)?;
        let file = File::open(path, volume)?;
        let mut writer = Self {
            path: path.into(),
            peak: file.allocated(),
            file,
            witness: Witness::of(path),
            shrink_at: None,
            copy: None,
            overhead: 0,
            trim_at: None,
        };
        let found = writer.file.version;
        match Synced::read(path).map(|synced| synced.version).filter(|&confirmed| !found.includes(confirmed))
        {
            Some(confirmed) => {
                // The report comes first, since the commit puts an end to the evidence.
                salvage::report_rollback(path, volume, (!is_missing).then_some(found), confirmed)?;
                writer.file.version = confirmed;
                let [key, value] = restored_row();
                writer.commit(&WriteBatch::new([(key, Some(value))].into()))?;
            }
            None => writer.note_sync()?,
        }
        writer.plan();
        Ok(writer)
    }

    fn note_sync(&mut self) -> io::Result<()> {
        self.witness.note(self.file.volume(), self.file.synced()?);
        Ok(())
    }

    /// Whether a restart would open this file.
    pub(super) fn has_name(&self) -> io::Result<bool> {
        removal::has_name(self.file.handle(), &self.path, self.volume())
    }

    /// Gives the store's name to a copy of a file that has lost it. No commit may follow until [`reopen`](Self::reopen).
    pub(super) fn put_back(&mut self) -> io::Result<()> {
        self.copy = None;
        removal::put_back(self.file.handle(), &self.path, self.volume())
    }

    /// Goes on in the file that has been put back. Returns the old file, which must stay open while it is read.
    pub(super) fn reopen(&mut self) -> Result<File, redb::Error> {
        let file = File::open(&self.path, self.volume())?;
        let old = std::mem::replace(&mut self.file, file);
        self.note_sync()?;
        Ok(old)
    }

    /// Saves a file that has lost its name, before it is closed.
    pub(super) fn save_if_removed(&mut self) -> io::Result<()> {
        if self.has_name().unwrap_or(true) {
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
        self.plan();
        Ok(())
    }

    fn plan(&mut self) {
        let (live, allocated) = (self.file.live(), self.file.allocated());
        self.overhead = self.overhead.min(allocated.saturating_sub(live));
        let is_wasteful = allocated > live + self.overhead + TRIM.1.max(live / 32);
        self.trim_at = is_wasteful.then(|| self.trim_at.unwrap_or_else(|| Instant::now() + TRIM.0));
        self.peak = self.peak.max(live);
        if 2 * live < self.peak && allocated > live.saturating_mul(3).saturating_add(SLACK_BYTES) {
            self.shrink_at.get_or_insert_with(|| Instant::now() + CALM);
        } else if self.copy.is_none() {
            self.shrink_at = None;
        }
    }

    /// When to call [`trim`](Self::trim).
    pub(super) fn trim_at(&self) -> Option<Instant> {
        self.trim_at
    }

    /// Gives back the free pages, if the disk has less free than the store takes or its reserve may need.
    pub(super) fn trim(&mut self) -> Result<(), redb::Error> {
        self.trim_at = None;
        if self.volume().free() < self.file.allocated().max(volume::reserve_for(u64::MAX))
            && self.file.trim()?
        {
            self.overhead = u64::MAX;
        }
        self.plan();
        Ok(())
    }

    /// When to call [`shrink`](Self::shrink).
    pub(super) fn shrink_at(&self) -> Option<Instant> {
        self.shrink_at
    }

    /// Copies the next piece. After the last it returns the old file, which must stay open while it is read.
    pub(super) fn shrink(&mut self) -> Result<Option<File>, redb::Error> {
        if !self.copy_more().inspect_err(|error| self.give_up(error)).unwrap_or(false) {
            return Ok(None);
        }
        let Copy { file, .. } = self.copy.take().expect("it was just finished");
        (self.peak, self.shrink_at, self.overhead) = (file.live(), None, u64::MAX);
        let old = std::mem::replace(&mut self.file, file);
        // Until the new name is durable, a power cut could bring back the old file without later commits.
        self.volume().sync_name(&self.path)?;
        self.note_sync()?;
        Ok(Some(old))
    }

    /// Returns whether the copy is whole, and has taken the store's name.
    fn copy_more(&mut self) -> Result<bool, redb::Error> {
        let volume = self.file.volume();
        // A copy must not eat the reserve.
        if volume.free() < 2 * SLACK_BYTES + if self.copy.is_some() { 0 } else { 2 * self.file.live() } {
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
            if !removal::has_name(copy.file.handle(), &draft(&self.path), volume)? {
                return Err(io::Error::other("its copy has been removed").into());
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

    /// A store of 40 MB, of which an eighth is left.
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
    fn a_copy_misses_no_commit_that_comes_between_its_steps_and_a_crash_loses_none() {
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
    fn a_copy_that_cannot_be_made_harms_nothing() {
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
