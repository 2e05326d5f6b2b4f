//! The one loop in which doors and `waypost serve` hand a queue's messages to the other side.
//!
//! The loop owns the rule that all doors share. An attempt counts against a message only if the message may be at fault.
//! While the other side is down or asks for time, messages stay in their queue, in order, and no attempt is used.

use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use futures_util::{FutureExt, TryStreamExt};
use tokio::time::{sleep, timeout};
use waypost_mcl::{Client, Consumer, Delivery, Error, Message, MessageId, Settling, SiteName, Upload};

use crate::body::Taken;
pub use crate::door::Closing;
use crate::door::pause;

/// The longest pause between two attempts at a message.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The longest pause between two tries during an outage, unless the other side asks for more.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(5);

/// How long a worker waits for a message before it counts as idle.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// How long a process that is ending waits for an agent that does not confirm a verdict.
const LAST_VERDICT: Duration = Duration::from_secs(2);

/// What came of one attempt. Texts from a program must be escaped, for they are logged.
pub enum Attempt {
    /// It is done, and this is the reply.
    Done(Taken),
    /// It failed, perhaps after the work was done. The attempt counts.
    Failed(String),
    /// It can never be done.
    Wrong(String),
    /// It was not done, through no fault of the message. The attempt does not count.
    Outage(Outage),
    /// It was cut short because the process is ending. The attempt does not count.
    Interrupted,
}

/// The other side cannot take messages for now.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Outage {
    /// What was seen.
    pub cause: String,
    /// The time that it has asked for. With `None` it is down, and has asked for nothing.
    pub asked: Option<Duration>,
}

impl Outage {
    /// The other side cannot be reached.
    pub fn down(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), asked: None }
    }

    /// The other side has answered that it cannot do the work now, and may have said for how long.
    pub fn busy(cause: impl ToString, asked: Option<Duration>) -> Self {
        Self { cause: cause.to_string(), asked: Some(asked.unwrap_or_default()) }
    }

    /// How long to wait, after so many earlier tries in this outage.
    pub fn pause(&self, earlier: u32) -> Duration {
        pause(earlier, LONGEST_OUTAGE_PAUSE).max(self.asked.unwrap_or_default())
    }
}

/// What a door does with a batch of messages. A door that takes one at a time implements [`Handler`] instead.
pub trait BatchHandler: Sync {
    /// Makes an attempt at the first messages of a batch, and says what came of each. It must attempt at least one, and
    /// none after one that failed or met an outage. It is dropped at the time limit.
    fn attempt_batch(&self, client: &Client, batch: &[Delivery])
    -> impl Future<Output = Vec<Attempt>> + Send;

    /// Whether the work may be done twice. If not, a message that may have been done becomes a dead letter.
    fn may_repeat(&self, _: &Message) -> bool {
        true
    }

    /// Checks that the other side is there, during an outage. No message is leased until it is.
    fn probe(&self) -> impl Future<Output = Result<(), Outage>> + Send {
        async { Ok(()) }
    }

