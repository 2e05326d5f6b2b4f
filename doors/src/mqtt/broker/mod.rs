//! The `[mqtt]` door, with which the agent is its site's MQTT broker.
//!
//! A client's publication is sent to the mesh like any other. In the other direction, the door subscribes one queue to
//! what its clients want (`advertising.rs`), and copies each message from there to the sessions that match it
//! (`fan_out.rs`). A session that outlasts its connection has a queue of its own, and rows that are written in the same
//! commits as its messages (`record.rs`). Each client has one task, which serves its connections in turn (`session.rs`).

mod advertising;
mod clients;
mod connection;
mod fan_out;
mod handshake;
mod merging;
mod record;
mod session;
mod subscribers;
mod subscribing;
mod transport;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use waypost_config::MqttConfig;
use waypost_mcl::Error;
use waypost_site::{HostPort, Site};

use self::clients::Broker;
use self::session::Session;
use crate::door::{Context, Door, DoorError, Service, propagate_panic};
use crate::socket::Ports;
use crate::web::tls;

/// The most connections that have not yet sent a valid CONNECT. Further ones wait to be accepted.
const HANDSHAKES: usize = 2048;

/// How long the sessions have to say goodbye, once the door closes.
const LAST_PACKETS: Duration = Duration::from_secs(1);

impl Door for MqttConfig {
    fn name(&self) -> String {
        "the MQTT broker".into()
    }

    fn addresses(&self) -> Vec<&HostPort> {
        self.listeners().map(|(address, _)| address).collect()
    }

    fn source(&self) -> Option<String> {
        Some(Self::queue().to_string())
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

async fn run(table: MqttConfig, site: Site, tls: Option<TlsAcceptor>, context: Context) {
    let Context { client, listeners, closing, health, .. } = context;
    let acceptors = table.listeners().map(|(_, is_tls)| tls.clone().filter(|_| is_tls));
    let ports = Ports::new("mqtt", listeners, acceptors);
    let broker = Arc::new(Broker::new(table, &site, client, health, closing.begun.clone()));
    let mut tasks = JoinSet::new();
    let serving = async {
        while let Err(error) = restore(&broker, &mut tasks).await {
            broker.health.outage(&format!("its sessions cannot be restored: {error}"));
            sleep(Duration::from_secs(1)).await;
        }
        broker.health.clear();
        tokio::select! {
            never = accept(&broker, &ports, &mut tasks) => never,
            never = fan_out::run(&broker) => never,
            never = advertising::sweep(&broker) => never,
            never = broker.watch_tokens() => never,
        }
    };
    closing.begun.run_until_cancelled(serving).await;
    let _ = timeout(LAST_PACKETS, async { while tasks.join_next().await.is_some() {} }).await;
    tasks.shutdown().await;
}

/// Starts a task for each stored session, and deletes the queues of those that have ended.
async fn restore(broker: &Arc<Broker>, tasks: &mut JoinSet<()>) -> Result<(), Error> {
    let records = record::load(&broker.client).await?;
    record::delete_orphans(&broker.client, &records).await?;
    broker.advertised.lock().await.load(&broker.client).await?;
    for (record, unfinished) in records {
        tasks.spawn(Box::new(Session::restore(broker.clone(), record, unfinished)).run());
    }
    Ok(())
}

async fn accept(broker: &Arc<Broker>, ports: &Ports, tasks: &mut JoinSet<()>) -> Infallible {
    let connections = Arc::new(Semaphore::new(broker.table.max_connections.get().into()));
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
    let permit = async |of: &Arc<Semaphore>| of.clone().acquire_owned().await.expect("it is never closed");
    loop {
        let next = async {
            let permits = (permit(&connections).await, permit(&handshakes).await);
            (permits, ports.accept().await)
        };
        tokio::select! {
            Some(ended) = tasks.join_next() => propagate_panic(ended),
            ((place, turn), (socket, tls)) = next => {
                let broker = broker.clone();
                tasks.spawn(async move {
                    let arrival = Box::pin(handshake::greet(&broker, socket, tls, place)).await;
                    drop(turn);
                    if let Some(session) = arrival.and_then(|arrival| Session::welcome(broker, arrival)) {
                        session.run().await;
                    }
                });
            }
        }
    }
}
