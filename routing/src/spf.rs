//! The shortest-path search. It prefers the earliest arrival, then the fewest links that are down, then the lowest
//! cost, and then the fewest hops.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::graph::{Edge, Graph, Node, Stub};
use crate::{Epoch, SiteName, at_most};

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

impl Step {
    /// The step that follows this one, which has the index `index`, over an edge.
    fn over(self, index: usize, edge: &Edge, graph: &Graph, constraints: &Constraints) -> Option<Self> {
        let date = (!constraints.untimed).then_some(graph.date);
        Some(Self {
            wait: edge.transit.arrival(date, self.wait)?,
            down: self.down + u32::from(!edge.transit.is_live()),
            cost: self.cost + u64::from(edge.cost),
            hops: self.hops + 1,
            node: edge.to,
            passed: self.passed,
            previous: Some(index),
        })
    }
}

/// The best paths from the root to every relay, under one set of constraints.
#[derive(Debug)]
pub(crate) struct Tree {
    /// The steps from the best to the worst, each with the index of the one before it that ends at the same node.
    steps: Vec<(Step, Option<usize>)>,
    /// For each node, the index of the last step that ends there.
    last: Vec<Option<usize>>,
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
        let mut tree = Self { steps: Vec::new(), last: vec![None; graph.sites.len()] };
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
            tree.steps.push((step, tree.last[step.node].replace(index)));
            if max_hops == Some(step.hops) {
                continue;
            }
            for edge in &graph.sites[step.node].edges {
                if avoid.contains(&edge.to) || is_dominated(fewest_hops[step.passed][edge.to], step.hops + 1)
                {
                    continue;
                }
                frontier.extend(step.over(index, edge, graph, constraints).map(Reverse));
            }
        }
        tree
    }

    /// The steps that end at a node after passing so many of the `via` sites, with their indexes, the best last.
    fn ending_at(&self, node: Node, passed: usize) -> impl Iterator<Item = (usize, Step)> {
        let indexes = std::iter::successors(self.last[node], |&index| self.steps[index].1);
        indexes.map(|index| (index, self.steps[index].0)).filter(move |(_, step)| step.passed == passed)
    }

    /// The best path to a node, under the constraints that the tree was grown with.
    pub(crate) fn path(&self, graph: &Graph, to: Node, constraints: &Constraints) -> Option<Path> {
        let (_, last) = self.ending_at(to, constraints.via.len()).last()?;
        let site = &graph.sites[to];
        (last.hops > 0).then(|| self.trace(graph, last, (&site.name, site.epoch)))
    }

    /// The best path to a leaf, which is the best of the paths to its relays once the last hop is added.
    pub(crate) fn path_to_leaf(
        &self,
        graph: &Graph,
        leaf: &Stub<'_>,
        constraints: &Constraints,
    ) -> Option<Path> {
        let Constraints { via, avoid, max_hops, .. } = constraints;
        let passed = via.len() - via.iter().rev().take_while(|stop| *stop == leaf.name).count();
        let has_hop_left = |(_, step): &(_, Step)| max_hops.is_none_or(|most| step.hops < most.into());
        let candidates = leaf.edges.iter().flat_map(|edge| {
            let steps = self.ending_at(edge.to, passed).filter(has_hop_left);
            steps.filter_map(move |(index, step)| step.over(index, edge, graph, constraints))
        });
        let last = candidates.min_by_key(|step| Step { node: 0, ..*step })?;
        (!avoid.contains(leaf.name)).then(|| self.trace(graph, last, (leaf.name, leaf.epoch)))
    }

    /// The path whose `last` step ends at the site `to`.
    fn trace(&self, graph: &Graph, last: Step, to: (&SiteName, Option<Epoch>)) -> Path {
        let previous = |step: &Step| step.previous.map(|index| self.steps[index].0);
        let between = std::iter::successors(previous(&last), previous).filter(|step| step.hops > 0);
        let between = between.map(|step| (&graph.sites[step.node].name, graph.sites[step.node].epoch));
        let (mut sites, mut hasher) = (Vec::with_capacity(last.hops as usize), DefaultHasher::new());
        for site in [to].into_iter().chain(between) {
            site.hash(&mut hasher);
            sites.push(site.0.clone());
        }
        sites.reverse();
        Path { sites, up: last.down == 0, wait: last.wait, cost: last.cost, fingerprint: hasher.finish() }
    }
}
