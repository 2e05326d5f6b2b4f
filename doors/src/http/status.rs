//! The read-only routes for status, routes, sites, links, traces and pings, and the liveness check.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde_json::Value;
use utoipa_axum::routes;
use waypost_mcl::{MessageId, Ping, Route, SiteName, Status};

use super::query::Segment;
use super::{ApiResult, Caller, Routes, Shared};
use crate::json;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(liveness))
        .routes(routes!(status))
        .routes(routes!(paths))
        .routes(routes!(sites))
        .routes(routes!(members))
        .routes(routes!(links))
        .routes(routes!(trace))
        .routes(routes!(ping))
}

/// Check that the agent is responding
///
/// This route needs no token.
#[utoipa::path(
    get, path = "/healthz", security(()),
    responses(
        (status = 200, description = "The agent is responding", body = String),
        (status = 503, description = "The agent is not responding"),
    ),
)]
async fn liveness(State(api): Shared) -> ApiResult<&'static str> {
    // Any cheap, read-only request shows that the agent responds.
    api.client.retained("healthz", None).timeout(Duration::ZERO).await?;
    Ok("ok\n")
}

/// Show this site's links, queues, backlog and storage
#[utoipa::path(
    get, path = "/v1/status",
    responses((status = 200, description = "As `waypost status --json`", body = Object)),
)]
async fn status(Caller(client): Caller) -> ApiResult<Json<Status>> {
    Ok(Json(client.status().await?))
}

/// Show the route to every site that this site knows of
#[utoipa::path(
    get, path = "/v1/routes",
    responses((status = 200, description = "As `waypost routes --json`", body = Vec<Object>)),
)]
async fn paths(Caller(client): Caller) -> ApiResult<Json<Vec<Route>>> {
    Ok(Json(client.routes().await?))
}

/// Show every site, with its services and subscriptions
#[utoipa::path(
    get, path = "/v1/sites",
    responses((status = 200, description = "As `waypost sites --json`", body = Vec<Object>)),
)]
async fn sites(Caller(client): Caller) -> ApiResult<Json<Value>> {
    Ok(Json(client.sites().await?.iter().map(json::site).collect()))
}

/// List every site and remote client that is invited, has joined or is revoked
#[utoipa::path(
    get,
    path = "/v1/members",
    responses((status = 200, description = "As `waypost members --json`", body = Vec<Object>)),
)]
async fn members(Caller(client): Caller) -> ApiResult<Json<Value>> {
    Ok(Json(client.members().await?.iter().map(json::member).collect()))
}

/// Show each link
#[utoipa::path(
    get, path = "/v1/links",
    responses((status = 200, description = "As `waypost links --json`", body = Vec<Object>)),
)]
async fn links(Caller(client): Caller) -> ApiResult<Json<Value>> {
    Ok(Json(client.links().await?.iter().map(json::link).collect()))
}

/// Show where a message sent from this site is
#[utoipa::path(
    get, path = "/v1/trace/{id}",
    params(("id" = String, Path, description = "The id of a message")),
    responses((status = 200, description = "As `waypost trace --json`", body = Object)),
)]
async fn trace(Caller(client): Caller, Segment(id): Segment<MessageId>) -> ApiResult<Json<Value>> {
    Ok(Json(json::trace(&client.trace(&id).await?)))
}

/// Ping each site on the path to another site
#[utoipa::path(
    get, path = "/v1/ping/{site}",
    params(("site" = String, Path, description = "A site")),
    responses((status = 200, description = "As `waypost ping --json`", body = Object)),
)]
async fn ping(Caller(client): Caller, Segment(site): Segment<SiteName>) -> ApiResult<Json<Ping>> {
    Ok(Json(client.ping(site).await?))
}
