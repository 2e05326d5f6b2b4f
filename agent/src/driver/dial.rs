//! Keeping a link to one configured peer.

use std::collections::BTreeSet;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quinn::{Connection, ConnectionError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use waypost_mcl::quic::{ADDRESSES, Ending, KEEP_ALIVE};
use waypost_routing::{SiteName, Timetable};

use super::Context;
use super::clock::date;
use super::events::Event;
use super::hello::greet;
use super::quic::Network;
use crate::site::PeerConfig;

/// The time between attempts, and so about the longest that a peer is back before it is used.
const ATTEMPT_EVERY: Duration = Duration::from_millis(750);

/// The pause after a refusal, which a person has to mend.
const AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// How often an open connection is checked for silence.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// How often a wait for a window looks at the date, which may have been corrected meanwhile.
const DATE_CHECK: Duration = Duration::from_secs(10);

/// Dials `peer` whenever there is no working link to the site that was last found there.
pub(super) async fn dial(peer: PeerConfig, network: Arc<Network>, context: Arc<Context>) {
    let mut need = Need { last: None, linked: context.linked.clone() };
    let timetable = (!peer.windows.is_empty()).then(|| Arc::new(Timetable::Weekly(peer.windows.clone())));
    let mut not_before = Instant::now();
    loop {
        need.becomes(true).await;
        sleep_until(not_before).await;
        window_becomes(timetable.as_deref(), true).await;
        let connection = tokio::select! {
            biased;
            () = window_becomes(timetable.as_deref(), false) => continue,
            () = need.becomes(false) => continue,
            connection = connect(&peer, &network, &context) => connection,
        };
        if need.last.as_mut().is_some_and(Last::is_working) {
            continue;
        }
        // A link that was up for a while is dialled again at once, but one that keeps failing cannot spin.
        not_before = Instant::now() + ATTEMPT_EVERY;
        match greet(connection, context.identity.keys(), context.epoch, Some(peer.cost)).await {
            Ok(mut link) => {
                link.peer.timetable.clone_from(&timetable);
                need.last = Some(Last::new(link.peer.member.name.clone(), link.connection.clone()));
                context.events.send(Event::Link(Box::new(link))).await;
            }
            Err(ending @ (Ending::Refusing(_) | Ending::Refused(_))) => {
                context.warnings.warn(format!("cannot link to {}: {ending}", peer.address));
                not_before = Instant::now() + AFTER_REFUSAL;
            }
            Err(Ending::Lost(_) | Ending::Unneeded) => {}
        }
    }
}

/// Waits until the link's timetable is open, or closed. With none it is always open.
async fn window_becomes(timetable: Option<&Timetable>, open: bool) {
    loop {
        let date = date();
        let contact = timetable.and_then(|timetable| timetable.next(date));
        if (timetable.is_none() || contact.is_some_and(|contact| contact.from <= date)) == open {
            return;
        }
        let change =
            contact.map_or(Duration::MAX, |contact| if open { contact.from } else { contact.to } - date);
        sleep(change.min(DATE_CHECK)).await;
    }
}

/// Tries until one attempt connects, and drops the others.
///
/// QUIC backs off within an attempt, so a peer that returns is found by starting afresh. A slow link would
/// never finish that way, so each address also has one patient attempt, which runs until QUIC gives up.
async fn connect(peer: &PeerConfig, network: &Network, context: &Context) -> Connection {
    let report =
        |cause: &str| context.warnings.warn(format!("cannot reach {}: {cause}; still trying", peer.address));
    let resolve = async |pause| {
        sleep(pause).await;
        peer.address.resolve().await
    };
    let attempt = async |address: SocketAddr, patient: bool| {
        let patience = if patient { Duration::MAX } else { ATTEMPT_EVERY };
        (patient.then_some(address), timeout(patience, network.connect(address)).await)
    };
    let mut resolved = pin!(resolve(Duration::ZERO));
    let mut attempts = FuturesUnordered::new();
    let mut patient = BTreeSet::new();
    loop {
        tokio::select! {
            addresses = &mut resolved => {
                let addresses = addresses.inspect_err(|error| report(&error.to_string())).unwrap_or_default();
                for address in addresses.into_iter().take(ADDRESSES) {
                    attempts.push(attempt(address, patient.insert(address)));
                }
                resolved.set(resolve(ATTEMPT_EVERY));
            }
            Some(ended) = attempts.next() => match ended {
                (_, Ok(Ok(connection))) => return connection,
                (Some(address), Ok(Err(error))) => {
                    patient.remove(&address);
                    explain(error).inspect(|cause| report(cause));
                }
                _ => {}
            },
        }
    }
}

fn explain(error: io::Error) -> Option<String> {
    match error.downcast::<ConnectionError>() {
        Ok(ConnectionError::TimedOut) => {
            Some("nothing answers (is its agent running, and is the UDP port open?)".into())
        }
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

/// Whether to dial.
struct Need {
    last: Option<Last>,
    linked: watch::Receiver<BTreeSet<SiteName>>,
}

impl Need {
    async fn becomes(&mut self, wanted: bool) {
        let Some(last) = &mut self.last else {
            return if wanted {
            } else {
                pending().await
            };
        };
        while last.connection.close_reason().is_none() {
            if last.is_silent() == wanted {
                return;
            }
            let _ = timeout(CHECK_EVERY, last.connection.closed()).await;
        }
        // The site may be linked by its own dial, or by another of its addresses.
        if self.linked.wait_for(|linked| linked.contains(&last.site) != wanted).await.is_err() {
            pending().await
        }
    }
}

/// The connection that was last made to the peer's address.
struct Last {
    site: SiteName,
    connection: Connection,
    /// How many datagrams had come, and when that was first seen.
    heard: (u64, Instant),
}

impl Last {
    fn new(site: SiteName, connection: Connection) -> Self {
        Self { site, connection, heard: (0, Instant::now()) }
    }

    fn is_working(&mut self) -> bool {
        self.connection.close_reason().is_none() && !self.is_silent()
    }

    /// Whether a keep-alive is overdue. Dialling starts then, beside the open connection: with data in
    /// flight, QUIC backs off for seconds, and would be that slow to find that the peer has restarted.
    fn is_silent(&mut self) -> bool {
        let stats = self.connection.stats();
        if stats.udp_rx.datagrams != self.heard.0 {
            self.heard = (stats.udp_rx.datagrams, Instant::now());
        }
        self.heard.1.elapsed() > KEEP_ALIVE + CHECK_EVERY / 2 + 3 * stats.path.rtt
    }
}
