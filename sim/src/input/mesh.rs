//! Assembles a scenario's topology, and looks up its sites and links by the names and patterns that the scenario uses.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, BTreeSet};

use rand_chacha::ChaCha8Rng;
use toml::Spanned;
use waypost_config::spelling::nearest;
use waypost_routing::fold;
use wildmatch::WildMatch;

use super::error::Flaw;
use super::generate::generate;
use super::graph::Graph;
use super::limits::PATTERNS;
use super::scenario::TopologyTable;
use super::topology::Topology;
use super::values::{Ends, Links, Names, Parsed};

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

/// Finds sites by name or pattern.
pub(super) struct SiteIndex {
    by_name: BTreeMap<String, usize>,
    patterns: Cell<usize>,
}

impl SiteIndex {
    pub(super) fn sites(&self, names: &Spanned<Parsed<Names>>) -> Result<Vec<usize>, Flaw> {
        Ok(self.find(&names.get_ref().0).map_err(|cause| Flaw::of(names, cause))?.into_iter().collect())
    }

    pub(super) fn find(&self, Names(names): &Names) -> Result<BTreeSet<usize>, String> {
        let mut found = BTreeSet::new();
        for name in names {
            let name = &fold(name);
            if is_pattern(name) {
                found.extend(self.matching(name)?);
            } else {
                found.insert(self.by_name.get(name).copied().ok_or_else(|| self.unknown(name))?);
            }
        }
        Ok(found)
    }

    fn matching(&self, pattern: &str) -> Result<Vec<usize>, String> {
        if self.patterns.replace(self.patterns.get() + 1) == PATTERNS {
            return Err(format!("there are more than {PATTERNS} patterns, which is the limit; use names"));
        }
        let matcher = WildMatch::new(pattern);
        let sites: Vec<_> =
            self.by_name.iter().filter(|(name, _)| matcher.matches(name)).map(|(_, &site)| site).collect();
        if sites.is_empty() { Err(self.unknown(pattern)) } else { Ok(sites) }
    }

    fn unknown(&self, name: &str) -> String {
        const SHOWN: usize = 8;
        let names = || self.by_name.keys().map(String::as_str);
        let start: String = name.chars().take(100).collect();
        let remedy =
            nearest(&start, names()).map(|right| format!("did you mean {right:?}?")).unwrap_or_else(|| {
                let some: Vec<_> = names().take(SHOWN).chain(names().nth(SHOWN).map(|_| "...")).collect();
                format!("the topology has {}", if some.is_empty() { "none".into() } else { some.join(", ") })
            });
        format!("no site is called {name:?}; {remedy}")
    }
}

/// Adds a site for each name in the links of `table`, in the order in which they appear.
fn add_ends(table: &TopologyTable, topology: &mut Topology) -> Result<(), Flaw> {
    let mut known = BTreeSet::new();
    for ends in &table.links {
        let Parsed(Ends(names)) = ends.get_ref();
        for name in names.iter().flat_map(|Names(names)| names).map(|name| fold(name)) {
            if !is_pattern(&name) && known.insert(name.clone()) {
                topology.add_named(&name).map_err(|cause| Flaw::of(ends, cause))?;
            }
        }
    }
    Ok(())
}

/// Joins a file's topology, a generated one, and the sites and links that `table` lists.
pub(super) fn assemble(
    table: &TopologyTable,
    file: Option<&Topology>,
    rng: &mut ChaCha8Rng,
) -> Result<(Topology, SiteIndex), Flaw> {
    let mut topology = file.cloned().unwrap_or_default();
    if let Some((generated, generator)) = generate(table, rng)?.zip(table.generator.as_ref()) {
        topology.append(&generated).map_err(|cause| Flaw::of(generator, cause))?;
    }
    if let Some(names) = &table.sites {
        let Parsed(Names(added)) = names.get_ref();
        added.iter().try_for_each(|name| topology.add_named(name)).map_err(|cause| Flaw::of(names, cause))?;
    }
    // Where the sites come from elsewhere, an unknown name in a link is more likely a mistake than a new site.
    if topology.sites.is_empty() {
        add_ends(table, &mut topology)?;
    }
    let by_name = topology.sites.iter().map(|site| site.spec.name.to_string()).zip(0..).collect();
    let site_index = SiteIndex { by_name, patterns: Cell::new(0) };
    for ends in &table.links {
        let mut join = || {
            let Parsed(Ends([a, b])) = ends.get_ref();
            let (a, b) = (site_index.find(a)?, site_index.find(b)?);
            if a.len() == 1 && a == b {
                return Err("a link must join two different sites".into());
            }
            a.iter().try_for_each(|&a| b.iter().try_for_each(|&b| topology.join(a, b)))
        };
        join().map_err(|cause| Flaw::of(ends, cause))?;
    }
    Ok((topology, site_index))
}

/// Finds links by their ends, or finds the busiest link.
pub(super) struct LinkIndex<'a> {
    pub(super) site_index: &'a SiteIndex,
    pub(super) graph: Graph,
    busiest: OnceCell<Option<usize>>,
}

impl<'a> LinkIndex<'a> {
    pub(super) fn new(site_index: &'a SiteIndex, topology: &Topology) -> Self {
        Self { site_index, graph: Graph::of(topology), busiest: OnceCell::new() }
    }

    /// The indexes of the links that a scenario names, in order.
    pub(super) fn links(&self, links: &Spanned<Parsed<Links>>) -> Result<Vec<usize>, Flaw> {
        let found = match &links.get_ref().0 {
            Links::Busiest => self.busiest.get_or_init(|| self.graph.busiest()).iter().copied().collect(),
            Links::Between(Ends(ends)) => {
                let [a, b] = ends
                    .each_ref()
                    .map(|end| self.site_index.find(end).map_err(|cause| Flaw::of(links, cause)));
                self.graph.between(&a?, &b?)
            }
        };
        if found.is_empty() {
            return Err(Flaw::of(links, "there is no such link; add it to the links of [topology]"));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::input::{InputError, Study};

    /// The sites and the number of links of a scenario with these keys in its `[topology]`.
    fn outline(keys: &str) -> Result<String, InputError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("[topology]\n{keys}")).unwrap();
        let study = Study { files: vec![file.path().into()], ..Study::default() };
        let mesh = study.variants()?[0].build(1)?.experiment;
        let names: Vec<_> = mesh.sites.iter().map(|site| site.spec.name.as_str()).collect();
        Ok(format!("{}: {}", names.join(" "), mesh.links.len()))
    }

    #[test]
    fn links_alone_make_their_sites() {
        let links = "links = [['depot', 'shop-*'], ['HQ', ['shop-1', 'shop-2']], ['hq', 'Βόλος']]";
        assert_eq!(outline(links).unwrap(), "depot hq shop-1 shop-2 βόλοσ: 5");
    }

    #[test]
    fn links_add_no_sites_to_a_list_and_need_valid_names() {
        for (keys, words) in [
            ("sites = ['hq', 'shop']\nlinks = [['hq', 'shoq']]", "did you mean \"shop\"?"),
            ("links = [['hq', 'shop-*']]", "no site is called \"shop-*\""),
            ("links = [['hq', 'a b']]", "not a valid site name"),
            ("links = []", "no sites"),
        ] {
            let error = outline(keys).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
