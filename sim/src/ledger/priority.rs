//! The checks on priority (P5): a more urgent message overtakes at every hop and in its queue, no priority starves, and
//! messages with the same order key are delivered in order and one at a time.
//!
//! A turn is one message being delivered from a queue or sent on a link. The ledger keeps the recent turns of each
//! queue and link. At a message's first turn, it examines the turns that others had while the message was certainly
//! waiting.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use waypost_core::{Aging, Limits, LinkId};
use waypost_mcl::{Address, Lease, Message, Priority, QueueName, Recipients, SiteName};

use super::order::Rank;
use super::{Entry, Ledger, Serial, serials_in};
use crate::model::Node;

/// How many turns of a queue or a link are remembered.
const REMEMBERED: usize = 64;

/// The offset in the lease of a best-effort message.
const NO_OFFSET: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
struct Turn {
    serial: Serial,
    at: Duration,
    /// For a queue, an offset up to which all messages had entered by the time of this turn.
    entered: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// The recent turns of each queue, newest first, on each application's current connection.
    queues: BTreeMap<(Node, QueueName), VecDeque<Turn>>,
    /// For each order key, the lease that a consumer has on it, if that lease cannot lapse.
    held_keys: BTreeMap<(Node, QueueName, SiteName, String), Lease>,
    /// For each order key, the rank of the latest message that has been delivered.
    keys: BTreeMap<(SiteName, Address, String), Rank>,
    links: BTreeMap<(Node, LinkId), VecDeque<Turn>>,
    /// When each message last arrived at each machine.
    arrivals: BTreeMap<(Node, Serial), Duration>,
    /// When each agent was last given an input that had waited because the agent was congested.
    held_back: BTreeMap<Node, Duration>,
    /// The `min_priority` of each link. Two priorities may take different routes if one of these lies between them.
    thresholds: BTreeSet<Priority>,
    /// The messages that each machine has sent on any link.
    departures: BTreeSet<(Node, Serial)>,
}

impl Turns {
    pub(super) fn forget_queues(&mut self, node: Node) {
        self.queues.retain(|(at, _), _| *at != node);
        self.release_keys(node);
    }

    pub(super) fn retain_in_queues(&mut self, is_kept: impl Fn(Serial) -> bool) {
        // A queue's turns are consecutive, so those before a missing one are forgotten too.
        for turns in self.queues.values_mut() {
            turns.truncate(turns.iter().take_while(|turn| is_kept(turn.serial)).count());
        }
    }

    pub(super) fn release_keys(&mut self, node: Node) {
        self.held_keys.retain(|(at, ..), _| *at != node);
    }

    /// Records that a consumer has given its verdict on a lease, so the next message with that order key may be
    /// delivered.
    pub(super) fn release_key(&mut self, node: Node, lease: &Lease) {
        self.held_keys.retain(|(at, ..), held| (*at, &*held) != (node, lease));
    }
}

fn remember(turns: &mut VecDeque<Turn>, turn: Turn) {
    turns.push_front(turn);
    turns.truncate(REMEMBERED);
}

impl Entry {
    fn priority(&self) -> Priority {
        self.options.priority.unwrap_or_default()
    }
}

impl Ledger {
    /// Whether a message of this age may have gained enough priority at a site to take a turn from one of priority
    /// `urgent`.
    fn may_have_aged(&self, site: &SiteName, entry: &Entry, age: Duration, urgent: Priority) -> bool {
        let levels = (urgent.level() - entry.priority().level()) as u32;
        self.had_settings(site, |it| it.aging.share > 0.0 && age >= it.aging.step.saturating_mul(levels))
    }

