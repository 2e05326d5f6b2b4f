//! Measuring the way to a destination by its receipts, to predict the delay of the next message.

use std::time::Duration;

use waypost_routing::Time;

use super::{Heading, Lane, Outbox};
use crate::core::context::Context;
use crate::core::room;

/// Below this size, the time of a parcel that waits behind no other is latency and not transmission.
const SMALL: u64 = 4 << 10;

/// About how many of the last bytes the rate is measured over.
const MEMORY: f64 = (1 << 20) as f64;

/// What is assumed until it has been measured: bytes a second, and the delay of each hop.
const FIRST_RATE: f64 = 1e6;
const FIRST_HOP: Duration = Duration::from_millis(10);

/// The least wait that is predicted for a way that is down. An outage that has just begun says little about
/// its length, and a guarantee must not rest on its being short.
const OUTAGE: Duration = Duration::from_secs(60);

/// The bytes a second from which a way counts as fast.
const FAST: f64 = 8e6;

#[derive(Debug, Default)]
pub(super) struct Gauge {
    /// From a lone parcel's birth until its receipt, less the time that the receipt waited.
    round_trip: Option<Duration>,
    bytes: f64,
    busy_seconds: f64,
    last_arrival: Time,
    /// Times that include an outage say nothing of the way when it is up.
    pub(super) live_since: Time,
}

impl Gauge {
    /// Takes note of a parcel's receipt, and returns the parcel's delay.
    pub(super) fn measure(&mut self, born: Time, cost: u64, confirmed: Time, live: bool) -> Duration {
        let queued = born < self.last_arrival;
        let taken = confirmed.since(born.max(self.live_since));
        if live && !queued && cost < SMALL {
            self.round_trip = Some(self.round_trip.map_or(taken, |old| old.mul_f64(0.75) + taken / 4));
        } else if live {
            let unhindered = born.max(self.live_since) + self.round_trip.unwrap_or_default();
            let kept = (1.0 - cost as f64 / MEMORY).max(0.5);
            self.bytes = self.bytes * kept + cost as f64;
            self.busy_seconds =
                self.busy_seconds * kept + confirmed.since(unhindered.max(self.last_arrival)).as_secs_f64();
        }
        self.last_arrival = self.last_arrival.max(confirmed);
        confirmed.since(born).saturating_sub(self.round_trip.unwrap_or_default() / 2)
    }
}

impl Outbox {
    pub(super) fn is_fast(&self, lane: &Lane) -> bool {
        let gauge = self.gauges.get(&lane.heading.site).filter(|_| lane.way.is_some());
        gauge.is_some_and(|gauge| gauge.bytes > (FAST * gauge.busy_seconds).max(MEMORY / 2.0))
    }

    /// How long so many more bytes should take to enter their queue. With `None`, the map shows no way.
    pub(crate) fn predict(&self, cx: &mut Context, heading: &Heading, bytes: usize) -> Option<Duration> {
        if heading.site == cx.site {
            return Some(Duration::ZERO);
        }
        let path = cx.router.way_at(cx.now, heading.priority.level(), &heading.site, &heading.constraints)?;
        // A leaf's hub knows what the leaf does not. At any other site, a guess is no way.
        if path.sites.last() != Some(&heading.site) && !cx.trust.member().leaf {
            return None;
        }
        let ahead = |other: &Heading| other.site == heading.site && other.priority >= heading.priority;
        let lanes = self.lanes.values().filter(|lane| ahead(&lane.heading));
        let backlog: u64 = lanes
            .map(|lane| lane.cost + self.filling(lane.id).map_or(0, |open| open.body.len() as u64))
            .sum();
        let gauge = self.gauges.get(&heading.site);
        let latency =
            gauge.and_then(|gauge| gauge.round_trip).map_or(FIRST_HOP * path.sites.len() as u32, |it| it / 2);
        let per_byte =
            gauge.filter(|gauge| gauge.bytes > 0.0).map_or(1.0 / FIRST_RATE, |it| it.busy_seconds / it.bytes);
        // The latency covers a small parcel by itself.
        let bytes =
            backlog + Some(room::cost(bytes)).filter(|&cost| backlog > 0 || cost >= SMALL).unwrap_or(0);
        let wait = if path.up { path.wait } else { path.wait.max(OUTAGE) };
        Some(
            wait.saturating_add(latency)
                .saturating_add(Duration::try_from_secs_f64(bytes as f64 * per_byte).ok()?),
        )
    }
}
