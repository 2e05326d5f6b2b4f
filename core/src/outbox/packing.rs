//! Packs messages into parcels.
//!
//! Messages that are submitted between two commits share a parcel body, which is closed when it is full or the commit
//! starts. Messages for several lanes are packed and encrypted once, and each lane has its own header for that one body.

use std::sync::Arc;
use std::time::Duration;

use waypost_mcl::limits::BATCH;
use waypost_mcl::{Content, wire};

use super::counts::Amount;
use super::lane::Packed;
use super::order_keys::{self, LastOfKey};
use super::{Egress, Outbox, PROBING, probing};
use crate::forward::Forwarder;
use crate::mesh::Mesh;
use crate::model::{
    BodyId, LaneId, LaneKey, Mailbox, Result, SendOptions, Span, StoredMessage, Target, compression,
};
use crate::quota::Quota;
use crate::state::BodyOwner;
use crate::store::Store;
use crate::txn::Txn;

/// The lanes that one body is for, each with the options for its parcel. There is at least one.
type BodyLanes = Vec<(LaneId, SendOptions)>;

/// A parcel body that is still being filled. Its first lane is charged for it meanwhile.
pub(super) struct OpenBody {
    lanes: BodyLanes,
    pub(super) body: Vec<u8>,
    /// How many messages are in `body`.
    pub(super) count: u32,
    /// The content of the only message if that is large, and otherwise empty.
    content: Content,
    amount: Amount,
    /// Whether the body will be compressed. All its messages are then from one sender, or the size of a parcel would let
    /// one sender guess at the messages of another.
    compresses: bool,
    /// The token or remote client that has sent the last message.
    sender: Option<Arc<str>>,
}

impl OpenBody {
    fn new(lanes: BodyLanes, capacity: usize, compresses: bool) -> Self {
        let mut body = Vec::with_capacity(capacity);
        body.push(compression::PLAIN);
        let (content, amount) = Default::default();
        Self { lanes, body, count: 0, content, amount, compresses, sender: None }
    }
}

impl Outbox {
    pub(super) fn open_body(&self, lane: LaneId) -> Option<&OpenBody> {
        self.open.get(self.filling.get(&lane)?)
    }

    /// Adds messages to the lane of each target, and returns each lane with the number that the first message has in
    /// it. The messages leave after the next commit.
    pub(crate) fn add(
        &mut self,
        out: &mut Egress<'_>,
        targets: &[&Target],
        messages: &[StoredMessage],
    ) -> Result<Vec<(LaneId, u64)>> {
        let StoredMessage { order_key, content, .. } = &messages[0];
        let is_large = content.large.is_some();
        let mut lanes = Vec::new();
        for Target { lane_key, options, .. } in targets {
            // The destination may announce a rollback.
            out.mesh.want_site(out.tx.now, &lane_key.site);
            let own = LaneKey { large: self.takes_large_lane(lane_key, is_large), ..lane_key.clone() };
            let leader = order_key.as_ref().map_or(Ok(None), |key| self.leader(&out.tx.store, &own, key))?;
            let leader = leader.filter(|leader| leader.constraints == own.constraints).cloned();
            lanes.push((self.lane_for(out.tx, &leader.unwrap_or(own)), options.clone()));
        }
        // A topic value has a parcel to itself, even when two subscriptions of one queue are each sent it. Values must
        // also be stored in order, because each supersedes only those that are stored before it.
        let goes_alone = is_large || lanes.iter().any(|(_, options)| options.topic_version.is_some());
        let mut open = self.reopen(out, lanes, goes_alone)?;
        let first = |(id, _): &(LaneId, _)| (*id, self.lanes[id].end + u64::from(open.count));
        let firsts: Vec<_> = open.lanes.iter().map(first).collect();
        let limits = &out.tx.settings.limits;
        let full = if self.are_fast(&open.lanes) { limits.fast_parcel_bytes } else { limits.parcel_bytes };
        for message in messages {
            let start = open.body.len();
            wire::encode_into(&mut open.body, message);
            let is_new_sender = open.compresses && open.sender != message.sender;
            if open.count > 0 && (open.body.len() > full || open.count as usize == BATCH || is_new_sender) {
                // The message does not belong in this body, so its bytes move to a new one.
                let mut next =
                    OpenBody::new(open.lanes.clone(), full + message.content.size(), open.compresses);
                next.body.extend_from_slice(&open.body[start..]);
                open.body.truncate(start);
                self.close(out, std::mem::replace(&mut open, next))?;
            }
            if open.compresses {
                open.sender.clone_from(&message.sender);
            }
            open.count += 1;
            open.amount.add(message);
        }
        for (target, &(lane, first)) in targets.iter().zip(&firsts) {
            if !messages[0].blank {
                self.lanes.entry(lane).and_modify(|lane| lane.last_message = first);
            }
            // A request may have waited for space, or been redirected or retried, since its site was revoked.
            if out.mesh.membership.is_gone(&target.lane_key.site) {
                self.revoked.entry(lane).or_insert(first);
            }
            if let Some(order_key) = order_key {
                let last = LastOfKey { lane, number: first + messages.len() as u64 - 1 };
                out.tx.store.put(order_keys::key(&out.tx.store, &target.lane_key, order_key)?, &last);
            }
        }
        out.tx.request_commit();
        if is_large {
            self.close(out, OpenBody { content: content.clone(), ..open })?;
        } else if goes_alone {
            self.close(out, open)?;
        } else {
            let first_lane = firsts[0].0;
            self.filling.extend(firsts.iter().map(|&(lane, _)| (lane, first_lane)));
            self.lanes[&first_lane].charge(&mut out.tx.quota, &out.mesh.router, open.body.len() as u64);
            self.open.insert(first_lane, open);
        }
        Ok(firsts)
    }

