//! Makes one connection to a peer: chooses between QUIC, TCP and a proxy, and repeats the attempts.
//!
//! The peer's task in `dial` decides when a connection is needed, and runs the hello exchange afterwards.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join_all, select_ok};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use http::Uri;
use quinn::{Connection, ConnectionError};
use tokio::time::{sleep, timeout};
use waypost_config::{PeerConfig, Proxy, Transport};
use waypost_mcl::quic::{ADDRESSES, Disconnect, KEEP_ALIVE};
use waypost_site::{HostPort, PeerAddress, proxy};

use super::demand::Demand;
use super::quic::{Dialling, Network};
use super::redial::{FAST_RETRY, Pacer, SLOW_RETRY, Schedule, Turn};
use super::tcp::Tcp;
use super::transport::Connected;
use super::warnings::Warnings;
use waypost_core::DialFault;

/// The longest that one attempt over QUIC waits for an answer.
const QUIC_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest that one attempt over TCP waits. TCP and TLS need two round trips.
const TCP_TIMEOUT: Duration = Duration::from_secs(45);

/// How long the preferred transport is tried alone. Also the shortest time between an `auto` link's TCP attempts.
const HEAD_START: Duration = Duration::from_secs(3);

/// A round trip up to this long shows that the peer is local, and that MTU discovery is worth its cost.
const LOCAL_ROUND_TRIP: Duration = Duration::from_millis(25);

/// Connects to one peer, and remembers what the last connection showed about the line.
pub(super) struct Connector<'a> {
    pub(super) peer: &'a PeerConfig,
    pub(super) network: &'a Network,
    pub(super) tcp: &'a Tcp,
    pub(super) warnings: &'a Warnings,
    pub(super) demand: &'a Demand,
    /// The site's folder.
    pub(super) dir: PathBuf,
    /// Whether the last connection went through a proxy.
    pub(super) is_proxied: bool,
    pub(super) schedule: Schedule,
}

