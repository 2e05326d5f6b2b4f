//! Counts the outages of a link, and its time up and down, for a [survey](waypost_mcl::survey).

use waypost_mcl::survey::LinkHistory;
use waypost_routing::Time;

/// Whether a link has a connection, and if not, whether it should have one.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Condition {
    /// The link has not been up yet, or has been closed on purpose.
    #[default]
    Resting,
    Up,
    Failed,
}

#[derive(Default)]
pub(super) struct History {
    /// The totals up to `since`.
    totals: LinkHistory,
    condition: Condition,
    since: Time,
}

impl History {
    pub(super) fn change(&mut self, now: Time, condition: Condition) {
        self.totals = self.totals(now);
        (self.condition, self.since) = (condition, now);
    }

    /// The totals, in which an outage counts even if it has not ended.
    pub(super) fn totals(&self, now: Time) -> LinkHistory {
        let (totals, time) = (self.totals, now.since(self.since));
        match self.condition {
            Condition::Up => LinkHistory { up: totals.up + time, ..totals },
            // A connection that is replaced by another at once has had no outage.
            Condition::Failed if !time.is_zero() => {
                LinkHistory { outages: totals.outages + 1, down: totals.down + time, ..totals }
            }
            Condition::Failed | Condition::Resting => totals,
        }
    }
}
