//! One lane at its destination: the row that records which numbers have arrived, and the parcels that wait to enter.
//!
//! The row is read from the store for each parcel, probe or turn, so an idle lane takes no memory. It is never deleted,
//! because it is what identifies a duplicate, however late that comes.

use std::mem;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use waypost_mcl::{Failure, Incoming, Priority, wire};
use waypost_routing::Epoch;

use crate::model::{
    BodyId, Echo, LaneName, LaneState, Life, Mailbox, Parcel, ParcelHeader, Predecessor, RECEIPT_RANGES,
    Receipt, ReceiptExtension, Result, Span, Stuck,
};
use crate::quota::{self, Usage};
use crate::store::bodies::large;
use crate::store::{Key, Store, Table};
use crate::txn::{Salvage, Timer, Txn, When};

/// The most ranges of skipped numbers that a lane keeps below its origin's floor.
const KEPT_SKIPS: usize = 16;

impl LaneName {
    pub(super) fn of(header: &ParcelHeader) -> Self {
        Self { lane: header.lane, origin: header.from.clone() }
    }

    pub(super) fn key(&self, table: Table) -> Key {
        table.key().name(self.origin.ascii()).lane(self.lane)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) name: LaneName,
    pub(super) mailbox: Mailbox,
    /// The priority of the most urgent parcel to have arrived since the lane last held none.
    pub(super) priority: Priority,
    /// The next number in order. Every lower one has entered the mailbox, been skipped or been passed over as a gap.
    pub(super) next: u64,
    /// The numbers of the parcels that wait to enter. A large message holds all its numbers once any of them arrives.
    pub(super) held: RangeSet<u64>,
    /// The held numbers of large messages that have not arrived yet.
    pub(super) missing: RangeSet<u64>,
    /// How many of the held numbers stand for parts of large bodies.
    pub(super) large_parts: u64,
    /// The total size of those large bodies.
    large_bytes: u64,
    /// The bytes that the held parcels are charged.
    pub(super) cost: u64,
    /// The numbers below `next` that were passed over, and that will still enter, marked late, if they arrive.
    pub(super) passed: RangeSet<u64>,
    /// The numbers that must not enter, and why. Each is kept until the origin's floor shows that the origin knows, or
    /// [a little longer](Self::apply_floor).
    pub(super) skipped: RangeMap<u64, Failure>,
    /// The origin's floor: it has deleted its copies of all lower numbers.
    pub(super) floor: u64,
    /// The origin will not send the numbers below this one, because it has forgotten or redirected the lane.
    pub(super) forgotten: u64,
    /// The lane of an earlier epoch whose messages must enter first.
    pub(super) follows: Option<Predecessor>,
    /// The last probe to arrive, which every receipt echoes.
    pub(super) echo: Option<Echo>,
    /// The numbers that the origin has deleted as confirmed, and of which this store has no record.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) lost: RangeSet<u64>,
    /// The latest range of numbers that the origin is known to have deleted without a receipt.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) given_up: Range<u64>,
    /// Whether the origin has sent the rest of the lane to another site.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) is_redirected: bool,
}

/// A parcel that waits to enter its mailbox.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Arrived {
    pub(super) first: u64,
    /// How many numbers the parcel has, including those of a large message's parts.
    pub(super) count: u32,
    /// How many of the numbers have entered or been skipped. A mailbox may have space for only some at a time.
    pub(super) entered: u32,
    /// The stored messages. A tombstone has none, and nor has a large message of which only parts have arrived.
    pub(super) body: Option<BodyId>,
    pub(super) priority: Priority,
    pub(super) life: Life,
    pub(super) cost: u64,
    pub(super) hops: u32,
    /// Whether the lane had passed over these numbers before they arrived.
    pub(super) late: bool,
    /// For a large message, its span and the body that its parts are added to.
    pub(super) large: Option<(Span, BodyId)>,
}

impl Arrived {
    pub(super) fn new(tx: &Txn, lane: &Lane, parcel: &Parcel, numbers: Range<u64>, cost: u64) -> Self {
        Self {
            first: numbers.start,
            count: (numbers.end - numbers.start) as u32,
            entered: 0,
            body: None,
            priority: parcel.header.priority,
            life: parcel.life(tx.now),
            cost,
            hops: parcel.hop_header.hops,
            late: numbers.start < lane.next,
            large: None,
        }
    }

