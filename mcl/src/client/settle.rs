//! The [`Delivery`] of a message to the application, and the verdicts that settle it: ack, reply, nack and the others.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::Stream;

use super::deadline::{Deadline, OnTimeout};
use super::state::PendingVerdict;
use super::{Client, Error, Result};
use crate::limits::{LEASE_TIME, REASON};
use crate::protocol::{RequestId, Verdict};
use crate::{Content, Invalid, Lease, Message};

/// A received message, with the lease that hides it from other consumers.
///
/// The message stays in its queue until it is settled with [`ack`](Self::ack), [`reply`](Self::reply) or
/// [`reject`](Self::reject). If the process dies first, the message is delivered again, so the work should be safe to
/// repeat.
///
/// Dropping a delivery without settling it, as an early return or a panic does, counts as a [`nack`](Self::nack). The
/// exception is a [timed lease](crate::Consuming::lease), which runs until its time ends.
pub struct Delivery {
    client: Client,
    feed: RequestId,
    lease: Lease,
    /// Whether dropping the delivery must nack it, because the lease is neither settled nor timed.
    needs_verdict: bool,
    message: Message,
}

impl Delivery {
    pub(super) fn new(client: Client, feed: RequestId, lease: Lease, timed: bool, message: Message) -> Self {
        Self { client, feed, lease, needs_verdict: !timed, message }
    }

    /// Reads a large body into memory. See [`Client::load`].
    pub(super) async fn loaded(mut self) -> Result<Self> {
        self.client.load(&mut self.message).await.map(|()| self)
    }

    /// The message, with its id, priority and headers.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message's [body](Message::body). Use [`download`](Self::download) for one that is too large to hold in memory.
    /// A client that has never called that cannot acknowledge such a message, unless it is [`streaming`](crate::Connect::streaming).
    pub fn body(&self) -> &Bytes {
        self.message.body()
    }

    /// Streams the message's body in pieces, whether or not it is [large](Content::large). See [`Client::download`].
    pub fn download(&self) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        self.client.download(&self.message.content)
    }

    /// The number of this delivery attempt, from 1. It is above 1 whenever an application may have seen the message
    /// before.
    pub fn attempt(&self) -> u32 {
        self.lease.attempt()
    }

    /// The lease. If it is timed, another process can use it to settle the message.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Acknowledges the message, which is then not delivered again. A request gets an empty reply.
    pub fn ack(mut self) -> Settling {
        self.settle(Verdict::Ack)
    }

    /// Acknowledges the message and sends its reply, in one commit. If the message is not a request, the reply is
    /// discarded.
    pub fn reply(mut self, content: impl Into<Content>) -> Settling {
        self.settle(Verdict::Reply(content.into()))
    }

    /// Reports that this attempt failed, so that the message is delivered again.
    ///
    /// The first retry is immediate. Later ones follow a pause that doubles from 200 ms to a minute, during which later
    /// messages overtake this one. After the queue's `max_attempts`, the message becomes a dead letter.
    pub fn nack(mut self) -> Settling {
        self.settle(Verdict::Nack)
    }

    /// As [`nack`](Self::nack), but the message is delivered again with no pause, so later messages do not overtake it.
    /// To back off and still keep the order, wait before calling this.
    pub fn retry(mut self) -> Settling {
        self.settle(Verdict::Retry)
    }

    /// As [`nack`](Self::nack), or as [`retry`](Self::retry) if `keeps_place` is set. If this was the last attempt, the
    /// message's failure includes `reason`.
    #[doc(hidden)]
    pub fn fail(mut self, reason: String, keeps_place: bool) -> Settling {
        self.settle(Verdict::Fail { reason, keeps_place })
    }

    /// As [`release`](Self::release), for work that was started and may have had an effect. The attempt does not count
    /// as failed, but the next one has a higher number.
    #[doc(hidden)]
    pub fn interrupt(mut self) -> Settling {
        self.settle(Verdict::Interrupt)
    }

    /// Rejects a message that can never be processed. It becomes a dead letter at once, and a request fails with
    /// [`Rejected`](crate::Failure::Rejected). The reason is truncated to [`REASON`] bytes.
    pub fn reject(mut self, reason: impl Into<String>) -> Settling {
        self.settle(Verdict::Reject(reason.into()))
    }

    /// Returns a message on which no work was started to its place in the queue. The attempt does not count.
    pub fn release(mut self) -> Settling {
        self.settle(Verdict::Release)
    }

    /// Makes the lease last for `time` from this moment. It becomes a [timed lease](crate::Consuming::lease), if it was
    /// not one.
    pub fn extend(&mut self, time: Duration) -> Settling {
        self.settle(Verdict::Extend(time))
    }

    /// Takes the content out, so that a delivery which waits long for its verdict uses little memory.
    #[doc(hidden)]
    pub fn take_content(&mut self) -> Content {
        std::mem::take(&mut self.message.content)
    }

    /// Drops a delivery without a nack, because a transaction has settled it or its connection is about to close.
    #[doc(hidden)]
    pub fn settled(mut self) {
        self.needs_verdict = false;
        self.client.with(|state| state.note_settled(self.feed, &self.lease));
    }

    fn settle(&mut self, verdict: Verdict) -> Settling {
        let pending = checked(verdict).and_then(|verdict| {
            if matches!(verdict, Verdict::Ack | Verdict::Reply(_)) {
                self.client.check_read(&self.message)?;
            }
            self.needs_verdict = false;
            // Do both under one lock, so that a reconnection finds the lease either outstanding or settled.
            self.client.with(|state| {
                let pending = state.settle(self.lease.clone(), verdict);
                state.note_settled(self.feed, &self.lease);
                pending
            })
        });
        Settling { client: self.client.clone(), pending, timeout: None }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if self.needs_verdict {
            self.settle(Verdict::Nack);
        }
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").field("lease", &self.lease).field("message", &self.message).finish()
    }
}

