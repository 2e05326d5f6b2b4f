//! Paces the attempts to reach an absent peer.
//!
//! [`Schedule`] is a pure function from the length of an outage to the next pause. [`Pacer`] waits for those pauses,
//! and shortens them when the site has messages to send. The connector runs one pacer for each transport.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use waypost_mcl::quic::KEEP_ALIVE;

/// The time between attempts on a fast line. This is about the longest that a peer waits to be dialled after it
/// returns.
pub(super) const FAST_RETRY: Duration = Duration::from_millis(750);

/// The time between attempts on a line of unknown speed. An attempt is two datagrams, which take 2 s at 9.6 kbit/s.
pub(super) const SLOW_RETRY: Duration = Duration::from_millis(2500);

/// The longest time between attempts with the default `keepalive`.
const MAX_RETRY: Duration = Duration::from_secs(10);

/// How long a line is assumed to be as fast as its last handshake showed.
const SPEED_VALID_FOR: Duration = Duration::from_secs(300);

/// After an outage of this length, a site with nothing to send dials only every [`MAX_RETRY`].
const LONG_OUTAGE: Duration = Duration::from_secs(3600);

/// With a long `keepalive`, the pause is the length of the outage divided by this.
const OUTAGE_PER_PAUSE: u32 = 10;

/// The most keepalive intervals that such a pause grows to while the site has messages to send. With a `keepalive` of a
/// minute, this keeps dialling under 1 MB a day.
const MAX_KEEPALIVES_WITH_BACKLOG: u32 = 7;

/// The same limit for a site with nothing to send. It must still dial, since the peer may have messages for it.
const MAX_KEEPALIVES: u32 = 15;

/// The longest that a pause grows to, unless `keepalive` is longer.
const MAX_GROWN_PAUSE: Duration = Duration::from_secs(900);

/// How often a new backlog may bring an attempt forward.
const EARLY_ATTEMPT_EVERY: Duration = Duration::from_secs(3600);

/// The most by which a pause is lengthened at random, so that sites which lost a hub together do not dial together.
const JITTER: f64 = 1.25;

/// The shortest pause after the peer refuses the link.
const MIN_REFUSAL_PAUSE: Duration = Duration::from_secs(2);

/// The longest pause after a refusal, unless an unanswered attempt would be followed by a longer one. A refusal may
/// last for weeks, so between the two limits the pause is a quarter of the time that it has lasted.
const MAX_REFUSAL_PAUSE: Duration = Duration::from_secs(600);

/// What the pauses between attempts to reach one peer depend on.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// The link's configured `keepalive`.
    pub(super) keepalive: Duration,
    /// How long the last handshake took. It sent a full datagram each way, so it reveals a low rate as well as a delay.
    pub(super) handshake: Option<Duration>,
    /// The keepalive interval that the peer last asked for because it has many links, or zero.
    pub(super) stretched: Duration,
}

impl Schedule {
    pub(super) fn new(keepalive: Duration) -> Self {
        Self { keepalive, handshake: None, stretched: Duration::ZERO }
    }

    /// The time over which the sites of a hub with many links spread their attempts.
    pub(super) fn spread(&self) -> Duration {
        self.stretched / 2
    }

    /// The time until the next attempt, when attempts have been failing for `outage`.
    pub(super) fn pause(&self, outage: Duration, has_backlog: bool) -> Duration {
        let for_the_line = match self.handshake {
            // Twice the handshake time leaves at least half of the line's capacity free.
            Some(handshake) if outage < SPEED_VALID_FOR => (2 * handshake).clamp(FAST_RETRY, MAX_RETRY),
            Some(handshake) => (2 * handshake).clamp(SLOW_RETRY, MAX_RETRY),
            None => (FAST_RETRY + outage / 2).min(SLOW_RETRY),
        };
        let for_the_cost = if self.keepalive > KEEP_ALIVE {
            let keepalives = if has_backlog { MAX_KEEPALIVES_WITH_BACKLOG } else { MAX_KEEPALIVES };
            let longest = (keepalives * self.keepalive).min(MAX_GROWN_PAUSE);
            (outage / OUTAGE_PER_PAUSE).min(longest).max(self.keepalive)
        } else if outage >= LONG_OUTAGE && !has_backlog {
            MAX_RETRY
        } else {
            Duration::ZERO
        };
        for_the_line.max(for_the_cost).max(self.spread())
    }

    /// The time until the next attempt, when the peer has been refusing the link for `lasted`.
    pub(super) fn refusal_pause(&self, lasted: Duration) -> Duration {
        (lasted / 4).clamp(MIN_REFUSAL_PAUSE, MAX_REFUSAL_PAUSE).max(self.pause(lasted, false))
    }
}

/// The attempts of one outage. Times count from its start.
struct Attempts {
    schedule: Schedule,
    least_pause: Duration,
    last: Option<Duration>,
    has_backlog: bool,
    /// When a new backlog last brought an attempt forward.
    hurried_at: Option<Duration>,
}

impl Attempts {
    fn new(schedule: Schedule, least_pause: Duration) -> Self {
        Self { schedule, least_pause, last: None, has_backlog: false, hurried_at: None }
    }

    fn set_backlog(&mut self, now: Duration, has_backlog: bool) {
        let is_new = has_backlog && !self.has_backlog && self.last.is_some();
        if is_new && self.hurried_at.is_none_or(|at| now - at >= EARLY_ATTEMPT_EVERY) {
            self.hurried_at = Some(now);
        }
        self.has_backlog = has_backlog;
    }

