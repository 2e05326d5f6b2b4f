//! One lane at its origin: the stored row, and the copies of parcels that the lane keeps.
//!
//! Storing a copy also charges the quota, sets its expiry timer and indexes its topic version. Deleting the copy undoes
//! all three. The rest of the outbox goes through these functions, so that the four stay in step.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use waypost_mcl::{ContractName, Failure, Priority, wire};
use waypost_routing::{Epoch, Router, SiteName, Time};

use super::Egress;
use crate::forward::{CarriedBody, ForwardQueueKey, Forwarder};
use crate::model::{
    BodyId, HopHeader, Kind, LaneId, LaneKey, LaneState, Life, MessageRun, ParcelHeader, Predecessor, Result,
    SendOptions, Signed, Slot, Span,
};
use crate::quota::{self, Quota, Usage};
use crate::state::{BodyOwner, SharedCharge};
use crate::store::{Key, Store, Table, damaged};
use crate::txn::{Timer, Txn, When};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) id: LaneId,
    pub(super) key: LaneKey,
    /// The lane of an earlier epoch whose messages must enter the mailbox first.
    pub(super) follows: Option<Predecessor>,
    /// How many lanes lead up to this one. Among lanes with one key, the newest has the highest rank.
    pub(super) rank: u64,
    /// The parcels below this number have been deleted.
    pub(super) floor: u64,
    /// The numbers below this one have been confirmed by a receipt, or given up.
    pub(super) confirmed: u64,
    /// The number that the next parcel starts with.
    pub(super) end: u64,
    /// The bytes that the kept parcels are charged.
    pub(super) cost: u64,
    /// The numbers from the floor up that the destination has skipped, and why.
    pub(super) skipped: RangeMap<u64, Failure>,
    /// The numbers from the floor up that stand for no message: parts of large bodies, placeholders and salvage holes.
    pub(super) non_messages: RangeSet<u64>,
    /// The numbers from the floor up that were cancelled after their parcel may have left.
    pub(super) recalled: RangeSet<u64>,
    /// When the messages of the lowest parcel were submitted.
    pub(super) oldest: Time,
    /// When `confirmed` last rose, less the time that the receipt spent waiting at other sites.
    pub(super) last_progress: Time,
    /// The number of the last probe. It is stored, because the answer may come many restarts later.
    pub(super) last_probe: u64,
    /// The last probe before parcels were sent again. Only a later probe can show that the new copies are lost too.
    pub(super) resent_after: u64,
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) history: History,
    /// The first number of the last batch of messages that was added in this epoch. Withdrawals do not count.
    #[serde(skip)]
    pub(super) last_message: u64,
    /// The probe timer's back-off. It rises with each probe, and falls when the lane progresses or gets a new route.
    #[serde(skip)]
    pub(super) unanswered: u32,
    /// The fingerprint of the lane's route, if that is up from end to end.
    #[serde(skip)]
    pub(super) live_route: Option<u64>,
    /// The site that named this lane's queue as a reply address. It is charged for the lane until that is settled.
    #[serde(skip)]
    pub(super) caller: Option<SiteName>,
}

/// What a lane records for lost stores, stranded parcels and reports. Older rows end before it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// The destination's latest rollback, as of the last receipt that accounted for every confirmed number.
    pub(super) checked: Option<Epoch>,
    /// The numbers that the destination has reported as lost.
    pub(super) lost: RangeSet<u64>,
    /// The latest range of numbers that this site dropped or redirected before a receipt covered them.
    pub(super) given_up: Range<u64>,
    /// The relays that have reported stranded parcels, and the lowest number that each stores.
    pub(super) stranded_at: BTreeMap<SiteName, u64>,
    /// Whether the last receipt said that the destination audits the queue.
    pub(super) is_audited: bool,
    /// The neighbour that last took each number from the floor up. The last range is open, and so covers unsent numbers too.
    pub(super) taken_by: RangeMap<u64, SiteName>,
    /// How many of the kept messages are older than the maximum delay of each contract.
    pub(super) overdue: BTreeMap<ContractName, u64>,
    /// Whether the destination must still be heard to pass the parcels that this site has dropped. See [`super::shedding`].
    pub(super) has_unconfirmed_drops: bool,
}

