//! The [`Sending`] builder, which collects the options of every send, call and publication.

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

/// A builder for a send, call or publication. Set its options, and await it.
///
/// | Made by | Awaiting it gives |
/// |---|---|
/// | [`Client::send`], [`Client::publish`] | the [`MessageId`], once the message is on the agent's disk |
/// | [`Client::call`] | a [`Poller`], once the request is on the agent's disk |
/// | [`Client::send_all`], [`Client::call_all`], [`Client::publish_all`] | a [`Pipeline`], at once |
///
/// With an [`ack`](Sending::ack) level, the result comes when the message has reached that level. Options that are not
/// set come from the [connection's defaults](Client::add_defaults), and then from the site's rules.
///
/// If the future is dropped, a message that is waiting for space is withdrawn. Any other message may already be stored.
///
/// # Errors
///
/// The message may be stored after [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) or
/// [`Closed`](crate::ErrorKind::Closed). It was stored if the error arose in the wait for an `ack` level, as
/// [`Unconfirmed`](crate::ErrorKind::Unconfirmed) and [`Failed`](crate::ErrorKind::Failed) do. A message that the agent
/// refuses is not stored. The common refusals are:
///
/// - [`Invalid`](crate::ErrorKind::Invalid): a name is malformed, or the options contradict each other.
/// - [`TooLarge`](crate::ErrorKind::TooLarge): the body needs [`Client::upload`].
/// - [`NoDestination`](crate::ErrorKind::NoDestination): the local queue cannot be created, or a
///   [`strict`](Sending::strict) send has no known destination.
/// - [`Full`](crate::ErrorKind::Full): no space became free before the [`timeout`](Sending::timeout).
/// - [`Forbidden`](crate::ErrorKind::Forbidden): the client may not send there.
#[must_use = "nothing is sent until this is awaited"]
pub struct Sending<What> {
    /// The first invalid name is kept here until the await, so that options can be chained without a `?` after each.
    envelope: Result<Envelope>,
    what: What,
}

/// The type parameter of a [`Sending`] of one message.
pub struct One(pub(super) Content);

/// The type parameter of a [`Sending`] of one request, whose outcome the site stores for the caller.
pub struct Call(pub(super) Content);

