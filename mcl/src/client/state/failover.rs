//! What happens to open requests when a remote client fails over to another site.
//!
//! The new agent does not know the session, so it cannot recognise a repeat. A change that the lost agent may have seen
//! is therefore never sent again.

use super::{Kind, State};
use crate::client::Error;
use crate::protocol::{Request, RequestId};
use crate::wire;

impl State {
    /// As [`reconnected`](Self::reconnected), for an agent at another site. Requests that are unsafe or meaningless
    /// there are given up first.
    pub(in crate::client) fn failed_over(&mut self) {
        self.ended_by_failover.clear();
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            // Giving up a batch also removes the later batches of its pipeline.
            let Some(open) = self.open.get(&id) else { continue };
            if open.sent && !matches!(open.kind, Kind::Query(_)) {
                self.give_up(id);
            } else if !is_valid_at_any_site(&open.frame) {
                self.give_up(id);
                self.ended_by_failover.insert(id);
            }
        }
        self.to_forget.clear();
        self.restart_peeks();
        self.reconnected();
    }

    /// The error for a request that was dropped without an answer.
    pub(in crate::client) fn why_unanswered(&self, id: RequestId) -> Error {
        if self.closing {
            self.why_ended()
        } else if self.ended_by_failover.contains(&id) {
            Error::FellOver
        } else {
            Error::OutcomeUnknown
        }
    }
}

/// Whether a request may be sent to any site. A verdict may, because another site treats its lease as lapsed.
fn is_valid_at_any_site(frame: &[u8]) -> bool {
    use Request::{Routes, Send, Settle, Status, Transaction};
    matches!(
        wire::decode(frame),
        Ok((RequestId(_), Send(_) | Transaction { .. } | Settle(_) | Status | Routes))
    )
}
