//! Measures the latency and the rate of the route to each destination, from the times at which receipts come.
//!
//! Contracts use the measurements to predict the delay of a message. Packing uses them to choose the size of parcels,
//! and whether to compress them. They are kept in memory only.

use std::time::Duration;

use waypost_routing::Time;

use super::Outbox;
use crate::mesh::Mesh;
use crate::model::{LaneId, LaneKey};
use crate::quota;
use crate::txn::Txn;

/// The delay of a parcel below this size is taken to be all latency, unless the parcel waited behind another.
const SMALL_PARCEL: u64 = 4 << 10;

/// The rate is averaged over about this many of the latest bytes.
const RATE_WINDOW: f64 = (1 << 20) as f64;

/// The bytes a second that are assumed until the rate has been measured.
const ASSUMED_RATE: f64 = 1e6;

/// The delay of each hop that is assumed until the latency has been measured.
const ASSUMED_HOP: Duration = Duration::from_millis(10);

/// The least wait that is predicted for a route that is down. An outage that has just begun says little about its
/// length, and a contract must not rest on its being short.
const LEAST_OUTAGE: Duration = Duration::from_secs(60);

/// The bytes a second above which a route counts as fast.
const FAST_RATE: f64 = 8e6;

/// The measurements of the route to one destination.
#[derive(Debug, Default)]
pub(super) struct DelayEstimator {
    /// The smoothed time from the submission of a lone small parcel until its receipt, less the receipt's own waits.
    round_trip: Option<Duration>,
    /// The rate is `bytes / busy_seconds`. Both are sums in which older parcels count for less.
    bytes: f64,
    busy_seconds: f64,
    last_arrival: Time,
    /// When the route last came up. Earlier time is left out, because an outage says nothing about a working route.
    pub(super) live_since: Time,
}

impl DelayEstimator {
    /// Records the receipt for a parcel, and returns the parcel's estimated one-way delay.
    pub(super) fn measure(&mut self, born: Time, cost: u64, confirmed: Time, is_live: bool) -> Duration {
        let was_queued = born < self.last_arrival;
        let start = born.max(self.live_since);
        if is_live && !was_queued && cost < SMALL_PARCEL {
            let sample = confirmed.since(start);
            self.round_trip = Some(self.round_trip.map_or(sample, |old| old.mul_f64(0.75) + sample / 4));
        } else if is_live {
            let busy_since = (start + self.round_trip.unwrap_or_default()).max(self.last_arrival);
            let decay = (1.0 - cost as f64 / RATE_WINDOW).max(0.5);
            self.bytes = self.bytes * decay + cost as f64;
            self.busy_seconds = self.busy_seconds * decay + confirmed.since(busy_since).as_secs_f64();
        }
        self.last_arrival = self.last_arrival.max(confirmed);
        confirmed.since(born).saturating_sub(self.round_trip.unwrap_or_default() / 2)
    }
}

impl Outbox {
    /// Whether a lane's route is up, and enough bytes have crossed it to show that it is fast.
    pub(super) fn is_fast(&self, id: LaneId) -> bool {
        let lane = &self.lanes[&id];
        let estimator = self.estimators.get(&lane.key.site).filter(|_| lane.live_route.is_some());
        estimator.is_some_and(|it| it.bytes > (FAST_RATE * it.busy_seconds).max(RATE_WINDOW / 2.0))
    }

    /// How long a message of this size should take to enter its queue, or `None` if the map shows no route.
    pub(crate) fn predict(&self, tx: &Txn, mesh: &mut Mesh, key: &LaneKey, size: u64) -> Option<Duration> {
        if key.site == tx.site {
            return Some(Duration::ZERO);
        }
        let path = mesh.route(tx.now, key)?;
        // A path that stops short of the destination is a guess. Only a leaf may trust it, since its hub knows more.
        if path.sites.last() != Some(&key.site) && !mesh.is_leaf() {
            return None;
        }
        let to_site = self.lanes.values().filter(|lane| lane.key.site == key.site);
        let ahead = to_site.filter(|lane| lane.key.priority >= key.priority);
        let open_bytes = |id| self.open_body(id).map_or(0, |open| open.body.len() as u64);
        let backlog: u64 = ahead.map(|lane| lane.cost + open_bytes(lane.id)).sum();
        // The latency already includes the time to send one small parcel.
        let cost = quota::cost(size);
        let bytes = if backlog > 0 || cost >= SMALL_PARCEL { backlog + cost } else { 0 };

        let unmeasured = DelayEstimator::default();
        let route = self.estimators.get(&key.site).unwrap_or(&unmeasured);
        let latency = route.round_trip.map_or(ASSUMED_HOP * path.sites.len() as u32, |trip| trip / 2);
        let per_byte = if route.bytes > 0.0 { route.busy_seconds / route.bytes } else { 1.0 / ASSUMED_RATE };
        let transmission = Duration::try_from_secs_f64(bytes as f64 * per_byte).ok()?;
        let wait = if path.up { path.wait } else { path.wait.max(LEAST_OUTAGE) };
        Some(wait.saturating_add(latency).saturating_add(transmission))
    }
}
