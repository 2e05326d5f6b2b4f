//! The site's health report: its totals, and the problems that the [`rules`] find.
//!
//! Nothing here runs until somebody asks, so a quiet mesh stays quiet. `waypost doctor` and the metrics get the full
//! report, and other sites get a summary of the same report.

mod facts;
mod loss_rules;
mod queue_rules;
mod rules;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use waypost_mcl::health::{Checkup, Counters, Health, LinkFigures};
use waypost_mcl::wire;
use waypost_routing::SiteName;

use super::diagnostics::Diagnostics;
use crate::links::Links;
use crate::mesh::Mesh;
use crate::send::Broker;
use crate::txn::Txn;
use facts::Facts;

/// The most findings of one kind and severity in a full report. The rest are only counted.
const FINDINGS_PER_KIND: usize = 10;

/// The most findings in a summary.
const SUMMARY_FINDINGS: usize = 4;

/// The most bytes in each text of a finding in a summary.
const TEXT_BYTES: usize = 320;

/// The most neighbours whose traffic is reported. The traffic on a hub's other links is reported by their far ends.
const NEIGHBOURS: usize = 8;

/// The largest summary that is accepted from another site. The limits above keep this site's summary smaller.
pub(super) const SUMMARY_BYTES: usize = 4096;

/// How long a summary is reused, so that many queries cost no more than one.
const REUSE: Duration = Duration::from_secs(1);

impl Diagnostics {
    /// The full health report, with the most serious findings first.
    pub(crate) fn checkup(&self, tx: &Txn, mesh: &mut Mesh, links: &Links, broker: &Broker) -> Checkup {
        let facts = Facts::gather(tx, mesh, links, broker, self);
        let mut findings = rules::apply(&facts);
        findings.sort_by_key(|finding| finding.severity);
        let found = findings.len();
        let mut tally = BTreeMap::new();
        findings.retain(|finding| {
            let count = tally.entry((finding.kind.clone(), finding.severity)).or_insert(0);
            *count += 1;
            *count <= FINDINGS_PER_KIND
        });
        let tally = tally.into_iter().map(|((kind, severity), count)| (kind, severity, count as u64));

        let dialling = facts.is_dialling();
        let Facts { status, links, queues, uptime, .. } = facts;
        let links = Vec::from_iter(links.into_iter().map(|link| link.figures));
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
            counters: Counters { sent: broker.issued(), ..tx.counters },
            carried: busiest_neighbours(&links),
            more_findings: (found - findings.len()) as u64,
            findings,
        };
        let disk = self.host.as_ref().and_then(|host| host.disk());
        Checkup { health, tally: tally.collect(), dialling, disk, links, queues }
    }

    /// The site's [`Health`], shortened and encoded for other sites. Relays pass it on as bytes, so a site that cannot
    /// decode it loses only this answer, and not its link.
    pub(crate) fn summary(&mut self, tx: &Txn, mesh: &mut Mesh, links: &Links, broker: &Broker) -> Bytes {
        if let Some((_, summary)) = self.last_summary.as_ref().filter(|(made, _)| tx.now < *made + REUSE) {
            return summary.clone();
        }
        let summary = wire::encode(&shortened(self.checkup(tx, mesh, links, broker).health));
        self.last_summary = Some((tx.now, summary.clone()));
        summary
    }
}

/// The bytes of messages exchanged with each of the busiest neighbours that have a link up.
fn busiest_neighbours(links: &[LinkFigures]) -> BTreeMap<SiteName, u64> {
    let connected = BTreeSet::from_iter(links.iter().filter(|link| link.up).map(|link| &link.site));
    let mut totals = BTreeMap::new();
    for link in links.iter().filter(|link| connected.contains(&link.site)) {
        *totals.entry(&link.site).or_insert(0) += link.message_bytes;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, bytes)| Reverse(bytes));
    totals.into_iter().take(NEIGHBOURS).map(|(site, bytes)| (site.clone(), bytes)).collect()
}

/// Cuts the findings down to fit in a summary.
fn shortened(mut health: Health) -> Health {
    // The first finding of every kind ranks above the second of any, so that ten of one kind cannot hide another kind.
    let mut seen = BTreeMap::new();
    let mut ranked = Vec::from_iter(health.findings.into_iter().map(|finding| {
        let repeats = seen.entry(finding.kind.clone()).and_modify(|count| *count += 1).or_insert(0);
        (*repeats, finding)
    }));
    ranked.sort_by_key(|(repeats, finding)| (*repeats, finding.severity));
    health.more_findings += ranked.len().saturating_sub(SUMMARY_FINDINGS) as u64;
    health.findings = ranked.into_iter().take(SUMMARY_FINDINGS).map(|(_, finding)| finding).collect();
    health.findings.sort_by_key(|finding| finding.severity);
    for text in health.findings.iter_mut().flat_map(|it| [&mut it.kind, &mut it.problem, &mut it.remedy]) {
        if text.len() > TEXT_BYTES {
            text.truncate(text.floor_char_boundary(TEXT_BYTES - '…'.len_utf8()));
            text.push('…');
        }
    }
    health
}

#[cfg(test)]
mod tests {
    use super::*;
    use waypost_mcl::health::Finding;

    #[test]
    fn largest_summary_fits_and_keeps_each_kind_of_finding() {
        let finding = |kind: &str| Finding::warning(kind, "é".repeat(2000), "ü".repeat(2000));
        let mut findings = vec![finding("stalled"); FINDINGS_PER_KIND];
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
        assert!(wire::encode(&health).len() <= SUMMARY_BYTES);
        assert_eq!((health.findings.len(), health.more_findings), (SUMMARY_FINDINGS, 12));
        assert!(health.findings.iter().any(|finding| finding.kind == "disk"));
    }
}
