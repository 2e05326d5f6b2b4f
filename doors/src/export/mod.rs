//! Writes a queue's messages to a backend that has transactions, exactly once: a PostgreSQL table or a Kafka topic.
//!
//! The backend and the agent cannot share a commit, so a message may be delivered again after it was written. Each batch
//! therefore has a random token, and takes three steps:
//!
//! 1. The batch's token and ids are stored at the site, in the [`Ledger`].
//! 2. The messages and the token are written to the backend, in one transaction.
//! 3. The messages are acknowledged, and the batch is removed from the ledger.
//!
//! After any failure, the backend's last token says whether step 2 happened. If it did, the batch's messages are only
//! acknowledged when they come again.

mod ledger;

use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use waypost_mcl::{Client, Delivery, Error, Message, MessageId, QueueName};
use waypost_site::Site;

use self::ledger::Ledger;
use crate::batch_size::{BATCH_BYTES, BatchSize, LARGEST_BODY};
use crate::body::PreparedBody;
use crate::delivery::{Attempt, BatchHandler, Outage, WorkerOptions};
use crate::door::{Context, Service};
use crate::workers::Workers;

/// How long to wait for a finished batch to be removed from the ledger. One that stays does no harm.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Identifies one attempt at writing one batch.
pub(crate) type Token = i64;

/// A backend to which batches are written.
pub(crate) trait Sink: Send + Sync + 'static {
    type Session: Send;

    /// Opens a session, and makes sure that no earlier one can still commit. Returns the token of the last batch that was
    /// committed.
    fn connect(&self) -> impl Future<Output = Result<(Self::Session, Option<Token>), Outage>> + Send;

    /// Commits the messages in order, together with the token. No message has a large body.
    fn write(
        &self,
        session: &mut Self::Session,
        token: Token,
        messages: Vec<Message>,
    ) -> impl Future<Output = Result<(), WriteError>> + Send;
}

pub(crate) enum WriteError {
    /// Nothing was written, because the backend can never take one of the messages. The session can still be used.
    Refused(String),
    /// The batch may or may not have been written, and the session is of no further use.
    Outage(Outage),
}

/// The name by which a backend knows a site. It has the start of the mesh's key, since two meshes may have a site of one name.
pub(crate) fn name_of(site: &Site) -> String {
    format!("{}-{}", site.name().ascii(), hex::encode(&site.identity().mesh().as_bytes()[..4]))
}

/// The door that writes `queue` to `sink`. `kind` names the backend.
pub(crate) fn service(kind: &str, queue: QueueName, sink: impl Sink) -> Service {
    let prefix = format!("export {kind} {queue} ");
    Service::new(async move |context: Context| {
        let state = State { session: None, ledger: None, size: BatchSize::default() };
        let exporter = Exporter { sink, client: context.client.clone(), prefix, state: state.into() };
        // A wrong address or password is reported at once, and not when the first message comes.
        let connect = async {
            for earlier in 0.. {
                let Err(outage) = exporter.probe().await else { break };
                context.health.outage(&outage.cause);
                sleep(outage.pause(earlier)).await;
            }
            context.health.clear();
        };
        context.closing.begun.run_until_cancelled(connect).await;
        let options = WorkerOptions { batch: BatchSize::MOST, ..WorkerOptions::default() };
        Workers { queue, count: 1, options }.run(&exporter, &context).await;
    })
}

struct Exporter<S: Sink> {
    sink: S,
    client: Client,
    /// The start of the names of the ledger's rows.
    prefix: String,
    state: Mutex<State<S>>,
}

struct State<S: Sink> {
    /// While this is set, the ledger has no batch whose outcome is unknown.
    session: Option<S::Session>,
    ledger: Option<Ledger>,
    size: BatchSize,
}

