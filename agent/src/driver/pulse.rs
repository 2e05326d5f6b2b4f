//! Whether the other end of a link is still there.

use std::time::Duration;

use tokio::time::Instant;
use waypost_mcl::quic::KEEP_ALIVE;

use super::carrier::Reading;

/// How often a link's pulse is taken.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(500);

/// How late the other end may be before the link is down: this time, or so many round trips if that is
/// longer. They allow for a packet that is lost twice.
const PATIENCE: (Duration, u32) = (Duration::from_secs(7), 8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Heard,
    /// Dialling starts now, beside the open connection: with data in flight, QUIC and TCP back off for
    /// seconds, and would be that slow to find that the peer has restarted.
    Overdue,
    Down,
}

pub(super) struct Pulse {
    keepalive: Duration,
    heard: u64,
    asked: u64,
    /// When something should come.
    due: Instant,
}

impl Pulse {
    pub(super) fn new(now: Instant, keepalive: Duration) -> Self {
        Self { keepalive, heard: 0, asked: 0, due: now + keepalive }
    }

    /// Starts the wait afresh.
    pub(super) fn excuse(&mut self, now: Instant) {
        self.due = now + self.keepalive;
    }

    pub(super) fn take(&mut self, now: Instant, reading: &Reading) -> Health {
        if reading.heard != self.heard {
            self.excuse(now);
        } else if reading.asked != self.asked {
            // Data is acknowledged at once, so a link in use fails quickly however long its keepalive.
            self.due = self.due.min(now + KEEP_ALIVE);
        }
        (self.heard, self.asked) = (reading.heard, reading.asked);
        match now.saturating_duration_since(self.due) {
            late if late > PATIENCE.0.max(PATIENCE.1 * reading.round_trip) => Health::Down,
            late if late > CHECK_EVERY / 2 + 3 * reading.round_trip => Health::Overdue,
            _ => Health::Heard,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds until a link that hears nothing is down.
    fn down_after(keepalive: u64, round_trip_ms: u64, sending: bool) -> f64 {
        let (start, round_trip) = (Instant::now(), Duration::from_millis(round_trip_ms));
        let mut pulse = Pulse::new(start, Duration::from_secs(keepalive));
        let down = (1..).find(|&check| {
            let reading =
                Reading { heard: 0, asked: u64::from(check) * u64::from(sending), wire: 0, round_trip };
            pulse.take(start + CHECK_EVERY * check, &reading) == Health::Down
        });
        (CHECK_EVERY * down.unwrap()).as_secs_f64()
    }

    #[test]
    fn patience_follows_the_keepalive_the_load_and_the_round_trip() {
        assert_eq!(down_after(1, 20, false), 8.5);
        assert_eq!(down_after(60, 20, false), 67.5);
        assert_eq!(down_after(60, 20, true), 9.0);
        assert_eq!(down_after(1, 5000, true), 41.5);
    }
}
