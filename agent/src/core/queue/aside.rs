//! Messages that stand aside from the order of their run: the delayed, and those with an order key.
//!
//! The messages of a key form a chain, in the order of entry. Only its first is released to consumers, and at
//! the highest priority in the chain: an urgent message lifts those that it may not overtake.
//!
//! Consecutive messages of a run that are due at the same time share the alarm of the first.

use waypost_mcl::{Due, Priority};

use super::log::Queue;
use super::run::{Aside, Spot};
use super::scan::News;
use crate::core::alarms::{Alarm, When};
use crate::core::context::Context;
use crate::core::parcel::{Letter, Life};
use crate::core::store::{Key, Result, Table};

fn when(due: Due, life: Life) -> When {
    match due {
        Due::At(date) => When::Date(date),
        Due::After(delay) => When::Clock(life.born + delay),
        _ => When::Clock(life.born),
    }
}

impl Queue {
    /// The released messages of a priority, by offset.
    pub(super) fn released_key(&self, priority: Priority) -> Key {
        Table::Released.key().name(self.totals.name.as_str()).fixed(&[priority.level() as u8])
    }

    /// The messages of a key and a priority, by offset.
    fn chain_key(&self, key: &str, priority: Priority) -> Key {
        Table::Chains.key().name(self.totals.name.as_str()).text(key).fixed(&[priority.level() as u8])
    }

    pub(super) fn set_aside(&mut self, cx: &mut Context, spot: Spot, letter: &Letter) -> Result<()> {
        let run = self.runs.require(&cx.store, spot)?;
        let hidden_until =
            letter.due.map(|due| when(due, run.life)).filter(|&when| cx.time_of(when) > cx.now);
        run.change(spot.offset).aside = Aside::Hidden;
        self.totals.delayed += 1;
        if let Some(key) = &letter.order_key {
            cx.store.put(self.chain_key(key, spot.priority).number(spot.offset), &spot);
        }
        match hidden_until {
            Some(when) => {
                if self.hidden_until(cx, spot, spot.offset.wrapping_sub(1))? != Some(when) {
                    cx.set_alarm(when, &Alarm::Due(self.place(spot)));
                }
                letter.order_key.as_deref().map_or(Ok(()), |key| self.release_first(cx, key))
            }
            None => self.reveal(cx, spot),
        }
    }

    /// When the message at `offset` is due, if it is hidden and in the same run as `spot`.
    fn hidden_until(&mut self, cx: &mut Context, spot: Spot, offset: u64) -> Result<Option<When>> {
        let run = self.runs.require(&cx.store, spot)?;
        if !run.offsets().contains(&offset) || run.progress(offset).aside != Aside::Hidden {
            return Ok(None);
        }
        run.read(cx, offset, |letter| letter.due.map(|due| when(due, run.life)))
    }

    /// The alarm of the message at `spot` has rung. Reveals all that is due of its run, so that the run is written once.
    pub(super) fn reveal_due(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        // An alarm may outlast its message, if that was revealed with an earlier one.
        let run =
            self.runs.find(&cx.store, spot)?.filter(|run| run.progress(spot.offset).aside == Aside::Hidden);
        for offset in run.map_or(0..0, |run| run.offsets()) {
            let spot = Spot { offset, ..spot };
            if self.hidden_until(cx, spot, offset)?.is_some_and(|until| cx.time_of(until) <= cx.now) {
                self.reveal(cx, spot)?;
            }
        }
        Ok(())
    }

    /// A hidden message is due.
    fn reveal(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        let run = self.runs.require(&cx.store, spot)?;
        run.change(spot.offset).aside = Aside::Behind;
        self.totals.delayed -= 1;
        self.news.push(News::Shown(spot));
        match run.read(cx, spot.offset, |letter| letter.order_key.clone())? {
            Some(key) => self.release_first(cx, &key),
            None => self.release(cx, spot, spot.priority),
        }
    }

    fn release_first(&mut self, cx: &mut Context, key: &str) -> Result<()> {
        let mut heads = Vec::new();
        for priority in Priority::ALL {
            let prefix = self.chain_key(key, priority);
            heads.extend(cx.store.first::<Spot>(&prefix, prefix.clone())?.map(|(_, spot)| spot));
        }
        match (heads.iter().min_by_key(|spot| spot.offset), heads.last()) {
            (Some(&first), Some(most_urgent)) => self.release(cx, first, most_urgent.priority),
            _ => Ok(()),
        }
    }

    fn release(&mut self, cx: &mut Context, spot: Spot, priority: Priority) -> Result<()> {
        let run = self.runs.require(&cx.store, spot)?;
        let was = run.progress(spot.offset).aside;
        if was == Aside::Hidden || was == Aside::Released(priority) {
            return Ok(());
        }
        run.change(spot.offset).aside = Aside::Released(priority);
        if let Aside::Released(old) = was {
            cx.store.delete(self.released_key(old).number(spot.offset));
        }
        cx.store.put(self.released_key(priority).number(spot.offset), &spot);
        self.rewind_released(priority, spot.offset);
        self.news.push(News::Offered(spot, priority));
        Ok(())
    }

    pub(super) fn rewind_released(&mut self, priority: Priority, offset: u64) {
        let cursor = &mut self.levels[priority.level()].released;
        *cursor = Some(cursor.map_or(offset, |cursor| cursor.min(offset)));
    }

    /// A message that stood aside is done, and the next of its key may go.
    pub(super) fn leave_aside(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        let run = self.runs.require(&cx.store, spot)?;
        let (due, key) = run.read(cx, spot.offset, |letter| (letter.due, letter.order_key.clone()))?;
        let life = run.life;
        match (std::mem::take(&mut run.change(spot.offset).aside), due) {
            (Aside::Released(priority), _) => {
                cx.store.delete(self.released_key(priority).number(spot.offset))
            }
            (Aside::Hidden, Some(due)) => {
                self.totals.delayed -= 1;
                let (when, next) = (when(due, life), Spot { offset: spot.offset + 1, ..spot });
                cx.clear_alarm(when, &Alarm::Due(self.place(spot)));
                if self.hidden_until(cx, spot, next.offset)? == Some(when) {
                    cx.set_alarm(when, &Alarm::Due(self.place(next)));
                }
            }
            _ => {}
        }
        let Some(key) = key else { return Ok(()) };
        cx.store.delete(self.chain_key(&key, spot.priority).number(spot.offset));
        self.release_first(cx, &key)
    }
}
