//! The disk that a store lies on.
//!
//! Even deleting a row takes space, so a store on a full disk could never drain. A file beside it holds some in
//! reserve, and gives it up a write at a time: set free all at once, it would go to whatever has filled the disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::activity::DiskActivity;
use super::change::Change;
#[cfg(test)]
use super::power_loss::Journal;
use waypost_site::files;

/// The least and the most bytes of the reserve. Between them it is up to a thirty-second of what the store holds.
const RESERVE: (u64, u64) = (2 << 20, 32 << 20);

/// What the reserve gives up beyond the write that needs it, and the least that it takes back.
const STEP: u64 = 64 << 10;

/// What is left free for the folder's small files.
const MARGIN: u64 = 1 << 20;

/// The most bytes of rows on FAT. A file there ends below 4 GiB, redb grows its file by doubling, and rows may take
/// twice their size.
const ROWS_ON_FAT: u64 = 1 << 30;

/// The default has no reserve, and is for a store that no agent runs on.
#[derive(Debug, Default)]
pub(in crate::driver) struct Volume {
    dir: Option<PathBuf>,
    /// The folder that had that path at the start. While it is open, no other can be mistaken for it.
    folder: Option<File>,
    is_fat: bool,
    activity: DiskActivity,
    reserve: Mutex<()>,
    damage: Mutex<Option<String>>,
    #[cfg(test)]
    pub(super) journal: Option<Journal>,
}

/// The bytes of the reserve for a store that holds so many.
pub(super) fn reserve_for(live: u64) -> u64 {
    1 << (live / 32).clamp(RESERVE.0, RESERVE.1).ilog2()
}

pub(in crate::driver) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The bytes that a file takes on the disk. It may be sparse, so its length says less.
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
        // A disk that fails to answer has not thereby lost the folder.
        let is_missing = |name| dir.join(name).try_exists().is_ok_and(|exists| !exists);
        let is_another = dir.metadata().is_ok_and(|named| !files::is_same(folder, &named));
        if is_another || (is_missing(files::SITE_KEY) && is_missing(files::STORE)) {
            return Err(io::Error::other("the site's folder has been removed or moved"));
        }
        Ok(())
    }

    /// The most bytes of rows that one file can hold here.
    pub(super) fn most_rows(&self) -> u64 {
        if self.is_fat { ROWS_ON_FAT } else { u64::MAX }
    }

    #[cfg(test)]
    pub(super) fn recorded(journal: Journal) -> Self {
        Self { journal: Some(journal), ..Self::default() }
    }

    pub(super) fn change(&self, file: &File, change: Change<'_>) -> io::Result<()> {
        #[cfg(test)]
        self.journal.iter().try_for_each(|journal| journal.inject_fault(file, change))?;
        match change {
            Change::Write { bytes, .. } => self.drawing(bytes.len(), || change.make(file))?,
            Change::Resize { .. } => self.drawing(0, || change.make(file))?,
            // A sync that has failed may have dropped its pages, so a second that succeeds would mean nothing.
            Change::Punch { .. } | Change::Sync | Change::SyncAll => {
                self.activity.during(|| change.make(file))?
            }
        }
        #[cfg(test)]
        self.journal.iter().for_each(|journal| journal.note(file, change));
        Ok(())
    }

    /// Makes the name of a store durable.
    pub(super) fn sync_name(&self, path: &Path) -> io::Result<()> {
        self.activity.during(|| files::sync_name(path))?;
        #[cfg(test)]
        self.journal.iter().for_each(Journal::note_names);
        Ok(())
    }

    /// The free bytes. A file system that does not say has no limit.
    pub(super) fn free(&self) -> u64 {
        let disk = self.dir.as_ref().and_then(|dir| statvfs(dir).ok()).filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// It is opened each time, so that an operator who deletes it does get the space.
    fn open_reserve(&self) -> Option<File> {
        files::private().create(true).open(self.dir.as_ref()?.join(files::RESERVE)).ok()
    }

    /// Brings the reserve as near to `wanted` as it can. Returns the bytes that are left for messages.
    pub(super) fn spare(&self, wanted: u64) -> u64 {
        let _alone = lock(&self.reserve);
        let (mut held, mut free) = (0, self.free());
        if let Some(reserve) = self.open_reserve() {
            held = allocated(&reserve);
            let more = wanted.saturating_sub(held).min(free / STEP * STEP);
            // Where there is no such call there is no reserve, and its bytes are only left free.
            if more > 0 && fallocate(&reserve, FallocateFlags::empty(), 0, held + more).is_ok() {
                (held, free) = (held + more, free - more);
            } else if held >= 2 * wanted {
                let _ = reserve.set_len(wanted);
            }
        }
        free.saturating_sub(wanted.saturating_sub(held) + MARGIN)
    }

    /// Does a write of so many bytes, with space from the reserve if it must.
    pub(super) fn drawing<T>(&self, bytes: usize, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut alone = None;
        loop {
            match self.activity.during(&write) {
                Err(error) if is_full(&error) => {
                    alone.get_or_insert_with(|| lock(&self.reserve));
                    let Some(reserve) = self.open_reserve() else { return Err(error) };
                    match reserve.metadata()?.len() {
                        0 => return Err(error),
                        held => reserve.set_len(held.saturating_sub(bytes as u64 + STEP))?,
                    }
                }
                done => return done,
            }
        }
    }

    /// After a read has failed redb fails everything, without the cause. So damage is remembered here.
    pub(super) fn note(&self, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            lock(&self.damage).get_or_insert_with(|| error.to_string());
        }
    }

    pub(in crate::driver) fn take_damage(&self) -> Option<String> {
        lock(&self.damage).take()
    }
}
