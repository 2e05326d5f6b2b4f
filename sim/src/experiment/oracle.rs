//! Computes the least delay that a message could have had, for a router that knew every outage in advance.
//!
//! Results show this bound beside the real delay. The search is Dijkstra's algorithm for earliest arrival, over the
//! periods in which each link was open. It ignores message size and never routes through a leaf.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use super::model::Experiment;
use super::testbed::Opening;

/// One direction of a link.
struct Arc<'a> {
    to: usize,
    direction: usize,
    openings: &'a [Opening],
}

impl Arc<'_> {
    /// The earliest arrival at the far end, for a message that is ready to leave at `ready`.
    fn arrival(&self, ready: Duration) -> Option<Duration> {
        let ahead = &self.openings[self.openings.partition_point(|opening| opening.to <= ready)..];
        let mut best: Option<Duration> = None;
        // A later opening may have a shorter delay, and so arrive first.
        for opening in ahead.iter().filter(|opening| opening.from < opening.to) {
            if best.is_some_and(|best| best <= opening.from) {
                break;
            }
            best = best.into_iter().chain([opening.from.max(ready) + opening.delays[self.direction]]).min();
        }
        best
    }
}

pub(super) struct Oracle<'a> {
    experiment: &'a Experiment,
    /// For each site, the links that lead to relays. A hub may have thousands of others, which no path passes through.
    arcs: Vec<Vec<Arc<'a>>>,
    /// For each leaf, the links that lead to other leaves.
    between_leaves: Vec<Vec<Arc<'a>>>,
    /// The origin and time of the last search. Its `arrivals` serve every message with the same origin and time.
    start: Option<(usize, Duration)>,
    arrivals: BTreeMap<usize, Duration>,
}

impl<'a> Oracle<'a> {
    pub(super) fn new(experiment: &'a Experiment, openings: impl Fn(usize) -> &'a [Opening]) -> Self {
        let [mut arcs, mut between_leaves] =
            [(); 2].map(|()| Vec::from_iter(experiment.sites.iter().map(|_| Vec::new())));
        for (index, link) in experiment.links.iter().enumerate() {
            for direction in 0..2 {
                let (from, to) = (link.ends[direction], link.ends[1 - direction]);
                let arc = Arc { to, direction, openings: openings(index) };
                match [from, to].map(|site| experiment.sites[site].spec.leaf) {
                    [_, false] => arcs[from].push(arc),
                    [true, true] => between_leaves[from].push(arc),
                    [false, true] => {}
                }
            }
        }
        Self { experiment, arcs, between_leaves, start: None, arrivals: BTreeMap::new() }
    }

    pub(super) fn least_delay(&mut self, from: usize, to: usize, sent: Duration) -> Option<Duration> {
        if self.start.replace((from, sent)) != Some((from, sent)) {
            self.search(from, sent);
        }
        if from == to || !self.is_leaf(to) {
            return self.arrivals.get(&to).map(|arrival| *arrival - sent);
        }
        // The search skips leaves, of which there may be a thousand, so add the last hop to this leaf here.
        let last_hop = |back: &Arc<'a>| {
            Arc { to, direction: 1 - back.direction, ..*back }.arrival(*self.arrivals.get(&back.to)?)
        };
        self.arcs[to]
            .iter()
            .chain(&self.between_leaves[to])
            .filter_map(last_hop)
            .min()
            .map(|arrival| arrival - sent)
    }

    fn is_leaf(&self, site: usize) -> bool {
        self.experiment.sites[site].spec.leaf
    }

    fn search(&mut self, from: usize, sent: Duration) {
        self.arrivals.clear();
        let mut frontier = BinaryHeap::from([Reverse((sent, from))]);
        while let Some(Reverse((at, site))) = frontier.pop() {
            if let Entry::Vacant(unreached) = self.arrivals.entry(site) {
                unreached.insert(at);
                let onward = self.arcs[site].iter().filter(|arc| !self.arrivals.contains_key(&arc.to));
                frontier.extend(onward.filter_map(|arc| Some(Reverse((arc.arrival(at)?, arc.to)))));
            }
        }
    }
}
