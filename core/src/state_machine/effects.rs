//! Gives each [`Effect`] that a lower layer has reported to the part that acts on it.

use super::Core;
use crate::admin::Administration;
use crate::model::{Effect, Found, Report, Result};

impl Core {
    /// Applies effects, and those that they cause in turn, until none is left.
    pub(super) fn apply_effects(&mut self) -> Result<()> {
        let Self { tx, mesh, links, broker, subscriptions, events, resolver, clients, sweeper, .. } = self;
        let Administration { diagnostics, fleet } = &mut self.admin;
        while let Some(effect) = tx.next_effect() {
            match effect {
                Effect::Ended(ended) => broker.end(tx, mesh, *ended)?,
                Effect::Event(event, details) => events.publish(tx, mesh, broker, event, details)?,
                Effect::RequestEnded(id) => clients.polls.wake(tx, &mut broker.mailboxes.replies, &id)?,
                Effect::Progressed => clients.confirms.is_stale = true,
                Effect::Taken(lane, number, site) => {
                    broker.outbox.note_taken(&mut tx.store, lane, number, site)
                }
                Effect::PartForwarded(lane, part) => broker.outbox.part_forwarded(&tx.store, lane, part)?,
                Effect::QueueDeleted(queue) => subscriptions.queue_deleted(tx, mesh, &queue)?,
                Effect::QueueClosed(queue) => {
                    clients.consumers.end_closed(tx, &mut broker.mailboxes.queues, &queue)?
                }
                Effect::Query(query) => {
                    let report = query.visit(tx, mesh, links, broker, diagnostics)?;
                    tx.raise(Effect::Report(Box::new(report)));
                }
                Effect::Report(report) => match report.pass_back(tx, links) {
                    Some(own @ Report { found: Some(Found::Health(..)), .. }) => fleet.receive(tx, own),
                    Some(own) => clients.traces.receive(tx.now, own),
                    None => {}
                },
                Effect::Contract(name, tally) => diagnostics.contracts.add(&mut tx.store, &name, &tally),
                Effect::Lost(from, to, count) => diagnostics.losses.record(&mut tx.store, from, to, count),
                Effect::Unresolved(case) => resolver.open(&mut tx.store, &case),
                Effect::MapImported => sweeper.sweep_soon(tx.now),
            }
        }
        Ok(())
    }
}
