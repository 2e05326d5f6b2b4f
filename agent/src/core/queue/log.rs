//! One queue: how messages enter it, and how they leave it for good.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use waypost_config::settings::QueueSettings;
use waypost_mcl::limits::REASON;
use waypost_mcl::{Address, Content, Failure, Message, Place, Priority, QueueName};
use waypost_routing::{Constraints, Time};

use super::attempts::Tally;
use super::groups::{self, Cursor};
use super::holds::{Hold, Holder, Holds};
use super::returns::Return;
use super::run::{Aside, Logged, Progress, Run, Runs, Spot, State};
use super::scan::News;
use super::sharing::Share;
use crate::core::alarms::{Alarm, When};
use crate::core::context::Context;
use crate::core::dead::Postmark;
use crate::core::mailboxes::Entry;
use crate::core::parcel::{Letter, Life, Mailbox};
use crate::core::post::Ended;
use crate::core::room;
use crate::core::scheduler::{LEVELS, Scheduler};
use crate::core::store::{Key, Result, Table};

/// About what a letter takes in a body and a run, beside its content.
const LETTER_BYTES: usize = 16;

/// The bytes that take about as long to store as the rows which conclude a message: its outcome or its dead letter.
const CONCLUSION_WORK: usize = 6 << 10;

/// The room that a run of these letters takes.
pub(super) fn cost(letters: &[Letter]) -> u64 {
    room::cost(letters.iter().map(|letter| letter.content.full_size() + LETTER_BYTES).sum())
}

/// About what a best-effort message holds in memory, beside what every message does.
pub(super) fn memory(Message { content, outcome, .. }: &Message) -> usize {
    content.size() + size_of_val(&content.headers[..]) + outcome.as_ref().map_or(0, |_| REASON)
}

#[derive(Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) name: QueueName,
    pub(super) next_offset: u64,
    /// The messages that are not done, the size of their content, and how many of them are hidden.
    pub(super) messages: u64,
    pub(super) bytes: u64,
    pub(super) delayed: u64,
    pub(super) cost: u64,
    /// How far it has read its stream, if it is a group.
    pub(super) cursor: Option<Cursor>,
}

impl Totals {
    pub(super) fn new(name: QueueName, next_offset: u64) -> Self {
        Self { name, next_offset, messages: 0, bytes: 0, delayed: 0, cost: 0, cursor: None }
    }

    pub(super) fn key(name: &QueueName) -> Key {
        Table::Queues.key().name(name.as_str())
    }
}

/// Where the ready messages of one priority are. It is worked out afresh after a restart.
#[derive(Default)]
pub(super) struct Level {
    /// Below this offset every message of a run is done, held, aside or returned.
    pub(super) cursor: u64,
    /// No run ends beyond this offset.
    pub(super) end: u64,
    pub(super) returned: BTreeSet<u64>,
    /// Below this offset every message that is released at this priority is held. With `None`, all are.
    pub(super) released: Option<u64>,
    /// Best-effort messages, which are nowhere else, by a number that rises.
    pub(super) fleeting: BTreeMap<u64, (Message, Life)>,
}

pub(super) struct Queue {
    pub(super) totals: Totals,
    pub(super) settings: QueueSettings,
    pub(super) levels: [Level; LEVELS],
    pub(super) holds: Holds,
    pub(super) returns: VecDeque<Return>,
    /// How many suspects the next trial may have.
    pub(super) trial_size: usize,
    pub(super) scheduler: Scheduler,
    pub(super) runs: Runs,
    pub(super) ended: Vec<Ended>,
    pub(super) news: Vec<News>,
    /// When a message was last taken, or none was ready, on the [running time](Context::running_time).
    pub(super) unread_since: Time,
}

fn hold_key(place: &Place) -> Key {
    Table::Holds.key().name(place.queue.as_str()).number(place.offset)
}

/// Stores a hold, if it ends at a set time.
fn store_hold(cx: &mut Context, queue: &Queue, spot: Spot, hold: Hold) {
    if let Hold::Until(until) = hold {
        let place = queue.place(spot);
        cx.store.put(hold_key(&place), &(&place, until));
        cx.set_alarm(When::Clock(until), &Alarm::HoldEnds(place));
    }
}

/// That of a message which ends at one of this site's queues.
pub(super) fn postmark(cx: &Context, queue: &QueueName, life: Life) -> Postmark {
    let to = Address::new(queue.clone(), Some(cx.site.clone()));
    Postmark { to, constraints: Constraints::default(), ttl: life.ttl }
}

