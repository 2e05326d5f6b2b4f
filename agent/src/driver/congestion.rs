//! The congestion controller of every QUIC connection: Cubic or BBR, capped by a window from [`PathEstimator`].
//!
//! Cubic treats every loss as congestion, so it leaves a long, lossy line nearly idle. BBR does not, but it overflows a
//! small buffer. Both fill a deep buffer, where an urgent parcel would wait behind everything already queued. So both
//! run side by side, BBR is used only on long paths that it does not overflow, and the cap keeps queues short.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::Connection;
use quinn::congestion::{BbrConfig, Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;
use waypost_mcl::survey::PathFigures;

use super::path_estimator::{FIRST_WINDOW, PathEstimator};

/// Below this round-trip time, Cubic recovers from a loss quickly enough and BBR is not used.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(30);

/// The loss rate is measured over at least this many packets, and at least two windows.
const LOSS_SAMPLE_PACKETS: u64 = 100;
/// If more than one packet in this many is lost, the cause is taken to be an overflowing buffer and not noise.
const OVERFLOW_LOSS_RATIO: u64 = 7;

/// For how many round trips BBR is suspended after the first overflow. The pause is short, because a fading signal or a
/// single burst of loss looks the same.
const MIN_BBR_PAUSE: u32 = 2;

/// The longest suspension, in round trips. It is reached when BBR overflows the buffer every time that it resumes.
const MAX_BBR_PAUSE: u32 = 128;

/// How much data quinn keeps ready beyond its window, as time on the line.
const READY: Duration = Duration::from_millis(100);

/// The largest send buffer, in bytes.
const MAX_SEND_BUFFER: u64 = 16 << 20;

/// Builds a [`Hybrid`] controller for each connection.
pub(super) struct HybridFactory;

impl ControllerFactory for HybridFactory {
    fn build(self: Arc<Self>, now: Instant, packet: u16) -> Box<dyn Controller> {
        let mut bbr = BbrConfig::default();
        bbr.initial_window(FIRST_WINDOW);
        Box::new(Hybrid {
            cubic: Arc::new(CubicConfig::default()).build(now, packet),
            bbr: Arc::new(bbr).build(now, packet),
            state: State {
                estimator: PathEstimator::new(now, packet.into()),
                batch_bytes: 0,
                acknowledged: 0,
                lost: 0,
                bbr_pause: MIN_BBR_PAUSE,
                bbr_paused_until: None,
                recovering_until: None,
            },
        })
    }
}

/// Feeds every event to both controllers, so that either can take over at any time.
struct Hybrid {
    cubic: Box<dyn Controller>,
    bbr: Box<dyn Controller>,
    state: State,
}

#[derive(Clone)]
struct State {
    estimator: PathEstimator,
    /// The bytes acknowledged so far in the current batch of acknowledgements.
    batch_bytes: u64,
    /// The bytes acknowledged in the current loss sample.
    acknowledged: u64,
    /// The bytes lost in the current loss sample.
    lost: u64,
    /// For how many round trips BBR is suspended after the next overflow.
    bbr_pause: u32,
    bbr_paused_until: Option<Instant>,
    /// The time until which a lost packet may still be awaiting retransmission.
    recovering_until: Option<Instant>,
}

impl State {
    fn round_trips(&self, count: u32) -> Duration {
        self.estimator.min_round_trip().unwrap_or_default().max(LONG_ROUND_TRIP) * count
    }

    /// Once the loss sample is large enough, suspends BBR if the sample shows an overflowing buffer.
    fn check_loss_rate(&mut self, now: Instant) {
        let (acknowledged, lost) = (self.acknowledged, self.lost);
        if self.bbr_paused_until.is_some() {
            (self.acknowledged, self.lost) = (0, 0);
        } else if acknowledged + lost
            >= (LOSS_SAMPLE_PACKETS * self.estimator.packet).max(2 * self.estimator.window())
        {
            if lost * OVERFLOW_LOSS_RATIO > acknowledged + lost {
                self.bbr_paused_until = Some(now + self.round_trips(self.bbr_pause));
                self.bbr_pause = (4 * self.bbr_pause).min(MAX_BBR_PAUSE);
            } else {
                self.bbr_pause = (self.bbr_pause / 2).max(MIN_BBR_PAUSE);
            }
            (self.acknowledged, self.lost) = (0, 0);
        }
        self.bbr_paused_until.take_if(|until| *until <= now);
        self.recovering_until.take_if(|until| *until <= now);
    }
}

impl Controller for Hybrid {
    fn window(&self) -> u64 {
        let State { estimator, bbr_paused_until, .. } = &self.state;
        let uses_bbr = bbr_paused_until.is_none()
            && estimator.min_round_trip().is_some_and(|least| least >= LONG_ROUND_TRIP);
        // On a path without loss, Cubic's window is the larger of the two, and the steadier.
        let larger = if uses_bbr { self.cubic.window().max(self.bbr.window()) } else { self.cubic.window() };
        larger.min(estimator.window())
    }

    fn initial_window(&self) -> u64 {
        FIRST_WINDOW
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.cubic.on_sent(now, bytes, last_packet);
        self.bbr.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        // Cubic's window must not grow while it is far above the cap, or shrinking it after a loss would do nothing.
        let unused = self.cubic.window() > 2 * self.state.estimator.window();
        self.cubic.on_ack(now, sent, bytes, app_limited || unused, rtt);
        self.bbr.on_ack(now, sent, bytes, app_limited, rtt);
        self.state.estimator.acknowledged(now, sent, bytes);
        self.state.batch_bytes += bytes;
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest: Option<u64>) {
        let batch_bytes = std::mem::take(&mut self.state.batch_bytes);
        let saturated = 2 * (in_flight + batch_bytes) >= self.window();
        self.cubic.on_end_acks(now, in_flight, app_limited, largest);
        self.bbr.on_end_acks(now, in_flight, app_limited, largest);
        self.state.estimator.end_batch(saturated);
        self.state.acknowledged += batch_bytes;
        self.state.check_loss_rate(now);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        self.cubic.on_congestion_event(now, sent, persistent, lost);
        self.bbr.on_congestion_event(now, sent, persistent, lost);
        self.state.lost += lost;
        self.state.recovering_until = Some(now + self.state.round_trips(3));
    }

    fn on_mtu_update(&mut self, packet: u16) {
        self.cubic.on_mtu_update(packet);
        self.bbr.on_mtu_update(packet);
        self.state.estimator.packet = packet.into();
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), bbr: self.bbr.clone_box(), state: self.state.clone() })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

