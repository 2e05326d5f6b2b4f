//! Chooses the site for a message to `QUEUE@any`.
//!
//! Such a message is *bound* to one provider of the service at a time. It is moved to another only while no other site
//! can have a copy, so it is never served twice. While there is nowhere to send it, it waits unbound in the outbox,
//! even across a restart. A plan binds new messages, and the state machine calls [`rebind`] for those that wait.

use tracing::debug;
use waypost_mcl::QueueName;
use waypost_mcl::limits::BATCH;
use waypost_routing::SiteName;

use super::broker::{Broker, Tracking};
use crate::mesh::Mesh;
use crate::model::{LaneKey, Mailbox, Result, Target};
use crate::outbox::{Egress, Recalled};
use crate::state::permissions;
use crate::txn::Txn;

/// The providers of a service that this site may use.
pub(super) fn providers(tx: &Txn, mesh: &Mesh, queue: &QueueName) -> Vec<SiteName> {
    let may_use = |site: &&SiteName| match **site == tx.site {
        true => tx.settings.allow_from_of(queue).judge(site).or(true),
        false => permissions::may_choose(&tx.settings, mesh, queue, site),
    };
    mesh.directory.providers(queue).filter(may_use).cloned().collect()
}

/// Chooses the nearest provider of a service that has a live route. If none has, this is the one that should be reached
/// soonest, provided that the first link toward it is up. So sender and provider need never be up together.
fn choose(tx: &mut Txn, mesh: &mut Mesh, lane_key: &LaneKey) -> Option<SiteName> {
    let Mailbox::Queue(queue) = &lane_key.mailbox else { return None };
    let mut providers = providers(tx, mesh, queue);
    // If every provider would refuse this site, the nearest is sent the message, so that it fails and is audited.
    let accepts_us =
        |site: &SiteName| mesh.directory.service_allows(site, queue, &tx.site).or(!mesh.is_kept_apart(site));
    if providers.iter().any(accepts_us) {
        providers.retain(accepts_us);
    }
    if providers.contains(&tx.site) {
        return Some(tx.site.clone());
    }
    if !mesh.router.is_fresh(tx.now) {
        providers.iter().for_each(|site| mesh.router.refresh(Some(site)));
        return None;
    }
    let path_to = |site| mesh.router.path_at(tx.now, lane_key.priority.level(), site, &lane_key.constraints);
    let mut best =
        providers.iter().filter_map(path_to).min_by_key(|path| (!path.up, path.wait, path.cost))?;
    if mesh.router.is_linked(&best.sites[0]) { best.sites.pop() } else { None }
}

fn has_live_route(tx: &Txn, mesh: &mut Mesh, lane_key: &LaneKey) -> bool {
    let path = mesh.router.path_at(tx.now, lane_key.priority.level(), &lane_key.site, &lane_key.constraints);
    path.is_some_and(|path| path.up)
}

/// Binds a new message to a site, unless earlier messages are still unbound and it would overtake them.
pub(crate) fn bind_new(tx: &mut Txn, mesh: &mut Mesh, broker: &Broker, lane_key: &mut LaneKey) {
    if lane_key.is_unbound() && !broker.outbox.is_in_use(lane_key) {
        let chosen = choose(tx, mesh, lane_key);
        // If earlier messages may yet be moved, this one joins them. They would otherwise end up behind it.
        let mut earlier = broker.outbox.movable_like(tx, &broker.forwarder, lane_key).into_iter().rev();
        let joined = earlier.find(|(_, bound)| {
            Some(&bound.site) != chosen.as_ref() && (chosen.is_none() || !has_live_route(tx, mesh, bound))
        });
        lane_key.site = joined.map(|(_, bound)| bound.site).or(chosen).unwrap_or(SiteName::ANY);
    }
}

/// Whether the messages of a bound lane can all be unbound at once, with no others of the service before or after them.
/// Otherwise they stay bound until there is a better site, so that bound messages are always older than unbound ones.
fn may_unbind(tx: &Txn, broker: &Broker, bound: &LaneKey) -> bool {
    let Broker { outbox, forwarder, .. } = broker;
    let is_short = |lane| outbox.count_movable(tx, forwarder, lane) <= BATCH as u64;
    matches!(outbox.movable_like(tx, forwarder, bound)[..], [(lane, _)] if is_short(lane))
}

/// Binds the messages that are unbound, and moves those that have not left for a site whose route is down.
pub(crate) fn rebind(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
    let mut moved = 0;
    for (lane, old) in broker.outbox.movable(tx, &broker.forwarder) {
        if tx.should_pause() || moved >= BATCH {
            break;
        }
        if !old.is_unbound() && has_live_route(tx, mesh, &old) {
            continue;
        }
        let lane_key = LaneKey { site: choose(tx, mesh, &old).unwrap_or(SiteName::ANY), ..old.clone() };
        if lane_key.site == old.site || (lane_key.is_unbound() && !may_unbind(tx, broker, &old)) {
            continue;
        }
        // The messages already take space in the outbox, so space is checked only if they move to a local queue.
        while (lane_key.is_unbound() || (!tx.should_pause() && moved < BATCH))
            && (lane_key.site != tx.site || broker.space_for(tx, &mesh.router, &lane_key, &[0]).is_ok())
        {
            let out = &mut Egress { tx, mesh, forwarder: &mut broker.forwarder };
            let Some(Recalled { options, messages, .. }) = broker.outbox.unbind(out, lane)? else { break };
            let to = LaneKey { priority: options.priority, ..lane_key.clone() };
            let targets = [Target::assured(to, options)];
            debug!(site = %lane_key.site, "binding messages for a service to another site");
            moved += messages.len();
            for (message, stored) in messages {
                let tracking = Tracking::Resent(&old.address());
                broker.submit(tx, mesh, &targets, (&message.id, vec![stored]), tracking)?;
            }
        }
    }
    // Messages are submitted one by one, which is slow. So other work has a turn, and this resumes after the commit.
    if moved >= BATCH {
        tx.request_commit();
    }
    Ok(())
}
