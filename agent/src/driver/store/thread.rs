//! The commit thread, which [`DiskStore`](super::DiskStore) starts.
//!
//! Between commits the thread maintains the store's files: it puts them back if they have been removed, makes
//! checkpoints, and frees unused space.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::writer::Writer;
use waypost_core::{StoreError, WriteBatch};

/// How often an idle store checks whether its file has been removed or overwritten.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The first pause after a failed attempt to put a removed store back. The pause doubles each time.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The longest pause between those attempts.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);

/// Waits for a store's thread to end when it is dropped, unless the handle has been taken away.
pub(super) struct JoinOnDrop(pub(super) Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

pub(super) struct CommitThread {
    pub(super) writer: Writer,
    pub(super) batches: Receiver<WriteBatch>,
    pub(super) report: mpsc::Sender<Result<(), StoreError>>,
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
    fn turn(&mut self) -> Result<bool, StoreError> {
        let until_maintenance =
            self.writer.next_maintenance().map(|at| at.saturating_duration_since(Instant::now()));
        let batch = self.batches.recv_timeout(until_maintenance.unwrap_or(CHECK_EVERY).min(CHECK_EVERY));
        self.writer.check_not_overwritten()?;
        match &batch {
            Ok(batch) => self.writer.commit(batch)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return self.writer.empty_journal().map(|()| false),
        }
        self.keep_at_path()?;
        if batch.is_ok() {
            // An error means that the store has been dropped, which the next turn detects.
            let _ = self.report.blocking_send(Ok(()));
        }
        if !self.report.is_closed() {
            self.writer.maintain()?;
        }
        Ok(true)
    }

    /// Makes sure that a restart would find every commit, by putting back any file that has been removed.
    ///
    /// The open file may hold the only copy of the messages, so this keeps trying for as long as the store is in use.
    fn keep_at_path(&mut self) -> Result<(), StoreError> {
        let mut pause = FIRST_RETRY_PAUSE;
        while let Some(&file) = self.writer.removed()?.first() {
            self.writer.volume().check_folder()?;
            match self.writer.put_back(file) {
                Ok(copy) => {
                    self.writer.adopt(file, copy)?;
                    continue;
                }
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
        Ok(())
    }
}
