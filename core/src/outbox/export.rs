//! Copies the unconfirmed parcels for a stick, one at a time.
//!
//! Parcels that a next hop has already taken are included, because that hop may be cut off too.

use std::ops::Bound::{Included, Unbounded};

use waypost_routing::{Constraints, SiteName};

use super::Outbox;
use super::lane::Lane;
use crate::forward::Forwarder;
use crate::mesh::Mesh;
use crate::model::{Item, LaneId, Result};
use crate::txn::Txn;

/// How far an export has got: a lane, and the next number to copy from it.
type Cursor = (LaneId, u64);

impl Outbox {
    /// Returns the next parcel from `at` on and the cursor after it, or `None` at the end of the outbox. The parcel is
    /// left out if `is_wanted` rejects its lane's destination and route policy, if it waits for a key, or if it is a
    /// part of an ended message.
    pub(crate) fn copy(
        &self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
        (stick_for, at): (&SiteName, Option<Cursor>),
        is_wanted: impl Fn(&mut Mesh, &SiteName, &Constraints) -> bool,
    ) -> Result<Option<(Option<Item>, Cursor)>> {
        let start = |lane: &Lane| at.filter(|at| at.0 == lane.id).map_or(0, |at| at.1).max(lane.confirmed);
        let mut lanes = self.lanes.range((at.map_or(Unbounded, |(lane, _)| Included(lane)), Unbounded));
        let Some((&id, lane)) = lanes.find(|(_, lane)| start(lane) < lane.end) else { return Ok(None) };
        if lane.key.is_unbound() || !is_wanted(mesh, &lane.key.site, &lane.key.constraints) {
            return Ok(Some((None, (id, u64::MAX))));
        }
        let kept = lane.kept(&tx.store, start(lane))?;
        let number = start(lane).max(kept.first);
        let blob = kept.blob.filter(|_| !kept.life().is_over(tx.now));
        let (draft, body) = if number < kept.message_numbers().end {
            (lane.draft(&kept)?, Some(kept.body).filter(|_| !kept.superseded))
        } else if let Some(blob) = blob {
            let (draft, part) = lane.part(tx, &kept, self.lane_state(id), (blob, number))?;
            (draft, Some(part.body))
        } else {
            forwarder.mark_departed(tx, id, kept.end());
            return Ok(Some((None, (id, kept.end()))));
        };
        let ends_there = draft.ends_at(stick_for, &lane.key.hop_header());
        let sealed = mesh.seal_for_stick(&mut tx.store, draft, body, ends_there)?;
        // If the parcel waits for a key, so does the rest of its lane.
        let Some((header, body)) = sealed else { return Ok(Some((None, (id, u64::MAX)))) };
        let item = Some(Item::Parcel(header, lane.hop_header(tx, &kept), body));
        let next = if blob.is_some() { number + 1 } else { kept.end() };
        forwarder.mark_departed(tx, id, next);
        Ok(Some((item, (id, next))))
    }
}
