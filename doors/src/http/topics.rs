//! The routes for durable subscriptions and retained values.

use axum::Json;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use waypost_mcl::{Pattern, QueueName, Topic};

use super::query::{FilterParam, Parsed, Query, Segment};
use super::{ApiResult, Caller, Count, Octets, Routes, count, octets};
use crate::json;
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_subscriptions))
        .routes(routes!(add_subscription, remove_subscription))
        .routes(routes!(retained))
        .routes(routes!(retained_body))
}

/// List this site's subscriptions
#[utoipa::path(
    get, path = "/v1/subscriptions",
    responses((status = 200, description = "As `waypost subscription list --json`", body = Vec<Object>)),
)]
async fn list_subscriptions(Caller(client): Caller) -> ApiResult<Json<Value>> {
    let (sites, here) = (client.known_sites().await?, client.site());
    let own = sites.iter().filter(|site| site.site == here).flat_map(|site| &site.subscriptions);
    Ok(Json(own.map(json::subscription).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Subscribing {
    /// The queue at this site that the publications enter.
    #[param(value_type = String)]
    queue: Parsed<QueueName>,
}

#[derive(Serialize, ToSchema)]
struct Added {
    /// False if the subscription already existed.
    added: bool,
}

/// Add a subscription
#[utoipa::path(
    put, path = "/v1/subscriptions/{pattern}",
    params(
        ("pattern" = String, Path, description = "Topics: * is one word, and a last # (written %23) any number"),
        Subscribing,
        FilterParam,
    ),
    responses((status = 200, description = "The subscription exists", body = Added)),
)]
async fn add_subscription(
    Caller(client): Caller,
    Segment(pattern): Segment<Pattern>,
    Query(query): Query<Subscribing>,
    Query(wanted): Query<FilterParam>,
) -> ApiResult<Json<Added>> {
    let added = client.add_subscription(pattern, query.queue.0, wanted.filter().as_deref());
    Ok(Json(Added { added: added.await? }))
}

/// Remove a subscription, or without a filter every subscription with this pattern and queue
#[utoipa::path(
    delete, path = "/v1/subscriptions/{pattern}",
    params(
        ("pattern" = String, Path, description = "Topics: * is one word, and a last # (written %23) any number"),
        Subscribing,
        FilterParam,
    ),
    responses((status = 200, description = "How many subscriptions were removed", body = Count)),
)]
async fn remove_subscription(
    Caller(client): Caller,
    Segment(pattern): Segment<Pattern>,
    Query(query): Query<Subscribing>,
    Query(wanted): Query<FilterParam>,
) -> ApiResult<Json<Count>> {
    count(client.remove_subscription(pattern, query.queue.0, wanted.filter().as_deref())).await
}

/// List the retained values that this site has published or is subscribed to
#[utoipa::path(
    get, path = "/v1/retained/{pattern}",
    params(
        ("pattern" = String, Path, description = "Topics: * is one word, and a last # (written %23) any number"),
        FilterParam,
    ),
    responses((status = 200, description = "The values, ordered by topic and origin", body = Vec<json::Retained>)),
)]
async fn retained(
    Caller(client): Caller,
    Segment(pattern): Segment<Pattern>,
    Query(wanted): Query<FilterParam>,
) -> ApiResult {
    let values = client.retained(pattern, wanted.filter().as_deref());
    Ok(Json(Vec::from_iter(values.await?.iter().map(json::Retained::of))).into_response())
}

/// Read the value of a topic, of any size
///
/// If several sites have published a value, use `where` to choose. Otherwise the first origin in alphabetical order
/// wins.
#[utoipa::path(
    get, path = "/v1/retained/{topic}/body",
    params(("topic" = String, Path, description = "The topic: words separated by dots"), FilterParam),
    responses(
        (status = 200, description = "The body", body = Octets, content_type = "application/octet-stream"),
        (status = 404, description = "This site has no such value"),
    ),
)]
async fn retained_body(
    Caller(client): Caller,
    Segment(topic): Segment<Topic>,
    Query(wanted): Query<FilterParam>,
) -> ApiResult {
    let values = client.retained(topic.as_str(), wanted.filter().as_deref());
    let none = || {
        Problem::not_found(
            "this site has no matching retained value; it gets other sites' values only after it subscribes to their \
             topics",
        )
    };
    Ok(octets(&client, values.await?.first().ok_or_else(none)?))
}
