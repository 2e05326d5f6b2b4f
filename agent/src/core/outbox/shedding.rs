//! Dropping the oldest publications for a subscriber that would rather lose them than hold its publishers back.
//!
//! The origin lets go of its lowest parcel and raises the lane's floor, which tells the destination not to wait for those
//! numbers. A copy that is already on its way may still arrive.

use std::iter::successors;

use waypost_mcl::{Failure, Priority};
use waypost_routing::Constraints;

use super::{Heading, Outbox};
use crate::core::context::Context;
use crate::core::mailboxes::note_dropped;
use crate::core::parcel::{LaneId, Letter};
use crate::core::relay::Relay;
use crate::core::store::Result;

impl Outbox {
    /// Drops parcels for a heading's queue, at any priority, for as long as they take more than their share of the room.
    pub(crate) fn shed(&mut self, cx: &mut Context, relay: &mut Relay, heading: &Heading) -> Result<()> {
        let (flow, ended) = (heading.flow(), self.ended.len());
        while cx.room.should_shed(&flow)
            && let Some(id) = self.oldest_lane(heading)
            && self.drop_lowest(cx, relay, id)?
            && !cx.is_step_used_up()
        {}
        let dropped =
            self.ended[ended..].iter().filter(|it| matches!(it.result, Err(Failure::Dropped))).count();
        if dropped > 0 {
            note_dropped(cx, &heading.address(), dropped as u64);
        }
        Ok(())
    }

    /// Of the unsettled lanes to a heading's queue, the one with the oldest parcel.
    fn oldest_lane(&self, heading: &Heading) -> Option<LaneId> {
        let Heading { site, mailbox, .. } = heading;
        let lowest = Heading::new(site.clone(), mailbox.clone(), Priority::VeryLow, Constraints::default());
        let latest = self
            .latest
            .range(lowest..)
            .take_while(|(other, _)| (&other.site, &other.mailbox) == (site, mailbox));
        let with_predecessors =
            |id| successors(self.lanes.get(id), |lane| self.lanes.get(&lane.follows.as_ref()?.lane));
        let unsettled = latest.flat_map(|(_, id)| with_predecessors(id)).filter(|lane| !lane.is_settled());
        unsettled.min_by_key(|lane| (lane.oldest, lane.rank)).map(|lane| lane.id)
    }

    /// Returns whether it could. A request may yet get a reply and must have no second outcome, and an outcome is work
    /// that has been done, so a parcel that holds either stays.
    fn drop_lowest(&mut self, cx: &mut Context, relay: &mut Relay, id: LaneId) -> Result<bool> {
        let lane = self.lanes.get_mut(&id).expect("the caller has found it");
        let kept = lane.kept(&cx.store, lane.floor)?;
        let letters = cx.bodies.letters(&cx.store, kept.body)?;
        let must_stay = |letter: &Letter| letter.reply_to.is_some() || letter.outcome.is_some();
        let is_confirmed = kept.end() <= lane.confirmed;
        if !is_confirmed && letters.iter().any(must_stay) {
            return Ok(false);
        }
        for (number, letter) in
            (kept.first..).zip(letters.iter()).filter(|(_, letter)| !letter.is_placeholder())
        {
            let cause =
                lane.void.get(&number).cloned().or((number >= lane.confirmed).then_some(Failure::Dropped));
            self.ended.extend(cause.map(|cause| lane.undone(cx, &kept, letter, cause)));
        }
        lane.let_go(cx, relay, &kept)?;
        if !is_confirmed {
            lane.history.given_up_below = kept.end();
        }
        lane.oldest = kept.born;
        lane.raise_floor(cx, kept.end());
        self.covered.insert(id);
        Ok(true)
    }
}
