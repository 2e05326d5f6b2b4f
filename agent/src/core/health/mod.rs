//! How the site is doing, and how the others were when they were last asked.
//!
//! Nothing here runs until somebody asks, so a quiet mesh stays quiet. `waypost doctor`, the metrics and other sites
//! are all told what the same [`rules`] find.

mod asking;
mod fleet;
mod loss_rules;
mod queue_rules;
mod rules;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use waypost_config::settings::Dial;
use waypost_mcl::health::{Checkup, Counters, Disk, Finding, Health};
use waypost_mcl::wire;
use waypost_routing::Time;

use super::context::Context;
use super::links::Links;
use super::post::Post;
use super::status;
pub(crate) use asking::{Allowance, Asking};
use rules::Facts;

/// The most findings of one kind that a client is told. The rest are counted.
const OF_A_KIND: usize = 10;

/// The most findings that another site is told, and the most bytes in each of their texts.
const TOLD: usize = 4;
const TEXT: usize = 320;

/// The most neighbours whose traffic it is told. A hub's spokes tell of the rest.
const NEIGHBOURS: usize = 8;

/// The largest summary, in bytes. Those limits keep it smaller, and a larger one is dropped.
pub(crate) const SUMMARY: usize = 4096;

/// For how long other sites get the same summary, so that many askers cost no more than one.
const REUSE: Duration = Duration::from_secs(1);

/// What only the driver can see. Like the store, it is read at once, and only on demand.
pub trait Surroundings {
    /// The disk that holds the store.
    fn disk(&self) -> Option<Disk>;

    /// What is wrong with the machine and the site's folder.
    fn findings(&self) -> Vec<Finding>;

    /// What went wrong the last time that a link was dialled.
    fn dial_fault(&self, dial: &Dial) -> Option<DialFault>;
}

/// What went wrong with a dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DialFault {
    /// No connection was made, for this cause.
    Unreached(String),
    /// One end would not have the other, for this reason.
    Refused(String),
    /// It connected over TCP, and would rather have used UDP.
    NoUdp,
}

/// What is kept for health's sake alone.
#[derive(Default)]
pub(crate) struct Vitals {
    pub(crate) counters: Counters,
    pub(crate) surroundings: Option<Box<dyn Surroundings>>,
    /// On the [running time](Context::running_time).
    started: Time,
    /// When the links to dial were last changed, likewise.
    pub(crate) dialling_since: Time,
    summary: Option<(Time, Bytes)>,
}

impl Vitals {
    pub(crate) fn new(started: Time) -> Self {
        Self { started, dialling_since: started, ..Self::default() }
    }
}

pub(crate) fn checkup(cx: &mut Context, links: &Links, post: &Post) -> Checkup {
    let facts = Facts::gather(cx, links, post, status::status(cx, post));
    let mut findings = rules::apply(&facts);
    findings.sort_by_key(|finding| finding.severity);
    let mut tally = BTreeMap::new();
    let mut more_findings = 0;
    findings.retain(|finding| {
        let count = tally.entry((finding.kind.clone(), finding.severity)).or_insert(0);
        *count += 1;
        more_findings += u64::from(*count > OF_A_KIND);
        *count <= OF_A_KIND
    });

    let (dialling, uptime) = (facts.is_dialling(), facts.uptime);
    let Facts { status, links, queues, .. } = facts;
    let mut carried = BTreeMap::new();
    for link in &links {
        let (is_up, bytes) = carried.entry(&link.figures.site).or_insert((false, 0));
        (*is_up, *bytes) = (*is_up || link.figures.up, *bytes + link.figures.message_bytes);
    }
    let mut carried = Vec::from_iter(carried.into_iter().filter(|(_, (is_up, _))| *is_up));
    carried.sort_by_key(|&(_, (_, bytes))| std::cmp::Reverse(bytes));
    let health = Health {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_ms: uptime.as_millis() as u64,
        outbox: status.outbox,
        in_transit: status.in_transit,
        arriving: status.arriving,
        ready: queues.iter().map(|queue| queue.ready).sum(),
        dead: status.dead,
        stored_bytes: status.stored_bytes,
        max_bytes: status.max_bytes,
        counters: Counters { sent: post.issued(), ..cx.vitals.counters },
        carried: carried
            .into_iter()
            .take(NEIGHBOURS)
            .map(|(site, (_, bytes))| (site.clone(), bytes))
            .collect(),
        findings,
        more_findings,
    };
    Checkup {
        health,
        tally: tally.into_iter().map(|((kind, severity), count)| (kind, severity, count as u64)).collect(),
        dialling,
        disk: cx.vitals.surroundings.as_ref().and_then(|machine| machine.disk()),
        links: links.into_iter().map(|link| link.figures).collect(),
        queues,
    }
}

