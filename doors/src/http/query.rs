//! Extractors for query parameters and path segments. Values are written as they are in the commands' options.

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
    Ack, Address, Consuming, Lease, ListName, MessageId, Offset, Pattern, Priority, Qos, QueueName,
    Recipients, SiteName, Topic,
};

use super::ApiResult;
use crate::json::Encoding;
use crate::parse;
use crate::web::problem::Problem;

/// The names and values in a query. Names are normalised, so `Order_Key` is `order-key`, and a name with no value means
/// `true`.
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
        None => format!("unknown parameter {name:?}; this route takes {}", known.join(", ")),
    }
}

/// Deserialises `T` from the pairs that match its fields, and ignores the others.
pub(super) fn read<T: DeserializeOwned>(pairs: impl Iterator<Item = (String, String)>) -> ApiResult<T> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    for (name, value) in pairs {
        // An empty value is more likely an unset shell variable than a request for the default.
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

/// The extractor for a group of query parameters. A handler may use several.
pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        read(pairs(parts.uri.query())).map(Self)
    }
}

/// The extractor for the one variable segment of a path.
pub(super) struct Segment<T>(pub(super) T);

impl<T: FromText, S: Send + Sync> FromRequestParts<S> for Segment<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let Path(text) = Path::<String>::from_request_parts(parts, state).await.map_err(Problem::invalid)?;
        T::read(&text).map(Self).map_err(|why| T::refuse(format!("{text:?} is wrong: {why}")))
    }
}

/// A value that can be parsed from a parameter or a path segment.
pub(super) trait FromText: Sized {
    fn read(text: &str) -> Result<Self, String>;

    /// The error response for a path segment that does not parse.
    fn refuse(why: String) -> Problem {
        Problem::invalid(why)
    }
}

/// Deserialises a string, and parses it through [`FromText`].
pub(super) struct Parsed<T>(pub(super) T);

impl<'de, T: FromText> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::read(&String::deserialize(deserializer)?).map(Self).map_err(Error::custom)
    }
}

pub(super) fn value<T>(word: Option<Parsed<T>>) -> Option<T> {
    word.map(|word| word.0)
}

pub(super) fn is_set(flag: &Option<Parsed<bool>>) -> bool {
    matches!(flag, Some(Parsed(true)))
}

macro_rules! from_text {
    ($($($value:ty),+ => $read:expr;)*) => {$($(
        impl FromText for $value {
            fn read(text: &str) -> Result<Self, String> {
                $read(text).map_err(|error| error.to_string())
            }
        }
    )+)*};
}

from_text! {
    Ack, Address, Filter, Lease, ListName, NonZeroU16, Pattern, Priority, Qos, Recipients, SiteName, Topic, u8 => str::parse::<Self>;
    QueueName => parse::local_queue;
    Duration => units::duration;
    SystemTime => parse::date;
    Offset => parse::offset;
    (String, String) => parse::header;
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

impl FromText for MessageId {
    fn read(text: &str) -> Result<Self, String> {
        text.parse::<Self>().map_err(|error| error.to_string())
    }

    /// Ids are opaque to callers, so a malformed id is reported as unknown.
    fn refuse(why: String) -> Problem {
        Problem::not_found(why)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Wait {
    /// How long to wait, such as `500ms` or `30s`.
    #[param(value_type = Option<String>)]
    pub(super) timeout: Option<Parsed<Duration>>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct FilterParam {
    /// Only the messages that match this filter, such as `body.temp > 30`.
    #[serde(rename = "where")]
    #[param(value_type = Option<String>)]
    filter: Option<Parsed<Filter>>,
}

impl FilterParam {
    pub(super) fn filter(&self) -> Option<String> {
        self.filter.as_ref().map(|filter| filter.0.to_string())
    }

    /// Adds the filter, if there is one, to a consumer.
    pub(super) fn apply(&self, consuming: Consuming) -> Consuming {
        match self.filter() {
            Some(filter) => consuming.filter(filter),
            None => consuming,
        }
    }
}
