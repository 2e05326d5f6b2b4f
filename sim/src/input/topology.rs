//! [`Topology`]: the sites and links that a file or generator gives, before a scenario's settings are applied.
//!
//! This module also has what the GraphML and GML readers share: their nodes and edges, and the choice of site names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use waypost_mcl::SiteName;

use super::error::Flaw;
use super::limits::{LABEL, LINKS, SITES};
use crate::experiment::{Contact, Site};
use crate::world::SiteSpec;

/// The sites and links from a file or a generator.
#[derive(Clone, Debug, Default)]
pub(super) struct Topology {
    pub(super) sites: Vec<Site>,
    /// The links, keyed by their ends with the lower index first. A link from a contact plan has its contacts.
    pub(super) links: BTreeMap<[usize; 2], Option<Vec<Contact>>>,
    pub(super) plan: Option<PlanFigures>,
}

/// The counts of contacts in a contact plan. The field names are those of the JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PlanFigures {
    /// The number of contacts, each for one direction. Loopback, registration, hypothetical and empty contacts are not
    /// counted.
    pub contacts: u64,
    /// How many contacts were left out because the reverse direction is never open at the same time.
    pub one_way_contacts: u64,
}

impl Topology {
    /// Adds a site. The caller must ensure that the name is unique.
    pub(super) fn add_site(&mut self, name: SiteName) -> Result<&mut Site, String> {
        if self.sites.len() == SITES {
            return Err(too_many_sites());
        }
        Ok(self.sites.push_mut(Site { label: name.to_string(), spec: SiteSpec::new(name), position: None }))
    }

    /// Adds a site that a scenario names.
    pub(super) fn add_named(&mut self, text: &str) -> Result<(), String> {
        let name = text.parse().map_err(|cause| format!("{text:?} is not a valid site name: {cause}"))?;
        if self.sites.iter().any(|site| site.spec.name == name) {
            return Err(format!("there is a site called {text:?} already; choose another name"));
        }
        self.add_site(name).map(drop)
    }

    /// Adds the sites and links of a generated topology.
    pub(super) fn append(&mut self, other: &Self) -> Result<(), String> {
        let first = self.sites.len();
        other.sites.iter().try_for_each(|site| self.add_named(site.spec.name.as_str()))?;
        other.links.keys().try_for_each(|[a, b]| self.join(first + a, first + b))
    }

    /// Links two sites, unless they are linked already or are the same.
    pub(super) fn join(&mut self, a: usize, b: usize) -> Result<(), String> {
        if a != b {
            self.links.entry([a.min(b), a.max(b)]).or_default();
        }
        if self.links.len() > LINKS {
            return Err(format!("there are more than {LINKS} links, which is the limit"));
        }
        Ok(())
    }
}

pub(super) fn too_many_sites() -> String {
    format!("there are more than {SITES} sites, which is the limit")
}

/// How long light takes through optical fibre along the great circle between two `[longitude, latitude]` positions.
pub(super) fn fibre_delay(a: [f64; 2], b: [f64; 2]) -> Duration {
    const EARTH_RADIUS_KM: f64 = 6371.0;
    const KM_PER_S: f64 = 299_792.458 * 2.0 / 3.0;
    let ([east_a, north_a], [east_b, north_b]) = (a.map(f64::to_radians), b.map(f64::to_radians));
    let haversine = |angle: f64| (angle / 2.0).sin().powi(2);
    let chord = haversine(north_b - north_a) + north_a.cos() * north_b.cos() * haversine(east_b - east_a);
    let seconds = 2.0 * chord.clamp(0.0, 1.0).sqrt().asin() * EARTH_RADIUS_KM / KM_PER_S;
    // Round to whole microseconds, so that the result is the same with every maths library.
    Duration::from_micros((seconds * 1e6).round() as u64)
}

/// A node as GraphML and GML give it.
#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) at: usize,
    pub(super) id: Option<String>,
    label: Option<String>,
    /// The name to use if the node has no label.
    caption: Option<String>,
    longitude: Option<f64>,
    latitude: Option<f64>,
}

impl Node {
    pub(super) fn at(at: usize) -> Self {
        Self { at, ..Self::default() }
    }

    /// Records an attribute, if it is a label, name or coordinate. An invalid coordinate counts as missing.
    pub(super) fn set(&mut self, attribute: &str, value: &str) {
        let is = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(attribute));
        let text = || Some(value.trim().chars().take(LABEL).collect::<String>()).filter(|it| !it.is_empty());
        let degrees = |limit: f64| value.trim().parse().ok().filter(|degrees: &f64| degrees.abs() <= limit);
        if is(&["label"]) {
            self.label = text();
        } else if is(&["name"]) {
            self.caption = text();
        } else if is(&["longitude", "lon", "long", "lng"]) {
            self.longitude = degrees(180.0);
        } else if is(&["latitude", "lat"]) {
            self.latitude = degrees(90.0);
        }
    }

    fn title(&self) -> Option<&str> {
        self.label.as_deref().or(self.caption.as_deref())
    }
}

