//! The creation, configuration, purging and deletion of queues, streams and groups, and their background work.
//!
//! A queue is created by its first message or consumer, if the settings allow that. Only a consumer or an operator
//! creates a temporary queue or a group. The core calls [`Queues::advance`] in each round.

use std::time::Duration;

use tracing::warn;
use waypost_config::settings::{Limits, Settings};
use waypost_mcl::{QueueName, Refusal};
use waypost_routing::Time;

use super::queue::{Queue, Totals};
use super::stream::Stream;
use super::{Queues, names};
use crate::model::{Effect, Mailbox, Result};
use crate::store::Store;
use crate::txn::Txn;

/// How long a temporary queue outlasts its last consumer: long enough for a client to connect again.
const GRACE: Duration = Duration::from_secs(5);

impl Queues {
    /// Checks that a queue exists, or that a message may create it.
    pub(crate) fn check_exists(&self, settings: &Settings, name: &QueueName) -> Result<(), Refusal> {
        if self.lacks_consumer(name) {
            return Err(Refusal::NoSuchQueue(name.clone()));
        }
        self.check_allowed(settings, &names::queue_of(name))
    }

    /// Whether a message from another site would create a queue within the last tenth of the limit on queues. That
    /// tenth is kept for this site's own clients.
    pub(crate) fn is_kept_for_clients(&self, settings: &Settings, mailbox: &Mailbox) -> bool {
        let (Mailbox::Queue(name), limit) = (mailbox, settings.limits.queues) else { return false };
        let is_new = |name| !self.exists(&names::queue_of(name)) && !settings.queues.contains_key(name);
        self.queues.len() >= limit - limit / 10 && is_new(settings.resolve(name))
    }

    /// Whether a name is that of a temporary queue or a group which does not exist. A message cannot create either.
    pub(super) fn lacks_consumer(&self, name: &QueueName) -> bool {
        (name.is_temporary() || name.group().is_some()) && !self.exists(&names::queue_of(name))
    }

    /// Checks that a queue exists, or that the settings allow it to be created.
    fn check_allowed(&self, settings: &Settings, name: &QueueName) -> Result<(), Refusal> {
        let limit = settings.limits.queues;
        if self.exists(name) || settings.queues.contains_key(name) {
            Ok(())
        } else if settings.auto_create || name.is_temporary() || settings.queue(name).is_some() {
            (self.queues.len() < limit).then_some(()).ok_or(Refusal::TooManyQueues(limit as u64))
        } else {
            Err(Refusal::NoSuchQueue(name.clone()))
        }
    }

    /// Resolves any alias in a name that a consumer or an operator gives. A stream keeps its name even if that has
    /// become an alias, because its offsets cannot be handed over.
    pub(crate) fn find(&self, settings: &Settings, name: &QueueName) -> QueueName {
        let stream = name.without_group();
        let target = if self.streams.contains_key(&stream) { &stream } else { settings.resolve(&stream) };
        name.group().and_then(|group| target.with_group(group).ok()).unwrap_or_else(|| target.clone())
    }

    /// Finds or creates the queue or group that a consumer asks for. Returns the queue's own name.
    pub(super) fn open(&mut self, tx: &mut Txn, asked: &QueueName) -> Result<QueueName, Refusal> {
        let name = names::queue_of(&self.find(&tx.settings, asked));
        let Limits { queues, groups, .. } = tx.settings.limits;
        if asked.group().is_none() {
            self.check_allowed(&tx.settings, &name)?;
        } else if let stream = self.open_stream(tx, asked)?
            && !self.exists(&name)
        {
            if names::of_stream(&self.queues, &stream).count() > groups {
                return Err(Refusal::TooManyGroups(groups as u64));
            }
            if self.queues.len() >= queues {
                return Err(Refusal::TooManyQueues(queues as u64));
            }
        }
        self.create(tx, &name);
        self.move_group(&mut tx.store, &name, None);
        Ok(name)
    }

    /// Finds or creates the stream to which a name belongs. The name may include a group.
    pub(super) fn open_stream(&mut self, tx: &mut Txn, name: &QueueName) -> Result<QueueName, Refusal> {
        let stream = self.find(&tx.settings, name).without_group();
        if !self.is_stream(&tx.settings, &stream) {
            return Err(Refusal::NotAStream(stream));
        }
        self.check_allowed(&tx.settings, &stream)?;
        self.create(tx, &stream);
        Ok(stream)
    }

