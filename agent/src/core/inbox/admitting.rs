//! Which parcels a destination takes. What it refuses waits at the last hop, until it would be taken.

use waypost_mcl::Priority;

use super::Inbox;
use super::lane::Lane;
use super::parts::{self, Fit};
use crate::core::context::Context;
use crate::core::mailboxes::Mailboxes;
use crate::core::parcel::{Label, Mailbox, Messages, Recall, Span};
use crate::core::room::Claim;
use crate::core::store::Result;

impl Inbox {
    /// Whether there is room for a parcel. A duplicate needs none, and the lowest number of a lane may use
    /// the reserve: what fills the room may be waiting for it.
    pub(crate) fn admits(
        &self,
        cx: &Context,
        mailboxes: &Mailboxes,
        label: &Label,
        run: &Messages,
        is_tombstone: bool,
    ) -> Result<bool> {
        let (mut lane, origin) = (Lane::load(&cx.store, label, run.standing)?, &label.from);
        // Its ranges are one row, which is written again for every parcel.
        let frays_it = lane.ranges() >= cx.settings.limits.lane_ranges && !lane.is_continued_by(run.first);
        if lane.wanted.contains(&run.first) {
            return Ok(is_tombstone || !(cx.room.is_disk_full() || frays_it));
        }
        let numbers = run.span.map_or(run.numbers(), Span::numbers);
        let is_duplicate = lane.is_duplicate(&numbers);
        if is_duplicate && (run.span.is_some() || lane.entered_of(&numbers).is_none()) {
            return Ok(true);
        }
        if frays_it || (lane.held.is_empty() && !cx.room.has_lane_for(origin)) {
            return Ok(false);
        }
        let flow = cx.local(lane.mailbox.clone());
        let is_lowest = lane.lowest_held().is_none_or(|lowest| run.first < lowest);
        let is_within = cx.admits(&flow, Priority::Normal);
        let can_enter = run.first <= lane.next.max(lane.let_go()) && !lane.awaits_predecessor(&cx.store)?;
        let claim = Claim::of(is_lowest, can_enter);
        let has_a_row = || is_within || cx.room.lends_to(origin, claim);
        if is_tombstone {
            return Ok(has_a_row());
        }
        // A site that is being drained only finishes what it has begun.
        if cx.router.is_draining() && lane.mailbox != Mailbox::Replies && lane.held.is_empty() {
            return Ok(is_duplicate);
        }
        Ok(match run.span.map(|span| parts::fit(cx, mailboxes, &lane, span)) {
            Some(Fit::Now) => true,
            Some(Fit::Later) => false,
            Some(Fit::Never | Fit::NotAllowed) => has_a_row(),
            None => {
                (is_within || cx.lends(label, &flow, claim))
                    && (is_lowest || mailboxes.would_take(cx, &lane.mailbox, lane.messages_held(), lane.cost))
            }
        })
    }

    /// A recall takes no room, but may add a range until its message comes.
    pub(crate) fn admits_recall(&self, cx: &Context, label: &Label, recall: &Recall) -> Result<bool> {
        let lane = Lane::load(&cx.store, label, recall.standing)?;
        let ahead = lane.void.overlapping(lane.next..u64::MAX).count();
        Ok(ahead < cx.settings.limits.lane_ranges || recall.number <= lane.next)
    }
}
