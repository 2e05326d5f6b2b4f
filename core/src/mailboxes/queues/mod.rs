//! A site's queues, streams and consumer groups.
//!
//! [`Queues`] finds a queue by its name, and each operation on it goes through [`Queues::update`], which stores the
//! changes and tells the queue's consumers. Messages enter through [`Mailboxes`](super::Mailboxes), and the client
//! sessions in `clients/` lease and settle them. Memory holds totals, cursors, leases and best-effort messages. The
//! backlog is only in the store.
//!
//! Start with `queue.rs` for one queue, `run.rs` for its rows, and `leasing.rs` for delivery. `stream.rs` and
//! `groups.rs` build streams on those.

mod alias;
mod attempts;
mod capacity;
mod consumers;
mod figures;
mod gate;
mod groups;
mod holds;
mod leasing;
mod lifecycle;
mod names;
mod queue;
mod returns;
mod run;
mod salvage;
mod scan;
mod stream;
mod turn;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use waypost_config::settings::{QueueSettings, Settings};
use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Failure, Lease, Message, MessageId, Place, QueueName, QueueStatus};
use waypost_routing::Time;

use crate::model::{Ended, Entry, Mailbox, Result, RetryInfo, StoredMessage};
use crate::state::audit::Step;
use crate::store::Table;
use crate::time::Deadlines;
use crate::txn::{Timer, Txn};
use consumers::QueueConsumers;
pub(crate) use consumers::{Registration, Silence};
use holds::ConsumerId;
pub(crate) use holds::{Hold, LeaseOwner};
use queue::{BestEffort, Ending, Queue, Totals};
pub(crate) use run::BEST_EFFORT;
use run::QueueSlot;
pub(crate) use salvage::salvage;
use stream::Stream;
pub(crate) use turn::Turn;

#[derive(Default)]
pub(crate) struct Queues {
    /// Every queue and consumer group. A stream's default group is here under the stream's own name.
    queues: BTreeMap<QueueName, Queue>,
    streams: BTreeMap<QueueName, Stream>,
    /// When each stream's retention next drops something.
    trimming: Deadlines<QueueName>,
    /// The queues that may have something new for their consumers.
    pub(crate) dirty: BTreeSet<QueueName>,
    /// The queues that become dirty again in the next round, so that a long search does not delay other work.
    unfinished: BTreeSet<QueueName>,
    /// The queues that still have returned leases to process.
    returning: BTreeSet<QueueName>,
    /// The queues that drop their oldest messages, and may still be over their limits.
    overfull: BTreeSet<QueueName>,
    /// When the next trial of suspect messages ends in each queue. `attempts.rs` explains trials.
    trials: Deadlines<QueueName>,
    last_consumer: ConsumerId,
    /// The consumers of each queue that has any.
    consumers: BTreeMap<QueueName, QueueConsumers>,
    /// When each temporary queue that has lost its consumers is deleted, on the [running time](Txn::running_time).
    abandoned: Deadlines<QueueName>,
    /// The queues whose names have become aliases, and that have yet to hand their messages over.
    renamed: BTreeSet<QueueName>,
    /// The first offset of a new queue. It is above the offsets of every queue that was deleted in this epoch, because
    /// clients may still have leases on those.
    fresh_offset: u64,
    /// How many best-effort messages have entered in this epoch.
    best_effort: u64,
}

/// Ends a message as it reaches a queue, without delivering it to a consumer.
fn end_on_entry(tx: &mut Txn, name: &QueueName, entry: &Entry, stored: &StoredMessage, ending: Ending) {
    let retry = RetryInfo::local(&tx.site, name, entry.life.ttl);
    if tx.settings.is_audited(&name.without_group()) {
        tx.audit_message(Step::of(&ending), &retry.to, &entry.source, stored);
    }
    tx.end(Ended::new(stored.to_message(&entry.source, entry.priority), retry, ending));
}

