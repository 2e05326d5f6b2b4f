//! Tickets whose parcels go by hand. No next hop ever takes them, so it is a receipt that ends them.

use std::ops::Range;

use bytes::Bytes;
use waypost_routing::{Constraints, SiteName};

use super::track::Ticket;
use super::{Relay, Slot, TrackNo, Transfer};
use crate::core::context::Context;
use crate::core::parcel::{Journey, Label, LaneId, Receipt};
use crate::core::stick::Item;
use crate::core::store::Result;

impl Relay {
    /// The next ticket after `after`, with its parcel if that `goes`. The site's own messages are left to the outbox.
    pub(crate) fn copy(
        &mut self,
        cx: &mut Context,
        after: Option<Transfer>,
        goes: impl Fn(&mut Context, &SiteName, &Constraints) -> bool,
    ) -> Result<Option<(Option<Item>, Transfer)>> {
        let (lowest, from) = match after {
            None => (TrackNo(0), Some(0)),
            Some(Transfer { track, slot: Slot::Probe }) => (TrackNo(track.0.saturating_add(1)), Some(0)),
            Some(Transfer { track, slot: Slot::At(number) }) => (track, number.checked_add(1)),
        };
        let Some((&number, track)) = self.tracks.range_mut(lowest..).next() else { return Ok(None) };
        let (id, last) = (&track.row.id, Transfer { track: number, slot: Slot::Probe });
        if !goes(cx, &id.to, &id.constraints) {
            return Ok(Some((None, last)));
        }
        track.is_on_stick = true;
        let from = if number == lowest { from } else { Some(0) };
        let ticket = match from.map(|from| track.at_or_above(&cx.store, from)).transpose()?.flatten() {
            Some((_, ticket)) if id.from != cx.site || ticket.cargo.is_none() => Some(ticket),
            _ => cx.store.get::<Ticket>(&last.key())?,
        };
        let Some(Ticket { slot, label, journey, life, cargo, .. }) = ticket else {
            return Ok(Some((None, last)));
        };
        let body = cargo.map_or(Ok(Bytes::new()), |cargo| cx.bodies.bytes(&cx.store, cargo.body))?;
        let item = Item::Parcel(label, Journey { age: cx.now.since(life.born), ..journey }, body);
        Ok(Some((Some(item), Transfer { track: number, slot })))
    }

    /// Notes that the numbers below `end`, of one of this site's lanes, may be at other sites.
    pub(crate) fn mark_departed(&mut self, cx: &Context, lane: LaneId, end: u64) {
        if lane.epoch == cx.epoch {
            let departed = self.departed.entry(lane).or_default();
            *departed = end.max(*departed);
        }
    }

    /// Ends the tickets for what a receipt, with this label, says has arrived. The lane's probe ends too, so that
    /// the next stick carries a fresh one.
    pub(crate) fn settle(&mut self, cx: &mut Context, label: &Label, receipt: &Receipt) -> Result<()> {
        for track in self.tracks_of(label.lane, &label.to) {
            if self.tracks[&track].row.id.to == label.from {
                receipt.held.iter().try_for_each(|held| self.end_held(cx, track, held.clone()))?;
                self.end_below(cx, track, receipt.next)?;
            }
        }
        Ok(())
    }

    /// A large message enters only when it is whole, so its first parts must make room for the rest before that.
    /// Recalls and tombstones stay: they are news to a site that holds their numbers.
    fn end_held(&mut self, cx: &mut Context, track: TrackNo, mut held: Range<u64>) -> Result<()> {
        while let Some((number, ticket)) = self.tracks[&track].at_or_above(&cx.store, held.start)?
            && number < held.end
        {
            if ticket.cargo.is_some() {
                self.end(cx, Transfer { track, slot: Slot::At(number) })?;
            }
            held.start = number + 1;
        }
        Ok(())
    }
}
