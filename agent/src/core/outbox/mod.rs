//! The origin's side of delivery: packing messages into parcels, and keeping them until a receipt comes.

mod copying;
mod feeding;
mod gauge;
mod lane;
mod order_keys;
mod packing;
mod probing;
mod recall;
mod revoked;
mod salvage;
mod settled;
mod shedding;

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::{Failure, Progress};
use waypost_routing::{Constraints, SiteName};

use super::context::Context;
use super::deadlines::Deadlines;
use super::inquiry::Subject;
use super::parcel::{LaneId, Predecessor, Standing};
use super::post::Ended;
use super::relay::Relay;
use super::shares::Held;
use super::status::Backlog;
use super::store::{Result, Table};
use feeding::Feeds;
use gauge::Gauge;
pub(crate) use lane::Heading;
use lane::{Kept, Lane, Packed};
use packing::Open;
pub(crate) use recall::Recalled;
pub(crate) use salvage::{Gaps, salvage};
use settled::Check;
pub(crate) use settled::sweep_settled;
pub(crate) use shedding::Shedding;

/// What the origin knows of one number of a lane.
pub(crate) enum Fate {
    Entered,
    Void(Failure),
    Unconfirmed(Unconfirmed),
}

pub(crate) struct Unconfirmed {
    pub(crate) subject: Subject,
    pub(crate) constraints: Constraints,
    /// How many messages, from this one on, a next hop is known to have taken.
    pub(crate) copied: u64,
    /// How it has ended, unless it got through first.
    pub(crate) doubt: Option<Failure>,
    pub(crate) progress: Option<Progress>,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// The lanes of this epoch, and the unsettled ones of earlier epochs.
    lanes: BTreeMap<LaneId, Lane>,
    latest: BTreeMap<Heading, LaneId>,
    opened: u64,
    /// How many lanes were left when the settled ones were last forgotten.
    swept: usize,
    /// The bodies that are being filled, by their first lane, and that first lane for each of their lanes.
    open: BTreeMap<LaneId, Open>,
    filling: BTreeMap<LaneId, LaneId>,
    last_shared: Option<Packed>,
    feeds: Feeds,
    /// The lanes for `QUEUE@any` that may hold parcels which can still be sent elsewhere.
    anywhere: BTreeSet<LaneId>,
    /// The lanes that may keep parcels which a receipt has covered.
    covered: BTreeSet<LaneId>,
    probes: Deadlines<LaneId>,
    /// The checks of settled lanes that are under way, by destination, and when each goes on.
    checks: BTreeMap<SiteName, Check>,
    check_times: Deadlines<SiteName>,
    /// The lanes to revoked sites that may hold requests, and the number from which each has still to be searched.
    revoked: BTreeMap<LaneId, u64>,
    gauges: BTreeMap<SiteName, Gauge>,
    /// The messages that will never enter their queue and need more done, in the same commit.
    pub(crate) ended: Vec<Ended>,
    /// Whether any message has been confirmed or has failed, since this was last reset.
    pub(crate) progressed: bool,
}

