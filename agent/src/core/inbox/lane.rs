//! What a destination knows of one lane.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use waypost_mcl::{Failure, Incoming, Priority, wire};
use waypost_routing::SiteName;

use crate::core::alarms::{Alarm, When};
use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::parcel::{Echo, Label, LaneId, Life, Mailbox, Parcel, Predecessor, Span, Standing, Stuck};
use crate::core::salvage::Salvage;
use crate::core::shares::Held;
use crate::core::store::{Key, Result, Store, Table, damaged};
use crate::core::{large, room};

/// Names a lane among those of every origin.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LaneName {
    pub(crate) lane: LaneId,
    pub(crate) origin: SiteName,
}

impl LaneName {
    pub(super) fn of(label: &Label) -> Self {
        Self { lane: label.lane, origin: label.from.clone() }
    }

    pub(super) fn key(&self, table: Table) -> Key {
        table.key().name(self.origin.as_str()).lane(self.lane)
    }
}

/// This row is never deleted: it is what knows a copy for a duplicate, however late the copy comes.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) name: LaneName,
    pub(super) mailbox: Mailbox,
    /// That of the most urgent parcel to have come since it last held none.
    pub(super) priority: Priority,
    /// Every number below this one has entered the mailbox, or been passed over.
    pub(super) next: u64,
    /// The numbers that have arrived and not entered.
    pub(super) held: RangeSet<u64>,
    /// Those of them that belong to a large message and have not arrived themselves.
    pub(super) wanted: RangeSet<u64>,
    /// How many of them stand for parts, and the bytes of those bodies.
    pub(super) large_numbers: u64,
    large_bytes: u64,
    /// The room that they take.
    pub(super) cost: u64,
    /// The numbers that were passed over and may still come.
    pub(super) passed: RangeSet<u64>,
    /// The numbers that are not to enter, and why, until the origin's floor shows that it knows.
    pub(super) void: RangeMap<u64, Failure>,
    /// The origin says that all below `floor` was delivered, and that it knows nothing below `forgotten`.
    pub(super) floor: u64,
    pub(super) forgotten: u64,
    pub(super) follows: Option<Predecessor>,
    pub(super) echo: Option<Echo>,
    /// The numbers that were passed over because the origin had let go of them.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) lost: RangeSet<u64>,
    /// The last numbers that the origin is known to have given up.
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
    pub(super) count: u32,
    /// How many of its messages there has been room for.
    pub(super) entered: u32,
    /// A tombstone has none.
    pub(super) body: Option<BodyId>,
    pub(super) priority: Priority,
    pub(super) life: Life,
    pub(super) cost: u64,
    pub(super) hops: u32,
    pub(super) late: bool,
    /// If it is a large message, the body that its parts are added to. `count` includes them.
    pub(super) large: Option<(Span, BodyId)>,
}

impl Arrived {
    pub(super) fn new(cx: &Context, lane: &Lane, parcel: &Parcel, numbers: Range<u64>, cost: u64) -> Self {
        Self {
            first: numbers.start,
            count: (numbers.end - numbers.start) as u32,
            entered: 0,
            body: None,
            priority: parcel.label.priority,
            life: parcel.life(cx.now),
            cost,
            hops: parcel.journey.hops,
            late: numbers.start < lane.next,
            large: None,
        }
    }

    /// The part of its cost that is for a large body. That comes from the free room, and is no loan.
    fn reserved(&self) -> u64 {
        self.large.map_or(0, |_| self.cost.saturating_sub(room::cost(0)))
    }

    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }
}

impl Lane {
    /// The lane that a label names, with what the label says of it.
    pub(super) fn load(store: &Store, label: &Label, standing: Standing) -> Result<Self> {
        let name = LaneName::of(label);
        let mut lane = store.get(&name.key(Table::Inboxes))?.unwrap_or_else(|| Self {
            name,
            mailbox: label.mailbox.clone(),
            priority: label.priority,
            next: 0,
            held: RangeSet::new(),
            wanted: RangeSet::new(),
            large_numbers: 0,
            large_bytes: 0,
            cost: 0,
            passed: RangeSet::new(),
            void: RangeMap::new(),
            floor: 0,
            forgotten: 0,
            follows: standing.follows,
            echo: None,
            lost: RangeSet::new(),
            given_up: 0..0,
            is_redirected: false,
        });
        // Labels come in any order, so each can only lift a floor or end a wait.
        lane.floor = lane.floor.max(standing.floor);
        if label.given_up.end > lane.given_up.end {
            lane.given_up = label.given_up.clone();
        }
        if lane.floor > 0 {
            lane.passed.remove(0..lane.floor);
        }
        let known = lane.floor.min(lane.lowest_held().unwrap_or(u64::MAX));
        if known > 0 {
            lane.void.remove(0..known);
        }
        lane.follows = lane.follows.and(standing.follows);
        Ok(lane)
    }

