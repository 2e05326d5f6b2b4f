//! The builder behind every send and call.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::Stream;
use futures_util::future::BoxFuture;

use super::envelope::{Dedup, Envelope};
use super::{Client, Named, Pipeline, Poller, Result};
use crate::{
    Ack, Address, Content, Due, MessageId, Notice, Options, Priority, Qos, Recipients, ReplyTo, SiteName,
};

/// A send or call about to be made. Set its options, and await it.
///
/// | Made by | Awaiting it gives |
/// |---|---|
/// | [`Client::send`] | the [`MessageId`], once the message is on the agent's disk, or at its [`ack`](Sending::ack) level |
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

impl From<One> for Content {
    fn from(one: One) -> Self {
        one.0
    }
}

impl From<Call> for Content {
    fn from(call: Call) -> Self {
        call.0
    }
}

impl<What> Sending<What> {
    pub(super) fn new(
        client: &Client,
        to: Result<Recipients>,
        reply_to: Option<ReplyTo>,
        what: What,
    ) -> Self {
        let options = Options { reply_to, ..Options::default() };
        Self { envelope: to.map(|to| Envelope::new(client.clone(), to, options)), what }
    }

    pub(super) fn into_parts(self) -> Result<(Envelope, What)> {
        Ok((self.envelope?.sealed()?, self.what))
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

    /// How hard the mesh tries: best effort, assured, or under a contract of the site's.
    pub fn qos(self, qos: impl Named<Qos>) -> Self {
        self.set(qos.named(), |envelope, qos| envelope.options.qos = Some(qos))
    }

    /// The age after which no consumer starts on it. It then becomes a dead letter, and a request fails.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.set(Ok(ttl), |envelope, ttl| envelope.options.ttl = Some(ttl))
    }

    /// Hides it in its queue until it is this old. It travels at once. This replaces [`at`](Self::at).
    pub fn delay(self, delay: Duration) -> Self {
        self.set(Ok(Due::After(delay)), |envelope, due| envelope.options.due = Some(due))
    }

    /// Hides it in its queue until this time, by its destination's clock. This replaces [`delay`](Self::delay).
    pub fn at(self, time: SystemTime) -> Self {
        let due = Due::At(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        self.set(Ok(due), |envelope, due| envelope.options.due = Some(due))
    }

    /// Messages with one key keep their order whatever their priority, and are worked on one at a time.
    pub fn order_key(self, key: impl Into<String>) -> Self {
        self.set(Ok(key.into()), |envelope, key| envelope.options.order_key = Some(key))
    }

    /// Makes it safe to send again, for a week: the site stores nothing for an id that it has had for this
    /// address, and gives the first message's id. Other content under the same id is refused.
    ///
    /// The messages of a stream get `ID:1`, `ID:2` and so on, so that a rerun resumes where the last stopped.
    pub fn dedup_id(self, id: impl Into<String>) -> Self {
        self.set(Ok(Dedup::Id(id.into())), |envelope, dedup| envelope.dedup = Some(dedup))
    }

    /// Keeps a publication as the value of its topic, for later subscriptions, until the next replaces it or its
    /// time to live ends.
    pub fn retain(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.retain = true)
    }

    /// Drops, wherever they still wait to travel, this site's earlier publications on the topic that were retained
    /// or superseded others.
    pub fn supersede(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.supersede = true)
    }

    /// Gives each message this [event time](Content::event_time), unless it has its own.
    pub fn event_time(self, time: impl Into<Option<SystemTime>>) -> Self {
        self.set(Ok(time.into()), |envelope, time| envelope.event_time = time)
    }

    /// Refuses it if it names a site that is not on the map, where it would otherwise wait for that site.
    pub fn strict(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.strict = true)
    }

    /// How far it must have got before its id is given. If it fails on the way, the error is
    /// [`Failed`](crate::ErrorKind::Failed), with the cause.
    pub fn ack(self, level: Ack) -> Self {
        self.set(Ok(level), |envelope, level| envelope.ack = level)
    }

    /// Replaces all the options. Where the outcome goes stays as it is, unless they say.
    #[doc(hidden)]
    pub fn options(self, options: Options) -> Self {
        self.set(Ok(options), |envelope, options| {
            let reply_to = options.reply_to.clone().or(envelope.options.reply_to.take());
            envelope.options = Options { reply_to, ..options };
        })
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

    /// Gives up when a message has been next in line for this long without getting its id. The error says what
    /// is known: after [`Full`](crate::ErrorKind::Full) or [`NoAgent`](crate::ErrorKind::NoAgent) it is not stored,
    /// after [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) it may be, and after
    /// [`Unconfirmed`](crate::ErrorKind::Unconfirmed) it is.
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(Ok(limit.into()), |envelope, limit| envelope.timeout = limit)
    }

    /// Calls `handler` with each remark that the agent has about it, such as that it is a
    /// [duplicate](Notice::Duplicate), before its id is given.
    pub fn on_notice(self, handler: impl Fn(&Notice) + Send + Sync + 'static) -> Self {
        self.set(Ok(handler), |envelope, handler| envelope.on_notice = Some(Arc::new(handler)))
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
    /// Gives each message the [dedup id](Self::dedup_id) that `id_of` finds for it, such as one of its headers.
    pub fn dedup_by(self, id_of: impl Fn(&Content) -> String + Send + Sync + 'static) -> Self {
        self.set(Ok(Dedup::By(Box::new(id_of))), |envelope, dedup| envelope.dedup = Some(dedup))
    }

    /// Makes each message a request whose outcome is sent to a queue, at any site.
    pub fn reply_to(self, queue: impl Named<Address>) -> Self {
        self.outcome_to(queue)
    }
}

impl IntoFuture for Sending<One> {
    type Output = Result<MessageId>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.envelope?.sealed()?.send(self.what.0).await })
    }
}

impl IntoFuture for Sending<Call> {
    type Output = Result<Poller>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let envelope = self.envelope?.sealed()?;
            Ok(envelope.client.poller(envelope.send(self.what.0).await?))
        })
    }
}

impl<S: Stream<Item: Into<Content>>> IntoFuture for Sending<Many<S>> {
    type Output = Result<Pipeline<S>>;
    type IntoFuture = Ready<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        ready(self.into_parts().map(|(envelope, Many(source))| Pipeline::new(envelope, source)))
    }
}
