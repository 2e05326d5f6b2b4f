//! The origin's side of delivery: the outbox keeps a copy of each parcel until its destination confirms it.
//!
//! Messages get consecutive numbers in a lane, and are packed into encrypted parcels for the forwarder to send. The
//! destination answers with receipts, which say how far the lane has got, and the outbox deletes the copies that they
//! cover. A parcel is never sent again merely because time has passed. When a lane makes no progress for 2 s, the
//! outbox sends a small probe, which travels behind the lane's parcels. The destination answers the probe with a
//! receipt that lists what has arrived, and the outbox sends again only the parcels that are missing. [`probing`] has
//! the details, and [`spares`] the one exception.
//!
//! In every lane, `floor <= confirmed <= end`. Parcels are deleted only from the floor up, so the kept ones have no
//! holes between them unless a salvage has left one.
//!
//! The broker adds and cancels messages, `peers` delivers receipts, and the state machine calls [`Outbox::advance`].

mod counts;
mod estimator;
mod export;
mod keys;
mod lane;
mod order_keys;
mod packing;
mod parts;
mod probing;
mod recall;
mod revoked;
mod salvage;
mod settled;
mod shedding;
mod spares;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_config::settings::Settings;
use waypost_mcl::{Backoff, ContractName, Failure, Progress};
use waypost_routing::{Constraints, SiteName};

use crate::forward::{Backlog, Forwarder};
use crate::mesh::Mesh;
use crate::model::{
    HopHeader, LaneId, LaneKey, LaneState, MultiMap, ParcelHeader, Predecessor, Result, Span, Subject,
};
use crate::quota::{Quota, Usage};
use crate::store::{Store, Table};
use crate::time::Deadlines;
use crate::txn::Txn;
use estimator::DelayEstimator;
use lane::{Lane, Packed};
use packing::OpenBody;
use parts::Feeds;
pub(crate) use recall::Recalled;
pub(crate) use salvage::salvage;
use settled::Check;
pub(crate) use settled::sweep_settled;
pub(crate) use shedding::Shedding;

/// The pauses between the probes of a lane that makes no progress.
const PROBING: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(900) };

/// What the origin knows about the delivery of one message.
pub(crate) enum DeliveryState {
    /// The message has entered its mailbox, or its parcel has been deleted and nothing more is known here.
    Entered,
    /// The destination has reported that the message will never enter its mailbox.
    Skipped(Failure),
    Unconfirmed(Unconfirmed),
}

/// A message that no receipt covers yet.
pub(crate) struct Unconfirmed {
    pub(crate) subject: Subject,
    pub(crate) constraints: Constraints,
    /// How many messages, from this one on, a next hop is known to have stored.
    pub(crate) copied: u64,
    /// The neighbour that has taken the message, if one has.
    pub(crate) taken_by: Option<SiteName>,
    /// Why the message will fail, unless it has already reached its mailbox.
    pub(crate) likely_failure: Option<Failure>,
    /// How much of a large body has left this site.
    pub(crate) progress: Option<Progress>,
}

/// What it takes to send a parcel: the transaction stores it, the mesh signs and routes it, and the forwarder takes
/// custody of it.
pub(crate) struct Egress<'a> {
    pub(crate) tx: &'a mut Txn,
    pub(crate) mesh: &'a mut Mesh,
    pub(crate) forwarder: &'a mut Forwarder,
}

