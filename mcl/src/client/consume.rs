//! The [`Consumer`] stream and its builder.
//!
//! This module handles options and time-outs. Credit and prefetched messages are kept in the client's state, in
//! `state/feed.rs`, so that they survive a reconnection.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{self, Context, Poll};
use std::time::{Duration, SystemTime};

use futures_util::Stream;
use futures_util::future::BoxFuture;

use super::deadline::{Deadline, OnTimeout};
use super::settle::check_lease_time;
use super::{Client, Delivery, Error, Result};
use crate::limits::LEASES;
use crate::protocol::{Admin, Answer, Peek, Request, RequestId, Rest, View};
use crate::{Lease, Message, Offset, Pattern, QueueName, Subscription};

struct ConsumeOptions {
    prefetch: usize,
    /// How many messages the application processes together.
    batch: usize,
    /// How many more messages the consumer may yield.
    left: u64,
    lease: Option<Duration>,
    timeout: Option<Duration>,
    filter: Option<String>,
    peek: bool,
    offset: Option<Offset>,
    pattern: Option<Pattern>,
}

/// A builder for a [`Consumer`]. Set its options, and await it.
///
/// If the agent refuses the consumer, for example for an invalid filter or an unknown queue, the error is usually the
/// first item of the stream instead of the result of the await.
#[must_use = "nothing happens until this is awaited"]
pub struct Consuming {
    client: Client,
    queue: Result<QueueName>,
    options: ConsumeOptions,
}

impl Consuming {
    pub(super) fn new(client: Client, queue: Result<QueueName>) -> Self {
        let options = ConsumeOptions {
            prefetch: 1,
            batch: 1,
            left: u64::MAX,
            lease: None,
            timeout: None,
            filter: None,
            peek: false,
            offset: None,
            pattern: None,
        };
        Self { client, queue, options }
    }

    /// Makes the consumer subscribe its queue to `pattern` before it starts.
    pub(super) fn subscribed(mut self, pattern: Result<Pattern>) -> Self {
        match pattern {
            Ok(pattern) => self.options.pattern = Some(pattern),
            Err(error) => self.queue = Err(error),
        }
        self
    }

    /// Receives only the messages that match an expression, such as `body.temp > 30`.
    ///
    /// In a queue, the other messages stay for other consumers. In a stream, the group skips the messages that match
    /// none of its consumers.
    pub fn filter(mut self, expression: impl Into<String>) -> Self {
        self.options.filter = Some(expression.into());
        self
    }

    /// Reads messages without consuming them: no lease is taken, no attempt is counted and no group moves. Settling
    /// such a [`Delivery`] fails with [`Lapsed`](crate::ErrorKind::Lapsed).
    pub fn peek(mut self) -> Self {
        self.options.peek = true;
        self
    }

    /// Reads a stream as a member of a consumer group. Each group gets every message, and shares them among its
    /// members.
    pub fn group(mut self, group: &str) -> Self {
        self.queue = self.queue.and_then(|stream| Ok(stream.with_group(group)?));
        self
    }

    /// Reads a stream from this position.
    ///
    /// Unless the consumer only [peeks](Self::peek), this moves its whole group, and the group's outstanding leases
    /// lapse. The group moves once, when the builder is awaited, and not again after a reconnection.
    pub fn offset(mut self, offset: impl Into<Option<Offset>>) -> Self {
        self.options.offset = offset.into().map(|offset| match offset {
            // A time before 1970 cannot be encoded.
            Offset::Time(time) => Offset::Time(time.max(SystemTime::UNIX_EPOCH)),
            other => other,
        });
        self
    }

