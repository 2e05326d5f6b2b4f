//! The driver does all I/O for the core: tokio for timers and clients, quinn or TCP for links, and redb for the disk.
//! It makes no protocol decisions. The `waypost agent` command runs it through [`Agent`].
//!
//! One loop owns the core (`event_loop`). Each connection has a task, which sends that loop what it reads (`events`)
//! and writes out what the loop has queued for it (`write_buffer`). Everything runs on the caller's thread, except work
//! that may block on the disk: commits, backups and checks of the site's folder. When the store fails, `supervisor`
//! starts a new core from what is on disk.

mod clients;
mod clock;
mod congestion;
mod connector;
mod control;
mod demand;
mod dial;
mod disk_space;
mod event_loop;
mod events;
mod hello;
mod host;
mod keepalive;
mod link;
mod listen;
mod liveness;
mod local_sockets;
mod memory_site;
mod path_estimator;
mod ports;
mod quic;
mod redial;
mod sockets;
mod stall;
mod standby;
pub(crate) mod store;
mod supervisor;
mod tasks;
mod tcp;
mod transport;
mod warnings;
mod worker_thread;
mod write_buffer;

use std::cell::Cell;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
#[doc(hidden)]
pub use waypost_mcl::quic::Disconnect;
use waypost_mcl::socket::SOCKET_FILE;
use waypost_routing::Epoch;

use self::clients::ClientSocket;
pub use self::control::{Control, ReloadRequest};
use self::demand::Demand;
use self::event_loop::EventLoop;
use self::events::Events;
use self::local_sockets::LocalSockets;
use self::ports::Ports;
use self::stall::StallWatch;
pub use self::stall::ask_about_disk;
pub use self::store::DiskActivity;
#[cfg(feature = "fuzzing")]
pub use self::store::fuzzing;
use self::supervisor::Supervisor;
use self::tcp::Tcp;
use self::warnings::Warnings;
// These are exported for tests and benchmarks that act as a peer.
#[doc(hidden)]
pub use self::{
    hello::{Greeted, greet},
    memory_site::MemorySite,
    quic::{Dialling, Network},
    transport::Connected,
};
use waypost_core::{StoreError, Suspensions};
use waypost_site::{Identity, Site, SiteError, Troubles};

/// How long a stopping agent waits for its last packets to leave.
const LAST_PACKETS: Duration = Duration::from_millis(100);

/// Why an agent cannot start or continue. Each message includes its cause.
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
        "the site's folder {0:?} has been removed or moved, so a restart would not find the accepted messages; \
         if it has moved, start the agent in its new place"
    )]
    FolderGone(PathBuf),
}

/// The state that the dialling and listening tasks share. Each new core gets a new one.
struct Context {
    identity: Arc<Identity>,
    epoch: Epoch,
    events: Events,
    demand: Demand,
    suspensions: watch::Receiver<Suspensions>,
    warnings: Warnings,
}

/// An agent that has locked its folder and opened its store, but is not yet serving links or clients.
pub struct Agent<'a> {
    site: &'a Site,
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    event_loop: EventLoop,
    socket: ClientSocket,
    /// Kept only so that they are dropped when the agent ends.
    resources: (LocalSockets, StallWatch, JoinSet<()>),
    /// Declared last so that it is dropped last: it holds the folder's lock.
    supervisor: Supervisor<'a>,
}

impl<'a> Agent<'a> {
    /// Locks the folder of `site`, binds its sockets and opens its store.
    ///
    /// If the store fails in a way that may pass, such as a full disk, this sets `has_failed` and keeps trying.
    /// Findings that are reported to `troubles` appear in the site's checkup.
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
            if !ports.bind().await {
                retries.spawn(ports.keep_trying());
            }
        }
        let mut supervisor = Supervisor::new(site, lock, controlled, has_failed);
        let (sockets, questions) = LocalSockets::open(site.dir())?;
        let watch = StallWatch::start(questions, supervisor.disk().clone());
        let watch = watch.map_err(SiteError::io("watch the disk of", site.dir()))?;
        let event_loop = supervisor.start().await.map_err(|error| supervisor.fatal(error))?;
        // The default `max_bytes` depends on the free space, which may have been zero when it was first measured.
        if has_failed.get() {
            control.apply(site)?;
        }
        let socket = ClientSocket::new(sockets.listen(SOCKET_FILE)?)
            .map_err(SiteError::io("listen in", site.dir()))?;
        Ok((
            Self { site, network, tcp, event_loop, socket, resources: (sockets, watch, retries), supervisor },
            control,
        ))
    }

    /// A handle that tells whether the agent's disk has stalled.
    pub fn disk(&self) -> DiskActivity {
        self.supervisor.disk().clone()
    }

    /// Runs until `stop` completes.
    ///
    /// When the disk fails, the agent closes every connection and restarts from the store, as it would after a crash. A
    /// damaged store is salvaged first.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), AgentError> {
        let Self { mut supervisor, site, network, tcp, socket, resources: _resources, mut event_loop } = self;
        let mut stop = pin!(stop);
        match network.address() {
            Some(address) => tracing::info!("site \"{}\" is ready, listening on {address}", site.name()),
            None => tracing::info!("site \"{}\" is ready, and does not listen", site.name()),
        }

        let ended = loop {
            let tasks = start_connecting(&network, &tcp, &socket, site, &event_loop);
            let ran = event_loop.run(stop.as_mut()).await;
            drop(tasks);
            let Err(failure) = ran else { break event_loop.stop().await };
            drop(event_loop);
            event_loop = tokio::select! {
                biased;
                () = stop.as_mut() => break Ok(()),
                restarted = supervisor.restart(failure) => match restarted {
                    Ok(event_loop) => event_loop,
                    Err(error) => break Err(error),
                },
            };
        };
        let _ = timeout(LAST_PACKETS, network.close()).await;
        ended
            .map_err(|error| supervisor.fatal(error))
            .inspect(|()| tracing::info!("site \"{}\" has stopped", site.name()))
    }
}

/// Starts the tasks that make new connections. They end when the set is dropped.
fn start_connecting(
    network: &Arc<Network>,
    tcp: &Arc<Tcp>,
    socket: &ClientSocket,
    site: &Site,
    event_loop: &EventLoop,
) -> JoinSet<()> {
    let (context, mut tasks) = (event_loop.context(), JoinSet::new());
    let admission = Arc::new(listen::Admission::new(context.clone(), site.audit().clone()));
    tasks.spawn(socket.accept(context.events.clone(), context.warnings.clone()));
    tasks.spawn(listen::listen(network.clone(), admission.clone()));
    tasks.spawn(listen::listen_tcp(tcp.clone(), admission));
    tasks.spawn(dial::dial_all(event_loop.setup(), network.clone(), tcp.clone(), context.clone()));
    tasks
}