impl<S: Sink> Exporter<S> {
    /// Takes the session, or opens one. Whoever takes it puts it back only if it is known to be sound.
    async fn take_session<'a>(
        &self,
        session: &mut Option<S::Session>,
        ledger: &'a mut Option<Ledger>,
    ) -> Result<(S::Session, &'a mut Ledger), Outage> {
        let ledger = match ledger {
            Some(ledger) => ledger,
            none => none.insert(Ledger::load(&self.client, &self.prefix).await.map_err(Outage::down)?),
        };
        if let Some(session) = session.take() {
            return Ok((session, ledger));
        }
        let (session, last_written) = self.sink.connect().await?;
        ledger.resolve(last_written);
        Ok((session, ledger))
    }

    /// Writes as many messages from the start of `batch` as can go in one transaction.
    async fn write(&self, batch: &[Delivery]) -> Result<Vec<Attempt>, Outage> {
        let State { session: kept, ledger, size } = &mut *self.state.lock().await;
        let (mut session, ledger) = self.take_session(kept, ledger).await?;
        let done = |count| Vec::from_iter((0..count).map(|_| Attempt::Done(PreparedBody::default())));
        let attempts = loop {
            let count = fitting(&batch[..size.get().min(batch.len())]);
            let new = batch[..count].iter().filter(|delivery| !ledger.is_written(&delivery.message().id));
            let mut messages = Vec::new();
            let loaded = async {
                for delivery in new {
                    messages.push(with_body(delivery).await?);
                }
                Ok(())
            };
            if let Err(failure) = loaded.await {
                break vec![failure];
            } else if messages.is_empty() {
                break done(count);
            }
            let ids = messages.iter().map(|message| message.id.clone());
            let token = ledger.begin(&self.client, ids.collect()).await.map_err(Outage::down)?;
            match self.sink.write(&mut session, token, messages).await {
                Ok(()) => {
                    ledger.resolve(Some(token));
                    size.grow();
                    break done(count);
                }
                Err(WriteError::Refused(why)) => {
                    ledger.resolve(None);
                    if !size.shrink_below(count) {
                        break vec![Attempt::Rejected(why)];
                    }
                }
                Err(WriteError::Outage(outage)) => {
                    // The batch may have been too much for a slow line.
                    size.shrink_below(count);
                    return Err(outage);
                }
            }
        };
        *kept = Some(session);
        Ok(attempts)
    }
}

impl<S: Sink> BatchHandler for Exporter<S> {
    async fn attempt_batch(&self, _: &Client, batch: &[Delivery]) -> Vec<Attempt> {
        self.write(batch).await.unwrap_or_else(|outage| vec![Attempt::Outage(outage)])
    }

    async fn probe(&self) -> Result<(), Outage> {
        let State { session, ledger, .. } = &mut *self.state.lock().await;
        *session = Some(self.take_session(session, ledger).await?.0);
        Ok(())
    }

    async fn confirmed(&self, ids: Vec<MessageId>) {
        if let Some(ledger) = &mut self.state.lock().await.ledger {
            let _ = timeout(REMOVAL_TIMEOUT, ledger.remove(&self.client, &ids)).await;
        }
    }
}

/// How many messages from the start of `batch` fit in one transaction. A message with a large body goes alone.
fn fitting(batch: &[Delivery]) -> usize {
    let mut bytes = 0;
    let fits = |delivery: &&Delivery| {
        let content = &delivery.message().content;
        bytes += content.size();
        content.large.is_none() && bytes <= BATCH_BYTES
    };
    batch.iter().take_while(fits).count().max(1)
}

/// The message with its body in memory, or else the outcome of the attempt.
async fn with_body(delivery: &Delivery) -> Result<Message, Attempt> {
    let mut message = delivery.message().clone();
    let Some(large) = message.content.large.take() else { return Ok(message) };
    if large.size > LARGEST_BODY {
        return Err(Attempt::Rejected(format!(
            "the body has {} bytes, and the limit is {LARGEST_BODY}",
            large.size
        )));
    }
    let pieces: Result<Vec<_>, Error> = delivery.download().try_collect().await;
    message.content.body = pieces.map_err(|error| Attempt::Failed(error.to_string()))?.concat().into();
    Ok(message)
}
