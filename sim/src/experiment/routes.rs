//! Measures the routes that the agents converge on in a topology, for `waypost sim routes`.
//!
//! Every link is up and costs 1, so the figures can be compared with the graph's shortest paths.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::model::Experiment;
use crate::world::{Line, LinkSpec, SiteSpec, World};

/// How long the links must be silent before routing counts as converged. This is longer than a site ever delays a
/// routing update.
const SILENCE: Duration = Duration::from_secs(10);

/// The result of following the agents' next hops between every pair of sites. The field names are those of the JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct RouteFigures {
    /// The number of sites.
    pub sites: u64,
    /// The number of links.
    pub links: u64,
    /// The number of ordered pairs of sites for which the next hops lead from the first to the second.
    pub reachable_pairs: u64,
    /// The total number of hops over all reachable pairs.
    pub sum_hops: u64,
    /// The greatest number of hops for any reachable pair.
    pub diameter_hops: u64,
}

/// Runs the agents until routing converges, with every link up at a cost of 1 and no site a leaf.
pub fn routes(experiment: &Experiment) -> RouteFigures {
    let mut world = World::new(0);
    let nodes: Vec<_> =
        experiment.sites.iter().map(|site| world.add_site(SiteSpec::new(site.spec.name.clone()))).collect();
    for link in &experiment.links {
        let link = world.add_link(LinkSpec::new(link.ends.map(|end| nodes[end]), 1));
        world.open(link, [Line::default(); 2]);
    }
    loop {
        let frames = world.frames();
        world.run_for(SILENCE);
        if world.frames() == frames {
            break;
        }
    }

    let index: BTreeMap<_, _> = experiment.sites.iter().map(|site| &site.spec.name).zip(0..).collect();
    let mut next_hops = vec![vec![None; nodes.len()]; nodes.len()];
    for (from, &node) in nodes.iter().enumerate() {
        for route in world.core(node).map(|core| core.routes()).unwrap_or_default() {
            let to: usize = index[&route.site];
            next_hops[to][from] = Some(index[&route.path[0]]).filter(|_| route.up);
        }
    }
    let mut figures = RouteFigures {
        sites: nodes.len() as u64,
        links: experiment.links.len() as u64,
        ..Default::default()
    };
    for (to, next_hop) in next_hops.iter().enumerate() {
        for from in (0..nodes.len()).filter(|&from| from != to) {
            // A path with more hops than there are sites has a loop.
            let mut path = std::iter::successors(Some(from), |&at| next_hop[at]).take(nodes.len());
            if let Some(hops) = path.position(|at| at == to) {
                figures.reachable_pairs += 1;
                figures.sum_hops += hops as u64;
                figures.diameter_hops = figures.diameter_hops.max(hops as u64);
            }
        }
    }
    figures
}
