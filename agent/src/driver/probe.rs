//! Asking the file system something from the core's thread, which must not hang when the disk does.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

/// How long the first answer is waited for, when there is no earlier one to go by, and how long each later one.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(50));

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// A thread that does one short job at a time.
pub(super) struct Probe<T> {
    jobs: SyncSender<Job<T>>,
    answers: Receiver<T>,
    patience: Duration,
    is_overdue: bool,
}

impl<T: Send + 'static> Probe<T> {
    pub(super) fn new(name: &str) -> io::Result<Self> {
        let ((jobs, to_do), (answer, answers)) = (sync_channel::<Job<T>>(1), sync_channel(1));
        thread::Builder::new()
            .name(name.into())
            .spawn(move || to_do.iter().try_for_each(|job| answer.send(job())))?;
        Ok(Self { jobs, answers, patience: PATIENCE.0, is_overdue: false })
    }

    /// Returns the latest answer that has not been returned yet: that of `job`, if it is quick, or else that of an
    /// earlier job which was not. While an earlier job is still running, it returns `None` at once.
    pub(super) fn ask(&mut self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let late = if self.is_overdue { Some(self.answers.try_recv().ok()?) } else { None };
        self.jobs.send(Box::new(job)).expect("no job panics");
        let answer = self.answers.recv_timeout(std::mem::replace(&mut self.patience, PATIENCE.1)).ok();
        self.is_overdue = answer.is_none();
        answer.or(late)
    }
}
