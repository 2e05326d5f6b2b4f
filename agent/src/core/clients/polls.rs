//! Polls, and those that wait for their outcome.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::protocol::Answer;
use waypost_mcl::{MessageId, Refusal};

use super::Asker;
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::replies::{Polled, Replies};
use crate::core::store::Result;

#[derive(Default)]
pub(super) struct Polls {
    by_request: BTreeMap<MessageId, BTreeSet<Asker>>,
    by_client: BTreeMap<ClientId, BTreeMap<Asker, MessageId>>,
    /// The requests whose outcomes have just been given, each with the handle of any large body.
    given: Vec<(MessageId, Option<u64>)>,
}

impl Polls {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.by_client.get(&client).map_or(0, BTreeMap::len)
    }

    pub(super) fn contains(&self, asker: Asker) -> bool {
        self.by_client.get(&asker.client).is_some_and(|polls| polls.contains_key(&asker))
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context,
        asker: Asker,
        request: MessageId,
        wait: bool,
    ) -> Result<()> {
        match Replies::poll(cx, &request)? {
            Polled::Unknown => asker.answer(cx, Answer::Refused(Refusal::UnknownRequest(request))),
            Polled::Ended(outcome) => {
                self.given.push((request, outcome.content.large.as_ref().map(|large| large.handle)));
                asker.answer(cx, Answer::Outcome(Some(*outcome)));
            }
            Polled::Awaited if !wait => asker.answer(cx, Answer::Outcome(None)),
            Polled::Awaited => {
                self.by_request.entry(request.clone()).or_default().insert(asker);
                self.by_client.entry(asker.client).or_default().insert(asker, request);
            }
        }
        Ok(())
    }

    /// Answers those that wait for a request which has ended.
    pub(super) fn wake(&mut self, cx: &mut Context, replies: &mut Replies) -> Result<()> {
        for request in replies.ended.drain(..) {
            for asker in self.by_request.get(&request).cloned().unwrap_or_default() {
                self.remove(asker);
                self.poll(cx, asker, request.clone(), false)?;
            }
        }
        self.given.drain(..).try_for_each(|(request, large)| replies.given(cx, request, large))
    }

    /// Returns whether there was such a poll.
    pub(super) fn remove(&mut self, asker: Asker) -> bool {
        let polls = self.by_client.get_mut(&asker.client);
        let Some(request) = polls.and_then(|polls| polls.remove(&asker)) else { return false };
        if let Some(askers) = self.by_request.get_mut(&request)
            && askers.remove(&asker)
            && askers.is_empty()
        {
            self.by_request.remove(&request);
        }
        true
    }

    pub(super) fn client_gone(&mut self, client: ClientId) {
        for asker in self.by_client.get(&client).cloned().unwrap_or_default().into_keys() {
            self.remove(asker);
        }
        self.by_client.remove(&client);
    }
}
