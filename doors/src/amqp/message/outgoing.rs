//! Encodes a waypost message for an AMQP client. Any sender can set any header, so none is trusted to be well formed.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{BufMut, Bytes, BytesMut};
use fe2o3_amqp_types::messaging::{Header, Priority, Properties};
use serde_amqp::format_code::EncodingCodes as Code;
use serde_amqp::primitives::{SymbolRef, Timestamp};
use waypost_mcl::headers::{CORRELATION_ID, MESSAGE_ID, amqp};
use waypost_mcl::{Address, Content, Message, SiteName};

use super::*;
use crate::amqp::address::TOPICS;
use crate::amqp::encoding::{NULL, decode, encode, entries, put_descriptor, put_head, put_map};

/// The property that has the kind of failure, in the outcome of a request that has failed.
const FAILURE: &str = "waypost_failure";

/// Who gets a message, and how.
pub(in crate::amqp) struct Reader<'a> {
    pub(in crate::amqp) site: &'a SiteName,
    /// Whether the client is JMS, which tells a topic by an annotation and not by its address.
    pub(in crate::amqp) is_jms: bool,
    /// How many times the message has been delivered before.
    pub(in crate::amqp) earlier_deliveries: u32,
    /// The address for the reply, if the message is a waypost request.
    pub(in crate::amqp) reply_to: Option<String>,
    pub(in crate::amqp) now: SystemTime,
}

fn timestamp(time: SystemTime) -> Timestamp {
    (time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64).into()
}

fn encoded(content: &Content, name: &str) -> Vec<u8> {
    content.header(name).and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default()
}

/// The keys and values of a map that a header has.
fn encoded_entries(content: &Content, name: &str) -> BytesMut {
    let bytes = encoded(content, name);
    if entries(&bytes).all(|entry| entry.is_ok()) { bytes[..].into() } else { BytesMut::new() }
}

/// Adds the annotation that tells JMS whether a destination is a topic, and whether it is temporary.
fn annotate_kind(name: &str, address: &str, is_topic: bool, annotations: &mut BytesMut) {
    encode(&SymbolRef(name), annotations);
    encode(&(i8::from(is_topic) + 2 * i8::from(address.starts_with('_'))), annotations);
}

/// The address for replies. A queue without a site is at the sender's site, which the reply must find.
fn reply_address(message: &Message, reader: &Reader, annotations: &mut BytesMut) -> Option<String> {
    let (address, origin) =
        (reader.reply_to.as_deref().or(message.content.header(REPLY_TO))?, message.id.origin());
    let topic = address.strip_prefix(TOPICS);
    if reader.is_jms {
        annotate_kind(REPLY_TO_KIND, topic.unwrap_or(address), topic.is_some(), annotations);
    }
    Some(match topic {
        Some(topic) if reader.is_jms => topic.into(),
        _ if origin != reader.site && address.parse().is_ok_and(|it: Address| it.site().is_none()) => {
            format!("{address}@{origin}")
        }
        _ => address.into(),
    })
}

