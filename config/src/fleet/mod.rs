//! The fleet file, which says what config each group of sites should have.
//!
//! An admin site works out each site's *part* from the file, and sends it only that. The site then [combines](combine) the
//! part with its own `waypost.toml`. Both steps merge tables by the rules in `merging.rs`.

mod differences;
mod merging;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Table};
use waypost_mcl::quic::PeerAddress;
use waypost_mcl::{SiteName, site_pattern};
use wildmatch::WildMatch;

pub use self::differences::differences;
use self::merging::merge;
pub use self::merging::{check_part, combine};
use crate::text::{self, Fault, TomlError};
use crate::{Config, Period};

/// The largest fleet file, in bytes.
pub const FILE_BYTES: u64 = 8 << 20;

/// The largest part for one site, in bytes. It must fit in an ordinary message.
pub const PART_BYTES: usize = 512 << 10;

/// The most patterns with wildcards. Every site's name is matched against each of them.
const PATTERNS: usize = 1000;

/// The shortest `confirm_within`. A link needs some seconds to be dialled and to prove steady.
const SHORTEST_TRIAL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(default = "Period::seconds::<300>")]
    confirm_within: Period,
    #[serde(default)]
    sites: BTreeMap<String, Table>,
}

/// A fleet file that has been checked as far as is possible without the sites' own configs.
pub struct FleetFile {
    /// How long a site may be without the links that it had, before it takes a change back.
    pub confirm_within: Duration,
    /// The tables under patterns with wildcards, the least specific first.
    patterns: Vec<(String, WildMatch, Table)>,
    /// The tables under the names of single sites.
    named: BTreeMap<SiteName, Table>,
}

impl FleetFile {
    /// Parses and checks the text of a fleet file.
    pub fn parse(text: &str) -> Result<Self, TomlError> {
        let Written { confirm_within, sites } = text::from_toml(text)?;
        let mut file =
            Self { confirm_within: confirm_within.get(), patterns: Vec::new(), named: BTreeMap::new() };
        if file.confirm_within < SHORTEST_TRIAL {
            return Err(Fault::new("confirm_within must be at least 1s")
                .within("confirm_within")
                .locate(text));
        }
        for (name, table) in sites {
            file.add(&name, table).map_err(|fault| fault.within(name).within("sites").locate(text))?;
        }
        check_values(text)?;
        // A pattern is the more specific the more literal characters it has, and then the fewer stars.
        file.patterns.sort_by_key(|(pattern, ..)| {
            (
                pattern.len() - pattern.matches(['*', '?']).count(),
                std::cmp::Reverse(pattern.matches('*').count()),
            )
        });
        Ok(file)
    }

    fn add(&mut self, name: &str, table: Table) -> Result<(), Fault> {
        merging::check_keys(&table)?;
        let pattern = site_pattern(name)
            .map_err(|why| Fault::new(format!("{name:?} is no pattern of sites: {why}")))?;
        match name.parse() {
            Ok(site) if self.named.contains_key(&site) => {
                return Err(Fault::new("this site is given twice; keep one"));
            }
            Ok(site) => drop(self.named.insert(site, table)),
            Err(_) if self.patterns.len() == PATTERNS => {
                return Err(Fault::new(format!(
                    "a fleet file may have at most {PATTERNS} patterns; merge some"
                )));
            }
            Err(_) => self.patterns.push((pattern.clone(), WildMatch::new(&pattern), table)),
        }
        Ok(())
    }

    /// The text of a site's part, or `None` if the file says nothing about that site.
    pub fn part_for(&self, site: &SiteName) -> Option<String> {
        let matching = self.patterns.iter().filter(|(_, pattern, _)| pattern.matches(site.as_str()));
        let tables = matching.map(|(.., table)| table).chain(self.named.get(site)).cloned();
        tables.reduce(merge).map(|part| part.to_string())
    }

    /// Whether the file gives any site a `[[peer]]`.
    pub fn sets_peers(&self) -> bool {
        let mut tables = self.patterns.iter().map(|(.., table)| table).chain(self.named.values());
        tables.any(|table| table.keys().any(|key| key.eq_ignore_ascii_case("peer")))
    }

    /// The names and patterns that match none of these sites, and so are probably mistyped.
    pub fn unmatched<'a>(&self, sites: impl Iterator<Item = &'a SiteName> + Clone) -> Vec<String> {
        let known = std::collections::BTreeSet::from_iter(sites.clone());
        let patterns =
            self.patterns.iter().filter(|(_, it, _)| !sites.clone().any(|site| it.matches(site.as_str())));
        let named = self.named.keys().filter(|site| !known.contains(site)).map(SiteName::to_string);
        patterns.map(|(pattern, ..)| pattern.clone()).chain(named).collect()
    }
}

/// The addresses of the `[[peer]]` tables in a part that a site has accepted.
pub fn peers_in(part: &str) -> Vec<PeerAddress> {
    let mut part: Table = text::from_toml(part).unwrap_or_default();
    part.retain(|key, _| key == "peer");
    let peers = text::from_toml::<Config>(&part.to_string()).map(|config| config.peers).unwrap_or_default();
    peers.iter().flat_map(|peer| peer.address.iter().cloned()).collect()
}

/// Checks each value in the file as a value of a config, so that the error has its line.
fn check_values(text: &str) -> Result<(), TomlError> {
    let root = text::toml_table(text)?;
    let groups = root.get_ref().get("sites").and_then(|sites| sites.get_ref().as_table());
    let groups = groups.into_iter().flat_map(DeTable::values).filter_map(|group| group.get_ref().as_table());
    for (key, value) in groups.flatten() {
        let alone = Spanned::new(value.span(), DeTable::from_iter([(key.clone(), value.clone())]));
        match text::deserialize::<Config>(alone) {
            // A table is merged with others, which may have the key.
            Err(error) if error.is_missing_key() && matches!(value.get_ref(), DeValue::Table(_)) => {}
            checked => drop(checked.map_err(|error| TomlError::of_value(text, &error))?),
        }
    }
    Ok(())
}
