//! The routes under `/v1/leases`: settling, extending and reading leased messages.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use waypost_mcl::limits::LEASES;
use waypost_mcl::{Error, Lease, Settling};

use super::query::{Parsed, Query, Segment, value};
use super::{Api, ApiResult, Caller, Octets, Routes, Shared, octets};
use crate::web::headers::{content_type, trace_context};
use crate::web::problem::Problem;

const DEFAULT_EXTENSION: Duration = Duration::from_secs(300);

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(reject))
        .routes(routes!(extend))
        .routes(routes!(reply))
        .routes(routes!(leased_body))
        .routes(routes!(ack_all))
}

async fn settle(api: &Api, lease: &Lease, verdict: Settling) -> ApiResult<StatusCode> {
    // The slot is freed before the wait, so that a stream's next lease shares the verdict's commit.
    api.unsettled.remove(lease);
    verdict.await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Acknowledge a message
///
/// If the message is a request, its caller gets an empty reply.
#[utoipa::path(
    post, path = "/v1/leases/{lease}/ack",
    params(("lease" = String, Path, description = "The lease of a message that was received")),
    responses(
        (status = 204, description = "The message is acknowledged"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn ack(
    Caller(client): Caller,
    State(api): Shared,
    Segment(lease): Segment<Lease>,
) -> ApiResult<StatusCode> {
    settle(&api, &lease, client.ack(&lease)).await
}

/// Return a message to its queue, to be delivered again
#[utoipa::path(
    post, path = "/v1/leases/{lease}/nack",
    params(("lease" = String, Path, description = "The lease of a message that was received")),
    responses(
        (status = 204, description = "The message is back in its queue"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn nack(
    Caller(client): Caller,
    State(api): Shared,
    Segment(lease): Segment<Lease>,
) -> ApiResult<StatusCode> {
    settle(&api, &lease, client.nack(&lease)).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Rejecting {
    /// The reason, which is given to a request's caller and recorded in the dead letter.
    reason: Option<String>,
}

/// Fail a message permanently
#[utoipa::path(
    post, path = "/v1/leases/{lease}/reject",
    params(("lease" = String, Path, description = "The lease of a message that was received"), Rejecting),
    responses(
        (status = 204, description = "The message is rejected"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn reject(
    Caller(client): Caller,
    State(api): Shared,
    Segment(lease): Segment<Lease>,
    Query(query): Query<Rejecting>,
) -> ApiResult<StatusCode> {
    settle(&api, &lease, client.reject(&lease, query.reason.unwrap_or_else(|| "no reason was given".into())))
        .await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Extending {
    /// How long the lease lasts from now. The default is `5m`.
    #[param(value_type = Option<String>)]
    lease: Option<Parsed<Duration>>,
}

/// Extend the lease on a message
#[utoipa::path(
    post, path = "/v1/leases/{lease}/extend",
    params(("lease" = String, Path, description = "The lease of a message that was received"), Extending),
    responses(
        (status = 204, description = "The lease is extended"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn extend(
    Caller(client): Caller,
    Segment(lease): Segment<Lease>,
    Query(query): Query<Extending>,
) -> ApiResult<StatusCode> {
    client.extend(&lease, value(query.lease).unwrap_or(DEFAULT_EXTENSION)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Replying {
    /// A header of the reply, as `NAME=VALUE`; may be repeated.
    #[serde(default)]
    #[param(value_type = Option<Vec<String>>)]
    header: Vec<Parsed<(String, String)>>,
}

/// Acknowledge a request and send its reply, in one commit
#[utoipa::path(
    post, path = "/v1/leases/{lease}/reply",
    params(("lease" = String, Path, description = "The lease of a message that was received"), Replying),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 204, description = "The request is acknowledged, and the reply is stored"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn reply(
    Caller(client): Caller,
    State(api): Shared,
    Segment(lease): Segment<Lease>,
    Query(query): Query<Replying>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<StatusCode> {
    let mut taken = api.body.take(&client, body).await?;
    taken.content.headers.extend(query.header.into_iter().map(|header| header.0));
    let context: Vec<_> = trace_context(&headers)
        .chain(content_type(&headers))
        .filter(|(name, _)| taken.content.header(name).is_none())
        .collect();
    taken.content.headers.extend(context);
    settle(&api, &lease, client.reply(&lease, taken.content)).await
}

/// Read the body of a leased message, of any size
#[utoipa::path(
    get, path = "/v1/leases/{lease}/body",
    params(("lease" = String, Path, description = "The lease of a message that was received")),
    responses(
        (status = 200, description = "The body", body = Octets, content_type = "application/octet-stream"),
        (status = 409, description = "The lease has lapsed, or was settled already"),
    ),
)]
async fn leased_body(Caller(client): Caller, Segment(lease): Segment<Lease>) -> ApiResult {
    Ok(octets(&client, &client.leased(&lease).await?))
}

/// The result of acknowledging several messages.
#[derive(Serialize, ToSchema)]
struct Acknowledged {
    /// The leases that had lapsed, or were settled already. All the others are acknowledged.
    lapsed: Vec<String>,
}

/// Acknowledge several messages
#[utoipa::path(
    post, path = "/v1/leases/ack",
    request_body = Vec<String>,
    responses((status = 200, description = "All are acknowledged, except those that had lapsed", body = Acknowledged)),
)]
async fn ack_all(Caller(client): Caller, State(api): Shared, body: Body) -> ApiResult<Json<Acknowledged>> {
    let leases: Vec<Parsed<Lease>> = api.json(body).await?;
    if leases.len() > LEASES {
        return Err(Problem::too_large(format!("a request may have at most {LEASES} leases; split it")));
    }
    let verdicts: Vec<_> = leases.iter().map(|Parsed(lease)| (lease, client.ack(lease))).collect();
    leases.iter().for_each(|Parsed(lease)| api.unsettled.remove(lease));
    let mut lapsed = Vec::new();
    for (lease, verdict) in verdicts {
        match verdict.await {
            Err(Error::Lapsed) => lapsed.push(lease.to_string()),
            settled => settled?,
        }
    }
    Ok(Json(Acknowledged { lapsed }))
}
