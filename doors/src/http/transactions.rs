//! The route `/v1/transactions`: settling leases and sending messages in one commit.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Client, Content, Error, Invalid, Lease, One, Options, Recipients, Sending, Topic};

use super::options::{CallParams, PublishParams, SendParams};
use super::query::{self, Parsed, Query, Wait, value};
use super::{ApiResult, Caller, Routes, Shared};
use crate::json::Encoding;
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(commit))
}

/// A set of operations that are all applied, or none of them.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Transaction {
    /// Leases to acknowledge.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    ack: Vec<Parsed<Lease>>,
    #[serde(default)]
    replies: Vec<Reply>,
    #[serde(default)]
    messages: Vec<Outgoing>,
}

/// The reply to a leased request.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Reply {
    #[schema(value_type = String)]
    lease: Parsed<Lease>,
    body: String,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

/// A message to send. It must have exactly one of `send`, `call` and `publish`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Outgoing {
    /// The address, for a plain message.
    #[schema(value_type = Option<String>)]
    send: Option<Parsed<Recipients>>,
    /// The address, for a request.
    #[schema(value_type = Option<String>)]
    call: Option<Parsed<Recipients>>,
    /// The topic, for a publication.
    #[schema(value_type = Option<String>)]
    publish: Option<Parsed<Topic>>,
    body: String,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// The query parameters of the matching route, such as `{"priority": "high"}`.
    #[serde(default)]
    #[schema(value_type = Object)]
    options: BTreeMap<String, Value>,
}

#[derive(Serialize, ToSchema)]
struct Committed {
    /// The ids of the messages, in the order given.
    ids: Vec<String>,
}

/// Settle leases and send messages, all or nothing
///
/// A transaction does not wait for space at a full site. One that settles a lease is safe to repeat, because the repeat
/// fails on that lease.
#[utoipa::path(
    post, path = "/v1/transactions",
    params(Wait),
    request_body = Transaction,
    responses(
        (status = 200, description = "The transaction is committed", body = Committed),
        (status = 409, description = "A lease has lapsed, so nothing was committed"),
    ),
)]
async fn commit(
    Caller(client): Caller,
    State(api): Shared,
    Query(wait): Query<Wait>,
    body: Body,
) -> ApiResult<Json<Committed>> {
    let Transaction { ack, replies, messages } = api.json(body).await?;
    if messages.len().max(ack.len() + replies.len()) > BATCH {
        return Err(Error::from(Invalid::TransactionTooLarge).into());
    }
    let (mut leases, time) = (Vec::from_iter(ack.into_iter().map(|lease| lease.0)), value(wait.timeout));
    let mut transaction = client.transaction().timeout(time);
    leases.iter().for_each(|lease| transaction.ack_lease(lease));
    for Reply { lease: Parsed(lease), body, encoding, headers } in replies {
        transaction.reply_lease(&lease, content(body, encoding, headers)?);
        leases.push(lease);
    }
    for message in messages {
        transaction.add(message.sending(&client)?.timeout(time));
    }
    let ids = transaction.commit().await?;
    leases.iter().for_each(|lease| api.unsettled.remove(lease));
    Ok(Json(Committed { ids: ids.iter().map(ToString::to_string).collect() }))
}

fn content(body: String, encoding: Encoding, headers: BTreeMap<String, String>) -> ApiResult<Content> {
    let mut content = Content::new(match encoding {
        Encoding::Utf8 => body.into_bytes(),
        Encoding::Base64 => BASE64_STANDARD
            .decode(body)
            .map_err(|why| Problem::invalid(format!("a body is not base64: {why}")))?,
    });
    content.headers.extend(headers);
    Ok(content)
}

fn names<T: IntoParams>() -> Vec<String> {
    let described = serde_json::json!(T::into_params(|| None));
    described
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| it["name"].as_str().map(String::from))
        .collect()
}

impl Outgoing {
    fn sending(self, client: &Client) -> ApiResult<Sending<One>> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let pairs = || self.options.iter().map(|(name, value)| (query::plain(name), text(value)));
        let (to, options, own): (_, _, fn() -> _) =
            match (value(self.send), value(self.call), value(self.publish)) {
                (Some(to), None, None) => (to, Options::default(), Vec::new),
                (None, Some(to), None) => {
                    (to, query::read::<CallParams>(pairs())?.options(), names::<CallParams>)
                }
                (None, None, Some(topic)) => (
                    Recipients::Subscribers(topic),
                    query::read::<PublishParams>(pairs())?.options(),
                    names::<PublishParams>,
                ),
                _ => {
                    return Err(Problem::invalid(
                        "each message must have exactly one of \"send\", \"call\" and \"publish\"",
                    ));
                }
            };
        if !self.options.is_empty() {
            let known = [names::<SendParams>(), own()].concat();
            if let Some((name, _)) = pairs().find(|(name, _)| !known.contains(name)) {
                return Err(Problem::invalid(query::unknown(&name, &known)));
            }
        }
        query::read::<SendParams>(pairs())?
            .apply(client.send(to, content(self.body, self.encoding, self.headers)?), options)
    }
}
