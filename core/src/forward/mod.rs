//! The forwarder: hop-by-hop custody of parcels, both this site's own and those that it relays.
//!
//! Each parcel has a stored [`Custody`] record until a next hop takes it, or it is known not to be needed. The records
//! of one lane form a [`ForwardQueue`], which is routed as a whole and sent lowest number first. Memory holds the state
//! of each queue, and never its backlog. The outbox, the inbox and arriving frames add parcels. In every round the
//! state machine calls [`Forwarder::dispatch`], which gives each link the parcels that it can take.

mod admitting;
mod best_effort;
mod carried;
mod cut_through;
mod dispatch;
mod export;
mod in_flight;
mod keys;
mod next_hop;
mod queue;
mod releasing;
mod salvage;
mod splits;
mod status;
mod watching;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use waypost_mcl::Priority;
use waypost_routing::{Constraints, Router, SiteName};

use crate::links::SplitId;
use crate::mesh::Mesh;
use crate::model::{
    Effect, ForwardQueueId, HopHeader, Kind, LaneId, Life, LinkId, MultiMap, Parcel, ParcelHeader, Recall,
    Result, Signed, Slot, Transfer,
};
use crate::quota;
use crate::state::BodyOwner;
use crate::store::{Store, Table};
use crate::time::{Deadlines, Turns};
use crate::txn::Txn;
pub(crate) use cut_through::Sender;
pub(crate) use queue::{CarriedBody, ForwardQueueKey};
use queue::{Custody, ForwardQueue, ForwardQueueRow};
pub(crate) use salvage::{salvage, salvaged_drafts, salvaged_policy};
pub(crate) use status::Backlog;
pub use watching::QueueHop;

/// Something that takes turns on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Contender {
    Queue(ForwardQueueId),
    /// The best-effort parcels of one priority.
    BestEffort(Priority),
    /// A frame that is being sent in pieces.
    Split(SplitId),
}

#[derive(Default)]
pub(crate) struct Forwarder {
    queues: BTreeMap<ForwardQueueId, ForwardQueue>,
    ids: BTreeMap<ForwardQueueKey, ForwardQueueId>,
    /// The queues by each site whose path they follow: their destination, and the first site that they must pass.
    by_destination: MultiMap<SiteName, ForwardQueueId>,
    by_next_hop: MultiMap<SiteName, ForwardQueueId>,
    last_id: ForwardQueueId,
    /// The custody records of probes and receipts, by the site that they count against.
    control: BTreeMap<SiteName, BTreeSet<Transfer>>,
    /// For each link, the contenders that may have something to send on it.
    schedules: BTreeMap<LinkId, Turns<Contender>>,
    /// The links whose schedules have been added to since they were last filled.
    unfilled: BTreeSet<LinkId>,
    /// The queues that have changed while they had no link, and have to be routed again.
    unrouted: BTreeSet<ForwardQueueId>,
    best_effort: BTreeMap<best_effort::BundleKey, VecDeque<best_effort::Bundle>>,
    /// For each of this site's lanes in this epoch, the end of the numbers that have been put on a link or a stick.
    departed: BTreeMap<LaneId, u64>,
    /// When to retry each queue whose next parcel seems to be in a routing loop.
    parked: Deadlines<ForwardQueueId>,
    cut_through: cut_through::CutThrough,
    releasing: releasing::Releasing,
    splits: BTreeMap<SplitId, splits::SplitFrame>,
    /// The split frames whose last piece waits for a commit.
    uncommitted: Vec<SplitId>,
    /// The sum of the `messages` of all queues.
    messages: u64,
    /// The states of queues that the simulator has not taken yet, if it watches them.
    watched: Option<Vec<QueueHop>>,
}

impl Forwarder {
    pub(crate) fn recover(tx: &mut Txn, router: &Router) -> Result<Self> {
        let mut forwarder = Self::default();
        for row in tx.store.all::<ForwardQueueRow>(Table::ForwardQueues)? {
            let id = row.id;
            let mut queue = ForwardQueue::new(row);
            forwarder.recount(tx, &mut queue)?;
            tx.quota.charge(&queue.flow(), queue.row.cost, router.knows(&queue.row.key.to));
            forwarder.messages += queue.row.messages;
            forwarder.last_id = id;
            forwarder.index(&queue.row.key, id);
            forwarder.unrouted.insert(id);
            forwarder.queues.insert(id, queue);
        }
        Ok(forwarder)
    }

