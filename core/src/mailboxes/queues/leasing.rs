//! Leasing a queue's messages to consumers, and applying their verdicts.
//!
//! Each priority has a *head*, which is its next ready message, and the scheduler chooses among the heads. A head is
//! found through the cursors in [`Level`](super::queue::Level), so a backlog is passed once and not for each delivery.
//! A message that is given back keeps its offset, and with it its place in the order.

use std::time::Duration;

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Backoff, Failure, Lease, Place, Priority};
use waypost_routing::Time;

use super::holds::Hold;
use super::queue::{Availability, Queue};
use super::run::{BEST_EFFORT, Failures, Gate, Progress, QueueSlot, State};
use super::turn::Turn;
use crate::model::{Result, StoredMessage};
use crate::store::Store;
use crate::time::{LEVELS, Scheduler};
use crate::txn::Txn;

/// The pauses before the third and later attempts. The second comes at once.
const RETRYING: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(60) };

/// How many rows a search for a head may skip even when its step is used up, so that every turn makes progress.
const MIN_SKIPPED: usize = 16;

/// The next ready message of a priority, and when it was born.
pub(super) type Head = Option<(QueueSlot, Time)>;

/// The head of each priority, by its level.
type Heads = [Head; LEVELS];

/// The result of a search for the next message.
enum Next<T> {
    Found(T),
    /// The step was used up in skipping messages that are not ready. The next search goes on from there.
    Paused,
}

/// Chooses the priority to serve next, and returns it with its head.
pub(super) fn pick(scheduler: &mut Scheduler, tx: &Txn, heads: Heads) -> Option<(Priority, QueueSlot)> {
    let priority = scheduler.pick(tx.now, tx.settings.aging, heads.map(|head| head.map(|(_, born)| born)))?;
    heads[priority.level()].map(|(slot, _)| (priority, slot))
}

impl Queue {
    /// Fills a plain consumer's turn with the next messages.
    pub(super) fn lease(&mut self, tx: &mut Txn, turn: &mut Turn) -> Result<()> {
        let mut next = self.heads(tx)?;
        while !turn.is_over() && self.holds.len() < tx.settings.limits.leases {
            let Next::Found(heads) = &mut next else {
                turn.cut_short();
                break;
            };
            let Some((priority, slot)) = pick(&mut self.scheduler, tx, *heads) else { break };
            if !self.take(tx, slot, turn)? {
                // The message has ended, which may have released another at any priority.
                next = self.heads(tx)?;
                continue;
            }
            if heads.iter().flatten().count() == 1 {
                self.lease_rest_of_run(tx, slot, turn)?;
            }
            match self.head(tx, priority)? {
                Next::Found(head) => heads[priority.level()] = head,
                Next::Paused => next = Next::Paused,
            }
        }
        Ok(())
    }

    /// The fast path: leases the untouched messages that follow `last` in its run, if no other could come before them.
    fn lease_rest_of_run(&mut self, tx: &Txn, last: QueueSlot, turn: &mut Turn) -> Result<()> {
        let (place, level) = (self.place(last), &mut self.levels[last.priority.level()]);
        let is_plain = level.returned.is_empty() && level.released.is_none() && level.best_effort.is_empty();
        if !is_plain || level.cursor != last.offset || matches!(turn.hold, Hold::Until(_)) {
            return Ok(());
        }
        let run = self.runs.require(&tx.store, last)?;
        for offset in last.offset + 1..run.offsets().end {
            let may_lease = !turn.is_over() && self.holds.len() < tx.settings.limits.leases;
            if !may_lease || run.progress(offset) != Progress::default() {
                break;
            }
            *run.change(offset) = Progress { state: State::Leased, attempts: 1, ..Progress::default() };
            self.holds.begin(tx.running_time(), QueueSlot { offset, ..last }, turn.hold, Some(turn.holder));
            let lease = Lease::new(Place { offset, ..place.clone() }, run.entered, 1);
            turn.give(lease, run.delivery(tx, offset)?);
            level.cursor = offset;
        }
        Ok(())
    }

    /// Adds a message to the turn, or ends it if it may not be delivered any more. Returns whether it was added.
    pub(super) fn take(&mut self, tx: &mut Txn, slot: QueueSlot, turn: &mut Turn) -> Result<bool> {
        self.totals.unread_since = Some(tx.now);
        if slot.offset == BEST_EFFORT {
            let oldest = self.pop_best_effort(&mut tx.quota, slot.priority);
            let Some((message, _)) = oldest.filter(|(_, life)| !life.is_over(tx.now)) else {
                turn.spend(0);
                return Ok(false);
            };
            turn.give(Lease::new(self.place(slot), tx.epoch, 1), message);
            return Ok(true);
        }
        if let Some(failure) = self.final_failure(tx, slot)? {
            self.finish(tx, slot, Err(failure))?;
            if tx.should_pause() {
                turn.cut_short();
            }
            return Ok(false);
        }
        self.begin_attempt(tx, slot, turn).map(|()| true)
    }

