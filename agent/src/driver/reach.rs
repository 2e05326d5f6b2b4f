//! Making a connection to a peer: over which transport, and how often to try.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::Uri;
use quinn::{Connection, ConnectionError};
use tokio::time::{Instant, sleep, timeout};
use waypost_config::{PeerConfig, Proxy, Transport};
use waypost_mcl::quic::{ADDRESSES, Ending, KEEP_ALIVE};
use waypost_site::{HostPort, proxy};

use super::carrier::Connected;
use super::quic::{Dialling, Network};
use super::tcp::Tcp;
use super::warnings::Warnings;
use crate::core::DialFault;

/// The time between attempts on a fast line, and so about the longest that a peer is back before it is used.
pub(super) const BRISK: Duration = Duration::from_millis(750);

/// The same on a line of which nothing is known. An attempt is two datagrams, which take 2 s at 9.6 kbit/s.
const GENTLE: Duration = Duration::from_millis(2500);

/// The longest time between attempts, unless `keepalive` is longer.
const SLOWEST: Duration = Duration::from_secs(10);

/// For how long a line is taken to be as fast as it was.
const MEMORY: Duration = Duration::from_secs(300);

/// How long a patient attempt waits for an answer over QUIC, and for the two round trips of TCP and TLS.
const QUIC_PATIENCE: Duration = Duration::from_secs(15);
const TCP_PATIENCE: Duration = Duration::from_secs(45);

/// How long QUIC is tried alone, and the least time between attempts over TCP.
const HEAD_START: Duration = Duration::from_secs(3);

/// The handshake that shows a line to be local, and so worth testing for larger datagrams.
const NEAR: Duration = Duration::from_millis(25);

/// The ways to one peer.
pub(super) struct Reach<'a> {
    pub(super) peer: &'a PeerConfig,
    pub(super) network: &'a Network,
    pub(super) tcp: &'a Tcp,
    pub(super) warnings: &'a Warnings,
    /// The site's folder.
    pub(super) dir: PathBuf,
    /// Whether the last connection went through a proxy.
    pub(super) is_proxied: bool,
    /// How long the last handshake took. It had a full datagram each way, so it shows a slow line too.
    pub(super) handshake: Option<Duration>,
}

