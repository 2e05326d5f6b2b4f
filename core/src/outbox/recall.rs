//! Takes messages back out of the outbox, because they expire, are cancelled or superseded, or are to go elsewhere.
//!
//! A parcel that has never left is rebuilt with placeholders for those messages, which end at once. If a parcel may
//! have left, only its destination can say whether a message entered its mailbox first. The origin then keeps its copy,
//! sends a recall if the message is cancelled, and waits for the receipt.

use tracing::debug;
use waypost_mcl::{Cancelled, Content, Failure, Message, Priority, wire};
use waypost_routing::SiteName;

use super::lane::{KeptParcel, Lane};
use super::{Egress, Outbox};
use crate::forward::Forwarder;
use crate::mesh::Mesh;
use crate::model::{
    Ended, Kind, LaneId, LaneKey, LaneState, Probe, Recall, Result, SendOptions, Slot, Source, StoredMessage,
};
use crate::quota;
use crate::state::audit::{Step, body_hash};
use crate::state::contracts;
use crate::txn::Txn;

/// Messages that have been taken out of one parcel, so that the caller can submit them to another destination.
pub(crate) struct Recalled {
    pub(crate) lane_key: LaneKey,
    /// The parcel's options, with the age that its messages have reached.
    pub(crate) options: SendOptions,
    /// Each message as a client sees it, which includes its id, and as it is stored.
    pub(crate) messages: Vec<(Message, StoredMessage)>,
}

impl Lane {
    fn message(&self, tx: &Txn, kept: &KeptParcel, stored: &StoredMessage) -> Message {
        stored.to_message(&Source::local(&tx.site, self.id.epoch), kept.options.priority)
    }

    /// Whether either end audits the lane's queue.
    pub(super) fn is_audited(&self, tx: &Txn) -> bool {
        self.history.is_audited || tx.audits(&self.key.mailbox)
    }

    /// Writes the audit entry for the end of a message, if the lane is audited.
    pub(super) fn audit(&self, tx: &mut Txn, kept: &KeptParcel, stored: &StoredMessage, step: Step<'_>) {
        if self.is_audited(tx) {
            let hash = kept.superseded_hash.unwrap_or_else(|| body_hash(&stored.content));
            tx.audit_hashed(step, &self.key.address(), &Source::local(&tx.site, self.id.epoch), stored, hash);
        }
    }

    /// Takes a message out of the lane, so that it can be sent elsewhere.
    fn move_out(&self, tx: &mut Txn, kept: &KeptParcel, stored: &StoredMessage) -> (Message, StoredMessage) {
        self.audit(tx, kept, stored, Step::Moved);
        (self.message(tx, kept, stored), stored.clone())
    }

    /// The lowest message that no other site can have a copy of.
    fn first_movable(&self, tx: &Txn, forwarder: &Forwarder) -> Option<u64> {
        if self.key.is_unbound() {
            return (!self.is_settled()).then_some(self.floor);
        }
        let unsent = forwarder.departed(tx, self.id).clamp(self.floor, self.end)..self.end;
        self.non_messages.gaps(&unsent).next().map(|gap| gap.start)
    }

    /// Whether another site may have a copy of the parcel that starts at `first`.
    pub(super) fn may_have_left(&self, tx: &Txn, forwarder: &Forwarder, first: u64) -> bool {
        !self.key.is_unbound() && first < forwarder.departed(tx, self.id)
    }

    /// Ends a message with a failure.
    pub(super) fn fail(&self, tx: &mut Txn, kept: &KeptParcel, stored: &StoredMessage, cause: Failure) {
        // Only this site knows whether it has a newer value. A superseded message leaves no dead letter, so believing a
        // relay's tombstone would let that relay make a message vanish.
        let cause = match cause {
            _ if kept.superseded => Failure::Superseded,
            Failure::Superseded => Failure::Expired,
            cause => cause,
        };
        self.audit(tx, kept, stored, Step::Failed(&cause));
        if !matches!(cause, Failure::Cancelled | Failure::Superseded) {
            contracts::arrived(tx, &kept.options, 1, None);
        }
        let reply_lane = (cause == Failure::TooLarge && stored.outcome.is_some()).then(|| self.key.clone());
        let (version, is_withdrawal) = (stored.retained.map(|retained| retained.version), stored.blank);
        let ended = Ended::new(self.message(tx, kept, stored), self.key.retry(&kept.options), Err(cause));
        tx.end(Ended { reply_lane, version, is_withdrawal, ..ended });
    }