    /// The failure with which a message must end instead of being delivered: its attempts or its time have run out.
    fn final_failure(&mut self, tx: &Txn, slot: QueueSlot) -> Result<Option<Failure>> {
        let max_attempts = self.max_attempts();
        let run = self.runs.require(&tx.store, slot)?;
        let failures = run.failures(slot.offset).count;
        let exhausted = (failures >= max_attempts).then_some(Failure::Exhausted(failures));
        Ok(exhausted.or_else(|| run.life.is_over(tx.now).then_some(Failure::Expired)))
    }

    fn heads(&mut self, tx: &Txn) -> Result<Next<Heads>> {
        let mut heads = [None; LEVELS];
        for priority in Priority::ALL {
            let Next::Found(head) = self.head(tx, priority)? else { return Ok(Next::Paused) };
            heads[priority.level()] = head;
        }
        Ok(Next::Found(heads))
    }

    /// The first stored message that is ready at a priority, or the first best-effort message if that is older.
    fn head(&mut self, tx: &Txn, priority: Priority) -> Result<Next<Head>> {
        let found = (self.next_in_runs(tx, priority)?, self.next_released(tx, priority)?);
        let (Next::Found(in_runs), Next::Found(released)) = found else { return Ok(Next::Paused) };
        let stored = self.first_of(&tx.store, &[in_runs, released])?;
        let oldest = self.levels[priority.level()].best_effort.values().next();
        let best_effort = oldest.map(|(_, life)| (QueueSlot { priority, offset: BEST_EFFORT }, life.born));
        Ok(Next::Found(stored.into_iter().chain(best_effort).min_by_key(|&(_, born)| born)))
    }

    /// Whichever of these stored messages entered the queue first.
    pub(super) fn first_of(&mut self, store: &Store, slots: &[Option<QueueSlot>]) -> Result<Head> {
        let Some(&first) = slots.iter().flatten().min_by_key(|slot| slot.offset) else { return Ok(None) };
        Ok(Some((first, self.runs.require(store, first)?.life.born)))
    }

    /// The first ready message of a priority, among those that have no delay and no order key.
    fn next_in_runs(&mut self, tx: &Txn, priority: Priority) -> Result<Next<Option<QueueSlot>>> {
        let level = &mut self.levels[priority.level()];
        let slot_at = |offset| QueueSlot { priority, offset };
        if let Some(&offset) = level.returned.first() {
            return Ok(Next::Found(Some(slot_at(offset))));
        }
        let mut skipped = 0;
        while level.cursor < level.end {
            if skipped >= MIN_SKIPPED && tx.should_pause() {
                return Ok(Next::Paused);
            }
            let Some(run) = self.runs.at_or_above(&tx.store, slot_at(level.cursor))? else {
                level.cursor = level.end;
                break;
            };
            let offsets = run.offsets();
            let ready = (level.cursor.max(offsets.start)..offsets.end).find(|&offset| {
                let Progress { state, gate, .. } = run.progress(offset);
                state != State::Done && gate == Gate::Ungated && !self.holds.contains(offset)
            });
            level.cursor = ready.unwrap_or(offsets.end);
            if let Some(offset) = ready {
                return Ok(Next::Found(Some(slot_at(offset))));
            }
            // A skipped run leaves the cache, or a backlog of gated messages would all end up in memory.
            if !run.changed {
                self.runs.open.remove(&(priority, offsets.end));
            }
            skipped += 1;
        }
        Ok(Next::Found(None))
    }

    /// The first message that the gate has released at a priority, and that is not held.
    fn next_released(&mut self, tx: &Txn, priority: Priority) -> Result<Next<Option<QueueSlot>>> {
        let mut skipped = 0;
        while let Some(cursor) = self.levels[priority.level()].released {
            if skipped >= MIN_SKIPPED && tx.should_pause() {
                return Ok(Next::Paused);
            }
            let next = tx.store.seek::<QueueSlot>(&self.released_key(priority), cursor)?;
            let free = next.map(|slot| self.holds.first_free(slot.offset));
            self.levels[priority.level()].released = free;
            if free == next.map(|slot| slot.offset) {
                return Ok(Next::Found(next));
            }
            skipped += 1;
        }
        Ok(Next::Found(None))
    }

    /// Drops the ready message that entered first, taking stored messages before best-effort ones. Unless `may_be_any`,
    /// a stored message is dropped only if it is a publication. Returns whether a message was dropped.
    pub(super) fn drop_oldest(&mut self, tx: &mut Txn, may_be_any: bool) -> Result<bool> {
        let Next::Found(heads) = self.heads(tx)? else {
            // The search has paused, so the sender that waits for space must try again.
            tx.quota.freed = true;
            return Ok(false);
        };
        // Stored messages are ordered by their offsets. A best-effort message has none, and is compared by its age.
        let heads = heads.into_iter().flatten();
        let stored = heads.clone().min_by_key(|(slot, _)| slot.offset);
        let candidates = heads.filter(|(slot, _)| slot.offset == BEST_EFFORT).chain(stored);
        let Some((slot, _)) = candidates.min_by_key(|&(_, born)| born) else { return Ok(false) };
        if slot.offset == BEST_EFFORT {
            self.pop_best_effort(&mut tx.quota, slot.priority);
            return Ok(true);
        }
        let is_publication = |stored: &StoredMessage| stored.topic.is_some();
        if !may_be_any && !self.runs.require(&tx.store, slot)?.read(&tx.store, slot.offset, is_publication)? {
            return Ok(false);
        }
        self.finish(tx, slot, Err(Failure::Dropped)).map(|()| true)
    }

