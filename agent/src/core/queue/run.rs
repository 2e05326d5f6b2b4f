//! Runs: the rows of a queue. Each points to consecutive letters of a body, and says how far each has got.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Message, Priority, QueueName, wire};
use waypost_routing::Epoch;

use super::attempts::Tally;
use super::sharing::Share;

use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::parcel::{Letter, Life, Source};
use crate::core::store::{Key, Result, Store, Table, damaged};

/// A message's place in its queue. Offsets are given on entry, from one count for all priorities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Spot {
    pub(super) priority: Priority,
    pub(super) offset: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Ready,
    /// Its last lease has been neither settled nor timed out. If the holder's connection is gone the
    /// message may be leased again; until it is, the holder may still come back and settle it.
    Leased,
    Done,
}

/// Whether a message stands aside from the order of its run, because it is delayed or has an order key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Aside {
    #[default]
    No,
    /// It is not due.
    Hidden,
    /// An earlier message with its key is not done.
    Behind,
    /// It may go, at this priority: its own, or that of a message behind it.
    Released(Priority),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) state: State,
    pub(super) aside: Aside,
    /// The deliveries that an application may have seen. Its [`Tally`] says how many of them have failed.
    pub(super) attempts: u32,
}

/// Where in its stream a group's run starts, and at what priority it was sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Logged {
    pub(super) offset: u64,
    pub(super) priority: Priority,
}

impl Logged {
    /// The message so many places on. Were it a request, it had its outcome when it entered the log.
    pub(super) fn message(self, places: u64, letter: &Letter, source: &Source) -> Message {
        let mut message = letter.to_message(source, self.priority);
        (message.offset, message.reply_to) = (Some(self.offset + places), None);
        message
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) first: Spot,
    pub(super) source: Source,
    pub(super) life: Life,
    pub(super) entered: Epoch,
    pub(super) body: BodyId,
    /// The index, in the body, of its first message.
    pub(super) start: u32,
    pub(super) cost: u64,
    pub(super) logged: Option<Logged>,
    pub(super) progress: Vec<Progress>,
    /// By index in the run. Most messages have the default tally, and no entry.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) tallies: BTreeMap<u32, Tally>,
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) share: Option<Share>,
    /// The size of its message, if it has only one and that is no request. Acknowledging it then reads no body.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) lone_size: Option<u64>,
    #[serde(skip)]
    pub(super) changed: bool,
}

pub(super) fn prefix(queue: &QueueName, priority: Priority) -> Key {
    Table::Runs.key().name(queue.as_str()).fixed(&[priority.level() as u8])
}

impl Run {
    /// Keyed by its end, so that a search from any offset finds the run that holds it.
    pub(super) fn key(&self, queue: &QueueName) -> Key {
        prefix(queue, self.first.priority).number(self.offsets().end)
    }

    pub(super) fn offsets(&self) -> Range<u64> {
        self.first.offset..self.first.offset + self.progress.len() as u64
    }

    pub(super) fn progress(&self, offset: u64) -> Progress {
        self.progress[(offset - self.first.offset) as usize]
    }

    pub(super) fn change(&mut self, offset: u64) -> &mut Progress {
        self.changed = true;
        &mut self.progress[(offset - self.first.offset) as usize]
    }

    pub(super) fn tally(&self, offset: u64) -> Tally {
        self.tallies.get(&((offset - self.first.offset) as u32)).copied().unwrap_or_default()
    }

    pub(super) fn change_tally(&mut self, offset: u64, change: impl FnOnce(&mut Tally)) {
        let (index, mut tally) = ((offset - self.first.offset) as u32, self.tally(offset));
        change(&mut tally);
        self.changed = true;
        if tally == Tally::default() {
            self.tallies.remove(&index);
        } else {
            self.tallies.insert(index, tally);
        }
    }

    /// Gives a message that has entered again the attempts that it had in its `old` run.
    pub(super) fn carry_over(&mut self, offset: u64, old: (Progress, Tally)) {
        self.change(offset).attempts = old.0.attempts;
        self.change_tally(offset, |tally| *tally = old.1.carried_over(old.0.state));
    }

    /// The bytes that a message counts for in its queue.
    pub(super) fn size(&self, cx: &mut Context, offset: u64) -> Result<u64> {
        self.lone_size.map_or_else(|| self.read(cx, offset, |letter| letter.content.full_size() as u64), Ok)
    }

    pub(super) fn is_request(&self, cx: &mut Context, offset: u64) -> Result<bool> {
        Ok(self.lone_size.is_none() && self.read(cx, offset, |letter| letter.reply_to.is_some())?)
    }

    /// The messages that are in a state for which `wanted` holds.
    pub(super) fn spots(&self, wanted: impl Fn(State) -> bool) -> Vec<Spot> {
        let offsets = self.offsets().filter(|&offset| wanted(self.progress(offset).state));
        offsets.map(|offset| Spot { offset, ..self.first }).collect()
    }

    /// Looks at the letter at `offset`.
    pub(super) fn read<T>(
        &self,
        cx: &mut Context,
        offset: u64,
        look: impl FnOnce(&Letter) -> T,
    ) -> Result<T> {
        let letters = cx.bodies.letters(&cx.store, self.body)?;
        let letter = letters.get(self.start as usize + (offset - self.first.offset) as usize);
        letter.map(look).ok_or_else(|| damaged(&Table::Runs.key(), "points past its body"))
    }

    pub(super) fn message(&self, cx: &mut Context, offset: u64) -> Result<Message> {
        self.read(cx, offset, |letter| match self.logged {
            Some(logged) => logged.message(offset - self.first.offset, letter, &self.source),
            None => letter.to_message(&self.source, self.first.priority),
        })
    }

    /// The priority that its sender gave it.
    pub(super) fn priority(&self) -> Priority {
        self.logged.map_or(self.first.priority, |logged| logged.priority)
    }
}

/// The runs that one operation on a queue has touched, so that each is read and written once.
pub(super) struct Runs {
    queue: QueueName,
    /// By priority and end.
    pub(super) open: BTreeMap<(Priority, u64), Run>,
}

impl Runs {
    pub(super) fn new(queue: QueueName) -> Self {
        Self { queue, open: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, run: Run) {
        self.open.insert((run.first.priority, run.offsets().end), run);
    }

    /// The first run of that priority with a message at that offset or above.
    pub(super) fn at_or_above(&mut self, store: &Store, spot: Spot) -> Result<Option<&mut Run>> {
        let Spot { priority, offset } = spot;
        let after = offset.saturating_add(1);
        let open = self.open.range((priority, after)..).next();
        if let Some((&key, _)) = open.filter(|(key, run)| key.0 == priority && run.first.offset <= offset) {
            return Ok(self.open.get_mut(&key));
        }
        let prefix = prefix(&self.queue, priority);
        let stored = store.first::<Run>(&prefix, prefix.clone().number(after))?;
        Ok(stored.map(|(_, run)| self.open.entry((priority, run.offsets().end)).or_insert(run)))
    }

    pub(super) fn find(&mut self, store: &Store, spot: Spot) -> Result<Option<&mut Run>> {
        Ok(self.at_or_above(store, spot)?.filter(|run| run.first.offset <= spot.offset))
    }

    /// The run of a message that another row points to.
    pub(super) fn require(&mut self, store: &Store, spot: Spot) -> Result<&mut Run> {
        self.find(store, spot)?.ok_or_else(|| damaged(&Table::Runs.key().number(spot.offset), "is missing"))
    }
}
