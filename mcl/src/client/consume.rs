//! Taking messages from a queue.

use std::pin::Pin;
use std::task::{self, Context, Poll};
use std::time::{Duration, SystemTime};

use futures_util::Stream;
use futures_util::future::BoxFuture;

use super::deadline::{Alarm, Deadline};
use super::settle::check_lease_time;
use super::{Client, Delivery, Error, Result};
use crate::limits::LEASES;
use crate::protocol::{Answer, Peek, Request, RequestId, Rest, Tend, View};
use crate::{Offset, Pattern, QueueName, Subscription};

struct Terms {
    prefetch: usize,
    /// The messages that may still be yielded.
    left: u64,
    lease: Option<Duration>,
    timeout: Option<Duration>,
    filter: Option<String>,
    peek: bool,
    offset: Option<Offset>,
    pattern: Option<Pattern>,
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
        let terms = Terms {
            prefetch: 1,
            left: u64::MAX,
            lease: None,
            timeout: None,
            filter: None,
            peek: false,
            offset: None,
            pattern: None,
        };
        Self { client, queue, terms }
    }

    pub(super) fn subscribed(mut self, pattern: Result<Pattern>) -> Self {
        match pattern {
            Ok(pattern) => self.terms.pattern = Some(pattern),
            Err(error) => self.queue = Err(error),
        }
        self
    }

    /// Takes only the messages for which an expression holds, such as `body.temp > 30`. The rest stay for other
    /// consumers; in a stream, the group passes over what none of its consumers wants.
    pub fn filter(mut self, expression: impl Into<String>) -> Self {
        self.terms.filter = Some(expression.into());
        self
    }

    /// Only looks: no lease is taken, no attempt counted and no group moved. A verdict on such a [`Delivery`] is
    /// [`Lapsed`](crate::ErrorKind::Lapsed).
    pub fn peek(mut self) -> Self {
        self.terms.peek = true;
        self
    }

    /// Reads a stream as a member of this group. Each group gets every message, and its members share them.
    pub fn group(mut self, group: &str) -> Self {
        self.queue = self.queue.and_then(|stream| Ok(stream.with_group(group)?));
        self
    }

    /// Reads a stream from this place. Unless it is to [`peek`](Self::peek), that moves the whole group: once,
    /// when this is awaited. The leases that the group has out then lapse.
    pub fn offset(mut self, offset: impl Into<Option<Offset>>) -> Self {
        self.terms.offset = offset.into().map(|offset| match offset {
            // An earlier time has no encoding.
            Offset::Time(time) => Offset::Time(time.max(SystemTime::UNIX_EPOCH)),
            other => other,
        });
        self
    }

    /// Fetches up to this many messages at a time, or fewer while they are large.
    ///
    /// The default is one, and only when the stream is polled: consumers then share work evenly, and an
    /// urgent message is always next. A few thousand is far faster, if verdicts are not awaited one by one.
    ///
    /// What is fetched ahead costs no attempt if the process dies. It goes back to the queue for other consumers once
    /// the stream has not been polled for five seconds.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.terms.prefetch = messages.clamp(1, LEASES / 2);
        self
    }

    /// Ends the stream after this many messages, and never takes more than that from the queue.
    pub fn count(mut self, messages: impl Into<Option<u64>>) -> Self {
        self.terms.left = messages.into().unwrap_or(u64::MAX);
        self
    }

    /// Takes leases that last this long, whatever becomes of this process or the agent. Any process at the
    /// site can then [settle](Client::ack) them. By default a lease lasts as long as the client.
    pub fn lease(mut self, time: impl Into<Option<Duration>>) -> Self {
        self.terms.lease = time.into();
        self
    }

    /// Ends the stream with [`TimedOut`](crate::ErrorKind::TimedOut) once it has waited this long for a message, or with
    /// [`NoAgent`](crate::ErrorKind::NoAgent) if the agent does not answer. With no time at all, it drains what is there.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.terms.timeout = limit.into();
        self
    }

    async fn start(self) -> Result<Consumer> {
        let Self { client, queue, mut terms } = self;
        let queue = queue?;
        terms.lease.map(check_lease_time).transpose()?;
        // Joining is repeated on each connection, and moving a group must not be. Nor does joining get an
        // answer, and whoever is told the name of a temporary queue must find it there.
        let offset = terms.offset.filter(|_| !terms.peek);
        if offset.is_some() || queue.is_temporary() {
            let open = Request::Tend(Tend::OpenQueue { queue: queue.clone(), offset });
            loop {
                match client.ask(&open, terms.timeout).await? {
                    Answer::Tended(_, Rest::More(_)) => {}
                    Answer::Tended(_, Rest::Done) => break,
                    other => return Err(Error::instead(other)),
                }
            }
        }
        let subscription = terms
            .pattern
            .take()
            .map(|pattern| Subscription::new(queue.clone(), pattern, terms.filter.take()));
        let subscribe = subscription.map(|subscription| Request::Tend(Tend::Subscribe(subscription)));
        if let Some(subscribe) = &subscribe {
            super::topics::count(client.ask(subscribe, terms.timeout).await?)?;
        }
        let peek = terms.peek.then(|| Peek { from: terms.offset, ..Peek::default() });
        let view = View { filter: terms.filter.clone(), peek };
        let feed = client.with(|state| state.consume(queue.clone(), terms.lease, view))?;
        // A temporary queue and its subscription end if the connection is lost for long.
        subscribe.into_iter().for_each(|subscribe| client.with(|state| state.set_sequel(feed, subscribe)));
        Ok(Consumer {
            deadline: Deadline::new(terms.timeout),
            idle: true,
            searching: false,
            client,
            queue,
            feed,
            terms,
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
    /// Whether the agent has said that it is too early to tell that nothing is there.
    searching: bool,
}

impl Consumer {
    /// The queue that it reads.
    pub fn queue(&self) -> &QueueName {
        &self.queue
    }

    /// Waits until the agent has taken it on, or refused it.
    #[doc(hidden)]
    pub async fn seated(&self) -> Result<()> {
        // Answers keep their order, so any will do.
        self.client.ask(&Request::Settle(Vec::new()), None).await?;
        self.client.with(|state| state.feed_refusal(self.feed)).map_or(Ok(()), Err)
    }

    /// From now on it only drains what is there, as if its [time-out](Consuming::timeout) were no time at all.
    #[doc(hidden)]
    pub fn stop_waiting(&mut self) {
        self.terms.timeout = Some(Duration::ZERO);
        self.deadline = Deadline::new(self.terms.timeout);
    }

    fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        let wanted = self.terms.left.min(self.terms.prefetch as u64) as usize;
        loop {
            match self.client.with(|state| state.next_in_feed(self.feed, wanted, cx.waker()))? {
                Poll::Ready(Some((lease, message))) => {
                    self.deadline.progress();
                    self.idle = false;
                    let timed = self.terms.lease.is_some() || self.terms.peek;
                    return Poll::Ready(Ok(Delivery::new(
                        self.client.clone(),
                        self.feed,
                        lease,
                        timed,
                        message,
                    )));
                }
                Poll::Pending if std::mem::take(&mut self.searching) => {
                    self.deadline.progress();
                    self.client.with(|state| state.pause_feed(self.feed));
                }
                Poll::Pending => match task::ready!(self.deadline.poll(cx)) {
                    Alarm::Withdraw if self.client.with(|state| state.is_connected()) => {
                        self.idle = true;
                        self.client.with(|state| state.pause_feed(self.feed));
                    }
                    Alarm::Withdraw | Alarm::GiveUp => return Poll::Ready(Err(Error::AgentAway)),
                },
                Poll::Ready(None) => match self.client.with(|state| state.unpause_feed(self.feed)) {
                    // Messages crossed the pause, so the queue was not idle after all.
                    _ if !self.idle => self.deadline = Deadline::new(self.terms.timeout),
                    true => self.searching = true,
                    false => return Poll::Ready(Err(Error::TimedOut)),
                },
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
