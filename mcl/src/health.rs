//! How a site is doing, and how the whole fleet is. The field names are those of the JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::QueueName;

/// How bad a finding is. The worse sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// The site cannot do its work, or is about to be unable to.
    Critical,
    /// Something needs a look.
    Warning,
}

impl Severity {
    /// The name that JSON has for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
        }
    }
}

/// Something that is wrong at a site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// How bad it is.
    pub severity: Severity,
    /// The rule that found it, in a word. It is text so that a site can tell of a kind that the asker has never met.
    pub kind: String,
    /// What is wrong.
    pub problem: String,
    /// What to do.
    pub remedy: String,
}

impl Finding {
    /// Something that needs a look.
    pub fn warning(kind: &str, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            kind: kind.into(),
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }

    /// The same finding, but critical if `condition` holds.
    #[must_use]
    pub fn critical_if(self, condition: bool) -> Self {
        Self { severity: if condition { Severity::Critical } else { self.severity }, ..self }
    }
}

/// What an agent has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// The messages that it has given an id, replies too.
    pub sent: u64,
    /// Those that have entered its queues, from anywhere.
    pub delivered: u64,
    /// Those that consumers have acknowledged or replied to.
    pub acknowledged: u64,
    /// Those that have become dead letters here.
    pub dead: u64,
    /// Its commits to disk.
    pub commits: u64,
}

/// A site in brief, small enough to cross any link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// That of its agent.
    pub version: String,
    /// The milliseconds for which its agent has run.
    pub uptime_ms: u64,
    /// As in its [`Status`](crate::Status).
    pub outbox: u64,
    /// Likewise.
    pub in_transit: u64,
    /// Likewise.
    pub arriving: u64,
    /// The messages that are ready in all its queues.
    pub ready: u64,
    /// Its dead letters.
    pub dead: u64,
    /// The bytes that count against its `max_bytes`.
    pub stored_bytes: u64,
    /// The room that it has for messages.
    pub max_bytes: u64,
    /// What it has done.
    pub counters: Counters,
    /// The busiest neighbours to which a link is up, and the bytes of messages that have crossed, both ways.
    pub carried: BTreeMap<SiteName, u64>,
    /// What is wrong, the worst first.
    pub findings: Vec<Finding>,
    /// How many further findings are left out.
    pub more_findings: u64,
}

/// A site in full, for a client of its own agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkup {
    /// The summary, with many more findings than another site is told.
    pub health: Health,
    /// How many findings there are of each kind and severity, with those that are left out.
    pub tally: Vec<(String, Severity, u64)>,
    /// Whether a link is being dialled, and it is too early to say that it fails.
    pub dialling: bool,
    /// The disk that holds its folder, if that can be measured.
    pub disk: Option<Disk>,
    /// Its links to sites that it has met.
    pub links: Vec<LinkFigures>,
    /// Its queues, and the groups that have read its streams.
    pub queues: Vec<QueueFigures>,
}

/// A file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    /// The bytes that the agent may still write.
    pub free_bytes: u64,
    /// Those, and the bytes in use.
    pub size_bytes: u64,
}

/// What a link has done since the agent started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkFigures {
    /// The site at its other end.
    pub site: SiteName,
    /// Its name, if it has one.
    pub name: Option<SiteName>,
    /// Whether it is up.
    pub up: bool,
    /// How often it has come up.
    pub connections: u64,
    /// All the bytes that have crossed, both ways.
    pub bytes: u64,
    /// Those of messages.
    pub message_bytes: u64,
    /// The bytes that are left of its budget.
    pub budget_left_bytes: Option<u64>,
    /// The seconds by which the other end's clock is ahead, if it has said.
    pub clock_ahead_s: Option<i64>,
}

/// How a queue, or a group of a stream, is being read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueFigures {
    /// Its name.
    pub name: QueueName,
    /// The messages that a consumer could be given now.
    pub ready: u64,
    /// The consumers that are connected. Those that only peek do not count.
    pub consumers: u64,
    /// The seconds for which messages have been ready, and none has been taken.
    pub unread_s: u64,
    /// Whether its own limits let no more in.
    pub full: bool,
    /// The consumer that has stood still for longest, if one seems to be suspended or to hang.
    #[serde(default)]
    pub stalled: Option<Stall>,
    /// Whether a consumer has left messages in it that its filter could not judge.
    #[serde(default)]
    pub unjudged: bool,
}

/// A consumer that was sent messages, and neither takes nor settles them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    /// The seconds for which it has stood still.
    pub stalled_s: u64,
    /// The messages that stay with it, because its application may have them.
    pub held: u64,
    /// The messages that it had prefetched, and that were taken back for other consumers.
    pub taken_back: u64,
}

/// Which sites to ask for their health.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Whom {
    /// None: nothing crosses a link.
    Nobody,
    /// Each whose turn it is. One beyond a metered link has its turn seldom.
    Due,
    /// This one, whatever lies between, unless it was asked within the last second.
    Site(SiteName),
}

/// What a site knows of all the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    /// The site that knows it.
    pub site: SiteName,
    /// How many sites have still to answer, or to run out of time.
    pub asking: u64,
    /// Every site that it has heard of, itself too, the worst first.
    pub sites: Vec<FleetSite>,
    /// The links between them. Two sites that have several appear once.
    pub links: Vec<FleetLink>,
}

/// How a site is doing, in a word. The more pressing sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    /// It has a critical finding.
    Critical,
    /// The way is up as far as its neighbour, and no further.
    Unreachable,
    /// It has findings, and none is critical.
    Warning,
    /// The way to it ends at another site, which is unreachable.
    CutOff,
    /// A link on the way is closed by its timetable.
    Away,
    /// It has not answered yet.
    Unknown,
    /// It has no findings.
    Ok,
}

impl Condition {
    /// The name that JSON has for it.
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
    /// Its name.
    pub site: SiteName,
    /// Whether it carries nothing for others.
    pub leaf: bool,
    /// How it is doing.
    pub condition: Condition,
    /// Why, in words, unless all is well.
    pub why: Option<String>,
    /// Whether the way to it is metered, so that it is seldom asked.
    pub metered: bool,
    /// What it last said.
    pub health: Option<Health>,
    /// The seconds since then.
    pub age_s: Option<u64>,
    /// What it did between its last two answers, unless it is out of reach.
    pub rates: Option<Rates>,
}

/// Messages a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Given an id.
    pub sent: f64,
    /// Entering a queue.
    pub delivered: f64,
    /// Acknowledged or replied to.
    pub acknowledged: f64,
    /// The seconds over which these are the means.
    pub over_s: f64,
}

/// The links between two sites, taken as one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetLink {
    /// The sites, in the order of their names.
    pub ends: [SiteName; 2],
    /// Whether it is up.
    pub state: LinkState,
    /// The seconds for which it has been down.
    pub down_s: Option<u64>,
    /// The bytes of messages that cross it in a second, both ways, if an end has said.
    pub bytes_per_s: Option<f64>,
}

/// Whether a link is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkState {
    /// It is.
    Up,
    /// It is not.
    Down,
    /// It is outside its timetable.
    Closed,
    /// No news of it can get through.
    Unknown,
}
