//! Packing letters into parcels. Letters for several lanes are packed once, and each lane labels that one body.

use waypost_mcl::limits::BATCH;
use waypost_mcl::{Content, wire};

use super::lane::Packed;
use super::order_keys::{self, LastOfKey};
use super::{Heading, Outbox, probing};
use crate::core::bodies::BodyId;
use crate::core::compression;
use crate::core::context::Context;
use crate::core::editions::Holder;
use crate::core::parcel::{LaneId, Letter, Mailbox, Span};
use crate::core::post::{Leg, Terms};
use crate::core::relay::Relay;
use crate::core::store::Result;

/// A body that is still being filled. All are closed before a commit starts.
pub(super) struct Open {
    /// At least one. The first is charged for the body as it fills.
    lanes: Vec<(LaneId, Terms)>,
    pub(super) body: Vec<u8>,
    pub(super) count: u32,
    /// The content of its one letter, if that has a large body.
    large: Content,
}

impl Open {
    fn new(lanes: Vec<(LaneId, Terms)>, capacity: usize) -> Self {
        let mut body = Vec::with_capacity(capacity);
        body.push(compression::PLAIN);
        Self { lanes, body, count: 0, large: Content::default() }
    }
}

impl Outbox {
    pub(super) fn filling(&self, lane: LaneId) -> Option<&Open> {
        self.open.get(self.filling.get(&lane)?)
    }

    /// Adds letters to the lane of each leg, and returns where the first is. They leave after the next commit.
    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        legs: &[&Leg],
        letters: &[Letter],
    ) -> Result<Vec<(LaneId, u64)>> {
        let order_key = letters.first().and_then(|letter| letter.order_key.as_deref());
        let (mut lanes, large) = (Vec::new(), letters[0].content.large.is_some());
        for Leg { heading, terms, .. } in legs {
            let heading = &Heading { large: self.takes_large_lane(heading, large), ..heading.clone() };
            let leader = order_key.map(|key| self.leader(cx, heading, key)).transpose()?.flatten();
            let leader = leader.filter(|leader| leader.constraints == heading.constraints).cloned();
            lanes.push((self.lane_for(cx, leader.as_ref().unwrap_or(heading)), terms.clone()));
        }
        let mut open = self.reopen(cx, relay, lanes, large)?;
        let first = |(id, _): &(LaneId, _)| (*id, self.lanes[id].end + u64::from(open.count));
        let firsts: Vec<_> = open.lanes.iter().map(first).collect();
        let is_fast = firsts.iter().all(|(id, _)| self.is_fast(&self.lanes[id]));
        let full =
            if is_fast { cx.settings.limits.fast_parcel_bytes } else { cx.settings.limits.parcel_bytes };
        for letter in letters {
            let start = open.body.len();
            wire::encode_into(&mut open.body, letter);
            if open.count > 0 && (open.body.len() > full || open.count as usize == BATCH) {
                let mut next = Open::new(open.lanes.clone(), full + letter.content.size());
                next.body.extend_from_slice(&open.body[start..]);
                open.body.truncate(start);
                self.close(cx, relay, std::mem::replace(&mut open, next))?;
            }
            open.count += 1;
        }
        for (leg, &(lane, first)) in legs.iter().zip(&firsts) {
            if !letters[0].blank {
                self.lanes.entry(lane).and_modify(|lane| lane.last_message = first);
            }
            // A request may have waited for room, or been redirected or retried, since its site was revoked.
            if cx.roll.is_gone(&leg.heading.site) {
                self.revoked.entry(lane).or_insert(first);
            }
            if let Some(order_key) = order_key {
                let last = LastOfKey { lane, number: first + letters.len() as u64 - 1 };
                cx.store.put(order_keys::key(&leg.heading, order_key), &last);
            }
        }
        cx.hurry();
        if large {
            self.close(cx, relay, Open { large: letters[0].content.clone(), ..open })?;
        } else if legs.iter().any(|leg| leg.terms.edition.is_some()) {
            // Values must be stored in their order, for each supersedes only those that it finds.
            self.close(cx, relay, open)?;
        } else {
            self.filling.extend(firsts.iter().map(|&(lane, _)| (lane, firsts[0].0)));
            cx.charge(&self.lanes[&firsts[0].0].heading.flow(), open.body.len() as u64);
            self.open.insert(firsts[0].0, open);
        }
        Ok(firsts)
    }

    /// Whether a letter goes in the lane for large bodies. A queue's messages share one lane whatever their sizes, so
    /// that they keep their order. But while a store of format 1 has large ones on their way, later ones follow those.
    fn takes_large_lane(&self, heading: &Heading, is_large: bool) -> bool {
        let is_in_use = |large| self.holds_any(&Heading { large, ..heading.clone() });
        match heading.mailbox {
            Mailbox::Replies => is_large,
            Mailbox::Queue(_) => is_in_use(true) && (is_large || !is_in_use(false)),
        }
    }

    /// The body to go on with. One that any of these lanes shares with others, or on other terms, is closed.
    fn reopen(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        lanes: Vec<(LaneId, Terms)>,
        large: bool,
    ) -> Result<Open> {
        // A value has a parcel to itself, even when two subscriptions of one queue are each sent it.
        let alone = large || lanes.iter().any(|(_, terms)| terms.edition.is_some());
        for (id, _) in &lanes {
            match self.filling.get(id).copied().and_then(|first| self.take_open(cx, first)) {
                Some(open) if open.lanes == lanes && !alone => return Ok(open),
                Some(other) => self.close(cx, relay, other)?,
                None => {}
            }
        }
        Ok(Open::new(lanes, 0))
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
        // On a fast way, the time to compress is worth more than the bytes.
        let pays =
            cx.settings.limits.compresses && !open.lanes.iter().all(|(id, _)| self.is_fast(&self.lanes[id]));
        let compressed = pays.then(|| compression::compress(&open.body)).flatten();
        let packed =
            self.pack(cx, compressed.as_ref().unwrap_or(&open.body), &open.large, open.lanes.len() > 1)?;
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
            let span =
                open.large.large.as_ref().map(|it| Span { first: lane.end, parts: it.parts, size: it.size });
            let (kept, superseded) =
                lane.keep(cx, relay, standing, (numbers, span), (terms, born), packed)?;
            self.feeds.add(cx, lane, &kept, kept.first..kept.end())?;
            for older in superseded {
                if let Holder::Kept(id, first) = older {
                    self.supersede(cx, relay, id, first)?;
                }
            }
        }
        cx.bodies.release(&mut cx.store, packed.body)
    }

    /// Stores a body, in which the caller then has a share. When a parcel for several lanes is rebuilt in each,
    /// they come to share the new body too.
    pub(super) fn pack(
        &mut self,
        cx: &mut Context,
        body: &[u8],
        first: &Content,
        shared: bool,
    ) -> Result<Packed> {
        let hash = blake3::hash(body).into();
        let packed = match self.last_shared.filter(|last| shared && last.hash == hash) {
            Some(last) if cx.bodies.exists(&cx.store, last.body)? => {
                cx.bodies.share(&mut cx.store, last.body)?;
                last
            }
            _ => {
                let (size, blob) = (body.len(), first.large.as_deref().map(BodyId::of));
                Packed { body: cx.bodies.add_for(&mut cx.store, body, first)?, hash, size, shared, blob }
            }
        };
        self.last_shared = Some(packed).filter(|_| shared);
        Ok(packed)
    }
}
