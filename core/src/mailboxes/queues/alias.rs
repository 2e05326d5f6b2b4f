//! The handover of a renamed queue's messages.
//!
//! When the settings turn a queue's name into an alias, no consumer can ask for that queue any more. So its messages
//! move to the alias's target, in their order of entry and a step at a time, and the old queue is then deleted.

use waypost_config::settings::Settings;
use waypost_mcl::{Priority, QueueName};

use super::Queues;
use super::queue::Queue;
use super::run::{QueueSlot, State};
use crate::model::Result;
use crate::store::Store;
use crate::txn::Txn;

impl Queues {
    /// Whether a renamed queue is still handing its messages to this one. New messages wait, so as not to overtake
    /// them.
    pub(crate) fn awaits_handover(&self, settings: &Settings, name: &QueueName) -> bool {
        self.renamed.iter().any(|old| settings.resolve(old) == name)
    }

    /// Moves the runs of renamed queues, oldest first, until the step ends.
    pub(super) fn hand_over(&mut self, tx: &mut Txn) -> Result<()> {
        let mut from = [0; Priority::ALL.len()];
        while !tx.should_pause()
            && let Some(old) = self.renamed.first().cloned()
        {
            let slots = self.update(tx, &old, |queue, tx| oldest_run(queue, &tx.store, &mut from))?;
            if slots.is_empty() {
                self.delete(&mut tx.store, &old);
                from.fill(0);
                tx.quota.freed = true;
            } else {
                self.move_run(tx, &old, &slots)?;
            }
        }
        Ok(())
    }

    /// Moves a renamed queue's best-effort messages. It has some only if the agent was running when the name changed.
    pub(super) fn move_best_effort(&mut self, tx: &mut Txn, old: &QueueName) -> Result<()> {
        let new = tx.settings.resolve(old).clone();
        for priority in Priority::ALL {
            let pop = |queue: &mut Queue, tx: &mut Txn| Ok(queue.pop_best_effort(&mut tx.quota, priority));
            while let Some(message) = self.update(tx, old, pop)? {
                self.keep_in_memory(tx, &new, message)?;
            }
        }
        Ok(())
    }

    /// Moves the messages at `slots`, which are all of one run. They keep their attempts, unless they enter a stream.
    fn move_run(&mut self, tx: &mut Txn, old: &QueueName, slots: &[QueueSlot]) -> Result<()> {
        let queue = self.queues.get_mut(old).expect("a queue is listed as renamed only while it exists");
        let run = queue.runs.require(&tx.store, slots[0])?.clone();
        // Each span of consecutive messages becomes a new run, with its own share of the body.
        let spans = Vec::from_iter(slots.chunk_by(|one, next| one.offset + 1 == next.offset));
        spans.iter().try_for_each(|_| tx.store.share_body(run.body))?;
        self.update(tx, old, |queue, tx| slots.iter().try_for_each(|&slot| queue.remove(tx, slot)))?;
        let messages = tx.store.messages_of(run.body)?;
        let new = tx.settings.resolve(old).clone();
        for span in spans {
            let messages = &messages[run.body_index(span[0].offset)..][..span.len()];
            let first = QueueSlot::of(&self.enter(tx, &new, run.entry(span[0].offset, messages))?);
            let has_attempts = span.iter().any(|slot| run.progress(slot.offset).attempts > 0);
            if has_attempts && !self.streams.contains_key(&new) {
                self.update(tx, &new, |queue, tx| {
                    // A queue that drops its oldest messages may have dropped the run already.
                    let Some(moved) = queue.runs.find(&tx.store, first)? else { return Ok(()) };
                    for (offset, old_slot) in (first.offset..).zip(span) {
                        moved.carry_over(offset, &run, old_slot.offset);
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}

/// The messages that are not done, in the run that entered first. `from` keeps, for each priority, the offset below
/// which there is no run.
fn oldest_run(queue: &mut Queue, store: &Store, from: &mut [u64]) -> Result<Vec<QueueSlot>> {
    let mut firsts = Vec::new();
    for (priority, from) in Priority::ALL.into_iter().zip(from) {
        let run = queue.runs.at_or_above(store, QueueSlot { priority, offset: *from })?;
        *from = run.as_ref().map_or(queue.totals.next_offset, |run| run.first.offset);
        firsts.extend(run.map(|run| run.first));
    }
    let Some(first) = firsts.into_iter().min_by_key(|slot| slot.offset) else { return Ok(Vec::new()) };
    Ok(queue.runs.require(store, first)?.slots(|state| state != State::Done))
}
