//! Releases the parcels that need not travel any further, and reports stranded parcels to their origins.
//!
//! A parcel may be cancelled, or reach its destination by a stick or another path, while this site waits for a link
//! that never returns. So a relay that has no link for a queue tells the parcels' origin, which answers once it has
//! released its own copies (`outbox/settled.rs`). Releasing a relayed copy too soon would only cost time, since the
//! origin keeps its own until it has the destination's receipt. A long backlog is released over several steps.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use waypost_mcl::{Backoff, Priority};
use waypost_routing::{SiteName, Time};

use super::Forwarder;
use super::queue::ForwardQueueKey;
use crate::mesh::{Membership, Mesh};
use crate::model::{
    ForwardQueueId, HopHeader, Kind, LaneId, LaneKey, Mailbox, ParcelHeader, Probe, Receipt,
    ReceiptExtension, Result, Slot, Stranded, Transfer,
};
use crate::time::Deadlines;
use crate::txn::Txn;

/// The delays before each report of a queue that has no link. The origin remembers a report, so the repeats matter only
/// if one is lost.
const REPORTING: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(3600) };

#[derive(Default)]
pub(super) struct Releasing {
    /// When to report each queue that has no link.
    pub(super) reports: Deadlines<ForwardQueueId>,
    /// The number of notices to origins in this epoch, which gives each its serial number.
    notices_sent: u64,
    /// The numbers that are left to release in a later step.
    unfinished: VecDeque<(ForwardQueueId, Range<u64>)>,
    /// The queues for revoked sites, which are to be emptied.
    abandoned: BTreeSet<ForwardQueueId>,
}

impl Forwarder {
    /// When [`advance`](Self::advance) next has work, provided that the next commit has space for it.
    pub(crate) fn next_report(&self) -> Option<Time> {
        let Releasing { reports, unfinished, abandoned, .. } = &self.releasing;
        if unfinished.is_empty() && abandoned.is_empty() { reports.next() } else { Some(Time::ZERO) }
    }

