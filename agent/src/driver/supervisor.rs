//! Starts the core on its store: when the agent starts, and again after each failure of the store.
//!
//! A disk error is retried with back-off, and a damaged store is salvaged. The supervisor holds the folder's lock for
//! as long as the agent runs.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use waypost_site::{Signer, Site};

use super::AgentError;
use super::control::ControlReceiver;
use super::event_loop::EventLoop;
use super::store::{self, DiskStore, Store, Volume};
use waypost_core::StoreError;
use waypost_mcl::Backoff;

/// The first and the longest pause before a store that failed is opened again.
const REOPENING: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

/// The first and the longest pause between salvages. Each rewrites the whole store, which strains a failing disk.
pub(super) const SALVAGING: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(600) };

/// A pause that doubles for as long as a fault keeps recurring.
pub(super) struct Retries {
    backoff: Backoff,
    last: Option<(Instant, Duration)>,
}

impl Retries {
    pub(super) fn new(backoff: Backoff) -> Self {
        Self { backoff, last: None }
    }

    /// Returns the next pause, and whether the fault is new and not a recurrence.
    pub(super) fn next(&mut self) -> (Duration, bool) {
        let last = self.last.filter(|(ended, _)| ended.elapsed() < self.backoff.longest);
        let pause = self.backoff.next(last.map_or(Duration::ZERO, |(_, pause)| pause));
        self.last = Some((Instant::now() + pause, pause));
        (pause, last.is_none())
    }
}

pub(super) struct Supervisor<'a> {
    site: &'a Site,
    /// The folder's lock. Blocking work holds a clone, because it may outlive the agent.
    lock: Arc<File>,
    controlled: ControlReceiver,
    volume: Arc<Volume>,
    reopening: Retries,
    salvaging: Retries,
    has_failed: &'a Cell<bool>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(
        site: &'a Site,
        lock: File,
        controlled: ControlReceiver,
        has_failed: &'a Cell<bool>,
    ) -> Self {
        let [reopening, salvaging] = [REOPENING, SALVAGING].map(Retries::new);
        Self {
            site,
            lock: Arc::new(lock),
            controlled,
            volume: Arc::new(Volume::of(site.dir())),
            reopening,
            salvaging,
            has_failed,
        }
    }

    pub(super) fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    /// Starts a core on a store that has been opened.
    pub(super) fn recover(&self, store: Box<dyn Store>) -> Result<EventLoop, StoreError> {
        EventLoop::recover(self.site, store, self.controlled.clone())
    }

    /// Converts an unrecoverable failure of the store into the error with which the agent ends.
    pub(super) fn fatal(&self, failure: StoreError) -> AgentError {
        match self.volume.check_folder() {
            Ok(()) => AgentError::Store(self.site.store_path(), failure),
            Err(_) => AgentError::FolderGone(self.site.dir().into()),
        }
    }

    /// Starts the first core. Damage and a full disk are handled as in [`Self::restart`]. Any other disk error is
    /// returned at once, because it is most likely a mistake in how the agent was set up.
    pub(super) async fn start(&mut self) -> Result<EventLoop, StoreError> {
        match self.open().await {
            Err(StoreError::Disk(cause))
                if !cause.downcast_ref::<io::Error>().is_some_and(store::is_full) =>
            {
                Err(StoreError::Disk(cause))
            }
            Err(failure) => self.restart(failure).await,
            opened => opened,
        }
    }

    /// Starts a new core after `failure`. The previous event loop must have been dropped.
    ///
    /// Retries until it succeeds, unless a newer version or another key wrote the store, or the site's folder has gone.
    pub(super) async fn restart(&mut self, mut failure: StoreError) -> Result<EventLoop, StoreError> {
        loop {
            self.volume.check_folder()?;
            match self.volume.take_damage().map_or(failure, StoreError::Damaged) {
                StoreError::Disk(cause) => {
                    self.has_failed.set(true);
                    let (pause, _) = self.reopening.next();
                    tracing::error!(
                        "the store failed: {cause}; check the disk and its free space. Trying again in {pause:?}"
                    );
                    sleep(pause).await;
                }
                StoreError::Damaged(cause) => self.salvage(cause).await?,
                fatal => return Err(fatal),
            }
            match self.open().await {
                Ok(event_loop) => {
                    tracing::info!("the store is open again");
                    return Ok(event_loop);
                }
                Err(error) => failure = error,
            }
        }
    }

    async fn open(&self) -> Result<EventLoop, StoreError> {
        let (path, volume) = (self.site.store_path(), self.volume.clone());
        let open = move || -> Result<_, StoreError> {
            volume.check_folder()?;
            DiskStore::open(&path, &volume)
        };
        self.recover(Box::new(self.run_blocking(open).await?))
    }

    async fn salvage(&mut self, cause: String) -> Result<(), StoreError> {
        match self.salvaging.next() {
            (_, true) => tracing::error!("the store is damaged ({cause}); saving what can be saved"),
            (pause, false) => {
                self.has_failed.set(true);
                tracing::error!(
                    "the store is damaged ({cause}); check the disk. Saving what can be saved in {pause:?}"
                );
                sleep(pause).await;
            }
        }
        let (path, volume, identity) =
            (self.site.store_path(), self.volume.clone(), self.site.identity().clone());
        match self
            .run_blocking(move || store::salvage(&path, &volume, Box::new(Signer::new(identity)), &cause))
            .await
        {
            Err(fatal @ (StoreError::Newer(_) | StoreError::OtherKey)) => return Err(fatal),
            Err(error) => tracing::error!(
                "cannot salvage the store: {error}; salvaging needs as much free space as the messages take, \
                 and will be tried again"
            ),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Runs `work` on a blocking thread, because it may take minutes and the agent must still respond to signals. The
    /// work must be safe to interrupt at any point.
    async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let lock = self.lock.clone();
        spawn_blocking(move || (work(), lock).0).await.expect("work on the store does not panic")
    }
}
