//! Converts a message from an AMQP client into the content and options of a send.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::messaging::{Header, Properties};
use serde_amqp::Value;
use serde_amqp::format_code::EncodingCodes as Code;
use waypost_mcl::headers::{CORRELATION_ID, MESSAGE_ID, REPLY_OPTIONAL, amqp};
use waypost_mcl::limits::{HEADER_BYTES, HEADERS, LONGEST_TIME};
use waypost_mcl::{Content, Due, Invalid, Options, Priority, Qos, Recipients, ReplyTo};

use super::*;
use crate::amqp::address::{Destination, TOPICS, invalid};
use crate::amqp::encoding::{NULL, data, decode, encode, entries, error, malformed, map_contents, refusal};

/// The annotation with the class of a JMS message, and the classes that a client also infers from the body.
const CLASS: &str = "x-opt-jms-msg-type";
const BYTES_CLASS: i64 = 3;
const TEXT_CLASS: i64 = 5;

/// The most bytes that a message's recipients and options take in a frame to the agent, apart from a topic.
const ENVELOPE_BYTES: usize = 512;

/// A message that is ready to be sent. Its body may be too large to send inline.
pub(in crate::amqp) struct Post {
    pub(in crate::amqp) to: Destination,
    pub(in crate::amqp) options: Options,
    pub(in crate::amqp) content: Content,
}

impl Post {
    /// An upper bound on the bytes that the message takes in a transaction.
    pub(in crate::amqp) fn size(&self) -> usize {
        let of_recipients = match &self.to {
            Destination::Recipients(Recipients::Subscribers(topic)) => topic.ascii().len(),
            Destination::Recipients(Recipients::Sites(_, sites)) => {
                sites.iter().map(|it| it.ascii().len() + 1).sum()
            }
            _ => 0,
        };
        let of_key = self.options.order_key.as_ref().map_or(0, String::len);
        self.content.size() + 6 * self.content.headers.len() + of_recipients + of_key + ENVELOPE_BYTES
    }
}

/// The sections of a message. Those that are maps have their keys and values.
#[derive(Default)]
struct Parts<'a> {
    header: Header,
    annotations: &'a [u8],
    fields: Properties,
    properties: &'a [u8],
    /// The first section of the body, and all its sections together.
    first: Option<Section<'a>>,
    body: &'a [u8],
    footer: &'a [u8],
}

impl<'a> Parts<'a> {
    fn of(payload: &'a [u8]) -> Result<Self> {
        let (mut parts, mut last, mut read) = (Self::default(), 0, 0);
        for section in sections(payload) {
            let section @ Section { descriptor, whole, value } = section?;
            let is_body = (DATA..=VALUE).contains(&descriptor);
            let is_in_order = if is_body && parts.first.is_some() {
                descriptor == last && last != VALUE
            } else {
                descriptor > last
            };
            if !is_in_order {
                return Err(malformed("a message's sections are out of order"));
            } else if !is_body && whole.len() > 2 * HEADER_BYTES {
                return Err(refusal(Invalid::HeadersTooLarge));
            }
            (last, read) = (descriptor, read + whole.len());
            match descriptor {
                HEADER => parts.header = decode(whole)?,
                // These are meant for the broker alone, which knows none.
                DELIVERY_ANNOTATIONS => {}
                MESSAGE_ANNOTATIONS => parts.annotations = map_contents(value)?,
                PROPERTIES => parts.fields = decode(whole)?,
                APPLICATION_PROPERTIES => parts.properties = map_contents(value)?,
                FOOTER => parts.footer = map_contents(value)?,
                _ if is_body => {
                    parts.body = &payload[read - whole.len() - parts.body.len()..read];
                    parts.first.get_or_insert(section);
                }
                _ => return Err(malformed("a message has an unknown section")),
            }
        }
        Ok(parts)
    }

