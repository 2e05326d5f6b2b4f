//! Converts between AMQP's messages and waypost's. A text or bytes body is just its text or bytes, and all else travels in
//! headers, which `docs/reference/amqp.md` lists.

mod incoming;
mod outgoing;
mod values;

use super::encoding::{self, Result};

pub(super) use incoming::{Post, read};
pub(super) use outgoing::{Reader, write};

/// The descriptors of a message's sections (AMQP 1.0, section 3.2).
const HEADER: u64 = 0x70;
const DELIVERY_ANNOTATIONS: u64 = 0x71;
const MESSAGE_ANNOTATIONS: u64 = 0x72;
const PROPERTIES: u64 = 0x73;
const APPLICATION_PROPERTIES: u64 = 0x74;
const DATA: u64 = 0x75;
const SEQUENCE: u64 = 0x76;
const VALUE: u64 = 0x77;
const FOOTER: u64 = 0x78;

const SECTION_NAMES: [&str; 9] = [
    "amqp:header:list",
    "amqp:delivery-annotations:map",
    "amqp:message-annotations:map",
    "amqp:properties:list",
    "amqp:application-properties:map",
    "amqp:data:binary",
    "amqp:amqp-sequence:list",
    "amqp:amqp-value:*",
    "amqp:footer:map",
];

/// The headers for AMQP's fields that selectors do not read.
const CONTENT_TYPE: &str = "content-type";
const TO: &str = "amqp.to";
const REPLY_TO: &str = "amqp.reply-to";

/// The header that identifies the connection which published a message, for subscriptions that leave out their own.
pub(super) const CLIENT: &str = "amqp.client";

/// The headers that have the rest of a section, as it was encoded and in base64.
const OTHER_ANNOTATIONS: &str = "amqp.annotations";
const OTHER_FIELDS: &str = "amqp.fields";
const OTHER_PROPERTIES: &str = "amqp.properties";
const FOOTER_ENTRIES: &str = "amqp.footer";

/// The annotations with which JMS clients say what kind of destination `to` and `reply-to` name.
const TO_KIND: &str = "x-opt-jms-dest";
const REPLY_TO_KIND: &str = "x-opt-jms-reply-to";

/// Whether a header belongs to waypost or to a field of AMQP, and so cannot be an application property.
fn is_reserved(name: &str) -> bool {
    use waypost_mcl::headers::{CORRELATION_ID, MESSAGE_ID};
    name.starts_with("amqp.")
        || name.starts_with("waypost.")
        || [CONTENT_TYPE, MESSAGE_ID, CORRELATION_ID].contains(&name)
}

struct Section<'a> {
    descriptor: u64,
    /// The section with its descriptor, and without.
    whole: &'a [u8],
    value: &'a [u8],
}

fn sections(mut bytes: &[u8]) -> impl Iterator<Item = Result<Section<'_>>> {
    std::iter::from_fn(move || {
        let all = Some(std::mem::take(&mut bytes)).filter(|it| !it.is_empty())?;
        Some(encoding::split(all).and_then(|(whole, rest)| {
            bytes = rest;
            let (descriptor, value) = encoding::described(whole, HEADER, &SECTION_NAMES)?;
            Ok(Section { descriptor, whole, value })
        }))
    })
}

/// The value in a message's body, for the messages that control transactions.
pub(super) fn body_value(payload: &[u8]) -> Result<&[u8]> {
    let mut values =
        sections(payload).filter(|section| section.as_ref().map_or(true, |it| it.descriptor == VALUE));
    Ok(values.next().ok_or_else(|| encoding::malformed("the message has no value"))??.value)
}
