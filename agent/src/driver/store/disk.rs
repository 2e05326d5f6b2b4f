//! The [`Store`] in the site's folder, which is the default.
//!
//! The core reads it on the event loop's thread. Commits run one at a time on a thread of their own, so that links and
//! clients are served while the disk works.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::task::{Context, Poll, ready};
use std::thread::{Builder, JoinHandle};

use tokio::sync::mpsc;

use super::thread::CommitThread;
use super::view::SharedView;
use super::volume::{self, Volume};
use super::writer::Writer;
use super::{Dump, SpaceJob, Store, raw_reader};
use waypost_core::{StoreError, Tables, WriteBatch};

/// An open store. Dropping it waits for the commit in flight, and closes the files.
pub(in crate::driver) struct DiskStore {
    view: SharedView,
    done: mpsc::Receiver<Result<(), StoreError>>,
    is_committing: bool,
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
        Ok(Self { view, done, is_committing: false, volume: volume.clone(), batches, thread })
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
        // If the thread has died, `poll_committed` reports the error.
        let _ = self.batches.try_send(batch);
    }

    fn is_committing(&self) -> bool {
        self.is_committing
    }

    fn poll_committed(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StoreError>> {
        let done = ready!(self.done.poll_recv(context));
        self.is_committing = false;
        Poll::Ready(done.unwrap_or_else(|| Err(StoreError::Disk("the commit thread has died".into()))))
    }

    fn space_job(&self) -> SpaceJob {
        let (volume, live) = (self.volume.clone(), self.view.read().live());
        let spare = move || volume.activity().during(|| volume.spare(volume::reserve_for(live)));
        let space_in_files = self.volume.most_rows().saturating_sub(live);
        Box::new(move || spare().min(space_in_files))
    }

    fn abandon(&mut self) {
        self.thread.0 = None;
    }
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
