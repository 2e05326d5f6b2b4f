//! The argument that selects sites for `--on` and `fleet status`: names, patterns, a list, or all.

use std::collections::BTreeSet;
use std::str::FromStr;

use waypost_mcl::{Client, Error, ListName, Refusal, SiteName, site_pattern};
use wildmatch::WildMatch;

#[derive(Clone, Default)]
pub(super) struct Sites {
    names: BTreeSet<SiteName>,
    lists: Vec<ListName>,
    patterns: Vec<WildMatch>,
}

impl FromStr for Sites {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut sites = Self::default();
        for word in text.split(',').map(str::trim) {
            if let Some(list) = word.strip_prefix("list:") {
                sites.lists.push(list.parse()?);
            } else if word.eq_ignore_ascii_case("all") {
                sites.patterns.push(WildMatch::new("*"));
            } else if word.contains(['*', '?']) {
                sites.patterns.push(WildMatch::new(&site_pattern(word)?));
            } else {
                sites.names.insert(word.parse()?);
            }
        }
        Ok(sites)
    }
}

impl Sites {
    pub(super) fn is_one_name(&self) -> bool {
        self.names.len() == 1 && self.lists.is_empty() && self.patterns.is_empty()
    }

    /// The sites that are named, directly or in a list.
    pub(super) async fn names(&self, client: &Client) -> Result<BTreeSet<SiteName>, Error> {
        let mut names = self.names.clone();
        for wanted in &self.lists {
            let list = client.lists().await?.into_iter().find(|(name, _)| name == wanted);
            names.extend(list.ok_or_else(|| Refusal::UnknownList(wanted.clone()))?.1);
        }
        Ok(names)
    }

    /// Whether a site matches one of the patterns.
    pub(super) fn matches(&self, site: &SiteName) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(site.as_str()))
    }
}
