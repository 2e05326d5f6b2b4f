//! The check on order (P4): messages from one site to one queue, at one priority and route policy, enter it in order.
//!
//! The ledger records the offset at which each message enters its queue, and compares it with the offsets of the
//! nearest earlier and later messages.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use waypost_mcl::{Address, Due, MessageId, Options, Priority, Recipients, RoutePolicy, SiteName};

use super::sites::SiteFacts;
use super::{Entry, Ledger, Serial};

/// How long all sites may take to learn that a link has come up or gone down.
const CONVERGENCE: Duration = Duration::from_secs(30);

/// A message's position among those of its origin: the position of its epoch, and then its counter.
pub(super) type Rank = (usize, u64);

/// A set of messages within a lane that must stay in order, and the order that applies to them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Series {
    /// Small messages for the same recipients, in order of submission.
    Submitted(Recipients),
    /// All messages that were not rerouted, whatever their size or topic, in order of acceptance.
    Accepted,
    /// Messages that were redirected from the same address, or bound from the same service, in order of acceptance.
    Rerouted(Recipients),
}

type Lane = (SiteName, Address, Priority, RoutePolicy, Series);

/// For each lane, the offset at which each message entered its queue.
pub(super) type Offsets = BTreeMap<Lane, BTreeMap<Rank, (Serial, u64)>>;

impl Ledger {
    /// A message's position in the order of acceptance.
    pub(super) fn rank(&self, id: &MessageId) -> Rank {
        (self.epochs[&id.epoch()], id.counter())
    }

    /// Records that a connection has opened or closed, or that a site's links have changed.
    pub(crate) fn map_changed(&mut self) {
        self.map_changes.push(self.now);
    }

    /// Whether any site may have learnt of a change to the map during a period.
    pub(super) fn has_map_changed(&self, period: RangeInclusive<Duration>) -> bool {
        let causes = period.start().saturating_sub(CONVERGENCE)..=*period.end();
        self.map_changes.iter().any(|at| causes.contains(at))
    }

    /// Whether the origin may have chosen another provider for a service between sending two messages.
    fn may_have_chosen_anew(&self, earlier: &Entry, later: &Entry) -> bool {
        self.providers(earlier).nth(1).is_some()
            && self.has_map_changed(earlier.submitted..=later.accepted.unwrap_or(self.now))
    }

    /// Records that a message entered the queue `to` at this offset, and checks that it is in order.
    pub(super) fn check_order(&mut self, serial: Serial, to: &Address, id: &MessageId, offset: u64) {
        let entry = &self.entries[serial.0];
        let Options { priority, route, order_key, retain, .. } = entry.options.clone();
        // These are exempt. A message with an order key may wait for one in another lane. A retried dead letter, and a
        // retained value that is sent to a new subscription, arrive long after they were first sent.
        if order_key.is_some()
            || entry.is_best_effort()
            || entry.is_retried
            || (retain && !self.came_live(entry))
        {
            return;
        }
        let lane =
            |series| (entry.from.clone(), to.clone(), priority.unwrap_or_default(), route.clone(), series);
        let is_rerouted = entry.redirected || entry.is_for_any();
        let accepted =
            if is_rerouted { Series::Rerouted(entry.recipients.clone()) } else { Series::Accepted };
        // Submission order does not bind a large message, which is sent only when its upload ends. Nor does it bind a
        // send that may have been refused for a passing reason: if a refusal is lost, the client repeats the send later.
        let depends_on_the_moment =
            entry.options.strict || entry.is_in_transaction || matches!(entry.options.due, Some(Due::At(_)));
        let may_be_repeat = |facts: &SiteFacts| {
            facts.is_drained || (depends_on_the_moment && facts.connections.last() >= Some(&entry.submitted))
        };
        let is_prompt = entry.parts() == 0 && !self.is_site(&entry.from, may_be_repeat);
        let by_submission =
            is_prompt.then(|| (lane(Series::Submitted(entry.recipients.clone())), (entry.mark.0, 0)));
        for (lane, rank) in [(lane(accepted), self.rank(id))].into_iter().chain(by_submission) {
            let offsets = self.offsets.entry(lane).or_default();
            let before = offsets.range(..rank).next_back().filter(|&(_, &(_, other))| other > offset);
            let after = offsets.range(rank..).next().filter(|&(_, &(_, other))| other < offset);
            let swapped = before
                .map(|(_, &(earlier, _))| (earlier, serial))
                .or(after.map(|(_, &(later, _))| (serial, later)));
            offsets.insert(rank, (serial, offset));
            swapped.into_iter().for_each(|(earlier, later)| self.swapped(to, earlier, later));
        }
    }

    /// Handles two messages that entered the queue `to` in the wrong order.
    fn swapped(&mut self, to: &Address, earlier: Serial, later: Serial) {
        let (entry, later) = (self.entry(earlier), self.entry(later));
        // If the two have different recipients, the one that was accepted later may have been submitted first.
        let first = if entry.submitted <= later.submitted { entry } else { later };
        // A new store restarts its queue's offsets, so offsets from before a loss cannot be compared.
        if self.has_kept_store(to.site().unwrap_or(&first.from), first)
            && !self.may_have_chosen_anew(entry, later)
        {
            if self.has_kept_store(&first.from, first) {
                self.broken(format!("P4: {:?} entered {to} before {:?}", later.mark, entry.mark));
            }
            self.entries[earlier.0].out_of_order = true;
        }
    }
}