    /// The agent has committed that these messages are done, so none of them will come again.
    fn confirmed(&self, _: Vec<MessageId>) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// What a door does with one message.
pub trait Handler: Sync {
    /// Makes one attempt. It is dropped at the time limit.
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

/// How a worker works.
#[derive(Clone, Copy)]
pub struct Terms {
    /// The most messages in a batch. The worker never waits for a batch to fill.
    pub batch: usize,
    /// The longest that an attempt may take.
    pub time_limit: Option<Duration>,
    /// Whether later messages wait while a failed one pauses.
    pub keeps_order: bool,
    /// How long to wait for an agent that does not confirm a verdict.
    pub patience: Option<Duration>,
}

impl Default for Terms {
    fn default() -> Self {
        Self { batch: 1, time_limit: None, keeps_order: false, patience: None }
    }
}

/// Why a worker has stopped before it was told to. Its consumer must be dropped, which gives back what that has fetched.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    /// The messages in hand are back in their places, and must wait.
    #[error(transparent)]
    Outage(Outage),
    /// A message in a batch has failed. It is back in its place with the rest, and is to be tried again at once.
    #[error("a message must be tried again")]
    Retry,
    /// The agent has refused, or a time-out has passed.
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

/// What a worker tells of as it goes.
pub enum Report {
    /// The other side has taken a message, whatever it made of it.
    Reached,
    /// The other side cannot take a message, which is about to go back to its place.
    Outage(Outage),
    /// No message has come for a while.
    Idle,
    /// Something has gone wrong with one message.
    Problem(String),
}

/// Hands messages to a handler, a batch at a time.
pub struct Worker<'a, H> {
    /// The connection that the messages come by.
    pub client: &'a Client,
    /// What is done with them.
    pub handler: &'a H,
    /// How they are done.
    pub terms: Terms,
    /// When to end.
    pub closing: &'a Closing,
    /// Who is told.
    pub report: &'a (dyn Fn(Report) + Sync),
}

impl<H: BatchHandler> Worker<'_, H> {
    /// Works until it is closing, and then finishes the messages in hand.
    pub async fn work(&self, messages: &mut Consumer) -> Result<(), Halt> {
        let mut verdicts = Vec::new();
        loop {
            // A verdict and the next lease share a commit. Only the verdict's failure cuts the other wait short.
            let next = async { Ok(self.closing.begun.run_until_cancelled(self.next(messages)).await) };
            let ((), next) = try_join(self.confirm(std::mem::take(&mut verdicts)), next).await?;
            let Some(first) = next.transpose()?.flatten() else { return Ok(()) };
            let mut batch = vec![first];
            while batch.len() < self.terms.batch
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

    /// Gives a verdict on every message of a batch.
    async fn handle(&self, mut batch: Vec<Delivery>, verdicts: &mut Vec<Verdict>) -> Result<(), Halt> {
        let mut outcome = Ok(());
        while !batch.is_empty() && outcome.is_ok() && !self.closing.begun.is_cancelled() {
            let attempts = self.attempt(&batch).await;
            for (delivery, attempt) in batch.drain(..attempts.len()).zip(attempts).collect::<Vec<_>>() {
                let (verdict, halt) = self.judge(delivery, attempt).await;
                verdicts.push(verdict);
                outcome = halt.map_or(outcome, Err);
            }
        }
        batch.into_iter().for_each(|untouched| drop(untouched.release()));
        outcome
    }

    /// A delivery comes only once its lease is on the disk, so a first attempt is known to be the first.
    async fn attempt(&self, batch: &[Delivery]) -> Vec<Attempt> {
        let may_repeat = |delivery: &Delivery| self.handler.may_repeat(delivery.message());
        // Work that must not be repeated goes alone, so that a failure puts only one message in doubt.
        let batch = &batch[..batch.iter().take_while(|delivery| may_repeat(delivery)).count().max(1)];
        let limit = self.terms.time_limit.unwrap_or(Duration::MAX);
        let work = timeout(limit, self.handler.attempt_batch(self.client, batch)).map(|attempts| {
            let too_long = || format!("it took more than {}", humantime::format_duration(limit));
            attempts.unwrap_or_else(|_| vec![Attempt::Failed(too_long())])
        });
        if may_repeat(&batch[0]) {
            let attempts = self.closing.hurried.run_until_cancelled(work).await;
            return attempts.unwrap_or_else(|| batch.iter().map(|_| Attempt::Interrupted).collect());
        }
        let attempt = match batch[0].attempt() {
            1 => work.await.remove(0),
            _ => Attempt::Failed("the agent stopped during an earlier attempt".into()),
        };
        vec![match attempt {
            Attempt::Failed(why) => {
                Attempt::Wrong(format!("it may have been carried out, and must not be repeated: {why}"))
            }
            attempt => attempt,
        }]
    }

    /// Turns an attempt into its verdict, and says whether the worker must halt.
    async fn judge(&self, delivery: Delivery, attempt: Attempt) -> (Verdict, Option<Halt>) {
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
                if self.terms.keeps_order {
                    self.closing.begun.run_until_cancelled(sleep(pause(number - 1, LONGEST_PAUSE))).await;
                    halt = (self.terms.batch > 1).then_some(Halt::Retry);
                }
                delivery.fail(why, self.terms.keeps_order)
            }
            Attempt::Wrong(why) => {
                (self.report)(Report::Problem(format!("{id}: failed for good, as {why}")));
                delivery.reject(why)
            }
            Attempt::Outage(outage) => {
                (self.report)(Report::Outage(outage.clone()));
                halt = Some(Halt::Outage(outage));
                delivery.release()
            }
            Attempt::Interrupted => {
                (self.report)(Report::Problem(format!(
                    "{id}: was cut short by a stop, and will be delivered again"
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

    /// Returns the message's id if it is done for good.
    async fn confirm_one(&self, verdict: Verdict) -> Result<Option<MessageId>, Halt> {
        let Verdict { settling, id, site, is_done, _reply } = verdict;

        let confirmed = tokio::select! {
            biased;
            confirmed = settling.timeout(self.terms.patience).into_future() => confirmed,
            () = self.closing.hurried.cancelled().then(|()| sleep(LAST_VERDICT)) => Err(Error::OutcomeUnknown),
        };
        let problem = match confirmed {
            Err(Error::Lapsed | Error::OutcomeUnknown) if self.client.site() != site => {
                format!("{id}: may be delivered again at \"{site}\", whose agent was lost meanwhile")
            }
            Err(Error::Lapsed) => format!("{id}: went to another consumer too, while the agent was away"),
            confirmed => return Ok(confirmed.map(|()| is_done.then_some(id))?),
        };
        (self.report)(Report::Problem(problem));
        Ok(None)
    }
}
