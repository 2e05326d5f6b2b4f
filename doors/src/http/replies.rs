//! The routes under `/v1/replies`: polling, listing and forgetting the outcomes of requests.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use utoipa_axum::routes;
use waypost_mcl::{Error, MessageId, Which};

use super::query::{Query, Segment, Wait, value};
use super::{ApiResult, Caller, Octets, Routes, octets};
use crate::json;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(poll, forget_reply)).routes(routes!(list_replies))
}

/// Poll for a reply
///
/// The request waits only if `timeout` is given. The same reply can be polled more than once.
#[utoipa::path(
    get, path = "/v1/replies/{id}",
    params(("id" = String, Path, description = "The id of a message"), Wait),
    responses(
        (status = 200, description = "The reply", body = Octets, content_type = "application/octet-stream"),
        (status = 202, description = "There is no outcome yet", body = Object),
        (status = 404, description = "This site has no such request"),
        (status = 410, description = "The request has failed"),
    ),
)]
async fn poll(
    Caller(client): Caller,
    Segment(id): Segment<MessageId>,
    Query(wait): Query<Wait>,
) -> ApiResult {
    let poller = client.poller(id);
    match poller.wait().timeout(value(wait.timeout).unwrap_or_default()).await {
        Err(Error::TimedOut) => {
            Ok((StatusCode::ACCEPTED, Json(json!({ "id": poller.id().to_string() }))).into_response())
        }
        reply => Ok(octets(&client, &reply?)),
    }
}

/// Forget a request and its outcome
#[utoipa::path(
    delete, path = "/v1/replies/{id}",
    params(("id" = String, Path, description = "The id of a message")),
    responses((status = 204, description = "The request is forgotten")),
)]
async fn forget_reply(Caller(client): Caller, Segment(id): Segment<MessageId>) -> ApiResult<StatusCode> {
    client.forget_replies(Which::Ids(vec![id])).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the requests whose outcomes are kept
#[utoipa::path(
    get, path = "/v1/replies",
    responses((status = 200, description = "As `waypost replies list --json`", body = Vec<Object>)),
)]
async fn list_replies(Caller(client): Caller) -> ApiResult<Json<Value>> {
    Ok(Json(client.replies().await?.iter().map(json::kept_reply).collect()))
}
