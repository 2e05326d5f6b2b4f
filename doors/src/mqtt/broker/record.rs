//! What is stored about a session: one row for its subscriptions and will, one for its unfinished flows, and a queue.
//! `docs/internals/formats/store.md` specifies them.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;

use bytes::Bytes;
use rmqtt_codec::v5::{LastWill, PublishProperties};
use serde::{Deserialize, Serialize};
use waypost_config::settings::SESSION_QUEUES;
use waypost_mcl::{Client, Error, QueueName, wire};

use crate::mqtt::codec::{self, Publish, QoS};
use crate::mqtt::flows::Unfinished;
use crate::mqtt::publication::{CLIENT, Publication, Refused, USER};

const RECORDS: &str = "mqtt/session/";
const FLOWS: &str = "mqtt/flows/";

/// Identifies a client. Each token has client ids of its own, so that no device can take over another's session.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ClientKey {
    pub(super) who: Arc<str>,
    pub(super) client_id: Arc<str>,
}

impl ClientKey {
    /// The headers that name this client in its publications.
    pub(super) fn headers(&self) -> [(&'static str, Option<&str>); 2] {
        [(CLIENT, Some(&self.client_id)), (USER, crate::tokens::name_in(&self.who))]
    }
}

/// A random number for one session. A client that starts afresh gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct SessionId(pub(super) u64);

impl SessionId {
    pub(super) fn record_row(self) -> String {
        format!("{RECORDS}{:016x}", self.0)
    }

    pub(super) fn flows_row(self) -> String {
        format!("{FLOWS}{:016x}", self.0)
    }

    /// The session's queue, whose name shows operators as much of the client's id as a name can.
    pub(super) fn queue(self, key: &ClientKey) -> QueueName {
        let readable = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let client = String::from_iter(key.client_id.chars().take(64).map(readable));
        format!("{SESSION_QUEUES}mqtt.{client}.{:016x}", self.0).parse().expect("that is a valid name")
    }
}

/// What a client asked for when it subscribed to a filter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Wishes {
    pub(super) qos: u8,
    pub(super) no_local: bool,
    pub(super) retain_as_published: bool,
    pub(super) wants_retained: bool,
    /// Whether the subscription's retained values have still to be looked up.
    pub(super) awaits_retained: bool,
    pub(super) id: Option<NonZeroU32>,
}

impl Wishes {
    pub(super) fn qos(self) -> QoS {
        self.qos.try_into().unwrap_or(QoS::ExactlyOnce)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Will {
    packet: Bytes,
    pub(super) delay_seconds: u32,
}

impl Will {
    pub(super) fn new(will: LastWill) -> Self {
        let LastWill {
            qos,
            retain,
            topic,
            message: payload,
            correlation_data,
            content_type,
            response_topic,
            ..
        } = will;
        let properties = Some(PublishProperties {
            correlation_data,
            content_type,
            response_topic,
            message_expiry_interval: will.message_expiry_interval,
            user_properties: will.user_properties,
            is_utf8_payload: will.is_utf8_payload.unwrap_or_default(),
            ..PublishProperties::default()
        });
        let packet =
            codec::store(Publish { dup: false, retain, qos, topic, packet_id: None, payload, properties });
        Self { packet, delay_seconds: will.will_delay_interval_sec.unwrap_or_default() }
    }

    pub(super) fn publication(&self, key: &ClientKey) -> Result<Publication, Refused> {
        Publication::new(codec::load(self.packet.clone()).ok_or(Refused::SKIPPED)?, &key.headers())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) id: SessionId,
    pub(super) key: ClientKey,
    /// How long the session lasts without a connection. With 0 it is stored only for the sake of its will.
    pub(super) expiry_seconds: u32,
    pub(super) will: Option<Will>,
    pub(super) subscriptions: Vec<(String, Wishes)>,
}

pub(super) async fn load(client: &Client) -> Result<Vec<(Record, Unfinished)>, Error> {
    let flows = HashMap::<_, _>::from_iter(client.door_rows(FLOWS).await?);
    let records = client.door_rows(RECORDS).await?;
    let with_flows = |record: Record| {
        let unfinished = flows.get(&record.id.flows_row()).and_then(|row| wire::decode_known(row).ok());
        (record, unfinished.unwrap_or_default())
    };
    Ok(records.iter().filter_map(|(_, row)| wire::decode_known(row).ok()).map(with_flows).collect())
}

/// Deletes the queues of the sessions that ended with the door, or just before it.
pub(super) async fn delete_orphans(client: &Client, records: &[(Record, Unfinished)]) -> Result<(), Error> {
    let owned = BTreeSet::from_iter(records.iter().map(|(record, _)| record.id.queue(&record.key)));
    let start = format!("{SESSION_QUEUES}mqtt.");
    for queue in client.status().await?.queues {
        if queue.name.as_str().starts_with(&start) && !owned.contains(&queue.name) {
            client.delete_queue(queue.name).await?;
        }
    }
    Ok(())
}
