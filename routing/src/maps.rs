//! The graphs and paths that have been worked out since the records last changed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::adjacency::Adjacencies;
use crate::grade::{LEVELS, TOP};
use crate::graph::Graph;
use crate::lsdb::Lsdb;
use crate::spf::{Constraints, Tree};

/// The most sets of constraints whose paths are remembered for a level. Beyond it they are worked out again.
const TREES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Maps {
    /// Which levels differ, on some link, from the one above.
    differing: Option<[bool; TOP]>,
    by_level: [Option<(Graph, BTreeMap<Constraints, Tree>)>; LEVELS],
}

impl Maps {
    /// The highest level that has the same map. Where no link keeps any off, all share one.
    pub(crate) fn highest_like(&mut self, now: Time, level: usize, own: &Adjacencies, lsdb: &Lsdb) -> usize {
        let differing = self.differing.get_or_insert_with(|| {
            let own: Vec<_> = own.iter().map(|(name, link)| link.state(now, name)).collect();
            let states = lsdb.iter().flat_map(|advert| &advert.record.links).chain(&own);
            let mut differing = [false; TOP];
            for &(level, _) in states.flat_map(|state| &state.lower) {
                differing.iter_mut().skip(level.into()).take(1).for_each(|differs| *differs = true);
            }
            differing
        });
        (level..TOP).find(|&level| differing[level]).unwrap_or(TOP)
    }

    pub(crate) fn tree(
        &mut self,
        level: usize,
        date: Duration,
        constraints: &Constraints,
        build: impl FnOnce() -> Graph,
    ) -> (&Graph, &Tree) {
        let (graph, trees) = self.by_level[level].get_or_insert_with(|| (build(), BTreeMap::new()));
        if graph.move_to(date) {
            trees.clear();
        }
        if !trees.contains_key(constraints) {
            if trees.len() == TREES {
                trees.pop_last();
            }
            trees.insert(constraints.clone(), Tree::grow(graph, constraints));
        }
        (graph, &trees[constraints])
    }

    pub(crate) fn valid_until(&self) -> Option<Time> {
        self.by_level.iter().flatten().filter_map(|(graph, _)| graph.valid_until).min()
    }
}
