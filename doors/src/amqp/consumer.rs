//! A link on which a client receives. It fetches from its queue no more than the link's credit, so that a returned message
//! comes first again, and it ends a drain only once the agent has confirmed that nothing is ready.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::definitions::LinkError;
use fe2o3_amqp_types::messaging::{Modified, Outcome};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use waypost_config::filter::{Filter, Subject};
use waypost_mcl::headers::REPLY_OPTIONAL;
use waypost_mcl::{Client, Content, Delivery, Message, QueueName};

use super::broker::{Broker, Peer};
use super::encoding::{Result, error, refusal};
use super::frames::Writer;
use super::message::{self, Reader};
use super::requests::Ticket;
use super::session::Session;
use super::subscriptions::{Active, is_temporary_name};
use crate::budget::{Budget, Share};
use crate::held::Held;

/// The most messages that one link fetches ahead, whatever its credit.
const PREFETCH: u32 = 2048;

/// The bytes after which a link lets the connection's other links have their turns.
const TURN_BYTES: usize = 64 << 10;

/// A client's clock may be so far ahead of the agent's when it drops a message as expired.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The bytes that the broker's own fields may add to a message which was within `max_message`.
pub(super) const ADDED_BYTES: u64 = 64 << 10;

/// The outcome of an attempt that has failed.
pub(super) const FAILED: Outcome = Outcome::Modified(Modified {
    delivery_failed: Some(true),
    undeliverable_here: None,
    message_annotations: None,
});

/// A message that a client has been sent, and has not settled. It has no lease if it was only browsed.
pub(super) struct Unsettled {
    pub(super) held: Option<Held>,
    pub(super) request: Option<Ticket>,
    expires: Option<Instant>,
}

impl Unsettled {
    /// Applies an outcome. The acceptance of a request needs a commit instead.
    pub(super) fn settle(self, outcome: &Outcome) {
        let Some(delivery) = self.held.map(Held::into_delivery) else { return };
        let may_have_expired = self.expires.is_some_and(|time| time <= Instant::now() + CLOCK_SKEW);
        match outcome {
            Outcome::Accepted(_) => delivery.ack(),
            Outcome::Rejected(rejected) => {
                let reason = rejected.error.as_ref().and_then(|it| it.description.as_deref());
                delivery.reject(reason.unwrap_or("its AMQP consumer gave no reason"))
            }
            // The pause after a nack lets the message expire by the agent's clock too.
            Outcome::Modified(Modified { undeliverable_here: Some(true), .. }) if may_have_expired => {
                delivery.nack()
            }
            Outcome::Modified(Modified { undeliverable_here: Some(true), .. }) => {
                delivery.reject("its AMQP consumer called it undeliverable")
            }
            Outcome::Modified(Modified { delivery_failed: Some(true), .. }) => delivery.retry(),
            _ => delivery.release(),
        };
    }

    /// Leaves the lease to end with the connection to the agent, which then looks for the message that was to blame.
    pub(super) fn abandon(self) {
        self.held.into_iter().for_each(|held| held.into_delivery().settled());
    }
}

/// What a link reads.
pub(super) struct Source {
    pub(super) queue: QueueName,
    /// The filter of the consumer, or else of its subscription.
    pub(super) filter: Option<Filter>,
    pub(super) subscription: Option<Arc<Active>>,
    pub(super) is_browsed: bool,
}

impl Source {
    async fn consume(&self, client: &Client) -> Result<waypost_mcl::Consumer> {
        let mut consuming = client.consume(&self.queue);
        if let Some(filter) = self.filter.as_ref().filter(|_| self.subscription.is_none()) {
            consuming = consuming.filter(filter.to_string());
        }
        let consumer = if self.is_browsed { consuming.peek() } else { consuming }.await.map_err(refusal)?;
        consumer.wait_until_joined().await.map_err(refusal)?;
        Ok(consumer)
    }

    /// Whether a subscription has got a message that is not for it: one on another connection's temporary topic, or one that
    /// its filter excludes, from a site that cannot evaluate selectors.
    fn excludes(&self, message: &Message) -> bool {
        let Some((active, topic)) = self.subscription.as_ref().zip(message.topic.as_ref()) else {
            return false;
        };
        let subject = || Subject::new(&message.content, message.priority, message.id.origin(), Some(topic));
        (is_temporary_name(topic.as_str()) && active.definition.pattern.as_str() != topic.as_str())
            || self.filter.as_ref().is_some_and(|filter| !filter.matches(&subject()))
    }
}

/// A message whose large body is being read.
struct Download {
    unsettled: Unsettled,
    message: Message,
    body: BoxFuture<'static, Result<(BytesMut, Share), waypost_mcl::Error>>,
}

/// A message that is ready to be sent. A large one has a share of the memory for such messages.
type Fetched = (Unsettled, Message, Option<Share>);

pub(super) struct Consumer {
    source: Source,
    feed: waypost_mcl::Consumer,
    download: Option<Download>,
    /// Whether the client wants messages to be settled as they are sent.
    pub(super) is_presettled: bool,
    /// The largest message that may be sent, in bytes.
    pub(super) largest: u64,
    /// The outcome of a message that the client settles without one.
    pub(super) default_outcome: Outcome,
}

