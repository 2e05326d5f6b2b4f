//! The tickets that a site holds: for its own parcels and for those that it carries, alike.

mod admitting;
mod cargo;
mod copying;
mod dispatch;
mod fleeting;
mod outlook;
mod passing;
mod releasing;
mod salvage;
mod splitting;
mod steering;
mod track;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use waypost_mcl::{Priority, wire};
use waypost_routing::{Constraints, SiteName};

use super::context::Context;
use super::deadlines::Deadlines;
use super::editions::Holder;
use super::inquiry::{Found, Subject};
use super::io::LinkId;
use super::links::SplitId;
use super::parcel::{Journey, Kind, Label, LaneId, Life, Parcel, Recall, Signed};
use super::room;
use super::scheduler::Turns;
use super::status::Backlog;
use super::store::{Result, Table};
use passing::Passing;
pub(crate) use passing::Sender;
use releasing::Releasing;
pub(crate) use salvage::{salvage, salvaged_policy};
pub(crate) use track::{Cargo, Slot, TrackId, TrackNo, Transfer};
use track::{Ticket, Track, TrackRow};

/// What takes turns on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Contender {
    Track(TrackNo),
    Fleeting(Priority),
    Split(SplitId),
}

#[derive(Default)]
pub(crate) struct Relay {
    tracks: BTreeMap<TrackNo, Track>,
    numbers: BTreeMap<TrackId, TrackNo>,
    last_number: TrackNo,
    /// The tickets for probes and receipts, by the site that they count against.
    errands: BTreeMap<SiteName, BTreeSet<Transfer>>,
    /// For each link, the tracks that may have something for it.
    lines: BTreeMap<LinkId, Turns<Contender>>,
    /// The tracks with no link whose tickets have changed.
    unplaced: BTreeSet<TrackNo>,
    fleeting: BTreeMap<(SiteName, Priority), VecDeque<fleeting::Bundle>>,
    /// For each of this epoch's own lanes, the number from which no parcel has been put on a link.
    departed: BTreeMap<LaneId, u64>,
    /// Whether a next hop has taken one of this site's parcels, since this was last reset.
    pub(crate) progressed: bool,
    /// The tickets for parts of its own large bodies that have ended, since this was last emptied.
    pub(crate) ended_parts: Vec<(LaneId, u64)>,
    parked: Deadlines<TrackNo>,
    passing: Passing,
    releasing: Releasing,
    crossings: BTreeMap<SplitId, splitting::Crossing>,
    /// Those whose last piece waits for a commit.
    uncommitted: Vec<SplitId>,
}

