//! Estimates a path's rate and minimum round-trip time from its acknowledgements, and from those the window that fills
//! the path without a long queue.
//!
//! The congestion controller feeds the estimator, and caps its own window by the result.

use std::time::{Duration, Instant};

/// The rate is the highest of this many samples, because a sample is too low whenever the sender was delayed.
const SAMPLES: usize = 8;

/// The shortest sample. Acknowledgements arrive in batches, so a shorter one would be noisy.
const MIN_SAMPLE_TIME: Duration = Duration::from_millis(50);

/// The fewest packets in a sample of a saturated path.
const MIN_SAMPLE_PACKETS: u64 = 4;

/// The most that queueing delay may lengthen a sample to, so that a drop in the line's rate is noticed soon.
const MAX_SAMPLE_TIME: Duration = Duration::from_secs(2);

/// The queueing delay that is always allowed, since a busy machine delays packets by nearly as much.
const MIN_QUEUE_DELAY: Duration = Duration::from_millis(100);

/// A path counts as full while every packet waits for this long on it. A shorter wait may come from a busy machine.
const FULL_PATH_DELAY: Duration = Duration::from_millis(25);

/// The capacity is the mean rate over at least the first of these times, and mostly over the latest span of the second.
const CAPACITY_TIMES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];

/// The window before anything has been measured, in bytes.
pub(super) const FIRST_WINDOW: u64 = 10_000;

#[derive(Clone)]
pub(super) struct PathEstimator {
    /// The size of a packet, in bytes.
    pub(super) packet: u64,
    /// The round-trip time with nothing queued.
    min_round_trip: Duration,
    /// The rates of recent samples in bytes a second, newest first.
    rates: [u64; SAMPLES],
    sample: Sample,
    last_ack: Instant,
    /// Whether every packet of the last sample was queued on the path, which means that the line is full.
    queueing: bool,
    /// The bytes that were acknowledged while the path was full, and the time that they took.
    while_full: (u64, Duration),
}

#[derive(Clone)]
struct Sample {
    /// The length of the sample, leaving out any time in which nothing was in flight.
    time: Duration,
    bytes: u64,
    min_round_trip: Duration,
    /// Whether the sender had enough data for the sample to show the line's capacity.
    saturated: bool,
}

impl Sample {
    const EMPTY: Self =
        Self { time: Duration::ZERO, bytes: 0, min_round_trip: Duration::MAX, saturated: false };
}

impl PathEstimator {
    pub(super) fn new(now: Instant, packet: u64) -> Self {
        let (min_round_trip, rates) = (Duration::MAX, [0; SAMPLES]);
        Self {
            packet,
            min_round_trip,
            rates,
            sample: Sample::EMPTY,
            last_ack: now,
            queueing: false,
            while_full: Default::default(),
        }
    }

    pub(super) fn acknowledged(&mut self, now: Instant, sent: Instant, bytes: u64) {
        let round_trip = now.saturating_duration_since(sent);
        self.min_round_trip = self.min_round_trip.min(round_trip);
        self.sample.min_round_trip = self.sample.min_round_trip.min(round_trip);
        self.sample.time += now.saturating_duration_since(self.last_ack.max(sent));
        self.sample.bytes += bytes;
        self.last_ack = now;
    }

    /// Ends a batch of acknowledgements. `saturated` says whether at least half of the window was in use.
    pub(super) fn end_batch(&mut self, saturated: bool) {
        self.sample.saturated |= saturated;
        // A sample of only keep-alives must end too, or its time would lower the rate measured for later data.
        let too_few = self.sample.saturated && self.sample.bytes < MIN_SAMPLE_PACKETS * self.packet;
        if self.sample.time < self.sample_length() || too_few {
            return;
        }
        let rate = self.sample_rate();
        let sample = std::mem::replace(&mut self.sample, Sample::EMPTY);
        if sample.saturated || self.rate().is_some_and(|known| rate > known) {
            self.rates.rotate_right(1);
            self.rates[0] = rate;
        }
        if sample.saturated && sample.min_round_trip > self.min_round_trip + FULL_PATH_DELAY {
            let (bytes, time) = (self.while_full.0 + sample.bytes, self.while_full.1 + sample.time);
            self.while_full = if time > CAPACITY_TIMES[1] { (bytes / 2, time / 2) } else { (bytes, time) };
        }
        // A path that has become longer looks like a queue, which shrinks the window to its minimum. Any delay that
        // remains then cannot be our own queue, so it becomes the new minimum round trip.
        if sample.saturated && self.window() == self.min_window() {
            self.min_round_trip = sample.min_round_trip;
        }
        self.queueing = sample.min_round_trip > self.min_round_trip.mul_f32(1.25);
    }

