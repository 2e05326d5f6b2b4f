//! The `[topic.PATTERN]` table, and the site patterns that `allow_from` and `allow_to` take.

use serde::{Deserialize, Serialize};
use waypost_mcl::{NameError, Pattern, site_pattern};

use crate::settings::{Sites, TopicSettings};
use crate::text::Fault;

/// The most `[topic.PATTERN]` tables. Every publication is matched against each of them.
const TABLES: usize = 1000;

/// A site's name, or a pattern in which `*` stands for any text and `?` for one character.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SitePattern(pub(super) String);

impl TryFrom<String> for SitePattern {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        site_pattern(&text).map(Self)
    }
}

pub(super) fn sites(patterns: Option<&Vec<SitePattern>>) -> Sites {
    Sites(patterns.map(|patterns| patterns.iter().map(|pattern| pattern.0.clone()).collect()))
}

/// A `[topic.PATTERN]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [topic.\"PATTERN\"] table")]
pub struct TopicConfig {
    /// The sites whose publications this site accepts.
    pub allow_from: Option<Vec<SitePattern>>,
    /// The sites that may receive this site's publications.
    pub allow_to: Option<Vec<SitePattern>>,
    /// Whether the topics stay at this site: their publications do not leave, and no other site is asked for them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
}

impl TopicConfig {
    pub(super) fn check(&self, index: usize) -> Result<(), Fault> {
        if index >= TABLES {
            Err(Fault::new(format!("a site may have at most {TABLES} [topic.PATTERN] tables; merge some")))
        } else if *self == Self::default() {
            Err(Fault::new("the table sets nothing; add allow_from, allow_to or local"))
        } else if self.local && self.allow_to.is_some() {
            Err(Fault::new("local topics go to no other site; remove allow_to or local").within("local"))
        } else {
            Ok(())
        }
    }

    pub(super) fn settings(&self, pattern: &Pattern) -> TopicSettings {
        TopicSettings {
            pattern: pattern.clone(),
            allow_from: sites(self.allow_from.as_ref()),
            allow_to: if self.local { Sites(Some(Vec::new())) } else { sites(self.allow_to.as_ref()) },
        }
    }
}