    /// The form of the body, and its bytes.
    fn body(&self, payload: &Bytes) -> Result<(&'static str, Bytes)> {
        let binary = |value| data(value, [Code::Vbin8, Code::Vbin32]);
        let Some(Section { descriptor, whole, value }) = self.first else {
            return Ok(("none", Bytes::new()));
        };
        Ok(match (descriptor, data(value, [Code::Str8, Code::Str32]), binary(value)) {
            (VALUE, Some(text), _) => {
                ("text", str::from_utf8(text).map(|_| payload.slice_ref(text)).map_err(malformed)?)
            }
            (VALUE, _, Some(bytes)) => ("binary", payload.slice_ref(bytes)),
            (VALUE, ..) if value == [NULL] => ("null", Bytes::new()),
            (DATA, _, Some(bytes)) if whole.len() == self.body.len() => ("data", payload.slice_ref(bytes)),
            (DATA, ..) => {
                let mut joined = BytesMut::new();
                for section in sections(self.body) {
                    joined.extend_from_slice(
                        binary(section?.value).ok_or_else(|| malformed("a data section is not binary"))?,
                    );
                }
                ("data", joined.freeze())
            }
            _ => ("encoded", payload.slice_ref(self.body)),
        })
    }
}

/// What the annotations mean to the broker, and those that it passes on.
#[derive(Default)]
struct Annotations {
    is_to_topic: bool,
    is_reply_to_topic: bool,
    delay: Option<Duration>,
    others: Vec<u8>,
}

impl Annotations {
    fn of(contents: &[u8], form: &str, now: SystemTime) -> Result<Self> {
        let mut annotations = Self::default();
        for entry in entries(contents) {
            let [key, value] = entry?;
            let name = data(key, [Code::Sym8, Code::Sym32])
                .and_then(|it| str::from_utf8(it).ok())
                .unwrap_or_default();
            let number = || {
                let text = values::to_text(decode(value)?).and_then(|(_, text)| text.parse::<i64>().ok());
                text.ok_or_else(|| {
                    error(AmqpError::InvalidField, format!("the annotation {name} must be a number"))
                })
            };
            match name {
                TO_KIND => annotations.is_to_topic = number()? % 2 == 1,
                REPLY_TO_KIND => annotations.is_reply_to_topic = number()? % 2 == 1,
                CLASS if [("text", TEXT_CLASS), ("data", BYTES_CLASS)].contains(&(form, number()?)) => {}
                _ => annotations.others.extend([key, value].concat()),
            }
            match name {
                "x-opt-delivery-time" => annotations.delay = Some(time_until(number()?, now)),
                "x-opt-delivery-delay" => {
                    annotations.delay = Some(Duration::from_millis(number()?.try_into().unwrap_or(0)))
                }
                _ => {}
            }
        }
        Ok(annotations)
    }
}

fn date(milliseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}

fn time_until(milliseconds: i64, now: SystemTime) -> Duration {
    date(milliseconds).duration_since(now).unwrap_or_default()
}

fn add(content: &mut Content, name: &str, value: Option<impl Into<String>>) {
    content.headers.extend(value.map(|value| (name.to_owned(), value.into())));
}

fn add_encoded(content: &mut Content, name: &str, bytes: &[u8]) {
    add(content, name, (!bytes.is_empty()).then(|| BASE64_STANDARD.encode(bytes)));
}

/// Adds a header for each application property that can be one, and one for their types.
fn add_properties(content: &mut Content, contents: &[u8]) -> Result<()> {
    let (mut types, mut others) = (Vec::new(), Vec::new());
    for entry in entries(contents) {
        let [key, value] = entry?;
        let name: String = decode(key)?;
        let is_valid = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
        match decode::<Value>(value)
            .ok()
            .and_then(values::to_text)
            .filter(|_| is_valid && !is_reserved(&name))
        {
            Some((kind, text)) => {
                types.extend((kind != "string").then(|| format!("{name}={kind}")));
                content.headers.push((name, text));
            }
            None => others.extend([key, value].concat()),
        }
    }
    add(content, amqp::TYPES, (!types.is_empty()).then(|| types.join(" ")));
    add_encoded(content, OTHER_PROPERTIES, &others);
    Ok(())
}

