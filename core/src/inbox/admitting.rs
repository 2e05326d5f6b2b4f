//! Decides which parcels the destination accepts. `peers` asks before it delivers one to the inbox.
//!
//! A refused parcel is not lost. It waits at the previous hop until the destination would accept it.

use waypost_mcl::Priority;

use super::Inbox;
use super::lane::Lane;
use super::parts::{self, Fit};
use crate::mailboxes::Mailboxes;
use crate::mesh::Mesh;
use crate::model::{MessageRun, ParcelHeader, Recall, Result, Span};
use crate::quota::Claim;
use crate::txn::Txn;

impl Inbox {
    /// Whether there is space for a parcel. A duplicate needs none. The lowest parcel of a lane may use the reserve,
    /// because the parcels that fill the space may be waiting for it.
    pub(crate) fn admits(
        &self,
        tx: &Txn,
        mesh: &Mesh,
        mailboxes: &Mailboxes,
        header: &ParcelHeader,
        run: &MessageRun,
        is_tombstone: bool,
    ) -> Result<bool> {
        let mut lane = Lane::load(&tx.store, header, run.lane_state)?;
        // A lane's ranges are all in one row, which is rewritten for every parcel, so their number is limited.
        let exceeds_ranges = !lane.has_spare_range(tx) && !lane.is_continued_by(run.first);
        if lane.missing.contains(&run.first) {
            // The space for this large message was reserved when its first parcel came.
            return Ok(is_tombstone || !(tx.quota.is_disk_full() || exceeds_ranges));
        }
        let numbers = run.span.map_or(run.numbers(), Span::numbers);
        let is_duplicate = lane.is_duplicate(&numbers);
        if is_duplicate && (run.span.is_some() || lane.partly_entered(&numbers).is_none()) {
            return Ok(true);
        }
        if exceeds_ranges || (lane.held.is_empty() && !tx.quota.has_lane_for(&header.from)) {
            return Ok(false);
        }

        let is_lowest = lane.is_below_held(run.first);
        let is_within_quota = tx.quota.admits_local(&lane.mailbox, Priority::Normal);
        let can_enter = run.first <= lane.next_expected() && !lane.awaits_predecessor(&tx.store)?;
        let claim = Claim::of(is_lowest, can_enter);
        let has_space_for_row = || is_within_quota || tx.quota.lends_to(&header.from, claim);
        if is_tombstone {
            return Ok(has_space_for_row());
        }
        // A site that is being drained accepts only replies, orders, and parcels for the lanes that it has to finish.
        let is_work = lane.mailbox.as_queue().is_some_and(|queue| !queue.is_for_admins());
        if mesh.router.is_draining() && is_work && lane.held.is_empty() {
            return Ok(is_duplicate);
        }
        Ok(match run.span.map(|span| parts::fit(tx, mesh, mailboxes, &lane, span)).transpose()? {
            Some(Fit::Now) => true,
            Some(Fit::Later) => false,
            // The message is accepted only to be skipped, so that its origin hears of the failure.
            Some(Fit::Never | Fit::NotAllowed) => has_space_for_row(),
            None => {
                (is_within_quota || tx.quota.admits_on_loan(header, claim, true))
                    && (is_lowest || mailboxes.would_take(tx, &lane.mailbox, lane.messages_held(), lane.cost))
            }
        })
    }

    /// Whether a recall is accepted. It takes no space, but may add a range to its lane's row until its message comes.
    pub(crate) fn admits_recall(&self, tx: &Txn, header: &ParcelHeader, recall: &Recall) -> Result<bool> {
        let lane = Lane::load(&tx.store, header, recall.lane_state)?;
        let ranges_ahead = lane.skipped.overlapping(lane.next..u64::MAX).count();
        Ok(ranges_ahead < tx.settings.limits.lane_ranges || recall.number <= lane.next)
    }
}
