//! A cache of graphs and shortest-path trees. They are computed on demand, and the router drops them all when a link
//! between relays changes.

use std::collections::BTreeMap;

use crate::Time;
use crate::graph::Graph;
use crate::metric::{LEVELS, TOP};
use crate::spf::{Constraints, Tree};
use crate::view::View;

/// The most trees that are cached for one level, each for a different set of constraints.
const TREES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct PathCache {
    /// For each level, whether some link treats it differently from the level above.
    differing: Option<[bool; TOP]>,
    by_level: [Option<(Graph, BTreeMap<Constraints, Tree>)>; LEVELS],
}

impl PathCache {
    /// The highest level that has the same graph as the view's. If no link excludes any level, all share one graph.
    fn highest_equivalent(&mut self, &View { now, level, own, lsdb, .. }: &View<'_>) -> usize {
        let differing = self.differing.get_or_insert_with(|| {
            let own: Vec<_> = own.relays().filter_map(|name| Some(own.get(name)?.state(now, name))).collect();
            let states = lsdb.common().flat_map(|signed| &signed.record.links).chain(&own);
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

    pub(crate) fn tree(&mut self, view: &View<'_>, constraints: &Constraints) -> (&Graph, &Tree) {
        let level = self.highest_equivalent(view);
        let build = || (Graph::build(&View { level, ..*view }), BTreeMap::new());
        let (graph, trees) = self.by_level[level].get_or_insert_with(build);
        if graph.move_to(view.date) {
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
