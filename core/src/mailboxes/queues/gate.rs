//! The gate: messages that are not delivered in the order of their run, because they have a delay or an order key.
//!
//! The messages with one order key form a chain, in their order of entry. Only the first is released to consumers, and
//! it gets the highest priority in the chain. So an urgent message speeds up those that it may not overtake. Released
//! messages are listed in an index for each priority, where `leasing.rs` and `scan.rs` find them.
//!
//! Consecutive messages of a run that are due at the same time share the timer of the first.

use waypost_mcl::{Due, Priority};

use super::queue::{Availability, Queue};
use super::run::{Gate, QueueSlot};
use crate::model::{Life, Result, StoredMessage};
use crate::store::{Key, Store, Table};
use crate::txn::{Timer, Txn, When};

/// When a message is due, if it has a delay.
fn when_due(stored: &StoredMessage, life: Life) -> Option<When> {
    Some(match stored.due? {
        Due::At(date) => When::Date(date),
        Due::After(delay) => When::Clock(life.born + delay),
        _ => When::Clock(life.born),
    })
}

fn at_priority(prefix: Key, priority: Priority) -> Key {
    prefix.fixed(&[priority.level() as u8])
}

impl Queue {
    /// The prefix of the index of the messages that are released at a priority. Each key ends with an offset.
    pub(super) fn released_key(&self, priority: Priority) -> Key {
        at_priority(Table::Released.key().name(self.totals.name.ascii()), priority)
    }

    /// The prefix of the index of the messages with one order key. Each key continues with a priority and an offset.
    fn chain(&self, store: &Store, key: &str) -> Result<Key> {
        store.key_with_text(Table::Chains.key().name(self.totals.name.ascii()), key)
    }

    /// Puts a new message behind the gate, and releases it at once if nothing delays or blocks it.
    pub(super) fn enter_gate(&mut self, tx: &mut Txn, slot: QueueSlot, stored: &StoredMessage) -> Result<()> {
        let run = self.runs.require(&tx.store, slot)?;
        let due = when_due(stored, run.life).filter(|&due| tx.time_of(due) > tx.now);
        run.change(slot.offset).gate = Gate::Delayed;
        self.totals.delayed += 1;
        if let Some(key) = &stored.order_key {
            tx.store.put(at_priority(self.chain(&tx.store, key)?, slot.priority).number(slot.offset), &slot);
        }
        let Some(due) = due else { return self.reveal(&mut tx.store, slot) };
        if self.delayed_until(&tx.store, slot, slot.offset.wrapping_sub(1))? != Some(due) {
            tx.set_timer(due, &Timer::Due(self.place(slot)));
        }
        stored.order_key.as_deref().map_or(Ok(()), |key| self.release_first(&mut tx.store, key))
    }

    /// When the message at `offset` is due, if it is still delayed and in the same run as `slot`.
    fn delayed_until(&mut self, store: &Store, slot: QueueSlot, offset: u64) -> Result<Option<When>> {
        let run = self.runs.require(store, slot)?;
        if !run.offsets().contains(&offset) || run.progress(offset).gate != Gate::Delayed {
            return Ok(None);
        }
        run.read(store, offset, |stored| when_due(stored, run.life))
    }

    /// Acts on the timer of the message at `slot`. All that is due in its run is revealed, so the run is written once.
    pub(super) fn reveal_due(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        // A timer is stale if its message was revealed together with an earlier one.
        let run = self.runs.find(&tx.store, slot)?;
        let Some(run) = run.filter(|run| run.progress(slot.offset).gate == Gate::Delayed) else {
            return Ok(());
        };
        for offset in run.offsets() {
            if self.delayed_until(&tx.store, slot, offset)?.is_some_and(|due| tx.time_of(due) <= tx.now) {
                self.reveal(&mut tx.store, QueueSlot { offset, ..slot })?;
            }
        }
        Ok(())
    }

    /// Ends a message's delay, and releases the message unless its order key blocks it.
    fn reveal(&mut self, store: &mut Store, slot: QueueSlot) -> Result<()> {
        let run = self.runs.require(store, slot)?;
        run.change(slot.offset).gate = Gate::Blocked;
        self.totals.delayed -= 1;
        self.newly_available.push(Availability::Visible(slot));
        match run.read(store, slot.offset, |stored| stored.order_key.clone())? {
            Some(key) => self.release_first(store, &key),
            None => self.release(store, slot, slot.priority),
        }
    }

    /// Releases the first message of an order key's chain, at the highest priority in the chain.
    fn release_first(&mut self, store: &mut Store, key: &str) -> Result<()> {
        let (chain, mut heads) = (self.chain(store, key)?, Vec::new());
        for priority in Priority::ALL {
            heads.extend(store.lowest::<QueueSlot>(&at_priority(chain.clone(), priority))?);
        }
        let Some(&first) = heads.iter().min_by_key(|slot| slot.offset) else { return Ok(()) };
        let most_urgent = heads.last().unwrap_or(&first);
        self.release(store, first, most_urgent.priority)
    }

    /// Lets a message be delivered at `priority`, unless it is still delayed.
    fn release(&mut self, store: &mut Store, slot: QueueSlot, priority: Priority) -> Result<()> {
        let run = self.runs.require(store, slot)?;
        let old = run.progress(slot.offset).gate;
        if old == Gate::Delayed || old == Gate::Released(priority) {
            return Ok(());
        }
        run.change(slot.offset).gate = Gate::Released(priority);
        if let Gate::Released(old_priority) = old {
            store.delete(self.released_key(old_priority).number(slot.offset));
        }
        store.put(self.released_key(priority).number(slot.offset), &slot);
        self.rewind_released(priority, slot.offset);
        self.newly_available.push(Availability::Leasable(slot, priority));
        Ok(())
    }

    /// Makes the next search of a priority's released messages start no later than `offset`.
    pub(super) fn rewind_released(&mut self, priority: Priority, offset: u64) {
        let cursor = &mut self.levels[priority.level()].released;
        *cursor = Some(cursor.map_or(offset, |cursor| cursor.min(offset)));
    }

    /// Takes a message that is done out of the gate, and releases the next one with its order key.
    pub(super) fn leave_gate(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        let run = self.runs.require(&tx.store, slot)?;
        let (due, key) =
            run.read(&tx.store, slot.offset, |it| (when_due(it, run.life), it.order_key.clone()))?;
        match (std::mem::take(&mut run.change(slot.offset).gate), due) {
            (Gate::Released(priority), _) => tx.store.delete(self.released_key(priority).number(slot.offset)),
            (Gate::Delayed, Some(due)) => {
                self.totals.delayed -= 1;
                tx.clear_timer(due, &Timer::Due(self.place(slot)));
                // If the next message shared this one's timer, it needs its own.
                let next = QueueSlot { offset: slot.offset + 1, ..slot };
                if self.delayed_until(&tx.store, slot, next.offset)? == Some(due) {
                    tx.set_timer(due, &Timer::Due(self.place(next)));
                }
            }
            _ => {}
        }
        let Some(key) = key else { return Ok(()) };
        tx.store.delete(at_priority(self.chain(&tx.store, &key)?, slot.priority).number(slot.offset));
        self.release_first(&mut tx.store, &key)
    }
}
