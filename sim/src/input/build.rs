//! Makes the choices that a scenario leaves to the seed.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::error::Flaw;
use super::graph::Graph;
use super::mesh::{Atlas, assemble};
use super::scenario::{Scenario, or_default};
use super::topology::{PlanFigures, Topology};
use super::values::{Given, Share};
use super::{events, links, sites, traffic};
use crate::experiment::{Event, Experiment};

/// An experiment, and what its user should know of how it was made.
#[derive(Debug)]
pub struct Built {
    /// What to run.
    pub experiment: Experiment,
    /// What its contact plan held, if it has one.
    pub plan: Option<PlanFigures>,
    /// About how many messages it sends.
    pub messages: u64,
    /// Where it differs from what was asked for.
    pub remarks: Vec<String>,
}

/// Each kind of choice has its own numbers, so that a sweep over one setting changes nothing else.
#[derive(Clone, Copy)]
enum Draw {
    // The engine has the streams from 0 up.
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
    let (mut topology, directory) = assemble(&scenario.topology, file, &mut Draw::Topology.rng(seed))?;
    let mut remarks = Vec::new();
    if let Some(PlanFigures { contacts, one_way_contacts: one_way @ 1.. }) = topology.plan {
        remarks.push(format!("{one_way} of {contacts} contacts are one-way and were left out: a link needs both directions open at once"));
    }
    if scenario.topology.leaves {
        let graph = Graph::of(&topology);
        topology
            .sites
            .iter_mut()
            .enumerate()
            .for_each(|(index, site)| site.spec.leaf = graph.is_outer(index));
        if !topology.sites.iter().any(|site| site.spec.leaf) {
            remarks.push("leaves = true makes no leaf: no site hangs by a single link".into());
        }
    }
    sites::configure(scenario, &directory, &mut topology.sites)?;

    let atlas = Atlas::new(&directory, &topology);
    let links = links::configure(scenario, &topology, &atlas, &mut Draw::Outages.rng(seed))?;
    let mut events = events::expand(&scenario.event, &atlas)?;
    if let Some(dead) = &scenario.dead {
        let (Given(Share(share)), spare) = (dead.share, atlas.graph.spare(&mut Draw::Dead.rng(seed)));
        let wanted = (share * links.len() as f64).round() as usize;
        if wanted > spare.len() {
            remarks.push(format!(
                "dead.share asks for {wanted} links, but only {} can die with no site cut off",
                spare.len()
            ));
        }
        events.extend(spare.into_iter().take(wanted).map(|link| (or_default(dead.at), Event::Cut(link))));
    }

    let until = scenario.until.map(|Given(until)| until);
    let (traffic, messages) = traffic::expand(&scenario.traffic, &directory, until)?;
    let withhold_timetables = scenario.timetable == Some(false);
    let experiment =
        Experiment { name, sites: topology.sites, links, events, traffic, until, withhold_timetables };
    Ok(Built { experiment, plan: topology.plan, messages, remarks })
}