    /// Fetches up to this many messages at a time, or fewer while they are large.
    ///
    /// By default the consumer fetches one message, and only when it is polled. Consumers then share work evenly, and
    /// an urgent message is always next. A prefetch of a few thousand is much faster, provided that acknowledgements
    /// are not awaited one by one.
    ///
    /// A prefetched message does not count as a failed attempt if the process dies. If the stream is not polled for
    /// five seconds, prefetched messages return to the queue for other consumers.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.options.prefetch = messages.clamp(1, LEASES / 2);
        self
    }

    /// As [`prefetch`](Self::prefetch), for an application that processes up to this many messages in one transaction.
    #[doc(hidden)]
    pub fn in_batches(self, messages: usize) -> Self {
        let mut consuming = self.prefetch(messages);
        consuming.options.batch = consuming.options.prefetch;
        consuming
    }

    /// Ends the stream after this many messages. The consumer never fetches more than that from the queue.
    pub fn count(mut self, messages: impl Into<Option<u64>>) -> Self {
        self.options.left = messages.into().unwrap_or(u64::MAX);
        self
    }

    /// Takes timed leases, which last this long even if this process or the agent stops. Any process at the site can
    /// [settle](Client::ack) a timed lease.
    ///
    /// By default a lease lasts as long as the client's connection. The time must be above zero and at most
    /// [`LEASE_TIME`](crate::limits::LEASE_TIME).
    pub fn lease(mut self, time: impl Into<Option<Duration>>) -> Self {
        self.options.lease = time.into();
        self
    }

    /// Ends the stream with an error after this long without a message: [`TimedOut`](crate::ErrorKind::TimedOut) if the
    /// queue has nothing for this consumer, or [`NoAgent`](crate::ErrorKind::NoAgent) if the agent does not answer.
    ///
    /// With a time-out of zero, the consumer drains the messages that are ready and then ends.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.options.timeout = limit.into();
        self
    }

    async fn start(self) -> Result<Consumer> {
        let Self { client, queue, mut options } = self;
        let queue = queue?;
        options.lease.map(check_lease_time).transpose()?;
        // Two cases need a request of their own before `Consume`. Moving a group must happen once, but `Consume` is
        // repeated on each connection. A temporary queue must exist before its name is given out, but `Consume` gets no
        // answer.
        let offset = options.offset.filter(|_| !options.peek);
        if offset.is_some() || queue.is_temporary() {
            let open = Request::Admin(Admin::OpenQueue { queue: queue.clone(), offset });
            loop {
                match client.ask(&open, options.timeout).await? {
                    Answer::Processed(_, Rest::More(_)) => {}
                    Answer::Processed(_, Rest::Done) => break,
                    other => return Err(Error::from_answer(other)),
                }
            }
        }
        let subscription = options
            .pattern
            .take()
            .map(|pattern| Subscription::new(queue.clone(), pattern, options.filter.take()));
        let subscribe = subscription.map(|subscription| Request::Admin(Admin::Subscribe(subscription)));
        if let Some(subscribe) = &subscribe {
            super::topics::count(client.ask(subscribe, options.timeout).await?)?;
        }
        let peek = options.peek.then(|| Peek { from: options.offset, ..Peek::default() });
        let view = View { filter: options.filter.clone(), peek };
        let feed = client.with(|state| state.consume(queue.clone(), options.lease, view))?;
        client.with(|state| state.set_batch(feed, options.batch));
        // The agent deletes a temporary queue and its subscription during a long disconnection, so subscribe again
        // after each reconnection.
        if let Some(subscribe) = subscribe {
            client.with(|state| state.set_after_rejoin(feed, subscribe));
        }
        Ok(Consumer {
            deadline: Deadline::new(options.timeout),
            idle: true,
            searching: false,
            loading: None,
            client,
            queue,
            feed,
            options,
        })
    }
}

impl IntoFuture for Consuming {
    type Output = Result<Consumer>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// A stream of the messages in a queue. Several consumers of one queue share its messages.
///
/// More urgent messages come first, and messages of one priority come in the order in which they entered the queue. A
/// message that is delivered again may be overtaken by later ones: see [`Delivery::nack`].
///
/// The stream continues across a restart of the agent, and does not repeat a [`Delivery`] that the application still
/// has or has acknowledged. After an error, the stream ends. Dropping the consumer returns its prefetched messages to
/// the queue.
#[must_use = "nothing is received unless this is polled"]
pub struct Consumer {
    client: Client,
    queue: QueueName,
    options: ConsumeOptions,
    feed: RequestId,
    deadline: Deadline,
    /// Whether no message has arrived since the time-out passed.
    idle: bool,
    /// Whether the agent was still searching the queue when it last paused this consumer, so a match may yet come.
    searching: bool,
    /// The next delivery, while its large body is being read. The mutex only keeps this type `Sync`.
    loading: Option<Mutex<BoxFuture<'static, Result<Delivery>>>>,
}

impl Consumer {
    /// The name of the queue that this consumer reads.
    pub fn queue(&self) -> &QueueName {
        &self.queue
    }

