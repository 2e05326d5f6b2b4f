//! The builder behind every send and call.

use std::future::{Ready, ready};
use std::time::Duration;

use futures_util::Stream;
use futures_util::future::BoxFuture;

use super::exchange::Exchange;
use super::{Client, Error, Named, Pipeline, Poller, Result};
use crate::protocol::{Answer, Batch, Request};
use crate::{Address, Content, Invalid, MessageId, Options, Priority, ReplyTo, SiteName};

/// What is common to the messages of one send.
pub(super) struct Envelope {
    client: Client,
    to: Address,
    options: Options,
    headers: Vec<(String, String)>,
    timeout: Option<Duration>,
}

impl Envelope {
    pub(super) fn client(&self) -> &Client {
        &self.client
    }

    /// Adds the common headers to a message, and checks it.
    pub(super) fn prepare(&self, mut content: Content) -> Result<Content, Invalid> {
        content.headers.extend_from_slice(&self.headers);
        content.check().map(|()| content)
    }

    pub(super) fn start(&self, messages: Vec<Content>, pipeline: Option<u64>) -> Result<Exchange> {
        let batch = Batch {
            to: self.to.clone(),
            options: self.options.clone(),
            pipeline,
            messages,
            dedup_ids: Vec::new(),
        };
        Exchange::start(&self.client, &Request::Send(batch), self.timeout)
    }

    fn checked(self) -> Result<Self> {
        self.options.route.check(self.to.site())?;
        self.prepare(Content::default())?;
        Ok(self)
    }

    async fn send(&self, content: Content) -> Result<MessageId> {
        match self.start(vec![self.prepare(content)?], None)?.answer().await? {
            Answer::Accepted { first, .. } => Ok(first),
            other => Err(Error::instead(other)),
        }
    }
}

/// A send or call about to be made. Set its options, and await it.
///
/// | Made by | Awaiting it gives |
/// |---|---|
/// | [`Client::send`] | the [`MessageId`], once the message is on the agent's disk |
/// | [`Client::call`] | a [`Poller`], as soon; with [`reply_to`](Sending::reply_to), the [`MessageId`] |
/// | [`Client::send_all`], [`Client::call_all`] | a [`Pipeline`], at once |
///
/// If the future is dropped, a message that waits for room is withdrawn; one that did not wait may be stored.
#[must_use = "nothing is sent until this is awaited"]
pub struct Sending<What> {
    /// A wrong name is kept until the await, so that options chain without a `?` each.
    envelope: Result<Envelope>,
    what: What,
}

/// Marks the [`Sending`] of one message.
pub struct One(pub(super) Content);

/// Marks the [`Sending`] of one request whose outcome is kept for the caller.
pub struct Call(pub(super) Content);

/// Marks the [`Sending`] of a stream of messages.
pub struct Many<S>(pub(super) S);

impl<What> Sending<What> {
    pub(super) fn new(client: &Client, to: Result<Address>, reply_to: Option<ReplyTo>, what: What) -> Self {
        let options = Options { reply_to, ..Options::default() };
        let envelope =
            |to| Envelope { client: client.clone(), to, options, headers: Vec::new(), timeout: None };
        Self { envelope: to.map(envelope), what }
    }

    fn set<T>(mut self, value: Result<T>, apply: impl FnOnce(&mut Envelope, T)) -> Self {
        self.envelope = self.envelope.and_then(|mut envelope| {
            apply(&mut envelope, value?);
            Ok(envelope)
        });
        self
    }

    /// How urgent it is.
    pub fn priority(self, priority: Priority) -> Self {
        self.set(Ok(priority), |envelope, priority| envelope.options.priority = Some(priority))
    }

    /// Adds a header to each message.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.set(Ok((name.into(), value.into())), |envelope, header| envelope.headers.push(header))
    }

    /// Passes these sites, in this order, by any path between them.
    pub fn via(self, sites: impl IntoIterator<Item: Named<SiteName>>) -> Self {
        self.set(site_names(sites), |envelope, sites| envelope.options.route.via = sites)
    }

    /// Never passes these sites.
    pub fn avoid(self, sites: impl IntoIterator<Item: Named<SiteName>>) -> Self {
        self.set(site_names(sites), |envelope, sites| envelope.options.route.avoid = sites)
    }

    /// Waits for a path of at most this many links.
    pub fn max_hops(self, hops: impl Into<Option<u8>>) -> Self {
        self.set(Ok(hops.into()), |envelope, hops| envelope.options.route.max_hops = hops)
    }

    /// Gives up when a message has been next in line for this long without being stored. The error says what
    /// is known: after [`Full`](Error::Full) or [`AgentAway`](Error::AgentAway) it is not stored, and after
    /// [`OutcomeUnknown`](Error::OutcomeUnknown) it may be.
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(Ok(limit.into()), |envelope, limit| envelope.timeout = limit)
    }

    fn outcome_to(self, queue: impl Named<Address>) -> Self {
        self.set(queue.named(), |envelope, queue| envelope.options.reply_to = Some(ReplyTo::Queue(queue)))
    }
}

fn site_names(sites: impl IntoIterator<Item: Named<SiteName>>) -> Result<Vec<SiteName>> {
    sites.into_iter().map(Named::named).collect()
}

impl Sending<Call> {
    /// Has the outcome sent to a queue, at any site, as a message that [names the request](crate::Outcome).
    /// There is then nothing to poll.
    pub fn reply_to(self, queue: impl Named<Address>) -> Sending<One> {
        let Self { envelope, what: Call(content) } = self.outcome_to(queue);
        Sending { envelope, what: One(content) }
    }
}

impl<S> Sending<Many<S>> {
    /// Makes each message a request whose outcome is sent to a queue, at any site.
    pub fn reply_to(self, queue: impl Named<Address>) -> Self {
        self.outcome_to(queue)
    }
}

impl IntoFuture for Sending<One> {
    type Output = Result<MessageId>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.envelope?.checked()?.send(self.what.0).await })
    }
}

impl IntoFuture for Sending<Call> {
    type Output = Result<Poller>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let envelope = self.envelope?.checked()?;
            Ok(envelope.client.poller(envelope.send(self.what.0).await?))
        })
    }
}

impl<S: Stream<Item: Into<Content>>> IntoFuture for Sending<Many<S>> {
    type Output = Result<Pipeline<S>>;
    type IntoFuture = Ready<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        ready(self.envelope.and_then(Envelope::checked).map(|envelope| Pipeline::new(envelope, self.what.0)))
    }
}