fn hybrid(connection: &Connection) -> Box<Hybrid> {
    connection.congestion_state().into_any().downcast().expect("every connection uses the hybrid controller")
}

/// The measured rate of the connection's path, in bytes a second.
pub(super) fn rate(connection: &Connection) -> Option<u64> {
    hybrid(connection).state.estimator.rate()
}

/// What has been measured of the connection's path. `header` is the size of the IP and UDP headers of each packet.
pub(super) fn path(connection: &Connection, header: u64) -> PathFigures {
    let estimator = &hybrid(connection).state.estimator;
    let capacity = estimator.capacity().map(|rate| rate + rate * header / estimator.packet);
    PathFigures { round_trip: estimator.min_round_trip(), capacity }
}

/// Sizes quinn's send buffer to just keep the line full. Anything more would be bulk data for an urgent parcel to wait
/// behind.
pub(super) fn fit_send_window(connection: &Connection) {
    let hybrid = hybrid(connection);
    let (window, State { estimator, recovering_until, .. }) = (hybrid.window(), &hybrid.state);
    let ready = estimator.rate().map_or(window, |rate| (rate as f64 * READY.as_secs_f64()) as u64);
    // Data sent after a lost packet stays in the buffer until that packet has been acknowledged too.
    let behind_loss = if recovering_until.is_some() { window * 3 / 2 } else { 0 };
    connection
        .set_send_window((window + ready.min(window) + estimator.packet + behind_loss).min(MAX_SEND_BUFFER));
}
