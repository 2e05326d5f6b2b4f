//! Keeps a link open to each `[[peer]]` in the config.
//!
//! Each peer has a task that decides when to dial: it follows the link's timetable, waits while the link is suspended
//! or already up, and backs off after a refusal. [`Connector`] makes the connection, which goes to the event loop after
//! the hello exchange, or is parked if the peer has paused the link.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use waypost_config::{PeerConfig, Transport};
use waypost_mcl::quic::{CloseCode, Disconnect};
use waypost_routing::Timetable;

use super::clock::date;
use super::connector::Connector;
use super::control::DriverConfig;
use super::events::Event;
use super::hello::greet_as_dialler;
use super::liveness::Health;
use super::quic::Network;
use super::redial::{FAST_RETRY, Schedule};
use super::tcp::Tcp;
use super::transport::{Connected, ConnectionHandle};
use super::{Context, parking};
use waypost_core::{Dial, DialFault, Suspensions};

/// How many keepalive intervals a link that has fallen back to TCP waits before it first tries QUIC again.
const FIRST_QUIC_RETRY: u32 = 4;

/// The longest such wait. The wait doubles after each try.
const MAX_QUIC_RETRY: u32 = 60;

/// How often the date is read again while waiting for a link's window, in case the clock has been corrected.
const DATE_CHECK: Duration = Duration::from_secs(10);

/// Runs one dialling task for each peer in the current config. When a peer's table changes, its task is replaced.
pub(super) async fn dial_all(
    mut setup: watch::Receiver<Arc<DriverConfig>>,
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    context: Arc<Context>,
) {
    let mut tasks = JoinSet::new();
    // Dropping a peer's sender stops that peer's task.
    let mut dialled: Vec<(PeerConfig, oneshot::Sender<()>)> = Vec::new();
    loop {
        let peers = setup.borrow_and_update().peers.clone();
        dialled.retain(|(peer, _)| peers.contains(peer));
        while tasks.len() > dialled.len() {
            tasks.join_next().await;
        }
        for peer in peers {
            if dialled.iter().any(|(other, _)| *other == peer) {
                continue;
            }
            let (wanted, unwanted) = oneshot::channel();
            dialled.push((peer.clone(), wanted));
            let (network, tcp, context) = (network.clone(), tcp.clone(), context.clone());
            let dir = setup.borrow().dir.clone();
            tasks.spawn(async move {
                let mut last = None;
                tokio::select! {
                    () = dial(peer, dir, network, tcp, context, &mut last) => {}
                    _ = unwanted => {}
                }
                last.inspect(|connection| connection.close(CloseCode::Replaced, ""));
            });
        }
        if setup.changed().await.is_err() {
            pending().await
        }
    }
}

/// Dials `peer` whenever its link has no working connection and is not suspended. Stores each new connection in `last`,
/// so that the caller can close it. `dir` is the site's folder.
pub(super) async fn dial(
    peer: PeerConfig,
    dir: PathBuf,
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    context: Arc<Context>,
    last: &mut Option<ConnectionHandle>,
) {
    let mut need = Need { last: None };
    let mut stretched: Option<watch::Receiver<Duration>> = None;
    let mut connector = Connector {
        peer: &peer,
        network: &network,
        tcp: &tcp,
        warnings: &context.warnings,
        demand: &context.demand,
        dir,
        is_proxied: false,
        schedule: Schedule::new(peer.keepalive.get()),
    };
    let mut fallback = Fallback::new(&peer);
    let timetable = peer.dial().timetable;
    let mut not_before = Instant::now();
    let (dial, mut suspensions, mut failing_since) = (peer.dial(), context.suspensions.clone(), None);
    loop {
        let better = tokio::select! {
            () = need.becomes(true) => None,
            quic = fallback.return_to_quic(&connector) => Some(quic),
        };
        let connected = match better {
            Some(connected) if need.is_connected() => connected,
            Some(_) => {
                fallback.returning = false;
                continue;
            }
            None => {
                connector.schedule.stretched = stretched.as_ref().map_or(Duration::ZERO, |it| *it.borrow());
                let spread = connector.schedule.spread().mul_f64(rand::random_range(0.0..1.0));
                not_before = not_before.max(Instant::now() + spread);
                tokio::select! {
                    () = sleep_until(not_before) => {}
                    // Pausing and resuming the link at this site cancels the back-off.
                    () = suspended_becomes(&mut suspensions, &dial, true) => failing_since = None,
                }
                suspended_becomes(&mut suspensions, &dial, false).await;
                window_becomes(timetable.as_deref(), true).await;
                tokio::select! {
                    biased;
                    () = window_becomes(timetable.as_deref(), false) => continue,
                    () = suspended_becomes(&mut suspensions, &dial, true) => continue,
                    () = need.becomes(false) => continue,
                    connected = connector.connect(fallback.tcp_first) => connected,
                }
            }
        };
        // A link that was up for a while is redialled at once, but one that keeps failing must not spin. The delay is
        // random because two dials of one link that finish together can close each other.
        not_before = Instant::now() + FAST_RETRY.mul_f64(rand::random_range(0.7..1.0));
        connector.schedule.handshake = Some(connected.handle().read().round_trip);
        let over_tcp = matches!(connected, Connected::Tcp(_));
        let greeted = greet_as_dialler(connected, &context, &peer).await;
        fallback.tcp_first = !over_tcp && matches!(greeted, Err(Disconnect::Lost(_)));
        let note_refusal = |ending: &Disconnect| {
            context.warnings.warn(format!("cannot link to {}: {ending}", peer.address));
            context.warnings.note_dial(&dial, Some(DialFault::Refused(ending.to_string())));
        };
        match greeted {
            Ok(mut link) => {
                failing_since = None;
                if let Some(reason) = link.extension.take().and_then(|extension| extension.parked) {
                    note_refusal(&Disconnect::refused(&reason));
                    fallback.returning = false;
                    tokio::select! {
                        () = parking::wait(link) => {}
                        () = window_becomes(timetable.as_deref(), false) => {}
                        () = suspended_becomes(&mut suspensions, &dial, true) => {}
                    }
                    continue;
                }
                fallback.linked(over_tcp, connector.is_proxied);
                context.warnings.note_dial(&dial, fallback.returning.then_some(DialFault::NoUdp));
                link.peer.timetable.clone_from(&timetable);
                need.last = Some((context.demand.watch_link(link.peer.key()), link.health.subscribe()));
                stretched = link.keepalive.stretched().map(watch::Sender::subscribe);
                *last = Some(link.connection.clone());
                context.events.send(Event::Link(Box::new(link))).await;
            }
            Err(ending @ (Disconnect::Refusing(_) | Disconnect::Refused(_))) => {
                note_refusal(&ending);
                let lasted = failing_since.get_or_insert_with(Instant::now).elapsed();
                not_before = Instant::now() + connector.schedule.refusal_pause(lasted);
            }
            // One lost hello is retried at once, perhaps over TCP. Further ones are paced like an outage.
            Err(Disconnect::Lost(_) | Disconnect::Unneeded) => match failing_since {
                Some(since) => not_before = Instant::now() + connector.schedule.pause(since.elapsed(), false),
                None => failing_since = Some(Instant::now()),
            },
        }
    }
}

