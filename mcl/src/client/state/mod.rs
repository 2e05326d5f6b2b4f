//! The client's protocol state: open requests, consumers and unsent verdicts. It does no I/O, and outlives each
//! connection.
//!
//! Handles add requests. The background task takes the frames to write, and passes in answers and news of the
//! connection. After a reconnection, every open request is sent again, unchanged and in its original order, so that the
//! agent can recognise the repeats.

mod claims;
mod failover;
mod feed;
#[cfg(test)]
mod tests;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use self::feed::Feed;
pub(super) use self::verdicts::PendingVerdict;
use self::verdicts::VerdictBatch;
use super::{Error, Result};
use crate::limits::{BATCH, OPEN_REQUESTS};
use crate::protocol::{Admin, Answer, Request, RequestId};
use crate::{Notice, Qos, Refusal, wire};

/// A frame of messages or replies is closed when its content reaches this many bytes.
pub(super) const FRAME_BYTES: usize = 256 << 10;

#[derive(Default)]
enum Connection {
    #[default]
    Up,
    Down,
    Ended(Error),
}

/// A request that has not had its last answer.
struct OpenRequest {
    /// The request is encoded once, so that a repeat is identical to the byte.
    frame: Bytes,
    kind: Kind,
    /// Whether an agent may have seen the request.
    sent: bool,
    withdrawn: bool,
    /// Whether the request must not be repeated. The agent keeps no record of best-effort sends, and would apply a
    /// repeat again.
    at_most_once: bool,
    on_notice: Option<OnNotice>,
}

pub(super) type OnNotice = Arc<dyn Fn(&Notice) + Send + Sync>;

enum Kind {
    /// A request that changes something at the agent, other than verdicts. `total` is 0 unless it is a batch of
    /// messages.
    Send { answers: mpsc::Sender<Answer>, pipeline: Option<u64>, accepted: u32, total: u32 },
    /// A frame of verdicts. The channel gets the indexes of those whose leases had lapsed.
    Settle(oneshot::Sender<Result<Vec<u32>>>),
    /// A request that is safe to abandon or repeat.
    Query(mpsc::Sender<Answer>),
}

#[derive(Default)]
pub(super) struct State {
    connection: Connection,
    closing: bool,
    unconfirmed: bool,
    last_number: u64,
    /// The open requests. Ids only increase, so this is also the order in which they were first sent.
    open: BTreeMap<RequestId, OpenRequest>,
    feeds: BTreeMap<RequestId, Feed>,
    /// The feeds that have a claim in `frames`.
    claiming: Vec<RequestId>,
    batch: Option<VerdictBatch>,
    verdicts: verdicts::Counts,
    /// Whether to tell the agent that the application is waiting for a verdict, so that it commits at once.
    pub(super) is_verdict_awaited: bool,
    /// The pipelines in which a batch has failed. The agent remembers that for one connection only, but they must stay
    /// broken on the next.
    broken_pipelines: BTreeSet<u64>,
    /// Finished requests whose dedup records the agent may delete.
    to_forget: Vec<RequestId>,
    /// The requests that the last failover ended without any effect.
    ended_by_failover: BTreeSet<RequestId>,
    /// The frames to write on the current connection. This is empty while there is no connection.
    frames: Vec<Bytes>,
}

