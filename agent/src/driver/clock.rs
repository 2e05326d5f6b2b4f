//! The system's date, and whether the system vouches for it.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

/// systemd-timesyncd makes this file once it has set the clock. `/run` is empty at each boot.
const SYNCHRONISED: &str = "/run/systemd/timesync/synchronized";

/// How often the file is looked for.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The time since 1970 by the system's clock, which may be wrong and may jump.
#[expect(clippy::disallowed_methods, reason = "this is where the date comes in")]
pub(super) fn date() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

pub(super) struct Clock {
    sign: PathBuf,
    synchronised: bool,
    next_look: Duration,
}

impl Default for Clock {
    fn default() -> Self {
        Self { sign: SYNCHRONISED.into(), synchronised: false, next_look: Duration::ZERO }
    }
}

impl Clock {
    /// The date, and whether it is synchronised. `now` is a time that never jumps.
    pub(super) fn read(&mut self, now: Duration) -> (Duration, bool) {
        if now >= self.next_look {
            (self.synchronised, self.next_look) = (self.sign.exists(), now + LOOK_EVERY);
        }
        // In this order, a date from before the clock was set is never called synchronised.
        (date(), self.synchronised)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sign_is_read_at_once_and_then_now_and_then() {
        let sign = tempfile::NamedTempFile::new().unwrap();
        let mut clock = Clock { sign: sign.path().into(), ..Clock::default() };
        assert!(clock.read(Duration::ZERO).1);
        drop(sign);
        assert!(clock.read(LOOK_EVERY / 2).1);
        assert!(!clock.read(LOOK_EVERY).1);
    }
}
