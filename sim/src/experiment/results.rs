//! What came of an experiment. Times count from its start, and sites and links are named by their indexes.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

/// One run.
#[derive(Clone, Debug, Default)]
pub struct Results {
    /// Its seed.
    pub seed: u64,
    /// When it ended.
    pub ended: Duration,
    /// Every message that an agent accepted, in the order of sending. Replies are not among them.
    pub messages: Vec<MessageResult>,
    /// The messages that no agent had accepted by the end, because it was off or full.
    pub not_accepted: u64,
    /// Every link.
    pub links: Vec<LinkResult>,
    /// The mesh at even steps from the start, and at the end: a few hundred at most.
    pub samples: Vec<Sample>,
    /// The promises that were broken.
    pub violations: Vec<String>,
}

/// Where a message ended up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    /// A consumer was given it.
    Delivered,
    /// It is still stored somewhere.
    Undelivered,
    /// Its time to live ended first.
    Expired,
    /// It is on no disk: its origin or destination lost one, its queue dropped it, or a promise was broken.
    Lost,
}

/// One message.
#[derive(Clone, Debug)]
pub struct MessageResult {
    /// The site that sent it.
    pub from: usize,
    /// The site that it was for.
    pub to: usize,
    /// Its priority.
    pub priority: Priority,
    /// The bytes in its body.
    pub size: usize,
    /// When its application handed it in.
    pub sent: Duration,
    /// Where it ended up.
    pub fate: Fate,
    /// How long it took to reach its consumer.
    pub delay: Option<Duration>,
    /// The least that it could have taken, knowing every outage beforehand and with no size: the bound that
    /// no router can beat. With `None`, no path opened in the whole run.
    pub least_delay: Option<Duration>,
    /// For a request whose outcome came back, how long after sending that was.
    pub round_trip: Option<Duration>,
    /// Each site that a copy of it reached, and when, from its origin on. For one that was delivered, only
    /// the sites on the way of the copy that came first.
    pub visits: Vec<(Duration, usize)>,
    /// Whether it entered its queue twice.
    pub duplicated: bool,
    /// Whether it entered its queue after a later message.
    pub out_of_order: bool,
}

/// One link.
#[derive(Clone, Debug, Default)]
pub struct LinkResult {
    /// When it had a connection: from and until.
    pub up: Vec<[Duration; 2]>,
    /// The bytes sent by the site that dials and by the other, with packet headers but not keep-alives.
    pub bytes: [u64; 2],
}

/// The mesh at one moment.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The moment.
    pub at: Duration,
    /// For each site, the messages (replies too) that wait there to move on. `None` while it is off.
    pub backlog: Vec<Option<u64>>,
    /// For each link, the bytes that it has carried so far, both ways together.
    pub bytes: Vec<u64>,
}

/// The figures of some messages. The field names are those of the JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    /// How many an agent accepted.
    pub sent: u64,
    /// How many of those reached a consumer.
    pub delivered: u64,
    /// How many are still stored somewhere.
    pub undelivered: u64,
    /// How many outlived their time to live.
    pub expired: u64,
    /// How many are on no disk.
    pub lost: u64,
    /// How many entered their queue twice.
    pub duplicated: u64,
    /// How many entered their queue after a later one.
    pub out_of_order: u64,
    /// The mean delay of those delivered, in seconds.
    pub mean_delay_s: Option<f64>,
    /// Their median delay.
    pub p50_delay_s: Option<f64>,
    /// The delay that 99 in 100 did not exceed.
    pub p99_delay_s: Option<f64>,
    /// The mean of the least delays that they could have had.
    pub mean_least_delay_s: Option<f64>,
    /// How many requests had their outcome back.
    pub replied: u64,
    /// The mean time until then.
    pub mean_round_trip_s: Option<f64>,
}

fn mean(times: impl Iterator<Item = Duration>) -> Option<f64> {
    let (count, sum) = times.fold((0_u32, 0.0), |(count, sum), time| (count + 1, sum + time.as_secs_f64()));
    (count > 0).then(|| sum / f64::from(count))
}

impl Results {
    /// The figures of the messages of one priority, or of all.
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