/// The origin's copy of a parcel.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct KeptParcel {
    pub(super) first: u64,
    pub(super) count: u32,
    /// The parcel's [draft](crate::mesh::sealing).
    pub(super) header: Signed,
    pub(super) body: BodyId,
    pub(super) cost: u64,
    /// The size of the body, if other lanes share it.
    pub(super) shared: Option<u64>,
    /// Whether a newer value has replaced the message. Its content is then gone, and only a tombstone is sent.
    pub(super) superseded: bool,
    /// The numbers of the message and its parts, if the parcel was made for one large message.
    pub(super) span: Option<Span>,
    /// The large body, until its message ends.
    pub(super) blob: Option<BodyId>,
    pub(super) options: SendOptions,
    pub(super) born: Time,
    /// The hash of the body of a superseded message, for the audit log.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) superseded_hash: Option<[u8; 32]>,
    /// How the messages stand against the maximum delay of their contract, if they have one.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) deadline: Option<Deadline>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Deadline {
    /// The messages will be overdue at this time.
    At(Time),
    /// This many messages are overdue.
    Missed(u64),
}

/// A stored parcel body. Each lane that keeps it becomes one of its owners.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    pub(super) body: BodyId,
    pub(super) hash: [u8; 32],
    pub(super) size: usize,
    /// Whether the body is for several lanes.
    pub(super) shared: bool,
    /// The large body of its message, if that has one.
    pub(super) blob: Option<BodyId>,
}

impl KeptParcel {
    /// The number after the parcel's messages and any parts.
    pub(super) fn end(&self) -> u64 {
        self.span.map_or(self.message_numbers().end, |span| span.numbers().end)
    }

    /// The numbers of the parcel's messages and any parts.
    pub(super) fn numbers(&self) -> Range<u64> {
        self.first..self.end()
    }

    pub(super) fn message_numbers(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    pub(super) fn life(&self) -> Life {
        Life { born: self.born, ttl: self.options.ttl }
    }
}

impl Lane {
    pub(super) fn new(id: LaneId, key: LaneKey, now: Time) -> Self {
        Self {
            id,
            key,
            follows: None,
            rank: 0,
            last_message: 0,
            floor: 0,
            confirmed: 0,
            end: 0,
            cost: 0,
            skipped: RangeMap::new(),
            non_messages: RangeSet::new(),
            recalled: RangeSet::new(),
            oldest: now,
            last_progress: now,
            last_probe: 0,
            resent_after: 0,
            history: History::default(),
            unanswered: 0,
            live_route: None,
            caller: None,
        }
    }

    /// The header for one of the lane's parcels, probes or recalls.
    pub(super) fn header(&self, tx: &Txn, priority: Priority, kind: Kind) -> ParcelHeader {
        let given_up = self.history.given_up.clone();
        ParcelHeader { priority, given_up, ..self.key.header(&tx.site, self.id, kind) }
    }

    /// How many of these numbers stand for a message.
    pub(super) fn messages_in(&self, numbers: &Range<u64>) -> u64 {
        self.non_messages.gaps(numbers).map(|gap| gap.end - gap.start).sum()
    }

    pub(super) fn charge(&self, quota: &mut Quota, router: &Router, bytes: u64) {
        quota.charge(&self.key.flow(), bytes, router.knows(&self.key.site));
    }

    /// Whether the lane keeps no parcels.
    pub(super) fn is_settled(&self) -> bool {
        self.floor == self.end
    }

    /// Whether the lane is settled, and none of its messages can still enter their mailbox. Until then it is probed, and
    /// a later lane follows it.
    pub(super) fn is_finished(&self) -> bool {
        self.is_settled() && !self.history.has_unconfirmed_drops
    }

    /// Stops counting the lane against its caller's quota.
    pub(super) fn refund_caller(&mut self, quota: &mut Quota) {
        self.caller.take().inspect(|caller| quota.origins.remove(caller, Usage::Lanes, 1));
    }

    /// Stores the lane's row. A finished lane goes into a table of its own, which is not loaded at a start.
    pub(super) fn save(&self, store: &mut Store) {
        let key = Table::Lanes.key().lane(self.id);
        if !self.is_finished() {
            return store.put(key, self);
        }
        store.delete(key);
        if self.end > 0 && !self.key.is_unbound() {
            store.put(settled_prefix(&self.key.site).lane(self.id), self);
        }
    }

