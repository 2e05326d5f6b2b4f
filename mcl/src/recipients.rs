//! The recipients of a message (one queue, a queue at several sites, a service or a topic), and subscriptions to
//! topics.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use waypost_routing::{NameError, SiteName, at_most};

use crate::limits::SITES;
use crate::{Address, AddressError, ListName, Pattern, QueueName, Topic};

/// The recipients of a message. The sender's agent resolves them to queues when it accepts the message.
///
/// This is usually parsed from text, in the forms shown below. Each queue gets its own copy, and the delivery
/// guarantees hold for each copy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Recipients {
    /// `QUEUE@SITE`: one queue. A bare `QUEUE` is at the sender's own site.
    One(Address),
    /// `QUEUE@a,b`: the queue of this name at each of these sites.
    Sites(QueueName, #[serde(deserialize_with = "at_most::<_, _, SITES>")] Vec<SiteName>),
    /// `QUEUE@all`: the queue at every site on the map, including the sender's.
    All(QueueName),
    /// `QUEUE@list:NAME`: the queue at each site on a [list](crate::Client::set_list) that the sender's site defines.
    List(QueueName, ListName),
    /// `QUEUE@any`: the queue at the nearest site that offers it as a service. Order is kept only while the same site
    /// is chosen.
    Any(QueueName),
    /// Every queue with a subscription that the message matches.
    #[doc(hidden)]
    Subscribers(Topic),
    /// `QUEUE@shop-*`: the queue at each site whose name matches one of these patterns, in which `*` stands for any text and
    /// `?` for one character. That includes the sites which have been invited and have not joined yet.
    #[doc(hidden)]
    Matching(QueueName, #[serde(deserialize_with = "at_most::<_, _, SITES>")] Vec<String>),
}

impl Recipients {
    /// The name of the queue, unless the recipients are subscribers.
    #[doc(hidden)]
    pub fn queue(&self) -> Option<&QueueName> {
        match self {
            Self::One(to) => Some(to.queue()),
            Self::Sites(queue, _) | Self::List(queue, _) | Self::Matching(queue, _) => Some(queue),
            Self::All(queue) | Self::Any(queue) => Some(queue),
            Self::Subscribers(_) => None,
        }
    }
    /// Whether a message may enter more than one queue.
    #[doc(hidden)]
    pub fn are_several(&self) -> bool {
        !matches!(self, Self::One(_) | Self::Any(_))
    }
}

impl From<Address> for Recipients {
    fn from(address: Address) -> Self {
        Self::One(address)
    }
}

impl FromStr for Recipients {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let Some((queue, sites)) = text.split_once('@') else { return text.parse().map(Self::One) };
        let (queue, sites) = (queue.parse().map_err(AddressError::Queue)?, sites.to_ascii_lowercase());
        if let Some(list) = sites.strip_prefix("list:") {
            return Ok(Self::List(queue, list.parse().map_err(AddressError::List)?));
        }
        match sites.as_str() {
            "all" => return Ok(Self::All(queue)),
            "any" => return Ok(Self::Any(queue)),
            _ if sites.matches(',').count() >= SITES && sites.contains(['*', '?']) => {
                return Err(AddressError::TooManySites);
            }
            _ if sites.contains(['*', '?']) => {
                let patterns =
                    sites.split(',').map(|pattern| site_pattern(pattern.trim()).map_err(AddressError::Site));
                return Ok(Self::Matching(queue, patterns.collect::<Result<_, _>>()?));
            }
            _ => {}
        }
        let sites = sites.split(',').map(|site| site.trim().parse().map_err(AddressError::Site));
        let mut sites = sites.collect::<Result<Vec<SiteName>, _>>()?;
        sites.sort();
        sites.dedup();
        match sites.len() {
            1 => Ok(Self::One(Address::new(queue, sites.pop()))),
            count if count > SITES => Err(AddressError::TooManySites),
            _ => Ok(Self::Sites(queue, sites)),
        }
    }
}

/// Checks a pattern of site names, and returns it in the spelling in which names are matched.
#[doc(hidden)]
pub fn site_pattern(text: &str) -> Result<String, NameError> {
    text.replace(['*', '?'], "0").parse::<SiteName>().map(|_| waypost_routing::fold(text))
}

impl fmt::Display for Recipients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(address) => address.fmt(f),
            Self::Sites(queue, sites) => {
                write!(f, "{queue}@{}", sites.iter().map(SiteName::as_str).collect::<Vec<_>>().join(","))
            }
            Self::All(queue) => write!(f, "{queue}@all"),
            Self::List(queue, list) => write!(f, "{queue}@list:{list}"),
            Self::Any(queue) => write!(f, "{queue}@any"),
            Self::Subscribers(topic) => topic.fmt(f),
            Self::Matching(queue, patterns) => write!(f, "{queue}@{}", patterns.join(",")),
        }
    }
}

/// A rule that sends matching publications to a queue at the subscribing site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subscription {
    /// The queue. It gets one copy of a publication, however many of its subscriptions match.
    pub queue: QueueName,
    /// The pattern that a publication's topic must match.
    pub pattern: Pattern,
    /// An SQL condition that a publication must also match, such as `body.temp > 30`.
    pub filter: Option<String>,
}

impl Subscription {
    #[doc(hidden)]
    pub fn new(queue: QueueName, pattern: Pattern, filter: Option<String>) -> Self {
        Self { queue, pattern, filter }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recipients_print_in_canonical_form() {
        let read = |text: &str| text.parse::<Recipients>().map(|to| (to.to_string(), to.are_several()));
        assert_eq!(read("Q@B, a,b"), Ok(("q@a,b".into(), true)));
        assert_eq!(read("q@a,A"), Ok(("q@a".into(), false)));
        assert_eq!(read("q@ALL"), Ok(("q@all".into(), true)));
        assert_eq!(read("q@List:North"), Ok(("q@list:north".into(), true)));
        assert_eq!(read("q@any"), Ok(("q@any".into(), false)));
        assert!(matches!(read("q@a,all"), Err(AddressError::Site(_))));
        assert!(matches!(read("q@a,"), Err(AddressError::Site(_))));
        assert!(matches!(read("q@list:"), Err(AddressError::List(_))));
    }
}
