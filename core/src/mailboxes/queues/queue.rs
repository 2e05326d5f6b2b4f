//! One queue: its state, how messages enter it, and how they leave it for good.
//!
//! A queue stores a row of [`Totals`], its runs, its timed holds and the indexes of its gate. Everything else in
//! [`Queue`] is in memory only. An operation changes runs in memory, and [`Queues`](super::Queues) then calls
//! [`Queue::save`] to store them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use waypost_config::settings::QueueSettings;
use waypost_mcl::limits::REASON;
use waypost_mcl::{Address, Content, Failure, Lease, Message, MessageId, Place, Priority, QueueName, wire};
use waypost_routing::Time;

use super::holds::{ConsumerId, Hold, Holds, LeaseOwner};
use super::names;
use super::run::{Failures, Gate, LogPosition, Progress, QueueSlot, Run, Runs, State};
use crate::model::{ClientId, Ended, Entry, Life, Mailbox, Result, RetryInfo, StoredMessage};
use crate::quota::{self, Quota};
use crate::state::SharedCharge;
use crate::state::audit::Step;
use crate::store::{Key, Store, Table};
use crate::time::{LEVELS, Scheduler};
use crate::txn::{Timer, Txn, When};

/// Roughly the bytes that a message takes in its body and its run, besides its content.
const MESSAGE_BYTES: u64 = 16;

/// The work of storing a message's outcome or dead letter, as the number of bytes that take about as long to write.
const ENDING_WORK: usize = 6 << 10;

/// How a message ends: with the content of its reply, which may be empty, or with a failure.
pub(super) type Ending = Result<Option<Content>, Failure>;

/// A best-effort message, which a queue keeps only in memory.
pub(super) type BestEffort = (Message, Life);

/// The space that is charged for a run of these messages.
pub(super) fn cost(messages: &[StoredMessage]) -> u64 {
    quota::cost(messages.iter().map(|stored| stored.content.full_size() + MESSAGE_BYTES).sum())
}

/// Roughly the memory that a best-effort message takes, besides the fixed overhead of every message.
pub(super) fn memory(Message { content, outcome, .. }: &Message) -> usize {
    content.size() + size_of_val(&content.headers[..]) + outcome.as_ref().map_or(0, |_| REASON)
}

/// The stored row of a queue or a consumer group.
#[derive(Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) name: QueueName,
    pub(super) next_offset: u64,
    /// How many stored messages are not done.
    pub(super) messages: u64,
    /// The size of those messages' content.
    pub(super) bytes: u64,
    /// How many of those messages are not yet due.
    pub(super) delayed: u64,
    /// The space that is charged for the queue's runs.
    pub(super) cost: u64,
    /// How far the queue has read its stream, if it is a consumer group.
    pub(super) cursor: Option<Cursor>,
    /// When a message was last taken, or none was ready. This is `None` only in a row of format 1.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) unread_since: Option<Time>,
}

impl Totals {
    pub(super) fn new(name: QueueName, next_offset: u64) -> Self {
        Self {
            name,
            next_offset,
            messages: 0,
            bytes: 0,
            delayed: 0,
            cost: 0,
            cursor: None,
            unread_since: None,
        }
    }

    pub(super) fn key(name: &QueueName) -> Key {
        Table::Queues.key().name(name.ascii())
    }
}

/// How far a consumer group has read its stream.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// The next offset to pull from the log. Retention may have dropped that message already.
    pub(super) next: u64,
    /// How many messages below `next` retention dropped before the group could read them.
    pub(super) missed: u64,
    /// The offset in the group's own queue at which it began to pull. Any messages below it are a backlog from before
    /// the queue became a stream.
    pub(super) since: u64,
}

/// Where to look for the ready messages of one priority. After a restart the search begins again at offset 0.
#[derive(Default)]
pub(super) struct Level {
    /// Every message below this offset is done, held, gated or listed in `returned`.
    pub(super) cursor: u64,
    /// No run of this priority ends beyond this offset.
    pub(super) end: u64,
    /// The offsets below `cursor` whose messages are ready again.
    pub(super) returned: BTreeSet<u64>,
    /// Every message below this offset that the gate has released at this priority is held. With `None`, all are.
    pub(super) released: Option<u64>,
    /// The best-effort messages, numbered in their order of entry.
    pub(super) best_effort: BTreeMap<u64, BestEffort>,
}

