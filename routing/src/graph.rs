//! The graph of the relays at one priority level: which links exist between them, and how long a parcel would wait for
//! each. The path search in `spf.rs` runs on it.
//!
//! No path passes through a leaf, so the only leaf in the graph is the root, if that is one. The cost of building the
//! graph does not depend on the number of leaves.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use crate::transit::Transit;
use crate::view::{Link, View};
use crate::{Epoch, SiteName, Time};

/// How long paths that depend on timetables stay valid, before they are computed again from a later date.
const TIMETABLE_STEP: Duration = Duration::from_millis(250);

/// A site's index in the graph. Indexes follow the order of names, so ties break the same way everywhere.
pub(crate) type Node = usize;

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) name: SiteName,
    pub(crate) epoch: Option<Epoch>,
    pub(crate) edges: Vec<Edge>,
    /// Whether the root can reach the site over links that are up.
    pub(crate) is_reached: bool,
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

/// A leaf, and the last hops of the paths to it.
pub(crate) struct Stub<'a> {
    pub(crate) name: &'a SiteName,
    pub(crate) epoch: Option<Epoch>,
    /// The edges from the graph to the leaf. In each, `to` is the node at which the edge starts.
    pub(crate) edges: Vec<Edge>,
    /// When the wait for one of those edges will change, if no record arrives first.
    pub(crate) valid_until: Option<Time>,
}

impl Graph {
    pub(crate) fn build(view: &View<'_>) -> Self {
        let relays = view.lsdb.relays().chain(view.own.relays());
        let relays = relays.filter(|site| view.is_leaf(site) == Some(false));
        let names: BTreeSet<_> = relays.chain([view.root]).collect();
        let site = |name: &SiteName| Site {
            name: name.clone(),
            epoch: view.epoch(name),
            edges: Vec::new(),
            is_reached: false,
        };
        let mut graph = Self {
            nodes: names.iter().map(|&name| name.clone()).zip(0..).collect(),
            sites: names.into_iter().map(site).collect(),
            root: 0,
            date: view.date,
            has_timetables: false,
            valid_until: None,
        };
        graph.root = graph.node(view.root).expect("the root is among the names");

        let links = graph.links(view);
        graph.mark_reached(&links);
        for (a, b, link) in links {
            let (transit, changes) =
                link.transit(view, graph.sites[a].is_reached || graph.sites[b].is_reached);
            graph.valid_until = graph.valid_until.into_iter().chain(changes).min();
            graph.has_timetables |= link.timetable.is_some();

            let cost = link.report.cost.max(1);
            graph.sites[b].edges.push(Edge { to: a, cost, transit: transit.reversed() });
            graph.sites[a].edges.push(Edge { to: b, cost, transit });
        }
        graph
    }

    /// Looks up the links from the graph to a leaf.
    pub(crate) fn stub<'a>(&self, view: &View<'a>, name: &'a SiteName) -> Stub<'a> {
        let mut stub = Stub { name, epoch: view.epoch(name), edges: Vec::new(), valid_until: None };
        for (near, link) in view.links_to(name) {
            let Some(near) = self.node(near) else { continue };
            let (transit, changes) = link.transit(view, self.sites[near].is_reached);
            stub.valid_until = stub.valid_until.into_iter().chain(changes).min();
            stub.edges.push(Edge { to: near, cost: link.report.cost.max(1), transit });
        }
        stub
    }

    /// Moves the departure date forward. Returns whether paths must be computed again, as timetables may make them.
    pub(crate) fn move_to(&mut self, date: Duration) -> bool {
        let moved = self.has_timetables && date.saturating_sub(self.date) >= TIMETABLE_STEP;
        if moved || !self.has_timetables {
            self.date = date;
        }
        moved
    }

    pub(crate) fn node(&self, name: &SiteName) -> Option<Node> {
        self.nodes.get(name).copied()
    }

    /// The links between the nodes, each with its near and far end.
    pub(crate) fn links(&self, view: &View<'_>) -> Vec<(Node, Node, Link)> {
        let ends: Vec<_> = self.sites.iter().map(|site| view.end(&site.name)).collect();
        let mut links = Vec::new();
        for (far, end) in ends.iter().enumerate().filter(|&(far, _)| far != self.root) {
            let listed = end.reports.keys().filter_map(|site| self.node(site));
            for near in listed.filter(|&near| near < far && near != self.root).chain([self.root]) {
                links.extend(view.link(&ends[near], end).map(|link| (near, far, link)));
            }
        }
        links
    }

    fn mark_reached(&mut self, links: &[(Node, Node, Link)]) {
        let mut next_to = vec![Vec::new(); self.sites.len()];
        for &(a, b, _) in links.iter().filter(|(_, _, link)| link.report.up) {
            next_to[a].push(b);
            next_to[b].push(a);
        }
        let mut frontier = vec![self.root];
        while let Some(node) = frontier.pop() {
            self.sites[node].is_reached = true;
            frontier.append(&mut next_to[node]);
        }
    }
}
