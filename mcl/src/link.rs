//! Reports about a site's links: their policy, state and traffic. [`Client::links`](crate::Client::links) returns them.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::Priority;

/// The limits on a link's traffic. The end that dials sets them, and both ends obey them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct LinkPolicy {
    /// A name that distinguishes several links between the same two sites. It follows the rules for a site's name.
    pub name: Option<SiteName>,
    /// The lowest priority that may cross the link. A message counts at the priority with which it was sent.
    pub min_priority: Priority,
    /// The most bytes per second that each end may send.
    pub rate: Option<NonZeroU64>,
    /// The link's data allowance. The link is closed while the allowance is used up.
    pub budget: Option<Budget>,
}

impl Default for LinkPolicy {
    fn default() -> Self {
        Self { name: None, min_priority: Priority::VeryLow, rate: None, budget: None }
    }
}

/// A data allowance: the most bytes that may cross a link in any period of a given length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Budget {
    /// The allowance in bytes, for both directions together.
    pub bytes: NonZeroU64,
    /// The length of the sliding period.
    pub period: Duration,
}

/// The state of one of a site's links.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct LinkStatus {
    /// The site at the other end, or `None` if it has never been reached.
    pub site: Option<SiteName>,
    /// The addresses that this end dials. This is empty if the other end dials.
    pub addresses: Vec<String>,
    /// The transport in use while the link is up: `quic` or `tcp`.
    pub transport: Option<String>,
    /// Why the link is down, or `None` if it is up.
    pub why: Option<String>,
    /// What the link adds to the cost of a path.
    pub cost: u32,
    /// The limits on the link's traffic.
    pub policy: LinkPolicy,
    /// The bytes left in the link's budget, if it has one.
    pub budget_left_bytes: Option<u64>,
    /// The traffic on the most recent days on which the link was used, oldest first.
    pub days: Vec<LinkDay>,
}

/// The traffic on a link during one day, in both directions together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct LinkDay {
    /// The date, as days since 1 January 1970 in UTC.
    pub day: u32,
    /// All bytes, including headers, keep-alives, receipts and routing.
    pub bytes: u64,
    /// The bytes of messages at each priority, in the order of [`Priority::ALL`].
    pub by_priority: [u64; Priority::ALL.len()],
}