    /// Whether every message of a parcel has been recalled, or had ended before.
    pub(super) fn is_wholly_recalled(&self, kept: &KeptParcel) -> bool {
        self.recalled.gaps(&kept.message_numbers()).all(|rest| self.messages_in(&rest) == 0)
    }

    /// Tells the destination, and the relays on the route, that one message of a parcel is cancelled.
    pub(super) fn send_recall(
        &self,
        out: &mut Egress<'_>,
        kept: &KeptParcel,
        number: u64,
        lane_state: LaneState,
    ) -> Result<()> {
        let whole = self.is_wholly_recalled(kept).then(|| kept.numbers());
        let recall = Kind::Recall(Recall { number, lane_state, whole });
        // A recall works only if it overtakes its message.
        out.send_control(&self.header(out.tx, Priority::VeryHigh, recall), self.key.hop_header())
    }
}

/// Sorts lanes for `QUEUE@any`. Those that are bound to a site come before unbound ones, whose messages are newer.
fn earliest_first<'a>(lanes: impl Iterator<Item = &'a Lane>) -> Vec<(LaneId, LaneKey)> {
    let mut lanes = Vec::from_iter(lanes);
    lanes.sort_by_key(|lane| (lane.key.is_unbound(), lane.rank));
    lanes.into_iter().map(|lane| (lane.id, lane.key.clone())).collect()
}

impl Outbox {
    /// Fails the messages of a parcel whose time to live has ended, unless the parcel may have left.
    pub(crate) fn expire(&mut self, out: &mut Egress<'_>, id: LaneId, first: u64) -> Result<()> {
        if self.lanes[&id].may_have_left(out.tx, out.forwarder, first) {
            // The parcel may be shed from now on, so a sender that waits for space should try again.
            out.tx.quota.freed = true;
            return Ok(());
        }
        self.take_out(out, (id, first), |_, _| true, Some(Failure::Expired)).map(drop)
    }

    /// Deletes the content of a topic value that a newer one has replaced. The forwarder turns its own custody record
    /// into a tombstone, as it would at a relay.
    pub(super) fn supersede(&mut self, out: &mut Egress<'_>, id: LaneId, first: u64) -> Result<()> {
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its parcels");
        let kept = lane.kept(&out.tx.store, first)?;
        debug!("superseding a topic value at its origin");
        let empty = |stored: &StoredMessage| StoredMessage { content: Content::default(), ..stored.clone() };
        let messages = out.tx.store.messages_of(kept.body)?;
        let superseded_hash = messages.first().map(|value| body_hash(&value.content));
        let emptied: Vec<_> = messages.iter().map(empty).collect();
        let body = StoredMessage::write_all(&emptied);
        lane.stop_feeding(out.tx, out.forwarder, &kept)?;
        lane.remove(out.tx, &kept)?;
        let (cost, body) = (quota::cost(body.len() as u64), out.tx.store.add_body(body));
        let options = SendOptions { topic_version: None, ..kept.options };
        let kept = KeptParcel {
            body,
            cost,
            shared: None,
            superseded: true,
            superseded_hash,
            blob: None,
            deadline: None,
            options,
            ..kept
        };
        lane.insert(out.tx, &out.mesh.router, &kept).map(drop)
    }

    /// Cancels a message: at once if its parcel has not left, and otherwise by sending a recall after it.
    pub(crate) fn cancel(&mut self, out: &mut Egress<'_>, id: LaneId, number: u64) -> Result<Cancelled> {
        self.close_parcels(out.tx, out.mesh, out.forwarder)?;
        let Some(lane) = self.lanes.get(&id) else { return Ok(Cancelled::TooLate) };
        if number < lane.confirmed {
            let in_time = lane.skipped.get(&number) == Some(&Failure::Cancelled);
            return Ok(if in_time { Cancelled::Yes } else { Cancelled::TooLate });
        }
        let kept = lane.kept(&out.tx.store, number)?;
        if !lane.may_have_left(out.tx, out.forwarder, kept.first) {
            self.take_out(out, (id, number), |other, _| other == number, Some(Failure::Cancelled))?;
            return Ok(Cancelled::Yes);
        }
        let lane_state = self.lane_state(id);
        let lane = self.lanes.get_mut(&id).expect("the lane was found above");
        lane.recalled.insert(number..number + 1);
        lane.save(&mut out.tx.store);
        debug!("recalling a message that may have left");
        lane.send_recall(out, &kept, number, lane_state)?;
        // Sending stops, but the copy stays. A destination of release 0.1.0 still waits for the parcel, and gets it
        // after the next probe.
        if lane.is_wholly_recalled(&kept) {
            out.forwarder.withdraw(out.tx, &lane.forward_queue(&out.tx.site), Slot::At(kept.first))?;
            lane.stop_feeding(out.tx, out.forwarder, &kept)?;
        }
        Ok(Cancelled::OutcomeUnknown)
    }

