//! The graph that the records describe at one priority level: which links exist, and how long a parcel would wait for
//! each. The path search in `spf.rs` runs on it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::adjacency::Adjacencies;
use crate::lsdb::Lsdb;
use crate::transit::{LinkReport, Transit};
use crate::{Epoch, SiteName, Time};

/// How long paths that depend on timetables stay valid, before they are computed again from a later date.
const TIMETABLE_STEP: Duration = Duration::from_millis(250);

/// A site's index in the graph. Indexes follow the order of names, so ties break the same way everywhere.
pub(crate) type Node = usize;

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) name: SiteName,
    pub(crate) leaf: bool,
    pub(crate) epoch: Option<Epoch>,
    pub(crate) edges: Vec<Edge>,
}

#[derive(Debug)]
pub(crate) struct Edge {
    pub(crate) to: Node,
    pub(crate) cost: u32,
    pub(crate) transit: Transit,
}

#[derive(Debug)]
pub(crate) struct Graph {
    pub(crate) sites: Vec<Site>,
    pub(crate) root: Node,
    nodes: HashMap<SiteName, Node>,

    /// The departure date for which paths are computed.
    pub(crate) date: Duration,
    has_timetables: bool,
    /// When to rebuild the graph: when an outage will be long enough to change a wait, or a contact will have been
    /// missed.
    pub(crate) valid_until: Option<Time>,
}

impl Graph {
    /// Builds the graph of the links that allow one priority level.
    pub(crate) fn build(
        now: Time,
        date: Duration,
        level: usize,
        root: &SiteName,
        own: &Adjacencies,
        lsdb: &Lsdb,
    ) -> Self {
        let mut names = BTreeMap::from([(root, (false, None))]);
        names.extend(own.iter().map(|(name, link)| (name, (link.to_leaf(), None))));
        // The records are added in reverse, so that each site's first page decides its role and epoch.
        let records = lsdb
            .iter()
            .map(|signed| &signed.record)
            .filter(|it| !it.page.is_advertising())
            .collect::<Vec<_>>();
        names.extend(records.iter().rev().map(|r| (&r.site, (r.leaf, Some(r.version.epoch)))));
        let site =
            |(name, (leaf, epoch)): (&SiteName, _)| Site { name: name.clone(), leaf, epoch, edges: vec![] };
        let mut graph = Self {
            nodes: names.keys().map(|&name| name.clone()).zip(0..).collect(),
            sites: names.into_iter().map(site).collect(),

            root: 0,
            date,
            has_timetables: false,
            valid_until: None,
        };
        graph.root = graph.node(root).expect("the root was the first name put in");

        let links = graph.links(now, level, own, lsdb);
        let reached = graph.reached(&links);
        // Timetables are keyed by the end that dials, and then the other end.
        let mut timetables = BTreeMap::new();
        for record in records.iter().filter(|record| record.site != *root) {
            for (neighbour, timetable) in &record.timetables {
                timetables.insert((graph.node(&record.site), graph.node(neighbour)), timetable);
            }
        }
        for (neighbour, link) in own.iter() {
            timetables
                .extend(link.timetable.as_ref().map(|own| ((Some(graph.root), graph.node(neighbour)), own)));
        }
        graph.has_timetables = !timetables.is_empty();

        for (a, b, report) in links {
            // If either end has a timetable, that end dials and becomes `a`, because a contact's delays start there.
            let timetable_of =
                |dialler, other| Some((dialler, other, *timetables.get(&(Some(dialler), Some(other)))?));
            let found = timetable_of(a.min(b), a.max(b)).or_else(|| timetable_of(a.max(b), a.min(b)));
            let (a, b, timetable) = match found {
                Some((dialler, other, timetable)) => (dialler, other, Some(timetable.clone())),
                None => (a, b, None),
            };
            let (transit, changes) = report.transit(now, date, reached[a] || reached[b], timetable);
            graph.valid_until = graph.valid_until.into_iter().chain(changes).min();

            let cost = report.cost.max(1);
            graph.sites[b].edges.push(Edge { to: a, cost, transit: transit.reversed() });
            graph.sites[a].edges.push(Edge { to: b, cost, transit });
        }
        graph
    }

    /// Moves the departure date forward, if timetables make that matter. Returns whether paths must be computed again.
    pub(crate) fn move_to(&mut self, date: Duration) -> bool {
        let moved = self.has_timetables && date.saturating_sub(self.date) >= TIMETABLE_STEP;
        if moved {
            self.date = date;
        }
        moved
    }

    pub(crate) fn node(&self, name: &SiteName) -> Option<Node> {
        self.nodes.get(name).copied()
    }

    /// Whether a path from the root may continue beyond `node`. It may not pass through a leaf.
    pub(crate) fn relays(&self, node: Node) -> bool {
        node == self.root || !self.sites[node].leaf
    }

    /// The links that both their ends list. The root's own links need no confirmation, because it has met the other
    /// end.
    pub(crate) fn links(
        &self,
        now: Time,
        level: usize,
        own: &Adjacencies,
        lsdb: &Lsdb,
    ) -> Vec<(Node, Node, LinkReport)> {
        let mut reports = Vec::new();
        // A site whose advertisements arrived before its links is not yet a node.
        for signed in lsdb.iter().filter(|signed| !signed.record.page.is_advertising()) {
            let from = self.node(&signed.record.site).expect("every site with a page of links is a node");
            for link in &signed.record.links {
                let (Some(to), Some(link)) = (self.node(&link.neighbour), link.at(level)) else { continue };
                let report = LinkReport {
                    cost: link.cost,
                    up: link.down_for.is_none(),
                    down_since: link.down_for.map(|down_for| signed.born - down_for),
                    usual_wait: link.outages.usual_wait(),
                    made: signed.born,
                };
                reports.push(((from, to), report));
            }
        }
        let reports = BTreeMap::from_iter(reports);
        let mut links: Vec<_> = (reports.iter())
            .filter(|&(&(a, b), _)| a < b && a != self.root && b != self.root)
            .filter_map(|(&(a, b), report)| Some((a, b, report.merge(*reports.get(&(b, a))?))))
            .collect();
        for (name, link) in own.iter() {
            let to = self.node(name).expect("every neighbour is a node");
            let Some(link) = link.at(level) else { continue };
            let mine = LinkReport {
                cost: link.cost,
                up: link.down_since.is_none(),
                down_since: link.down_since,
                usual_wait: link.outages.usual_wait(),
                made: now,
            };
            // Include the other end's report in the wait, so that this site computes the same figure as its neighbours.
            let both = reports.get(&(to, self.root)).map_or(mine, |&theirs| mine.merge(theirs));
            links.push((self.root, to, LinkReport { up: mine.up, cost: mine.cost, ..both }));
        }
        links
    }

    /// For each node, whether it is the root, or a relay that the root can reach over links that are up.
    pub(crate) fn reached(&self, links: &[(Node, Node, LinkReport)]) -> Vec<bool> {
        let mut next_to = vec![Vec::new(); self.sites.len()];
        for &(a, b, _) in links.iter().filter(|(_, _, report)| report.up) {
            next_to[a].push(b);
            next_to[b].push(a);
        }
        let mut reached = vec![false; self.sites.len()];
        let mut frontier = vec![self.root];
        while let Some(node) = frontier.pop() {
            if self.relays(node) && !std::mem::replace(&mut reached[node], true) {
                frontier.append(&mut next_to[node]);
            }
        }
        reached
    }
}
