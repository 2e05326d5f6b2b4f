//! The file system that holds a store: its free space, its limits, and the reserve. The store's writes go through
//! [`Volume`].
//!
//! Even deleting a row needs space, so a store on a full disk could never drain. A reserve file beside the store sets
//! some space aside, and releases it one write at a time. Released all at once, the space would go to whatever filled
//! the disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::activity::DiskActivity;
use super::change::Change;
#[cfg(test)]
use super::power_loss::Recorder;
use waypost_site::files;

/// The smallest reserve, in bytes. It covers a usual checkpoint, in case the disk fills while the journal is in use.
const MIN_RESERVE: u64 = 4 << 20;

/// The largest reserve, in bytes.
const MAX_RESERVE: u64 = 32 << 20;

/// How many extra bytes the reserve releases for a write, and the smallest amount by which it grows.
const STEP: u64 = 64 << 10;

/// The bytes that are left free for the folder's small files.
const MARGIN: u64 = 1 << 20;

/// The most bytes of rows on FAT. A file there must be under 4 GiB, redb grows its file by doubling, and rows may take
/// twice their size.
const ROWS_ON_FAT: u64 = 1 << 30;

/// The file system under a site's folder. The default value has no reserve, and is for a store without an agent.
#[derive(Debug, Default)]
pub(in crate::driver) struct Volume {
    dir: Option<PathBuf>,
    /// The folder that was at `dir` at startup. Keeping it open stops another folder from getting the same inode.
    folder: Option<File>,
    is_fat: bool,
    activity: DiskActivity,
    reserve: Mutex<()>,
    last_spare: Mutex<Option<u64>>,
    damage: Mutex<Option<String>>,
    #[cfg(test)]
    pub(super) recorder: Option<Recorder>,
}

/// The size of the reserve for a store that holds `live` bytes: about a thirty-second of that, as a power of two.
pub(super) fn reserve_for(live: u64) -> u64 {
    1 << (live / 32).clamp(MIN_RESERVE, MAX_RESERVE).ilog2()
}

pub(in crate::driver) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The bytes that a file takes on disk. This may be less than its length, since the file may be sparse.
pub(super) fn allocated(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds this lock")
}

#[cfg(target_os = "linux")]
fn is_fat(dir: &Path) -> bool {
    const MSDOS_SUPER_MAGIC: rustix::fs::FsWord = 0x4d44;
    rustix::fs::statfs(dir).is_ok_and(|disk| disk.f_type == MSDOS_SUPER_MAGIC)
}

#[cfg(not(target_os = "linux"))]
fn is_fat(_: &Path) -> bool {
    false
}

impl Volume {
    pub(in crate::driver) fn of(dir: &Path) -> Self {
        Self { dir: Some(dir.into()), folder: File::open(dir).ok(), is_fat: is_fat(dir), ..Self::default() }
    }

    pub(in crate::driver) fn activity(&self) -> &DiskActivity {
        &self.activity
    }

    /// Fails if the site's folder has been removed, moved or emptied, so that a restart would not find this site there.
    pub(in crate::driver) fn check_folder(&self) -> io::Result<()> {
        let Some((dir, folder)) = self.dir.as_ref().zip(self.folder.as_ref()) else { return Ok(()) };
        // Only a definite answer counts: a disk error does not mean that the folder has gone.
        let is_missing = |name| dir.join(name).try_exists().is_ok_and(|exists| !exists);
        let is_another = dir.metadata().is_ok_and(|named| !files::is_same(folder, &named));
        if is_another || [files::SITE_KEY, files::CONFIG, files::STORE].into_iter().all(is_missing) {
            return Err(io::Error::other("the site's folder has been removed or moved"));
        }
        Ok(())
    }

    /// Returns a job that measures how many more bytes a store can take, if its rows have `live` bytes now.
    pub(super) fn space_job(self: &Arc<Self>, live: u64) -> super::SpaceJob {
        let (volume, most_rows) = (self.clone(), if self.is_fat { ROWS_ON_FAT } else { u64::MAX });
        Box::new(move || {
            volume.activity.during(|| volume.spare(reserve_for(live))).min(most_rows.saturating_sub(live))
        })
    }