    fn are_fast(&self, lanes: &BodyLanes) -> bool {
        lanes.iter().all(|&(id, _)| self.is_fast(id))
    }

    /// Whether a message goes in the separate lane for large bodies.
    ///
    /// Large replies do, so that small ones need not wait for them. A queue's messages share one lane whatever their
    /// sizes, to keep their order. But store format 1 gave queues a large lane too, and while such a lane is in use,
    /// later messages must follow it.
    fn takes_large_lane(&self, lane_key: &LaneKey, is_large: bool) -> bool {
        let is_in_use = |large| self.is_in_use(&LaneKey { large, ..lane_key.clone() });
        match lane_key.mailbox {
            Mailbox::Replies => is_large,
            Mailbox::Queue(_) => is_in_use(true) && (is_large || !is_in_use(false)),
        }
    }

    /// Returns the open body for exactly these lanes and options, or a new body. Any other open body of one of the
    /// lanes is closed.
    fn reopen(&mut self, out: &mut Egress<'_>, lanes: BodyLanes, needs_new: bool) -> Result<OpenBody> {
        for (id, _) in &lanes {
            match self.filling.get(id).copied().and_then(|first| self.take_open(&mut out.tx.quota, first)) {
                Some(open) if open.lanes == lanes && !needs_new => return Ok(open),
                Some(other) => self.close(out, other)?,
                None => {}
            }
        }
        // On a fast route, compressing takes longer than sending the bytes that it saves.
        let compresses = out.tx.settings.limits.compresses && !self.are_fast(&lanes);
        Ok(OpenBody::new(lanes, 0, compresses))
    }

    /// Takes the open body that is listed under lane `first`, and refunds what that lane was charged for it.
    fn take_open(&mut self, quota: &mut Quota, first: LaneId) -> Option<OpenBody> {
        let open = self.open.remove(&first)?;
        for (id, _) in &open.lanes {
            self.filling.remove(id);
        }
        quota.refund(&self.lanes[&first].key.flow(), open.body.len() as u64);
        Some(open)
    }

    /// Closes every open body, so that the next commit contains every message that has been submitted.
    pub(crate) fn close_parcels(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
    ) -> Result<()> {
        while let Some(&first) = self.open.keys().next() {
            let open = self.take_open(&mut tx.quota, first).expect("the lane has an open body");
            self.close(&mut Egress { tx, mesh, forwarder }, open)?;
        }
        Ok(())
    }

    /// Stores a body, and adds a parcel for it to each of its lanes.
    fn close(&mut self, out: &mut Egress<'_>, open: OpenBody) -> Result<()> {
        let (plain, body) = (open.body.len(), compression::pack(open.body, open.compresses));
        let amount = open.amount.compressed(plain, body.len());
        let packed = store_body(&mut out.tx.store, body, &open.content, open.lanes.len() > 1)?;
        let now = out.tx.now;
        for (id, options) in open.lanes {
            let lane_state = self.lane_state(id);
            let lane = self.lanes.get_mut(&id).expect("a lane with an open body is not forgotten");
            // A message for `QUEUE@any` that has no site yet is counted when it gets one.
            if out.mesh.router.knows(&lane.key.site) || (!lane.key.is_unbound() && self.counts.has_room()) {
                self.counts.add(&lane.key, amount, open.content.large.as_ref().map(|large| large.size));
            }
            let born = now - options.age;
            if lane.is_settled() {
                (lane.unanswered, lane.oldest, lane.last_progress) = (0, born, now);
                lane.live_route = probing::live_route(now, out.mesh, lane);
                // The lane's probe is what asks for a key.
                let pause = if out.mesh.lacks_key(&lane.key.site) { Duration::ZERO } else { PROBING.first };
                self.probes.set(id, now + pause);
            }
            if lane.key.anywhere {
                self.anywhere.insert(id);
            }
            let first = lane.end;
            let numbers = first..first + u64::from(open.count);
            let span = open.content.large.as_ref().map(|it| Span { first, parts: it.parts, size: it.size });
            let (kept, older) = lane.add_parcel(out, lane_state, (numbers, span), (options, born), packed)?;
            self.feeds.add(&mut out.tx.store, lane, &kept, kept.numbers())?;
            for holder in older {
                if let BodyOwner::KeptParcel(id, first) = holder {
                    self.supersede(out, id, first)?;
                }
            }
        }
        out.tx.store.release_body(packed.body)
    }

    /// Stores a body that has been rebuilt without some of its messages. The caller becomes an owner, and must release it.
    ///
    /// A `shared` body that equals the last one is not stored twice. So when a parcel for several lanes is rebuilt in
    /// each of them, they share the new body too.
    pub(super) fn store_rebuilt(&mut self, store: &mut Store, body: Vec<u8>, shared: bool) -> Result<Packed> {
        let hash = blake3::hash(&body);
        if let Some((_, last)) = self.last_rebuilt.filter(|(last, _)| shared && *last == hash)
            && store.has_body(last.body)?
        {
            return store.share_body(last.body).map(|()| last);
        }
        let packed = store_body(store, body, &Content::default(), shared)?;
        self.last_rebuilt = shared.then_some((hash, packed));
        Ok(packed)
    }
}

/// Encrypts and stores a body whose first message has the content `first`. The caller becomes an owner, and must release
/// it.
fn store_body(store: &mut Store, body: Vec<u8>, first: &Content, shared: bool) -> Result<Packed> {
    let own = store.encryption.encrypt(body);
    let (hash, size, body) = (own.hash(), own.0.len(), store.add_parcel_body(own.0));
    store.attach_large(body, first)?;
    Ok(Packed { body, hash, size, shared, blob: first.large.as_deref().map(BodyId::of) })
}
