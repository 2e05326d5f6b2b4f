//! The destination's side of delivery: the inbox drops duplicates, puts parcels back in order, and sends receipts.
//!
//! Each lane that has reached this site has a row, which records the numbers that have arrived. A parcel is *held* from
//! its arrival until all earlier numbers are dealt with and its mailbox has space. Its messages then enter the mailbox,
//! or are *skipped* if they have expired, been cancelled or may not enter. After every change to a lane, its origin is
//! owed a receipt. The receipt shares the commit of that change or a later one, so it never confirms what a crash could
//! undo. The inbox never asks for a parcel: the origin works out from the receipts what to send again.
//!
//! `peers` delivers parcels, probes and recalls. The state machine calls [`Inbox::advance`] to move messages into their
//! mailboxes, and [`Inbox::send_receipts`] before each commit.

mod admitting;
mod entering;
mod gaps;
mod lane;
mod parts;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{debug, warn};
use waypost_mcl::{Backoff, Failure, Incoming};
use waypost_routing::{Constraints, Router, SiteName, Time};

use crate::forward::Forwarder;
use crate::mailboxes::Mailboxes;
use crate::mesh::{Mesh, rollback};
use crate::model::{
    Echo, Found, HopHeader, Kind, LaneKey, LaneName, LaneState, Mailbox, MessageRun, Parcel, ParcelHeader,
    Probe, Recall, Receipt, Result,
};
use crate::quota::{self, Usage};
use crate::store::{Store, Table};
use crate::time::{Deadlines, Turns};
use crate::txn::Txn;
pub(crate) use lane::salvage;
use lane::{Arrived, Lane};

/// The pauses between the repeated receipts of a lane that is stuck. An origin that was wiped sends no probes, so only
/// a receipt can prompt the answer that ends the wait.
const REMINDING: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(900) };

/// The least time between two receipts of a lane, unless a sender waits for one. Each receipt costs a signature, and a
/// check of that signature at every hop.
const RECEIPT_INTERVAL: Duration = Duration::from_millis(50);

/// What is kept in memory for a lane that holds parcels.
#[derive(Default)]
struct OpenLane {
    messages: u64,
    /// The progress of the lane's unfinished large messages.
    incoming: Option<Incoming>,
    /// How many receipts have been repeated because the lane was stuck.
    reminders: u32,
    /// The lane's key in [`Inbox::followers`], if it has ever waited there.
    follows: Option<(LaneName, u64)>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    open: BTreeMap<LaneName, OpenLane>,
    /// The sum of the `messages` of the open lanes.
    arriving: u64,
    /// For each mailbox, the lanes that may have messages to enter. They take turns.
    schedules: BTreeMap<Mailbox, Turns<LaneName>>,
    /// The mailboxes whose schedules may be able to move.
    dirty: BTreeSet<Mailbox>,
    /// The lanes that have changed and hold no parcels. They need no space, so they do not wait in a schedule.
    empty: BTreeSet<LaneName>,
    /// The lanes that wait for a lane of an earlier epoch, keyed by that lane and the number that it must reach.
    followers: BTreeMap<(LaneName, u64), BTreeSet<LaneName>>,
    /// The lanes whose origins are owed a receipt, and when each last changed.
    owed: BTreeMap<LaneName, Time>,
    /// The lanes that have just had a receipt, and when each may have another.
    paced: Deadlines<LaneName>,
    /// The serial number of the last receipt in this epoch.
    last_receipt: u64,
    /// When each stuck lane repeats its receipt.
    reminders: Deadlines<LaneName>,
}