impl State {
    /// A number that this client has not used before, for a request, a pipeline or an upload.
    pub(super) fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.connection, Connection::Up)
    }

    /// Why no more answers will come.
    pub(super) fn why_ended(&self) -> Error {
        match &self.connection {
            Connection::Ended(cause) => cause.clone(),
            Connection::Up | Connection::Down => Error::Closed,
        }
    }

    fn check_running(&self) -> Result<()> {
        if self.closing { Err(self.why_ended()) } else { Ok(()) }
    }

    /// Starts any request but a verdict, and returns the channel for its answers. Each message of a batch is reported
    /// as accepted once, even if the agent repeats its answers.
    pub(super) fn ask(&mut self, request: &Request) -> Result<(RequestId, mpsc::Receiver<Answer>)> {
        self.check_running()?;
        if self.open.len() >= OPEN_REQUESTS {
            return Err(Refusal::TooManyRequests.into());
        }
        let (kind, receiver) = if let Request::Send(batch) = request {
            if batch.pipeline.is_some_and(|pipeline| self.broken_pipelines.contains(&pipeline)) {
                return Err(Refusal::PipelineBroken.into());
            }
            // Each answer but the last accepts at least one more message, so the channel never fills.
            let (answers, receiver) = mpsc::channel(batch.messages.len() + 1);
            let total = batch.messages.len() as u32;
            (Kind::Send { answers, pipeline: batch.pipeline, accepted: 0, total }, receiver)
        } else {
            let (answers, receiver) = mpsc::channel(1);
            let changes = match request {
                Request::Admin(Admin::ListDead(_) | Admin::ShowDead(_) | Admin::ListReplies(_)) => false,
                Request::Admin(Admin::ShowLeased(_) | Admin::Membership) => false,
                Request::Admin(Admin::Links | Admin::Lists | Admin::Sites | Admin::Retained { .. }) => false,
                Request::Admin(Admin::KnownSites | Admin::Checkup | Admin::Fleet(_)) => false,
                Request::Admin(Admin::DoorRows { .. } | Admin::Members | Admin::Survey) => false,
                Request::DoorTransaction(_) => true,
                other => {
                    matches!(other, Request::Transaction { .. } | Request::Cancel(_) | Request::Admin(_))
                }
            };
            if changes {
                (Kind::Send { answers, pipeline: None, accepted: 0, total: 0 }, receiver)
            } else {
                (Kind::Query(answers), receiver)
            }
        };
        self.flush_verdicts();
        Ok((self.start(request, kind), receiver))
    }

    fn start(&mut self, request: &Request, kind: Kind) -> RequestId {
        let id = RequestId(self.number());
        let (frame, sent) = (wire::encode_sized(&(id, request), request.bulk()), self.is_connected());
        if sent {
            self.frames.push(frame.clone());
        }
        let at_most_once =
            matches!(request, Request::Send(batch) if batch.options.qos == Some(Qos::BestEffort));
        self.open
            .insert(id, OpenRequest { frame, kind, sent, withdrawn: false, at_most_once, on_notice: None });
        id
    }

    /// The handler for the notices about a request, or `None` if the request is not open.
    pub(super) fn on_notice(&mut self, id: RequestId) -> Option<&mut Option<OnNotice>> {
        self.open.get_mut(&id).map(|open| &mut open.on_notice)
    }

    /// Queues a frame after the verdicts so far. It is not repeated on a later connection, and is dropped if there is
    /// no connection.
    fn send_once(&mut self, id: RequestId, request: &Request) {
        self.flush_verdicts();
        if self.is_connected() {
            self.frames.push(wire::encode(&(id, request)));
        }
    }

    /// Sends a request that has no answer, and that may safely be lost.
    pub(super) fn notify(&mut self, request: &Request) {
        self.send_once(RequestId(0), request);
    }

    /// Asks the agent to withdraw a request. If there is no connection, gives the request up and returns its error.
    pub(super) fn withdraw(&mut self, id: RequestId) -> Result<()> {
        let connected = self.is_connected();
        let Some(open) = self.open.get_mut(&id) else { return Ok(()) };
        if !connected {
            return Err(self.give_up(id));
        }
        if !mem::replace(&mut open.withdrawn, true) {
            self.send_once(id, &Request::Withdraw);
        }
        Ok(())
    }

    /// Stops waiting for a request, which is then never sent again. The error says whether it may have taken effect.
    pub(super) fn give_up(&mut self, id: RequestId) -> Error {
        match self.remove(id) {
            Some(OpenRequest { kind: Kind::Send { pipeline, .. }, sent, .. }) => {
                self.break_pipeline(pipeline, id);
                if sent { Error::OutcomeUnknown } else { Error::AgentAway }
            }
            Some(_) => Error::AgentAway,
            None => Error::OutcomeUnknown,
        }
    }

    fn remove(&mut self, id: RequestId) -> Option<OpenRequest> {
        let open = self.open.remove(&id)?;
        if open.sent && !matches!(open.kind, Kind::Query(_)) {
            self.to_forget.push(id);
        }
        Some(open)
    }

    /// Stops sending the batches that follow a failed one, so that the stored messages stay a prefix of the pipeline.
    fn break_pipeline(&mut self, pipeline: Option<u64>, failed: RequestId) {
        let Some(broken) = pipeline else { return };
        self.broken_pipelines.insert(broken);
        let follows =
            |open: &OpenRequest| matches!(open.kind, Kind::Send { pipeline, .. } if pipeline == Some(broken));
        let behind: Vec<_> =
            self.open.range(failed..).filter(|(_, open)| follows(open)).map(|(&id, _)| id).collect();
        for id in behind {
            // The batch may be waiting for space at the agent.
            self.send_once(id, &Request::Withdraw);
            self.remove(id);
        }
    }

    /// Ends a pipeline that has stopped or been dropped, and withdraws its open batches.
    pub(super) fn end_pipeline(&mut self, pipeline: u64, first_open: Option<RequestId>) {
        if let Some(first) = first_open {
            self.break_pipeline(Some(pipeline), first);
        }
        self.broken_pipelines.remove(&pipeline);
    }

    /// Handles an answer from the agent. An answer to a request that was given up is ignored.
    pub(super) fn answer(&mut self, id: RequestId, answer: Answer) -> Result<()> {
        if self.feeds.contains_key(&id) {
            return self.feed_answer(id, answer);
        }
        if let Answer::Accepted { offset, count, first } = &answer
            && let Some(OpenRequest { kind: Kind::Send { answers, accepted, total, .. }, .. }) =
                self.open.get_mut(&id)
        {
            let end = offset.saturating_add(*count);
            if *offset > *accepted || end > *total {
                return Err(Error::Protocol("it accepted messages out of order".into()));
            }
            if end > *accepted {
                let first = first.later(u64::from(*accepted - offset));
                let _ =
                    answers.try_send(Answer::Accepted { offset: *accepted, count: end - *accepted, first });
                *accepted = end;
            }
            if accepted == total {
                self.remove(id);
            }
            return Ok(());
        }
        // Sending on these channels fails only if the caller has stopped waiting.
        match self.remove(id).map(|open| open.kind) {
            Some(Kind::Send { answers, pipeline, .. }) => {
                let _ = answers.try_send(answer);
                self.break_pipeline(pipeline, id);
            }
            Some(Kind::Settle(result)) => drop(result.send(match answer {
                Answer::Settled { lapsed } => Ok(lapsed),
                other => Err(Error::from_answer(other)),
            })),
            Some(Kind::Query(answers)) => drop(answers.try_send(answer)),
            None => {}
        }
        Ok(())
    }

    pub(super) fn has_frames(&self) -> bool {
        self.is_connected() && (!self.frames.is_empty() || self.batch.is_some() || self.is_verdict_awaited)
    }

    /// Takes the frames to write. `Forget` requests are sent only with other frames, so that they cost the agent no
    /// extra commit.
    pub(super) fn take_frames(&mut self) -> Vec<Bytes> {
        self.flush_verdicts();
        self.verdicts.taken = self.verdicts.given;
        self.note_claims_written();
        if mem::take(&mut self.is_verdict_awaited) {
            self.send_once(RequestId(0), &Request::Hurry);
        }
        if !self.frames.is_empty() || self.is_finished() {
            for ids in mem::take(&mut self.to_forget).chunks(BATCH) {
                let id = RequestId(self.number());
                self.send_once(id, &Request::Forget(ids.to_vec()));
            }
        }
        mem::take(&mut self.frames)
    }

    /// Handles the loss of the connection. Gives up the requests that must not be repeated, or that nobody waits for.
    pub(super) fn lost(&mut self) {
        self.connection = Connection::Down;
        self.frames.clear();
        let unwanted = |open: &OpenRequest| match &open.kind {
            Kind::Send { answers, .. } | Kind::Query(answers) => open.at_most_once || answers.is_closed(),
            Kind::Settle(_) => false,
        };
        let unwanted: Vec<_> =
            self.open.iter().filter(|(_, open)| unwanted(open)).map(|(&id, _)| id).collect();
        for id in unwanted {
            self.give_up(id);
        }
        self.suspend_feeds();
    }

    /// Handles a new connection to the same site, by repeating the open requests. Consumers rejoin last, after their
    /// verdicts, or the agent would deliver the settled messages again.
    pub(super) fn reconnected(&mut self) {
        self.flush_verdicts();
        self.connection = Connection::Up;
        for (id, open) in &mut self.open {
            open.sent = true;
            self.frames.push(open.frame.clone());
            if open.withdrawn {
                self.frames.push(wire::encode(&(id, Request::Withdraw)));
            }
        }
        self.resume_feeds();
    }

    /// Refuses further requests, and releases the messages that consumers have prefetched.
    pub(super) fn close(&mut self) {
        self.closing = true;
        for id in self.feeds.keys().copied().collect::<Vec<_>>() {
            self.abandon_feed(id);
        }
        self.is_verdict_awaited = self.has_verdicts();
    }

    /// Whether the client is closing, and waits for no more answers.
    pub(super) fn is_finished(&self) -> bool {
        self.closing && !self.has_verdicts() && !self.feeds.values().any(Feed::is_withdrawing)
    }

    /// Ends the client, and fails every operation that is still waiting.
    pub(super) fn end(&mut self, cause: Error) {
        self.connection = Connection::Ended(cause);
        self.close();
        self.flush_verdicts();
        self.unconfirmed = self.has_verdicts();
        self.open.clear();
    }

    /// Whether the client ended with verdicts that the agent had not confirmed.
    pub(super) fn left_unconfirmed(&self) -> bool {
        self.unconfirmed
    }
}