    /// The part of the cost that is reserved for a large body. It comes from the free space, and is never a loan.
    fn reserved(&self) -> u64 {
        self.large.map_or(0, |_| self.cost.saturating_sub(quota::cost(0)))
    }

    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }

    /// The numbers that are still held.
    pub(super) fn remaining(&self) -> Range<u64> {
        self.first + u64::from(self.entered)..self.end()
    }
}

impl Lane {
    /// Reads a lane that is known to have a row.
    pub(super) fn require(store: &Store, name: &LaneName) -> Result<Self> {
        store.require(&name.key(Table::Inboxes))
    }

    /// Reads or starts the lane that a parcel header names, and applies what the header says about it.
    pub(super) fn load(store: &Store, header: &ParcelHeader, lane_state: LaneState) -> Result<Self> {
        let name = LaneName::of(header);
        let mut lane = store.get(&name.key(Table::Inboxes))?.unwrap_or_else(|| Self {
            name,
            mailbox: header.mailbox.clone(),
            priority: header.priority,
            next: 0,
            held: RangeSet::new(),
            missing: RangeSet::new(),
            large_parts: 0,
            large_bytes: 0,
            cost: 0,
            passed: RangeSet::new(),
            skipped: RangeMap::new(),
            floor: 0,
            forgotten: 0,
            follows: lane_state.follows,
            echo: None,
            lost: RangeSet::new(),
            given_up: 0..0,
            is_redirected: false,
        });
        // Headers arrive in any order, so one may raise the floor or end a wait, but never the reverse.
        if lane.floor.max(lane_state.floor) > 0 {
            lane.apply_floor(lane_state.floor);
        }
        if header.given_up.end > lane.given_up.end {
            lane.given_up = header.given_up.clone();
        }
        lane.follows = lane.follows.and(lane_state.follows);
        Ok(lane)
    }

    /// Raises the floor to that of a header, and forgets the numbers that the origin has finished with.
    ///
    /// The last few skipped numbers are kept until the floor rises again. If this store has replaced another, they may be
    /// stale copies of messages that had entered there, and only their place in a receipt tells the origin of that loss.
    fn apply_floor(&mut self, floor: u64) {
        let earlier_floor = if floor > self.floor { mem::replace(&mut self.floor, floor) } else { 0 };
        self.passed.remove(0..self.floor);
        let oldest_kept = self.skipped.overlapping(0..self.floor).nth_back(KEPT_SKIPS - 1);
        let kept_from = oldest_kept.map_or(0, |(range, _)| range.start).max(earlier_floor);
        let finished = kept_from.min(self.lowest_held().unwrap_or(u64::MAX));
        if finished > 0 {
            self.skipped.remove(0..finished);
        }
    }

    pub(super) fn save(&self, store: &mut Store) {
        store.put(self.name.key(Table::Inboxes), self);
    }

    /// Stores a parcel that has arrived, charges the quota for it and sets its expiry timer.
    pub(super) fn hold(&mut self, tx: &mut Txn, arrived: &Arrived) {
        if let Some(end) = arrived.life.end() {
            tx.set_timer(When::Clock(end), &Timer::ArrivedExpires(self.name.clone(), arrived.first));
        }
        if let Some((span, _)) = arrived.large {
            self.large_parts += u64::from(span.parts);
            self.large_bytes = self.large_bytes.wrapping_add(span.size);
        }
        if self.held.is_empty() || arrived.priority > self.priority {
            self.priority = arrived.priority;
        }
        let (flow, reserved) = (tx.quota.local(self.mailbox.clone()), arrived.reserved());
        tx.quota.charge_for(&self.name.origin, &flow, arrived.cost - reserved, true);
        tx.quota.charge(&flow, reserved, true);
        tx.quota.origins.add(&self.name.origin, Usage::Promised, reserved);
        tx.store.put(self.arrived_key(arrived), arrived);
        self.cost += arrived.cost;
        self.held.insert(arrived.remaining());
        self.passed.remove(arrived.first..arrived.end());
    }

    /// Deletes a parcel once none of its numbers is held, and undoes what [`hold`](Self::hold) did.
    pub(super) fn release(&mut self, tx: &mut Txn, arrived: &Arrived) -> Result<()> {
        tx.store.delete(self.arrived_key(arrived));
        let (flow, reserved) = (tx.quota.local(self.mailbox.clone()), arrived.reserved());
        tx.quota.refund_for(&self.name.origin, &flow, arrived.cost - reserved);
        tx.quota.refund(&flow, reserved);
        tx.quota.origins.remove(&self.name.origin, Usage::Promised, reserved);
        self.cost -= arrived.cost;
        if let Some(end) = arrived.life.end() {
            tx.clear_timer(When::Clock(end), &Timer::ArrivedExpires(self.name.clone(), arrived.first));
        }
        if let Some((span, blob)) = arrived.large {
            self.large_parts -= u64::from(span.parts);
            self.large_bytes = self.large_bytes.wrapping_sub(span.size);
            large::release(&mut tx.store, blob)?;
        }
        arrived.body.map_or(Ok(()), |body| tx.store.release_body(body))
    }

