//! What a site has measured of its links and its traffic, from which `waypost sim capture` makes a scenario.
//!
//! An agent keeps these figures in memory, so they cover the time since it started.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::{LinkPolicy, Priority};

/// One site's measurements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub site: SiteName,
    /// How long the agent has been running.
    pub period: Duration,
    /// The bytes that the site can store: `max_bytes`, or less if its disk is the limit.
    pub space: u64,
    pub links: Vec<LinkSurvey>,
    pub traffic: Vec<TrafficCount>,
}

/// One end's view of a link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkSurvey {
    /// The site at the other end.
    pub site: SiteName,
    pub cost: u32,
    pub policy: LinkPolicy,
    /// The weekly windows in which this end dials the link, if it has any.
    pub windows: Vec<String>,
    pub path: PathFigures,
    pub history: LinkHistory,
}

/// What has been measured of the network path under a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PathFigures {
    /// The time for a round trip with nothing queued.
    pub round_trip: Option<Duration>,
    /// The bytes a second that the path carries from this end, with packet headers. Only a path that has been full shows that.
    pub capacity: Option<u64>,
}

/// How a link has fared since its first connection. Time in which it was paused or outside its windows is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkHistory {
    pub outages: u64,
    pub up: Duration,
    pub down: Duration,
}

/// The stored messages and replies that a site has sent to another, at one priority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrafficCount {
    pub to: SiteName,
    pub priority: Priority,
    /// Whether these are the messages with large bodies, which are counted apart from the others.
    pub is_large: bool,
    pub messages: u64,
    /// The bytes of the bodies and headers. Those of small messages are counted after compression.
    pub bytes: u64,
}
