//! Sending the parts of large bodies.
//!
//! The origin keeps one parcel, that of the letter, whose numbers run on over the parts. It keeps that, and so the
//! whole body, until a receipt covers them all. Tickets for the parts are made as earlier ones are taken, so a body
//! of any size is accepted at once. Sending a part again is no more than feeding it again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;

use super::{Kept, Lane, Outbox};
use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::large::{self, Part};
use crate::core::parcel::{Kind, Label, LaneId, Messages, Standing};
use crate::core::relay::{Cargo, Relay, Slot};
use crate::core::salvage::Salvage;
use crate::core::store::{Key, Result, Table};

/// A lane, and the number of a large message's letter.
type Name = (LaneId, u64);

fn key((lane, first): Name) -> Key {
    Table::Feeds.key().lane(lane).number(first)
}

/// The row of a large message says which of its numbers have still to be given tickets.
type Row = (Name, BodyId, RangeSet<u64>);

/// The messages that may have room for more tickets, by their body: lanes that share one are fed together, so that
/// each part crosses a link once.
#[derive(Default)]
pub(super) struct Feeds(BTreeMap<BodyId, BTreeSet<Name>>);

impl Feeds {
    pub(super) fn recover(cx: &Context) -> Result<Self> {
        let mut feeds = Self::default();
        cx.store.all::<Row>(Table::Feeds)?.into_iter().for_each(|(name, blob, _)| feeds.stir(name, blob));
        Ok(feeds)
    }

    fn stir(&mut self, name: Name, blob: BodyId) {
        self.0.entry(blob).or_default().insert(name);
    }

    pub(super) fn are_due(&self) -> bool {
        !self.0.is_empty()
    }

    /// Has those of `numbers` sent that are parts of a kept parcel.
    pub(super) fn add(
        &mut self,
        cx: &mut Context,
        lane: &Lane,
        kept: &Kept,
        numbers: Range<u64>,
    ) -> Result<()> {
        let (name, numbers) =
            ((lane.id, kept.first), numbers.start.max(kept.first + 1)..numbers.end.min(kept.end()));
        if let Some(blob) = kept.blob.filter(|_| !numbers.is_empty() && !lane.heading.is_unbound()) {
            let mut rest = unfed(cx, name)?;
            rest.insert(numbers);
            cx.store.put(key(name), &(name, blob, rest));
            self.stir(name, blob);
        }
        Ok(())
    }
}

/// Goes on with a parcel of a damaged store. Without its row, a probe finds which parts are missing.
pub(super) fn salvage(salvage: &mut Salvage<'_>, name: Name) {
    if let Some(row) = salvage.old.get::<Row>(&key(name)) {
        salvage.cx.store.put(key(name), &row);
    }
}

fn unfed(cx: &Context, name: Name) -> Result<RangeSet<u64>> {
    Ok(cx.store.get::<Row>(&key(name))?.map(|(.., rest)| rest).unwrap_or_default())
}

impl Lane {
    /// The numbers that a probe may ask about: those below the first part that has not had its ticket.
    pub(super) fn horizon(&self, cx: &Context) -> Result<u64> {
        let feeds = Table::Feeds.key().lane(self.id);
        let first = cx.store.first::<Row>(&feeds, feeds.clone())?;
        Ok(first.and_then(|(_, (.., rest))| rest.first().map(|rest| rest.start)).unwrap_or(self.end))
    }

    /// How many numbers of a kept parcel, from the lowest that no next hop has taken to its end, are still here.
    pub(super) fn untaken(&self, cx: &Context, relay: &Relay, kept: &Kept) -> Result<u64> {
        let ticketed = relay.lowest_of(cx, &self.track(&cx.site), &(kept.first..kept.end()))?;
        let unfed = if kept.blob.is_some() {
            unfed(cx, (self.id, kept.first))?.first().map(|it| it.start)
        } else {
            None
        };
        let lowest =
            ticketed.into_iter().chain(unfed).chain(self.heading.is_unbound().then_some(kept.first)).min();
        Ok(lowest.map_or(0, |lowest| kept.end() - lowest))
    }

