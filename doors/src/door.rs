//! The [`Door`] trait, and what a running door is given.
//!
//! A door is a table in the config that can be opened, and then runs until it is closed. `registry.rs` decides which
//! doors exist, and `supervisor.rs` runs each one.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use waypost_mcl::health::Finding;
use waypost_mcl::{Client, Connect};
use waypost_site::{HostPort, Site, SiteError, Trouble};

use crate::Host;

/// The lifecycle of a door. Each kind of door implements this for its table in the config.
///
/// 1. [`open`](Self::open) does everything that can fail. The supervisor retries it until it succeeds, and calls it
///    again after a panic.
/// 2. While the door runs, it reports outages of its backend to [`Context::health`], for `waypost doctor` to show.
/// 3. At a reload, a door whose table or [`files`](Self::files) have changed is closed and opened again. The new door
///    takes over the listeners at its [`addresses`](Self::addresses), and waits until its [`source`](Self::source) is free.
/// 4. [`Context::closing`] tells the door to take no more work, and to end once the work in progress is finished.
pub(crate) trait Door: Send + Sync + 'static {
    /// The door's name in logs and findings, such as `the webhook of "orders"`. It must contain no secret.
    fn name(&self) -> String;

    /// The addresses at which the door listens.
    fn addresses(&self) -> Vec<&HostPort> {
        Vec::new()
    }

    /// The queue or folder from which the door takes its work, if any. To keep the work in order, the door opens only
    /// after every closing door with the same source has ended.
    fn source(&self) -> Option<String> {
        None
    }

    /// The files that the door reads when it opens. Relative paths start at the site's folder.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The door's connection to the agent of the site in `dir`.
    fn connect(&self, dir: &Path) -> Connect {
        Client::connect(dir).streaming()
    }

    /// Reads the door's files and prepares it to run. No message is sent or consumed yet.
    fn open(&self, site: &Site) -> Result<Service, DoorError>;
}

/// A door that is ready to run.
pub(crate) struct Service(Box<dyn FnOnce(Context) -> BoxFuture<'static, ()> + Send>);

impl Service {
    pub(crate) fn new<F>(run: impl FnOnce(Context) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self(Box::new(|context| run(context).boxed()))
    }

    pub(crate) async fn run(self, context: Context) {
        self.0(context).await;
    }
}

/// Everything that a running door is given.
pub(crate) struct Context {
    pub(crate) client: Client,
    /// The bound listener for each of the door's addresses.
    pub(crate) listeners: Vec<TcpListener>,
    pub(crate) closing: Closing,
    pub(crate) health: Health,
    pub(crate) host: Host,
}

impl Context {
    pub(crate) fn take_listener(&mut self) -> TcpListener {
        self.listeners.pop().expect("a door with an address is given its listener")
    }
}

/// The two stages in which a door is told to stop.
#[derive(Clone, Default)]
pub struct Closing {
    /// Cancelled when the door must take no more work.
    pub begun: CancellationToken,
    /// Cancelled when the process is exiting, so the door must abandon all work that can safely be repeated.
    pub abort: CancellationToken,
}

/// The handle through which a door reports what stops it from working.
#[derive(Clone)]
pub(crate) struct Health {
    door: String,
    trouble: Arc<Trouble>,
}

impl Health {
    pub(crate) fn new(door: String, trouble: Trouble) -> Self {
        Self { door, trouble: Arc::new(trouble) }
    }

    /// The door's name in logs.
    pub(crate) fn door(&self) -> &str {
        &self.door
    }

    /// Reports that the backend is down or busy.
    pub(crate) fn outage(&self, cause: &str) {
        let remedy = "fix the program, server or folder that it uses; it then resumes by itself";
        self.report("door-outage", &format!("is blocked: {cause}. Its messages wait, in order"), remedy);
    }

    /// Reports a finding. `problem` completes a sentence that begins with the door's name.
    pub(crate) fn report(&self, kind: &str, problem: &str, remedy: &str) {
        self.trouble.report(Finding::warning(kind, format!("{} {problem}", self.door), remedy));
    }

    /// Clears the finding, if there is one.
    pub(crate) fn clear(&self) {
        if self.trouble.clear() {
            tracing::info!("{} works again", self.door);
        }
    }
}

/// Propagates the panic of one of a door's tasks. The panic may have left the door's state inconsistent, so the whole
/// door is restarted.
pub(crate) fn propagate_panic<T>(ended: Result<T, tokio::task::JoinError>) {
    if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
        std::panic::resume_unwind(panic);
    }
}

/// Runs blocking file work off the thread that serves the door's connections.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// The back-off after `earlier` failures. It starts at 200 ms, and doubles up to `longest`.
pub(crate) fn pause(earlier: u32, longest: Duration) -> Duration {
    waypost_mcl::Backoff { first: Duration::from_millis(200), longest }.after(earlier)
}

/// Why a door cannot be opened. Each message includes its underlying cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum DoorError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("cannot listen on {0} (TCP): {1}; free the port, or change that `listen` in waypost.toml")]
    Listen(HostPort, io::Error),
    #[error(
        "this build of waypost has no Kafka door; install the Debian package, or build with `--features kafka`"
    )]
    NoKafka,
    #[error(
        "{0:?} contains the site's own folder, whose keys would be sent and removed; watch another folder"
    )]
    WatchesSite(PathBuf),
    #[error("cannot start a thread for the door: {0}")]
    Thread(io::Error),
}
