//! The measurements from one run of an experiment, and their summary.
//!
//! The CSV files, the HTML report and the output of `waypost sim run` are all made from these types. Times count from
//! the start of the experiment, and sites and links are identified by their indexes.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

/// The results of one run.
#[derive(Clone, Debug, Default)]
pub struct Results {
    /// The seed.
    pub seed: u64,
    /// When the run ended.
    pub ended: Duration,
    /// Every message that an agent accepted, in the order of sending. Replies are not included.
    pub messages: Vec<MessageResult>,
    /// How many messages no agent had accepted by the end, because the agent was off or full.
    pub not_accepted: u64,
    /// The results for each link.
    pub links: Vec<LinkResult>,
    /// The state of the mesh at regular intervals, and at the end. There are at most a few hundred samples.
    pub samples: Vec<Sample>,
    /// The promises that were broken.
    pub violations: Vec<String>,
}

/// Where a message ended up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    /// The message was delivered to a consumer.
    Delivered,
    /// The message is still stored somewhere.
    Undelivered,
    /// The message's time to live ended before it was delivered.
    Expired,
    /// The message is on no disk: its origin or destination lost a disk, its queue dropped it, or a promise was broken.
    Lost,
}

/// The results for one message.
#[derive(Clone, Debug)]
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
    /// Where the message ended up.
    pub fate: Fate,
    /// How long the message took to reach its consumer.
    pub delay: Option<Duration>,
    /// The least possible delay, for a message of zero size and a router that knew every outage in advance. `None`
    /// means that no path opened during the run.
    pub least_delay: Option<Duration>,
    /// The time from sending a request until its outcome came back, if it did.
    pub round_trip: Option<Duration>,
    /// Each site that a copy of the message reached, and when, starting with the origin. For a delivered message, only
    /// the path of the first copy to arrive.
    pub visits: Vec<(Duration, usize)>,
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
}

/// The mesh at one moment.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The time of the sample.
    pub at: Duration,
    /// For each site, how many messages and replies wait there to be forwarded. `None` while the site is off.
    pub backlog: Vec<Option<u64>>,
    /// For each link, the bytes that it has carried so far, in both directions together.
    pub bytes: Vec<u64>,
}

/// Totals and delays for a set of messages. The field names are those of the JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    /// How many messages an agent accepted.
    pub sent: u64,
    /// How many messages reached a consumer.
    pub delivered: u64,
    /// How many messages are still stored somewhere.
    pub undelivered: u64,
    /// How many messages expired before they were delivered.
    pub expired: u64,
    /// How many undelivered messages are on no disk.
    pub lost: u64,
    /// How many messages entered their queue twice.
    pub duplicated: u64,
    /// How many messages entered their queue after a later one.
    pub out_of_order: u64,
    /// The mean delay of the delivered messages, in seconds.
    pub mean_delay_s: Option<f64>,
    /// The median delay, in seconds.
    pub p50_delay_s: Option<f64>,
    /// The 99th percentile of the delay, in seconds.
    pub p99_delay_s: Option<f64>,
    /// The mean of the least possible delays of the delivered messages, in seconds.
    pub mean_least_delay_s: Option<f64>,
    /// How many requests got an outcome.
    pub replied: u64,
    /// The mean time from sending a request until its outcome came back, in seconds.
    pub mean_round_trip_s: Option<f64>,
}

fn mean(times: impl Iterator<Item = Duration>) -> Option<f64> {
    let (count, sum) = times.fold((0_u32, 0.0), |(count, sum), time| (count + 1, sum + time.as_secs_f64()));
    (count > 0).then(|| sum / f64::from(count))
}

impl Results {
    /// Summarises the messages of one priority, or all messages if `priority` is `None`.
    pub fn summary(&self, priority: Option<Priority>) -> Summary {
        let messages =
            || self.messages.iter().filter(|message| priority.is_none_or(|only| only == message.priority));
        let count = |wanted: &dyn Fn(&MessageResult) -> bool| {
            messages().filter(|message| wanted(message)).count() as u64
        };
        let mut delays: Vec<_> = messages().filter_map(|message| message.delay).collect();
        delays.sort();
        let percentile = |p: usize| {
            delays.get((delays.len() * p).div_ceil(100).saturating_sub(1)).map(Duration::as_secs_f64)
        };
        let sent = count(&|_| true);
        let [delivered, undelivered, expired, lost] =
            [Fate::Delivered, Fate::Undelivered, Fate::Expired, Fate::Lost]
                .map(|fate| count(&|message| message.fate == fate));
        Summary {
            sent,
            delivered,
            undelivered,
            expired,
            lost,
            duplicated: count(&|message| message.duplicated),
            out_of_order: count(&|message| message.out_of_order),
            mean_delay_s: mean(delays.iter().copied()),
            p50_delay_s: percentile(50),
            p99_delay_s: percentile(99),
            mean_least_delay_s: mean(messages().filter_map(|message| message.delay.and(message.least_delay))),
            replied: count(&|message| message.round_trip.is_some()),
            mean_round_trip_s: mean(messages().filter_map(|message| message.round_trip)),
        }
    }
}
