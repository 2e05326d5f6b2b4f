//! Leases that change hands without a verdict: a client disconnects or comes back, or an offer is claimed or taken back.
//!
//! One client may have tens of thousands of leases, so they wait in a list of [`Return`]s and are processed in steps.
//! A queue delivers nothing until its list is empty, which keeps its messages in order.

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Lease, QueueName};

use super::Queues;
use super::consumers::Registration;
use super::holds::{Hold, LeaseOwner};
use super::queue::{Queue, Return};
use crate::model::{ClientId, Result};
use crate::txn::Txn;

/// Processes at least one of a queue's returns, and more until the step ends. Returns whether any are left.
fn process_step(queue: &mut Queue, tx: &mut Txn) -> Result<bool> {
    while let Some(next) = queue.returns.pop_front() {
        match next {
            Return::Lost(offset, client) => {
                if let Some(slot) = queue.holds.held_as(offset, Hold::Client(client)) {
                    queue.end_hold(tx, slot);
                    queue.requeue(&tx.store, slot)?;
                }
            }
            Return::Unclaimed(offset, consumer) => {
                if let Some(slot) = queue.holds.held_as(offset, Hold::Offered(consumer)) {
                    queue.settle(tx, slot, Verdict::Release)?;
                }
            }
            Return::Reclaimed(lease, client) => {
                let leased = queue.leased(tx, &lease)?;
                if let Some(slot) = leased.filter(|slot| !queue.holds.contains(slot.offset)) {
                    queue.begin_hold(tx, slot, Hold::Client(client), Some(LeaseOwner::Connection(client)));
                }
            }
        }
        if tx.should_pause() {
            break;
        }
    }
    Ok(!queue.returns.is_empty())
}

impl Queues {
    /// Takes one step through a queue's returns, and leaves the rest for later rounds.
    pub(super) fn process_returns(&mut self, tx: &mut Txn, name: &QueueName) -> Result<()> {
        self.returning.remove(name);
        if self.update(tx, name, process_step)? {
            self.returning.insert(name.clone());
        }
        Ok(())
    }

    /// Gives a client that has reconnected those of its leases on a queue that are still valid.
    pub(crate) fn reclaim(
        &mut self,
        tx: &mut Txn,
        name: &QueueName,
        client: ClientId,
        leases: Vec<Lease>,
    ) -> Result<()> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(()) };
        // The list is bounded. A queue's leases are limited, and each may be listed once as lost and once as reclaimed.
        let limit = (2 * tx.settings.limits.leases).saturating_sub(queue.returns.len());
        let leases = leases.into_iter().filter(|lease| lease.place().queue == *name).take(limit);
        queue.returns.extend(leases.map(|lease| Return::Reclaimed(lease, client)));
        self.process_returns(tx, name)
    }

    /// Makes the messages that were leased to a lost connection available again, and blames the oldest of them.
    pub(crate) fn client_gone(&mut self, tx: &mut Txn, name: &QueueName, client: ClientId) -> Result<()> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(()) };
        queue.returns.retain(|next| !matches!(next, Return::Reclaimed(_, by) if *by == client));
        let held = queue.holds.of(LeaseOwner::Connection(client));
        let lost: Vec<_> = held.filter(|(_, hold)| *hold == Hold::Client(client)).collect();
        if let Some(&(oldest, _)) = lost.first() {
            queue.blame(&tx.store, oldest)?;
        }
        queue.returns.extend(lost.into_iter().map(|(slot, _)| Return::Lost(slot.offset, client)));
        self.process_returns(tx, name)
    }

    /// Takes back a consumer's offers at these offsets. No application has seen them, so they do not count as attempts.
    pub(crate) fn take_back(
        &mut self,
        tx: &mut Txn,
        registration: &Registration,
        offsets: impl Iterator<Item = u64>,
    ) -> Result<()> {
        let Some(queue) = self.queues.get_mut(&registration.queue) else { return Ok(()) };
        queue.returns.extend(offsets.map(|offset| Return::Unclaimed(offset, registration.id)));
        self.process_returns(tx, &registration.queue)
    }

    /// Turns a consumer's offers at these offsets into leases with this hold.
    pub(crate) fn claim(&mut self, tx: &mut Txn, registration: &Registration, offsets: &[u64], hold: Hold) {
        let Some(queue) = self.queues.get_mut(&registration.queue) else { return };
        // A connection's leases are not stored, so they can be changed a range at a time.
        if let Hold::Client(client) = hold {
            for span in offsets.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
                queue.holds.claim(span[0]..=span[span.len() - 1], registration.id, client);
            }
            return;
        }
        for &offset in offsets {
            if let Some(slot) = queue.holds.held_as(offset, Hold::Offered(registration.id)) {
                queue.change_hold(tx, slot, hold);
            }
        }
    }
}
