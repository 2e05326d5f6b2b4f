//! A path's rate and least round trip, measured from its acknowledgements, and the window that fills it.

use std::time::{Duration, Instant};

/// How many samples the rate is the best of. A sample falls short whenever the sender was held up.
const SAMPLES: usize = 8;

/// The least time and the fewest packets in a sample. Acknowledgements come in bunches.
const LEAST_SAMPLE: (Duration, u64) = (Duration::from_millis(50), 4);

/// The most that a queue may stretch a sample to, so that a line that has slowed is soon known.
const LONGEST_SPAN: Duration = Duration::from_secs(2);

/// The queue that is always allowed, since a busy machine delays packets by nearly as much.
const LEAST_QUEUE: Duration = Duration::from_millis(100);

/// The window before anything has been measured, in bytes.
pub(super) const FIRST_WINDOW: u64 = 10_000;

#[derive(Clone)]
pub(super) struct Gauge {
    /// The size of a packet.
    pub(super) packet: u64,
    /// The round trip with nothing queued.
    least: Duration,
    /// Bytes a second, the latest first.
    rates: [u64; SAMPLES],
    sample: Sample,
    last_ack: Instant,
    /// Whether every packet of the last sample waited in a queue, so that the line has no more to give.
    queueing: bool,
}

#[derive(Clone)]
struct Sample {
    /// Without the time in which nothing was on its way.
    time: Duration,
    bytes: u64,
    least: Duration,
    /// Whether the sender had enough to send for the sample to say what the line can do.
    pressed: bool,
}

impl Sample {
    const EMPTY: Self = Self { time: Duration::ZERO, bytes: 0, least: Duration::MAX, pressed: false };
}

impl Gauge {
    pub(super) fn new(now: Instant, packet: u64) -> Self {
        let (least, rates) = (Duration::MAX, [0; SAMPLES]);
        Self { packet, least, rates, sample: Sample::EMPTY, last_ack: now, queueing: false }
    }

    pub(super) fn acknowledged(&mut self, now: Instant, sent: Instant, bytes: u64) {
        let round_trip = now.saturating_duration_since(sent);
        self.least = self.least.min(round_trip);
        self.sample.least = self.sample.least.min(round_trip);
        self.sample.time += now.saturating_duration_since(self.last_ack.max(sent));
        self.sample.bytes += bytes;
        self.last_ack = now;
    }

    /// Ends a bunch of acknowledgements. `pressed` says that most of the window was in use.
    pub(super) fn settle(&mut self, pressed: bool) {
        self.sample.pressed |= pressed;
        // A sample of keep-alives ends too, or their time would count against the bulk that follows.
        let too_few = self.sample.pressed && self.sample.bytes < LEAST_SAMPLE.1 * self.packet;
        if self.sample.time < self.span() || too_few {
            return;
        }
        let rate = self.sample_rate();
        let sample = std::mem::replace(&mut self.sample, Sample::EMPTY);
        if sample.pressed || self.rate().is_some_and(|known| rate > known) {
            self.rates.rotate_right(1);
            self.rates[0] = rate;
        }
        // A path that has grown longer looks like a queue, and shrinks the window to nothing. What delay is
        // left then is no queue of ours.
        if sample.pressed && self.window() == self.least_window() {
            self.least = sample.least;
        }
        self.queueing = sample.least > self.least.mul_f32(1.25);
    }

    /// Bytes a second, once the line has been pressed.
    pub(super) fn rate(&self) -> Option<u64> {
        self.rates.into_iter().max().filter(|&rate| rate > 0)
    }

    pub(super) fn least_round_trip(&self) -> Option<Duration> {
        (self.least != Duration::MAX).then_some(self.least)
    }

    /// The bytes in flight that fill the line, and enough more to find out whether it has become faster.
    pub(super) fn window(&self) -> u64 {
        let Some(least) = self.least_round_trip() else { return FIRST_WINDOW };
        let queue = if self.queueing { least / 2 } else { least }.max(LEAST_QUEUE);
        // The sample in hand counts already, so that a window can double in each round trip.
        let rate = self.sample_rate().max(self.rate().unwrap_or(0));
        let window = (rate as f64 * (least + queue).as_secs_f64()) as u64;
        window.max(self.least_window()).max(if self.rate().is_none() { FIRST_WINDOW } else { 0 })
    }

    /// Three packets. quinn sends one only if more than its size is free.
    fn least_window(&self) -> u64 {
        self.packet * 7 / 2
    }

    /// A whole round trip, or a sample would show the pace of a burst and not of the window.
    fn span(&self) -> Duration {
        self.sample.least.clamp(LEAST_SAMPLE.0, self.least.max(LONGEST_SPAN))
    }

    fn sample_rate(&self) -> u64 {
        (self.sample.bytes as f64 / self.sample.time.max(self.span()).as_secs_f64()) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const PACKET: u64 = 1200;

    /// A sender that always fills its window, before a line with an endless buffer.
    struct Line {
        gauge: Gauge,
        now: Instant,
        free_at: Instant,
        /// When each packet left, and when its acknowledgement comes.
        flying: VecDeque<(Instant, Instant)>,
    }

    impl Line {
        fn new() -> Self {
            let now = tokio::time::Instant::now().into_std();
            Self { gauge: Gauge::new(now, PACKET), now, free_at: now, flying: VecDeque::new() }
        }

        /// Runs for two minutes. Returns the share of the last that was used, and the last packet's wait.
        fn run(&mut self, rate: u64, round_trip_ms: u64) -> (f64, Duration) {
            let (round_trip, minute) = (Duration::from_millis(round_trip_ms), Duration::from_secs(60));
            let (start, mut bytes) = (self.now, 0);
            loop {
                while (self.flying.len() as u64 + 1) * PACKET < self.gauge.window() {
                    self.free_at = self.free_at.max(self.now) + Duration::from_secs(PACKET) / rate as u32;
                    self.flying.push_back((self.now, self.free_at + round_trip));
                }
                let (sent, acknowledged) = self.flying.pop_front().unwrap();
                self.now = self.now.max(acknowledged);
                self.gauge.acknowledged(self.now, sent, PACKET);
                self.gauge.settle(true);
                bytes += if self.now > start + minute { PACKET } else { 0 };
                if self.now > start + 2 * minute {
                    return (bytes as f64 / (60 * rate) as f64, self.now - sent - round_trip);
                }
            }
        }
    }

    #[test]
    fn a_line_is_filled_and_its_buffer_is_not() {
        for (rate, round_trip, most_wait_ms) in [
            (1200, 100, 7000),
            (6250, 100, 1400),
            (32_000, 600, 700),
            (1_250_000, 600, 600),
            (1_250_000, 2, 150),
        ] {
            let (used, wait) = Line::new().run(rate, round_trip);
            assert!(used > 0.95 && wait.as_millis() < most_wait_ms, "{rate} B/s: {used} used, {wait:?}");
        }
    }

    #[test]
    fn a_line_that_changes_is_followed() {
        let mut line = Line::new();
        for (rate, round_trip) in [(250_000, 20), (250_000, 700), (25_000, 700), (1_000_000, 50)] {
            let (used, wait) = line.run(rate, round_trip);
            assert!(used > 0.95 && wait.as_millis() < 1200, "{rate} B/s, {round_trip} ms: {used}, {wait:?}");
        }
    }
}
