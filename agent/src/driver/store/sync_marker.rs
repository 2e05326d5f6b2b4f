//! The sync marker: a small file beside the store (`store.synced`) that records the last commit to be synced.
//!
//! A store cannot tell by itself that it has lost commits. A last record that the disk damaged looks like one that a
//! crash tore, and the journal drops both. An older copy of the file looks like any intact store. The writer updates the
//! marker after each commit is synced and before it is confirmed, so a store that is behind its marker has lost
//! something.
//!
//! The marker itself is never synced, so it does not slow commits. After a power cut it may be behind the store, which
//! is harmless. It is never ahead of an intact store.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use waypost_mcl::trust::random;
use waypost_site::files;

use super::change::Change;
use super::removal;
use super::volume::Volume;

/// The size of the marker's record: three 64-bit numbers and their CRC.
const RECORD_BYTES: usize = 28;

/// Identifies a store and counts its commits. Copying or salvaging a store preserves its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    pub(super) store: u64,
    /// The number of batches that have been committed.
    pub(super) commits: u64,
    /// A random number that each checkpoint draws, for the checksums of the journal's records that follow it.
    pub(super) salt: u64,
}

impl Version {
    pub(super) fn of_new_store() -> Self {
        Self { store: u64::from_ne_bytes(random()), commits: 0, salt: u64::from_ne_bytes(random()) }
    }

    pub(super) fn with_new_salt(self) -> Self {
        Self { salt: u64::from_ne_bytes(random()), ..self }
    }

    /// Whether a store of this version holds every commit that one of version `other` had.
    pub(super) fn includes(self, other: Self) -> bool {
        other.commits == 0 || (self.store == other.store && self.commits >= other.commits)
    }

    /// Reads the marker of the store at `store`. Returns `None` if the marker is missing or torn.
    pub(super) fn read_marker(store: &Path) -> Option<Self> {
        let mut record = [0; RECORD_BYTES];
        File::open(files::sync_marker(store)).ok()?.read_exact_at(&mut record, 0).ok()?;
        let (&[store, commits, salt], crc) = record.as_chunks() else { return None };
        let [store, commits, salt] = [store, commits, salt].map(u64::from_le_bytes);
        let is_intact = crc == crc32fast::hash(&record[..RECORD_BYTES - 4]).to_le_bytes();
        is_intact.then_some(Self { store, commits, salt })
    }

    fn encode(self) -> Vec<u8> {
        let mut record = [self.store, self.commits, self.salt].map(u64::to_le_bytes).concat();
        record.extend(crc32fast::hash(&record).to_le_bytes());
        record
    }
}

pub(super) struct SyncMarker {
    path: PathBuf,
    file: Option<File>,
    has_warned: bool,
}

impl SyncMarker {
    pub(super) fn of(store: &Path) -> Self {
        Self { path: files::sync_marker(store), file: None, has_warned: false }
    }

    /// Records a commit that has been synced. The commit is safe whether or not this succeeds.
    pub(super) fn note(&mut self, volume: &Volume, synced: Version) {
        if let Err(error) = self.write(volume, synced)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "cannot write {:?}: {error}; until it can be written, damage to the last commit goes unnoticed",
                self.path
            );
        }
    }

    fn write(&mut self, volume: &Volume, synced: Version) -> io::Result<()> {
        // The marker may have been deleted since it was opened, with or without the store.
        let is_there = |file: &File| removal::is_at_path(file, &self.path, volume).unwrap_or(false);
        let file = match self.file.take().filter(is_there) {
            Some(file) => file,
            None => {
                let file = volume.with_reserve(0, || files::private().create(true).open(&self.path))?;
                volume.change(&file, Change::Resize { length: RECORD_BYTES as u64 })?;
                file
            }
        };
        volume.change(self.file.insert(file), Change::Write { at: 0, bytes: &synced.encode() })
    }
}
