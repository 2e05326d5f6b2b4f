//! A message as filters see it.

use std::cell::OnceCell;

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
    json: OnceCell<Option<Json>>,
    xml: OnceCell<Option<roxmltree::Document<'a>>>,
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
        Self { content, priority, origin, topic, json: OnceCell::new(), xml: OnceCell::new() }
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
        self.xml.get_or_init(|| xpath::read(self.text()?)).as_ref()
    }

    fn json(&self) -> Option<&Json> {
        // The parser gives up at 128 levels, which also bounds the recursion that drops the value.
        self.json.get_or_init(|| serde_json::from_str(self.text()?).ok()).as_ref()
    }

    fn text(&self) -> Option<&'a str> {
        let text = str::from_utf8(&self.content.body).ok()?;
        Some(text.strip_prefix('\u{feff}').unwrap_or(text))
    }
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
