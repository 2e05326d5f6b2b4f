//! The full description of an experiment, which every input format is converted to.
//!
//! Times count from the start of the experiment, which is a Monday at 00:00 UTC. The sites have met in a warm-up before
//! then, so each starts with the whole map. Sites are identified by their index in [`Experiment::sites`].

use std::time::Duration;

use waypost_mcl::Priority;
use waypost_routing::Window;

use crate::world::{Line, SiteSpec};

/// A mesh, with its traffic and events.
#[derive(Clone, Debug, Default)]
pub struct Experiment {
    /// The name to show in results.
    pub name: String,
    /// The sites. Their names are unique.
    pub sites: Vec<Site>,
    /// The links. No two join the same pair of sites, and none joins a site to itself.
    pub links: Vec<Link>,
    /// The events and their times, in any order.
    pub events: Vec<(Duration, Event)>,
    /// What the applications send.
    pub traffic: Vec<Traffic>,
    /// When to stop, if the run has not ended by then.
    pub until: Option<Duration>,
    /// Whether to hide the links' timetables from the agents, which must then route by the outages that they observe.
    pub withhold_timetables: bool,
}

/// A site.
#[derive(Clone, Debug)]
pub struct Site {
    /// The setup of the site's machine.
    pub spec: SiteSpec,
    /// The site's name in the input file, which may be any text.
    pub label: String,
    /// The longitude and latitude, in degrees.
    pub position: Option<[f64; 2]>,
}

/// A two-way link.
#[derive(Clone, Debug)]
pub struct Link {
    /// The site that dials, and the one that listens.
    pub ends: [usize; 2],
    /// The routing cost, which is at least 1.
    pub cost: u32,
    /// The line in each direction, unless a [`Contact`] gives its own.
    pub line: Line,
    /// When the link is scheduled to be open.
    pub schedule: Schedule,
    /// Random failures, which apply on top of the schedule.
    pub outages: Option<Outages>,
}

/// When a link is scheduled to be open.
#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    /// All the time.
    Always,
    /// In these windows of each week: at most [`waypost_routing::WINDOWS`].
    Weekly(Vec<Window>),
    /// In these contacts, which are in order and do not overlap: at most [`waypost_routing::CONTACTS`]. If one contact
    /// starts just as the previous one ends, the connection stays up.
    Contacts(Vec<Contact>),
}

/// A period in which a link is open in both directions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Contact {
    /// When the link opens.
    pub from: Duration,
    /// When the link closes.
    pub to: Duration,
    /// The line from the site that dials, and the one back.
    pub lines: [Line; 2],
}

/// Alternating periods up and down, each drawn from an exponential distribution. Neither mean is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outages {
    /// The mean time up.
    pub up: Duration,
    /// The mean time down.
    pub down: Duration,
}

/// A scripted change to the mesh. Links fail silently, and their ends notice only when they time out.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A site loses power, and stays off.
    Crash(usize),
    /// A site's agent starts. If the agent is running, it is stopped cleanly first.
    Restart(usize),
    /// A site loses its disk, and starts again on an empty one.
    Wipe(usize),
    /// A link, by its index in [`Experiment::links`], fails until it is mended.
    Cut(usize),
    /// A link that was cut is mended.
    Mend(usize),
    /// Every link between these sites and the others fails, until the mesh is healed.
    Partition(Vec<usize>),
    /// Every partition ends.
    Heal,
    /// A site's clock jumps by this number of seconds.
    ClockStep(usize, i64),
}

/// Messages between pairs of sites. `pace` and `count` apply to each pair separately.
#[derive(Clone, Debug)]
pub struct Traffic {
    /// The senders.
    pub from: Vec<usize>,
    /// The receivers.
    pub to: Vec<usize>,
    /// Whether each sender picks one random receiver for each message, instead of sending to every receiver. A site
    /// never sends to itself.
    pub scattered: bool,
    /// When the first message is sent.
    pub start: Duration,
    /// The latest time at which a message is sent. Unless the pace is `AtOnce`, at least one of `end`, `count` and
    /// [`Experiment::until`] is set.
    pub end: Option<Duration>,
    /// The maximum number of messages. For `AtOnce`, the default is one.
    pub count: Option<u64>,
    /// How the messages are spread over time.
    pub pace: Pace,
    /// The minimum and maximum size of a body, in bytes. Sizes are drawn uniformly.
    pub size: [usize; 2],
    /// The priority of the messages.
    pub priority: Priority,
    /// The time to live of the messages.
    pub ttl: Option<Duration>,
    /// If set, the messages are requests, and each reply has this size in bytes.
    pub reply_size: Option<usize>,
}

/// How messages are spread over time. No interval is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// All at the start.
    AtOnce,
    /// At this fixed interval.
    Every(Duration),
    /// At random, with this mean interval.
    Poisson(Duration),
}

impl Traffic {
    /// One small message from every site to every other, at the start, in a mesh of `sites` sites.
    pub fn all_pairs(sites: usize) -> Self {
        Self {
            from: (0..sites).collect(),
            to: (0..sites).collect(),
            scattered: false,
            start: Duration::ZERO,
            end: None,
            count: None,
            pace: Pace::AtOnce,
            size: [16, 16],
            priority: Priority::Normal,
            ttl: None,
            reply_size: None,
        }
    }
}
