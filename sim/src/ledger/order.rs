//! The check on order: messages from one site to one queue, at one priority and route policy, enter it in order.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::{Address, MessageId, Options, Priority, Recipients, RoutePolicy, SiteName};

use super::{Entry, Ledger, Serial};

/// How long the news of a link that has come or gone may take to reach every site.
const NEWS: Duration = Duration::from_secs(30);

/// A message's place among those of its origin.
pub(super) type Rank = (usize, u64);

/// Which messages of a lane keep which order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Series {
    /// Small ones for the same recipients: as they were handed in.
    HandedIn(Recipients),
    /// All, whatever their sizes and topics: as they were accepted.
    Accepted,
    /// Those that were bound or redirected to the queue from the same address: as they were accepted.
    Rerouted(Recipients),
}

type Lane = (SiteName, Address, Priority, RoutePolicy, Series);

/// For each lane, the offset at which each message entered its queue.
pub(super) type Offsets = BTreeMap<Lane, BTreeMap<Rank, (Serial, u64)>>;

impl Ledger {
    /// The order of acceptance.
    pub(super) fn rank(&self, id: &MessageId) -> Rank {
        (self.epochs[&id.epoch()], id.counter())
    }

    /// A connection between two sites has come or gone, or the links of a site have changed.
    pub(crate) fn map_changed(&mut self) {
        self.map_changes.push(self.now);
    }

    /// Whether another provider may have been chosen for a service between the sending of two messages.
    fn may_have_chosen_anew(&self, earlier: &Entry, later: &Entry) -> bool {
        let between = earlier.ordered.saturating_sub(NEWS)..=later.accepted.unwrap_or(self.now);
        self.providers(earlier).nth(1).is_some() && self.map_changes.iter().any(|at| between.contains(at))
    }

    /// A message has entered the queue `to` at this offset.
    pub(super) fn check_order(&mut self, serial: Serial, to: &Address, id: &MessageId, offset: u64) {
        let entry = &self.entries[serial.0];
        let Options { priority, route, order_key, retain, .. } = entry.options.clone();
        // A message may wait in another lane for its order key. A dead letter that is retried, and a retained value
        // that is sent to a new subscription, come long after their time.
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
            if is_rerouted { Series::Rerouted(entry.ordered_to.clone()) } else { Series::Accepted };
        // A large message is handed in only when its upload ends. A site that is being drained refuses sends, and one
        // whose refusal is lost on its way to the client is handed in again later.
        let is_prompt = entry.parts() == 0 && !self.is_site(&entry.from, |facts| facts.is_drained);
        let handed_in =
            is_prompt.then(|| (lane(Series::HandedIn(entry.ordered_to.clone())), (entry.mark.0, 0)));
        for (lane, rank) in [(lane(accepted), self.rank(id))].into_iter().chain(handed_in) {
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

    fn swapped(&mut self, to: &Address, earlier: Serial, later: Serial) {
        let (entry, later) = (self.entry(earlier), self.entry(later));
        // Of two with different recipients, the one accepted later may have been handed in first.
        let first = if entry.ordered <= later.ordered { entry } else { later };
        // A new store numbers its queue afresh, so offsets from before it say nothing.
        if self.has_kept(to.site().unwrap_or(&first.from), first) && !self.may_have_chosen_anew(entry, later)
        {
            if self.has_kept(&first.from, first) {
                self.broken(format!("P4: {:?} entered {to} before {:?}", later.mark, entry.mark));
            }
            self.entries[earlier.0].out_of_order = true;
        }
    }
}
