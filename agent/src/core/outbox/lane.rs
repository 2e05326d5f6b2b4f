//! One of this site's lanes, and the parcels that it keeps.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, Failure, Priority, wire};
use waypost_routing::{Constraints, SiteName, Time};

use super::settled::{self, History};
use crate::core::alarms::{Alarm, When};
use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::editions::Holder;
use crate::core::parcel::{
    Journey, Kind, Label, LaneId, Life, Mailbox, Messages, Predecessor, Signed, Span, Standing,
};
use crate::core::post::Terms;
use crate::core::relay::{Cargo, Relay, TrackId};
use crate::core::room::{self, Flow};
use crate::core::shares::Held;
use crate::core::sharing;
use crate::core::store::{Key, Result, Store, Table, damaged};

/// Where messages go and how. Those with one heading keep their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Heading {
    pub(crate) site: SiteName,
    pub(crate) mailbox: Mailbox,
    pub(crate) priority: Priority,
    pub(crate) constraints: Constraints,
    /// Whether they are for any site that offers the queue. Until one is chosen, `site` is [`SiteName::ANY`].
    pub(crate) anywhere: bool,
    /// Whether they are outcomes with large bodies. Outcomes are polled by id and have no order, so small ones need not
    /// wait for these. Format 1 gave large messages for a queue such a lane too.
    pub(crate) large: bool,
}

impl Heading {
    pub(crate) fn new(
        site: SiteName,
        mailbox: Mailbox,
        priority: Priority,
        constraints: Constraints,
    ) -> Self {
        Self { site, mailbox, priority, constraints, anywhere: false, large: false }
    }

    /// Whether its messages wait for a site to be chosen. They have no tickets, and so cannot leave.
    pub(crate) fn is_unbound(&self) -> bool {
        self.site == SiteName::ANY
    }

    pub(crate) fn address(&self) -> Address {
        Address::new(self.mailbox.queue(), Some(self.site.clone()))
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow { site: self.site.clone(), mailbox: self.mailbox.clone() }
    }

    pub(crate) fn label(&self, from: &SiteName, lane: LaneId, priority: Priority, kind: Kind) -> Label {
        let (to, mailbox) = (self.site.clone(), self.mailbox.clone());
        Label { from: from.clone(), to, lane, mailbox, priority, kind, given_up: 0..0 }
    }

    pub(crate) fn journey(&self) -> Journey {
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
    /// From the floor up: the numbers that the destination has made void, those that hold no message (parts, and what
    /// ended here before it left), and those that were cancelled after.
    pub(super) void: RangeMap<u64, Failure>,
    pub(super) blanks: RangeSet<u64>,
    pub(super) recalled: RangeSet<u64>,
    /// When its lowest parcel was born, and when `confirmed` last rose, not counting the receipt's waits.
    pub(super) oldest: Time,
    pub(super) last_progress: Time,
    /// The number of the last probe. It is stored, for the answer may come many restarts later.
    pub(super) probes: u64,
    /// The last probe before parcels were sent again. Only a later one can tell that they are lost too.
    pub(super) resent_after: u64,
    #[serde(deserialize_with = "wire::or_default")]
    pub(super) history: History,
    /// The number of the last message that was added in this epoch. A withdrawal does not count as one.
    #[serde(skip)]
    pub(super) last_message: u64,
    /// The probes since the lane last made progress, or its way changed.
    #[serde(skip)]
    pub(super) unanswered: u32,
    #[serde(skip)]
    pub(super) way: Option<u64>,
    /// The site that named its queue as a reply address, and answers for it until it is settled.
    #[serde(skip)]
    pub(super) caller: Option<SiteName>,
}

/// The origin's copy of a parcel.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Kept {
    pub(super) first: u64,
    pub(super) count: u32,
    pub(super) label: Signed,
    pub(super) body: BodyId,
    pub(super) cost: u64,
    /// The size of the body, if other lanes have it too.
    pub(super) shared: Option<usize>,
    /// If so, its letter has lost its content, and only its tombstone is sent.
    pub(super) superseded: bool,
    /// If its one letter had a large body, the numbers of both; and that body, unless the letter has ended.
    pub(super) span: Option<Span>,
    pub(super) blob: Option<BodyId>,
    pub(super) terms: Terms,
    pub(super) born: Time,
}

