//! The test doubles for power loss: a [`Recorder`] that records what a store does to its folder, and a [`Disk`] that
//! replays the record with only the guarantees that POSIX gives.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use crate::driver::store::change::Change;

const SECTOR: usize = 512;

/// Maps each name in the folder to the number of its file.
type Names = BTreeMap<OsString, usize>;

#[derive(Clone, Debug)]
pub(super) enum Edit {
    Write(usize, Vec<u8>),
    Resize(usize),
}

#[derive(Debug)]
pub(super) enum Step {
    Edit(usize, Edit),
    Sync(usize),
    /// A sync failed. The unsynced writes never reach the disk, but programs still read them from the page cache.
    FailedSync(usize),
    /// A file has been made, renamed or removed.
    Names(Names),
    SyncNames,
}

#[derive(Debug)]
pub(in crate::driver::store) struct Recorder {
    dir: PathBuf,
    record: Mutex<Record>,
}

#[derive(Debug)]
struct Record {
    /// Each file's number, by inode. The files are kept open so that their inodes are not reused.
    files: BTreeMap<u64, (usize, File)>,
    next_number: usize,
    names: Names,
    steps: Vec<Step>,
    /// Whether each of the next syncs fails.
    faults: Vec<bool>,
}

impl Recorder {
    /// Sets whether each of the next syncs fails. Later syncs succeed.
    pub(super) fn fail_syncs(&self, faults: &[bool]) {
        self.record.lock().unwrap().faults = faults.into();
    }

    /// Returns an error if `change` is a sync that is due to fail.
    pub(in crate::driver::store) fn inject_fault(&self, file: &File, change: Change<'_>) -> io::Result<()> {
        let record = &mut *self.record.lock().unwrap();
        let is_sync = matches!(change, Change::Sync | Change::SyncAll);
        if is_sync && !record.faults.is_empty() && record.faults.remove(0) {
            record.look_at(&self.dir);
            record.steps.push(Step::FailedSync(record.files[&file.metadata()?.ino()].0));
            return Err(rustix::io::Errno::IO.into());
        }
        Ok(())
    }

    /// Notes a change that has been made.
    pub(in crate::driver::store) fn note(&self, file: &File, change: Change<'_>) {
        let record = &mut *self.record.lock().unwrap();
        record.look_at(&self.dir);
        let (number, _) = record.files[&file.metadata().unwrap().ino()];
        record.steps.push(match change {
            Change::Write { at, bytes } => Step::Edit(number, Edit::Write(at as usize, bytes.into())),
            Change::Resize { length } => Step::Edit(number, Edit::Resize(length as usize)),
            Change::Punch { at, length } => {
                Step::Edit(number, Edit::Write(at as usize, vec![0; length as usize]))
            }
            Change::Sync | Change::SyncAll => Step::Sync(number),
        });
    }

    /// Notes that the folder has been synced.
    pub(in crate::driver::store) fn note_names(&self) {
        let record = &mut *self.record.lock().unwrap();
        record.look_at(&self.dir);
        record.steps.push(Step::SyncNames);
    }

    /// The number of steps so far.
    pub(super) fn now(&self) -> usize {
        let record = &mut *self.record.lock().unwrap();
        record.look_at(&self.dir);
        record.steps.len()
    }

    pub(super) fn take_steps(&self) -> Vec<Step> {
        std::mem::take(&mut self.record.lock().unwrap().steps)
    }
}

impl Record {
    fn look_at(&mut self, dir: &Path) {
        let number = |entry: fs::DirEntry| {
            let (number, _) = self.files.entry(entry.metadata().unwrap().ino()).or_insert_with(|| {
                self.next_number += 1;
                (self.next_number, File::open(entry.path()).unwrap())
            });
            (entry.file_name(), *number)
        };
        let names: Names = fs::read_dir(dir).unwrap().flatten().map(number).collect();
        if names != self.names {
            self.steps.push(Step::Names(names.clone()));
            self.names = names;
        }
    }
}

#[derive(Clone, Default)]
struct Contents {
    durable: Vec<u8>,
    unsynced: Vec<Edit>,
}

#[derive(Clone, Default)]
pub(super) struct Disk {
    files: BTreeMap<usize, Contents>,
    durable_names: Names,
    /// Each state of the folder since its last sync, in order.
    unsynced_names: Vec<Names>,
}

