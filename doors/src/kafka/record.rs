//! Converts between Kafka's records and messages, so that a record which crosses the mesh into another topic keeps its
//! key, its headers and its value.
//!
//! A key is the order key, and a header is a header. What a message cannot hold in that way travels in headers of its own.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::json;
use waypost_mcl::limits::{HEADERS, KEY};
use waypost_mcl::{Content, Message};

/// Starts the names of the three headers below.
const OWN: &str = "kafka.";

/// The key in Base64, if it is empty, binary or too long for an order key.
const KEY_HEADER: &str = "kafka.key";

/// Is present if the value is null, which is how a compacted topic deletes a key.
const NULL_HEADER: &str = "kafka.null";

/// The headers that are binary, null, repeated or too many, as a JSON list of pairs of a name and Base64 or null.
const OTHER_HEADERS: &str = "kafka.headers";

type Headers<V> = Vec<(String, Option<V>)>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Record {
    pub(super) key: Option<Bytes>,
    pub(super) value: Option<Bytes>,
    pub(super) headers: Headers<Vec<u8>>,
}

fn in_base64(headers: Headers<Vec<u8>>) -> Headers<String> {
    headers
        .into_iter()
        .map(|(name, value)| (name, value.map(|value| BASE64_STANDARD.encode(value))))
        .collect()
}

fn from_json(text: &str) -> Option<Headers<Vec<u8>>> {
    let decode = |(name, value): (_, Option<String>)| {
        Some((name, value.map(|it| BASE64_STANDARD.decode(it)).transpose().ok()?))
    };
    serde_json::from_str::<Headers<String>>(text).ok()?.into_iter().map(decode).collect()
}

impl Record {
    /// The record for a message. It also has headers for the message's id, topic and event time, unless the message came
    /// from Kafka with such headers.
    pub(super) fn of_message(message: &Message) -> Self {
        let mut record = Self::of_content(&message.content, message.order_key.as_deref());
        let event_time =
            message.content.event_time.map(|time| humantime::format_rfc3339_millis(time).to_string());
        let topic = message.topic.as_ref().map(ToString::to_string);
        let facts = [
            ("waypost-id", Some(message.id.to_string())),
            ("waypost-topic", topic),
            ("waypost-event-time", event_time),
        ];
        let new = facts.into_iter().filter(|(name, _)| message.content.header(name).is_none());
        record.headers.extend(new.filter_map(|(name, value)| Some((name.into(), Some(value?.into())))));
        record
    }

    fn of_content(content: &Content, order_key: Option<&str>) -> Self {
        let key = order_key.map(|key| Bytes::copy_from_slice(key.as_bytes()));
        let mut record = Self { key, value: Some(content.body.clone()), headers: Vec::new() };
        for (name, value) in &content.headers {
            match &name[..] {
                KEY_HEADER if let Ok(key) = BASE64_STANDARD.decode(value) => record.key = Some(key.into()),
                NULL_HEADER if content.body.is_empty() => record.value = None,
                OTHER_HEADERS if let Some(others) = from_json(value) => record.headers.extend(others),
                _ => record.headers.push((name.clone(), Some(value.clone().into()))),
            }
        }
        record
    }

    /// The content and the order key of the message for this record. Returns `None` if its headers are too large.
    pub(super) fn to_content(&self) -> Option<(Content, Option<String>)> {
        let (mut content, mut others, mut seen) = (Content::default(), Vec::new(), HashSet::new());
        for (name, value) in &self.headers {
            let is_name = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
            let fits =
                seen.insert(name) && is_name && !name.starts_with(OWN) && content.headers.len() < HEADERS - 3;
            match value.as_deref().map(str::from_utf8) {
                Some(Ok(text)) if fits => content.headers.push((name.clone(), text.into())),
                _ => others.push((name.clone(), value.clone())),
            }
        }
        let order_key = self
            .key
            .as_deref()
            .and_then(|key| str::from_utf8(key).ok())
            .filter(|key| (1..=KEY).contains(&key.len()));
        let own = [
            (
                KEY_HEADER,
                self.key.as_ref().filter(|_| order_key.is_none()).map(|key| BASE64_STANDARD.encode(key)),
            ),
            (NULL_HEADER, self.value.is_none().then(|| "true".into())),
            (OTHER_HEADERS, (!others.is_empty()).then(|| json!(in_base64(others)).to_string())),
        ];
        content.headers.extend(own.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        content.check().ok()?;
        content.body = self.value.clone().unwrap_or_default();
        Some((content, order_key.map(Into::into)))
    }

    /// The whole record as JSON, with its bytes in Base64, and where it was found.
    pub(super) fn to_json(&self, topic: &str, partition: i32, offset: i64) -> String {
        let [key, value] =
            [&self.key, &self.value].map(|bytes| bytes.as_ref().map(|it| BASE64_STANDARD.encode(it)));
        let headers = in_base64(self.headers.clone());
        json!({ "topic": topic, "partition": partition, "offset": offset, "key": key, "value": value, "headers": headers }).to_string()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn any_record_with_small_headers_comes_back_from_its_message() {
        let names = ["a", "b", "", "two words", KEY_HEADER, NULL_HEADER, OTHER_HEADERS];
        for seed in 0..2000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut pick = |count: usize| rng.random_range(0..count);
            let bytes = |which: usize| {
                [None, Some(vec![]), Some(vec![0xff, 0]), Some(vec![b'x'; 3]), Some(vec![b'y'; KEY + 1])]
                    [which]
                    .clone()
            };
            let headers = Vec::from_iter((0..pick(90)).map(|number| {
                (names.get(pick(40)).map_or(number.to_string(), |name| (*name).into()), bytes(pick(4)))
            }));
            let mut record = Record {
                key: bytes(pick(5)).map(Into::into),
                value: bytes(pick(5)).map(Into::into),
                headers,
            };
            let (content, order_key) = record.to_content().unwrap();
            let mut again = Record::of_content(&content, order_key.as_deref());
            // Only the order among headers of one name is kept.
            for it in [&mut record, &mut again] {
                it.headers.sort_by(|one, other| one.0.cmp(&other.0));
            }
            assert_eq!(again, record, "seed {seed}");
        }
    }
}
