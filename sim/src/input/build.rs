//! Builds an [`Experiment`] from a parsed scenario and a seed.
//!
//! The seed decides everything that the scenario leaves to chance: a generated topology, the availability of each link,
//! and which links are dead.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::error::Flaw;
use super::graph::Graph;
use super::limits::MAP_ENTRIES;
use super::mesh::{LinkIndex, assemble};
use super::scenario::{Scenario, or_default};
use super::topology::{PlanFigures, Topology};
use super::values::{Parsed, Share};
use super::{events, links, sites, traffic};
use crate::experiment::{Event, Experiment};

/// An experiment, with what the user should know about how it was built.
#[derive(Debug)]
pub struct Built {
    /// The experiment to run.
    pub experiment: Experiment,
    /// The figures of the contact plan, if the topology came from one.
    pub plan: Option<PlanFigures>,
    /// An estimate of how many messages the experiment sends.
    pub messages: u64,
    /// Warnings about where the experiment differs from what was asked for.
    pub remarks: Vec<String>,
}

/// Each kind of choice has its own random stream, so that a sweep over one setting changes nothing else.
#[derive(Clone, Copy)]
enum Draw {
    // The streams from 0 upward are used while the experiment runs.
    Topology = 1 << 30,
    Outages,
    Dead,
}

impl Draw {
    fn rng(self, seed: u64) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(self as u64);
        rng
    }
}

pub(super) fn build(
    scenario: &Scenario,
    name: String,
    file: Option<&Topology>,
    seed: u64,
) -> Result<Built, Flaw> {
    let (mut topology, site_index) = assemble(&scenario.topology, file, &mut Draw::Topology.rng(seed))?;
    let mut remarks = std::mem::take(&mut topology.remarks);
    if let Some(file) = &scenario.topology.file {
        // These remarks give lines of the topology file, and the caller names only the scenario.
        remarks.iter_mut().for_each(|remark| *remark = format!("{}: {remark}", file.get_ref().display()));
    }
    if scenario.topology.leaves {
        let graph = Graph::of(&topology);
        topology
            .sites
            .iter_mut()
            .enumerate()
            .for_each(|(index, site)| site.spec.leaf = graph.is_outer(index));
        if !topology.sites.iter().any(|site| site.spec.leaf) {
            remarks.push(
                "leaves = true has no effect: no site has a single link, to a neighbour that has others"
                    .into(),
            );
        }
    }
    sites::configure(scenario, &site_index, &mut topology.sites)?;
    let (all, relays) = (topology.sites.len(), topology.sites.iter().filter(|site| !site.spec.leaf).count());
    if all * relays > MAP_ENTRIES {
        let most = MAP_ENTRIES / all;
        let cause = format!(
            "{relays} of the {all} sites relay, and in a mesh of that size the limit is {most}; make more of them leaves"
        );
        return Err(Flaw::new(scenario.topology.size.as_ref().map_or(0, |size| size.span().start), cause));
    }

    let link_index = LinkIndex::new(&site_index, &topology);
    let links = links::configure(scenario, &topology, &link_index, &mut Draw::Outages.rng(seed))?;
    let mut events = events::expand(&scenario.event, &link_index)?;
    if let Some(dead) = &scenario.dead {
        let (Parsed(Share(share)), spare) = (dead.share, link_index.graph.spare(&mut Draw::Dead.rng(seed)));
        let wanted = (share * links.len() as f64).round() as usize;
        if wanted > spare.len() {
            remarks.push(format!(
                "dead.share asks for {wanted} links, but only {} can fail without cutting a site off",
                spare.len()
            ));
        }
        events.extend(spare.into_iter().take(wanted).map(|link| (or_default(dead.at), Event::Cut(link))));
    }

    let until = scenario.until.map(|Parsed(until)| until);
    let (traffic, messages) = traffic::expand(&scenario.traffic, &site_index, until)?;
    let withhold_timetables = scenario.timetable == Some(false);
    let experiment =
        Experiment { name, sites: topology.sites, links, events, traffic, until, withhold_timetables };
    Ok(Built { experiment, plan: topology.plan, messages, remarks })
}
