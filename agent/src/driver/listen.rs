//! Accepting connections from other sites and from remote clients.

use std::sync::Arc;

use quinn::{Connection, Endpoint, Incoming};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Duration, timeout};
use waypost_mcl::quic::{Ending, Parting, tls};

use super::Context;
use super::clients::{CLIENTS, Caller};
use super::events::Event;
use super::hello::{greet, greet_client};

/// The most connections that have not yet said who they are. Further ones are ignored, and dial again.
const STRANGERS: usize = 256;

/// How long the QUIC handshake may take, however steadily it trickles.
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);

/// Accepts connections for ever, and hands those of members and their clients to the core.
pub(super) async fn listen(endpoint: Endpoint, context: Arc<Context>) {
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
        let link = greet(connection, context.identity.keys(), context.epoch, None).await;
        link.map(|link| Event::Link(Box::new(link)))
    };
    match admitted {
        Ok(event) => context.events.send(event).await,
        Err(Ending::Refusing(why)) => {
            context.warnings.warn(format!("refused a connection from {from}: {why}"))
        }
        Err(_) => {}
    }
}

async fn admit_client(
    connection: Connection,
    places: Arc<Semaphore>,
    context: &Context,
) -> Result<Event, Ending> {
    let (name, send, recv) = greet_client(&connection, context.identity.keys()).await?;
    let Ok(place) = places.try_acquire_owned() else {
        connection.close(Parting::Crowded.code(), b"");
        return Err(Ending::Refusing(format!("{CLIENTS} remote clients are connected, which is the limit")));
    };
    tracing::info!(
        "client \"{name}\" has connected from {}",
        connection.remote_address().ip().to_canonical()
    );
    Ok(Event::Client(Caller::remote(&name, send, recv, place)))
}
