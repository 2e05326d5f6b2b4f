//! Decides which blocks of the data file hold which large value. It does no I/O.
//!
//! A value takes the smallest gap that fits it, so values never have to be moved, and the file grows only when no gap
//! fits. Freed blocks are reused at once, while they are still in the system's cache. Those that stay free are
//! *released* to the file system later.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;

use super::data_file::JOURNAL_BYTES;

pub(super) struct Allocator {
    /// The free ranges. The last of them has no end.
    free: RangeSet<u64>,
    /// The length and the start of each free range.
    by_length: BTreeSet<(u64, u64)>,
    /// The ranges of deleted values that a backup may still read.
    retired: Vec<Range<u64>>,
    /// The free ranges that may still take space on the disk.
    unreleased: RangeSet<u64>,
    unreleased_bytes: u64,
    /// The bytes that are neither free nor retired.
    used_bytes: u64,
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Allocator {
    /// Makes an allocator for a file of this length, in which the ranges `used` hold values.
    pub(super) fn new(file_length: u64, used: &[Range<u64>]) -> Self {
        let mut allocator = Self {
            free: RangeSet::new(),
            by_length: BTreeSet::new(),
            retired: Vec::new(),
            unreleased: RangeSet::from_iter(Some(JOURNAL_BYTES..file_length).filter(|it| !it.is_empty())),
            unreleased_bytes: file_length.saturating_sub(JOURNAL_BYTES),
            used_bytes: 0,
        };
        allocator.edit(JOURNAL_BYTES..u64::MAX, RangeSet::insert);
        used.iter().for_each(|range| allocator.take(range.clone()));
        allocator
    }

    /// Changes the free ranges, and keeps their index up to date.
    fn edit(&mut self, range: Range<u64>, change: fn(&mut RangeSet<u64>, Range<u64>)) {
        let touching = range.start - 1..range.end.saturating_add(1);
        for gap in self.free.overlapping(&touching) {
            self.by_length.remove(&(length(gap), gap.start));
        }
        change(&mut self.free, range);
        self.by_length.extend(self.free.overlapping(&touching).map(|gap| (length(gap), gap.start)));
    }

    /// Finds a place for this many bytes, which must be a whole number of blocks, and returns its start.
    pub(super) fn allocate(&mut self, bytes: u64) -> u64 {
        let &(_, start) = self.by_length.range((bytes, 0)..).next().expect("the last free range has no end");
        self.take(start..start + bytes);
        start
    }

    /// Marks a free range as used.
    pub(super) fn take(&mut self, range: Range<u64>) {
        self.used_bytes += length(&range);
        self.mark_released(range.clone());
        self.edit(range, RangeSet::remove);
    }

    /// Notes that a value has been deleted. Its range is not reused before [`reclaim`](Self::reclaim).
    pub(super) fn retire(&mut self, range: Range<u64>) {
        self.used_bytes -= length(&range);
        self.retired.push(range);
    }

    /// Frees the ranges of deleted values. The deletions must be durable, and no reader may be left from before them.
    pub(super) fn reclaim(&mut self) {
        for range in std::mem::take(&mut self.retired) {
            self.unreleased_bytes += length(&range);
            self.unreleased.insert(range.clone());
            self.edit(range, RangeSet::insert);
        }
    }

    /// The ranges that hold values, in order. This is what a checkpoint stores.
    pub(super) fn used(&self) -> Vec<Range<u64>> {
        let mut used = RangeSet::from_iter(self.free.gaps(&(JOURNAL_BYTES..u64::MAX)));
        self.retired.iter().for_each(|range| used.remove(range.clone()));
        used.into_iter().collect()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// The position from which the whole file is free.
    pub(super) fn end(&self) -> u64 {
        self.by_length.last().expect("the last free range has no end").1
    }

    /// How many free bytes may still take space on the disk.
    pub(super) fn unreleased_bytes(&self) -> u64 {
        self.unreleased_bytes
    }

    /// Takes the last range that has not been released, or its last `most` bytes. The caller releases it.
    pub(super) fn next_to_release(&mut self, most: u64) -> Option<Range<u64>> {
        let last = self.unreleased.last()?;
        let range = last.end - length(last).min(most)..last.end;
        self.mark_released(range.clone());
        Some(range)
    }

    fn mark_released(&mut self, range: Range<u64>) {
        let shared = |other: &Range<u64>| other.end.min(range.end) - other.start.max(range.start);
        self.unreleased_bytes -= self.unreleased.overlapping(&range).map(shared).sum::<u64>();
        self.unreleased.remove(range);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn range_in_use_or_retired_is_never_allocated_or_released() {
        for seed in 0..20 {
            let (mut rng, mut allocator) = (ChaCha8Rng::seed_from_u64(seed), Allocator::new(0, &[]));
            let (mut values, mut protected) = (Vec::new(), RangeSet::new());
            for _ in 0..300 {
                match rng.random_range(0..10) {
                    0..4 => {
                        let bytes = rng.random_range(1..20);
                        let start = allocator.allocate(bytes);
                        assert!(!protected.overlaps(&(start..start + bytes)), "seed {seed}");
                        protected.insert(start..start + bytes);
                        values.push(start..start + bytes);
                    }
                    4..7 if !values.is_empty() => {
                        allocator.retire(values.swap_remove(rng.random_range(0..values.len())));
                    }
                    7 => {
                        allocator.reclaim();
                        protected = values.iter().cloned().collect();
                    }
                    8 => assert!(allocator.next_to_release(9).is_none_or(|it| !protected.overlaps(&it))),
                    _ => {
                        allocator = Allocator::new(allocator.end() + 5, &allocator.used());
                        protected = values.iter().cloned().collect();
                    }
                }
                assert_eq!(allocator.used(), Vec::from_iter(RangeSet::from_iter(values.iter().cloned())));
                assert_eq!(allocator.used_bytes(), values.iter().map(length).sum::<u64>());
                assert_eq!(
                    allocator.unreleased_bytes(),
                    allocator.unreleased.iter().map(length).sum::<u64>()
                );
                assert_eq!(allocator.end(), protected.last().map_or(JOURNAL_BYTES, |last| last.end));
            }
        }
    }

    #[test]
    fn steady_traffic_reuses_the_same_blocks() {
        let (mut rng, mut allocator) = (ChaCha8Rng::seed_from_u64(0), Allocator::new(0, &[]));
        let mut queue = std::collections::VecDeque::new();
        for _ in 0..10_000 {
            let bytes = rng.random_range(2..64);
            let start = allocator.allocate(bytes);
            queue.push_back(start..start + bytes);
            if queue.len() > 200 {
                allocator.retire(queue.pop_front().unwrap());
                allocator.reclaim();
            }
        }
        assert!(allocator.end() - JOURNAL_BYTES < allocator.used_bytes() * 13 / 10);
    }
}
