//! Limits how much of the data file stays in the system's page cache.
//!
//! A large value is usually written once and read once. If all of a backlog stayed cached, it would push out the pages of
//! other programs, and the system would have to find new memory for every write, which can cost more than the write
//! itself. So only the regions that were used last are kept. Messages that are consumed promptly never leave them.

use std::collections::VecDeque;
use std::ops::Range;

/// The size of a region. The system may cache this many bytes as one unit, which it cannot drop in part.
const REGION_BYTES: u64 = 2 << 20;

/// How many regions are kept. They cover a few of the largest commits, and the parcels that may be in flight.
const KEPT_REGIONS: usize = 16;

/// The numbers of the regions that were used last, oldest first.
#[derive(Debug, Default)]
pub(super) struct CachedRegions(VecDeque<u64>);

impl CachedRegions {
    /// Notes that some bytes have been read or written. Returns the regions that should now be dropped from the cache.
    pub(super) fn touch(&mut self, bytes: Range<u64>) -> Vec<Range<u64>> {
        let touched = bytes.start / REGION_BYTES..bytes.end.div_ceil(REGION_BYTES);
        self.0.retain(|region| !touched.contains(region));
        self.0.extend(touched);
        let dropped = self.0.drain(..self.0.len().saturating_sub(KEPT_REGIONS));
        dropped.map(|region| region * REGION_BYTES..(region + 1) * REGION_BYTES).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn region_that_was_used_longest_ago_is_dropped() {
        let (mut cached, region) =
            (CachedRegions::default(), |it| it * REGION_BYTES..(it + 1) * REGION_BYTES);
        assert_eq!(cached.touch(0..KEPT_REGIONS as u64 * REGION_BYTES), []);
        assert_eq!(cached.touch(5..9), []);
        assert_eq!(cached.touch(region(99).end - 1..region(99).end + 1), [region(1), region(2)]);
    }
}
