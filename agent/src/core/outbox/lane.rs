//! One of this site's lanes, and the parcels that it keeps.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Priority, wire};
use waypost_routing::{Constraints, SiteName};

use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::parcel::{Journey, Kind, Label, LaneId, Mailbox, Predecessor, Signed};
use crate::core::relay::{Cargo, Relay, TrackId};
use crate::core::room::Flow;
use crate::core::store::{Key, Result, Store, Table, damaged};

/// Where messages go and how. Those with one heading keep their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Heading {
    pub(crate) site: SiteName,
    pub(crate) mailbox: Mailbox,
    pub(crate) priority: Priority,
    pub(crate) constraints: Constraints,
}

impl Heading {
    pub(crate) fn flow(&self) -> Flow {
        Flow { site: self.site.clone(), mailbox: self.mailbox.clone() }
    }

    pub(super) fn label(&self, from: &SiteName, lane: LaneId, kind: Kind) -> Label {
        let (to, mailbox) = (self.site.clone(), self.mailbox.clone());
        Label { from: from.clone(), to, lane, mailbox, priority: self.priority, kind }
    }

    pub(super) fn journey(&self) -> Journey {
        Journey { constraints: self.constraints.clone(), ..Journey::default() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) id: LaneId,
    pub(super) heading: Heading,
    pub(super) follows: Option<Predecessor>,
    /// How many lanes lead up to this one. Of those with one heading, the highest is the latest.
    pub(super) rank: u64,
    /// The parcels below this number have been let go.
    pub(super) floor: u64,
    /// The messages below this number have entered their mailbox.
    pub(super) confirmed: u64,
    /// The number that the next parcel starts with.
    pub(super) end: u64,
    pub(super) cost: u64,
    /// The number of the last probe. It is stored, for the answer may come many restarts later.
    pub(super) probes: u64,
    /// The last probe before parcels were sent again. Only a later one can tell that they are lost too.
    pub(super) resent_after: u64,
    /// The probes since the lane last made progress, or its way changed.
    #[serde(skip)]
    pub(super) unanswered: u32,
    #[serde(skip)]
    pub(super) way: Option<u64>,
}

/// The origin's copy of a parcel.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Kept {
    pub(super) first: u64,
    pub(super) count: u32,
    pub(super) label: Signed,
    pub(super) body: BodyId,
    pub(super) cost: u64,
}

impl Kept {
    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }
}

impl Lane {
    pub(super) fn is_settled(&self) -> bool {
        self.floor == self.end
    }

    pub(super) fn save(&self, store: &mut Store) {
        let key = Table::Lanes.key().lane(self.id);
        if self.is_settled() { store.delete(key) } else { store.put(key, self) }
    }

    pub(super) fn track(&self, from: &SiteName) -> TrackId {
        let Heading { site, constraints, .. } = &self.heading;
        TrackId { lane: self.id, from: from.clone(), to: site.clone(), constraints: constraints.clone() }
    }

    /// Parcels are keyed by their end, so that a search from any number finds the one that holds it.
    pub(super) fn kept_key(&self, end: u64) -> Key {
        Table::Kept.key().lane(self.id).number(end)
    }

    /// The parcel that holds `number`, which is from the floor up to the end.
    pub(super) fn kept(&self, store: &Store, number: u64) -> Result<Kept> {
        let from = self.kept_key(number + 1);
        let found = store.first(&Table::Kept.key().lane(self.id), from.clone())?;
        found.map(|(_, kept)| kept).ok_or_else(|| damaged(&from, "is missing"))
    }

    /// Makes the ticket that sends a kept parcel.
    pub(super) fn send(&self, cx: &mut Context, relay: &mut Relay, kept: &Kept) -> Result<()> {
        let label = wire::decode(&kept.label.data)
            .map_err(|_| damaged(&self.kept_key(kept.end()), "has no label"))?;
        relay.add(cx, &label, kept.label.clone(), self.heading.journey(), |cx| {
            cx.bodies.share(&mut cx.store, kept.body)?;
            Ok(Some(Cargo { body: kept.body, messages: kept.count, cost: 0 }))
        })
    }
}
