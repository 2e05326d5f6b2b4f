//! A snapshot of the map for people to read: every known link and its state. Health reports and traces use it; path
//! choice does not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::graph::Graph;
use crate::record::Advertisement;
use crate::view::{Link, View};
use crate::{Identity, Path, SiteName};

/// The state of a link, as far as this site knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// The link is up.
    Up,
    /// The link has been down for this long.
    Down(Duration),
    /// The link is closed by its timetable.
    Closed,
    /// This site has no current information about the link.
    Unknown,
}

/// Every link that a site has heard of.
#[derive(Debug, Default)]
pub struct Chart {
    /// The state of each link, keyed by its two ends in name order.
    pub links: BTreeMap<[SiteName; 2], Seen>,
    /// The sites that are leaves.
    pub leaves: BTreeSet<SiteName>,
    /// How long ago each site last had a link, if that is known. This is zero for a site that has one now.
    pub unlinked_for: BTreeMap<SiteName, Duration>,
}

fn ends(a: &SiteName, b: &SiteName) -> [SiteName; 2] {
    [a.min(b).clone(), a.max(b).clone()]
}

impl Chart {
    /// Builds the snapshot. A leaf is not told the state of links to other leaves, so it shows those as unknown.
    pub(crate) fn draw(view: &View<'_>, me: &Identity) -> Self {
        let (graph, leaves) = (Graph::build(view), view.leaves());
        let mut chart = Self::default();
        let is_reached = |site| graph.node(site).is_some_and(|node| graph.sites[node].is_reached);
        let mut add = |a, b, Link { report, timetable, .. }| {
            let is_hidden_from_leaf = me.leaf && (leaves.contains(a) || leaves.contains(b));
            let seen = match report.down_since {
                _ if is_hidden_from_leaf || !(is_reached(a) || is_reached(b)) => Seen::Unknown,
                _ if report.up => Seen::Up,
                _ if timetable.is_some_and(|it| it.open_at(view.date).is_none()) => Seen::Closed,
                since => Seen::Down(since.map_or(Duration::ZERO, |since| view.now.since(since))),
            };
            chart.links.insert(ends(a, b), seen);
            let down_for =
                report.down_since.filter(|_| seen != Seen::Unknown).map(|since| view.now.since(since));
            if let Some(time) = if seen == Seen::Up { Some(Duration::ZERO) } else { down_for } {
                for end in ends(a, b) {
                    chart
                        .unlinked_for
                        .entry(end)
                        .and_modify(|least| *least = time.min(*least))
                        .or_insert(time);
                }
            }
        };
        for (a, b, link) in graph.links(view) {
            add(&graph.sites[a].name, &graph.sites[b].name, link);
        }
        for &leaf in &leaves {
            view.links_to(leaf).into_iter().for_each(|(near, link)| add(near, leaf, link));
        }
        chart.leaves.extend(leaves.into_iter().chain(me.leaf.then_some(&me.site)).cloned());
        for record in view.lsdb.iter().map(|signed| &signed.record) {
            for leaf in record.advertisements.iter().filter_map(Advertisement::leaf) {
                chart.links.entry(ends(&record.site, leaf)).or_insert(Seen::Unknown);
                chart.leaves.insert(leaf.clone());
            }
        }
        chart
    }

    /// The state of the link between two sites.
    pub fn link(&self, a: &SiteName, b: &SiteName) -> Seen {
        self.links.get(&ends(a, b)).copied().unwrap_or(Seen::Unknown)
    }

    /// The first link that is not up, on a path from the site `from`: its near end, its far end and its state.
    pub fn obstacle<'a>(
        &self,
        from: &'a SiteName,
        path: &'a Path,
    ) -> Option<(&'a SiteName, &'a SiteName, Seen)> {
        let hops = [from].into_iter().chain(&path.sites).zip(&path.sites);
        hops.map(|(near, far)| (near, far, self.link(near, far))).find(|&(.., seen)| seen != Seen::Up)
    }
}
