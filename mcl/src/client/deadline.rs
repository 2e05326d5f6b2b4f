//! Time-outs. When one passes the request is withdrawn, and the agent's answer to that says for certain what
//! was done. Only if that answer does not come either is the request given up.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// How long an agent may take to confirm a withdrawal, or the verdicts of a client that closes.
pub(super) const GRACE: Duration = Duration::from_secs(3);

pub(super) enum Alarm {
    Withdraw,
    GiveUp,
}

/// A time-out that starts when it is first polled, so that what is ready at once costs no timer.
pub(super) struct Deadline {
    limit: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    passed: bool,
}

impl Deadline {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self { limit, timer: None, passed: false }
    }

    /// Starts the wait afresh, because something has come.
    pub(super) fn progress(&mut self) {
        self.timer = None;
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Alarm> {
        let Some(limit) = self.limit else { return Poll::Pending };
        let wait = if self.passed { GRACE } else { limit };
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(wait))).as_mut().poll(cx));
        self.timer = None;
        Poll::Ready(if std::mem::replace(&mut self.passed, true) { Alarm::GiveUp } else { Alarm::Withdraw })
    }
}
