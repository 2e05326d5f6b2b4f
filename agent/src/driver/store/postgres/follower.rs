//! What a standby does: it replays the log into its cache, watches the lease, and claims it when its holder has gone.
//!
//! Every machine starts as a follower, and becomes one again whenever its store fails.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use waypost_core::restored_row;

use super::active::PostgresStore;
use super::cache::Cache;
use super::lease::{Lease, TAKE_OVER_AFTER, Term};
use super::log::{self, Appender, Header, Page, Writes};
use super::session::{Location, Session};
use super::{PostgresError, Result};
use crate::driver::store::{Store, Volume};

/// How often a follower that is up to date looks at the lease and the log.
const POLL_EVERY: Duration = Duration::from_millis(100);

/// After an outage of the database, the machine that was active has this long to claim the lease again. So an outage
/// does not move the site to another machine.
const HEAD_START: Duration = Duration::from_secs(2);

/// An answer that takes this long counts as an outage, since the holder's renewals may have been held up too.
const SLOW_ANSWER: Duration = Duration::from_secs(1);

/// What one step of following has come to.
pub(in crate::driver) enum Progress {
    /// The cache is behind the log, by more than one read.
    CatchingUp,
    /// The cache is up to date, and the machine with this host name holds the lease.
    Following(String),
    /// The lease is free, and this machine will claim it shortly unless another does.
    Waiting,
    /// This machine is now the active one.
    Claimed(Claimed),
}

pub(in crate::driver) struct Claimed {
    pub(in crate::driver) store: Box<dyn Store>,
    /// Whether the store is as this machine last left it, apart from the commit that was then under way.
    pub(in crate::driver) is_resumed: bool,
}

pub(in crate::driver) struct Follower {
    location: Location,
    dir: PathBuf,
    volume: Arc<Volume>,
    /// These are `None` before they are opened, and after an error in using them.
    session: Option<Session>,
    cache: Option<Cache>,
    /// The lease as it was last read, and when it was first seen like that.
    watched: Option<(Lease, Instant)>,
    /// When the database came back after an outage. Until it has, `is_away` is set.
    back_since: Option<Instant>,
    is_away: bool,
    /// The term in which this machine was last active.
    own_term: Option<Term>,
    /// Whether this machine has seen the database go back in time, and has not been active since.
    has_rolled_back: bool,
    /// Whether this machine has claimed the lease from another, and has not been active since.
    has_replaced_other: bool,
    is_current: bool,
}

impl Follower {
    pub(in crate::driver) fn new(location: Location, dir: PathBuf, volume: Arc<Volume>) -> Self {
        let (session, cache, watched, back_since, own_term) = Default::default();
        let [is_away, has_rolled_back, has_replaced_other, is_current] = [false; _];
        Self {
            location,
            dir,
            volume,
            session,
            cache,
            watched,
            back_since,
            is_away,
            own_term,
            has_rolled_back,
            has_replaced_other,
            is_current,
        }
    }

    /// Replays the next entries, and claims the lease if it is time to.
    pub(in crate::driver) async fn step(&mut self) -> Result<Progress> {
        let progress = self.follow().await;
        if let Err(error) = &progress {
            (self.watched, self.is_current) = (None, false);
            self.is_away |= matches!(error, PostgresError::Database(_));
        }
        progress
    }

    async fn follow(&mut self) -> Result<Progress> {
        if self.is_current {
            sleep(POLL_EVERY).await;
        }
        let session = match self.session.take() {
            Some(session) => session,
            None => self.connect().await?,
        };
        let asked = Instant::now();
        let lease = Lease::read(&session).await?;
        if lease.is_moved {
            return Err(PostgresError::Moved(lease.holder));
        }
        if std::mem::take(&mut self.is_away) || asked.elapsed() > SLOW_ANSWER {
            (self.watched, self.back_since) = (None, Some(Instant::now()));
        }
        let unchanged_since =
            self.watched.take().filter(|(seen, _)| *seen == lease).map_or(Instant::now(), |it| it.1);
        self.watched = Some((lease.clone(), unchanged_since));
        self.is_current = self.replay_page(&session).await?;

        let is_own = self.own_term == Some(lease.term);
        let is_abandoned =
            !lease.is_held || is_own || asked.saturating_duration_since(unchanged_since) >= TAKE_OVER_AFTER;
        let is_its_turn = is_own || self.back_since.is_none_or(|since| since.elapsed() >= HEAD_START);
        let progress = match (self.is_current, is_abandoned) {
            (false, _) => Progress::CatchingUp,
            (true, false) => Progress::Following(lease.holder),
            (true, true) if is_its_turn && let Some(term) = lease.claim(&session).await? => {
                return self.take_over(session, &lease, term).await.map(Progress::Claimed);
            }
            (true, true) => Progress::Waiting,
        };
        self.session = Some(session);
        Ok(progress)
    }

