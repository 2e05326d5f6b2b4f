//! Drops the oldest parcels for a remote queue whose backlog is taking too much of this site's space.
//!
//! Expired parcels may always be dropped. Live ones are dropped only for a subscriber that would rather lose messages
//! than make its publishers wait. The origin deletes the lowest parcel of a lane and raises the floor, which tells the
//! destination not to wait for those numbers. A copy that has already left may still arrive, and so may the messages of
//! an earlier lane. The lane is then kept until the destination has passed its floor, so that nothing later overtakes those.

use waypost_mcl::{Failure, Priority};

use super::Outbox;
use crate::forward::Forwarder;
use crate::mailboxes::note_dropped;
use crate::model::{Effect, LaneId, LaneKey, Result, StoredMessage};
use crate::state::audit::Step;
use crate::txn::Txn;

/// Which parcels may be dropped.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shedding {
    /// Only those that have expired, or that have no messages left.
    Expired,
    /// Live ones too.
    Oldest,
}

impl Outbox {
    /// Drops parcels for a lane key's queue, oldest first and at any priority, while the quota says that it should.
    pub(crate) fn shed(
        &mut self,
        tx: &mut Txn,
        forwarder: &mut Forwarder,
        lane_key: &LaneKey,
        shedding: Shedding,
    ) -> Result<()> {
        let flow = lane_key.flow();
        let earlier_effects = tx.effects().len();
        while tx.quota.should_shed(&flow) {
            let mut has_dropped = false;
            for id in self.unsettled_lanes(lane_key) {
                has_dropped = has_dropped || self.drop_lowest(tx, forwarder, id, shedding)?;
            }
            if !has_dropped || tx.is_step_used_up() {
                break;
            }
        }
        let is_drop = |it: &&Effect| matches!(it, Effect::Ended(it) if it.result == Err(Failure::Dropped));
        let dropped = tx.effects().range(earlier_effects..).filter(is_drop).count();
        if dropped > 0 {
            note_dropped(tx, &lane_key.address(), dropped as u64);
        }
        Ok(())
    }

    /// The unsettled lanes to a lane key's queue, starting with the one that has the oldest parcel.
    fn unsettled_lanes(&self, LaneKey { site, mailbox, .. }: &LaneKey) -> Vec<LaneId> {
        let from_lowest = self.latest.range(LaneKey::new(site.clone(), mailbox.clone(), Priority::VeryLow)..);
        let latest = from_lowest.take_while(|(key, _)| key.site == *site && key.mailbox == *mailbox);
        let all = latest.flat_map(|(_, &id)| self.with_predecessors(id));
        let mut lanes: Vec<_> = all.filter(|lane| !lane.is_settled()).collect();
        lanes.sort_by_key(|lane| (lane.oldest, lane.rank));
        lanes.into_iter().map(|lane| lane.id).collect()
    }

    /// Drops the lowest parcel of an unsettled lane, if that is allowed. Returns whether it did.
    pub(super) fn drop_lowest(
        &mut self,
        tx: &mut Txn,
        forwarder: &mut Forwarder,
        id: LaneId,
        shedding: Shedding,
    ) -> Result<bool> {
        let has_predecessor = self.lane_state(id).follows.is_some();
        let lane = self.lanes.get_mut(&id).expect("the caller has found the lane");
        let kept = lane.kept(&tx.store, lane.floor)?;
        let is_expired = kept.life().is_over(tx.now);
        let is_empty = lane.messages_in(&kept.message_numbers()) == 0;
        // A confirmed parcel is about to be deleted anyway. So is one that has expired without having left.
        let is_confirmed = kept.end() <= lane.confirmed;
        let ends_anyway = is_confirmed || (is_expired && !lane.may_have_left(tx, forwarder, kept.first));
        if ends_anyway || !(is_expired || is_empty || shedding == Shedding::Oldest) {
            return Ok(false);
        }

        let messages = tx.store.messages_of(kept.body)?;
        let is_last = id.epoch == tx.epoch && kept.first >= lane.last_message;
        let must_stay = |message: &StoredMessage| {
            // A request may yet get a reply, and must not have two outcomes. An outcome is work that has been done.
            let is_call = message.reply_to.is_some() || message.outcome.is_some();
            // A dropped withdrawal is sent again, so dropping it helps only if a message waits behind it.
            let is_withdrawal = message.blank && !message.is_placeholder();
            // Only publications are dropped while they are live. The queue may have space for any other message.
            let is_direct = message.topic.is_none() && !message.is_placeholder();
            is_call || (is_withdrawal && is_last) || (is_direct && !is_expired)
        };
        if messages.iter().any(must_stay) {
            return Ok(false);
        }

        let if_unconfirmed = if is_expired { Failure::ExpiredUnconfirmed } else { Failure::Dropped };
        for (number, message) in (kept.first..).zip(messages.iter()) {
            let cause = lane.skipped.get(&number).or((number >= lane.confirmed).then_some(&if_unconfirmed));
            if let Some(cause) = cause.filter(|_| !message.is_placeholder()) {
                lane.fail(tx, &kept, message, cause.clone());
            } else {
                lane.audit(tx, &kept, message, Step::Delivered);
            }
        }
        lane.oldest = kept.born;
        lane.history.has_unconfirmed_drops |=
            has_predecessor || lane.may_have_left(tx, forwarder, kept.first);
        lane.release(tx, forwarder, &kept)?;
        lane.give_up(&mut tx.store, kept.end());
        self.covered.insert(id);
        Ok(true)
    }
}