impl Inbox {
    /// Loads the lanes that hold parcels, and charges the quota for them.
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        let mut inbox = Self::default();
        for name in tx.store.all::<LaneName>(Table::OpenInboxes)? {
            let lane = Lane::require(&tx.store, &name)?;
            tx.quota.charge_local(&lane.mailbox, lane.cost);
            let (messages, incoming) = (lane.messages_held(), lane.incoming());
            inbox.arriving += messages;
            inbox.open.insert(name.clone(), OpenLane { messages, incoming, ..OpenLane::default() });
            tx.quota.origins.add(&name.origin, Usage::Lanes, 1);
            inbox.reminders.set(name, tx.now + REMINDING.first);
            inbox.schedule(tx, &lane);
        }
        Ok(inbox)
    }

    /// How many messages have arrived and not entered their mailbox.
    pub(crate) fn arriving(&self) -> u64 {
        self.arriving
    }

    /// The progress of the large messages that have partly arrived, lane by lane.
    pub(crate) fn incoming(&self) -> Vec<Incoming> {
        self.open.values().filter_map(|open| open.incoming.clone()).collect()
    }

    /// Stores a parcel of messages that has been [admitted](Self::admits). A duplicate only earns another receipt.
    pub(crate) fn arrive(
        &mut self,
        tx: &mut Txn,
        mesh: &Mesh,
        mailboxes: &Mailboxes,
        parcel: &Parcel,
        run: &MessageRun,
    ) -> Result<()> {
        let mut lane = Lane::load(&tx.store, &parcel.header, run.lane_state)?;
        if run.awaited {
            self.paced.clear(&lane.name);
        }
        let partly_entered = lane.partly_entered(&run.numbers());
        if let Some(span) = run.span {
            parts::arrive(tx, mesh, mailboxes, &mut lane, parcel, run, span)?;
        } else if !lane.is_duplicate(&run.numbers()) || partly_entered.is_some() {
            let mut arrived =
                Arrived::new(tx, &lane, parcel, run.numbers(), quota::cost(parcel.body.len() as u64));
            if let Some(entered) = partly_entered {
                (arrived.entered, arrived.late) = (entered, false);
            }
            if parcel.hop_header.tombstone {
                lane.mark_skipped(&arrived.remaining(), &cause_of_tombstone(tx, parcel, run));
            } else if let Some(messages) = tx.store.open_body(&parcel.body, run) {
                let body = tx.store.add_body_of(parcel)?;
                tx.store.cache_messages(body, messages);
                arrived.body = Some(body);
            } else {
                // Relays do not read bodies, so the fault is the origin's and not the neighbour's.
                if tx.may_warn() {
                    warn!(origin = %parcel.header.from, "dropping a parcel: its origin sent invalid messages");
                }
                return Ok(());
            }
            lane.hold(tx, &arrived);
        } else {
            debug!(origin = %parcel.header.from, "dropping a duplicate parcel");
        }
        self.update(tx, &lane);
        Ok(())
    }

    /// Applies a probe. The next receipt echoes it, unless it says that the origin has forgotten the lane.
    pub(crate) fn probed(
        &mut self,
        tx: &mut Txn,
        router: &mut Router,
        parcel: &Parcel,
        probe: &Probe,
    ) -> Result<()> {
        // The origin lacks a receipt, so the route back may be stale. A leaf may know only a route that a stick took.
        let origin = &parcel.header.from;
        if router.path(tx.now, origin, &Constraints::default()).is_some_and(|path| !path.up) {
            router.refresh(Some(origin));
        }
        // The floor of a forgotten lane does not mean that the numbers below it were delivered.
        let LaneState { floor, follows } = probe.lane_state;
        let lane_state = LaneState { floor: if probe.forgotten { 0 } else { floor }, follows };
        let mut lane = Lane::load(&tx.store, &parcel.header, lane_state)?;
        let abandoned_to = parts::abandon(tx, &mut lane, floor)?;
        if probe.forgotten {
            lane.is_redirected |= probe.abandoned;
            lane.forgotten = lane.forgotten.max(abandoned_to);
        } else {
            let horizon = parcel.hop_header.overtook.map_or(probe.end, |overtook| overtook.min(probe.end));
            lane.echo = Some(Echo { number: probe.number, horizon });
        }
        self.update(tx, &lane);
        Ok(())
    }

    /// Applies a recall, which cancels its message unless that has already entered its mailbox.
    pub(crate) fn recalled(&mut self, tx: &mut Txn, parcel: &Parcel, recall: &Recall) -> Result<()> {
        let mut lane = Lane::load(&tx.store, &parcel.header, recall.lane_state)?;
        // Relays delete a parcel whose messages are all cancelled, so the recall takes its place like a tombstone.
        match recall.whole.clone() {
            Some(numbers) if lane.accepts_recall_for(tx, &numbers) => {
                lane.mark_skipped(&numbers, &Failure::Cancelled);
                let arrived = Arrived::new(tx, &lane, parcel, numbers, quota::cost(0));
                lane.hold(tx, &Arrived { priority: lane.priority, ..arrived });
            }
            Some(numbers) if !lane.is_duplicate(&numbers) => {
                debug!("a recall has no space to replace its parcel; the origin will send the parcel again");
            }
            _ => {}
        }
        if !lane.has_entered(recall.number) {
            debug!(origin = %parcel.header.from, "a recall has overtaken its message");
            lane.mark_skipped(&(recall.number..recall.number + 1), &Failure::Cancelled);
        }
        self.update(tx, &lane);
        Ok(())
    }

    /// Whether a parcel is a duplicate of one that has arrived before.
    pub(crate) fn is_duplicate(
        &self,
        store: &Store,
        header: &ParcelHeader,
        run: &MessageRun,
    ) -> Result<bool> {
        let lane = store.get::<Lane>(&LaneName::of(header).key(Table::Inboxes))?;
        Ok(lane.is_some_and(|lane| lane.is_duplicate(&run.numbers())))
    }

    /// Stops waiting for the gaps in a revoked origin's lanes, so that the messages which have arrived can enter.
    pub(crate) fn give_up_on(&mut self, tx: &mut Txn, origin: &SiteName) -> Result<()> {
        for name in self.open.keys().filter(|name| name.origin == *origin).cloned().collect::<Vec<_>>() {
            let mut lane = Lane::require(&tx.store, &name)?;
            let end = lane.held.last().map_or(0, |held| held.end);
            lane.forgotten = parts::abandon(tx, &mut lane, end)?.max(lane.forgotten);
            lane.follows = None;
            self.update(tx, &lane);
        }
        Ok(())
    }

    pub(crate) fn owes_receipts(&self) -> bool {
        !self.owed.is_empty()
    }

    /// What this site has of one number of a lane, for a trace. A message is reported as entered or skipped only once
    /// that is durable.
    pub(crate) fn find(&self, store: &Store, name: &LaneName, number: u64) -> Result<Option<Found>> {
        let key = name.key(Table::Inboxes);
        let Some(mut lane) = store.get::<Lane>(&key)? else { return Ok(None) };
        let is_decided = |lane: &Lane| lane.skipped.contains_key(&number) || lane.has_entered(number);
        if is_decided(&lane) && !store.get_durable(&key)?.as_ref().is_some_and(is_decided) {
            return Ok(None);
        }
        Ok(match lane.skipped.get(&number) {
            Some(cause) => Some(Found::Skipped(cause.clone())),
            None if lane.held.contains(&number) => match lane.arrived(store, number)?.large {
                Some((span, _)) if lane.missing.overlaps(&span.numbers()) => {
                    Some(Found::Arriving(span.bytes_arrived(lane.missing_in(&span.numbers()))))
                }
                _ => Some(Found::Arrived(lane.stuck(store)?)),
            },
            None => lane.has_entered(number).then_some(Found::Entered),
        })
    }

    /// Stores a lane that has changed, and schedules its turn to enter messages.
    fn update(&mut self, tx: &mut Txn, lane: &Lane) {
        self.schedule(tx, lane);
        self.save(tx, lane);
    }

    fn schedule(&mut self, tx: &Txn, lane: &Lane) {
        if lane.held.is_empty() {
            self.empty.insert(lane.name.clone());
        } else {
            let schedule = self.schedules.entry(lane.mailbox.clone()).or_default();
            schedule.join(lane.name.clone(), lane.priority, tx.now);
        }
        self.dirty.insert(lane.mailbox.clone());
    }

    /// Stores a lane, opens or closes it according to whether it holds parcels, and owes its origin a receipt.
    fn save(&mut self, tx: &mut Txn, lane: &Lane) {
        let name = &lane.name;
        lane.save(&mut tx.store);
        if !lane.held.is_empty() {
            let open = self.open.entry(name.clone()).or_insert_with(|| {
                tx.store.put(name.key(Table::OpenInboxes), name);
                tx.quota.origins.add(&name.origin, Usage::Lanes, 1);
                OpenLane::default()
            });
            self.arriving -= open.messages;
            (open.messages, open.incoming) = (lane.messages_held(), lane.incoming());
            self.arriving += open.messages;
        } else if let Some(open) = self.open.remove(name) {
            self.arriving -= open.messages;
            if let Some(Entry::Occupied(mut followers)) = open.follows.map(|key| self.followers.entry(key))
                && followers.get_mut().remove(name)
                && followers.get().is_empty()
            {
                followers.remove();
            }
            tx.quota.origins.remove(&name.origin, Usage::Lanes, 1);
            tx.store.delete(name.key(Table::OpenInboxes));
            self.reminders.clear(name);
        }
        self.owed.insert(name.clone(), tx.now);
        tx.request_commit();
    }

    /// Gives every waiting mailbox another try, because space has been freed. Returns how many there are.
    pub(crate) fn mark_dirty(&mut self) -> usize {
        self.dirty.extend(self.schedules.keys().cloned());
        self.schedules.len()
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.reminders.next().into_iter().chain(self.paced.next()).min()
    }

    /// Asks for a commit if receipts are due, and enters the messages that are next in order and have space.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh, mailboxes: &mut Mailboxes) -> Result<()> {
        while let Some(name) = self.paced.pop_due(tx.now) {
            if self.owed.contains_key(&name) {
                tx.request_commit();
            }
        }
        while let Some(name) = self.reminders.pop_due(tx.now) {
            if Lane::require(&tx.store, &name)?.stuck(&tx.store)?.is_some() {
                self.open.entry(name.clone()).or_default().reminders += 1;
                self.owed.insert(name, tx.now);
                tx.request_commit();
            }
        }
        while let Some(name) = self.empty.pop_first() {
            self.take_turn(tx, mesh, mailboxes, &name)?;
        }
        while !tx.should_pause()
            && let Some(mailbox) = self.dirty.first().cloned()
        {
            let schedule = self.schedules.get_mut(&mailbox);
            let Some(name) = schedule.and_then(|schedule| schedule.next(tx.now, tx.settings.aging)) else {
                self.schedules.remove(&mailbox);
                self.dirty.remove(&mailbox);
                continue;
            };
            if !self.take_turn(tx, mesh, mailboxes, &name)? {
                self.dirty.remove(&mailbox);
            }
        }
        Ok(())
    }

    /// Makes the receipts that are owed, so that they share the commit that is about to start.
    pub(crate) fn send_receipts(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
    ) -> Result<()> {
        let due: Vec<_> = self.owed.keys().filter(|name| !self.paced.contains(name)).cloned().collect();
        for (made, name) in due.into_iter().enumerate() {
            if made > 0 && tx.is_step_used_up() {
                // This timer asks for another commit, in which the remaining receipts are made.
                self.paced.set(name, tx.now);
                break;
            }
            let changed_at = self.owed.remove(&name).expect("every due lane is owed a receipt");
            self.paced.set(name.clone(), tx.now + RECEIPT_INTERVAL);
            let mut lane = Lane::require(&tx.store, &name)?;
            let stuck = lane.stuck(&tx.store)?;
            let needs_reminder = stuck.is_some() && !self.reminders.contains(&name);
            if let Some(open) = self.open.get(&name).filter(|_| needs_reminder) {
                self.reminders.set(name.clone(), tx.now + REMINDING.after(open.reminders));
            }
            self.last_receipt += 1;
            let mut receipt = lane.receipt(tx.epoch, self.last_receipt, rollback::last(mesh));
            receipt.extension.is_audited = tx.audits(&lane.mailbox);
            let to_origin = LaneKey::new(name.origin, lane.mailbox, lane.priority);
            let header = to_origin.header(&tx.site, name.lane, Kind::Receipt(Receipt { stuck, ..receipt }));
            // The origin leaves the receipt's age out when it measures the route.
            let hop_header = HopHeader { age: tx.now.since(changed_at), ..HopHeader::default() };
            forwarder.send_control(tx, mesh, &header, hop_header)?;
        }
        Ok(())
    }
}

/// Why a parcel became a tombstone. A topic value that has not expired must have been superseded.
fn cause_of_tombstone(tx: &Txn, parcel: &Parcel, run: &MessageRun) -> Failure {
    let is_superseded = run.topic_version.is_some() && !parcel.life(tx.now).is_over(tx.now);
    if is_superseded { Failure::Superseded } else { Failure::Expired }
}