    /// How many of these numbers are missing from large messages.
    pub(super) fn missing_in(&self, numbers: &Range<u64>) -> u64 {
        let overlap = |range: &Range<u64>| range.end.min(numbers.end) - range.start.max(numbers.start);
        self.missing.overlapping(numbers).map(overlap).sum()
    }

    /// The combined progress of the lane's large messages, if any of them is unfinished.
    pub(super) fn incoming(&self) -> Option<Incoming> {
        let missing = Some(self.missing_in(&(0..u64::MAX))).filter(|&missing| missing > 0)?;
        let (parts, size) = (u32::try_from(self.large_parts).unwrap_or(u32::MAX), self.large_bytes);
        let arrived = Span { first: 0, parts, size }.bytes_arrived(missing);
        let queue = self.mailbox.as_queue().cloned();
        Some(Incoming { from: self.name.origin.clone(), queue, size, arrived })
    }

    /// The origin will send no number below this one.
    pub(super) fn abandoned_below(&self) -> u64 {
        self.floor.max(self.forgotten)
    }

    /// The next number in order that the origin may still send.
    pub(super) fn next_expected(&self) -> u64 {
        self.next.max(self.abandoned_below())
    }

    /// Whether the row may record another range of numbers that are out of order.
    pub(super) fn has_spare_range(&self, tx: &Txn) -> bool {
        self.held.len() + self.missing.len() + self.passed.len() < tx.settings.limits.lane_ranges
    }

    /// Whether a parcel that starts at `first` directly follows a number that has arrived, or is the lowest that the
    /// origin still sends. The first parcel of any gap qualifies, so a lane with no spare range can still be completed.
    pub(super) fn is_continued_by(&self, first: u64) -> bool {
        let Some(previous) = first.checked_sub(1) else { return true };
        let follows_held = self.held.contains(&previous) && !self.missing.contains(&previous);
        let is_origins_lowest = first == self.abandoned_below() && self.is_below_held(first);
        self.has_entered(previous) || follows_held || is_origins_lowest
    }

    /// Whether any of these numbers is held, or has been dealt with for good.
    pub(super) fn is_duplicate(&self, numbers: &Range<u64>) -> bool {
        // A range that was passed over may end in the middle of a large message.
        let below_next = numbers.start..numbers.end.min(self.next);
        let is_dealt_with = !below_next.is_empty() && self.passed.gaps(&below_next).next().is_some();
        is_dealt_with || self.held.overlaps(numbers)
    }

    /// How many of a parcel's messages have entered, if a salvage has since deleted the rest.
    pub(super) fn partly_entered(&self, numbers: &Range<u64>) -> Option<u32> {
        let straddles_next = self.next < numbers.end && self.has_entered(numbers.start);
        (straddles_next && !self.held.overlaps(numbers)).then(|| (self.next - numbers.start) as u32)
    }

    /// The number below which a receipt may confirm everything, and the higher numbers that have arrived. Numbers that
    /// were passed over count as neither. So if a clone has declared them forgotten, the true origin still sends them
    /// again.
    fn received(&self) -> (u64, RangeSet<u64>) {
        // A late parcel that still waits for space has not entered either.
        let unentered = self.passed.first().map(|range| range.start).into_iter().chain(self.lowest_held());
        let next = unentered.fold(self.next, u64::min);
        let mut arrived = self.held.clone();
        arrived.extend(self.passed.gaps(&(next..self.next)));
        self.missing.iter().for_each(|missing| arrived.remove(missing.clone()));
        (next, arrived)
    }

