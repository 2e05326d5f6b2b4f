//! Graph algorithms that scenarios need: finding the sites that can be leaves, the busiest link, and the links that can
//! fail without splitting the mesh.

use std::collections::BTreeSet;

use petgraph::unionfind::UnionFind;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::topology::Topology;

pub(super) struct Graph {
    links: Vec<[usize; 2]>,
    /// For each site, the index of each neighbour and of the link to that neighbour.
    neighbours: Vec<Vec<(usize, usize)>>,
    leaf: Vec<bool>,
}

impl Graph {
    pub(super) fn of(topology: &Topology) -> Self {
        let links: Vec<_> = topology.links.keys().copied().collect();
        let mut neighbours = vec![Vec::new(); topology.sites.len()];
        for (link, &[a, b]) in links.iter().enumerate() {
            neighbours[a].push((b, link));
            neighbours[b].push((a, link));
        }
        Self { links, neighbours, leaf: topology.sites.iter().map(|site| site.spec.leaf).collect() }
    }

    /// Whether a site has exactly one neighbour, and that neighbour has others.
    pub(super) fn is_outer(&self, site: usize) -> bool {
        matches!(self.neighbours[site][..], [(inner, _)] if self.neighbours[inner].len() > 1)
    }

    /// The links with one end in each set, in order.
    pub(super) fn between(&self, a: &BTreeSet<usize>, b: &BTreeSet<usize>) -> Vec<usize> {
        let from_a = a.iter().flat_map(|&site| &self.neighbours[site]);
        let links: BTreeSet<_> =
            from_a.filter(|(other, _)| b.contains(other)).map(|&(_, link)| link).collect();
        links.into_iter().collect()
    }

    /// The link with the highest betweenness by hop count. A tie goes to the first link.
    ///
    /// This is Brandes's algorithm, except that no path passes through a leaf.
    pub(super) fn busiest(&self) -> Option<usize> {
        let sites = self.neighbours.len();
        let mut load = vec![0.0; self.links.len()];
        for origin in 0..sites {
            let onward = |site: usize| {
                if site == origin || !self.leaf[site] { &self.neighbours[site][..] } else { &[] }
            };
            let (mut hops, mut paths, mut reached) =
                (vec![usize::MAX; sites], vec![0.0; sites], vec![origin]);
            (hops[origin], paths[origin]) = (0, 1.0);
            let mut next = 0;
            while let Some(&site) = reached.get(next) {
                next += 1;
                for &(other, _) in onward(site) {
                    if hops[other] == usize::MAX {
                        hops[other] = hops[site] + 1;
                        reached.push(other);
                    }
                    if hops[other] == hops[site] + 1 {
                        paths[other] += paths[site];
                    }
                }
            }
            let mut beyond = vec![0.0; sites];
            for &site in reached.iter().rev() {
                for &(other, link) in onward(site).iter().filter(|&&(other, _)| hops[other] == hops[site] + 1)
                {
                    let share: f64 = paths[site] / paths[other] * (1.0 + beyond[other]);
                    load[link] += share;
                    beyond[site] += share;
                }
            }
        }
        // Allow for rounding: equal loads that were summed in a different order differ in their last bits.
        let most = load.iter().copied().fold(0.0, f64::max) * (1.0 - 1e-9);
        load.iter().position(|&load| load >= most)
    }

    /// A set of links, in random order, that can all fail together without disconnecting any two sites.
    pub(super) fn spare(&self, rng: &mut ChaCha8Rng) -> Vec<usize> {
        let mut links: Vec<_> = (0..self.links.len()).collect();
        links.shuffle(rng);
        let mut parts = UnionFind::new(self.neighbours.len());
        let between_relays = |link: usize| self.links[link].iter().all(|&end| !self.leaf[end]);
        links
            .retain(|&link| !(between_relays(link) && parts.union(self.links[link][0], self.links[link][1])));
        // A leaf does not relay, so it must keep one link to each group of connected relays that it touches.
        let mut kept = BTreeSet::new();
        links.retain(|&link| {
            let [a, b] = self.links[link].map(|end| parts.find(end));
            a == b || !kept.insert([a.min(b), a.max(b)])
        });
        // Shuffle again, because the remaining links are no longer in a uniformly random order.
        links.shuffle(rng);
        links
    }
}
