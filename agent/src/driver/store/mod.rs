//! The store on disk: the core's rows, in one redb table.
//!
//! The event loop owns a [`Store`]. The core reads from a snapshot on the loop's thread, and commits run one at a time
//! on a thread of their own. A batch is reported as committed only when it is synced and a restart would find it.
//!
//! - `thread`, `writer` and `file` commit batches, and return unused space to the file system.
//! - `volume` keeps a reserve of space, so that a store on a full disk can still drain.
//! - `checked_file`, `layout` and `sync_marker` detect damage and lost commits, and `rewrite` repairs a failed sync.
//! - `raw_reader`, `salvage`, `removal` and `incident` save a store that was damaged or deleted.
//! - `dump` converts rows to and from the pages of a backup.

mod activity;
mod change;
mod checked_file;
mod dump;
mod file;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod incident;
mod layout;
#[cfg(test)]
mod power_loss;
mod raw_reader;
mod removal;
mod rewrite;
mod salvage;
mod sync_marker;
mod thread;
mod volume;
mod writer;

use std::cell::RefCell;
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
pub(super) use self::raw_reader::check_format;
pub(super) use self::salvage::salvage;
use self::thread::{CommitThread, Done};
pub(super) use self::volume::{Volume, is_full};
pub(super) use self::writer::Writer;
use waypost_core::{StoreError, Tables, WriteBatch};

/// Tells damage to the file from a failure of the disk.
pub(crate) fn store_error(error: impl Into<redb::Error>) -> StoreError {
    match error.into() {
        redb::Error::Corrupted(cause) => StoreError::Damaged(cause),
        redb::Error::Io(error) => error.into(),
        error @ (redb::Error::UpgradeRequired(_)
        | redb::Error::TableDoesNotExist(_)
        | redb::Error::TableTypeMismatch(_)) => StoreError::Damaged(error.to_string()),
        error => StoreError::Disk(error.into()),
    }
}

/// An open store. Dropping it waits for the commit in flight, and closes the file.
pub(super) struct Store {
    snapshot: Rc<RefCell<Snapshot>>,
    done: mpsc::Receiver<Result<Done, redb::Error>>,
    committing: bool,
    volume: Arc<Volume>,
    /// The size of the reserve, in bytes. It shrinks only when the store moves to a new file, so that it does not
    /// follow every burst of traffic.
    reserve: u64,
    batches: SyncSender<WriteBatch>,
    /// Declared last so that it is dropped last: the thread ends only after `batches` has been dropped.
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

    /// Returns a reader that sees each batch once [`Self::committed`] has reported it.
    pub(super) fn tables(&self) -> Box<dyn Tables> {
        Box::new(Reader(self.snapshot.clone()))
    }

    /// Starts a dump of the batches that have been reported as committed.
    pub(super) fn dump(&self) -> Dump {
        Dump::new(self.snapshot.borrow().clone())
    }

    /// Returns a blocking job that tops up the reserve, and then returns how many more bytes the store can take.
    pub(super) fn space_job(&mut self) -> impl FnOnce() -> u64 + Send + use<> {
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
        assert!(!self.committing, "the core commits one batch at a time");
        self.committing = true;
        // If the thread has died, `committed` reports the error.
        let _ = self.batches.try_send(batch);
    }

    pub(super) fn is_committing(&self) -> bool {
        self.committing
    }

    /// Waits until the batch in flight is durable. This method is cancel-safe.
    ///
    /// After an error the batch may or may not be on disk, and the store must be reopened.
    pub(super) async fn committed(&mut self) -> Result<(), StoreError> {
        loop {
            let done = self.done.recv().await;
            match done
                .ok_or_else(|| StoreError::Disk("the commit thread has died".into()))?
                .map_err(store_error)?
            {
                Done::Committed(snapshot) => {
                    (*self.snapshot.borrow_mut(), self.committing) = (snapshot, false);
                    return Ok(());
                }
                Done::Moved(snapshot, old) => {
                    self.reserve = 0;
                    // Freeing the blocks of a large file is slow, so close it on another thread.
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
        let row = rows.get(key).map_err(store_error)?;
        Ok(row.map(|value| Bytes::copy_from_slice(value.value())))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.0.borrow();
        let range = rows.range(from..to).map_err(store_error)?;
        let copied = range.take(limit).map(|row| {
            let (key, value) = row.map_err(store_error)?;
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
    use waypost_core::MemoryDisk;

    /// Makes a short key from a small alphabet, so that keys often collide or are prefixes of each other.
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

    /// Checks a store against a model map. `commit` applies a batch and returns a reader.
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
