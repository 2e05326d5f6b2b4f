//! The [`Store`] in the site's folder, which is the default.
//!
//! The core reads it on the event loop's thread. Commits run one at a time on a thread of their own, so that links and
//! clients are served while the disk works.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::task::{Context, Poll};
use std::thread::Builder;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::thread::{CommitThread, JoinOnDrop};
use super::view::SharedView;
use super::volume::Volume;
use super::writer::Writer;
use super::{Dump, SpaceJob, Store, raw_reader};
use waypost_core::{StoreError, Tables, WriteBatch};

/// The event loop stays awake for up to this long during a small commit, if the last one was this quick. On a fast disk,
/// going to sleep and being woken would add about a quarter to the time that a lone message takes.
const QUICK_COMMIT: Duration = Duration::from_micros(600);

/// The most rows and bytes in a small commit. A larger one serves many messages, and the processor has better uses.
const SMALL_ROWS: usize = 24;
const SMALL_BYTES: usize = 8 << 10;

/// An open store. Dropping it waits for the commit in flight, and closes the files.
pub(in crate::driver) struct DiskStore {
    view: SharedView,
    done: mpsc::Receiver<Result<(), StoreError>>,
    is_committing: bool,
    /// When the commit in flight began, if it is small, and whether the last small one was quick.
    small_since: Option<Instant>,
    is_quick: bool,
    volume: Arc<Volume>,
    batches: SyncSender<WriteBatch>,
    /// Declared last so that it is dropped last: the thread ends only after `batches` has been dropped.
    thread: JoinOnDrop,
}

impl DiskStore {
    /// Opens the store at `path`, or creates one. This blocks on the disk.
    pub(in crate::driver) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        raw_reader::check_format(path)?;
        let writer = Writer::open(path, volume)?;
        let view = writer.view().clone();
        let ((batches, to_write), (report, done)) = (sync_channel(1), mpsc::channel(1));
        let work = CommitThread { writer, batches: to_write, report };
        let thread = JoinOnDrop(Some(Builder::new().name("commit".into()).spawn(move || work.run())?));
        Ok(Self {
            view,
            done,
            is_committing: false,
            small_since: None,
            is_quick: false,
            volume: volume.clone(),
            batches,
            thread,
        })
    }
}

impl Store for DiskStore {
    fn tables(&self) -> Box<dyn Tables> {
        Box::new(self.view.clone())
    }

    fn dump(&self) -> Dump {
        Dump::new(Box::new(self.view.read().clone()))
    }

    fn write(&mut self, batch: WriteBatch) {
        assert!(!self.is_committing, "the core commits one batch at a time");
        self.is_committing = true;
        let is_small = batch.len() <= SMALL_ROWS
            && batch.values().flatten().map(|it| it.len()).sum::<usize>() <= SMALL_BYTES;
        self.small_since = is_small.then(Instant::now);
        // If the thread has died, `poll_committed` reports the error.
        let _ = self.batches.try_send(batch);
    }

    fn is_committing(&self) -> bool {
        self.is_committing
    }

    fn poll_committed(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StoreError>> {
        let Poll::Ready(done) = self.done.poll_recv(context) else {
            if self.is_quick && self.small_since.is_some_and(|since| since.elapsed() < QUICK_COMMIT) {
                // Other threads and this one's other tasks still get their turns.
                std::thread::yield_now();
                context.waker().wake_by_ref();
            }
            return Poll::Pending;
        };
        self.is_quick = self.small_since.take().map_or(self.is_quick, |since| since.elapsed() < QUICK_COMMIT);
        self.is_committing = false;
        Poll::Ready(done.unwrap_or_else(|| Err(StoreError::Disk("the commit thread has died".into()))))
    }

    fn space_job(&self) -> SpaceJob {
        self.volume.space_job(self.view.read().live())
    }

    fn abandon(&mut self) {
        self.thread.0 = None;
    }
}
