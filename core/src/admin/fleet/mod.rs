//! Asks other sites for their health, and keeps each site's last answer.
//!
//! Sites are asked only when a client wants a fleet report (`view.rs`). The queries are rate-limited, above all over
//! metered links, so a console that is left open costs the mesh little.

mod view;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::health::{FleetTargets, Health, Rates};
use waypost_mcl::wire;
use waypost_routing::{Constraints, Router, SiteName, Time};

use super::health::SUMMARY_BYTES;
use super::traceroute::Queries;
use crate::mesh::sealing;
use crate::model::{About, Allowance, Found, Onward, QUERY_TIMEOUT, Report};
use crate::store::Table;
use crate::txn::Txn;

/// The least time between two queries to one site, however many clients ask.
const INTERVAL: Duration = Duration::from_secs(5);

/// The least time between two queries to a site that a client names, and between two checks of this site itself.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);

/// The most queries that are open at once. This bounds how many an urgent parcel waits behind on a slow link.
const WINDOW: usize = 32;

/// The approximate bytes on the wire of a query and its report, not counting the summary.
const OVERHEAD: u64 = 480;

/// How often a site's answer is stored while its findings stay the same. An open console must not wear out a disk.
const SAVE_EVERY: Duration = Duration::from_secs(600);

/// Whether `interval` has passed since something was `last` done, or it has never been done.
fn is_due(last: Option<Time>, interval: Duration, now: Time) -> bool {
    last.is_none_or(|last| now >= last + interval)
}

/// The last health summary that a site sent.
#[derive(Serialize, Deserialize)]
struct LastAnswer {
    summary: Bytes,
    /// When the answer arrived, on this site's clock.
    heard: Time,
    /// When the answer arrived, as a date.
    date: Duration,
    /// Whether the answer arrived since the agent started.
    #[serde(skip)]
    is_new: bool,
}

impl LastAnswer {
    fn health(&self) -> Option<Health> {
        wire::decode_known(&self.summary).ok()
    }

    /// The age of the answer. This site's clock may have stood still while the agent was off, so the date counts too
    /// for an answer from before the start. No answer may seem fresher than it is.
    fn age(&self, tx: &Txn) -> Duration {
        let by_date = tx.date().saturating_sub(self.date);
        tx.now.since(self.heard).max(if self.is_new { Duration::ZERO } else { by_date })
    }
}

/// How the last query to a site ended.
enum Outcome {
    Answered,
    /// The query got only as far as this site, for this reason.
    Stopped(SiteName, Onward),
    TimedOut,
}

/// A site's message rates, and the bytes per second that it exchanges with each neighbour.
type Traffic = (Rates, BTreeMap<SiteName, f64>);

/// What this site knows about the health of one site. It is a row of [`Table::Health`].
#[derive(Default, Serialize, Deserialize)]
struct SiteRecord {
    last_answer: Option<LastAnswer>,
    /// The allowance of the tightest metered link on the path to the site.
    allowance: Option<Allowance>,
    asked: Option<Time>,
    #[serde(skip)]
    outcome: Option<Outcome>,
    /// The traffic between the site's last two answers.
    #[serde(skip)]
    traffic: Option<Traffic>,
    #[serde(skip)]
    saved: Option<Time>,
    /// Whether the site is waiting to be asked, or has been asked and may still answer.
    #[serde(skip)]
    is_pending: bool,
}

/// The health of every site, as far as it is known, and the queries that will update it.
#[derive(Default)]
pub(crate) struct FleetMonitor {
    /// The records are loaded for the first fleet report, which at most sites never comes.
    records: BTreeMap<SiteName, SiteRecord>,
    is_loaded: bool,
    /// The sites that will be asked as soon as the [`WINDOW`] allows.
    waiting: VecDeque<SiteName>,
    queries: Queries<SiteName>,
    /// When the router was last told to refresh its map, which matters only at a leaf.
    refreshed: Option<Time>,
}

impl FleetMonitor {
    /// Schedules a query to each of the reachable `sites` that is among the `targets` and is due.
    fn schedule(&mut self, now: Time, router: &mut Router, targets: &FleetTargets, sites: Vec<SiteName>) {
        // The sites beyond a metered link share its allowance, so first add up what it costs to ask them all once.
        let mut round_bytes = BTreeMap::<_, u64>::new();
        for record in sites.iter().filter_map(|site| self.records.get(site)) {
            let Some(allowance) = &record.allowance else { continue };
            let summary_bytes = record.last_answer.as_ref().map_or(0, |answer| answer.summary.len() as u64);
            *round_bytes.entry(allowance.clone()).or_default() += OVERHEAD + summary_bytes;
        }
        let (before, mut shortest) = (self.waiting.len(), Duration::MAX);
        for site in sites {
            let record = self.records.entry(site.clone()).or_default();
            let seconds = |it: &Allowance| round_bytes[it].saturating_mul(86_400) / it.bytes_a_day.max(1);
            let usual = INTERVAL.max(Duration::from_secs(record.allowance.as_ref().map_or(0, seconds)));
            shortest = shortest.min(usual);
            let interval = match targets {
                FleetTargets::Due => usual,
                FleetTargets::Site(named) if *named == site => SHORT_INTERVAL,
                FleetTargets::Site(_) | FleetTargets::Nobody => continue,
            };
            if !record.is_pending && is_due(record.asked, interval, now) {
                record.is_pending = true;
                self.waiting.push_back(site);
            }
        }
        if self.waiting.len() > before && is_due(self.refreshed, shortest, now) {
            self.refreshed = Some(now);
            router.refresh(None);
        }
    }