/// A lease or an offer that is waiting to change hands. `returns.rs` processes these.
pub(super) enum Return {
    /// The connection that held this offset is lost. Its client may yet come back and reclaim the lease.
    Lost(u64, ClientId),
    /// This offset was offered to a consumer, which has not claimed it.
    Unclaimed(u64, ConsumerId),
    /// A client has come back with this lease.
    Reclaimed(Lease, ClientId),
}

/// A change to a message that a scan may already have passed, and must then look at again.
#[derive(Clone, Copy)]
pub(super) enum Availability {
    /// The message has become due, or its hold has ended, so a peek may show it.
    Visible(QueueSlot),
    /// The message may be leased, at this priority.
    Leasable(QueueSlot, Priority),
}

pub(super) struct Queue {
    pub(super) totals: Totals,
    pub(super) settings: QueueSettings,
    pub(super) levels: [Level; LEVELS],
    pub(super) holds: Holds,
    pub(super) returns: VecDeque<Return>,
    /// How many messages the next trial may have. `attempts.rs` explains trials.
    pub(super) trial_size: usize,
    pub(super) scheduler: Scheduler,
    pub(super) runs: Runs,
    /// The changes that the queue's scans have not yet been told of.
    pub(super) newly_available: Vec<Availability>,
}

/// The key of a stored hold. Only timed holds are stored.
fn hold_key(place: &Place) -> Key {
    Table::Holds.key().name(place.queue.ascii()).number(place.offset)
}

impl Queue {
    pub(super) fn new(now: Time, mut totals: Totals) -> Self {
        totals.unread_since.get_or_insert(now);
        let released = (totals.messages > 0).then_some(0);
        Self {
            levels: std::array::from_fn(|_| Level { end: totals.next_offset, released, ..Level::default() }),
            holds: Holds::default(),
            returns: VecDeque::new(),
            trial_size: 1,
            scheduler: Scheduler::default(),
            runs: Runs::new(totals.name.clone()),
            newly_available: Vec::new(),
            settings: QueueSettings::default(),
            totals,
        }
    }

    pub(super) fn place(&self, slot: QueueSlot) -> Place {
        Place { queue: self.totals.name.clone(), priority: slot.priority, offset: slot.offset }
    }

    /// How many messages the queue has, whether stored or best effort.
    pub(super) fn len(&self) -> u64 {
        self.totals.messages + self.levels.iter().map(|level| level.best_effort.len() as u64).sum::<u64>()
    }

    /// How many messages are neither delayed nor held. Some of them may be waiting behind their order keys.
    pub(super) fn ready(&self) -> u64 {
        self.len() - self.totals.delayed - self.holds.len() as u64
    }

    /// Adds messages as one run, and returns the offset of the first. A group gives their position in its stream's log.
    pub(super) fn enter(&mut self, tx: &mut Txn, entry: Entry, logged: Option<LogPosition>) -> Result<u64> {
        let first = QueueSlot { priority: entry.priority, offset: self.totals.next_offset };
        let bytes: u64 = entry.messages.iter().map(|stored| stored.content.full_size()).sum();
        let is_lone = matches!(entry.messages, [stored] if stored.reply_to.is_none());
        let run = Run {
            failures: BTreeMap::new(),
            share: SharedCharge::of(&entry),
            lone_size: is_lone.then_some(bytes),
            first,
            source: entry.source,
            life: entry.life,
            entered: tx.epoch,
            body: entry.body,
            start: entry.start,
            cost: cost(entry.messages),
            logged,
            progress: vec![Progress::default(); entry.messages.len()],
            changed: true,
        };
        self.levels[first.priority.level()].end = run.offsets().end;
        self.totals.next_offset = run.offsets().end;
        self.totals.messages += entry.messages.len() as u64;
        self.totals.bytes += bytes;
        self.totals.cost += run.cost;
        // An empty queue always takes a run, and another site can name any number of queues. So a run that exceeds the
        // queue's quota also counts against its origin.
        let flow = tx.quota.local(Mailbox::Queue(self.totals.name.clone()));
        if run.source.origin != tx.site && logged.is_none() && entry.messages[0].content.large.is_none() {
            tx.quota.charge_for(&run.source.origin, &flow, run.cost, true);
        } else {
            tx.quota.charge(&flow, run.cost, true);
        }
        run.share.map_or(Ok(()), |share| share.join(tx))?;
        if let Some(end) = run.life.end() {
            tx.set_timer(When::Clock(end), &Timer::RunExpires(self.place(first)));
        }
        self.runs.add(run);
        for (offset, stored) in (first.offset..).zip(entry.messages) {
            if stored.due.is_some() || stored.order_key.is_some() {
                self.enter_gate(tx, QueueSlot { offset, ..first }, stored)?;
            }
        }
        Ok(first.offset)
    }

