//! The fleet report that a client gets, which combines the map with each site's last answer.
//!
//! The report never waits for the network. It says how many sites are still being asked, so the client can ask again.

use std::collections::BTreeMap;

use waypost_mcl::Refusal;
use waypost_mcl::health::{
    Condition, Fleet, FleetLink, FleetSite, FleetTargets, Health, LinkState, Severity,
};
use waypost_mcl::protocol::Answer;
use waypost_routing::{Chart, Seen, SiteName};

use super::{FleetMonitor, LastAnswer, Outcome, SHORT_INTERVAL, SiteRecord, is_due};
use crate::admin::diagnostics::Diagnostics;
use crate::links::Links;
use crate::mesh::Mesh;
use crate::model::{Onward, Refusable};
use crate::send::Broker;
use crate::store::Table;
use crate::time::roughly;
use crate::txn::Txn;

/// The condition of a site that cannot be reached, and the reason.
type Absence = (Condition, String);

/// The rows of a report, by site.
type Rows<'a> = BTreeMap<&'a SiteName, &'a FleetSite>;

impl FleetMonitor {
    /// Schedules queries to the `targets`, and reports what is known so far.
    pub(crate) fn report(
        &mut self,
        tx: &Txn,
        mesh: &mut Mesh,
        links: &Links,
        broker: &Broker,
        diagnostics: &mut Diagnostics,
        targets: &FleetTargets,
    ) -> Refusable<Answer> {
        let names = Vec::from_iter(mesh.router.sites().into_iter().cloned());
        let targets = if mesh.is_relay_only(&tx.site) { &FleetTargets::Nobody } else { targets };
        if let FleetTargets::Site(site) = targets
            && !names.contains(site)
        {
            return Err(Refusal::UnknownSite(site.clone()).into());
        }
        if !std::mem::replace(&mut self.is_loaded, true) {
            self.records = tx.store.all(Table::Health)?.into_iter().collect();
        }
        let own = self.records.entry(tx.site.clone()).or_default();
        if is_due(own.asked, SHORT_INTERVAL, tx.now) {
            own.asked = Some(tx.now);
            own.update(tx, diagnostics.summary(tx, mesh, links, broker));
        }
        let chart = mesh.router.chart(tx.now);
        let mut absent = absences_on_map(tx, mesh, &chart);
        let reachable = names.iter().filter(|&site| *site != tx.site && !absent.contains_key(site));
        self.schedule(tx.now, &mut mesh.router, targets, reachable.cloned().collect());

        let never_asked = SiteRecord::default();
        let row = |site: SiteName| {
            let record = self.records.get(&site).unwrap_or(&never_asked);
            let absence = absent.remove(&site).or_else(|| absence_by_query(mesh, &site, record));
            let health = record.last_answer.as_ref().and_then(LastAnswer::health);
            let rates = record.traffic.as_ref().filter(|_| absence.is_none()).map(|&(rates, _)| rates);
            let (condition, why) = match (absence, &health) {
                (Some((condition, why)), _) => (condition, Some(why)),
                (None, Some(health)) => assess(health),
                (None, None) if record.last_answer.is_some() => {
                    (Condition::Unknown, Some("this version of waypost cannot read its answer".into()))
                }
                (None, None) if mesh.is_relay_only(&tx.site) => {
                    (Condition::Unknown, Some("a site that was invited with --relay-only may not ask".into()))
                }
                (None, None) => (Condition::Unknown, Some("it has not answered yet".into())),
            };
            let age_s = record.last_answer.as_ref().map(|answer| answer.age(tx).as_secs());
            let (leaf, metered) = (chart.leaves.contains(&site), record.allowance.is_some());
            FleetSite { site, leaf, condition, why, metered, health, age_s, rates }
        };
        let mut sites = Vec::from_iter(names.into_iter().map(row));
        let rows = Rows::from_iter(sites.iter().map(|row| (&row.site, row)));
        let links = chart.links.iter().map(|(ends, &seen)| self.link(mesh, &rows, ends, seen)).collect();
        sites.sort_by_key(|row| row.condition);
        let asking = (self.waiting.len() + self.queries.open.len()) as u64;
        Ok(Answer::Fleet(Fleet { site: tx.site.clone(), asking, sites, links }))
    }

