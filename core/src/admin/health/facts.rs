//! The facts about a site that the health rules examine. They are gathered once for each report, so all rules see the
//! same state, and none can change it.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_config::settings::Dial;
use waypost_mcl::health::QueueFigures;
use waypost_mcl::{Destination, Status};
use waypost_routing::{Constraints, Seen, SiteName};

use crate::admin::diagnostics::{Diagnostics, DialFault};
use crate::admin::status;
use crate::links::{LinkFacts, Links};
use crate::mesh::Mesh;
use crate::send::Broker;
use crate::txn::Txn;

/// How long a peer may be dialled before it counts as unreachable. This is long enough to fall back to TCP.
pub(super) const DIAL_TIME: Duration = Duration::from_secs(5);

/// A delay that has no known cause is reported only after this many times `trouble_after`.
pub(super) const UNEXPLAINED_FACTOR: u32 = 5;

/// The input to every health rule.
pub(super) struct Facts<'a> {
    pub(super) tx: &'a Txn,
    pub(super) mesh: &'a Mesh,
    pub(super) diagnostics: &'a Diagnostics,
    pub(super) broker: &'a Broker,
    all_links: &'a Links,
    pub(super) uptime: Duration,
    pub(super) status: Status,
    pub(super) links: Vec<LinkFacts>,
    pub(super) queues: Vec<QueueFigures>,
    /// For each [stalled] destination, the first link on its route that is not up: the near end, far end and state.
    pub(super) obstacles: BTreeMap<SiteName, (SiteName, SiteName, Seen)>,
    /// Whether no link is up, and no timetable accounts for that.
    pub(super) is_alone: bool,
}

impl<'a> Facts<'a> {
    pub(super) fn gather(
        tx: &'a Txn,
        mesh: &'a mut Mesh,
        all_links: &'a Links,
        broker: &'a Broker,
        diagnostics: &'a Diagnostics,
    ) -> Self {
        let (status, links) = (status::status(tx, mesh, broker, diagnostics), all_links.facts(tx));
        let mut is_alone = !links.iter().any(|link| link.figures.up);
        let stalled = stalled(tx, &status);
        let mut obstacles = BTreeMap::new();
        if is_alone || !stalled.is_empty() {
            let chart = mesh.router.chart(tx.now);
            is_alone &= !links.iter().any(|link| chart.link(&tx.site, &link.figures.site) == Seen::Closed);
            for Destination { site, .. } in stalled {
                let Some(path) = mesh.router.route(tx.now, site, &Constraints::default()) else { continue };
                // A leaf's map may be out of date, except about its own links.
                let is_sure = |near: &SiteName| *near == tx.site || mesh.router.is_fresh(tx.now);
                if let Some((near, far, seen)) = chart.obstacle(&tx.site, &path).filter(|it| is_sure(it.0)) {
                    obstacles.insert(site.clone(), (near.clone(), far.clone(), seen));
                }
            }
        }
        let uptime = tx.running_time().since(diagnostics.started);
        let queues = broker.mailboxes.queues.figures(tx);
        Self { tx, mesh, diagnostics, broker, all_links, uptime, status, links, queues, obstacles, is_alone }
    }

    /// The link that a configured peer has led to, if it has ever connected.
    pub(super) fn link_of(&self, dial: &Dial) -> Option<&LinkFacts> {
        let mut named = self.links.iter().filter(|link| link.figures.name == dial.policy.name);
        named.find(|link| link.addresses.contains(&dial.address))
    }

    pub(super) fn fault(&self, dial: &Dial) -> Option<DialFault> {
        self.diagnostics.host.as_ref()?.dial_fault(dial)
    }

    /// How long a peer has been dialled without success. Returns `None` if its link is up, suspended or outside its
    /// timetable, and zero if its window has only just opened.
    pub(super) fn dialled_for(&self, dial: &Dial) -> Option<Duration> {
        let (link, date) = (self.link_of(dial), self.tx.date());
        let is_open = |date| dial.timetable.as_ref().is_none_or(|it| it.open_at(date).is_some());
        let is_up = link.is_some_and(|link| link.figures.up);
        if is_up || self.all_links.suspensions().blocks_dial(dial) || !is_open(date) {
            None
        } else if is_open(date.saturating_sub(DIAL_TIME)) {
            let longest = self.tx.running_time().since(self.diagnostics.dialling_since);
            Some(link.map_or(longest, |link| self.tx.now.since(link.since).min(longest)))
        } else {
            Some(Duration::ZERO)
        }
    }

    /// Whether it is too early to tell if some peer can be reached.
    pub(super) fn is_dialling(&self) -> bool {
        self.tx.settings.dials.iter().any(|dial| {
            self.dialled_for(dial).is_some_and(|time| time < DIAL_TIME)
                && !matches!(self.fault(dial), Some(DialFault::Refused(_)))
        })
    }
}

/// The destinations whose backlogs have made no progress for `trouble_after`.
pub(super) fn stalled<'a>(tx: &Txn, status: &'a Status) -> Vec<&'a Destination> {
    let limit_s = tx.settings.trouble_after.as_secs();
    status.destinations.iter().filter(|destination| destination.last_progress_s >= limit_s).collect()
}

/// A count with its noun, as in `1 message` or `2 messages`.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
