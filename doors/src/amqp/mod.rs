//! The `[amqp]` door, with which the agent is an AMQP 1.0 broker for JMS programs and other clients.
//!
//! `encoding.rs`, `frames.rs` and `session.rs` are the protocol, and `message/` converts messages. None of them does I/O.
//! Each connection has one task (`connection.rs`). It turns links into sends and consumers of the agent (`attaching.rs`),
//! and answers a transfer only after the commit that stores it (`committing.rs`).

mod address;
mod attaching;
mod broker;
mod committing;
mod connection;
mod consumer;
mod encoding;
mod frames;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod handshake;
mod message;
mod requests;
mod session;
mod subscriptions;
mod transactions;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use waypost_config::AmqpConfig;
use waypost_site::{HostPort, Site};

use self::broker::Broker;
use crate::door::{Context, Door, DoorError, Service, propagate_panic};
use crate::socket::Ports;
use crate::web::tls;

/// How long the connections have to say goodbye, once the door closes.
const LAST_FRAMES: Duration = Duration::from_secs(1);

impl Door for AmqpConfig {
    fn name(&self) -> String {
        "the AMQP broker".into()
    }

    fn addresses(&self) -> Vec<&HostPort> {
        self.listeners().map(|(address, _)| address).collect()
    }

    fn source(&self) -> Option<String> {
        Some(Self::QUEUES.into())
    }

    fn files(&self) -> Vec<PathBuf> {
        self.certificate_file.iter().chain(&self.key_file).cloned().collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let tls = tls::site_acceptor(site, self.certificate_file.as_deref(), self.key_file.as_deref())?;
        let (table, site) = (self.clone(), site.clone());
        Ok(Service::new(async move |context: Context| run(table, site, tls, context).await))
    }
}

async fn run(table: AmqpConfig, site: Site, tls: Option<TlsAcceptor>, context: Context) {
    let Context { client, listeners, closing, .. } = context;
    let ports =
        Ports::new("amqp", listeners, table.listeners().map(|(_, is_tls)| tls.clone().filter(|_| is_tls)));
    let (broker, mut tasks) =
        (Arc::new(Broker::new(table, site, client, closing.begun.clone())), JoinSet::new());
    let serving = async {
        broker.requests.restore(&broker.client).await;
        tokio::select! {
            never = accept(&broker, &ports, &mut tasks) => never,
            never = broker.requests.fail_overdue(&broker.client) => never,
            never = broker.watch_tokens() => never,
        }
    };
    closing.begun.run_until_cancelled(serving).await;
    let _ = timeout(LAST_FRAMES, async { while tasks.join_next().await.is_some() {} }).await;
    tasks.shutdown().await;
}

async fn accept(broker: &Arc<Broker>, ports: &Ports, tasks: &mut JoinSet<()>) -> Infallible {
    let places = Arc::new(Semaphore::new(broker.table.max_connections.get().into()));
    loop {
        let next = async { (places.clone().acquire_owned().await, ports.accept().await) };
        tokio::select! {
            Some(ended) = tasks.join_next() => propagate_panic(ended),
            (place, (socket, tls)) = next => {
                let broker = broker.clone();
                tasks.spawn(async move {
                    if let Some((socket, peer)) = handshake::greet(&broker, socket, tls).await {
                        connection::serve(&broker, socket, peer, place).await;
                    }
                });
            }
        }
    }
}