impl Connector<'_> {
    /// Tries until it connects. With `tcp_first`, an `auto` link gives TCP the head start.
    ///
    /// If the peer's table names a proxy, only that proxy is used. A proxy from the environment may not be meant for
    /// this peer, so it only gets a head start on direct connections.
    pub(super) async fn connect(&mut self, tcp_first: bool) -> Connected {
        let url = url_of(&self.peer.address[0]).filter(|_| self.peer.transport != Transport::Quic);
        let (connected, is_proxied) = match url.as_ref().and_then(proxy::from_environment) {
            _ if self.peer.has_proxy() => (self.by_proxy(&self.own_proxy().await, true).await, true),
            Some(proxy) => tokio::select! {
                connected = self.by_proxy(&proxy, false) => (connected, true),
                connected = sleep(HEAD_START).then(|()| self.directly(tcp_first)) => (connected, false),
            },
            None => (self.directly(tcp_first).await, false),
        };
        self.is_proxied = is_proxied;
        connected
    }

    /// Looks up all of the peer's addresses. This fails only if none of them can be looked up.
    async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut found = join_all(self.peer.address.iter().map(PeerAddress::resolve)).await;
        let addresses =
            Vec::from_iter(found.iter().flatten().flat_map(|of_one| of_one.iter().take(ADDRESSES)).copied());
        if addresses.is_empty() { found.swap_remove(0) } else { Ok(addresses) }
    }

    /// Returns the proxy that the peer's table names. If that is in a `proxy_file`, waits until the file can be read.
    async fn own_proxy(&self) -> Proxy {
        loop {
            match proxy::configured(&self.dir, self.peer.proxy.as_ref(), self.peer.proxy_file.as_ref()) {
                Ok(proxy) => return proxy.expect("the table has a proxy"),
                Err(error) => self.report(error.to_string()),
            }
            sleep(SLOW_RETRY).await;
        }
    }

    async fn by_proxy(&self, proxy: &Proxy, reporting: bool) -> Connected {
        let resolve = async || {
            let address: HostPort =
                format!("{}:{}", proxy.host, proxy.port).parse().map_err(io::Error::other)?;
            let mut found = address
                .resolve()
                .await
                .map_err(|error| io::Error::other(format!("the proxy {proxy}: {error}")))?;
            found.truncate(ADDRESSES);
            Ok(found)
        };
        let attempt = async |address, is_long: bool, turn: Turn| {
            let tunnel = async |peer| {
                let url = url_of(peer)
                    .ok_or_else(|| io::Error::other("this address cannot be reached through a proxy"))?;
                self.tcp.connect(address, self.peer.bind.as_ref(), Some((proxy, url))).await
            };
            let time_limit = if is_long { TCP_TIMEOUT } else { turn.pause.min(TCP_TIMEOUT) };
            let connected = timeout(
                time_limit,
                select_ok(self.peer.address.iter().map(|peer| Box::pin(tunnel(peer))))
                    .map_ok(|(first, _)| first),
            );
            connected.await.unwrap_or_else(|_| Err(unanswered("TCP"))).map_err(|error| {
                match error.raw_os_error() {
                    Some(_) => io::Error::other(format!("the proxy {proxy}: {error}")),
                    None => error,
                }
            })
        };
        self.keep_trying(SLOW_RETRY, reporting, resolve, attempt).await
    }

    fn report(&self, cause: String) {
        self.warnings.warn(format!("cannot reach {}: {cause}; still trying", self.peer.address));
        self.warnings.note_dial(&self.peer.dial(), Some(DialFault::Unreached(cause)));
    }

    async fn directly(&self, tcp_first: bool) -> Connected {
        match self.peer.transport {
            Transport::Quic => self.by_quic().await,
            Transport::Tcp => self.by_tcp(FAST_RETRY).await,
            Transport::Auto if tcp_first => tokio::select! {
                connected = self.by_tcp(HEAD_START) => connected,
                connected = sleep(HEAD_START).then(|()| self.by_quic()) => connected,
            },
            Transport::Auto => {
                let fall_back = async {
                    // A hub with many links is slow to answer after a restart, and TCP would double its work.
                    let head_start = HEAD_START.max(3 * self.schedule.stretched);
                    sleep(head_start.max(2 * self.schedule.handshake.unwrap_or_default())).await;
                    let connected = self.by_tcp(head_start).await;
                    // UDP may be fine, and the peer may have only just come back, so QUIC gets one more short try.
                    let grace = 2 * connected.handle().read().round_trip + FAST_RETRY / 3;
                    self.quic_within(grace).await.unwrap_or(connected)
                };
                tokio::select! {
                    connected = self.by_quic() => connected,
                    connected = fall_back => connected,
                }
            }
        }
    }

    /// Tries QUIC once.
    pub(super) async fn quic_once(&self) -> Option<Connected> {
        self.quic_within(HEAD_START.max(4 * self.schedule.handshake.unwrap_or_default())).await
    }

    async fn quic_within(&self, time_limit: Duration) -> Option<Connected> {
        let addresses = self.resolve().await.ok()?.into_iter();
        let attempts: FuturesUnordered<_> =
            addresses.map(|address| self.quic(address, time_limit, false)).collect();
        pin!(attempts.filter_map(async |attempt| attempt.ok())).next().await
    }

    async fn by_quic(&self) -> Connected {
        // Frequent short attempts find a returning peer quickly, but only a long one can finish on a slow line.
        let attempt = |address, is_long: bool, turn: Turn| {
            let known_fast = self.schedule.handshake.is_some() && turn.pause < SLOW_RETRY;
            // A retransmission doubles the bytes of an attempt, so the next attempt usually serves as one. The exception
            // is the start of an outage, if the next attempt is far off.
            let retransmits = turn.is_first && turn.pause > QUIC_TIMEOUT;
            self.quic(address, if is_long || !known_fast { QUIC_TIMEOUT } else { turn.pause }, retransmits)
        };
        self.keep_trying(FAST_RETRY, true, || self.resolve(), attempt).await
    }

    async fn by_tcp(&self, least_pause: Duration) -> Connected {
        let attempt = |address, is_long: bool, turn: Turn| async move {
            let time_limit = if is_long { TCP_TIMEOUT } else { turn.pause.min(TCP_TIMEOUT) };
            let connected =
                timeout(time_limit, self.tcp.connect(address, self.peer.bind.as_ref(), None)).await;
            connected.unwrap_or_else(|_| Err(unanswered("TCP")))
        };
        self.keep_trying(least_pause, self.peer.transport == Transport::Tcp, || self.resolve(), attempt).await
    }

    async fn quic(
        &self,
        address: SocketAddr,
        time_limit: Duration,
        retransmits: bool,
    ) -> io::Result<Connected> {
        let repeat_after = time_limit.mul_f32(if retransmits { 0.5 } else { 1.1 });
        let how = Dialling {
            bind: self.peer.bind.as_ref(),
            ping_every: None,
            repeat_after,
            large_datagrams: false,
        };
        let plain = timeout(time_limit, self.network.connect(address, how)).await;
        let plain: Connection = plain.unwrap_or_else(|_| Err(unanswered("UDP")))?;
        let keepalive = self.schedule.keepalive.max(self.schedule.stretched);
        if keepalive > KEEP_ALIVE || self.peer.budget.is_some() || plain.min_rtt() > LOCAL_ROUND_TRIP {
            return Ok(Connected::Quic(plain));
        }
        // The datagram size is fixed in the handshake, so connect again. On a local line that costs almost nothing.
        let large = self.network.connect(address, Dialling { large_datagrams: true, ..how });
        Ok(Connected::Quic(timeout(FAST_RETRY / 3, large).await.ok().and_then(Result::ok).unwrap_or(plain)))
    }

    /// Starts attempts at intervals until one connects, and then drops the others.
    ///
    /// `attempt` is given the address, whether this is the one long-lived attempt to that address, and its turn.
    /// Failures are logged only if `reporting` is set.
    async fn keep_trying<
        R: Future<Output = io::Result<Vec<SocketAddr>>>,
        F: Future<Output = io::Result<Connected>>,
    >(
        &self,
        least_pause: Duration,
        reporting: bool,
        resolve: impl Fn() -> R,
        attempt: impl Fn(SocketAddr, bool, Turn) -> F,
    ) -> Connected {
        let report = |error: io::Error| {
            if let Some(cause) = explain(error).filter(|_| reporting) {
                self.report(cause);
            }
        };
        let resolve = &resolve;
        let next_turn = |mut pacer: Pacer| async move { (pacer.next().await, resolve().await, pacer) };
        let mut resolved =
            pin!(next_turn(Pacer::new(self.schedule, least_pause, self.demand.watch_backlog())));
        let mut attempts = FuturesUnordered::new();
        let mut firsts = BTreeSet::new();
        loop {
            tokio::select! {
                (turn, addresses, pacer) = &mut resolved => {
                    for address in addresses.map_err(report).unwrap_or_default() {
                        let first = firsts.insert(address);
                        let attempt = attempt(address, first, turn);
                        attempts.push(async move { (first.then_some(address), attempt.await) });
                    }
                    resolved.set(next_turn(pacer));
                }
                Some(ended) = attempts.next() => match ended {
                    (_, Ok(connected)) => return connected,
                    (Some(address), Err(error)) => {
                        firsts.remove(&address);
                        report(error);
                    }
                    (None, Err(_)) => {}
                },
            }
        }
    }
}

/// An address as a URL, which is the form that proxies and `NO_PROXY` work with.
fn url_of(address: &PeerAddress) -> Option<Uri> {
    format!("https://{address}").parse().ok()
}

fn unanswered(protocol: &str) -> io::Error {
    io::Error::other(format!("nothing answers (is its agent running, and is the {protocol} port open?)"))
}

/// Describes a failed attempt for the log. Returns `None` for a failure that is not worth reporting.
fn explain(error: io::Error) -> Option<String> {
    match error.downcast::<ConnectionError>() {
        // An agent refuses connections in this way while it is stopping.
        Ok(ConnectionError::ConnectionClosed(close))
            if close.error_code == quinn::TransportErrorCode::CONNECTION_REFUSED =>
        {
            None
        }
        Ok(error) => Some(Disconnect::from(error).to_string()),
        Err(error) => Some(error.to_string()),
    }
}
