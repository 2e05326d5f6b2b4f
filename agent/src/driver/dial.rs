//! Keeping a link to each configured peer.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use waypost_config::{PeerConfig, Transport};
use waypost_mcl::quic::{Ending, Parting};
use waypost_routing::Timetable;

use super::Context;
use super::carrier::{Carrier, Connected};
use super::clock::date;
use super::events::Event;
use super::hello::approach;
use super::pulse::Health;
use super::quic::Network;
use super::reach::{BRISK, Reach};
use super::tcp::Tcp;
use crate::core::{Dial, DialFault, Holds, LinkKey};

/// The least and the longest pause after a refusal, unless `keepalive` is longer. It may last for weeks, as when
/// the other end has paused the link, so between these the pause is a quarter of the time that it has lasted.
const AFTER_REFUSAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(600));

/// The first and the longest wait, in keepalives, before a link that has fallen back to TCP tries QUIC again.
const RETURN_AFTER: (u32, u32) = (4, 60);

/// How often a wait for a window looks at the date, which may have been corrected meanwhile.
const DATE_CHECK: Duration = Duration::from_secs(10);

/// Dials the peers of the config that is in force. A table that changes is one that has gone and one that is new.
pub(super) async fn dial_all(network: Arc<Network>, tcp: Arc<Tcp>, context: Arc<Context>) {
    let (mut setup, mut tasks) = (context.setup.clone(), JoinSet::new());
    // Dropping a sender ends its task.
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
            tasks.spawn(async move {
                let mut last = None;
                tokio::select! {
                    () = dial(peer, network, tcp, context, &mut last) => {}
                    _ = unwanted => {}
                }
                last.inspect(|connection| connection.close(Parting::Replaced, ""));
            });
        }
        if setup.changed().await.is_err() {
            pending().await
        }
    }
}

/// Dials `peer` whenever its link has no working connection, unless the core holds it closed. Leaves each new
/// connection in `last`.
async fn dial(
    peer: PeerConfig,
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    context: Arc<Context>,
    last: &mut Option<Carrier>,
) {
    let mut need = Need { last: None, linked: context.linked.clone() };
    let dir = context.setup.borrow().dir.clone();
    let mut reach = Reach {
        peer: &peer,
        network: &network,
        tcp: &tcp,
        warnings: &context.warnings,
        dir,
        is_proxied: false,
        handshake: None,
    };
    let mut fallback = Fallback::new(&peer);
    let timetable = peer.dial().timetable;
    let mut not_before = Instant::now();
    let (dial, mut holds, mut refused_since) = (peer.dial(), context.holds.clone(), None);
    loop {
        let better = tokio::select! {
            () = need.becomes(true) => None,
            quic = fallback.return_to_quic(&reach) => Some(quic),
        };
        let connected = match better {
            Some(connected) if need.is_connected() => connected,
            Some(_) => {
                fallback.returning = false;
                continue;
            }
            None => {
                tokio::select! {
                    () = sleep_until(not_before) => {}
                    // An operator who pauses and resumes the link here has it tried at once.
                    () = barred_becomes(&mut holds, &dial, true) => refused_since = None,
                }
                barred_becomes(&mut holds, &dial, false).await;
                window_becomes(timetable.as_deref(), true).await;
                tokio::select! {
                    biased;
                    () = window_becomes(timetable.as_deref(), false) => continue,
                    () = barred_becomes(&mut holds, &dial, true) => continue,
                    () = need.becomes(false) => continue,
                    connected = reach.connect(fallback.tcp_first) => connected,
                }
            }
        };
        // A link that was up for a while is dialled again at once, but one that keeps failing cannot spin. Two dials of
        // one link that finish together can end each other, so they must not keep step.
        not_before = Instant::now() + BRISK.mul_f64(rand::random_range(0.7..1.0));
        reach.handshake = Some(connected.carrier().read().round_trip);
        let over_tcp = matches!(connected, Connected::Tcp(_));
        let greeted = approach(connected, &context, &peer).await;
        fallback.tcp_first = !over_tcp && matches!(greeted, Err(Ending::Lost(_)));
        match greeted {
            Ok(mut link) => {
                refused_since = None;
                fallback.linked(over_tcp, reach.is_proxied);
                context.warnings.note_dial(&dial, fallback.returning.then_some(DialFault::NoUdp));
                link.peer.timetable.clone_from(&timetable);
                need.last = Some((link.peer.key(), link.health.subscribe()));
                *last = Some(link.connection.clone());
                context.events.send(Event::Link(Box::new(link))).await;
            }
            Err(ending @ (Ending::Refusing(_) | Ending::Refused(_))) => {
                context.warnings.warn(format!("cannot link to {}: {ending}", peer.address));
                context.warnings.note_dial(&dial, Some(DialFault::Refused(ending.to_string())));
                let lasted = refused_since.get_or_insert_with(Instant::now).elapsed();
                let pause = (lasted / 4).clamp(AFTER_REFUSAL.0, AFTER_REFUSAL.1);
                not_before = Instant::now() + pause.max(peer.keepalive.get());
            }
            Err(Ending::Lost(_) | Ending::Unneeded) => {}
        }
    }
}

