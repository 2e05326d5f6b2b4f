//! The checks on time (P8): nothing falls due or expires early, and expiry is late only by time that no site can count.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::{Due, Message, SiteName};

use super::{Entry, Ledger, Serial};

/// An agent's clock counts in whole microseconds, at the start of a time and at its end.
pub(super) const TICK: Duration = Duration::from_micros(2);

/// How long a parcel may take to cross a slow link piece by piece, beyond the delay of any one frame.
const IN_PIECES: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct Clocks {
    /// For each site, the dates that its clock showed just before it was stepped, and when that was.
    steps: BTreeMap<SiteName, Vec<(Duration, Duration)>>,
    /// For each site, when it last came out of a time that it may be unable to count.
    uncounted: BTreeMap<SiteName, Duration>,
    slowest_frame: Duration,
    slowest_commit: Duration,
}

impl Clocks {
    pub(super) fn has_been_stepped(&self, site: &SiteName) -> bool {
        self.steps.contains_key(site)
    }

    /// Whether a site has counted all the time since then.
    pub(super) fn has_counted_since(&self, site: &SiteName, time: Duration) -> bool {
        self.uncounted.get(site).is_none_or(|&at| at < time)
    }
}

impl Ledger {
    /// A site's clock shows this date, and is about to show another.
    pub(crate) fn clock_stepped(&mut self, site: &SiteName, date: Duration) {
        self.clocks.steps.entry(site.clone()).or_default().push((self.now, date));
    }

    /// A site has started in a new boot, or has read a stick. Only dates can tell it how much time has passed.
    pub(crate) fn time_uncounted(&mut self, site: &SiteName) {
        self.clocks.uncounted.insert(site.clone(), self.now);
    }

    /// A frame takes this long to cross its link, which adds nothing to the age of the messages in it.
    pub(crate) fn frame_takes(&mut self, time: Duration) {
        self.clocks.slowest_frame = self.clocks.slowest_frame.max(time);
    }

    pub(crate) fn commit_takes(&mut self, time: Duration) {
        self.clocks.slowest_commit = self.clocks.slowest_commit.max(time);
    }

    /// The longest that an output waits for the commit in flight, and then for its own.
    pub(super) fn commit_wait(&self) -> Duration {
        2 * self.clocks.slowest_commit + Duration::from_millis(100)
    }

    /// Whether a message's time to live may have ended by `time`.
    pub(super) fn may_have_expired(&self, entry: &Entry, time: Duration) -> bool {
        entry.options.ttl.is_some_and(|ttl| time + TICK >= entry.ordered + ttl)
    }

    /// Checks a delivery at `site`, whose clock shows `date`, against the times that its message asked for.
    pub(super) fn check_times(&mut self, serial: Serial, message: &Message, site: &SiteName, date: Duration) {
        let entry = self.entry(serial);
        // A dead letter is retried at once, with a fresh time to live.
        if entry.is_retried {
            return;
        }
        let is_early = match entry.options.due {
            Some(Due::After(delay)) => self.now + TICK < entry.ordered + delay,
            Some(Due::At(due)) => {
                let steps = self.clocks.steps.get(site).into_iter().flatten();
                let shown = steps.filter(|&&(at, _)| at >= entry.ordered).map(|&(_, shown)| shown);
                shown.fold(date, Duration::max) + TICK < due
            }
            _ => false,
        };
        let is_late = entry.accepted.zip(entry.options.ttl).is_some_and(|(accepted, ttl)| {
            let is_counted = |other| self.clocks.has_counted_since(other, accepted);
            let on_links = (self.clocks.slowest_frame + IN_PIECES) * message.hops;
            self.now > accepted + ttl + on_links + self.commit_wait()
                && if entry.from == *site { is_counted(site) } else { self.sites.keys().all(is_counted) }
        });
        self.report(
            serial,
            [
                (is_early, "P8: {} was delivered before it was due"),
                (
                    is_late,
                    "P8: {} was delivered after its time to live, though all that time could be counted",
                ),
            ],
        );
    }
}
