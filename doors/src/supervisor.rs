//! Keeps one door running: retries opening it, and restarts it after a panic. The registry starts one supervisor for
//! each door.
//!
//! Each start of a door gets a new thread and a new runtime. So a busy door delays neither the links nor another door,
//! and a panic ends all of that door's tasks and nothing else.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{SetOnce, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use waypost_mcl::Client;
use waypost_site::{HostPort, Site};

use crate::Host;
use crate::door::{Closing, Context, Door, DoorError, Health, Service, pause};

/// The name of every thread that works for a door.
const THREAD: &str = "door";

/// The longest pause between two tries at opening a door, and the longest before restarting a door that has panicked.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE_AFTER_PANIC: Duration = Duration::from_secs(30);

/// How long blocking file work may continue after its door has ended. A hung file server must not keep the agent from
/// stopping.
const LAST_FILE_WORK: Duration = Duration::from_secs(3);

/// The listen backlog, which the system may cap.
const BACKLOG: u32 = 4096;

/// Whether this thread works for a door. A panic on it must unwind, so that the door can be started again.
pub fn is_door_thread() -> bool {
    thread::current().name() == Some(THREAD)
}

/// A door's listener, once it is bound. At a reload it passes to the door's replacement, so no connection is refused in
/// between.
pub(crate) type Port = Arc<SetOnce<std::net::TcpListener>>;

pub(crate) struct Supervisor {
    pub(crate) door: Arc<dyn Door>,
    pub(crate) site: Site,
    pub(crate) host: Host,
    /// A port for each of the door's addresses.
    pub(crate) ports: Vec<Port>,
    pub(crate) closing: Closing,
    /// Cancelled once the first try at opening the door has succeeded or failed.
    pub(crate) tried: CancellationToken,
}

impl Supervisor {
    /// Binds the door's port and reads its files.
    pub(crate) async fn open(&self) -> Result<Service, DoorError> {
        for (address, port) in self.door.addresses().into_iter().zip(&self.ports) {
            if port.initialized() {
                continue;
            }
            let listener = bind(address).await.map_err(|error| DoorError::Listen(address.clone(), error))?;
            let _ = port.set(listener);
        }
        let (door, site) = (self.door.clone(), self.site.clone());
        spawn_blocking(move || door.open(&site)).await.map_err(|error| DoorError::Thread(error.into()))?
    }

    /// Runs the door until it has closed. `opened` is the result of [`open`](Self::open), if that has already been
    /// called.
    pub(crate) async fn run(self, mut opened: Option<Service>) {
        let health = Health::new(self.door.name(), self.host.troubles.place());
        let (mut failures, mut panics) = (0_u32, 0_u32);
        while !self.closing.begun.is_cancelled() {
            let service = match opened.take() {
                Some(service) => Ok(service),
                None => match self.closing.begun.run_until_cancelled(self.open()).await {
                    Some(opened) => opened,
                    None => return,
                },
            };
            let began = Instant::now();
            let wait = match service.and_then(|service| self.start(service).map_err(DoorError::Thread)) {
                Ok(ended) => {
                    health.clear();
                    self.tried.cancel();
                    if ended.await.is_ok() {
                        return;
                    }
                    let remedy = "the agent restarts it automatically; report this bug, with the agent's log";
                    health.report("door-failed", "has stopped with a panic", remedy);
                    panics = if began.elapsed() > LONGEST_PAUSE_AFTER_PANIC {
                        1
                    } else {
                        panics.saturating_add(1)
                    };
                    pause(panics - 1, LONGEST_PAUSE_AFTER_PANIC)
                }
                Err(error) => {
                    health.report("door-closed", &format!("cannot open: {error}"), "the agent keeps trying");
                    self.tried.cancel();
                    failures = failures.saturating_add(1);
                    pause(failures - 1, LONGEST_PAUSE)
                }
            };
            self.closing.begun.run_until_cancelled(sleep(wait)).await;
        }
    }

