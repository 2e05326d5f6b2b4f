//! The shortest-path search. It prefers the earliest arrival, then the fewest links that are down, then the lowest
//! cost, and then the fewest hops.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Node};
use crate::{SiteName, at_most};

/// The most sites that [`Constraints`] may name in each list.
pub const CONSTRAINT_SITES: usize = 16;

/// The constraints on the rest of a parcel's path.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Constraints {
    /// The sites that the parcel must still pass, in order.
    #[serde(deserialize_with = "at_most::<_, _, CONSTRAINT_SITES>")]
    pub via: Vec<SiteName>,
    /// The sites that the parcel must not pass.
    #[serde(deserialize_with = "at_most::<_, _, CONSTRAINT_SITES>")]
    pub avoid: Vec<SiteName>,
    /// How many more links the parcel may cross.
    pub max_hops: Option<u8>,
    /// Whether to route by the map and outages alone, without timetables or fallbacks. Sites whose clocks differ read
    /// timetables differently, and could pass a parcel back and forth for ever. They do agree about outages.
    pub untimed: bool,
}

impl Constraints {
    /// Removes `site` from the front of the sites to pass.
    pub fn pass(&mut self, site: &SiteName) {
        let passed = self.via.iter().take_while(|stop| *stop == site).count();
        self.via.drain(..passed);
    }

    /// Updates the constraints for a parcel that crosses a link to `site`.
    pub fn cross_to(&mut self, site: &SiteName) {
        self.max_hops = self.max_hops.map(|hops| hops.saturating_sub(1));
        self.pass(site);
    }
}

/// A path from this site to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// The sites on the path, from the next hop to the last site. Never empty.
    pub sites: Vec<SiteName>,
    /// Whether every link on the path is up.
    pub up: bool,
    /// How long a parcel should expect to wait for the links, judging by their timetables or outages.
    pub wait: Duration,
    /// The sum of the links' costs.
    pub cost: u64,
    /// A hash that changes when the path changes, or when one of its sites restarts.
    pub fingerprint: u64,
}

/// The end of a candidate path. The fields are in order of preference, so the derived ordering ranks paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Step {
    /// How long a parcel that left at once should take to get here.
    wait: Duration,
    /// The number of links on the path that are not live.
    down: u32,
    cost: u64,
    hops: u32,
    node: Node,
    /// How many of the `via` sites the path has passed.
    passed: usize,
    previous: Option<usize>,
}

/// The best path from the root to every site, under one set of constraints.
#[derive(Debug)]
pub(crate) struct Tree {
    steps: Vec<Step>,
    best: Vec<Option<usize>>,
}

impl Tree {
    /// Runs Dijkstra's search, in which a state is a site and the number of `via` sites passed.
    ///
    /// With a limit on hops, a state is visited again whenever a costlier path reaches it in fewer hops, because only
    /// that path may have enough hops left.
    pub(crate) fn grow(graph: &Graph, constraints: &Constraints) -> Self {
        let via: Vec<_> = constraints.via.iter().map(|site| graph.node(site)).collect();
        let avoid: Vec<_> = constraints.avoid.iter().filter_map(|site| graph.node(site)).collect();
        let max_hops = constraints.max_hops.map(u32::from);
        let mut tree = Self { steps: Vec::new(), best: vec![None; graph.sites.len()] };
        let mut fewest_hops = vec![vec![None; graph.sites.len()]; via.len() + 1];
        let start = Step {
            wait: Duration::ZERO,
            down: 0,
            cost: 0,
            hops: 0,
            node: graph.root,
            passed: 0,
            previous: None,
        };
        let mut frontier = BinaryHeap::from([Reverse(start)]);

        while let Some(Reverse(mut step)) = frontier.pop() {
            step.passed += via[step.passed..].iter().take_while(|&&stop| stop == Some(step.node)).count();
            let is_dominated =
                |fewest: Option<u32>, hops| fewest.is_some_and(|fewest| max_hops.is_none() || fewest <= hops);
            if is_dominated(fewest_hops[step.passed][step.node], step.hops) {
                continue;
            }
            fewest_hops[step.passed][step.node] = Some(step.hops);
            let index = tree.steps.len();
            tree.steps.push(step);
            if step.passed == via.len() {
                tree.best[step.node].get_or_insert(index);
            }
            if !graph.relays(step.node) || max_hops == Some(step.hops) {
                continue;
            }
            for edge in &graph.sites[step.node].edges {
                if avoid.contains(&edge.to) || is_dominated(fewest_hops[step.passed][edge.to], step.hops + 1)
                {
                    continue;
                }
                let date = (!constraints.untimed).then_some(graph.date);
                let Some(wait) = edge.transit.arrival(date, step.wait) else { continue };
                frontier.push(Reverse(Step {
                    wait,
                    down: step.down + u32::from(!edge.transit.is_live()),
                    cost: step.cost + u64::from(edge.cost),
                    hops: step.hops + 1,
                    node: edge.to,
                    passed: step.passed,
                    previous: Some(index),
                }));
            }
        }
        tree
    }

    pub(crate) fn path(&self, graph: &Graph, to: &SiteName) -> Option<Path> {
        let last = self.steps[self.best[graph.node(to)?]?];
        let mut sites = Vec::with_capacity(last.hops as usize);
        let mut hasher = DefaultHasher::new();
        let mut step = last;
        while let Some(previous) = step.previous.map(|index| self.steps[index]) {
            let site = &graph.sites[step.node];
            (&site.name, site.epoch).hash(&mut hasher);
            sites.push(site.name.clone());
            step = previous;
        }
        sites.reverse();
        (!sites.is_empty()).then(|| Path {
            sites,
            up: last.down == 0,
            wait: last.wait,
            cost: last.cost,
            fingerprint: hasher.finish(),
        })
    }
}
