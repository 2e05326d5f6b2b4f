//! Reads the machine's clocks: the time since boot, the date, and whether the kernel considers the date synchronised.
//!
//! The core has no clock of its own, so the event loop passes it these readings.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use waypost_core::BootId;

/// How often the kernel is asked whether the date is synchronised.
const ASK_EVERY: Duration = Duration::from_secs(1);

/// If the date moves this far relative to the boot clock, it has been set, and the kernel is asked again at once.
const STEP: Duration = Duration::from_millis(100);

/// The time since 1970 by the system's clock, which may be wrong and may jump.
#[expect(clippy::disallowed_methods, reason = "this is the driver's one source of the date")]
pub(super) fn date() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// The time since the machine booted. It never jumps, and on Linux it keeps running while the machine is suspended.
pub(super) fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.try_into().unwrap_or_default()
}

/// Identifies the boot from which [`now`] counts, on systems that provide an id.
pub(super) fn boot_id() -> Option<BootId> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok().filter(|id| !id.is_empty())?;
    // A container may have its own boot clock, which differs from the machine's by these offsets.
    let offsets = std::fs::read("/proc/self/timens_offsets").unwrap_or_default();
    blake3::hash(&[boot, offsets].concat()).as_bytes().first_chunk().copied()
}

/// Whether a time daemon is keeping the date accurate.
///
/// Every time daemon tells the kernel the date's maximum error. The kernel lets that bound grow over time, and resets
/// it to 16 s at boot and whenever the date is set by hand. The `STA_UNSYNC` flag is less reliable: chrony leaves it
/// set unless it is configured to keep the hardware clock right too.
#[cfg(target_os = "linux")]
fn is_synchronised() -> bool {
    use rtime_clock::adjtime::{Timex, adjtimex};

    /// The largest error of a synchronised date, in microseconds. The core allows for an error of this size.
    const LARGEST_ERROR: i32 = 5_000_000;

    // With no mode set, the call only reads.
    let mut status = Timex::new();
    adjtimex(&mut status).is_ok() && status.0.maxerror <= LARGEST_ERROR.into()
}

#[cfg(not(target_os = "linux"))]
fn is_synchronised() -> bool {
    false
}

/// The kernel's last answer about synchronisation, with the readings of both clocks at that time.
#[derive(Clone, Copy)]
struct Answer {
    now: Duration,
    date: Duration,
    is_synchronised: bool,
}

impl Answer {
    /// Whether the answer still applies: it is recent, and the date has not been set since.
    fn covers(self, now: Duration, date: Duration) -> bool {
        let age = now.saturating_sub(self.now);
        age < ASK_EVERY && date.abs_diff(self.date + age) < STEP
    }
}

/// Reads the date, and caches the kernel's answer about whether it is synchronised.
#[derive(Default)]
pub(super) struct WallClock(Option<Answer>);

impl WallClock {
    /// Returns the date, and whether it is synchronised. `now` is the boot clock.
    pub(super) fn read(&mut self, now: Duration) -> (Duration, bool) {
        self.read_from(now, date, is_synchronised)
    }

    fn read_from(
        &mut self,
        now: Duration,
        mut date: impl FnMut() -> Duration,
        is_synchronised: impl FnOnce() -> bool,
    ) -> (Duration, bool) {
        let before = date();
        if let Some(answer) = self.0.filter(|answer| answer.covers(now, before)) {
            return (before, answer.is_synchronised);
        }
        let answer = *self.0.insert(Answer { now, date: before, is_synchronised: is_synchronised() });
        // If the date was set while the kernel was being asked, the answer may be about either date.
        let after = date();
        (after, answer.is_synchronised && answer.covers(now, after))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TODAY: Duration = Duration::from_secs(1_800_000_000);
    const YEAR: Duration = Duration::from_secs(365 * 86_400);

    #[test]
    fn the_kernel_is_asked_each_second_and_whenever_the_date_is_set() {
        let mut wall_clock = WallClock::default();
        let mut read = |now, ahead, kernel| wall_clock.read_from(now, || TODAY + now + ahead, || kernel).1;
        assert!(read(Duration::ZERO, Duration::ZERO, true));
        assert!(read(ASK_EVERY / 4, Duration::ZERO, false));
        assert!(!read(ASK_EVERY / 2, YEAR, false));
        assert!(!read(ASK_EVERY, YEAR, true));
        assert!(read(2 * ASK_EVERY, YEAR, true));
    }

    #[test]
    fn a_date_that_is_set_while_the_kernel_is_asked_is_not_trusted() {
        let mut dates = [TODAY, TODAY + YEAR].into_iter();
        assert!(!WallClock::default().read_from(Duration::ZERO, || dates.next().unwrap(), || true).1);
    }
}
