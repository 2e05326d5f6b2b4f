//! Commits batches, and makes checkpoints. The commit thread owns the [`Writer`].
//!
//! A commit writes its large values and its journal record to the data file, and syncs that file once. A *checkpoint*
//! moves what is left of the journal's rows to redb. Readers see a commit only after it is durable, and the blocks of a
//! deleted value are reused only after that.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use waypost_site::files;

use super::allocator::Allocator;
use super::change::Change;
use super::compaction::Compaction;
use super::data_file::{DataFile, JOURNAL_BYTES, LARGE_VALUE};
use super::file::File;
use super::journal::{Journal, Record, Writes};
use super::layout::BLOCK;
use super::overlay::{ROW_OVERHEAD, Update};
use super::recovery::{self, Opened};
use super::removal::{self, OpenFiles};
use super::sync_marker::{SyncMarker, Version};
use super::view::{SharedView, View};
use super::volume::Volume;
use waypost_core::{StoreError, WriteBatch, restored_row};

/// The most [weight](super::overlay::Overlay::weight) that may wait for a checkpoint. It bounds the overlay's memory and
/// the time that a checkpoint takes, and it must fit in the smallest reserve in case the disk fills meanwhile.
const OVERLAY_BYTES: usize = 1 << 20;

/// The longest that a commit stays only in the journal.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(5);

/// How long freed blocks are kept for reuse. Steady traffic empties and refills the store all the time.
const RELEASE_DELAY: Duration = Duration::from_secs(5);

/// Up to this many bytes of freed blocks are kept for good, unless the disk is short of space.
const KEPT_BYTES: u64 = 4 << 20;

/// The most bytes that are released between two commits.
const RELEASE_STEP_BYTES: u64 = 8 << 20;

/// One of the store's two files.
#[derive(Clone, Copy)]
pub(super) enum StoreFile {
    Redb,
    Data,
}

pub(super) struct Writer {
    path: PathBuf,
    file: File,
    data: DataFile,
    /// The length that the data file should have, given this process's writes.
    data_length: u64,
    journal: Journal,
    allocator: Allocator,
    view: SharedView,
    marker: SyncMarker,
    /// The version of the last commit.
    version: Version,
    /// Whether anything has been committed since the store was opened. The first commit bypasses the journal, because
    /// it may raise the store's format, and an older agent looks for the format in redb.
    has_committed: bool,
    checkpoint_at: Option<Instant>,
    release_at: Option<Instant>,
    compaction: Compaction,
}

/// Closes a file that has been replaced on another thread, because freeing the blocks of a large one is slow.
fn close_in_background(file: File) {
    let _ = std::thread::Builder::new().spawn(move || drop(file));
}

