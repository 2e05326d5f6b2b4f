//! A track: the tickets that a site holds for one lane, in one direction.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use waypost_mcl::Priority;
use waypost_routing::{Constraints, SiteName, Time};

use super::steering::Class;
use crate::core::bodies::BodyId;
use crate::core::editions::Edition;
use crate::core::io::LinkId;
use crate::core::links::SplitId;
use crate::core::parcel::{Journey, Kind, Label, LaneId, Life, Mailbox, Signed};
use crate::core::room::Flow;
use crate::core::scheduler::LEVELS;
use crate::core::store::{Key, Result, Store, Table};

/// Tells tracks apart. All the parcels of one track take the same way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TrackId {
    pub(crate) lane: LaneId,
    pub(crate) from: SiteName,
    pub(crate) to: SiteName,
    pub(crate) constraints: Constraints,
    /// Recalls have a track of their own, since they must overtake.
    pub(crate) recalls: bool,
}

impl TrackId {
    pub(crate) fn of(label: &Label, journey: &Journey) -> Self {
        let (from, to) = (label.from.clone(), label.to.clone());
        Self {
            lane: label.lane,
            from,
            to,
            constraints: journey.constraints.clone(),
            recalls: matches!(label.kind, Kind::Recall(_)),
        }
    }
}

/// A site's short name for one of its tracks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TrackNo(pub(super) u64);

/// A ticket's place on its track. A site has one ticket for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Slot {
    /// Messages, by their first number; or a receipt, by the epoch that made it.
    At(u64),
    Probe,
}

impl Slot {
    pub(crate) fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Messages(run) | Kind::Fleeting(run) => Self::At(run.first),
            Kind::Recall(recall) => Self::At(recall.number),
            Kind::Receipt(receipt) => Self::At(receipt.epoch.to_bits()),
            Kind::Probe(_) => Self::Probe,
        }
    }
}

/// Names a parcel on a link, in the sender's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub(crate) track: TrackNo,
    pub(crate) slot: Slot,
}

impl Transfer {
    pub(super) fn key(self) -> Key {
        match self.slot {
            Slot::At(number) => numbered(self.track).number(number),
            Slot::Probe => Table::Tickets.key().number(self.track.0).fixed(&[1]),
        }
    }
}

impl fmt::Display for TrackNo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot {
            Slot::At(number) => write!(f, "{}.{:x}", self.track, number % 0x10000),
            Slot::Probe => write!(f, "{}.probe", self.track),
        }
    }
}

fn numbered(track: TrackNo) -> Key {
    Table::Tickets.key().number(track.0).fixed(&[0])
}

/// A site's duty to move a parcel on.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) slot: Slot,
    pub(super) label: Signed,
    pub(super) journey: Journey,
    pub(super) since: Time,
    pub(super) life: Life,
    pub(super) priority: Priority,
    pub(super) cargo: Option<Cargo>,
    /// Of two receipts in one slot, the higher stays.
    pub(super) serial: u64,
}

/// The body that goes with a ticket for messages.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Cargo {
    pub(crate) body: BodyId,
    /// None, if it is a part of a large body.
    pub(crate) messages: u32,
    /// The room that the ticket answers for: none, if the outbox keeps the body anyway.
    pub(crate) cost: u64,
    /// The size of the body, if it is for other queues too.
    pub(crate) shared: Option<usize>,
    pub(crate) edition: Option<Edition>,
}

/// What is stored of a track, so that a restart need not read its tickets.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TrackRow {
    pub(super) number: TrackNo,
    pub(super) id: TrackId,
    pub(super) mailbox: Mailbox,
    /// How many tickets it has of each priority.
    pub(super) tickets: [u64; LEVELS],
    /// When its lowest parcel was born, and when one was last taken or it began.
    pub(super) oldest: Time,
    pub(super) last_progress: Time,
    pub(super) messages: u64,
    pub(super) cost: u64,
    /// If a probe waits here, the end of the numbers that it asks about.
    pub(super) probe_end: Option<u64>,
}

pub(super) struct Track {
    pub(super) row: TrackRow,
    /// How many of its tickets are for messages, tombstones and recalls.
    pub(super) parcels: u64,
    pub(super) next_hop: Option<SiteName>,
    /// The link there, if one is up that allows its next parcel.
    pub(super) link: Option<LinkId>,
    /// That of the parcel for which those two were chosen.
    pub(super) class: Class,
    /// The parcels on a link. `true` marks one that has arrived again since it left: its ticket is then a
    /// new duty, which "taken" does not end. Without this, two sites in a brief loop would both let go.
    pub(super) in_flight: BTreeMap<Slot, bool>,
    /// The last frame in pieces that had one of its parcels. The next waits for it.
    pub(super) split: Option<SplitId>,
    /// The lowest number that the next hop has no room for.
    pub(super) refused: Option<(LinkId, u64)>,
    /// How many parcels may be in flight. After a refusal it starts again from one, so that a trickle of
    /// room does not draw a flood of parcels.
    pub(super) window: usize,
    /// Tickets from before this moment are not parked: the map has changed since they came.
    pub(super) pardoned: Option<Time>,
    /// How often its origin has been told that it has no link, since it last had one or an answer.
    pub(super) reports: u32,
    /// Whether all its tickets have been copied to a stick. Nothing tells whether that has arrived.
    pub(super) is_on_stick: bool,
    /// No ticket is below this number.
    lowest: u64,
    /// Every ticket below this number is in flight. With `None`, all are.
    cursor: Option<u64>,
}

