//! [`RequestHandle`], which names one request of one client and answers it.
//!
//! A part that keeps a request open keeps its handle. Handles sort by client, and then by request.

use std::ops::RangeInclusive;

use waypost_mcl::protocol::{Answer, RequestId, Session};

use crate::model::{ClientId, Output};
use crate::state::dedup;
use crate::store::Key;
use crate::txn::Txn;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RequestHandle {
    pub(super) client: ClientId,
    pub(super) request: RequestId,
    pub(super) session: Session,
    /// The client's [mark](super::access::Identity::mark), which goes into the ids of the messages that it sends.
    pub(super) mark: u64,
}

impl RequestHandle {
    /// The range that holds every request of a client.
    pub(super) fn all_of(client: ClientId) -> RangeInclusive<Self> {
        let first = Self { client, request: RequestId(0), session: Session([0; 16]), mark: 0 };
        first..=Self { client, request: RequestId(u64::MAX), session: Session([u8::MAX; 16]), mark: u64::MAX }
    }

    /// The key of the dedup record that stops the request from being applied twice.
    pub(super) fn dedup_key(self) -> Key {
        dedup::key(self.session, self.request)
    }

    /// Answers once all that has been written so far is durable.
    pub(super) fn answer(self, tx: &mut Txn, answer: Answer) {
        tx.answer(self.client, self.request, answer);
    }

    /// Answers without waiting for the disk, which may have stalled. The answer must not imply that anything is stored.
    pub(super) fn answer_at_once(self, tx: &mut Txn, answer: Answer) {
        tx.emit(Output::Answer(self.client, self.request, answer));
    }
}
