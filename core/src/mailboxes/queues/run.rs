//! Runs, which are the stored rows of a queue.
//!
//! A run points to consecutive messages in a stored body, and records the progress of each. So a whole parcel can enter
//! a queue as one row, with no copy of its messages. A run is deleted when its last message is done.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Message, Place, Priority, QueueName, wire};
use waypost_routing::Epoch;

use crate::model::{BodyId, Entry, Life, Result, Source, StoredMessage};
use crate::state::SharedCharge;
use crate::store::{Key, Store, Table, damaged};
use crate::txn::Txn;

/// The offset in the lease of a best-effort message. Such a message is forgotten as it is delivered.
pub(crate) const BEST_EFFORT: u64 = u64::MAX;

/// A message's place in its queue. Offsets are given on entry, from one counter for all priorities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct QueueSlot {
    pub(super) priority: Priority,
    pub(super) offset: u64,
}

impl QueueSlot {
    pub(super) fn of(place: &Place) -> Self {
        Self { priority: place.priority, offset: place.offset }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Ready,
    /// The message's last lease has been neither settled nor timed out. If the holder's connection is lost, the message
    /// may be leased again. Until that happens, the holder may still come back and settle it.
    Leased,
    Done,
}

/// What a message's delay or order key allows. `gate.rs` moves messages between these states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Gate {
    /// The message has no delay and no order key, so it is delivered in the order of its run.
    #[default]
    Ungated,
    /// The message is not yet due.
    Delayed,
    /// An earlier message with the same order key is not done.
    Blocked,
    /// The message may be delivered at this priority: its own, or that of a more urgent message which it blocks.
    Released(Priority),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) state: State,
    pub(super) gate: Gate,
    /// How many deliveries an application may have seen. [`Failures`] says how many of them have failed.
    pub(super) attempts: u32,
}

/// The failed deliveries of one message. `attempts.rs` explains what counts as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Failures {
    pub(super) count: u32,
    /// Whether `count` includes the latest lease.
    pub(super) is_counted: bool,
    /// Whether a lease was lost with no verdict, and no consumer has reported a failure since.
    pub(super) is_suspect: bool,
}

impl Failures {
    /// The record for a message whose last lease is gone. If that lease was never settled, the message is a suspect.
    pub(super) fn without_lease(self, state: State) -> Self {
        Self { is_counted: false, is_suspect: self.is_suspect || state == State::Leased, ..self }
    }

    /// The record with the latest lease counted as a failure. A lease is never counted twice.
    pub(super) fn counted(self) -> Self {
        Self { count: self.count + u32::from(!self.is_counted), is_counted: true, ..self }
    }

    /// The record with the latest lease not counted as a failure, even if it was counted in advance.
    pub(super) fn uncounted(self) -> Self {
        Self { count: self.count - u32::from(self.is_counted), is_counted: false, ..self }
    }
}

/// The offset at which some messages start in a stream's log, and the priority at which they were sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LogPosition {
    pub(super) offset: u64,
    pub(super) priority: Priority,
}

impl LogPosition {
    /// The message that lies `index` places further on, as a reader of the stream sees it. It expects no reply, because
    /// a request gets its outcome as it enters the log.
    pub(super) fn message(self, index: u64, stored: &StoredMessage, source: &Source) -> Message {
        let mut message = stored.to_message(source, self.priority);
        message.offset = Some(self.offset + index);
        message.reply_to = None;
        message
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) first: QueueSlot,
    pub(super) source: Source,
    pub(super) life: Life,
    /// The epoch in which the run entered. Leases name it, because a restored site uses offsets again.
    pub(super) entered: Epoch,
    pub(super) body: BodyId,
    /// The index of the run's first message in `body`.
    pub(super) start: u32,
    pub(super) cost: u64,
    /// Where the run's messages are in the log, if a group pulled them from its stream.
    pub(super) logged: Option<LogPosition>,
    pub(super) progress: Vec<Progress>,
    /// The failures of each message, by its index in the run. A message with the default record has no entry.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) failures: BTreeMap<u32, Failures>,
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) share: Option<SharedCharge>,
    /// The size of the run's only message, if that is not a request. Acknowledging it then needs no read of the body.
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) lone_size: Option<u64>,
    /// Whether the run differs from its stored row.
    #[serde(skip)]
    pub(super) changed: bool,
}

/// The prefix of the keys of a queue's runs of one priority.
pub(super) fn prefix(queue: &QueueName, priority: Priority) -> Key {
    Table::Runs.key().name(queue.ascii()).fixed(&[priority.level() as u8])
}

impl Run {
    /// A run is keyed by its end, so that a search from any offset finds the run that holds that offset.
    pub(super) fn key(&self, queue: &QueueName) -> Key {
        prefix(queue, self.first.priority).number(self.offsets().end)
    }

    pub(super) fn offsets(&self) -> Range<u64> {
        self.first.offset..self.first.offset + self.progress.len() as u64
    }

    /// The index in the body of the message at `offset`.
    pub(super) fn body_index(&self, offset: u64) -> usize {
        self.start as usize + (offset - self.first.offset) as usize
    }

