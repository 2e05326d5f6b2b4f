//! The ledger: an independent check of waypost's delivery promises.
//!
//! The [world](crate::world) tells the ledger what applications submit and receive, the order of frames on links, and
//! the faults that it causes. The ledger reports a violation whenever that history breaks a promise. Each promise has
//! stated exceptions, such as a destination that loses its disk, and the ledger excuses only those.
//!
//! Violations cite the promises by number:
//!
//! - P1: an accepted message survives power loss at any site, and the loss of any relay's disk.
//! - P2: a message arrives if the links along some path keep returning.
//! - P3: a message enters its queue once.
//! - P4: messages from one site to one queue, at one priority and route policy, enter it in order.
//! - P5: a more urgent message overtakes, except within an order key, and no priority starves.
//! - P6: a request gets one outcome.
//! - P7: no message vanishes; one that fails becomes a dead letter.
//! - P8: nothing depends on clocks that agree; expiry and delays may be late, but never early.
//!
//! This file follows a message from submission to delivery. Each submodule has the checks for one subject.

mod attempts;
mod copies;
mod entry;
mod failures;
mod large;
mod losses;
mod mark;
mod order;
mod priority;
mod requests;
mod retirement;
mod sends;
mod sites;
mod streams;
mod time;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::{Address, Lease, Message, MessageId, ReplyTo, SiteName, Topic};
use waypost_routing::Epoch;

use crate::model::{Node, Reply, SendSpec};
pub(crate) use attempts::reason_for;
pub use entry::{Entry, Hop};
pub(crate) use large::Parts;
pub use mark::Serial;
pub(crate) use mark::{body_for, serials_in, serials_in_row};
pub(crate) use sites::AMPLE_SPACE;
pub use topics::filter_for;

/// The record of what applications have sent and received, and of the promises that were broken.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The world's current time.
    now: Duration,
    entries: retirement::Entries,
    /// The bytes that all messages and replies would take if they were all stored at one site.
    submitted_bytes: u64,
    ids: BTreeMap<MessageId, Serial>,
    names: BTreeMap<Node, SiteName>,
    sites: BTreeMap<SiteName, sites::SiteFacts>,
    /// The position of each epoch in the order in which agents started.
    epochs: BTreeMap<Epoch, usize>,
    /// The times at which any site's map changed.
    map_changes: Vec<Duration>,
    clocks: time::Clocks,
    offsets: order::Offsets,
    turns: priority::Turns,
    attempts: BTreeMap<Serial, BTreeMap<Address, attempts::Attempts>>,
    temporary: BTreeMap<Address, sites::Presence>,
    streams: BTreeMap<Address, streams::Log>,
    /// The queues that are offered to the mesh as services.
    services: BTreeSet<Address>,
    topics: topics::Topics,
    reports: losses::Reports,
    /// Outcomes that arrived before the ledger learnt their request's id, keyed by that id.
    early: BTreeMap<MessageId, Vec<(Duration, Message)>>,
    acceptances: u64,
    deliveries: u64,
    broken: Vec<String>,
}

/// The consumer that receives a delivery.
#[derive(Clone, Copy)]
pub(crate) struct Receiver {
    pub(crate) node: Node,
    /// The date on the clock of the consumer's machine.
    pub(crate) date: Duration,
    /// Whether the consumer's leases can lapse while it is still connected.
    pub(crate) has_timed_leases: bool,
}

impl Ledger {
    /// Every entry that has not been retired, with its serial.
    pub fn entries(&self) -> impl Iterator<Item = (Serial, &Entry)> {
        self.entries.with_serials()
    }

    /// The number of entries.
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entry with this serial.
    pub fn entry(&self, serial: Serial) -> &Entry {
        &self.entries[serial.0]
    }

    /// How many messages and outcomes have arrived.
    pub fn progress(&self) -> u64 {
        self.deliveries
    }

    /// How many times an agent has accepted a message. After a wipe, the same message may be accepted again.
    pub(crate) fn acceptances(&self) -> u64 {
        self.acceptances
    }

    /// A description of each promise that has been broken so far.
    pub fn violations(&self) -> &[String] {
        &self.broken
    }

