//! The core's view of its disk: typed, encrypted and checksummed rows in one ordered map.
//!
//! Writes collect in memory until [`Txn`](crate::txn::Txn) commits them as one batch. Reads see every write at once,
//! whether or not it is committed. The store also counts its accesses, by which bulk work is cut into steps.

pub(crate) mod bodies;
mod damaged;
mod encryption;
pub(crate) mod format;
mod key;
mod row;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use rangemap::RangeSet;
use serde::Serialize;
use serde::de::DeserializeOwned;
use waypost_mcl::trust::Cipher;
use waypost_mcl::wire;

use crate::model::{Result, StoreError, Tables, WriteBatch};
use bodies::Bodies;
pub(crate) use bodies::{Blob, Owners, Part};
pub(crate) use damaged::DamagedStore;
pub(crate) use encryption::{BODY_OVERHEAD, Encryption, KeyedCiphertext, TAG};
pub(crate) use format::Meta;
pub(crate) use key::{Key, Table};
pub use row::is_valid;

/// The memory that a pending write takes, beside its key and value.
const WRITE_OVERHEAD: usize = 96;

/// How many rows are read at a time when a whole table is loaded.
const PAGE: usize = 256;

/// Reading or writing this many bytes counts as one more access.
const BYTES_PER_ACCESS: usize = 1024;

/// How many deleted rows a search must pass before it remembers their range.
const DELETED_WORTH_NOTING: usize = 8;

/// Decoded rows with their keys, in key order.
type Rows<T> = Vec<(Key, T)>;

pub(crate) struct Store {
    tables: Box<dyn Tables>,
    pub(crate) encryption: Encryption,
    /// Whether the store began in format 1, whose keys contain order keys and dedup ids as they are.
    has_plain_texts: bool,
    /// The batch that is being committed.
    writing: Option<WriteBatch>,
    /// The writes that will share the next commit. They are encrypted only then, since many are replaced or deleted
    /// before.
    pending: BTreeMap<Bytes, Option<Bytes>>,
    /// The keys of the pending values that are ciphertext already, and are written as they are.
    pending_ciphertexts: BTreeSet<Bytes>,
    pending_bytes: usize,
    /// Whether any pending write needs a commit. Provisional writes do not.
    pub(crate) dirty: bool,
    /// Ranges of keys in which every row has been deleted, by writes that are not yet committed. Searches skip these
    /// ranges, or else taking rows one by one from the front of a table would take quadratic time.
    emptied: RefCell<RangeSet<Key>>,
    /// The accesses to rows so far, with large rows counted by their size.
    work: Cell<u64>,
    pub(crate) bodies: Bodies,
}

impl Store {
    pub(crate) fn new(tables: Box<dyn Tables>, cipher: Rc<dyn Cipher>) -> Self {
        Self {
            tables,
            encryption: Encryption::new(cipher),
            has_plain_texts: false,
            writing: None,
            pending: BTreeMap::new(),
            pending_ciphertexts: BTreeSet::new(),
            pending_bytes: 0,
            dirty: false,
            emptied: RefCell::default(),
            work: Cell::new(0),
            bodies: Bodies::default(),
        }
    }

    /// Adds a user's text to a key. Keys are not encrypted, so the text is blinded, unless rows that release 0.1.0 wrote
    /// are still there under the text itself.
    pub(crate) fn key_with_text(&self, prefix: Key, text: &str) -> Result<Key> {
        if self.has_plain_texts {
            let plain = prefix.clone().text(text);
            if !self.page_with(&plain, plain.clone(), 1, |_, _| Ok(()))?.is_empty() {
                return Ok(plain);
            }
        }
        // A plain text starts with its length, whose first byte is zero.
        Ok(prefix.fixed(&[1]).fixed(&self.encryption.blind(text.as_bytes())))
    }

    /// Verifies and decrypts a value that is in its stored form.
    fn open_row(&self, key: &Key, stored: &Bytes) -> Result<Bytes> {
        row::read(Some(&*self.encryption.cipher), key.as_slice(), stored)?
            .ok_or_else(|| damaged(key, "fails its checksum"))
    }

    /// The work done on the store so far. The core paces itself by this, since it has no clock to time itself with.
    pub(crate) fn work(&self) -> u64 {
        self.work.get()
    }

    /// Counts one access to a row of this size.
    pub(crate) fn count_work(&self, bytes: usize) {
        self.work.set(self.work.get() + 1 + (bytes / BYTES_PER_ACCESS) as u64);
    }