    /// Stores the runs that an operation has changed, and deletes those whose messages are all done.
    pub(super) fn save(&mut self, tx: &mut Txn) -> Result<()> {
        let name = self.totals.name.clone();
        let mut changed = false;
        for run in std::mem::take(&mut self.runs.open).into_values().filter(|run| run.changed) {
            changed = true;
            if run.progress.iter().any(|progress| progress.state != State::Done) {
                tx.store.put(run.key(&name), &run);
                continue;
            }
            self.totals.cost -= run.cost;
            run.share.map_or(Ok(()), |share| share.leave(tx))?;
            tx.quota.refund_for(&run.source.origin, &tx.quota.local(Mailbox::Queue(name.clone())), run.cost);
            tx.store.release_body(run.body)?;
            tx.store.delete(run.key(&name));
            if let Some(end) = run.life.end() {
                tx.clear_timer(When::Clock(end), &Timer::RunExpires(self.place(run.first)));
            }
        }
        if changed {
            self.save_totals(&mut tx.store);
        }
        Ok(())
    }

    pub(super) fn save_totals(&self, store: &mut Store) {
        store.put(Totals::key(&self.totals.name), &self.totals);
    }

    /// Holds a message that is not held.
    pub(super) fn begin_hold(
        &mut self,
        tx: &mut Txn,
        slot: QueueSlot,
        hold: Hold,
        holder: Option<LeaseOwner>,
    ) {
        self.levels[slot.priority.level()].returned.remove(&slot.offset);
        self.holds.begin(tx.running_time(), slot, hold, holder);
        self.store_hold(tx, slot, hold);
    }

    /// Changes the kind of a message's hold, and keeps its holder. A message that is not held gets a hold with none.
    pub(super) fn change_hold(&mut self, tx: &mut Txn, slot: QueueSlot, hold: Hold) {
        let Some(old) = self.holds.change(slot.offset, hold) else {
            return self.begin_hold(tx, slot, hold, None);
        };
        self.delete_stored_hold(tx, slot, old);
        self.store_hold(tx, slot, hold);
    }

    /// Ends a message's hold, or else takes it off the list of returned messages. The caller decides what comes next.
    pub(super) fn end_hold(&mut self, tx: &mut Txn, slot: QueueSlot) {
        match self.holds.end(tx.running_time(), slot.offset) {
            Some(old) => self.delete_stored_hold(tx, slot, old),
            None => drop(self.levels[slot.priority.level()].returned.remove(&slot.offset)),
        }
    }

    /// Stores a hold and sets its timer, if it is a timed hold. Other holds end with the agent.
    fn store_hold(&self, tx: &mut Txn, slot: QueueSlot, hold: Hold) {
        let Hold::Until(until) = hold else { return };
        let place = self.place(slot);
        tx.store.put(hold_key(&place), &(&place, until));
        tx.set_timer(When::Clock(until), &Timer::HoldEnds(place));
    }

    fn delete_stored_hold(&self, tx: &mut Txn, slot: QueueSlot, hold: Hold) {
        let Hold::Until(until) = hold else { return };
        tx.store.delete(hold_key(&self.place(slot)));
        tx.clear_timer(When::Clock(until), &Timer::HoldEnds(self.place(slot)));
    }

