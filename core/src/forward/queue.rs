//! A forward queue: the custody records that a site holds for one lane, in one direction.
//!
//! The records stay in the store, keyed by their queue and slot. [`ForwardQueue`] holds the totals and cursors that
//! find the next one to send without a scan. The rest of the forwarder adds and deletes the records, and keeps the
//! totals.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Priority, wire};
use waypost_routing::{Constraints, SiteName, Time};

use super::in_flight::InFlight;
use crate::links::SplitId;
use crate::model::{
    BodyId, Flow, ForwardQueueId, HopHeader, Kind, LaneId, Life, LinkId, Mailbox, ParcelHeader, Result,
    Signed, Slot, TopicVersion, Transfer,
};
use crate::store::{Key, Store, Table};
use crate::time::LEVELS;

/// What the parcels of one forward queue have in common. They all take the same route.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ForwardQueueKey {
    pub(crate) lane: LaneId,
    pub(crate) from: SiteName,
    pub(crate) to: SiteName,
    pub(crate) constraints: Constraints,
    /// Whether the queue is for the lane's recalls. They have their own, since they must overtake its messages.
    pub(crate) recalls: bool,
}

impl ForwardQueueKey {
    pub(crate) fn of(header: &ParcelHeader, hop_header: &HopHeader) -> Self {
        let (from, to) = (header.from.clone(), header.to.clone());
        let recalls = matches!(header.kind, Kind::Recall(_));
        Self { lane: header.lane, from, to, constraints: hop_header.constraints.clone(), recalls }
    }
}

impl Transfer {
    /// The key of the parcel's custody record in the store.
    pub(super) fn key(self) -> Key {
        match self.slot {
            Slot::At(number) => numbered(self.queue).number(number),
            Slot::Probe => Table::Custody.key().number(self.queue.0).fixed(&[1]),
        }
    }
}

/// The key prefix of all of a queue's custody records but its probe.
fn numbered(queue: ForwardQueueId) -> Key {
    Table::Custody.key().number(queue.0).fixed(&[0])
}

/// The stored record of a site's duty to pass one parcel on.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Custody {
    pub(super) slot: Slot,
    /// The signed header, or a [draft](crate::mesh::sealing) for one of this site's own parcels of messages.
    pub(super) header: Signed,
    pub(super) hop_header: HopHeader,
    /// When the site took custody.
    pub(super) since: Time,
    pub(super) life: Life,
    pub(super) priority: Priority,
    pub(super) carried: Option<CarriedBody>,
    /// A receipt's serial number, or zero. Of two receipts for one slot, the one with the higher number is kept.
    pub(super) serial: u64,
}

impl Custody {
    /// The kind of the parcel, unless its header does not decode.
    pub(super) fn kind(&self) -> Option<Kind> {
        wire::decode_known::<ParcelHeader>(&self.header.data).ok().map(|header| header.kind)
    }

    /// The number of messages in the parcel's body, if it still has one.
    pub(super) fn messages(&self) -> u64 {
        self.carried.map_or(0, |carried| carried.messages.into())
    }

    pub(super) fn class(&self) -> Class {
        Class { priority: self.priority, has_body: self.carried.is_some() }
    }
}

/// A custody record's reference to the stored body of its parcel.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct CarriedBody {
    pub(crate) body: BodyId,
    /// The number of messages in the body. It is zero for a part of a large body.
    pub(crate) messages: u32,
    /// The bytes that the record is charged. It is zero if the outbox is charged for the body.
    pub(crate) cost: u64,
    /// The size of the body, if parcels for other queues share it.
    pub(crate) shared: Option<u64>,
    pub(crate) topic_version: Option<TopicVersion>,
}

/// The stored totals of a forward queue, which save a restart from reading its custody records.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ForwardQueueRow {
    pub(super) id: ForwardQueueId,
    pub(super) key: ForwardQueueKey,
    pub(super) mailbox: Mailbox,
    /// The number of custody records at each priority.
    pub(super) records: [u64; LEVELS],
    /// When the queue's lowest parcel was born.
    pub(super) oldest: Time,
    /// When custody of a parcel other than a probe last ended, or else when the queue was created.
    pub(super) last_progress: Time,
    pub(super) messages: u64,
    pub(super) cost: u64,
    /// The end of the numbers that the queue's probe asks about, if it has a probe.
    pub(super) probe_end: Option<u64>,
}

impl ForwardQueueRow {
    pub(super) fn empty(id: ForwardQueueId, key: ForwardQueueKey, mailbox: Mailbox, now: Time) -> Self {
        let (records, messages, cost, probe_end) = Default::default();
        Self { id, key, mailbox, records, oldest: now, last_progress: now, messages, cost, probe_end }
    }
}

/// What decides a parcel's route, besides its queue's key. Neither age nor the parcels behind it raise this priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class {
    pub(super) priority: Priority,
    pub(super) has_body: bool,
}

/// Where a parcel goes next.
#[derive(Default, PartialEq)]
pub(super) struct Hop {
    /// The neighbour, if there is a route.
    pub(super) site: Option<SiteName>,
    /// The link to that neighbour, if one is up that allows the parcel.
    pub(super) link: Option<LinkId>,
}