    /// Describes the link between two sites, whose state on the map is `seen`.
    fn link(&self, mesh: &Mesh, rows: &Rows, ends @ [a, b]: &[SiteName; 2], mut seen: Seen) -> FleetLink {
        if seen == Seen::Unknown && mesh.is_leaf() {
            // A leaf's map says nothing of other leaves' links, but the queries to those leaves do.
            seen = self.seen_by_query(rows, a, b).or_else(|| self.seen_by_query(rows, b, a)).unwrap_or(seen);
        }
        let (state, down_s) = match seen {
            Seen::Up => (LinkState::Up, None),
            Seen::Down(time) => (LinkState::Down, Some(time.as_secs())),
            Seen::Closed => (LinkState::Closed, None),
            Seen::Unknown => (LinkState::Unknown, None),
        };
        let age_and_rate = |(site, other): (&SiteName, &SiteName)| {
            let (_, link_rates) = self.records.get(site)?.traffic.as_ref()?;
            Some((rows.get(site)?.age_s?, *link_rates.get(other)?))
        };
        let freshest = [(a, b), (b, a)].into_iter().filter_map(age_and_rate).min_by_key(|&(age, _)| age);
        let bytes_per_s = freshest.filter(|_| seen == Seen::Up).map(|(_, rate)| rate);
        FleetLink { ends: ends.clone(), state, down_s, bytes_per_s }
    }

    /// The state of the link between `site` and `other`, if the last query to `site` revealed it.
    fn seen_by_query(&self, rows: &Rows, site: &SiteName, other: &SiteName) -> Option<Seen> {
        match self.records.get(site)?.outcome.as_ref()? {
            Outcome::Stopped(at, Onward::Down(to, time)) if at == other && to == site => {
                Some(Seen::Down(*time))
            }
            Outcome::Answered => {
                let row = rows.get(site).filter(|row| row.condition != Condition::CutOff)?;
                row.health.as_ref()?.carried.contains_key(other).then_some(Seen::Up)
            }
            Outcome::Stopped(..) | Outcome::TimedOut => None,
        }
    }
}

/// The condition of a site that has answered, and its worst problem.
fn assess(health: &Health) -> (Condition, Option<String>) {
    let Some(worst) = health.findings.first() else { return (Condition::Ok, None) };
    let is_critical = worst.severity == Severity::Critical;
    (if is_critical { Condition::Critical } else { Condition::Warning }, Some(worst.problem.clone()))
}

/// The absence of a site whose path is broken at the link from `near` to `far`.
fn behind(site: &SiteName, (near, far, seen): (&SiteName, &SiteName, Seen)) -> Absence {
    let link = format!("the link from {near} to {far}");
    let why = match seen {
        Seen::Closed => return (Condition::Away, format!("{link} is closed by its timetable")),
        Seen::Down(time) => format!("{link} has been down for {}", roughly(time)),
        Seen::Up | Seen::Unknown => format!("{link} is down"),
    };
    if far == site {
        (Condition::Unreachable, why)
    } else {
        (Condition::CutOff, format!("it lies beyond {far}: {why}"))
    }
}

/// The sites that the map shows to be out of reach, which are therefore not asked. A leaf can be sure only of its own
/// links.
fn absences_on_map(tx: &Txn, mesh: &mut Mesh, chart: &Chart) -> BTreeMap<SiteName, Absence> {
    let (paths, is_leaf) = (mesh.router.paths(tx.now), mesh.is_leaf());
    let blocked = paths.iter().filter(|path| !path.up).filter_map(|path| {
        let site = path.sites.last()?;
        let obstacle = chart.obstacle(&tx.site, path).filter(|(near, ..)| !is_leaf || **near == tx.site)?;
        Some((site.clone(), behind(site, obstacle)))
    });
    blocked.collect()
}

/// The absence of a site that its last query did not reach, or that would not answer.
fn absence_by_query(mesh: &Mesh, site: &SiteName, record: &SiteRecord) -> Option<Absence> {
    match record.outcome.as_ref()? {
        Outcome::Answered => None,
        // A relay's map is fresher than any report, and it shows that the link is up again.
        Outcome::Stopped(_, Onward::Down(..)) if !mesh.is_leaf() => None,
        Outcome::Stopped(near, Onward::Down(far, time)) => Some(behind(site, (near, far, Seen::Down(*time)))),
        Outcome::Stopped(_, Onward::Here) => {
            let why = "it does not show its health to this site; name this site there, in allow_to of [topic.\"waypost.health\"]";
            Some((Condition::Unknown, why.into()))
        }
        Outcome::Stopped(near, _) => Some((Condition::Unreachable, format!("{near} has no route to it"))),
        Outcome::TimedOut => Some((Condition::Unreachable, "it did not answer in time".into())),
    }
}
