//! The query parameters that set a message's delivery options, for the routes that send, publish and call.

use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use serde::Deserialize;
use utoipa::IntoParams;
use waypost_mcl::{Ack, Address, Due, Options, Priority, Qos, ReplyTo, Sending, SiteName};

use super::ApiResult;
use super::query::{Parsed, is_set, value};
use crate::web::headers::{content_type, idempotency_key, trace_context};
use crate::web::problem::Problem;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
pub(super) struct SendParams {
    /// `very-low`, `low`, `normal`, `high` or `very-high`.
    #[param(value_type = Option<String>)]
    priority: Option<Parsed<Priority>>,
    /// `best-effort`, `assured`, or the name of a contract.
    #[param(value_type = Option<String>)]
    qos: Option<Parsed<Qos>>,
    /// Respond once the message is `stored`, `copied` or `delivered`.
    #[param(value_type = Option<String>)]
    ack: Option<Parsed<Ack>>,
    /// Time to live: the age after which no consumer may start on the message.
    #[param(value_type = Option<String>)]
    ttl: Option<Parsed<Duration>>,
    /// Hide the message from consumers until it is this old.
    #[param(value_type = Option<String>)]
    delay: Option<Parsed<Duration>>,
    /// Hide the message from consumers until this time.
    #[param(value_type = Option<String>)]
    at: Option<Parsed<SystemTime>>,
    /// When the event that the message describes happened.
    #[param(value_type = Option<String>)]
    event_time: Option<Parsed<SystemTime>>,
    /// Messages with the same key are delivered in order, one at a time.
    order_key: Option<String>,
    /// Store the message only once, even if it is sent again with this id within a week. With `lines`, each line's id
    /// is `ID:LINE`.
    dedup_id: Option<String>,
    /// Route the message through these sites, in this order, separated by commas.
    #[param(value_type = Option<String>)]
    via: Option<Parsed<Vec<SiteName>>>,
    /// Never route the message through these sites.
    #[param(value_type = Option<String>)]
    avoid: Option<Parsed<Vec<SiteName>>>,
    /// Use only paths of at most this many links, and wait until there is one.
    #[param(value_type = Option<u8>)]
    max_hops: Option<Parsed<u8>>,
    /// Refuse the message if its destination is not on this site's map.
    #[param(value_type = Option<bool>)]
    strict: Option<Parsed<bool>>,
    /// A header of the message, as `NAME=VALUE`; may be repeated.
    #[serde(default)]
    #[param(value_type = Option<Vec<String>>)]
    header: Vec<Parsed<(String, String)>>,
}

impl SendParams {
    /// Adds the HTTP headers that act as parameters: `Idempotency-Key`, the trace context and `Content-Type`.
    pub(super) fn with(mut self, headers: &HeaderMap, is_one_message: bool) -> ApiResult<Self> {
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
        // The content type of a batch of lines does not describe each line.
        let kind = content_type(headers).filter(|_| is_one_message);
        let context: Vec<_> = trace_context(headers).chain(kind).filter(is_new).map(Parsed).collect();
        self.header.extend(context);
        Ok(self)
    }

    /// Applies these parameters, on top of `options`, to a send.
    pub(super) fn apply<What>(
        self,
        sending: Sending<What>,
        mut options: Options,
    ) -> ApiResult<Sending<What>> {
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
        let mut sending = sending
            .options(options)
            .ack(value(self.ack).unwrap_or_default())
            .event_time(value(self.event_time));
        for Parsed((name, text)) in self.header {
            sending = sending.header(name, text);
        }
        if let Some(id) = self.dedup_id {
            sending = sending.dedup_id(id);
        }
        Ok(sending)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
pub(super) struct CallParams {
    /// Have the reply, or the failure, sent to this queue instead of being kept for polling.
    #[param(value_type = Option<String>)]
    reply_to: Option<Parsed<Address>>,
}

impl CallParams {
    pub(super) fn options(self) -> Options {
        let mut options = Options::default();
        options.reply_to = Some(value(self.reply_to).map_or(ReplyTo::Caller, ReplyTo::Queue));
        options
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct PublishParams {
    /// Keep the message as the topic's current value, for later subscribers.
    #[param(value_type = Option<bool>)]
    retain: Option<Parsed<bool>>,
    /// Drop this site's earlier messages on the topic wherever they are still waiting to be forwarded.
    #[param(value_type = Option<bool>)]
    supersede: Option<Parsed<bool>>,
    /// With `retain` and no body, withdraw this site's retained value of the topic.
    #[param(value_type = Option<bool>)]
    clear: Option<Parsed<bool>>,
}

impl PublishParams {
    pub(super) fn options(self) -> Options {
        let mut options = Options::default();
        options.retain = is_set(&self.retain);
        options.supersede = is_set(&self.supersede);
        options.clear = is_set(&self.clear);
        options
    }
}
