//! Waits for this machine's turn to run a site whose store is in PostgreSQL, and says meanwhile what it is waiting for.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use waypost_core::StoreError;
use waypost_mcl::Backoff;
use waypost_mcl::health::Finding;
use waypost_site::{Site, Trouble, Troubles, files};

use super::AgentError;
use super::store::Volume;
use super::store::postgres::{Claimed, Follower, Location, PostgresError, Progress};
use super::supervisor::{Retries, SALVAGING};

/// The first and the longest pause before a database that is away is tried again. The longest is well within the head
/// start that the last active machine has.
const RECONNECTING: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_millis(500) };

/// The same for a store that has failed while this machine was active. The pause gives a standby the first chance.
const RECLAIMING: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(10) };

/// How long a starting agent replays the log before it answers as a standby, and how long a standby may be behind before
/// `waypost doctor` reports that.
const CATCH_UP: Duration = Duration::from_secs(3);

/// Why a machine is not the active one.
#[derive(Clone, PartialEq)]
pub(super) enum Standing {
    /// The machine with this host name is.
    Following(String),
    /// No machine is known to be, for this reason.
    Waiting(String),
}

impl Standing {
    pub(super) fn is_following(&self) -> bool {
        matches!(self, Self::Following(_))
    }
}

pub(super) struct Failover {
    follower: Follower,
    volume: Arc<Volume>,
    /// The database's URL, without its password.
    database: String,
    standing: watch::Sender<Standing>,
    trouble: Trouble,
    /// Since when the cache has been behind the log.
    behind_since: Option<Instant>,
    reconnecting: Retries,
    reclaiming: Retries,
    rebuilding: Retries,
}

impl Failover {
    /// Returns `None` if the site's store is in its folder. Fails if the config and the folder disagree on where it is,
    /// since the site would otherwise start without its messages.
    pub(super) fn of(
        site: &Site,
        volume: &Arc<Volume>,
        troubles: &Troubles,
    ) -> Result<Option<Self>, AgentError> {
        let [has_store, has_cache] =
            [files::STORE, files::CACHE].map(|name| Path::exists(&site.dir().join(name)));
        let database = match site.store_database()? {
            None if has_cache && !has_store => return Err(AgentError::StoreInPostgres),
            None => return Ok(None),
            Some(_) if has_store => return Err(AgentError::StoreInFolder(site.store_path())),
            Some(database) => database,
        };
        let [reconnecting, reclaiming, rebuilding] = [RECONNECTING, RECLAIMING, SALVAGING].map(Retries::new);
        Ok(Some(Self {
            database: database.to_string(),
            follower: Follower::new(Location::new(database, site), site.dir().into(), volume.clone()),
            volume: volume.clone(),
            standing: watch::Sender::new(Standing::Waiting("the agent is reading the store".into())),
            trouble: troubles.place(),
            behind_since: None,
            reconnecting,
            reclaiming,
            rebuilding,
        }))
    }

    pub(super) fn standing(&self) -> watch::Receiver<Standing> {
        self.standing.subscribe()
    }

    /// Claims the store if that can be done at once, so that the first machine to start never answers as a standby.
    pub(super) async fn start(&mut self) -> Result<Option<Claimed>, AgentError> {
        let began = Instant::now();
        loop {
            let progress = match self.follower.step().await {
                Err(error) if error.is_unsafe() => return Err(self.fatal(error)),
                progress => progress,
            };
            let is_settled = !matches!(progress, Ok(Progress::CatchingUp)) || began.elapsed() > CATCH_UP;
            let claimed = self.note(progress).await?;
            if is_settled {
                return Ok(claimed);
            }
        }
    }

    /// Follows the store until this machine has claimed it.
    pub(super) async fn claim(&mut self) -> Result<Claimed, AgentError> {
        loop {
            let progress = self.follower.step().await;
            if let Some(claimed) = self.note(progress).await? {
                return Ok(claimed);
            }
        }
    }

    /// Notes why this machine has stopped being the active one. Its store must have been dropped.
    pub(super) async fn step_down(&mut self, failure: StoreError) -> Result<(), AgentError> {
        let failure = match failure {
            StoreError::Disk(cause) => {
                cause.downcast().map_or_else(|cause| StoreError::Disk(cause).into(), |it| *it)
            }
            failure => PostgresError::from(failure),
        };
        tracing::warn!(
            "this machine is no longer active, and is a standby until it can take over again: {failure}"
        );
        self.note(Err(failure)).await?;
        sleep(self.reclaiming.next().0).await;
        Ok(())
    }

    async fn note(
        &mut self,
        progress: Result<Progress, PostgresError>,
    ) -> Result<Option<Claimed>, AgentError> {
        let behind_since = self.behind_since.take();
        match progress {
            Ok(Progress::Claimed(claimed)) => {
                self.trouble.clear();
                self.standing.send_replace(Standing::Waiting("the agent is taking over".into()));
                tracing::info!("this machine is now the active one, with the store in {}", self.database);
                return Ok(Some(claimed));
            }
            Ok(Progress::Following(holder)) => {
                self.trouble.clear();
                let standing = Standing::Following(holder.clone());
                if self.standing.send_replace(standing.clone()) != standing {
                    tracing::info!("this machine is a standby, and {holder:?} is the active one");
                }
            }
            Ok(Progress::Waiting) => drop(self.trouble.clear()),
            Ok(Progress::CatchingUp) if self.behind_since.insert(behind_since.unwrap_or_else(Instant::now)).elapsed() < CATCH_UP => {}
            Ok(Progress::CatchingUp) => self.trouble.report(Finding::warning(
                "standby-behind",
                "this machine's copy of the store is behind the database, so it cannot take over yet",
                "wait for it to catch up; if it never does, give it a faster disk or a faster line to the database",
            )),
            Err(error) => self.recover_from(error).await?,
        }
        Ok(None)
    }

    async fn recover_from(&mut self, error: PostgresError) -> Result<(), AgentError> {
        if error.is_fatal() || self.volume.check_folder().is_err() {
            return Err(self.fatal(error));
        }
        let (error, remedy, pause) = match self
            .volume
            .take_damage()
            .map_or(error, |cause| StoreError::Damaged(cause).into())
        {
            PostgresError::Superseded => return Ok(()),
            PostgresError::Folder(StoreError::Damaged(cause)) => {
                // Damage that comes back after a rebuild is in the database, and only a store on disk can be salvaged.
                let discarded = self.follower.discard_cache().await;
                let error = discarded
                    .err()
                    .map_or(format!("its rows are damaged ({cause})"), |error| error.to_string());
                let remedy = "this machine's copy is being rebuilt; if the damage comes back, run `waypost store to-disk`, \
                              and then the agent, which salvages the store";
                (error, remedy, self.rebuilding.next().0)
            }
            error => (
                error.to_string(),
                "senders wait and nothing is lost; the agent keeps trying",
                self.reconnecting.next().0,
            ),
        };
        let problem = format!("the store in {} cannot be used: {error}", self.database);
        self.trouble.report(Finding::warning("store-unavailable", &problem, remedy).critical_if(true));
        self.standing.send_replace(Standing::Waiting(problem));
        sleep(pause).await;
        Ok(())
    }

    fn fatal(&self, error: PostgresError) -> AgentError {
        AgentError::Postgres(self.database.clone(), error)
    }
}
