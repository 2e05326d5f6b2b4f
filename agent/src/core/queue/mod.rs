//! Queues: logs of runs, one for each priority, with the leases that are out on them.

mod leasing;
mod run;
mod settling;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use waypost_mcl::{Full, Place, Priority, QueueName, QueueStatus, Refusal};
use waypost_routing::Time;

use super::context::Context;
use super::deadlines::Deadlines;
use super::io::ClientId;
use super::mailboxes::Entry;
use super::parcel::Mailbox;
use super::room;
use super::store::{Key, Result, Store, Table};
pub(crate) use leasing::Portion;
use run::{Progress, Run};
pub(crate) use settling::Ended;

/// About what a letter takes in a body and a run, beside its content.
const LETTER_BYTES: usize = 12;

#[derive(Serialize, Deserialize)]
struct Totals {
    name: QueueName,
    next_offset: u64,
    /// The messages that are not done, and the size of their content.
    messages: u64,
    bytes: u64,
    cost: u64,
}

/// Why a message that is not done is not to be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// It is leased for as long as this connection lasts.
    Client(ClientId),
    /// It is leased, or pausing between attempts, until a time. This is stored.
    Until(Time),
}

/// Where the ready messages of one priority are. It is worked out afresh after a restart.
#[derive(Default)]
struct Level {
    /// Below this offset every message is done, held or returned.
    cursor: u64,
    /// No run ends beyond this offset.
    end: u64,
    returned: BTreeSet<u64>,
    holds: BTreeMap<u64, Hold>,
}

struct Queue {
    totals: Totals,
    levels: [Level; Priority::ALL.len()],
}

impl Queue {
    fn new(totals: Totals) -> Self {
        let levels = std::array::from_fn(|_| Level { end: totals.next_offset, ..Level::default() });
        Self { totals, levels }
    }

    fn held(&self) -> usize {
        self.levels.iter().map(|level| level.holds.len()).sum()
    }

    fn ready(&self) -> u64 {
        self.totals.messages - self.held() as u64
    }

    fn save(&self, store: &mut Store) {
        store.put(Table::Queues.key().name(self.totals.name.as_str()), &self.totals);
    }
}

fn hold_key(place: &Place) -> Key {
    Table::Holds.key().name(place.queue.as_str()).number(place.offset)
}

#[derive(Default)]
pub(crate) struct Queues {
    queues: BTreeMap<QueueName, Queue>,
    timed: Deadlines<Place>,
    /// The queues that may have something new for their consumers.
    pub(crate) stirred: BTreeSet<QueueName>,
}

impl Queues {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut queues = Self::default();
        for totals in cx.store.all::<Totals>(Table::Queues)? {
            cx.room.charge(&cx.local(Mailbox::Queue(totals.name.clone())), totals.cost);
            queues.queues.insert(totals.name.clone(), Queue::new(totals));
        }
        for (place, until) in cx.store.all::<(Place, Time)>(Table::Holds)? {
            if let Some(level) = queues.level(&place) {
                level.holds.insert(place.offset, Hold::Until(until));
                queues.timed.set(place, until);
            }
        }
        Ok(queues)
    }

    fn level(&mut self, place: &Place) -> Option<&mut Level> {
        Some(&mut self.queues.get_mut(&place.queue)?.levels[place.priority.level()])
    }

    pub(crate) fn statuses(&self) -> Vec<QueueStatus> {
        let status = |(name, queue): (&QueueName, &Queue)| QueueStatus {
            name: name.clone(),
            ready: queue.ready(),
            leased: queue.held() as u64,
            delayed: 0,
        };
        self.queues.iter().map(status).collect()
    }

    pub(crate) fn ready(&self, name: &QueueName) -> u64 {
        self.queues.get(name).map_or(0, Queue::ready)
    }

    pub(crate) fn is_empty(&self, name: &QueueName) -> bool {
        self.size(name).0 == 0
    }

    fn size(&self, name: &QueueName) -> (u64, u64) {
        self.queues.get(name).map_or((0, 0), |queue| (queue.totals.messages, queue.totals.bytes))
    }

    /// Checks that the queue exists, or may be made.
    pub(crate) fn check_exists(&self, cx: &Context, name: &QueueName) -> std::result::Result<(), Refusal> {
        let limit = cx.settings.limits.queues;
        let allowed = self.queues.len() < limit || self.queues.contains_key(name);
        allowed.then_some(()).ok_or(Refusal::TooManyQueues(limit as u64))
    }

    /// A queue exists from its first use.
    pub(crate) fn create(&mut self, cx: &mut Context, name: &QueueName) {
        self.queues.entry(name.clone()).or_insert_with(|| {
            let queue =
                Queue::new(Totals { name: name.clone(), next_offset: 0, messages: 0, bytes: 0, cost: 0 });
            queue.save(&mut cx.store);
            queue
        });
    }

    /// How many messages of these sizes the queue's own limits let in: at least one, or else why none.
    pub(crate) fn room_for(
        &self,
        cx: &Context,
        name: &QueueName,
        sizes: impl ExactSizeIterator<Item = usize>,
    ) -> std::result::Result<usize, Refusal> {
        self.check_exists(cx, name)?;
        let Some(settings) = cx.settings.queues.get(name) else { return Ok(sizes.len()) };
        let (mut messages, mut bytes) = self.size(name);
        let mut count = 0;
        for size in sizes {
            let full = if settings.max_messages.is_some_and(|max| messages >= max) {
                Full::QueueMessages(name.clone(), messages)
            } else if settings.max_bytes.is_some_and(|max| messages > 0 && bytes + size as u64 > max) {
                Full::QueueBytes(name.clone(), bytes)
            } else {
                (count, messages, bytes) = (count + 1, messages + 1, bytes + size as u64);
                continue;
            };
            return if count > 0 { Ok(count) } else { Err(Refusal::Full(full)) };
        }
        Ok(count)
    }

    pub(crate) fn would_take(
        &self,
        cx: &Context,
        name: &QueueName,
        more_messages: u64,
        more_bytes: u64,
    ) -> bool {
        let (messages, bytes) = self.size(name);
        cx.settings.queues.get(name).is_none_or(|settings| {
            settings.max_messages.is_none_or(|max| messages + more_messages < max)
                && settings.max_bytes.is_none_or(|max| bytes + more_bytes < max)
        })
    }

    pub(crate) fn enter(&mut self, cx: &mut Context, name: &QueueName, entry: Entry<'_>) {
        self.create(cx, name);
        let queue = self.queues.get_mut(name).expect("it was just created");
        let bytes: usize = entry.letters.iter().map(|letter| letter.content.size()).sum();
        let run = Run {
            priority: entry.priority,
            offset: queue.totals.next_offset,
            source: entry.source,
            entered: cx.epoch,
            body: entry.body,
            start: entry.start,
            cost: room::cost(bytes + LETTER_BYTES * entry.letters.len()),
            progress: vec![Progress::default(); entry.letters.len()],
        };
        queue.levels[run.priority.level()].end = run.end();
        queue.totals.next_offset = run.end();
        queue.totals.messages += entry.letters.len() as u64;
        queue.totals.bytes += bytes as u64;
        queue.totals.cost += run.cost;
        queue.save(&mut cx.store);
        cx.room.charge(&cx.local(Mailbox::Queue(name.clone())), run.cost);
        cx.store.put(run.key(name), &run);
        self.stirred.insert(name.clone());
    }
}
