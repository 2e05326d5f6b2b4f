//! What a client has asked and not yet been told. It does no I/O, and outlives each connection.

mod claims;
mod fall_over;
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
use self::verdicts::Gathering;
pub(super) use self::verdicts::Receipt;
use super::{Error, Result};
use crate::limits::{BATCH, OPEN_REQUESTS};
use crate::protocol::{Answer, Request, RequestId, Tend};
use crate::{Notice, Qos, Refusal, wire};

/// The bytes of content at which a frame of messages or replies is closed.
pub(super) const FRAME_BYTES: usize = 256 << 10;

#[derive(Default)]
enum Link {
    #[default]
    Up,
    Down,
    Ended(Error),
}

/// A request that has not had its last answer.
struct Open {
    /// Encoded once, so that what is sent again is the same to the byte.
    frame: Bytes,
    kind: Kind,
    /// Whether an agent may have seen it.
    sent: bool,
    withdrawn: bool,
    /// Whether the agent keeps no record of it, and so would do it twice if it were sent again.
    once: bool,
    on_notice: Option<OnNotice>,
}

pub(super) type OnNotice = Arc<dyn Fn(&Notice) + Send + Sync>;

enum Kind {
    /// Whatever changes something at the agent, but verdicts. Only a batch has messages to accept.
    Send {
        answers: mpsc::Sender<Answer>,
        pipeline: Option<u64>,
        accepted: u32,
        total: u32,
    },
    Settle(oneshot::Sender<Result<Vec<u32>>>),
    Query(mpsc::Sender<Answer>),
}

#[derive(Default)]
pub(super) struct State {
    link: Link,
    closing: bool,
    unconfirmed: bool,
    last_number: u64,
    /// Ids rise, so this is also the order in which the requests were first sent.
    open: BTreeMap<RequestId, Open>,
    feeds: BTreeMap<RequestId, Feed>,
    /// The feeds that have a claim among the frames.
    claiming: Vec<RequestId>,
    gathering: Option<Gathering>,
    verdicts: verdicts::Counts,
    /// Whether the agent is to be told that a verdict is waited for.
    pub(super) in_a_hurry: bool,
    /// The agent remembers a refusal only for one connection, and a pipeline must stay broken beyond it.
    broken_pipelines: BTreeSet<u64>,
    to_forget: Vec<RequestId>,
    /// The requests that the last fall-over ended with nothing done.
    left_behind: BTreeSet<RequestId>,
    /// For the present connection, and empty while there is none.
    frames: Vec<Bytes>,
}

