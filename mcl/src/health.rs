//! Health reports about one site and about the whole fleet.
//!
//! The core builds them, and the commands and the HTTP door show them. Field names reach JSON and the wire, so they
//! must not change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::QueueName;

/// How serious a finding is. The most serious sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// The site cannot do its work, or soon will be unable to.
    Critical,
    /// Something needs attention.
    Warning,
}

impl Severity {
    /// The severity as it is written in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
        }
    }
}

/// A problem that a health check found at a site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// How serious the problem is.
    pub severity: Severity,
    /// The name of the check that found the problem. It is text, so that a newer site can report a kind that an older
    /// one does not know.
    pub kind: String,
    /// A description of the problem.
    pub problem: String,
    /// What an operator should do about it.
    pub remedy: String,
}

impl Finding {
    /// A finding with the severity [`Warning`](Severity::Warning).
    pub fn warning(kind: &str, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            kind: kind.into(),
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }

    /// Raises the severity to critical if `condition` is true.
    #[must_use]
    pub fn critical_if(self, condition: bool) -> Self {
        Self { severity: if condition { Severity::Critical } else { self.severity }, ..self }
    }
}

/// Totals since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Messages accepted for sending, including replies.
    pub sent: u64,
    /// Messages that entered this site's queues, from any origin.
    pub delivered: u64,
    /// Messages that consumers acknowledged or replied to.
    pub acknowledged: u64,
    /// Messages that became dead letters at this site.
    pub dead: u64,
    /// Commits to disk.
    pub commits: u64,
}

/// A summary of a site's health, small enough to cross any link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// The agent's version.
    pub version: String,
    /// How long the agent has been running, in milliseconds.
    pub uptime_ms: u64,
    /// See [`Status::outbox`](crate::Status::outbox).
    pub outbox: u64,
    /// See [`Status::in_transit`](crate::Status::in_transit).
    pub in_transit: u64,
    /// See [`Status::arriving`](crate::Status::arriving).
    pub arriving: u64,
    /// The number of messages that are ready, in all queues together.
    pub ready: u64,
    /// The number of dead letters.
    pub dead: u64,
    /// The bytes that count against `max_bytes`.
    pub stored_bytes: u64,
    /// The site's space for messages, in bytes.
    pub max_bytes: u64,
    /// Totals since the agent started.
    pub counters: Counters,
    /// The bytes of messages exchanged in both directions with each of the busiest connected neighbours.
    pub carried: BTreeMap<SiteName, u64>,
    /// The site's problems, the most serious first.
    pub findings: Vec<Finding>,
    /// The number of findings that were left out to keep the summary small.
    pub more_findings: u64,
}

/// The full health report that an agent gives its own clients.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkup {
    /// The summary, with many more findings than are sent to other sites.
    pub health: Health,
    /// The number of findings of each kind and severity, including those left out of the summary.
    pub tally: Vec<(String, Severity, u64)>,
    /// Whether a link is still being dialled, so that it is too early to report it as failing.
    pub dialling: bool,
    /// The file system that holds the site's folder, if it can be measured.
    pub disk: Option<Disk>,
    /// The links to sites that have been reached at least once.
    pub links: Vec<LinkFigures>,
    /// The queues, and the consumer groups that have read from streams.
    pub queues: Vec<QueueFigures>,
}

/// The space on a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    /// The bytes that the agent may still write.
    pub free_bytes: u64,
    /// The free bytes plus the bytes in use.
    pub size_bytes: u64,
}

/// A link's state, and its totals since the agent started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkFigures {
    /// The site at the other end.
    pub site: SiteName,
    /// The link's name, if it has one.
    pub name: Option<SiteName>,
    /// Whether the link is up.
    pub up: bool,
    /// How many times the link has come up.
    pub connections: u64,
    /// All bytes sent and received.
    pub bytes: u64,
    /// The bytes of messages sent and received.
    pub message_bytes: u64,
    /// The bytes left in the link's budget, if it has one.
    pub budget_left_bytes: Option<u64>,
    /// How many seconds the other end's clock is ahead of this one, if known.
    pub clock_ahead_s: Option<i64>,
}

