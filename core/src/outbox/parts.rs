//! Sends the parts of large bodies.
//!
//! The origin keeps one parcel for a large message, whose numbers run on over the parts of its body. It keeps that
//! parcel, and so the whole body, until a receipt covers all of those numbers. The parts are *fed* to the forwarder a
//! window at a time, as the next hop takes earlier ones, so a body of any size is accepted at once. To send a part
//! again is just to feed it again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;

use super::lane::{KeptParcel, Lane};
use super::{Egress, Outbox};
use crate::forward::{CarriedBody, Forwarder};
use crate::model::{BodyId, Kind, LaneId, LaneState, MessageRun, ParcelHeader, Result};
use crate::store::bodies::large;
use crate::store::{Key, Part, Store, Table};
use crate::txn::{Salvage, Txn};

/// Names a large message by its lane and its first number.
type FeedId = (LaneId, u64);

/// The row of a large message that is being fed: its id, its body, and the numbers of the parts that are still to feed.
type Row = (FeedId, BodyId, RangeSet<u64>);

fn key((lane, first): FeedId) -> Key {
    Table::Feeds.key().lane(lane).number(first)
}

/// The large messages that may be able to feed more parts, by body. Lanes that share a body are fed together, so that
/// each part crosses a link once.
#[derive(Default)]
pub(super) struct Feeds(BTreeMap<BodyId, BTreeSet<FeedId>>);

impl Feeds {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let mut feeds = Self::default();
        store.all::<Row>(Table::Feeds)?.into_iter().for_each(|(id, blob, _)| feeds.mark_due(id, blob));
        Ok(feeds)
    }

    fn mark_due(&mut self, id: FeedId, blob: BodyId) {
        self.0.entry(blob).or_default().insert(id);
    }

    pub(super) fn are_due(&self) -> bool {
        !self.0.is_empty()
    }

    /// Schedules for feeding those of `numbers` that are parts of a kept parcel's large body.
    pub(super) fn add(
        &mut self,
        store: &mut Store,
        lane: &Lane,
        kept: &KeptParcel,
        numbers: Range<u64>,
    ) -> Result<()> {
        let parts = numbers.start.max(kept.first + 1)..numbers.end.min(kept.end());
        if let Some(blob) = kept.blob.filter(|_| !parts.is_empty() && !lane.key.is_unbound()) {
            let id = (lane.id, kept.first);
            let mut rest = unfed(store, id)?;
            rest.insert(parts);
            store.put(key(id), &(id, blob, rest));
            self.mark_due(id, blob);
        }
        Ok(())
    }
}

/// Copies a large message's row from a damaged store. If the row is lost, a probe finds which parts are missing.
pub(super) fn salvage(salvage: &mut Salvage<'_>, id: FeedId) {
    if let Some(row) = salvage.old.get::<Row>(&key(id)) {
        salvage.tx.store.put(key(id), &row);
    }
}

/// The numbers of a large message's parts that are still to feed.
fn unfed(store: &Store, id: FeedId) -> Result<RangeSet<u64>> {
    Ok(store.get::<Row>(&key(id))?.map(|(.., rest)| rest).unwrap_or_default())
}

impl Lane {
    /// The number below which a probe may ask: that of the first part that has not been fed, or else the lane's end.
    pub(super) fn horizon(&self, store: &Store) -> Result<u64> {
        let first = store.lowest::<Row>(&Table::Feeds.key().lane(self.id))?;
        Ok(first.and_then(|(.., rest)| rest.first().map(|rest| rest.start)).unwrap_or(self.end))
    }

    /// How many numbers of a kept parcel remain, counting from the lowest that no next hop has taken.
    pub(super) fn not_forwarded(&self, tx: &Txn, forwarder: &Forwarder, kept: &KeptParcel) -> Result<u64> {
        let in_custody = forwarder.lowest_of(&tx.store, &self.forward_queue(&tx.site), &kept.numbers())?;
        let rest = kept.blob.map(|_| unfed(&tx.store, (self.id, kept.first))).transpose()?;
        let first_unfed = rest.and_then(|rest| rest.first().map(|rest| rest.start));
        let unbound = self.key.is_unbound().then_some(kept.first);
        let lowest = [in_custody, first_unfed, unbound].into_iter().flatten().min();
        Ok(lowest.map_or(0, |lowest| kept.end() - lowest))
    }

