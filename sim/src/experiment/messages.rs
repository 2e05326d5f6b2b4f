//! Turns the ledger's entries into the results for each message, during a run and at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::SiteName;

use super::model::{Event, Experiment};
use super::oracle::Oracle;
use super::results::{Fate, MessageResult};
use super::testbed::{Testbed, WARM_UP};
use crate::ledger::{Entry, Hop, Serial};

/// Finished messages are not taken out of the ledger while it has fewer entries than this.
const FEW_ENTRIES: usize = if cfg!(test) { 100 } else { 100_000 };

/// The results of the messages that the ledger has retired, by their serials.
pub(super) struct Collector<'a> {
    sites: BTreeMap<&'a SiteName, usize>,
    /// The time and the site of each wipe, in order.
    wipes: Vec<(Duration, usize)>,
    messages: Vec<MessageResult>,
    /// When entries were last retired, on the world's clock, and how many were kept.
    last_retirement: (Duration, usize),
}

impl<'a> Collector<'a> {
    pub(super) fn new(experiment: &'a Experiment) -> Self {
        let wipe =
            |(at, event): &(_, Event)| if let Event::Wipe(site) = event { Some((*at, *site)) } else { None };
        let mut wipes = Vec::from_iter(experiment.events.iter().filter_map(wipe));
        wipes.sort_unstable();
        let sites = experiment.sites.iter().map(|site| &site.spec.name).zip(0..).collect();
        Self { sites, wipes, messages: Vec::new(), last_retirement: Default::default() }
    }

    /// Takes the finished messages out of the ledger, if it has grown by half since the last time. A message stays for one more
    /// round after it has finished, in case a copy of it is still on a link.
    pub(super) fn retire(&mut self, testbed: &mut Testbed<'_>) {
        let (world, (last_time, last_kept)) = (&mut testbed.world, self.last_retirement);
        if world.ledger().kept() >= FEW_ENTRIES.max(last_kept + last_kept / 2) {
            let (now, stored) = (world.now(), world.stored());
            world.ledger_mut().retire(last_time, &stored, |entry| self.add(entry, now - WARM_UP, &stored));
            self.last_retirement = (now, world.ledger().kept());
        }
    }

    /// The results of all messages. `stored` has those that are on a disk at the end.
    pub(super) fn finish(
        mut self,
        experiment: &Experiment,
        testbed: &Testbed<'_>,
        stored: &BTreeSet<Serial>,
    ) -> Vec<MessageResult> {
        testbed.world.ledger().entries().for_each(|(_, entry)| self.add(entry, testbed.now(), stored));
        let mut oracle = Oracle::new(experiment, |link| testbed.openings(link));
        for message in &mut self.messages {
            message.least_delay = oracle.least_delay(message.from, message.to, message.sent);
        }
        self.messages
    }

    fn add(&mut self, entry: &Entry, now: Duration, stored: &BTreeSet<Serial>) {
        let accepted = entry.accepted.into_iter().chain(entry.delivered).min().map(|at| at - WARM_UP);
        let mut message = MessageResult {
            from: self.sites[&entry.from],
            to: self.sites[entry.destination()],
            priority: entry.options.priority.unwrap_or_default(),
            size: entry.size,
            sent: entry.submitted - WARM_UP,
            accepted,
            fate: Fate::NotAccepted,
            ended: now,
            least_delay: None,
            round_trip: entry.answered.filter(|_| entry.has_reply()).map(|at| at - entry.submitted),
            failed: entry.answered.is_some() && !entry.has_reply(),
            hops: entry.path.iter().map(|hop| Hop { at: hop.at - WARM_UP, ..*hop }).collect(),
            duplicated: entry.duplicated,
            out_of_order: entry.out_of_order,
        };
        if let Some(accepted) = accepted {
            let expiry = entry.options.ttl.map(|ttl| accepted + ttl).filter(|at| *at <= now);
            let is_stored = stored.contains(&entry.mark);
            let wiped = || self.wiped_at(&message).filter(|_| entry.destroyed && !is_stored);
            (message.fate, message.ended) = match (entry.delivered, expiry) {
                (Some(at), _) => (Fate::Delivered, at - WARM_UP),
                (None, Some(at)) if wiped().is_none_or(|wiped| wiped > at) => (Fate::Expired, at),
                (None, _) if is_stored => (Fate::Undelivered, now),
                (None, _) => (Fate::Lost, wiped().unwrap_or_else(|| last_move(&message)).min(now)),
            };
        }
        let index = entry.mark.index();
        if self.messages.len() <= index {
            self.messages.resize_with(index + 1, MessageResult::default);
        }
        self.messages[index] = message;
    }

    /// When the site that a message reached last was next wiped.
    fn wiped_at(&self, message: &MessageResult) -> Option<Duration> {
        let holder = message.hops.last().map_or(message.from, |hop| hop.to.index());
        let later = &self.wipes[self.wipes.partition_point(|(at, _)| *at < last_move(message))..];
        later.iter().find(|(_, site)| *site == holder).map(|(at, _)| *at)
    }
}

fn last_move(message: &MessageResult) -> Duration {
    message.hops.last().map(|hop| hop.at).or(message.accepted).unwrap_or(message.sent)
}