    /// Makes a held message ready again, at once or after a pause. It ends instead if it may not be delivered any more.
    pub(super) fn give_back(&mut self, tx: &mut Txn, slot: QueueSlot, pause: Option<Duration>) -> Result<()> {
        if let Some(failure) = self.final_failure(tx, slot)? {
            return self.finish(tx, slot, Err(failure));
        }
        self.runs.require(&tx.store, slot)?.change(slot.offset).state = State::Ready;
        self.end_hold(tx, slot);
        let Some(pause) = pause else { return self.requeue(&tx.store, slot) };
        self.begin_hold(tx, slot, Hold::Until(tx.now + pause), None);
        Ok(())
    }

    /// Lets consumers find a message again after its hold has ended, though their cursors may have passed it.
    pub(super) fn requeue(&mut self, store: &Store, slot: QueueSlot) -> Result<()> {
        let level = &mut self.levels[slot.priority.level()];
        let gate = self.runs.require(store, slot)?.progress(slot.offset).gate;
        let priority = if let Gate::Released(priority) = gate { priority } else { slot.priority };
        self.newly_available.extend([Availability::Visible(slot), Availability::Leasable(slot, priority)]);
        match gate {
            Gate::Released(_) => self.rewind_released(priority, slot.offset),
            _ if slot.offset < level.cursor => drop(level.returned.insert(slot.offset)),
            _ => {}
        }
        Ok(())
    }

    /// The slot of a lease's message, if the lease is the message's latest and has not ended.
    pub(super) fn leased(&mut self, tx: &Txn, lease: &Lease) -> Result<Option<QueueSlot>> {
        let slot = QueueSlot::of(lease.place());
        let Some(run) = self.runs.find(&tx.store, slot)? else { return Ok(None) };
        let progress = run.progress(slot.offset);
        let is_latest = run.entered == lease.entered() && progress.attempts == lease.attempt();
        let has_ended = progress.state != State::Leased || self.holds.has_lapsed(tx.now, slot.offset);
        Ok((is_latest && !has_ended).then_some(slot))
    }

    /// Counts a failure that a consumer has reported. From its second failure on, a message pauses before the next
    /// attempt, unless it `keeps_place`.
    fn fail(&mut self, tx: &mut Txn, slot: QueueSlot, reason: Option<&str>, keeps_place: bool) -> Result<()> {
        let run = self.runs.require(&tx.store, slot)?;
        let failures = Failures { is_suspect: false, ..run.failures(slot.offset).counted() };
        run.set_failures(slot.offset, failures);
        if let Some(reason) = reason.filter(|_| failures.count >= self.max_attempts()) {
            return self.finish(tx, slot, Err(Failure::exhausted_by(failures.count, reason)));
        }
        let repeats = failures.count.checked_sub(2).filter(|_| !keeps_place);
        self.give_back(tx, slot, repeats.map(|repeats| RETRYING.after(repeats)))
    }

    /// Applies a verdict to a message whose lease is valid.
    pub(super) fn settle(&mut self, tx: &mut Txn, slot: QueueSlot, verdict: Verdict) -> Result<()> {
        tx.counters.acknowledged += u64::from(matches!(verdict, Verdict::Ack | Verdict::Reply(_)));
        match verdict {
            Verdict::Ack => self.finish(tx, slot, Ok(None)),
            Verdict::Reply(content) => self.finish(tx, slot, Ok(Some(content))),
            Verdict::Reject(reason) => self.finish(tx, slot, Err(Failure::Rejected(reason))),
            Verdict::Extend(time) => {
                self.change_hold(tx, slot, Hold::Until(tx.now + time));
                Ok(())
            }
            Verdict::Nack => self.fail(tx, slot, None, false),
            Verdict::Retry => self.fail(tx, slot, None, true),
            Verdict::Fail { reason, keeps_place } => self.fail(tx, slot, Some(&reason), keeps_place),
            // Neither is a failure. No application has worked on a released message, so that is not even an attempt.
            Verdict::Interrupt | Verdict::Release => {
                let run = self.runs.require(&tx.store, slot)?;
                run.change(slot.offset).attempts -= u32::from(matches!(verdict, Verdict::Release));
                run.set_failures(slot.offset, run.failures(slot.offset).uncounted());
                self.give_back(tx, slot, None)
            }
        }
    }
}
