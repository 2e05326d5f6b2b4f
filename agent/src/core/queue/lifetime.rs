//! When queues begin and end.

use std::time::Duration;

use waypost_mcl::limits::BATCH;
use waypost_mcl::{QueueName, Refusal};
use waypost_routing::Time;

use super::Queues;
use super::log::{Queue, Totals};
use crate::core::context::Context;
use crate::core::store::Result;

/// How long a temporary queue outlasts its last consumer: long enough for a client to connect again.
const GRACE: Duration = Duration::from_secs(5);

/// About the most messages that one step of a purge removes.
const PURGED: u64 = 16 * BATCH as u64;

/// The site's clock without the time for which the agent was off, in which no client could have come back.
fn running_time(cx: &Context) -> Time {
    cx.now - cx.caught_up
}

impl Queues {
    /// Checks that the queue exists, or that a message may make it.
    pub(super) fn check_exists(&self, cx: &Context, name: &QueueName) -> std::result::Result<(), Refusal> {
        if name.is_temporary() && !self.exists(name) {
            return Err(Refusal::NoSuchQueue(name.clone()));
        }
        self.check_allowed(cx, name)
    }

    fn check_allowed(&self, cx: &Context, name: &QueueName) -> std::result::Result<(), Refusal> {
        let limit = cx.settings.limits.queues;
        if self.exists(name) || cx.settings.queues.contains_key(name) {
            Ok(())
        } else if cx.settings.auto_create || name.is_temporary() || cx.settings.queue(name).is_some() {
            (self.queues.len() < limit).then_some(()).ok_or(Refusal::TooManyQueues(limit as u64))
        } else {
            Err(Refusal::NoSuchQueue(name.clone()))
        }
    }

    /// Finds or makes the queue that a consumer asks for. Returns its true name.
    pub(crate) fn open(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
    ) -> std::result::Result<QueueName, Refusal> {
        let name = cx.settings.resolve(name).clone();
        self.check_allowed(cx, &name)?;
        self.create(cx, &name);
        Ok(name)
    }

    /// A queue exists from its first use.
    pub(super) fn create(&mut self, cx: &mut Context, name: &QueueName) {
        if !self.exists(name) {
            let next_offset = self.fresh_offset;
            let totals =
                Totals { name: name.clone(), next_offset, messages: 0, bytes: 0, delayed: 0, cost: 0 };
            cx.store.put(Totals::key(name), &totals);
            self.take_up(cx, totals);
        }
    }

    /// Brings a stored queue into memory.
    pub(super) fn take_up(&mut self, cx: &Context, totals: Totals) {
        let name = totals.name.clone();
        if cx.settings.aliases.contains_key(&name) {
            self.renamed.insert(name.clone());
        }
        self.queues.insert(name.clone(), Queue::new(cx, totals));
        self.note_desertion(cx, &name);
    }

    /// A consumer has joined a queue that it has [opened](Self::open).
    pub(crate) fn attach(&mut self, name: &QueueName) {
        *self.consumers.entry(name.clone()).or_default() += 1;
        self.deserted.clear(name);
    }

    pub(crate) fn detach(&mut self, cx: &Context, name: &QueueName) {
        let consumers = self.consumers.get_mut(name).expect("a consumer leaves the queue that it joined");
        *consumers -= 1;
        if *consumers == 0 {
            self.consumers.remove(name);
            self.note_desertion(cx, name);
        }
    }

    fn note_desertion(&mut self, cx: &Context, name: &QueueName) {
        if name.is_temporary() && self.exists(name) {
            self.deserted.set(name.clone(), running_time(cx) + GRACE);
        }
    }

    /// Removes some messages, and with `delete` the queue once it is empty. Returns how many.
    pub(crate) fn purge(&mut self, cx: &mut Context, name: &QueueName, delete: bool) -> Result<u64> {
        let removed = self.with(cx, name, |queue, cx| queue.purge(cx, PURGED))?;
        if delete && self.is_empty(name) {
            self.forget(cx, name);
            self.deleted.push(name.clone());
            // The consumers of any other queue can wait for its next message, which makes it again.
            self.closed
                .extend((name.is_temporary() && self.consumers.contains_key(name)).then(|| name.clone()));
        }
        Ok(removed)
    }

    /// Removes a queue that is empty.
    pub(super) fn forget(&mut self, cx: &mut Context, name: &QueueName) {
        let Some(queue) = self.queues.remove(name) else { return };
        self.fresh_offset = self.fresh_offset.max(queue.totals.next_offset);
        self.deserted.clear(name);
        self.renamed.remove(name);
        cx.store.delete(Totals::key(name));
    }

    /// When [`advance`](Self::advance) has work, if the next commit has room for it.
    pub(crate) fn next_wakeup(&self, cx: &Context) -> Option<Time> {
        let renaming = (!self.renamed.is_empty()).then_some(cx.now);
        renaming.or(self.deserted.next().map(|due| due + cx.caught_up))
    }

    /// Does what is due, as far as the next commit has room.
    pub(crate) fn advance(&mut self, cx: &mut Context) -> Result<()> {
        self.hand_over(cx)?;
        while !cx.is_congested()
            && let Some(name) = self.deserted.pop_due(running_time(cx))
        {
            self.purge(cx, &name, true)?;
            if self.exists(&name) {
                self.deserted.set(name, running_time(cx));
                break;
            }
        }
        Ok(())
    }
}
