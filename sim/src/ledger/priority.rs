//! The checks on priority (P5): a more urgent message overtakes at every hop and in its queue, no priority starves,
//! and the messages of an order key go in order and one at a time.
//!
//! The ledger keeps the last turns of each queue and link. When a message has its first turn there, the ledger looks
//! back at the turns that others had while it is known to have waited.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use waypost_agent::core::{Aging, Limits, LinkId};
use waypost_mcl::{Address, Lease, Message, Priority, QueueName, Recipients, SiteName};

use super::order::Rank;
use super::{Entry, Ledger, Serial, serials_in};
use crate::world::Node;

/// How many turns of a queue or a link are remembered.
const REMEMBERED: usize = 64;

/// The offset in the lease of a best-effort message.
const NO_OFFSET: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
struct Turn {
    serial: Serial,
    at: Duration,
    /// In a queue, an offset up to which all messages had entered by this turn.
    entered: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// The deliveries on each application's present connection.
    queues: BTreeMap<(Node, QueueName), VecDeque<Turn>>,
    /// For each order key, the message that a consumer holds for as long as that connection lasts.
    held_keys: BTreeMap<(Node, QueueName, SiteName, String), Lease>,
    /// For each order key, the latest of its messages to have been delivered.
    keys: BTreeMap<(SiteName, Address, String), Rank>,
    links: BTreeMap<(Node, LinkId), VecDeque<Turn>>,
    /// When each message last arrived at each machine.
    arrivals: BTreeMap<(Node, Serial), Duration>,
    /// When each agent was last given an input that had waited because the agent was congested.
    held_back: BTreeMap<Node, Duration>,
    /// The messages that each machine has put on some link.
    departures: BTreeSet<(Node, Serial)>,
}

impl Turns {
    pub(super) fn forget_queues(&mut self, node: Node) {
        self.queues.retain(|(at, _), _| *at != node);
        self.release_keys(node);
    }

    pub(super) fn release_keys(&mut self, node: Node) {
        self.held_keys.retain(|(at, ..), _| *at != node);
    }

    /// A consumer has given its verdict on a lease, so the next message with its order key may come.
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
    /// Whether a message of this age may have gained enough levels at a site to take a turn from one of `urgent`.
    fn may_have_aged(&self, site: &SiteName, entry: &Entry, age: Duration, urgent: Priority) -> bool {
        let levels = (urgent.level() - entry.priority().level()) as u32;
        self.had_settings(site, |it| it.aging.share > 0.0 && age >= it.aging.step.saturating_mul(levels))
    }

    /// Checks the turn that a queue has given to a message, and notes it. `entered` is the highest offset in its
    /// delivery. Call it before the entry is marked as delivered.
    pub(super) fn check_turn_in_queue(
        &mut self,
        node: Node,
        serial: Serial,
        lease: &Lease,
        entered: Option<u64>,
    ) {
        let (entry, place) = (self.entry(serial), lease.place());
        let key = (node, place.queue.clone());
        // Such a message has been ready from the moment at which it entered.
        let was_ready = entry.delivered.is_none()
            && lease.attempt() == 1
            && place.offset != NO_OFFSET
            && entry.options.order_key.is_none()
            && entry.options.due.is_none()
            && !entry.is_retried;
        if let Some(turns) = self.turns.queues.get(&key).filter(|_| was_ready) {
            let site = &self.names[&node];
            // A message for a named queue of its own site has entered it by the time it is accepted.
            let is_local = matches!(entry.ordered_to, Recipients::One(_)) && entry.from == *site;
            let accepted =
                entry.accepted.filter(|_| is_local && !entry.redirected && self.has_kept(site, entry));
            let had_entered =
                |turn: &&Turn| turn.entered >= Some(place.offset) || accepted.is_some_and(|at| at < turn.at);
            let waited = || turns.iter().take_while(had_entered);
            let is_passed = waited().any(|turn| {
                let other = self.entry(turn.serial);
                other.priority() < entry.priority()
                    && other.options.order_key.is_none()
                    && !self.may_have_aged(site, other, turn.at - other.ordered, entry.priority())
            });
            let is_starved =
                accepted.is_some_and(|accepted| self.is_starved(site, entry, accepted, waited()));
            self.report(
                serial,
                [
                    (is_passed, "P5: {} waited in its queue while a less urgent message was delivered"),
                    (is_starved, "P5: {} had aged, and did not get its share of its queue's turns"),
                ],
            );
        }
        let turns = self.turns.queues.entry(key).or_default();
        let entered = entered.max(turns.front().and_then(|turn| turn.entered));
        remember(turns, Turn { serial, at: self.now, entered });
    }

