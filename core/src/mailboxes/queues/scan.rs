//! Searching a queue for a consumer that has a filter, or that only peeks.
//!
//! Such a consumer has a [`Scan`] with cursors of its own, so a backlog is searched once and not for each delivery.
//! When a message behind those cursors becomes available, the queue tells the scan to check it again. Each turn has a
//! budget of steps, so a long search does not delay other work.

use std::collections::BTreeMap;

use tracing::warn;
use waypost_config::filter::{Filter, Judgement, Subject};
use waypost_mcl::{Lease, Message, Priority};

use super::leasing::{Head, pick};
use super::queue::{Availability, Queue, Totals, memory};
use super::run::{BEST_EFFORT, Gate, QueueSlot, State};
use super::turn::Turn;
use crate::model::{Result, StoredMessage};
use crate::store::Store;
use crate::time::{LEVELS, Scheduler};
use crate::txn::Txn;

/// The most messages of one priority that a scan lists to check again. With more, it rewinds its cursors instead.
const MAX_RECHECKS: usize = 4096;

/// How far one priority has been searched. No message below a cursor is for the consumer, unless it is in `recheck`.
#[derive(Default)]
struct Cursors {
    runs: u64,
    released: u64,
    best_effort: u64,
    recheck: BTreeMap<u64, QueueSlot>,
}

/// The filter and the position of one consumer that filters or peeks.
#[derive(Default)]
pub(super) struct Scan {
    pub(super) filter: Option<Filter>,
    pub(super) peeks: bool,
    /// The next offset in the log, if the consumer peeks at a stream. The other cursors are then unused.
    pub(super) in_log: Option<u64>,
    /// Whether the scan has left a message in the queue because its filter could not judge it.
    pub(super) left_unjudged: bool,
    levels: [Cursors; LEVELS],
    scheduler: Scheduler,
}

impl Scan {
    /// A scan that peeks at a queue from an offset for each priority, or else at a stream from `in_log`.
    pub(super) fn peeking(in_queue: [u64; LEVELS], in_log: Option<u64>) -> Self {
        let levels = in_queue.map(|runs| Cursors { runs, ..Cursors::default() });
        Self { peeks: true, in_log, levels, ..Self::default() }
    }

    /// Whether the filter matches a message, or cannot judge it.
    pub(super) fn lets_through(&self, subject: &Subject) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches(subject))
    }

    /// Whether the consumer is to get a message of `queue`.
    ///
    /// A message that the filter cannot judge is shown to a peek, and delivered to a group, which would otherwise skip
    /// it. In an ordinary queue it is left, because it may be meant for another consumer.
    fn wants(&mut self, queue: &Totals, subject: &Subject) -> bool {
        let Some(filter) = &self.filter else { return true };
        match filter.judge(subject) {
            Judgement::Unjudged if !self.peeks && queue.cursor.is_none() => {
                if !std::mem::replace(&mut self.left_unjudged, true) {
                    warn!(queue = %queue.name, "a consumer's filter cannot judge a message, which stays in the queue");
                }
                false
            }
            judgement => judgement != Judgement::Fails,
        }
    }

    /// Lists a message that has become available to be checked again, if the scan has already passed it.
    pub(super) fn note(&mut self, change: Availability) {
        let (slot, priority) = match change {
            Availability::Visible(slot) if self.peeks => (slot, slot.priority),
            Availability::Leasable(slot, priority) if !self.peeks => (slot, priority),
            _ => return,
        };
        let cursors = &mut self.levels[priority.level()];
        if slot.offset >= cursors.runs.max(cursors.released) {
            return;
        }
        cursors.recheck.insert(slot.offset, slot);
        if cursors.recheck.len() > MAX_RECHECKS
            && let Some((lowest, _)) = std::mem::take(&mut cursors.recheck).pop_first()
        {
            cursors.runs = cursors.runs.min(lowest);
            cursors.released = cursors.released.min(lowest);
        }
    }
}

/// One turn of a scan.
pub(super) struct Search<'a> {
    pub(super) queue: &'a mut Queue,
    pub(super) scan: &'a mut Scan,
    pub(super) turn: &'a mut Turn,
    /// The filter's work on messages that match. The turn pays for it only after a delivery, so that even a costly
    /// filter makes progress.
    pub(super) unpaid_work: usize,
}

