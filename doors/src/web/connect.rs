//! Opens TCP connections to a door's HTTP server, directly or through a proxy.
//!
//! A port forwarder or load balancer accepts a connection even when the server behind it is down, and then closes it. A
//! request written in between would look as if the server might have run it. So unless the server has just answered, a
//! new connection is watched briefly before anything is written to it.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::http::Uri;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};
use waypost_config::Proxy;
use waypost_site::proxy;

/// How long a new connection is watched. The watch is skipped for `TRUSTED_FOR` after a response.
const WATCHED_FOR: Duration = Duration::from_millis(100);
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// This many consecutive dropped connections put the server in doubt. A single one may be caused by its request.
const DOUBTFUL: u32 = 2;

pub(super) type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

#[derive(Default)]
struct Record {
    answered: Option<Instant>,
    /// How many requests have been sent without a response since the last response.
    unanswered: u32,
}

pub(super) struct Dialler {
    tcp: HttpConnector,
    proxy: Option<Proxy>,
    connecting: Duration,
    record: Mutex<Record>,
}

impl Dialler {
    /// If the table names no `proxy`, the environment's proxy is used, except for a server on this machine.
    pub(super) fn new(url: &Uri, proxy: Option<Proxy>, connecting: Duration) -> Self {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local =
            host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let proxy = proxy.or_else(|| proxy::from_environment(url).filter(|_| !is_local));
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // The connector divides this time among the addresses that a name resolves to.
        tcp.set_connect_timeout(Some(connecting));
        Self { tcp, proxy, connecting, record: Mutex::default() }
    }

    pub(super) fn service(self: Arc<Self>) -> BoxCloneSyncService<Uri, TokioIo<TcpStream>, io::Error> {
        BoxCloneSyncService::new(service_fn(move |url| {
            let dialler = self.clone();
            async move { dialler.connect(url).await.map(TokioIo::new) }
        }))
    }

    pub(super) async fn connect(&self, url: Uri) -> io::Result<TcpStream> {
        // With TLS the handshake already shows that the server is there.
        let is_plain = url.scheme_str() == Some("http");
        let socket = match &self.proxy {
            Some(proxy) => self.through(proxy, url).await?,
            None => self.tcp.clone().oneshot(url).await.map_err(io::Error::other)?.into_inner(),
        };
        let is_trusted = self.record().answered.is_some_and(|at| at.elapsed() < TRUSTED_FOR);
        let watch = WATCHED_FOR.min(self.connecting / 4);
        if is_plain && !is_trusted && timeout(watch, socket.peek(&mut [0])).await.is_ok() {
            return Err(io::Error::other("it accepts connections, and closes them at once"));
        }
        Ok(socket)
    }

    async fn through(&self, proxy: &Proxy, url: Uri) -> io::Result<TcpStream> {
        let connect = async {
            let socket = TcpStream::connect(format!("{}:{}", proxy.host, proxy.port)).await;
            let socket = socket.map_err(|error| io::Error::other(format!("the proxy {proxy}: {error}")))?;
            socket.set_nodelay(true)?;
            proxy::tunnel(proxy, socket, url).await
        };
        timeout(self.connecting, connect).await?
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("nothing panics while it holds this lock")
    }

    pub(super) fn note_answer(&self) {
        *self.record() = Record { answered: Some(Instant::now()), unanswered: 0 };
    }

    pub(super) fn note_hang_up(&self) {
        let mut record = self.record();
        *record = Record { answered: None, unanswered: record.unanswered.saturating_add(1) };
    }

    /// Records that the server may be down even though it accepts connections.
    pub(super) fn doubt(&self) {
        *self.record() = Record { answered: None, unanswered: DOUBTFUL };
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.record().unanswered >= DOUBTFUL
    }
}
