//! The caller's end: storing each request, and answering with the response or a place to poll.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::header::{ALLOW, AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, LOCATION, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::stream;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use waypost_config::{DeferredConfig, Period};
use waypost_mcl::{Client, Error, ErrorKind, Failure, Message, MessageId, Recipients, Which};
use waypost_site::Site;

use super::browsers::Callers;
use super::head::{RequestHead, read_response};
use crate::door::{Context, Service};
use crate::web::body::Bounds;
use crate::web::problem::Problem;
use crate::web::server::Server;
use crate::web::{self, headers};

/// The paths that the door answers itself.
const POLL: &str = "/.waypost/replies/";

const USUAL_WAIT: Duration = Duration::from_secs(20);

/// The longest wait that a caller can ask for.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

const CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(30);

struct Ingress {
    client: Client,
    to: Recipients,
    wait: Duration,
    request: Bounds,
    callers: Callers,
    /// Ids can be guessed and the port asks for no token, so a place to poll holds a hash under this key.
    key: [u8; 32],
    stop: CancellationToken,
}

pub(super) fn open(site: &Site, table: &DeferredConfig, max_body: u64) -> Service {
    let to = table.to.clone().expect("the config has been checked");
    let wait = table.wait.map_or(USUAL_WAIT, Period::get);
    let key = site.identity().keys().key.derive("waypost 1 deferred http", b"");
    let callers = Callers::of(table);
    Service::new(async move |mut context: Context| {
        let (listener, client, stop) = (context.take_listener(), context.client, context.closing.begun);
        if let Ok(address) = listener.local_addr() {
            tracing::info!("HTTP requests to {address} go to {to}");
            if !address.ip().to_canonical().is_loopback() {
                tracing::warn!(
                    "anyone who reaches {address} can send requests to {to}, with no token or TLS"
                );
            }
        }
        let request = Bounds { bytes: max_body, patience: PATIENCE };
        let ingress = Arc::new(Ingress { client, to, wait, request, callers, key, stop: stop.clone() });
        let server = Server { tls: None, connections: CONNECTIONS, patience: PATIENCE };
        server.serve(listener, Router::new().fallback(answer).with_state(ingress), stop).await;
    })
}

async fn answer(State(ingress): State<Arc<Ingress>>, request: Request) -> Result<Response, Problem> {
    let (request, body) = request.into_parts();
    let host = ingress.callers.admit(&request)?;
    match request.uri.path().strip_prefix(POLL) {
        Some(place) if matches!(request.method, Method::GET | Method::HEAD) => {
            let id = ingress
                .id_at(place)
                .ok_or_else(|| Problem::not_found("no request has this place; copy its Location whole"))?;
            let wait = preferred_wait(&request.headers).unwrap_or_default();
            ingress.respond(&id, ingress.outcome(&id, wait).await, false)
        }
        Some(_) => {
            let problem =
                Problem::new(StatusCode::METHOD_NOT_ALLOWED, "invalid", "this is a place to poll; use GET");
            Ok(([(ALLOW, "GET, HEAD")], problem).into_response())
        }
        None => ingress.call(request, host, body).await,
    }
}

