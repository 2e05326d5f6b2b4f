//! The checks on streams: each message has one offset, and each consumer group receives it in order and finishes it
//! once.
//!
//! The ledger keeps its own copy of each stream's log, built from the deliveries that it sees.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::{Address, Lease, Message, QueueName, SiteName};

use super::{Entry, Ledger, Reply, Serial};

/// The ledger's view of one stream.
#[derive(Debug, Default)]
pub(super) struct Log {
    offsets: BTreeMap<Serial, u64>,
    serials: BTreeMap<u64, Serial>,
    groups: BTreeMap<QueueName, Group>,
}

#[derive(Debug, Default)]
struct Group {
    given: BTreeSet<Serial>,
    /// The highest offset that the group has received for each order key, and for messages with no key.
    latest: BTreeMap<Option<String>, u64>,
    done: BTreeSet<Serial>,
    /// The messages in `done`, in the order in which the group finished them.
    finished: Vec<Serial>,
}

impl Ledger {
    /// The messages that a consumer group has finished, in that order. `group` is `STREAM~GROUP`, or the stream's name
    /// for its default group.
    pub fn finished_by(&self, site: &SiteName, group: &QueueName) -> &[Serial] {
        let log = self.streams.get(&Address::new(group.without_group(), Some(site.clone())));
        log.and_then(|log| log.groups.get(group)).map_or(&[], |group| &group.finished)
    }

    /// Forgets the offsets of a site's streams, because a new store restarts them.
    pub(super) fn streams_lost(&mut self, site: &SiteName) {
        for (_, log) in self.streams.iter_mut().filter(|(stream, _)| stream.site() == Some(site)) {
            log.serials.clear();
            log.groups.values_mut().for_each(|group| group.latest.clear());
        }
    }

    /// Records that a queue has a consumer, if the queue is a consumer group of a stream.
    pub(super) fn add_group(&mut self, queue: &Address) {
        let group = queue.queue();
        if let Some(log) = self.streams.get_mut(&Address::new(group.without_group(), queue.site().cloned())) {
            log.groups.entry(group.clone()).or_default();
        }
    }

    /// Reports the messages that one consumer group received and another has not finished. Call this on a settled mesh,
    /// after an audit, and only if no stream has dropped messages.
    pub fn unread(&self) -> Vec<String> {
        let mut unread = Vec::new();
        for (log, (name, group)) in
            self.streams.values().flat_map(|log| log.groups.iter().map(move |it| (log, it)))
        {
            for serial in log.offsets.keys().filter(|serial| !group.done.contains(serial)) {
                let entry = self.entry(*serial);
                let is_kept = self.has_kept_store(entry.destination(), entry);
                if is_kept && !entry.dead && !self.may_have_expired(entry, self.now) {
                    unread.push(format!(
                        "P7: {name}@{} never finished {:?}",
                        entry.destination(),
                        entry.mark
                    ));
                }
            }
        }
        unread
    }

    /// Whether a message has no excuse for entering its stream twice: no store was lost, and it cannot be replayed.
    fn must_stream_once(&self, entry: &Entry) -> bool {
        self.both_kept_stores(entry) && self.repeats_allowed(entry) == 0
    }

    /// Checks the delivery to one consumer group of the message at this offset of its stream.
    pub(super) fn streamed(&mut self, serial: Serial, lease: &Lease, message: &Message, offset: u64) {
        let entry = &self.entries[serial.0];
        let intact = self.must_stream_once(entry);
        let log = self.streams.entry(entry.to.clone()).or_default();
        let moved = log.offsets.insert(serial, offset).is_some_and(|earlier| earlier != offset);
        let shared = log.serials.insert(offset, serial).is_some_and(|other| other != serial);
        let group = log.groups.entry(lease.place().queue.clone()).or_default();
        // A crash may have lost the first attempt, so a later attempt can be the first one seen. Only messages with an
        // order key must then be in order.
        let is_fresh = group.given.insert(serial) && lease.attempt() == 1 && entry.options.due.is_none();
        let latest = group.latest.entry(message.order_key.clone()).or_default();
        let overtaken = offset < *latest && (is_fresh || message.order_key.is_some());
        *latest = offset.max(*latest);
        let faults = [
            (moved, "P3: {} entered its stream twice"),
            (shared, "P3: {} has the offset of another message"),
            (overtaken, "P4: {} was given to a group after a later message"),
            (group.done.contains(&serial), "P3: {} was given again to a group that had settled it"),
        ];
        for (_, fault) in faults.into_iter().filter(|&(found, _)| found && intact) {
            self.broken(fault.replace("{}", &format!("{serial:?}")));
        }
        self.identify(serial, &message.id);
        self.deliveries += 1;
        let entry = &mut self.entries[serial.0];
        if entry.delivered.is_none() {
            (entry.delivered, entry.hops) = (Some(self.now), message.hops);
            self.check_key_order(serial, message);
            self.check_order(serial, &self.entry(serial).to.clone(), &message.id, offset);
        }
    }

    /// Records that the agent has confirmed a consumer group's final verdict. Such a verdict does not decide a
    /// request's outcome.
    pub(super) fn ended_by_group(&mut self, serial: Serial, lease: &Lease, reply: Reply) {
        let entry = &self.entries[serial.0];
        let intact = self.must_stream_once(entry);
        let log = self.streams.entry(entry.to.clone()).or_default();
        let group = log.groups.entry(lease.place().queue.clone()).or_default();
        group.finished.push(serial);
        if !group.done.insert(serial) && intact {
            self.broken(format!("P3: {serial:?} was settled twice by one group, the second time by {lease}"));
        }
        self.entries[serial.0].ended = Some(reply);
    }
}
