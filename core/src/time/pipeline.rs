//! Limits the bytes in a pipeline so that it stays busy, but an urgent message does not wait long behind bulk.
//!
//! The right limit depends on the pipeline: a slow disk or a long line needs megabytes under way, while on a fast one the
//! same bytes would only stand in a queue. So the limit follows the time that the pipeline takes. The transaction has one
//! for its commits, and each forward queue has one for its parcels in flight.

use std::time::Duration;

/// A pipeline is taken to have a standing queue when it needs this many times its shortest time, and [`SLACK`] more.
/// The factor is large enough that retransmissions on a lossy line do not reach it.
const TOLERANCE: u32 = 4;

/// A pipeline whose shortest time is below this is a fast disk or a local network, which loses nothing.
const LOCAL: Duration = Duration::from_millis(8);

/// The factor that takes the place of [`TOLERANCE`] for such a pipeline.
const LOCAL_TOLERANCE: u32 = 2;

/// The delay that is always tolerated.
const SLACK: Duration = Duration::from_millis(2);

pub(crate) struct PipelineLimit {
    bytes: usize,
    least: usize,
    most: usize,
    /// The shortest time that anything has taken.
    quickest: Duration,
}

impl PipelineLimit {
    /// Makes a limit that starts at `least` bytes, and never exceeds `most`.
    pub(crate) fn new(least: usize, most: usize) -> Self {
        let least = least.min(most);
        Self { bytes: least, least, most, quickest: Duration::MAX }
    }

    /// Whether more may enter while so many bytes are under way.
    pub(crate) fn allows(&self, under_way: usize) -> bool {
        under_way < self.bytes
    }

    /// Notes how long some bytes took. If a whole limit's worth is prompt the limit doubles, and if it is late it halves.
    pub(crate) fn record(&mut self, bytes: usize, took: Duration) {
        self.quickest = self.quickest.min(took);
        let tolerance = if self.quickest < LOCAL { LOCAL_TOLERANCE } else { TOLERANCE };
        let is_late = took > self.quickest.saturating_mul(tolerance).saturating_add(SLACK);
        let changed = if is_late { self.bytes.saturating_sub(bytes / 2) } else { self.bytes + bytes };
        self.bytes = changed.clamp(self.least, self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest limit in the last rounds of a pipeline that has this fixed delay, and passes 100 MB a second.
    fn settled_limit(delay: Duration) -> usize {
        let mut limit = PipelineLimit::new(256 << 10, 6 << 20);
        limit.record(0, delay);
        let round = |_| {
            limit.record(limit.bytes, delay + Duration::from_nanos(10 * limit.bytes as u64));
            limit.bytes
        };
        (0..50).map(round).skip(40).max().unwrap()
    }

    #[test]
    fn limit_is_small_for_a_fast_pipeline_and_large_for_a_slow_one() {
        assert!(settled_limit(Duration::from_micros(300)) <= 512 << 10);
        assert!((3 << 20..=4 << 20).contains(&settled_limit(Duration::from_millis(10))));
        assert_eq!(settled_limit(Duration::from_millis(600)), 6 << 20);
    }
}