    pub(crate) fn broken(&mut self, what: String) {
        self.broken.push(what);
    }

    /// Reports a violation for each fault whose flag is true. In a fault's text, `{}` is replaced by the message.
    fn report<const N: usize>(&mut self, serial: Serial, faults: [(bool, &str); N]) {
        for (_, fault) in faults.into_iter().filter(|&(found, _)| found) {
            let Entry { mark, to, .. } = self.entry(serial);
            self.broken(fault.replace("{}", &format!("{mark:?} for {to}")));
        }
    }

    pub(crate) fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    pub(crate) fn started(&mut self, node: Node, site: &SiteName, epoch: Epoch) {
        self.names.insert(node, site.clone());
        self.epochs.insert(epoch, self.epochs.len());
        self.map_changed();
    }

    pub(crate) fn crossed(&mut self, frame: &[u8], hop: Hop) {
        for serial in serials_in(frame) {
            self.entries.get_mut(serial.0).into_iter().for_each(|entry| entry.path.push(hop));
        }
    }

    /// Creates the entry for a message that an application is about to submit.
    pub(crate) fn submitted(&mut self, sender: Node, from: &SiteName, send_spec: &SendSpec) -> Serial {
        let serial = Serial(self.entries.len());
        self.entries.push(Entry::new(self.now, serial, sender, from, send_spec));
        self.submitted_bytes += (send_spec.size + send_spec.reply_size) as u64 + sites::BYTES_PER_MESSAGE;
        self.add_known_copies(serial);
        serial
    }

    /// Records that an agent has accepted a message. Returns whether the application should start polling for its
    /// outcome.
    pub(crate) fn accepted(&mut self, serial: Serial, id: &MessageId) -> bool {
        self.identify(serial, id);
        self.acceptances += 1;
        let early = self.early.remove(id).unwrap_or_default();
        early.iter().for_each(|(at, outcome)| self.polled(*at, serial, outcome));
        let (now, is_new) = (self.now, self.entry(serial).accepted.is_none());
        if is_new {
            self.update(serial, |entry| entry.accepted = Some(now));
            self.promise_copies(serial);
            self.check_pipeline(serial);
        }
        is_new && self.entry(serial).options.reply_to == Some(ReplyTo::Caller)
    }

    /// Records a message's id, and checks that no message has two ids and no two messages share one.
    fn identify(&mut self, serial: Serial, id: &MessageId) {
        let serial = self.entry(serial).mark;
        if let Some(other) = self.ids.insert(id.clone(), serial).filter(|&other| other != serial) {
            self.broken(format!("P3: {other:?} and {serial:?} both have the id {id:?}"));
        }
        let earlier = self.entries[serial.0].id.replace(id.clone());
        let entry = &self.entries[serial.0];
        let has_new_id = earlier.is_some_and(|earlier| earlier != *id);
        // A message that its destination has lost gets a new id when it is resent under its dedup id.
        if has_new_id
            && !entry.is_best_effort()
            && self.has_kept_store(&entry.from, entry)
            && !self.may_be_resent(entry)
        {
            self.broken(format!("P3: {serial:?} was stored twice when its client sent it again"));
        }
    }

    /// Checks one delivery to a consumer. Returns the serials of the messages in it, and of the requests whose outcomes
    /// are in it.
    pub(crate) fn delivered(&mut self, receiver: Receiver, messages: &[(Lease, Message)]) -> Vec<Serial> {
        let (mut serials, entered) = (Vec::new(), Self::highest_offset(messages));
        for (lease, message) in messages {
            let serial = match &message.outcome {
                Some(outcome) if !self.ids.contains_key(&outcome.request) => {
                    self.early.entry(outcome.request.clone()).or_default().push((self.now, message.clone()));
                    None
                }
                Some(outcome) => {
                    Some(self.ids[&outcome.request]).inspect(|&serial| self.polled(self.now, serial, message))
                }
                // Events come from agents, not applications, and no promise says that each one is published.
                None if message.topic.as_ref().is_some_and(Topic::is_for_events) => None,
                None => self.arrived(receiver, lease, message, entered),
            };
            serials.extend(serial);
        }
        serials
    }