impl Reach<'_> {
    /// Tries until it connects. With `tcp_first`, an `auto` link gives TCP the head start.
    ///
    /// A table's own proxy is the only way. The environment's may not be meant for this peer, and so it only has a
    /// head start on the direct ways.
    pub(super) async fn connect(&mut self, tcp_first: bool) -> Connected {
        let general = self.url().filter(|_| self.peer.transport != Transport::Quic);
        let (connected, is_proxied) = match general.as_ref().and_then(proxy::from_environment) {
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

    /// The peer's address as proxies and their settings know it.
    fn url(&self) -> Option<Uri> {
        format!("https://{}", self.peer.address).parse().ok()
    }

    /// Waits until the table's `proxy_file`, if it has one, can be read.
    async fn own_proxy(&self) -> Proxy {
        loop {
            match proxy::configured(&self.dir, self.peer.proxy.as_ref(), self.peer.proxy_file.as_ref()) {
                Ok(proxy) => return proxy.expect("the table has a proxy"),
                Err(error) => self.report(error.to_string()),
            }
            sleep(GENTLE).await;
        }
    }

    async fn by_proxy(&self, proxy: &Proxy, reporting: bool) -> Connected {
        let resolve = async || {
            let address: HostPort =
                format!("{}:{}", proxy.host, proxy.port).parse().map_err(io::Error::other)?;
            address.resolve().await.map_err(|error| io::Error::other(format!("the proxy {proxy}: {error}")))
        };
        let attempt = async |address, first: bool, pause: Duration| {
            let url =
                self.url().ok_or_else(|| io::Error::other("no proxy can be asked for such an address"))?;
            let patience = if first { TCP_PATIENCE } else { pause.min(TCP_PATIENCE) };
            let connected =
                timeout(patience, self.tcp.connect(address, self.peer.bind.as_ref(), Some((proxy, url))));
            connected.await.unwrap_or_else(|_| Err(unanswered("TCP"))).map_err(|error| {
                match error.raw_os_error() {
                    Some(_) => io::Error::other(format!("the proxy {proxy}: {error}")),
                    None => error,
                }
            })
        };
        self.keep_trying(GENTLE, reporting, resolve, attempt).await
    }

    fn report(&self, cause: String) {
        self.warnings.warn(format!("cannot reach {}: {cause}; still trying", self.peer.address));
        self.warnings.note_dial(&self.peer.dial(), Some(DialFault::Unreached(cause)));
    }

    async fn directly(&self, tcp_first: bool) -> Connected {
        match self.peer.transport {
            Transport::Quic => self.by_quic().await,
            Transport::Tcp => self.by_tcp(BRISK).await,
            Transport::Auto if tcp_first => tokio::select! {
                connected = self.by_tcp(HEAD_START) => connected,
                connected = sleep(HEAD_START).then(|()| self.by_quic()) => connected,
            },
            Transport::Auto => {
                let fall_back = async {
                    sleep(HEAD_START.max(2 * self.handshake.unwrap_or_default())).await;
                    let connected = self.by_tcp(HEAD_START).await;
                    // The peer may only just have come back, with nothing wrong with UDP.
                    let grace = 2 * connected.carrier().read().round_trip + BRISK / 3;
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
        self.quic_within(HEAD_START.max(4 * self.handshake.unwrap_or_default())).await
    }

    async fn quic_within(&self, patience: Duration) -> Option<Connected> {
        let addresses = self.peer.address.resolve().await.ok()?.into_iter().take(ADDRESSES);
        let attempts: FuturesUnordered<_> = addresses.map(|address| self.quic(address, patience)).collect();
        pin!(attempts.filter_map(async |attempt| attempt.ok())).next().await
    }

    async fn by_quic(&self) -> Connected {
        // A fresh attempt finds a peer that returns, but only a patient one crosses a slow line.
        let attempt = |address, first: bool, pause| {
            let known_fast = self.handshake.is_some() && pause < GENTLE;
            self.quic(address, if first || !known_fast { QUIC_PATIENCE } else { pause })
        };
        self.keep_trying(BRISK, true, || self.peer.address.resolve(), attempt).await
    }

    async fn by_tcp(&self, least_pause: Duration) -> Connected {
        let attempt = |address, first: bool, pause: Duration| async move {
            let patience = if first { TCP_PATIENCE } else { pause.min(TCP_PATIENCE) };
            let connected = timeout(patience, self.tcp.connect(address, self.peer.bind.as_ref(), None)).await;
            connected.unwrap_or_else(|_| Err(unanswered("TCP")))
        };
        self.keep_trying(
            least_pause,
            self.peer.transport == Transport::Tcp,
            || self.peer.address.resolve(),
            attempt,
        )
        .await
    }

    async fn quic(&self, address: SocketAddr, patience: Duration) -> io::Result<Connected> {
        let keepalive = self.peer.keepalive.get();
        // The next attempt is the repeat, unless that is a long way off.
        let repeat_after = if keepalive > QUIC_PATIENCE { QUIC_PATIENCE / 2 } else { patience.mul_f32(1.1) };
        let how = Dialling { bind: self.peer.bind.as_ref(), keepalive, repeat_after, large_datagrams: false };
        let plain = timeout(patience, self.network.connect(address, how)).await;
        let plain: Connection = plain.unwrap_or_else(|_| Err(unanswered("UDP")))?;
        if keepalive > KEEP_ALIVE || self.peer.budget.is_some() || plain.min_rtt() > NEAR {
            return Ok(Connected::Quic(plain));
        }
        // The size of datagrams is settled in the handshake, and here another costs nothing.
        let large = self.network.connect(address, Dialling { large_datagrams: true, ..how });
        Ok(Connected::Quic(timeout(BRISK / 3, large).await.ok().and_then(Result::ok).unwrap_or(plain)))
    }

    /// Starts attempts until one connects, and drops the others. Each is told whether it is the first of
    /// those under way to its address, and the time until the next.
    async fn keep_trying<
        R: Future<Output = io::Result<Vec<SocketAddr>>>,
        F: Future<Output = io::Result<Connected>>,
    >(
        &self,
        least_pause: Duration,
        reporting: bool,
        resolve: impl Fn() -> R,
        attempt: impl Fn(SocketAddr, bool, Duration) -> F,
    ) -> Connected {
        let report = |error: io::Error| {
            if let Some(cause) = explain(error).filter(|_| reporting) {
                self.report(cause);
            }
        };
        let resolve = |pause| sleep(pause).then(|()| resolve());
        let began = Instant::now();
        let mut resolved = pin!(resolve(Duration::ZERO));
        let mut attempts = FuturesUnordered::new();
        let mut firsts = BTreeSet::new();
        loop {
            tokio::select! {
                addresses = &mut resolved => {
                    let pause = pause(self.peer.keepalive.get(), self.handshake, began.elapsed()).max(least_pause);
                    for address in addresses.map_err(report).unwrap_or_default().into_iter().take(ADDRESSES) {
                        let first = firsts.insert(address);
                        let attempt = attempt(address, first, pause);
                        attempts.push(async move { (first.then_some(address), attempt.await) });
                    }
                    resolved.set(resolve(pause));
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

/// The time until the next attempt, after `trying` in vain.
fn pause(keepalive: Duration, handshake: Option<Duration>, trying: Duration) -> Duration {
    let for_the_line = match handshake {
        // That leaves at least half of it free.
        Some(handshake) if trying < MEMORY => (2 * handshake).clamp(BRISK, SLOWEST),
        Some(handshake) => (2 * handshake).clamp(GENTLE, SLOWEST),
        None => (BRISK + trying / 2).min(GENTLE),
    };
    if keepalive > KEEP_ALIVE { for_the_line.max(keepalive) } else { for_the_line }
}

fn unanswered(protocol: &str) -> io::Error {
    io::Error::other(format!("nothing answers (is its agent running, and is the {protocol} port open?)"))
}

fn explain(error: io::Error) -> Option<String> {
    match error.downcast::<ConnectionError>() {
        // That is how an agent answers in the moment that it stops.
        Ok(ConnectionError::ConnectionClosed(close))
            if close.error_code == quinn::TransportErrorCode::CONNECTION_REFUSED =>
        {
            None
        }
        Ok(error) => Some(Ending::from(error).to_string()),
        Err(error) => Some(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_are_paced_by_the_line_and_the_keepalive() {
        let ms = Duration::from_millis;
        assert_eq!(pause(KEEP_ALIVE, Some(ms(2)), ms(60_000)), BRISK);
        assert_eq!(pause(KEEP_ALIVE, Some(ms(2)), MEMORY), GENTLE);
        assert_eq!(pause(KEEP_ALIVE, Some(ms(2100)), ms(0)), ms(4200));
        assert_eq!([0, 60_000].map(|trying| pause(KEEP_ALIVE, None, ms(trying))), [BRISK, GENTLE]);
        assert_eq!(pause(ms(60_000), Some(ms(2)), ms(0)), ms(60_000));
    }
}
