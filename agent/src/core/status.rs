//! What a site says about itself.

use std::collections::BTreeMap;

use waypost_mcl::{Destination, KnownSite, PeerStatus, Route, Status};
use waypost_routing::{Path, SiteName, Time};

use super::context::Context;
use super::contracts;
use super::directory::Offer;
use super::post::Post;

/// The messages of one lane or track that wait to get on.
pub(crate) struct Backlog<'a> {
    pub(crate) to: &'a SiteName,
    pub(crate) messages: u64,
    pub(crate) oldest: Time,
    pub(crate) last_progress: Time,
}

pub(crate) fn status(cx: &Context, post: &Post) -> Status {
    let mut destinations = BTreeMap::new();
    let backlogs = post.outbox.backlogs().map(|own| (own, true));
    for (backlog, own) in backlogs.chain(post.relay.backlogs(&cx.site).map(|carried| (carried, false))) {
        if backlog.messages > 0 {
            let empty = || Destination {
                site: backlog.to.clone(),
                outbox: 0,
                in_transit: 0,
                oldest_s: 0,
                last_progress_s: 0,
            };
            let destination = destinations.entry(backlog.to).or_insert_with(empty);
            *(if own { &mut destination.outbox } else { &mut destination.in_transit }) += backlog.messages;
            destination.oldest_s = destination.oldest_s.max(cx.now.since(backlog.oldest).as_secs());
            destination.last_progress_s =
                destination.last_progress_s.max(cx.now.since(backlog.last_progress).as_secs());
        }
    }
    Status {
        site: cx.site.clone(),
        peers: cx.router.neighbours().map(|(site, up)| PeerStatus { site: site.clone(), up }).collect(),
        queues: post.mailboxes.queues.statuses(),
        outbox: destinations.values().map(|destination| destination.outbox).sum(),
        in_transit: destinations.values().map(|destination| destination.in_transit).sum(),
        arriving: post.inbox.arriving(),
        dead: post.dead.count,
        stored_bytes: cx.room.used(),
        max_bytes: cx.settings.max_bytes,
        destinations: destinations.into_values().collect(),
        contracts: contracts::statuses(cx),
        incoming: post.inbox.incoming(),
        clones: cx.cloned.iter().cloned().collect(),
        draining: cx.router.is_draining(),
        expired_dropped: post.dead.dropped,
        losses: cx.losses.all().cloned().collect(),
    }
}

pub(crate) fn routes(cx: &mut Context) -> Vec<Route> {
    cx.router.refresh(None);
    let route = |path: Path| Some(Route { site: path.sites.last()?.clone(), path: path.sites, up: path.up });
    cx.router.paths(cx.now).into_iter().filter_map(route).collect()
}

pub(crate) fn sites(cx: &mut Context) -> Vec<KnownSite> {
    let mut ways: BTreeMap<_, _> = routes(cx).into_iter().map(|route| (route.site, route.up)).collect();
    ways.insert(cx.site.clone(), true);
    let known = |site: &SiteName| {
        let up = ways.get(site).copied();
        let mut known = KnownSite { site: site.clone(), up, services: Vec::new(), subscriptions: Vec::new() };
        for offer in cx.directory.offers(site).cloned() {
            match offer {
                Offer::Service(queue) => known.services.push(queue),
                Offer::Subscription(subscription, _) => known.subscriptions.push(subscription),
                Offer::AllowFrom(..) | Offer::DropsOldest(_) | Offer::Rollback(_) => {}
            }
        }
        known
    };
    cx.router.sites().into_iter().map(known).collect()
}