impl Egress<'_> {
    /// Signs and sends a probe or a recall.
    fn send_control(&mut self, header: &ParcelHeader, hop_header: HopHeader) -> Result<()> {
        self.forwarder.send_control(self.tx, self.mesh, header, hop_header)
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// The lanes of this epoch, and the unsettled lanes of earlier epochs.
    lanes: BTreeMap<LaneId, Lane>,
    by_site: MultiMap<SiteName, LaneId>,
    /// The newest lane for each lane key.
    latest: BTreeMap<LaneKey, LaneId>,
    /// How many lanes have been opened in this epoch.
    opened: u64,
    /// How many lanes were left after the last [`sweep`](Self::sweep).
    left_by_sweep: usize,
    /// The bodies that are being filled. Several lanes may share one, which is listed under the first of them.
    open: BTreeMap<LaneId, OpenBody>,
    /// For each lane that has a body in `open`, the lane under which that body is listed.
    filling: BTreeMap<LaneId, LaneId>,
    /// The body that was rebuilt last and the hash of its plain form, if it was for several lanes.
    last_rebuilt: Option<(blake3::Hash, Packed)>,
    feeds: Feeds,
    /// The lanes for `QUEUE@any` whose parcels may not have left yet, and so could go to another site.
    anywhere: BTreeSet<LaneId>,
    /// The lanes that may still keep parcels which a receipt has covered.
    covered: BTreeSet<LaneId>,
    /// When each unsettled lane is next probed.
    probes: Deadlines<LaneId>,
    /// The checks of settled lanes that are under way, by destination.
    checks: BTreeMap<SiteName, Check>,
    /// When each of the `checks` continues.
    check_times: Deadlines<SiteName>,
    /// The lanes to revoked sites that may contain requests, and the number from which to search each.
    revoked: BTreeMap<LaneId, u64>,
    /// The sites whose keys have changed, for [`follow_keys`](Self::follow_keys).
    pub(crate) key_changes: BTreeSet<SiteName>,
    estimators: BTreeMap<SiteName, DelayEstimator>,
    pub(crate) counts: counts::Counts,
}

impl Outbox {
    /// Loads the unsettled lanes, charges the quota for their parcels, and schedules a probe for each.
    pub(crate) fn recover(tx: &mut Txn, mesh: &mut Mesh) -> Result<Self> {
        let mut outbox = Self { feeds: Feeds::recover(&tx.store)?, ..Self::default() };
        let mut lanes = tx.store.all::<Lane>(Table::Lanes)?;
        lanes.sort_by_key(|lane| lane.rank);
        let mut successions = Vec::new();
        for lane in lanes {
            lane.charge(&mut tx.quota, &mesh.router, lane.cost);
            let before = outbox.latest.insert(lane.key.clone(), lane.id);
            successions.extend(before.map(|before| (before, lane.id)));
            outbox.covered.insert(lane.id);
            outbox.revoked.extend(mesh.membership.is_gone(&lane.key.site).then_some((lane.id, 0)));
            outbox.anywhere.extend(lane.key.is_unbound().then_some(lane.id));
            outbox.by_site.insert(&lane.key.site, lane.id);
            mesh.want_site(tx.now, &lane.key.site);
            outbox.probes.set(lane.id, tx.now + PROBING.first);
            outbox.lanes.insert(lane.id, lane);
        }
        successions.into_iter().for_each(|(before, id)| outbox.relink(before, id));
        Ok(outbox)
    }

    /// Makes lane `id` follow `before`, if the lane between the two was settled first and is gone.
    fn relink(&mut self, before: LaneId, id: LaneId) {
        let has_gap = self.lanes[&id].follows.is_some_and(|follows| !self.lanes.contains_key(&follows.lane));
        // A salvage may have had to guess the ranks, so `before` may really be the later lane.
        if has_gap && self.with_predecessors(before).all(|other| other.id != id) {
            let follows = Some(Predecessor { lane: before, end: self.lanes[&before].end });
            self.lanes.entry(id).and_modify(|lane| lane.follows = follows);
        }
    }