impl Outbox {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut outbox = Self { feeds: Feeds::recover(cx)?, ..Self::default() };
        let mut lanes = cx.store.all::<Lane>(Table::Lanes)?;
        lanes.sort_by_key(|lane| lane.rank);
        let mut neighbours = Vec::new();
        for lane in lanes {
            cx.charge(&lane.heading.flow(), lane.cost);
            neighbours
                .extend(outbox.latest.insert(lane.heading.clone(), lane.id).map(|before| (before, lane.id)));
            outbox.covered.insert(lane.id);
            outbox.revoked.extend(cx.roll.is_gone(&lane.heading.site).then_some((lane.id, 0)));
            outbox.anywhere.extend(lane.heading.is_unbound().then_some(lane.id));
            outbox.probes.set(lane.id, cx.now + probing::PROBING.first);
            outbox.lanes.insert(lane.id, lane);
        }
        neighbours.into_iter().for_each(|(before, lane)| outbox.bridge(before, lane));
        Ok(outbox)
    }

    /// Has a lane follow the stored lane before it, if the lane between them was settled ahead of that one.
    fn bridge(&mut self, before: LaneId, id: LaneId) {
        let has_gap = self.lanes[&id].follows.is_some_and(|follows| !self.lanes.contains_key(&follows.lane));
        // A salvage may have had to guess the ranks, and so `before` may really come later.
        if has_gap && self.with_predecessors(before).all(|other| other.id != id) {
            let follows = Some(Predecessor { lane: before, end: self.lanes[&before].end });
            self.lanes.entry(id).and_modify(|lane| lane.follows = follows);
        }
    }

    /// The messages that no receipt covers, lane by lane.
    pub(crate) fn backlogs(&self) -> impl Iterator<Item = Backlog<'_>> {
        self.lanes.values().map(|lane| {
            let unconfirmed =
                lane.confirmed..lane.end + self.filling(lane.id).map_or(0, |open| open.count.into());
            let messages = lane.blanks.gaps(&unconfirmed).map(|gap| gap.end - gap.start).sum();
            Backlog {
                to: &lane.heading.site,
                messages,
                oldest: lane.oldest,
                last_progress: lane.last_progress,
            }
        })
    }

    /// How many of those have been cancelled, and wait only for their destination's word.
    pub(crate) fn recalled(&self) -> u64 {
        let of_lane = |lane: &Lane| {
            let unconfirmed = lane.recalled.iter().map(|range| range.start.max(lane.confirmed)..range.end);
            let messages = unconfirmed
                .filter(|range| !range.is_empty())
                .flat_map(|range| lane.blanks.gaps(&range).collect::<Vec<_>>());
            messages.map(|gap| gap.end - gap.start).sum::<u64>()
        };
        self.lanes.values().map(of_lane).sum()
    }

    pub(crate) fn is_unconfirmed(&self, lane: LaneId, number: u64) -> bool {
        self.lanes.get(&lane).is_some_and(|lane| number >= lane.confirmed)
    }

    /// Whether messages with this heading have still to be confirmed.
    pub(crate) fn holds_any(&self, heading: &Heading) -> bool {
        self.latest
            .get(heading)
            .is_some_and(|id| !self.lanes[id].is_settled() || self.filling.contains_key(id))
    }

    /// Whether the number is in a parcel that is still being filled.
    pub(crate) fn is_open(&self, lane: LaneId, number: u64) -> bool {
        self.lanes.get(&lane).is_some_and(|lane| number >= lane.end)
    }

    /// How many numbers, from this one on, have entered their mailbox.
    pub(crate) fn entered_from(&self, lane: LaneId, number: u64) -> u64 {
        let Some(lane) = self.lanes.get(&lane) else { return u64::MAX };
        lane.void.gaps(&(number..lane.confirmed)).next().map_or(0, |entered| entered.end - number)
    }

    /// The number must be in a parcel that is closed.
    pub(crate) fn fate(&self, cx: &Context, relay: &Relay, id: LaneId, number: u64) -> Result<Fate> {
        let Some(lane) = self.lanes.get(&id) else { return Ok(Fate::Entered) };
        if number < lane.confirmed {
            return Ok(lane.void.get(&number).cloned().map_or(Fate::Entered, Fate::Void));
        }
        let kept = lane.kept(&cx.store, number)?;
        let expired = kept.terms.ttl.is_some_and(|ttl| kept.born + ttl <= cx.now).then_some(Failure::Expired);
        let superseded = kept.superseded.then_some(Failure::Superseded);
        let untaken = lane.untaken(cx, relay, &kept)?;
        let taken = untaken == 0;
        Ok(Fate::Unconfirmed(Unconfirmed {
            subject: Subject {
                lane: id,
                first: kept.first,
                end: kept.end(),
                number,
                priority: kept.terms.priority,
            },
            progress: kept.span.map(|span| Progress {
                size: span.size,
                sent: span.bytes_but(untaken),
                arrived: None,
            }),
            constraints: lane.heading.constraints.clone(),
            // What a next hop takes of an expired parcel is its tombstone.
            copied: if taken && expired.is_none() && !kept.superseded {
                kept.letters().end - number
            } else {
                0
            },
            doubt: lane.recalled.contains(&number).then_some(Failure::Cancelled).or(superseded).or(expired),
        }))
    }

    fn lane_for(&mut self, cx: &Context, heading: &Heading) -> LaneId {
        let latest = self.latest.get(heading).and_then(|id| self.lanes.get(id));
        if let Some(lane) = latest.filter(|lane| lane.id.epoch == cx.epoch) {
            return lane.id;
        }
        self.opened += 1;
        let id = LaneId { epoch: cx.epoch, index: self.opened };
        let lane = Lane {
            follows: latest.map(|lane| Predecessor { lane: lane.id, end: lane.end }),
            rank: latest.map_or(0, |lane| lane.rank + 1),
            ..Lane::new(id, heading.clone(), cx.now)
        };
        self.latest.insert(heading.clone(), id);
        self.lanes.insert(id, lane);
        id
    }

    /// An outcome has gone to a reply address that `caller` chose. It is never refused, so its lane counts as one of the
    /// caller's, whose further requests can be.
    pub(crate) fn hold_against(&mut self, cx: &mut Context, heading: &Heading, caller: &SiteName) {
        if let Some(lane) = self.latest.get(heading).and_then(|id| self.lanes.get_mut(id))
            && lane.caller.is_none()
        {
            cx.room.shares.add(lane.caller.insert(caller.clone()), Held::Lanes, 1);
        }
    }

    /// Forgets the settled lanes, but only when there are very many: each new one costs its destination a row for ever.
    fn sweep(&mut self, cx: &Context, relay: &mut Relay) {
        if self.lanes.len() > self.swept + cx.settings.limits.lanes as usize {
            let is_idle = |lane: &&Lane| {
                lane.is_settled() && lane.caller.is_none() && !self.filling.contains_key(&lane.id)
            };
            let idle: Vec<_> = self.lanes.values().filter(is_idle).map(|lane| lane.id).collect();
            for id in idle {
                self.forget(id);
                relay.forget_departed(id);
            }
            self.swept = self.lanes.len();
        }
    }

    /// Forgets a settled lane. A later message with its heading starts another.
    ///
    /// A lane whose messages were all dropped is settled ahead of the lane that it follows. Whatever comes after it must
    /// then follow that earlier lane.
    fn forget(&mut self, id: LaneId) {
        self.probes.clear(&id);
        self.covered.remove(&id);
        self.anywhere.remove(&id);
        let Some(lane) = self.lanes.remove(&id) else { return };
        let before = lane.follows.filter(|before| self.lanes.contains_key(&before.lane));
        let mut later = self.latest.get(&lane.heading).copied();
        if later == Some(id) {
            self.latest.remove(&lane.heading);
            self.latest.extend(before.map(|before| (lane.heading, before.lane)));
            return;
        }
        while let Some(other) = later.and_then(|later| self.lanes.get_mut(&later)) {
            later = other.follows.map(|follows| follows.lane);
            if later == Some(id) {
                other.follows = before;
            }
        }
    }

    /// A lane, and then each unforgotten lane before it with the same heading.
    fn with_predecessors(&self, id: LaneId) -> impl Iterator<Item = &Lane> {
        std::iter::successors(self.lanes.get(&id), |lane| self.lanes.get(&lane.follows?.lane))
    }

    fn standing(&self, id: LaneId) -> Standing {
        let lane = &self.lanes[&id];
        // A lane of an earlier epoch is forgotten once it is settled.
        let follows = lane.follows.filter(|before| self.lanes.contains_key(&before.lane));
        Standing { floor: lane.floor, follows }
    }
}
