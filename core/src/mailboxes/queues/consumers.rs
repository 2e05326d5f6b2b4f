//! The consumers of a queue: how they join and leave it, and how each is served.
//!
//! A *plain* consumer takes whatever is next. One that filters or peeks has a [`Scan`] of its own. Credit and the order
//! of turns belong to `clients/consumers/`, which calls these methods.

use std::collections::BTreeMap;

use waypost_config::filter::Filter;
use waypost_config::settings::Settings;
use waypost_mcl::protocol::{Peek, View};
use waypost_mcl::{Lease, Message, QueueName, Refusal};
use waypost_routing::Time;

use super::holds::{ConsumerId, LeaseOwner};
use super::scan::{Scan, Search};
use super::stream::IN_ORDER;
use super::turn::Turn;
use super::{Queues, names};
use crate::model::{Refusable, Result};
use crate::txn::Txn;

/// A consumer's membership of a queue, from [`Queues::join`] until [`Queues::leave`].
pub(crate) struct Registration {
    pub(crate) id: ConsumerId,
    /// The queue's own name, with any alias resolved.
    pub(crate) queue: QueueName,
    /// The name and the view that the consumer asked for.
    asked: Box<(QueueName, View)>,
    /// What [`Queues::meaning`] said of that name when the consumer joined.
    meaning: (QueueName, bool),
}

impl Registration {
    /// Whether the consumer takes whatever is next, with no filter and without peeking.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.asked.1, View { filter: None, peek: None })
    }
}

/// The consumers of one queue. They may outlast the queue's deletion, because its next message creates it again.
#[derive(Default)]
pub(super) struct QueueConsumers {
    /// How many plain consumers there are.
    pub(super) plain: usize,
    pub(super) scans: BTreeMap<ConsumerId, Scan>,
    pub(super) silent: BTreeMap<ConsumerId, Silence>,
}

/// What is known of a consumer that has not answered its reset. The times are running times.
pub(crate) struct Silence {
    /// When the consumer was last heard from.
    pub(crate) since: Time,
    pub(crate) reset: Time,
    pub(crate) holder: LeaseOwner,
    /// How many offers were taken back from the consumer.
    pub(crate) taken_back: u64,
}

impl Queues {
    /// Registers a consumer, and creates its queue or group if need be.
    pub(crate) fn join(&mut self, tx: &mut Txn, name: &QueueName, view: View) -> Refusable<Registration> {
        let filter = view.filter.as_deref().map(str::parse::<Filter>).transpose().map_err(Refusal::from)?;
        let (queue, mut scan) = match &view.peek {
            Some(peek) => self.open_to_peek(tx, name, peek)?,
            None => (self.open(tx, name)?, Scan::default()),
        };
        scan.filter = filter;
        self.abandoned.clear(&queue);
        self.last_consumer.0 += 1;
        let consumers = self.consumers.entry(queue.clone()).or_default();
        if scan.peeks || scan.filter.is_some() {
            consumers.scans.insert(self.last_consumer, scan);
        } else {
            consumers.plain += 1;
        }
        let meaning = self.meaning(&tx.settings, name);
        Ok(Registration { id: self.last_consumer, queue, meaning, asked: Box::new((name.clone(), view)) })
    }

    /// Finds or creates the queue or stream for a consumer that only peeks, and positions its scan. It creates no
    /// group.
    fn open_to_peek(&mut self, tx: &mut Txn, name: &QueueName, peek: &Peek) -> Refusable<(QueueName, Scan)> {
        let stream = match self.open_stream(tx, name) {
            Err(Refusal::NotAStream(_)) if name.group().is_none() && peek.from.is_none() => {
                let name = self.open(tx, name)?;
                let end = self.queues[&name].totals.next_offset;
                return Ok((name, Scan::peeking(peek.seen.map(|seen| seen.min(end)), None)));
            }
            stream => stream?,
        };
        let log = &self.streams[&stream];
        let start = match (peek.seen[IN_ORDER.level()], peek.from) {
            (0, Some(offset)) => log.locate(&tx.store, offset)?,
            (0, None) => self.oldest_unfinished(tx, &names::queue_of(&self.find(&tx.settings, name)))?,
            (seen, _) => seen.min(log.next),
        };
        Ok((stream, Scan::peeking(Default::default(), Some(start))))
    }

    /// The queue that a name stands for at present, and whether that queue belongs to a stream.
    fn meaning(&self, settings: &Settings, asked: &QueueName) -> (QueueName, bool) {
        let name = names::queue_of(&self.find(settings, asked));
        let is_stream = self.streams.contains_key(&name.without_group());
        (name, is_stream)
    }