/// The site's [`Health`], encoded. Relays do not decode it, and an asker that cannot loses only this answer.
pub(crate) fn summary(cx: &mut Context, links: &Links, post: &Post) -> Bytes {
    if let Some((_, summary)) = cx.vitals.summary.as_ref().filter(|(made, _)| cx.now < *made + REUSE) {
        return summary.clone();
    }
    let summary = wire::encode(&shortened(checkup(cx, links, post).health));
    cx.vitals.summary = Some((cx.now, summary.clone()));
    summary
}

fn shortened(mut health: Health) -> Health {
    // Ten of one kind must not hide the only one of another.
    let mut seen = BTreeMap::new();
    let mut ranked = Vec::from_iter(health.findings.into_iter().map(|finding| {
        (*seen.entry(finding.kind.clone()).and_modify(|count| *count += 1).or_insert(0), finding)
    }));
    ranked.sort_by_key(|(repeats, finding)| (*repeats, finding.severity));
    health.more_findings += ranked.len().saturating_sub(TOLD) as u64;
    health.findings = ranked.into_iter().take(TOLD).map(|(_, finding)| finding).collect();
    health.findings.sort_by_key(|finding| finding.severity);
    for text in health.findings.iter_mut().flat_map(|it| [&mut it.kind, &mut it.problem, &mut it.remedy]) {
        if text.len() > TEXT {
            text.truncate(text.floor_char_boundary(TEXT - '…'.len_utf8()));
            text.push('…');
        }
    }
    health
}

/// A time in its two largest units, such as `2h 14m`.
fn roughly(time: Duration) -> String {
    let (days, rest) = (time.as_secs() / 86_400, time.as_secs() % 86_400);
    let parts = [(days, 'd'), (rest / 3600, 'h'), (rest / 60 % 60, 'm'), (rest % 60, 's')];
    let largest = parts.iter().position(|&(count, _)| count > 0).unwrap_or(parts.len() - 1);
    let shown =
        parts[largest..].iter().take(2).enumerate().filter(|&(nth, &(count, _))| nth == 0 || count > 0);
    Vec::from_iter(shown.map(|(_, (count, unit))| format!("{count}{unit}"))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_summary_fits_and_shows_every_kind_that_it_can() {
        let finding = |kind: &str| Finding::warning(kind, "é".repeat(2000), "ü".repeat(2000));
        let mut findings = vec![finding("stalled"); OF_A_KIND];
        findings.push(finding("disk"));
        let most = u64::MAX;
        let health = shortened(Health {
            version: "10.100.100-alpha.100".into(),
            uptime_ms: most,
            outbox: most,
            in_transit: most,
            arriving: most,
            ready: most,
            dead: most,
            stored_bytes: most,
            max_bytes: most,
            counters: Counters { sent: most, delivered: most, acknowledged: most, dead: most, commits: most },
            carried: (0..NEIGHBOURS).map(|nth| (format!("s{nth:062}").parse().unwrap(), most)).collect(),
            findings,
            more_findings: 5,
        });
        assert!(wire::encode(&health).len() <= SUMMARY);
        assert_eq!((health.findings.len(), health.more_findings), (TOLD, 12));
        assert!(health.findings.iter().any(|finding| finding.kind == "disk"));
    }

    #[test]
    fn a_time_has_at_most_two_units() {
        let texts = [0, 59, 3600, 3661, 90_061, 86_460].map(|seconds| roughly(Duration::from_secs(seconds)));
        assert_eq!(texts, ["0s", "59s", "1h", "1h 1m", "1d 1h", "1d"]);
    }
}