pub(super) fn check_lease_time(time: Duration) -> Result<(), Invalid> {
    if time.is_zero() || time > LEASE_TIME { Err(Invalid::LeaseTime) } else { Ok(()) }
}

/// Validates a verdict before it joins a frame. The agent would refuse the whole frame for one invalid verdict.
fn checked(mut verdict: Verdict) -> Result<Verdict> {
    match &mut verdict {
        Verdict::Reply(content) => content.check()?,
        Verdict::Extend(time) => check_lease_time(*time)?,
        Verdict::Reject(reason) | Verdict::Fail { reason, .. } => {
            reason.truncate(reason.floor_char_boundary(REASON))
        }
        Verdict::Ack | Verdict::Nack | Verdict::Release | Verdict::Retry | Verdict::Interrupt => {}
    }
    Ok(verdict)
}

/// An acknowledgement or other verdict that is on its way to the agent. Await it to know that it is committed.
///
/// The verdict is sent even if this is not awaited, in one frame with others given at the same time. That is much
/// faster than awaiting each, though the agent may then take 20 ms to commit it. Call [`Client::close`] before the
/// process exits, to wait for such verdicts.
///
/// # Errors
///
/// - [`Lapsed`](crate::ErrorKind::Lapsed): the lease had already ended, and the verdict had no effect.
/// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown): the agent did not confirm the verdict, which may or may not
///   be committed.
pub struct Settling {
    client: Client,
    pending: Result<PendingVerdict>,
    timeout: Option<Duration>,
}

impl Settling {
    pub(super) fn start(client: &Client, lease: &Lease, verdict: Verdict) -> Self {
        let settle = |verdict| client.with(|state| state.settle(lease.clone(), verdict));
        Self { client: client.clone(), pending: checked(verdict).and_then(settle), timeout: None }
    }

    /// Stops waiting for an unreachable agent after this long, with
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.timeout = limit.into();
        self
    }

    fn poll(&mut self, deadline: &mut Deadline, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let PendingVerdict { lapsed, index } = self.pending.as_mut().map_err(|error| error.clone())?;
        loop {
            if let Poll::Ready(answer) = lapsed.poll_unpin(cx) {
                let lapsed = answer.map_err(|_| Error::OutcomeUnknown)??;
                return Poll::Ready(if lapsed.contains(index) { Err(Error::Lapsed) } else { Ok(()) });
            }
            self.client.with(|state| state.is_verdict_awaited = true);
            match ready!(deadline.poll(cx)) {
                // A verdict cannot be withdrawn. A connected agent is about to confirm it, so wait through the grace
                // period.
                OnTimeout::Withdraw if self.client.with(|state| state.is_connected()) => {}
                OnTimeout::Withdraw | OnTimeout::GiveUp => return Poll::Ready(Err(Error::OutcomeUnknown)),
            }
        }
    }
}

impl IntoFuture for Settling {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let mut deadline = Deadline::new(self.timeout);
        Box::pin(poll_fn(move |cx| self.poll(&mut deadline, cx)))
    }
}
