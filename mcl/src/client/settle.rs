//! A message in the application's hands, and the verdict on it.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::Stream;

use super::deadline::{Alarm, Deadline};
use super::state::Receipt;
use super::{Client, Error, Result};
use crate::limits::{LEASE_TIME, REASON};
use crate::protocol::{RequestId, Verdict};
use crate::{Content, Invalid, Lease, Message};

/// A message, and the lease that keeps it from other consumers.
///
/// It stays in its queue until it is acknowledged, replied to or rejected. Dropping it without a verdict, as
/// an early return or a panic does, counts as [`nack`](Self::nack), unless its lease is timed.
pub struct Delivery {
    client: Client,
    feed: RequestId,
    lease: Lease,
    /// Whether the lease has neither a verdict nor a time at which it lapses.
    needs_verdict: bool,
    message: Message,
}

impl Delivery {
    pub(super) fn new(client: Client, feed: RequestId, lease: Lease, timed: bool, message: Message) -> Self {
        Self { client, feed, lease, needs_verdict: !timed, message }
    }

    /// The message, with its id, priority and headers.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message's body, unless that is [large](Content::large).
    pub fn body(&self) -> &Bytes {
        self.message.body()
    }

    /// The message's body in pieces, whether it is [large](Content::large) or not: see [`Client::download`].
    pub fn download(&self) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        self.client.download(&self.message.content)
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.lease.attempt()
    }

    /// The lease, by which another process can settle the message if the lease is timed.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// It is done. A request gets an empty reply.
    pub fn ack(mut self) -> Settling {
        self.settle(Verdict::Ack)
    }

    /// It is done, and this is its reply: both in one commit. If it is no request, the reply goes nowhere.
    pub fn reply(mut self, content: impl Into<Content>) -> Settling {
        self.settle(Verdict::Reply(content.into()))
    }

    /// This attempt failed. The message is delivered again, after a pause from the second failure on.
    pub fn nack(mut self) -> Settling {
        self.settle(Verdict::Nack)
    }

    /// As [`nack`](Self::nack), but with no pause, in which later messages would overtake it. To back off and keep
    /// the order, wait first.
    pub fn retry(mut self) -> Settling {
        self.settle(Verdict::Retry)
    }

    /// As [`nack`](Self::nack), or with `keeps_place` as [`retry`](Self::retry). If this was the last attempt, the
    /// message's failure gives the reason.
    #[doc(hidden)]
    pub fn fail(mut self, reason: String, keeps_place: bool) -> Settling {
        self.settle(Verdict::Fail { reason, keeps_place })
    }

    /// As [`release`](Self::release), after work that may have had an effect. The next attempt has a higher number.
    #[doc(hidden)]
    pub fn interrupt(mut self) -> Settling {
        self.settle(Verdict::Interrupt)
    }

    /// It can never be done. It becomes a dead letter, and its caller gets a failure with this reason.
    pub fn reject(mut self, reason: impl Into<String>) -> Settling {
        self.settle(Verdict::Reject(reason.into()))
    }

    /// No work on it was begun. It goes back to its place, and the attempt does not count.
    pub fn release(mut self) -> Settling {
        self.settle(Verdict::Release)
    }

    /// Makes the lease a timed one that lasts this long from now.
    pub fn extend(&mut self, time: Duration) -> Settling {
        self.settle(Verdict::Extend(time))
    }

    /// Lets go of a message that a transaction has settled.
    pub(super) fn settled(mut self) {
        self.needs_verdict = false;
        self.client.with(|state| state.let_go(self.feed, &self.lease));
    }

    fn settle(&mut self, verdict: Verdict) -> Settling {
        let receipt = checked(verdict).and_then(|verdict| {
            self.needs_verdict = false;
            // Under one lock: a new connection must find the lease either held or settled.
            self.client.with(|state| {
                let receipt = state.settle(self.lease.clone(), verdict);
                state.let_go(self.feed, &self.lease);
                receipt
            })
        });
        Settling { client: self.client.clone(), receipt, timeout: None }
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

/// The agent would refuse the whole frame for one bad verdict, and the others in it have done no wrong.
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

/// A verdict on its way to the agent. Await it to know that it is committed, or that it came too late
/// ([`Lapsed`](crate::ErrorKind::Lapsed)).
///
/// It is sent whether or not it is awaited, in one frame with the others of the moment. If it is not, the agent
/// may take 20 ms to commit it. Before the process exits, [`Client::close`] waits for those.
pub struct Settling {
    client: Client,
    receipt: Result<Receipt>,
    timeout: Option<Duration>,
}

impl Settling {
    pub(super) fn start(client: &Client, lease: &Lease, verdict: Verdict) -> Self {
        let settle = |verdict| client.with(|state| state.settle(lease.clone(), verdict));
        Self { client: client.clone(), receipt: checked(verdict).and_then(settle), timeout: None }
    }

    /// Stops waiting for an agent that is away after this long, with [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.timeout = limit.into();
        self
    }

    fn poll(&mut self, deadline: &mut Deadline, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Receipt { lapsed, index } = self.receipt.as_mut().map_err(|error| error.clone())?;
        loop {
            if let Poll::Ready(answer) = lapsed.poll_unpin(cx) {
                let lapsed = answer.map_err(|_| Error::OutcomeUnknown)??;
                return Poll::Ready(if lapsed.contains(index) { Err(Error::Lapsed) } else { Ok(()) });
            }
            self.client.with(|state| state.in_a_hurry = true);
            match ready!(deadline.poll(cx)) {
                // A verdict cannot be withdrawn, but an agent that is there is about to confirm it.
                Alarm::Withdraw if self.client.with(|state| state.is_connected()) => {}
                Alarm::Withdraw | Alarm::GiveUp => return Poll::Ready(Err(Error::OutcomeUnknown)),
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
