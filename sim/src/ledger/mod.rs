//! The promises, checked from outside: by what applications hand in and are handed, and by the order of frames.
//!
//! Each promise has its edge, and the ledger excuses only what that edge allows. This file follows a message from its
//! sending to its delivery, and each of the others holds the checks of one subject.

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
mod sends;
mod sites;
mod streams;
mod time;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::{Address, Lease, Message, MessageId, ReplyTo, SiteName, Topic};
use waypost_routing::Epoch;

use crate::world::{Node, Order, Reply};
pub(crate) use attempts::reason_for;
pub use entry::{Entry, Hop};
pub(crate) use large::Parts;
pub use mark::Serial;
pub(crate) use mark::{body_for, serials_in, serials_in_row};
pub(crate) use sites::AMPLE_ROOM;
pub use topics::filter_for;

/// What applications have sent and been given.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The world's time.
    now: Duration,
    entries: Vec<Entry>,
    ids: BTreeMap<MessageId, Serial>,
    names: BTreeMap<Node, SiteName>,
    sites: BTreeMap<SiteName, sites::SiteFacts>,
    /// Every start of every agent, in order.
    epochs: BTreeMap<Epoch, usize>,
    /// The times at which some site's map has changed.
    map_changes: Vec<Duration>,
    clocks: time::Clocks,
    offsets: order::Offsets,
    turns: priority::Turns,
    attempts: BTreeMap<Serial, BTreeMap<Address, attempts::Attempts>>,
    temporary: BTreeMap<Address, sites::Presence>,
    streams: BTreeMap<Address, streams::Log>,
    /// The queues that are offered to the mesh.
    services: BTreeSet<Address>,
    topics: topics::Topics,
    reports: losses::Reports,
    /// The outcomes that have come before their requests' ids were known.
    early: BTreeMap<MessageId, Vec<(Duration, Message)>>,
    acceptances: u64,
    deliveries: u64,
    broken: Vec<String>,
}

/// The consumer that is given a delivery.
#[derive(Clone, Copy)]
pub(crate) struct Receiver {
    pub(crate) node: Node,
    /// What its machine's clock shows.
    pub(crate) date: Duration,
    /// Whether its leases may end while it is still connected.
    pub(crate) has_timed_leases: bool,
}

impl Ledger {
    /// Every message, by its serial.
    pub fn entries(&self) -> impl Iterator<Item = (Serial, &Entry)> {
        self.entries.iter().enumerate().map(|(index, entry)| (Serial(index), entry))
    }

    /// How many messages there are.
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// One message.
    pub fn entry(&self, serial: Serial) -> &Entry {
        &self.entries[serial.0]
    }

    /// How many messages and outcomes have arrived.
    pub fn progress(&self) -> u64 {
        self.deliveries
    }

    /// How often an agent has said that a message is safe. After a wipe it may say so again.
    pub(crate) fn acceptances(&self) -> u64 {
        self.acceptances
    }

    /// The promises that have been broken so far.
    pub fn violations(&self) -> &[String] {
        &self.broken
    }

    pub(crate) fn broken(&mut self, what: String) {
        self.broken.push(what);
    }

    /// Reports those of the faults that were found. In their text, `{}` stands for the message.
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
        serials_in(frame).for_each(|serial| self.entries[serial.0].path.push(hop));
    }

    pub(crate) fn ordered(&mut self, sender: Node, from: &SiteName, order: &Order) -> Serial {
        let serial = Serial(self.entries.len());
        self.entries.push(Entry::new(self.now, serial, sender, from, order));
        self.address(serial);
        serial
    }

    /// Returns whether the application should now poll for the message's outcome.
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

    /// One message has one id, and one id one message.
    fn identify(&mut self, serial: Serial, id: &MessageId) {
        let serial = self.entry(serial).mark;
        if let Some(other) = self.ids.insert(id.clone(), serial).filter(|&other| other != serial) {
            self.broken(format!("P3: {other:?} and {serial:?} both have the id {id:?}"));
        }
        let earlier = self.entries[serial.0].id.replace(id.clone());
        let entry = &self.entries[serial.0];
        if earlier.is_some_and(|earlier| earlier != *id)
            && !entry.is_best_effort()
            // A message that its destination has lost may be sent again under its dedup id.
            && self.has_kept(&entry.from, entry)
            && !(entry.dedup && self.destinations(entry).iter().filter_map(Address::site).any(|to| !self.has_kept(to, entry)))
        {
            self.broken(format!("P3: {serial:?} was stored twice when its client sent it again"));
        }
    }

    /// Checks one delivery to a consumer. Returns what was in it.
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
                // Agents make these, and no promise is made that each is published.
                None if message.topic.as_ref().is_some_and(Topic::is_of_events) => None,
                None => self.arrived(receiver, lease, message, entered),
            };
            serials.extend(serial);
        }
        serials
    }

    /// Checks the delivery of a message that an application has sent. Returns its mark, if it bears one.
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
            self.broken(format!("{site} delivered {:?}, which nobody sent there in that form", message.id));
            return None;
        };
        let serial = self.copy_at(mark, node, &to, lease);
        let entry = self.entry(serial);
        let is_called_off = entry.never && self.have_both_kept(entry);
        let is_stolen = self.knew_as_revoked(&site, entry) && !entry.is_retried;
        let is_unwelcome = !self.had_queue(&to, |queue| sites::takes(queue, &entry.from));
        let has_strayed = entry.options.route.max_hops.is_some_and(|max| message.hops > max.into());
        self.report(
            serial,
            [
                (is_called_off, "{} was delivered, though its sender was told that it never would be"),
                (is_stolen, "{} was delivered, though its origin was known to be revoked"),
                (has_strayed, "{} made too many hops"),
                (is_unwelcome, "{} entered a queue whose allow_from leaves its site out"),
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

    /// Checks that a message has entered the queue `to` once and in its place.
    fn queued(&mut self, node: Node, serial: Serial, to: &Address, lease: &Lease, message: &Message) {
        let entry = self.entry(serial);
        let both_kept = self.have_both_kept(entry);
        let duplicated = entry.place.is_some() && (entry.is_best_effort() || !entry.is_at(node, lease));
        // A client that sends again to a wiped agent makes a second message, with an id of its own. An origin that is
        // restored may not remember which site it chose for a service, or that it has retried a dead letter.
        let is_same_message = || {
            self.ids.get(&message.id) == Some(&entry.mark)
                && self.ids.values().filter(|&&other| other == entry.mark).count() == 1
                && self.has_kept(&self.names[&node], entry)
                && !(entry.is_for_any() || entry.is_retried)
        };
        let faults = [
            (duplicated && (both_kept || is_same_message()), "P3: {} entered its queue twice"),
            (
                entry.ended.is_some() && !duplicated && both_kept,
                "P3: {} was delivered again after it was settled",
            ),
            (message.late && both_kept, "P4: {} is marked late, though no site had lost it"),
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
