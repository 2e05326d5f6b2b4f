//! Accepting connections from other sites.

use std::sync::Arc;

use quinn::{Endpoint, Incoming};
use tokio::task::JoinSet;
use tokio::time::{Duration, timeout};

use super::Context;
use super::events::Event;
use super::hello::greet;
use super::parting::Ending;

/// The most connections that have not yet said who they are. Further ones are ignored, and dial again.
const STRANGERS: usize = 256;

/// How long the QUIC handshake may take, however steadily it trickles.
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);

/// Accepts connections for ever, and hands those of members to the core.
pub(super) async fn listen(endpoint: Endpoint, context: Arc<Context>) {
    let mut strangers = JoinSet::new();
    while let Some(incoming) = endpoint.accept().await {
        while strangers.try_join_next().is_some() {}
        if strangers.len() >= STRANGERS {
            incoming.ignore();
        } else if strangers.len() >= STRANGERS / 2 && !incoming.remote_address_validated() {
            // The other half of the places is for those who prove that their address is their own.
            let _ = incoming.retry();
        } else {
            strangers.spawn(admit(incoming, context.clone()));
        }
    }
}

async fn admit(incoming: Incoming, context: Arc<Context>) {
    let from = incoming.remote_address().ip().to_canonical();
    // Diallers give up spare attempts all the time, so one that ends early is not worth a word.
    let Ok(Ok(connection)) = timeout(HANDSHAKE_TIME, incoming).await else { return };
    match greet(connection, &context.identity, context.epoch, None).await {
        Ok(link) => context.events.send(Event::Link(Box::new(link))).await,
        Err(Ending::Refusing(why)) => {
            context.warnings.warn(format!("refused a connection from {from}: {why}"))
        }
        Err(_) => {}
    }
}
