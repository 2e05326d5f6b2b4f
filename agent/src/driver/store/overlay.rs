//! The rows that have changed since the last checkpoint, in memory, and how they are laid over the checkpoint's rows.
//!
//! A row that is written and deleted between two checkpoints leaves nothing here, and so never reaches redb.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::ops::Range;

use bytes::Bytes;
use rangemap::RangeSet;

use super::data_file::Extent;
use super::journal::Writes;
use waypost_core::{StoreError, Tables};

/// A key above all the core's keys. The cache of a store in PostgreSQL keeps its position under it.
pub(super) const PAST_CORE_KEYS: &[u8] = &[u8::MAX; 255];

/// A key above that one too.
pub(super) const PAST_ALL_KEYS: &[u8] = &[u8::MAX; 256];

/// What a row costs a checkpoint, in bytes, beside its key and value.
pub(super) const ROW_OVERHEAD: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Overlay {
    rows: BTreeMap<Bytes, Bytes>,
    /// The keys of the checkpoint's rows that have been deleted.
    deleted: Vec<Bytes>,
    /// The same keys as ranges, each of which reaches to the checkpoint's next row. Deleted neighbours therefore merge,
    /// and a search for the front of a queue skips them all in one step.
    emptied: RangeSet<Bytes>,
    /// An estimate of the bytes that the next checkpoint will write or delete.
    weight: usize,
}

/// One commit, with what it does to the checkpoint's rows. It is worked out first, so that applying it needs no I/O.
#[derive(Default)]
pub(super) struct Update {
    pub(super) writes: Writes,
    emptied: Vec<Range<Bytes>>,
    /// The weight of the checkpoint's rows that the commit deletes.
    deleted_weight: usize,
    /// The extents of the large values that the commit deletes or replaces.
    pub(super) freed: Vec<Extent>,
}

fn weight(key: &[u8], value: &[u8]) -> usize {
    ROW_OVERHEAD + key.len() + value.len()
}

