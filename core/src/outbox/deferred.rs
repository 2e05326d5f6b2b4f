//! The lane in which a leaf's [deferred](crate::send::deferral) messages wait.
//!
//! Like the lane of a service that has no provider, it has no site, so its parcels never leave. Each batch has parcels
//! to itself, and is taken out from the floor up.

use waypost_routing::SiteName;

use super::lane::Lane;
use super::recall::Recalled;
use super::{Egress, Outbox};
use crate::model::{LaneId, Result};
use crate::store::Store;

impl Outbox {
    pub(crate) fn is_deferred(&self, id: LaneId) -> bool {
        self.lanes.get(&id).is_some_and(|lane| lane.key.is_deferred())
    }

    /// The deferred lanes that have parcels.
    fn deferred_lanes(&self) -> impl Iterator<Item = &Lane> {
        let unbound = self.by_site.get(&SiteName::ANY).map(|id| &self.lanes[id]);
        unbound.filter(|lane| lane.key.is_deferred() && !lane.is_settled())
    }

    pub(crate) fn has_deferred(&self) -> bool {
        self.deferred_lanes().next().is_some()
    }

    /// The lane and the number of the first deferred parcel, if there is one. Lanes of earlier epochs come first.
    pub(crate) fn first_deferred(&self, store: &Store) -> Result<Option<(LaneId, u64)>> {
        let first = self.deferred_lanes().min_by_key(|lane| lane.rank);
        first.map(|lane| Ok((lane.id, lane.kept(store, lane.floor)?.first))).transpose()
    }

    /// Takes one message out of a deferred lane. The result is empty if that has been done before.
    pub(crate) fn take_deferred(
        &mut self,
        out: &mut Egress<'_>,
        id: LaneId,
        number: u64,
    ) -> Result<Recalled> {
        self.take_out(out, (id, number), |other, _| other == number, None)
    }
}
