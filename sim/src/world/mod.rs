//! A simulated mesh: a virtual clock, network and disks, with a real core on every machine.
//!
//! [`World`] is a discrete-event simulator. It runs events in order of time, and those due at the same time in the
//! order in which they were scheduled. All randomness comes from one seeded generator, so adding, removing or
//! reordering a draw changes the history of every seed.
//!
//! Tests, chaos runs and experiments drive a world through its public methods. The world reports what it does, and what
//! its applications see, to the [`Ledger`].

mod app;
mod commands;
mod consumers;
mod dead;
mod indirect;
mod large;
mod network;
mod observer;
mod pipelines;
mod signing;
mod site;
mod sticks;
#[cfg(test)]
mod tampering;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use waypost_core::Core;
use waypost_mcl::SiteName;

use crate::ledger::Ledger;
pub(crate) use crate::model::Decision;
pub use crate::model::{Node, Reply, SendSpec};
pub use commands::Command;
pub use consumers::Behaviour;
pub(crate) use consumers::NOTES;
use network::{Connection, End, Link};
pub use network::{Cut, Line, LinkNo, LinkSpec};
pub use observer::{Observations, Peak, SiteObservations};
use site::Site;
pub use site::{Backup, CommitFault, SiteSpec};
pub use sticks::{Stick, StickNo};

/// The date at which a world normally begins, as a time since 1970: Monday 1 January 2029, 00:00 UTC.
pub const MONDAY: Duration = Duration::from_secs(1_861_920_000);

/// A scheduled event. `start` and `attempt` identify one start of an agent and one dial, so that an event left over
/// from an earlier one is ignored.
enum Event {
    Poll(Node),
    Committed { node: Node, start: u64 },
    Work(Node),
    Dial(LinkNo),
    Answered { link: LinkNo, attempt: u64 },
    Connected(End),
    Flushed(End, usize),
    Frame(End, Bytes),
    Lost(End),
}

/// An event in the agenda. The order is reversed, so that the max-heap yields the earliest event first.
struct Scheduled {
    at: Duration,
    serial: u64,
    event: Event,
}

impl Ord for Scheduled {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.at, other.serial).cmp(&(self.at, self.serial))
    }
}

impl PartialOrd for Scheduled {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Scheduled {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Scheduled {}

/// A mesh in virtual time. The same seed and the same calls give the same history.
pub struct World {
    now: Duration,
    start_date: Duration,
    rng: ChaCha8Rng,
    agenda: BinaryHeap<Scheduled>,
    scheduled: u64,
    sites: Vec<Site>,
    machines: BTreeMap<SiteName, Vec<Node>>,
    links: Vec<Link>,
    connections: Vec<Connection>,
    sticks: Vec<Stick>,
    ledger: Ledger,
    frames: u64,
    observer: Option<observer::Observer>,
    keeps_hops: bool,
    checks_links: bool,
    is_indirect: bool,
    trace: Option<Vec<String>>,
    #[cfg(test)]
    tamper: tampering::Tamper,
}

impl World {
    /// An empty world that begins at [`MONDAY`].
    pub fn new(seed: u64) -> Self {
        Self::beginning(seed, Duration::ZERO)
    }

    /// An empty world that begins `before_monday` earlier than [`MONDAY`].
    pub fn beginning(seed: u64, before_monday: Duration) -> Self {
        Self {
            now: Duration::ZERO,
            start_date: MONDAY.saturating_sub(before_monday),
            rng: ChaCha8Rng::seed_from_u64(seed),
            agenda: BinaryHeap::new(),
            scheduled: 0,
            sites: Vec::new(),
            machines: BTreeMap::new(),
            links: Vec::new(),
            connections: Vec::new(),
            sticks: Vec::new(),
            ledger: Ledger::default(),
            frames: 0,
            observer: None,
            keeps_hops: false,
            checks_links: false,
            is_indirect: false,
            trace: None,
            #[cfg(test)]
            tamper: Default::default(),
        }
    }

    /// Starts recording a trace of events. Tracing does not change the history.
    pub fn keep_trace(&mut self) {
        self.trace.get_or_insert_default();
    }

    /// Has the ledger start recording every link that each message crosses.
    pub fn keep_hops(&mut self) {
        self.keeps_hops = true;
    }

    /// Has the ledger start checking that messages leave on each link in order of priority, and encrypted.
    pub fn check_priority_on_links(&mut self) {
        self.checks_links = true;
    }