impl Ingress {
    async fn call(&self, parts: Parts, host: Option<Authority>, body: Body) -> Result<Response, Problem> {
        let dedup_id = dedup_id(&parts.headers)?;
        let (wait, is_head) =
            (preferred_wait(&parts.headers).unwrap_or(self.wait), parts.method == Method::HEAD);
        let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
        let head = RequestHead::new(parts.method, target, parts.headers);
        let head = head.ok_or_else(|| Problem::invalid("this port is no proxy or tunnel; ask for a path"))?;
        let head = RequestHead { host, ..head }.write();
        let mut empty = waypost_mcl::Content::default();
        empty.headers = head;
        empty.check().map_err(|invalid| {
            Problem::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too-large", invalid)
        })?;
        let mut taken = self.request.take(&self.client, body).await?;
        taken.content.headers = empty.headers;
        let call = self.client.call(&self.to, taken.content).timeout(self.wait);
        let id = match dedup_id.iter().fold(call, |call, id| call.dedup_id(id)).await {
            Err(error) if error.kind() == ErrorKind::DedupConflict => {
                let detail = "this Idempotency-Key was used for another request; give each request its own";
                return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "dedup-conflict", detail));
            }
            called => called?.id().clone(),
        };

        let outcome = if wait.is_zero() { Ok(None) } else { self.outcome(&id, wait).await };
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let detail =
                "a request with this Idempotency-Key has been made, and its response is no longer kept";
            return Err(Problem::new(StatusCode::CONFLICT, "refused", detail));
        }
        // A caller that has no key and never learns of a place to poll cannot ask for the reply again.
        if dedup_id.is_none() && matches!(&outcome, Ok(Some(reply)) if reply.content.large.is_none()) {
            tokio::spawn(self.client.forget_replies(Which::Ids(vec![id.clone()])).into_future());
        }
        self.respond(&id, outcome, is_head)
    }

    /// The request is safe, so whatever cuts the wait short leaves it to be polled.
    async fn outcome(&self, id: &MessageId, wait: Duration) -> Result<Option<Message>, Error> {
        match self
            .stop
            .run_until_cancelled(self.client.poller(id.clone()).wait().timeout(wait).into_future())
            .await
        {
            None | Some(Err(Error::TimedOut | Error::AgentAway)) => Ok(None),
            Some(outcome) => outcome.map(Some),
        }
    }

    fn respond(
        &self,
        id: &MessageId,
        outcome: Result<Option<Message>, Error>,
        is_head: bool,
    ) -> Result<Response, Problem> {
        let (state, mut response) = match outcome {
            Ok(Some(reply)) => ("replied", self.replay(&reply, is_head)?),
            Ok(None) => {
                let place = format!("{POLL}{id}/{}", self.proof(id));
                let head = [(LOCATION, &*place), (RETRY_AFTER, "1"), (CACHE_CONTROL, "no-store")];
                (
                    "waiting",
                    (StatusCode::ACCEPTED, head, Json(json!({ "id": id.to_string(), "poll": place })))
                        .into_response(),
                )
            }
            Err(ref error @ Error::Failed(ref failure)) => {
                let status = if *failure == Failure::Expired {
                    StatusCode::GATEWAY_TIMEOUT
                } else {
                    StatusCode::BAD_GATEWAY
                };
                ("failed", Problem::new(status, failure.kind(), error).into_response())
            }
            Err(error) => return Err(error.into()),
        };
        response.headers_mut().insert("waypost-id", headers::value(id));
        response.headers_mut().insert("waypost-state", headers::value(state));
        Ok(response)
    }

    fn replay(&self, reply: &Message, is_head: bool) -> Result<Response, Problem> {
        let (status, mut head) = read_response(&reply.content).ok_or_else(|| {
            let detail =
                format!("the reply holds no HTTP response; give {} a [[deferred_http]] table", self.to);
            Problem::new(StatusCode::BAD_GATEWAY, "invalid", detail)
        })?;
        let (body, length) = web::body::of(&self.client, &reply.content);
        if !is_head && (head.remove(CONTENT_LENGTH).is_some() || length > 0) {
            head.insert(CONTENT_LENGTH, length.into());
        }
        // A body of no known length, or axum would give a length where the service gave none.
        let body = if is_head { Body::from_stream(stream::empty::<Result<Bytes, Error>>()) } else { body };
        Ok((status, head, body).into_response())
    }

    fn proof(&self, id: &MessageId) -> blake3::Hash {
        blake3::keyed_hash(&self.key, id.to_string().as_bytes())
    }

    fn id_at(&self, place: &str) -> Option<MessageId> {
        let (id, proof) = place.split_once('/')?;
        // Hashes compare in constant time.
        id.parse().ok().filter(|id| proof.parse().is_ok_and(|proof: blake3::Hash| proof == self.proof(id)))
    }
}

/// The dedup id for a caller's `Idempotency-Key`. It depends on the caller's credentials too, so that nobody else is given
/// the response by repeating the key.
fn dedup_id(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    let credentials = blake3::hash(headers.get(AUTHORIZATION).map_or(&[], |value| value.as_bytes()));
    let key = headers::idempotency_key(headers).map_err(Problem::invalid)?;
    Ok(key.map(|key| format!("http:{}", blake3::keyed_hash(credentials.as_bytes(), key.as_bytes()))))
}

/// What `Prefer` (RFC 7240) asks for: so many seconds with `wait`, and else none with `respond-async`.
fn preferred_wait(headers: &HeaderMap) -> Option<Duration> {
    let mut wait = None;
    for preference in
        headers.get_all("prefer").iter().filter_map(|it| it.to_str().ok()).flat_map(|it| it.split(','))
    {
        let preference = preference.split(';').next()?.replace([' ', '\t', '"'], "").to_ascii_lowercase();
        match preference.strip_prefix("wait=").map(str::parse) {
            Some(Ok(seconds)) => return Some(Duration::from_secs(seconds).min(LONGEST_WAIT)),
            _ if preference == "respond-async" => wait = Some(Duration::ZERO),
            _ => {}
        }
    }
    wait
}
