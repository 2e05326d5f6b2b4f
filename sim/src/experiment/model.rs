//! An experiment with every choice made: what any input comes down to.
//!
//! Times count from the start of the experiment, which is a Monday at 00:00 UTC. The sites have met before
//! it, so each starts with the whole map. A site is named by its index in [`Experiment::sites`].

use std::time::Duration;

use waypost_mcl::Priority;
use waypost_routing::Window;

use crate::world::{Line, SiteSpec};

/// A mesh, and what happens to it.
#[derive(Clone, Debug, Default)]
pub struct Experiment {
    /// What to call it.
    pub name: String,
    /// Its sites. No two have one name.
    pub sites: Vec<Site>,
    /// Its links. No two join the same sites, and none joins a site to itself.
    pub links: Vec<Link>,
    /// What befalls it, in any order.
    pub events: Vec<(Duration, Event)>,
    /// What its applications send.
    pub traffic: Vec<Traffic>,
    /// When to stop, if it has not ended by itself.
    pub until: Option<Duration>,
    /// Whether the agents are told nothing of their links' timetables, and must go by outages alone.
    pub withhold_timetables: bool,
}

/// A site.
#[derive(Clone, Debug)]
pub struct Site {
    /// Its machine.
    pub spec: SiteSpec,
    /// What its input calls it: any text.
    pub label: String,
    /// Its longitude and latitude, in degrees.
    pub position: Option<[f64; 2]>,
}

/// A two-way link.
#[derive(Clone, Debug)]
pub struct Link {
    /// The site that dials, and the one that listens.
    pub ends: [usize; 2],
    /// Its cost, for routing: at least 1.
    pub cost: u32,
    /// Each of its directions, unless a [`Contact`] says otherwise.
    pub line: Line,
    /// When it is due to be open.
    pub schedule: Schedule,
    /// Failures that nobody can foresee, whatever the schedule says.
    pub outages: Option<Outages>,
}

/// When a link is due to be open.
#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    /// All the time.
    Always,
    /// In these windows of each week: at most [`waypost_routing::WINDOWS`].
    Weekly(Vec<Window>),
    /// In these contacts, which are in order and do not overlap: at most [`waypost_routing::CONTACTS`].
    /// Where one starts as the last ends, the connection stays up.
    Contacts(Vec<Contact>),
}

/// A stretch of time for which a link is open both ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Contact {
    /// When it opens.
    pub from: Duration,
    /// When it closes.
    pub to: Duration,
    /// The line from the site that dials, and the one back.
    pub lines: [Line; 2],
}

/// Times up and times down, each drawn from an exponential distribution. Neither mean is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outages {
    /// The mean time up.
    pub up: Duration,
    /// The mean time down.
    pub down: Duration,
}

/// Something that befalls a mesh. Links fail silently, and their ends find out by time-out.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A site loses power, and stays off.
    Crash(usize),
    /// A site's agent starts. If it was running, it is stopped cleanly first.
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
    /// A site's date jumps by so many seconds.
    ClockStep(usize, i64),
}

/// Messages between pairs of sites. Each pair has the whole of `pace` and `count` to itself.
#[derive(Clone, Debug)]
pub struct Traffic {
    /// The senders.
    pub from: Vec<usize>,
    /// The receivers.
    pub to: Vec<usize>,
    /// Whether each sender picks one receiver for each message, at random, instead of sending to them all.
    /// Either way it leaves itself out.
    pub scattered: bool,
    /// When the first message is sent.
    pub start: Duration,
    /// When the last may be. Unless the pace is `AtOnce`, this or `count` or the experiment's end is set.
    pub end: Option<Duration>,
    /// How many are sent at most. At `AtOnce`, the default is one.
    pub count: Option<u64>,
    /// How they are spread over time.
    pub pace: Pace,
    /// The least and the most bytes in a body. Each size between is as likely.
    pub size: [usize; 2],
    /// Their priority.
    pub priority: Priority,
    /// Their time to live.
    pub ttl: Option<Duration>,
    /// Makes them requests, with replies of so many bytes.
    pub reply_size: Option<usize>,
}

/// How messages are spread over time. No interval is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// All at the start.
    AtOnce,
    /// One in each such interval.
    Every(Duration),
    /// At random, with this mean interval.
    Poisson(Duration),
}

impl Traffic {
    /// One small message from each of so many sites to every other, at the start.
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
