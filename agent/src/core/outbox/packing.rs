//! Packing letters into parcels. Letters for several lanes are packed once, and each lane labels that one body.

use waypost_mcl::limits::BATCH;
use waypost_mcl::wire;

use super::lane::Packed;
use super::order_keys::{self, LastOfKey};
use super::{Outbox, probing};
use crate::core::context::Context;
use crate::core::editions::Holder;
use crate::core::parcel::{LaneId, Letter};
use crate::core::post::{Leg, Terms};
use crate::core::relay::Relay;
use crate::core::store::Result;

/// A body that is still being filled. All are closed before a commit starts.
pub(super) struct Open {
    /// At least one. The first is charged for the body as it fills.
    lanes: Vec<(LaneId, Terms)>,
    pub(super) body: Vec<u8>,
    pub(super) count: u32,
}

impl Outbox {
    pub(super) fn filling(&self, lane: LaneId) -> Option<&Open> {
        self.open.get(self.filling.get(&lane)?)
    }

    /// Adds letters to the lane of each leg, and returns where the first is. They leave after the next commit.
    pub(crate) fn post(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        legs: &[&Leg],
        letters: &[Letter],
    ) -> Result<Vec<(LaneId, u64)>> {
        let order_key = letters.first().and_then(|letter| letter.order_key.as_deref());
        let mut lanes = Vec::new();
        for Leg { heading, terms, .. } in legs {
            let leader = order_key.map(|key| self.leader(cx, heading, key)).transpose()?.flatten();
            let leader = leader.filter(|leader| leader.constraints == heading.constraints).cloned();
            lanes.push((self.lane_for(cx, leader.as_ref().unwrap_or(heading)), terms.clone()));
        }
        let mut open = self.reopen(cx, relay, lanes)?;
        let first = |(id, _): &(LaneId, _)| (*id, self.lanes[id].end + u64::from(open.count));
        let firsts: Vec<_> = open.lanes.iter().map(first).collect();
        let full = firsts.iter().map(|(id, _)| self.parcel_bytes(cx, &self.lanes[id])).min().unwrap_or(0);
        for letter in letters {
            let start = open.body.len();
            wire::encode_into(&mut open.body, letter);
            if start > 0 && (open.body.len() > full || open.count as usize == BATCH) {
                let mut body = Vec::with_capacity(full + letter.content.size());
                body.extend_from_slice(&open.body[start..]);
                open.body.truncate(start);
                let next = Open { lanes: open.lanes.clone(), body, count: 0 };
                self.close(cx, relay, std::mem::replace(&mut open, next))?;
            }
            open.count += 1;
        }
        for (leg, &(lane, first)) in legs.iter().zip(&firsts) {
            self.filling.insert(lane, firsts[0].0);
            if let Some(order_key) = order_key {
                let last = LastOfKey { lane, number: first + letters.len() as u64 - 1 };
                cx.store.put(order_keys::key(&leg.heading, order_key), &last);
            }
        }
        cx.room.charge(&self.lanes[&firsts[0].0].heading.flow(), open.body.len() as u64);
        self.open.insert(firsts[0].0, open);
        cx.hurry();
        Ok(firsts)
    }

    /// The body to go on with. One that any of these lanes shares with others, or on other terms, is closed.
    fn reopen(&mut self, cx: &mut Context, relay: &mut Relay, lanes: Vec<(LaneId, Terms)>) -> Result<Open> {
        // A value has a parcel to itself, even when two subscriptions of one queue are each sent it.
        let is_value = lanes.iter().any(|(_, terms)| terms.edition.is_some());
        for (id, _) in &lanes {
            match self.filling.get(id).copied().and_then(|first| self.take_open(cx, first)) {
                Some(open) if open.lanes == lanes && !is_value => return Ok(open),
                Some(other) => self.close(cx, relay, other)?,
                None => {}
            }
        }
        Ok(Open { lanes, body: Vec::new(), count: 0 })
    }

    fn take_open(&mut self, cx: &mut Context, first: LaneId) -> Option<Open> {
        let open = self.open.remove(&first)?;
        for (id, _) in &open.lanes {
            self.filling.remove(id);
        }
        cx.room.refund(&self.lanes[&first].heading.flow(), open.body.len() as u64);
        Some(open)
    }

    /// Closes every open parcel, so that the commit which is about to start holds all that was posted.
    pub(crate) fn close_parcels(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while let Some(open) = self.open.keys().next().copied().and_then(|first| self.take_open(cx, first)) {
            self.close(cx, relay, open)?;
        }
        Ok(())
    }

    fn close(&mut self, cx: &mut Context, relay: &mut Relay, open: Open) -> Result<()> {
        let packed = self.pack(cx, &open.body, open.lanes.len() > 1)?;
        for (id, terms) in open.lanes {
            let standing = self.standing(id);
            let lane = self.lanes.get_mut(&id).expect("a lane stays while it is being filled");
            let born = cx.now - terms.age;
            if lane.is_settled() {
                (lane.unanswered, lane.oldest, lane.last_progress) = (0, born, cx.now);
                lane.way = probing::way(cx, lane);
                self.probes.set(id, cx.now + probing::PROBING.first);
            }
            if lane.heading.anywhere {
                self.anywhere.insert(id);
            }
            let numbers = lane.end..lane.end + u64::from(open.count);
            for older in lane.keep(cx, relay, standing, numbers, (terms, born), packed)? {
                if let Holder::Kept(id, first) = older {
                    self.supersede(cx, id, first)?;
                }
            }
        }
        cx.bodies.release(&mut cx.store, packed.body)
    }

    /// Stores a body, in which the caller then has a share. When a parcel for several lanes is rebuilt in each,
    /// they come to share the new body too.
    pub(super) fn pack(&mut self, cx: &mut Context, body: &[u8], shared: bool) -> Result<Packed> {
        let hash = blake3::hash(body).into();
        let packed = match self.last_shared.filter(|last| shared && last.hash == hash) {
            Some(last) if cx.bodies.exists(&cx.store, last.body)? => {
                cx.bodies.share(&mut cx.store, last.body)?;
                last
            }
            _ => Packed { body: cx.bodies.add(&mut cx.store, body), hash, size: body.len(), shared },
        };
        self.last_shared = Some(packed).filter(|_| shared);
        Ok(packed)
    }
}
