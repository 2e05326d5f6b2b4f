//! The routes under `/v1/dead`: listing, reading, retrying and purging dead letters.

use axum::Json;
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::{Address, Client, Message, MessageId, QueueName, Which};

use super::query::{Parsed, Query, Segment, is_set, value};
use super::{ApiResult, Caller, Count, Octets, Routes, count, octets};
use crate::json::{DeadLetter, DeadMessage};
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_dead))
        .routes(routes!(show_dead))
        .routes(routes!(dead_body))
        .routes(routes!(retry_dead))
        .routes(routes!(purge_dead))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// Only the dead letters that were sent to this queue.
    #[param(value_type = Option<String>)]
    queue: Option<Parsed<QueueName>>,
}

/// List the dead letters
#[utoipa::path(
    get, path = "/v1/dead",
    params(Listing),
    responses((status = 200, description = "The dead letters, in the order of their ids", body = Vec<DeadLetter>)),
)]
async fn list_dead(Caller(client): Caller, Query(query): Query<Listing>) -> ApiResult<Json<Vec<DeadLetter>>> {
    let letters = client.dead_letters(value(query.queue).map_or(Which::All, Which::Queue)).await?;
    Ok(Json(letters.iter().map(DeadLetter::from).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Copy {
    /// Of a message that failed at several addresses, only the copy for this one.
    #[param(value_type = Option<String>)]
    to: Option<Parsed<Address>>,
}

impl Copy {
    async fn read(self, client: &Client, id: &MessageId) -> ApiResult<(waypost_mcl::DeadLetter, Message)> {
        Ok(value(self.to).map_or_else(|| client.dead_letter(id), |to| client.dead_copy(id, &to)).await?)
    }

    /// The selected dead letters that were sent to the address, if one is given.
    async fn among(self, client: &Client, which: &Which) -> ApiResult<Option<Vec<waypost_mcl::DeadLetter>>> {
        let Some(to) = value(self.to) else { return Ok(None) };
        Ok(Some(client.dead_letters(which.clone()).await?.into_iter().filter(|it| it.to == to).collect()))
    }
}

/// Show a dead letter with its headers and body
#[utoipa::path(
    get, path = "/v1/dead/{id}",
    params(("id" = String, Path, description = "The id of a message"), Copy),
    responses((status = 200, description = "The dead letter", body = DeadMessage)),
)]
async fn show_dead(
    Caller(client): Caller,
    Segment(id): Segment<MessageId>,
    Query(copy): Query<Copy>,
) -> ApiResult {
    let (letter, message) = copy.read(&client, &id).await?;
    Ok(Json(DeadMessage::of(&letter, &message)).into_response())
}

/// Read the body of a dead letter, of any size
#[utoipa::path(
    get, path = "/v1/dead/{id}/body",
    params(("id" = String, Path, description = "The id of a message"), Copy),
    responses(
        (status = 200, description = "The body", body = Octets, content_type = "application/octet-stream"),
    ),
)]
async fn dead_body(
    Caller(client): Caller,
    Segment(id): Segment<MessageId>,
    Query(copy): Query<Copy>,
) -> ApiResult {
    Ok(octets(&client, &copy.read(&client, &id).await?.1))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Selection {
    /// The id of a dead letter; may be repeated.
    #[serde(default)]
    #[param(value_type = Option<Vec<String>>)]
    id: Vec<Parsed<MessageId>>,
    /// All dead letters that were sent to this queue.
    #[param(value_type = Option<String>)]
    queue: Option<Parsed<QueueName>>,
    /// All dead letters.
    #[param(value_type = Option<bool>)]
    all: Option<Parsed<bool>>,
}

impl Selection {
    fn which(self) -> ApiResult<Which> {
        match (self.id.is_empty(), value(self.queue), is_set(&self.all)) {
            (false, None, false) => Ok(Which::Ids(self.id.into_iter().map(|id| id.0).collect())),
            (true, Some(queue), false) => Ok(Which::Queue(queue)),
            (true, None, true) => Ok(Which::All),
            _ => Err(Problem::invalid(
                "say which dead letters, with exactly one of the parameters id, queue and all",
            )),
        }
    }
}

/// Send dead letters again
#[utoipa::path(
    post, path = "/v1/dead/retry",
    params(Selection, Copy),
    responses((status = 200, description = "How many were sent again", body = Count)),
)]
async fn retry_dead(
    Caller(client): Caller,
    Query(chosen): Query<Selection>,
    Query(copy): Query<Copy>,
) -> ApiResult<Json<Count>> {
    let which = chosen.which()?;
    let copies = copy.among(&client, &which).await?;
    count(copies.map_or_else(|| client.retry_dead(which), |copies| client.retry_dead_copies(&copies))).await
}

/// Remove dead letters permanently
#[utoipa::path(
    post, path = "/v1/dead/purge",
    params(Selection, Copy),
    responses((status = 200, description = "How many were removed", body = Count)),
)]
async fn purge_dead(
    Caller(client): Caller,
    Query(chosen): Query<Selection>,
    Query(copy): Query<Copy>,
) -> ApiResult<Json<Count>> {
    let which = chosen.which()?;
    let copies = copy.among(&client, &which).await?;
    count(copies.map_or_else(|| client.purge_dead(which), |copies| client.purge_dead_copies(&copies))).await
}
