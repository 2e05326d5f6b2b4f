//! Keeps out the machines that may not have a link: those whose keys are rejected, and clones.
//!
//! Their connections are closed, and they are added to the suspensions so that the driver refuses them in its hello.
//! Keys are checked when a connection opens and when the membership changes. Clones are reviewed in every round.

use std::collections::BTreeMap;

use serde_json::json;
use tracing::warn;
use waypost_routing::{Constraints, Router, SiteName};

use super::{Links, Lost};
use crate::mesh::Mesh;
use crate::model::{CloseReason, Event, Frame, Peer};
use crate::txn::Txn;

/// The most keys that the driver is told to refuse. The core refuses any further ones itself.
const BLOCKED_KEYS: usize = 256;

impl Links {
    /// Checks a peer's key against the membership. If the key is rejected, blocks it and returns the reason.
    pub(super) fn check_key(&mut self, tx: &mut Txn, mesh: &mut Mesh, peer: &Peer) -> Option<CloseReason> {
        let Err(why) = mesh.admit_site(&mut tx.store, &peer.member, peer.can_decrypt) else {
            // TLS has just proved the key, so no relay can have replayed the peer's hello.
            mesh.membership.confirm_old(&mut tx.store, &peer.member.name, tx.now);
            return None;
        };
        tx.audit_refusal(&peer.member.name, format!("a link: {why}"));
        if self.suspensions().blocked.len() < BLOCKED_KEYS {
            self.accounts.suspensions.blocked.insert(peer.member.lineage.holder.id, why.clone());
            self.accounts.update_suspensions(tx);
        }
        Some(CloseReason::Rejected(why))
    }

    /// Checks every peer's key again after a change to the membership, and closes the connections that fail.
    pub(crate) fn close_rejected(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Vec<Lost> {
        self.accounts.suspensions.blocked.clear();
        self.accounts.update_suspensions(tx);
        let peers: Vec<_> = self.links.iter().map(|(&id, link)| (id, link.peer.clone())).collect();
        let close = |(id, peer)| {
            self.check_key(tx, mesh, &peer).and_then(|reason| self.close(tx, mesh, id, Some(reason)))
        };
        peers.into_iter().filter_map(close).collect()
    }

    /// Sends a small frame to every neighbour that has a link up.
    pub(crate) fn broadcast(&mut self, tx: &mut Txn, router: &Router, frame: &Frame) {
        let links: Vec<_> = router.neighbours().filter_map(|(site, _)| self.to(site)).collect();
        links.into_iter().for_each(|link| tx.emit(self.frame(link, frame)));
    }

    /// Deletes the accounts of the links to a site, and has the router forget it. None of those links may be up.
    pub(crate) fn forget(&mut self, tx: &mut Txn, router: &mut Router, site: &SiteName) {
        let keys: Vec<_> = self.accounts.to(site).map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.accounts.forget(tx, key));
        router.forget(site);
    }

    /// Reports the sites that run on two machines, and blocks one machine of each while the other can be reached.
    ///
    /// So the two do not keep replacing each other's connections, and if the first stops, the second carries on.
    pub(crate) fn review_clones(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Vec<Lost> {
        let heard = mesh.router.take_heard_clones();
        let (mut lost, mut blocked) = (Vec::new(), BTreeMap::new());
        let clones = BTreeMap::from_iter(mesh.router.clones().map(|(site, twins)| (site.clone(), twins)));
        mesh.cloned.retain(|site| *site == tx.site || clones.contains_key(site));
        for (site, twins) in clones {
            let links: Vec<_> = self.all_to(&site).map(|(id, peer)| (id, peer.epoch)).collect();
            if mesh.cloned.insert(site.clone()) {
                warn!(%site, "a site has a clone: it runs on two machines, and either may hold messages; stop one");
                tx.announce(Event::Cloned, json!({ "name": site }));
                links.iter().for_each(|&(link, _)| tx.emit(self.frame(link, &Frame::Cloned)));
            }
            // A connection to the refused machine stays up until a new record shows that the other is still running.
            let refused = links.iter().filter(|(_, epoch)| *epoch == twins.refused);
            if heard.contains(&site) {
                let reason = CloseReason::Cloned(site.clone());
                lost.extend(refused.filter_map(|&(id, _)| self.close(tx, mesh, id, Some(reason.clone()))));
            } else if refused.count() > 0 {
                continue;
            }
            let path = mesh.router.path(tx.now, &site, &Constraints::default());
            if path.is_some_and(|path| path.up) && !twins.is_unanswered {
                blocked.insert(site, twins.refused);
            }
        }
        if self.suspensions().clones != blocked {
            self.accounts.suspensions.clones = blocked;
            self.accounts.update_suspensions(tx);
        }
        lost
    }
}
