//! Time-outs, in two stages.
//!
//! When a time-out passes, the client asks the agent to withdraw the request, and the answer says for certain what was
//! done. The client gives up only if that answer does not come within [`GRACE`].

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// How long an agent may take to confirm a withdrawal, or the verdicts of a client that closes.
pub(super) const GRACE: Duration = Duration::from_secs(3);

/// What to do when a [`Deadline`] fires.
pub(super) enum OnTimeout {
    /// The time-out has passed. Ask the agent to withdraw the request.
    Withdraw,
    /// The grace period has passed too. Stop waiting.
    GiveUp,
}

/// A time-out that starts when it is first polled, so that a result which is ready at once needs no timer.
pub(super) struct Deadline {
    limit: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    passed: bool,
}

impl Deadline {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self { limit, timer: None, passed: false }
    }

    /// Restarts the timer, because an answer has arrived.
    pub(super) fn progress(&mut self) {
        self.timer = None;
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<OnTimeout> {
        let Some(limit) = self.limit else { return Poll::Pending };
        let wait = if self.passed { GRACE } else { limit };
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(wait))).as_mut().poll(cx));
        self.timer = None;
        let had_passed = std::mem::replace(&mut self.passed, true);
        Poll::Ready(if had_passed { OnTimeout::GiveUp } else { OnTimeout::Withdraw })
    }
}