    #[cfg(test)]
    pub(super) fn recorded(recorder: Recorder) -> Self {
        Self { recorder: Some(recorder), ..Self::default() }
    }

    pub(super) fn change(&self, file: &File, change: Change<'_>) -> io::Result<()> {
        #[cfg(test)]
        self.recorder.iter().try_for_each(|recorder| recorder.inject_fault(file, change))?;
        match change {
            Change::Write { bytes, .. } => self.with_reserve(bytes.len(), || change.make(file))?,
            Change::Resize { .. } => self.with_reserve(0, || change.make(file))?,
            // Never retry a sync. A failed one may have dropped its pages, so a later success would prove nothing.
            Change::Punch { .. } | Change::Sync | Change::SyncAll => {
                self.activity.during(|| change.make(file))?
            }
        }
        #[cfg(test)]
        self.recorder.iter().for_each(|recorder| recorder.note(file, change));
        Ok(())
    }

    /// Syncs the folder that holds `path`, which makes the file's name durable.
    pub(super) fn sync_name(&self, path: &Path) -> io::Result<()> {
        self.activity.during(|| files::sync_name(path))?;
        #[cfg(test)]
        self.recorder.iter().for_each(Recorder::note_names);
        Ok(())
    }

    /// The free space in bytes. A file system that does not report its size is treated as unlimited.
    pub(super) fn free(&self) -> u64 {
        let disk = self.dir.as_ref().and_then(|dir| statvfs(dir).ok()).filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Opens the reserve file. It is not kept open, so that deleting it really frees the space.
    fn open_reserve(&self) -> Option<File> {
        files::private().create(true).open(self.dir.as_ref()?.join(files::RESERVE)).ok()
    }

    /// Resizes the reserve to as near `wanted` bytes as possible. Returns the bytes that are left for messages.
    pub(super) fn spare(&self, wanted: u64) -> u64 {
        let _reserve_lock = lock(&self.reserve);
        let (mut reserved, mut free) = (0, self.free());
        if let Some(reserve) = self.open_reserve() {
            reserved = allocated(&reserve);
            let more = wanted.saturating_sub(reserved).min(free / STEP * STEP);
            // On a file system without `fallocate` the reserve stays empty, and its bytes are only left free.
            if more > 0 && fallocate(&reserve, FallocateFlags::empty(), 0, reserved + more).is_ok() {
                (reserved, free) = (reserved + more, free - more);
            } else if reserved > 2 * wanted {
                // The reserve shrinks only by a large step, so that it does not follow every burst of traffic.
                let _ = reserve.set_len(wanted);
            }
        }
        let spare = free.saturating_sub(wanted.saturating_sub(reserved) + MARGIN);
        *lock(&self.last_spare) = Some(spare);
        spare
    }

    /// The bytes that were left for messages when that was last [measured](Self::spare).
    pub(super) fn last_spare(&self) -> u64 {
        lock(&self.last_spare).unwrap_or(u64::MAX)
    }

    pub(super) fn is_nearly_full(&self) -> bool {
        self.last_spare() < MIN_RESERVE
    }

    /// Runs `write`, which needs about `bytes` bytes. While the disk is full, releases part of the reserve and retries.
    pub(super) fn with_reserve<T>(&self, bytes: usize, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut reserve_lock = None;
        loop {
            match self.activity.during(&write) {
                Err(error) if is_full(&error) => {
                    reserve_lock.get_or_insert_with(|| lock(&self.reserve));
                    let Some(reserve) = self.open_reserve() else { return Err(error) };
                    match reserve.metadata()?.len() {
                        0 => return Err(error),
                        reserved => reserve.set_len(reserved.saturating_sub(bytes as u64 + STEP))?,
                    }
                }
                done => return done,
            }
        }
    }

    /// Remembers the first sign of damage. After one failed read, redb fails every call without giving the cause.
    pub(super) fn note(&self, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            lock(&self.damage).get_or_insert_with(|| error.to_string());
        }
    }

    pub(in crate::driver) fn take_damage(&self) -> Option<String> {
        lock(&self.damage).take()
    }
}
