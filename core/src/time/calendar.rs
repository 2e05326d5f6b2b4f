//! Counts the time for which the agent was off, and keeps the date.
//!
//! The site's clock stops while the agent is off, and is then advanced by as much time as has certainly passed. Within
//! one boot of the machine, the kernel's boot clock gives that time exactly. Across boots only the date can, and it
//! counts only if the kernel reported it as synchronised both before and after the stop. Otherwise the time is not
//! counted, and messages expire late. A neighbour's date proves nothing, since machines that share a time source are
//! wrong together.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::Time;

/// The largest error that a synchronised date is assumed to have.
const TOLERANCE: Duration = Duration::from_secs(5);

/// The earliest date that may be right, at about the start of 2025. Machines with no clock battery start in 1970.
pub(crate) const EARLIEST_DATE: Duration = Duration::from_secs(55 * 365 * 24 * 3600);

/// The longest time off that is believed. A longer one more likely comes from a faulty time server, such as one whose
/// GPS receiver has miscounted the weeks.
const LONGEST_OFF: Duration = Duration::from_secs(2 * 365 * 24 * 3600);

/// Identifies one boot of one machine.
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

/// Relates the site's clock to the date and to the machine's boot clock.
#[derive(Debug, Default)]
pub(crate) struct Calendar {
    /// One moment, on the site's clock and as a date, which need not be synchronised.
    pub(crate) date: (Time, Duration),
    /// How far the site's clock has been advanced since this start, for the time that the agent was off.
    pub(crate) time_off: Duration,
    /// The stored anchor, for as long as it may still be used to count the time off.
    anchor: Option<Anchor>,
    is_synchronised: bool,
    /// The boot time of the last commit before this start. It is kept until the driver has named the present boot.
    last_boot: Option<BootTime>,
    this_boot: Option<BootTime>,
}

impl Calendar {
    pub(crate) fn new(now: Time, anchor: Option<Anchor>, last_boot: Option<BootTime>) -> Self {
        Self { date: (now, Duration::ZERO), anchor, last_boot, ..Self::default() }
    }

    /// The anchor to store with a commit.
    pub(crate) fn anchor(&self, clock: Time, date: Duration) -> Option<Anchor> {
        if self.is_synchronised { Some(Anchor { clock, date }) } else { self.anchor }
    }

    /// The boot time to store with a commit.
    pub(crate) fn boot_time(&self, clock: Time) -> Option<BootTime> {
        let known = self.this_boot?;
        Some(BootTime { clock, since_boot: known.since_boot + clock.since(known.clock), ..known })
    }

    /// Records the present boot. Returns how far to advance the site's clock.
    pub(crate) fn set_boot(&mut self, now: BootTime) -> Duration {
        let last = self.last_boot.take().filter(|last| last.boot == now.boot);
        let off = last.map_or(Duration::ZERO, |last| {
            now.since_boot.saturating_sub(last.since_boot).saturating_sub(now.clock.since(last.clock))
        });
        // The boot clock's count is exact, so the anchor of the same commit must not count that time again. An older
        // anchor is kept, since it may cover an earlier reboot.
        self.anchor.take_if(|anchor| last.is_some_and(|last| last.clock == anchor.clock));
        self.this_boot = Some(BootTime { clock: now.clock + off, ..now });
        off
    }

    /// Records whether the kernel reports the date as synchronised. Returns how far to advance the site's clock.
    pub(crate) fn set_date(&mut self, clock: Time, date: Duration, is_synchronised: bool) -> Duration {
        self.is_synchronised = is_synchronised && date > EARLIEST_DATE;
        let off = self.anchor.take_if(|_| self.is_synchronised).map_or(Duration::ZERO, |anchor| {
            Self::least_between(anchor.date, date).saturating_sub(clock.since(anchor.clock))
        });
        if let Some(boot) = &mut self.this_boot {
            boot.clock = boot.clock + off;
        }
        off
    }

    /// The least time that has passed between two synchronised dates. Each may be a little off, and nothing may expire
    /// early.
    pub(crate) fn least_between(earlier: Duration, later: Duration) -> Duration {
        let between = later.saturating_sub(earlier).saturating_sub(2 * TOLERANCE);
        if between > LONGEST_OFF { Duration::ZERO } else { between }
    }

    /// Whether the date can be trusted.
    pub(crate) fn is_trusted(&self) -> bool {
        self.is_synchronised
    }

    /// Records that a time on the site's clock has been stored. The date may not advance the clock after that, since
    /// whatever was stored would then seem older than it is.
    pub(crate) fn note_use_of_clock(&mut self) {
        self.anchor = None;
    }
}
