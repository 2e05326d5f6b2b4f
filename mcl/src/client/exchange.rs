//! One request to the agent, with its answers and its time-out. Every operation but consuming and settling is built on
//! [`Exchange`].

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::deadline::{Deadline, OnTimeout};
use super::state::OnNotice;
use super::{Client, Result};
use crate::protocol::{Answer, Request, RequestId};

/// An open request. Dropping it withdraws the request.
pub(super) struct Exchange {
    client: Client,
    id: RequestId,
    answers: mpsc::Receiver<Answer>,
    deadline: Deadline,
}

impl Exchange {
    pub(super) fn start(client: &Client, request: &Request, timeout: Option<Duration>) -> Result<Self> {
        Self::start_with_notices(client, request, timeout, None)
    }

    /// As [`start`](Self::start), and passes the agent's notices about the request to `on_notice`.
    pub(super) fn start_with_notices(
        client: &Client,
        request: &Request,
        timeout: Option<Duration>,
        on_notice: Option<OnNotice>,
    ) -> Result<Self> {
        let (id, answers) = client.with(|state| {
            state.ask(request).inspect(|(id, _)| {
                *state.on_notice(*id).expect("the request has just been opened") = on_notice
            })
        })?;
        Ok(Self { client: client.clone(), id, answers, deadline: Deadline::new(timeout) })
    }

    pub(super) fn id(&self) -> RequestId {
        self.id
    }

    pub(super) fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<Result<Answer>> {
        loop {
            if let Poll::Ready(answer) = self.answers.poll_recv(cx) {
                self.deadline.progress();
                return Poll::Ready(
                    answer.ok_or_else(|| self.client.with(|state| state.why_unanswered(self.id))),
                );
            }
            match ready!(self.deadline.poll(cx)) {
                OnTimeout::Withdraw => self.client.with(|state| state.withdraw(self.id))?,
                OnTimeout::GiveUp => {
                    return Poll::Ready(Err(self.client.with(|state| state.give_up(self.id))));
                }
            }
        }
    }

    /// Waits for the answer to a request that has only one.
    pub(super) async fn answer(mut self) -> Result<Answer> {
        poll_fn(|cx| self.poll_answer(cx)).await
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // An error here means that the agent is unreachable, and there is no caller left to tell.
        let _ = self.client.with(|state| state.withdraw(self.id));
    }
}

impl Client {
    /// Sends a request that has only one answer, and waits for that answer.
    pub(super) async fn ask(&self, request: &Request, timeout: Option<Duration>) -> Result<Answer> {
        Exchange::start(self, request, timeout)?.answer().await
    }
}

type Work<T> = BoxFuture<'static, Result<T>>;

/// An operation that starts when it is awaited, and yields a `T`.
///
/// If the agent is unreachable, the operation waits for it to return, unless it has a [`timeout`](Self::timeout).
/// Dropping the future withdraws the request, but does not undo what the agent has already done.
#[must_use = "nothing happens until this is awaited"]
pub struct Query<T> {
    start: Box<dyn FnOnce(Option<Duration>) -> Work<T> + Send>,
    timeout: Option<Duration>,
}

impl<T: 'static> Query<T> {
    pub(super) fn new(client: &Client, request: Request, read: fn(Answer) -> Result<T>) -> Self {
        let client = client.clone();
        Self::of(async move |timeout| read(client.ask(&request, timeout).await?))
    }

    /// A query that runs `work`, which is given the time-out.
    pub(super) fn of<F>(work: impl FnOnce(Option<Duration>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Self { start: Box::new(|timeout| Box::pin(work(timeout))), timeout: None }
    }

    /// Gives up after this long without an answer. The kind of the error says what is known:
    ///
    /// - [`TimedOut`](crate::ErrorKind::TimedOut): the agent had no result in time.
    /// - [`NoAgent`](crate::ErrorKind::NoAgent): the agent did not answer, and nothing was changed.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown): the agent did not answer, and may have made the change.
    ///
    /// The client waits up to three seconds more, for the agent to confirm that the request is withdrawn.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.timeout = limit.into();
        self
    }
}

impl<T> IntoFuture for Query<T> {
    type Output = Result<T>;
    type IntoFuture = Work<T>;

    fn into_future(self) -> Self::IntoFuture {
        (self.start)(self.timeout)
    }
}
