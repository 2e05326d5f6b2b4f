//! Spare copies of a few small messages, for meshes whose links are mostly down.
//!
//! A relay that stores a parcel waits for its own links, and nobody knows which link in the mesh will return first. The origin
//! keeps a copy anyway. So when it has lost its link to the neighbour that took a parcel, and its best route now begins with
//! another, it gives the parcel to that one too. The destination drops whichever copy comes second. A backlog is never copied.

use std::time::Duration;

use waypost_routing::SiteName;

use super::Egress;
use super::lane::Lane;
use crate::links::Links;
use crate::model::{Result, Slot};

/// The most space that a lane's parcels may take, for them to be copied.
const SMALL_LANE: u64 = 16 << 10;

/// The shortest expected wait on a route that makes a copy worthwhile.
const LONG_WAIT: Duration = Duration::from_secs(600);

impl Lane {
    /// Sends a small lane's unconfirmed parcels again, if its route has a long wait and begins with a link that is up, is not
    /// metered, and leads to another neighbour than the one that has them.
    pub(super) fn send_spares(&self, out: &mut Egress<'_>, links: &Links) -> Result<()> {
        let is_plain = self.non_messages.is_empty() && self.recalled.is_empty() && self.skipped.is_empty();
        let is_out_of_touch = |taker: &SiteName| links.to(taker).is_none();
        if self.cost > SMALL_LANE
            || !is_plain
            || !self.history.taken_by.iter().any(|(_, it)| is_out_of_touch(it))
        {
            return Ok(());
        }
        let path = out.mesh.route(out.tx.now, &self.key).filter(|path| path.wait >= LONG_WAIT);
        let link = path.and_then(|path| links.carrying(&path.sites[0], self.key.priority));
        if link.is_none_or(|link| links.allowance(link).is_some()) {
            return Ok(());
        }
        let (queue, mut number) = (self.forward_queue(&out.tx.site), self.confirmed.max(self.floor));
        while number < self.end {
            let kept = self.kept(&out.tx.store, number)?;
            if self.history.taken_by.get(&kept.first).is_some_and(is_out_of_touch)
                && !out.forwarder.holds(&out.tx.store, &queue, Slot::At(kept.first))?
            {
                self.send(out, &kept)?;
            }
            number = kept.end();
        }
        Ok(())
    }
}
