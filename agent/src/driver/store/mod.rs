//! The core's rows, in one redb table. Commits run on a thread of their own.

mod activity;
mod change;
mod dump;
mod file;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod guard;
mod incident;
mod layout;
#[cfg(test)]
mod power_loss;
mod removal;
mod rewrite;
mod salvage;
mod thread;
mod volume;
mod witness;
mod wreck;
mod writer;

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{Builder, JoinHandle};

use bytes::Bytes;
use redb::ReadableTable;
use tokio::sync::mpsc;

pub use self::activity::DiskActivity;
pub(crate) use self::dump::{Dump, Load};
use self::file::Snapshot;
pub(super) use self::salvage::salvage;
use self::thread::{CommitThread, Done};
pub(super) use self::volume::{Volume, is_full};
pub(super) use self::wreck::check_format;
pub(super) use self::writer::Writer;
use crate::core::{StoreError, Tables, WriteBatch};

impl From<redb::Error> for StoreError {
    fn from(error: redb::Error) -> Self {
        match error {
            redb::Error::Corrupted(cause) => Self::Damaged(cause),
            redb::Error::Io(error) => error.into(),
            redb::Error::UpgradeRequired(_)
            | redb::Error::TableDoesNotExist(_)
            | redb::Error::TableTypeMismatch(_) => Self::Damaged(error.to_string()),
            error => Self::Disk(error.into()),
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::InvalidData {
            Self::Damaged(error.to_string())
        } else {
            Self::Disk(error.into())
        }
    }
}

/// An open store. Dropping it waits for the commit in flight, and closes the file.
pub(super) struct Store {
    snapshot: Rc<RefCell<Snapshot>>,
    done: mpsc::Receiver<Result<Done, redb::Error>>,
    committing: bool,
    volume: Arc<Volume>,
    /// The bytes of the reserve. It is lowered only with the file, or it would follow every burst.
    reserve: u64,
    batches: SyncSender<WriteBatch>,
    /// Declared last: the thread ends only when `batches` has been dropped.
    thread: JoinOnDrop,
}

impl Store {
    pub(super) fn new(writer: Writer) -> Result<Self, redb::Error> {
        let volume = writer.volume().clone();
        let snapshot = Rc::new(RefCell::new(writer.snapshot()?));
        let (batches, to_write) = sync_channel(1);
        let (report, done) = mpsc::channel(1);
        let work = CommitThread { writer, batches: to_write, report };
        let thread = Builder::new().name("commit".into()).spawn(move || work.run())?;
        Ok(Self {
            snapshot,
            done,
            committing: false,
            volume,
            reserve: 0,
            batches,
            thread: JoinOnDrop(Some(thread)),
        })
    }

    /// A reader that shows each batch once [`Self::committed`] has reported it.
    pub(super) fn tables(&self) -> Box<dyn Tables> {
        Box::new(Reader(self.snapshot.clone()))
    }

    /// Starts a copy of what has been reported as committed.
    pub(super) fn dump(&self) -> Dump {
        Dump::new(self.snapshot.borrow().clone())
    }

    /// Returns a job that keeps up the reserve, and gives the bytes that the disk can take beyond it.
    pub(super) fn measuring(&mut self) -> impl FnOnce() -> u64 + Send + use<> {
        let live = self.snapshot.borrow().live;
        self.reserve = self.reserve.max(volume::reserve_for(live));
        let (volume, reserve) = (self.volume.clone(), self.reserve);
        move || {
            volume.activity().during(|| volume.spare(reserve).min(volume.most_rows().saturating_sub(live)))
        }
    }

    /// Lets the store be dropped without waiting for a commit that hangs.
    pub(super) fn abandon(&mut self) {
        self.thread.0 = None;
    }

    /// Starts a commit. There must be none in flight.
    pub(super) fn write(&mut self, batch: WriteBatch) {
        assert!(!self.committing, "the core has one batch out at a time");
        self.committing = true;
        // If the thread has died, `committed` says so.
        let _ = self.batches.try_send(batch);
    }

