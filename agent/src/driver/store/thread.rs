//! The thread that commits. Between commits it looks after the store's file: its name, its free pages and its size.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::file::{File, Snapshot};
use super::writer::Writer;
use crate::core::WriteBatch;

/// How often an idle store looks whether its file has been removed or overwritten.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The first and the longest pause before a store that could not be put back is tried again.
const PUTTING_BACK: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// What the thread has done.
pub(super) enum Done {
    Committed(Snapshot),
    /// The rows are in another file now, and this was the old one.
    Moved(Snapshot, Box<File>),
}

pub(super) struct CommitThread {
    pub(super) writer: Writer,
    pub(super) batches: Receiver<WriteBatch>,
    pub(super) report: mpsc::Sender<Result<Done, redb::Error>>,
}

impl CommitThread {
    /// Commits batches until the store is dropped or fails.
    pub(super) fn run(mut self) {
        let failure = loop {
            match self.turn() {
                Ok(true) => {}
                Ok(false) => break None,
                Err(error) => break Some(error),
            }
        };
        // Closing a file that has no name would destroy it.
        if let Err(error) = self.writer.save_if_removed() {
            tracing::error!("the store has been removed and cannot be put back, so it is lost: {error}");
        }
        if let Some(error) = failure {
            let _ = self.report.blocking_send(Err(error));
        }
    }

    /// Commits a batch if one comes, and does the chores that are due. Returns whether the store is still in use.
    fn turn(&mut self) -> Result<bool, redb::Error> {
        let left = |at: Instant| at.saturating_duration_since(Instant::now());
        let is_due = |at: Option<Instant>| at.is_some_and(|at| left(at).is_zero());
        let chores = [self.writer.shrink_at(), self.writer.trim_at()].into_iter().flatten();
        let batch = self.batches.recv_timeout(chores.map(left).fold(LOOK_EVERY, Duration::min));
        self.writer.file.check_not_overwritten()?;
        // Only now has the core surely let go of the commit before the last.
        if is_due(self.writer.trim_at()) {
            self.writer.trim()?;
        }
        match &batch {
            Ok(batch) => self.writer.commit(batch)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
        }
        let removed = self.keep_name()?;
        if batch.is_ok() {
            self.tell(Done::Committed(self.writer.snapshot()?));
        }
        let old = match removed {
            None if is_due(self.writer.shrink_at()) && !self.report.is_closed() => self.writer.shrink()?,
            removed => removed,
        };
        if let Some(old) = old {
            self.tell(Done::Moved(self.writer.snapshot()?, Box::new(old)));
        }
        Ok(true)
    }

    /// If the store has been dropped, the next turn finds that out.
    fn tell(&self, done: Done) {
        let _ = self.report.blocking_send(Ok(done));
    }

    /// Returns once a restart would find all that has been committed, with the old file if it had to be copied. The
    /// open file may be the only one that holds the messages, so this does not give up while the store is in use.
    fn keep_name(&mut self) -> Result<Option<File>, redb::Error> {
        let mut pause = PUTTING_BACK.0;
        while !self.writer.has_name()? {
            self.writer.volume().check_folder()?;
            match self.writer.put_back() {
                Ok(()) => return self.writer.reopen().map(Some),
                Err(error) if self.report.is_closed() => return Err(error.into()),
                Err(error) => tracing::error!(
                    "the store has been removed, and cannot be put back: {error}. Nothing is accepted until it can \
                     be, and stopping the agent before that loses the store. Trying again in {pause:?}"
                ),
            }
            let until = Instant::now() + pause;
            while Instant::now() < until && !self.report.is_closed() {
                std::thread::sleep(PUTTING_BACK.0);
            }
            pause = PUTTING_BACK.1.min(2 * pause);
        }
        Ok(None)
    }
}
