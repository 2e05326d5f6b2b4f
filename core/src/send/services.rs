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

/// Binds a new message to a site, unless earlier messages are still unbound and it would overtake them.
pub(crate) fn bind_new(tx: &mut Txn, mesh: &mut Mesh, broker: &Broker, lane_key: &mut LaneKey) {
    if lane_key.is_unbound() && !broker.outbox.is_in_use(lane_key) {
        // Earlier messages that are still bound would be unbound later than this one, and so end up behind it.
        let chosen = choose(tx, mesh, lane_key)
            .or_else(|| broker.outbox.site_of_movable(tx, &broker.forwarder, lane_key));
        lane_key.site = chosen.unwrap_or(SiteName::ANY);
    }
}

/// Binds the messages that are unbound, and moves those that have not left for a site whose route is down.
pub(crate) fn rebind(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
    let mut moved = 0;
    for (lane, old) in broker.outbox.movable(tx, &broker.forwarder) {
        let mut path = || mesh.router.path_at(tx.now, old.priority.level(), &old.site, &old.constraints);
        if !old.is_unbound() && path().is_some_and(|path| path.up) {
            continue;
        }
        let lane_key = LaneKey { site: choose(tx, mesh, &old).unwrap_or(SiteName::ANY), ..old.clone() };
        // The messages already take space in the outbox, so space is checked only if they move to a local queue.
        while lane_key.site != old.site
            && !tx.should_pause()
            && moved < BATCH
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