    pub(super) fn is_committing(&self) -> bool {
        self.committing
    }

    /// Waits until the batch in flight is durable. It is safe to cancel. After an error the batch may or
    /// may not be on the disk, and the store must be opened again.
    pub(super) async fn committed(&mut self) -> Result<(), StoreError> {
        loop {
            let done = self.done.recv().await;
            match done.ok_or_else(|| StoreError::Disk("the thread that commits has died".into()))?? {
                Done::Committed(snapshot) => {
                    (*self.snapshot.borrow_mut(), self.committing) = (snapshot, false);
                    return Ok(());
                }
                Done::Moved(snapshot, old) => {
                    self.reserve = 0;
                    // Freeing the blocks of a large file takes long.
                    let old = (self.snapshot.replace(snapshot), old);
                    let _ = Builder::new().spawn(move || drop(old));
                }
            }
        }
    }
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

struct Reader(Rc<RefCell<Snapshot>>);

impl Tables for Reader {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let rows = self.0.borrow();
        let row = rows.get(key).map_err(redb::Error::from)?;
        Ok(row.map(|value| Bytes::copy_from_slice(value.value())))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.0.borrow();
        let range = rows.range(from..to).map_err(redb::Error::from)?;
        let copied = range.take(limit).map(|row| {
            let (key, value) = row.map_err(redb::Error::from)?;
            Ok((Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value())))
        });
        copied.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::memory::MemoryDisk;

    /// Short keys from few bytes, so that they collide and are prefixes of each other.
    fn key(rng: &mut ChaCha8Rng) -> Bytes {
        (0..rng.random_range(1..4)).map(|_| [0, 1, 0x80, 0xff][rng.random_range(0..4)]).collect()
    }

    fn batch(rng: &mut ChaCha8Rng) -> WriteBatch {
        let rows = (0..rng.random_range(0..20)).map(|_| {
            let value = vec![rng.random::<u8>(); [0, 1, 300, 70_000][rng.random_range(0..4)]];
            (key(rng), rng.random_bool(0.6).then(|| value.into()))
        });
        WriteBatch::new(rows.collect())
    }

    /// What the core expects of any disk. `commit` applies a batch, and returns a reader.
    async fn behaves_as_a_map(seed: u64, mut commit: impl AsyncFnMut(WriteBatch) -> Box<dyn Tables>) {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut model = BTreeMap::new();
        for _ in 0..40 {
            let batch = batch(&mut rng);
            model.extend(BTreeMap::clone(&batch));
            let tables = commit(batch).await;
            for _ in 0..30 {
                let (from, to, limit) = (key(&mut rng), key(&mut rng), rng.random_range(0..12));
                assert_eq!(tables.get(&from).unwrap(), model.get(&from).cloned().flatten(), "seed {seed}");
                if from < to {
                    let rows = model.range(from.clone()..to.clone());
                    let rows = rows.filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
                    let expected: Vec<_> = rows.take(limit).collect();
                    assert_eq!(tables.scan(&from, &to, limit).unwrap(), expected, "seed {seed}");
                }
            }
        }
    }

    #[tokio::test]
    async fn the_memory_disk_behaves_as_a_map() {
        for seed in 0..4 {
            let disk = MemoryDisk::new();
            behaves_as_a_map(seed, async |batch| {
                let earlier_reader = Box::new(disk.clone());
                disk.apply(&batch);
                earlier_reader as _
            })
            .await;
        }
    }

    #[tokio::test]
    async fn redb_behaves_as_a_map_across_reopenings() {
        for seed in 0..4 {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("store.redb");
            let (mut store, mut commits) = (None, 0);
            behaves_as_a_map(seed, async |batch| {
                commits += 1;
                store.take_if(|_| commits % 5 == 0);
                let store = store.get_or_insert_with(|| {
                    Store::new(Writer::open(&path, &Arc::default()).unwrap()).unwrap()
                });
                let earlier_reader = store.tables();
                store.write(batch);
                store.committed().await.unwrap();
                earlier_reader
            })
            .await;
        }
    }
}
