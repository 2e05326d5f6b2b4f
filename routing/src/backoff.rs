//! Exponential back-off, for every retry in the workspace.
//!
//! The type lives in this crate because the router needs it too. Other crates use it as `waypost_mcl::Backoff`.

use std::time::Duration;

/// A pause that doubles with each repeat, up to a maximum.
///
/// The type holds no state, reads no clock and adds no jitter. The caller keeps either a count of repeats, for
/// [`after`](Self::after), or the previous pause, for [`next`](Self::next).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// The pause before the first repeat.
    pub first: Duration,
    /// The maximum pause.
    pub longest: Duration,
}

impl Backoff {
    /// The pause after `repeats` earlier repeats. For 0 it is [`first`](Self::first).
    pub fn after(self, repeats: u32) -> Duration {
        self.first.saturating_mul(2_u32.saturating_pow(repeats)).min(self.longest)
    }

    /// The pause that follows `previous`. For a zero `previous` it is [`first`](Self::first).
    pub fn next(self, previous: Duration) -> Duration {
        previous.saturating_mul(2).max(self.first).min(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pause_doubles_up_to_the_maximum() {
        let backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(5) };
        assert_eq!([0, 1, 2, 3, u32::MAX].map(|repeats| backoff.after(repeats).as_secs()), [1, 2, 4, 5, 5]);
        let next = |previous| backoff.next(Duration::from_secs(previous)).as_secs();
        assert_eq!([0, 1, 2, 4, u64::MAX].map(next), [1, 2, 4, 5, 5]);
    }
}
