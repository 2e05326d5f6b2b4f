//! Frees the space that a drained backlog leaves behind in redb's file. The [`Writer`](super::writer::Writer) runs its
//! steps between commits.
//!
//! redb reuses free pages but seldom releases them, and its own compaction blocks all readers and writers. So a file that
//! is mostly empty is *shrunk*: it is copied to a new file in steps, and the finished copy replaces it. A nearly full
//! disk may have no space for a copy, so there the file is also *trimmed*: holes are punched over its free pages.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::file::{File, HEAD, draft};
use super::overlay::{PAST_ALL_KEYS, after};
use super::{removal, volume};
use waypost_core::{StoreError, Tables};

/// How long the file must stay mostly empty before it is shrunk. Steady traffic empties and refills it all the time.
const SHRINK_DELAY: Duration = Duration::from_secs(5);

/// The pause after a failed copy. The likeliest cause is a lack of space.
const AFTER_FAILURE: Duration = Duration::from_secs(600);

/// Wasted space up to this many bytes is never worth a copy.
const SLACK_BYTES: u64 = 4 << 20;

/// How long a file that has gained wasted space waits before a trim is considered.
const TRIM_DELAY: Duration = Duration::from_secs(1);

/// The least new waste that is worth a trim. For a large file the threshold is a thirty-second of its rows.
const TRIM_BYTES: u64 = 1 << 20;

/// A step of a copy ends when it has this many bytes or rows, which bounds how long a commit waits behind it.
const STEP_BYTES: usize = 1 << 20;
const STEP_ROWS: usize = 4096;

/// How many rows a step reads at a time.
const ROWS_PER_READ: usize = 8;

/// A copy in progress: a new file that holds every row up to the key `up_to`.
struct Copy {
    file: File,
    up_to: Bytes,
}

pub(super) struct Compaction {
    path: PathBuf,
    /// The most bytes that the file has held. Shrinking only after half of that has gone keeps the total cost of copies
    /// below the cost of the writes.
    peak: u64,
    shrink_at: Option<Instant>,
    copy: Option<Copy>,
    /// The smallest gap between the file's size on disk and the size of its rows since it was last trimmed.
    overhead: u64,
    trim_at: Option<Instant>,
}

impl Compaction {
    pub(super) fn new(path: &Path, file: &File) -> Self {
        let (path, peak) = (path.into(), file.allocated());
        let mut compaction = Self { path, peak, shrink_at: None, copy: None, overhead: 0, trim_at: None };
        compaction.schedule(file);
        compaction
    }

    /// Follows a checkpoint that `file` has just committed.
    pub(super) fn follow<'a>(
        &mut self,
        file: &File,
        changes: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) {
        if let Some(Copy { file, up_to }) = &mut self.copy
            && let Err(error) = file.commit(changes.filter(|(key, _)| *key <= &up_to[..]))
        {
            self.give_up(&error);
        }
        self.schedule(file);
    }

    /// Schedules or cancels the next trim and the next shrink, according to how much space the file wastes.
    fn schedule(&mut self, file: &File) {
        let (live, allocated) = (file.live(), file.allocated());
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

    /// When to call [`shrink`](Self::shrink).
    pub(super) fn shrink_at(&self) -> Option<Instant> {
        self.shrink_at
    }

    pub(super) fn next_step(&self) -> Option<Instant> {
        self.trim_at.into_iter().chain(self.shrink_at).min()
    }

    /// Releases the free pages, if the disk's free space is less than the file's size or than the largest reserve.
    pub(super) fn trim(&mut self, file: &File) -> io::Result<()> {
        self.trim_at = None;
        let is_short = file.volume().free() < file.allocated().max(volume::reserve_for(u64::MAX));
        if is_short && file.trim()? {
            self.overhead = u64::MAX;
        }
        self.schedule(file);
        Ok(())
    }

    /// Runs one step of the copy. After the last step, returns the copy, which has then taken the name of `file`.
    pub(super) fn shrink(&mut self, file: &File) -> Option<File> {
        let is_complete = self.copy_more(file).inspect_err(|error| self.give_up(error)).unwrap_or(false);
        self.copy.take_if(|_| is_complete).map(|copy| copy.file)
    }

    /// Copies the next rows. Returns whether the copy is complete and has been renamed.
    fn copy_more(&mut self, file: &File) -> Result<bool, StoreError> {
        let volume = file.volume();
        // A copy must not use up the reserve.
        let space_for_copy = if self.copy.is_some() { 0 } else { 2 * file.live() };
        if volume.free() < 2 * SLACK_BYTES + space_for_copy {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(Copy { file: File::create(&draft(&self.path), volume)?, up_to: HEAD.into() }),
        };
        let (snapshot, mut rows, mut bytes, mut is_complete) = (file.snapshot()?, Vec::new(), 0, false);
        while !is_complete && rows.len() < STEP_ROWS && bytes < STEP_BYTES {
            let more = snapshot.scan(&after(&copy.up_to), PAST_ALL_KEYS, ROWS_PER_READ)?;
            is_complete = more.len() < ROWS_PER_READ;
            for (key, value) in more {
                (copy.up_to, bytes) = (key.clone(), bytes + value.len());
                rows.push((key, value));
            }
        }
        (copy.file.version, copy.file.extents) = (file.version, file.extents.clone());
        copy.file.commit(rows.iter().map(|(key, value)| (&key[..], Some(&value[..]))))?;
        if is_complete {
            if !removal::is_at_path(copy.file.handle(), &draft(&self.path), volume)? {
                return Err(io::Error::other("the new copy has been removed").into());
            }
            fs::rename(draft(&self.path), &self.path)?;
        }
        Ok(is_complete)
    }

    pub(super) fn abandon_copy(&mut self) {
        self.copy = None;
    }

    fn give_up(&mut self, error: &StoreError) {
        tracing::warn!("cannot shrink the store ({error}); nothing is lost, and it is tried again later");
        (self.copy, self.shrink_at) = (None, Some(Instant::now() + AFTER_FAILURE));
        let _ = fs::remove_file(draft(&self.path));
    }
}
