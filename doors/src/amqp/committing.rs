//! Commits what a session has sent, in its order. Steps that wait together share one commit. While their destination is
//! full they go on waiting, and their links get no new credit.

use std::collections::VecDeque;
use std::time::Duration;

use fe2o3_amqp_types::definitions::AmqpError;
use tokio::time::Instant;
use waypost_mcl::Full;
use waypost_mcl::access::Grant;
use waypost_mcl::limits::{BATCH, BODY};
use waypost_mcl::protocol::{DoorTransaction, Verdict};

use super::address::Destination;
use super::broker::Broker;
use super::consumer::{FAILED, Unsettled};
use super::encoding::{Error, refusal};
use super::message::Post;
use super::session::Receipt;
use super::transactions::rolled_back;
use crate::sends::{LONGEST_PAUSE, Sends, is_transient};

/// The first pause before a step that has found no space is tried again.
const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// How long a transaction waits for space that may never come: because its own messages hold that space, or because it is
/// larger than its queue's limit.
const TRANSACTION_WAIT: Duration = Duration::from_secs(30);

/// What must take effect together: one message, the acceptance of a request, or a transaction.
#[derive(Default)]
pub(super) struct Work {
    pub(super) posts: Vec<Post>,
    pub(super) accepted: Vec<Unsettled>,
    /// The large bodies that were uploaded in advance.
    pub(super) uploads: Sends,
    /// The size of the posts.
    pub(super) bytes: usize,
}

impl Work {
    pub(super) fn of(post: Post) -> Self {
        Self { bytes: post.size(), posts: vec![post], ..Self::default() }
    }

    /// Returns the accepted messages to their places. The attempt counts, so that a message which always fails has an end,
    /// unless the `cause` is a lack of space or the size of the transaction.
    pub(super) fn roll_back(self, cause: Option<&Error>) {
        if cause.is_none_or(|it| it.condition != AmqpError::ResourceLimitExceeded.into()) {
            self.accepted.into_iter().for_each(|it| it.settle(&FAILED));
        }
    }

    /// Whether space for this work comes in the end, as long as consumers go on.
    fn is_sure_to_fit(&self, is_limit_of_queue: bool) -> bool {
        self.accepted.is_empty() && (self.posts.len() == 1 || !is_limit_of_queue)
    }

    fn replies(&self) -> impl Iterator<Item = super::requests::RequestKey> {
        self.posts
            .iter()
            .filter_map(|post| if let Destination::Reply(key) = post.to { Some(key) } else { None })
    }
}

pub(super) struct Step {
    pub(super) work: Work,
    /// The transfer that waits for the result.
    pub(super) receipt: Option<Receipt>,
    pub(super) is_transaction: bool,
}

/// Why a commit has failed.
enum Failure {
    NoSpace { why: Error, is_limit_of_queue: bool },
    Refused(Error),
}

impl From<waypost_mcl::Error> for Failure {
    fn from(cause: waypost_mcl::Error) -> Self {
        let is_limit_of_queue = matches!(
            cause,
            waypost_mcl::Error::Full(
                Full::QueueMessages(..) | Full::QueueBytes(..) | Full::Subscriber { .. }
            )
        );
        if is_transient(&cause) {
            Self::NoSpace { why: refusal(cause), is_limit_of_queue }
        } else {
            Self::Refused(refusal(cause))
        }
    }
}

/// The results of some steps.
#[derive(Default)]
pub(super) struct Results {
    pub(super) accepted: Vec<Receipt>,
    pub(super) refused: Vec<(Receipt, Error)>,
}

#[derive(Default)]
pub(super) struct Steps {
    waiting: VecDeque<Step>,
    pub(super) bytes: usize,
    /// When the first step was first refused for lack of space, and when to try it again.
    blocked: Option<(Instant, Instant)>,
}

impl Steps {
    pub(super) fn push(&mut self, step: Step) {
        self.bytes += step.work.bytes;
        self.waiting.push_back(step);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.blocked.map(|(_, retry_at)| retry_at)
    }

    /// Drops the steps whose sender waits for an answer, and so will repeat them on its next connection.
    pub(super) fn drop_unanswered(&mut self) {
        self.waiting.retain(|step| step.receipt.is_some_and(|it| it.is_settled) && !step.is_transaction);
        self.bytes = self.waiting.iter().map(|step| step.work.bytes).sum();
    }

