//! The HTTP client of webhooks and deferred HTTP. It sends requests to the one server that a door's table names, and
//! distinguishes an outage of that server from the failure of one request.
//!
//! Redirects are never followed.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::header::{DATE, RETRY_AFTER};
use axum::http::uri::{PathAndQuery, Scheme};
use axum::http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;
use tower::{ServiceExt, service_fn};
use waypost_config::{Proxy, Url};
use waypost_site::Site;

use super::connect::{Connector, Dialler};
use crate::DoorError;
use crate::delivery::Outage;
use waypost_site::tls;

/// The time limit for connecting, including the TLS handshake, but at most half of an attempt's time. A probe has the
/// same time for its answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long an idle connection is kept. Servers close idle connections after as little as five seconds, and a request
/// sent at that moment would fail.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The longest pause that `Retry-After` can ask for.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// Why a request got no response from the server itself.
pub(crate) enum NoResponse {
    /// The server has not run the request, and is down or busy.
    Outage(Outage),
    /// A gateway answered that the server behind it is down. The request may have reached that server first.
    Gateway(Outage),
    /// The connection failed after the request was sent.
    Lost(String),
    /// The server did not respond within the time limit.
    TimedOut(String),
}

/// The settings with which a door's table says how to reach its server.
pub(crate) struct ServerOptions<'a> {
    pub(crate) url: &'a Url,
    pub(crate) ca_file: Option<&'a PathBuf>,
    pub(crate) proxy: Option<&'a Proxy>,
    pub(crate) proxy_file: Option<&'a PathBuf>,
    /// The longest wait for the head of a response.
    pub(crate) time_limit: Duration,
}

pub(crate) struct Server {
    url: Uri,
    time_limit: Duration,
    dialler: Arc<Dialler>,
    pooled: Client<Connector, Body>,
    fresh: Client<Connector, Body>,
}

impl Server {
    pub(crate) fn new(site: &Site, options: &ServerOptions<'_>) -> Result<Self, DoorError> {
        let (url, connecting) = (options.url.get().clone(), CONNECT_TIMEOUT.min(options.time_limit / 2));
        let proxy = waypost_site::proxy::configured(site.dir(), options.proxy, options.proxy_file)?;
        let dialler = Arc::new(Dialler::new(&url, proxy, connecting));
        let ca_file = options.ca_file.map(|file| site.dir().join(file));
        let tls = tls::client(url.scheme() == Some(&Scheme::HTTPS), ca_file.as_deref(), None)?;
        let builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let secure = builder.wrap_connector(dialler.clone().service());
        // Connecting has its own timeout, because the request's timeout cannot show that the request was never sent.
        let connector = Connector::new(service_fn(move |url| {
            let connected = timeout(connecting, secure.clone().oneshot(url));
            async { connected.await.map_err(|_| "it did not accept the connection in time")? }
        }));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).http1_title_case_headers(true);
        let pooled = builder.build(connector.clone());
        let fresh = builder.pool_max_idle_per_host(0).build(connector);
        Ok(Self { url, time_limit: options.time_limit, dialler, pooled, fresh })
    }

    pub(crate) fn url(&self) -> &Uri {
        &self.url
    }

    /// The longest that [`ask`](Self::ask) takes, with a probe before the request.
    pub(crate) fn longest_wait(&self) -> Duration {
        self.time_limit + CONNECT_TIMEOUT
    }

    /// Sends a request to `target`, or by default to the path of the configured URL. A request that must not be
    /// repeated gets a new connection, so that a failure to connect can be distinguished from a later failure.
    pub(crate) async fn ask(
        &self,
        request: Request<Body>,
        target: Option<PathAndQuery>,
        may_repeat: bool,
    ) -> Result<Response<Body>, NoResponse> {
        if self.dialler.is_in_doubt() {
            self.probe().await.map_err(NoResponse::Outage)?;
        }
        self.exchange(if may_repeat { &self.pooled } else { &self.fresh }, request, target, self.time_limit)
            .await
    }

    /// Checks that the server is up. If it has recently left requests unanswered, accepting a connection proves
    /// nothing, so it must answer a harmless `OPTIONS` request.
    pub(crate) async fn probe(&self) -> Result<(), Outage> {
        if !self.dialler.is_in_doubt() {
            return self.dialler.connect(self.url.clone()).await.map(drop).map_err(|error| self.down(&error));
        }
        let mut request = Request::new(Body::empty());
        *request.method_mut() = Method::OPTIONS;
        let root = Some(PathAndQuery::from_static("/"));
        match self.exchange(&self.fresh, request, root, CONNECT_TIMEOUT.min(self.time_limit)).await {
            Ok(_) => Ok(()),
            Err(NoResponse::Outage(outage) | NoResponse::Gateway(outage)) => Err(outage),
            Err(NoResponse::Lost(why) | NoResponse::TimedOut(why)) => Err(Outage::down(why)),
        }
    }

    async fn exchange(
        &self,
        client: &Client<Connector, Body>,
        mut request: Request<Body>,
        target: Option<PathAndQuery>,
        limit: Duration,
    ) -> Result<Response<Body>, NoResponse> {
        let mut parts = self.url.clone().into_parts();
        parts.path_and_query = target.or(parts.path_and_query);
        *request.uri_mut() = Uri::from_parts(parts).expect("the URL has a scheme, a host and a path");
        let response = match timeout(limit, client.request(request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) if error.is_connect() => return Err(NoResponse::Outage(self.down(&error))),
            Ok(Err(error)) => {
                self.dialler.note_hang_up();
                return Err(NoResponse::Lost(self.down(&error).cause));
            }
            Err(_) => {
                self.dialler.doubt();
                let limit = humantime::format_duration(limit);
                return Err(NoResponse::TimedOut(format!(
                    "no response from {}: it took more than {limit}",
                    self.host()
                )));
            }
        };
        let asked = retry_after(response.headers(), SystemTime::now());
        let busy = || Outage::busy(format!("{} answered {}", self.host(), response.status()), asked);
        if let StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT = response.status() {
            self.dialler.doubt();
            return Err(NoResponse::Gateway(busy()));
        }
        self.dialler.note_answer();
        match response.status() {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                Err(NoResponse::Outage(busy()))
            }
            _ => Ok(response.map(Body::new)),
        }
    }

    /// The server's host and port, for messages. The rest of the URL may contain a secret.
    fn host(&self) -> &str {
        self.url.authority().map_or("", |authority| authority.as_str())
    }

    fn down(&self, error: &(dyn Error + 'static)) -> Outage {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Outage::down(format!("no response from {}: {cause}", self.host()))
    }
}

/// The pause that `Retry-After` asks for. A date is compared with the response's `Date`, if it has one, so the clocks
/// need not agree.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let pause = match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok()?,
    };
    Some(pause.min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderValue;

    use super::*;

    #[test]
    fn retry_after_is_read_as_seconds_or_relative_to_the_date_header() {
        let asked = |text| {
            let headers = [(RETRY_AFTER, text), (DATE, "Thu, 31 Jan 2030 06:00:00 GMT")];
            let headers = headers.map(|(name, text)| (name, HeaderValue::from_static(text)));
            retry_after(&HeaderMap::from_iter(headers), SystemTime::UNIX_EPOCH).map(|pause| pause.as_secs())
        };
        let texts =
            ["7", "Thu, 31 Jan 2030 06:01:30 GMT", "99999999999", "Thu, 31 Jan 2030 05:00:00 GMT", "-1"];
        assert_eq!(texts.map(asked), [Some(7), Some(90), Some(3600), None, None]);
    }
}