impl Search<'_> {
    /// Fills the turn. Nothing is delivered once its steps are spent, since a more urgent match may not have been
    /// reached.
    pub(super) fn run(mut self, tx: &mut Txn) -> Result<()> {
        let mut heads = [None; LEVELS];
        for priority in Priority::ALL {
            heads[priority.level()] = self.head(tx, priority)?;
        }
        while !self.turn.is_over()
            && (self.scan.peeks || self.queue.holds.len() < tx.settings.limits.leases)
            && let Some((priority, slot)) = pick(&mut self.scan.scheduler, tx, heads)
        {
            self.give(tx, slot)?;
            self.turn.spend_bytes(std::mem::take(&mut self.unpaid_work));
            if !self.turn.is_over() {
                heads[priority.level()] = self.head(tx, priority)?;
            }
        }
        Ok(())
    }

    /// Adds a message to the turn. A peek gets a copy with attempt number 0, and the message stays in the queue.
    fn give(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        let Self { queue, scan, turn, .. } = self;
        let cursors = &mut scan.levels[slot.priority.level()];
        let lease = Lease::new(queue.place(slot), tx.epoch, u32::from(!scan.peeks));
        let best_effort = &mut queue.levels[slot.priority.level()].best_effort;
        match (slot.offset, scan.peeks) {
            (BEST_EFFORT, true) => {
                turn.give(lease, best_effort[&cursors.best_effort].0.clone());
                cursors.best_effort += 1;
            }
            (BEST_EFFORT, false) => {
                let (message, _) = best_effort.remove(&cursors.best_effort).expect("a match was found");
                tx.quota.refund_memory(memory(&message));
                turn.give(lease, message);
            }
            (offset, true) => {
                turn.give(lease, queue.runs.require(&tx.store, slot)?.delivery(tx, offset)?);
                cursors.recheck.remove(&offset);
                cursors.runs = cursors.runs.max(offset + 1);
            }
            (_, false) => drop(queue.take(tx, slot, turn)?),
        }
        Ok(())
    }

    /// The next message of a priority that the consumer wants.
    fn head(&mut self, tx: &Txn, priority: Priority) -> Result<Head> {
        let rechecked = self.next_to_recheck(&tx.store, priority)?;
        let in_runs = self.next_in_runs(&tx.store, priority)?;
        let released = self.next_released(&tx.store, priority)?;
        let stored = self.queue.first_of(&tx.store, &[rechecked, in_runs, released])?;
        Ok(stored.into_iter().chain(self.next_best_effort(tx, priority)).min_by_key(|&(_, born)| born))
    }

    /// Whether a stored message is available at this priority, and the consumer wants it. The turn pays for the check.
    fn is_match(&mut self, store: &Store, slot: QueueSlot, priority: Priority) -> Result<bool> {
        let run = self.queue.runs.find(store, slot)?.filter(|run| {
            let progress = run.progress(slot.offset);
            let passes_gate = match progress.gate {
                Gate::Ungated => true,
                Gate::Delayed => false,
                Gate::Blocked => self.scan.peeks,
                Gate::Released(at) => self.scan.peeks || at == priority,
            };
            passes_gate && progress.state != State::Done && !self.queue.holds.contains(slot.offset)
        });
        let Some(run) = run else {
            self.turn.spend(0);
            return Ok(false);
        };
        // A group queues all its messages at one priority, but a filter sees the one that the sender gave.
        let sent_at = run.logged.map_or(run.first.priority, |logged| logged.priority);
        run.read(store, slot.offset, |stored @ StoredMessage { content, .. }| {
            let subject = stored.subject(&run.source, sent_at);
            let is_wanted = self.scan.wants(&self.queue.totals, &subject);
            if is_wanted {
                self.unpaid_work += subject.work();
            } else {
                self.turn.spend(content.size() + subject.work());
            }
            is_wanted
        })
    }

    fn cursors(&mut self, priority: Priority) -> &mut Cursors {
        &mut self.scan.levels[priority.level()]
    }

    fn next_to_recheck(&mut self, store: &Store, priority: Priority) -> Result<Option<QueueSlot>> {
        while !self.turn.is_spent()
            && let Some((_, &slot)) = self.cursors(priority).recheck.first_key_value()
        {
            if self.is_match(store, slot, priority)? {
                return Ok(Some(slot));
            }
            self.cursors(priority).recheck.pop_first();
        }
        Ok(None)
    }

    fn next_in_runs(&mut self, store: &Store, priority: Priority) -> Result<Option<QueueSlot>> {
        let end = self.queue.levels[priority.level()].end;
        while !self.turn.is_spent() && self.cursors(priority).runs < end {
            let from = QueueSlot { priority, offset: self.cursors(priority).runs };
            let Some(run) = self.queue.runs.at_or_above(store, from)? else {
                self.cursors(priority).runs = end;
                break;
            };
            let slot = QueueSlot { priority, offset: from.offset.max(run.first.offset) };
            let is_match = self.is_match(store, slot, priority)?;
            self.cursors(priority).runs = slot.offset + u64::from(!is_match);
            if is_match {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }

    /// The next match among the messages that the gate has released at this priority. This finds those whose order key
    /// has raised their priority. The search of the runs finds all others.
    fn next_released(&mut self, store: &Store, priority: Priority) -> Result<Option<QueueSlot>> {
        let end = self.queue.totals.next_offset;
        while !self.scan.peeks && !self.turn.is_spent() && self.cursors(priority).released < end {
            let cursor = self.cursors(priority).released;
            let next = match self.queue.levels[priority.level()].released {
                Some(unheld) => store.seek(&self.queue.released_key(priority), cursor.max(unheld))?,
                None => None,
            };
            let Some(slot) = next else {
                self.cursors(priority).released = end;
                break;
            };
            let is_match = self.is_match(store, slot, priority)?;
            self.cursors(priority).released = slot.offset + u64::from(!is_match);
            if is_match {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }

    fn next_best_effort(&mut self, tx: &Txn, priority: Priority) -> Head {
        let from = self.cursors(priority).best_effort;
        let messages = self.queue.levels[priority.level()].best_effort.range(from..);
        for (&number, (Message { id, content, topic, .. }, life)) in messages {
            self.scan.levels[priority.level()].best_effort = number;
            if self.turn.is_spent() {
                break;
            }
            let subject = Subject::new(content, priority, id.origin(), topic.as_ref());
            if !life.is_over(tx.now) && self.scan.wants(&self.queue.totals, &subject) {
                self.unpaid_work += subject.work();
                return Some((QueueSlot { priority, offset: BEST_EFFORT }, life.born));
            }
            self.scan.levels[priority.level()].best_effort = number + 1;
            self.turn.spend(content.size() + subject.work());
        }
        None
    }
}
