//! Which of quinn's congestion controllers a connection obeys, and the window that bounds them both.
//!
//! Cubic takes every loss for congestion, and so leaves a long, noisy line nearly idle. BBR does not, but
//! floods a short buffer. Both fill a deep one, where an urgent parcel would wait behind all that is in it.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::Connection;
use quinn::congestion::{BbrConfig, Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;

use super::gauge::{FIRST_WINDOW, Gauge};

/// The round trip below which Cubic recovers from a loss quickly enough.
const LONG: Duration = Duration::from_millis(30);

/// Losses are counted over so many packets, and at least two windows. If more than one in [`NOISE`] is lost,
/// a buffer overflows.
const TALLY: u64 = 100;
const NOISE: u64 = 7;

/// For how many round trips Cubic rules after an overflow: at first, since a fade or one burst looks the
/// same, and at most, when BBR overflows the buffer each time that it is back.
const CAUTION: (u32, u32) = (2, 128);

/// What quinn holds ready beyond its window, as time on the line, and the most that it holds in all.
const READY: Duration = Duration::from_millis(100);
const MOST_HELD: u64 = 16 << 20;

/// Makes each connection's controller.
pub(super) struct Choice;

impl ControllerFactory for Choice {
    fn build(self: Arc<Self>, now: Instant, packet: u16) -> Box<dyn Controller> {
        let mut bbr = BbrConfig::default();
        bbr.initial_window(FIRST_WINDOW);
        Box::new(Chosen {
            cubic: Arc::new(CubicConfig::default()).build(now, packet),
            bbr: Arc::new(bbr).build(now, packet),
            state: State {
                gauge: Gauge::new(now, packet.into()),
                bunch: 0,
                tally: (0, 0),
                caution: CAUTION.0,
                cautious_until: None,
                mending_until: None,
            },
        })
    }
}

/// Tells both controllers everything, so that either can take over at any time.
struct Chosen {
    cubic: Box<dyn Controller>,
    bbr: Box<dyn Controller>,
    state: State,
}

#[derive(Clone)]
struct State {
    gauge: Gauge,
    /// The bytes of the acknowledgements in hand.
    bunch: u64,
    /// The bytes that were acknowledged, and lost.
    tally: (u64, u64),
    caution: u32,
    cautious_until: Option<Instant>,
    /// Until when a lost packet may still be on its way again.
    mending_until: Option<Instant>,
}

impl State {
    fn round_trips(&self, count: u32) -> Duration {
        self.gauge.least_round_trip().unwrap_or_default().max(LONG) * count
    }

    fn judge_losses(&mut self, now: Instant) {
        let (acknowledged, lost) = self.tally;
        if self.cautious_until.is_some() {
            self.tally = (0, 0);
        } else if acknowledged + lost >= (TALLY * self.gauge.packet).max(2 * self.gauge.window()) {
            if lost * NOISE > acknowledged + lost {
                self.cautious_until = Some(now + self.round_trips(self.caution));
                self.caution = (4 * self.caution).min(CAUTION.1);
            } else {
                self.caution = (self.caution / 2).max(CAUTION.0);
            }
            self.tally = (0, 0);
        }
        self.cautious_until.take_if(|until| *until <= now);
        self.mending_until.take_if(|until| *until <= now);
    }
}

impl Controller for Chosen {
    fn window(&self) -> u64 {
        let State { gauge, cautious_until, .. } = &self.state;
        let bold = cautious_until.is_none() && gauge.least_round_trip().is_some_and(|least| least >= LONG);
        // Where nothing is lost, Cubic's is the larger, and steadier too.
        self.cubic.window().max(if bold { self.bbr.window() } else { 0 }).min(gauge.window())
    }

    fn initial_window(&self) -> u64 {
        FIRST_WINDOW
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.cubic.on_sent(now, bytes, last_packet);
        self.bbr.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        // A window that is not in use must not grow, or it would be too large to matter when it is needed.
        let unused = self.cubic.window() > 2 * self.state.gauge.window();
        self.cubic.on_ack(now, sent, bytes, app_limited || unused, rtt);
        self.bbr.on_ack(now, sent, bytes, app_limited, rtt);
        self.state.gauge.acknowledged(now, sent, bytes);
        self.state.bunch += bytes;
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest: Option<u64>) {
        let bunch = std::mem::take(&mut self.state.bunch);
        let pressed = 2 * (in_flight + bunch) >= self.window();
        self.cubic.on_end_acks(now, in_flight, app_limited, largest);
        self.bbr.on_end_acks(now, in_flight, app_limited, largest);
        self.state.gauge.settle(pressed);
        self.state.tally.0 += bunch;
        self.state.judge_losses(now);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        self.cubic.on_congestion_event(now, sent, persistent, lost);
        self.bbr.on_congestion_event(now, sent, persistent, lost);
        self.state.tally.1 += lost;
        self.state.mending_until = Some(now + self.state.round_trips(3));
    }

    fn on_mtu_update(&mut self, packet: u16) {
        self.cubic.on_mtu_update(packet);
        self.bbr.on_mtu_update(packet);
        self.state.gauge.packet = packet.into();
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), bbr: self.bbr.clone_box(), state: self.state.clone() })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

fn chosen(connection: &Connection) -> Box<Chosen> {
    connection.congestion_state().into_any().downcast().expect("every connection is made with `Choice`")
}

/// The bytes a second that the connection's path has been seen to carry.
pub(super) fn rate(connection: &Connection) -> Option<u64> {
    chosen(connection).state.gauge.rate()
}

/// Lets quinn hold what keeps the line full. Any more would only be bulk for an urgent parcel to wait behind.
pub(super) fn fit_send_window(connection: &Connection) {
    let chosen = chosen(connection);
    let (window, State { gauge, mending_until, .. }) = (chosen.window(), &chosen.state);
    let ready = gauge.rate().map_or(window, |rate| (rate as f64 * READY.as_secs_f64()) as u64);
    // All that has arrived behind a lost packet is held until that one has too.
    let held_up = if mending_until.is_some() { window * 3 / 2 } else { 0 };
    connection.set_send_window((window + ready.min(window) + gauge.packet + held_up).min(MOST_HELD));
}