/// An edge as GraphML and GML give it.
#[derive(Debug, Default)]
pub(super) struct Edge {
    pub(super) at: usize,
    /// The ids of the source and target nodes.
    pub(super) ends: [Option<String>; 2],
}

/// Turns `text` into a valid site name, if possible, by joining its words with hyphens.
fn name_from(text: &str) -> Option<SiteName> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").parse().ok()
}

/// A unique site name for each node: from its label if no other label gives the same name, else from its id, else
/// `site-N`.
fn names(nodes: &[Node]) -> Vec<SiteName> {
    let wanted: Vec<_> = nodes.iter().map(|node| node.title().and_then(name_from)).collect();
    let mut claims = BTreeMap::<_, usize>::new();
    wanted.iter().flatten().for_each(|name| *claims.entry(name).or_default() += 1);
    let mut taken: BTreeSet<_> = claims.keys().map(|&name| name.clone()).collect();
    let mut spare = (1..).filter_map(|number: usize| name_from(&format!("site-{number}")));
    let name = |(node, wanted): (&Node, &Option<SiteName>)| {
        wanted.clone().filter(|name| claims[name] == 1).unwrap_or_else(|| {
            let mut candidates = node.id.as_deref().and_then(name_from).into_iter().chain(&mut spare);
            candidates.find(|name| taken.insert(name.clone())).expect("the spare names are endless")
        })
    };
    nodes.iter().zip(&wanted).map(name).collect()
}

/// Makes every node a site, and every edge a two-way link. Parallel edges become one link, and self-loops are ignored.
pub(super) fn from_graph(nodes: &[Node], edges: &[Edge]) -> Result<Topology, Flaw> {
    if let Some(excess) = nodes.get(SITES) {
        return Err(Flaw::new(excess.at, too_many_sites()));
    }
    let (mut topology, mut by_id) = (Topology::default(), BTreeMap::new());
    for (index, (node, name)) in nodes.iter().zip(names(nodes)).enumerate() {
        let id = node.id.as_deref().ok_or_else(|| Flaw::new(node.at, "this node has no id; give it one"))?;
        if by_id.insert(id, index).is_some() {
            return Err(Flaw::new(node.at, format!("an earlier node has the id {id:?}; ids must differ")));
        }
        let site = topology.add_site(name).map_err(|cause| Flaw::new(node.at, cause))?;
        site.label = node.title().unwrap_or(id).chars().take(LABEL).collect();
        site.position = node.longitude.zip(node.latitude).map(Into::into);
    }
    for edge in edges {
        let end = |side: usize, role: &str| {
            let id = edge.ends[side].as_deref().ok_or_else(|| format!("this edge has no {role}"))?;
            by_id
                .get(id)
                .copied()
                .ok_or_else(|| format!("this edge's {role} is {id:?}, but no node has that id"))
        };
        let mut join = || topology.join(end(0, "source")?, end(1, "target")?);
        join().map_err(|cause| Flaw::new(edge.at, cause))?;
    }
    Ok(topology)
}

#[cfg(test)]
impl Topology {
    /// A summary for tests: each site as `name=label`, and then each link.
    pub(super) fn outline(&self) -> String {
        let sites = self.sites.iter().map(|site| format!("{}={}", site.spec.name, site.label));
        sites.chain(self.links.keys().map(|[a, b]| format!("{a}-{b}"))).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_unique_labels_become_site_names() {
        let node = |(id, label): (&str, &str)| {
            let mut node = Node { id: Some(id.into()), ..Node::default() };
            node.set("Label", label);
            node
        };
        let given = [("0", "New York "), ("1", "None"), ("2", "none"), ("3", "?"), ("4", "All"), ("5", "1")];
        let names: Vec<_> = names(&given.map(node)).iter().map(SiteName::to_string).collect();
        assert_eq!(names, ["new-york", "site-1", "2", "3", "4", "1"]);
    }

    #[test]
    fn delay_follows_the_great_circle() {
        assert_eq!(fibre_delay([-0.13, 51.51], [-74.01, 40.71]).as_millis(), 27);
        assert_eq!(fibre_delay([0.0, 0.0], [180.0, 0.0]).as_millis(), 100);
    }
}