    /// Removes a message, and reports its end if it needs an outcome or a dead letter.
    pub(super) fn finish(&mut self, tx: &mut Txn, slot: QueueSlot, ending: Ending) -> Result<()> {
        let run = self.runs.require(&tx.store, slot)?;
        if self.settings.audit == Some(true) {
            let to = Address::new(self.totals.name.clone(), Some(tx.site.clone()));
            let stored = run.read(&tx.store, slot.offset, Clone::clone)?;
            tx.audit_message(Step::of(&ending), &to, &run.source, &stored);
        }
        let report_for = match (run.logged, &ending) {
            // The stream still has the message, or has dropped it by its own retention.
            (Some(_), Ok(_) | Err(Failure::Expired | Failure::Purged)) => None,
            // If the dead letter is retried, it must reach this group and no other.
            (Some(_), Err(_)) => Some(names::full_name(&self.totals.name)),
            (None, Ok(_)) if !run.is_request(&tx.store, slot.offset)? => None,
            (None, _) => Some(self.totals.name.clone()),
        };
        if let Some(queue) = report_for {
            let message = run.message(&tx.store, slot.offset)?;
            // The outcome or dead letter is stored only after this step, so the step pays for that work in advance.
            tx.store.count_work(ENDING_WORK + message.content.size());
            tx.end(Ended::new(message, RetryInfo::local(&tx.site, &queue, run.life.ttl), ending));
        }
        self.remove(tx, slot)
    }

    /// Removes a message with no outcome and no dead letter.
    pub(super) fn remove(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        self.end_hold(tx, slot);
        let run = self.runs.require(&tx.store, slot)?;
        run.change(slot.offset).state = State::Done;
        run.set_failures(slot.offset, Failures::default());
        let size = run.size(&tx.store, slot.offset)?;
        if run.progress(slot.offset).gate != Gate::Ungated {
            self.leave_gate(tx, slot)?;
        }
        self.totals.messages -= 1;
        self.totals.bytes -= size;
        tx.quota.freed = true;
        Ok(())
    }

    /// Expires the messages that are not leased, in the run that holds `slot`.
    pub(super) fn expire(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        let Some(run) = self.runs.find(&tx.store, slot)? else { return Ok(()) };
        let slots = run.slots(|state| state == State::Ready);
        slots.into_iter().try_for_each(|slot| self.finish(tx, slot, Err(Failure::Expired)))
    }

    /// Cancels a message, unless a consumer has been given it. Returns whether it was cancelled.
    pub(super) fn cancel(&mut self, tx: &mut Txn, slot: QueueSlot, id: &MessageId) -> Result<bool> {
        let Some(run) = self.runs.find(&tx.store, slot)? else { return Ok(false) };
        let Progress { state, attempts, .. } = run.progress(slot.offset);
        // A message that has entered a stream may have been read by any group.
        let is_untouched = state == State::Ready && attempts == 0 && run.logged.is_none();
        // A queue that was deleted and created again may have given this offset to another message.
        if !is_untouched || run.message(&tx.store, slot.offset)?.id != *id {
            return Ok(false);
        }
        self.finish(tx, slot, Err(Failure::Cancelled)).map(|()| true)
    }

    /// Removes messages until the step ends. Returns how many, not counting those that were pulled from a stream.
    pub(super) fn purge(&mut self, tx: &mut Txn) -> Result<u64> {
        let mut removed = self.len() - self.totals.messages;
        for priority in Priority::ALL {
            while self.pop_best_effort(&mut tx.quota, priority).is_some() {}
        }
        for priority in Priority::ALL {
            let mut from = QueueSlot { priority, offset: 0 };
            while let Some(run) = self.runs.at_or_above(&tx.store, from)? {
                from.offset = run.offsets().end;
                let slots = run.slots(|state| state != State::Done);
                removed += if run.logged.is_none() { slots.len() as u64 } else { 0 };
                slots.into_iter().try_for_each(|slot| self.finish(tx, slot, Err(Failure::Purged)))?;
                if tx.should_pause() {
                    return Ok(removed);
                }
            }
        }
        Ok(removed)
    }

    /// Takes out the oldest best-effort message of a priority, and refunds its memory.
    pub(super) fn pop_best_effort(&mut self, quota: &mut Quota, priority: Priority) -> Option<BestEffort> {
        let (_, (message, life)) = self.levels[priority.level()].best_effort.pop_first()?;
        quota.refund_memory(memory(&message));
        Some((message, life))
    }
}