    /// The sites to which the lanes in memory lead.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = &SiteName> {
        self.by_site.keys()
    }

    /// The messages that no receipt covers, lane by lane.
    pub(crate) fn backlogs(&self) -> impl Iterator<Item = Backlog<'_>> {
        self.lanes.values().map(|lane| {
            let end = lane.end + self.open_body(lane.id).map_or(0, |open| open.count.into());
            let messages = lane.messages_in(&(lane.confirmed..end));
            Backlog { to: &lane.key.site, messages, oldest: lane.oldest, last_progress: lane.last_progress }
        })
    }

    /// How many unconfirmed messages are older than the maximum delay of a contract.
    pub(crate) fn overdue(&self, contract: &ContractName) -> u64 {
        self.lanes.values().filter_map(|lane| lane.history.overdue.get(contract)).sum()
    }

    /// Acts on the timer of a parcel whose messages have reached the maximum delay of their contract.
    pub(crate) fn mark_overdue(&mut self, store: &mut Store, id: LaneId, first: u64) -> Result<()> {
        self.lanes.get_mut(&id).expect("a lane outlives its parcels").mark_overdue(store, first)
    }

    /// Records which neighbour has taken a parcel, for spare copies, and so that a trace can name it while it is off. The lane is written only
    /// when its parcels start to go to another neighbour.
    pub(crate) fn note_taken(&mut self, store: &mut Store, id: LaneId, number: u64, site: SiteName) {
        if let Some(lane) = self.lanes.get_mut(&id).filter(|lane| (lane.floor..lane.end).contains(&number))
            && lane.history.taken_by.get(&number) != Some(&site)
        {
            lane.history.taken_by.insert(number..u64::MAX, site);
            lane.save(store);
        }
    }

    /// How many unconfirmed messages have been cancelled, and wait only for their destination's answer.
    pub(crate) fn recalled_count(&self) -> u64 {
        let of_lane = |lane: &Lane| {
            let unconfirmed = lane.recalled.iter().map(|range| range.start.max(lane.confirmed)..range.end);
            unconfirmed.filter(|range| !range.is_empty()).map(|range| lane.messages_in(&range)).sum::<u64>()
        };
        self.lanes.values().map(of_lane).sum()
    }

    /// Whether a message may yet enter its mailbox.
    pub(crate) fn is_unconfirmed(&self, lane: LaneId, number: u64) -> bool {
        self.lanes.get(&lane).is_some_and(|Lane { confirmed, history, .. }| {
            number >= *confirmed || (history.has_unconfirmed_drops && history.given_up.contains(&number))
        })
    }

    /// The key of a lane that has parcels.
    pub(crate) fn key_of(&self, lane: LaneId) -> &LaneKey {
        &self.lanes[&lane].key
    }

    /// Whether the newest lane with this key still keeps any messages.
    pub(crate) fn is_in_use(&self, lane_key: &LaneKey) -> bool {
        self.latest.get(lane_key).is_some_and(|id| !self.is_idle(&self.lanes[id]))
    }

    fn is_idle(&self, lane: &Lane) -> bool {
        lane.is_finished() && !self.filling.contains_key(&lane.id)
    }

    /// Whether a number is in a parcel that is still being filled.
    pub(crate) fn is_open(&self, lane: LaneId, number: u64) -> bool {
        self.lanes.get(&lane).is_some_and(|lane| number >= lane.end)
    }

    /// How many consecutive numbers have entered their mailbox, starting with `number`, which must have entered.
    pub(crate) fn entered_from(&self, lane: LaneId, number: u64) -> u64 {
        let Some(lane) = self.lanes.get(&lane) else { return u64::MAX };
        lane.skipped.gaps(&(number..lane.confirmed)).next().map_or(0, |entered| entered.end - number)
    }

    /// What is known about the delivery of a message, whose parcel must not be [open](Self::is_open).
    pub(crate) fn delivery_state(
        &self,
        tx: &Txn,
        forwarder: &Forwarder,
        id: LaneId,
        number: u64,
    ) -> Result<DeliveryState> {
        let Some(lane) = self.lanes.get(&id) else { return Ok(DeliveryState::Entered) };
        if number < lane.confirmed {
            return Ok(lane
                .skipped
                .get(&number)
                .cloned()
                .map_or(DeliveryState::Entered, DeliveryState::Skipped));
        }
        let kept = lane.kept(&tx.store, number)?;
        let expired = kept.life().is_over(tx.now).then_some(Failure::Expired);
        let superseded = kept.superseded.then_some(Failure::Superseded);
        let unsent = lane.not_forwarded(tx, forwarder, &kept)?;
        // Of an expired or superseded parcel, a next hop stores only the tombstone.
        let is_copied = unsent == 0 && expired.is_none() && !kept.superseded;
        let progress =
            |span: Span| Progress { size: span.size, sent: span.bytes_arrived(unsent), arrived: None };
        let (first, end, priority) = (kept.first, kept.end(), kept.options.priority);
        Ok(DeliveryState::Unconfirmed(Unconfirmed {
            subject: Subject { lane: id, first, end, number, priority },
            progress: kept.span.map(progress),
            constraints: lane.key.constraints.clone(),
            copied: if is_copied { kept.message_numbers().end - number } else { 0 },
            taken_by: lane.history.taken_by.get(&kept.first).filter(|_| unsent == 0).cloned(),
            likely_failure: lane
                .recalled
                .contains(&number)
                .then_some(Failure::Cancelled)
                .or(superseded)
                .or(expired),
        }))
    }

    /// The lane of this epoch for a lane key, which is opened if there is none.
    fn lane_for(&mut self, tx: &Txn, lane_key: &LaneKey) -> LaneId {
        let latest = self.latest.get(lane_key).and_then(|id| self.lanes.get(id));
        if let Some(lane) = latest.filter(|lane| lane.id.epoch == tx.epoch) {
            return lane.id;
        }
        self.opened += 1;
        let id = LaneId { epoch: tx.epoch, index: self.opened };
        let follows = latest.map(|lane| Predecessor { lane: lane.id, end: lane.end });
        let rank = latest.map_or(0, |lane| lane.rank + 1);
        self.latest.insert(lane_key.clone(), id);
        self.by_site.insert(&lane_key.site, id);
        self.lanes.insert(id, Lane { follows, rank, ..Lane::new(id, lane_key.clone(), tx.now) });
        id
    }

    /// Counts a lane against the quota of `caller`, which chose the lane's queue as a reply address. An outcome is
    /// never refused, so this is what stops a caller from opening lanes here without limit.
    pub(crate) fn charge_caller(&mut self, quota: &mut Quota, lane_key: &LaneKey, caller: &SiteName) {
        let latest = self.latest.get(lane_key).and_then(|id| self.lanes.get_mut(id));
        if let Some(lane) = latest.filter(|lane| lane.caller.is_none()) {
            quota.origins.add(lane.caller.insert(caller.clone()), Usage::Lanes, 1);
        }
    }

    /// Forgets the idle lanes, but only when there are very many: a new lane costs its destination a permanent row.
    fn sweep(&mut self, settings: &Settings, forwarder: &mut Forwarder) {
        if self.lanes.len() > self.left_by_sweep + settings.limits.lanes as usize {
            let idle = self.lanes.values().filter(|lane| self.is_idle(lane) && lane.caller.is_none());
            for id in idle.map(|lane| lane.id).collect::<Vec<_>>() {
                self.forget(id);
                forwarder.forget_departed(id);
            }
            self.left_by_sweep = self.lanes.len();
        }
    }

    /// Removes a finished lane from memory, and returns the lane that followed it. A later message with its key opens
    /// another lane.
    ///
    /// A lane whose messages were all dropped may be settled before the lane that it follows. Its successor must then
    /// follow that earlier lane.
    fn forget(&mut self, id: LaneId) -> Option<LaneId> {
        self.probes.clear(&id);
        self.covered.remove(&id);
        self.anywhere.remove(&id);
        let lane = self.lanes.remove(&id)?;
        self.by_site.remove(&lane.key.site, &id);
        let before = lane.follows.filter(|before| self.lanes.contains_key(&before.lane));
        let mut later = self.latest.get(&lane.key).copied();
        if later == Some(id) {
            self.latest.remove(&lane.key);
            self.latest.extend(before.map(|before| (lane.key, before.lane)));
            return None;
        }
        while let Some(other) = later.and_then(|later| self.lanes.get_mut(&later)) {
            later = other.follows.map(|follows| follows.lane);
            if later == Some(id) {
                other.follows = before;
                return Some(other.id);
            }
        }
        None
    }

    /// A lane, and then each earlier lane with the same key that is still in memory.
    fn with_predecessors(&self, id: LaneId) -> impl Iterator<Item = &Lane> {
        std::iter::successors(self.lanes.get(&id), |lane| self.lanes.get(&lane.follows?.lane))
    }

    /// What a parcel header says about a lane: its floor, and its predecessor unless that has been settled.
    fn lane_state(&self, id: LaneId) -> LaneState {
        let lane = &self.lanes[&id];
        // A lane of an earlier epoch is forgotten once it is settled.
        let follows = lane.follows.filter(|before| self.lanes.contains_key(&before.lane));
        LaneState { floor: lane.floor, follows }
    }
}
