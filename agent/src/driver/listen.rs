//! Accepting connections from other sites and from remote clients.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use quinn::{Connection, Incoming};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Duration, sleep, timeout};
use waypost_mcl::quic::{Ending, Parting, tls};

use super::Context;
use super::carrier::Connected;
use super::clients::{CLIENTS, Caller};
use super::events::Event;
use super::hello::{self, greet_client};
use super::quic::Network;
use super::tcp::Tcp;
use crate::core::AuditKind;

/// The most connections that have not yet said who they are. Further ones are ignored, and dial again.
const STRANGERS: usize = 256;

/// The same over TCP, where each takes a file descriptor, and the most of them from one address.
const TCP_STRANGERS: (usize, usize) = (128, 16);

/// How long a handshake may take, however steadily it trickles. With a round trip of 5 s, one lost packet
/// costs 15.
const HANDSHAKE_TIME: Duration = Duration::from_secs(45);

/// Accepts connections for ever, and hands those of members and their clients to the core.
pub(super) async fn listen(network: Arc<Network>, context: Arc<Context>) {
    let endpoint = network.listener().await;
    let mut strangers = JoinSet::new();
    // Apart from the socket's, so that remote clients cannot keep the operator out.
    let places = Arc::new(Semaphore::new(CLIENTS));
    while let Some(incoming) = endpoint.accept().await {
        while strangers.try_join_next().is_some() {}
        if strangers.len() >= STRANGERS {
            incoming.ignore();
        } else if strangers.len() >= STRANGERS / 2 && !incoming.remote_address_validated() {
            // The other half of the places is for those who prove that their address is their own.
            let _ = incoming.retry();
        } else {
            strangers.spawn(admit(incoming, places.clone(), context.clone()));
        }
    }
}

async fn admit(incoming: Incoming, places: Arc<Semaphore>, context: Arc<Context>) {
    let from = incoming.remote_address().ip().to_canonical();
    // Diallers give up spare attempts all the time, so one that ends early is not worth a word.
    let Ok(Ok(connection)) = timeout(HANDSHAKE_TIME, incoming).await else { return };
    let admitted = if tls::is_client(&connection) {
        admit_client(connection, places, &context).await
    } else {
        admit_site(Connected::Quic(connection), &context).await
    };
    hand_over(admitted, from, &context).await;
}

/// Accepts sites over TCP for ever.
pub(super) async fn listen_tcp(tcp: Arc<Tcp>, context: Arc<Context>) {
    let listener = tcp.listener().await;
    let mut strangers = JoinSet::new();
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
        while let Some(known) = strangers.try_join_next() {
            counts.entry(known.expect("admitting does not panic")).and_modify(|count| *count -= 1);
        }
        counts.retain(|_, count| *count > 0);
        if strangers.len() < TCP_STRANGERS.0 && counts.get(&from).is_none_or(|&count| count < TCP_STRANGERS.1)
        {
            *counts.entry(from).or_default() += 1;
            strangers.spawn(admit_tcp(socket, from, tcp.clone(), context.clone()));
        }
    }
}

async fn admit_tcp(socket: TcpStream, from: IpAddr, tcp: Arc<Tcp>, context: Arc<Context>) -> IpAddr {
    if let Ok(Ok(connected)) = timeout(HANDSHAKE_TIME, tcp.accept(socket)).await {
        hand_over(admit_site(connected, &context).await, from, &context).await;
    }
    from
}

async fn admit_site(connected: Connected, context: &Context) -> Result<Event, Ending> {
    let holds = (&context.identity.member().name, &context.holds);
    let link = hello::admit(connected, context.identity.keys(), context.epoch, holds).await?;
    Ok(Event::Link(Box::new(link)))
}

async fn hand_over(admitted: Result<Event, Ending>, from: IpAddr, context: &Context) {
    match admitted {
        Ok(client @ Event::Client(_)) => context.events.send_urgent(client).await,
        Ok(link) => context.events.send(link).await,
        Err(Ending::Refusing(why)) => {
            // One that is refused tries again and again, and is recorded as seldom as it is logged.
            if context.warnings.warn_anew(format!("refused a connection from {from}: {why}")) {
                context.audit.write(AuditKind::Refusal, &from.to_string(), &format!("a connection: {why}"));
            }
        }
        Err(_) => {}
    }
}

async fn admit_client(
    connection: Connection,
    places: Arc<Semaphore>,
    context: &Context,
) -> Result<Event, Ending> {
    let (visitor, send, recv) = greet_client(&connection, context.identity.keys()).await?;
    let Ok(place) = places.try_acquire_owned() else {
        connection.close(Parting::Crowded.code(), b"");
        return Err(Ending::Refusing(format!("{CLIENTS} remote clients are connected, which is the limit")));
    };
    let name = &visitor.1.holder.name;
    tracing::info!(
        "client \"{name}\" has connected from {}",
        connection.remote_address().ip().to_canonical()
    );
    Ok(Event::Client(Caller::remote(visitor, send, recv, place)))
}
