//! Sending, publishing and calling: one message, or one for each line.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::IntoResponse;
use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio_util::codec::Decoder;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use waypost_mcl::{Client, Notice, Options, Recipients, ReplyTo, Sending, Topic};

use super::needs::{Calling, Needs, Publishing};
use super::query::{Part, Query, Wait, Word, is_set, value};
use super::{Answer, Api, Caller, Octets, Routes};
use crate::lines::Lines;
use crate::web::problem::Problem;

/// The most messages in one request. The answer holds an id for each.
const LINES: usize = 100_000;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(send)).routes(routes!(publish)).routes(routes!(call))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
struct Framing {
    /// A message for each line of the body. The answer has `ids` in place of `id`.
    #[param(value_type = Option<bool>)]
    lines: Option<Word<bool>>,
    /// Accept an empty body or empty lines, which are otherwise taken for a mistake.
    #[param(value_type = Option<bool>)]
    allow_empty: Option<Word<bool>>,
}

/// What is safe.
#[derive(Default, Serialize, ToSchema)]
struct Accepted {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// With `lines`, in their order.
    #[serde(skip_serializing_if = "Option::is_none")]
    ids: Option<Vec<String>>,
    /// Its dedup id had been used, so nothing was stored and the id is that of the first message. With `lines`, this
    /// holds for at least one of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    duplicate: Option<bool>,
    /// What is no error, but what a person would want to be told.
    warnings: Vec<String>,
}

/// Send a message
#[utoipa::path(
    post, path = "/v1/send/{address}",
    params(
        ("address" = String, Path, description = "QUEUE@SITE, QUEUE, QUEUE@a,b, QUEUE@all, QUEUE@list:NAME or QUEUE@any"),
        Needs,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "As dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "It is safe", body = Accepted),
        (status = 409, description = "The key was used for another body"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn send(Caller(client): Caller, Part(to): Part<Recipients>, outgoing: Outgoing) -> Answer {
    Ok((StatusCode::ACCEPTED, Json(outgoing.send(&client, to, Options::default()).await?)).into_response())
}

/// Publish a message
#[utoipa::path(
    post, path = "/v1/publish/{topic}",
    params(
        ("topic" = String, Path, description = "Words with dots between them"),
        Needs,
        Publishing,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "As dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "It is safe", body = Accepted),
        (status = 409, description = "The key was used for another body"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn publish(
    Caller(client): Caller,
    Part(topic): Part<Topic>,
    Query(publishing): Query<Publishing>,
    outgoing: Outgoing,
) -> Answer {
    let accepted = outgoing.send(&client, Recipients::Subscribers(topic), publishing.options()).await?;
    Ok((StatusCode::ACCEPTED, Json(accepted)).into_response())
}

/// Send a request
///
/// `Location` says where to poll its reply.
#[utoipa::path(
    post, path = "/v1/call/{address}",
    params(
        ("address" = String, Path, description = "QUEUE@SITE, QUEUE, QUEUE@a,b, QUEUE@all, QUEUE@list:NAME or QUEUE@any"),
        Needs,
        Calling,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "As dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "It is safe", body = Accepted),
        (status = 409, description = "The key was used for another body"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn call(
    Caller(client): Caller,
    Part(to): Part<Recipients>,
    Query(calling): Query<Calling>,
    outgoing: Outgoing,
) -> Answer {
    let options = calling.options();
    let is_kept = options.reply_to == Some(ReplyTo::Caller);
    let accepted = outgoing.send(&client, to, options).await?;
    let place = accepted.id.as_ref().filter(|_| is_kept).map(|id| [(LOCATION, format!("/v1/replies/{id}"))]);
    Ok((StatusCode::ACCEPTED, place, Json(accepted)).into_response())
}

/// What the three have in common.
struct Outgoing {
    api: Arc<Api>,
    needs: Needs,
    framing: Framing,
    wait: Wait,
    body: Body,
}

impl FromRequest<Arc<Api>> for Outgoing {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Answer<Self> {
        let (mut parts, body) = request.into_parts();
        let (Query::<Needs>(needs), Query::<Framing>(framing), Query(wait)) = (
            Query::from_request_parts(&mut parts, api).await?,
            Query::from_request_parts(&mut parts, api).await?,
            Query::from_request_parts(&mut parts, api).await?,
        );
        Ok(Self {
            api: api.clone(),
            needs: needs.with(&parts.headers, !is_set(&framing.lines))?,
            framing,
            wait,
            body,
        })
    }
}

/// What the agent has remarked about the messages of one request.
#[derive(Clone, Default)]
struct Remarks(Arc<Mutex<Accepted>>);

impl Remarks {
    fn lock(&self) -> MutexGuard<'_, Accepted> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    fn of<What>(&self, sending: Sending<What>) -> Sending<What> {
        let remarks = self.clone();
        // The agent repeats a notice for each batch, and a wait is over by the time of the answer.
        sending.on_notice(move |notice| {
            let (mut answer, text) = (remarks.lock(), notice.to_string());
            match notice {
                Notice::Duplicate { .. } => answer.duplicate = Some(true),
                Notice::Waiting(_) => {}
                _ if answer.warnings.len() < 16 && !answer.warnings.contains(&text) => {
                    answer.warnings.push(text)
                }
                _ => {}
            }
        })
    }

    fn take(self) -> Accepted {
        std::mem::take(&mut self.lock())
    }
}

impl Outgoing {
    async fn send(self, client: &Client, to: Recipients, options: Options) -> Answer<Accepted> {
        let Self { api, needs, framing, wait, body } = self;
        let (remarks, allow_empty) = (Remarks::default(), is_set(&framing.allow_empty) || options.clear);
        if !is_set(&framing.lines) {
            let taken = api.body.take(client, body).await?;
            if taken.content.full_size() == 0 && !allow_empty {
                return Err(Problem::invalid(
                    "the body is empty; give one, or add the parameter allow-empty",
                ));
            }
            let sending = needs.apply(client.send(to, taken.content), options)?.timeout(value(wait.timeout));
            let id = remarks.of(sending).await?.to_string();
            return Ok(Accepted { id: Some(id), ..remarks.take() });
        }

        let (text, _room) = api.whole(body).await?;
        let (mut text, mut codec) = (BytesMut::from(text), Lines::new(allow_empty));
        let lines = std::iter::from_fn(|| codec.decode_eof(&mut text).transpose()).take(LINES + 1);
        let lines: Vec<_> = lines
            .collect::<Result<_, _>>()
            .map_err(|error| Problem::invalid(format!("nothing is stored, for {error}")))?;
        if lines.len() > LINES {
            return Err(Problem::too_large(format!("a request may have {LINES} lines; split it")));
        }
        let mut ids = Vec::with_capacity(lines.len());
        let sending =
            needs.apply(client.send_all(to, stream::iter(lines)), options)?.timeout(value(wait.timeout));
        let mut stored = remarks.of(sending).await?;
        while let Some(id) = stored.next().await {
            match id {
                Ok(id) => ids.push(id.to_string()),
                Err(error) => return Err(Problem::from(error).after_storing(ids)),
            }
        }
        Ok(Accepted { ids: Some(ids), ..remarks.take() })
    }
}