    /// Sends no more of a parcel's parts.
    pub(super) fn stop_feeding(&self, cx: &mut Context, relay: &mut Relay, kept: &Kept) -> Result<()> {
        if kept.span.is_some() {
            cx.store.delete(key((self.id, kept.first)));
            let (track, mut parts) = (self.track(&cx.site), kept.first + 1..kept.end());
            while let Some(number) = relay.lowest_of(cx, &track, &parts)? {
                relay.withdraw(cx, &track, Slot::At(number))?;
                parts.start = number + 1;
            }
        }
        Ok(())
    }
}

impl Outbox {
    /// Gives parts their tickets, as far as the next commit has room.
    pub(super) fn feed(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        for (lane, number) in std::mem::take(&mut relay.ended_parts) {
            // A site that was restored may have carried parts that it does not remember making.
            let Some(lane) = self.lanes.get(&lane).filter(|lane| (lane.floor..lane.end).contains(&number))
            else {
                continue;
            };
            let kept = lane.kept(&cx.store, number)?;
            kept.blob.into_iter().for_each(|blob| self.feeds.stir((lane.id, kept.first), blob));
        }
        while !cx.should_pause()
            && let Some((_, names)) = self.feeds.0.pop_first()
        {
            names.into_iter().try_for_each(|name| self.feed_one(cx, relay, name))?;
        }
        Ok(())
    }

    fn feed_one(&mut self, cx: &mut Context, relay: &mut Relay, name: Name) -> Result<()> {
        let Some((_, blob, mut rest)) = cx.store.get::<Row>(&key(name))? else { return Ok(()) };
        let (lane, standing) = (&self.lanes[&name.0], self.standing(name.0));
        let kept = lane.kept(&cx.store, name.1)?;
        let lowest = relay.lowest_of(cx, &lane.track(&cx.site), &(kept.first + 1..kept.end()))?;
        let start = lowest.into_iter().chain(rest.first().map(|rest| rest.start)).min().unwrap_or(0);
        let window = start..start.saturating_add(cx.settings.limits.ticketed_parts);
        // Its letter's tombstone, or its age at the destination, says all there is to say.
        if kept.life().is_over(cx.now) {
            rest.clear();
        }
        for number in rest.iter().flat_map(Range::clone).take_while(|number| window.contains(number)) {
            lane.send_part(cx, relay, &kept, standing, (blob, number))?;
        }
        rest.remove(window);
        if rest.is_empty() {
            cx.store.delete(key(name))
        } else {
            cx.store.put(key(name), &(name, blob, rest))
        }
        Ok(())
    }
}

impl Lane {
    /// The part of a large body that has this number, and its label.
    pub(super) fn part(
        &self,
        cx: &Context,
        kept: &Kept,
        standing: Standing,
        (blob, number): (BodyId, u64),
    ) -> Result<(Label, Part)> {
        let part = large::part(&cx.store, blob, (number - kept.first - 1) as u32)?;
        let run =
            Messages { first: number, count: 1, hash: part.hash, ..kept.terms.run(standing, kept.span) };
        Ok((self.label(cx, kept.terms.priority, Kind::Messages(run)), part))
    }

    fn send_part(
        &self,
        cx: &mut Context,
        relay: &mut Relay,
        kept: &Kept,
        standing: Standing,
        which: (BodyId, u64),
    ) -> Result<()> {
        let (label, Part { body, size, .. }) = self.part(cx, kept, standing, which)?;
        relay.add(cx, &label, cx.sign(&label), self.journey(cx, kept), |cx| {
            cx.bodies.share(&mut cx.store, body)?;
            Ok(Some(Cargo {
                body,
                messages: 0,
                cost: 0,
                shared: kept.shared.map(|_| size),
                edition: kept.terms.edition,
            }))
        })
    }
}
