//! The `[http]` door: the HTTP API, the web console and the metrics.
//!
//! Each submodule has a group of routes. A route's `utoipa` attributes describe it in `/openapi.json`, and that
//! description also decides which query parameters the route accepts. Doc comments on handlers and parameters appear in
//! it.

mod admin;
mod caller;
mod commands;
mod console;
mod dead;
mod fleet;
mod follow;
mod leases;
mod metrics;
mod openapi;
mod options;
mod query;
mod receive;
mod replies;
mod resume;
mod send;
mod status;
mod topics;
mod transactions;

use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use waypost_config::HttpConfig;
use waypost_mcl::{Client, Message, Query};
use waypost_site::{HostPort, Site};

use self::caller::{Caller, Tokens};
use self::follow::Unsettled;
use self::openapi::Description;
use self::resume::Subscribers;
use crate::admin::Administration;
use crate::door::{Context, Door, DoorError, Service};
use crate::web::body::BodyLimits;
use crate::web::problem::Problem;
use crate::web::server::Server;
use crate::web::{self, headers, tls};

/// The largest body that is buffered whole, in bytes. This applies to JSON and to batches of lines.
const WHOLE_BODY: u64 = 16 << 20;

/// The most bytes in all buffered bodies together. Further requests wait.
const WHOLE_BODIES: usize = 128 << 20;

type Routes = OpenApiRouter<Arc<Api>>;
type Shared = State<Arc<Api>>;
type ApiResult<T = Response> = Result<T, Problem>;

struct Api {
    /// The door's own connection to the agent, for routes that need no token.
    client: Client,
    tokens: Tokens,
    description: Description,
    body: BodyLimits,
    whole_bodies: Semaphore,
    unsettled: Unsettled,
    subscribers: Subscribers,
    /// The site's folder, and what is needed to run commands at this site and at others.
    dir: PathBuf,
    administration: Administration,
    commands: Semaphore,
    administrator: OnceCell<Client>,
}

impl Door for HttpConfig {
    fn name(&self) -> String {
        "the HTTP API".into()
    }

    fn addresses(&self) -> Vec<&HostPort> {
        vec![&self.listen]
    }

    fn files(&self) -> Vec<PathBuf> {
        self.certificate_file.iter().chain(&self.key_file).cloned().collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        open(site, self)
    }
}

fn open(site: &Site, table: &HttpConfig) -> Result<Service, DoorError> {
    let files = table.certificate_file.as_ref().zip(table.key_file.as_ref());
    let tls =
        files.map(|(certificate, key)| tls::acceptor(&site.dir().join(certificate), &site.dir().join(key)));
    let timeout = table.client_timeout.get();
    let server = Server { tls: tls.transpose()?, connections: table.max_connections.get().into(), timeout };
    let (tokens, body) = (Tokens::open(site)?, BodyLimits { bytes: table.max_body.bytes(), timeout });
    let dir = site.dir().to_owned();
    Ok(Service::new(async move |mut context: Context| {
        let (listener, client, stop) = (context.take_listener(), context.client, context.closing.begun);
        announce(&server, &listener);
        let (routes, description) = routes();
        let whole_bodies = Semaphore::new(WHOLE_BODIES);
        let api = Arc::new(Api {
            client,
            tokens,
            description,
            body,
            whole_bodies,
            unsettled: Unsettled::default(),
            subscribers: Subscribers::default(),
            dir,
            administration: context.host.administration,
            commands: Semaphore::new(commands::AT_ONCE),
            administrator: OnceCell::new(),
        });
        tokio::select! {
            () = server.serve(listener, routes.with_state(api.clone()), stop) => {}
            never = api.tokens.watch() => match never {},
        }
    }))
}

fn announce(server: &Server, listener: &tokio::net::TcpListener) {
    let Ok(address) = listener.local_addr() else { return };
    tracing::info!("the HTTP API is at {}://{address}", if server.tls.is_some() { "https" } else { "http" });
    if server.tls.is_none() && !address.ip().to_canonical().is_loopback() {
        tracing::warn!(
            "the HTTP API listens beyond loopback without TLS, so tokens and messages can be read on the network; set \
             certificate_file and key_file in [http]"
        );
    }
}

fn routes() -> (Router<Arc<Api>>, Description) {
    let parts = [
        send::routes(),
        replies::routes(),
        receive::routes(),
        follow::routes(),
        leases::routes(),
        transactions::routes(),
        topics::routes(),
        dead::routes(),
        admin::routes(),
        status::routes(),
        fleet::routes(),
        commands::routes(),
        metrics::routes(),
        console::routes(),
        openapi::routes(),
    ];
    let (routes, paths) = parts.into_iter().fold(Routes::new(), Routes::merge).split_for_parts();
    let unknown = async |_: Caller| Problem::not_found("there is no such route; /openapi.json lists them");
    let wrong_method = async |_: Caller| {
        Problem::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "invalid",
            "this route does not support that method; see the Allow header",
        )
    };
    let routes = routes.fallback(unknown).method_not_allowed_fallback(wrong_method);
    (routes.layer(axum::middleware::map_response(guard)), Description::new(paths))
}

/// Adds the headers that stop a browser from caching a message, or from rendering one as a page.
async fn guard(mut response: Response) -> Response {
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}

impl Api {
    async fn whole(&self, body: Body) -> ApiResult<(Bytes, SemaphorePermit<'_>)> {
        let bounds = BodyLimits { bytes: self.body.bytes.min(WHOLE_BODY), ..self.body };
        let size = axum::body::HttpBody::size_hint(&body).exact();
        let mut reader = bounds.reader(body)?;
        let permit = self.whole_bodies.acquire_many(size.unwrap_or(bounds.bytes) as u32).await;
        let mut bytes = Vec::with_capacity(size.unwrap_or(0) as usize + 1);
        reader.read_to_end(&mut bytes).await.map_err(crate::body::unreadable)?;
        Ok((bytes.into(), permit.expect("the semaphore is never closed")))
    }

    async fn json<T: DeserializeOwned>(&self, body: Body) -> ApiResult<T> {
        let (bytes, _permit) = self.whole(body).await?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        serde_json::from_slice(text).map_err(|error| {
            Problem::invalid(format!("the body is not the JSON that this route expects: {error}"))
        })
    }
}

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Octets(#[expect(dead_code, reason = "the type exists only for the OpenAPI schema")] Vec<u8>);

/// A response whose body is the message's body, with the message's other fields in headers.
fn octets(client: &Client, message: &Message) -> Response {
    let (body, length) = web::body::of(client, &message.content);
    let head = [
        (CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
        (CONTENT_LENGTH, length.into()),
    ];
    (headers::of(message), head, body).into_response()
}

/// The number of items that were affected.
#[derive(Serialize, ToSchema)]
struct Count {
    count: u64,
}

async fn count(order: Query<u64>) -> ApiResult<Json<Count>> {
    Ok(Json(Count { count: order.await? }))
}
