//! Schedules the frames that cross a link in pieces.
//!
//! A split frame takes the place of its queues in the link's schedule, and sends one piece in each turn. So a single
//! scheduler orders both pieces and whole parcels, and a lane is still sent lowest number first. `links/pieces.rs` cuts
//! the pieces.

use waypost_mcl::Priority;
use waypost_routing::Time;

use super::{Contender, Forwarder};
use crate::links::{Links, SplitId};
use crate::model::{ForwardQueueId, Transfer};
use crate::txn::Txn;

/// How a split frame is scheduled.
pub(super) struct SplitFrame {
    priority: Priority,
    born: Time,
    /// The contenders that stay out of the schedule until the frame has ended, in the order in which they left it.
    waiting: Vec<Contender>,
}

impl Forwarder {
    pub(super) fn begin_split(&mut self, split: SplitId, priority: Priority, born: Time) {
        self.splits.insert(split, SplitFrame { priority, born, waiting: Vec::new() });
        self.schedule_split(split);
    }

    pub(super) fn schedule_split(&mut self, split: SplitId) {
        if let Some(&SplitFrame { priority, born, .. }) = self.splits.get(&split) {
            self.schedule(split.0).join(Contender::Split(split), priority, born);
        }
    }

    /// Keeps a contender out of the schedule until a split frame has ended. The frame inherits a higher `priority`.
    pub(super) fn wait_for(&mut self, split: SplitId, contender: Contender, priority: Priority) {
        let frame = self.splits.get_mut(&split).expect("the forwarder knows every split frame of parcels");
        frame.priority = frame.priority.max(priority);
        if !frame.waiting.contains(&contender) {
            frame.waiting.push(contender);
        }
        self.schedule_split(split);
    }

    /// Uses a turn on a link to send the next piece of a frame.
    pub(super) fn send_piece(&mut self, tx: &mut Txn, links: &mut Links, split: SplitId) {
        // The receiver can do nothing with an unfinished frame, so only the last piece has to wait for the commit.
        if links.completed_by_next_piece(split).iter().any(|transfer| self.needs_commit(tx, transfer)) {
            self.uncommitted.push(split);
            return tx.request_commit();
        }
        let Some(transfers) = links.send_piece(tx, split) else { return self.schedule_split(split) };
        // The queues whose parcels were in this frame rejoin the schedule behind the others that waited for it.
        let served: Vec<_> = transfers.iter().map(|transfer| transfer.queue).collect();
        self.end_split(split, &served);
        served.into_iter().for_each(|id| self.schedule_queue(id));
    }

    /// Forgets a frame that has been sent or cut off, and schedules all that waited for it but the queues in `except`.
    pub(super) fn end_split(&mut self, split: SplitId, except: &[ForwardQueueId]) {
        let Some(SplitFrame { born, waiting, .. }) = self.splits.remove(&split) else { return };
        self.schedule(split.0).leave(&Contender::Split(split));
        for contender in waiting {
            match contender {
                Contender::Queue(id) if except.contains(&id) || !self.queues.contains_key(&id) => {}
                Contender::Queue(id) => self.schedule_queue(id),
                Contender::BestEffort(priority) => self.schedule(split.0).join(contender, priority, born),
                Contender::Split(_) => {}
            }
        }
    }

    /// Whether a parcel must wait for a commit before it leaves.
    ///
    /// This site's own parcel must be durable here first, or a crash could undo what it says. A relayed parcel is
    /// already durable at another site.
    pub(super) fn needs_commit(&self, tx: &Txn, transfer: &Transfer) -> bool {
        self.queues[&transfer.queue].row.key.from == tx.site && !tx.store.is_durable(&transfer.key())
    }
}
