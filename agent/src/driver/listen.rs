//! Accepts connections from other sites, over QUIC and TCP, and from remote clients, over QUIC.
//!
//! A connection goes to the event loop only after its hello exchange. The number of connections that have not got that
//! far is bounded. A connection whose link is paused here is parked instead.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use quinn::{Connection, Incoming};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Duration, sleep, timeout};
use waypost_mcl::quic::{CloseCode, Disconnect, tls};

use super::Context;
use super::clients::CLIENTS;
use super::events::Event;
use super::events::NewClient;
use super::hello::{self, Verdict, greet_client};
use super::keepalive::{Crowd, Role};
use super::parking::{self, MAX_PARKED};
use super::ports::Port;
use super::transport::Connected;
use waypost_core::{AuditKind, CloseReason, Peer};
use waypost_site::AuditLog;

/// The most QUIC connections that are not yet authenticated. Further ones are ignored, and their diallers try again.
/// A connection takes three round trips to leave this count, so the limit also bounds how fast distant sites can link.
const MAX_PENDING: usize = 1024;

/// Beyond this many of those connections, a dialler must first prove its source address by a QUIC retry.
const MAX_UNPROVEN: usize = 128;

/// The most TCP connections that are not yet authenticated. Each takes a file descriptor.
const MAX_PENDING_TCP: usize = 128;

/// The most of those connections from one IP address.
const MAX_PENDING_TCP_PER_ADDRESS: usize = 16;

/// The time limit for a handshake, even one that is making progress. With a round trip of 5 s, one lost packet costs 15
/// s.
const HANDSHAKE_TIME: Duration = Duration::from_secs(45);

/// The state that the two listening tasks share.
pub(super) struct Admission {
    context: Arc<Context>,
    audit: AuditLog,
    /// Remote clients have their own limit, so that they cannot lock the operator out of the Unix socket.
    client_slots: Arc<Semaphore>,
    parking_slots: Arc<Semaphore>,
    leaves: Crowd,
    /// The links of sites that relay are counted apart, so that a hub's few trunks keep their quick keep-alives.
    relays: Crowd,
}

impl Admission {
    pub(super) fn new(context: Arc<Context>, audit: AuditLog) -> Self {
        let [client_slots, parking_slots] =
            [CLIENTS, MAX_PARKED].map(|slots| Arc::new(Semaphore::new(slots)));
        Self {
            context,
            audit,
            client_slots,
            parking_slots,
            leaves: Crowd::default(),
            relays: Crowd::default(),
        }
    }
}

/// Accepts QUIC connections, and passes those from the mesh's sites and clients to the event loop.
pub(super) async fn listen(port: Arc<Port>, admission: Arc<Admission>) {
    let endpoint = port.network.listener().await;
    let mut pending = JoinSet::new();
    while let Some(incoming) = endpoint.accept().await {
        while pending.try_join_next().is_some() {}
        if pending.len() >= MAX_PENDING {
            incoming.ignore();
        } else if pending.len() >= MAX_UNPROVEN && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else {
            pending.spawn(admit(incoming, admission.clone()));
        }
    }
}

async fn admit(incoming: Incoming, admission: Arc<Admission>) {
    let from = incoming.remote_address().ip().to_canonical();
    // Diallers routinely abandon spare attempts, so a failed handshake is not logged.
    let Ok(Ok(connection)) = timeout(HANDSHAKE_TIME, incoming).await else { return };
    let admitted = if tls::is_client(&connection) {
        admit_client(connection, &admission).await
    } else {
        admit_site(Connected::Quic(connection), from, &admission).await
    };
    note_failure(admitted, from, &admission);
}

