//! The view of a message that filters evaluate: its headers, priority, origin, topic and lazily parsed body.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::time::SystemTime;

use serde_json::Value as Json;
use waypost_mcl::{Content, MessageId, Priority, SiteName, Topic};

use super::value::{Number, Value};
use super::xpath;

/// A message to be filtered. Its body is parsed at most once for each format, when a filter first needs it.
pub struct Subject<'a> {
    pub(super) content: &'a Content,
    pub(super) priority: Priority,
    origin: &'a SiteName,
    /// The topic, with its ASCII letters in lower case like those of a name.
    topic: Option<Cow<'a, str>>,
    /// What the message was given when it was accepted, if it has been.
    pub(super) stamp: Option<Stamp<'a>>,
    json: OnceCell<Result<Json, Unparsed>>,
    xml: OnceCell<Result<roxmltree::Document<'a>, Unparsed>>,
    /// How many times filters have asked for a body that is beyond the limits.
    failed_reads: Cell<usize>,
    was_unjudged: Cell<bool>,
    work: Cell<usize>,
}

/// What a message in a queue has beyond its content. Only JMS selectors read it.
pub struct Stamp<'a> {
    /// The message's id.
    pub id: MessageId,
    /// When the message was sent.
    pub sent: SystemTime,
    /// The request whose outcome the message is.
    pub request: Option<&'a MessageId>,
    /// The message's order key.
    pub order_key: Option<&'a str>,
}

/// Why a body could not be parsed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unparsed {
    /// The body is not in the format that the filter asked for.
    OtherFormat,
    /// The body may be in that format, but it exceeds what filters will read.
    BeyondLimits,
}

/// A part of a message that a filter can name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Field {
    Header(String),
    Body(Vec<Member>),
    Priority,
    Origin,
    Topic,
}

/// One step of a path into a JSON value.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Member {
    Named(String),
    At(usize),
}

impl<'a> Subject<'a> {
    /// Wraps a message from the site `origin`. `topic` is given if the message was published.
    pub fn new(
        content: &'a Content,
        priority: Priority,
        origin: &'a SiteName,
        topic: Option<&'a Topic>,
    ) -> Self {
        let (json, xml, failed_reads, was_unjudged, work) = Default::default();
        let topic = topic.map(|topic| match topic.as_str() {
            text if text.contains('/') => text.to_ascii_lowercase().into(),
            text => text.into(),
        });
        Self { content, priority, origin, topic, stamp: None, json, xml, failed_reads, was_unjudged, work }
    }

    /// Adds what a message in a queue has beyond its content.
    #[must_use]
    pub fn stamped(self, stamp: Stamp<'a>) -> Self {
        Self { stamp: Some(stamp), ..self }
    }

    /// Whether any filter could not judge the message, because its body is too large or too deeply nested to read, or
    /// because the work budget ran out.
    pub fn was_unjudged(&self) -> bool {
        self.was_unjudged.get()
    }

    /// The steps that filters have spent on the message, not counting parsing.
    pub fn work(&self) -> usize {
        self.work.get()
    }

    pub(super) fn add_work(&self, steps: usize) {
        self.work.update(|work| work + steps);
    }

    pub(super) fn note_unjudged(&self) {
        self.was_unjudged.set(true);
    }

    pub(super) fn failed_reads(&self) -> usize {
        self.failed_reads.get()
    }

    pub(super) fn size(&self) -> usize {
        self.content.size()
    }

    pub(super) fn get(&self, field: &Field) -> Value<'_> {
        match field {
            Field::Header(name) => {
                self.content.header(name).map_or(Value::Null, |v| Value::Untyped(v.into()))
            }
            Field::Body(path) => self.json().map_or(Value::Unknown, |json| member(json, path)),
            Field::Priority => self.priority.into(),
            Field::Origin => Value::Name(self.origin.as_str()),
            Field::Topic => self.topic.as_deref().map_or(Value::Null, Value::Name),
        }
    }

    /// Does what [`get`](Self::get) does, but returns `None` if the field is in a body that is beyond the limits.
    pub(super) fn try_get(&self, field: &Field) -> Option<Value<'_>> {
        let failed_reads = self.failed_reads();
        Some(self.get(field)).filter(|_| self.failed_reads() == failed_reads)
    }

    pub(super) fn xml(&self) -> Option<&roxmltree::Document<'a>> {
        self.document(self.xml.get_or_init(|| xpath::read(self.text()?)))
    }

    fn json(&self) -> Option<&Json> {
        self.document(self.json.get_or_init(|| read_json(self.text()?)))
    }

    fn document<'d, T>(&self, parsed: &'d Result<T, Unparsed>) -> Option<&'d T> {
        if matches!(parsed, Err(Unparsed::BeyondLimits)) {
            self.failed_reads.update(|reads| reads + 1);
        }
        parsed.as_ref().ok()
    }

    fn text(&self) -> Result<&'a str, Unparsed> {
        if self.content.large.is_some() {
            return Err(Unparsed::BeyondLimits);
        }
        let text = str::from_utf8(&self.content.body).map_err(|_| Unparsed::OtherFormat)?;
        Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
    }
}

/// Parses a JSON body.
///
/// `serde_json` fails at 128 levels of nesting, which also bounds the recursion when the value is dropped, and at
/// numbers too large for `f64`. Skipping over a value has neither limit, so a second pass tells such a body from one
/// that is not JSON.
fn read_json(text: &str) -> Result<Json, Unparsed> {
    serde_json::from_str(text).map_err(|_| match serde_json::from_str::<serde::de::IgnoredAny>(text) {
        Ok(_) => Unparsed::BeyondLimits,
        Err(_) => Unparsed::OtherFormat,
    })
}

fn member<'a>(json: &'a Json, path: &[Member]) -> Value<'a> {
    let found = path.iter().try_fold(json, |json, member| match member {
        Member::Named(name) => json.get(name),
        Member::At(index) => json.get(index),
    });
    match found {
        None | Some(Json::Null) => Value::Null,
        Some(Json::Bool(truth)) => Value::Bool(*truth),
        Some(Json::Number(number)) => {
            number.as_i128().map(Number::Whole).or_else(|| Number::from_float(number.as_f64()?)).into()
        }
        Some(Json::String(text)) => Value::Text(text),
        Some(Json::Array(_) | Json::Object(_)) => Value::Structure,
    }
}