impl Consumer {
    pub(super) async fn open(client: &Client, source: Source) -> Result<Self> {
        let feed = source.consume(client).await?;
        Ok(Self {
            source,
            feed,
            download: None,
            is_presettled: false,
            largest: u64::MAX,
            default_outcome: FAILED,
        })
    }

    /// Returns what was fetched for credit that the client has taken back.
    pub(super) async fn return_fetched(&mut self, client: &Client) -> Result<()> {
        if !self.source.is_browsed {
            // The old consumer must have returned everything before the new one is served, or the order would change.
            self.download = None;
            self.feed.end();
            client.flush().await.map_err(refusal)?;
            self.feed = self.source.consume(client).await?;
        }
        Ok(())
    }

    /// Sends what is ready, as far as the link has credit. Returns whether more may be ready after the other links' turns.
    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        (broker, peer): (&Broker, &Peer),
        (session, handle): (&mut Session<Unsettled>, u32),
        out: &mut Writer,
    ) -> Result<bool> {
        let mut sent_bytes = 0;
        while let Some((credit, drain)) = session.credit(handle) {
            let next = if credit > 0 {
                self.poll_next(cx, (credit, drain), &broker.downloads)?
            } else {
                Poll::Ready(None)
            };
            let Poll::Ready(Some((mut unsettled, message, share))) = next else {
                if drain && next.is_ready() {
                    session.drained(handle, out)?;
                }
                break;
            };
            let is_request = message.reply_to.is_some() && message.content.header(REPLY_OPTIONAL).is_none();
            let may_reply = unsettled.held.as_ref().filter(|_| is_request && !self.is_presettled);
            unsettled.request = may_reply.map(|held| broker.requests.open(held.lease()));
            let payload = share
                .into_iter()
                .fold(encode(&message, &unsettled, broker, peer), |bytes, share| share.attach(bytes));
            sent_bytes += payload.len();
            self.check_size(payload.len() as u64, &mut unsettled)?;
            if self.is_presettled {
                drop(unsettled.held.take().map(|held| held.into_delivery().ack()));
            }
            session.send(handle, payload, Some(unsettled).filter(|_| !self.is_presettled), out)?;
            if sent_bytes >= TURN_BYTES {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Polls for the next message, with its whole body. Yields `None` at the end of a drain.
    fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
        (credit, drain): (u32, bool),
        budget: &Budget,
    ) -> Poll<Result<Option<Fetched>>> {
        while self.download.is_none() {
            let next =
                ready!(self.feed.poll_within(cx, credit.min(PREFETCH) as usize, drain)).map_err(refusal)?;
            let Some(delivery) = next else { return Poll::Ready(Ok(None)) };
            if self.source.excludes(delivery.message()) {
                delivery.ack();
                continue;
            }
            let body =
                delivery.message().content.large.as_ref().map(|large| (large.size, delivery.download()));
            let (mut unsettled, message) = self.take(delivery);
            let Some((size, pieces)) = body else { return Poll::Ready(Ok(Some((unsettled, message, None)))) };
            self.check_size(size, &mut unsettled)?;
            let share = budget.clone().take(size);
            let body = async move {
                let share = share.await;
                Ok((pieces.try_collect().await?, share))
            };
            self.download = Some(Download { unsettled, message, body: Box::pin(body) });
        }
        let body =
            ready!(self.download.as_mut().expect("the loop ends with a download").body.as_mut().poll(cx));
        let Download { unsettled, mut message, .. } = self.download.take().expect("it was just polled");
        let (body, share) = body.map_err(refusal)?;
        message.content.body = body.freeze();
        Poll::Ready(Ok(Some((unsettled, message, Some(share)))))
    }

    /// Separates a message from its lease, which may be held for long.
    fn take(&self, mut delivery: Delivery) -> (Unsettled, Message) {
        let content: Content = delivery.take_content();
        let mut message = delivery.message().clone();
        message.content = content;
        let expires = message.extra.time_left.map(|left| Instant::now() + left);
        (
            Unsettled {
                held: (!self.source.is_browsed).then(|| Held::new(delivery)),
                request: None,
                expires,
            },
            message,
        )
    }

    /// Fails the link, and the message's attempt, if the message is too large for it.
    fn check_size(&self, size: u64, unsettled: &mut Unsettled) -> Result<()> {
        if size <= self.largest {
            return Ok(());
        }
        let why = format!("a message has {size} bytes, and the limit of this AMQP link is {}", self.largest);
        drop(unsettled.held.take().map(|held| held.into_delivery().fail(why.clone(), false)));
        Err(error(LinkError::MessageSizeExceeded, why))
    }
}

fn encode(message: &Message, unsettled: &Unsettled, broker: &Broker, peer: &Peer) -> Bytes {
    let reader = Reader {
        site: broker.site.name(),
        is_jms: peer.is_jms,
        earlier_deliveries: unsettled.held.as_ref().map_or(0, |held| held.attempt() - 1),
        reply_to: unsettled.request.as_ref().map(Ticket::address),
        now: SystemTime::now(),
    };
    message::write(message, &reader)
}