/// The lowest key above `key`.
pub(super) fn after(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

impl Update {
    /// The most weight that the commit adds to an overlay.
    pub(super) fn weight(&self) -> usize {
        let written = self.writes.iter().filter_map(|(key, value)| Some(weight(key, value.as_ref()?)));
        self.deleted_weight + written.sum::<usize>()
    }
}

impl Overlay {
    /// Lays commits over a checkpoint without reading it, since it may be damaged. The result is only for reading.
    pub(super) fn of(commits: Vec<Writes>) -> Self {
        let mut overlay = Self::default();
        for writes in commits {
            let deleted = writes.iter().filter(|(_, value)| value.is_none());
            let emptied = deleted.map(|(key, _)| key.clone()..after(key)).collect();
            overlay.apply(Update { writes, emptied, ..Update::default() });
        }
        overlay
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    /// Works out what a commit does to the rows.
    pub(super) fn plan(&self, checkpoint: &impl Tables, writes: Writes) -> Result<Update, StoreError> {
        let mut update = Update::default();
        for (key, value) in &writes {
            let newer = self.rows.get(key).cloned();
            let needs_older = (newer.is_none() || value.is_none()) && !self.emptied.contains(key);
            let older = if needs_older { checkpoint.get(key)? } else { None };
            if let (None, Some(older)) = (value, &older) {
                let next = checkpoint.scan(&after(key), PAST_ALL_KEYS, 1)?.pop();
                update.emptied.push(key.clone()..next.map_or_else(|| after(key), |(next, _)| next));
                update.deleted_weight += weight(key, older);
            }
            update.freed.extend(newer.or(older).and_then(|old| Extent::of_row(key, &old)));
        }
        Ok(Update { writes, ..update })
    }

    pub(super) fn apply(&mut self, Update { writes, emptied, deleted_weight, .. }: Update) {
        self.weight += deleted_weight;
        for range in emptied {
            self.deleted.push(range.start.clone());
            self.emptied.insert(range);
        }
        for (key, value) in writes {
            self.weight += value.as_ref().map_or(0, |value| weight(&key, value));
            let old = match value {
                Some(value) => self.rows.insert(key.clone(), value),
                None => self.rows.remove(&key),
            };
            self.weight -= old.map_or(0, |old| weight(&key, &old));
        }
    }

    /// The changes that bring the checkpoint up to date, in the order in which they must be made.
    pub(super) fn changes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> + Clone {
        let deleted = self.deleted.iter().map(|key| (&key[..], None));
        deleted.chain(self.rows.iter().map(|(key, value)| (&key[..], Some(&value[..]))))
    }

    /// Does what [`Tables::get`] does, for the checkpoint with this overlay on it.
    pub(super) fn get(&self, checkpoint: &impl Tables, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        match self.rows.get(key) {
            Some(value) => Ok(Some(value.clone())),
            None if !self.emptied.is_empty() && self.emptied.contains(&Bytes::copy_from_slice(key)) => {
                Ok(None)
            }
            None => checkpoint.get(key),
        }
    }

    /// Does what [`Tables::scan`] does, for the checkpoint with this overlay on it.
    pub(super) fn scan(
        &self,
        checkpoint: &impl Tables,
        (from, to): (&[u8], &[u8]),
        limit: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let newer = self.rows.range::<[u8], _>((Included(from), Excluded(to))).take(limit);
        let mut rows = Vec::from_iter(newer.map(|(key, value)| (key.clone(), value.clone())));
        let to = match rows.last() {
            Some((last, _)) if rows.len() == limit => last.clone(),
            _ => Bytes::copy_from_slice(to),
        };
        let (range, mut wanted) = (Bytes::copy_from_slice(from)..to, limit);
        for gap in self.emptied.gaps(&range) {
            let older = checkpoint.scan(&gap.start, &gap.end, wanted)?;
            wanted -= older.len();
            rows.extend(older);
            if wanted == 0 {
                break;
            }
        }
        // The sort is stable, so of two rows with one key the overlay's is kept.
        rows.sort_by(|one, other| one.0.cmp(&other.0));
        rows.dedup_by(|later, earlier| later.0 == earlier.0);
        rows.truncate(limit);
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use waypost_core::{MemoryDisk, WriteBatch};

    /// A checkpoint that counts its scans.
    struct Counting(MemoryDisk, Cell<usize>);

    impl Tables for Counting {
        fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
            self.0.get(key)
        }

        fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
            self.1.update(|scans| scans + 1);
            self.0.scan(from, to, limit)
        }
    }

    fn key(number: u16) -> Bytes {
        number.to_be_bytes().to_vec().into()
    }

    #[test]
    fn search_skips_all_deleted_rows_in_one_step() {
        let (checkpoint, mut overlay) = (Counting(MemoryDisk::new(), Cell::new(0)), Overlay::default());
        checkpoint.0.apply(&WriteBatch::new((1..1000).map(|it| (key(it), Some(key(it)))).collect()));
        for number in 1..900 {
            overlay.apply(overlay.plan(&checkpoint, vec![(key(number), None)]).unwrap());
        }
        checkpoint.1.set(0);
        assert_eq!(overlay.scan(&checkpoint, (&key(0), &key(1000)), 1).unwrap(), [(key(900), key(900))]);
        assert_eq!(checkpoint.1.get(), 2);
    }

    #[test]
    fn row_that_is_written_and_deleted_leaves_nothing_for_the_checkpoint() {
        let (checkpoint, mut overlay) = (MemoryDisk::new(), Overlay::default());
        for value in [Some(key(7)), Some(key(8)), None] {
            overlay.apply(overlay.plan(&checkpoint, vec![(key(1), value)]).unwrap());
        }
        assert_eq!((overlay.changes().count(), overlay.weight()), (0, 0));
    }
}
