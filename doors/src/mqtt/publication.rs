//! Converts between MQTT's publications and waypost's. MQTT's properties travel as headers.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use bytestring::ByteString;
use rmqtt_codec::v5::{PublishAckReason as Reason, PublishProperties, UserProperties};
use waypost_mcl::headers::REMOVED;
use waypost_mcl::limits::{HEADERS, LONGEST_TIME};
use waypost_mcl::{Content, Error, ErrorKind, Message, Options, Qos, Topic};

use super::codec::{Publish, QoS};

/// The header with the id of the client that published a message.
pub(super) const CLIENT: &str = "mqtt.client";

/// The header with the name of that client's token, unless it is anonymous.
pub(super) const USER: &str = "mqtt.user";

/// Starts the topics on which brokers report about themselves. Their bridges publish there, and that is dropped.
pub(super) const BROKER_TOPICS: &str = "$SYS/";

/// The header with the name of the bridge that imported a message.
pub(super) const BRIDGE: &str = "mqtt.bridge";

const QOS: &str = "mqtt.qos";
const CONTENT_TYPE: &str = "content-type";
const RESPONSE_TOPIC: &str = "mqtt.response-topic";
const CORRELATION_DATA: &str = "mqtt.correlation-data";
const PAYLOAD_FORMAT: &str = "mqtt.payload-format";

/// The header with all the user properties as JSON, if some of them cannot be headers themselves.
const USER_PROPERTIES: &str = "mqtt.user-properties";

/// How many headers are left for user properties, beside those above.
const USER_HEADERS: usize = HEADERS - 9;

/// Why a publication is not accepted.
#[derive(Clone, Debug)]
pub(super) struct Refused {
    pub(super) code: Reason,
    pub(super) text: String,
}

impl Refused {
    /// Acknowledges a publication as usual, although it is not stored.
    pub(super) const SKIPPED: Self = Self { code: Reason::Success, text: String::new() };
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Forbidden => Reason::NotAuthorized,
            ErrorKind::Refused | ErrorKind::TooLarge => Reason::QuotaExceeded,
            _ if matches!(error, Error::Topic(_)) => Reason::TopicNameInvalid,
            _ => Reason::ImplementationSpecificError,
        };
        Self { code, text: error.to_string() }
    }
}

/// A publication from MQTT that is ready to be sent. Its body may be too large to send inline.
#[derive(Debug)]
pub(super) struct Publication {
    pub(super) topic: Topic,
    pub(super) content: Content,
    pub(super) retain: bool,
    pub(super) ttl: Option<Duration>,
}

fn is_reserved(name: &str) -> bool {
    ["mqtt.", "amqp.", "waypost."].iter().any(|start| name.starts_with(start))
        || name.eq_ignore_ascii_case(CONTENT_TYPE)
}

/// The headers for user properties, whose names may repeat, be reserved, or have blanks.
fn user_headers(properties: &UserProperties) -> Vec<(String, String)> {
    let is_valid =
        |name: &str| !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
    let mut seen = BTreeSet::new();
    let regular =
        properties.iter().filter(|(name, _)| is_valid(name) && !is_reserved(name) && seen.insert(name));
    let mut headers =
        Vec::from_iter(regular.take(USER_HEADERS).map(|(name, it)| (name.to_string(), it.to_string())));
    if headers.len() < properties.len() {
        headers.push((
            USER_PROPERTIES.into(),
            serde_json::to_string(properties).expect("texts have a form in JSON"),
        ));
    }
    headers
}

impl Publication {
    /// Converts a packet. `source` has the headers that say where it came from.
    pub(super) fn new(publish: Publish, source: &[(&str, Option<&str>)]) -> Result<Self, Refused> {
        let Publish { retain, qos, topic, payload, properties, .. } = publish;
        let topic = Topic::from_levels(&topic).map_err(Error::from)?;
        let properties = properties.unwrap_or_default();
        let mut content = Content::default();
        content.headers = user_headers(&properties.user_properties);
        let mut add = |name: &str, value: Option<&str>| {
            content.headers.extend(value.map(|value| (name.to_owned(), value.to_owned())));
        };
        source.iter().for_each(|(name, value)| add(name, *value));
        add(QOS, Some(["0", "1", "2"][usize::from(qos.value())]));
        add(CONTENT_TYPE, properties.content_type.as_deref());
        add(RESPONSE_TOPIC, properties.response_topic.as_deref());
        add(CORRELATION_DATA, properties.correlation_data.map(|it| BASE64_STANDARD.encode(it)).as_deref());
        add(PAYLOAD_FORMAT, properties.is_utf8_payload.then_some("utf-8"));
        let is_removal = retain && payload.is_empty();
        add(REMOVED, is_removal.then_some("true"));
        content.check().map_err(Error::from)?;
        content.body = payload;
        // An older value would return if its removal expired.
        let expiry = properties.message_expiry_interval.filter(|_| !is_removal);
        let ttl = expiry.map(|seconds| Duration::from_secs(seconds.get().into()).min(LONGEST_TIME));
        Ok(Self { topic, content, retain, ttl })
    }

    /// The options of the send. An acknowledgement promises that the message is on disk, so no rule may make it best effort.
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        (options.qos, options.retain, options.ttl) = (Some(Qos::Assured), self.retain, self.ttl);
        options
    }
}

/// Makes a text safe to send. Some clients close their connection at a control character, and would never get past it.
fn printable(text: &str) -> ByteString {
    text.replace(waypost_mcl::is_unprintable, "\u{fffd}").into()
}

/// A time to live as a message expiry interval, which is rounded up to whole seconds.
pub(super) fn expiry_interval(left: Duration) -> NonZeroU32 {
    NonZeroU32::new(left.as_millis().div_ceil(1000).try_into().unwrap_or(u32::MAX)).unwrap_or(NonZeroU32::MIN)
}

/// The packet for a publication with this body. One that did not come from MQTT has QoS 2, since it arrives once.
pub(super) fn to_packet(message: &Message, topic: &Topic, payload: Bytes) -> Publish {
    let (mut properties, mut qos, mut listed) = (PublishProperties::default(), QoS::ExactlyOnce, None);
    for (name, value) in &message.content.headers {
        match name.as_str() {
            QOS => qos = value.parse().ok().and_then(|it: u8| it.try_into().ok()).unwrap_or(qos),
            RESPONSE_TOPIC if Topic::from_levels(value).is_ok() => {
                properties.response_topic = Some(printable(value))
            }
            CORRELATION_DATA => {
                properties.correlation_data = BASE64_STANDARD.decode(value).ok().map(Bytes::from)
            }
            PAYLOAD_FORMAT => properties.is_utf8_payload = true,
            USER_PROPERTIES => listed = serde_json::from_str::<Vec<(String, String)>>(value).ok(),
            _ if name.eq_ignore_ascii_case(CONTENT_TYPE) => properties.content_type = Some(printable(value)),
            _ if is_reserved(name) => {}
            _ => properties.user_properties.push((printable(name), printable(value))),
        }
    }
    if let Some(listed) = listed {
        properties.user_properties =
            listed.iter().map(|(name, it)| (printable(name), printable(it))).collect();
    }
    properties.message_expiry_interval = message.extra.time_left.map(expiry_interval);
    let (topic, properties) = (topic.to_levels().into(), Some(properties));
    Publish { dup: false, retain: message.retained, qos, topic, packet_id: None, payload, properties }
}
