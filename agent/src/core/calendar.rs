//! Counting the time for which the agent was off.
//!
//! The site's clock stands still while the agent does not run, and is moved on afterwards by as much as is certain.
//! Within one boot of the machine, the kernel's boot clock gives that time exactly. Across boots only the date can
//! tell, and it counts only if the kernel called it synchronised both before the stop and after it. Otherwise the time
//! is not counted, and what should have expired does so late. A neighbour's date proves nothing, since machines that
//! share a time source are wrong together.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::Time;

/// How far a synchronised date is assumed to be off, at most.
const TOLERANCE: Duration = Duration::from_secs(5);

/// Machines with no battery start in 1970, so a date before 2025 is surely wrong.
pub(crate) const PLAUSIBLE: Duration = Duration::from_secs(55 * 365 * 24 * 3600);

/// A time server may be wrong too, as when its receiver miscounts the weeks of GPS. A longer time off is more likely
/// that than true.
const LONGEST_OFF: Duration = Duration::from_secs(2 * 365 * 24 * 3600);

/// Names one boot of one machine.
pub type BootId = [u8; 16];

/// One moment, on the site's clock and as a synchronised date.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Anchor {
    clock: Time,
    date: Duration,
}

/// One moment, on the site's clock and on the boot clock of a machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BootTime {
    pub(crate) boot: BootId,
    pub(crate) clock: Time,
    pub(crate) since_boot: Duration,
}

#[derive(Debug)]
pub(crate) struct Calendar {
    /// The stored anchor, for as long as it may still be used to count the time off.
    anchor: Option<Anchor>,
    is_synchronised: bool,
    /// The boot time of the last commit before this start, until the driver has named the present boot.
    last_boot: Option<BootTime>,
    this_boot: Option<BootTime>,
}

impl Calendar {
    pub(crate) fn new(anchor: Option<Anchor>, last_boot: Option<BootTime>) -> Self {
        Self { anchor, is_synchronised: false, last_boot, this_boot: None }
    }

    /// The anchor to store with a commit.
    pub(crate) fn anchor(&self, clock: Time, date: Duration) -> Option<Anchor> {
        if self.is_synchronised { Some(Anchor { clock, date }) } else { self.anchor }
    }

    /// The boot time to store with a commit.
    pub(crate) fn boot_time(&self, clock: Time) -> Option<BootTime> {
        self.this_boot.map(|known| BootTime {
            clock,
            since_boot: known.since_boot + clock.since(known.clock),
            ..known
        })
    }

    /// Takes note of the present boot. Returns how far to move the site's clock on.
    pub(crate) fn set_boot(&mut self, now: BootTime) -> Duration {
        let last = self.last_boot.take().filter(|last| last.boot == now.boot);
        let off = last.map_or(Duration::ZERO, |last| {
            now.since_boot.saturating_sub(last.since_boot).saturating_sub(now.clock.since(last.clock))
        });
        // The date has nothing to add to a count that is exact. An anchor from before that commit may still cover an
        // earlier reboot.
        self.anchor.take_if(|anchor| last.is_some_and(|last| last.clock == anchor.clock));
        self.this_boot = Some(BootTime { clock: now.clock + off, ..now });
        off
    }

    /// Takes note of whether the kernel calls the date synchronised. Returns how far to move the site's clock on.
    pub(crate) fn set_date(&mut self, clock: Time, date: Duration, is_synchronised: bool) -> Duration {
        self.is_synchronised = is_synchronised && date > PLAUSIBLE;
        let off = self.anchor.take_if(|_| self.is_synchronised).map_or(Duration::ZERO, |anchor| {
            Self::surely_between(anchor.date, date).saturating_sub(clock.since(anchor.clock))
        });
        if let Some(boot) = &mut self.this_boot {
            boot.clock = boot.clock + off;
        }
        off
    }

    /// The time between two synchronised dates. Each may be a little off, and nothing must expire early.
    pub(crate) fn surely_between(earlier: Duration, later: Duration) -> Duration {
        let between = later.saturating_sub(earlier).saturating_sub(2 * TOLERANCE);
        if between > LONGEST_OFF { Duration::ZERO } else { between }
    }

    /// Whether the date can be trusted.
    pub(crate) fn is_trusted(&self) -> bool {
        self.is_synchronised
    }

    /// Something has been stamped with the site's clock. Moving the clock on would make it older than it is.
    pub(crate) fn note_use_of_clock(&mut self) {
        self.anchor = None;
    }
}
