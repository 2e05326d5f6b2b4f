//! Commits the plans of a session's [`Flows`] to the agent, and sends the session's publications.

use std::num::NonZeroU16;

use rmqtt_codec::v5::DisconnectReasonCode as Reason;
use tokio::time::Instant;
use waypost_mcl::access::Grant;
use waypost_mcl::protocol::{DoorTransaction, Verdict};
use waypost_mcl::{Client, Error, ErrorKind, MessageId, Recipients, wire};

use super::codec::{Fault, Packet, Publish, QoS};
use super::feed::Held;
use super::flows::{Flows, Plan, Unfinished};
use super::link::Link;
use crate::door::pause;
use crate::sends::{LONGEST_PAUSE, Sends, is_transient};

pub(super) struct Exchange {
    client: Client,
    pub(super) flows: Flows<Option<Held>>,
    /// The caller whose name and permissions the publications have.
    pub(super) sender: Grant,
    /// The name of the row that has the unfinished ids, if the session outlasts its connection.
    pub(super) row: Option<String>,
    /// When to offer publications again, after the site had no space.
    pub(super) retry_at: Option<Instant>,
    /// The id of the last publication that was stored.
    pub(super) last_id: Option<MessageId>,
}

impl Exchange {
    pub(super) fn new(client: Client, sender: Grant, row: Option<String>, unfinished: Unfinished) -> Self {
        Self { client, flows: Flows::new(unfinished), sender, row, retry_at: None, last_id: None }
    }

    /// Commits until nothing is left, or the site is full. The connection must be closed after an error.
    pub(super) async fn commit(&mut self) -> Result<(), Fault> {
        self.retry_at.take_if(|time| *time <= Instant::now());
        while let Some(plan) = self.flows.plan(self.retry_at.is_none()) {
            let (steps, has_publications) = (plan.steps, !plan.publications.is_empty());
            match Box::pin(self.apply(plan)).await {
                Ok(last_id) => {
                    self.last_id = last_id.or(self.last_id.take());
                    self.flows.committed(steps).flatten().for_each(|held| held.into_delivery().settled());
                }
                Err(error) if error.kind() == ErrorKind::Lapsed || !has_publications => {
                    self.flows.forget_received();
                    return Err(Fault::new(Reason::UnspecifiedError, error));
                }
                Err(_) if self.flows.halve(steps) => {}
                Err(error) if is_transient(&error) => {
                    self.retry_at = Some(Instant::now() + pause(0, LONGEST_PAUSE))
                }
                Err(error) => self.flows.refuse_first(error.into()),
            }
        }
        Ok(())
    }

    /// Commits a plan, and returns the id of its last publication.
    async fn apply(&self, plan: Plan<'_, Option<Held>>) -> Result<Option<MessageId>, Error> {
        let mut sends = Sends::default();
        for it in plan.publications {
            let to = Recipients::Subscribers(it.topic.clone());
            sends.add(&self.client, &to, it.options(), it.content.clone()).await?;
        }
        let verdicts = plan.deliveries.into_iter().flatten().map(|held| (held.lease().clone(), Verdict::Ack));
        let row = self.row.clone().zip(plan.unfinished);
        let transaction = DoorTransaction {
            sender: Some(self.sender.clone()),
            verdicts: verdicts.collect(),
            sends: sends.batches,
            rows: Vec::from_iter(row.map(|(name, unfinished)| (name, Some(wire::encode(&unfinished))))),
        };
        if transaction.verdicts.is_empty() && transaction.sends.is_empty() && transaction.rows.is_empty() {
            return Ok(None);
        }
        let in_last = transaction.sends.last().map_or(0, |batch| batch.messages.len() as u64 - 1);
        Ok(self.client.commit_for_door(transaction).await?.last().map(|first| first.later(in_last)))
    }

    /// Sends a publication, whose id must be free unless its QoS is 0. If the other end takes no packet of that size, this
    /// gives the delivery back.
    pub(super) fn send(
        &mut self,
        link: &mut Link,
        mut publish: Publish,
        id: NonZeroU16,
        held: Option<Held>,
    ) -> Result<(), Option<Held>> {
        let (qos, needs_answer) = (publish.qos, publish.qos != QoS::AtMostOnce);
        let is_repeat = held.as_ref().is_some_and(|held| held.attempt() > 1);
        (publish.packet_id, publish.dup) = (needs_answer.then_some(id), needs_answer && is_repeat);
        if link.send(Packet::Publish(publish.into())).is_err() {
            return Err(held);
        }
        if needs_answer {
            self.flows.note_sent(id, qos, held);
        } else {
            drop(held.map(|held| held.into_delivery().ack()));
        }
        Ok(())
    }
}
