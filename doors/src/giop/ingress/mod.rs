//! The client's end of the CORBA door: accepts connections, stores each request as a message, and answers when its
//! reply arrives.

mod call;
mod connection;
pub(super) mod policies;
mod reader;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use waypost_config::{GiopConfig, Period};
use waypost_mcl::{Client, Options, Recipients};

use crate::door::{Context, Service, propagate_panic};

/// The most connections. Further connections wait to be accepted.
const CONNECTIONS: usize = 1024;

/// The most calls that may wait for their replies, over all connections. Further calls are refused.
const CALLS: usize = 4096;

/// The most large messages in memory, in each direction. Further messages wait.
const LARGE_AT_ONCE: usize = 8;

/// How long a client may stay silent before its first message or within a message, or leave a reply unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the connections have to answer their open calls, once the door closes.
const LAST_CALLS: Duration = Duration::from_secs(3);

/// The least time between two warnings, so that no client can flood the log.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

struct Ingress {
    client: Client,
    to: Recipients,
    type_ids: Vec<String>,
    options: Options,
    wait: Option<Duration>,
    /// The name of the exception that a call raises if the connection to the server failed during it.
    in_doubt: &'static str,
    max_body: usize,
    calls: Arc<Semaphore>,
    large_requests: Arc<Semaphore>,
    large_replies: Semaphore,
    /// When the last warning was logged, and how many have been suppressed since.
    warnings: Mutex<(Option<Instant>, u64)>,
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
            // A client that was forwarded to this address retries after COMM_FAILURE, whatever the completion status.
            in_doubt: if table.forwarded_clients == Some(true) { "UNKNOWN" } else { "COMM_FAILURE" },
            max_body,
            calls: Arc::new(Semaphore::new(CALLS)),
            large_requests: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
            large_replies: Semaphore::new(LARGE_AT_ONCE),
            warnings: Mutex::default(),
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
                Some(ended) = connections.join_next() => propagate_panic(ended),
                accepted = port.accept(), if connections.len() < CONNECTIONS => match accepted {
                    Ok((socket, _)) => drop(connections.spawn(connection::serve(self.clone(), socket))),
                    // The likely cause is a lack of file descriptors, which passes as other connections close.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
            }
        }
        drop(port);
        let _ = timeout(LAST_CALLS, connections.join_all()).await;
    }

    fn warn(&self, text: impl std::fmt::Display) {
        let (last, suppressed) = &mut *self.warnings.lock().expect("nothing panics under the lock");
        if last.is_some_and(|last| last.elapsed() < WARNING_INTERVAL) {
            *suppressed += 1;
            return;
        }
        *last = Some(Instant::now());
        match std::mem::take(suppressed) {
            0 => tracing::warn!("the CORBA door to {}: {text}", self.to),
            count => tracing::warn!(
                "the CORBA door to {}: {text} ({count} earlier warnings were suppressed)",
                self.to
            ),
        }
    }
}
