//! The tickets that a site holds: for its own parcels and for those that it carries, alike.

mod dispatch;
mod track;

use std::collections::BTreeMap;

use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::context::Context;
use super::deadlines::Deadlines;
use super::parcel::{Journey, Kind, Label, Parcel, Signed};
use super::room::{self, Flow};
use super::store::{Result, Table};
use super::turns::Turns;
pub(crate) use track::{Cargo, Slot, TrackId, TrackNo, Transfer};
use track::{Ticket, Track, TrackRow};

#[derive(Default)]
pub(crate) struct Relay {
    tracks: BTreeMap<TrackNo, Track>,
    numbers: BTreeMap<TrackId, TrackNo>,
    last_number: TrackNo,
    /// For each next hop, the tracks that may have something for it.
    lines: BTreeMap<SiteName, Turns<TrackNo>>,
    parked: Deadlines<TrackNo>,
}

impl Relay {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut relay = Self::default();
        for row in cx.store.all::<TrackRow>(Table::Tracks)? {
            let track = Track::new(row);
            cx.room.charge(&track.flow(), track.row.cost);
            relay.last_number = track.row.number;
            relay.numbers.insert(track.row.id.clone(), track.row.number);
            relay.tracks.insert(track.row.number, track);
        }
        Ok(relay)
    }

    /// The messages held from the origins that `counts`.
    pub(crate) fn messages(&self, counts: impl Fn(&SiteName) -> bool) -> u64 {
        self.tracks.values().filter(|track| counts(&track.row.id.from)).map(|track| track.row.messages).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    pub(crate) fn holds(&self, cx: &Context, id: &TrackId, slot: Slot) -> Result<bool> {
        let Some(&track) = self.numbers.get(id) else { return Ok(false) };
        Ok(cx.store.get_bytes(&Transfer { track, slot }.key())?.is_some())
    }

    /// Whether there is room to carry the messages that start at `first`.
    ///
    /// A number below all that are held of its lane may use the reserve. The parcels that fill the room,
    /// here or further on, may be waiting for just that one.
    pub(crate) fn admits(
        &mut self,
        cx: &Context,
        label: &Label,
        journey: &Journey,
        first: u64,
    ) -> Result<bool> {
        if cx.admits(&Flow { site: label.to.clone(), mailbox: label.mailbox.clone() }, label.priority) {
            return Ok(true);
        }
        let id = TrackId::of(label, journey);
        let lowest = match self.numbers.get(&id).and_then(|number| self.tracks.get_mut(number)) {
            Some(track) => track.lowest(&cx.store)?,
            None => None,
        };
        Ok((cx.room.has_reserve() && lowest.is_none_or(|lowest| first < lowest))
            || self.holds(cx, &id, Slot::At(first))?)
    }

    /// Takes on a parcel from a neighbour.
    pub(crate) fn carry(&mut self, cx: &mut Context, parcel: Parcel) -> Result<()> {
        let Parcel { label, signed, journey, body } = parcel;
        self.add(cx, &label, signed, journey, |cx| {
            let Kind::Messages(run) = &label.kind else { return Ok(None) };
            let cost = room::cost(body.len());
            Ok(Some(Cargo { body: cx.bodies.add(&mut cx.store, &body), messages: run.count, cost }))
        })
    }

    /// Signs and sends a probe or a receipt of this site.
    pub(crate) fn send_control(&mut self, cx: &mut Context, label: &Label, journey: Journey) -> Result<()> {
        let signed = cx.sign(label);
        self.add(cx, label, signed, journey, |_| Ok(None))
    }

    /// Makes the ticket for a parcel, unless there is one as good. Only then is `load` asked for its cargo.
    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        label: &Label,
        signed: Signed,
        journey: Journey,
        load: impl FnOnce(&mut Context) -> Result<Option<Cargo>>,
    ) -> Result<()> {
        let transfer = Transfer { track: self.open_track(cx, label, &journey), slot: Slot::of(&label.kind) };
        let track = self.tracks.get_mut(&transfer.track).expect("the track was just opened");
        let has_left = track.in_flight.get_mut(&transfer.slot).map(|renewed| *renewed = true).is_some();
        let serial = if let Kind::Receipt(receipt) = &label.kind { receipt.serial } else { 0 };
        let held = cx.store.get::<Ticket>(&transfer.key())?;
        let is_new = held.is_none();
        // A probe that waits keeps its place, or under a steady flow none would ever leave. One that has
        // left is as good as gone, and must not swallow the next.
        let stays = |held: &Ticket| if held.slot == Slot::Probe { !has_left } else { held.serial >= serial };
        if let Some(held) = held.filter(stays) {
            // A parcel that comes back keeps its count of hops, or a loop through here would never be seen.
            if has_left && journey.hops > held.journey.hops {
                cx.store.put(transfer.key(), &Ticket { journey, since: cx.now, ..held });
            }
            return Ok(());
        }
        let cargo = load(cx)?;
        if let Some(cargo) = cargo {
            track.row.messages += u64::from(cargo.messages);
            track.row.cost += cargo.cost;
            cx.room.charge(&track.flow(), cargo.cost);
        }
        if let Kind::Probe(probe) = &label.kind {
            track.row.probe_end = Some(probe.end);
        }
        track.row.tickets += u64::from(is_new);
        track.rewind(transfer.slot);
        track.save(&mut cx.store);
        let ticket = Ticket { slot: transfer.slot, label: signed, journey, since: cx.now, cargo, serial };
        cx.store.put(transfer.key(), &ticket);
        self.line_up(transfer.track);
        Ok(())
    }

    fn open_track(&mut self, cx: &mut Context, label: &Label, journey: &Journey) -> TrackNo {
        let id = TrackId::of(label, journey);
        if let Some(&number) = self.numbers.get(&id) {
            return number;
        }
        // A leaf's map is only as fresh as it asks for, which matters when it has hubs to choose from.
        if !cx.router.knows(&id.to) || cx.router.neighbours().nth(1).is_some() {
            cx.router.refresh(Some(&id.to));
        }
        self.last_number.0 += 1;
        let mut track = Track::new(TrackRow {
            number: self.last_number,
            id: id.clone(),
            mailbox: label.mailbox.clone(),
            // Receipts free room, and there is at most one for each lane.
            priority: if matches!(label.kind, Kind::Receipt(_)) {
                Priority::VeryHigh
            } else {
                label.priority
            },
            tickets: 0,
            messages: 0,
            cost: 0,
            probe_end: None,
        });
        track.next_hop = dispatch::next_hop(cx, &id);
        self.numbers.insert(id, self.last_number);
        self.tracks.insert(self.last_number, track);
        self.last_number
    }

    /// Drops the ticket, if any, for a parcel that is known to have arrived.
    pub(crate) fn withdraw(&mut self, cx: &mut Context, id: &TrackId, slot: Slot) -> Result<()> {
        let Some(&track) = self.numbers.get(id) else { return Ok(()) };
        self.end(cx, Transfer { track, slot })?;
        self.review(track);
        Ok(())
    }

    fn end(&mut self, cx: &mut Context, transfer: Transfer) -> Result<()> {
        let Some(ticket) = cx.store.get::<Ticket>(&transfer.key())? else { return Ok(()) };
        let track = self.tracks.get_mut(&transfer.track).expect("a track outlives its tickets");
        if let Some(cargo) = ticket.cargo {
            track.row.messages -= u64::from(cargo.messages);
            track.row.cost -= cargo.cost;
            cx.room.refund(&track.flow(), cargo.cost);
            cx.room.freed = true;
            cx.bodies.release(&mut cx.store, cargo.body)?;
        }
        if transfer.slot == Slot::Probe {
            track.row.probe_end = None;
        }
        track.row.tickets -= 1;
        track.save(&mut cx.store);
        cx.store.delete(transfer.key());
        Ok(())
    }

    /// After a change to a track: forgets it if it is done with, and otherwise gives it a turn.
    fn review(&mut self, number: TrackNo) {
        let Some(track) = self.tracks.get(&number) else { return };
        if track.row.tickets > 0 || !track.in_flight.is_empty() {
            return self.line_up(number);
        }
        self.leave_line(number);
        self.parked.clear(&number);
        if let Some(track) = self.tracks.remove(&number) {
            self.numbers.remove(&track.row.id);
        }
    }
}