    pub(super) fn save(&self, store: &mut Store) {
        store.put(self.name.key(Table::Inboxes), self);
    }

    /// Takes on what has arrived.
    pub(super) fn hold(&mut self, cx: &mut Context, arrived: &Arrived) {
        if let Some(end) = arrived.life.end() {
            cx.set_alarm(When::Clock(end), &Alarm::ArrivedExpires(self.name.clone(), arrived.first));
        }
        if let Some((span, _)) = arrived.large {
            self.large_numbers += u64::from(span.parts);
            self.large_bytes = self.large_bytes.wrapping_add(span.size);
        }
        self.priority =
            if self.held.is_empty() { arrived.priority } else { self.priority.max(arrived.priority) };
        let (flow, reserved) = (cx.local(self.mailbox.clone()), arrived.reserved());
        cx.room.charge_for(&self.name.origin, &flow, arrived.cost - reserved, &cx.router);
        cx.charge(&flow, reserved);
        cx.room.shares.add(&self.name.origin, Held::Promised, reserved);
        cx.store.put(self.arrived_key(arrived.end()), arrived);
        self.cost += arrived.cost;
        self.held.insert(arrived.first + u64::from(arrived.entered)..arrived.end());
        self.passed.remove(arrived.first..arrived.end());
    }

    /// Lets go of it, once none of its numbers is held.
    pub(super) fn release(&mut self, cx: &mut Context, arrived: &Arrived) -> Result<()> {
        cx.store.delete(self.arrived_key(arrived.end()));
        let (flow, reserved) = (cx.local(self.mailbox.clone()), arrived.reserved());
        cx.room.refund_for(&self.name.origin, &flow, arrived.cost - reserved);
        cx.room.refund(&flow, reserved);
        cx.room.shares.remove(&self.name.origin, Held::Promised, reserved);
        self.cost -= arrived.cost;
        if let Some(end) = arrived.life.end() {
            cx.clear_alarm(When::Clock(end), &Alarm::ArrivedExpires(self.name.clone(), arrived.first));
        }
        if let Some((span, blob)) = arrived.large {
            self.large_numbers -= u64::from(span.parts);
            self.large_bytes = self.large_bytes.wrapping_sub(span.size);
            large::release(&mut cx.bodies, &mut cx.store, blob)?;
        }
        arrived.body.map_or(Ok(()), |body| cx.bodies.release(&mut cx.store, body))
    }

    /// How many of these numbers are wanted.
    pub(super) fn missing(&self, numbers: &Range<u64>) -> u64 {
        self.wanted
            .overlapping(numbers)
            .map(|range| range.end.min(numbers.end) - range.start.max(numbers.start))
            .sum()
    }

    pub(super) fn incoming(&self) -> Option<Incoming> {
        let missing = Some(self.missing(&(0..u64::MAX))).filter(|&missing| missing > 0)?;
        let all = Span {
            first: 0,
            parts: u32::try_from(self.large_numbers).unwrap_or(u32::MAX),
            size: self.large_bytes,
        };
        let queue = self.mailbox.as_queue().cloned();
        Some(Incoming {
            from: self.name.origin.clone(),
            queue,
            size: all.size,
            arrived: all.bytes_but(missing),
        })
    }

    /// The origin will send no number below this one.
    pub(super) fn let_go(&self) -> u64 {
        self.floor.max(self.forgotten)
    }

    /// The ranges in what it has out of order.
    pub(super) fn ranges(&self) -> usize {
        self.held.len() + self.wanted.len() + self.passed.len()
    }

    /// Whether a parcel that starts at `first` follows on from what it has. The first of any gap does.
    pub(super) fn is_continued_by(&self, first: u64) -> bool {
        let has = |number| {
            self.has_entered(number) || (self.held.contains(&number) && !self.wanted.contains(&number))
        };
        first.checked_sub(1).is_none_or(has)
            || (first == self.let_go() && self.lowest_held().is_none_or(|lowest| first < lowest))
    }

    pub(super) fn is_duplicate(&self, numbers: &Range<u64>) -> bool {
        // What was passed over may end in the middle of a large message.
        let below = numbers.start..numbers.end.min(self.next);
        let seen = !below.is_empty() && self.passed.gaps(&below).next().is_some();
        seen || self.held.overlaps(numbers)
    }

