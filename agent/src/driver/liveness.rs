//! Decides whether the peer of a link is still alive.
//!
//! One rule serves both QUIC and TCP. The link's task passes in the connection's counters at every check.

use std::time::Duration;

use tokio::time::Instant;
use waypost_mcl::quic::KEEP_ALIVE;

use super::transport::LinkStats;

/// How often a link's liveness is checked, unless the link is [quiet](Liveness::quiet_until).
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(500);

/// How late the peer may be before the link is down. This allows for a packet that is lost twice.
const DOWN_AFTER: Duration = Duration::from_secs(7);

/// The same allowance in round trips, which applies if it is longer than [`DOWN_AFTER`].
const DOWN_AFTER_ROUND_TRIPS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Alive,
    /// The peer is late, so a new dial starts while this connection stays open. With data in flight, QUIC and TCP back
    /// off for seconds, and would take that long to find that the peer has restarted.
    Overdue,
    Down,
}

pub(super) struct Liveness {
    keepalive: Duration,
    received: u64,
    sent: u64,
    /// The time by which something should have arrived from the peer.
    due: Instant,
    /// The time by which whatever was last sent has been acknowledged, or has drawn a loss probe.
    sending_until: Instant,
    /// Whether the peer has been probed since it was last heard.
    is_probed: bool,
}

impl Liveness {
    pub(super) fn new(now: Instant, keepalive: Duration) -> Self {
        Self { keepalive, received: 0, sent: 0, due: now + keepalive, sending_until: now, is_probed: false }
    }

    /// Follows a change of the keepalive interval.
    pub(super) fn set_keepalive(&mut self, now: Instant, keepalive: Duration) {
        if std::mem::replace(&mut self.keepalive, keepalive) != keepalive {
            self.restart_timer(now);
        }
    }

    /// Whether anything has been sent so recently that it may still be in flight.
    pub(super) fn is_sending(&self, now: Instant) -> bool {
        now < self.sending_until
    }

    /// The time until which no check is needed, as long as no frame is read or written.
    pub(super) fn quiet_until(&self, now: Instant) -> Option<Instant> {
        (!self.is_sending(now)).then_some(self.due)
    }

    /// Whether to probe the peer now, which is done once in each silence. A writer that `is_stalled` cannot send its
    /// keep-alive, so then the probe goes just before the peer is due. Otherwise it goes when the peer is late.
    pub(super) fn take_probe(&mut self, now: Instant, is_stalled: bool) -> bool {
        let is_time = if is_stalled { now + CHECK_EVERY >= self.due } else { now >= self.due + CHECK_EVERY };
        is_time && !std::mem::replace(&mut self.is_probed, true)
    }

    /// Restarts the timer, as if the peer had just been heard.
    pub(super) fn restart_timer(&mut self, now: Instant) {
        (self.due, self.is_probed) = (now + self.keepalive, false);
    }

    pub(super) fn check(&mut self, now: Instant, stats: &LinkStats) -> Health {
        if stats.received != self.received {
            self.restart_timer(now);
        } else if stats.sent != self.sent {
            // Data is acknowledged at once, so a busy link is found dead quickly even if its keepalive is long.
            self.due = self.due.min(now + KEEP_ALIVE);
        }
        if stats.sent != self.sent {
            self.sending_until = now + KEEP_ALIVE + 3 * stats.round_trip;
        }
        (self.received, self.sent) = (stats.received, stats.sent);
        let down_after = DOWN_AFTER.max(DOWN_AFTER_ROUND_TRIPS * stats.round_trip);
        let overdue_after = CHECK_EVERY / 2 + 3 * stats.round_trip;
        match now.saturating_duration_since(self.due) {
            late if late > down_after => Health::Down,
            late if late > overdue_after => Health::Overdue,
            _ => Health::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds until a link that receives nothing is declared down.
    fn down_after(keepalive: u64, round_trip_ms: u64, sending: bool) -> f64 {
        let (start, round_trip) = (Instant::now(), Duration::from_millis(round_trip_ms));
        let mut liveness = Liveness::new(start, Duration::from_secs(keepalive));
        let down = (1..).find(|&check| {
            let stats =
                LinkStats { received: 0, sent: u64::from(check) * u64::from(sending), wire: 0, round_trip };
            liveness.check(start + CHECK_EVERY * check, &stats) == Health::Down
        });
        (CHECK_EVERY * down.unwrap()).as_secs_f64()
    }

    #[test]
    fn timeout_depends_on_keepalive_load_and_round_trip() {
        assert_eq!(down_after(1, 20, false), 8.5);
        assert_eq!(down_after(60, 20, false), 67.5);
        assert_eq!(down_after(60, 20, true), 9.0);
        assert_eq!(down_after(1, 5000, true), 41.5);
    }

    #[test]
    fn link_is_quiet_only_once_its_data_is_answered_and_is_probed_once() {
        let (start, keepalive) = (Instant::now(), Duration::from_secs(16));
        let at = |seconds| start + Duration::from_secs_f64(seconds);
        let stats = LinkStats { received: 1, sent: 1, wire: 0, round_trip: Duration::ZERO };
        let mut liveness = Liveness::new(start, keepalive);
        liveness.check(start, &stats);
        assert_eq!([0.5, 1.0].map(|now| liveness.quiet_until(at(now))), [None, Some(at(16.0))]);

        // The data and the last frame from the peer came before one check, so only a loss probe shows the fault.
        liveness.check(at(0.5), &LinkStats { sent: 2, ..stats });
        assert_eq!([1.5, 2.0, 2.5].map(|now| liveness.take_probe(at(now), false)), [false, true, false]);
        assert_eq!(liveness.check(at(9.0), &LinkStats { sent: 2, ..stats }), Health::Down);

        liveness.restart_timer(start);
        assert_eq!([15.0, 15.5].map(|now| liveness.take_probe(at(now), true)), [false, true]);
    }
}
