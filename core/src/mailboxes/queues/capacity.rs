//! A queue's own limits, `max_messages` and `max_bytes`, and the dropping of its oldest messages to stay within them.
//!
//! [`Mailboxes`](crate::mailboxes::Mailboxes) combines these limits with the site's quota.

use waypost_config::settings::QueueSettings;
use waypost_mcl::{Full, Priority, QueueName, Refusal};

use super::Queues;
use super::queue::Queue;
use crate::model::{Mailbox, Result};
use crate::txn::Txn;

/// The limit that a queue of this size exceeds, if any. A single message may be larger than `max_bytes`.
fn excess(limits: &QueueSettings, name: &QueueName, messages: u64, bytes: u64) -> Option<Full> {
    match (limits.max_messages, limits.max_bytes) {
        (Some(max), _) if messages > max => Some(Full::QueueMessages(name.clone(), max)),
        (_, Some(max)) if messages > 1 && bytes > max => Some(Full::QueueBytes(name.clone(), max)),
        _ => None,
    }
}

impl Queues {
    /// The messages and bytes that count toward a queue's limits.
    fn size(&self, name: &QueueName) -> (u64, u64) {
        self.queues.get(name).map_or((0, 0), |queue| (queue.len(), queue.totals.bytes))
    }

    /// Whether a queue is set to drop its oldest messages when it is full.
    pub(crate) fn drops_oldest(&self, tx: &Txn, name: &QueueName) -> bool {
        self.limits(&tx.settings, name).is_some_and(|limits| limits.drops_oldest)
    }

    /// How many messages of these sizes a queue's own limits let in: at least one, or else why they let in none.
    pub(crate) fn space_for(
        &self,
        tx: &Txn,
        name: &QueueName,
        sizes: impl ExactSizeIterator<Item = u64>,
    ) -> Result<usize, Refusal> {
        self.check_exists(&tx.settings, name)?;
        let count = sizes.len();
        let Some(limits) = self.limits(&tx.settings, name) else { return Ok(count) };
        let (mut messages, mut bytes) = self.size(name);
        // Leased and delayed messages cannot be dropped, so a queue that has only those refuses like any other.
        if limits.drops_oldest && (self.ready(name) > 0 || messages == 0) {
            return excess(limits, name, messages, bytes).map_or(Ok(count), |full| Err(Refusal::Full(full)));
        }
        for (fitted, size) in sizes.enumerate() {
            messages += 1;
            bytes += size;
            if let Some(full) = excess(limits, name, messages, bytes) {
                return if fitted > 0 { Ok(fitted) } else { Err(Refusal::Full(full)) };
            }
        }
        Ok(count)
    }

    /// The limit that a queue would exceed with more messages of these sizes, if any.
    pub(crate) fn excess_after(&self, tx: &Txn, name: &QueueName, sizes: &[u64]) -> Option<Full> {
        let limits = self.limits(&tx.settings, name)?;
        let (messages, bytes) = self.size(name);
        excess(limits, name, messages + sizes.len() as u64, bytes + sizes.iter().sum::<u64>())
    }

    /// Whether a queue's limits would leave space for another message, after so many more messages and bytes.
    pub(crate) fn would_take(&self, tx: &Txn, name: &QueueName, more_messages: u64, more_bytes: u64) -> bool {
        let Some(limits) = self.limits(&tx.settings, name).filter(|it| !it.drops_oldest) else { return true };
        let (messages, bytes) = self.size(name);
        excess(limits, name, messages + more_messages + 1, bytes + more_bytes).is_none()
    }

    /// Drops a queue's oldest ready messages until it is within its quota for `priority`, or the step ends. Returns how
    /// many. A queue that is not set to drop its oldest loses only publications and best-effort messages.
    pub(crate) fn make_space(&mut self, tx: &mut Txn, name: &QueueName, priority: Priority) -> Result<u64> {
        let mailbox = Mailbox::Queue(name.clone());
        let drops_any = self.drops_oldest(tx, name);
        let drop_one = |queue: &mut Queue, tx: &mut Txn| queue.drop_oldest(tx, drops_any);
        let mut dropped = 0;
        while !tx.quota.admits_local(&mailbox, priority) && self.update(tx, name, drop_one)? {
            dropped += 1;
            if tx.should_pause() {
                break;
            }
        }
        Ok(dropped)
    }

    /// Brings a queue back within its own limits, if it drops its oldest messages. Work beyond one step is done later.
    pub(super) fn trim(&mut self, tx: &mut Txn, name: &QueueName) -> Result<()> {
        self.overfull.remove(name);
        if self.drops_oldest(tx, name) && self.update(tx, name, drop_excess)? {
            self.overfull.insert(name.clone());
        }
        Ok(())
    }
}

/// Drops a queue's oldest messages while it exceeds its limits. Returns whether the work was cut short.
fn drop_excess(queue: &mut Queue, tx: &mut Txn) -> Result<bool> {
    // This work has a whole step's budget to itself, so that the limits stay exact when ordinary batches enter.
    let until = tx.store.work() + tx.settings.limits.step_work;
    while excess(&queue.settings, &queue.totals.name, queue.len(), queue.totals.bytes).is_some() {
        if tx.store.work() > until {
            return Ok(true);
        }
        if !queue.drop_oldest(tx, true)? {
            // Nothing was found to drop. If rows are left that the search has not passed, it has only paused.
            return Ok(queue.levels.iter().any(|level| level.cursor < level.end || level.released.is_some()));
        }
    }
    Ok(false)
}