    /// How many of a parcel's messages have entered, if the rest were then lost in a salvage.
    pub(super) fn entered_of(&self, numbers: &Range<u64>) -> Option<u32> {
        let is_cut =
            self.next < numbers.end && self.has_entered(numbers.start) && !self.held.overlaps(numbers);
        is_cut.then(|| (self.next - numbers.start) as u32)
    }

    /// The numbers that have arrived: all below the first result, and the ranges. What was passed over is
    /// not among them, so that an origin which does still have it (a clone disowned it) sends it again.
    pub(super) fn possessed(&self) -> (u64, RangeSet<u64>) {
        // A late parcel that still waits for room has not entered either.
        let missing = self.passed.first().map(|range| range.start).into_iter().chain(self.lowest_held());
        let next = missing.fold(self.next, u64::min);
        let mut ranges = self.held.clone();
        ranges.extend(self.passed.gaps(&(next..self.next)));
        self.wanted.iter().for_each(|wanted| ranges.remove(wanted.clone()));
        (next, ranges)
    }

    /// Makes void those of `numbers` that are not so already.
    pub(super) fn make_void(&mut self, numbers: &Range<u64>, cause: &Failure) {
        for gap in self.void.gaps(numbers).collect::<Vec<_>>() {
            self.void.insert(gap, cause.clone());
        }
    }

    pub(super) fn has_entered(&self, number: u64) -> bool {
        number < self.next && !self.passed.contains(&number) && !self.held.contains(&number)
    }

    /// The parcel that holds `number`, which is one of those held.
    pub(super) fn arrived(&self, store: &Store, number: u64) -> Result<Arrived> {
        let from = self.arrived_key(number + 1);
        let found = store.first(&self.name.key(Table::Arrived), from.clone())?;
        found.map(|(_, arrived)| arrived).ok_or_else(|| damaged(&from, "is missing"))
    }

    pub(super) fn lowest_held(&self) -> Option<u64> {
        self.held.first().map(|range| range.start)
    }

    pub(super) fn messages_held(&self) -> u64 {
        self.held.iter().map(|range| range.end - range.start).sum::<u64>() - self.large_numbers
    }

    /// Keyed by their end, so that a search from any number finds the parcel that holds it.
    pub(super) fn arrived_key(&self, end: u64) -> Key {
        self.name.key(Table::Arrived).number(end)
    }

    /// Whether the lane of the origin's last epoch has still to finish.
    pub(super) fn awaits_predecessor(&mut self, store: &Store) -> Result<bool> {
        let Some(before) = self.follows else { return Ok(false) };
        let name = LaneName { lane: before.lane, origin: self.name.origin.clone() };
        if store.get::<Self>(&name.key(Table::Inboxes))?.is_some_and(|lane| lane.next >= before.end) {
            self.follows = None;
        }
        Ok(self.follows.is_some())
    }

    pub(super) fn stuck(&mut self, store: &Store) -> Result<Option<Stuck>> {
        let Some(lowest) = self.lowest_held() else { return Ok(None) };
        Ok(if self.awaits_predecessor(store)? {
            Some(Stuck::Predecessor)
        } else {
            (lowest > self.next.max(self.let_go()) || !self.wanted.is_empty()).then_some(Stuck::Gap)
        })
    }

    /// Whether a recall may take the place of its parcel: none of that has come, and the lane has room for one more row.
    pub(super) fn can_stand_in(&self, cx: &Context, numbers: &Range<u64>) -> bool {
        let is_awaited = numbers.start >= self.next && !self.held.overlaps(numbers);
        let has_room = self.ranges() < cx.settings.limits.lane_ranges
            && (!self.held.is_empty() || cx.room.has_lane_for(&self.name.origin))
            && cx.admits(&cx.local(self.mailbox.clone()), Priority::Normal);
        is_awaited && has_room
    }
}

/// The lanes of a damaged store let go of what had not entered. Its origin keeps that, and sends it again.
pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    for (_, mut lane) in salvage.old.rows::<Lane>(Table::Inboxes.key()) {
        let late = std::mem::take(&mut lane.held).into_iter().filter(|held| held.start < lane.next);
        lane.passed.extend(late.map(|held| held.start..held.end.min(lane.next)));
        let lane =
            Lane { wanted: RangeSet::new(), large_numbers: 0, large_bytes: 0, cost: 0, echo: None, ..lane };
        lane.save(&mut salvage.cx.store);
        salvage.pace()?;
    }
    Ok(())
}