    /// Checks and records the turn that a queue has given to a message. `entered` is the highest offset in the same
    /// delivery. Call this before the entry is marked as delivered.
    pub(super) fn check_turn_in_queue(
        &mut self,
        node: Node,
        serial: Serial,
        lease: &Lease,
        entered: Option<u64>,
    ) {
        let (entry, place) = (self.entry(serial), lease.place());
        let key = (node, place.queue.clone());
        // Only a message that has been ready ever since it entered the queue is checked.
        let was_ready = entry.delivered.is_none()
            && lease.attempt() == 1
            && place.offset != NO_OFFSET
            && entry.options.order_key.is_none()
            && entry.options.due.is_none()
            && !entry.is_retried;
        if let Some(turns) = self.turns.queues.get(&key).filter(|_| was_ready) {
            let site = &self.names[&node];
            // A message for a named queue at its own origin has entered that queue by the time it is accepted.
            let is_local = matches!(entry.recipients, Recipients::One(_)) && entry.from == *site;
            let accepted =
                entry.accepted.filter(|_| is_local && !entry.redirected && self.has_kept_store(site, entry));
            let had_entered =
                |turn: &&Turn| turn.entered >= Some(place.offset) || accepted.is_some_and(|at| at < turn.at);
            let waited = || turns.iter().take_while(had_entered);
            let was_overtaken = waited().any(|turn| {
                let other = self.entry(turn.serial);
                other.priority() < entry.priority()
                    && other.options.order_key.is_none()
                    && !self.may_have_aged(site, other, turn.at - other.submitted, entry.priority())
            });
            let is_starved =
                accepted.is_some_and(|accepted| self.is_starved(site, entry, accepted, waited()));
            self.report(
                serial,
                [
                    (was_overtaken, "P5: {} waited in its queue while a less urgent message was delivered"),
                    (is_starved, "P5: {} had aged, and did not get its share of its queue's turns"),
                ],
            );
        }
        let turns = self.turns.queues.entry(key).or_default();
        let entered = entered.max(turns.front().and_then(|turn| turn.entered));
        remember(turns, Turn { serial, at: self.now, entered });
    }

