//! The test harness: routers with a virtual clock, joined by links that have no delay.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use waypost_routing::{
    Constraints, Epoch, Gossip, Identity, Neighbour, Router, SignedRecord, SiteName, Time, Timetable,
};

pub(crate) fn name(text: &str) -> SiteName {
    text.parse().unwrap()
}

/// Sites whose names start with "leaf" are leaves.
fn is_leaf(site: &str) -> bool {
    site.starts_with("leaf")
}

#[derive(Default)]
pub(crate) struct Network {
    now: Time,
    starts: u64,
    routers: BTreeMap<SiteName, Router>,
    stores: BTreeMap<SiteName, BTreeMap<(SiteName, u16), SignedRecord>>,
    /// How many records each site has been sent.
    pub(crate) heard: BTreeMap<SiteName, usize>,
    pub(crate) default_route: Option<SiteName>,
    /// The timetable of each link that has one. Every site's date starts at midnight on 1 January 1970.
    pub(crate) timetables: BTreeMap<String, Arc<Timetable>>,
}

impl Network {
    /// A network with these links up. Each is written "a-b", or "a-b:5" with a cost. The first site of a pair dials.
    pub(crate) fn of(links: &str) -> Self {
        let mut network = Self::default();
        links.split_whitespace().for_each(|link| network.up(link));
        network
    }

    pub(crate) fn router(&mut self, site: &str) -> &mut Router {
        if !self.routers.contains_key(&name(site)) {
            self.starts += 1;
            let me = Identity {
                site: name(site),
                leaf: is_leaf(site),
                generation: 0,
                // Later epochs are lower, the harder case for a site that has lost its numbers.
                epoch: Epoch::from_bits(u64::MAX - self.starts),
                default_route: self.default_route.clone(),
            };
            let stored = self.stores.entry(name(site)).or_default().values().cloned();
            let mut router = Router::new(self.now, me, stored);
            router.set_date(self.now, self.now.since(Time::ZERO));
            self.routers.insert(name(site), router);
        }
        self.routers.get_mut(&name(site)).unwrap()
    }

    pub(crate) fn up(&mut self, link: &str) {
        let (ends, cost) = link.split_once(':').unwrap_or((link, "1"));
        let (a, b) = ends.split_once('-').unwrap();
        for (site, other, dialled) in [(a, b, true), (b, a, false)] {
            let neighbour = Neighbour {
                name: name(other),
                leaf: is_leaf(other),
                costs: [cost.parse().ok(); waypost_routing::LEVELS],
                lowest: 0,
                dialled,
                timetable: self.timetables.get(ends).filter(|_| dialled).cloned(),
            };
            let now = self.now;
            self.router(site).link_up(now, &neighbour).unwrap();
        }
        self.wait(5);
    }

    pub(crate) fn down(&mut self, link: &str) {
        let (a, b) = link.split_once('-').unwrap();
        let now = self.now;
        self.router(a).link_down(now, &name(b));
        self.router(b).link_down(now, &name(a));
        self.wait(5);
    }

    /// Stops a site whose links are down. It starts again when it is next used.
    pub(crate) fn stop(&mut self, site: &str) {
        self.routers.remove(&name(site));
    }

    pub(crate) fn wipe(&mut self, site: &str) {
        self.stop(site);
        self.stores.remove(&name(site));
    }

    pub(crate) fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        loop {
            while self.exchange() {}
            match self.routers.values().filter_map(Router::next_wakeup).min() {
                Some(due) if due <= end => self.now = self.now.max(due),
                _ => break,
            }
        }
        self.now = end;
    }

    fn exchange(&mut self) -> bool {
        let mut any = false;
        for site in self.routers.keys().cloned().collect::<Vec<_>>() {
            let mut router = self.routers.remove(&site).unwrap();
            router.tick(self.now, |_| Bytes::new());
            let unsaved =
                router.take_unsaved().map(|a| ((a.record.site.clone(), a.record.page.number()), a.clone()));
            self.stores.get_mut(&site).unwrap().extend(unsaved);
            for listener in router.take_listeners() {
                let other = self.routers.get_mut(&listener).unwrap();
                while let Some(gossip) = router.gossip(self.now, &listener) {
                    any = true;
                    match gossip {
                        Gossip::Digest(digest) => other.receive_digest(self.now, &site, &digest),
                        Gossip::SignedRecord(signed) => {
                            *self.heard.entry(listener.clone()).or_default() += 1;
                            other.receive(self.now, &site, signed.clone());
                        }
                    }
                }
            }
            self.routers.insert(site, router);
        }
        any
    }

    /// The route as "b c", followed by " (down)" unless it is up. With no route, this is "waits".
    pub(crate) fn route_under(&mut self, from: &str, to: &str, constraints: &Constraints) -> String {
        let now = self.now;
        let Some(path) = self.router(from).route(now, &name(to), constraints) else { return "waits".into() };
        let sites: Vec<_> = path.sites.iter().map(SiteName::as_str).collect();
        sites.join(" ") + if path.up { "" } else { " (down)" }
    }

    pub(crate) fn route(&mut self, from: &str, to: &str) -> String {
        self.route_under(from, to, &Constraints::default())
    }
}
