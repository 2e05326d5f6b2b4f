//! Site names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use crate::spelling::{Name, NameError, canonical_name};

/// The name of a site: up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit. Any script may be
/// used, with fewer letters. Letter case is ignored, equivalent Unicode spellings are one name, and `all` and `any` are reserved.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SiteName(Name);

impl SiteName {
    /// The longest name, in bytes. It equals the limit for a DNS label, so that a host name can be a site's name.
    pub const MAX_LEN: usize = 63;

    /// The placeholder destination of a message to `QUEUE@any`, until a site is chosen. No real site can have this
    /// name.
    #[doc(hidden)]
    pub const ANY: Self = Self(Name::constant("any"));

    /// The lower bound of a search for the names that start with some text. It need not be a valid name.
    pub(crate) fn lowest_starting_with(start: &str) -> Self {
        Self(Name::new(start, start))
    }

    /// The form in which the name travels and is stored.
    #[doc(hidden)]
    pub fn ascii(&self) -> &str {
        self.0.ascii()
    }

    /// The name, in lower case.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SiteName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name = canonical_name(text, Self::MAX_LEN)?;
        match &*name {
            "all" | "any" => Err(NameError::Reserved(name.to_string())),
            _ => Ok(Self(name)),
        }
    }
}

impl<'de> Deserialize<'de> for SiteName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let is_human_readable = deserializer.is_human_readable();
        match &*smol_str::SmolStr::deserialize(deserializer)? {
            "any" if !is_human_readable => Ok(Self::ANY),
            text => text.parse().map_err(serde::de::Error::custom),
        }
    }
}

impl fmt::Display for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letter_case_is_ignored() {
        assert_eq!("Shop-12.EU".parse::<SiteName>().unwrap().as_str(), "shop-12.eu");
    }

    #[test]
    fn a_bad_name_says_what_is_wrong() {
        let error = |text: &str| text.parse::<SiteName>().unwrap_err();
        assert_eq!(error(""), NameError::Empty);
        assert_eq!(error("a b"), NameError::Character(' '));
        assert_eq!(error("..").to_string(), NameError::Character('.').to_string());
        assert_eq!(error("ALL"), NameError::Reserved("all".into()));
        assert_eq!(error(&"x".repeat(64)), NameError::TooLong { length: 64, limit: 63 });
    }
}
