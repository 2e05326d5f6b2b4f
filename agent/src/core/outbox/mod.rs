//! The origin's side of delivery: packing messages into parcels, and keeping them until a receipt comes.

mod lane;
mod probing;

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::limits::BATCH;
use waypost_mcl::wire;

use super::context::Context;
use super::deadlines::Deadlines;
use super::parcel::{Kind, LaneId, Letter, Messages, Predecessor, Standing};
use super::relay::Relay;
use super::room;
use super::store::{Result, Table};
pub(crate) use lane::Heading;
use lane::{Kept, Lane};

/// A parcel that is still being filled. All are closed before a commit starts.
#[derive(Default)]
struct Open {
    body: Vec<u8>,
    count: u32,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// The lanes of this epoch, and the unsettled ones of earlier epochs.
    lanes: BTreeMap<LaneId, Lane>,
    latest: BTreeMap<Heading, LaneId>,
    opened: u64,
    open: BTreeMap<LaneId, Open>,
    /// The lanes that may keep parcels which a receipt has covered.
    covered: BTreeSet<LaneId>,
    probes: Deadlines<LaneId>,
}

impl Outbox {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut outbox = Self::default();
        let mut lanes = cx.store.all::<Lane>(Table::Lanes)?;
        lanes.sort_by_key(|lane| lane.rank);
        for lane in lanes {
            cx.room.charge(&lane.heading.flow(), lane.cost);
            outbox.latest.insert(lane.heading.clone(), lane.id);
            outbox.covered.insert(lane.id);
            outbox.probes.set(lane.id, cx.now + probing::PROBING.first);
            outbox.lanes.insert(lane.id, lane);
        }
        Ok(outbox)
    }

    /// The messages that no receipt covers.
    pub(crate) fn unconfirmed(&self) -> u64 {
        let open = self.open.values().map(|open| u64::from(open.count));
        self.lanes.values().map(|lane| lane.end - lane.confirmed).chain(open).sum()
    }

    /// Adds letters to their lane. They leave after the next commit.
    pub(crate) fn post(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        heading: &Heading,
        letters: &[Letter],
    ) -> Result<()> {
        let id = self.lane_for(cx, heading);
        let mut open = self.open.remove(&id).unwrap_or_default();
        let mut added = 0;
        for letter in letters {
            let start = open.body.len();
            wire::encode_into(&mut open.body, letter);
            added += open.body.len() - start;
            if start > 0
                && (open.body.len() > cx.settings.limits.parcel_bytes || open.count as usize == BATCH)
            {
                self.close(cx, relay, id, &open.body[..start], open.count)?;
                open.body.drain(..start);
                open.count = 0;
            }
            open.count += 1;
        }
        cx.room.charge(&heading.flow(), added as u64);
        self.open.insert(id, open);
        cx.hurry();
        Ok(())
    }

    fn lane_for(&mut self, cx: &Context, heading: &Heading) -> LaneId {
        let latest = self.latest.get(heading).and_then(|id| self.lanes.get(id));
        if let Some(lane) = latest.filter(|lane| lane.id.epoch == cx.epoch) {
            return lane.id;
        }
        self.opened += 1;
        let id = LaneId { epoch: cx.epoch, index: self.opened };
        let lane = Lane {
            id,
            heading: heading.clone(),
            follows: latest.map(|lane| Predecessor { lane: lane.id, end: lane.end }),
            rank: latest.map_or(0, |lane| lane.rank + 1),
            floor: 0,
            confirmed: 0,
            end: 0,
            cost: 0,
            probes: 0,
            resent_after: 0,
            unanswered: 0,
            way: None,
        };
        self.latest.insert(heading.clone(), id);
        self.lanes.insert(id, lane);
        id
    }

    /// Closes every open parcel, so that the commit which is about to start holds all that was posted.
    pub(crate) fn close_parcels(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while let Some((id, open)) = self.open.pop_first() {
            self.close(cx, relay, id, &open.body, open.count)?;
        }
        Ok(())
    }

    fn close(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        body: &[u8],
        count: u32,
    ) -> Result<()> {
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("a lane stays for the whole of its epoch");
        if lane.is_settled() {
            lane.unanswered = 0;
            lane.way = probing::way(cx, lane);
            self.probes.set(id, cx.now + probing::PROBING.first);
        }
        let run = Messages { first: lane.end, count, hash: blake3::hash(body).into(), standing };
        let kept = Kept {
            first: lane.end,
            count,
            label: cx.sign(&lane.heading.label(&cx.site, id, Kind::Messages(run))),
            body: cx.bodies.add(&mut cx.store, body),
            cost: room::cost(body.len()),
        };
        // The body was charged as it was filled.
        cx.room.charge(&lane.heading.flow(), kept.cost - body.len() as u64);
        lane.end = kept.end();
        lane.cost += kept.cost;
        lane.save(&mut cx.store);
        cx.store.put(lane.kept_key(kept.end()), &kept);
        lane.send(cx, relay, &kept)
    }

    fn standing(&self, id: LaneId) -> Standing {
        let lane = &self.lanes[&id];
        // A lane of an earlier epoch is forgotten once it is settled.
        let follows = lane.follows.filter(|before| self.lanes.contains_key(&before.lane));
        Standing { floor: lane.floor, follows }
    }
}
