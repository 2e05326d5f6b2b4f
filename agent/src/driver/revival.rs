//! Bringing the core up on its store: at the start, and after each failure.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use waypost_site::{Notary, Site};

use super::AgentError;
use super::control::Controlled;
use super::pump::Pump;
use super::store::{self, DiskActivity, Store, Volume, Writer};
use crate::core::StoreError;

/// The first and the longest pause before a store that failed is opened again.
const REOPENING: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// The same between two salvages. Each writes the whole store, which a failing disk must not be made to do all day.
const SALVAGING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(600));

/// A pause that doubles for as long as a fault keeps coming back.
struct Pause {
    limits: (Duration, Duration),
    last: Option<(Instant, Duration)>,
}

impl Pause {
    /// Returns the pause, and whether the fault is a new one.
    fn next(&mut self) -> (Duration, bool) {
        let (first, longest) = self.limits;
        let last = self.last.filter(|(ended, _)| ended.elapsed() < longest);
        let pause = last.map_or(first, |(_, pause)| longest.min(2 * pause));
        self.last = Some((Instant::now() + pause, pause));
        (pause, last.is_none())
    }
}

pub(super) struct Revival<'a> {
    site: &'a Site,
    /// The folder's. Work on another thread holds it too, for that may outlast the agent.
    lock: Arc<File>,
    controlled: Controlled,
    volume: Arc<Volume>,
    reopening: Pause,
    salvaging: Pause,
    has_failed: &'a Cell<bool>,
}

impl<'a> Revival<'a> {
    pub(super) fn new(
        site: &'a Site,
        lock: File,
        controlled: Controlled,
        has_failed: &'a Cell<bool>,
    ) -> Self {
        let [reopening, salvaging] = [REOPENING, SALVAGING].map(|limits| Pause { limits, last: None });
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

    pub(super) fn disk(&self) -> &DiskActivity {
        self.volume.activity()
    }

    /// The error with which the agent ends after a failure of its store.
    pub(super) fn fatal(&self, failure: StoreError) -> AgentError {
        match self.volume.check_folder() {
            Ok(()) => AgentError::Store(self.site.store_path(), failure),
            Err(_) => AgentError::FolderGone(self.site.dir().into()),
        }
    }

    /// It outlasts damage and a full disk. Any other fault is most likely in how the agent was set up.
    pub(super) async fn start(&mut self) -> Result<Pump, StoreError> {
        match self.open().await {
            Err(StoreError::Disk(cause))
                if !cause.downcast_ref::<io::Error>().is_some_and(store::is_full) =>
            {
                Err(StoreError::Disk(cause))
            }
            Err(failure) => self.after(failure).await,
            opened => opened,
        }
    }

    /// Tries until it succeeds, unless the store is a newer agent's or the site's folder has gone. The last pump must
    /// have been dropped.
    pub(super) async fn after(&mut self, mut failure: StoreError) -> Result<Pump, StoreError> {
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
                Ok(pump) => {
                    tracing::info!("the store is open again");
                    return Ok(pump);
                }
                Err(error) => failure = error,
            }
        }
    }

    async fn open(&self) -> Result<Pump, StoreError> {
        let (path, volume) = (self.site.store_path(), self.volume.clone());
        let open = move || -> Result<_, StoreError> {
            volume.check_folder()?;
            store::check_format(&path)?;
            Ok(Writer::open(&path, &volume)?)
        };
        let writer = self.apart(open).await?;
        Pump::recover(self.site, Store::new(writer)?, self.controlled.clone())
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
            .apart(move || store::salvage(&path, &volume, Box::new(Notary::new(identity)), &cause))
            .await
        {
            Err(newer @ StoreError::Newer(_)) => return Err(newer),
            Err(error) => tracing::error!(
                "cannot salvage the store, which takes as much free space as its messages: {error}; it is tried again"
            ),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Such work may take minutes, in which the agent must still heed a signal. All of it is safe to cut short.
    async fn apart<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let lock = self.lock.clone();
        spawn_blocking(move || (work(), lock).0).await.expect("work on the store does not panic")
    }
}
