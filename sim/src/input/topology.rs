//! [`Topology`]: the sites and links that a file or generator gives, before a scenario's settings are applied.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use waypost_mcl::SiteName;

use super::limits::{LINKS, SITES};
use crate::experiment::{Contact, Site};
use crate::world::SiteSpec;

/// The sites and links from a file or a generator.
#[derive(Clone, Debug, Default)]
pub(super) struct Topology {
    pub(super) sites: Vec<Site>,
    /// The links, keyed by their ends with the lower index first. A link from a contact plan has its contacts.
    pub(super) links: BTreeMap<[usize; 2], Option<Vec<Contact>>>,
    pub(super) plan: Option<PlanFigures>,
    /// What the file's reader left out, merged, renamed or guessed.
    pub(super) remarks: Vec<String>,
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

#[cfg(test)]
impl Topology {
    /// A summary for tests: each site as `name=label`, and then each link.
    pub(super) fn outline(&self) -> String {
        let sites = self.sites.iter().map(|site| format!("{}={}", site.spec.name, site.label));
        sites.chain(self.links.keys().map(|[a, b]| format!("{a}-{b}"))).collect::<Vec<_>>().join(", ")
    }

    /// The contacts of the first link, each with the rate and light time of both directions.
    pub(super) fn first_contacts(&self) -> Vec<String> {
        let show = |Contact { from, to, lines: [out, back] }: &Contact| {
            format!("{from:?}-{to:?} {} {:?}, {} {:?}", out.rate, out.delay, back.rate, back.delay)
        };
        self.links.values().take(1).flatten().flatten().map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_follows_the_great_circle() {
        assert_eq!(fibre_delay([-0.13, 51.51], [-74.01, 40.71]).as_millis(), 27);
        assert_eq!(fibre_delay([0.0, 0.0], [180.0, 0.0]).as_millis(), 100);
    }
}
