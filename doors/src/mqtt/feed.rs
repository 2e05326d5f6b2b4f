//! Reads the messages that go out over MQTT from a queue of the agent, each with its whole body.

use std::num::NonZeroU16;
use std::ops::Deref;

use bytes::{Bytes, BytesMut};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Content, Delivery, Error, Pattern, QueueName};

/// A delivery that returns to its place when it is dropped, and uses no attempt. Connections end all the time, through no
/// fault of their messages.
pub(super) struct Held(Option<Box<Delivery>>);

impl Held {
    pub(super) fn into_delivery(mut self) -> Delivery {
        *self.0.take().expect("only this method and `drop` take the delivery")
    }

    /// A packet id that is the same whenever the message is delivered again, even after a crash.
    pub(super) fn packet_id(&self) -> NonZeroU16 {
        NonZeroU16::MIN.saturating_add((self.lease().place().offset % u64::from(u16::MAX)) as u16)
    }
}

impl Deref for Held {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        self.0.as_ref().expect("the delivery is there until the end")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        drop(self.0.take().map(|delivery| delivery.interrupt()));
    }
}

/// A message with its body. A body that is too large or damaged has the reason in its place.
pub(super) type Item = (Held, Result<Bytes, String>);

pub(super) type Feed = BoxStream<'static, Result<Item, Error>>;

pub(super) fn open(client: &Client, queue: &QueueName, prefetch: usize, max_bytes: u64) -> Feed {
    let (consuming, client) = (client.consume(queue).prefetch(prefetch), client.clone());
    let deliveries = stream::once(consuming.into_future()).try_flatten();
    let with_body = move |delivery: Delivery| {
        let held = Held(Some(Box::new(delivery)));
        let content = &held.message().content;
        let (inline, large) =
            (content.body.clone(), content.large.is_some().then(|| (client.clone(), content.clone())));
        async move {
            let Some((client, content)) = large else { return Ok((held, Ok(inline))) };
            Ok((held, Box::pin(body_of(&client, &content, max_bytes)).await))
        }
    };
    deliveries.and_then(with_body).boxed()
}

/// The patterns to which a queue of this site is subscribed.
pub(super) async fn subscriptions(client: &Client, queue: &QueueName) -> Result<Vec<Pattern>, Error> {
    let own = client.known_sites().await?.into_iter().filter(|site| site.site == client.site());
    Ok(own.flat_map(|site| site.subscriptions).filter(|it| it.queue == *queue).map(|it| it.pattern).collect())
}

/// Reads a whole body into memory, unless it has more than `max_bytes`.
pub(super) async fn body_of(client: &Client, content: &Content, max_bytes: u64) -> Result<Bytes, String> {
    match &content.large {
        None => Ok(content.body.clone()),
        Some(large) if large.size > max_bytes => {
            Err(format!("its {} bytes are more than the {max_bytes} that are sent over MQTT", large.size))
        }
        Some(_) => client
            .download(content)
            .try_collect()
            .await
            .map(BytesMut::freeze)
            .map_err(|error| error.to_string()),
    }
}