/// The way of an `auto` link to TCP and back.
struct Fallback<'a> {
    peer: &'a PeerConfig,
    /// Whether the link is on TCP, and would rather not be.
    returning: bool,
    /// The keepalives until QUIC is next tried.
    wait: u32,
    /// Whether UDP let a handshake through and no hello, as some firewalls do.
    tcp_first: bool,
    on_quic_since: Option<Instant>,
}

impl<'a> Fallback<'a> {
    fn new(peer: &'a PeerConfig) -> Self {
        Self { peer, returning: false, wait: RETURN_AFTER.0, tcp_first: false, on_quic_since: None }
    }

    /// A link that goes through a proxy has not fallen back, and stays as it is.
    fn linked(&mut self, over_tcp: bool, is_proxied: bool) {
        // Where UDP passes only for a moment, the waits keep growing.
        if self
            .on_quic_since
            .is_some_and(|since| since.elapsed() > RETURN_AFTER.1 * self.peer.keepalive.get())
        {
            self.wait = RETURN_AFTER.0;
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

    async fn return_to_quic(&mut self, reach: &Reach<'_>) -> Connected {
        while self.returning {
            sleep(self.wait * self.peer.keepalive.get()).await;
            self.wait = (2 * self.wait).min(RETURN_AFTER.1);
            if let Some(connected) = reach.quic_once().await {
                return connected;
            }
        }
        pending().await
    }
}

async fn barred_becomes(holds: &mut watch::Receiver<Holds>, dial: &Dial, barred: bool) {
    if holds.wait_for(|holds| holds.bars(dial) == barred).await.is_err() {
        pending().await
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

/// Whether to dial.
struct Need {
    /// The link that was last found at the peer's address, and the health of that connection.
    last: Option<(LinkKey, watch::Receiver<Health>)>,
    linked: watch::Receiver<BTreeSet<LinkKey>>,
}

impl Need {
    async fn becomes(&mut self, wanted: bool) {
        let Some((link, health)) = &mut self.last else {
            return if wanted {
            } else {
                pending().await
            };
        };
        let is_open = health.has_changed().is_ok();
        if is_open && health.wait_for(|health| (*health != Health::Heard) == wanted).await.is_ok() {
            return;
        }
        // The link may be up by the other end's dial, or by another of its addresses.
        if self.linked.wait_for(|linked| linked.contains(link) != wanted).await.is_err() {
            pending().await
        }
    }

    fn is_connected(&self) -> bool {
        self.last.as_ref().is_some_and(|(_, health)| health.has_changed().is_ok())
    }
}