    /// Rebuilds the parcel that contains number `at` of a lane, with placeholders for the messages that `is_chosen`
    /// picks. Those messages fail with `cause`, or are returned if there is no cause.
    pub(super) fn take_out(
        &mut self,
        out: &mut Egress<'_>,
        (id, at): (LaneId, u64),
        is_chosen: impl Fn(u64, &StoredMessage) -> bool,
        cause: Option<Failure>,
    ) -> Result<Recalled> {
        let lane_state = self.lane_state(id);
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its parcels");
        let kept = lane.kept(&out.tx.store, at)?;
        let (mut body, mut messages) = (StoredMessage::write_all(&[]), Vec::new());
        for (number, stored) in (kept.first..).zip(out.tx.store.messages_of(kept.body)?.iter()) {
            if !is_chosen(number, stored) || stored.blank {
                wire::encode_into(&mut body, stored);
                continue;
            }
            let is_recalled = lane.recalled.contains(&number);
            match &cause {
                Some(_) if is_recalled => lane.fail(out.tx, &kept, stored, Failure::Cancelled),
                Some(cause) => lane.fail(out.tx, &kept, stored, cause.clone()),
                None => messages.push(lane.move_out(out.tx, &kept, stored)),
            }
            lane.non_messages.insert(number..number + 1);
            wire::encode_into(&mut body, &StoredMessage { blank: true, ..StoredMessage::default() });
        }
        lane.release(out.tx, out.forwarder, &kept)?;
        let packed = self.store_rebuilt(&mut out.tx.store, body, kept.shared.is_some())?;
        let lane = self.lanes.get_mut(&id).expect("the lane was found above");
        // After an expiry only placeholders are left, and the parcel must not expire again.
        let ttl = kept.options.ttl.filter(|_| cause != Some(Failure::Expired));
        let options = SendOptions { ttl, topic_version: None, ..kept.options.clone() };
        lane.add_parcel(out, lane_state, (kept.message_numbers(), kept.span), (options, kept.born), packed)?;
        out.tx.store.release_body(packed.body)?;
        let options = SendOptions { age: out.tx.now.since(kept.born), ..kept.options };
        Ok(Recalled { lane_key: lane.key.clone(), options, messages })
    }

    /// The lanes for `QUEUE@any` with messages that have not left, the earliest first.
    pub(crate) fn movable(&mut self, tx: &Txn, forwarder: &Forwarder) -> Vec<(LaneId, LaneKey)> {
        self.anywhere.retain(|id| self.lanes[id].first_movable(tx, forwarder).is_some());
        earliest_first(self.anywhere.iter().map(|id| &self.lanes[id]))
    }

    /// The [movable](Self::movable) lanes that differ from `lane_key` only in their site, the earliest first.
    pub(crate) fn movable_like(
        &self,
        tx: &Txn,
        forwarder: &Forwarder,
        lane_key: &LaneKey,
    ) -> Vec<(LaneId, LaneKey)> {
        let is_alike =
            |lane: &&Lane| LaneKey { site: lane_key.site.clone(), ..lane.key.clone() } == *lane_key;
        let alike = self.anywhere.iter().map(|id| &self.lanes[id]).filter(is_alike);
        earliest_first(alike.filter(|lane| lane.first_movable(tx, forwarder).is_some()))
    }

    /// How many messages of a lane no other site can have a copy of.
    pub(crate) fn count_movable(&self, tx: &Txn, forwarder: &Forwarder, id: LaneId) -> u64 {
        let lane = &self.lanes[&id];
        lane.first_movable(tx, forwarder).map_or(0, |first| lane.messages_in(&(first..lane.end)))
    }

    /// Takes the messages out of the lowest unsent parcel of a [movable](Self::movable) lane, if it has one.
    pub(crate) fn unbind(&mut self, out: &mut Egress<'_>, id: LaneId) -> Result<Option<Recalled>> {
        self.close_parcels(out.tx, out.mesh, out.forwarder)?;
        let Some(lane) = self.lanes.get(&id) else { return Ok(None) };
        match lane.first_movable(out.tx, out.forwarder) {
            Some(_) if lane.key.is_unbound() => self.take_lowest(out, id).map(Some),
            Some(first) => self.take_out(out, (id, first), |number, _| number >= first, None).map(Some),
            None => Ok(None),
        }
    }