impl Track {
    pub(super) fn new(row: TrackRow) -> Self {
        Self {
            row,
            parcels: 0,
            next_hop: None,
            link: None,
            class: Class { priority: Priority::VeryLow, has_body: true },
            in_flight: BTreeMap::new(),
            split: None,
            refused: None,
            window: usize::MAX,
            pardoned: None,
            reports: 0,
            is_on_stick: false,
            lowest: 0,
            cursor: Some(0),
        }
    }

    /// That of its most urgent ticket, which lifts those that it may not overtake. With `None`, it has none.
    pub(super) fn priority(&self) -> Option<Priority> {
        Priority::ALL.into_iter().rfind(|priority| self.row.tickets[priority.level()] > 0)
    }

    pub(super) fn flow(&self) -> Flow {
        Flow { site: self.row.id.to.clone(), mailbox: self.row.mailbox.clone() }
    }

    pub(super) fn save(&self, store: &mut Store) {
        let key = Table::Tracks.key().number(self.row.number.0);
        if self.priority().is_none() { store.delete(key) } else { store.put(key, &self.row) }
    }

    /// Notes that the ticket in `slot` is to be sent.
    pub(super) fn rewind(&mut self, slot: Slot) {
        if let Slot::At(number) = slot {
            self.lowest = self.lowest.min(number);
            self.cursor = Some(self.cursor.map_or(number, |cursor| cursor.min(number)));
        }
    }

    /// The lowest number that has a ticket.
    pub(super) fn lowest(&mut self, store: &Store) -> Result<Option<u64>> {
        let lowest = self.at_or_above(store, self.lowest)?.map(|(number, _)| number);
        self.lowest = lowest.unwrap_or(u64::MAX);
        Ok(lowest)
    }

    pub(super) fn at_or_above(&self, store: &Store, number: u64) -> Result<Option<(u64, Ticket)>> {
        let prefix = numbered(self.row.number);
        Ok(store.first::<Ticket>(&prefix, prefix.clone().number(number))?.and_then(
            |(_, ticket)| match ticket.slot {
                Slot::At(number) => Some((number, ticket)),
                Slot::Probe => None,
            },
        ))
    }

    /// The ticket to send next: the probe if its time has come, or else the lowest that may go.
    pub(super) fn next(&mut self, store: &Store) -> Result<Option<Ticket>> {
        if let Some(probe) = self.probe(store)? {
            return Ok(Some(probe));
        }
        while let Some(cursor) = self.cursor.filter(|_| self.in_flight.len() < self.window) {
            match self.at_or_above(store, cursor)? {
                None => self.cursor = None,
                Some((number, _)) if self.in_flight.contains_key(&Slot::At(number)) => {
                    self.cursor = number.checked_add(1);
                }
                Some((number, ticket)) => {
                    self.cursor = Some(number);
                    return Ok(Some(ticket).filter(|_| !self.is_refused(number)));
                }
            }
        }
        Ok(None)
    }

    /// Whether the parcel with this number may go now, out of its turn.
    pub(super) fn may_send(&self, number: u64) -> bool {
        !self.in_flight.contains_key(&Slot::At(number))
            && !self.is_refused(number)
            && self.in_flight.len() < self.window
    }

    pub(super) fn is_refused(&self, number: u64) -> bool {
        self.refused.is_some_and(|(_, refused)| number >= refused)
    }

    /// A probe waits until the parcels that it asks about have been taken. If they are refused it goes
    /// ahead, and says from which number: the room may be full of parcels that wait for a lost one.
    fn probe(&mut self, store: &Store) -> Result<Option<Ticket>> {
        let Some(end) = self.row.probe_end.filter(|_| !self.in_flight.contains_key(&Slot::Probe)) else {
            return Ok(None);
        };
        let ahead = self.lowest(store)?.filter(|&lowest| lowest < end);
        if ahead.is_some_and(|lowest| !self.is_refused(lowest)) {
            return Ok(None);
        }
        let mut probe: Ticket =
            store.require(&Transfer { track: self.row.number, slot: Slot::Probe }.key())?;
        probe.journey.overtook = probe.journey.overtook.into_iter().chain(ahead).min();
        Ok(Some(probe))
    }
}
