//! The router's path queries, and its fallbacks for a destination that is not on the map.

use std::time::Duration;

use super::Router;
use crate::chart::Chart;
use crate::metric::TOP;
use crate::spf::{Constraints, Path};
use crate::view::View;
use crate::{SiteName, Time};

impl Router {
    /// The best path to each site that the map has a path to, sorted by the site's name.
    pub fn paths(&mut self, now: Time) -> Vec<Path> {
        let date = self.date(now);
        let view = View { now, date, level: TOP, root: &self.me.site, own: &self.links, lsdb: &self.lsdb };
        let free = &Constraints::default();
        let (graph, tree) = self.cache.tree(&view, free);
        let mut paths: Vec<_> =
            (0..graph.sites.len()).filter_map(|node| tree.path(graph, node, free)).collect();
        let to_leaf = |leaf| tree.path_to_leaf(graph, &graph.stub(&view, leaf), free);
        paths.extend(view.leaves().into_iter().filter_map(to_leaf));
        paths.sort_by(|a, b| a.sites.last().cmp(&b.sites.last()));
        paths
    }

    /// Every link on the map, and whether it is up.
    pub fn chart(&self, now: Time) -> Chart {
        let date = self.date(now);
        let view = View { now, date, level: TOP, root: &self.me.site, own: &self.links, lsdb: &self.lsdb };
        Chart::draw(&view, &self.me)
    }

    /// Where to send a parcel for `to`: along the best path, or if the map has none, towards a site that may know more.
    /// With `None`, the parcel waits at this site.
    pub fn route(&mut self, now: Time, to: &SiteName, constraints: &Constraints) -> Option<Path> {
        self.route_at(now, TOP, to, constraints)
    }

    /// As [`route`](Self::route), using only the links that allow a priority level.
    pub fn route_at(
        &mut self,
        now: Time,
        level: usize,
        to: &SiteName,
        constraints: &Constraints,
    ) -> Option<Path> {
        if let Some(path) = self.path_at(now, level, to, constraints) {
            return Some(path);
        }
        // There is a path, but it excludes this level. A fallback would only lead the parcel to the link that excludes
        // it.
        if level < TOP && self.path(now, to, constraints).is_some() {
            return None;
        }
        // A fallback could lead to a site from which no path meets these constraints. An untimed parcel has been in a
        // loop, which fallbacks may have caused.
        if constraints.untimed || constraints.max_hops.is_some() || !constraints.avoid.is_empty() {
            return None;
        }
        let direct = Constraints { via: Vec::new(), ..constraints.clone() };
        let toward = constraints.via.first().or(self.me.default_route.as_ref()).cloned();
        match toward.filter(|site| *site != self.me.site) {
            Some(site) => self.path_at(now, level, &site, &direct).or_else(|| self.uplink(level)),
            None if self.me.leaf => self.uplink(level),
            None => None,
        }
    }

    /// The best path to `to`, if the map has one.
    pub fn path(&mut self, now: Time, to: &SiteName, constraints: &Constraints) -> Option<Path> {
        self.path_at(now, TOP, to, constraints)
    }

    /// As [`path`](Self::path), using only the links that allow a priority level.
    pub fn path_at(
        &mut self,
        now: Time,
        level: usize,
        to: &SiteName,
        constraints: &Constraints,
    ) -> Option<Path> {
        let date = self.date(now);
        let view = View { now, date, level, root: &self.me.site, own: &self.links, lsdb: &self.lsdb };
        let (graph, tree) = self.cache.tree(&view, constraints);
        if let Some(node) = graph.node(to) {
            return tree.path(graph, node, constraints);
        }
        let leaf = graph.stub(&view, to);
        leaf.valid_until.inspect(|&at| self.reviews.bring_forward(to, at));
        tree.path_to_leaf(graph, &leaf, constraints)
    }

    /// The last fallback, for a new site: the cheapest connected relay that this site dials, or for a leaf any
    /// connected relay. Only one end of a link dials, so the neighbour will not send the parcel back by the same rule.
    fn uplink(&self, level: usize) -> Option<Path> {
        let (name, _) = (self.links.relays())
            .filter_map(|name| Some((name, self.links.get(name)?)))
            .filter(|(_, link)| link.dialled || self.me.leaf)
            .filter_map(|(name, link)| {
                Some((name, link.at(level).filter(|it| it.down_since.is_none())?.cost))
            })
            .min_by_key(|&(_, cost)| cost)?;
        Some(Path { sites: vec![name.clone()], up: true, wait: Duration::ZERO, cost: 0, fingerprint: 0 })
    }
}