    /// Continues to release parcels, and sends the reports that are due.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Result<()> {
        while !tx.should_pause()
            && let Some(id) = self.releasing.abandoned.pop_first()
        {
            self.release_with_probe(tx, id, u64::MAX)?;
        }
        while !tx.should_pause()
            && let Some((id, numbers)) = self.releasing.unfinished.pop_front()
        {
            self.release(tx, id, numbers)?;
        }
        while !tx.should_pause()
            && let Some(id) = self.releasing.reports.pop_due(tx.now)
        {
            self.report_stranded(tx, mesh, id)?;
        }
        Ok(())
    }

    /// Arranges for a queue that has no link to be reported to its origin, or emptied if its destination is revoked.
    pub(super) fn check_stranded(&mut self, tx: &Txn, membership: &Membership, id: ForwardQueueId) {
        let queue = self.queues.get_mut(&id).expect("only a queue that exists is checked");
        let ForwardQueueKey { from, to, recalls, .. } = &queue.row.key;
        // This site's own messages stay, for `waypost outbox redirect`.
        let has_own_messages = *from == tx.site && queue.parcels > 0 && !recalls;
        if queue.hop.link.is_none() && !has_own_messages && membership.is_gone(to) {
            self.releasing.abandoned.insert(id);
        } else if queue.hop.link.is_some() || queue.parcels == 0 || *from == tx.site || *to == tx.site {
            queue.reports = 0;
            self.releasing.reports.clear(&id);
        } else if !self.releasing.reports.contains(&id) {
            self.releasing.reports.set(id, tx.now + REPORTING.after(queue.reports));
        }
    }

    /// Tells a queue's origin that its parcels are stranded here.
    fn report_stranded(&mut self, tx: &mut Txn, mesh: &mut Mesh, id: ForwardQueueId) -> Result<()> {
        let queue = self.queues.get_mut(&id).expect("a queue's timer is removed with it");
        let Some(lowest) = queue.lowest(&tx.store)? else { return Ok(()) };
        queue.reports += 1;
        let stranded = Some(Stranded { to: queue.row.key.to.clone(), lowest });
        let (key, mailbox) = (queue.row.key.clone(), queue.row.mailbox.clone());
        self.check_stranded(tx, &mesh.membership, id);
        let extension = ReceiptExtension { stranded, ..ReceiptExtension::default() };
        self.notify_origin(tx, mesh, (&key.from, key.lane, &mailbox), extension)
    }

    /// Sends a relay's notice to the origin of a lane. The notice is a receipt that confirms nothing, because every version
    /// of waypost forwards receipts.
    pub(super) fn notify_origin(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        (origin, lane, mailbox): (&SiteName, LaneId, &Mailbox),
        extension: ReceiptExtension,
    ) -> Result<()> {
        self.releasing.notices_sent += 1;
        let receipt = Receipt { extension, ..Receipt::empty(tx.epoch, self.releasing.notices_sent) };
        let to_origin = LaneKey::new(origin.clone(), mailbox.clone(), Priority::default());
        self.send_control(
            tx,
            mesh,
            &to_origin.header(&tx.site, lane, Kind::Receipt(receipt)),
            HopHeader::default(),
        )
    }

    /// Handles an origin's answer to a report: it has released every number below its floor, in the lane of `header`.
    ///
    /// If the origin has forgotten the lane, its messages stay here, since they may be the only copies. Its probes and
    /// recalls stay only with them.
    pub(crate) fn apply_release(
        &mut self,
        tx: &mut Txn,
        header: &ParcelHeader,
        answer: &Probe,
    ) -> Result<()> {
        let has_messages =
            self.message_queues_of(header.lane, &header.from).iter().any(|id| self.queues[id].row.cost > 0);
        let floor = if answer.forgotten && !has_messages { u64::MAX } else { answer.lane_state.floor };
        for id in self.queues_of(header.lane, &header.from) {
            self.releasing.reports.clear(&id);
            let queue = self.queue_mut(id);
            queue.reports = 0;
            if queue.row.probe_end.is_some_and(|end| (1..=floor).contains(&end)) {
                self.end_custody(tx, Transfer { queue: id, slot: Slot::Probe })?;
            }
            self.release(tx, id, 0..floor)?;
        }
        Ok(())
    }

    /// Releases all of this site's own parcels for `site`, whose messages have been redirected.
    ///
    /// The outbox withdraws those that it knows of, but a salvage may have left records whose lane has lost its copy.
    pub(crate) fn release_own_to(&mut self, tx: &Txn, site: &SiteName) {
        let is_own = |key: &ForwardQueueKey| key.from == tx.site && key.to == *site && !key.recalls;
        let queues = self.queues.iter().filter(|(_, queue)| is_own(&queue.row.key));
        self.releasing.unfinished.extend(queues.map(|(&id, _)| (id, 0..u64::MAX)));
    }

    /// Releases a queue's probe, and its parcels below `end`.
    pub(super) fn release_with_probe(&mut self, tx: &mut Txn, id: ForwardQueueId, end: u64) -> Result<()> {
        self.end_custody(tx, Transfer { queue: id, slot: Slot::Probe })?;
        self.release(tx, id, 0..end)
    }

    /// Releases a queue's parcels in a range of numbers: now, as far as the step allows, and the rest in later steps.
    pub(super) fn release(&mut self, tx: &mut Txn, id: ForwardQueueId, mut range: Range<u64>) -> Result<()> {
        while let Some(queue) = self.queues.get(&id)
            && let Some((number, _)) = queue.first_in(&tx.store, &range)?
        {
            self.end_custody(tx, Transfer { queue: id, slot: Slot::At(number) })?;
            range.start = number + 1;
            if tx.should_pause() {
                self.releasing.unfinished.push_front((id, range));
                break;
            }
        }
        self.review(id);
        Ok(())
    }
}
