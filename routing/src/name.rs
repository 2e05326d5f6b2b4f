//! Site names, and the spelling rule that the names of sites, queues, contracts and lists share.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

/// Why a text is not a valid name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// The text is empty.
    #[error("it is empty; give a name such as \"shop-12\"")]
    Empty,
    /// The text is longer than this kind of name may be.
    #[error("it is {length} bytes long; shorten it to {limit} or fewer")]
    TooLong {
        /// The length of the text, in bytes.
        length: usize,
        /// The longest allowed length, in bytes.
        limit: usize,
    },
    /// The text contains this character, which is not allowed in a name, or not at its start.
    #[error("it contains {0:?}; use letters a-z, digits, '-', '_' and '.', and start with a letter or digit")]
    Character(char),
    /// The name is `all` or `any`, which have special meanings in addresses.
    #[error("\"{0}\" is reserved for addresses; choose another name")]
    Reserved(String),
}

/// The text of a name. Every message carries several, and this type stores short ones without allocating.
pub type Name = smol_str::SmolStr;

/// Checks the spelling of a name of at most `limit` bytes, and returns it in lower case.
pub fn canonical_name(text: &str, limit: usize) -> Result<Name, NameError> {
    if text.is_empty() {
        return Err(NameError::Empty);
    }
    if text.len() > limit {
        return Err(NameError::TooLong { length: text.len(), limit });
    }
    let allowed = |at: usize, c: char| c.is_ascii_alphanumeric() || (at > 0 && matches!(c, '-' | '_' | '.'));
    match text.char_indices().find(|&(at, c)| !allowed(at, c)) {
        Some((_, c)) => Err(NameError::Character(c)),
        None => Ok(smol_str::StrExt::to_ascii_lowercase_smolstr(text)),
    }
}

/// The name of a site: up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit. Letter case is
/// ignored, and `all` and `any` are reserved.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SiteName(Name);

impl SiteName {
    /// The longest name, in bytes. It equals the limit for a DNS label, so that a host name can be a site's name.
    pub const MAX_LEN: usize = 63;

    /// The placeholder destination of a message to `QUEUE@any`, until a site is chosen. No real site can have this
    /// name.
    #[doc(hidden)]
    pub const ANY: Self = Self(Name::new_inline("any"));

    /// The lower bound of a search for the names that start with some text. It need not be a valid name.
    pub(crate) fn lowest_starting_with(start: &str) -> Self {
        Self(start.into())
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
        match Self(Name::deserialize(deserializer)?) {
            any if any == Self::ANY && !is_human_readable => Ok(any),
            name => name.0.parse().map_err(serde::de::Error::custom),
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
