//! Moves a lane past the numbers that its origin will never send, and reports each such gap in the log and as an event.
//!
//! A gap's numbers may also stand for placeholders and for parts of large bodies, so its length is only an upper bound
//! on the messages in it.

use serde_json::json;
use tracing::warn;
use waypost_mcl::QueueName;

use super::lane::Lane;
use crate::mesh::{Mesh, rollback};
use crate::model::{Case, Effect, Event, Mailbox};
use crate::txn::Txn;

/// The most ranges of lost numbers that a lane keeps for its receipts. The oldest are forgotten first.
const LOST_RANGES: usize = 64;

/// Why a lane has a gap.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// This site confirmed the numbers and then lost its record of them, or the origin's own store was damaged.
    Confirmed,
    /// The origin does not know the lane any more, because it was wiped, restored or revoked.
    Forgotten,
    /// The origin has dropped the messages to make space, because they had expired or their queue drops its oldest.
    Dropped,
    /// An operator has sent the messages to another site.
    Redirected,
}

impl Lane {
    /// Moves past the numbers that the origin will not send again, as far as the lowest parcel that is held.
    pub(super) fn pass_abandoned(&mut self, tx: &mut Txn, mesh: &mut Mesh) {
        let limit = self.lowest_held().unwrap_or(u64::MAX);
        // Below the origin's floor, the numbers that it gave up were dropped. Those on either side were confirmed.
        let floor = self.floor.min(limit);
        self.pass_to(tx, mesh, floor.min(self.given_up.start), Cause::Confirmed);
        self.pass_to(tx, mesh, floor.min(self.given_up.end), Cause::Dropped);
        self.pass_to(tx, mesh, floor, Cause::Confirmed);
        let cause = if self.is_redirected { Cause::Redirected } else { Cause::Forgotten };
        self.pass_to(tx, mesh, self.forgotten.min(limit), cause);
    }

    /// Raises `next` to `end` if it is lower, and records the gap.
    fn pass_to(&mut self, tx: &mut Txn, mesh: &mut Mesh, end: u64, cause: Cause) {
        let gap = self.next..end;
        if gap.is_empty() {
            return;
        }
        self.report_gap(tx, mesh, gap.end - gap.start, cause);
        self.next = end;
        match cause {
            Cause::Confirmed => {
                if self.lost.len() == LOST_RANGES {
                    self.lost.remove(0..self.lost.first().map_or(0, |oldest| oldest.end));
                }
                self.lost.insert(gap);
            }
            Cause::Forgotten | Cause::Redirected => self.passed.insert(gap),
            Cause::Dropped => {}
        }
    }

    fn report_gap(&self, tx: &mut Txn, mesh: &mut Mesh, messages: u64, cause: Cause) {
        let (origin, queue) = (&self.name.origin, self.mailbox.as_queue());
        let is_loss = matches!(cause, Cause::Confirmed | Cause::Forgotten);
        let why = match cause {
            Cause::Confirmed => "this site lost data that it had confirmed, or the origin was salvaged",
            Cause::Forgotten => "the origin was wiped, restored or revoked; any that arrive are marked late",
            Cause::Dropped => "the origin was short of space, and dropped its expired or oldest messages",
            Cause::Redirected => "the origin has redirected this queue's messages to another site",
        };
        if tx.may_warn() {
            let verb = if is_loss { "lost" } else { "skipped" };
            let noun = if messages == 1 { "message" } else { "messages" };
            warn!(%origin, queue = queue.map(QueueName::as_str), messages, "{verb} up to {messages} {noun}: {why}");
        }
        let lost_by = if cause == Cause::Confirmed { "destination" } else { "origin" };
        let details = json!({ "from": origin, "queue": queue, "messages": messages, "lost_by": lost_by });
        tx.announce(Event::Gap, details);
        if is_loss {
            tx.raise(Effect::Lost(origin.clone(), tx.quota.local(self.mailbox.clone()), messages));
        }
        if cause == Cause::Confirmed {
            // Messages from other origins may be missing too.
            rollback::announce(tx, mesh);
            if self.mailbox == Mailbox::Replies {
                tx.raise(Effect::Unresolved(Case::Replies(origin.clone(), tx.epoch)));
            }
        }
    }
}
