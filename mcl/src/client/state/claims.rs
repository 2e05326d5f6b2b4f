//! How far ahead of the application a consumer claims the messages that it is offered.
//!
//! The agent can take an offer back from a consumer that is suspended, but not a claimed message. So a consumer claims as
//! few as it can without making the application wait: each claim is for about what the application takes in two round trips.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use crate::limits::{BATCH, CLAIM};

/// How much longer than two round trips a claim's messages may last, before claims shrink.
const SLACK: Duration = Duration::from_millis(5);

/// Beyond this round trip claims grow fast, for each step costs that long.
const DISTANT: Duration = Duration::from_millis(20);

pub(super) struct Claims {
    /// The most messages that may be claimed and not yet handed to the application.
    window: usize,
    /// Whether the window kept the last claim from being larger.
    was_too_small: bool,
    /// The unanswered claims: how many messages each is for, and when it was written.
    open: VecDeque<(usize, Option<Instant>)>,
    /// The messages that those are for, together.
    claiming: usize,
    round_trip: Duration,
    /// How long the application has worked since the last claim, apart from the spell that began at `working_since`.
    worked: Duration,
    working_since: Option<Instant>,
}

impl Claims {
    /// A claim of timed leases waits for a commit, and what it takes goes back by itself. So those start large.
    pub(super) fn new(is_timed: bool) -> Self {
        Self {
            window: if is_timed { BATCH } else { 1 },
            was_too_small: false,
            open: VecDeque::new(),
            claiming: 0,
            round_trip: Duration::ZERO,
            worked: Duration::ZERO,
            working_since: None,
        }
    }

    /// The application has been handed a message.
    pub(super) fn note_working(&mut self) {
        self.working_since.get_or_insert_with(Instant::now);
    }

    /// The application has asked for a message, and none is ready.
    pub(super) fn note_waiting(&mut self) {
        self.worked += self.working_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// How many more to claim now, of the messages that are `offered`, when so many are `ready` for the application.
    pub(super) fn next(&mut self, offered: usize, ready: usize) -> Option<usize> {
        let (unclaimed, ahead) = (offered - self.claiming, ready + self.claiming);
        if unclaimed == 0 || ahead > self.window / 2 {
            return None;
        }
        self.note_waiting();
        if mem::take(&mut self.worked) > 2 * self.round_trip + SLACK {
            self.window = self.window.div_ceil(2);
        } else if self.was_too_small {
            let growth = if self.round_trip > DISTANT { self.window } else { self.window.div_ceil(8) };
            self.window = (self.window + growth).min(2 * CLAIM);
        }
        let count = self.window.saturating_sub(ahead).min(CLAIM).min(unclaimed);
        self.was_too_small = count < unclaimed;
        self.claiming += count;
        self.open.extend((count > 0).then_some((count, None)));
        (count > 0).then_some(count)
    }

    /// The open claims are being written. An application that does not yield may have kept them waiting for long.
    pub(super) fn note_written(&mut self) {
        for (_, written) in &mut self.open {
            written.get_or_insert_with(Instant::now);
        }
    }

    /// The agent has granted so many. Returns whether that answers the oldest open claim.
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

    /// The size of each claim for an application that takes so long for each message.
    fn claims(each: Duration) -> Vec<usize> {
        let mut claims = Claims::new(false);
        let next = |_| {
            let count = claims.next(usize::MAX, 0).unwrap();
            assert!(claims.granted(count));
            claims.worked = each * count as u32;
            count
        };
        (0..100).map(next).collect()
    }

    #[test]
    fn claims_follow_the_pace_of_the_application() {
        assert_eq!(claims(Duration::from_secs(1)), [1; 100]);
        assert_eq!(claims(Duration::from_millis(1)).into_iter().max(), Some(6));
        assert_eq!(claims(Duration::from_micros(1))[99], CLAIM);
    }
}
