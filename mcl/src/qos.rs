//! What a message asks of the sites that carry it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

use crate::limits::ROUTE_SITES;
use crate::{Address, Invalid};

/// How urgent a message is. A more urgent one overtakes on every link and in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Priority {
    /// Bulk that can wait for everything else.
    VeryLow,
    /// Less urgent than usual.
    Low,
    /// The default.
    #[default]
    Normal,
    /// More urgent than usual.
    High,
    /// Goes first, and may use the room that full sites keep in reserve.
    VeryHigh,
}

impl Priority {
    /// Every priority, the least urgent first.
    pub const ALL: [Self; 5] = [Self::VeryLow, Self::Low, Self::Normal, Self::High, Self::VeryHigh];

    /// This priority's index in [`ALL`](Self::ALL).
    pub fn level(self) -> usize {
        self as usize
    }

    /// The name that commands and JSON use.
    pub fn as_str(self) -> &'static str {
        ["very-low", "low", "normal", "high", "very-high"][self.level()]
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Priority {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let named = |priority: &Self| priority.as_str().eq_ignore_ascii_case(text);
        Self::ALL.into_iter().find(named).ok_or(Invalid::Priority)
    }
}

/// Limits on the way that a message takes. The default has none: it follows the best path of the moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoutePolicy {
    /// Sites to pass, in this order, by any path between them.
    #[serde(deserialize_with = "at_most::<_, _, ROUTE_SITES>")]
    pub via: Vec<SiteName>,
    /// Sites never to pass.
    #[serde(deserialize_with = "at_most::<_, _, ROUTE_SITES>")]
    pub avoid: Vec<SiteName>,
    /// The most links to cross. The message waits for a path that is short enough.
    pub max_hops: Option<u8>,
}

impl RoutePolicy {
    /// Checks that some path to `destination` could obey this policy.
    pub fn check(&self, destination: Option<&SiteName>) -> Result<(), Invalid> {
        if self.via.len().max(self.avoid.len()) > ROUTE_SITES {
            return Err(Invalid::RouteTooLong);
        }
        if let Some(site) = self.via.iter().chain(destination).find(|site| self.avoid.contains(site)) {
            return Err(Invalid::AvoidsItsOwnRoute(site.clone()));
        }
        let mut stops: Vec<_> = self.via.iter().chain(destination).collect();
        stops.dedup();
        match self.max_hops {
            Some(hops) if usize::from(hops) < stops.len() => Err(Invalid::TooFewHops { needed: stops.len() }),
            _ => Ok(()),
        }
    }
}

/// Where the outcome of a request goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReplyTo {
    /// To the caller's site, which keeps it to be polled by the request's id.
    Caller,
    /// To a queue, as a message.
    Queue(Address),
}

/// Everything about a send but its address and content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// How urgent the message is. Its reply is as urgent.
    pub priority: Priority,
    /// Which ways it may take.
    pub route: RoutePolicy,
    /// Makes the message a request.
    pub reply_to: Option<ReplyTo>,
}