    /// The forward queue in which the lane's parcels wait to leave. `from` is this site.
    pub(super) fn forward_queue(&self, from: &SiteName) -> ForwardQueueKey {
        let LaneKey { site, constraints, .. } = self.key.clone();
        ForwardQueueKey { lane: self.id, from: from.clone(), to: site, constraints, recalls: false }
    }

    /// Parcels are keyed by their end, so that a search from any number finds the parcel that contains it.
    fn kept_key(&self, kept: &KeptParcel) -> Key {
        Table::KeptParcels.key().lane(self.id).number(kept.end())
    }

    /// The parcel that contains `number`, which must be in `floor..end`. If a salvage has left a hole there, this is
    /// the parcel after the hole.
    pub(super) fn kept(&self, store: &Store, number: u64) -> Result<KeptParcel> {
        store.covering(&Table::KeptParcels.key().lane(self.id), number)
    }

    /// Stores a copy of a new parcel, and sends it. Returns the copy, and the parcels whose values it supersedes.
    pub(super) fn add_parcel(
        &mut self,
        out: &mut Egress<'_>,
        lane_state: LaneState,
        (numbers, span): (Range<u64>, Option<Span>),
        (options, born): (SendOptions, Time),
        Packed { body, hash, size, shared, blob }: Packed,
    ) -> Result<(KeptParcel, Vec<BodyOwner>)> {
        let (first, count) = (numbers.start, (numbers.end - numbers.start) as u32);
        let run = Kind::Messages(MessageRun { first, count, hash, ..options.run(lane_state, span) });
        let header = self.header(out.tx, options.priority, run).to_draft();
        let size = size as u64 + span.filter(|_| blob.is_some()).map_or(0, |span| span.size);
        let (cost, shared) = (quota::cost(size), shared.then_some(size));
        let (superseded, superseded_hash) = (false, None);
        let contract = options.contract.as_ref().and_then(|name| out.tx.settings.contracts.get(name));
        let deadline = contract.map(|contract| Deadline::At(born + contract.maximum));
        let kept = KeptParcel {
            first,
            count,
            header,
            body,
            cost,
            shared,
            superseded,
            span,
            blob,
            options,
            born,
            superseded_hash,
            deadline,
        };
        out.tx.store.share_body(body)?;
        self.end = self.end.max(kept.end());
        self.non_messages.extend(span.map(|_| numbers.end..kept.end()));
        let older_values = self.insert(out.tx, &out.mesh.router, &kept)?;
        self.send(out, &kept)?;
        Ok((kept, older_values))
    }

    /// Stores the copy of a parcel, which is already an owner of its body. Returns the parcels that it supersedes.
    pub(super) fn insert(
        &mut self,
        tx: &mut Txn,
        router: &Router,
        kept: &KeptParcel,
    ) -> Result<Vec<BodyOwner>> {
        if let Some(expiry) = kept.life().end() {
            tx.set_timer(When::Clock(expiry), &Timer::KeptExpires(self.id, kept.first));
        }
        match kept.deadline.zip(kept.options.contract.as_ref()) {
            Some((Deadline::At(time), _)) => {
                tx.set_timer(When::Clock(time), &Timer::KeptOverdue(self.id, kept.first))
            }
            Some((Deadline::Missed(count), name)) => {
                *self.history.overdue.entry(name.clone()).or_default() += count
            }
            None => {}
        }
        self.charge(&mut tx.quota, router, kept.cost);
        kept.shared.map_or(Ok(()), |size| SharedCharge::of_body(kept.body, size).join(tx))?;
        self.cost += kept.cost;
        self.save(&mut tx.store);
        tx.store.put(self.kept_key(kept), kept);
        let Some(version) = kept.options.topic_version else { return Ok(Vec::new()) };
        version.note(&mut tx.store, &tx.site, &self.key.flow(), BodyOwner::KeptParcel(self.id, kept.first))
    }

