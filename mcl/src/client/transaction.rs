//! Transactions. The client collects their verdicts and sends, and gives them to the agent in one request.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::confirm::Confirming;
use super::envelope::Envelope;
use super::exchange::Exchange;
use super::{Client, Delivery, Error, Result, Sending};
use crate::limits::{BATCH, REQUEST_FRAME};
use crate::protocol::{Answer, Batch, Request, RequestId, Verdict};
use crate::{Content, Invalid, Lease, MessageId, Notice, Qos, wire};

/// Acknowledgements, replies and sends that take effect in one commit of the local agent, or not at all.
///
/// Nothing reaches the agent before [`commit`](Self::commit). If the agent refuses the commit, or the transaction is
/// dropped, nothing is stored, and its deliveries are returned as by [`nack`](Delivery::nack).
///
/// ```no_run
/// # async fn example(client: waypost_mcl::Client, order: waypost_mcl::Delivery) -> waypost_mcl::Result<()> {
/// let mut transaction = client.transaction();
/// transaction.add(client.send("picking@depot", order.body().clone()));
/// transaction.add(client.send("billing@hq", order.body().clone()).order_key("customer 17"));
/// transaction.reply(order, "accepted");
/// let ids = transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "nothing is done until this is committed"]
pub struct Transaction {
    client: Client,
    verdicts: Vec<(Lease, Verdict)>,
    deliveries: Vec<Delivery>,
    /// An invalid send is kept as its error, which fails the commit.
    sends: Vec<Result<(Envelope, Batch)>>,
    timeout: Option<Duration>,
}

impl Client {
    /// Begins a [`Transaction`].
    pub fn transaction(&self) -> Transaction {
        Transaction {
            client: self.clone(),
            verdicts: Vec::new(),
            deliveries: Vec::new(),
            sends: Vec::new(),
            timeout: None,
        }
    }
}

impl Transaction {
    /// Makes the commit give up if the agent does not answer for this long. The error is
    /// [`NoAgent`](crate::ErrorKind::NoAgent) if nothing was done, and otherwise
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.timeout = limit.into();
        self
    }

    /// Adds a [`Client::send`] or [`Client::call`], instead of awaiting it. A send that is invalid, has a dedup id or
    /// is best effort makes the commit fail. Its `on_notice` is given the notices about all of the transaction's sends.
    pub fn add(&mut self, sending: Sending<impl Into<Content>>) {
        self.sends.push(sending.into_parts().and_then(|(envelope, what)| {
            if envelope.dedup.is_some() {
                return Err(Invalid::DedupInTransaction.into());
            }
            if envelope.options.qos == Some(Qos::BestEffort) {
                return Err(Invalid::BestEffort.into());
            }
            let batch = envelope.batch_of_one(what.into())?;
            Ok((envelope, batch))
        }));
    }

    /// Acknowledges a delivery as part of the transaction. See [`Delivery::ack`].
    pub fn ack(&mut self, delivery: Delivery) {
        self.ack_lease(delivery.lease());
        self.deliveries.push(delivery);
    }

    /// Acknowledges a delivery and replies to it as part of the transaction. See [`Delivery::reply`].
    pub fn reply(&mut self, delivery: Delivery, content: impl Into<Content>) {
        self.reply_lease(delivery.lease(), content);
        self.deliveries.push(delivery);
    }

    /// Acknowledges a timed lease as part of the transaction. If the commit fails, the lease continues.
    pub fn ack_lease(&mut self, lease: &Lease) {
        self.verdicts.push((lease.clone(), Verdict::Ack));
    }

    /// Acknowledges a timed lease and replies to it as part of the transaction. If the commit fails, the lease
    /// continues.
    pub fn reply_lease(&mut self, lease: &Lease, content: impl Into<Content>) {
        self.verdicts.push((lease.clone(), Verdict::Reply(content.into())));
    }

    /// Applies the whole transaction exactly once, even if the agent restarts meanwhile.
    ///
    /// Returns the ids of the messages, in the order in which they were added. Pass the id of a request to
    /// [`Client::poller`] to get its outcome.
    ///
    /// # Errors
    ///
    /// - [`Full`](crate::ErrorKind::Full): the site has no space. Unlike a send, a commit does not wait for space.
    /// - [`Lapsed`](crate::ErrorKind::Lapsed): one of the leases had ended.
    /// - [`TooLarge`](crate::ErrorKind::TooLarge): there are more than [`BATCH`] messages or verdicts, or about 2 MiB
    ///   in all.
    ///
    /// After these errors nothing was done. Once committed, the call waits for each message that has an
    /// [`ack`](Sending::ack) level, and an error in that wait does not undo the commit.
    pub async fn commit(mut self) -> Result<Vec<MessageId>> {
        let (envelopes, sends): (Vec<_>, _) =
            mem::take(&mut self.sends).into_iter().collect::<Result<_>>()?;
        let request = self.request(sends)?;
        let handlers = Vec::from_iter(envelopes.iter().filter_map(|it: &Envelope| it.on_notice.clone()));
        let on_notice = Arc::new(move |notice: &Notice| handlers.iter().for_each(|handler| handler(notice)));
        let exchange = Exchange::start_with_notices(&self.client, &request, self.timeout, Some(on_notice))?;
        let ids = match exchange.answer().await? {
            Answer::Transacted(ids) if ids.len() == envelopes.len() => ids,
            other => return Err(Error::from_answer(other)),
        };
        self.deliveries.drain(..).for_each(Delivery::settled);
        let confirm = |(id, it): (_, Envelope)| Confirming::start(&self.client, id, 1, it.ack, it.timeout);
        try_join_all(ids.into_iter().zip(envelopes).map(confirm)).await
    }

    fn request(&mut self, sends: Vec<Batch>) -> Result<Request, Invalid> {
        self.deliveries.iter().try_for_each(|delivery| self.client.check_read(delivery.message()))?;
        let verdicts = mem::take(&mut self.verdicts);
        for (_, verdict) in &verdicts {
            if let Verdict::Reply(content) = verdict {
                content.check()?;
            }
        }
        let too_many = verdicts.len().max(sends.len()) > BATCH;
        let request = Request::Transaction { verdicts, sends };
        if too_many || wire::encode(&(RequestId(u64::MAX), &request)).len() > REQUEST_FRAME {
            return Err(Invalid::TransactionTooLarge);
        }
        Ok(request)
    }

    /// Abandons the transaction, as dropping it does. Nothing is stored, and the deliveries are returned to their
    /// queues. The attempt counts as failed, so a message whose transaction always fails ends as a dead letter.
    pub fn rollback(self) {}
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // If a commit is in progress, these nacks arrive after it, and have no effect unless it failed.
        for delivery in self.deliveries.drain(..) {
            delivery.nack();
        }
    }
}
