//! Accepts connections from other sites, over QUIC and TCP, and from remote clients, over QUIC.
//!
//! A connection goes to the event loop only after its hello exchange. The number of connections that have not got that
//! far is bounded.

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
use super::clients::{CLIENTS, NewClient};
use super::events::Event;
use super::hello::{self, greet_client};
use super::quic::Network;
use super::tcp::Tcp;
use super::transport::Connected;
use waypost_core::AuditKind;

/// The most QUIC connections that are not yet authenticated. Further ones are ignored, and their diallers try again.
const MAX_PENDING: usize = 256;

/// The most TCP connections that are not yet authenticated. Each takes a file descriptor.
const MAX_PENDING_TCP: usize = 128;

/// The most of those connections from one IP address.
const MAX_PENDING_TCP_PER_ADDRESS: usize = 16;

/// The time limit for a handshake, even one that is making progress. With a round trip of 5 s, one lost packet costs 15
/// s.
const HANDSHAKE_TIME: Duration = Duration::from_secs(45);

/// Accepts QUIC connections, and passes those from the mesh's sites and clients to the event loop.
pub(super) async fn listen(network: Arc<Network>, context: Arc<Context>) {
    let endpoint = network.listener().await;
    let mut pending = JoinSet::new();
    // Remote clients have their own limit, so that they cannot lock the operator out of the Unix socket.
    let slots = Arc::new(Semaphore::new(CLIENTS));
    while let Some(incoming) = endpoint.accept().await {
        while pending.try_join_next().is_some() {}
        if pending.len() >= MAX_PENDING {
            incoming.ignore();
        } else if pending.len() >= MAX_PENDING / 2 && !incoming.remote_address_validated() {
            // The second half of the limit is reserved for diallers that prove their source address by a QUIC retry.
            let _ = incoming.retry();
        } else {
            pending.spawn(admit(incoming, slots.clone(), context.clone()));
        }
    }
}

async fn admit(incoming: Incoming, slots: Arc<Semaphore>, context: Arc<Context>) {
    let from = incoming.remote_address().ip().to_canonical();
    // Diallers routinely abandon spare attempts, so a failed handshake is not logged.
    let Ok(Ok(connection)) = timeout(HANDSHAKE_TIME, incoming).await else { return };
    let admitted = if tls::is_client(&connection) {
        admit_client(connection, slots, &context).await
    } else {
        admit_site(Connected::Quic(connection), &context).await
    };
    pass_to_event_loop(admitted, from, &context).await;
}

/// Accepts TCP connections, and passes those from the mesh's sites to the event loop.
pub(super) async fn listen_tcp(tcp: Arc<Tcp>, context: Arc<Context>) {
    let listener = tcp.listener().await;
    let mut pending = JoinSet::new();
    let mut counts = BTreeMap::<IpAddr, usize>::new();
    loop {
        let (socket, from) = match listener.accept().await {
            Ok((socket, from)) => (socket, from.ip().to_canonical()),
            Err(error) => {
                context.warnings.warn(format!("cannot accept a link over TCP: {error}; raise `ulimit -n`"));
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
            pending.spawn(admit_tcp(socket, from, tcp.clone(), context.clone()));
        }
    }
}

async fn admit_tcp(socket: TcpStream, from: IpAddr, tcp: Arc<Tcp>, context: Arc<Context>) -> IpAddr {
    if let Ok(Ok(connected)) = timeout(HANDSHAKE_TIME, tcp.accept(socket)).await {
        pass_to_event_loop(admit_site(connected, &context).await, from, &context).await;
    }
    from
}

async fn admit_site(connected: Connected, context: &Context) -> Result<Event, Disconnect> {
    let holds = (&context.identity.member().name, &context.suspensions);
    let link = hello::greet_as_listener(connected, context.identity.keys(), context.epoch, holds).await?;
    Ok(Event::Link(Box::new(link)))
}

async fn pass_to_event_loop(admitted: Result<Event, Disconnect>, from: IpAddr, context: &Context) {
    match admitted {
        Ok(client @ Event::Client(_)) => context.events.send_urgent(client).await,
        Ok(link) => context.events.send(link).await,
        Err(Disconnect::Refusing(why)) => {
            // A refused dialler keeps retrying, so the audit log gets an entry only when the warning is logged.
            if context.warnings.warn_if_new(format!("refused a connection from {from}: {why}")) {
                context.audit.write(AuditKind::Refusal, &from.to_string(), &format!("a connection: {why}"));
            }
        }
        Err(_) => {}
    }
}

async fn admit_client(
    connection: Connection,
    slots: Arc<Semaphore>,
    context: &Context,
) -> Result<Event, Disconnect> {
    let (credentials, send, recv) = greet_client(&connection, context.identity.keys()).await?;
    let Ok(slot) = slots.try_acquire_owned() else {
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
    Ok(Event::Client(NewClient::remote(credentials, send, recv, slot)))
}
