//! Failing the requests that wait for a site which has been revoked.
//!
//! Each is taken out of its parcel, so that a later redirect cannot have it done after its caller was told that it
//! failed. Plain messages stay, for `waypost outbox redirect`.

use waypost_mcl::Failure;
use waypost_routing::SiteName;

use super::{Outbox, Shedding};
use crate::core::context::Context;
use crate::core::parcel::Letter;
use crate::core::relay::Relay;
use crate::core::store::Result;

impl Outbox {
    /// Has the lanes to a site searched for requests.
    pub(crate) fn fail_requests_to(&mut self, site: &SiteName) {
        let lanes = self.lanes.values().filter(|lane| lane.heading.site == *site);
        self.revoked.extend(lanes.map(|lane| (lane.id, 0)));
    }

    /// Goes on with that search.
    pub(super) fn fail_requests(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while !cx.should_pause()
            && let Some((id, from)) = self.revoked.pop_first()
        {
            self.close_parcels(cx, relay)?;
            let Some(lane) = self.lanes.get(&id).filter(|lane| cx.roll.is_gone(&lane.heading.site)) else {
                continue;
            };
            // What is for a service and has not left is bound to another site instead.
            let end = if lane.heading.anywhere { relay.departed(cx, id).min(lane.end) } else { lane.end };
            let from = from.max(lane.confirmed);
            if from >= end {
                // No receipt will free the parcels that are now empty.
                if !lane.is_settled() && self.drop_lowest(cx, relay, id, Shedding::Expired)? {
                    self.revoked.insert(id, from);
                }
                continue;
            }
            let kept = lane.kept(&cx.store, from)?;
            let is_request = |number, letter: &Letter| number >= from && letter.reply_to.is_some();
            let letters = cx.bodies.letters(&cx.store, kept.body)?;
            if (kept.first..).zip(letters.iter()).any(|(number, letter)| is_request(number, letter)) {
                self.blank(cx, relay, (id, kept.first), is_request, Some(&Failure::SiteRevoked))?;
            }
            self.revoked.insert(id, kept.end());
        }
        Ok(())
    }
}