    /// Takes the lowest parcel out of the earliest unsettled lane to `site`, if there is one, so that an operator can
    /// redirect its messages. The parcel may already have left.
    pub(crate) fn take_for_redirect(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
        site: &SiteName,
    ) -> Result<Option<Recalled>> {
        self.close_parcels(tx, mesh, forwarder)?;
        let unsettled = self.by_site.get(site).map(|id| &self.lanes[id]).filter(|lane| !lane.is_settled());
        let earliest = unsettled.min_by_key(|lane| lane.rank).map(|lane| lane.id);
        earliest.map(|id| self.take_lowest(&mut Egress { tx, mesh, forwarder }, id)).transpose()
    }

    /// Starts to delete a lane that has only placeholders, if its destination is not on the map. That is what remains of the
    /// messages for a mistyped site once they are cancelled or have expired, and no receipt would ever end it. Returns whether
    /// the lane is such a one.
    pub(super) fn abandon_if_unwanted(&mut self, out: &mut Egress<'_>, id: LaneId) -> Result<bool> {
        let is_unwanted = |lane: &Lane, out: &Egress<'_>| {
            let has_only_placeholders = !lane.is_settled() && lane.messages_in(&(lane.floor..lane.end)) == 0;
            let is_for_unknown_site = !lane.key.is_unbound() && !out.mesh.router.knows(&lane.key.site);
            has_only_placeholders && is_for_unknown_site
        };
        // A placeholder may be the last of an order key, and so keep later messages behind those of an earlier lane.
        let follows_unsettled = || self.with_predecessors(id).skip(1).any(|earlier| !earlier.is_finished());
        if !is_unwanted(&self.lanes[&id], out) || follows_unsettled() {
            return Ok(false);
        }
        // An open parcel may add a message to the lane.
        self.close_parcels(out.tx, out.mesh, out.forwarder)?;
        if !is_unwanted(&self.lanes[&id], out) {
            return Ok(false);
        }
        // The timer brings the next parcel's turn, unless this is the last and the lane is forgotten.
        self.probes.set(id, out.tx.now);
        self.take_lowest(out, id).map(|_| true)
    }

    /// Deletes a lane's lowest parcel, and returns those of its messages that have neither ended nor been confirmed.
    fn take_lowest(&mut self, out: &mut Egress<'_>, id: LaneId) -> Result<Recalled> {
        let lane = self.lanes.get_mut(&id).expect("the caller has found the lane");
        let kept = lane.kept(&out.tx.store, lane.floor)?;
        let mut messages = Vec::new();
        for (number, stored) in (kept.first..).zip(out.tx.store.messages_of(kept.body)?.iter()) {
            let is_unwanted = kept.superseded || lane.recalled.contains(&number);
            match lane.skipped.get(&number).cloned() {
                _ if stored.blank => {}
                Some(cause) => lane.fail(out.tx, &kept, stored, cause),
                None if number < lane.confirmed => lane.audit(out.tx, &kept, stored, Step::Delivered),
                None if is_unwanted => lane.fail(out.tx, &kept, stored, Failure::Cancelled),
                None => messages.push(lane.move_out(out.tx, &kept, stored)),
            }
        }
        lane.release(out.tx, out.forwarder, &kept)?;
        // The lane ends with its last parcel, whatever copies are on their way.
        lane.history.has_unconfirmed_drops = false;
        lane.give_up(&mut out.tx.store, kept.end());
        lane.refund_caller(&mut out.tx.quota);
        lane.release_stranded(out)?;
        let lane_key = lane.key.clone();
        if lane.is_settled() {
            if !lane_key.is_unbound() {
                // Relays may store copies that will never get anywhere. This probe tells them to delete those.
                let probe = Probe { forgotten: true, abandoned: true, ..Probe::of_floor(lane.end) };
                let header = lane_key.header(&out.tx.site, id, Kind::Probe(probe));
                out.forwarder.withdraw(out.tx, &lane.forward_queue(&out.tx.site), Slot::Probe)?;
                out.send_control(&header, lane_key.hop_header())?;
            }
            self.forget(id);
        }
        let options = SendOptions { age: out.tx.now.since(kept.born), ..kept.options };
        Ok(Recalled { lane_key, options, messages })
    }
}