/// Adds headers for the fields of the properties section.
fn add_fields(content: &mut Content, mut fields: Properties) {
    add(content, MESSAGE_ID, fields.message_id.take().map(values::id_to_text));
    add(content, CORRELATION_ID, fields.correlation_id.take().map(values::id_to_text));
    add(content, TO, fields.to.take());
    add(content, REPLY_TO, fields.reply_to.take());
    add(content, amqp::SUBJECT, fields.subject.take());
    add(content, CONTENT_TYPE, fields.content_type.take().map(|it| it.into_inner()));
    add(content, amqp::GROUP_ID, fields.group_id.take());
    add(content, amqp::GROUP_SEQUENCE, fields.group_sequence.take().map(|it| it.to_string()));
    let is_date = |milliseconds| (1..1 << 47).contains(&milliseconds);
    content.event_time =
        fields.creation_time.take_if(|it| is_date(it.milliseconds())).map(|it| date(it.milliseconds()));
    if fields != Properties::default() {
        let mut encoded = BytesMut::new();
        encode(&fields, &mut encoded);
        add_encoded(content, OTHER_FIELDS, &encoded);
    }
}

/// The level for one of AMQP's priorities. The default has none, so that the site's rules can choose.
fn level(priority: u8) -> Option<Priority> {
    match priority {
        0..2 => Some(Priority::VeryLow),
        2..amqp::DEFAULT_PRIORITY => Some(Priority::Low),
        amqp::DEFAULT_PRIORITY => None,
        5..8 => Some(Priority::High),
        8.. => Some(Priority::VeryHigh),
    }
}

/// Converts a message that goes to its link's `target`, or else to its own `to`. `client` identifies its connection.
pub(in crate::amqp) fn read(
    payload: &Bytes,
    target: Option<&Destination>,
    client: &str,
    now: SystemTime,
) -> Result<Post> {
    let parts = Parts::of(payload)?;
    let (form, body) = parts.body(payload)?;
    let Parts { header, mut fields, .. } = parts;
    let annotations = Annotations::of(parts.annotations, form, now)?;
    let to = match (target, &fields.to) {
        (Some(target), _) => target.clone(),
        (None, Some(address)) => Destination::parse(address, annotations.is_to_topic)?,
        (None, None) => return Err(invalid("a message on a link without an address needs `to`")),
    };
    if let Some(address) =
        fields.reply_to.as_mut().filter(|it| annotations.is_reply_to_topic && !it.starts_with(TOPICS))
    {
        address.insert_str(0, TOPICS);
    }

    // An accepted message is on disk, so no rule may make it best effort.
    let mut options = Options::default();
    (options.qos, options.priority) = (Some(Qos::Assured), level(header.priority.0));
    let expiry = fields.absolute_expiry_time.take().map(|it| it.milliseconds()).filter(|it| *it != 0);
    let ttl = header
        .ttl
        .filter(|it| *it != 0)
        .map(|it| Duration::from_millis(it.into()))
        .or(expiry.map(|it| time_until(it, now)));
    options.ttl = ttl.map(|ttl| ttl.clamp(Duration::from_millis(1), LONGEST_TIME));
    options.due = annotations.delay.filter(|delay| !delay.is_zero()).map(Due::After);
    options.order_key = fields.group_id.clone().filter(|id| !id.is_empty());
    options.reply_to = fields.reply_to.as_ref().and_then(|address| address.parse().ok()).map(ReplyTo::Queue);

    let mut content = Content::default();
    add(&mut content, amqp::BODY, Some(form));
    add(&mut content, amqp::PRIORITY, options.priority.map(|_| header.priority.0.to_string()));
    add(&mut content, amqp::DURABLE, (!header.durable).then_some("false"));
    add(&mut content, REPLY_OPTIONAL, options.reply_to.as_ref().map(|_| "true"));
    add(
        &mut content,
        CLIENT,
        matches!(to, Destination::Recipients(Recipients::Subscribers(_))).then_some(client),
    );
    add_fields(&mut content, fields);
    add_properties(&mut content, parts.properties)?;
    add_encoded(&mut content, OTHER_ANNOTATIONS, &annotations.others);
    entries(parts.footer).try_for_each(|entry| entry.map(drop))?;
    add_encoded(&mut content, FOOTER_ENTRIES, parts.footer);
    if content.headers.len() > HEADERS {
        let why =
            format!("a message may have {HEADERS} properties, counting the fields of AMQP that it uses");
        return Err(error(AmqpError::ResourceLimitExceeded, why));
    }
    content.check().map_err(refusal)?;
    content.body = body;
    Ok(Post { to, options, content })
}
