//! The delivery loop with which doors and `waypost serve` pass a queue's messages to a backend: a command, a web
//! service, a CORBA server or a folder.
//!
//! The loop enforces the rule that all doors share: an attempt counts against a message only if the message may be at
//! fault. While the backend is down or busy, messages stay in their queue, in order, and use no attempts.

use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use futures_util::{FutureExt, TryStreamExt};
use tokio::time::{sleep, timeout};
use waypost_mcl::{Client, Consumer, Delivery, Error, Message, MessageId, Settling, SiteName, Upload};

use crate::body::PreparedBody;
pub use crate::door::Closing;
use crate::door::pause;

/// The longest pause between two attempts at a message.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The longest pause between two tries during an outage, unless the backend asks for a longer one.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(5);

/// How long a worker waits for a message before it counts as idle.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// How long a stopping process waits for the agent to confirm a verdict.
const VERDICT_GRACE: Duration = Duration::from_secs(2);

/// The result of one attempt at a message. The reasons are logged, so any text from a backend must be escaped.
pub enum Attempt {
    /// The message was processed, and this is the reply.
    Done(PreparedBody),
    /// The attempt failed, perhaps after the work was done. It counts against the message's attempts.
    Failed(String),
    /// The message can never be processed, and becomes a dead letter.
    Rejected(String),
    /// The backend is unavailable, through no fault of the message. The attempt does not count.
    Outage(Outage),
    /// The attempt was cut short because the process is stopping. It does not count.
    Interrupted,
}

/// The backend cannot take messages at present.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Outage {
    /// The error that was observed.
    pub cause: String,
    /// The pause that a busy backend asked for, which is zero if it named none. `None` means that the backend is down.
    pub asked: Option<Duration>,
}

impl Outage {
    /// An outage in which the backend cannot be reached.
    pub fn down(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), asked: None }
    }

    /// An outage in which the backend answers that it is busy, and may say for how long.
    pub fn busy(cause: impl ToString, asked: Option<Duration>) -> Self {
        Self { cause: cause.to_string(), asked: Some(asked.unwrap_or_default()) }
    }

    /// How long to wait before the next try, after `earlier` tries in this outage.
    pub fn pause(&self, earlier: u32) -> Duration {
        pause(earlier, LONGEST_OUTAGE_PAUSE).max(self.asked.unwrap_or_default())
    }
}

/// Processes a batch of messages for a door. A door that processes one message at a time implements [`Handler`]
/// instead.
pub trait BatchHandler: Sync {
    /// Attempts a prefix of `batch`, and returns one result for each message attempted. An implementation must attempt
    /// at least one message, and must stop at the first failure or outage. The future is dropped at the time limit.
    fn attempt_batch(&self, client: &Client, batch: &[Delivery])
    -> impl Future<Output = Vec<Attempt>> + Send;

    /// Whether the message is safe to process twice. If not, it becomes a dead letter once it may have been processed.
    fn may_repeat(&self, _: &Message) -> bool {
        true
    }

    /// Checks whether the backend is available again, during an outage. No message is leased until this succeeds.
    fn probe(&self) -> impl Future<Output = Result<(), Outage>> + Send {
        async { Ok(()) }
    }

    /// Called once the agent has committed that these messages are done, so that none will be delivered again.
    fn confirmed(&self, _: Vec<MessageId>) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Processes one message at a time for a door.
pub trait Handler: Sync {
    /// Makes one attempt at a message. The future is dropped at the time limit.
    fn attempt(&self, client: &Client, delivery: &Delivery) -> impl Future<Output = Attempt> + Send;

    /// See [`BatchHandler::may_repeat`].
    fn may_repeat(&self, _: &Message) -> bool {
        true
    }

    /// See [`BatchHandler::probe`].
    fn probe(&self) -> impl Future<Output = Result<(), Outage>> + Send {
        async { Ok(()) }
    }
}

impl<H: Handler> BatchHandler for H {
    async fn attempt_batch(&self, client: &Client, batch: &[Delivery]) -> Vec<Attempt> {
        vec![self.attempt(client, &batch[0]).await]
    }

    fn may_repeat(&self, message: &Message) -> bool {
        Handler::may_repeat(self, message)
    }

