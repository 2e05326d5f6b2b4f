//! Polls for the outcomes of requests.
//!
//! A poll that asks to wait stays open here until its request ends, it is withdrawn, or its client disconnects.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::MessageId;
use waypost_mcl::protocol::Answer;

use super::handle::RequestHandle;
use crate::mailboxes::Replies;
use crate::model::{ClientId, Refusable, Result};
use crate::txn::Txn;

/// The open polls. Each is in both maps.
#[derive(Default)]
pub(crate) struct Polls {
    by_request: BTreeMap<MessageId, BTreeSet<RequestHandle>>,
    by_client: BTreeMap<ClientId, BTreeMap<RequestHandle, MessageId>>,
}

impl Polls {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.by_client.get(&client).map_or(0, BTreeMap::len)
    }

    pub(super) fn contains(&self, handle: RequestHandle) -> bool {
        self.by_client.get(&handle.client).is_some_and(|polls| polls.contains_key(&handle))
    }

    /// Returns the answer, unless the poll is to `wait` for an outcome that has not come.
    pub(super) fn poll(
        &mut self,
        tx: &mut Txn,
        replies: &mut Replies,
        handle: RequestHandle,
        request: MessageId,
        wait: bool,
    ) -> Refusable<Option<Answer>> {
        let outcome = replies.poll(tx, &request)?;
        if outcome.is_some() || !wait {
            return Ok(Some(Answer::Outcome(outcome)));
        }
        self.by_request.entry(request.clone()).or_default().insert(handle);
        self.by_client.entry(handle.client).or_default().insert(handle, request);
        Ok(None)
    }

    /// Answers the polls that wait for a request which has ended.
    pub(crate) fn wake(&mut self, tx: &mut Txn, replies: &mut Replies, request: &MessageId) -> Result<()> {
        for handle in self.by_request.get(request).cloned().unwrap_or_default() {
            self.remove(handle);
            let answer = replies.poll(tx, request).map(Answer::Outcome);
            handle.answer(tx, answer.or_else(|error| error.refusal().map(Answer::Refused))?);
        }
        Ok(())
    }

    /// Returns whether there was such a poll.
    pub(super) fn remove(&mut self, handle: RequestHandle) -> bool {
        let polls = self.by_client.get_mut(&handle.client);
        let Some(request) = polls.and_then(|polls| polls.remove(&handle)) else { return false };
        if self.by_request.get_mut(&request).is_some_and(|polls| polls.remove(&handle) && polls.is_empty()) {
            self.by_request.remove(&request);
        }
        true
    }

    pub(super) fn client_gone(&mut self, client: ClientId) {
        for handle in self.by_client.get(&client).cloned().unwrap_or_default().into_keys() {
            self.remove(handle);
        }
        self.by_client.remove(&client);
    }
}
