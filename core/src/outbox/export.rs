//! Copies the unconfirmed parcels for a stick, one at a time.
//!
//! Parcels that a next hop has already taken are included, because that hop may be cut off too.

use std::ops::Bound::{Included, Unbounded};

use bytes::Bytes;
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
    /// left out if `is_wanted` rejects its lane's destination and route policy, or if it is a part of an ended message.
    pub(crate) fn copy(
        &self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
        at: Option<Cursor>,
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
        let hop_header = lane.hop_header(tx, &kept);
        let item = if number < kept.message_numbers().end {
            let body = if kept.superseded { Bytes::new() } else { tx.store.body(kept.body)? };
            Some(Item::Parcel(kept.header.clone(), hop_header, body))
        } else if let Some(blob) = blob {
            let (header, part) = lane.part(tx, &kept, self.lane_state(id), (blob, number))?;
            Some(Item::Parcel(mesh.sign(&tx.store, &header), hop_header, tx.store.body(part.body)?))
        } else {
            None
        };
        let next = if blob.is_some() { number + 1 } else { kept.end() };
        forwarder.mark_departed(tx, id, next);
        Ok(Some((item, (id, next))))
    }
}
