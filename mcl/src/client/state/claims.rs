//! Flow control for claims: how many offered messages a consumer claims ahead of the application.
//!
//! The agent can take an offered message back from a suspended consumer, but not a claimed one. So a consumer claims as
//! few as it can without making the application wait: about as many as the application processes in two round trips.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use crate::limits::{BATCH, CLAIM};

/// The window shrinks when a claim's messages take longer to process than two round trips plus this.
const SLACK: Duration = Duration::from_millis(5);

/// Above this round trip, the window doubles instead of growing by an eighth, because each step is slow.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(20);

/// The claim window of one consumer.
pub(super) struct Claims {
    /// The most messages that may be claimed and not yet handed to the application.
    window: usize,
    /// The smallest window. It is a whole batch for an application that works in batches, since smaller ones would not be
    /// any quicker to process.
    pub(super) least: usize,
    /// Whether the window limited the size of the last claim.
    was_too_small: bool,
    /// The unanswered claims: the size of each, and when it was written to the connection.
    open: VecDeque<(usize, Option<Instant>)>,
    /// The total size of the unanswered claims.
    claiming: usize,
    round_trip: Duration,
    /// How long the application has been busy since the last claim, not counting the time since `working_since`.
    worked: Duration,
    working_since: Option<Instant>,
}

impl Claims {
    /// Starts with a large window for timed leases, because each of their claims waits for a commit, and a claimed
    /// message returns to the queue when its lease lapses.
    pub(super) fn new(is_timed: bool) -> Self {
        Self {
            window: if is_timed { BATCH } else { 1 },
            least: 1,
            was_too_small: false,
            open: VecDeque::new(),
            claiming: 0,
            round_trip: Duration::ZERO,
            worked: Duration::ZERO,
            working_since: None,
        }
    }

    /// Notes that the application has been given a message.
    pub(super) fn note_working(&mut self) {
        self.working_since.get_or_insert_with(Instant::now);
    }

    /// Notes that the application has asked for a message, and none is ready.
    pub(super) fn note_waiting(&mut self) {
        self.worked += self.working_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// The size of the claim to make, if any, when `offered` messages are on offer and `ready` are ready for the
    /// application.
    pub(super) fn next(&mut self, offered: usize, ready: usize) -> Option<usize> {
        self.window = self.window.max(self.least);
        let (unclaimed, ahead) = (offered - self.claiming, ready + self.claiming);
        if unclaimed == 0 || ahead > self.window / 2 {
            return None;
        }
        self.note_waiting();
        if mem::take(&mut self.worked) > 2 * self.round_trip + SLACK {
            self.window = self.window.div_ceil(2).max(self.least);
        } else if self.was_too_small {
            let growth =
                if self.round_trip > LONG_ROUND_TRIP { self.window } else { self.window.div_ceil(8) };
            self.window = (self.window + growth).min(2 * CLAIM);
        }
        let count = self.window.saturating_sub(ahead).min(CLAIM).min(unclaimed);
        self.was_too_small = count < unclaimed;
        self.claiming += count;
        if count == 0 {
            return None;
        }
        self.open.push_back((count, None));
        Some(count)
    }

    /// Notes that the open claims are being written. Round trips are timed from here, because an application that does
    /// not yield can delay the write for a long time.
    pub(super) fn note_written(&mut self) {
        for (_, written) in &mut self.open {
            written.get_or_insert_with(Instant::now);
        }
    }

    /// Notes that the agent has granted `count` messages. Returns whether that matches the oldest open claim.
    pub(super) fn granted(&mut self, count: usize) -> bool {
        let Some((asked, written)) = self.open.pop_front() else { return false };
        self.round_trip = written.map_or(self.round_trip, |written| written.elapsed());
        self.claiming -= asked;
        asked == count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of successive claims, for an application that takes `each` to process a message.
    fn claims(each: Duration) -> Vec<usize> {
        claims_from(Claims::new(false), each)
    }

    fn claims_from(mut claims: Claims, each: Duration) -> Vec<usize> {
        let next = |_| {
            let count = claims.next(usize::MAX, 0).unwrap();
            assert!(claims.granted(count));
            claims.worked = each * count as u32;
            count
        };
        (0..100).map(next).collect()
    }

    #[test]
    fn slow_application_that_works_in_batches_still_gets_whole_batches() {
        assert_eq!(
            claims_from(Claims { least: 500, ..Claims::new(false) }, Duration::from_secs(1)),
            [500; 100]
        );
    }

    #[test]
    fn claims_follow_the_pace_of_the_application() {
        assert_eq!(claims(Duration::from_secs(1)), [1; 100]);
        assert_eq!(claims(Duration::from_millis(1)).into_iter().max(), Some(6));
        assert_eq!(claims(Duration::from_micros(1))[99], CLAIM);
    }
}
