//! Query parameters and the parts of a path, read as the commands read their options.

use std::num::NonZeroU16;
use std::time::{Duration, SystemTime};

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use utoipa::IntoParams;
use waypost_config::filter::Filter;
use waypost_config::spelling::nearest;
use waypost_config::units;
use waypost_mcl::{
    Ack, Address, Lease, ListName, MessageId, Offset, Pattern, Priority, Qos, QueueName, Recipients,
    SiteName, Topic,
};

use super::Answer;
use crate::json::Encoding;
use crate::web::problem::Problem;
use crate::words;

/// Each name and value. `Order_Key` is `order-key`, and a name alone is a flag that is set.
pub(super) fn pairs(query: Option<&str>) -> impl Iterator<Item = (String, String)> {
    query.unwrap_or_default().split('&').filter_map(|pair| {
        let (name, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
        Some((plain(&name), if pair.contains('=') { value.into() } else { "true".into() }))
    })
}

pub(super) fn plain(name: &str) -> String {
    name.to_ascii_lowercase().replace('_', "-")
}

pub(super) fn unknown(name: &str, known: &[String]) -> String {
    match nearest(name, known.iter().map(String::as_str)) {
        Some(right) => format!("unknown parameter {name:?}; did you mean {right:?}?"),
        None if known.is_empty() => format!("unknown parameter {name:?}; this route takes none"),
        None => format!("unknown parameter {name:?}; those here are {}", known.join(", ")),
    }
}

/// Reads those of the pairs that `T` has fields for.
pub(super) fn read<T: DeserializeOwned>(pairs: impl Iterator<Item = (String, String)>) -> Answer<T> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    for (name, value) in pairs {
        // It is more likely a variable that was not set than a wish for the default.
        if value.is_empty() {
            return Err(Problem::invalid(format!(
                "the parameter {name:?} is empty; give a value, or leave it out"
            )));
        }
        form.append_pair(&name, &value);
    }
    serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(form.finish().as_bytes()))
        .map_err(|error| {
            Problem::invalid(match error.path().iter().next() {
                Some(name) => format!("the parameter \"{name}\" is wrong: {}", error.inner()),
                None => format!("the parameters are wrong: {}", error.inner()),
            })
        })
}

/// Some of a request's query parameters.
pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        read(pairs(parts.uri.query())).map(Self)
    }
}

/// The one variable part of a path.
pub(super) struct Part<T>(pub(super) T);

impl<T: Spelt, S: Send + Sync> FromRequestParts<S> for Part<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        let Path(text) = Path::<String>::from_request_parts(parts, state).await.map_err(Problem::invalid)?;
        T::read(&text).map(Self).map_err(|why| T::refuse(format!("{text:?} is wrong: {why}")))
    }
}

/// A value that is written as text.
pub(super) trait Spelt: Sized {
    fn read(text: &str) -> Result<Self, String>;

    /// The answer to a path that holds no such value.
    fn refuse(why: String) -> Problem {
        Problem::invalid(why)
    }
}

/// Reads a parameter that is [`Spelt`].
pub(super) struct Word<T>(pub(super) T);

impl<'de, T: Spelt> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::read(&String::deserialize(deserializer)?).map(Self).map_err(Error::custom)
    }
}

pub(super) fn value<T>(word: Option<Word<T>>) -> Option<T> {
    word.map(|word| word.0)
}

pub(super) fn is_set(flag: &Option<Word<bool>>) -> bool {
    matches!(flag, Some(Word(true)))
}

macro_rules! spelt {
    ($($($value:ty),+ => $read:expr;)*) => {$($(
        impl Spelt for $value {
            fn read(text: &str) -> Result<Self, String> {
                $read(text).map_err(|error| error.to_string())
            }
        }
    )+)*};
}

spelt! {
    Address, Filter, Lease, ListName, NonZeroU16, Pattern, Priority, Qos, Recipients, SiteName, Topic, u8 => str::parse::<Self>;
    QueueName => words::local_queue;
    Duration => units::duration;
    SystemTime => words::date;
    Ack => words::ack_level;
    Offset => words::offset;
    (String, String) => words::header;
    Vec<SiteName> => |text: &str| text.split(',').map(|site| site.trim().parse()).collect::<Result<Self, _>>();
    bool => |text: &str| match &*text.to_ascii_lowercase() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err("use true or false"),
    };
    Encoding => |text: &str| match &*text.to_ascii_lowercase() {
        "utf8" => Ok(Self::Utf8),
        "base64" => Ok(Self::Base64),
        _ => Err("use utf8 or base64"),
    };
}

impl Spelt for MessageId {
    fn read(text: &str) -> Result<Self, String> {
        text.parse::<Self>().map_err(|error| error.to_string())
    }

    /// Ids are opaque, so to a caller one that is malformed is just unknown.
    fn refuse(why: String) -> Problem {
        Problem::not_found(why)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Wait {
    /// How long to wait, such as `500ms` or `30s`.
    #[param(value_type = Option<String>)]
    pub(super) timeout: Option<Word<Duration>>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Wanted {
    /// Only the messages for which this holds, such as `body.temp > 30`.
    #[serde(rename = "where")]
    #[param(value_type = Option<String>)]
    filter: Option<Word<Filter>>,
}

impl Wanted {
    pub(super) fn filter(&self) -> Option<String> {
        self.filter.as_ref().map(|filter| filter.0.to_string())
    }
}