    /// Checks the delivery of a message that an application sent. Returns its serial, unless it matches no sent
    /// message.
    fn arrived(
        &mut self,
        receiver: Receiver,
        lease: &Lease,
        message: &Message,
        entered: Option<u64>,
    ) -> Option<Serial> {
        let (node, site) = (receiver.node, self.names[&receiver.node].clone());
        let to = Address::new(lease.place().queue.without_group(), Some(site.clone()));
        let is_as_sent = |entry: &Entry| {
            message.content == entry.content()
                && (message.topic.as_ref(), message.retained) == (entry.topic(), entry.options.retain)
                && (message.id.origin(), message.priority)
                    == (&entry.from, entry.options.priority.unwrap_or_default())
                && message.order_key == entry.options.order_key
                && self.may_enter(entry, &to)
        };
        let mark = serials_in(&message.content.body).next();
        let Some(mark) = mark.filter(|mark| self.entries.get(mark.0).is_some_and(is_as_sent)) else {
            self.broken(format!(
                "{site} delivered {:?}, which matches no message that was sent there",
                message.id
            ));
            return None;
        };
        let serial = self.copy_at(mark, node, &to, lease);
        let entry = self.entry(serial);
        let was_undeliverable = entry.undeliverable && self.both_kept_stores(entry);
        let is_from_revoked = self.knew_as_revoked(&site, entry) && !entry.is_retried;
        let is_not_allowed = !self.may_allow(&to, entry);
        let exceeds_max_hops = entry.options.route.max_hops.is_some_and(|max| message.hops > max.into());
        self.report(
            serial,
            [
                (was_undeliverable, "{} was delivered, though its sender was told that it never would be"),
                (is_from_revoked, "{} was delivered, though its origin was known to be revoked"),
                (exceeds_max_hops, "{} made more hops than its max_hops"),
                (is_not_allowed, "{} entered a queue whose allow_from excludes its origin"),
            ],
        );
        self.check_times(serial, message, &site, receiver.date);
        self.check_attempt(node, serial, &to, lease);
        self.check_key_is_free(node, serial, lease, receiver.has_timed_leases);
        match message.offset {
            Some(offset) => self.streamed(serial, lease, message, offset),
            None => {
                self.check_turn_in_queue(node, serial, lease, entered);
                self.queued(node, serial, &to, lease, message);
            }
        }
        Some(mark)
    }

    /// Checks that a message has entered the queue `to` once and in order.
    fn queued(&mut self, node: Node, serial: Serial, to: &Address, lease: &Lease, message: &Message) {
        let entry = self.entry(serial);
        let both_kept = self.both_kept_stores(entry);
        let duplicated = entry.place.is_some() && (entry.is_best_effort() || !entry.is_at(node, lease));
        // Two cases are not duplicates. A client that resends to a wiped agent creates a second message with a new id.
        // A restored origin may forget which site it chose for a service, or that it retried a dead letter.
        let is_same_message = || {
            self.ids.get(&message.id) == Some(&entry.mark)
                && self.ids.values().filter(|&&other| other == entry.mark).count() == 1
                && self.has_kept_store(&self.names[&node], entry)
                && !(entry.is_for_any() || entry.is_retried)
        };
        let faults = [
            (duplicated && (both_kept || is_same_message()), "P3: {} entered its queue twice"),
            (
                entry.ended.is_some() && !duplicated && both_kept,
                "P3: {} was delivered again after it was settled",
            ),
            (message.late && both_kept, "P4: {} is marked late, though neither end lost a store"),
        ];
        self.report(serial, faults);
        self.identify(serial, &message.id);
        self.check_key_order(serial, message);
        let entry = &mut self.entries[serial.0];
        entry.duplicated |= duplicated;
        if entry.delivered.is_none() {
            (entry.delivered, entry.hops) = (Some(self.now), message.hops);
            entry.place = Some((node, lease.clone()));
            self.deliveries += 1;
            self.check_order(serial, to, &message.id, lease.place().offset);
        }
    }
}
