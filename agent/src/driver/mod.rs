//! The driver does all I/O for the core: tokio for timers and clients, quinn or TCP for links, and redb for the disk.
//! It makes no protocol decisions. The `waypost agent` command runs it through [`Agent`].
//!
//! One loop owns the core (`event_loop`). Each connection has a task, which sends that loop what it reads (`events`)
//! and writes out what the loop has queued for it (`write_buffer`). Everything runs on the caller's thread, except work
//! that may block on the disk: commits, backups and checks of the site's folder. When the store fails, `supervisor`
//! starts a new core from what is on disk. With a store in PostgreSQL, `failover` first waits for this machine's turn, and
//! `standby` answers clients meanwhile.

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
mod failover;
mod hello;
mod host;
mod keepalive;
mod link;
mod listen;
mod liveness;
mod local_sockets;
mod memory_site;
mod parking;
mod path_estimator;
mod period;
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
use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
#[doc(hidden)]
pub use waypost_mcl::quic::Disconnect;
use waypost_mcl::socket::SOCKET_FILE;
use waypost_routing::Epoch;

use self::clients::ClientSocket;
use self::control::ControlReceiver;
pub use self::control::{Control, ControlEvent, ReloadRequest};
use self::demand::Demand;
use self::event_loop::EventLoop;
use self::events::Events;
use self::failover::{Failover, Standing};
use self::local_sockets::LocalSockets;
pub use self::period::ActivePeriod;
use self::period::Periods;
use self::stall::StallWatch;
pub use self::stall::ask_about_disk;
use self::standby::Standby;
pub use self::store::DiskActivity;
#[cfg(feature = "fuzzing")]
pub use self::store::fuzzing;
pub use self::store::postgres::{PostgresError, move_to_disk, move_to_postgres, prepare_move_to_postgres};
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

/// How long the ports and doors stay open while the store's database is away. After that, another machine may well be active.
const SHORT_OUTAGE: Duration = Duration::from_secs(5);

/// How long a machine keeps a store that it has claimed while its earlier doors are still closing. Another machine may then
/// have it.
const DOORS_CLOSING: Duration = Duration::from_secs(1);

/// Why an agent cannot start or continue. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// Something is wrong with the site's folder.
    #[error(transparent)]
    Site(#[from] SiteError),
    /// The store at this path cannot be used.
    #[error("{0:?}: {1}")]
    Store(PathBuf, StoreError),
    /// The store in the database with this URL cannot be used.
    #[error("cannot use the store in {0}: {1}")]
    Postgres(String, PostgresError),
    /// The config names a database, but the folder has this store.
    #[error(
        "waypost.toml has [store], but the site's messages are in {0:?}; move them with `waypost store to-postgres`, \
         or delete that file if the database has the site's messages"
    )]
    StoreInFolder(PathBuf),
    /// The config names no database, but the folder shows that the store is in one.
    #[error(
        "the site's messages are in PostgreSQL, but waypost.toml has no [store]; put that table back, and run \
         `waypost store to-disk` if you want them in the folder"
    )]
    StoreInPostgres,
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
    /// The endpoints from which the site dials.
    network: Arc<Network>,
    tcp: Arc<Tcp>,
    /// The first core. A standby has none.
    event_loop: Option<EventLoop>,
    /// This is set if the site's store is in PostgreSQL.
    failover: Option<Failover>,
    periods: Periods,
    controlled: ControlReceiver,
    socket: ClientSocket,
    /// Kept only so that they are dropped when the agent ends.
    _resources: (LocalSockets, StallWatch),
    /// Declared last so that it is dropped last: it holds the folder's lock.
    supervisor: Supervisor<'a>,
}

impl<'a> Agent<'a> {
    /// Locks the folder of `site`, opens its store and binds its sockets.
    ///
    /// If the store fails in a way that may pass, such as a full disk, this sets `has_failed` and keeps trying. If the
    /// store is in PostgreSQL and cannot be claimed at once, the agent opens as a standby. Findings that are reported to
    /// `troubles` appear in the site's checkup.
    pub async fn open(
        site: &'a Site,
        troubles: &Troubles,
        has_failed: &'a Cell<bool>,
    ) -> Result<(Self, Control), AgentError> {
        let (lock, (mut periods, begun)) = (site.lock().await?, Periods::new(site));
        let (control, controlled) = Control::new(site, troubles.clone(), begun)?;
        let mut supervisor = Supervisor::new(site, lock, controlled.clone(), has_failed);
        let mut failover = Failover::of(site, supervisor.volume(), troubles)?;
        let (sockets, questions) = LocalSockets::open(site.dir())?;
        let watch = StallWatch::start(questions, supervisor.volume().activity().clone());
        let watch = watch.map_err(SiteError::io("watch the disk of", site.dir()))?;
        let event_loop = match &mut failover {
            None => Some(supervisor.start().await.map_err(|error| supervisor.fatal(error))?),
            Some(failover) => {
                match failover.start().await?.map(|claimed| supervisor.recover(claimed.store)) {
                    Some(Err(failure)) => failover.step_down(failure).await.map(|()| None)?,
                    recovered => recovered.and_then(Result::ok),
                }
            }
        };
        if event_loop.is_some() {
            periods.begin(site, troubles).await;
        }
        // The default `max_bytes` depends on the free space, which may have been zero when it was first measured.
        if has_failed.get() {
            control.apply(site)?;
        }
        let socket = ClientSocket::new(sockets.listen(SOCKET_FILE)?)
            .map_err(SiteError::io("listen in", site.dir()))?;
        let keys = site.identity().keys();
        let (network, tcp, _resources) =
            (Arc::new(Network::new(keys)), Arc::new(Tcp::new(keys)), (sockets, watch));
        Ok((
            Self {
                site,
                network,
                tcp,
                event_loop,
                failover,
                periods,
                controlled,
                socket,
                _resources,
                supervisor,
            },
            control,
        ))
    }

