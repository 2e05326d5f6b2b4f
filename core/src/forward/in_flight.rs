//! The parcels of one forward queue that have been sent and not yet answered, and whether another may be sent.

use std::collections::BTreeMap;

use waypost_routing::Time;

use crate::model::Slot;
use crate::time::PipelineLimit;

/// A queue may always have this many bytes in flight, which is three of the largest parcels.
const LEAST_BYTES: usize = 768 << 10;

/// The most bytes that a queue may have in flight. The link's own window may allow fewer.
const MOST_BYTES: usize = 4 << 20;

struct Flight {
    sent: Time,
    bytes: usize,
    /// Whether the parcel has arrived here again since it left. `Taken` does not end custody of such a parcel, or two
    /// sites in a brief loop would both delete it.
    has_come_back: bool,
}

pub(super) struct InFlight {
    parcels: BTreeMap<Slot, Flight>,
    bytes: usize,
    /// Keeps a backlog at this site, where an urgent parcel can overtake it, when the next hop is slow to take it.
    byte_limit: PipelineLimit,
    /// How many parcels may be in flight. After a refusal this grows again from one, so that a little free space does
    /// not draw a flood of parcels.
    parcel_limit: usize,
}

impl Default for InFlight {
    fn default() -> Self {
        let byte_limit = PipelineLimit::new(LEAST_BYTES, MOST_BYTES);
        Self { parcels: BTreeMap::new(), bytes: 0, byte_limit, parcel_limit: usize::MAX }
    }
}

impl InFlight {
    pub(super) fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    pub(super) fn contains(&self, slot: Slot) -> bool {
        self.parcels.contains_key(&slot)
    }

    /// Whether another parcel may be sent.
    pub(super) fn has_space(&self) -> bool {
        self.parcels.len() < self.parcel_limit && self.byte_limit.allows(self.bytes)
    }

    /// Notes that a parcel with a body of this size has been sent.
    pub(super) fn insert(&mut self, now: Time, slot: Slot, bytes: usize) {
        self.remove(slot);
        self.bytes += bytes;
        self.parcels.insert(slot, Flight { sent: now, bytes, has_come_back: false });
    }

    /// Notes that a parcel has arrived at this site again. Returns whether it is in flight.
    pub(super) fn note_return(&mut self, slot: Slot) -> bool {
        self.parcels.get_mut(&slot).map(|flight| flight.has_come_back = true).is_some()
    }

    /// Notes that the next hop has taken a parcel. Returns whether the parcel has come back meanwhile.
    pub(super) fn taken(&mut self, now: Time, slot: Slot) -> bool {
        self.parcel_limit = self.parcel_limit.saturating_add(1);
        let Some(flight) = self.parcels.remove(&slot) else { return false };
        self.bytes -= flight.bytes;
        // A probe is answered by a nearer site than the parcels are, so its time says nothing about theirs.
        if flight.bytes > 0 {
            self.byte_limit.record(flight.bytes, now.since(flight.sent));
        }
        flight.has_come_back
    }

    /// Notes that the next hop has no space.
    pub(super) fn slow_down(&mut self) {
        self.parcel_limit = 1;
    }

    /// Undoes [`slow_down`](Self::slow_down), because the queue has another next hop.
    pub(super) fn forget_refusals(&mut self) {
        self.parcel_limit = usize::MAX;
    }

    /// Forgets a parcel that must be sent again.
    pub(super) fn remove(&mut self, slot: Slot) {
        self.bytes -= self.parcels.remove(&slot).map_or(0, |flight| flight.bytes);
    }
}
