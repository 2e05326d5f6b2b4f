//! Runs short file system queries on another thread, so that the event loop does not hang when the disk does.
//!
//! The free space measurement and the checkup of the site's folder each have one such thread.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

/// How long to wait for the first job. The wait is longer because the caller has no earlier result to use.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);

/// How long to wait for each later job.
const TIMEOUT: Duration = Duration::from_millis(50);

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// A thread that runs one short job at a time.
pub(super) struct WorkerThread<T> {
    jobs: SyncSender<Job<T>>,
    answers: Receiver<T>,
    timeout: Duration,
    is_overdue: bool,
}

impl<T: Send + 'static> WorkerThread<T> {
    pub(super) fn new(name: &str) -> io::Result<Self> {
        let ((jobs, to_do), (answer, answers)) = (sync_channel::<Job<T>>(1), sync_channel(1));
        thread::Builder::new()
            .name(name.into())
            .spawn(move || to_do.iter().try_for_each(|job| answer.send(job())))?;
        Ok(Self { jobs, answers, timeout: FIRST_TIMEOUT, is_overdue: false })
    }

    /// Starts `job` and waits briefly for its result.
    ///
    /// If `job` is slow, this returns the late result of an earlier job, or `None` if there is none. While an earlier
    /// job is still running, `job` is dropped and `None` is returned at once.
    pub(super) fn ask(&mut self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let late = if self.is_overdue { Some(self.answers.try_recv().ok()?) } else { None };
        self.jobs.send(Box::new(job)).expect("no job panics");
        let answer = self.answers.recv_timeout(std::mem::replace(&mut self.timeout, TIMEOUT)).ok();
        self.is_overdue = answer.is_none();
        answer.or(late)
    }
}
