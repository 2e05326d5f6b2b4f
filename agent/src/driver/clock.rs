//! The machine's clocks: the time since it booted, the date, and whether the kernel vouches for the date.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::core::BootId;

/// How often the kernel is asked whether the date is synchronised.
const ASK_EVERY: Duration = Duration::from_secs(1);

/// A date that moves this far against the boot clock has been set, and the kernel is asked again at once.
const STEP: Duration = Duration::from_millis(100);

/// The time since 1970 by the system's clock, which may be wrong and may jump.
#[expect(clippy::disallowed_methods, reason = "this is where the date comes in")]
pub(super) fn date() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// The time since the machine booted. It never jumps, and on Linux it runs on while the machine sleeps.
pub(super) fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.try_into().unwrap_or_default()
}

/// Names the boot from which [`now`] counts, where the system says so.
pub(super) fn boot_id() -> Option<BootId> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok().filter(|id| !id.is_empty())?;
    // A container may have a boot clock of its own, which is the machine's moved by these offsets.
    let offsets = std::fs::read("/proc/self/timens_offsets").unwrap_or_default();
    blake3::hash(&[boot, offsets].concat()).as_bytes().first_chunk().copied()
}

/// Every time daemon tells the kernel how far the date may be off. The kernel lets that bound grow by itself, and sets
/// it to 16 s at boot and whenever the date is set by hand. The flag `STA_UNSYNC` says less: chrony leaves it set unless
/// it is to keep the hardware clock right too.
#[cfg(target_os = "linux")]
fn is_synchronised() -> bool {
    use rtime_clock::adjtime::{Timex, adjtimex};

    /// In microseconds. The core allows for this much.
    const LARGEST_ERROR: i32 = 5_000_000;

    // With no mode set, the call only reads.
    let mut status = Timex::new();
    adjtimex(&mut status).is_ok() && status.0.maxerror <= LARGEST_ERROR.into()
}

#[cfg(not(target_os = "linux"))]
fn is_synchronised() -> bool {
    false
}

/// What the kernel said of the date.
#[derive(Clone, Copy)]
struct Answer {
    now: Duration,
    date: Duration,
    is_synchronised: bool,
}

impl Answer {
    /// Whether it still holds for this reading of the two clocks.
    fn covers(self, now: Duration, date: Duration) -> bool {
        let age = now.saturating_sub(self.now);
        age < ASK_EVERY && date.abs_diff(self.date + age) < STEP
    }
}

#[derive(Default)]
pub(super) struct Calendar(Option<Answer>);

impl Calendar {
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
        let mut calendar = Calendar::default();
        let mut read = |now, ahead, kernel| calendar.read_from(now, || TODAY + now + ahead, || kernel).1;
        assert!(read(Duration::ZERO, Duration::ZERO, true));
        assert!(read(ASK_EVERY / 4, Duration::ZERO, false));
        assert!(!read(ASK_EVERY / 2, YEAR, false));
        assert!(!read(ASK_EVERY, YEAR, true));
        assert!(read(2 * ASK_EVERY, YEAR, true));
    }

    #[test]
    fn a_date_that_is_set_while_the_kernel_is_asked_is_not_trusted() {
        let mut dates = [TODAY, TODAY + YEAR].into_iter();
        assert!(!Calendar::default().read_from(Duration::ZERO, || dates.next().unwrap(), || true).1);
    }
}
