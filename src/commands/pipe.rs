//! Finds out how much of stdout its reader has taken, so that a message is not acknowledged while it lies in a pipe whose
//! reader may die.

use std::io::stdout;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;
use tokio::time::{Instant, sleep};
use waypost_mcl::Backoff;

use crate::terminal::is_captured;

/// How long a reader may take to start. One that takes longer is assumed to wait for this process to exit first.
const PATIENCE: Duration = Duration::from_secs(1);

/// The pauses between two looks at the pipe. No event says that a pipe has been read.
const LOOKING: Backoff = Backoff { first: Duration::from_millis(1), longest: Duration::from_millis(20) };

/// What is known about the reader of stdout.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// Stdout is not a pipe, or its reader has not started in time. Whatever is written counts as read.
    Unwatched,
    /// The reader has taken nothing yet.
    Starting,
    Reading,
}

/// The reader has closed the pipe.
#[derive(Debug, thiserror::Error)]
#[error("the reader of stdout has gone; check the command that the output is piped to")]
pub(super) struct Gone;

impl Reader {
    pub(super) fn of_stdout() -> Self {
        let is_pipe = fstat(stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo);
        if is_pipe && !is_captured() { Self::Starting } else { Self::Unwatched }
    }

    /// Waits until fewer than `before` of the bytes that have been written are unread, and returns how many are.
    pub(super) async fn advance(&mut self, before: u64) -> Result<u64, Gone> {
        let (began, mut looks) = (Instant::now(), 0);
        while *self != Self::Unwatched {
            // The reader may take its last bytes and then close the pipe, so the count must come second.
            let (is_closed, unread) = (is_closed(), ioctl_fionread(stdout()).unwrap_or(0));
            if unread < before {
                *self = Self::Reading;
                return Ok(unread);
            } else if is_closed {
                return Err(Gone);
            } else if *self == Self::Starting && began.elapsed() > PATIENCE {
                *self = Self::Unwatched;
            }
            sleep(LOOKING.after(looks)).await;
            looks = looks.saturating_add(1);
        }
        Ok(0)
    }
}

fn is_closed() -> bool {
    let stdout = stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::ERR)
}
