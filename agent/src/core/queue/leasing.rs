//! Handing messages to consumers, and taking them back.

use waypost_mcl::{Lease, Message, Place, Priority, QueueName};
use waypost_routing::Time;

use super::run::{Run, State};
use super::{Hold, Queues, hold_key};
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::store::{Result, damaged};

/// The most that one delivery may hold. It stops at the first message that reaches `bytes`.
pub(crate) struct Portion {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

impl Queues {
    /// Leases the next messages of a queue: the most urgent first, and of those the earliest.
    pub(crate) fn lease(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        mut portion: Portion,
        hold: Hold,
    ) -> Result<Vec<(Lease, Message)>> {
        let mut leased = Vec::new();
        let Some(queue) = self.queues.get(name) else { return Ok(leased) };
        portion.messages = portion.messages.min(cx.settings.limits.leases.saturating_sub(queue.held()));
        for priority in Priority::ALL.into_iter().rev() {
            while leased.len() < portion.messages
                && portion.bytes > 0
                && self.lease_from_run(cx, name, priority, &mut portion, hold, &mut leased)?
            {}
        }
        Ok(leased)
    }

    /// Leases from the run that holds a priority's next message. Returns whether there is such a run.
    fn lease_from_run(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        priority: Priority,
        portion: &mut Portion,
        hold: Hold,
        leased: &mut Vec<(Lease, Message)>,
    ) -> Result<bool> {
        let level = &mut self.queues.get_mut(name).expect("the caller found it").levels[priority.level()];
        let from = level.returned.first().copied().unwrap_or(level.cursor);
        if from >= level.end {
            return Ok(false);
        }
        let Some(mut run) = Run::at_or_above(&cx.store, name, priority, from)? else {
            assert!(level.returned.is_empty(), "a message that is done is never returned");
            level.cursor = level.end;
            return Ok(false);
        };
        let before = leased.len();
        for offset in from.max(run.offset)..run.end() {
            if leased.len() == portion.messages || portion.bytes == 0 {
                break;
            }
            let unseen = offset >= level.cursor;
            level.cursor = level.cursor.max(offset + 1);
            let progress = run.progress(offset);
            let ready = unseen && progress.state != State::Done && !level.holds.contains_key(&offset);
            if !ready && !level.returned.remove(&offset) {
                continue;
            }
            progress.state = State::Leased;
            progress.attempts = progress.attempts.saturating_add(1);
            let attempt = progress.attempts;
            let place = Place { queue: name.clone(), priority, offset };
            level.holds.insert(offset, hold);
            if let Hold::Until(until) = hold {
                cx.store.put(hold_key(&place), &(&place, until));
                self.timed.set(place.clone(), until);
            }
            let message = run.message(cx, offset)?;
            portion.bytes = portion.bytes.saturating_sub(message.content.size());
            leased.push((Lease::new(place, run.entered, attempt), message));
        }
        if leased.len() > before {
            cx.store.put(run.key(name), &run);
        }
        Ok(true)
    }

    /// Changes why a message is held. With `None` it is ready again, in its old place.
    pub(super) fn set_hold(&mut self, cx: &mut Context, place: &Place, hold: Option<Hold>) {
        self.drop_hold(cx, place);
        let level = self.level(place).expect("the caller found its run");
        match hold {
            None if place.offset < level.cursor => drop(level.returned.insert(place.offset)),
            None => {}
            Some(hold) => drop(level.holds.insert(place.offset, hold)),
        }
        if let Some(Hold::Until(until)) = hold {
            cx.store.put(hold_key(place), &(place, until));
            self.timed.set(place.clone(), until);
        }
        self.stirred.insert(place.queue.clone());
    }

    /// Forgets that a message is held or returned.
    pub(super) fn drop_hold(&mut self, cx: &mut Context, place: &Place) {
        let level = self.level(place).expect("the caller found its run");
        level.returned.remove(&place.offset);
        if let Some(Hold::Until(_)) = level.holds.remove(&place.offset) {
            cx.store.delete(hold_key(place));
            self.timed.clear(place);
        }
    }

    /// Makes ready again what a connection held of a queue.
    pub(crate) fn client_gone(&mut self, name: &QueueName, client: ClientId) {
        for level in self.queues.get_mut(name).into_iter().flat_map(|queue| &mut queue.levels) {
            let held = level.holds.extract_if(.., |_, hold| *hold == Hold::Client(client));
            level.returned.extend(held.map(|(offset, _)| offset).filter(|&offset| offset < level.cursor));
        }
        self.stirred.insert(name.clone());
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.timed.next()
    }

    /// Ends the leases and pauses whose time is up.
    pub(crate) fn expire(&mut self, cx: &mut Context) -> Result<()> {
        while let Some(place) = self.timed.pop_due(cx.now) {
            let run = Run::at_or_above(&cx.store, &place.queue, place.priority, place.offset)?;
            let mut run = run
                .filter(|run| run.holds(&place))
                .ok_or_else(|| damaged(&hold_key(&place), "holds nothing"))?;
            run.progress(place.offset).state = State::Ready;
            cx.store.put(run.key(&place.queue), &run);
            self.set_hold(cx, &place, None);
        }
        Ok(())
    }
}