impl State {
    /// A number that this client has not used, for a request or a pipeline.
    pub(super) fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Up)
    }

    /// Why no more answers will come.
    pub(super) fn cause_of_end(&self) -> Error {
        match &self.link {
            Link::Ended(cause) => cause.clone(),
            Link::Up | Link::Down => Error::Closed,
        }
    }

    fn check_running(&self) -> Result<()> {
        if self.closing { Err(self.cause_of_end()) } else { Ok(()) }
    }

    /// Starts a request that is no verdict. Each message of a send is accepted once on the returned channel,
    /// however often the agent repeats itself.
    pub(super) fn ask(&mut self, request: &Request) -> Result<(RequestId, mpsc::Receiver<Answer>)> {
        self.check_running()?;
        if self.open.len() >= OPEN_REQUESTS {
            return Err(Refusal::TooManyRequests.into());
        }
        let (kind, receiver) = if let Request::Send(batch) = request {
            if batch.pipeline.is_some_and(|pipeline| self.broken_pipelines.contains(&pipeline)) {
                return Err(Refusal::PipelineBroken.into());
            }
            // Every answer but a refusal covers a further message, so the channel never fills.
            let (answers, receiver) = mpsc::channel(batch.messages.len() + 1);
            let total = batch.messages.len() as u32;
            (Kind::Send { answers, pipeline: batch.pipeline, accepted: 0, total }, receiver)
        } else {
            let (answers, receiver) = mpsc::channel(1);
            let changes = match request {
                Request::Tend(Tend::ListDead(_) | Tend::ShowDead(_) | Tend::ListReplies(_)) => false,
                Request::Tend(Tend::ShowLeased(_) | Tend::Roll) => false,
                Request::Tend(Tend::Links | Tend::Lists | Tend::Sites | Tend::Retained { .. }) => false,
                Request::Tend(Tend::Checkup | Tend::Fleet(_)) => false,
                other => matches!(other, Request::Transaction { .. } | Request::Cancel(_) | Request::Tend(_)),
            };
            if changes {
                (Kind::Send { answers, pipeline: None, accepted: 0, total: 0 }, receiver)
            } else {
                (Kind::Query(answers), receiver)
            }
        };
        self.seal_verdicts();
        Ok((self.start(request, kind), receiver))
    }

    fn start(&mut self, request: &Request, kind: Kind) -> RequestId {
        let id = RequestId(self.number());
        let (frame, sent) = (wire::encode_sized(&(id, request), request.bulk()), self.is_connected());
        if sent {
            self.frames.push(frame.clone());
        }
        let once = matches!(request, Request::Send(batch) if batch.options.qos == Some(Qos::BestEffort));
        self.open.insert(id, Open { frame, kind, sent, withdrawn: false, once, on_notice: None });
        id
    }

    /// Who is told of the notices about an open request.
    pub(super) fn on_notice(&mut self, id: RequestId) -> Option<&mut Option<OnNotice>> {
        self.open.get_mut(&id).map(|open| &mut open.on_notice)
    }

    /// Sends a frame that means something only on this connection, after the verdicts so far.
    fn tell(&mut self, id: RequestId, request: &Request) {
        self.seal_verdicts();
        if self.is_connected() {
            self.frames.push(wire::encode(&(id, request)));
        }
    }

    /// Tells the agent something that needs no answer, and does no harm if it is lost.
    pub(super) fn mention(&mut self, request: &Request) {
        self.tell(RequestId(0), request);
    }

    /// Asks the agent to end a request. With no agent to ask, gives the request up, and says what is known.
    pub(super) fn withdraw(&mut self, id: RequestId) -> Result<()> {
        let connected = self.is_connected();
        let Some(open) = self.open.get_mut(&id) else { return Ok(()) };
        if !connected {
            return Err(self.give_up(id));
        }
        if !mem::replace(&mut open.withdrawn, true) {
            self.tell(id, &Request::Withdraw);
        }
        Ok(())
    }

    /// Stops waiting for a request, which is never sent again, and says what is known of it.
    pub(super) fn give_up(&mut self, id: RequestId) -> Error {
        match self.remove(id) {
            Some(Open { kind: Kind::Send { pipeline, .. }, sent, .. }) => {
                self.break_pipeline(pipeline, id);
                if sent { Error::OutcomeUnknown } else { Error::AgentAway }
            }
            Some(_) => Error::AgentAway,
            None => Error::OutcomeUnknown,
        }
    }

    fn remove(&mut self, id: RequestId) -> Option<Open> {
        let open = self.open.remove(&id)?;
        if open.sent && !matches!(open.kind, Kind::Query(_)) {
            self.to_forget.push(id);
        }
        Some(open)
    }

    /// Makes sure that no batch behind the failed one is sent from now on, so that what is stored stays a
    /// prefix of the pipeline.
    fn break_pipeline(&mut self, pipeline: Option<u64>, failed: RequestId) {
        let Some(broken) = pipeline else { return };
        self.broken_pipelines.insert(broken);
        let follows =
            |open: &Open| matches!(open.kind, Kind::Send { pipeline, .. } if pipeline == Some(broken));
        let behind: Vec<_> = self.open.range(failed..).filter(|it| follows(it.1)).map(|it| *it.0).collect();
        for id in behind {
            // If it waits for room, it should stop.
            self.tell(id, &Request::Withdraw);
            self.remove(id);
        }
    }

    /// Ends a pipeline whose handle is dropped. Its first open batch takes the others with it.
    pub(super) fn end_pipeline(&mut self, pipeline: u64, first_open: Option<RequestId>) {
        if let Some(first) = first_open {
            self.break_pipeline(Some(pipeline), first);
        }
        self.broken_pipelines.remove(&pipeline);
    }

    /// Takes an answer from the agent. One to a request that was given up is ignored.
    pub(super) fn answer(&mut self, id: RequestId, answer: Answer) -> Result<()> {
        if self.feeds.contains_key(&id) {
            return self.feed_answer(id, answer);
        }
        if let Answer::Accepted { offset, count, first } = &answer
            && let Some(Open { kind: Kind::Send { answers, accepted, total, .. }, .. }) =
                self.open.get_mut(&id)
        {
            let end = offset.saturating_add(*count);
            if *offset > *accepted || end > *total {
                return Err(Error::Protocol("it accepts messages out of turn".into()));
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
        // Passing an answer on fails only if nobody waits for it any more.
        match self.remove(id).map(|open| open.kind) {
            Some(Kind::Send { answers, pipeline, .. }) => {
                let _ = answers.try_send(answer);
                self.break_pipeline(pipeline, id);
            }
            Some(Kind::Settle(receipt)) => drop(receipt.send(match answer {
                Answer::Settled { lapsed } => Ok(lapsed),
                other => Err(Error::instead(other)),
            })),
            Some(Kind::Query(answers)) => drop(answers.try_send(answer)),
            None => {}
        }
        Ok(())
    }

    pub(super) fn has_frames(&self) -> bool {
        self.is_connected() && (!self.frames.is_empty() || self.gathering.is_some() || self.in_a_hurry)
    }

    /// The frames to write. What may be forgotten goes with them, so that it costs the agent no commit.
    pub(super) fn take_frames(&mut self) -> Vec<Bytes> {
        self.seal_verdicts();
        self.verdicts.taken = self.verdicts.given;
        self.note_claims_written();
        if mem::take(&mut self.in_a_hurry) {
            self.tell(RequestId(0), &Request::Hurry);
        }
        if !self.frames.is_empty() || self.is_finished() {
            for ids in mem::take(&mut self.to_forget).chunks(BATCH) {
                let id = RequestId(self.number());
                self.tell(id, &Request::Forget(ids.to_vec()));
            }
        }
        mem::take(&mut self.frames)
    }

    pub(super) fn lost(&mut self) {
        self.link = Link::Down;
        self.frames.clear();
        let unwanted = |open: &Open| match &open.kind {
            Kind::Send { answers, .. } | Kind::Query(answers) => open.once || answers.is_closed(),
            Kind::Settle(_) => false,
        };
        let unwanted: Vec<_> = self.open.iter().filter(|it| unwanted(it.1)).map(|it| *it.0).collect();
        for id in unwanted {
            self.give_up(id);
        }
        self.suspend_feeds();
    }

    /// Repeats what has had no answer. Consumers rejoin last: were a consumer ahead of its own verdicts, it
    /// would be given those messages again.
    pub(super) fn regained(&mut self) {
        self.seal_verdicts();
        self.link = Link::Up;
        for (id, open) in &mut self.open {
            open.sent = true;
            self.frames.push(open.frame.clone());
            if open.withdrawn {
                self.frames.push(wire::encode(&(id, Request::Withdraw)));
            }
        }
        self.resume_feeds();
    }

    /// Takes no more requests, and gives back what consumers have not been handed.
    pub(super) fn close(&mut self) {
        self.closing = true;
        for id in self.feeds.keys().copied().collect::<Vec<_>>() {
            self.abandon_feed(id);
        }
        self.in_a_hurry = self.has_verdicts();
    }

    /// Whether a closing client has nothing left to hear.
    pub(super) fn is_finished(&self) -> bool {
        self.closing && !self.has_verdicts() && !self.feeds.values().any(Feed::is_withdrawing)
    }

    /// Fails everything that still waits.
    pub(super) fn end(&mut self, cause: Error) {
        self.link = Link::Ended(cause);
        self.close();
        self.seal_verdicts();
        self.unconfirmed = self.has_verdicts();
        self.open.clear();
    }

    /// Whether the client ended with verdicts that the agent had not confirmed.
    pub(super) fn left_unconfirmed(&self) -> bool {
        self.unconfirmed
    }
}