    /// When the next attempt is due. `jitter` is a random factor from 1 to [`JITTER`].
    fn due(&self, jitter: f64) -> Duration {
        let is_jittered = self.schedule.keepalive.max(self.schedule.stretched) > KEEP_ALIVE;
        match self.last {
            None => Duration::ZERO,
            Some(last) if self.hurried_at > Some(last) => last + self.pause(Duration::ZERO),
            Some(last) => last + self.pause(last).mul_f64(if is_jittered { jitter } else { 1.0 }),
        }
    }

    fn pause(&self, outage: Duration) -> Duration {
        self.schedule.pause(outage, self.has_backlog).max(self.least_pause)
    }
}

/// Waits for each attempt of one outage.
pub(super) struct Pacer {
    attempts: Attempts,
    has_backlog: watch::Receiver<bool>,
    began: Instant,
}

/// An attempt that is due.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// Whether this is the first attempt of the outage.
    pub(super) is_first: bool,
    /// About how long it is until the next attempt.
    pub(super) pause: Duration,
}

impl Pacer {
    pub(super) fn new(schedule: Schedule, least_pause: Duration, has_backlog: watch::Receiver<bool>) -> Self {
        Self { attempts: Attempts::new(schedule, least_pause), has_backlog, began: Instant::now() }
    }

    /// Waits until the next attempt is due. The first is due at once.
    pub(super) async fn next(&mut self) -> Turn {
        let jitter = rand::random_range(1.0..JITTER);
        loop {
            let now = self.began.elapsed();
            self.attempts.set_backlog(now, *self.has_backlog.borrow_and_update());
            let due = self.attempts.due(jitter);
            if due <= now {
                return Turn {
                    is_first: self.attempts.last.replace(now).is_none(),
                    pause: self.attempts.pause(now),
                };
            }
            tokio::select! {
                () = sleep_until(self.began + due) => {}
                Ok(()) = self.has_backlog.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const HOUR: Duration = Duration::from_hours(1);
    const DAY: Duration = Duration::from_hours(24);

    /// The most bytes of one unanswered attempt: two QUIC datagrams, ten TCP SYNs, and a name lookup for each.
    const ATTEMPT_BYTES: u64 = 2 * 1228 + 10 * 60 + 2 * 400;

    fn schedule(keepalive: Duration) -> Schedule {
        Schedule { handshake: Some(Duration::from_millis(2)), ..Schedule::new(keepalive) }
    }

    /// The times of the attempts in the first day of an outage, with the least jitter.
    fn attempts(schedule: Schedule, has_backlog: impl Fn(Duration) -> bool) -> Vec<Duration> {
        let mut attempts = Attempts::new(schedule, FAST_RETRY);
        let is_attempt = |&now: &Duration| {
            attempts.set_backlog(now, has_backlog(now));
            let is_due = attempts.due(1.0) <= now;
            if is_due {
                attempts.last = Some(now);
            }
            is_due
        };
        (0..DAY.as_secs()).map(Duration::from_secs).filter(is_attempt).collect()
    }

    #[test]
    fn default_keepalive_is_paced_by_the_line_until_the_outage_is_long() {
        let (ms, fast, unknown) = (Duration::from_millis, schedule(KEEP_ALIVE), Schedule::new(KEEP_ALIVE));
        let pauses = [MINUTE, 5 * MINUTE, 59 * MINUTE, HOUR].map(|outage| fast.pause(outage, false));
        assert_eq!(pauses, [FAST_RETRY, SLOW_RETRY, SLOW_RETRY, MAX_RETRY]);
        assert_eq!(fast.pause(DAY, true), SLOW_RETRY);
        assert_eq!(Schedule { handshake: Some(ms(2100)), ..fast }.pause(ms(0), false), ms(4200));
        assert_eq!([ms(0), MINUTE].map(|outage| unknown.pause(outage, false)), [FAST_RETRY, SLOW_RETRY]);
        assert_eq!(Schedule { stretched: ms(16_000), ..fast }.pause(ms(0), true), ms(8000));
    }

    #[test]
    fn long_keepalive_backs_off_with_the_outage() {
        let pause = |outage, has_backlog| schedule(MINUTE).pause(outage, has_backlog).as_secs() / 60;
        assert_eq!([MINUTE, 10 * MINUTE, HOUR, DAY].map(|outage| pause(outage, false)), [1, 1, 6, 15]);
        assert_eq!(pause(DAY, true), 7);
        assert_eq!(schedule(HOUR).pause(DAY, false), HOUR);
    }

    #[test]
    fn refusals_back_off_at_least_as_far_as_outages() {
        let pauses = [Duration::ZERO, 4 * MINUTE, DAY].map(|it| schedule(KEEP_ALIVE).refusal_pause(it));
        assert_eq!(pauses, [MIN_REFUSAL_PAUSE, MINUTE, MAX_REFUSAL_PAUSE]);
        assert_eq!(schedule(MINUTE).refusal_pause(DAY), 15 * MINUTE);
    }

    #[test]
    fn keepalive_of_a_minute_dials_for_under_a_megabyte_a_day() {
        let bytes = |has_backlog: fn(Duration) -> bool| {
            attempts(schedule(MINUTE), has_backlog).len() as u64 * ATTEMPT_BYTES
        };
        let (idle, waiting) = (bytes(|_| false), bytes(|_| true));
        // Messages that keep expiring make a new backlog every minute.
        let expiring = bytes(|now| now.as_secs() % 60 > 0);
        assert!(idle < 500_000 && waiting.max(expiring) < 1_000_000, "{idle}, {waiting}, {expiring}");
    }

    #[test]
    fn new_message_brings_an_attempt_forward_and_shortens_the_pauses() {
        let sent = attempts(schedule(MINUTE), |_| false)[80] + 2 * MINUTE;
        let times = attempts(schedule(MINUTE), |now| now >= sent);
        assert_eq!(times[80..84], [sent - 2 * MINUTE, sent, sent + 7 * MINUTE, sent + 14 * MINUTE]);
    }
}