    /// The key and the checksummed value of a row that holds no secret, as they are written to the disk.
    pub(crate) fn row(key: Key, value: Vec<u8>) -> [Bytes; 2] {
        let stored = row::write(None, key.as_slice(), value.into());
        [key.into_bytes(), stored]
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.get_bytes(key)?.map(|bytes| decode(key, &bytes)).transpose()
    }

    /// Reads a row that must exist, because another row points to it.
    pub(crate) fn require<T: DeserializeOwned>(&self, key: &Key) -> Result<T> {
        self.get(key)?.ok_or_else(|| missing(key))
    }

    pub(crate) fn get_bytes(&self, key: &Key) -> Result<Option<Bytes>> {
        if let Some(value) = self.pending.get(key.as_slice()) {
            self.count_work(value.as_ref().map_or(0, Bytes::len));
            return Ok(value.clone());
        }
        let stored = match self.writing.as_ref().and_then(|batch| batch.get(key.as_slice())) {
            Some(written) => written.clone(),
            None => self.tables.get(key.as_slice())?,
        };
        self.count_work(stored.as_ref().map_or(0, Bytes::len));
        stored.map(|stored| self.open_row(key, &stored)).transpose()
    }

    /// Reads a row as the last commit left it, ignoring the writes that are not yet durable.
    pub(crate) fn get_durable<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.tables.get(key.as_slice())?.map(|stored| decode(key, &self.open_row(key, &stored)?)).transpose()
    }

    /// The first row under `prefix` whose key is `from` or above.
    pub(crate) fn first<T: DeserializeOwned>(&self, prefix: &Key, from: Key) -> Result<Option<(Key, T)>> {
        Ok(self.page(prefix, from, 1)?.pop())
    }

    /// The first row under `prefix`.
    pub(crate) fn lowest<T: DeserializeOwned>(&self, prefix: &Key) -> Result<Option<T>> {
        Ok(self.first(prefix, prefix.clone())?.map(|(_, row)| row))
    }

    /// The first row under `prefix` whose key continues with `number` or a higher number.
    pub(crate) fn seek<T: DeserializeOwned>(&self, prefix: &Key, number: u64) -> Result<Option<T>> {
        Ok(self.first(prefix, prefix.clone().number(number))?.map(|(_, row)| row))
    }

    /// Among rows that are keyed by the end of their range of numbers, the row that covers `number`, or else the next
    /// row. Such a row must exist.
    pub(crate) fn covering<T: DeserializeOwned>(&self, prefix: &Key, number: u64) -> Result<T> {
        self.seek(prefix, number + 1)?.ok_or_else(|| missing(&prefix.clone().number(number + 1)))
    }

    /// Every row of a table whose size does not grow with the backlog.
    pub(crate) fn all<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<T>> {
        self.all_under(&table.key())
    }

    /// Every row under `prefix`. The number of such rows must be bounded.
    pub(crate) fn all_under<T: DeserializeOwned>(&self, prefix: &Key) -> Result<Vec<T>> {
        let (mut rows, mut from) = (Vec::new(), prefix.clone());
        loop {
            let page = self.page::<T>(prefix, from, PAGE)?;
            let Some((last, _)) = page.last() else { return Ok(rows) };
            from = last.clone().next();
            rows.extend(page.into_iter().map(|(_, row)| row));
        }
    }

    /// The first `limit` rows under `prefix` whose keys are `from` or above.
    pub(crate) fn page<T: DeserializeOwned>(&self, prefix: &Key, from: Key, limit: usize) -> Result<Rows<T>> {
        self.page_with(prefix, from, limit, decode)
    }

    fn page_with<T>(
        &self,
        prefix: &Key,
        from: Key,
        limit: usize,
        decode: impl Fn(&Key, &[u8]) -> Result<T>,
    ) -> Result<Rows<T>> {
        let (mut from, to) = (from, prefix.past_prefix());
        let mut rows = Vec::new();
        // The committed rows that have been read ahead, and whether the disk may have more.
        let (mut committed, mut more) = (VecDeque::new(), true);
        // The start of the present run of deleted rows, and how many rows are in it.
        let (mut run_start, mut deleted) = (from.clone(), 0);
        while rows.len() < limit && from < to {
            if let Some(emptied) = self.emptied.borrow().get(&from) {
                (from, committed, more) = (emptied.end.clone(), VecDeque::new(), true);
                continue;
            }
            if committed.is_empty() && more {
                committed = self.tables.scan(from.as_slice(), to.as_slice(), limit)?.into();
                more = committed.len() == limit;
            }
            let range = (Bound::Included(from.as_slice()), Bound::Excluded(to.as_slice()));
            let written = self.layers().filter_map(|layer| layer.range::<[u8], _>(range).next());
            let written = written.map(|(key, value)| (key, value.as_ref()));
            let heads = written.chain(committed.front().map(|(key, value)| (key, Some(value))));
            // Among equal keys `min_by_key` takes the first, which is from the newest layer.
            let Some((key, stored)) = heads.min_by_key(|head| head.0) else { break };
            let key = Key::from_stored(key);
            self.count_work(stored.map_or(0, Bytes::len));
            from = key.clone().next();
            if let Some(stored) = stored {
                let is_pending = self.pending.contains_key(key.as_slice());
                let value = if is_pending { stored.clone() } else { self.open_row(&key, stored)? };
                rows.push((key.clone(), decode(&key, &value)?));
                (run_start, deleted) = (from.clone(), 0);
            } else {
                deleted += 1;
                if deleted % DELETED_WORTH_NOTING == 0 {
                    self.emptied.borrow_mut().insert(run_start.clone()..from.clone());
                }
            }
            committed.pop_front_if(|(head, _)| head == key.as_slice());
        }
        Ok(rows)
    }

    pub(crate) fn put(&mut self, key: Key, row: &impl Serialize) {
        let mut value = Vec::with_capacity(128);
        wire::encode_into(&mut value, row);
        self.put_bytes(key, value);
    }

    pub(crate) fn put_bytes(&mut self, key: Key, value: impl Into<Bytes>) {
        self.write(key, Some(value.into()));
    }

    /// Writes a value that is encrypted already, and so need not be encrypted again.
    fn put_ciphertext(&mut self, key: Key, value: Bytes) {
        self.write(key.clone(), Some(value));
        self.pending_ciphertexts.insert(key.into_bytes());
    }

    /// Deletes a row. A row that is created and deleted between two commits never reaches the disk.
    pub(crate) fn delete(&mut self, key: Key) {
        self.pending_ciphertexts.remove(key.as_slice());
        if self.pending.contains_key(key.as_slice()) && self.was_absent(&key) {
            self.pending_bytes -= self.pending.remove(key.as_slice()).map_or(0, |value| size(&key, &value));
            self.dirty &= !self.pending.is_empty();
        } else {
            self.write(key, None);
        }
    }

    /// Whether the row is known not to exist, apart from the pending writes.
    fn was_absent(&self, key: &Key) -> bool {
        match self.writing.as_ref().and_then(|batch| batch.get(key.as_slice())) {
            Some(written) => written.is_none(),
            None => matches!(self.tables.get(key.as_slice()), Ok(None)),
        }
    }

    fn write(&mut self, key: Key, value: Option<Bytes>) {
        self.dirty = true;
        self.pending_ciphertexts.remove(key.as_slice());
        self.count_work(value.as_ref().map_or(0, Bytes::len));
        if value.is_some() && self.emptied.get_mut().contains(&key) {
            self.emptied.get_mut().remove(key.clone()..key.clone().next());
        }
        self.pending_bytes += size(&key, &value);
        match self.pending.get_mut(key.as_slice()) {
            Some(old) => self.pending_bytes -= size(&key, &std::mem::replace(old, value)),
            None => drop(self.pending.insert(key.into_bytes(), value)),
        }
    }

    /// The uncommitted writes, with the newest layer first.
    fn layers(&self) -> impl Iterator<Item = &BTreeMap<Bytes, Option<Bytes>>> {
        [&self.pending].into_iter().chain(self.writing.as_deref())
    }

    /// Whether the row would read the same after a power cut.
    pub(crate) fn is_durable(&self, key: &Key) -> bool {
        !self.layers().any(|layer| layer.contains_key(key.as_slice()))
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    pub(crate) fn begin_commit(&mut self) -> WriteBatch {
        assert!(self.writing.is_none(), "one commit is in flight at a time");
        (self.pending_bytes, self.dirty) = (0, false);
        let ciphertexts = std::mem::take(&mut self.pending_ciphertexts);
        for (key, value) in &mut self.pending {
            // Every release must be able to read the store's format.
            let stays_plain = key[0] == Table::Meta as u8 || ciphertexts.contains(key);
            let cipher = (!stays_plain).then_some(&*self.encryption.cipher);
            *value = value.take().map(|value| row::write(cipher, key, value));
        }
        self.writing.insert(Arc::new(std::mem::take(&mut self.pending))).clone()
    }

    pub(crate) fn committed(&mut self) {
        assert!(self.writing.take().is_some(), "the driver reported a commit that was never started");
        self.emptied.get_mut().clear();
    }
}