    /// A handle that tells whether the agent's disk has stalled.
    pub fn disk(&self) -> DiskActivity {
        self.supervisor.volume().activity().clone()
    }

    /// Runs until `stop` completes.
    ///
    /// When the store fails, the agent closes every connection and restarts from the store, as it would after a crash. A
    /// damaged store is salvaged first.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), AgentError> {
        let (mut stop, mut failure, mut is_first) = (pin!(stop), None, true);
        let ended = loop {
            let mut event_loop = match self.event_loop.take() {
                Some(event_loop) => event_loop,
                None => tokio::select! {
                    biased;
                    () = stop.as_mut() => break Ok(()),
                    next = self.next_core(failure.take()) => match next {
                        Ok(event_loop) => event_loop,
                        Err(error) => break Err(error),
                    },
                },
            };
            let tasks = self.start_connecting(&event_loop, std::mem::take(&mut is_first)).await;
            let ran = event_loop.run(stop.as_mut()).await;
            drop(tasks);
            match ran {
                Ok(()) => break event_loop.stop().await.map_err(|error| self.supervisor.fatal(error)),
                Err(error) => failure = Some(error),
            }
        };
        self.periods.end();
        let networks = self.periods.listeners().chain([&*self.network]);
        let _ = timeout(LAST_PACKETS, join_all(networks.map(Network::close))).await;
        ended.inspect(|()| tracing::info!("site \"{}\" has stopped", self.site.name()))
    }

    /// Starts a new core, after the last one's `failure` if there was one. With a store in PostgreSQL, this machine is a
    /// standby until then.
    async fn next_core(&mut self, mut failure: Option<StoreError>) -> Result<EventLoop, AgentError> {
        let Self { site, failover, periods, controlled, socket, supervisor, .. } = self;
        let Some(failover) = failover else {
            let failure = failure.expect("a site with its store in its folder starts with a core");
            return supervisor.restart(failure).await.map_err(|error| supervisor.fatal(error));
        };
        let mut standing = failover.standing();
        let standby = Standby {
            site: site.name().clone(),
            since: Instant::now(),
            standing: standing.clone(),
            troubles: controlled.troubles.clone(),
            reloads: controlled.requests.clone(),
        };
        let take_over = async {
            loop {
                let claim = async {
                    if let Some(failure) = failure.take() {
                        failover.step_down(failure).await?;
                    }
                    failover.claim().await
                };
                let end_period = async {
                    let _ = timeout(SHORT_OUTAGE, standing.wait_for(Standing::is_following)).await;
                    periods.end();
                    pending().await
                };
                let claimed = tokio::select! {
                    claimed = claim => claimed?,
                    never = end_period => never,
                };
                if !claimed.is_resumed {
                    periods.end();
                    if timeout(DOORS_CLOSING, periods.doors_closed()).await.is_err() {
                        drop(claimed);
                        periods.doors_closed().await;
                        continue;
                    }
                }
                match supervisor.recover(claimed.store) {
                    Ok(event_loop) => return Ok(event_loop),
                    Err(error) => failure = Some(error),
                }
            }
        };
        tokio::select! {
            next = take_over => next,
            never = standby.serve(socket) => match never {},
        }
    }

    /// Starts the tasks that make new connections. They end when the set is dropped.
    async fn start_connecting(&mut self, event_loop: &EventLoop, is_first: bool) -> JoinSet<()> {
        let ports = self.periods.begin(self.site, &self.controlled.troubles).await;
        match &ports.addresses().join(" and ")[..] {
            _ if !is_first => {}
            "" => tracing::info!("site \"{}\" is ready, and does not listen", self.site.name()),
            addresses => tracing::info!("site \"{}\" is ready, listening on {addresses}", self.site.name()),
        }
        let (context, mut tasks) = (event_loop.context(), JoinSet::new());
        let admission = Arc::new(listen::Admission::new(context.clone(), self.site.audit().clone()));
        tasks.spawn(self.socket.clone().accept(context.events.clone(), context.warnings.clone()));
        for port in &ports.all {
            tasks.spawn(listen::listen(port.clone(), admission.clone()));
            tasks.spawn(listen::listen_tcp(port.clone(), admission.clone()));
        }
        tasks.spawn(dial::dial_all(
            event_loop.setup(),
            self.network.clone(),
            self.tcp.clone(),
            context.clone(),
        ));
        tasks
    }
}
