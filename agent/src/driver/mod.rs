//! The core's connection to the world: tokio for time and clients, quinn or TCP for links, redb for the disk.
//!
//! Everything runs on the caller's thread except what may wait for the disk: commits, backups and looks at the site's
//! folder. Each connection has a task, which hands what it reads to the one loop that owns the core (`pump`) and writes
//! what that loop leaves in its `outlet`.

mod carrier;
mod chores;
mod clients;
mod clock;
mod congestion;
mod control;
mod dial;
mod events;
mod gauge;
mod hello;
mod link;
mod listen;
mod local_sockets;
mod outlet;
mod ports;
mod probe;
mod pulse;
mod pump;
mod quic;
mod reach;
mod revival;
mod sockets;
mod space;
mod stall;
pub(crate) mod store;
mod surroundings;
mod tcp;
mod warnings;

use std::cell::Cell;
use std::collections::BTreeSet;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
#[doc(hidden)]
pub use waypost_mcl::quic::Ending;
use waypost_mcl::socket::SOCKET_FILE;
use waypost_routing::Epoch;

use self::clients::ClientSocket;
use self::control::Setup;
pub use self::control::{Control, ReloadRequest};
use self::events::Events;
use self::local_sockets::LocalSockets;
use self::ports::Ports;
use self::pump::Pump;
use self::revival::Revival;
use self::stall::StallWatch;
pub use self::stall::ask_about_disk;
pub use self::store::DiskActivity;
#[cfg(feature = "fuzzing")]
pub use self::store::fuzzing;
use self::tcp::Tcp;
use self::warnings::Warnings;
// For tests that play a peer.
#[doc(hidden)]
pub use self::{
    carrier::Connected,
    hello::{Greeted, greet},
    quic::{Dialling, Network},
};
use crate::core::{Holds, LinkKey, StoreError};
use waypost_site::{AuditLog, Identity, Site, SiteError, Troubles};

/// How long a stopping agent waits for its last packets to leave.
const LAST_PACKETS: Duration = Duration::from_millis(100);

/// Why an agent cannot start, or cannot go on. Each text holds its cause in full.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// Something is wrong with the site's folder.
    #[error(transparent)]
    Site(#[from] SiteError),

    /// The store at this path cannot be used.
    #[error("{0:?}: {1}")]
    Store(PathBuf, StoreError),
    /// The site's folder was removed or moved while the agent ran.
    #[error(
        "the site's folder {0:?} has been removed or moved, so a restart would not find what is accepted; if it has \
         moved, start the agent in its new place"
    )]
    FolderGone(PathBuf),
}

/// What the tasks of one life of the core share.
struct Context {
    identity: Arc<Identity>,
    epoch: Epoch,
    events: Events,
    linked: watch::Receiver<BTreeSet<LinkKey>>,
    holds: watch::Receiver<Holds>,
    setup: watch::Receiver<Arc<Setup>>,
    warnings: Warnings,
    audit: AuditLog,
}

/// A site's agent that has its folder and its store, and has answered nobody yet.
pub struct Agent<'a> {
    site: &'a Site,
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    pump: Pump,
    socket: ClientSocket,
    /// Held to be dropped when the agent ends.
    held: (LocalSockets, StallWatch, JoinSet<()>),
    /// Declared last: it holds the folder's lock.
    revival: Revival<'a>,
}

impl<'a> Agent<'a> {
    /// Takes all that the agent of `site` needs. It keeps trying a store that may come right, and then sets
    /// `has_failed`. The site's checkup includes whatever is reported to `troubles`.
    pub async fn open(
        site: &'a Site,
        troubles: &Troubles,
        has_failed: &'a Cell<bool>,
    ) -> Result<(Self, Control), AgentError> {
        let lock = site.lock().await?;
        let (control, controlled) = Control::new(site, troubles.clone())?;
        let keys = site.identity().keys();
        let (network, tcp, mut retries) =
            (Arc::new(Network::new(keys)), Arc::new(Tcp::new(keys)), JoinSet::new());
        if let Some(address) = site.config().listen.clone() {
            let ports =
                Ports { address, network: network.clone(), tcp: tcp.clone(), trouble: troubles.place() };
            if !ports.take().await {
                retries.spawn(ports.keep_trying());
            }
        }
        let mut revival = Revival::new(site, lock, controlled, has_failed);
        let (sockets, questions) = LocalSockets::open(site.dir())?;
        let watch = StallWatch::start(questions, revival.disk().clone());
        let watch = watch.map_err(SiteError::io("watch the disk of", site.dir()))?;
        let pump = revival.start().await.map_err(|error| revival.fatal(error))?;
        // The default room follows from the free space, of which a start that had to wait may have found none.
        if has_failed.get() {
            control.apply(site)?;
        }
        let socket = ClientSocket::new(sockets.listen(SOCKET_FILE)?)
            .map_err(SiteError::io("listen in", site.dir()))?;
        Ok((Self { site, network, tcp, pump, socket, held: (sockets, watch, retries), revival }, control))
    }

    /// What the agent is asking of its disk.
    pub fn disk(&self) -> DiskActivity {
        self.revival.disk().clone()
    }

    /// Runs until `stop` completes.
    ///
    /// When the disk fails, the agent closes every connection and starts again from what the store holds, as
    /// after a crash. If that is damaged, it first salvages what it can.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), AgentError> {
        let Self { mut revival, site, network, tcp, socket, held: _held, mut pump } = self;
        let mut stop = pin!(stop);
        match network.address() {
            Some(address) => tracing::info!("site \"{}\" is ready, listening on {address}", site.name()),
            None => tracing::info!("site \"{}\" is ready, and does not listen", site.name()),
        }

        let ended = loop {
            let tasks = start_connecting(&network, &tcp, &socket, pump.context());
            let ran = pump.run(stop.as_mut()).await;
            drop(tasks);
            let Err(failure) = ran else { break pump.stop().await };
            drop(pump);
            pump = tokio::select! {
                biased;
                () = stop.as_mut() => break Ok(()),
                revived = revival.after(failure) => match revived {
                    Ok(pump) => pump,
                    Err(error) => break Err(error),
                },
            };
        };
        let _ = timeout(LAST_PACKETS, network.close()).await;
        ended
            .map_err(|error| revival.fatal(error))
            .inspect(|()| tracing::info!("site \"{}\" has stopped", site.name()))
    }
}

/// Starts the tasks that make new connections. They end when the set is dropped.
fn start_connecting(
    network: &Arc<Network>,
    tcp: &Arc<Tcp>,
    socket: &ClientSocket,
    context: &Arc<Context>,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(socket.accept(context.events.clone(), context.warnings.clone()));
    tasks.spawn(listen::listen(network.clone(), context.clone()));
    tasks.spawn(listen::listen_tcp(tcp.clone(), context.clone()));
    tasks.spawn(dial::dial_all(network.clone(), tcp.clone(), context.clone()));
    tasks
}
