//! Reads single links out of the records and the site's own adjacencies.
//!
//! A link exists if both its ends list it. The site's own links need no confirmation, because it has met the other end.
//! The graph of relays is built through a [`View`]. The links of a leaf are looked up each time that they are needed,
//! so that a leaf which comes or goes changes no graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::adjacency::Adjacencies;
use crate::lsdb::Lsdb;
use crate::record::SignedRecord;
use crate::transit::{LinkReport, Transit};
use crate::{Epoch, SiteName, Time, Timetable};

/// What the site `root` knows at one moment about the links that allow one priority level.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) now: Time,
    pub(crate) date: Duration,
    pub(crate) level: usize,
    pub(crate) root: &'a SiteName,
    pub(crate) own: &'a Adjacencies,
    pub(crate) lsdb: &'a Lsdb,
}

/// What one site has reported about some of its links, by neighbour.
pub(crate) struct End<'a> {
    name: &'a SiteName,
    pub(crate) reports: BTreeMap<&'a SiteName, LinkReport>,
    timetables: BTreeMap<&'a SiteName, &'a Arc<Timetable>>,
}

/// A link from a near end to a far end.
pub(crate) struct Link {
    pub(crate) report: LinkReport,
    pub(crate) timetable: Option<Arc<Timetable>>,
    /// Whether the timetable is the far end's. A contact's delays start at the end that dials.
    is_reversed: bool,
}

impl Link {
    /// As [`LinkReport::transit`], for crossing from the near end.
    pub(crate) fn transit(&self, view: &View<'_>, in_reach: bool) -> (Transit, Option<Time>) {
        let (transit, changes) = self.report.transit(view.now, view.date, in_reach, self.timetable.clone());
        (if self.is_reversed { transit.reversed() } else { transit }, changes)
    }
}

impl<'a> View<'a> {
    /// Whether a site is a leaf, if it is on the map. Its own records know better than this site's last link to it.
    pub(crate) fn is_leaf(&self, site: &SiteName) -> Option<bool> {
        let recorded = self.lsdb.first_links(site).map(|record| record.leaf);
        recorded.or_else(|| self.own.get(site).map(|link| link.to_leaf()))
    }

    pub(crate) fn epoch(&self, site: &SiteName) -> Option<Epoch> {
        self.lsdb.first_links(site).map(|record| record.version.epoch)
    }

    /// Every leaf on the map, except the root.
    pub(crate) fn leaves(&self) -> BTreeSet<&'a SiteName> {
        let recorded = self.lsdb.iter().map(|signed| &signed.record.site);
        let sites = recorded.chain(self.own.iter().map(|(name, _)| name));
        sites.filter(|&site| site != self.root && self.is_leaf(site) == Some(true)).collect()
    }

    /// What a site reports about its links to relays and to the root. For a leaf, this has all its links.
    pub(crate) fn end(&self, site: &'a SiteName) -> End<'a> {
        self.read(site, self.lsdb.links_about(site, self.root), |_| true)
    }

    fn read(
        &self,
        name: &'a SiteName,
        records: impl Iterator<Item = &'a SignedRecord>,
        is_wanted: impl Fn(&SiteName) -> bool,
    ) -> End<'a> {
        let mut end = End { name, reports: BTreeMap::new(), timetables: BTreeMap::new() };
        // The root's adjacencies are newer than its records.
        for SignedRecord { record, born, .. } in records.take_while(|_| name != self.root) {
            for state in record.links.iter().filter(|state| is_wanted(&state.neighbour)) {
                let Some(metric) = state.at(self.level) else { continue };
                let report = LinkReport {
                    cost: metric.cost,
                    up: metric.down_for.is_none(),
                    down_since: metric.down_for.map(|down_for| *born - down_for),
                    usual_wait: metric.outages.usual_wait(),
                    made: *born,
                };
                end.reports.insert(&state.neighbour, report);
            }
            let timetables = record.timetables.iter().filter(|(neighbour, _)| is_wanted(neighbour));
            end.timetables.extend(timetables.map(|(neighbour, timetable)| (neighbour, timetable)));
        }
        end
    }

    /// The link between two sites, if there is one. Only `near` may be the root.
    pub(crate) fn link(&self, near: &End<'_>, far: &End<'_>) -> Option<Link> {
        let theirs = far.reports.get(near.name).copied();
        let (report, near_timetable) = if near.name == self.root {
            let adjacency = self.own.get(far.name)?;
            let metric = adjacency.at(self.level)?;
            let mine = LinkReport {
                cost: metric.cost,
                up: metric.down_since.is_none(),
                down_since: metric.down_since,
                usual_wait: metric.outages.usual_wait(),
                made: self.now,
            };
            // Include the other end's report in the wait, so that this site computes the same figure as its neighbours.
            let both = theirs.map_or(mine, |theirs| mine.merge(theirs));
            (LinkReport { up: mine.up, cost: mine.cost, ..both }, adjacency.timetable.as_ref())
        } else {
            // Every site merges the two reports in the same order, so that a tie breaks the same way everywhere.
            let (ours, theirs) = (*near.reports.get(far.name)?, theirs?);
            let both = if near.name < far.name { ours.merge(theirs) } else { theirs.merge(ours) };
            (both, near.timetables.get(far.name).copied())
        };
        // If both ends have a timetable, that of the end with the lower name counts.
        let far_timetable = far
            .timetables
            .get(near.name)
            .copied()
            .filter(|_| near_timetable.is_none() || far.name < near.name);
        let timetable = far_timetable.or(near_timetable).cloned();
        Some(Link { report, timetable, is_reversed: far_timetable.is_some() })
    }

    /// The links that lead to a leaf other than the root, each with its near end.
    pub(crate) fn links_to(&self, leaf: &'a SiteName) -> Vec<(&'a SiteName, Link)> {
        let far = self.end(leaf);
        let others = far.reports.keys().copied().filter(|&site| site != self.root && site != leaf);
        let link = |site: &'a SiteName| {
            let near = self.read(site, self.lsdb.links_about(site, leaf), |neighbour| neighbour == leaf);
            Some((site, self.link(&near, &far)?))
        };
        others.chain([self.root]).filter_map(link).collect()
    }
}
