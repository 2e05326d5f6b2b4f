//! The JSON form of a message: as a delivery, a retained value or a dead letter. The doc comments here also appear in
//! the OpenAPI description.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Not;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use waypost_mcl::{Cancelled, Failure, Message, MessageId};

/// How a body is encoded in a JSON string.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    /// The body is the text itself.
    #[default]
    Utf8,
    /// The body is in base64, with padding.
    Base64,
}

/// The content of a message, and the fields that its sender set.
#[derive(Serialize, ToSchema)]
pub struct Body<'a> {
    /// The message's offset, if it was read from a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// When the message was submitted, by its origin's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<String>,
    /// When the event that the message describes happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_time: Option<String>,
    /// The topic, if the message was published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<&'a str>,
    /// Whether the message was published as a retained value.
    #[serde(default, skip_serializing_if = "Not::not")]
    retained: bool,
    /// The order key, if the sender gave one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_key: Option<&'a str>,
    /// The message's headers.
    pub headers: BTreeMap<&'a str, &'a str>,
    /// The size of a large body, in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// The BLAKE3 hash of a large body, in hexadecimal.
    #[serde(skip_serializing_if = "Option::is_none")]
    blake3: Option<String>,
    encoding: Encoding,
    /// The body, unless it is large.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub body: Option<Cow<'a, str>>,
}

/// Formats a time. Returns `None` if the time is out of range, as it may be when another site's clock is wrong.
fn rfc_3339(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| time.to_string())
}

impl<'a> Body<'a> {
    fn of(message: &'a Message, always_base64: bool) -> Self {
        let large = message.content.large.as_deref();
        let (encoding, body) = match str::from_utf8(message.body()) {
            _ if large.is_some() => (Encoding::Base64, None),
            Ok(text) if !always_base64 => (Encoding::Utf8, Some(text.into())),
            _ => (Encoding::Base64, Some(BASE64_STANDARD.encode(message.body()).into())),
        };
        Self {
            offset: message.offset,
            sent: rfc_3339(message.sent),
            event_time: message.content.event_time.and_then(rfc_3339),
            topic: message.topic.as_ref().map(|topic| topic.as_str()),
            retained: message.retained,
            order_key: message.order_key.as_deref(),
            headers: message.content.headers.iter().map(|(name, value)| (&**name, &**value)).collect(),
            size: large.map(|large| large.size),
            blake3: large.map(|large| hex::encode(large.hash)),
            encoding,
            body,
        }
    }

    /// Whether `body` is encoded in base64.
    pub fn is_base64(&self) -> bool {
        self.encoding == Encoding::Base64
    }
}

/// A message as it is delivered to a consumer.
#[derive(Serialize, ToSchema)]
pub struct Delivery<'a> {
    id: String,
    /// The site that sent the message.
    from: &'a str,
    priority: &'static str,
    /// The number of this delivery attempt, starting at 1.
    attempt: u32,
    /// The lease with which to settle the message.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    /// Whether the message is a request.
    #[serde(default, skip_serializing_if = "Not::not")]
    expects_reply: bool,
    /// The id of the request, if this message is its outcome.
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<String>,
    /// If that request failed, the kind of failure, for programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<&'a str>,
    /// If that request failed, the cause, for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    /// Whether the message arrived out of order, after its place in the sequence had been skipped.
    #[serde(default, skip_serializing_if = "Not::not")]
    late: bool,
    #[serde(flatten)]
    body: Body<'a>,
}

impl<'a> Delivery<'a> {
    /// Converts a delivery. Set `with_lease` only for a timed lease, since any other ends with its connection.
    pub fn of(delivery: &'a waypost_mcl::Delivery, with_lease: bool, always_base64: bool) -> Self {
        let message = delivery.message();
        let outcome = message.outcome.as_ref();
        let failure = outcome.and_then(|outcome| outcome.failure.as_ref());
        Self {
            id: message.id.to_string(),
            from: message.id.origin().as_str(),
            priority: message.priority.as_str(),
            attempt: delivery.attempt(),
            lease: with_lease.then(|| delivery.lease().to_string()),
            expects_reply: message.reply_to.is_some(),
            request: outcome.map(|outcome| outcome.request.to_string()),
            failure: failure.map(Failure::kind),
            cause: failure.map(ToString::to_string),
            late: message.late,
            body: Body::of(message, always_base64),
        }
    }

