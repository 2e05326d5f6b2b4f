//! The `allow_from` and `allow_to` lists of queues and topics.

use waypost_mcl::Pattern;
use waypost_routing::SiteName;
use wildmatch::WildMatch;

/// What the settings say about a site. Where several lists apply, the greatest value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    /// No list applies.
    Unset,
    /// Every list that applies includes the site.
    Allowed,
    /// A list leaves the site out.
    Denied,
}

impl Permission {
    /// Whether the site is allowed, given whether it is where no list applies.
    pub fn or(self, by_default: bool) -> bool {
        self == Self::Allowed || (self == Self::Unset && by_default)
    }
}

/// A list of patterns of sites, in which `*` is any text and `?` one character. `None` means that it is not set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sites(pub Option<Vec<String>>);

impl Sites {
    /// The patterns.
    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flatten().map(String::as_str)
    }

    /// What the list says about a site.
    pub fn judge(&self, site: &SiteName) -> Permission {
        self.0.as_deref().map_or(Permission::Unset, |patterns| Self::judge_by(patterns, site))
    }

    /// What a list of these patterns says about a site.
    pub fn judge_by(patterns: &[String], site: &SiteName) -> Permission {
        let is_listed = patterns.iter().any(|pattern| WildMatch::new(pattern).matches(site.as_str()));
        if is_listed { Permission::Allowed } else { Permission::Denied }
    }
}

/// This site's permissions for the topics that match a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    /// The topics that these permissions cover. If several patterns match a topic, all of them must allow a site.
    pub pattern: Pattern,
    /// The sites whose publications this site accepts.
    pub allow_from: Sites,
    /// The sites that may receive this site's publications.
    pub allow_to: Sites,
}
