//! Queue names, and addresses of the form `QUEUE@SITE`. Both are validated once, when they are parsed.

use std::fmt;
use std::str::FromStr;

use waypost_routing::{Name, NameError, SiteName, canonical_name};

use crate::limits;
use crate::names::{name, textual};

name! {
    /// The name of a queue: up to 128 letters, digits, `-`, `_` and `.`. Any script may be used, with fewer letters.
    /// Letter case is ignored, and equivalent Unicode spellings are one name.
    ///
    /// A name that starts with `_` is [temporary](Self::is_temporary). `STREAM~GROUP` names a consumer group of a
    /// stream.
    QueueName, NameError, canonical
}

fn canonical(text: &str) -> Result<Name, NameError> {
    if let Some((stream, group)) = text.split_once('~') {
        return of_group(stream, group);
    }
    match text.strip_prefix('_').filter(|rest| !rest.is_empty()) {
        Some(rest) => Ok(Name::new("", "").joined("_", &canonical_name(rest, limits::QUEUE_NAME - 1)?)),
        None => canonical_name(text, limits::QUEUE_NAME),
    }
}

fn of_group(stream: &str, group: &str) -> Result<Name, NameError> {
    Ok(canonical_name(stream, limits::QUEUE_NAME)?.joined("~", &canonical_name(group, limits::GROUP_NAME)?))
}

impl QueueName {
    /// Whether the name starts with `_`. Such a queue is created only by consuming from it, and is deleted five seconds
    /// after its last consumer leaves.
    pub fn is_temporary(&self) -> bool {
        self.0.starts_with('_')
    }

    /// The name `STREAM~GROUP` of a consumer group of this stream.
    ///
    /// Fails if `group` is not a valid name, or if this name is temporary or already has a group.
    pub fn with_group(&self, group: &str) -> Result<Self, NameError> {
        of_group(&self.0, group).map(Self)
    }

    /// The part of the name after the `~`, if the name is that of a consumer group.
    pub fn group(&self) -> Option<&str> {
        self.0.split_once('~').map(|(_, group)| group)
    }

    /// The name of the queue or stream, without any `~GROUP`.
    pub fn without_group(&self) -> Self {
        self.0.halves('~').map_or_else(|| self.clone(), |(stream, _)| Self(stream))
    }
}

/// A queue at a site, written `QUEUE@SITE`. A bare `QUEUE` means the queue at the sender's own site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    queue: QueueName,
    site: Option<SiteName>,
}

textual!(Address { queue, site });

impl Address {
    /// The address of `queue` at `site`. With no site, the address is at the sender's own site.
    pub fn new(queue: QueueName, site: Option<SiteName>) -> Self {
        Self { queue, site }
    }

    /// The name of the queue.
    pub fn queue(&self) -> &QueueName {
        &self.queue
    }

    /// The name of the site, or `None` for the sender's own site.
    pub fn site(&self) -> Option<&SiteName> {
        self.site.as_ref()
    }
}

/// Why a text is not a valid [`Address`] or [`Recipients`](crate::Recipients).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// The queue name, before the `@`, is invalid.
    #[error("an address reads QUEUE@SITE, and the queue's name is wrong: {0}")]
    Queue(NameError),
    /// A site name, after the `@`, is invalid.
    #[error("an address reads QUEUE@SITE, and the site's name is wrong: {0}")]
    Site(NameError),
    /// The list name, after `@list:`, is invalid.
    #[error("an address reads QUEUE@list:NAME, and the list's name is wrong: {0}")]
    List(NameError),
    /// The address or list names more sites than [`SITES`](limits::SITES).
    #[error(
        "an address or a list may name at most {} sites; use QUEUE@all, or split the sites between two \
         sends",
        limits::SITES
    )]
    TooManySites,
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (queue, site) = text.split_once('@').map_or((text, None), |(queue, site)| (queue, Some(site)));
        Ok(Self {
            queue: queue.parse().map_err(AddressError::Queue)?,
            site: site.map(str::parse).transpose().map_err(AddressError::Site)?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.site {
            Some(site) => write!(f, "{}@{site}", self.queue),
            None => write!(f, "{}", self.queue),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_prints_in_canonical_form() {
        assert_eq!("Orders@HQ".parse::<Address>().unwrap().to_string(), "orders@hq");
        assert_eq!("orders".parse::<Address>().unwrap().site(), None);
    }

    #[test]
    fn a_queue_may_be_temporary_or_name_one_group_but_not_both() {
        let name = |text: &str| text.parse::<QueueName>();
        let group = name("Log~Audit").unwrap();
        assert_eq!((group.without_group(), group.group()), (name("log").unwrap(), Some("audit")));
        assert!(name("_Mine").unwrap().is_temporary());
        for text in ["_", "__a", "_a~b", "a~", "~b", "a~b~c", "a~_b"] {
            assert!(name(text).is_err(), "{text}");
        }
    }

    #[test]
    fn error_names_the_invalid_part() {
        assert_eq!("@hq".parse::<Address>(), Err(AddressError::Queue(NameError::Empty)));
        assert_eq!("orders@".parse::<Address>(), Err(AddressError::Site(NameError::Empty)));
        assert_eq!("a@b@c".parse::<Address>(), Err(AddressError::Site(NameError::Character('@'))));
    }
}
