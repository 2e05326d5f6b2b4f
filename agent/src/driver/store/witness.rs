//! A small file beside the store that says which commit was the last to be synced.
//!
//! A store cannot tell by itself that it has gone back. A last commit that the disk has damaged looks like one that a
//! crash tore, and redb undoes both. An older copy of the file looks like any sound store. The witness is written after
//! each commit's sync and before that commit is confirmed, so a store that is behind it has lost something.
//!
//! The witness is never synced, and so costs a commit no time. After a power cut it may be behind the store, which
//! raises no alarm. It is never ahead of a store that is whole.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use waypost_mcl::trust::random;
use waypost_site::files;

use super::change::Change;
use super::volume::Volume;

/// Three numbers and their CRC.
const RECORD_BYTES: usize = 28;

/// Which store this is, and how far it has come. A copy or a salvage carries both on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    pub(super) store: u64,
    /// The batches that have been committed.
    pub(super) commits: u64,
}

impl Version {
    pub(super) fn of_new_store() -> Self {
        Self { store: u64::from_ne_bytes(random()), commits: 0 }
    }

    /// Whether a store of this version holds every commit that one of version `other` had.
    pub(super) fn includes(self, other: Self) -> bool {
        other.commits == 0 || (self.store == other.store && self.commits >= other.commits)
    }
}

/// What a witness says.
#[derive(Clone, Copy, Debug)]
pub(super) struct Synced {
    pub(super) version: Version,
    /// redb's own number for that commit.
    pub(super) transaction: u64,
}

impl Synced {
    /// Reads the witness of the store at `store`. One that is missing or torn says nothing.
    pub(super) fn read(store: &Path) -> Option<Self> {
        let mut record = [0; RECORD_BYTES];
        File::open(files::witness(store)).ok()?.read_exact_at(&mut record, 0).ok()?;
        let (&[store, commits, transaction], crc) = record.as_chunks() else { return None };
        let [store, commits, transaction] = [store, commits, transaction].map(u64::from_le_bytes);
        let is_sound = crc == crc32fast::hash(&record[..RECORD_BYTES - 4]).to_le_bytes();
        is_sound.then_some(Self { version: Version { store, commits }, transaction })
    }

    fn encode(self) -> Vec<u8> {
        let numbers = [self.version.store, self.version.commits, self.transaction];
        let mut record = numbers.map(u64::to_le_bytes).concat();
        record.extend(crc32fast::hash(&record).to_le_bytes());
        record
    }
}

pub(super) struct Witness {
    path: PathBuf,
    file: Option<File>,
    has_warned: bool,
}

impl Witness {
    pub(super) fn of(store: &Path) -> Self {
        Self { path: files::witness(store), file: None, has_warned: false }
    }

    /// Records a commit that has been synced. The commit is safe whether or not this succeeds.
    pub(super) fn note(&mut self, volume: &Volume, synced: Synced) {
        if let Err(error) = self.write(volume, synced)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "cannot write {:?}: {error}; until it can be written, damage to the last commit goes unnoticed",
                self.path
            );
        }
    }

    fn write(&mut self, volume: &Volume, synced: Synced) -> io::Result<()> {
        // The file may have been deleted along with the store, or by itself.
        let is_there = |file: &File| {
            volume
                .activity()
                .during(|| fs::metadata(&self.path))
                .is_ok_and(|named| files::is_same(file, &named))
        };
        let file = match self.file.take().filter(is_there) {
            Some(file) => file,
            None => {
                let file = volume.drawing(0, || files::private().create(true).open(&self.path))?;
                volume.change(&file, Change::Resize { length: RECORD_BYTES as u64 })?;
                file
            }
        };
        volume.change(self.file.insert(file), Change::Write { at: 0, bytes: &synced.encode() })
    }
}
