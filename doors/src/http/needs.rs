//! The parameters by which a message says what it needs.

use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use serde::Deserialize;
use utoipa::IntoParams;
use waypost_mcl::{Ack, Address, Due, Options, Priority, Qos, ReplyTo, Sending, SiteName};

use super::Answer;
use super::query::{Word, is_set, value};
use crate::web::headers::{content_type, idempotency_key, trace_context};
use crate::web::problem::Problem;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
pub(super) struct Needs {
    /// `very-low`, `low`, `normal`, `high` or `very-high`.
    #[param(value_type = Option<String>)]
    priority: Option<Word<Priority>>,
    /// `best-effort`, `assured`, or a contract.
    #[param(value_type = Option<String>)]
    qos: Option<Word<Qos>>,
    /// Answer once it is `stored`, `copied` or `delivered`.
    #[param(value_type = Option<String>)]
    ack: Option<Word<Ack>>,
    /// The age after which no consumer starts on it.
    #[param(value_type = Option<String>)]
    ttl: Option<Word<Duration>>,
    /// Hide it in its queue until it is this old.
    #[param(value_type = Option<String>)]
    delay: Option<Word<Duration>>,
    /// Hide it in its queue until then.
    #[param(value_type = Option<String>)]
    at: Option<Word<SystemTime>>,
    /// When the thing that it tells of happened.
    #[param(value_type = Option<String>)]
    event_time: Option<Word<SystemTime>>,
    /// Messages with one key keep their order, and are worked on one at a time.
    order_key: Option<String>,
    /// Sent again within a week, it is not stored twice. With `lines`, each has `ID:LINE`.
    dedup_id: Option<String>,
    /// Sites to pass, in this order, with commas between them.
    #[param(value_type = Option<String>)]
    via: Option<Word<Vec<SiteName>>>,
    /// Sites never to pass.
    #[param(value_type = Option<String>)]
    avoid: Option<Word<Vec<SiteName>>>,
    /// Wait for a path of at most so many links.
    #[param(value_type = Option<u8>)]
    max_hops: Option<Word<u8>>,
    /// Refuse a site that is not on the map.
    #[param(value_type = Option<bool>)]
    strict: Option<Word<bool>>,
    /// `NAME=VALUE`; may be repeated.
    #[serde(default)]
    #[param(value_type = Option<Vec<String>>)]
    header: Vec<Word<(String, String)>>,
}

impl Needs {
    /// Takes in the request's own headers that stand for parameters.
    pub(super) fn with(mut self, headers: &HeaderMap, is_one_message: bool) -> Answer<Self> {
        if let Some(key) = idempotency_key(headers).map_err(Problem::invalid)?
            && self.dedup_id.replace(key.clone()).is_some_and(|id| id != key)
        {
            return Err(Problem::invalid(
                "Idempotency-Key and dedup-id are the same thing; give one of them",
            ));
        }
        let is_new = |(name, _): &(String, String)| {
            self.header.iter().all(|given| !given.0.0.eq_ignore_ascii_case(name))
        };
        // The type of a body of lines is not that of each line.
        let kind = content_type(headers).filter(|_| is_one_message);
        let context: Vec<_> = trace_context(headers).chain(kind).filter(is_new).map(Word).collect();
        self.header.extend(context);
        Ok(self)
    }

    /// Sets them, and those in `options`, on a send.
    pub(super) fn apply<What>(self, sending: Sending<What>, mut options: Options) -> Answer<Sending<What>> {
        let at = value(self.at).map(|time| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        if at.is_some() && self.delay.is_some() {
            return Err(Problem::invalid("delay and at each say when the message is due; give one of them"));
        }
        options.priority = value(self.priority);
        options.qos = value(self.qos);
        options.ttl = value(self.ttl);
        options.due = value(self.delay).map(Due::After).or(at.map(Due::At));
        options.order_key = self.order_key;
        options.route.via = value(self.via).unwrap_or_default();
        options.route.avoid = value(self.avoid).unwrap_or_default();
        options.route.max_hops = value(self.max_hops);
        options.strict = is_set(&self.strict);
        let sending = sending
            .options(options)
            .ack(value(self.ack).unwrap_or_default())
            .event_time(value(self.event_time));
        let sending =
            self.header.into_iter().fold(sending, |sending, Word((name, text))| sending.header(name, text));
        Ok(self.dedup_id.into_iter().fold(sending, Sending::dedup_id))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
pub(super) struct Calling {
    /// The queue that the outcome goes to. There is then nothing to poll.
    #[param(value_type = Option<String>)]
    reply_to: Option<Word<Address>>,
}

impl Calling {
    pub(super) fn options(self) -> Options {
        let mut options = Options::default();
        options.reply_to = Some(value(self.reply_to).map_or(ReplyTo::Caller, ReplyTo::Queue));
        options
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Publishing {
    /// Keep it as the value of its topic.
    #[param(value_type = Option<bool>)]
    retain: Option<Word<bool>>,
    /// Drop this site's earlier values of the topic wherever they still wait.
    #[param(value_type = Option<bool>)]
    supersede: Option<Word<bool>>,
    /// With `retain` and no body: withdraw this site's value of the topic.
    #[param(value_type = Option<bool>)]
    clear: Option<Word<bool>>,
}

impl Publishing {
    pub(super) fn options(self) -> Options {
        let mut options = Options::default();
        options.retain = is_set(&self.retain);
        options.supersede = is_set(&self.supersede);
        options.clear = is_set(&self.clear);
        options
    }
}