pub(super) struct ForwardQueue {
    pub(super) row: ForwardQueueRow,
    /// How many of the custody records are for messages, tombstones and recalls, and not for probes or receipts.
    pub(super) parcels: u64,
    pub(super) hop: Hop,
    /// The class of the parcel for which `hop` was chosen.
    pub(super) class: Class,
    pub(super) in_flight: InFlight,
    /// The last split frame that carried one of the queue's parcels. The next parcel waits for that frame to end.
    pub(super) split: Option<SplitId>,
    /// The lowest number that the next hop has no space for, and the link on which it said so.
    pub(super) refused: Option<(LinkId, u64)>,
    /// Whether the queue's drafts wait for their destination's key.
    pub(super) awaits_key: bool,
    /// When a change to the map last unparked the queue. Parcels that arrived before then are not parked again.
    pub(super) rerouted_at: Option<Time>,
    /// How often the queue has been reported to its origin as stranded, since it last had a link or an answer.
    pub(super) reports: u32,
    /// Whether all the queue's parcels have been copied to a stick. There is no telling whether the stick has arrived.
    pub(super) is_on_stick: bool,
    /// No custody record has a number below this one.
    lowest: u64,
    /// Every parcel below this number is in flight. `None` means that all are.
    cursor: Option<u64>,
}

impl ForwardQueue {
    pub(super) fn new(row: ForwardQueueRow) -> Self {
        Self {
            row,
            parcels: 0,
            hop: Hop::default(),
            class: Class { priority: Priority::VeryLow, has_body: true },
            in_flight: InFlight::default(),
            split: None,
            refused: None,
            awaits_key: false,
            rerouted_at: None,
            reports: 0,
            is_on_stick: false,
            lowest: 0,
            cursor: Some(0),
        }
    }

    /// The priority at which the queue is scheduled, or `None` if it has no records.
    ///
    /// This is the priority of its most urgent parcel, since that parcel may not overtake those ahead of it.
    pub(super) fn priority(&self) -> Option<Priority> {
        Priority::ALL.into_iter().rfind(|priority| self.row.records[priority.level()] > 0)
    }

    pub(super) fn flow(&self) -> Flow {
        Flow { site: self.row.key.to.clone(), mailbox: self.row.mailbox.clone() }
    }

    /// Stores the queue's row, or deletes it if the queue has no records.
    pub(super) fn save(&self, store: &mut Store) {
        let key = Table::ForwardQueues.key().number(self.row.id.0);
        if self.priority().is_none() { store.delete(key) } else { store.put(key, &self.row) }
    }

    /// Moves the cursors back, so that the parcel in `slot` will be found and sent.
    pub(super) fn rewind(&mut self, slot: Slot) {
        if let Slot::At(number) = slot {
            self.lowest = self.lowest.min(number);
            self.cursor = Some(self.cursor.map_or(number, |cursor| cursor.min(number)));
        }
    }

    /// The lowest number that has a custody record.
    pub(super) fn lowest(&mut self, store: &Store) -> Result<Option<u64>> {
        let lowest = self.at_or_above(store, self.lowest)?.map(|(number, _)| number);
        self.lowest = lowest.unwrap_or(u64::MAX);
        Ok(lowest)
    }

    /// The first custody record from `number` upwards, and its number.
    pub(super) fn at_or_above(&self, store: &Store, number: u64) -> Result<Option<(u64, Custody)>> {
        match store.seek(&numbered(self.row.id), number)? {
            Some(custody @ Custody { slot: Slot::At(number), .. }) => Ok(Some((number, custody))),
            _ => Ok(None),
        }
    }

    /// The first custody record among these numbers, and its number.
    pub(super) fn first_in(&self, store: &Store, numbers: &Range<u64>) -> Result<Option<(u64, Custody)>> {
        Ok(self.at_or_above(store, numbers.start)?.filter(|&(number, _)| number < numbers.end))
    }

    /// The parcel to send next: the probe if it is ready, or else the lowest parcel that may go.
    pub(super) fn next(&mut self, store: &Store) -> Result<Option<Custody>> {
        if let Some(probe) = self.ready_probe(store)? {
            return Ok(Some(probe));
        }
        while let Some(cursor) = self.cursor.filter(|_| self.in_flight.has_space()) {
            match self.at_or_above(store, cursor)? {
                None => self.cursor = None,
                Some((number, _)) if self.in_flight.contains(Slot::At(number)) => {
                    self.cursor = number.checked_add(1);
                }
                Some((number, custody)) => {
                    self.cursor = Some(number);
                    return Ok(Some(custody).filter(|_| !self.is_blocked(number)));
                }
            }
        }
        Ok(None)
    }

    /// Whether the parcel with this number may be sent now, out of its turn.
    pub(super) fn may_send(&self, number: u64) -> bool {
        let is_in_flight = self.in_flight.contains(Slot::At(number));
        !is_in_flight && !self.is_blocked(number) && self.in_flight.has_space()
    }

    pub(super) fn is_refused(&self, number: u64) -> bool {
        self.refused.is_some_and(|(_, refused)| number >= refused)
    }

    fn is_blocked(&self, number: u64) -> bool {
        self.awaits_key || self.is_refused(number)
    }

    /// The queue's probe, if it may be sent.
    ///
    /// A probe waits until the parcels that it asks about have been taken. If they are blocked it overtakes them, and
    /// records the lowest that it passed. The next hop may be full of parcels that wait for a lost one, or the probe may be
    /// asking for the key that they wait for.
    fn ready_probe(&mut self, store: &Store) -> Result<Option<Custody>> {
        let Some(end) = self.row.probe_end.filter(|_| !self.in_flight.contains(Slot::Probe)) else {
            return Ok(None);
        };
        let ahead = self.lowest(store)?.filter(|&lowest| lowest < end);
        if ahead.is_some_and(|lowest| !self.is_blocked(lowest)) {
            return Ok(None);
        }
        let mut probe: Custody = store.require(&Transfer { queue: self.row.id, slot: Slot::Probe }.key())?;
        probe.hop_header.overtook = probe.hop_header.overtook.into_iter().chain(ahead).min();
        Ok(Some(probe))
    }
}