    /// The number from which no parcel of one of this site's lanes can be at another site.
    ///
    /// Departures are not stored, so any parcel from an earlier epoch may have left.
    pub(crate) fn departed(&self, tx: &Txn, lane: LaneId) -> u64 {
        if lane.epoch == tx.epoch { self.departed.get(&lane).copied().unwrap_or(0) } else { u64::MAX }
    }

    /// Records that the numbers below `end`, in one of this site's lanes, may be at other sites.
    pub(crate) fn mark_departed(&mut self, tx: &Txn, lane: LaneId, end: u64) {
        if lane.epoch == tx.epoch {
            let departed = self.departed.entry(lane).or_default();
            *departed = end.max(*departed);
        }
    }

    pub(crate) fn forget_departed(&mut self, lane: LaneId) {
        self.departed.remove(&lane);
    }

    /// Whether a queue has a custody record in this slot.
    pub(crate) fn holds(&self, store: &Store, key: &ForwardQueueKey, slot: Slot) -> Result<bool> {
        let Some(&queue) = self.ids.get(key) else { return Ok(false) };
        Ok(store.get_bytes(&Transfer { queue, slot }.key())?.is_some())
    }

    /// The lowest of these numbers that has a custody record in a queue.
    pub(crate) fn lowest_of(
        &self,
        store: &Store,
        key: &ForwardQueueKey,
        numbers: &Range<u64>,
    ) -> Result<Option<u64>> {
        let Some(id) = self.ids.get(key) else { return Ok(None) };
        Ok(self.queues[id].first_in(store, numbers)?.map(|(number, _)| number))
    }

    /// Takes custody of a parcel that is passing through this site, and releases any parcels that it cancels.
    pub(crate) fn carry(&mut self, tx: &mut Txn, router: &mut Router, parcel: Parcel) -> Result<()> {
        let Parcel { header, signed, hop_header, body, shared, .. } = &parcel;
        if abandons_lane(header) {
            let ids = self.queues_of(header.lane, &header.from);
            ids.into_iter().try_for_each(|id| self.release_with_probe(tx, id, u64::MAX))?;
        }
        if let Kind::Recall(Recall { whole: Some(numbers), .. }) = &header.kind {
            let ids = self.message_queues_of(header.lane, &header.from);
            ids.into_iter().try_for_each(|id| self.release(tx, id, numbers.clone()))?;
        }
        self.add(tx, router, header, signed.clone(), hop_header.clone(), |tx| {
            let (Kind::Messages(run), false) = (&header.kind, hop_header.tombstone) else { return Ok(None) };
            let size = body.len() as u64;
            let (cost, shared) = (quota::cost(size), shared.map(|_| size));
            let messages = if run.part().is_some() { 0 } else { run.count };
            let body = tx.store.add_body_of(&parcel)?;
            Ok(Some(CarriedBody { body, messages, cost, shared, topic_version: run.topic_version }))
        })
    }

    /// All the queues for a lane of the site `from`.
    ///
    /// Recalls have a queue of their own. So has a parcel that comes back after passing some of the sites in its route
    /// policy, because its remaining constraints differ.
    fn queues_of(&self, lane: LaneId, from: &SiteName) -> Vec<ForwardQueueId> {
        // The keys of one lane are adjacent, so the search goes both ways from an arbitrary key among them.
        let (to, constraints) = (from.clone(), Constraints::default());
        let among = ForwardQueueKey { lane, from: from.clone(), to, constraints, recalls: false };
        let is_of_lane = |(key, _): &(&ForwardQueueKey, _)| key.lane == lane && key.from == *from;
        let below = self.ids.range(..&among).rev().take_while(is_of_lane);
        below.chain(self.ids.range(&among..).take_while(is_of_lane)).map(|(_, &id)| id).collect()
    }

    /// The queues for a lane of the site `from`, without those for its recalls.
    fn message_queues_of(&self, lane: LaneId, from: &SiteName) -> Vec<ForwardQueueId> {
        self.queues_of(lane, from).into_iter().filter(|id| !self.queues[id].row.key.recalls).collect()
    }

    /// Signs and sends one of this site's probes, recalls or receipts.
    pub(crate) fn send_control(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        header: &ParcelHeader,
        hop_header: HopHeader,
    ) -> Result<()> {
        let signed = mesh.sign(&tx.store, header);
        self.add(tx, &mut mesh.router, header, signed, hop_header, |_| Ok(None))
    }