impl Disk {
    pub(super) fn apply(&mut self, step: &Step) {
        match step {
            Step::Edit(file, edit) => self.files.entry(*file).or_default().unsynced.push(edit.clone()),
            Step::Sync(file) => self.files.entry(*file).or_default().sync(),
            Step::FailedSync(file) => {
                self.files.entry(*file).or_default().unsynced.retain(|edit| matches!(edit, Edit::Resize(_)));
            }
            Step::Names(names) => self.unsynced_names.push(names.clone()),
            Step::SyncNames => {
                self.durable_names = self.names().clone();
                self.unsynced_names.clear();
            }
        }
    }

    fn names(&self) -> &Names {
        self.unsynced_names.last().unwrap_or(&self.durable_names)
    }

    /// Returns a random state that a power cut could leave. Each unsynced write, or each of its sectors, independently
    /// reaches the disk or not, which models any reordering.
    pub(super) fn cut(&self, rng: &mut ChaCha8Rng) -> Self {
        let states = Vec::from_iter([&self.durable_names].into_iter().chain(&self.unsynced_names));
        let names = Names::clone(states.choose(rng).unwrap());
        let lands = *[0.0, 0.1, 0.5, 0.5, 0.9, 0.9, 0.99, 1.0].choose(rng).unwrap();
        let (piece, tears) = (*[SECTOR, 8 * SECTOR, usize::MAX].choose(rng).unwrap(), rng.random_bool(0.3));
        let mut files = BTreeMap::new();
        for (number, file) in self.files.iter().filter(|(number, _)| names.values().any(|it| it == *number)) {
            let mut durable = file.durable.clone();
            for edit in &file.unsynced {
                match edit {
                    Edit::Resize(length) if rng.random_bool(lands) => resize(&mut durable, *length),
                    Edit::Resize(_) => {}
                    Edit::Write(at, bytes) => {
                        for (index, piece_bytes) in bytes.chunks(piece).enumerate() {
                            let landed = match rng.random_bool(lands) {
                                true => piece_bytes.len(),
                                false if tears => rng.random_range(0..piece_bytes.len()),
                                false => 0,
                            };
                            write(&mut durable, at + index * piece, &piece_bytes[..landed]);
                        }
                    }
                }
            }
            files.insert(*number, Contents { durable, unsynced: Vec::new() });
        }
        Self { files, durable_names: names, unsynced_names: Vec::new() }
    }

    /// Fills an empty folder with what a program would read from this disk, and starts to record its changes.
    pub(super) fn mount(&self, dir: &Path) -> Recorder {
        let mut files = BTreeMap::new();
        for (name, number) in self.names() {
            let mut contents = self.files.get(number).cloned().unwrap_or_default();
            contents.sync();
            fs::write(dir.join(name), contents.durable).unwrap();
            let file = File::open(dir.join(name)).unwrap();
            files.insert(file.metadata().unwrap().ino(), (*number, file));
        }
        let next_number = self.files.keys().chain(self.names().values()).copied().max().unwrap_or(0);
        let record =
            Record { files, next_number, names: self.names().clone(), steps: Vec::new(), faults: Vec::new() };
        Recorder { dir: dir.into(), record: Mutex::new(record) }
    }
}

impl Contents {
    fn sync(&mut self) {
        for edit in self.unsynced.drain(..) {
            match edit {
                Edit::Write(at, bytes) => write(&mut self.durable, at, &bytes),
                Edit::Resize(length) => resize(&mut self.durable, length),
            }
        }
    }
}

/// Drops any bytes past the end of the file. redb extends the file before it writes, so such bytes mean that the new
/// length was lost.
fn write(file: &mut [u8], at: usize, bytes: &[u8]) {
    if let Some(rest) = file.get_mut(at..) {
        let length = rest.len().min(bytes.len());
        rest[..length].copy_from_slice(&bytes[..length]);
    }
}

/// Resizes by copying, because `Vec::resize` fills a byte at a time in an unoptimised build.
fn resize(file: &mut Vec<u8>, length: usize) {
    let mut resized = vec![0; length];
    write(&mut resized, 0, file);
    *file = resized;
}