fn size(key: &Key, value: &Option<Bytes>) -> usize {
    WRITE_OVERHEAD + key.as_slice().len() + value.as_ref().map_or(0, Bytes::len)
}

fn decode<T: DeserializeOwned>(key: &Key, value: &[u8]) -> Result<T> {
    wire::decode(value).map_err(|_| damaged(key, "does not decode"))
}

fn missing(key: &Key) -> StoreError {
    damaged(key, "is missing")
}

/// The error for a damaged row. `fault` completes a sentence about the row, as in "is missing".
pub(crate) fn damaged(key: &Key, fault: &str) -> StoreError {
    StoreError::Damaged(format!("row {} {fault}", key.as_slice().escape_ascii()))
}

#[cfg(test)]
impl Store {
    pub(crate) fn in_memory(disk: &crate::memory::MemoryDisk) -> Self {
        Self::new(Box::new(disk.clone()), crate::transparent::TransparentCipher::of([0; 16]))
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::memory::MemoryDisk;

    #[test]
    fn reads_see_every_write_whether_or_not_it_is_committed() {
        for seed in 0..20 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let disk = MemoryDisk::default();
            let mut store = Store::in_memory(&disk);
            let mut model = BTreeMap::new();
            let mut writing = None;
            for step in 0..400_u64 {
                let (group, number) = (rng.random_range(254..=255_u8), rng.random_range(0..12));
                let prefix = Table::Custody.key().fixed(&[group]);
                let key = prefix.clone().number(number);
                match rng.random_range(0..8) {
                    0..3 => (store.put(key.clone(), &step), model.insert((group, number), step)).0,
                    3..6 => (store.delete(key.clone()), model.remove(&(group, number))).0,
                    _ => match writing.take() {
                        None => writing = Some(store.begin_commit()),
                        Some(batch) => (disk.apply(&batch), store.committed()).1,
                    },
                }
                assert_eq!(store.get(&key).unwrap(), model.get(&(group, number)).copied(), "seed {seed}");
                let limit = rng.random_range(1..5);
                let rows: Vec<u64> =
                    store.page(&prefix, key, limit).unwrap().into_iter().map(|row| row.1).collect();
                let expected = model.range((group, number)..=(group, u64::MAX)).take(limit).map(|row| *row.1);
                assert_eq!(rows, expected.collect::<Vec<_>>(), "seed {seed}");
            }
        }
    }