    pub(super) fn progress(&self, offset: u64) -> Progress {
        self.progress[(offset - self.first.offset) as usize]
    }

    /// Borrows a message's progress, and marks the run as changed.
    pub(super) fn change(&mut self, offset: u64) -> &mut Progress {
        self.changed = true;
        &mut self.progress[(offset - self.first.offset) as usize]
    }

    pub(super) fn failures(&self, offset: u64) -> Failures {
        self.failures.get(&((offset - self.first.offset) as u32)).copied().unwrap_or_default()
    }

    pub(super) fn set_failures(&mut self, offset: u64, failures: Failures) {
        let index = (offset - self.first.offset) as u32;
        self.changed = true;
        if failures == Failures::default() {
            self.failures.remove(&index);
        } else {
            self.failures.insert(index, failures);
        }
    }

    /// The entry by which `messages`, which start at `offset` in this run, enter a queue again.
    pub(super) fn entry<'a>(&self, offset: u64, messages: &'a [StoredMessage]) -> Entry<'a> {
        let Self { first, life, body, .. } = *self;
        let start = self.body_index(offset) as u32;
        Entry { source: self.source.clone(), priority: first.priority, life, body, start, messages }
    }

    /// Gives a message that has entered again the attempts and failures that it had in its `old` run.
    pub(super) fn carry_over(&mut self, offset: u64, old: &Self, old_offset: u64) {
        let Progress { state, attempts, .. } = old.progress(old_offset);
        self.change(offset).attempts = attempts;
        self.set_failures(offset, old.failures(old_offset).without_lease(state));
    }

    /// The bytes that a message counts toward its queue's `max_bytes`.
    pub(super) fn size(&self, store: &Store, offset: u64) -> Result<u64> {
        let read_size = || self.read(store, offset, |stored| stored.content.full_size());
        self.lone_size.map_or_else(read_size, Ok)
    }

    pub(super) fn is_request(&self, store: &Store, offset: u64) -> Result<bool> {
        Ok(self.lone_size.is_none() && self.read(store, offset, |stored| stored.reply_to.is_some())?)
    }

    /// The slots of the messages whose state satisfies `is_wanted`.
    pub(super) fn slots(&self, is_wanted: impl Fn(State) -> bool) -> Vec<QueueSlot> {
        let offsets = self.offsets().filter(|&offset| is_wanted(self.progress(offset).state));
        offsets.map(|offset| QueueSlot { offset, ..self.first }).collect()
    }

    /// Applies `f` to the stored message at offset `at`, without copying the message.
    pub(super) fn read<T>(&self, store: &Store, at: u64, f: impl FnMut(&StoredMessage) -> T) -> Result<T> {
        let found = store.messages_of(self.body)?.get(self.body_index(at)).map(f);
        found.ok_or_else(|| damaged(&Table::Runs.key(), "points past the end of its body"))
    }

    /// The message at `offset`, as a consumer gets it at this moment.
    pub(super) fn delivery(&self, tx: &Txn, offset: u64) -> Result<Message> {
        let mut message = self.message(&tx.store, offset)?;
        message.extra.time_left = self.life.left(tx.now);
        Ok(message)
    }

    /// The message at `offset`.
    pub(super) fn message(&self, store: &Store, offset: u64) -> Result<Message> {
        self.read(store, offset, |stored| match self.logged {
            Some(logged) => logged.message(offset - self.first.offset, stored, &self.source),
            None => stored.to_message(&self.source, self.first.priority),
        })
    }
}

/// A cache of the runs that one operation on a queue has touched, so that each is read and written once.
pub(super) struct Runs {
    queue: QueueName,
    /// The cached runs, by priority and end offset.
    pub(super) open: BTreeMap<(Priority, u64), Run>,
}

impl Runs {
    pub(super) fn new(queue: QueueName) -> Self {
        Self { queue, open: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, run: Run) {
        self.open.insert((run.first.priority, run.offsets().end), run);
    }

    /// The run that holds `slot`, or else the next run of the same priority.
    pub(super) fn at_or_above(&mut self, store: &Store, slot: QueueSlot) -> Result<Option<&mut Run>> {
        let QueueSlot { priority, offset } = slot;
        let after = offset.saturating_add(1);
        let open = self.open.range((priority, after)..).next();
        if let Some((&key, _)) = open.filter(|(key, run)| key.0 == priority && run.first.offset <= offset) {
            return Ok(self.open.get_mut(&key));
        }
        let stored = store.seek::<Run>(&prefix(&self.queue, priority), after)?;
        Ok(stored.map(|run| self.open.entry((priority, run.offsets().end)).or_insert(run)))
    }

    /// The run that holds `slot`, if there is one.
    pub(super) fn find(&mut self, store: &Store, slot: QueueSlot) -> Result<Option<&mut Run>> {
        Ok(self.at_or_above(store, slot)?.filter(|run| run.first.offset <= slot.offset))
    }

    /// The run of a message that is known to be in the queue. If there is none, the store is damaged.
    pub(super) fn require(&mut self, store: &Store, slot: QueueSlot) -> Result<&mut Run> {
        self.find(store, slot)?.ok_or_else(|| damaged(&Table::Runs.key().number(slot.offset), "is missing"))
    }
}