    /// The name and view with which a consumer must join again, if new settings have changed what its name stands for.
    pub(crate) fn displaced(&self, settings: &Settings, old: &Registration) -> Option<(QueueName, View)> {
        let (name, mut view) = (*old.asked).clone();
        // The offsets that a peek has seen belong to the old queue.
        view.peek.iter_mut().for_each(|peek| peek.seen = Default::default());
        (self.meaning(settings, &name) != old.meaning).then_some((name, view))
    }

    /// Ends a consumer's registration. Its leases are not affected.
    pub(crate) fn leave(&mut self, tx: &Txn, registration: &Registration) {
        let consumers = self.consumers.get_mut(&registration.queue).expect("the consumer is registered");
        consumers.silent.remove(&registration.id);
        consumers.scans.remove(&registration.id);
        consumers.plain -= usize::from(registration.is_plain());
        if consumers.plain == 0 && consumers.scans.is_empty() {
            self.consumers.remove(&registration.queue);
            self.note_abandoned(tx, &registration.queue);
        }
    }

    /// Records for `waypost doctor` that a consumer has been reset, or with `None` that it has answered.
    pub(crate) fn set_silence(&mut self, registration: &Registration, silence: Option<Silence>) {
        let consumers = self.consumers.get_mut(&registration.queue).expect("the consumer is registered");
        match silence {
            Some(silence) => consumers.silent.insert(registration.id, silence),
            None => consumers.silent.remove(&registration.id),
        };
    }

    /// How many of a queue's messages a holder has.
    pub(crate) fn held_by(&self, name: &QueueName, holder: LeaseOwner) -> usize {
        self.queues.get(name).and_then(|queue| queue.holds.by_holder.get(&holder)).map_or(0, |it| it.count)
    }

    /// Whether a holder must settle the suspect messages that it has before it gets more. If so, the queue becomes
    /// dirty when the trial ends.
    pub(crate) fn is_on_trial(&mut self, tx: &Txn, name: &QueueName, holder: LeaseOwner) -> bool {
        let leases = self.queues.get(name).and_then(|queue| queue.holds.by_holder.get(&holder));
        let ends = leases.and_then(|leases| leases.trial_ends).filter(|&ends| ends > tx.now);
        ends.inspect(|&ends| self.trials.bring_forward(name.clone(), ends)).is_some()
    }

    /// Leaves the rest of a queue's deliveries for the next round.
    pub(crate) fn postpone(&mut self, name: &QueueName) {
        self.dirty.remove(name);
        self.unfinished.insert(name.clone());
    }

    /// Whether any of a queue's consumers filters or peeks.
    pub(crate) fn has_searches(&self, name: &QueueName) -> bool {
        self.consumers.get(name).is_some_and(|consumers| !consumers.scans.is_empty())
    }

    /// Whether a queue's deliveries stopped before its end, and will go on in a later round.
    pub(crate) fn is_searching(&self, name: &QueueName) -> bool {
        self.unfinished.contains(name) || self.returning.contains(name)
    }

    /// Gives a consumer its next messages. A group pulls from its stream only when its own queue cannot fill the turn.
    pub(crate) fn serve(
        &mut self,
        tx: &mut Txn,
        registration: &Registration,
        mut turn: Turn,
    ) -> Result<Vec<(Lease, Message)>> {
        let name = &registration.queue;
        let mut has_more = false;
        while let Some(queue) = self.queues.get_mut(name).filter(|queue| queue.returns.is_empty()) {
            let consumers = self.consumers.get_mut(name).expect("the consumer is registered");
            let is_shared = !consumers.scans.is_empty() && consumers.plain + consumers.scans.len() > 1;
            match consumers.scans.get_mut(&registration.id) {
                Some(scan @ Scan { in_log: Some(_), .. }) => {
                    self.streams[name].peek(tx, scan, &mut turn)?;
                    break;
                }
                Some(scan) => Search { queue, scan, turn: &mut turn, unpaid_work: 0 }.run(tx)?,
                None => queue.lease(tx, &mut turn)?,
            }
            has_more |= self.save(tx, name)?;
            if turn.is_over() || !self.pull(tx, name, &mut turn)? {
                break;
            }
            // The pulled messages may be for another consumer, which has already had its turn.
            has_more |= is_shared;
        }
        self.dirty.remove(name);
        if has_more || turn.is_spent() {
            self.unfinished.insert(name.clone());
        }
        Ok(turn.given)
    }
}
