//! Passing over the numbers of a lane that its origin will never send, and reporting that they are lost.

use std::ops::Range;

use serde_json::json;
use tracing::warn;
use waypost_mcl::QueueName;

use super::lane::Lane;
use crate::core::context::Context;
use crate::core::events::Event;
use crate::core::losses::{self, Case};
use crate::core::parcel::Mailbox;
use crate::core::rollback;

/// The most ranges of lost numbers that a lane keeps for its receipts. The oldest go first.
const LOST_RANGES: usize = 64;

/// Why a lane lacks some numbers.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// The origin has had their receipt, from an earlier state of this site's store. Or its own store was damaged.
    Confirmed,
    /// The origin no longer knows the lane, because it was wiped, restored or revoked.
    Forgotten,
    /// The origin has dropped them for want of room, since they had expired or their queue drops its oldest.
    Dropped,
    /// An operator has sent them to another site.
    Redirected,
}

impl Lane {
    /// Moves past the numbers that the origin will not send again, up to the next that is held.
    pub(super) fn skip(&mut self, cx: &mut Context) {
        let limit = self.lowest_held().unwrap_or(u64::MAX);
        let let_go = self.floor.min(limit);
        self.pass_lost(cx, let_go.min(self.given_up.start));
        let dropped = self.next..let_go.min(self.given_up.end);
        if !dropped.is_empty() {
            self.report_gap(cx, &dropped, Cause::Dropped);
            self.next = dropped.end;
        }
        self.pass_lost(cx, let_go);
        let forgotten = self.next..self.forgotten.min(limit);
        if !forgotten.is_empty() {
            self.report_gap(
                cx,
                &forgotten,
                if self.is_redirected { Cause::Redirected } else { Cause::Forgotten },
            );
            self.next = forgotten.end;
            self.passed.insert(forgotten);
        }
    }

    /// Moves past numbers, up to `end`, for which the origin has had a receipt.
    fn pass_lost(&mut self, cx: &mut Context, end: u64) {
        if self.next < end {
            self.report_gap(cx, &(self.next..end), Cause::Confirmed);
            if self.lost.len() == LOST_RANGES {
                self.lost.remove(0..self.lost.first().map_or(0, |oldest| oldest.end));
            }
            self.lost.insert(self.next..end);
            self.next = end;
        }
    }

    fn report_gap(&self, cx: &mut Context, numbers: &Range<u64>, cause: Cause) {
        let (origin, queue, messages) =
            (&self.name.origin, self.mailbox.as_queue(), numbers.end - numbers.start);
        let what = match cause {
            Cause::Confirmed => {
                "are lost with an earlier store of this site, or with a damaged store at their origin"
            }
            Cause::Forgotten => "are lost with a store of their origin; any that still come are marked late",
            Cause::Dropped => {
                "were dropped at their origin for want of room, as expired or as the oldest for this queue"
            }
            Cause::Redirected => "were redirected to another site",
        };
        if cx.may_warn() {
            warn!(%origin, queue = queue.map(QueueName::as_str), messages, "up to {messages} messages {what}");
        }
        let lost_by = if cause == Cause::Confirmed { "destination" } else { "origin" };
        cx.announce(
            Event::Gap,
            json!({ "from": origin, "queue": queue, "messages": messages, "lost_by": lost_by }),
        );
        if matches!(cause, Cause::Confirmed | Cause::Forgotten) {
            losses::record(cx, (origin, &cx.site.clone()), &self.mailbox, messages);
        }
        if cause == Cause::Confirmed {
            // Other origins' messages may be missing too.
            rollback::announce(cx);
            if self.mailbox == Mailbox::Replies {
                Case::Replies(origin.clone(), cx.epoch).open(cx);
            }
        }
    }
}