    /// Converts a message that has been peeked at. `size` is always set, and `body` holds at most `most_bytes` bytes.
    pub fn preview(delivery: &'a waypost_mcl::Delivery, most_bytes: usize) -> Self {
        let mut whole = Self::of(delivery, false, false);
        whole.body.size.get_or_insert(delivery.body().len() as u64);
        // Base64 can be decoded only in groups of four characters.
        let most_bytes = most_bytes - most_bytes % 4;
        if let Some(body) = &mut whole.body.body {
            *body = body[..body.floor_char_boundary(most_bytes)].to_owned().into();
        }
        whole
    }
}

/// The retained value of a topic.
#[derive(Serialize, ToSchema)]
pub struct Retained<'a> {
    id: String,
    /// The site that published the value.
    from: &'a str,
    priority: &'static str,
    #[serde(flatten)]
    body: Body<'a>,
}

impl<'a> Retained<'a> {
    /// Converts a retained message.
    pub fn of(message: &'a Message) -> Self {
        let Message { id, priority, .. } = message;
        Self {
            id: id.to_string(),
            from: id.origin().as_str(),
            priority: priority.as_str(),
            body: Body::of(message, false),
        }
    }
}

/// A message that has permanently failed.
#[derive(Serialize, ToSchema)]
pub struct DeadLetter {
    /// The message's id.
    pub id: String,
    from: String,
    /// The address that the message was sent to.
    pub to: String,
    /// The message's priority.
    pub priority: &'static str,
    /// The size of the body, in bytes.
    pub size: u64,
    /// The kind of failure, for programs.
    failure: String,
    /// The cause of the failure, for people.
    pub cause: String,
    /// The seconds since the message failed.
    pub dead_for_s: u64,
}

impl From<&waypost_mcl::DeadLetter> for DeadLetter {
    fn from(letter: &waypost_mcl::DeadLetter) -> Self {
        Self {
            id: letter.id.to_string(),
            from: letter.id.origin().to_string(),
            to: letter.to.to_string(),
            priority: letter.priority.as_str(),
            size: letter.size,
            failure: letter.failure.kind().into(),
            cause: letter.failure.describe(letter.id.origin(), &letter.to),
            dead_for_s: letter.dead_for_s,
        }
    }
}

/// A dead letter with its headers and body.
#[derive(Serialize, ToSchema)]
pub struct DeadMessage<'a> {
    /// The message's address, and why it failed.
    #[serde(flatten)]
    pub letter: DeadLetter,
    /// The message's content.
    #[serde(flatten)]
    pub body: Body<'a>,
}

impl<'a> DeadMessage<'a> {
    /// Converts a dead letter. `size` is left out of the body, because `letter` has that key and both are flattened.
    pub fn of(letter: &waypost_mcl::DeadLetter, message: &'a Message) -> Self {
        Self { letter: letter.into(), body: Body { size: None, ..Body::of(message, false) } }
    }
}

/// The result of cancelling a message.
#[derive(Serialize, ToSchema)]
pub struct Cancellation {
    id: String,
    /// `cancelled`, `too-late` or `outcome-unknown`.
    pub result: &'static str,
}

impl Cancellation {
    /// Converts the agent's answer.
    pub fn of(id: &MessageId, cancelled: Cancelled) -> Self {
        let result = match cancelled {
            Cancelled::Yes => "cancelled",
            Cancelled::TooLate => "too-late",
            _ => "outcome-unknown",
        };
        Self { id: id.to_string(), result }
    }
}
