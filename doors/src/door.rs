//! What every door is: a table of the config that can be opened, and then runs until it is closed.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use waypost_mcl::Client;
use waypost_mcl::health::Finding;
use waypost_site::{HostPort, Site, SiteError, Trouble};

use crate::Host;

/// The life of a door. Each kind of table in the config implements it.
///
/// | Step | What happens |
/// |---|---|
/// | Open | [`open`](Self::open) does all that can fail. The supervisor repeats it until it succeeds, and again after a panic. |
/// | Change | At a reload, a door whose table or [`files`](Self::files) differ is closed and opened anew. Its successor takes over its [`address`](Self::address), or waits for its [`source`](Self::source). |
/// | Close | [`Context::closing`] tells it to take no more work, and to end once it has finished what it has begun. |
/// | Health | It reports an outage of its other side to [`Context::health`], and `waypost doctor` shows that. |
pub(crate) trait Door: Send + Sync + 'static {
    /// What logs and findings call it, such as `the webhook of "orders"`. It holds no secret.
    fn name(&self) -> String;

    /// Where it listens, if it does.
    fn address(&self) -> Option<&HostPort> {
        None
    }

    /// The queue or the folder that it takes its work from, if it has one. It opens only once every door that was
    /// closing on the same source has ended, so that the work stays in order.
    fn source(&self) -> Option<String> {
        None
    }

    /// The files that it reads as it opens. A relative path starts at the site's folder.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Reads its files and prepares its work. Nothing is sent or taken yet.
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

/// What a door is given to run with.
pub(crate) struct Context {
    pub(crate) client: Client,
    /// Its listener, if it has an address.
    pub(crate) listener: Option<TcpListener>,
    pub(crate) closing: Closing,
    pub(crate) health: Health,
    pub(crate) host: Host,
}

impl Context {
    pub(crate) fn take_listener(&mut self) -> TcpListener {
        self.listener.take().expect("a door with an address is given its listener")
    }
}

/// How a door is told to end.
#[derive(Clone, Default)]
pub struct Closing {
    /// It is to take no more work.
    pub begun: CancellationToken,
    /// The process is ending, so it is to cut short all work that can safely be done again.
    pub hurried: CancellationToken,
}

/// Where a door says what keeps it from its work.
#[derive(Clone)]
pub(crate) struct Health {
    door: String,
    trouble: Arc<Trouble>,
}

impl Health {
    pub(crate) fn new(door: String, trouble: Trouble) -> Self {
        Self { door, trouble: Arc::new(trouble) }
    }

    /// What logs call the door.
    pub(crate) fn door(&self) -> &str {
        &self.door
    }

    /// The other side is down, or asks for time.
    pub(crate) fn outage(&self, cause: &str) {
        let remedy = "bring its other side back, and it carries on by itself";
        self.report("door-outage", &format!("is held up: {cause}. Its messages wait, in order"), remedy);
    }

    /// `problem` goes on from the door's name.
    pub(crate) fn report(&self, kind: &str, problem: &str, remedy: &str) {
        self.trouble.report(Finding::warning(kind, format!("{} {problem}", self.door), remedy));
    }

    /// The door does its work.
    pub(crate) fn works(&self) {
        if self.trouble.clear() {
            tracing::info!("{} works again", self.door);
        }
    }
}

/// Takes the end of one of a door's tasks. A panic may have left the door's state half changed, so it ends the door too.
pub(crate) fn pass_on_panic<T>(ended: Result<T, tokio::task::JoinError>) {
    if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
        std::panic::resume_unwind(panic);
    }
}

/// Does work on files, off the thread that serves the door's connections.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// The pause after so many earlier failures: it doubles from a fifth of a second up to `longest`.
pub(crate) fn pause(earlier: u32, longest: Duration) -> Duration {
    Duration::from_millis(200).saturating_mul(2_u32.saturating_pow(earlier)).min(longest)
}

/// Why a door cannot be opened. Each text holds its cause in full.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum DoorError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("cannot listen on {0} (TCP): {1}; free the port, or change that `listen` in waypost.toml")]
    Listen(HostPort, io::Error),
    #[error("cannot use {0:?} for TLS: {1}; name a PEM file that the agent can read")]
    Pem(PathBuf, String),
    #[error("the system has no certificates to check an https server by: {0}; install them, or set ca_file")]
    NoRoots(io::Error),
    #[error("{0:?} holds the site's own folder, whose keys would be sent and removed; watch another folder")]
    WatchesSite(PathBuf),
    #[error("cannot start its thread: {0}")]
    Thread(io::Error),
}
