//! The measurements from one run of an experiment.
//!
//! The CSV files, the HTML report and the output of `waypost sim run` are all made from these types. Times count from
//! the start of the experiment, and sites and links are identified by their indexes.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use crate::changes::Changes;
use crate::ledger::Hop;
use crate::world::Observations;

/// The results of one run.
#[derive(Clone, Debug, Default)]
pub struct Results {
    /// The seed.
    pub seed: u64,
    /// When the run ended.
    pub ended: Duration,
    /// Every message that an application submitted, in that order. Replies are not included.
    pub messages: Vec<MessageResult>,
    /// The results for each link.
    pub links: Vec<LinkResult>,
    /// The peaks of each site, and what its messages waited for.
    pub observed: Observations,
    /// For each site, whether it was off.
    pub(crate) off: Vec<Changes<bool>>,
    /// The state of the mesh at regular intervals, and at the end. There are at most a few hundred samples.
    pub samples: Vec<Sample>,
    /// The promises that were broken.
    pub violations: Vec<String>,
}

/// Where a message ended up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    /// The message was delivered to a consumer.
    Delivered,
    /// The message is still stored somewhere.
    Undelivered,
    /// The message's time to live ended before it was delivered.
    Expired,
    /// The message is on no disk: its origin or destination lost a disk, its queue dropped it, or a promise was broken.
    Lost,
    /// The origin's agent never accepted the message, because it was off or full.
    #[default]
    NotAccepted,
}

/// The results for one message.
#[derive(Clone, Debug, Default)]
pub struct MessageResult {
    /// The origin.
    pub from: usize,
    /// The destination.
    pub to: usize,
    /// The priority.
    pub priority: Priority,
    /// The size of the body in bytes.
    pub size: usize,
    /// When the application submitted the message.
    pub sent: Duration,
    /// When the origin's agent accepted it.
    pub accepted: Option<Duration>,
    /// Where the message ended up.
    pub fate: Fate,
    /// When the message was delivered, expired or was lost. If it still waits, this is the end of the run.
    pub ended: Duration,
    /// The least possible delay, for a message of zero size and a router that knew every outage in advance. `None`
    /// means that no path opened during the run.
    pub least_delay: Option<Duration>,
    /// The time from sending a request until its reply came back, if it did.
    pub round_trip: Option<Duration>,
    /// Whether the message is a request whose sender was told that it had failed.
    pub failed: bool,
    /// Every link that a copy of the message crossed, in order of time.
    pub hops: Box<[Hop]>,
    /// Whether the message entered its queue twice.
    pub duplicated: bool,
    /// Whether the message entered its queue after a later message.
    pub out_of_order: bool,
}

/// The results for one link.
#[derive(Clone, Debug, Default)]
pub struct LinkResult {
    /// The start and end of each connection.
    pub up: Vec<[Duration; 2]>,
    /// The bytes sent by the site that dials and by the other, with packet headers but not keep-alives.
    pub bytes: [u64; 2],
    /// Why the link could not be used, at the times when it could not.
    pub(crate) obstacles: Changes<Option<Obstacle>>,
}

/// Why a link cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// The link's schedule has it closed.
    Closed,
    /// The link has a random outage, has been cut, or crosses a partition.
    Down,
}

/// The mesh at one moment.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The time of the sample.
    pub at: Duration,
    /// For each site, how many messages and replies wait there to be forwarded. `None` while the site is off.
    pub backlog: Vec<Option<u64>>,
    /// For each link, the bytes that it has carried so far from the site that dials, and from the other.
    pub bytes: Vec<[u64; 2]>,
}

impl MessageResult {
    /// How long the message took to reach its consumer.
    pub fn delay(&self) -> Option<Duration> {
        (self.fate == Fate::Delivered).then(|| self.ended - self.sent)
    }

    /// The sites on the message's way, and when it reached each, starting with the origin. This is the way of the first copy
    /// to reach the destination, or else of the copy that moved last.
    pub fn visits(&self) -> Vec<(Duration, usize)> {
        let hops = &self.hops[..self.hops.partition_point(|hop| hop.at <= self.ended)];
        let arrival = hops.iter().position(|hop| hop.to.index() == self.to);
        let hops = arrival.map_or(hops, |last| &hops[..=last]);
        // Walk back, taking the last earlier hop into each site.
        let (mut visits, mut site) = (Vec::new(), hops.last().map(|hop| hop.to));
        for hop in hops.iter().rev() {
            if site == Some(hop.to) {
                visits.push((hop.at, hop.to.index()));
                site = Some(hop.from);
            }
        }
        visits.push((self.sent, self.from));
        visits.reverse();
        visits
    }
}
