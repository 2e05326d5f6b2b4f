//! The administrative routes: cancelling messages, and managing queues, the outbox and lists of sites.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::{Destination, Error, ListName, MessageId, QueueName, QueueStatus, Refusal, SiteName};

use super::query::{Parsed, Query, Segment};
use super::{ApiResult, Caller, Count, Routes, Shared, count};
use crate::json::{self, Cancellation};
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(cancel))
        .routes(routes!(list_queues))
        .routes(routes!(purge_queue))
        .routes(routes!(delete_queue))
        .routes(routes!(list_outbox))
        .routes(routes!(redirect))
        .routes(routes!(list_lists))
        .routes(routes!(set_list, delete_list))
}

/// Cancel a message, unless it has already been delivered
#[utoipa::path(
    post, path = "/v1/cancel/{id}",
    params(("id" = String, Path, description = "The id of a message")),
    responses((status = 200, description = "The result of the cancellation", body = Cancellation)),
)]
async fn cancel(Caller(client): Caller, Segment(id): Segment<MessageId>) -> ApiResult<Json<Cancellation>> {
    Ok(Json(Cancellation::of(&id, client.cancel(&id).await?)))
}

/// List the queues
#[utoipa::path(
    get, path = "/v1/queues",
    responses((status = 200, description = "As `waypost queue list --json`", body = Vec<Object>)),
)]
async fn list_queues(Caller(client): Caller) -> ApiResult<Json<Vec<QueueStatus>>> {
    Ok(Json(client.status().await?.queues))
}

/// Remove every message from a queue
///
/// The name `STREAM~GROUP` purges one consumer group, by moving it to the end of the stream.
#[utoipa::path(
    post, path = "/v1/queues/{queue}/purge",
    params(("queue" = String, Path, description = "A queue at this site")),
    responses((status = 200, description = "How many messages were removed", body = Count)),
)]
async fn purge_queue(Caller(client): Caller, Segment(queue): Segment<QueueName>) -> ApiResult<Json<Count>> {
    count(client.purge_queue(queue)).await
}

/// Purge a queue or a group, and remove it
#[utoipa::path(
    delete, path = "/v1/queues/{queue}",
    params(("queue" = String, Path, description = "A queue at this site")),
    responses((status = 200, description = "How many messages were removed with it", body = Count)),
)]
async fn delete_queue(Caller(client): Caller, Segment(queue): Segment<QueueName>) -> ApiResult<Json<Count>> {
    count(client.delete_queue(queue)).await
}

/// List the messages that are waiting for other sites, by destination
#[utoipa::path(
    get, path = "/v1/outbox",
    responses((status = 200, description = "As `waypost outbox list --json`", body = Vec<Object>)),
)]
async fn list_outbox(Caller(client): Caller) -> ApiResult<Json<Vec<Destination>>> {
    Ok(Json(client.status().await?.destinations))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Redirecting {
    /// The new destination.
    #[param(value_type = String)]
    to: Parsed<SiteName>,
}

/// Redirect this site's unconfirmed messages from one destination to another
#[utoipa::path(
    post, path = "/v1/outbox/{site}/redirect",
    params(("site" = String, Path, description = "A site"), Redirecting),
    responses((status = 200, description = "How many messages were redirected", body = Count)),
)]
async fn redirect(
    Caller(client): Caller,
    Segment(site): Segment<SiteName>,
    Query(query): Query<Redirecting>,
) -> ApiResult<Json<Count>> {
    count(client.redirect(site, query.to.0)).await
}

/// Show the lists of sites
#[utoipa::path(
    get, path = "/v1/lists",
    responses((status = 200, description = "As `waypost list show --json`", body = Vec<Object>)),
)]
async fn list_lists(Caller(client): Caller) -> ApiResult<Json<Value>> {
    Ok(Json(client.lists().await?.iter().map(json::list).collect()))
}

/// Create a list, or replace its sites
#[utoipa::path(
    put, path = "/v1/lists/{name}",
    params(("name" = String, Path, description = "The name of the list")),
    request_body = Vec<String>,
    responses((status = 204, description = "The list is set")),
)]
async fn set_list(
    Caller(client): Caller,
    State(api): Shared,
    Segment(name): Segment<ListName>,
    body: Body,
) -> ApiResult<StatusCode> {
    let sites: Vec<SiteName> = api.json(body).await?;
    if sites.is_empty() {
        return Err(Problem::invalid("a list needs at least one site; to remove the list, use DELETE"));
    }
    client.set_list(name, sites).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete a list
#[utoipa::path(
    delete, path = "/v1/lists/{name}",
    params(("name" = String, Path, description = "The name of the list")),
    responses((status = 204, description = "The list is deleted")),
)]
async fn delete_list(Caller(client): Caller, Segment(name): Segment<ListName>) -> ApiResult<StatusCode> {
    let was_there = client.delete_list(&name).await?;
    was_there
        .then_some(StatusCode::NO_CONTENT)
        .ok_or_else(|| Error::Refused(Refusal::UnknownList(name)).into())
}
