//! The figures that sum up a run. The terminal, the JSON, the CSV files and the report all show these, and their field names are
//! those that users see.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use super::model::Experiment;
use super::results::{Fate, MessageResult, Results};

/// A message counts as held up once it has taken this much longer than its least possible delay.
const HELD_UP_AFTER: Duration = Duration::from_secs(2);

/// Totals and delays for a set of messages.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    /// How many messages an agent accepted.
    pub sent: u64,
    /// How many messages no agent had accepted by the end, because the agent was off or full.
    pub not_accepted: u64,
    /// How many messages reached a consumer.
    pub delivered: u64,
    /// The fraction of all messages that reached a consumer, counting those that were not accepted too.
    pub delivered_share: Option<f64>,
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
    /// How many requests got a reply.
    pub replied: u64,
    /// How many requests ended with a failure instead.
    pub failed_requests: u64,
    /// The mean time from sending a request until its reply came back, in seconds.
    pub mean_round_trip_s: Option<f64>,
}

/// The figures of a run that are not about single messages.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    /// The seed.
    pub seed: u64,
    /// The number of sites.
    pub sites: usize,
    /// The number of links.
    pub links: usize,
    /// When the run ended, in seconds.
    pub ended_s: f64,
    /// The bytes that all links carried.
    pub link_bytes: u64,
    /// The most messages and replies that waited at any one site.
    pub peak_backlog: u64,
    /// The most bytes that any one site stored.
    pub peak_bytes: u64,
    /// How many sites had no room for a message at some time.
    pub full_sites: u64,
    /// The time of the last event, in seconds.
    pub last_event_s: Option<f64>,
    /// The seconds from the last event until no message was held up any more, if that happened.
    pub catch_up_s: Option<f64>,
    /// How many promises were broken.
    pub violations: usize,
}

/// The figures of one site.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SiteFigures {
    /// The most messages and replies that waited at the site.
    pub peak_backlog: u64,
    /// When that was, in seconds.
    pub peak_backlog_at_s: f64,
    /// The most bytes that the site stored.
    pub peak_bytes: u64,
    /// The bytes that it may store.
    pub max_bytes: u64,
    /// When the site first had no room for a message, in seconds.
    pub full_at_s: Option<f64>,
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
        let mut delays: Vec<_> = messages().filter_map(MessageResult::delay).collect();
        delays.sort_unstable();
        let percentile = |p: usize| {
            delays.get((delays.len() * p).div_ceil(100).saturating_sub(1)).map(Duration::as_secs_f64)
        };
        let all = count(&|_| true);
        let [delivered, undelivered, expired, lost, not_accepted] =
            [Fate::Delivered, Fate::Undelivered, Fate::Expired, Fate::Lost, Fate::NotAccepted]
                .map(|fate| count(&|message| message.fate == fate));
        Summary {
            sent: all - not_accepted,
            not_accepted,
            delivered,
            delivered_share: (all > 0).then(|| delivered as f64 / all as f64),
            undelivered,
            expired,
            lost,
            duplicated: count(&|message| message.duplicated),
            out_of_order: count(&|message| message.out_of_order),
            mean_delay_s: mean(delays.iter().copied()),
            p50_delay_s: percentile(50),
            p99_delay_s: percentile(99),
            mean_least_delay_s: mean(
                messages().filter_map(|message| message.delay().and(message.least_delay)),
            ),
            replied: count(&|message| message.round_trip.is_some()),
            failed_requests: count(&|message| message.failed),
            mean_round_trip_s: mean(messages().filter_map(|message| message.round_trip)),
        }
    }

    /// A summary for each priority that had any messages, the most urgent first.
    pub fn by_priority(&self) -> Vec<(Priority, Summary)> {
        let is_used = |priority: &Priority| self.messages.iter().any(|message| message.priority == *priority);
        let used = Priority::ALL.into_iter().rev().filter(is_used);
        used.map(|priority| (priority, self.summary(Some(priority)))).collect()
    }

    /// The figures of each site.
    pub fn by_site(&self, experiment: &Experiment) -> Vec<SiteFigures> {
        let sites = self.observed.sites.iter().zip(&experiment.sites).map(|(seen, site)| SiteFigures {
            peak_backlog: seen.peak_backlog.value,
            peak_backlog_at_s: seen.peak_backlog.at.as_secs_f64(),
            peak_bytes: seen.peak_bytes.value,
            max_bytes: site.spec.settings.max_bytes,
            full_at_s: seen.full_at.map(|at| at.as_secs_f64()),
        });
        sites.collect()
    }

    /// The figures of the whole run.
    pub fn totals(&self, experiment: &Experiment) -> Totals {
        let sites = || self.observed.sites.iter();
        let last_event = experiment.events.iter().map(|(at, _)| *at).filter(|at| *at <= self.ended).max();
        Totals {
            seed: self.seed,
            sites: experiment.sites.len(),
            links: experiment.links.len(),
            ended_s: self.ended.as_secs_f64(),
            link_bytes: self.links.iter().flat_map(|link| link.bytes).sum(),
            peak_backlog: sites().map(|site| site.peak_backlog.value).max().unwrap_or(0),
            peak_bytes: sites().map(|site| site.peak_bytes.value).max().unwrap_or(0),
            full_sites: sites().filter(|site| site.full_at.is_some()).count() as u64,
            last_event_s: last_event.map(|at| at.as_secs_f64()),
            catch_up_s: last_event.and_then(|at| Some((self.caught_up(at)? - at).as_secs_f64())),
            violations: self.violations.len(),
        }
    }

    /// The first time from `since` on at which no message is held up. All that were waiting at `since` count as held up. There
    /// is no such time if messages still wait at the end while a site is off.
    fn caught_up(&self, since: Duration) -> Option<Duration> {
        let held_up = |message: &MessageResult| {
            let is_waiting = matches!(message.fate, Fate::Undelivered | Fate::NotAccepted);
            let due = message.sent + message.least_delay.unwrap_or_default() + HELD_UP_AFTER;
            let from = if message.sent < since { since } else { due };
            (from < message.ended).then_some((from, if is_waiting { Duration::MAX } else { message.ended }))
        };
        let mut periods = Vec::from_iter(self.messages.iter().filter_map(held_up));
        periods.sort_unstable();
        if periods.iter().any(|&(_, to)| to == Duration::MAX)
            && self.off.iter().any(|off| off.at(self.ended).0)
        {
            return None;
        }
        let extend = |end: Duration, (from, to)| if from <= end { end.max(to) } else { end };
        Some(periods.into_iter().fold(since, extend)).filter(|end| *end <= self.ended)
    }
}
