//! What the outbox does when more becomes known about a site's key, or about the release that the site runs.

use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::{Egress, Outbox, probing};
use crate::mesh::Release;
use crate::model::{Kind, LaneId, LaneKey, Mailbox, ParcelHeader, Probe, Result};

impl Outbox {
    /// Probes the lanes to a site whose key has changed, since it may be unable to read what has been sent. A site that
    /// seems to be old is asked to confirm that now, so that a later message need not wait for the answer.
    pub(crate) fn key_changed(&mut self, out: &mut Egress<'_>, site: &SiteName) -> Result<()> {
        for &id in self.by_site.get(site).filter(|id| !self.lanes[id].is_settled()) {
            self.probes.bring_forward(id, out.tx.now + probing::AFTER_REROUTE);
        }
        if out.mesh.membership.release(site) != Some(Release::PerhapsOld)
            || out.mesh.is_barred(site)
            || *site == out.tx.site
        {
            return Ok(());
        }
        // No lane of messages has the index zero. The site answers with a receipt that names this epoch.
        let lane = LaneId { epoch: out.tx.epoch, index: 0 };
        let key = LaneKey::new(site.clone(), Mailbox::Replies, Priority::default());
        out.send_control(&key.header(&out.tx.site, lane, Kind::Probe(Probe::of_floor(0))), key.hop_header())
    }

    /// Records the release that a receipt shows, if the receipt cannot be a replay. Epochs are random, so it cannot be if
    /// it names this epoch or a lane that is still in use.
    pub(super) fn learn_release(&self, Egress { tx, mesh, .. }: &mut Egress<'_>, receipt: &ParcelHeader) {
        let is_in_use = self.lanes.get(&receipt.lane).is_some_and(|lane| lane.key.site == receipt.from);
        if receipt.lane.epoch == tx.epoch || is_in_use {
            mesh.membership.record_release(&mut tx.store, &receipt.from, Release::fresh(receipt.can_decrypt));
        }
    }
}