impl Writer {
    /// Opens the store at `path`, or creates one. Writes a report if the store lacks commits that were confirmed.
    pub(super) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        let Opened { file, data, allocator, overlay, version, has_lost_commits } =
            recovery::open(path, volume)?;
        let needs_checkpoint = version != file.version;
        let mut writer = Self {
            path: path.into(),
            view: SharedView::new(View::new(file.snapshot()?, overlay, data.clone())),
            compaction: Compaction::new(path, &file),
            data_length: data.length()?,
            file,
            data,
            journal: Journal::default(),
            allocator,
            marker: SyncMarker::of(path),
            version,
            has_committed: false,
            checkpoint_at: None,
            release_at: None,
        };
        if has_lost_commits {
            let [key, value] = restored_row();
            writer.commit(&WriteBatch::new([(key, Some(value))].into()))?;
            writer.has_committed = false;
        } else if needs_checkpoint {
            writer.checkpoint(&Writes::new())?;
        }
        writer.finish_change();
        Ok(writer)
    }

    pub(super) fn view(&self) -> &SharedView {
        &self.view
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        self.file.volume()
    }

    /// Makes a batch durable, and then visible. After an error the writer must be dropped.
    pub(super) fn commit(&mut self, batch: &WriteBatch) -> Result<(), StoreError> {
        self.reclaim();
        let used_before = self.allocator.used_bytes();
        let writes =
            batch.iter().map(|(key, value)| Ok((key.clone(), self.store_value(key, value.as_ref())?)));
        let writes = writes.collect::<io::Result<Writes>>()?;
        let has_large_values = self.allocator.used_bytes() > used_before;
        let update = {
            let view = self.view.read();
            view.overlay.plan(&view.checkpoint, writes)?
        };
        update.freed.iter().for_each(|extent| self.allocator.retire(extent.blocks()));
        self.version.commits += 1;
        if let Some(record) = self.record_for(&update) {
            self.grow_data_file(JOURNAL_BYTES)?;
            self.journal.append(&self.data, record)?;
            self.data.change(Change::Sync)?;
            self.view.write().overlay.apply(update);
        } else {
            if has_large_values {
                self.data.change(Change::Sync)?;
            }
            self.checkpoint(&update.writes)?;
        }
        self.has_committed = true;
        self.check_not_overwritten()?;
        self.finish_change();
        Ok(())
    }

    /// Returns what a row stores for a value. A large value is written to the data file, and its row points to it.
    fn store_value(&mut self, key: &[u8], value: Option<&Bytes>) -> io::Result<Option<Bytes>> {
        let Some(large) = value.filter(|value| value.len() >= LARGE_VALUE) else { return Ok(value.cloned()) };
        let at = self.allocator.allocate(large.len().next_multiple_of(BLOCK) as u64);
        self.grow_data_file(self.allocator.end())?;
        let extent = self.data.write_value(at, large)?;
        self.data.note_use(extent);
        Ok(Some(extent.pointer(key)))
    }

    fn grow_data_file(&mut self, length: u64) -> io::Result<()> {
        /// The file grows in steps of this many bytes, so that most values need no system call for it.
        const STEP: u64 = 1 << 20;
        if length > self.data_length {
            self.resize_data_file(length.next_multiple_of(STEP))?;
        }
        Ok(())
    }

    fn resize_data_file(&mut self, length: u64) -> io::Result<()> {
        self.data_length = length;
        self.data.change(Change::Resize { length })
    }

    /// The journal's record of a commit, or `None` if the commit must be part of a checkpoint instead.
    fn record_for(&self, update: &Update) -> Option<Record> {
        let weight = self.view.read().overlay.weight() + update.weight();
        let may_wait = self.has_committed && weight <= self.overlay_limit();
        may_wait
            .then(|| Record::new(self.version, &update.writes))
            .filter(|it| self.journal.has_space_for(it))
    }

    /// The most weight that may wait for a checkpoint now. The disk must have space for that checkpoint even if every
    /// row is in a page of its own, or the store could neither make it nor drain.
    fn overlay_limit(&self) -> usize {
        let rows = self.volume().last_spare() / BLOCK as u64;
        usize::try_from(rows).unwrap_or(usize::MAX).saturating_mul(ROW_OVERHEAD).min(OVERLAY_BYTES)
    }

    /// Commits the overlay to redb, followed by `writes`, and empties the journal.
    fn checkpoint(&mut self, writes: &Writes) -> Result<(), StoreError> {
        self.version = self.version.with_new_salt();
        (self.file.version, self.file.extents) = (self.version, self.allocator.used());
        let view = self.view.read();
        let changes =
            view.overlay.changes().chain(writes.iter().map(|(key, value)| (&key[..], value.as_deref())));
        self.file.commit(changes.clone())?;
        self.compaction.follow(&self.file, changes);
        drop(view);
        let snapshot = self.file.snapshot()?;
        let mut view = self.view.write();
        let outdated = (std::mem::replace(&mut view.checkpoint, snapshot), std::mem::take(&mut view.overlay));
        // Free the old rows only after the lock, so that readers do not wait for that.
        drop((view, outdated));
        self.journal.restart();
        self.checkpoint_at = None;
        Ok(())
    }

    /// Notes a commit or a checkpoint that is durable, and schedules the maintenance that it calls for.
    fn finish_change(&mut self) {
        self.marker.note(self.file.volume(), self.version);
        let weight = {
            let mut view = self.view.write();
            view.large_bytes = self.allocator.used_bytes();
            view.overlay.weight()
        };
        // A checkpoint that is made before the journal is full runs between two commits, and often delays neither.
        if self.journal.len() > JOURNAL_BYTES / 8 * 7 || weight > OVERLAY_BYTES / 4 * 3 {
            self.checkpoint_at = Some(Instant::now());
        } else if self.journal.len() > 0 {
            self.checkpoint_at.get_or_insert_with(|| Instant::now() + CHECKPOINT_DELAY);
        }
        self.reclaim();
    }

    /// Frees the blocks of deleted values, unless a backup may still read them, and schedules their release.
    fn reclaim(&mut self) {
        if !self.view.read().has_clones() {
            self.allocator.reclaim();
        }
        let unreleased = self.allocator.unreleased_bytes();
        if unreleased > 0 && self.volume().is_nearly_full() {
            self.release_at = Some(Instant::now());
        } else if unreleased > KEPT_BYTES {
            self.release_at.get_or_insert_with(|| Instant::now() + RELEASE_DELAY);
        }
    }

    /// Returns some of the data file's free blocks to the file system.
    pub(super) fn release(&mut self) -> io::Result<()> {
        let mut budget = RELEASE_STEP_BYTES;
        while budget > 0
            && let Some(range) = self.allocator.next_to_release(budget)
        {
            let length = range.end - range.start;
            // On a system that cannot punch holes, only the free blocks at the end of the file are released.
            let _ = self.data.change(Change::Punch { at: range.start, length });
            budget -= length;
        }
        if self.allocator.unreleased_bytes() == 0 {
            self.release_at = None;
            if self.data_length > self.allocator.end() {
                self.resize_data_file(self.allocator.end())?;
            }
            // Some file systems make the freed blocks available only after a sync.
            self.data.change(Change::SyncAll)?;
        }
        Ok(())
    }

    /// When to call [`maintain`](Self::maintain), if no commit comes before.
    pub(super) fn next_maintenance(&self) -> Option<Instant> {
        [self.checkpoint_at, self.release_at, self.compaction.next_step()].into_iter().flatten().min()
    }

    /// Does one step of each kind of maintenance that is due.
    pub(super) fn maintain(&mut self) -> Result<(), StoreError> {
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= Instant::now());
        if is_due(self.checkpoint_at) || self.view.read().overlay.weight() > self.overlay_limit() {
            self.empty_journal()?;
        }
        self.reclaim();
        if is_due(self.release_at) {
            self.release()?;
        }
        if is_due(self.compaction.trim_at()) {
            self.compaction.trim(&self.file)?;
        }
        if is_due(self.compaction.shrink_at())
            && let Some(old) = self.shrink()?
        {
            close_in_background(old);
        }
        Ok(())
    }

    /// Makes a checkpoint, unless the journal is empty.
    pub(super) fn empty_journal(&mut self) -> Result<(), StoreError> {
        if self.journal.len() > 0 {
            self.checkpoint(&Writes::new())?;
            self.finish_change();
        }
        Ok(())
    }

    /// Runs one step of copying redb's file. After the last step the copy is in use, and the old file is returned.
    pub(super) fn shrink(&mut self) -> Result<Option<File>, StoreError> {
        let Some(copy) = self.compaction.shrink(&self.file) else { return Ok(None) };
        let old = self.switch_to(copy)?;
        // Until the new name is durable, a power cut could bring back the old file without later checkpoints.
        self.volume().sync_name(&self.path)?;
        Ok(Some(old))
    }

    /// Replaces redb's file with one that has the same rows, and returns the old file.
    fn switch_to(&mut self, file: File) -> Result<File, StoreError> {
        let snapshot = file.snapshot()?;
        self.compaction = Compaction::new(&self.path, &file);
        self.view.write().checkpoint = snapshot;
        Ok(std::mem::replace(&mut self.file, file))
    }

    /// Fails if another program has written over one of the files, as `cp` does.
    pub(super) fn check_not_overwritten(&self) -> io::Result<()> {
        self.file.check_not_overwritten()?;
        if self.data.length()? < self.data_length || !self.journal.is_in_place(&self.data)? {
            return Err(io::Error::other(format!("another program has overwritten {}", files::DATA)));
        }
        Ok(())
    }

    /// Both files of the store, each with the path at which a restart would look for it.
    fn files(&self) -> OpenFiles<'_> {
        [(self.file.handle(), self.path.clone()), (self.data.handle(), files::data_file(&self.path))]
    }

    /// The files that a restart would not find at their paths.
    pub(super) fn removed(&self) -> io::Result<Vec<StoreFile>> {
        let mut removed = Vec::new();
        for (which, (file, path)) in [StoreFile::Redb, StoreFile::Data].into_iter().zip(self.files()) {
            if !removal::is_at_path(file, &path, self.volume())? {
                removed.push(which);
            }
        }
        Ok(removed)
    }

    /// Copies a file that has been removed back to its path. Pass the copy to [`adopt`](Self::adopt) before the next
    /// commit.
    pub(super) fn put_back(&mut self, which: StoreFile) -> io::Result<fs::File> {
        self.compaction.abandon_copy();
        let (file, path) = &self.files()[which as usize];
        removal::put_back(file, path, self.volume())
    }

    /// Switches to a file that has been put back.
    pub(super) fn adopt(&mut self, which: StoreFile, copy: fs::File) -> Result<(), StoreError> {
        match which {
            StoreFile::Redb => close_in_background(self.switch_to(File::of_handle(copy, self.volume())?)?),
            StoreFile::Data => {
                self.data = DataFile::of_handle(copy, self.volume());
                self.view.write().data = self.data.clone();
            }
        }
        self.finish_change();
        Ok(())
    }

    /// Saves the contents of the files if they have been removed. Call this before they are closed.
    pub(super) fn save_if_removed(&mut self) -> io::Result<()> {
        let removed = self.removed().unwrap_or_default();
        if !removed.is_empty() && self.volume().check_folder().is_err() {
            removal::rescue(&self.files(), self.volume());
            return Ok(());
        }
        removed.into_iter().try_for_each(|which| self.put_back(which).map(drop))
    }

    #[cfg(test)]
    pub(super) fn file(&self) -> &File {
        &self.file
    }

    #[cfg(test)]
    pub(super) fn compaction(&self) -> &Compaction {
        &self.compaction
    }
}