/// How well a queue, or a consumer group of a stream, is being consumed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueFigures {
    /// The name of the queue or group.
    pub name: QueueName,
    /// The number of messages that a consumer could receive at once.
    pub ready: u64,
    /// The number of connected consumers, not counting those that only peek.
    pub consumers: u64,
    /// For how many seconds messages have been ready without any being taken.
    pub unread_s: u64,
    /// Whether the queue has reached one of its own limits.
    pub full: bool,
    /// The consumer that has been stalled for longest, if any seems to be suspended or hung.
    #[serde(default)]
    pub stalled: Option<Stall>,
    /// Whether the queue holds messages on which a consumer's filter could not be evaluated.
    #[serde(default)]
    pub unjudged: bool,
}

/// A stalled consumer: one that was sent messages, and neither claims nor settles them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    /// For how many seconds the consumer has made no progress.
    pub stalled_s: u64,
    /// The number of messages still leased to the consumer, because its application may have seen them.
    pub held: u64,
    /// The number of prefetched messages that were taken back for other consumers.
    pub taken_back: u64,
}

/// Which sites to ask for their health.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FleetTargets {
    /// No site, so nothing crosses a link.
    Nobody,
    /// Each site that is due to be asked. A site beyond a metered link is due less often.
    Due,
    /// This site, even over a metered link, unless it was asked within the last second.
    Site(SiteName),
}

/// What one site knows about the health of all sites.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    /// The site that made this report.
    pub site: SiteName,
    /// The number of sites that have been asked, and have neither answered nor timed out.
    pub asking: u64,
    /// Every known site, including the reporting one, the worst first.
    pub sites: Vec<FleetSite>,
    /// The links between the sites. Several links between one pair of sites appear as one.
    pub links: Vec<FleetLink>,
}

/// The overall condition of a site. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    /// The site has a critical finding.
    Critical,
    /// The path is up as far as the site's neighbour, but the last link is down.
    Unreachable,
    /// The site has findings, none of them critical.
    Warning,
    /// The path is broken earlier, at another site that is unreachable.
    CutOff,
    /// A link on the path is closed by its timetable.
    Away,
    /// The site has not answered yet.
    Unknown,
    /// The site has no findings.
    Ok,
}

impl Condition {
    /// The condition as it is written in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Unreachable => "unreachable",
            Self::Warning => "warning",
            Self::CutOff => "cut-off",
            Self::Away => "away",
            Self::Unknown => "unknown",
            Self::Ok => "ok",
        }
    }
}

/// One site of the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetSite {
    /// The site's name.
    pub site: SiteName,
    /// Whether the site is a leaf, which does not relay for other sites.
    pub leaf: bool,
    /// The site's overall condition.
    pub condition: Condition,
    /// An explanation of the condition, unless it is `Ok`.
    pub why: Option<String>,
    /// Whether the path to the site is metered, so that the site is asked less often.
    pub metered: bool,
    /// The site's last answer.
    pub health: Option<Health>,
    /// The age of that answer, in seconds.
    pub age_s: Option<u64>,
    /// The message rates between the site's last two answers, unless it is unreachable.
    pub rates: Option<Rates>,
}

/// Mean message rates, in messages per second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Messages accepted for sending.
    pub sent: f64,
    /// Messages that entered a queue.
    pub delivered: f64,
    /// Messages that were acknowledged or replied to.
    pub acknowledged: f64,
    /// The period that the rates cover, in seconds.
    pub over_s: f64,
}

/// All the links between two sites, shown as one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetLink {
    /// The two sites, sorted by name.
    pub ends: [SiteName; 2],
    /// The state of the link.
    pub state: LinkState,
    /// For how many seconds the link has been down.
    pub down_s: Option<u64>,
    /// The bytes of messages per second, in both directions together, if either end has reported them.
    pub bytes_per_s: Option<f64>,
}

/// The state of a link, as far as the reporting site knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkState {
    /// The link is up.
    Up,
    /// The link is down.
    Down,
    /// The link is closed by its timetable.
    Closed,
    /// The reporting site has no current information about the link.
    Unknown,
}
