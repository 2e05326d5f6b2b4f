//! The client's end: storing each request, and answering with its reply when that comes.

mod call;
mod connection;
mod intake;
pub(super) mod policies;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use waypost_config::{GiopConfig, Period};
use waypost_mcl::{Client, Options, Recipients};

use crate::door::{Context, Service, pass_on_panic};

/// The most connections. Further ones wait to be accepted.
const CONNECTIONS: usize = 1024;

/// The most calls that may wait for their replies, over all connections. Further ones are refused.
const CALLS: usize = 4096;

/// The most large messages in memory, in each direction. Further ones wait.
const LARGE_AT_ONCE: usize = 8;

/// How long a client may stay silent before its first message or within one, or leave a reply unread.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long the connections have to answer their open calls, once the door closes.
const LAST_CALLS: Duration = Duration::from_secs(3);

/// The least time between two complaints in the log, so that no client can flood it.
const BETWEEN_COMPLAINTS: Duration = Duration::from_secs(1);

struct Ingress {
    client: Client,
    to: Recipients,
    type_ids: Vec<String>,
    options: Options,
    wait: Option<Duration>,
    /// What a call raises if the server was lost in the middle of it.
    in_doubt: &'static str,
    max_body: usize,
    calls: Arc<Semaphore>,
    large_requests: Arc<Semaphore>,
    large_replies: Semaphore,
    /// When the last complaint was logged, and how many have been left out since.
    complaints: Mutex<(Option<Instant>, u64)>,
    stop: CancellationToken,
}

pub(super) fn open(table: &GiopConfig, max_body: usize) -> Service {
    let table = table.clone();
    Service::new(async move |mut context: Context| {
        let (port, client, stop) = (context.take_listener(), context.client, context.closing.begun);
        let ingress = Ingress {
            client,
            options: table.options(),
            to: table.to.expect("the config has been checked"),
            type_ids: table.type_ids,
            wait: table.wait.map(Period::get),
            // A client that was forwarded to an address repeats a call after COMM_FAILURE, whatever its completion.
            in_doubt: if table.forwarded_clients == Some(true) { "UNKNOWN" } else { "COMM_FAILURE" },
            max_body,
            calls: Arc::new(Semaphore::new(CALLS)),
            large_requests: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
            large_replies: Semaphore::new(LARGE_AT_ONCE),
            complaints: Mutex::default(),
            stop,
        };
        Arc::new(ingress).listen(port).await;
    })
}

impl Ingress {
    async fn listen(self: Arc<Self>, port: TcpListener) {
        if let Ok(address) = port.local_addr() {
            tracing::info!("CORBA calls to {address} go to {}", self.to);
            if !address.ip().to_canonical().is_loopback() {
                tracing::warn!("anyone who reaches {address} can call {}, with no token or TLS", self.to);
            }
        }
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = self.stop.cancelled() => break,
                Some(ended) = connections.join_next() => pass_on_panic(ended),
                accepted = port.accept(), if connections.len() < CONNECTIONS => match accepted {
                    Ok((socket, _)) => drop(connections.spawn(connection::serve(self.clone(), socket))),
                    // Descriptors have run out, and other connections will end.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
            }
        }
        drop(port);
        let _ = timeout(LAST_CALLS, connections.join_all()).await;
    }

    fn complain(&self, text: impl std::fmt::Display) {
        let (last, left_out) = &mut *self.complaints.lock().expect("nothing panics under the lock");
        if last.is_some_and(|last| last.elapsed() < BETWEEN_COMPLAINTS) {
            *left_out += 1;
            return;
        }
        *last = Some(Instant::now());
        match std::mem::take(left_out) {
            0 => tracing::warn!("the CORBA door to {}: {text}", self.to),
            count => tracing::warn!(
                "the CORBA door to {}: {text} ({count} earlier warnings are left out)",
                self.to
            ),
        }
    }
}
