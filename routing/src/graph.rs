//! The map that the records add up to: which links exist, and how long a parcel would wait for each.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::adjacency::Adjacencies;
use crate::lsdb::Lsdb;
use crate::{Epoch, SiteName, Time};

/// A site's index in the graph. Indexes follow the order of names, so ties break the same way everywhere.
pub(crate) type Node = usize;

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) name: SiteName,
    pub(crate) leaf: bool,
    pub(crate) epoch: Option<Epoch>,
    pub(crate) edges: Vec<Edge>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub(crate) to: Node,
    pub(crate) cost: u32,
    /// The seconds that a parcel should expect to wait. Zero only if the link can be used now.
    pub(crate) wait: u64,
}

/// What is known of a link, from one end or both.
#[derive(Clone, Copy, Debug)]
struct Claim {
    cost: u32,
    up: bool,
    down_since: Option<Time>,
    usual_wait: Duration,
    made: Time,
}

impl Claim {
    fn merge(self, other: Self) -> Self {
        // The older record may tell of an outage that has ended since.
        let newer = if self.made >= other.made { self } else { other };
        Self {
            cost: self.cost.max(other.cost),
            up: self.up && other.up,
            usual_wait: self.usual_wait.max(other.usual_wait),
            ..newer
        }
    }

    /// The wait for a link that cannot be used now, and when that figure will next change.
    ///
    /// It has no cap, or parcels would be stranded before links that are dead for good. It is rounded, or
    /// two sites would keep changing their minds about which of them is the better place to wait.
    fn wait(self, now: Time) -> (u64, Option<Time>) {
        let outage = self.down_since.map_or(Duration::ZERO, |since| now.since(since));
        let wait: u64 = 1 << self.usual_wait.max(outage / 2).as_secs().max(1).ilog2();
        (wait, self.down_since.map(|since| since + Duration::from_secs(wait.saturating_mul(4))))
    }
}

#[derive(Debug)]
pub(crate) struct Graph {
    pub(crate) sites: Vec<Site>,
    pub(crate) root: Node,
    /// When an outage will have grown enough to change a wait.
    pub(crate) valid_until: Option<Time>,
}

impl Graph {
    pub(crate) fn build(now: Time, root: &SiteName, own: &Adjacencies, lsdb: &Lsdb) -> Self {
        let mut names = BTreeMap::from([(root, (false, None))]);
        names.extend(own.iter().map(|(name, link)| (name, (link.to_leaf(), None))));
        // Of a site's pages, the first speaks for it.
        let records = lsdb.iter().map(|advert| &advert.record).collect::<Vec<_>>();
        names.extend(records.iter().rev().map(|r| (&r.site, (r.leaf, Some(r.version.epoch)))));
        let site =
            |(name, (leaf, epoch)): (&SiteName, _)| Site { name: name.clone(), leaf, epoch, edges: vec![] };
        let mut graph = Self { sites: names.into_iter().map(site).collect(), root: 0, valid_until: None };
        graph.root = graph.node(root).expect("the root was the first name put in");

        let links = graph.links(now, own, lsdb);
        let reached = graph.reached(&links);
        for &(a, b, claim) in &links {
            // Beyond the reach of live links, "up" is only old news.
            let (wait, changes) =
                if claim.up && (reached[a] || reached[b]) { (0, None) } else { claim.wait(now) };
            graph.valid_until = graph.valid_until.into_iter().chain(changes).min();
            let cost = claim.cost.max(1);
            graph.sites[a].edges.push(Edge { to: b, cost, wait });
            graph.sites[b].edges.push(Edge { to: a, cost, wait });
        }
        graph
    }

    pub(crate) fn node(&self, name: &SiteName) -> Option<Node> {
        self.sites.binary_search_by(|site| site.name.cmp(name)).ok()
    }

    /// Whether a path from the root may go on from `node`.
    pub(crate) fn carries(&self, node: Node) -> bool {
        node == self.root || !self.sites[node].leaf
    }

    /// The links that both ends list. The root's own need no second word, for it has met the other end.
    fn links(&self, now: Time, own: &Adjacencies, lsdb: &Lsdb) -> Vec<(Node, Node, Claim)> {
        let mut claims = BTreeMap::new();
        for advert in lsdb.iter() {
            let from = self.node(&advert.record.site).expect("every record's site is a node");
            for link in &advert.record.links {
                let Some(to) = self.node(&link.neighbour) else { continue };
                let claim = Claim {
                    cost: link.cost,
                    up: link.down_for.is_none(),
                    down_since: link.down_for.map(|down_for| advert.born - down_for),
                    usual_wait: link.outages.usual_wait(),
                    made: advert.born,
                };
                claims.insert((from, to), claim);
            }
        }
        let mut links: Vec<_> = (claims.iter())
            .filter(|&(&(a, b), _)| a < b && a != self.root && b != self.root)
            .filter_map(|(&(a, b), claim)| Some((a, b, claim.merge(*claims.get(&(b, a))?))))
            .collect();
        for (name, link) in own.iter() {
            let to = self.node(name).expect("every neighbour is a node");
            let mine = Claim {
                cost: link.cost,
                up: link.is_up(),
                down_since: link.down_since,
                usual_wait: link.outages.usual_wait(),
                made: now,
            };
            // The other end's word still counts for the wait, so that the sites around us get the same figure.
            let both = claims.get(&(to, self.root)).map_or(mine, |&theirs| mine.merge(theirs));
            links.push((self.root, to, Claim { up: mine.up, cost: mine.cost, ..both }));
        }
        links
    }

    /// The sites that carry, and that the root can reach over links that are up.
    fn reached(&self, links: &[(Node, Node, Claim)]) -> Vec<bool> {
        let mut next_to = vec![Vec::new(); self.sites.len()];
        for &(a, b, _) in links.iter().filter(|(_, _, claim)| claim.up) {
            next_to[a].push(b);
            next_to[b].push(a);
        }
        let mut reached = vec![false; self.sites.len()];
        let mut frontier = vec![self.root];
        while let Some(node) = frontier.pop() {
            if self.carries(node) && !std::mem::replace(&mut reached[node], true) {
                frontier.append(&mut next_to[node]);
            }
        }
        reached
    }
}