/// A stored body, in which each lane that keeps it takes a share.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    pub(super) body: BodyId,
    pub(super) hash: [u8; 32],
    pub(super) size: usize,
    pub(super) shared: bool,
    pub(super) blob: Option<BodyId>,
}

impl Kept {
    pub(super) fn end(&self) -> u64 {
        self.span.map_or(self.letters().end, |span| span.numbers().end)
    }

    /// The numbers of its letters.
    pub(super) fn letters(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    pub(super) fn life(&self) -> Life {
        Life { born: self.born, ttl: self.terms.ttl }
    }
}

impl Terms {
    /// What every parcel on these terms says, whatever its numbers and its body.
    pub(super) fn run(&self, standing: Standing, span: Option<Span>) -> Messages {
        let awaited = self.awaited || self.contract.is_some();
        Messages {
            first: 0,
            count: 0,
            hash: [0; 32],
            ttl: self.ttl,
            edition: self.edition,
            span,
            awaited,
            standing,
        }
    }
}

impl Lane {
    pub(super) fn new(id: LaneId, heading: Heading, now: Time) -> Self {
        Self {
            id,
            heading,
            follows: None,
            rank: 0,
            last_message: 0,
            floor: 0,
            confirmed: 0,
            end: 0,
            cost: 0,
            void: Default::default(),
            blanks: Default::default(),
            recalled: Default::default(),
            oldest: now,
            last_progress: now,
            probes: 0,
            resent_after: 0,
            history: History::default(),
            unanswered: 0,
            way: None,
            caller: None,
        }
    }

    /// The label for one of its parcels, probes or recalls.
    pub(super) fn label(&self, cx: &Context, priority: Priority, kind: Kind) -> Label {
        Label {
            given_up: self.history.given_up.clone(),
            ..self.heading.label(&cx.site, self.id, priority, kind)
        }
    }

    /// Lets go of its lowest parcel, though no receipt may cover that.
    pub(super) fn give_up(&mut self, cx: &mut Context, relay: &mut Relay, kept: &Kept) -> Result<()> {
        self.let_go(cx, relay, kept)?;
        let given_up = &mut self.history.given_up;
        if kept.end() > self.confirmed {
            // A receipt beyond the earlier ones shows that the destination has passed them.
            *given_up =
                if given_up.end == self.confirmed { given_up.start } else { self.confirmed }..kept.end();
        }
        self.raise_floor(cx, kept.end());
        Ok(())
    }

    pub(super) fn is_settled(&self) -> bool {
        self.floor == self.end
    }

    pub(super) fn release_caller(&mut self, cx: &mut Context) {
        self.caller.take().inspect(|caller| cx.room.shares.remove(caller, Held::Lanes, 1));
    }

    pub(super) fn save(&self, store: &mut Store) {
        let key = Table::Lanes.key().lane(self.id);
        if !self.is_settled() {
            return store.put(key, self);
        }
        store.delete(key);
        if self.end > 0 && !self.heading.is_unbound() {
            store.put(settled::key(&self.heading.site, self.id), self);
        }
    }

    pub(super) fn track(&self, from: &SiteName) -> TrackId {
        let Heading { site, constraints, .. } = &self.heading;
        TrackId {
            lane: self.id,
            from: from.clone(),
            to: site.clone(),
            constraints: constraints.clone(),
            recalls: false,
        }
    }

    /// Parcels are keyed by their end, so that a search from any number finds the one that holds it.
    pub(super) fn kept_key(&self, end: u64) -> Key {
        Table::Kept.key().lane(self.id).number(end)
    }

    /// The parcel that holds `number`, which is from the floor up to the end. If a salvage has left a hole there,
    /// it is the next one.
    pub(super) fn kept(&self, store: &Store, number: u64) -> Result<Kept> {
        let from = self.kept_key(number + 1);
        let found = store.first(&Table::Kept.key().lane(self.id), from.clone())?;
        found.map(|(_, kept)| kept).ok_or_else(|| damaged(&from, "is missing"))
    }