    /// Makes the custody record for a parcel, unless its slot has one that serves as well.
    ///
    /// `load_body` is called only if a record is made. It stores or shares the parcel's body, if there is one.
    pub(crate) fn add(
        &mut self,
        tx: &mut Txn,
        router: &mut Router,
        header: &ParcelHeader,
        signed: Signed,
        hop_header: HopHeader,
        load_body: impl FnOnce(&mut Txn) -> Result<Option<CarriedBody>>,
    ) -> Result<()> {
        // The notice that a lane is abandoned need go no further than its parcels could, and must not loop for ever.
        if abandons_lane(header)
            && (hop_header.hops / 2 >= tx.settings.limits.hops_without_wait
                || router.route(tx.now, &header.to, &hop_header.constraints).is_none())
        {
            return Ok(());
        }
        let (key, slot) = (ForwardQueueKey::of(header, &hop_header), Slot::of(&header.kind));
        let serial = if let Kind::Receipt(receipt) = &header.kind { receipt.serial } else { 0 };
        let is_receipt = matches!(header.kind, Kind::Receipt(_));
        let is_control = is_receipt || slot == Slot::Probe;
        if is_control {
            self.evict_control(tx, &key, slot)?;
        }
        let transfer = Transfer { queue: self.open_queue(tx, router, key, header), slot };
        // A receipt's slot may equal the number of a parcel of messages, which the receipt must not replace.
        let may_replace = is_control && self.is_control(tx, transfer);
        let queue = self.queues.get_mut(&transfer.queue).expect("the queue has just been opened");
        let is_in_flight = queue.in_flight.note_return(slot);
        let old = tx.store.get::<Custody>(&transfer.key())?;
        let replaced = old.as_ref().map(|old| old.priority);
        let stays = |old: &Custody| match old.slot {
            // A waiting probe is kept, or under steady traffic no probe would ever leave. One in flight is replaced.
            Slot::Probe => !is_in_flight,
            Slot::At(_) => !may_replace || old.serial >= serial,
        };
        if let Some(old) = old.filter(stays) {
            // The parcel has been waiting since it was last sent here. At a leaf, the reason may be a stale map.
            if queue.hop.link.is_none() {
                router.refresh(Some(&header.to));
            }
            // A parcel that comes back keeps its higher hop count, or a loop through this site would never be seen.
            if is_in_flight && hop_header.hops > old.hop_header.hops {
                let hop_header = HopHeader { tombstone: old.hop_header.tombstone, ..hop_header };
                tx.store.put(transfer.key(), &Custody { hop_header, since: tx.now, ..old });
            }
            return Ok(());
        }
        let carried = load_body(tx)?;
        if let Kind::Probe(probe) = &header.kind {
            queue.row.probe_end = Some(probe.end);
        }
        // Receipts go first, because they free space and each lane has very few.
        let priority = if is_receipt { Priority::VeryHigh } else { header.priority };
        let life = Life::of(header, &hop_header, tx.now);
        if let Some(replaced) = replaced {
            queue.row.records[replaced.level()] -= 1;
        }
        queue.row.records[priority.level()] += 1;
        queue.row.oldest = queue.row.oldest.min(life.born);
        queue.rewind(slot);
        queue.is_on_stick = false;
        let custody =
            Custody { slot, header: signed, hop_header, since: tx.now, life, priority, carried, serial };
        let superseded = queue.add_body(tx, router, &custody)?;
        self.messages += custody.messages();
        queue.save(&mut tx.store);
        tx.store.put(transfer.key(), &custody);
        if replaced.is_none() {
            self.count(tx, transfer, is_control);
        }
        self.schedule_queue(transfer.queue);
        for holder in superseded {
            if let BodyOwner::Custody(older) = holder {
                self.make_tombstone(tx, older)?;
            }
        }
        Ok(())
    }

    /// Finds the queue with this key, or creates it.
    fn open_queue(
        &mut self,
        tx: &Txn,
        router: &mut Router,
        key: ForwardQueueKey,
        header: &ParcelHeader,
    ) -> ForwardQueueId {
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        // A leaf gets map updates only by asking. It needs them for an unknown site, or to choose between neighbours.
        if !router.knows(&key.to) || router.neighbours().nth(1).is_some() {
            router.refresh(Some(&key.to));
        }
        self.last_id.0 += 1;
        self.index(&key, self.last_id);
        let row = ForwardQueueRow::empty(self.last_id, key, header.mailbox.clone(), tx.now);
        self.queues.insert(self.last_id, ForwardQueue::new(row));
        self.last_id
    }

