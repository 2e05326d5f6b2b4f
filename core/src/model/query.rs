//! Queries, which follow a route hop by hop, and the reports in which each site on the route answers. They serve
//! `trace`, `ping` and the health of the fleet. Relays pass them on without storing them.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::{Failure, Priority};
use waypost_routing::{Constraints, SiteName, at_most};

use super::ids::LaneId;
use super::parcel::Stuck;

/// The most sites that a query passes.
pub(crate) const QUERY_HOPS: usize = 128;

/// How long the asker waits for the reports.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub(crate) number: u64,
    /// The sites that the query has passed, starting with the asker.
    #[serde(deserialize_with = "at_most::<_, _, QUERY_HOPS>")]
    pub(crate) passed: Vec<SiteName>,
    pub(crate) to: SiteName,
    pub(crate) constraints: Constraints,
    pub(crate) about: About,
}

/// What a query asks about.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum About {
    /// Only the route.
    #[default]
    Route,
    Message(Subject),
    /// The health of the last site. The query carries the smallest allowance of the links that it has crossed.
    Health(Option<Allowance>),
}

/// One of the asker's messages, which a query looks for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Subject {
    pub(crate) lane: LaneId,
    /// `first..end` are the numbers of the message's parcel and of any parts.
    pub(crate) first: u64,
    pub(crate) end: u64,
    /// The number of the message itself.
    pub(crate) number: u64,
    pub(crate) priority: Priority,
}

/// One site's answer to the query with the same `number`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) number: u64,
    /// The sites that the report has still to pass, starting with the asker.
    #[serde(deserialize_with = "at_most::<_, _, QUERY_HOPS>")]
    pub(crate) back: Vec<SiteName>,
    pub(crate) site: SiteName,
    pub(crate) found: Option<Found>,
    pub(crate) onward: Onward,
}

/// What a site knows about the subject of a query.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Found {
    /// The site has had custody of the message for this long, and the next hop may have refused it.
    Custody { held: Duration, refused: bool },
    /// The message has reached its destination. It waits for space, unless it is stuck.
    Arrived(Option<Stuck>),
    /// This many bytes of the message's large body have reached the destination.
    Arriving(u64),
    /// The message has entered its mailbox.
    Entered,
    /// The message will never enter its mailbox.
    Skipped(Failure),
    /// The encoded summary of the site's health, if it is the site that was asked, and the route's allowance.
    Health(Option<Bytes>, Option<Allowance>),
}

/// Where a query went next from a site.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Onward {
    /// Nowhere, since this site is the destination.
    Here,
    Asked(SiteName),
    /// The link to the next hop has been down for this long.
    Down(SiteName, Duration),
    NoRoute,
    /// The message waits here, since no link that is up to the next hop allows its priority.
    Barred(SiteName),
}

/// The bytes that one asker may spend on health queries across a metered link.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Allowance {
    pub(crate) bytes_a_day: u64,
    /// The two ends of the link. The sites beyond one link share its allowance.
    pub(crate) link: [SiteName; 2],
}
