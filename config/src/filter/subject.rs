//! A message as filters see it.

use std::cell::{Cell, OnceCell};

use serde_json::Value as Json;
use waypost_mcl::{Content, Priority, SiteName, Topic};

use super::value::{Number, Value};
use super::xpath;

/// A message that filters look at. Its body is parsed when the first of them needs that, and only then.
pub struct Subject<'a> {
    content: &'a Content,
    priority: Priority,
    origin: &'a SiteName,
    topic: Option<&'a Topic>,
    json: OnceCell<Result<Json, Unparsed>>,
    xml: OnceCell<Result<roxmltree::Document<'a>, Unparsed>>,
    /// How often a filter has asked for a body that is beyond the limits.
    failed_reads: Cell<usize>,
    was_unjudged: Cell<bool>,
    work: Cell<usize>,
}

/// Why a body yields no document.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unparsed {
    /// The body is not written in the language that was asked for.
    OtherFormat,
    /// The body may be such a document, but one that filters do not read.
    BeyondLimits,
}

/// A part of a message.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Field {
    Header(String),
    Body(Vec<Member>),
    Priority,
    Origin,
    Topic,
}

/// One step into a JSON value.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Member {
    Named(String),
    At(usize),
}

impl<'a> Subject<'a> {
    /// A message from the site `origin`. It has a `topic` if it was published.
    pub fn new(
        content: &'a Content,
        priority: Priority,
        origin: &'a SiteName,
        topic: Option<&'a Topic>,
    ) -> Self {
        let (json, xml, failed_reads, was_unjudged, work) = Default::default();
        Self { content, priority, origin, topic, json, xml, failed_reads, was_unjudged, work }
    }

    /// Whether some filter could not judge the message, because its body is too large or too deep to read or because
    /// deciding cost too much.
    pub fn was_unjudged(&self) -> bool {
        self.was_unjudged.get()
    }

    /// The steps that filters have taken on the message, apart from parsing it.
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
            Field::Topic => self.topic.map_or(Value::Null, |topic| Value::Name(topic.as_str())),
        }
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

/// The parser gives up at 128 levels, which also bounds the recursion that drops the value, and at numbers that no
/// double can hold. Skipping a value has neither limit, and so tells such a body from one that is not JSON.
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