    fn index(&mut self, key: &ForwardQueueKey, id: ForwardQueueId) {
        self.ids.insert(key.clone(), id);
        key.routed_toward().for_each(|site| self.by_destination.insert(site, id));
    }

    fn queue_mut(&mut self, id: ForwardQueueId) -> &mut ForwardQueue {
        self.queues.get_mut(&id).expect("a queue outlives its custody records, transfers and turns")
    }

    /// Deletes the custody record, if there is one, of a parcel that need not travel any further.
    pub(crate) fn withdraw(&mut self, tx: &mut Txn, key: &ForwardQueueKey, slot: Slot) -> Result<()> {
        let Some(&queue) = self.ids.get(key) else { return Ok(()) };
        self.discard(tx, Transfer { queue, slot })
    }

    /// Deletes the custody records of one of this site's own parcels or probes, including any copy that has come back.
    pub(crate) fn withdraw_own(&mut self, tx: &mut Txn, lane: LaneId, slot: Slot) -> Result<()> {
        let ids = self.message_queues_of(lane, &tx.site);
        ids.into_iter().try_for_each(|queue| self.discard(tx, Transfer { queue, slot }))
    }

    /// As [`withdraw_own`](Self::withdraw_own), for the parts of a large body.
    pub(crate) fn withdraw_parts(&mut self, tx: &mut Txn, lane: LaneId, numbers: &Range<u64>) -> Result<()> {
        for id in self.message_queues_of(lane, &tx.site) {
            while let Some((number, _)) = self.queues[&id].first_in(&tx.store, numbers)? {
                self.end_custody(tx, Transfer { queue: id, slot: Slot::At(number) })?;
            }
            self.review(id);
        }
        Ok(())
    }

    /// Deletes a custody record, and reviews its queue.
    fn discard(&mut self, tx: &mut Txn, transfer: Transfer) -> Result<()> {
        self.end_custody(tx, transfer).map(|()| self.review(transfer.queue))
    }

    /// Deletes a custody record, if it exists. The caller must [`review`](Self::review) the queue afterwards.
    fn end_custody(&mut self, tx: &mut Txn, transfer: Transfer) -> Result<()> {
        let Some(mut custody) = tx.store.get::<Custody>(&transfer.key())? else { return Ok(()) };
        self.messages -= custody.messages();
        let queue = self.queue_mut(transfer.queue);
        let is_part = custody.carried.is_some_and(|carried| carried.messages == 0);
        queue.remove_body(tx, &mut custody)?;
        tx.store.delete(transfer.key());
        if let Slot::At(number) = transfer.slot {
            if is_part && queue.row.key.from == tx.site {
                tx.raise(Effect::PartForwarded(queue.row.key.lane, number));
            }
            // Even if no bytes were freed, the next parcel may now be its lane's lowest, and so may use the reserve.
            tx.quota.freed = true;
            queue.row.last_progress = tx.now;
            let next = queue.at_or_above(&tx.store, number)?;
            queue.row.oldest = next.map_or(tx.now, |(_, next)| next.life.born);
        } else {
            queue.row.probe_end = None;
        }
        queue.row.records[custody.priority.level()] -= 1;
        queue.save(&mut tx.store);
        self.uncount(tx, transfer);
        Ok(())
    }

    /// Schedules a queue that has changed, or removes it if it has no records and nothing in flight.
    fn review(&mut self, id: ForwardQueueId) {
        let Some(queue) = self.queues.get(&id) else { return };
        if queue.priority().is_some() || !queue.in_flight.is_empty() {
            return self.schedule_queue(id);
        }
        self.ids.remove(&queue.row.key);
        queue.row.key.routed_toward().for_each(|site| self.by_destination.remove(site, &id));
        queue.hop.site.iter().for_each(|site| self.by_next_hop.remove(site, &id));
        self.unschedule_queue(id);
        self.parked.clear(&id);
        self.releasing.reports.clear(&id);
        self.queues.remove(&id);
    }
}

/// Whether a parcel is an origin's notice that it has sent the lane's messages elsewhere.
fn abandons_lane(header: &ParcelHeader) -> bool {
    matches!(&header.kind, Kind::Probe(probe) if probe.abandoned)
}