impl Queue {
    pub(super) fn new(now: Time, totals: Totals) -> Self {
        let released = (totals.messages > 0).then_some(0);
        Self {
            levels: std::array::from_fn(|_| Level { end: totals.next_offset, released, ..Level::default() }),
            holds: Holds::default(),
            returns: VecDeque::new(),
            trial_size: 1,
            scheduler: Scheduler::default(),
            runs: Runs::new(totals.name.clone()),
            ended: Vec::new(),
            news: Vec::new(),
            unread_since: now,
            settings: QueueSettings::default(),
            totals,
        }
    }

    pub(super) fn place(&self, spot: Spot) -> Place {
        Place { queue: self.totals.name.clone(), priority: spot.priority, offset: spot.offset }
    }

    pub(super) fn fleeting(&self) -> u64 {
        self.levels.iter().map(|level| level.fleeting.len() as u64).sum()
    }

    pub(super) fn ready(&self) -> u64 {
        self.totals.messages + self.fleeting() - self.totals.delayed - self.holds.len() as u64
    }

    /// Returns the offset of the first message.
    pub(super) fn enter(
        &mut self,
        cx: &mut Context,
        entry: Entry<'_>,
        logged: Option<Logged>,
    ) -> Result<u64> {
        let first = Spot { priority: entry.priority, offset: self.totals.next_offset };
        let bytes: usize = entry.letters.iter().map(|letter| letter.content.full_size()).sum();
        let is_lone = matches!(entry.letters, [letter] if letter.reply_to.is_none());
        let run = Run {
            tallies: BTreeMap::new(),
            share: Share::of(&entry),
            lone_size: is_lone.then_some(bytes as u64),
            first,
            source: entry.source,
            life: entry.life,
            entered: cx.epoch,
            body: entry.body,
            start: entry.start,
            cost: cost(entry.letters),
            logged,
            progress: vec![Progress::default(); entry.letters.len()],
            changed: true,
        };
        self.levels[first.priority.level()].end = run.offsets().end;
        self.totals.next_offset = run.offsets().end;
        self.totals.messages += entry.letters.len() as u64;
        self.totals.bytes += bytes as u64;
        self.totals.cost += run.cost;
        // An empty queue always takes a run, and another site can name any number of queues.
        let flow = cx.local(Mailbox::Queue(self.totals.name.clone()));
        if run.source.origin != cx.site && logged.is_none() && entry.letters[0].content.large.is_none() {
            cx.room.charge_for(&run.source.origin, &flow, run.cost, &cx.router);
        } else {
            cx.charge(&flow, run.cost);
        }
        run.share.map_or(Ok(()), |share| share.join(cx))?;
        if let Some(end) = run.life.end() {
            cx.set_alarm(When::Clock(end), &Alarm::RunExpires(self.place(first)));
        }
        self.runs.add(run);
        for (offset, letter) in (first.offset..).zip(entry.letters) {
            if letter.due.is_some() || letter.order_key.is_some() {
                self.set_aside(cx, Spot { offset, ..first }, letter)?;
            }
        }
        Ok(first.offset)
    }

    /// Writes what an operation has changed. A run goes with its last message.
    pub(super) fn save(&mut self, cx: &mut Context) -> Result<()> {
        let name = self.totals.name.clone();
        let mut changed = false;
        for run in std::mem::take(&mut self.runs.open).into_values().filter(|run| run.changed) {
            changed = true;
            if run.progress.iter().any(|progress| progress.state != State::Done) {
                cx.store.put(run.key(&name), &run);
                continue;
            }
            self.totals.cost -= run.cost;
            run.share.map_or(Ok(()), |share| share.leave(cx))?;
            cx.room.refund_for(&run.source.origin, &cx.local(Mailbox::Queue(name.clone())), run.cost);
            cx.bodies.release(&mut cx.store, run.body)?;
            cx.store.delete(run.key(&name));
            if let Some(end) = run.life.end() {
                cx.clear_alarm(When::Clock(end), &Alarm::RunExpires(self.place(run.first)));
            }
        }
        if changed {
            cx.store.put(Totals::key(&name), &self.totals);
        }
        Ok(())
    }

    /// Holds a message that is not held.
    pub(super) fn begin_hold(&mut self, cx: &mut Context, spot: Spot, hold: Hold, holder: Option<Holder>) {
        self.levels[spot.priority.level()].returned.remove(&spot.offset);
        self.holds.begin(cx.running_time(), spot, hold, holder);
        store_hold(cx, self, spot, hold);
    }