impl Relay {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut relay = Self::default();
        for row in cx.store.all::<TrackRow>(Table::Tracks)? {
            let mut track = Track::new(row);
            relay.recount(cx, &mut track)?;
            cx.charge(&track.flow(), track.row.cost);
            relay.last_number = track.row.number;
            relay.numbers.insert(track.row.id.clone(), track.row.number);
            relay.unplaced.insert(track.row.number);
            relay.tracks.insert(track.row.number, track);
        }
        Ok(relay)
    }

    /// The messages on all its tickets.
    pub(crate) fn messages(&self) -> u64 {
        self.tracks.values().map(|track| track.row.messages).sum()
    }

    /// What it carries for sites other than `site`.
    pub(crate) fn backlogs<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = Backlog<'a>> {
        let carried = self.tracks.values().map(|track| &track.row).filter(move |row| row.id.from != *site);
        carried.map(|row| Backlog {
            to: &row.id.to,
            messages: row.messages,
            oldest: row.oldest,
            last_progress: row.last_progress,
        })
    }

    /// The number from which no other site can have a parcel of one of this site's lanes. After a restart, any may.
    pub(crate) fn departed(&self, cx: &Context, lane: LaneId) -> u64 {
        if lane.epoch == cx.epoch { self.departed.get(&lane).copied().unwrap_or(0) } else { u64::MAX }
    }

    pub(crate) fn forget_departed(&mut self, lane: LaneId) {
        self.departed.remove(&lane);
    }

    /// The ticket that it has for a message, whatever is left of its route policy.
    pub(crate) fn find(
        &self,
        cx: &Context,
        from: &SiteName,
        to: &SiteName,
        about: Subject,
    ) -> Result<Option<Found>> {
        let lowest = TrackId {
            lane: about.lane,
            from: from.clone(),
            to: to.clone(),
            constraints: Constraints::default(),
            recalls: false,
        };
        let of_lane =
            self.numbers.range(lowest..).take_while(|(id, _)| id.lane == about.lane && id.from == *from);
        for (_, &track) in of_lane.filter(|(id, _)| !id.recalls) {
            let lowest = self.tracks[&track].at_or_above(&cx.store, about.first)?;
            if let Some((number, ticket)) = lowest.filter(|&(number, _)| number < about.end) {
                let refused = self.tracks[&track].is_refused(number);
                return Ok(Some(Found::Ticket { held: cx.now.since(ticket.since), refused }));
            }
        }
        Ok(None)
    }

    /// The destination of each track, and whether a route policy may be what keeps its tickets here.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = (&SiteName, bool)> {
        self.tracks.values().map(|Track { row, link, .. }| {
            let Constraints { via, avoid, max_hops, .. } = &row.id.constraints;
            (&row.id.to, link.is_none() && (!via.is_empty() || !avoid.is_empty() || max_hops.is_some()))
        })
    }

    /// Whether it has a receipt or a recall of its own for a site on its map, which it has not put on a stick either.
    pub(crate) fn owes_word(&self, cx: &Context) -> Result<bool> {
        let own = self.tracks.values().filter(|track| track.row.id.from == cx.site && !track.is_on_stick);
        for track in own.filter(|track| cx.router.knows(&track.row.id.to)) {
            let first = track.at_or_above(&cx.store, 0)?;
            match first
                .and_then(|(_, ticket)| wire::decode_known::<Label>(&ticket.label.data).ok())
                .map(|it| it.kind)
            {
                Some(Kind::Recall(_)) => return Ok(true),
                Some(Kind::Receipt(receipt)) if receipt.remarks.stranded.is_none() => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
    }

    pub(crate) fn holds(&self, cx: &Context, id: &TrackId, slot: Slot) -> Result<bool> {
        let Some(&track) = self.numbers.get(id) else { return Ok(false) };
        Ok(cx.store.get_bytes(&Transfer { track, slot }.key())?.is_some())
    }

    /// The lowest of these numbers that has a ticket.
    pub(crate) fn lowest_of(&self, cx: &Context, id: &TrackId, numbers: &Range<u64>) -> Result<Option<u64>> {
        let Some(track) = self.numbers.get(id) else { return Ok(None) };
        let lowest = self.tracks[track].at_or_above(&cx.store, numbers.start)?;
        Ok(lowest.map(|(number, _)| number).filter(|number| numbers.contains(number)))
    }

    pub(crate) fn carry(&mut self, cx: &mut Context, parcel: Parcel) -> Result<()> {
        let Parcel { label, signed, journey, body, shared, .. } = &parcel;
        if matches!(&label.kind, Kind::Probe(probe) if probe.abandoned) {
            self.tracks_of(label.lane, &label.from)
                .into_iter()
                .try_for_each(|it| self.end_below(cx, it, u64::MAX))?;
        }
        if let Kind::Recall(Recall { whole: Some(numbers), .. }) = &label.kind {
            self.release_cancelled(cx, label, numbers)?;
        }
        self.add(cx, label, signed.clone(), journey.clone(), |cx| {
            let (Kind::Messages(run), false) = (&label.kind, journey.tombstone) else { return Ok(None) };
            let (cost, shared) = (room::cost(body.len()), shared.map(|_| body.len()));
            Ok(Some(Cargo {
                body: parcel.store_body(cx)?,
                messages: if run.part().is_some() { 0 } else { run.count },
                cost,
                shared,
                edition: run.edition,
            }))
        })
    }

    /// Those of a lane of the site `from`.
    fn tracks_of(&self, lane: LaneId, from: &SiteName) -> Vec<TrackNo> {
        let (to, constraints) = (from.clone(), Constraints::default());
        let among = TrackId { lane, from: from.clone(), to, constraints, recalls: false };
        let is_of_lane = |(id, _): &(&TrackId, _)| id.lane == lane && id.from == *from;
        let below = self.numbers.range(..&among).rev().take_while(is_of_lane);
        below.chain(self.numbers.range(&among..).take_while(is_of_lane)).map(|(_, &track)| track).collect()
    }

    /// Drops a track's tickets below `end`, and its probe.
    fn end_below(&mut self, cx: &mut Context, track: TrackNo, end: u64) -> Result<()> {
        self.end(cx, Transfer { track, slot: Slot::Probe })?;
        self.release(cx, track, 0..end)
    }

    /// Signs and sends a probe, a recall or a receipt of this site.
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
        // Word that a lane is abandoned goes no further than its parcels can have got, nor round a loop for ever.
        if matches!(&label.kind, Kind::Probe(probe) if probe.abandoned)
            && (journey.hops / 2 >= cx.settings.limits.rushed_hops
                || cx.router.way(cx.now, &label.to, &journey.constraints).is_none())
        {
            return Ok(());
        }
        let (id, slot) = (TrackId::of(label, &journey), Slot::of(&label.kind));
        let is_errand = matches!(label.kind, Kind::Probe(_) | Kind::Receipt(_));
        if is_errand {
            self.make_way(cx, &id, slot)?;
        }
        let transfer = Transfer { track: self.open_track(cx, id, label), slot };
        // A receipt that names the slot of other tickets must not take their place.
        let may_replace = is_errand && self.is_errand(cx, transfer);
        let track = self.tracks.get_mut(&transfer.track).expect("the track was just opened");
        let has_left = track.in_flight.get_mut(&transfer.slot).map(|renewed| *renewed = true).is_some();
        let serial = if let Kind::Receipt(receipt) = &label.kind { receipt.serial } else { 0 };
        let held = cx.store.get::<Ticket>(&transfer.key())?;
        let replaced = held.as_ref().map(|held| held.priority);
        // A probe that waits keeps its place, or under a steady flow none would ever leave. One that has
        // left is as good as gone, and must not swallow the next.
        let stays = |held: &Ticket| {
            if held.slot == Slot::Probe { !has_left } else { !may_replace || held.serial >= serial }
        };
        if let Some(held) = held.filter(stays) {
            // A parcel that comes back keeps its count of hops, or a loop through here would never be seen.
            if has_left && journey.hops > held.journey.hops {
                let journey = Journey { tombstone: held.journey.tombstone, ..journey };
                cx.store.put(transfer.key(), &Ticket { journey, since: cx.now, ..held });
            }
            return Ok(());
        }
        let cargo = load(cx)?;
        if let Kind::Probe(probe) = &label.kind {
            track.row.probe_end = Some(probe.end);
        }
        // Receipts free room, and there is at most one for each lane.
        let priority =
            if matches!(label.kind, Kind::Receipt(_)) { Priority::VeryHigh } else { label.priority };
        let life = Life::of(label, &journey, cx.now);
        if let Some(replaced) = replaced {
            track.row.tickets[replaced.level()] -= 1;
        }
        track.row.tickets[priority.level()] += 1;
        track.row.oldest = track.row.oldest.min(life.born);
        track.rewind(transfer.slot);
        track.is_on_stick = false;
        let ticket = Ticket {
            slot: transfer.slot,
            label: signed,
            journey,
            since: cx.now,
            life,
            priority,
            cargo,
            serial,
        };
        let superseded = cargo::load(cx, track, transfer, &ticket)?;
        track.save(&mut cx.store);
        cx.store.put(transfer.key(), &ticket);
        if replaced.is_none() {
            self.count(cx, transfer, is_errand);
        }
        self.line_up(transfer.track);
        for holder in superseded {
            if let Holder::Ticket(older) = holder {
                self.bury(cx, older)?;
            }
        }
        Ok(())
    }

    fn open_track(&mut self, cx: &mut Context, id: TrackId, label: &Label) -> TrackNo {
        if let Some(&number) = self.numbers.get(&id) {
            return number;
        }
        // A leaf's map is only as fresh as it asks for, which matters when it has hubs to choose from.
        if !cx.router.knows(&id.to) || cx.router.neighbours().nth(1).is_some() {
            cx.router.refresh(Some(&id.to));
        }
        self.last_number.0 += 1;
        let track = Track::new(TrackRow {
            number: self.last_number,
            id: id.clone(),
            mailbox: label.mailbox.clone(),
            tickets: Default::default(),
            oldest: cx.now,
            last_progress: cx.now,
            messages: 0,
            cost: 0,
            probe_end: None,
        });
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

    /// Drops the tickets for one of this site's own parcels. One that has come back may be on a track of its own, since
    /// it has passed some of the sites that its route policy names.
    pub(crate) fn withdraw_own(&mut self, cx: &mut Context, lane: LaneId, first: u64) -> Result<()> {
        for track in self.tracks_of(lane, &cx.site) {
            if !self.tracks[&track].row.id.recalls {
                self.end(cx, Transfer { track, slot: Slot::At(first) })?;
                self.review(track);
            }
        }
        Ok(())
    }

    fn end(&mut self, cx: &mut Context, transfer: Transfer) -> Result<()> {
        let Some(mut ticket) = cx.store.get::<Ticket>(&transfer.key())? else { return Ok(()) };
        let track = self.tracks.get_mut(&transfer.track).expect("a track outlives its tickets");
        let is_part = ticket.cargo.is_some_and(|cargo| cargo.messages == 0);
        cargo::unload(cx, track, transfer, &mut ticket)?;
        cx.store.delete(transfer.key());
        if let Slot::At(number) = transfer.slot {
            self.ended_parts
                .extend((is_part && track.row.id.from == cx.site).then_some((track.row.id.lane, number)));
            // Even with no body it stood below the next number, which may now use the reserve.
            cx.room.freed = true;
            track.row.last_progress = cx.now;
            track.row.oldest =
                track.at_or_above(&cx.store, number)?.map_or(cx.now, |(_, next)| next.life.born);
        }
        if transfer.slot == Slot::Probe {
            track.row.probe_end = None;
        }
        track.row.tickets[ticket.priority.level()] -= 1;
        track.save(&mut cx.store);
        self.uncount(cx, transfer);
        Ok(())
    }

    /// After a change to a track: forgets it if it is done with, and otherwise gives it a turn.
    fn review(&mut self, number: TrackNo) {
        let Some(track) = self.tracks.get(&number) else { return };
        if track.priority().is_some() || !track.in_flight.is_empty() {
            return self.line_up(number);
        }
        self.leave_line(number);
        self.parked.clear(&number);
        self.releasing.reports.clear(&number);
        if let Some(track) = self.tracks.remove(&number) {
            self.numbers.remove(&track.row.id);
        }
    }
}
