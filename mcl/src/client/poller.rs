//! The [`Poller`], which fetches the outcome of a request from the agent that stores it.

use tokio::task::JoinHandle;

use super::{Client, Error, Query, Result};
use crate::protocol::{Answer, Request};
use crate::{Message, MessageId};

/// A handle to the outcome of one request: a reply, or an error of the kind [`Failed`](crate::ErrorKind::Failed).
///
/// The agent stores the outcome, so dropping a poller loses nothing. Save its [`id`](Self::id), and any process at the
/// site can make another with [`Client::poller`].
///
/// An outcome can be read repeatedly. The site keeps it until it is read, and then for a day if there is space. After
/// that, polling fails with [`NotFound`](crate::ErrorKind::NotFound).
#[derive(Clone, Debug)]
pub struct Poller {
    client: Client,
    id: MessageId,
}

impl Poller {
    pub(super) fn new(client: Client, id: MessageId) -> Self {
        Self { client, id }
    }

    /// The id of the request.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// Waits for the reply. If the request failed, [`Error::failure`] gives the cause.
    ///
    /// A [time-out](Query::timeout) ends only the wait. The request stays active, and can be polled again.
    pub fn wait(&self) -> Query<Message> {
        self.poll(true, |reply| reply.ok_or(Error::TimedOut))
    }

    /// Returns the reply if it has arrived, or `None` if the request has no outcome yet. A failed request is an error,
    /// as for [`wait`](Self::wait).
    pub fn try_get(&self) -> Query<Option<Message>> {
        self.poll(false, Ok)
    }

    /// Polls the agent, and tells it once the application has all of the outcome. `finish` makes the result.
    fn poll<T: 'static>(&self, wait: bool, finish: fn(Option<Message>) -> Result<T>) -> Query<T> {
        let (client, id) = (self.client.clone(), self.id.clone());
        Query::of(async move |timeout| {
            let answer = client.ask(&Request::Poll { request: id.clone(), wait }, timeout).await?;
            if matches!(&answer, Answer::Outcome(Some(outcome)) if outcome.content.large.is_none()) {
                client.with(|state| state.notify(&Request::GotOutcome(id)));
            }
            let mut reply = reply(answer)?;
            if let Some(reply) = &mut reply {
                client.load(reply).await?;
            }
            finish(reply)
        })
    }

    /// Spawns a task that waits for the outcome and calls `handler` with it. Aborting the task stops the wait; dropping
    /// its handle does not.
    pub fn on_outcome<T: Send + 'static>(
        &self,
        handler: impl FnOnce(Result<Message>) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let outcome = self.wait();
        tokio::spawn(async move { handler(outcome.await) })
    }
}

fn reply(answer: Answer) -> Result<Option<Message>> {
    let Answer::Outcome(message) = answer else { return Err(Error::from_answer(answer)) };
    match message.as_ref().and_then(|message| message.outcome.as_ref()?.failure.clone()) {
        Some(failure) => Err(Error::Failed(failure)),
        None => Ok(message),
    }
}