    /// Changes why a message is held. With `None` it is not, and the caller says what becomes of it.
    pub(super) fn set_hold(&mut self, cx: &mut Context, spot: Spot, hold: Option<Hold>) {
        let old = match hold {
            Some(hold) => self.holds.change(spot.offset, hold),
            None => self.holds.end(cx.running_time(), spot.offset),
        };
        if let Some(Hold::Until(until)) = old {
            cx.store.delete(hold_key(&self.place(spot)));
            cx.clear_alarm(When::Clock(until), &Alarm::HoldEnds(self.place(spot)));
        }
        match (old, hold) {
            (Some(_), Some(hold)) => store_hold(cx, self, spot, hold),
            (None, Some(hold)) => self.begin_hold(cx, spot, hold, None),
            (None, None) => drop(self.levels[spot.priority.level()].returned.remove(&spot.offset)),
            (Some(_), None) => {}
        }
    }

    /// Ends a message: with its reply, or with why it failed.
    pub(super) fn finish(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        result: std::result::Result<Content, Failure>,
    ) -> Result<()> {
        let run = self.runs.require(&cx.store, spot)?;
        let postmark = match (run.logged, &result) {
            // The stream has it still, or has dropped it by its own rule.
            (Some(_), Ok(_) | Err(Failure::Expired | Failure::Purged)) => None,
            // Sent again, it must reach this group and no other.
            (Some(_), Err(_)) => Some(postmark(cx, &groups::full_name(&self.totals.name), run.life)),
            (None, Ok(_)) if !run.is_request(cx, spot.offset)? => None,
            (None, _) => Some(postmark(cx, &self.totals.name, run.life)),
        };
        if let Some(postmark) = postmark {
            let message = run.message(cx, spot.offset)?;
            // The message is concluded only after this step, which must leave time and memory for that.
            cx.store.count_work(CONCLUSION_WORK + message.content.size());
            self.ended.push(Ended::new(message, postmark, result));
        }
        self.remove(cx, spot)
    }

    /// Takes a message out, and tells nobody.
    pub(super) fn remove(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        self.set_hold(cx, spot, None);
        let run = self.runs.require(&cx.store, spot)?;
        run.change(spot.offset).state = State::Done;
        if !run.tallies.is_empty() {
            run.change_tally(spot.offset, |tally| *tally = Tally::default());
        }
        let size = run.size(cx, spot.offset)?;
        if run.progress(spot.offset).aside != Aside::No {
            self.leave_aside(cx, spot)?;
        }
        self.totals.messages -= 1;
        self.totals.bytes -= size;
        cx.room.freed = true;
        Ok(())
    }

    /// Expires what no consumer has started on, of the run that holds `spot`.
    pub(super) fn expire(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        let run = self.runs.find(&cx.store, spot)?;
        let spots = run.map(|run| run.spots(|state| state == State::Ready)).unwrap_or_default();
        spots.into_iter().try_for_each(|spot| self.finish(cx, spot, Err(Failure::Expired)))
    }

    /// Removes a message, unless a consumer has been given it. Returns whether it did.
    pub(super) fn cancel(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        id: &waypost_mcl::MessageId,
    ) -> Result<bool> {
        let Some(run) = self.runs.find(&cx.store, spot)? else { return Ok(false) };
        let Progress { state, attempts, .. } = run.progress(spot.offset);
        // A queue that was deleted and made again may give its offsets a second time. What has entered a stream
        // may have been read by any group.
        let untouched = state == State::Ready
            && attempts == 0
            && run.logged.is_none()
            && run.message(cx, spot.offset)?.id == *id;
        if untouched {
            self.finish(cx, spot, Err(Failure::Cancelled))?;
        }
        Ok(untouched)
    }

    /// Removes messages for one step. Returns how many, leaving out those that a stream counts.
    pub(super) fn purge(&mut self, cx: &mut Context) -> Result<u64> {
        let mut counted = self.fleeting();
        for priority in Priority::ALL {
            while self.pop_fleeting(cx, priority).is_some() {}
        }
        for priority in Priority::ALL {
            let mut from = Spot { priority, offset: 0 };
            while let Some(run) = self.runs.at_or_above(&cx.store, from)? {
                from.offset = run.offsets().end;
                let spots = run.spots(|state| state != State::Done);
                counted += if run.logged.is_none() { spots.len() as u64 } else { 0 };
                spots.into_iter().try_for_each(|spot| self.finish(cx, spot, Err(Failure::Purged)))?;
                if cx.should_pause() {
                    return Ok(counted);
                }
            }
        }
        Ok(counted)
    }

    pub(super) fn pop_fleeting(&mut self, cx: &mut Context, priority: Priority) -> Option<(Message, Life)> {
        let popped = self.levels[priority.level()].fleeting.pop_first().map(|(_, popped)| popped);
        popped.inspect(|(message, _)| cx.room.refund_memory(memory(message)))
    }
}