    /// Waits until the agent has accepted the consumer, and fails if the agent refused it.
    #[doc(hidden)]
    pub async fn wait_until_joined(&self) -> Result<()> {
        // The agent answers in order, so the answer to an empty request proves that it has handled `Consume`.
        self.client.flush().await?;
        self.client.with(|state| state.feed_refusal(self.feed)).map_or(Ok(()), Err)
    }

    /// Sets the [time-out](Consuming::timeout) to zero, so that the stream drains the ready messages and then ends.
    #[doc(hidden)]
    pub fn stop_waiting(&mut self) {
        self.options.timeout = Some(Duration::ZERO);
        self.deadline = Deadline::new(self.options.timeout);
    }

    /// Polls for the next delivery, and fetches no more than `credit` messages. With `drain`, it yields `None` once the
    /// agent has confirmed that no message is ready, and can be polled again afterwards.
    #[doc(hidden)]
    pub fn poll_within(
        &mut self,
        cx: &mut Context<'_>,
        credit: usize,
        drain: bool,
    ) -> Poll<Result<Option<Delivery>>> {
        loop {
            match self.client.with(|state| state.next_in_feed(self.feed, credit, cx.waker()))? {
                Poll::Ready(Some((lease, message))) => {
                    return Poll::Ready(Ok(Some(self.deliver(lease, message))));
                }
                Poll::Pending => {
                    self.idle = drain && (self.client.with(|state| state.pause_feed(self.feed)) || self.idle);
                    return Poll::Pending;
                }
                Poll::Ready(None) => {
                    let is_searching = self.client.with(|state| state.unpause_feed(self.feed));
                    if std::mem::take(&mut self.idle) && drain && !is_searching {
                        return Poll::Ready(Ok(None));
                    }
                }
            }
        }
    }

    fn deliver(&mut self, lease: Lease, message: Message) -> Delivery {
        self.idle = false;
        let timed = self.options.lease.is_some() || self.options.peek;
        Delivery::new(self.client.clone(), self.feed, lease, timed, message)
    }

    /// Polls for the next delivery. When the time-out passes, the feed is paused, and the agent's answer to the pause
    /// says whether the queue was really empty.
    fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        let wanted = self.options.left.min(self.options.prefetch as u64) as usize;
        loop {
            match self.client.with(|state| state.next_in_feed(self.feed, wanted, cx.waker()))? {
                Poll::Ready(Some((lease, message))) => {
                    self.deadline.progress();
                    return Poll::Ready(Ok(self.deliver(lease, message)));
                }
                Poll::Pending if std::mem::take(&mut self.searching) => {
                    self.deadline.progress();
                    self.client.with(|state| state.pause_feed(self.feed));
                }
                Poll::Pending => match task::ready!(self.deadline.poll(cx)) {
                    OnTimeout::Withdraw if self.client.with(|state| state.is_connected()) => {
                        self.idle = true;
                        self.client.with(|state| state.pause_feed(self.feed));
                    }
                    OnTimeout::Withdraw | OnTimeout::GiveUp => return Poll::Ready(Err(Error::AgentAway)),
                },
                Poll::Ready(None) => match self.client.with(|state| state.unpause_feed(self.feed)) {
                    // Messages arrived while the pause was on its way, so the queue was not idle after all.
                    _ if !self.idle => self.deadline = Deadline::new(self.options.timeout),
                    true => self.searching = true,
                    false => return Poll::Ready(Err(Error::TimedOut)),
                },
            }
        }
    }

    /// Polls for the next delivery, with its body in memory if the client loads that.
    fn poll_loaded(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        let loading = match &mut self.loading {
            Some(loading) => loading,
            None => match task::ready!(self.poll_delivery(cx))? {
                delivery if self.client.loads(delivery.message()) => {
                    self.loading.insert(Mutex::new(Box::pin(delivery.loaded())))
                }
                delivery => return Poll::Ready(Ok(delivery)),
            },
        };
        let loaded =
            task::ready!(loading.get_mut().unwrap_or_else(PoisonError::into_inner).as_mut().poll(cx));
        self.loading = None;
        self.deadline.progress();
        Poll::Ready(loaded)
    }

    /// Ends the stream, and returns its prefetched messages to the queue.
    #[doc(hidden)]
    pub fn end(&mut self) {
        self.options.left = 0;
        self.client.with(|state| state.abandon_feed(self.feed));
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.options.left == 0 {
            return Poll::Ready(None);
        }
        let item = task::ready!(self.poll_loaded(cx));
        self.options.left -= 1;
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
