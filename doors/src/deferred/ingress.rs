//! The caller's end of deferred HTTP: stores each request as a message, and answers with the response if it comes in
//! time, or else with a URL to poll.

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
use crate::web::body::BodyLimits;
use crate::web::problem::Problem;
use crate::web::server::Server;
use crate::web::{self, headers};

/// The prefix of the poll URLs, which the door answers itself.
const POLL: &str = "/.waypost/replies/";

const DEFAULT_WAIT: Duration = Duration::from_secs(20);

/// The longest wait that a caller can ask for.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

const CONNECTIONS: usize = 256;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

struct Ingress {
    client: Client,
    to: Recipients,
    wait: Duration,
    request: BodyLimits,
    callers: Callers,
    /// The key of the hash in each poll URL. The hash is needed because ids can be guessed and the port needs no token.
    key: [u8; 32],
    stop: CancellationToken,
}

pub(super) fn open(site: &Site, table: &DeferredConfig, max_body: u64) -> Service {
    let to = table.to.clone().expect("the config has been checked");
    let wait = table.wait.map_or(DEFAULT_WAIT, Period::get);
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
        let request = BodyLimits { bytes: max_body, timeout: CLIENT_TIMEOUT };
        let ingress = Arc::new(Ingress { client, to, wait, request, callers, key, stop: stop.clone() });
        let server = Server { tls: None, connections: CONNECTIONS, timeout: CLIENT_TIMEOUT };
        server.serve(listener, Router::new().fallback(answer).with_state(ingress), stop).await;
    })
}

async fn answer(State(ingress): State<Arc<Ingress>>, request: Request) -> Result<Response, Problem> {
    let (request, body) = request.into_parts();
    let host = ingress.callers.admit(&request)?;
    match request.uri.path().strip_prefix(POLL) {
        Some(poll_path) if matches!(request.method, Method::GET | Method::HEAD) => {
            let id = ingress.id_at(poll_path).ok_or_else(|| {
                Problem::not_found("no request has this URL; use the Location header exactly as given")
            })?;
            let wait = preferred_wait(&request.headers).unwrap_or_default();
            ingress.respond(&id, ingress.outcome(&id, wait).await, false)
        }
        Some(_) => {
            let problem = Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "invalid",
                "this URL is for polling a response; use GET",
            );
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
        let head = head.ok_or_else(|| {
            Problem::invalid("this port is not a proxy or a tunnel; request a path that starts with /")
        })?;
        let head = RequestHead { host, ..head }.write();
        let mut empty = waypost_mcl::Content::default();
        empty.headers = head;
        empty.check().map_err(|invalid| {
            Problem::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too-large", invalid)
        })?;
        let mut taken = self.request.take(&self.client, body).await?;
        taken.content.headers = empty.headers;
        let mut call = self.client.call(&self.to, taken.content).timeout(self.wait);
        if let Some(id) = &dedup_id {
            call = call.dedup_id(id);
        }
        let id = match call.await {
            Err(error) if error.kind() == ErrorKind::DedupConflict => {
                let detail = "this Idempotency-Key was used for another request; give each request its own";
                return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "dedup-conflict", detail));
            }
            called => called?.id().clone(),
        };

        let outcome = if wait.is_zero() { Ok(None) } else { self.outcome(&id, wait).await };
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let detail =
                "a request with this Idempotency-Key was already made, and its response is no longer kept";
            return Err(Problem::new(StatusCode::CONFLICT, "refused", detail));
        }
        // With no idempotency key and no poll URL, the caller cannot ask for the reply again, so it need not be kept.
        if dedup_id.is_none() && matches!(&outcome, Ok(Some(reply)) if reply.content.large.is_none()) {
            tokio::spawn(self.client.forget_replies(Which::Ids(vec![id.clone()])).into_future());
        }
        self.respond(&id, outcome, is_head)
    }

    /// Waits for the reply. The request is already stored, so a wait that is cut short returns `None`, and the caller
    /// polls.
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
                let poll_path = format!("{POLL}{id}/{}", self.proof(id));
                let head = [(LOCATION, &*poll_path), (RETRY_AFTER, "1"), (CACHE_CONTROL, "no-store")]
                    .map(|(name, text)| (name, headers::value(text)));
                (
                    "waiting",
                    (StatusCode::ACCEPTED, head, Json(json!({ "id": id.to_string(), "poll": poll_path })))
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
        // A streamed body has no known length, which stops axum from adding a `Content-Length` that the service did not
        // send.
        let body = if is_head { Body::from_stream(stream::empty::<Result<Bytes, Error>>()) } else { body };
        Ok((status, head, body).into_response())
    }

    fn proof(&self, id: &MessageId) -> blake3::Hash {
        blake3::keyed_hash(&self.key, id.to_string().as_bytes())
    }

    fn id_at(&self, poll_path: &str) -> Option<MessageId> {
        let (id, proof) = poll_path.split_once('/')?;
        // `blake3::Hash` compares in constant time.
        id.parse().ok().filter(|id| proof.parse().is_ok_and(|proof: blake3::Hash| proof == self.proof(id)))
    }
}

/// The dedup id for a caller's `Idempotency-Key`. It also depends on `Authorization`, so that another caller cannot get
/// the response by repeating the key.
fn dedup_id(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    let credentials = blake3::hash(headers.get(AUTHORIZATION).map_or(&[], |value| value.as_bytes()));
    let key = headers::idempotency_key(headers).map_err(Problem::invalid)?;
    Ok(key.map(|key| format!("http:{}", blake3::keyed_hash(credentials.as_bytes(), key.as_bytes()))))
}

/// The wait that `Prefer` (RFC 7240) asks for: the seconds in `wait`, or else zero for `respond-async`.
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