    /// Whether a message that had aged to the top priority lost more consecutive turns to younger ones than
    /// `aging_share` allows.
    fn is_starved<'a>(
        &self,
        site: &SiteName,
        entry: &Entry,
        accepted: Duration,
        waited: impl Iterator<Item = &'a Turn>,
    ) -> bool {
        let agings = || self.sites[site].settings.iter().map(|settings| settings.aging);
        let step = agings().map(|Aging { step, .. }| step).max().unwrap_or_default();
        let share = agings().map(|Aging { share, .. }| share).fold(1.0, f64::min);
        let aged = accepted + step.saturating_mul(Priority::ALL.len() as u32 - 1) + self.commit_wait();
        let went_to_younger = |turn: &&Turn| {
            let other = self.entry(turn.serial);
            turn.at > aged && other.submitted > accepted && other.priority() > entry.priority()
        };
        self.clocks.has_counted_since(site, accepted)
            && waited.take_while(went_to_younger).count() as f64 * share > 1.0
    }

    /// The highest offset in one delivery.
    pub(super) fn highest_offset(messages: &[(Lease, Message)]) -> Option<u64> {
        messages.iter().map(|(lease, _)| lease.place().offset).filter(|&offset| offset != NO_OFFSET).max()
    }

    /// Checks that no later message with the same order key has been delivered already.
    pub(super) fn check_key_order(&mut self, serial: Serial, message: &Message) {
        let entry = &self.entries[serial.0];
        let is_bound = self.both_kept_stores(entry) && !entry.is_retried;
        let Some(key) = entry.options.order_key.clone().filter(|_| is_bound) else { return };
        // Messages with one key are ordered by acceptance.
        let rank = self.rank(&message.id);
        let last = self.turns.keys.entry((entry.from.clone(), entry.to.clone(), key)).or_insert(rank);
        *last = rank.max(*last);
        let is_overtaken = *last != rank;
        self.report(
            serial,
            [(is_overtaken, "P5: {} was delivered after a later message with its order key")],
        );
    }

    /// Checks that the consumer has no other message with the same order key. A lease that `may_lapse` is not recorded.
    pub(super) fn check_key_is_free(&mut self, node: Node, serial: Serial, lease: &Lease, may_lapse: bool) {
        let entry = &self.entries[serial.0];
        let Some(key) = entry.options.order_key.clone() else { return };
        let key = (node, lease.place().queue.clone(), entry.from.clone(), key);
        let held = self.turns.held_keys.remove(&key);
        let is_held = held.is_some_and(|held| held.place() != lease.place());
        if !may_lapse {
            self.turns.held_keys.insert(key, lease.clone());
        }
        self.report(serial, [(is_held, "P5: {} was delivered while another with its order key was leased")]);
    }

    pub(crate) fn link_added(&mut self, min_priority: Priority) {
        self.turns.thresholds.insert(min_priority);
    }

    /// Whether a message may have been waiting for another link than a less urgent one took at the time `at`. That needs
    /// a link which allows only one of the two, and a change to the map that has moved the message since.
    fn may_have_changed_link(&self, urgent: &Entry, other: &Entry, at: Duration) -> bool {
        let separates =
            |&threshold: &Priority| other.priority() < threshold && threshold <= urgent.priority();
        self.turns.thresholds.iter().any(separates) && self.has_map_changed(at..=self.now)
    }

    /// Records the arrival at a machine of the messages in a frame.
    pub(crate) fn frame_arrived(&mut self, node: Node, frame: &[u8]) {
        self.turns.arrivals.extend(serials_in(frame).map(|serial| ((node, serial), self.now)));
    }

    /// Records that an agent has just been given an input that waited because the agent was congested.
    pub(crate) fn input_was_held_back(&mut self, node: Node) {
        self.turns.held_back.insert(node, self.now);
    }

    /// Checks and records the turns of the messages in a frame that a machine sends to the site `next`.
    pub(crate) fn frame_left(&mut self, node: Node, link: LinkId, next: &SiteName, frame: &[u8]) {
        for serial in serials_in(frame) {
            if self.turns.departures.insert((node, serial)) {
                let was_overtaken = self.was_overtaken_on_link(node, link, next, serial);
                self.report(
                    serial,
                    [(was_overtaken, "P5: {} waited for a link while a less urgent message left")],
                );
                let turn = Turn { serial, at: self.now, entered: None };
                remember(self.turns.links.entry((node, link)).or_default(), turn);
            }
        }
    }

    /// Whether a less urgent message left on a link while this one waited. Only messages with the same destination and
    /// route policy are compared, because only those certainly wait for the same link.
    fn was_overtaken_on_link(&self, node: Node, link: LinkId, next: &SiteName, serial: Serial) -> bool {
        let (entry, site) = (self.entry(serial), &self.names[&node]);
        // Left out: large bodies, whose parts have no mark, and messages that may have travelled or waited in another
        // lane.
        let is_plain = |entry: &Entry| {
            matches!(entry.recipients, Recipients::One(_))
                && entry.parts() == 0
                && entry.options.order_key.is_none()
                && !(entry.is_best_effort() || entry.redirected || entry.is_retried)
        };
        let arrived = self.turns.arrivals.get(&(node, serial)).copied();
        let Some(ready_at) = arrived.or(entry.accepted.filter(|_| entry.sender == node)) else {
            return false;
        };
        // A parcel gives up its turns after the next site has refused it for lack of space.
        let may_be_refused = || {
            self.is_short_of_space(next)
                || self.is_site(next, |facts| facts.is_drained)
                || self.had_queue(&entry.to, |it| it.max_messages.or(it.max_bytes).is_some())
        };
        // A parcel that has made many hops is delayed as a suspected loop, and the rest of its lane waits behind it.
        let may_be_delayed = || {
            let is_of_lane = |other: &Entry| (&other.from, &other.to) == (&entry.from, &entry.to);
            self.had_settings(site, |it| it.limits.hops_without_wait < Limits::default().hops_without_wait)
                && self.turns.arrivals.keys().any(|&(at, other)| at == node && is_of_lane(self.entry(other)))
        };
        let turns = self.turns.links.get(&(node, link)).into_iter().flatten();
        let since = self.turns.held_back.get(&node).map_or(ready_at, |&until| until.max(ready_at));
        let mut waited = turns.take_while(|turn| turn.at > since + self.commit_wait());
        let has_overtaken = |turn: &Turn| {
            let other = self.entry(turn.serial);
            let is_rival = other.priority() < entry.priority()
                && (other.destination(), &other.options.route) == (entry.destination(), &entry.options.route);
            // A message with an order key may raise its lane's priority, and a lane ages from the oldest message it has
            // had.
            let mut lane = self.entries.iter().filter(|it| it.from == other.from && it.to == other.to);
            let lifts = |it: &Entry| {
                it.options.order_key.is_some()
                    || (it.priority() == other.priority()
                        && self.may_have_aged(
                            site,
                            it,
                            turn.at.saturating_sub(it.submitted),
                            entry.priority(),
                        ))
            };
            is_rival
                && is_plain(other)
                && !lane.any(lifts)
                && !self.may_have_changed_link(entry, other, turn.at)
        };
        is_plain(entry)
            && waited.any(has_overtaken)
            && self.has_kept_store(site, entry)
            && !may_be_refused()
            && !may_be_delayed()
    }
}