    fn probe(&self) -> impl Future<Output = Result<(), Outage>> + Send {
        Handler::probe(self)
    }
}

/// The settings of a [`Worker`].
#[derive(Clone, Copy)]
pub struct WorkerOptions {
    /// The most messages in a batch. The worker never waits for a batch to fill.
    pub batch: usize,
    /// The longest that an attempt may take.
    pub time_limit: Option<Duration>,
    /// How long to wait for the agent to confirm a verdict.
    pub confirm_timeout: Option<Duration>,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self { batch: 1, time_limit: None, confirm_timeout: None }
    }
}

/// Why a worker stopped before it was told to. The caller must drop the consumer, which returns any prefetched messages
/// to the queue.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    /// The backend is unavailable. The worker's messages are back in the queue, in order.
    #[error(transparent)]
    Outage(Outage),
    /// A message in a batch failed. It is back in the queue with the rest of the batch, to be retried at once.
    #[error("a message must be tried again")]
    Retry,
    /// The agent refused a request, or a timeout passed.
    #[error(transparent)]
    Client(#[from] Error),
}

/// A verdict that the agent has yet to confirm.
struct Verdict {
    settling: Settling,
    id: MessageId,
    site: SiteName,
    is_done: bool,
    _reply: Option<Upload>,
}

/// An event that a worker reports to its owner.
pub enum Report {
    /// The backend was reached, whether or not it processed the message successfully.
    Reached,
    /// The backend is unavailable, and the message is about to return to the queue.
    Outage(Outage),
    /// No message has arrived for a while.
    Idle,
    /// Something went wrong with one message. The text is for the log.
    Problem(String),
}

/// Passes messages to a handler, a batch at a time, and settles each according to the result.
pub struct Worker<'a, H> {
    /// The connection to the agent.
    pub client: &'a Client,
    /// The handler that processes the messages.
    pub handler: &'a H,
    /// The worker's settings.
    pub options: WorkerOptions,
    /// The signals that tell the worker to stop.
    pub closing: &'a Closing,
    /// The callback for the worker's events.
    pub report: &'a (dyn Fn(Report) + Sync),
}