    async fn connect(&self) -> Result<Session> {
        let session = self.location.connect().await?;
        session.create_tables().await?;
        // A claim that waits for a frozen machine's lock fails, and the next one ends that machine's session.
        session.run("SET lock_timeout = '1s'").await?;
        Ok(session)
    }

    /// Replays what the last holder committed before the claim, and opens the store.
    async fn take_over(&mut self, session: Session, before: &Lease, term: Term) -> Result<Claimed> {
        self.has_replaced_other |= self.own_term.replace(term) != Some(before.term);
        let mut cache = self.replay_all(&session).await?;
        // A restore may leave no trace on any machine, so the other sites are asked to check after anything that could be
        // one. A false alarm costs only their probes.
        if self.has_rolled_back || before.may_be_restored {
            let [key, value] = restored_row();
            let (appender, mark) = (Appender::prepare(&session).await?, Writes::from([(key, Some(value))]));
            appender.append(&session, cache.last().next(term), &Writes::new(), &mark).await?;
            self.cache = Some(cache);
            cache = self.replay_all(&session).await?;
        }
        (self.watched, self.is_current) = (None, false);
        let store = PostgresStore::start(self.location.clone(), session, term, cache, &self.volume)?;
        let changes = [&mut self.has_replaced_other, &mut self.has_rolled_back].map(std::mem::take);
        Ok(Claimed { store: Box::new(store), is_resumed: !changes.contains(&true) })
    }

    /// Brings the cache to the end of the log, and returns it.
    pub(super) async fn replay_all(&mut self, session: &Session) -> Result<Cache> {
        while !self.replay_page(session).await? {}
        Ok(self.cache.take().expect("a cache that is up to date is open"))
    }

    /// Replays the next entries. Returns whether the cache then has every row, as of the moment of reading.
    async fn replay_page(&mut self, session: &Session) -> Result<bool> {
        let (dir, volume) = (self.dir.clone(), self.volume.clone());
        let mut cache = match self.cache.take() {
            Some(cache) => cache,
            None => blocking(move || Cache::open(&dir, &volume)).await?,
        };
        let read = async {
            let after = match cache.position {
                Some(position) => position.last.number,
                None => log::last(session).await?.base - 1,
            };
            Ok((after, log::read(session, after, !cache.position.is_some_and(|it| it.is_whole())).await?))
        };
        let (after, page) = match read.await {
            Ok(read) => read,
            Err(error) => {
                self.cache = Some(cache);
                return Err(error);
            }
        };
        let Page { previous, entries, rows, is_last } = page;
        match cache.position.map(|position| position.last) {
            Some(own) if previous != Some(own) => {
                // If later entries are all that the log has, this machine has fallen behind the trimming.
                let has_rolled_back = previous.is_some() || entries.is_none();
                self.has_rolled_back |= has_rolled_back;
                let (dir, remove) =
                    (self.dir.clone(), if has_rolled_back { Cache::set_aside } else { Cache::discard });
                blocking(move || {
                    drop(cache);
                    remove(&dir)
                })
                .await?;
                return Ok(false);
            }
            None if entries.is_some_and(|(first, _)| first != after + 1) => {
                // The log has been trimmed between the two reads, unless its base is still the same.
                let is_trimmed = log::last(session).await?.base - 1 != after;
                return if is_trimmed { Ok(false) } else { Err(PostgresError::Damaged(after + 1)) };
            }
            _ => {}
        }
        let replay = move || {
            entries.map_or(Ok(()), |(first, last): (_, Header)| cache.apply(first, last, rows))?;
            cache.maintain().map(|()| cache)
        };
        let is_whole = self.cache.insert(blocking(replay).await?).position.is_none_or(|it| it.is_whole());
        Ok(is_last && is_whole)
    }

    /// Deletes the cache, so that the next step rebuilds it.
    pub(in crate::driver) async fn discard_cache(&mut self) -> Result<()> {
        let (cache, dir) = (self.cache.take(), self.dir.clone());
        let discard = move || {
            drop(cache);
            Cache::discard(&dir)
        };
        Ok(blocking(discard).await?)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.expect("work on the cache does not panic")
}