    /// Signs a parcel, keeps it and sends it. Returns it, and the parcels whose values it supersedes.
    pub(super) fn keep(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        standing: Standing,
        (numbers, span): (Range<u64>, Option<Span>),
        (terms, born): (Terms, Time),
        Packed { body, hash, size, shared, blob }: Packed,
    ) -> Result<(Kept, Vec<Holder>)> {
        let (first, count) = (numbers.start, (numbers.end - numbers.start) as u32);
        let run = Messages { first, count, hash, ..terms.run(standing, span) };
        let label = cx.sign(&self.label(cx, terms.priority, Kind::Messages(run)));
        let size = size + span.filter(|_| blob.is_some()).map_or(0, |span| span.size as usize);
        let (cost, shared) = (room::cost(size), shared.then_some(size));
        let kept =
            Kept { first, count, label, body, cost, shared, superseded: false, span, blob, terms, born };
        cx.bodies.share(&mut cx.store, body)?;
        self.end = self.end.max(kept.end());
        self.blanks.extend(span.map(|_| numbers.end..kept.end()));
        let superseded = self.hold(cx, &kept)?;
        self.send(cx, relay, &kept)?;
        Ok((kept, superseded))
    }

    /// Stores a parcel that has its share of a body. Returns those whose values it supersedes.
    pub(super) fn hold(&mut self, cx: &mut Context, kept: &Kept) -> Result<Vec<Holder>> {
        if let Some(ttl) = kept.terms.ttl {
            cx.set_alarm(When::Clock(kept.born + ttl), &Alarm::KeptExpires(self.id, kept.first));
        }
        cx.charge(&self.heading.flow(), kept.cost);
        kept.shared.map_or(Ok(()), |size| sharing::join(cx, kept.body, size))?;
        self.cost += kept.cost;
        self.save(&mut cx.store);
        cx.store.put(self.kept_key(kept.end()), kept);
        let Some(edition) = kept.terms.edition else { return Ok(Vec::new()) };
        edition.note(cx, &cx.site.clone(), &self.heading.flow(), Holder::Kept(self.id, kept.first))
    }

    /// Deletes a parcel.
    pub(super) fn unhold(&mut self, cx: &mut Context, kept: &Kept) -> Result<()> {
        if let Some(ttl) = kept.terms.ttl {
            cx.clear_alarm(When::Clock(kept.born + ttl), &Alarm::KeptExpires(self.id, kept.first));
        }
        if let Some(edition) = kept.terms.edition {
            edition.forget(cx, &cx.site.clone(), &self.heading.flow(), Holder::Kept(self.id, kept.first));
        }
        cx.store.delete(self.kept_key(kept.end()));
        kept.shared.map_or(Ok(()), |_| sharing::leave(cx, kept.body))?;
        cx.room.refund(&self.heading.flow(), kept.cost);
        self.cost -= kept.cost;
        cx.bodies.release(&mut cx.store, kept.body)
    }

    /// Deletes a parcel, and its ticket.
    pub(super) fn let_go(&mut self, cx: &mut Context, relay: &mut Relay, kept: &Kept) -> Result<()> {
        relay.withdraw_own(cx, self.id, kept.first)?;
        self.stop_feeding(cx, relay, kept)?;
        self.unhold(cx, kept)
    }

    pub(super) fn raise_floor(&mut self, cx: &mut Context, floor: u64) {
        (self.floor, self.confirmed) = (floor, self.confirmed.max(floor));
        self.void.remove(0..floor);
        self.blanks.remove(0..floor);
        self.recalled.remove(0..floor);
        self.save(&mut cx.store);
    }

    /// That of a kept parcel which leaves now.
    pub(super) fn journey(&self, cx: &Context, kept: &Kept) -> Journey {
        Journey { age: cx.now.since(kept.born), tombstone: kept.superseded, ..self.heading.journey() }
    }

    /// Makes the ticket that sends a kept parcel.
    pub(super) fn send(&self, cx: &mut Context, relay: &mut Relay, kept: &Kept) -> Result<()> {
        if self.heading.is_unbound() {
            return Ok(());
        }
        let label = wire::decode(&kept.label.data)
            .map_err(|_| damaged(&self.kept_key(kept.end()), "has no label"))?;
        relay.add(cx, &label, kept.label.clone(), self.journey(cx, kept), |cx| {
            if kept.superseded {
                return Ok(None);
            }
            cx.bodies.share(&mut cx.store, kept.body)?;
            let &Kept { body, count: messages, shared, .. } = kept;
            Ok(Some(Cargo { body, messages, cost: 0, shared, edition: kept.terms.edition }))
        })
    }
}
