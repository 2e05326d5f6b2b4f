//! The commit thread, which [`Store`](super::Store) starts.
//!
//! Between commits the thread maintains the store's file: it puts the file back if it has been removed, frees unused
//! pages, and shrinks it.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::file::{File, Snapshot};
use super::writer::Writer;
use waypost_core::WriteBatch;

/// How often an idle store checks whether its file has been removed or overwritten.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The first pause after a failed attempt to put a removed store back. The pause doubles each time.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The longest pause between those attempts.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);

/// What the commit thread reports to the store.
pub(super) enum Done {
    Committed(Snapshot),
    /// The rows have moved to a new file. This holds a snapshot of the new file, and the old file for the store to
    /// close.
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
        // Closing a file that has been deleted would destroy its contents.
        if let Err(error) = self.writer.save_if_removed() {
            tracing::error!("the store has been removed and cannot be put back, so it is lost: {error}");
        }
        if let Some(error) = failure {
            let _ = self.report.blocking_send(Err(error));
        }
    }

    /// Commits a batch if one arrives, and does any maintenance that is due. Returns whether the store is still in use.
    fn turn(&mut self) -> Result<bool, redb::Error> {
        let left = |at: Instant| at.saturating_duration_since(Instant::now());
        let is_due = |at: Option<Instant>| at.is_some_and(|at| left(at).is_zero());
        let deadlines = [self.writer.shrink_at(), self.writer.trim_at()].into_iter().flatten();
        let batch = self.batches.recv_timeout(deadlines.map(left).fold(CHECK_EVERY, Duration::min));
        self.writer.file.check_not_overwritten()?;
        // Trim after the wait: only now is the core sure to have dropped its snapshot of the commit before the last.
        if is_due(self.writer.trim_at()) {
            self.writer.trim()?;
        }
        match &batch {
            Ok(batch) => self.writer.commit(batch)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
        }
        let removed = self.keep_at_path()?;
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

    /// Sends a report. An error means that the store has been dropped, which the next turn detects.
    fn tell(&self, done: Done) {
        let _ = self.report.blocking_send(Ok(done));
    }

    /// Makes sure that a restart would find every commit, by putting the file back if it has been removed. Returns the
    /// old file if a copy was made.
    ///
    /// The open file may hold the only copy of the messages, so this keeps trying for as long as the store is in use.
    fn keep_at_path(&mut self) -> Result<Option<File>, redb::Error> {
        let mut pause = FIRST_RETRY_PAUSE;
        while !self.writer.is_at_path()? {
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
                std::thread::sleep(FIRST_RETRY_PAUSE);
            }
            pause = waypost_mcl::Backoff { first: FIRST_RETRY_PAUSE, longest: MAX_RETRY_PAUSE }.next(pause);
        }
        Ok(None)
    }
}
