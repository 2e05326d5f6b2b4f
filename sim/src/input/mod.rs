//! Turns files and settings into experiments.

mod error;
mod file;
mod gml;
mod graphml;
pub mod limits;
mod plan;
mod topology;

use std::path::Path;

pub use error::InputError;
pub use topology::PlanFigures;

use crate::experiment::{Experiment, Link, Schedule};
use crate::world::Line;

/// Reads a topology or a contact plan, as an experiment with no traffic.
pub fn read(path: &Path) -> Result<(Experiment, Option<PlanFigures>), InputError> {
    let topology = match file::read(path)? {
        file::Content::Topology(topology) => topology,
        file::Content::Scenario(text) => {
            return Err(InputError::new(
                path.display(),
                format!("its {} bytes are not a topology", text.len()),
            ));
        }
    };
    let link = |(ends, contacts): ([usize; 2], Option<_>)| {
        let [a, b] = ends.map(|end| topology.sites[end].position);
        let delay = a.zip(b).map_or(Line::default().delay, |(a, b)| topology::fibre_delay(a, b));
        let schedule = contacts.map_or(Schedule::Always, Schedule::Contacts);
        Link { ends, cost: 10, line: Line { delay, ..Line::default() }, schedule, outages: None }
    };
    let links = topology.links.into_iter().map(link).collect();
    let name = path.display().to_string();
    Ok((Experiment { name, sites: topology.sites, links, ..Experiment::default() }, topology.plan))
}