    /// The true date, as a time since 1970.
    pub fn true_date(&self) -> Duration {
        self.start_date + self.now
    }

    /// The recorded trace, with one line for each event.
    pub fn trace(&self) -> &[String] {
        self.trace.as_deref().unwrap_or_default()
    }

    /// Adds a line to the trace, if tracing is on. A text that starts with a space is a detail, which `waypost sim
    /// chaos` prints only when one seed is replayed.
    pub fn note<T: Display>(&mut self, node: Node, what: impl FnOnce(&Self) -> T) {
        if self.trace.is_some() {
            let line = format!("{:>11.4}s  {:<6} {}", self.now.as_secs_f64(), self.name(node), what(self));
            self.trace.get_or_insert_default().push(line);
        }
    }

    /// The time since the world began.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The record of what applications have sent and received, and of the promises that were broken.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// Has the ledger check that all sites know the same subscriptions. Call this once advertisements have had time to
    /// spread, and every site has answered [`Command::ListSites`].
    pub fn expect_agreement(&mut self) {
        self.ledger.agree(self.now);
    }

    /// How many frames have been sent on all links.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// The name of a machine's site.
    pub fn name(&self, node: Node) -> &SiteName {
        &self.sites[node.0].spec.name
    }

    /// The agent on a machine, if it is running.
    pub fn core(&mut self, node: Node) -> Option<&mut Core> {
        self.sites[node.0].core.as_mut()
    }

    /// Whether no frame is in flight and no commit is in progress.
    pub fn is_idle(&self) -> bool {
        !self.has_frames_in_flight() && self.sites.iter().all(|site| site.writing.is_none())
    }

    /// Whether every agent is running, has no message left to forward, confirm or deliver, and has answered all its
    /// application's requests.
    pub fn is_settled(&self) -> bool {
        self.sites.iter().all(|site| site.unsettled().is_none())
    }

    /// Whether every accepted message is finished. Unlike [`is_settled`](Self::is_settled), this ignores unanswered
    /// requests.
    pub fn has_no_messages(&self) -> bool {
        self.sites.iter().all(|site| site.unfinished_work().is_none())
    }

    /// For each machine that is not settled, the reason.
    pub fn unsettled(&self) -> Vec<String> {
        let reason = |site: &Site| site.unsettled().map(|what| format!("{} {what}", site.spec.name));
        self.sites.iter().filter_map(reason).collect()
    }

    /// The time of the next scheduled event.
    pub fn next_event(&self) -> Option<Duration> {
        self.agenda.peek().map(|next| next.at)
    }

    /// Runs all events up to and including the time `end`.
    pub fn run_until(&mut self, end: Duration) {
        while self.next_event().is_some_and(|at| at <= end) {
            let Scheduled { at, event, .. } = self.agenda.pop().expect("the next event was just peeked at");
            self.set_time(at);
            match event {
                Event::Poll(node) => self.poll(node),
                Event::Committed { node, start } => self.committed(node, start),
                Event::Work(node) => self.work(node),
                Event::Dial(link) => self.dial(link),
                Event::Answered { link, attempt } => self.answered(link, attempt),
                Event::Connected(end) => self.connected(end),
                Event::Flushed(end, bytes) => self.flushed(end, bytes),
                Event::Frame(end, frame) => self.frame_arrives(end, frame),
                Event::Lost(end) => self.lost(end),
            }
        }
        self.set_time(self.now.max(end));
    }

    fn set_time(&mut self, now: Duration) {
        self.now = now;
        self.ledger.set_time(now);
    }

    /// Runs the world for a further `time`.
    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.now + time);
    }

    /// Runs until the mesh is [settled](Self::is_settled), and returns whether it is. Gives up after the time `limit`,
    /// or once more than `frames` frames have been sent since the world began.
    pub fn settle(&mut self, limit: Duration, frames: u64) -> bool {
        let end = self.now + limit;
        while self.now < end && self.frames <= frames {
            let step = self.now + Duration::from_millis(250);
            self.run_until(self.next_event().map_or(end, |at| at.max(step)).min(end));
            if self.is_idle() && self.is_settled() {
                return true;
            }
        }
        false
    }

    fn schedule(&mut self, at: Duration, event: Event) {
        self.scheduled += 1;
        self.agenda.push(Scheduled { at: at.max(self.now), serial: self.scheduled, event });
    }
}