    /// Commits until no step is left, or one must wait. A refused commit is halved until the step at fault is alone.
    pub(super) async fn commit(&mut self, broker: &Broker, sender: &Grant) -> Results {
        let (mut results, mut most) = (Results::default(), if self.blocked.is_some() { 1 } else { BATCH });
        while !self.waiting.is_empty() && self.retry_at().is_none_or(|time| time <= Instant::now()) {
            let count = self.fitting(most);
            let since = self.blocked.map_or_else(Instant::now, |(since, _)| since);
            match self.apply(count, broker, sender).await {
                Ok(()) => {
                    (most, self.blocked) = (BATCH.min(2 * most), None);
                    results.accepted.extend(self.take(count).filter_map(|step| finish(step, broker)));
                }
                Err(_) if count > 1 => most = count / 2,
                Err(Failure::NoSpace { is_limit_of_queue, .. })
                    if since.elapsed() < TRANSACTION_WAIT
                        || self.waiting[0].work.is_sure_to_fit(is_limit_of_queue) =>
                {
                    self.blocked =
                        Some((since, Instant::now() + since.elapsed().clamp(FIRST_PAUSE, LONGEST_PAUSE)));
                }
                Err(Failure::NoSpace { why, .. } | Failure::Refused(why)) => {
                    self.blocked = None;
                    results.refused.extend(self.take(1).filter_map(|step| refuse(step, &why)));
                }
            }
        }
        results
    }

    fn take(&mut self, count: usize) -> impl Iterator<Item = Step> {
        self.waiting.drain(..count).inspect(|step| self.bytes -= step.work.bytes)
    }

    /// How many steps share the next commit. A transaction has one to itself.
    fn fitting(&self, most: usize) -> usize {
        let mut bytes = 0;
        let fits = |step: &&Step| {
            bytes += step.work.bytes;
            bytes <= BODY
                && step.work.accepted.is_empty()
                && step.work.replies().next().is_none()
                && !step.is_transaction
        };
        self.waiting.iter().take(most).take_while(fits).count().max(1)
    }

    async fn apply(&mut self, count: usize, broker: &Broker, sender: &Grant) -> Result<(), Failure> {
        let Broker { client, requests, .. } = broker;
        let (mut sends, mut transaction) = (Sends::default(), DoorTransaction::default());
        for Step { work, .. } in self.waiting.range_mut(..count) {
            let replies = std::collections::HashSet::<_>::from_iter(work.replies());
            for Unsettled { held, request, .. } in &work.accepted {
                match request {
                    Some(ticket) if replies.contains(&ticket.key) => {}
                    Some(ticket) => requests.add_acceptance(ticket.key, &mut transaction),
                    None => transaction
                        .verdicts
                        .extend(held.iter().map(|held| (held.lease().clone(), Verdict::Ack))),
                }
            }
            for Post { to, options, content } in &mut work.posts {
                // A large body is uploaded only once, however often the step is tried.
                if content.body.len() > BODY {
                    *content = work.uploads.prepare(client, content.clone()).await?;
                }
                match to {
                    Destination::Recipients(to) => {
                        sends.add(client, to, options.clone(), content.clone()).await?
                    }
                    Destination::Reply(key) => {
                        requests
                            .add_reply(*key, content.clone(), &mut transaction)
                            .map_err(Failure::Refused)?;
                    }
                }
            }
        }
        if !sends.batches.is_empty() || !transaction.verdicts.is_empty() {
            (transaction.sender, transaction.sends) = (Some(sender.clone()), sends.batches);
            client.commit_for_door(transaction).await?;
        }
        Ok(())
    }
}

fn finish(Step { work, receipt, .. }: Step, broker: &Broker) -> Option<Receipt> {
    work.replies().for_each(|key| broker.requests.answered(key));
    for message in work.accepted {
        message.request.iter().for_each(|ticket| broker.requests.accepted(ticket.key));
        message.abandon();
    }
    receipt
}

fn refuse(Step { work, receipt, is_transaction }: Step, why: &Error) -> Option<(Receipt, Error)> {
    work.roll_back(Some(why));
    Some((receipt?, if is_transaction { rolled_back(why.clone()) } else { why.clone() }))
}
