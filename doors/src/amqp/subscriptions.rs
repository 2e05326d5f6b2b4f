//! The subscriptions that have names, because they are durable or shared. Each is a queue with one waypost subscription. A
//! durable one also has a row, which says what it was made for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use fe2o3_amqp_types::definitions::AmqpError;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use waypost_config::AmqpConfig;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, ErrorKind, Pattern, QueueName, wire};

use super::broker::{Peer, digest};
use super::encoding::{Result, error, refusal};

const ROWS: &str = "amqp/subscription/";

/// What a subscription receives, and whether several consumers may share it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Definition {
    pub(super) pattern: Pattern,
    pub(super) filter: Option<String>,
    pub(super) is_shared: bool,
}

/// Identifies a subscription among those of one token.
pub(super) struct Name<'a> {
    pub(super) link: &'a str,
    /// Whether the subscription is shared. Its consumers then append `|` and more to its name, to tell their links apart.
    pub(super) is_shared: bool,
    /// Whether the name is the same for all of the token's containers.
    pub(super) is_global: bool,
    pub(super) is_durable: bool,
}

impl Name<'_> {
    /// The name of a durable subscription's queue, which shows operators as much of the name as it can.
    pub(super) fn queue(&self, peer: &Peer) -> QueueName {
        let name = self.link.split_once('|').filter(|_| self.is_shared).map_or(self.link, |(name, _)| name);
        let readable =
            name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
        let scope = if self.is_global { &peer.grant.who } else { &peer.id };
        let hash = digest(&[scope, name, if self.is_durable { "durable" } else { "" }]);
        format!("{}{}.{hash}", AmqpConfig::QUEUES, String::from_iter(readable))
            .parse()
            .expect("that is a valid name")
    }
}

/// A subscription that has consumers, each of which holds this.
pub(super) struct Active {
    pub(super) queue: QueueName,
    pub(super) definition: Definition,
}

pub(super) fn temporary_name() -> String {
    format!("_{:032x}", rand::random::<u128>())
}

/// Whether a name has the form that [`temporary_name`] gives.
pub(super) fn is_temporary_name(name: &str) -> bool {
    name.strip_prefix('_')
        .is_some_and(|digits| digits.len() == 32 && digits.bytes().all(|it| it.is_ascii_hexdigit()))
}

impl Active {
    /// A subscription that ends with its last consumer.
    pub(super) fn temporary(definition: Definition) -> Arc<Self> {
        Arc::new(Self { queue: temporary_name().parse().expect("that is a valid name"), definition })
    }

    pub(super) async fn subscribe(&self, client: &Client) -> Result<()> {
        let Definition { pattern, filter, .. } = &self.definition;
        client.add_subscription(pattern, &self.queue, filter.as_deref()).await.map(drop).map_err(refusal)
    }
}

/// The lock is held while the agent is asked to change a subscription.
#[derive(Default)]
pub(super) struct Subscriptions(Mutex<HashMap<QueueName, Weak<Active>>>);

/// The definition of the durable subscription with this queue, if it exists.
pub(super) async fn stored(door: &Client, queue: &QueueName) -> Result<Option<Definition>> {
    let rows = door.door_rows(&format!("{ROWS}{queue}")).await.map_err(refusal)?;
    Ok(rows.first().and_then(|(_, row)| wire::decode_known(row).ok()))
}

async fn store(door: &Client, queue: &QueueName, definition: Option<&Definition>) -> Result<()> {
    let rows = vec![(format!("{ROWS}{queue}"), definition.map(wire::encode))];
    door.commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() })
        .await
        .map(drop)
        .map_err(refusal)
}

/// Deletes a durable subscription. Its row goes first, since a queue without a row is deleted before its name is used again.
async fn delete(door: &Client, reader: &Client, queue: &QueueName) -> Result<()> {
    store(door, queue, None).await?;
    match reader.delete_queue(queue).await {
        Err(cause) if cause.kind() != ErrorKind::NoDestination => Err(refusal(cause)),
        _ => Ok(()),
    }
}

impl Subscriptions {
    /// Adds a consumer to a subscription. A durable one is made, or made anew if its definition has changed. `reader` is the
    /// connection's own client, so that the audit log names its token.
    pub(super) async fn join(
        &self,
        (door, reader): (&Client, &Client),
        (name, peer): (&Name<'_>, &Peer),
        definition: Definition,
    ) -> Result<Arc<Active>> {
        let (mut all, queue) = (self.0.lock().await, name.queue(peer));
        all.retain(|_, active| active.strong_count() > 0);
        if let Some(active) = all.get(&queue).and_then(Weak::upgrade) {
            let may_share = definition.is_shared && active.definition == definition;
            let why = "the subscription has a consumer, and is not shared or has another topic or selector";
            return if may_share { Ok(active) } else { Err(error(AmqpError::ResourceLocked, why)) };
        }
        let active = if name.is_durable {
            let (before, active) = (stored(door, &queue).await?, Active { queue: queue.clone(), definition });
            if before.as_ref().is_some_and(|it| it.is_shared != active.definition.is_shared) {
                return Err(error(
                    AmqpError::NotAllowed,
                    "a shared and an unshared subscription cannot have one name",
                ));
            } else if before.as_ref() != Some(&active.definition) {
                delete(door, reader, &queue).await?;
            }
            // This is done each time, since an operator may have deleted the queue.
            active.subscribe(reader).await?;
            store(door, &queue, Some(&active.definition)).await?;
            Arc::new(active)
        } else {
            Active::temporary(definition)
        };
        all.insert(queue, Arc::downgrade(&active));
        Ok(active)
    }

    /// Ends a durable subscription, unless it has a consumer.
    pub(super) async fn unsubscribe(
        &self,
        (door, reader): (&Client, &Client),
        queue: &QueueName,
    ) -> Result<()> {
        let all = self.0.lock().await;
        if all.get(queue).is_some_and(|active| active.strong_count() > 0) {
            return Err(error(
                AmqpError::ResourceLocked,
                "the subscription cannot end while it has a consumer",
            ));
        }
        delete(door, reader, queue).await
    }
}