    /// Stops sending a parcel's parts, and deletes the custody records of those that have been fed.
    pub(super) fn stop_feeding(
        &self,
        tx: &mut Txn,
        forwarder: &mut Forwarder,
        kept: &KeptParcel,
    ) -> Result<()> {
        if kept.span.is_some() {
            tx.store.delete(key((self.id, kept.first)));
            forwarder.withdraw_parts(tx, self.id, &(kept.first + 1..kept.end()))?;
        }
        Ok(())
    }

    /// The part of a large body that has this number, and its draft.
    pub(super) fn part(
        &self,
        tx: &Txn,
        kept: &KeptParcel,
        lane_state: LaneState,
        (blob, number): (BodyId, u64),
    ) -> Result<(ParcelHeader, Part)> {
        let part = large::part(&tx.store, blob, (number - kept.first - 1) as u32)?;
        let common = kept.options.run(lane_state, kept.span);
        let run = MessageRun { first: number, count: 1, hash: part.hash, ..common };
        Ok((self.header(tx, kept.options.priority, Kind::Messages(run)), part))
    }
}

impl Outbox {
    /// Notes that a part needs no more forwarding, so that a further part of its body can be fed.
    pub(crate) fn part_forwarded(&mut self, store: &Store, lane: LaneId, number: u64) -> Result<()> {
        // A site that was restored may have relayed parts of its own that it does not remember making.
        if let Some(lane) = self.lanes.get(&lane).filter(|lane| (lane.floor..lane.end).contains(&number)) {
            let kept = lane.kept(store, number)?;
            kept.blob.into_iter().for_each(|blob| self.feeds.mark_due((lane.id, kept.first), blob));
        }
        Ok(())
    }

    /// Feeds the large messages that are due, until the step or the next commit is full.
    pub(super) fn feed(&mut self, out: &mut Egress<'_>) -> Result<()> {
        while !out.tx.should_pause()
            && let Some((_, ids)) = self.feeds.0.pop_first()
        {
            ids.into_iter().try_for_each(|id| self.feed_one(out, id))?;
        }
        Ok(())
    }

    /// Feeds the parts of one message that are within its window, which starts at the lowest part that is still here.
    fn feed_one(&self, Egress { tx, mesh, forwarder }: &mut Egress<'_>, id: FeedId) -> Result<()> {
        let Some((_, blob, mut rest)) = tx.store.get::<Row>(&key(id))? else { return Ok(()) };
        let (lane, lane_state) = (&self.lanes[&id.0], self.lane_state(id.0));
        let kept = lane.kept(&tx.store, id.1)?;
        let parts = kept.first + 1..kept.end();
        let in_custody = forwarder.lowest_of(&tx.store, &lane.forward_queue(&tx.site), &parts)?;
        let start = in_custody.into_iter().chain(rest.first().map(|rest| rest.start)).min().unwrap_or(0);
        let window = start..start.saturating_add(tx.settings.limits.parts_in_custody);
        // The destination needs no parts of an expired message. It learns of the expiry from a tombstone, or by itself.
        if kept.life().is_over(tx.now) {
            rest.clear();
        }
        for number in rest.iter().flat_map(Range::clone).take_while(|number| window.contains(number)) {
            let (header, Part { body, size, .. }) = lane.part(tx, &kept, lane_state, (blob, number))?;
            let hop_header = lane.hop_header(tx, &kept);
            forwarder.add(tx, &mut mesh.router, &header, header.to_draft(), hop_header, |tx| {
                tx.store.share_body(body)?;
                let (shared, topic_version) = (kept.shared.map(|_| size as u64), kept.options.topic_version);
                Ok(Some(CarriedBody { body, messages: 0, cost: 0, shared, topic_version }))
            })?;
        }
        rest.remove(window);
        if rest.is_empty() {
            tx.store.delete(key(id));
        } else {
            tx.store.put(key(id), &(id, blob, rest));
        }
        Ok(())
    }
}