    /// Deletes the copy of a parcel, and leaves its custody record alone.
    pub(super) fn remove(&mut self, tx: &mut Txn, kept: &KeptParcel) -> Result<()> {
        let flow = self.key.flow();
        if let Some(expiry) = kept.life().end() {
            tx.clear_timer(When::Clock(expiry), &Timer::KeptExpires(self.id, kept.first));
        }
        match kept.deadline.zip(kept.options.contract.as_ref()) {
            Some((Deadline::At(time), _)) => {
                tx.clear_timer(When::Clock(time), &Timer::KeptOverdue(self.id, kept.first))
            }
            Some((Deadline::Missed(count), name)) => {
                *self.history.overdue.entry(name.clone()).or_default() -= count
            }
            None => {}
        }
        if let Some(version) = kept.options.topic_version {
            version.forget(&mut tx.store, &tx.site, &flow, BodyOwner::KeptParcel(self.id, kept.first));
        }
        tx.store.delete(self.kept_key(kept));
        kept.shared.map_or(Ok(()), |size| SharedCharge::of_body(kept.body, size).leave(tx))?;
        tx.quota.refund(&flow, kept.cost);
        self.cost -= kept.cost;
        tx.store.release_body(kept.body)
    }

    /// Counts the messages of a parcel as overdue.
    pub(super) fn mark_overdue(&mut self, store: &mut Store, first: u64) -> Result<()> {
        let mut kept = self.kept(store, first)?;
        let (Some(Deadline::At(_)), Some(name)) = (kept.deadline, &kept.options.contract) else {
            return Ok(());
        };
        let count = self.messages_in(&kept.message_numbers());
        *self.history.overdue.entry(name.clone()).or_default() += count;
        kept.deadline = Some(Deadline::Missed(count));
        store.put(self.kept_key(&kept), &kept);
        self.save(store);
        Ok(())
    }

    /// Deletes the copy of a parcel, and the custody records for it and its parts.
    pub(super) fn release(
        &mut self,
        tx: &mut Txn,
        forwarder: &mut Forwarder,
        kept: &KeptParcel,
    ) -> Result<()> {
        forwarder.withdraw_own(tx, self.id, Slot::At(kept.first))?;
        self.stop_feeding(tx, forwarder, kept)?;
        self.remove(tx, kept)
    }

    /// Raises the floor to `end`, past a parcel that has been released although no receipt may cover it.
    pub(super) fn give_up(&mut self, store: &mut Store, end: u64) {
        let given_up = &mut self.history.given_up;
        if end > self.confirmed {
            // If a receipt has gone beyond the earlier range, the destination has passed that, and a new range starts.
            let start = if given_up.end == self.confirmed { given_up.start } else { self.confirmed };
            *given_up = start..end;
        }
        self.raise_floor(store, end);
    }

    pub(super) fn confirm_drops(&mut self, store: &mut Store) {
        self.history.has_unconfirmed_drops = false;
        self.save(store);
    }

    pub(super) fn raise_floor(&mut self, store: &mut Store, floor: u64) {
        (self.floor, self.confirmed) = (floor, self.confirmed.max(floor));
        self.skipped.remove(0..floor);
        self.non_messages.remove(0..floor);
        self.recalled.remove(0..floor);
        self.history.taken_by.remove(0..floor);
        self.save(store);
    }

    /// The hop header for a kept parcel that leaves now.
    pub(super) fn hop_header(&self, tx: &Txn, kept: &KeptParcel) -> HopHeader {
        HopHeader { age: tx.now.since(kept.born), tombstone: kept.superseded, ..self.key.hop_header() }
    }

    pub(super) fn draft(&self, kept: &KeptParcel) -> Result<ParcelHeader> {
        wire::decode(&kept.header.data)
            .map_err(|_| damaged(&self.kept_key(kept), "has no valid parcel header"))
    }

    /// Gives a kept parcel to the forwarder, unless the lane has no destination yet.
    pub(super) fn send(&self, out: &mut Egress<'_>, kept: &KeptParcel) -> Result<()> {
        if self.key.is_unbound() {
            return Ok(());
        }
        let (header, hop_header) = (self.draft(kept)?, self.hop_header(out.tx, kept));
        out.forwarder.add(out.tx, &mut out.mesh.router, &header, header.to_draft(), hop_header, |tx| {
            if kept.superseded {
                return Ok(None);
            }
            let &KeptParcel { body, count: messages, shared, .. } = kept;
            let topic_version = kept.options.topic_version;
            tx.store.share_body(body)?;
            Ok(Some(CarriedBody { body, messages, cost: 0, shared, topic_version }))
        })
    }
}

/// The prefix of the rows of the settled lanes to a site.
pub(super) fn settled_prefix(site: &SiteName) -> Key {
    Table::Settled.key().name(site.ascii())
}