    /// Whether a name is that of a stream, or of a queue that will be a stream once it is created.
    pub(crate) fn is_stream(&self, settings: &Settings, name: &QueueName) -> bool {
        let has_retention = self.limits(settings, name).is_some_and(|limits| limits.retention.is_some());
        has_retention || self.streams.contains_key(name)
    }

    /// Creates a queue unless it exists. The caller has checked that this is allowed.
    pub(crate) fn create(&mut self, tx: &mut Txn, name: &QueueName) {
        if !self.exists(name) {
            let totals = Totals::new(name.clone(), self.fresh_offset);
            tx.store.put(Totals::key(name), &totals);
            self.load(tx, totals);
        }
    }

    /// Brings a stored queue into memory.
    pub(super) fn load(&mut self, tx: &mut Txn, totals: Totals) {
        let name = totals.name.clone();
        self.queues.insert(name.clone(), Queue::new(tx.now, totals));
        self.note_abandoned(tx, &name);
        self.configure(tx, name);
    }

    /// Applies changed settings to every queue.
    pub(crate) fn follow_settings(&mut self, tx: &mut Txn) -> Result<()> {
        self.renamed.clear();
        let names: Vec<_> = self.queues.keys().cloned().collect();
        names.into_iter().for_each(|name| self.configure(tx, name));
        self.renamed.clone().iter().try_for_each(|old| self.move_best_effort(tx, old))?;
        self.trim_overfull(tx)
    }

    fn trim_overfull(&mut self, tx: &mut Txn) -> Result<()> {
        while !tx.should_pause()
            && let Some(name) = self.overfull.pop_first()
        {
            self.trim(tx, &name)?;
        }
        Ok(())
    }

    /// Applies its settings to a queue. They may turn it into a stream, or its name into an alias.
    fn configure(&mut self, tx: &mut Txn, name: QueueName) {
        let queue = self.queues.get_mut(&name).expect("only existing queues are configured");
        queue.settings = tx.settings.queue(&name.without_group()).cloned().unwrap_or_default();
        queue.settings.audit = Some(tx.settings.is_audited(&name.without_group()));
        if queue.settings.drops_oldest && queue.ready() > 0 {
            self.overfull.insert(name.clone());
        }
        let is_alias = tx.settings.aliases.contains_key(&name);
        let retention = queue.settings.retention.filter(|_| !is_alias && name.group().is_none());
        match (retention, self.streams.get_mut(&name)) {
            (Some(retention), Some(stream)) if stream.retention == retention => {}
            (Some(retention), _) => {
                let stream = self.streams.entry(name.clone()).or_insert_with(|| Stream::new(name.clone()));
                stream.retention = retention;
                stream.save(&mut tx.store);
                self.trimming.set(name, tx.now);
            }
            (None, Some(_)) => warn!(
                stream = %name,
                "the config sets no retention for this queue; it stays a stream, limited only by its last retention, \
                 until you run `waypost queue delete`"
            ),
            (None, None) if is_alias => drop(self.renamed.insert(name)),
            (None, None) => {}
        }
    }

    /// Schedules the deletion of a queue that has no consumer, if it is temporary.
    pub(super) fn note_abandoned(&mut self, tx: &Txn, name: &QueueName) {
        if name.is_temporary() && self.exists(name) {
            self.abandoned.set(name.clone(), tx.running_time() + GRACE);
        }
    }