/// Accepts TCP connections, and passes those from the mesh's sites to the event loop.
pub(super) async fn listen_tcp(port: Arc<Port>, admission: Arc<Admission>) {
    let listener = port.tcp.listener().await;
    let mut pending = JoinSet::new();
    let mut counts = BTreeMap::<IpAddr, usize>::new();
    loop {
        let (socket, from) = match listener.accept().await {
            Ok((socket, from)) => (socket, from.ip().to_canonical()),
            Err(error) => {
                admission
                    .context
                    .warnings
                    .warn(format!("cannot accept a link over TCP: {error}; raise `ulimit -n`"));
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while let Some(finished) = pending.try_join_next() {
            counts.entry(finished.expect("a handshake task does not panic")).and_modify(|count| *count -= 1);
        }
        counts.retain(|_, count| *count > 0);
        let from_same_address = counts.get(&from).copied().unwrap_or(0);
        if pending.len() < MAX_PENDING_TCP && from_same_address < MAX_PENDING_TCP_PER_ADDRESS {
            *counts.entry(from).or_default() += 1;
            pending.spawn(admit_tcp(socket, from, port.clone(), admission.clone()));
        }
    }
}

async fn admit_tcp(socket: TcpStream, from: IpAddr, port: Arc<Port>, admission: Arc<Admission>) -> IpAddr {
    if let Ok(Ok(connected)) = timeout(HANDSHAKE_TIME, port.tcp.accept(socket)).await {
        note_failure(admit_site(connected, from, &admission).await, from, &admission);
    }
    from
}

/// Greets a site. A link that this site has suspended is refused or parked before it ever comes up.
async fn admit_site(connected: Connected, from: IpAddr, admission: &Admission) -> Result<(), Disconnect> {
    let (context, mut parked) = (&admission.context, None);
    let judge = |peer: &Peer, can_wait: bool| {
        let refusal = context.suspensions.borrow().refusal(&context.identity.member().name, peer);
        let Some(reason) = refusal else { return Verdict::Link };
        if can_wait
            && matches!(reason, CloseReason::Paused(_))
            && let Ok(slot) = admission.parking_slots.clone().try_acquire_owned()
        {
            parked = Some((slot, reason.to_string()));
            return Verdict::Park(reason.to_string());
        }
        Verdict::Refuse(reason.to_string())
    };
    let mut link = hello::greet_as_listener(connected, context, judge).await?;
    if let Some((slot, reason)) = parked {
        note_refusal(&reason, from, admission);
        tokio::spawn(parking::keep(link, slot, context.clone()));
        return Ok(());
    }
    if let (Role::Listener(place), Some(_)) = (&mut link.keepalive.role, &link.extension) {
        *place = Some(if link.peer.member.is_leaf() { &admission.leaves } else { &admission.relays }.join());
    }
    context.events.send(Event::Link(Box::new(link))).await;
    Ok(())
}

fn note_failure(admitted: Result<(), Disconnect>, from: IpAddr, admission: &Admission) {
    if let Err(Disconnect::Refusing(why)) = admitted {
        note_refusal(&why, from, admission);
    }
}

fn note_refusal(why: &str, from: IpAddr, Admission { context, audit, .. }: &Admission) {
    // A refused dialler keeps retrying, so the audit log gets an entry only when the warning is logged.
    if context.warnings.warn_if_new(format!("refused a connection from {from}: {why}")) {
        audit.write(AuditKind::Refusal, &from.to_string(), &format!("a connection: {why}"));
    }
}

async fn admit_client(connection: Connection, admission: &Admission) -> Result<(), Disconnect> {
    let context = &admission.context;
    let (credentials, send, recv) = greet_client(&connection, context.identity.keys()).await?;
    let Ok(slot) = admission.client_slots.clone().try_acquire_owned() else {
        connection.close(CloseCode::TooManyClients.code(), b"");
        return Err(Disconnect::Refusing(format!(
            "{CLIENTS} remote clients are connected, which is the limit"
        )));
    };
    let name = &credentials.1.holder.name;
    tracing::info!(
        "client \"{name}\" has connected from {}",
        connection.remote_address().ip().to_canonical()
    );
    context.events.send_urgent(Event::Client(NewClient::remote(credentials, send, recv, slot))).await;
    Ok(())
}
