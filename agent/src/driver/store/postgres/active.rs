//! The [`Store`] of the machine that holds the lease.
//!
//! A commit is added to the log, and only then to the cache that the core reads. Commits run on a thread and a connection
//! of their own. After any failure the store is dropped, and the machine is a follower again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::thread::Builder;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use waypost_core::{StoreError, Tables, WriteBatch};

use super::cache::Cache;
use super::lease::{self, Term};
use super::log::{self, Appender, Writes};
use super::session::{Location, Session};
use super::trimming::OtherHalf;
use super::{PostgresError, Result};
use crate::driver::store::thread::JoinOnDrop;
use crate::driver::store::view::SharedView;
use crate::driver::store::{Dump, SpaceJob, Store, Volume};

/// A site that commits nothing for this long counts as idle.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// An open store. Dropping it waits for the cache to close, and then gives up the lease.
pub(super) struct PostgresStore {
    lease: AbortOnDropHandle<PostgresError>,
    view: SharedView,
    volume: Arc<Volume>,
    is_committing: bool,
    batches: mpsc::Sender<WriteBatch>,
    done: mpsc::Receiver<Result<()>>,
    /// Declared last so that it is dropped last: the thread ends only after `done` has been dropped.
    thread: JoinOnDrop,
}

impl PostgresStore {
    /// Opens the store. `session` has claimed the lease for `term`, and `cache` has replayed the whole log since.
    pub(super) fn start(
        location: Location,
        session: Session,
        term: Term,
        cache: Cache,
        volume: &Arc<Volume>,
    ) -> Result<Self> {
        let ((batches, to_write), (report, done)) = (mpsc::channel(1), mpsc::channel(1));
        let (view, runtime) =
            (cache.view().clone(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let work = async move {
            let commit = async {
                let session = location.connect().await?;
                let (appender, other_half) =
                    (Appender::prepare(&session).await?, OtherHalf::after(cache.last()));
                Committer { session, appender, term, cache, other_half }.run(to_write, &report).await
            };
            tokio::select! {
                Err(error) = commit => drop(report.send(Err(error)).await),
                () = report.closed() => {}
            }
        };
        let thread = Builder::new().name("commit".into()).spawn(move || {
            runtime.block_on(work);
            // Looking up the server's name may still be under way.
            runtime.shutdown_background();
        })?;
        Ok(Self {
            lease: AbortOnDropHandle::new(tokio::spawn(lease::hold(
                session,
                term,
                volume.activity().clone(),
            ))),
            view,
            volume: volume.clone(),
            is_committing: false,
            batches,
            done,
            thread: JoinOnDrop(Some(thread)),
        })
    }
}

impl Store for PostgresStore {
    fn tables(&self) -> Box<dyn Tables> {
        Box::new(self.view.clone())
    }

    fn dump(&self) -> Dump {
        Dump::new(Box::new(self.view.read().clone()))
    }

    fn write(&mut self, batch: WriteBatch) {
        assert!(!self.is_committing, "the core commits one batch at a time");
        self.is_committing = true;
        // If the thread has ended, `poll_committed` reports the error.
        let _ = self.batches.try_send(batch);
    }

    fn is_committing(&self) -> bool {
        self.is_committing
    }

    fn poll_committed(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StoreError>> {
        if let Poll::Ready(ended) = Pin::new(&mut self.lease).poll(context) {
            let cause = ended.expect("renewing the lease does not panic");
            if matches!(cause, PostgresError::Stalled) {
                self.abandon();
            }
            return Poll::Ready(Err(cause.into()));
        }
        let done = ready!(self.done.poll_recv(context));
        self.is_committing = false;
        Poll::Ready(
            done.map_or_else(|| Err(StoreError::Disk("the commit thread has died".into())), |done| Ok(done?)),
        )
    }

    fn space_job(&self) -> SpaceJob {
        self.volume.space_job(self.view.read().live())
    }

    fn abandon(&mut self) {
        self.thread.0 = None;
    }
}

struct Committer {
    session: Session,
    appender: Appender,
    term: Term,
    cache: Cache,
    other_half: OtherHalf,
}

impl Committer {
    /// Commits batches until the store is dropped or fails. Between them, it trims the log and maintains the cache.
    async fn run(
        mut self,
        mut batches: mpsc::Receiver<WriteBatch>,
        report: &mpsc::Sender<Result<()>>,
    ) -> Result<()> {
        let mut idle_from = Instant::now() + IDLE_AFTER;
        loop {
            let is_copying = matches!(self.other_half, OtherHalf::Needed(_));
            let look_at = if is_copying { idle_from } else { Instant::now() + IDLE_AFTER };
            match timeout_at(look_at.min(self.cache.next_maintenance().unwrap_or(look_at)), batches.recv())
                .await
            {
                Ok(Some(batch)) => {
                    self.commit(Some(&batch)).await?;
                    let _ = report.send(Ok(())).await;
                    idle_from = Instant::now() + IDLE_AFTER;
                }
                Ok(None) => return Ok(()),
                Err(_) if Instant::now() >= idle_from => self.commit(None).await?,
                Err(_) => {}
            }
            self.cache.maintain()?;
            self.truncate().await?;
        }
    }

    /// Adds an entry with `writes`. With none, it adds an entry only if there are rows to copy.
    async fn commit(&mut self, writes: Option<&Writes>) -> Result<()> {
        let (mut header, view, none) = (self.cache.last().next(self.term), self.cache.view(), Writes::new());
        let (size, live) = (writes.map(|it| it.values().flatten().map(Bytes::len).sum()), view.read().live());
        let copies = self.other_half.plan(&mut header, (view, live), size)?;
        if writes.is_some() || copies.is_some() {
            let writes = writes.unwrap_or(&none);
            let header =
                self.appender.append(&self.session, header, &copies.unwrap_or_default(), writes).await?;
            self.cache.apply(header.number, header, writes.clone())?;
        }
        Ok(())
    }

    async fn truncate(&mut self) -> Result<()> {
        if matches!(self.other_half, OtherHalf::Unneeded(from) if from <= Instant::now()) {
            if log::truncate(&self.session, self.term, 1 - self.cache.last().half).await? {
                self.other_half = OtherHalf::Empty;
            } else {
                self.session.end_stuck_sessions().await?;
                self.other_half = OtherHalf::unneeded();
            }
        }
        Ok(())
    }
}
