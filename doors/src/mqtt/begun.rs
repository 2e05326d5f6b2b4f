//! The bridge's record of the exports of QoS 2 that may expire while their flows are unfinished.
//!
//! A broker keeps the packet id of such an export until it is released. If the message expires during an outage, nothing
//! would ever repeat or release it, and a few such ids would use up the broker's Receive Maximum for good.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use rmqtt_codec::v5::PublishAck2;
use serde::{Deserialize, Serialize};
use waypost_mcl::{Client, Error, MessageId, QueueName, wire};

use super::codec::{Packet, Publish, QoS};
use super::feed::{self, Held};

/// The exports with a time to live that have had no PUBREC. This is stored before they are written to the broker.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Begun {
    exports: BTreeMap<NonZeroU16, MessageId>,
    #[serde(skip)]
    has_changed: bool,
}

impl Begun {
    pub(super) fn note_sent(&mut self, publish: &Publish, held: &Held) {
        let (id, message) = (feed::packet_id(held), held.message());
        if publish.qos == QoS::ExactlyOnce && message.extra.time_left.is_some() {
            self.exports.insert(id, message.id.clone());
            self.has_changed = true;
        }
    }

    pub(super) fn note_answer(&mut self, packet: &Packet) {
        if let Packet::PublishReceived(ack) = packet {
            self.has_changed |= self.exports.remove(&ack.packet_id).is_some();
        }
    }

    /// The row to store, if it has changed since the last call.
    pub(super) fn take_changed(&mut self) -> Option<Bytes> {
        std::mem::take(&mut self.has_changed).then(|| wire::encode(self))
    }

    /// Forgets the exports that are no longer in `queue`, and returns a PUBREL for each.
    pub(super) async fn release_abandoned(
        &mut self,
        client: &Client,
        queue: &QueueName,
    ) -> Result<Vec<Packet>, Error> {
        if self.exports.is_empty() {
            return Ok(Vec::new());
        }
        let mut abandoned =
            BTreeMap::from_iter(self.exports.iter().map(|(id, message)| (message.clone(), *id)));
        let mut waiting = client.consume(queue).peek().timeout(Duration::ZERO).await?;
        while !abandoned.is_empty() {
            match waiting.try_next().await {
                // A message that was leased during a crash ends only when it is next to be delivered.
                Ok(Some(delivery)) if delivery.message().extra.time_left == Some(Duration::ZERO) => {}
                Ok(Some(delivery)) => drop(abandoned.remove(&delivery.message().id)),
                Ok(None) | Err(Error::TimedOut) => break,
                Err(error) => return Err(error),
            }
        }
        self.exports.retain(|_, message| !abandoned.contains_key(message));
        self.has_changed = !abandoned.is_empty();
        let release = |packet_id| Packet::PublishRelease(PublishAck2 { packet_id, ..PublishAck2::default() });
        Ok(abandoned.into_values().map(release).collect())
    }
}