impl<H: BatchHandler> Worker<'_, H> {
    /// Processes messages until closing begins, and then finishes the attempt in progress.
    pub async fn work(&self, messages: &mut Consumer) -> Result<(), Halt> {
        let mut verdicts = Vec::new();
        loop {
            // The verdicts and the next lease are awaited together, so that they share a commit. Only a failed verdict
            // cancels the other wait.
            let next = async { Ok(self.closing.begun.run_until_cancelled(self.next(messages)).await) };
            let ((), next) = try_join(self.confirm(std::mem::take(&mut verdicts)), next).await?;
            let Some(first) = next.transpose()?.flatten() else { return Ok(()) };
            let mut batch = vec![first];
            while batch.len() < self.options.batch
                && let Some(Ok(Some(next))) = messages.try_next().now_or_never()
            {
                batch.push(next);
            }
            if let Err(halt) = self.handle(batch, &mut verdicts).await {
                self.confirm(verdicts).await?;
                return Err(halt);
            }
        }
    }

    async fn next(&self, messages: &mut Consumer) -> Result<Option<Delivery>, Error> {
        if let Ok(next) = timeout(IDLE_AFTER, messages.try_next()).await {
            return next;
        }
        (self.report)(Report::Idle);
        messages.try_next().await
    }

    /// Attempts the messages of a batch and settles them. Any that were not attempted are released.
    async fn handle(&self, mut batch: Vec<Delivery>, verdicts: &mut Vec<Verdict>) -> Result<(), Halt> {
        let mut outcome = Ok(());
        while !batch.is_empty() && outcome.is_ok() && !self.closing.begun.is_cancelled() {
            let attempts = self.attempt(&batch).await;
            for (delivery, attempt) in batch.drain(..attempts.len()).zip(attempts).collect::<Vec<_>>() {
                let (verdict, halt) = self.settle(delivery, attempt).await;
                verdicts.push(verdict);
                outcome = halt.map_or(outcome, Err);
            }
        }
        batch.into_iter().for_each(|untouched| drop(untouched.release()));
        outcome
    }

    /// Runs the handler within its time limit. A message is delivered only after its lease is on disk, so attempt
    /// number 1 really is the first.
    async fn attempt(&self, batch: &[Delivery]) -> Vec<Attempt> {
        let may_repeat = |delivery: &Delivery| self.handler.may_repeat(delivery.message());
        // A message that must not be repeated is attempted alone, so that a failure puts only one message in doubt.
        let batch = &batch[..batch.iter().take_while(|delivery| may_repeat(delivery)).count().max(1)];
        let limit = self.options.time_limit.unwrap_or(Duration::MAX);
        let work = timeout(limit, self.handler.attempt_batch(self.client, batch)).map(|attempts| {
            let too_long = || format!("the attempt took more than {}", humantime::format_duration(limit));
            attempts.unwrap_or_else(|_| vec![Attempt::Failed(too_long())])
        });
        if may_repeat(&batch[0]) {
            let attempts = self.closing.abort.run_until_cancelled(work).await;
            return attempts.unwrap_or_else(|| batch.iter().map(|_| Attempt::Interrupted).collect());
        }
        let attempt = match batch[0].attempt() {
            1 => work.await.remove(0),
            _ => Attempt::Failed("the agent stopped during an earlier attempt".into()),
        };
        vec![match attempt {
            Attempt::Failed(why) => {
                Attempt::Rejected(format!("it may have been carried out, and must not be repeated: {why}"))
            }
            attempt => attempt,
        }]
    }

    /// Settles a delivery according to its attempt, and returns whether the worker must halt.
    async fn settle(&self, delivery: Delivery, attempt: Attempt) -> (Verdict, Option<Halt>) {
        let (id, site, number) = (delivery.message().id.clone(), self.client.site(), delivery.attempt());
        let (is_done, mut upload, mut halt) = (matches!(attempt, Attempt::Done(_)), None, None);
        if !matches!(attempt, Attempt::Outage(_) | Attempt::Interrupted) {
            (self.report)(Report::Reached);
        }
        let settling = match attempt {
            Attempt::Done(reply) => {
                upload = reply.upload;
                delivery.reply(reply.content)
            }
            Attempt::Failed(why) => {
                (self.report)(Report::Problem(format!("{id}: attempt {number} failed: {why}")));
                // As after a nack, the first retry is immediate. Before a later one it is the worker that pauses, so that
                // the message keeps its place.
                if number > 1 {
                    self.closing.begun.run_until_cancelled(sleep(pause(number - 1, LONGEST_PAUSE))).await;
                }
                halt = (self.options.batch > 1).then_some(Halt::Retry);
                delivery.fail(why, true)
            }
            Attempt::Rejected(why) => {
                (self.report)(Report::Problem(format!("{id}: failed permanently: {why}")));
                delivery.reject(why)
            }
            Attempt::Outage(outage) => {
                (self.report)(Report::Outage(outage.clone()));
                halt = Some(Halt::Outage(outage));
                delivery.release()
            }
            Attempt::Interrupted => {
                (self.report)(Report::Problem(format!(
                    "{id}: the attempt was cut short by a stop, and the message will be delivered again"
                )));
                delivery.interrupt()
            }
        };
        (Verdict { settling, id, site, is_done, _reply: upload }, halt)
    }

    async fn confirm(&self, verdicts: Vec<Verdict>) -> Result<(), Halt> {
        let done = try_join_all(verdicts.into_iter().map(|verdict| self.confirm_one(verdict))).await?;
        self.handler.confirmed(done.into_iter().flatten().collect()).await;
        Ok(())
    }

    /// Waits for the agent to confirm a verdict. Returns the message's id if the message is now permanently done.
    async fn confirm_one(&self, verdict: Verdict) -> Result<Option<MessageId>, Halt> {
        let Verdict { settling, id, site, is_done, _reply } = verdict;
        let confirmed = tokio::select! {
            biased;
            confirmed = settling.timeout(self.options.confirm_timeout).into_future() => confirmed,
            () = self.closing.abort.cancelled().then(|()| sleep(VERDICT_GRACE)) => Err(Error::OutcomeUnknown),
        };
        let problem = match confirmed {
            Err(Error::Lapsed | Error::OutcomeUnknown) if self.client.site() != site => {
                format!(
                    "{id}: may be delivered again at \"{site}\", because the connection to that agent was lost"
                )
            }
            Err(Error::Lapsed) => format!(
                "{id}: was also delivered to another consumer, because its lease lapsed while the agent was unreachable"
            ),
            confirmed => return Ok(confirmed.map(|()| is_done.then_some(id))?),
        };
        (self.report)(Report::Problem(problem));
        Ok(None)
    }
}