/// The type parameter of a [`Sending`] of a stream of messages.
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
        Ok((self.envelope?.validated()?, self.what))
    }

    fn set<T>(mut self, value: Result<T>, apply: impl FnOnce(&mut Envelope, T)) -> Self {
        self.envelope = self.envelope.and_then(|mut envelope| {
            apply(&mut envelope, value?);
            Ok(envelope)
        });
        self
    }

    /// Sets the priority. A more urgent message overtakes others on every link and in its queue.
    pub fn priority(self, priority: Priority) -> Self {
        self.set(Ok(priority), |envelope, priority| envelope.options.priority = Some(priority))
    }

    /// Sets the quality of service: `best-effort`, `assured` (the default), or the name of a contract in the site's
    /// config.
    pub fn qos(self, qos: impl Named<Qos>) -> Self {
        self.set(qos.named(), |envelope, qos| envelope.options.qos = Some(qos))
    }

    /// Sets the time to live. A message that no consumer has started on by this age becomes a dead letter, and a
    /// request fails with [`Expired`](crate::Failure::Expired).
    ///
    /// The time must be above zero and at most [`LONGEST_TIME`](crate::limits::LONGEST_TIME). A message may expire
    /// late, but never early.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.set(Ok(ttl), |envelope, ttl| envelope.options.ttl = Some(ttl))
    }

    /// Hides the message from consumers until it is this old. It travels to its queue at once, and later messages may
    /// overtake it there. This replaces [`at`](Self::at).
    pub fn delay(self, delay: Duration) -> Self {
        self.set(Ok(Due::After(delay)), |envelope, due| envelope.options.due = Some(due))
    }

    /// Hides the message from consumers until this time, by the destination's clock. It travels to its queue at once,
    /// and later messages may overtake it there. This replaces [`delay`](Self::delay).
    pub fn at(self, time: SystemTime) -> Self {
        let due = Due::At(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        self.set(Ok(due), |envelope, due| envelope.options.due = Some(due))
    }

    /// Sets the order key. Messages from this site to one queue that share a key stay in order whatever their
    /// priorities, and consumers are given them one at a time.
    ///
    /// The key must have from 1 to [`KEY`](crate::limits::KEY) bytes.
    pub fn order_key(self, key: impl Into<String>) -> Self {
        self.set(Ok(key.into()), |envelope, key| envelope.options.order_key = Some(key))
    }

    /// Makes the send safe to repeat for a week, from any process at this site.
    ///
    /// If the site has already seen this id for the same address, it stores nothing and returns the id of the first
    /// message. If the content differs, the send fails with [`DedupConflict`](crate::ErrorKind::DedupConflict).
    ///
    /// The messages of a stream get the ids `ID:1`, `ID:2` and so on, so sending the same stream again stores only the
    /// messages that are missing.
    pub fn dedup_id(self, id: impl Into<String>) -> Self {
        self.set(Ok(Dedup::Id(id.into())), |envelope, dedup| envelope.dedup = Some(dedup))
    }

    /// Retains a publication as the current value of its topic, which later subscribers also receive. The value stays
    /// until this site retains another for the topic, [clears](Client::clear_retained) it, or its time to live ends.
    pub fn retain(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.retain = true)
    }

    /// Makes a publication supersede this site's earlier ones on the same topic, if those were retained or superseding
    /// too. They are dropped wherever they are still waiting to be forwarded.
    pub fn supersede(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.supersede = true)
    }

    /// Sets the [event time](Content::event_time) of each message that has none of its own.
    pub fn event_time(self, time: impl Into<Option<SystemTime>>) -> Self {
        self.set(Ok(time.into()), |envelope, time| envelope.event_time = time)
    }

    /// Fails with [`NoDestination`](crate::ErrorKind::NoDestination) if the address names a site or service that this
    /// site has not heard of, or if no queue would get the message. By default, a message for an unknown site or
    /// service is stored until that appears.
    pub fn strict(self) -> Self {
        self.set(Ok(()), |envelope, ()| envelope.options.strict = true)
    }

    /// Sets how far the message must get before the send returns. The default is [`Ack::Stored`].
    ///
    /// If the message fails before it gets that far, the error is [`Failed`](crate::ErrorKind::Failed). If the time-out
    /// passes first, the error is [`Unconfirmed`](crate::ErrorKind::Unconfirmed), and the message is still on its way.
    pub fn ack(self, level: Ack) -> Self {
        self.set(Ok(level), |envelope, level| envelope.ack = level)
    }

    /// Replaces all the options. The reply address is kept, unless `options` has one.
    #[doc(hidden)]
    pub fn options(self, options: Options) -> Self {
        self.set(Ok(options), |envelope, options| {
            let reply_to = options.reply_to.clone().or(envelope.options.reply_to.take());
            envelope.options = Options { reply_to, ..options };
        })
    }

    /// Adds a header to each message. A message cannot have two headers with the same name.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.set(Ok((name.into(), value.into())), |envelope, header| envelope.headers.push(header))
    }

    /// Routes the message through these sites, in this order, by any path between them.
    pub fn via(self, sites: impl IntoIterator<Item: Named<SiteName>>) -> Self {
        self.set(site_names(sites), |envelope, sites| envelope.options.route.via = sites)
    }

    /// Keeps the message away from these sites. It waits until there is a path without them.
    pub fn avoid(self, sites: impl IntoIterator<Item: Named<SiteName>>) -> Self {
        self.set(site_names(sites), |envelope, sites| envelope.options.route.avoid = sites)
    }

    /// Limits the number of links that the message may cross. It waits until there is a path that is short enough.
    pub fn max_hops(self, hops: impl Into<Option<u8>>) -> Self {
        self.set(Ok(hops.into()), |envelope, hops| envelope.options.route.max_hops = hops)
    }

    /// Gives up when the send has waited this long. In a pipeline, each wait for the next id has this limit.
    ///
    /// The kind of the error says what became of the message:
    ///
    /// - [`Full`](crate::ErrorKind::Full) or [`NoAgent`](crate::ErrorKind::NoAgent): it is not stored.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown): it may be stored.
    /// - [`Unconfirmed`](crate::ErrorKind::Unconfirmed): it is stored, but has not reached its [`ack`](Self::ack)
    ///   level.
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(Ok(limit.into()), |envelope, limit| envelope.timeout = limit)
    }

    /// Calls `handler` with each [`Notice`] about this send, such as that it is a [duplicate](Notice::Duplicate),
    /// before the send returns. The handler runs on the client's background task, so it must not block.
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
    /// Sends the outcome to a queue at any site, as a message that [names the request](crate::Outcome). There is then
    /// nothing to poll, so awaiting the send gives the request's [`MessageId`].
    pub fn reply_to(self, queue: impl Named<Address>) -> Sending<One> {
        let Self { envelope, what: Call(content) } = self.outcome_to(queue);
        Sending { envelope, what: One(content) }
    }
}

impl<S> Sending<Many<S>> {
    /// Takes each message's [dedup id](Self::dedup_id) from `id_of`, which might return one of its headers.
    pub fn dedup_by(self, id_of: impl Fn(&Content) -> String + Send + Sync + 'static) -> Self {
        self.set(Ok(Dedup::By(Box::new(id_of))), |envelope, dedup| envelope.dedup = Some(dedup))
    }

    /// Makes each message a request whose outcome is sent to a queue at any site.
    pub fn reply_to(self, queue: impl Named<Address>) -> Self {
        self.outcome_to(queue)
    }
}

impl IntoFuture for Sending<One> {
    type Output = Result<MessageId>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.envelope?.validated()?.send(self.what.0).await })
    }
}

impl IntoFuture for Sending<Call> {
    type Output = Result<Poller>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let envelope = self.envelope?.validated()?;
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
