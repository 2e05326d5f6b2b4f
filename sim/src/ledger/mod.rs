//! The promises, checked from outside: by what applications hand in and are handed, and nothing else.
//!
//! Each promise has its edge. Where a site has lost its store, the ledger excuses only what that edge allows.

mod mark;
mod qos;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::{
    Address, Content, Failure, Lease, Message, MessageId, Options, Priority, ReplyTo, RoutePolicy, SiteName,
    Trace,
};
use waypost_routing::Epoch;

use crate::world::{Node, Order, Reply};
pub use mark::Serial;
pub(crate) use mark::{body_for, serials_in};

/// The history of one message. Its times are those of the world.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The site that sent it.
    pub from: SiteName,
    /// Where it was sent.
    pub to: Address,
    /// How it was sent.
    pub options: Options,
    /// The bytes in its body.
    pub size: usize,
    /// When its application handed it in.
    pub ordered: Duration,
    /// When its agent said that it was safe.
    pub accepted: Option<Duration>,
    /// When a consumer was first given it.
    pub delivered: Option<Duration>,
    /// The links that it had crossed by then.
    pub hops: u32,
    /// Every link that any copy of it has crossed, if the world [keeps](crate::world::World::keep_hops) that.
    pub path: Vec<Hop>,
    /// When its outcome came back, if it is a request.
    pub answered: Option<Duration>,
    /// Whether it entered its queue more than once.
    pub duplicated: bool,
    /// Whether it entered its queue after a later message.
    pub out_of_order: bool,
    /// How its consumer ended it.
    pub ended: Option<Reply>,
    /// Whether some site has listed it as a dead letter.
    pub dead: bool,
    /// The delay that its agent predicted, if it had to step down from a contract.
    pub predicted: Option<Duration>,
    /// What its last trace said.
    pub trace: Option<Trace>,
    pub(crate) ordered_to: Address,
    pub(crate) dedup: bool,
    /// Whether its sender has asked to cancel it, been told that it will never be delivered, or that it has been.
    cancelling: bool,
    never: bool,
    confirmed: bool,
    redirected: bool,
    sender: Node,
    reply_size: usize,
    id: Option<MessageId>,
    place: Option<(Node, Lease)>,
    outcome: Option<(MessageId, Reply)>,
    /// Whether its origin or its destination lost a disk that held it.
    destroyed: bool,
}

/// A copy of a message arriving over a link.
#[derive(Clone, Copy, Debug)]
pub struct Hop {
    /// When.
    pub at: Duration,
    /// From which machine.
    pub from: Node,
    /// At which.
    pub to: Node,
}

impl Entry {
    /// The site that it was sent to.
    pub fn destination(&self) -> &SiteName {
        self.to.site().unwrap_or(&self.from)
    }
}

/// The messages whose order is promised.
type Lane = (SiteName, Address, Priority, RoutePolicy);