    /// Whether a message that had aged to the top saw more turns in a row go to younger ones than the aging share allows.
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
            turn.at > aged && other.ordered > accepted && other.priority() > entry.priority()
        };
        self.clocks.has_counted_since(site, accepted)
            && waited.take_while(went_to_younger).count() as f64 * share > 1.0
    }

    /// The highest offset in one delivery.
    pub(super) fn highest_offset(messages: &[(Lease, Message)]) -> Option<u64> {
        messages.iter().map(|(lease, _)| lease.place().offset).filter(|&offset| offset != NO_OFFSET).max()
    }

    /// Checks that a delivery does not follow that of a later message with its order key.
    pub(super) fn check_key_order(&mut self, serial: Serial, message: &Message) {
        let entry = &self.entries[serial.0];
        let is_bound = self.have_both_kept(entry) && !entry.is_retried;
        let Some(key) = entry.options.order_key.clone().filter(|_| is_bound) else { return };
        // The order of a key is that of acceptance.
        let rank = self.rank(&message.id);
        let last = self.turns.keys.entry((entry.from.clone(), entry.to.clone(), key)).or_insert(rank);
        *last = rank.max(*last);
        let is_overtaken = *last != rank;
        self.report(
            serial,
            [(is_overtaken, "P5: {} was delivered after a later message with its order key")],
        );
    }

    /// Checks that the consumer holds no other message with the same order key. A lease that `may_lapse` is not noted.
    pub(super) fn check_key_is_free(&mut self, node: Node, serial: Serial, lease: &Lease, may_lapse: bool) {
        let entry = &self.entries[serial.0];
        let Some(key) = entry.options.order_key.clone() else { return };
        let key = (node, lease.place().queue.clone(), entry.from.clone(), key);
        let held = self.turns.held_keys.remove(&key);
        let is_held = held.is_some_and(|held| held.place() != lease.place());
        if !may_lapse {
            self.turns.held_keys.insert(key, lease.clone());
        }
        self.report(serial, [(is_held, "P5: {} was delivered while another with its order key was held")]);
    }

    /// A frame has reached a machine.
    pub(crate) fn frame_arrived(&mut self, node: Node, frame: &[u8]) {
        self.turns.arrivals.extend(serials_in(frame).map(|serial| ((node, serial), self.now)));
    }

    /// An agent has only now been given an input that reached its machine earlier.
    pub(crate) fn input_was_held_back(&mut self, node: Node) {
        self.turns.held_back.insert(node, self.now);
    }

    /// Checks the turn that a machine gives to a frame on its connection to the site `next`.
    pub(crate) fn frame_left(&mut self, node: Node, link: LinkId, next: &SiteName, frame: &[u8]) {
        for serial in serials_in(frame) {
            if self.turns.departures.insert((node, serial)) {
                let is_passed = self.was_passed_on_link(node, link, next, serial);
                self.report(
                    serial,
                    [(is_passed, "P5: {} waited for a link while a less urgent message left")],
                );
                let turn = Turn { serial, at: self.now, entered: None };
                remember(self.turns.links.entry((node, link)).or_default(), turn);
            }
        }
    }

    /// Only messages with one destination and route policy are compared, since they surely wait for the same link.
    fn was_passed_on_link(&self, node: Node, link: LinkId, next: &SiteName, serial: Serial) -> bool {
        let (entry, site) = (self.entry(serial), &self.names[&node]);
        // The parts of a large body bear no mark, and the others here have travelled or waited in another lane.
        let is_plain = |entry: &Entry| {
            matches!(entry.ordered_to, Recipients::One(_))
                && entry.parts() == 0
                && entry.options.order_key.is_none()
                && !(entry.is_best_effort() || entry.redirected || entry.is_retried)
        };
        let arrived = self.turns.arrivals.get(&(node, serial)).copied();
        let Some(held) = arrived.or(entry.accepted.filter(|_| entry.sender == node)) else { return false };
        // A parcel that the next site has refused for want of room gives up its turns.
        let may_be_refused = || {
            self.is_cramped(next)
                || self.is_site(next, |facts| facts.is_drained)
                || self.had_queue(&entry.to, |it| it.max_messages.or(it.max_bytes).is_some())
        };
        // A parcel that has made many hops is parked, and the rest of its lane waits behind it.
        let may_be_parked = || {
            let is_of_lane = |other: &Entry| (&other.from, &other.to) == (&entry.from, &entry.to);
            self.had_settings(site, |it| it.limits.rushed_hops < Limits::default().rushed_hops)
                && self.turns.arrivals.keys().any(|&(at, other)| at == node && is_of_lane(self.entry(other)))
        };
        let turns = self.turns.links.get(&(node, link)).into_iter().flatten();
        let since = self.turns.held_back.get(&node).map_or(held, |&until| until.max(held));
        let mut waited = turns.take_while(|turn| turn.at > since + self.commit_wait());
        let has_passed = |turn: &Turn| {
            let other = self.entry(turn.serial);
            let is_rival = other.priority() < entry.priority()
                && (other.destination(), &other.options.route) == (entry.destination(), &entry.options.route);
            // A lane is lifted by a message with an order key, and is as old as the oldest message that it has had.
            let mut lane = self.entries.iter().filter(|it| it.from == other.from && it.to == other.to);
            let lifts = |it: &Entry| {
                it.options.order_key.is_some()
                    || (it.priority() == other.priority()
                        && self.may_have_aged(site, it, turn.at.saturating_sub(it.ordered), entry.priority()))
            };
            is_rival && is_plain(other) && !lane.any(lifts)
        };
        is_plain(entry)
            && waited.any(has_passed)
            && self.has_kept(site, entry)
            && !may_be_refused()
            && !may_be_parked()
    }
}