    /// The path's rate in bytes a second, or `None` until the sender has saturated it.
    pub(super) fn rate(&self) -> Option<u64> {
        self.rates.into_iter().max().filter(|&rate| rate > 0)
    }

    /// The mean rate while the path was full, in bytes a second. Unlike [`rate`](Self::rate), this is neither raised by a burst
    /// nor lowered by a sender that had too little to send.
    pub(super) fn capacity(&self) -> Option<u64> {
        let (bytes, time) = self.while_full;
        (time >= CAPACITY_TIMES[0]).then(|| (bytes as f64 / time.as_secs_f64()) as u64)
    }

    pub(super) fn min_round_trip(&self) -> Option<Duration> {
        (self.min_round_trip != Duration::MAX).then_some(self.min_round_trip)
    }

    /// The bytes in flight that fill the line, plus enough to discover whether it has become faster.
    pub(super) fn window(&self) -> u64 {
        let Some(min_round_trip) = self.min_round_trip() else { return FIRST_WINDOW };
        let queue = if self.queueing { min_round_trip / 2 } else { min_round_trip }.max(MIN_QUEUE_DELAY);
        // The unfinished sample counts too, so that the window can double in each round trip.
        let rate = self.sample_rate().max(self.rate().unwrap_or(0));
        let window = (rate as f64 * (min_round_trip + queue).as_secs_f64()) as u64;
        let window = window.max(self.min_window());
        if self.rate().is_none() { window.max(FIRST_WINDOW) } else { window }
    }

    /// A window for three packets. The extra half is needed because quinn sends only if more than a packet's size is
    /// free.
    fn min_window(&self) -> u64 {
        self.packet * 7 / 2
    }

    /// The shortest length of a sample: a whole round trip, or it would measure the speed of a single burst.
    fn sample_length(&self) -> Duration {
        self.sample.min_round_trip.clamp(MIN_SAMPLE_TIME, self.min_round_trip.max(MAX_SAMPLE_TIME))
    }

    fn sample_rate(&self) -> u64 {
        (self.sample.bytes as f64 / self.sample.time.max(self.sample_length()).as_secs_f64()) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const PACKET: u64 = 1200;

    /// A sender that always fills its window, on a line with an unlimited buffer.
    struct Line {
        estimator: PathEstimator,
        now: Instant,
        free_at: Instant,
        /// For each packet in flight, when it was sent and when its acknowledgement arrives.
        in_flight: VecDeque<(Instant, Instant)>,
    }

    impl Line {
        fn new() -> Self {
            let now = tokio::time::Instant::now().into_std();
            Self { estimator: PathEstimator::new(now, PACKET), now, free_at: now, in_flight: VecDeque::new() }
        }

        /// Runs for two minutes. Returns the line's utilisation in the second minute, and the last packet's queueing
        /// delay.
        fn run(&mut self, rate: u64, round_trip_ms: u64) -> (f64, Duration) {
            let (round_trip, minute) = (Duration::from_millis(round_trip_ms), Duration::from_secs(60));
            let (start, mut bytes) = (self.now, 0);
            loop {
                while (self.in_flight.len() as u64 + 1) * PACKET < self.estimator.window() {
                    self.free_at = self.free_at.max(self.now) + Duration::from_secs(PACKET) / rate as u32;
                    self.in_flight.push_back((self.now, self.free_at + round_trip));
                }
                let (sent, acknowledged) = self.in_flight.pop_front().unwrap();
                self.now = self.now.max(acknowledged);
                self.estimator.acknowledged(self.now, sent, PACKET);
                self.estimator.end_batch(true);
                bytes += if self.now > start + minute { PACKET } else { 0 };
                if self.now > start + 2 * minute {
                    return (bytes as f64 / (60 * rate) as f64, self.now - sent - round_trip);
                }
            }
        }
    }

    #[test]
    fn window_fills_the_line_without_a_long_queue() {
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
    fn window_adapts_when_the_line_changes() {
        let mut line = Line::new();
        for (rate, round_trip) in [(250_000, 20), (250_000, 700), (25_000, 700), (1_000_000, 50)] {
            let (used, wait) = line.run(rate, round_trip);
            assert!(used > 0.95 && wait.as_millis() < 1200, "{rate} B/s, {round_trip} ms: {used}, {wait:?}");
        }
    }
}