    /// Takes one step in purging a queue, stream or group. With `delete`, that is deleted too once it is empty. Returns
    /// how many messages were removed, and whether the purge is complete.
    pub(crate) fn purge(&mut self, tx: &mut Txn, name: &QueueName, delete: bool) -> Result<(u64, bool)> {
        if self.streams.contains_key(name) {
            return self.purge_stream(tx, name, delete);
        }
        let queue = names::queue_of(name);
        if name.group().is_some() {
            self.move_group(&mut tx.store, &queue, None);
        }
        let before = self.backlog(&queue);
        self.purge_queue(tx, &queue)?;
        let left = self.backlog(&queue);
        if delete && left == 0 {
            // The consumers of any other queue can wait for its next message, which creates it again.
            if (name.is_temporary() || name.group().is_some()) && self.consumers.contains_key(&queue) {
                tx.raise(Effect::QueueClosed(queue.clone()));
            }
            // The default group's queue lasts as long as its stream, so that group loses only its cursor.
            if let Some(default_group) = self.queues.get_mut(&queue).filter(|_| queue != *name) {
                default_group.totals.cursor = None;
                default_group.save_totals(&mut tx.store);
            } else {
                self.delete(&mut tx.store, name);
            }
            tx.raise(Effect::QueueDeleted(name.clone()));
        }
        Ok((before - left, left == 0))
    }

    /// Removes a queue's messages until the step ends, and moves a group to the end of its stream. Returns how many
    /// were removed, not counting those that were pulled from a stream.
    fn purge_queue(&mut self, tx: &mut Txn, name: &QueueName) -> Result<u64> {
        let end = self.streams.get(&name.without_group()).map(|stream| stream.next);
        if self.queues.get(name).is_some_and(|queue| queue.totals.cursor.is_some()) {
            self.move_group(&mut tx.store, name, end);
        }
        self.update(tx, name, Queue::purge)
    }

    fn purge_stream(&mut self, tx: &mut Txn, name: &QueueName, delete: bool) -> Result<(u64, bool)> {
        let groups: Vec<_> = names::of_stream(&self.queues, name).map(|(name, _)| name.clone()).collect();
        let mut removed = 0;
        for group in &groups {
            removed += self.purge_queue(tx, group)?;
            if self.queues[group].totals.messages > 0 || tx.should_pause() {
                return Ok((removed, false));
            }
        }
        let stream = self.streams.get_mut(name).expect("the caller has checked that the stream exists");
        removed += stream.purge(tx)?;
        let done = stream.is_empty();
        if done && delete {
            tx.store.delete(stream.key());
            self.streams.remove(name);
            self.trimming.clear(name);
            for group in groups {
                self.delete(&mut tx.store, &group);
                tx.raise(Effect::QueueDeleted(group.clone()));
                tx.raise(Effect::QueueClosed(group));
            }
        }
        Ok((removed, done))
    }

    /// Deletes a queue that is empty.
    pub(super) fn delete(&mut self, store: &mut Store, name: &QueueName) {
        let Some(queue) = self.queues.remove(name) else { return };
        self.fresh_offset = self.fresh_offset.max(queue.totals.next_offset);
        self.abandoned.clear(name);
        self.renamed.remove(name);
        store.delete(Totals::key(name));
    }

    /// When [`advance`](Self::advance) next has work. That work waits while the next commit is full.
    pub(crate) fn next_wakeup(&self, tx: &Txn) -> Option<Time> {
        let unfinished = [&self.renamed, &self.unfinished, &self.overfull, &self.returning];
        let at_once = unfinished.iter().any(|names| !names.is_empty()).then_some(tx.now);
        let abandoned = self.abandoned.next().map(|due| due + tx.calendar.time_off);
        [at_once, self.trials.next(), self.trimming.next(), abandoned].into_iter().flatten().min()
    }

    /// Does the background work that is due, until the step ends.
    pub(crate) fn advance(&mut self, tx: &mut Txn) -> Result<()> {
        self.dirty.append(&mut self.unfinished);
        self.dirty.extend(std::iter::from_fn(|| self.trials.pop_due(tx.now)));
        while !tx.should_pause()
            && let Some(name) = self.returning.pop_first()
        {
            self.process_returns(tx, &name)?;
        }
        self.trim_overfull(tx)?;
        self.hand_over(tx)?;
        while !tx.should_pause()
            && let Some(name) = self.trimming.pop_due(tx.now)
        {
            self.trim_stream(tx, &name)?;
        }
        while !tx.should_pause()
            && let Some(name) = self.abandoned.pop_due(tx.running_time())
        {
            self.purge(tx, &name, true)?;
            if self.exists(&name) {
                self.abandoned.set(name, tx.running_time());
                break;
            }
        }
        Ok(())
    }
}
