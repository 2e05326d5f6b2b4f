//! Estimates how long a parcel takes to cross one link, from the link's state, outages and timetable.
//!
//! A link is *live* if it is up and this site can reach it over links that are up. The graph holds one estimate for
//! each direction of each link.

use std::sync::Arc;
use std::time::Duration;

use crate::{Time, Timetable};

/// How late a link may come up, or how early it may go down, and still count as keeping to its timetable. This allows
/// for clocks that differ, and for the time that records take to arrive.
const TIMETABLE_SLACK: Duration = Duration::from_secs(30);

/// The shortest wait for a link that is not live, so that any live path is preferred.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// What one end, or both ends together, have reported about a link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkReport {
    pub(crate) cost: u32,
    pub(crate) up: bool,
    pub(crate) down_since: Option<Time>,
    pub(crate) usual_wait: Duration,
    pub(crate) made: Time,
}

/// The cost in time of crossing a link in one direction, as the path search sees it.
#[derive(Clone, Debug)]
pub(crate) struct Transit {
    /// The expected wait, judging by the link's outages. It is zero only if the link is live.
    wait: Duration,
    /// The link's timetable, and how long it is expected to stay unusable even if the timetable says that it is open.
    timetable: Option<(Arc<Timetable>, Duration)>,
    /// The index of this direction in a contact's `delays`.
    direction: usize,
}

/// An expected wait, rounded down to a number of seconds that is a power of two.
///
/// The wait has no upper limit, or parcels would be stranded at links that never return. It is rounded so that two
/// sites do not keep changing their minds about which of them is the better place to wait.
fn rounded(wait: Duration) -> Duration {
    Duration::from_secs(1 << wait.as_secs().max(1).ilog2())
}

impl LinkReport {
    pub(crate) fn merge(self, other: Self) -> Self {
        // The older record may describe an outage that has since ended.
        let newer = if self.made >= other.made { self } else { other };
        Self {
            cost: self.cost.max(other.cost),
            up: self.up && other.up,
            usual_wait: self.usual_wait.max(other.usual_wait),
            ..newer
        }
    }

    /// The estimate for crossing from the end that dials, and the time at which it will change if no record arrives
    /// first.
    ///
    /// `in_reach` says that live links lead to one end of this link. If they do not, a report that it is up may be out
    /// of date.
    pub(crate) fn transit(
        self,
        now: Time,
        date: Duration,
        in_reach: bool,
        timetable: Option<Arc<Timetable>>,
    ) -> (Transit, Option<Time>) {
        if self.up && in_reach {
            let timetable = timetable.map(|timetable| (timetable, Duration::ZERO));
            return (Transit { wait: Duration::ZERO, timetable, direction: 0 }, None);
        }
        let outage = self.down_since.map_or(Duration::ZERO, |since| now.since(since));
        let wait = rounded(self.usual_wait.max(outage / 2));
        // For an outage too long for the clock to represent, this time is in the past, and the wait stops growing.
        let mut changes = self.down_since.map(|since| since + wait.saturating_mul(4)).filter(|&at| at > now);
        let timetable = timetable.map(|timetable| {
            let (late, grows) = self.lateness(now, date, if in_reach { now } else { self.made }, &timetable);
            // With a timetable the outage seldom matters, so reviewing it at each contact is often enough.
            changes = grows.filter(|_| in_reach);
            (timetable, late)
        });
        (Transit { wait, timetable, direction: 0 }, changes)
    }

    /// How long a link with a timetable is expected to stay down, and when to review that.
    ///
    /// A link that should have opened is expected to stay down for half as long as it was overdue at `news`, the time
    /// of the latest information about it.
    fn lateness(
        self,
        now: Time,
        date: Duration,
        news: Time,
        timetable: &Timetable,
    ) -> (Duration, Option<Time>) {
        let Some(down_since) = self.down_since else { return (SHORTEST_WAIT, None) };
        let on_site_clock = |then: Duration| now + then.saturating_sub(date) - date.saturating_sub(then);
        let went_down = date.saturating_sub(now.since(down_since));
        let due = timetable.after(went_down).find_map(|contact| {
            let from = contact.usable_from().max(went_down);
            (contact.to > from.saturating_add(TIMETABLE_SLACK)).then(|| on_site_clock(from))
        });
        // Review when the current window closes: if it passed unused, another path may be quicker than the next window.
        let closes = timetable.next(date).map(|contact| on_site_clock(contact.to));
        let (wait, grows) = match due {
            Some(due) if news >= due + TIMETABLE_SLACK => {
                let wait = rounded(news.since(due) / 2);
                (wait, Some(due + wait.saturating_mul(4)))
            }
            _ => (SHORTEST_WAIT, due.map(|due| due + TIMETABLE_SLACK)),
        };
        (wait, grows.into_iter().chain(closes).min().map(|at| at.max(now + SHORTEST_WAIT)))
    }
}

impl Transit {
    pub(crate) fn reversed(&self) -> Self {
        Self { direction: 1 - self.direction, ..self.clone() }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.wait.is_zero()
    }

    /// When a parcel that is ready to cross at `ready` should reach the other end. Both times count from `date`.
    ///
    /// With no date, the timetable is ignored. Returns `None` if the link has no further contact that the parcel can
    /// use.
    pub(crate) fn arrival(&self, date: Option<Duration>, ready: Duration) -> Option<Duration> {
        let (Some((timetable, late)), Some(date)) = (&self.timetable, date) else {
            return Some(ready.saturating_add(self.wait));
        };
        if self.is_live() && timetable.open_at(date).is_none() {
            // The link is up outside its timetable, because the other end dialled or a clock is wrong. It works anyway.
            return Some(ready);
        }
        let ready = date.saturating_add(ready.max(*late));
        let arrival = timetable.after(ready).find_map(|contact| {
            let connected = self.is_live() && contact.from <= date;
            let leaves = if connected { ready } else { ready.max(contact.usable_from()) };
            Some(leaves.saturating_add(contact.delays[self.direction])).filter(|&lands| lands < contact.to)
        });
        arrival.map(|arrival| arrival - date)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_review_is_in_the_future_for_any_outage() {
        let now = Time::ZERO + Duration::from_secs(100);
        for down_for in (0..64).map(|bits| Duration::from_secs(1 << bits)) {
            let down_since = Some(now - down_for);
            let report = LinkReport { cost: 1, up: false, down_since, usual_wait: Duration::ZERO, made: now };
            let (_, changes) = report.transit(now, Duration::ZERO, true, None);
            assert!(changes.is_none_or(|at| at > now), "{down_for:?}");
        }
    }
}