    pub(crate) fn next_wakeup(&self, now: Time) -> Option<Time> {
        let can_ask = !self.waiting.is_empty() && self.queries.open.len() < WINDOW;
        if can_ask { Some(now) } else { self.queries.deadlines.next() }
    }

    /// Gives up on the sites that have not answered in time, and asks the next ones.
    pub(crate) fn advance(&mut self, tx: &mut Txn) {
        while let Some(site) = self.queries.pop_due(tx.now) {
            let record = self.records.entry(site).or_default();
            record.outcome = Some(Outcome::TimedOut);
            record.is_pending = false;
        }
        while self.queries.open.len() < WINDOW
            && let Some(to) = self.waiting.pop_front()
        {
            self.records.entry(to.clone()).or_default().asked = Some(tx.now);
            self.queries.ask(tx, to.clone(), Constraints::default(), About::Health(None), to);
        }
    }

    /// Records the report on a health query.
    pub(crate) fn receive(&mut self, tx: &mut Txn, report: Report) {
        let Some(Found::Health(summary, allowance)) = report.found else { return };
        let summary = summary.and_then(|summary| sealing::open_summary(&tx.store, &report.site, summary));
        self.queries.deadlines.clear(&report.number);
        let asked = self.queries.open.remove(&report.number);
        // On a slow path every answer may come after its deadline, so a late answer is used too.
        let late = || Some(report.site.clone()).filter(|from| summary.is_some() && *from != tx.site);
        let Some(site) = asked.clone().or_else(late) else { return };
        let Some(record) = self.records.get_mut(&site) else { return };
        record.is_pending &= asked.is_none();
        let mut has_changed = false;
        match summary.filter(|summary| report.site == site && summary.len() <= SUMMARY_BYTES) {
            Some(summary) => has_changed = record.update(tx, summary),
            None => record.outcome = Some(Outcome::Stopped(report.site, report.onward)),
        }
        record.allowance = allowance;
        // A query over a metered link is always stored, so that a restart does not spend the allowance again.
        if has_changed || record.allowance.is_some() || is_due(record.saved, SAVE_EVERY, tx.now) {
            record.saved = Some(tx.now);
            tx.store.put(Table::Health.key().name(site.ascii()), &(&site, &*record));
        }
    }
}

impl SiteRecord {
    /// Records a new summary. Returns whether the kinds of the site's findings have changed.
    fn update(&mut self, tx: &Txn, summary: Bytes) -> bool {
        let answer = LastAnswer { summary, heard: tx.now, date: tx.date(), is_new: true };
        let (old, new) = (self.last_answer.as_ref().and_then(LastAnswer::health), answer.health());
        if let Some(last) = self.last_answer.as_ref().filter(|last| last.summary != answer.summary) {
            let both = old.as_ref().zip(new.as_ref());
            self.traffic = both.and_then(|(old, new)| traffic(old, new, last.age(tx)));
        }
        self.last_answer = Some(answer);
        self.outcome = Some(Outcome::Answered);
        let kinds = |health: Health| Vec::from_iter(health.findings.into_iter().map(|finding| finding.kind));
        old.map(kinds) != new.map(kinds)
    }
}

/// The traffic between two answers that arrived `elapsed` apart. Returns `None` if the site's agent restarted between
/// them, which shows as an uptime that has grown by less than `elapsed`.
fn traffic(old: &Health, new: &Health, elapsed: Duration) -> Option<Traffic> {
    let over = Duration::from_millis(new.uptime_ms.checked_sub(old.uptime_ms)?);
    let over_s = (!over.is_zero() && over + QUERY_TIMEOUT >= elapsed).then_some(over.as_secs_f64())?;
    let rate = |old: u64, new: u64| Some(new.checked_sub(old)? as f64 / over_s);
    let sent = rate(old.counters.sent, new.counters.sent)?;
    let delivered = rate(old.counters.delivered, new.counters.delivered)?;
    let acknowledged = rate(old.counters.acknowledged, new.counters.acknowledged)?;
    let link_rate = |site| rate(*old.carried.get(site)?, new.carried[site]);
    let links = new.carried.keys().filter_map(|site| Some((site.clone(), link_rate(site)?)));
    Some((Rates { sent, delivered, acknowledged, over_s }, links.collect()))
}
