//! The reports behind `waypost status`, `routes`, `sites`, `drain` and `sim capture`.
//!
//! Each is made from the totals that the lower layers keep, so its cost does not grow with the number of messages.

use std::collections::BTreeMap;

use waypost_mcl::survey::Survey;
use waypost_mcl::{Destination, KnownSite, PeerStatus, Route, Status};
use waypost_routing::{Path, Router, SiteName};

use super::diagnostics::Diagnostics;
use crate::links::Links;
use crate::mesh::{Advertisement, Mesh};
use crate::model::Result;
use crate::send::Broker;
use crate::txn::Txn;

/// The site's status, including changes that are not committed yet.
pub(crate) fn status(tx: &Txn, mesh: &Mesh, broker: &Broker, diagnostics: &Diagnostics) -> Status {
    let mut destinations = BTreeMap::new();
    let own = broker.outbox.backlogs().map(|backlog| (backlog, true));
    let relayed = broker.forwarder.backlogs(&tx.site).map(|backlog| (backlog, false));
    for (backlog, is_own) in own.chain(relayed).filter(|(backlog, _)| backlog.messages > 0) {
        let site = backlog.to.clone();
        let empty = Destination { site, outbox: 0, in_transit: 0, oldest_s: 0, last_progress_s: 0 };
        let total = destinations.entry(backlog.to).or_insert(empty);
        let messages = if is_own { &mut total.outbox } else { &mut total.in_transit };
        *messages += backlog.messages;
        total.oldest_s = total.oldest_s.max(tx.now.since(backlog.oldest).as_secs());
        total.last_progress_s = total.last_progress_s.max(tx.now.since(backlog.last_progress).as_secs());
    }
    Status {
        role: waypost_mcl::MachineRole::Active,
        site: tx.site.clone(),
        peers: mesh.router.neighbours().map(|(site, up)| PeerStatus { site: site.clone(), up }).collect(),
        queues: broker.mailboxes.queues.statuses(),
        outbox: destinations.values().map(|destination| destination.outbox).sum(),
        in_transit: destinations.values().map(|destination| destination.in_transit).sum(),
        arriving: broker.inbox.arriving(),
        dead: broker.mailboxes.dead.count,
        stored_bytes: tx.quota.used(),
        max_bytes: tx.settings.max_bytes,
        destinations: destinations.into_values().collect(),
        contracts: tx
            .settings
            .contracts
            .keys()
            .map(|name| diagnostics.contracts.status(name, broker.outbox.overdue(name)))
            .collect(),
        incoming: broker.inbox.incoming(),
        clones: mesh.cloned.iter().cloned().collect(),
        draining: mesh.router.is_draining(),
        expired_dropped: broker.mailboxes.dead.dropped,
        losses: diagnostics.losses.all().cloned().collect(),
    }
}

/// What the site has measured since its agent started.
pub(super) fn survey(tx: &Txn, links: &Links, broker: &Broker, diagnostics: &Diagnostics) -> Survey {
    Survey {
        site: tx.site.clone(),
        period: tx.running_time().since(diagnostics.started),
        space: tx.quota.space(),
        links: links.surveys(tx),
        traffic: broker.outbox.counts.report(),
    }
}

/// The messages that would be lost if the site were switched off for good, which `waypost drain` waits for.
///
/// The result is at least 1 while the site has receipts or recalls to send. Without those, origins would send again
/// what has been consumed, and cancelled messages would be delivered. Cancelled messages themselves do not count.
pub(super) fn left_to_drain(tx: &Txn, router: &Router, broker: &Broker, status: &Status) -> Result<u64> {
    let queued = status.queues.iter().map(|queue| match &queue.stream {
        Some(stream) => stream.groups.iter().map(|group| group.lag).sum(),
        None => queue.ready + queue.leased + queue.delayed,
    });
    let owes = broker.inbox.owes_receipts() || broker.forwarder.owes_control(tx, router)?;
    let outbox = status.outbox.saturating_sub(broker.outbox.recalled_count());
    Ok((outbox + status.in_transit + status.arriving + queued.sum::<u64>()).max(owes.into()))
}

/// The route to every site on the map. A leaf also asks its neighbours for an up-to-date map.
pub(crate) fn routes(tx: &mut Txn, router: &mut Router) -> Vec<Route> {
    router.refresh(None);
    let route = |path: Path| Some(Route { site: path.sites.last()?.clone(), path: path.sites, up: path.up });
    router.paths(tx.now).into_iter().filter_map(route).collect()
}

/// Every site on the map, with the services and subscriptions that it advertises.
pub(super) fn sites(tx: &mut Txn, mesh: &mut Mesh) -> Vec<KnownSite> {
    let routes = routes(tx, &mut mesh.router);
    let mut is_up = BTreeMap::from_iter(routes.into_iter().map(|route| (route.site, route.up)));
    is_up.insert(tx.site.clone(), true);
    let known = |site: &SiteName| {
        let up = is_up.get(site).copied();
        let mut known = KnownSite { site: site.clone(), up, services: Vec::new(), subscriptions: Vec::new() };
        for advertisement in mesh.directory.advertisements(site).cloned() {
            match advertisement {
                Advertisement::Service(queue) => known.services.push(queue),
                Advertisement::Subscription(subscription, _) => known.subscriptions.push(subscription),
                _ => {}
            }
        }
        known
    };
    mesh.router.sites().into_iter().map(known).collect()
}
