//! Reads the messages that go out over MQTT from a queue of the agent, each with its whole body.

use std::num::NonZeroU16;

use bytes::{Bytes, BytesMut};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Content, Delivery, Error, Pattern, QueueName};

use crate::budget::Budget;
pub(super) use crate::held::Held;

/// A packet id that is the same whenever the message is delivered again, even after a crash.
pub(super) fn packet_id(held: &Held) -> NonZeroU16 {
    NonZeroU16::MIN.saturating_add((held.lease().place().offset % u64::from(u16::MAX)) as u16)
}

/// A message with its body. A body that is too large or damaged has the reason in its place.
pub(super) type Item = (Held, Result<Bytes, String>);

pub(super) type Feed = BoxStream<'static, Result<Item, Error>>;

pub(super) fn open(
    client: &Client,
    queue: &QueueName,
    prefetch: usize,
    max_bytes: u64,
    budget: Budget,
) -> Feed {
    let (consuming, client) = (client.consume(queue).prefetch(prefetch), client.clone());
    let deliveries = stream::once(consuming.into_future()).try_flatten();
    let with_body = move |delivery: Delivery| {
        let held = Held::new(delivery);
        let content = &held.message().content;
        let inline = content.body.clone();
        let large =
            content.large.is_some().then(|| Box::new((client.clone(), content.clone(), budget.clone())));
        async move {
            let Some(large) = large else { return Ok((held, Ok(inline))) };
            let read = async move {
                let (client, content, budget) = *large;
                let share = budget.take(content.full_size()).await;
                Ok(share.attach(body_of(&client, &content, max_bytes).await?))
            };
            Ok((held, Box::pin(read).await))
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