    #[test]
    fn taking_rows_from_the_front_of_a_table_is_linear_work() {
        let (disk, table) = (MemoryDisk::default(), Table::Timers.key());
        let mut store = Store::in_memory(&disk);
        (0..2000).for_each(|number| store.put(table.clone().number(number), &number));
        disk.apply(&store.begin_commit());
        store.committed();

        let before = store.work();
        for number in 0..2000 {
            let (key, first) = store.first::<u64>(&table, table.clone()).unwrap().unwrap();
            assert_eq!(first, number);
            store.delete(key);
        }
        assert!(store.work() - before < 2000 * (DELETED_WORTH_NOTING as u64 + 2));
        store.put(table.clone().number(700), &700_u64);
        assert_eq!(store.all::<u64>(Table::Timers).unwrap(), [700]);
    }

    #[test]
    fn flipped_bit_or_moved_row_is_detected() {
        let disk = MemoryDisk::default();
        let mut store = Store::in_memory(&disk);
        let (here, there) = (Table::KeptParcels.key().number(1), Table::KeptParcels.key().number(2));
        store.put(here.clone(), &"an order");
        let intact = store.begin_commit().values().next().cloned().flatten().unwrap();
        store.committed();
        let mut flipped = intact.to_vec();
        flipped[3] ^= 1;
        let rows =
            [(here.clone().into_bytes(), Some(flipped.into())), (there.clone().into_bytes(), Some(intact))];
        disk.apply(&Arc::new(rows.into()));

        assert!(matches!(store.get::<String>(&here), Err(StoreError::Damaged(_))));
        assert!(matches!(store.get::<String>(&there), Err(StoreError::Damaged(_))));
    }
}
