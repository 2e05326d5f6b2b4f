//! A cache of graphs and shortest-path trees. They are computed on demand, and the router drops them all when a link or
//! a record changes.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::adjacency::Adjacencies;
use crate::graph::Graph;
use crate::lsdb::Lsdb;
use crate::metric::{LEVELS, TOP};
use crate::spf::{Constraints, Tree};

/// The most trees that are cached for one level, each for a different set of constraints.
const TREES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct PathCache {
    /// For each level, whether some link treats it differently from the level above.
    differing: Option<[bool; TOP]>,
    by_level: [Option<(Graph, BTreeMap<Constraints, Tree>)>; LEVELS],
}

impl PathCache {
    /// The highest level that has the same graph as `level`. If no link excludes any level, all share one graph.
    pub(crate) fn highest_equivalent(
        &mut self,
        now: Time,
        level: usize,
        own: &Adjacencies,
        lsdb: &Lsdb,
    ) -> usize {
        let differing = self.differing.get_or_insert_with(|| {
            let own: Vec<_> = own.iter().map(|(name, link)| link.state(now, name)).collect();
            let states = lsdb.iter().flat_map(|signed| &signed.record.links).chain(&own);
            let mut differing = [false; TOP];
            for &(level, _) in states.flat_map(|state| &state.lower) {
                if let Some(differs) = differing.get_mut(usize::from(level)) {
                    *differs = true;
                }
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
