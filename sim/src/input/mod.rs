//! Turns scenario files, topologies, contact plans and command-line settings into experiments.
//!
//! A [`Study`] is what one `waypost sim` command asks for. It has a [`Variant`] for each file and combination of
//! settings, and a variant with a seed gives an [`Experiment`](crate::experiment::Experiment). Bad input gives an
//! [`InputError`] that names the file and line, or the flag.

mod build;
mod encoding;
mod error;
mod events;
mod file;
mod generate;
mod gml;
mod graph;
mod graphml;
mod hdtn;
mod ion;
mod layers;
pub mod limits;
mod links;
mod mesh;
mod nodes;
mod plan;
mod remarks;
mod scenario;
mod sites;
mod sweep;
#[cfg(test)]
mod tests;
mod topology;
mod traffic;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use build::Built;
use error::Flaw;
pub use error::InputError;
use file::Content;
use layers::{Layer, Layers};
pub use sweep::{Choice, Setting, SettingError};
pub use topology::PlanFigures;
use topology::Topology;

/// The example scenario that `waypost sim example` prints. It runs as it is, and its comments explain the keys.
pub const EXAMPLE: &str = include_str!("example.toml");

/// The input files, and the overrides to apply to each. Later fields override earlier ones.
#[derive(Clone, Debug, Default)]
pub struct Study {
    /// Scenarios, topologies and contact plans.
    pub files: Vec<PathBuf>,
    /// A scenario to apply to each file.
    pub scenario: Option<PathBuf>,
    /// Whether to replace the traffic by one small message from every site to every other.
    pub all_pairs: bool,
    /// When to stop, as the user typed it.
    pub until: Option<String>,
    /// Keys to set or sweep.
    pub settings: Vec<Setting>,
}

/// One file with one value for each setting.
#[derive(Debug)]
pub struct Variant {
    /// The file's path, as the user gave it.
    pub file: PathBuf,
    /// The value of each setting.
    pub choices: Vec<Choice>,
    layers: Vec<Arc<Layer>>,
    topology: Option<Arc<Topology>>,
}

impl Study {
    /// Reads the files, and makes a variant of each for every combination of the settings.
    pub fn variants(&self) -> Result<Vec<Variant>, InputError> {
        let combinations = sweep::combinations(&self.settings, self.files.len())?;
        let shared = self.scenario.as_deref().map(|path| match file::read(path)? {
            Content::Scenario(text) => Layer::file(path, text).map(Arc::new),
            Content::Topology(_) => Err(InputError::new(
                path.display(),
                "this file is a topology or a contact plan, not a scenario; give it without --scenario",
            )),
        });
        let shared = shared.transpose()?;
        let all_pairs = self.all_pairs.then(|| Layer::flag("--traffic all-pairs".into(), "traffic", "{}"));
        let until = self.until.as_ref().map(|time| Layer::flag(format!("--until {time}"), "until", time));
        let flags: Vec<_> = all_pairs.into_iter().chain(until).map(Arc::new).collect();

        let (mut variants, mut topologies) = (Vec::new(), BTreeMap::new());
        for file in &self.files {
            let (layers, topology) = match file::read(file)? {
                Content::Scenario(text) => ([Some(Arc::new(Layer::file(file, text)?)), shared.clone()], None),
                Content::Topology(topology) => {
                    ([shared.clone(), Some(Arc::new(Layer::OWN_TOPOLOGY))], Some(Arc::new(topology)))
                }
            };
            for choices in &combinations {
                let set = |Choice { key, value, .. }: &Choice| {
                    Arc::new(Layer::flag(format!("--set {key}={value}"), key, value))
                };
                let layers =
                    layers.iter().flatten().chain(&flags).cloned().chain(choices.iter().map(set)).collect();
                let mut variant = Variant {
                    file: file.clone(),
                    choices: choices.clone(),
                    layers,
                    topology: topology.clone(),
                };
                variant.read_topology(&mut topologies)?;
                variants.push(variant);
            }
        }
        Ok(variants)
    }
}

impl Variant {
    fn layers(&self) -> Layers<'_> {
        Layers(self.layers.iter().map(Arc::as_ref).collect())
    }

    /// Reads the topology file that the scenario names, if any. `known` caches the files that have been read.
    fn read_topology(&mut self, known: &mut BTreeMap<PathBuf, Arc<Topology>>) -> Result<(), InputError> {
        let layers = self.layers();
        let table = layers.scenario()?.topology;
        let Some(named) = &table.file else {
            let names_sites = table.sites.is_some() || !table.links.is_empty();
            if self.topology.is_none() && table.generator.is_none() && !names_sites {
                let remedy =
                    "this scenario has no sites; add a [topology], or apply it to one with --scenario";
                return Err(InputError::new(self.file.display(), remedy));
            }
            return Ok(());
        };
        let refuse = |cause: String| layers.error(Flaw::of(named, cause));
        if self.topology.is_some() {
            return Err(refuse(format!(
                "topology.file cannot be set, because {} is already the topology",
                self.file.display()
            )));
        }
        let path = layers.resolve(named);
        if !known.contains_key(&path) {
            let Content::Topology(topology) = file::read(&path).map_err(|error| refuse(error.to_string()))?
            else {
                return Err(refuse(format!("{} is a scenario, not a topology or a plan", path.display())));
            };
            known.insert(path.clone(), Arc::new(topology));
        }
        self.topology = known.get(&path).cloned();
        Ok(())
    }

    /// Builds the experiment for one seed.
    pub fn build(&self, seed: u64) -> Result<Built, InputError> {
        let layers = self.layers();
        let scenario = layers.scenario()?;
        let stem = self.file.file_stem().map_or(self.file.as_path(), Path::new);
        let name = scenario.name.clone().unwrap_or_else(|| stem.display().to_string());
        build::build(&scenario, name, self.topology.as_deref(), seed).map_err(|flaw| layers.error(flaw))
    }
}