/// Tracks an `auto` link's fallback from QUIC to TCP, and its attempts to return.
struct Fallback<'a> {
    peer: &'a PeerConfig,
    /// Whether the link has fallen back to TCP, and should return to QUIC when it can.
    returning: bool,
    /// How many keepalive intervals to wait before QUIC is next tried.
    wait: u32,
    /// Whether the last QUIC handshake succeeded but its hello was lost, as happens with some firewalls.
    tcp_first: bool,
    on_quic_since: Option<Instant>,
}

impl<'a> Fallback<'a> {
    fn new(peer: &'a PeerConfig) -> Self {
        Self { peer, returning: false, wait: FIRST_QUIC_RETRY, tcp_first: false, on_quic_since: None }
    }

    /// Records the transport of a new connection. TCP through a proxy does not count as a fallback.
    fn linked(&mut self, over_tcp: bool, is_proxied: bool) {
        // Reset the back-off only if QUIC lasted. Where UDP works just briefly, the waits keep growing.
        let longest_wait = MAX_QUIC_RETRY * self.peer.keepalive.get();
        if self.on_quic_since.is_some_and(|since| since.elapsed() > longest_wait) {
            self.wait = FIRST_QUIC_RETRY;
        }
        self.on_quic_since = (!over_tcp).then(Instant::now);
        let was_returning = std::mem::replace(
            &mut self.returning,
            over_tcp && !is_proxied && self.peer.transport == Transport::Auto,
        );
        match (was_returning, self.returning) {
            (false, true) => tracing::info!("UDP does not reach {}, so the link uses TCP", self.peer.address),
            (true, false) if !over_tcp => {
                tracing::info!("UDP reaches {} again, so the link uses QUIC", self.peer.address)
            }
            _ => {}
        }
    }

    async fn return_to_quic(&mut self, connector: &Connector<'_>) -> Connected {
        while self.returning {
            sleep(self.wait * self.peer.keepalive.get()).await;
            self.wait = (2 * self.wait).min(MAX_QUIC_RETRY);
            if let Some(connected) = connector.quic_once().await {
                return connected;
            }
        }
        pending().await
    }
}

async fn suspended_becomes(suspensions: &mut watch::Receiver<Suspensions>, dial: &Dial, suspended: bool) {
    if suspensions.wait_for(|suspensions| suspensions.blocks_dial(dial) == suspended).await.is_err() {
        pending().await
    }
}

/// Waits until the link's timetable is open, or closed if `open` is false. A link with no timetable is always open.
async fn window_becomes(timetable: Option<&Timetable>, open: bool) {
    loop {
        let date = date();
        let contact = timetable.and_then(|timetable| timetable.next(date));
        let is_open = timetable.is_none() || contact.is_some_and(|contact| contact.from <= date);
        if is_open == open {
            return;
        }
        let change = match contact {
            Some(contact) if open => contact.from - date,
            Some(contact) => contact.to - date,
            None => Duration::MAX,
        };
        sleep(change.min(DATE_CHECK)).await;
    }
}

/// Tells whether the peer needs to be dialled.
struct Need {
    /// Whether the link that the last successful dial made is up, and the health of that dial's connection.
    last: Option<(watch::Receiver<bool>, watch::Receiver<Health>)>,
}

impl Need {
    /// Waits until a dial is needed, or until none is needed if `wanted` is false.
    async fn becomes(&mut self, wanted: bool) {
        let Some((is_up, health)) = &mut self.last else {
            return if wanted {
            } else {
                pending().await
            };
        };
        let is_open = health.has_changed().is_ok();
        if is_open && health.wait_for(|health| (*health != Health::Alive) == wanted).await.is_ok() {
            return;
        }
        // The link may be up because the peer dialled this site, or through another of the peer's addresses.
        if is_up.wait_for(|is_up| *is_up != wanted).await.is_err() {
            pending().await
        }
    }

    fn is_connected(&self) -> bool {
        self.last.as_ref().is_some_and(|(_, health)| health.has_changed().is_ok())
    }
}
