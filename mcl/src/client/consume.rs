//! Taking messages from a queue.

use std::pin::Pin;
use std::task::{self, Context, Poll};
use std::time::Duration;

use futures_util::Stream;
use futures_util::future::BoxFuture;

use super::deadline::{Alarm, Deadline};
use super::settle::check_lease_time;
use super::{Client, Delivery, Error, Result};
use crate::QueueName;
use crate::limits::LEASES;
use crate::protocol::{Answer, Request, RequestId, Tend};

struct Terms {
    prefetch: usize,
    /// The messages that may still be yielded.
    left: u64,
    lease: Option<Duration>,
    timeout: Option<Duration>,
}

/// A consumer about to be started. Set its options, and await it for the [`Consumer`].
#[must_use = "nothing happens until this is awaited"]
pub struct Consuming {
    client: Client,
    queue: Result<QueueName>,
    terms: Terms,
}

impl Consuming {
    pub(super) fn new(client: Client, queue: Result<QueueName>) -> Self {
        Self { client, queue, terms: Terms { prefetch: 1, left: u64::MAX, lease: None, timeout: None } }
    }

    /// Fetches up to this many messages at a time, or fewer while they are large.
    ///
    /// The default is one, and only when the stream is polled: consumers then share work evenly, and an
    /// urgent message is always next. A few thousand is far faster, if verdicts are not awaited one by one.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.terms.prefetch = messages.clamp(1, LEASES / 2);
        self
    }

    /// Ends the stream after this many messages, and never takes more than that from the queue.
    pub fn limit(mut self, messages: impl Into<Option<u64>>) -> Self {
        self.terms.left = messages.into().unwrap_or(u64::MAX);
        self
    }

    /// Takes leases that last this long, whatever becomes of this process or the agent. Any process at the
    /// site can then [settle](Client::ack) them. By default a lease lasts as long as the client.
    pub fn lease(mut self, time: impl Into<Option<Duration>>) -> Self {
        self.terms.lease = time.into();
        self
    }

    /// Ends the stream with [`Error::TimedOut`] once it has waited this long for a message, or with
    /// [`Error::AgentAway`] if the agent does not answer. With no time at all, it drains what is there.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.terms.timeout = limit.into();
        self
    }

    async fn start(self) -> Result<Consumer> {
        let Self { client, queue, terms } = self;
        let queue = queue?;
        terms.lease.map(check_lease_time).transpose()?;
        if queue.is_temporary() {
            // Joining gets no answer, and whoever is told the name must find the queue there.
            let open = Request::Tend(Tend::OpenQueue { queue: queue.clone() });
            match client.ask(&open, terms.timeout).await? {
                Answer::Tended(..) => {}
                other => return Err(Error::instead(other)),
            }
        }
        let feed = client.with(|state| state.consume(queue.clone(), terms.lease))?;
        Ok(Consumer { deadline: Deadline::new(terms.timeout), idle: true, client, queue, feed, terms })
    }
}

impl IntoFuture for Consuming {
    type Output = Result<Consumer>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// A stream of the messages in a queue, which it shares with the queue's other consumers.
///
/// It carries on across a restart of the agent, and does not repeat a [`Delivery`] that the application still
/// holds or has acknowledged. An error is its last item. Dropping it gives back what it had fetched ahead.
#[must_use = "nothing is received unless this is polled"]
pub struct Consumer {
    client: Client,
    queue: QueueName,
    terms: Terms,
    feed: RequestId,
    deadline: Deadline,
    /// Whether nothing has come since the time-out passed.
    idle: bool,
}

impl Consumer {
    /// The queue that it reads.
    pub fn queue(&self) -> &QueueName {
        &self.queue
    }

    fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        let wanted = self.terms.left.min(self.terms.prefetch as u64) as usize;
        loop {
            match self.client.with(|state| state.next_in_feed(self.feed, wanted, cx.waker()))? {
                Poll::Ready(Some((lease, message))) => {
                    self.deadline.progress();
                    self.idle = false;
                    let timed = self.terms.lease.is_some();
                    return Poll::Ready(Ok(Delivery::new(
                        self.client.clone(),
                        self.feed,
                        lease,
                        timed,
                        message,
                    )));
                }
                Poll::Pending => match task::ready!(self.deadline.poll(cx)) {
                    Alarm::Withdraw if self.client.with(|state| state.is_connected()) => {
                        self.idle = true;
                        self.client.with(|state| state.withdraw_feed(self.feed));
                    }
                    Alarm::Withdraw | Alarm::GiveUp => return Poll::Ready(Err(Error::AgentAway)),
                },
                Poll::Ready(None) if self.idle => return Poll::Ready(Err(Error::TimedOut)),
                // Messages crossed the withdrawal, so the queue was not idle after all.
                Poll::Ready(None) => {
                    self.feed = self.client.with(|state| state.renew_feed(self.feed))?;
                    self.deadline = Deadline::new(self.terms.timeout);
                }
            }
        }
    }

    fn end(&mut self) {
        self.terms.left = 0;
        self.client.with(|state| state.abandon_feed(self.feed));
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.terms.left == 0 {
            return Poll::Ready(None);
        }
        let item = task::ready!(self.poll_delivery(cx));
        self.terms.left -= 1;
        if item.is_err() {
            self.end();
        }
        Poll::Ready(Some(item))
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.end();
    }
}
