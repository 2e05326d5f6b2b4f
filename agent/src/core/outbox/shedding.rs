//! Dropping the oldest parcels for a queue that has used up its share of this site's room.
//!
//! Parcels whose messages have expired always give way. Live ones do so only for a subscriber that would rather lose them
//! than hold its publishers back. The origin lets go of its lowest parcel and raises the lane's floor, which tells the
//! destination not to wait for those numbers. A copy that is already on its way may still arrive.

use waypost_mcl::{Failure, Priority};
use waypost_routing::Constraints;

use super::{Heading, Outbox};
use crate::core::context::Context;
use crate::core::mailboxes::note_dropped;
use crate::core::parcel::{LaneId, Letter};
use crate::core::relay::Relay;
use crate::core::store::Result;

/// Which parcels may be dropped.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shedding {
    Expired,
    Oldest,
}

impl Outbox {
    /// Drops parcels for a heading's queue, at any priority, for as long as they take more than their share of the room.
    pub(crate) fn shed(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        heading: &Heading,
        shedding: Shedding,
    ) -> Result<()> {
        let (flow, ended) = (heading.flow(), self.ended.len());
        while cx.room.should_shed(&flow)
            && self.drop_one(cx, relay, heading, shedding)?
            && !cx.is_step_used_up()
        {}
        let dropped =
            self.ended[ended..].iter().filter(|it| matches!(it.result, Err(Failure::Dropped))).count();
        if dropped > 0 {
            note_dropped(cx, &heading.address(), dropped as u64);
        }
        Ok(())
    }

    /// Drops the oldest parcel that is the lowest of its lane and may go. Returns whether there was one.
    fn drop_one(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        heading: &Heading,
        shedding: Shedding,
    ) -> Result<bool> {
        for id in self.unsettled_lanes(heading) {
            if self.drop_lowest(cx, relay, id, shedding)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The unsettled lanes to a heading's queue, the one with the oldest parcel first.
    fn unsettled_lanes(&self, heading: &Heading) -> Vec<LaneId> {
        let Heading { site, mailbox, .. } = heading;
        let lowest = Heading::new(site.clone(), mailbox.clone(), Priority::VeryLow, Constraints::default());
        let latest = self
            .latest
            .range(lowest..)
            .take_while(|(other, _)| (&other.site, &other.mailbox) == (site, mailbox));

        let mut lanes = Vec::from_iter(
            latest.flat_map(|(_, &id)| self.with_predecessors(id)).filter(|lane| !lane.is_settled()),
        );
        lanes.sort_by_key(|lane| (lane.oldest, lane.rank));
        lanes.into_iter().map(|lane| lane.id).collect()
    }

    /// Drops the lowest parcel of an unsettled lane, if it may go. Returns whether it did.
    pub(super) fn drop_lowest(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        shedding: Shedding,
    ) -> Result<bool> {
        let lane = &self.lanes[&id];
        let kept = lane.kept(&cx.store, lane.floor)?;
        let (is_expired, holds_nothing) =
            (kept.life().is_over(cx.now), lane.blanks.gaps(&kept.letters()).next().is_none());
        // A parcel that a receipt covers is about to be freed, and so is one that has expired without having left.
        let has_its_end =
            kept.end() <= lane.confirmed || (is_expired && !self.may_have_left(cx, relay, id, kept.first));
        if has_its_end || !(is_expired || holds_nothing || shedding == Shedding::Oldest) {
            return Ok(false);
        }
        let letters = cx.bodies.letters(&cx.store, kept.body)?;
        // A request may yet get a reply and must have no second outcome, and an outcome is work that has been done.
        if letters.iter().any(|letter: &Letter| letter.reply_to.is_some() || letter.outcome.is_some()) {
            return Ok(false);
        }
        // A withdrawal that is dropped is sent again, so dropping it helps only if a message waits behind it.
        let is_withdrawal = |letter: &Letter| letter.blank && !letter.is_placeholder();
        if id.epoch == cx.epoch && kept.first >= lane.last_message && letters.iter().any(is_withdrawal) {
            return Ok(false);
        }
        // A temporary queue has not asked to lose its oldest, so only its publications give way.
        let is_temporary = lane.heading.mailbox.as_queue().is_some_and(|queue| queue.is_temporary());
        let is_sent = |letter: &Letter| letter.topic.is_none() && !letter.is_placeholder();
        if is_temporary && !is_expired && letters.iter().any(is_sent) {
            return Ok(false);
        }
        let lane = self.lanes.get_mut(&id).expect("it was just found");
        let unconfirmed = if is_expired { Failure::ExpiredUnconfirmed } else { Failure::Dropped };
        for (number, letter) in
            (kept.first..).zip(letters.iter()).filter(|(_, letter)| !letter.is_placeholder())
        {
            let cause =
                lane.void.get(&number).or((number >= lane.confirmed).then_some(&unconfirmed)).cloned();
            self.ended.extend(cause.map(|cause| lane.undone(cx, &kept, letter, cause)));
        }
        lane.oldest = kept.born;
        lane.give_up(cx, relay, &kept)?;
        self.covered.insert(id);
        Ok(true)
    }
}