impl Queues {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        let mut queues = Self::default();
        for stream in tx.store.all::<Stream>(Table::Streams)? {
            tx.quota.charge_local(&Mailbox::Queue(stream.name.clone()), stream.cost);
            queues.trimming.set(stream.name.clone(), tx.now);
            queues.streams.insert(stream.name.clone(), stream);
        }
        for totals in tx.store.all::<Totals>(Table::Queues)? {
            tx.quota.charge_local(&Mailbox::Queue(totals.name.clone()), totals.cost);
            queues.load(tx, totals);
        }
        for (place, until) in tx.store.all::<(Place, Time)>(Table::Holds)? {
            if let Some(queue) = queues.queues.get_mut(&place.queue) {
                queue.holds.begin(tx.running_time(), QueueSlot::of(&place), Hold::Until(until), None);
            }
        }
        Ok(queues)
    }

    /// Runs `work` on a queue, and saves what it changes. Returns the default value if there is no such queue.
    fn update<T: Default>(
        &mut self,
        tx: &mut Txn,
        name: &QueueName,
        work: impl FnOnce(&mut Queue, &mut Txn) -> Result<T>,
    ) -> Result<T> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(T::default()) };
        if queue.ready() == 0 {
            queue.totals.unread_since = Some(tx.now);
        }
        let result = work(queue, tx)?;
        self.save(tx, name)?;
        Ok(result)
    }

    /// Stores what has changed in a queue, marks the queue as dirty, and tells its scans of the messages that have
    /// become available. Returns whether any scan was told anything.
    fn save(&mut self, tx: &mut Txn, name: &QueueName) -> Result<bool> {
        let queue = self.queues.get_mut(name).expect("the caller has just changed this queue");
        queue.save(tx)?;
        self.dirty.insert(name.clone());
        let available = std::mem::take(&mut queue.newly_available);
        let Some(consumers) = self.consumers.get_mut(name) else { return Ok(false) };
        for scan in consumers.scans.values_mut() {
            available.iter().for_each(|&message| scan.note(message));
        }
        Ok(!available.is_empty() && !consumers.scans.is_empty())
    }

    /// The settings that limit a queue. An existing stream and its groups have none, since only retention limits them.
    fn limits<'a>(&'a self, settings: &'a Settings, name: &QueueName) -> Option<&'a QueueSettings> {
        if name.group().is_some() || self.streams.contains_key(name) {
            return None;
        }
        self.queues.get(name).map(|queue| &queue.settings).or_else(|| settings.queue(name))
    }

    pub(crate) fn statuses(&self) -> Vec<QueueStatus> {
        let status = |(name, queue): (&QueueName, &Queue)| QueueStatus {
            name: name.clone(),
            ready: self.ready(name),
            leased: queue.holds.len() as u64,
            delayed: queue.totals.delayed,
            stream: self.streams.get(name).map(|stream| self.stream_status(stream)),
        };
        self.queues
            .iter()
            .filter(|(name, _)| name.group().is_none() && !name.is_for_admins())
            .map(status)
            .collect()
    }

    /// How many messages are neither delayed nor held. For a group, this includes those that are still in the log.
    pub(crate) fn ready(&self, name: &QueueName) -> u64 {
        let Some(queue) = self.queues.get(name) else { return 0 };
        queue.ready() + self.streams.get(&name.without_group()).map_or(0, |stream| queue.left_in_log(stream))
    }

    pub(crate) fn is_audited(&self, name: &QueueName) -> bool {
        self.queues.get(&name.without_group()).is_some_and(|queue| queue.settings.audit == Some(true))
    }

    /// How many messages a queue or a group has yet to finish.
    fn backlog(&self, name: &QueueName) -> u64 {
        let Some(queue) = self.queues.get(name) else { return 0 };
        self.ready(name) + queue.totals.delayed + queue.holds.len() as u64
    }

    pub(crate) fn exists(&self, name: &QueueName) -> bool {
        self.queues.contains_key(name)
    }

    /// Whether there is such a queue, stream or group.
    pub(crate) fn knows(&self, name: &QueueName) -> bool {
        self.exists(&names::queue_of(name))
            && (name.group().is_none() || self.streams.contains_key(&name.without_group()))
    }

    /// Whether a queue or stream has no stored messages.
    pub(crate) fn is_empty(&self, name: &QueueName) -> bool {
        self.queues.get(name).is_none_or(|queue| queue.totals.messages == 0)
            && self.streams.get(name).is_none_or(Stream::is_empty)
    }

    /// Adds messages to a queue, stream or group. Returns the place of the first.
    pub(super) fn enter(&mut self, tx: &mut Txn, name: &QueueName, entry: Entry<'_>) -> Result<Place> {
        let priority = entry.priority;
        // Nobody checks for space before sending an outcome, so one may come here after its caller's queue has gone.
        if self.lacks_consumer(name) {
            for stored in entry.messages {
                end_on_entry(tx, name, &entry, stored, Err(Failure::NoSuchQueue));
            }
            tx.store.release_body(entry.body)?;
            return Ok(Place { queue: name.clone(), priority, offset: 0 });
        }
        let queue = names::queue_of(name);
        self.create(tx, &queue);
        tx.counters.delivered += entry.messages.len() as u64;
        let offset = if self.streams.contains_key(name) {
            self.append(tx, name, entry)?
        } else {
            self.update(tx, &queue, |queue, tx| queue.enter(tx, entry, None))?
        };
        self.trim(tx, &queue)?;
        Ok(Place { queue, priority, offset })
    }

    /// Adds messages to a stream's log. Returns the offset of the first.
    fn append(&mut self, tx: &mut Txn, name: &QueueName, entry: Entry<'_>) -> Result<u64> {
        // A request must have one outcome, however many groups read it. So it gets an empty reply here.
        for request in entry.messages.iter().filter(|stored| stored.reply_to.is_some()) {
            end_on_entry(tx, name, &entry, request, Ok(None));
        }
        self.note_growth(tx, name);
        let stream = self.streams.get_mut(name).expect("the caller has checked that the stream exists");
        let offset = stream.append(tx, entry)?;
        if let Some(time) = stream.retention.time {
            self.trimming.bring_forward(name.clone(), tx.now + time);
        }
        if stream.surplus() > 0 {
            self.trim_stream(tx, name)?;
        }
        self.dirty.extend(names::of_stream(&self.consumers, name).map(|(group, _)| group.clone()));
        Ok(offset)
    }

    fn trim_stream(&mut self, tx: &mut Txn, name: &QueueName) -> Result<()> {
        let Some(stream) = self.streams.get_mut(name) else { return Ok(()) };
        if let Some(due) = stream.trim(tx)? {
            self.trimming.set(name.clone(), due);
        }
        Ok(())
    }

    /// Adds a best-effort message to a queue, or drops it if the queue or the site's memory is full.
    pub(super) fn keep_in_memory(&mut self, tx: &mut Txn, name: &QueueName, new: BestEffort) -> Result<()> {
        let (mut message, life) = new;
        let has_space = self.space_for(tx, name, [message.content.size() as u64].into_iter()).is_ok();
        if !has_space || !tx.quota.charge_memory(queue::memory(&message)) {
            return Ok(());
        }
        // The body is a slice of its parcel, and would keep all of that in memory. Only the message is charged for.
        message.content.body = Bytes::copy_from_slice(&message.content.body);
        let (name, number) = (&names::queue_of(name), self.best_effort);
        self.best_effort += 1;
        tx.counters.delivered += 1;
        self.create(tx, name);
        self.update(tx, name, |queue, _| {
            queue.levels[message.priority.level()].best_effort.insert(number, (message, life));
            Ok(())
        })?;
        self.trim(tx, name)
    }

    /// Whether every one of these leases is still valid, and none is named twice.
    pub(crate) fn are_valid<'a>(
        &mut self,
        tx: &mut Txn,
        leases: impl Iterator<Item = &'a Lease>,
    ) -> Result<bool> {
        let mut seen = BTreeSet::new();
        for lease in leases.filter(|lease| lease.place().offset != BEST_EFFORT) {
            let leased = self.update(tx, &lease.place().queue, |queue, tx| queue.leased(tx, lease))?;
            if leased.is_none() || !seen.insert(lease) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The message of a lease, if the lease is still valid.
    pub(crate) fn leased(&mut self, tx: &mut Txn, lease: &Lease) -> Result<Option<Message>> {
        self.update(tx, &lease.place().queue, |queue, tx| {
            let Some(slot) = queue.leased(tx, lease)? else { return Ok(None) };
            queue.runs.require(&tx.store, slot)?.message(&tx.store, slot.offset).map(Some)
        })
    }

    /// Applies consumers' verdicts. Returns the indexes of those whose leases have lapsed.
    pub(crate) fn settle(&mut self, tx: &mut Txn, verdicts: Vec<(Lease, Verdict)>) -> Result<Vec<u32>> {
        let mut lapsed = Vec::new();
        let numbered = (0..).zip(verdicts).map(|(index, (lease, verdict))| (index, lease, verdict));
        let mut verdicts = numbered.filter(|(_, lease, _)| lease.place().offset != BEST_EFFORT).peekable();
        // Consecutive verdicts for one queue share an update, so that each run is written once.
        while let Some(name) = verdicts.peek().map(|(_, lease, _)| lease.place().queue.clone()) {
            if !self.exists(&name) {
                lapsed.extend(verdicts.next().map(|(index, ..)| index));
            }
            let is_for_queue = |(_, lease, _): &(_, Lease, _)| lease.place().queue == name;
            self.update(tx, &name, |queue, tx| {
                while let Some((index, lease, verdict)) = verdicts.next_if(is_for_queue) {
                    match queue.leased(tx, &lease)? {
                        Some(slot) => queue.settle(tx, slot, verdict)?,
                        None => lapsed.push(index),
                    }
                }
                Ok(())
            })?;
            self.trim(tx, &name)?;
        }
        Ok(lapsed)
    }

    /// Acts on a timer that was set for the message at `place`.
    pub(crate) fn timer(&mut self, tx: &mut Txn, timer: &Timer, place: &Place) -> Result<()> {
        let slot = QueueSlot::of(place);
        self.update(tx, &place.queue, |queue, tx| match timer {
            Timer::Due(_) => queue.reveal_due(tx, slot),
            Timer::HoldEnds(_) => queue.end_lapsed_holds(tx, slot),
            _ => queue.expire(tx, slot),
        })?;
        self.trim(tx, &place.queue)
    }

    /// Cancels a message, unless a consumer has been given it. Returns whether it was cancelled.
    pub(crate) fn cancel(&mut self, tx: &mut Txn, place: &Place, id: &MessageId) -> Result<bool> {
        self.update(tx, &place.queue, |queue, tx| queue.cancel(tx, QueueSlot::of(place), id))
    }

    /// Whether the `count` messages from `place` on have left their queue, with the runs that held them.
    pub(crate) fn is_past(&mut self, tx: &mut Txn, place: &Place, count: u64) -> Result<bool> {
        let next = self.update(tx, &place.queue, |queue, tx| {
            Ok(queue.runs.at_or_above(&tx.store, QueueSlot::of(place))?.map(|run| run.first.offset))
        })?;
        Ok(next.is_none_or(|offset| offset >= place.offset + count))
    }
}