/// What applications have sent and been given.
#[derive(Debug, Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    ids: BTreeMap<MessageId, Serial>,
    /// For each lane, the offset at which each message entered its queue.
    offsets: BTreeMap<Lane, BTreeMap<Serial, u64>>,
    /// When each site last lost its store.
    amnesia: BTreeMap<SiteName, Duration>,
    cloned: BTreeSet<SiteName>,
    /// Every start of every agent, in order.
    epochs: BTreeMap<Epoch, usize>,
    /// For each order key, the latest of its messages to have been delivered.
    keys: BTreeMap<(SiteName, Address, String), (usize, u64)>,
    lossy: BTreeMap<Address, Failure>,
    streams: BTreeMap<Address, streams::Log>,
    deliveries: u64,
    broken: Vec<String>,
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

    /// The promises that have been broken so far.
    pub fn violations(&self) -> &[String] {
        &self.broken
    }

    /// The messages that were promised to arrive, and are neither delivered nor in `stored`.
    pub fn vanished(&self, stored: &BTreeSet<Serial>) -> Vec<String> {
        let owed = |entry: &Entry| {
            entry.accepted.is_some()
                && entry.delivered.is_none()
                && !entry.destroyed
                && !entry.dead
                && !self.may_vanish(entry)
        };
        let vanished = self.entries().filter(|(serial, entry)| owed(entry) && !stored.contains(serial));
        vanished
            .map(|(serial, entry)| {
                format!("P1: {serial:?}, from {} to {}, never arrived", entry.from, entry.to)
            })
            .collect()
    }

    /// The requests that were promised an outcome and have none.
    pub fn unanswered(&self) -> Vec<String> {
        let owed = |entry: &Entry| {
            entry.accepted.is_some() && entry.options.reply_to.is_some() && self.is_intact(entry)
        };
        let unanswered = self.entries().filter(|(_, entry)| owed(entry) && entry.answered.is_none());
        unanswered.map(|(serial, _)| format!("P6: the request {serial:?} got no outcome")).collect()
    }

    pub(crate) fn broken(&mut self, what: String) {
        self.broken.push(what);
    }

    /// Whether a site has kept its store, and been the only one of its name, since a message was sent.
    fn has_kept(&self, site: &SiteName, entry: &Entry) -> bool {
        !self.cloned.contains(site) && self.amnesia.get(site).is_none_or(|&at| at < entry.ordered)
    }

    /// Whether that holds for every site at which the message, or its outcome, starts or ends.
    fn is_intact(&self, entry: &Entry) -> bool {
        let third = if let Some(ReplyTo::Queue(to)) = &entry.options.reply_to { to.site() } else { None };
        [&entry.from, entry.destination()].into_iter().chain(third).all(|site| self.has_kept(site, entry))
    }

    pub(crate) fn store_lost(
        &mut self,
        now: Duration,
        node: Node,
        site: &SiteName,
        destroyed: &BTreeSet<Serial>,
    ) {
        self.amnesia.insert(site.clone(), now);
        for serial in destroyed {
            let entry = &mut self.entries[serial.0];
            entry.destroyed |= (entry.sender == node && !entry.confirmed) || entry.destination() == site;
        }
    }

    pub(crate) fn crossed(&mut self, frame: &[u8], hop: Hop) {
        serials_in(frame).for_each(|serial| self.entries[serial.0].path.push(hop));
    }

    pub(crate) fn cloned(&mut self, site: &SiteName, cloned: bool) {
        if cloned {
            self.cloned.insert(site.clone())
        } else {
            self.cloned.remove(site)
        };
    }

    pub(crate) fn ordered(&mut self, now: Duration, sender: Node, from: &SiteName, order: &Order) -> Serial {
        self.entries.push(Entry {
            from: from.clone(),
            to: order.to.clone(),
            options: order.options.clone(),
            size: order.size,
            ordered: now,
            accepted: None,
            delivered: None,
            hops: 0,
            path: Vec::new(),
            answered: None,
            duplicated: false,
            out_of_order: false,
            ended: None,
            dead: false,
            predicted: None,
            trace: None,
            ordered_to: order.to.clone(),
            dedup: order.dedup,
            cancelling: false,
            never: false,
            confirmed: false,
            redirected: false,
            sender,
            reply_size: order.reply_size,
            id: None,
            place: None,
            outcome: None,
            destroyed: false,
        });
        Serial(self.entries.len() - 1)
    }

    /// Returns whether the application should now poll for the message's outcome.
    pub(crate) fn accepted(&mut self, now: Duration, serial: Serial, id: &MessageId) -> bool {
        self.identify(serial, id);
        let entry = &mut self.entries[serial.0];
        let is_new = entry.accepted.is_none();
        entry.accepted.get_or_insert(now);
        is_new && entry.options.reply_to == Some(ReplyTo::Caller)
    }

    /// One message has one id, and one id one message.
    fn identify(&mut self, serial: Serial, id: &MessageId) {
        if let Some(other) = self.ids.insert(id.clone(), serial).filter(|&other| other != serial) {
            self.broken(format!("P3: {other:?} and {serial:?} both have the id {id:?}"));
        }
        let earlier = self.entries[serial.0].id.replace(id.clone());
        let entry = &self.entries[serial.0];
        if earlier.is_some_and(|earlier| earlier != *id)
            && !entry.is_best_effort()
            && self.has_kept(&entry.from, entry)
        {
            self.broken(format!("P3: {serial:?} was stored twice when its client sent it again"));
        }
    }

    /// Checks one delivery to a consumer at `site`. Returns what was in it.
    pub(crate) fn delivered(
        &mut self,
        now: Duration,
        node: Node,
        site: &SiteName,
        messages: &[(Lease, Message)],
    ) -> Vec<Serial> {
        let mut serials = Vec::new();
        for (lease, message) in messages {
            let serial = match &message.outcome {
                Some(outcome) => self
                    .ids
                    .get(&outcome.request)
                    .copied()
                    .inspect(|&serial| self.polled(now, serial, message)),
                None => self.arrived(now, node, site, lease, message),
            };
            serials.extend(serial);
        }
        serials
    }

    fn arrived(
        &mut self,
        now: Duration,
        node: Node,
        site: &SiteName,
        lease: &Lease,
        message: &Message,
    ) -> Option<Serial> {
        let body = &message.content.body;
        let known = serials_in(body).next().and_then(|serial| Some((serial, self.entries.get(serial.0)?)));
        let Some((serial, entry)) = known.filter(|(serial, entry)| {
            *body == body_for(*serial, entry.size)
                && (message.id.origin(), message.priority)
                    == (&entry.from, entry.options.priority.unwrap_or_default())
                && (site, &lease.place().queue.without_group()) == (entry.destination(), entry.to.queue())
        }) else {
            self.broken(format!("{site} delivered {:?}, which nobody sent there in that form", message.id));
            return None;
        };
        if let Some(offset) = message.offset {
            self.streamed(now, serial, lease, message, offset);
            return Some(serial);
        }
        let both_kept = self.has_kept(&entry.from, entry) && self.has_kept(site, entry);
        let same_entry = |(at, first): &(Node, Lease)| {
            (*at, first.place(), first.entered()) == (node, lease.place(), lease.entered())
        };
        let duplicated =
            entry.place.as_ref().is_some_and(|first| entry.is_best_effort() || !same_entry(first));
        // A client that sends again to a wiped agent makes a second message, with an id of its own.
        let same_message = both_kept || (self.has_kept(site, entry) && self.ids_of(serial) == 1);
        let faults = [
            (duplicated && same_message, "P3: {} entered its queue twice"),
            (
                entry.ended.is_some() && !duplicated && both_kept,
                "P3: {} was delivered again after it was settled",
            ),
            (message.late && both_kept, "P4: {} is marked late, though no site had lost it"),
            (
                entry.options.route.max_hops.is_some_and(|max| message.hops > max.into()),
                "{} made too many hops",
            ),
        ];
        let same_id = self.ids.get(&message.id) == Some(&serial);
        for (_, fault) in faults.into_iter().filter(|&(found, _)| found && (both_kept || same_id)) {
            self.broken(fault.replace("{}", &format!("{serial:?}")));
        }
        self.identify(serial, &message.id);
        self.check_terms(now, serial, &message.id);
        let entry = &mut self.entries[serial.0];
        entry.duplicated |= duplicated;
        if entry.delivered.is_none() {
            (entry.delivered, entry.hops, entry.place) =
                (Some(now), message.hops, Some((node, lease.clone())));
            self.deliveries += 1;
            self.check_order(serial, lease.place().offset);
        }
        Some(serial)
    }

    fn ids_of(&self, serial: Serial) -> usize {
        self.ids.values().filter(|&&other| other == serial).count()
    }

    fn check_order(&mut self, serial: Serial, offset: u64) {
        let entry = &self.entries[serial.0];
        let Options { priority, route, order_key, .. } = entry.options.clone();
        // A message may wait in another lane for its order key, and one that is redirected joins another.
        if order_key.is_some() || entry.is_best_effort() || entry.redirected {
            return;
        }
        let offsets = self
            .offsets
            .entry((entry.from.clone(), entry.to.clone(), priority.unwrap_or_default(), route))
            .or_default();
        let before = offsets.range(..serial).next_back().filter(|&(_, &other)| other > offset);
        let after = offsets.range(serial..).next().filter(|&(_, &other)| other < offset);
        let swapped =
            before.map(|(&earlier, _)| (earlier, serial)).or(after.map(|(&later, _)| (serial, later)));
        offsets.insert(serial, offset);
        let Some((earlier, later)) = swapped else { return };
        let entry = &self.entries[earlier.0];
        // A new store numbers its queue afresh, so offsets from before it say nothing.
        if self.has_kept(entry.destination(), entry) {
            if self.has_kept(&entry.from, entry) {
                self.broken(format!("P4: {later:?} entered its queue before {earlier:?}"));
            }
            self.entries[earlier.0].out_of_order = true;
        }
    }

    /// What the consumer replies, if the message is a request.
    pub(crate) fn reply_for(&self, message: &Message) -> Option<Content> {
        let serial = serials_in(&message.content.body).next().filter(|_| message.reply_to.is_some())?;
        Some(Content::new(mark::reply_for(serial, self.entries.get(serial.0)?.reply_size)))
    }

    /// The agent has confirmed that a message is settled for good.
    pub(crate) fn ended(&mut self, node: Node, lease: &Lease, message: &Message, reply: Reply) {
        let Some(serial) = serials_in(&message.content.body).next() else { return };
        if message.offset.is_some() {
            return self.ended_by_group(serial, lease, reply);
        }
        let earlier = self.entries[serial.0].ended.replace(reply);
        if earlier.is_some()
            && !self.entries[serial.0].is_best_effort()
            && self.is_intact(&self.entries[serial.0])
        {
            self.broken(format!("P6: {serial:?} was settled twice, the second time at {node:?} by {lease}"));
        }
        self.check_outcome(serial);
    }

    /// An outcome has reached the caller, or the queue that it named.
    pub(crate) fn polled(&mut self, now: Duration, serial: Serial, outcome: &Message) {
        let entry = &mut self.entries[serial.0];
        let failed = outcome.outcome.as_ref().is_some_and(|outcome| outcome.failure.is_some());
        let reply = if failed { Reply::Failure } else { Reply::Answer };
        let is_its_own = failed
            || outcome.content.body == mark::reply_for(serial, entry.reply_size)
            || (outcome.content.body.is_empty() && self.streams.contains_key(&entry.to));
        let earlier = entry.outcome.replace((outcome.id.clone(), reply));
        self.deliveries += u64::from(entry.answered.is_none());
        entry.answered.get_or_insert(now);
        if let Some(cause) = outcome.outcome.as_ref().and_then(|outcome| outcome.failure.as_ref()) {
            self.failed(now, serial, cause);
        }
        if !is_its_own {
            self.broken(format!("P6: {serial:?} got the reply to another request"));
        }
        if earlier.is_some_and(|(id, _)| id != outcome.id) && self.is_intact(&self.entries[serial.0]) {
            self.broken(format!("P6: {serial:?} got two outcomes"));
        }
        self.check_outcome(serial);
    }

    fn check_outcome(&mut self, serial: Serial) {
        let entry = &self.entries[serial.0];
        if let (Some(decided), Some((_, told))) = (entry.ended, &entry.outcome)
            && decided != *told
            && !self.streams.contains_key(&entry.to)
            && self.is_intact(entry)
        {
            self.broken(format!("P6: the outcome of {serial:?} is not what its consumer decided"));
        }
    }

    /// The caller's agent says that it knows of no such request.
    pub(crate) fn disowned(&mut self, serial: Serial) {
        let entry = &self.entries[serial.0];
        if self.has_kept(&entry.from, entry) {
            self.broken(format!("P6: {} has forgotten its message {serial:?}", entry.from));
        }
    }
}