    /// Starts the door on a new thread. The receiver gets an error if the door ends in a panic.
    fn start(&self, service: Service) -> io::Result<oneshot::Receiver<()>> {
        let listeners = self.ports.iter().filter_map(|port| port.get()).map(std::net::TcpListener::try_clone);
        let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
        let (dir, closing, host) = (self.site.dir().to_owned(), self.closing.clone(), self.host.clone());
        let (health, door) = (Health::new(self.door.name(), host.troubles.place()), self.door.clone());
        on_own_thread(async move {
            tokio::spawn(host.clone().trim_memory_periodically());
            let adopt = |listener| TcpListener::from_std(listener).expect("the runtime drives sockets");
            let listeners = listeners.into_iter().map(adopt).collect();
            let Some(client) = closing.begun.run_until_cancelled(connect(&*door, &dir)).await else { return };
            service.run(Context { client: client.clone(), listeners, closing, health, host }).await;
            // An error here is harmless, because unconfirmed messages are delivered again.
            let _ = client.close().await;
        })
    }
}

fn on_own_thread(life: impl Future<Output = ()> + Send + 'static) -> io::Result<oneshot::Receiver<()>> {
    let (finished, ended) = oneshot::channel();
    let (built, building) = std::sync::mpsc::sync_channel(1);
    thread::Builder::new().name(THREAD.into()).spawn(move || {
        match tokio::runtime::Builder::new_current_thread().thread_name(THREAD).enable_all().build() {
            Ok(runtime) => {
                let _ = built.send(Ok(()));
                runtime.block_on(life);
                runtime.shutdown_timeout(LAST_FILE_WORK);
                let _ = finished.send(());
            }
            Err(error) => drop(built.send(Err(error))),
        }
    })?;
    building.recv().map_err(io::Error::other)?.map(|()| ended)
}

/// Connects to the agent, retrying for ever. The agent is in this process, and fails to answer only while its disk is
/// failing.
async fn connect(door: &dyn Door, dir: &std::path::Path) -> Client {
    loop {
        match door.connect(dir).await {
            Ok(client) => return client,
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn bind(address: &HostPort) -> io::Result<std::net::TcpListener> {
    let address = address.resolve().await?[0];
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use waypost_site::Troubles;

    use super::*;

    /// A door that panics on its first start, and signals that it is running on its second.
    struct Fragile {
        has_panicked: CancellationToken,
        runs: CancellationToken,
    }

    impl Door for Fragile {
        fn name(&self) -> String {
            "the fragile door".into()
        }

        fn open(&self, _: &Site) -> Result<Service, DoorError> {
            let (has_panicked, runs) = (self.has_panicked.clone(), self.runs.clone());
            Ok(Service::new(async move |context: Context| {
                if !has_panicked.is_cancelled() {
                    has_panicked.cancel();
                    panic!("a library has a fault");
                }
                assert!(is_door_thread());
                context.client.send("q", "after the panic").await.unwrap();
                runs.cancel();
                context.closing.begun.cancelled().await;
            }))
        }
    }

    #[tokio::test]
    async fn panicking_door_is_restarted_and_the_agent_keeps_running() {
        let dir = tempfile::tempdir().unwrap();
        let site = Site::init(dir.path(), "hq".parse().unwrap(), &Default::default()).unwrap();
        let (troubles, has_failed) = (Troubles::default(), Cell::new(false));
        let (agent, _control) =
            waypost_agent::driver::Agent::open(&site, &troubles, &has_failed).await.unwrap();

        let (runs, closing) = (CancellationToken::new(), Closing::default());
        let reconfigure = tokio::sync::mpsc::channel(1).0;
        let administration =
            crate::admin::Administration { run_command: |_, _, _| Default::default(), reconfigure };
        let supervisor = Supervisor {
            door: Arc::new(Fragile { has_panicked: CancellationToken::new(), runs: runs.clone() }),
            site: site.clone(),
            host: Host { troubles: troubles.clone(), open_files: None, trim_memory: || (), administration },
            ports: Vec::new(),
            closing: closing.clone(),
            tried: CancellationToken::new(),
        };
        let watch = async {
            while !troubles.findings().iter().any(|finding| finding.kind == "door-failed") {
                tokio::task::yield_now().await;
            }
            runs.cancelled().await;
            assert_eq!(troubles.findings(), []);
            closing.begun.cancel();
        };
        agent.run(async { _ = tokio::join!(supervisor.run(None), watch) }).await.unwrap();
    }
}
