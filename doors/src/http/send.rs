//! The routes that send, publish and call. Each submits the request's body as one message, or as one message for each
//! line.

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

use super::options::{CallParams, PublishParams, SendParams};
use super::query::{Parsed, Query, Segment, Wait, is_set, value};
use super::{Api, ApiResult, Caller, Octets, Routes};
use crate::lines::Lines;
use crate::web::problem::Problem;

/// The most messages in one request, since the response lists an id for each.
const LINES: usize = 100_000;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(send)).routes(routes!(publish)).routes(routes!(call))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "kebab-case")]
#[into_params(parameter_in = Query)]
struct Framing {
    /// Send each line of the body as a message. The response then has `ids` in place of `id`.
    #[param(value_type = Option<bool>)]
    lines: Option<Parsed<bool>>,
    /// Allow an empty body or empty lines. Otherwise an empty body is refused, and empty lines are skipped.
    #[param(value_type = Option<bool>)]
    allow_empty: Option<Parsed<bool>>,
}

/// The messages that the agent has accepted.
#[derive(Default, Serialize, ToSchema)]
struct Accepted {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// With `lines`, the ids in the order of the lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    ids: Option<Vec<String>>,
    /// The dedup id had already been used, so nothing was stored, and the id is that of the original message. With
    /// `lines`, this applies to at least one line.
    #[serde(skip_serializing_if = "Option::is_none")]
    duplicate: Option<bool>,
    /// Warnings for a person, such as that the destination is not known yet.
    warnings: Vec<String>,
}

/// Send a message
#[utoipa::path(
    post, path = "/v1/send/{address}",
    params(
        ("address" = String, Path, description = "QUEUE@SITE, QUEUE, QUEUE@a,b, QUEUE@all, QUEUE@list:NAME or QUEUE@any"),
        SendParams,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "The same as dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "The message is accepted", body = Accepted),
        (status = 409, description = "The dedup id was already used for a different message"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn send(Caller(client): Caller, Segment(to): Segment<Recipients>, outgoing: Outgoing) -> ApiResult {
    Ok((StatusCode::ACCEPTED, Json(outgoing.send(&client, to, Options::default()).await?)).into_response())
}

/// Publish a message
#[utoipa::path(
    post, path = "/v1/publish/{topic}",
    params(
        ("topic" = String, Path, description = "The topic: words separated by dots"),
        SendParams,
        PublishParams,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "The same as dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "The message is accepted", body = Accepted),
        (status = 409, description = "The dedup id was already used for a different message"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn publish(
    Caller(client): Caller,
    Segment(topic): Segment<Topic>,
    Query(publishing): Query<PublishParams>,
    outgoing: Outgoing,
) -> ApiResult {
    let accepted = outgoing.send(&client, Recipients::Subscribers(topic), publishing.options()).await?;
    Ok((StatusCode::ACCEPTED, Json(accepted)).into_response())
}

/// Send a request
///
/// The `Location` header of the response says where to poll for the reply.
#[utoipa::path(
    post, path = "/v1/call/{address}",
    params(
        ("address" = String, Path, description = "QUEUE@SITE, QUEUE, QUEUE@a,b, QUEUE@all, QUEUE@list:NAME or QUEUE@any"),
        SendParams,
        CallParams,
        Framing,
        Wait,
        ("Idempotency-Key" = Option<String>, Header, description = "The same as dedup-id"),
    ),
    request_body(content = Octets, content_type = "application/octet-stream"),
    responses(
        (status = 202, description = "The request is accepted", body = Accepted),
        (status = 409, description = "The dedup id was already used for a different message"),
        (status = 503, description = "The site stayed full"),
    ),
)]
async fn call(
    Caller(client): Caller,
    Segment(to): Segment<Recipients>,
    Query(calling): Query<CallParams>,
    outgoing: Outgoing,
) -> ApiResult {
    let options = calling.options();
    let is_kept = options.reply_to == Some(ReplyTo::Caller);
    let accepted = outgoing.send(&client, to, options).await?;
    let place = accepted
        .id
        .as_ref()
        .filter(|_| is_kept)
        .map(|id| [(LOCATION, crate::web::headers::value(format!("/v1/replies/{id}")))]);
    Ok((StatusCode::ACCEPTED, place, Json(accepted)).into_response())
}

/// The extractor for the parameters and body that `send`, `publish` and `call` share.
struct Outgoing {
    api: Arc<Api>,
    params: SendParams,
    framing: Framing,
    wait: Wait,
    body: Body,
}

impl FromRequest<Arc<Api>> for Outgoing {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> ApiResult<Self> {
        let (mut parts, body) = request.into_parts();
        let (Query::<SendParams>(params), Query::<Framing>(framing), Query(wait)) = (
            Query::from_request_parts(&mut parts, api).await?,
            Query::from_request_parts(&mut parts, api).await?,
            Query::from_request_parts(&mut parts, api).await?,
        );
        Ok(Self {
            api: api.clone(),
            params: params.with(&parts.headers, !is_set(&framing.lines))?,
            framing,
            wait,
            body,
        })
    }
}

/// Collects the agent's notices about the messages of one request.
#[derive(Clone, Default)]
struct Notices(Arc<Mutex<Accepted>>);

impl Notices {
    fn lock(&self) -> MutexGuard<'_, Accepted> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    fn of<What>(&self, sending: Sending<What>) -> Sending<What> {
        let notices = self.clone();
        // Repeats are dropped, because the agent sends a notice for each batch. A notice of waiting is stale by the
        // time of the response.
        sending.on_notice(move |notice| {
            let (mut answer, text) = (notices.lock(), notice.to_string());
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
    async fn send(self, client: &Client, to: Recipients, options: Options) -> ApiResult<Accepted> {
        let Self { api, params, framing, wait, body } = self;
        let (notices, allow_empty) = (Notices::default(), is_set(&framing.allow_empty) || options.clear);
        if !is_set(&framing.lines) {
            let taken = api.body.take(client, body).await?;
            if taken.content.full_size() == 0 && !allow_empty {
                return Err(Problem::invalid(
                    "the body is empty; give one, or add the parameter allow-empty",
                ));
            }
            let sending = params.apply(client.send(to, taken.content), options)?.timeout(value(wait.timeout));
            let id = notices.of(sending).await?.to_string();
            return Ok(Accepted { id: Some(id), ..notices.take() });
        }

        let (text, _permit) = api.whole(body).await?;
        let (mut text, mut codec) = (BytesMut::from(text), Lines::new(allow_empty));
        let lines = std::iter::from_fn(|| codec.decode_eof(&mut text).transpose()).take(LINES + 1);
        let lines: Vec<_> = lines
            .collect::<Result<_, _>>()
            .map_err(|error| Problem::invalid(format!("nothing was stored: {error}")))?;
        if lines.len() > LINES {
            return Err(Problem::too_large(format!("a request may have at most {LINES} lines; split it")));
        }
        let mut ids = Vec::with_capacity(lines.len());
        let sending =
            params.apply(client.send_all(to, stream::iter(lines)), options)?.timeout(value(wait.timeout));
        let mut stored = notices.of(sending).await?;
        while let Some(id) = stored.next().await {
            match id {
                Ok(id) => ids.push(id.to_string()),
                Err(error) => return Err(Problem::from(error).after_storing(ids)),
            }
        }
        Ok(Accepted { ids: Some(ids), ..notices.take() })
    }
}