    /// The receipt that tells the origin what has arrived of the lane.
    pub(super) fn receipt(&self, epoch: Epoch, serial: u64, rollback: Option<Epoch>) -> Receipt {
        let (mut next, mut held) = self.received();
        // The origin must not delete a skipped message without hearing why, so `next` stops where that list does.
        let mut skipped = self.skipped.iter().filter(|(range, _)| range.start < next);
        let listed = skipped.by_ref().take(RECEIPT_RANGES);
        let listed = listed.map(|(range, cause)| (range.clone(), cause.clone())).collect();
        if let Some((unlisted, _)) = skipped.next() {
            held.insert(unlisted.start..next);
            next = unlisted.start;
        }
        // Nor must it resend what has arrived, so the echo's horizon stops where the list of held ranges does.
        let mut ranges = held.into_iter();
        let held = ranges.by_ref().take(RECEIPT_RANGES).collect();
        let unlisted = ranges.next().map_or(u64::MAX, |range| range.start);
        let echo = self.echo.map(|echo| Echo { horizon: echo.horizon.min(unlisted), ..echo });
        let lost = self.lost.iter().cloned().collect();
        let extension = ReceiptExtension { rollback, lost, ..ReceiptExtension::default() };
        Receipt { epoch, serial, next, skipped: listed, held, stuck: None, echo, extension }
    }

    /// Marks numbers as skipped. Any that are skipped already keep their first cause.
    pub(super) fn mark_skipped(&mut self, numbers: &Range<u64>, cause: &Failure) {
        for gap in self.skipped.gaps(numbers).collect::<Vec<_>>() {
            self.skipped.insert(gap, cause.clone());
        }
    }

    /// Whether the lane has finished with a number. That includes a number that was skipped, dropped or lost.
    pub(super) fn has_entered(&self, number: u64) -> bool {
        number < self.next && !self.passed.contains(&number) && !self.held.contains(&number)
    }

    /// The parcel that contains `number`, which must be held.
    pub(super) fn arrived(&self, store: &Store, number: u64) -> Result<Arrived> {
        store.covering(&self.name.key(Table::Arrived), number)
    }

    /// Parcels are keyed by their end, so that a search from any number finds the parcel that contains it.
    pub(super) fn arrived_key(&self, arrived: &Arrived) -> Key {
        self.name.key(Table::Arrived).number(arrived.end())
    }

    pub(super) fn lowest_held(&self) -> Option<u64> {
        self.held.first().map(|range| range.start)
    }

    /// Whether a number is lower than all that are held.
    pub(super) fn is_below_held(&self, number: u64) -> bool {
        self.lowest_held().is_none_or(|lowest| number < lowest)
    }

    pub(super) fn messages_held(&self) -> u64 {
        self.held.iter().map(|range| range.end - range.start).sum::<u64>() - self.large_parts
    }

    /// Whether the lane that this one follows has still to finish. Once it has finished, `follows` is cleared.
    pub(super) fn awaits_predecessor(&mut self, store: &Store) -> Result<bool> {
        let Some(before) = self.follows else { return Ok(false) };
        let name = LaneName { lane: before.lane, origin: self.name.origin.clone() };
        if store.get::<Self>(&name.key(Table::Inboxes))?.is_some_and(|lane| lane.next >= before.end) {
            self.follows = None;
        }
        Ok(self.follows.is_some())
    }

    /// Why the held parcels could not enter even if their mailbox had space.
    pub(super) fn stuck(&mut self, store: &Store) -> Result<Option<Stuck>> {
        let Some(lowest) = self.lowest_held() else { return Ok(None) };
        if self.awaits_predecessor(store)? {
            return Ok(Some(Stuck::Predecessor));
        }
        Ok((lowest > self.next_expected() || !self.missing.is_empty()).then_some(Stuck::Gap))
    }

    /// Whether a recall may replace the parcel with these numbers: none has arrived, and either there is space for a row, or
    /// the lane waits for just that parcel. Relays drop the parcel, so such a lane could otherwise never go on.
    pub(super) fn accepts_recall_for(&self, tx: &Txn, numbers: &Range<u64>) -> bool {
        let is_awaited = numbers.start >= self.next && !self.held.overlaps(numbers);
        let may_be_open = !self.held.is_empty() || tx.quota.has_lane_for(&self.name.origin);
        let has_space = self.has_spare_range(tx) && tx.quota.admits_local(&self.mailbox, Priority::Normal);
        let is_next = numbers.start == self.next_expected();
        is_awaited && may_be_open && (has_space || is_next)
    }
}

/// Copies the lanes of a damaged store without the parcels that they held. The origins keep those, and send them again.
pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    for (_, mut lane) in salvage.old.rows::<Lane>(Table::Inboxes.key()) {
        let late = std::mem::take(&mut lane.held).into_iter().filter(|held| held.start < lane.next);
        lane.passed.extend(late.map(|held| held.start..held.end.min(lane.next)));
        let missing = RangeSet::new();
        let lane = Lane { missing, large_parts: 0, large_bytes: 0, cost: 0, echo: None, ..lane };
        lane.save(&mut salvage.tx.store);
        salvage.pace()?;
    }
    Ok(())
}
