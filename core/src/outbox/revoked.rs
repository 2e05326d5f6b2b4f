//! Fails the requests that wait in the outbox for a site that has been revoked.
//!
//! Each request is taken out of its parcel, so that a later redirect cannot have it served after its caller was told
//! that it failed. Plain messages stay, for `waypost outbox redirect`.

use waypost_mcl::Failure;
use waypost_routing::SiteName;

use super::shedding::Shedding;
use super::{Egress, Outbox};
use crate::model::{Result, StoredMessage};

impl Outbox {
    /// Starts a search for requests in the lanes to a revoked site.
    pub(crate) fn fail_requests_to(&mut self, site: &SiteName) {
        self.revoked.extend(self.by_site.get(site).map(|&id| (id, 0)));
    }

    /// Continues the search for requests to revoked sites, a parcel at a time, and fails those that it finds.
    pub(super) fn fail_requests(&mut self, out: &mut Egress<'_>) -> Result<()> {
        while !out.tx.should_pause()
            && let Some((id, from)) = self.revoked.pop_first()
        {
            self.close_parcels(out.tx, out.mesh, out.forwarder)?;
            let lane = self.lanes.get(&id).filter(|lane| out.mesh.membership.is_gone(&lane.key.site));
            let Some(lane) = lane else { continue };
            // A request for a service is bound to another site instead, if it has not left.
            let movable_from = if lane.key.anywhere { out.forwarder.departed(out.tx, id) } else { u64::MAX };
            let from = from.max(lane.confirmed);
            if from >= lane.end.min(movable_from) {
                // The search is over. No receipt will come for the parcels that it has emptied, so they are dropped.
                if !lane.is_settled() && self.drop_lowest(out.tx, out.forwarder, id, Shedding::Expired)? {
                    self.revoked.insert(id, from);
                }
                continue;
            }
            let kept = lane.kept(&out.tx.store, from)?;
            let is_request = |number, message: &StoredMessage| number >= from && message.reply_to.is_some();
            let messages = out.tx.store.messages_of(kept.body)?;
            if (kept.first..).zip(messages.iter()).any(|(number, message)| is_request(number, message)) {
                self.take_out(out, (id, kept.first), is_request, Some(Failure::SiteRevoked))?;
            }
            self.revoked.insert(id, kept.end());
        }
        Ok(())
    }
}
