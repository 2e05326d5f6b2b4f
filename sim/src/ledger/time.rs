//! The checks on time (P8): no message falls due or expires early, and a message outlives its time to live only by time
//! that no site could measure.
//!
//! A site cannot always measure the time for which its power was off, or the time that a stick spent travelling.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::{Due, Message, SiteName};

use super::{Entry, Ledger, Serial};

/// The tolerance for rounding: an agent's clock counts whole microseconds, at both ends of an interval.
pub(super) const TICK: Duration = Duration::from_micros(2);

/// How long a frame that has arrived may wait for a congested agent, which cannot count that time.
const UNREAD: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct Clocks {
    /// For each site, the time of each step of its clock, and the date that the clock showed just before.
    steps: BTreeMap<SiteName, Vec<(Duration, Duration)>>,
    /// For each site, the end of the last period that it may have been unable to measure.
    uncounted: BTreeMap<SiteName, Duration>,
    slowest_frame: Duration,
    slowest_commit: Duration,
}

impl Clocks {
    pub(super) fn has_been_stepped(&self, site: &SiteName) -> bool {
        self.steps.contains_key(site)
    }

    /// Whether a site has been able to measure all the time since `time`.
    pub(super) fn has_counted_since(&self, site: &SiteName, time: Duration) -> bool {
        self.uncounted.get(site).is_none_or(|&at| at < time)
    }
}

impl Ledger {
    /// Records that a site's clock, which shows `date`, is about to be stepped.
    pub(crate) fn clock_stepped(&mut self, site: &SiteName, date: Duration) {
        self.clocks.steps.entry(site.clone()).or_default().push((self.now, date));
    }

    /// Records that a site has started in a new boot or has read a stick. It can then learn how much time has passed
    /// only by comparing dates.
    pub(crate) fn time_uncounted(&mut self, site: &SiteName) {
        self.clocks.uncounted.insert(site.clone(), self.now);
    }

    /// Records how long a frame takes to cross its link. Agents do not add that time to the age of the messages in it.
    pub(crate) fn frame_takes(&mut self, time: Duration) {
        self.clocks.slowest_frame = self.clocks.slowest_frame.max(time);
    }

    pub(crate) fn commit_takes(&mut self, time: Duration) {
        self.clocks.slowest_commit = self.clocks.slowest_commit.max(time);
    }

    /// The longest that an output can wait: first for the commit in progress, and then for its own.
    pub(super) fn commit_wait(&self) -> Duration {
        2 * self.clocks.slowest_commit + Duration::from_millis(100)
    }

    /// Whether a message's time to live may have ended by `time`.
    pub(super) fn may_have_expired(&self, entry: &Entry, time: Duration) -> bool {
        entry.options.ttl.is_some_and(|ttl| time + TICK >= entry.submitted + ttl)
    }

    /// Checks a delivery at `site`, whose clock shows `date`, against the message's due time and time to live.
    pub(super) fn check_times(&mut self, serial: Serial, message: &Message, site: &SiteName, date: Duration) {
        let entry = self.entry(serial);
        // A retried dead letter is due at once, and has a new time to live.
        if entry.is_retried {
            return;
        }
        let is_early = match entry.options.due {
            Some(Due::After(delay)) => self.now + TICK < entry.submitted + delay,
            Some(Due::At(due)) => {
                let steps = self.clocks.steps.get(site).into_iter().flatten();
                let shown = steps.filter(|&&(at, _)| at >= entry.submitted).map(|&(_, shown)| shown);
                shown.fold(date, Duration::max) + TICK < due
            }
            _ => false,
        };
        let is_late = entry.accepted.zip(entry.options.ttl).is_some_and(|(accepted, ttl)| {
            let is_counted = |other| self.clocks.has_counted_since(other, accepted);
            let on_links = (self.clocks.slowest_frame + UNREAD) * message.hops;
            let deadline = accepted + ttl + on_links + self.commit_wait();
            let is_local = entry.from == *site;
            let is_measurable =
                || if is_local { is_counted(site) } else { self.sites.keys().all(is_counted) };
            self.now > deadline && is_measurable()
        });
        self.report(
            serial,
            [
                (is_early, "P8: {} was delivered before it was due"),
                (
                    is_late,
                    "P8: {} was delivered after its time to live, though the sites could measure all that time",
                ),
            ],
        );
    }
}