fn fields(message: &Message, reader: &Reader, annotations: &mut BytesMut) -> Properties {
    let content = &message.content;
    let text = |name| content.header(name).map(String::from);
    let unless_from_amqp = Some(message).filter(|_| content.header(amqp::BODY).is_none());
    let prefix = if reader.is_jms { "" } else { TOPICS };
    let to = text(TO).or_else(|| message.topic.as_ref().map(|topic| format!("{prefix}{topic}")));
    to.iter()
        .filter(|_| reader.is_jms)
        .for_each(|to| annotate_kind(TO_KIND, to, message.topic.is_some(), annotations));
    let message_id = text(MESSAGE_ID).or_else(|| unless_from_amqp.map(|it| format!("ID:{}", it.id)));
    let correlation_id =
        text(CORRELATION_ID).or_else(|| message.outcome.as_ref().map(|it| format!("ID:{}", it.request)));
    Properties {
        message_id: message_id.as_deref().map(values::id_from_text),
        correlation_id: correlation_id.as_deref().map(values::id_from_text),
        to,
        reply_to: reply_address(message, reader, annotations),
        subject: text(amqp::SUBJECT),
        content_type: text(CONTENT_TYPE).filter(|it| it.is_ascii()).map(Into::into),
        // A client drops expired messages by its own clock, so the time is worked out again at this site.
        absolute_expiry_time: message.extra.time_left.map(|left| timestamp(reader.now + left)),
        creation_time: content.event_time.or(unless_from_amqp.map(|it| it.sent)).map(timestamp),
        group_id: text(amqp::GROUP_ID).or_else(|| message.order_key.clone()),
        group_sequence: content.header(amqp::GROUP_SEQUENCE).and_then(|it| it.parse().ok()),
        ..content
            .header(OTHER_FIELDS)
            .and_then(|_| decode(&encoded(content, OTHER_FIELDS)).ok())
            .unwrap_or_default()
    }
}

fn properties(message: &Message) -> BytesMut {
    let (content, mut contents) = (&message.content, BytesMut::new());
    let failure = message.outcome.as_ref().and_then(|it| it.failure.as_ref()).map(|it| (FAILURE, it.kind()));
    let headers = content.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in headers.filter(|(name, _)| !is_reserved(name)).chain(failure) {
        encode(&name, &mut contents);
        encode(&values::from_text(amqp::type_of(content, name), value), &mut contents);
    }
    contents.extend_from_slice(&encoded_entries(content, OTHER_PROPERTIES));
    contents
}

/// Writes the body in the form in which it came. One that did not come through AMQP is text, if it may be.
fn put_body(content: &Content, output: &mut BytesMut) {
    let body = &content.body[..];
    let is_textual = |kind: &str| {
        ["text", "json", "xml", "urlencoded"].iter().any(|it| kind.to_ascii_lowercase().contains(it))
    };
    let is_encoded =
        || sections(body).all(|it| it.is_ok_and(|it| [SEQUENCE, VALUE].contains(&it.descriptor)));
    let (descriptor, code) = match content.header(amqp::BODY) {
        Some("none") if body.is_empty() => return,
        Some("null") if body.is_empty() => {
            put_descriptor(VALUE, output);
            return output.put_u8(NULL);
        }
        Some("encoded") if is_encoded() => return output.put_slice(body),
        Some("binary") => (VALUE, Code::Vbin32),
        Some("text") if str::from_utf8(body).is_ok() => (VALUE, Code::Str32),
        None if content.header(CONTENT_TYPE).is_none_or(is_textual) && str::from_utf8(body).is_ok() => {
            (VALUE, Code::Str32)
        }
        _ => (DATA, Code::Vbin32),
    };
    put_descriptor(descriptor, output);
    put_head(code, body.len(), output);
    output.put_slice(body);
}

/// Encodes a message whose body is inline.
pub(in crate::amqp) fn write(message: &Message, reader: &Reader) -> Bytes {
    let content = &message.content;
    let mut output = BytesMut::with_capacity(content.size() + 256);
    let header = Header {
        durable: content.header(amqp::DURABLE) != Some("false"),
        priority: Priority(amqp::priority(content, message.priority)),
        ttl: message.extra.time_left.and_then(|left| left.as_millis().max(1).try_into().ok()),
        first_acquirer: false,
        delivery_count: reader.earlier_deliveries,
    };
    encode(&header, &mut output);
    let mut annotations = encoded_entries(content, OTHER_ANNOTATIONS);
    let fields = fields(message, reader, &mut annotations);
    put_map(MESSAGE_ANNOTATIONS, &annotations, &mut output);
    encode(&fields, &mut output);
    put_map(APPLICATION_PROPERTIES, &properties(message), &mut output);
    put_body(content, &mut output);
    put_map(FOOTER, &encoded_entries(content, FOOTER_ENTRIES), &mut output);
    output.freeze()
}
