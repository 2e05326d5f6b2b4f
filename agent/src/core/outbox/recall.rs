//! Taking messages back: because they expire, are cancelled or superseded, or are to go elsewhere.
//!
//! A parcel that has never left can be rebuilt, and its messages end here and now. Of one that may have left,
//! only its destination can say what came first.

use tracing::debug;
use waypost_mcl::{Cancelled, Content, Failure, Message, Priority, wire};
use waypost_routing::SiteName;

use super::{Heading, Kept, Lane, Outbox};
use crate::core::context::Context;
use crate::core::contracts;
use crate::core::dead::Postmark;
use crate::core::parcel::{Kind, LaneId, Letter, Probe, Recall, Source, Standing};
use crate::core::post::{Ended, Terms};
use crate::core::relay::{Relay, Slot};
use crate::core::room;
use crate::core::store::Result;

/// The letters of a parcel that is taken out of its lane, with their ids.
pub(crate) struct Recalled {
    pub(crate) heading: Heading,
    pub(crate) terms: Terms,
    pub(crate) letters: Vec<(Message, Letter)>,
}

impl Lane {
    fn message(&self, cx: &Context, kept: &Kept, letter: &Letter) -> Message {
        let source = Source::local(&cx.site, self.id.epoch);
        letter.to_message(&source, kept.terms.priority)
    }

    fn first_movable(&self, cx: &Context, relay: &Relay) -> Option<u64> {
        if self.heading.is_unbound() {
            return (!self.is_settled()).then_some(self.floor);
        }
        let unsent = relay.departed(cx, self.id).clamp(self.floor, self.end)..self.end;
        self.blanks.gaps(&unsent).next().map(|gap| gap.start)
    }

    /// The end of a message that never entered its queue.
    pub(super) fn undone(&self, cx: &mut Context, kept: &Kept, letter: &Letter, cause: Failure) -> Ended {
        // Only this site can say that it has a newer value. A relay may hasten an end, but not hide it.
        let cause = match cause {
            _ if kept.superseded => Failure::Superseded,
            Failure::Superseded => Failure::Expired,
            cause => cause,
        };
        if !matches!(cause, Failure::Cancelled | Failure::Superseded) {
            contracts::arrived(cx, &kept.terms, 1, None);
        }
        let postmark = self.heading.postmark(&kept.terms);
        let unanswered =
            (cause == Failure::TooLarge && letter.outcome.is_some()).then(|| self.heading.clone());
        let (stamp, is_withdrawal) = (letter.retained.map(|retained| retained.stamp), letter.blank);
        Ended {
            unanswered,
            stamp,
            is_withdrawal,
            ..Ended::new(self.message(cx, kept, letter), postmark, Err(cause))
        }
    }

    /// Whether every message of a parcel has been recalled, or had ended before.
    fn is_wholly_recalled(&self, kept: &Kept) -> bool {
        let letters = kept.letters();
        self.recalled.gaps(&letters).all(|rest| self.blanks.gaps(&rest).next().is_none())
    }

    /// Sends word that one message of a parcel is cancelled.
    pub(super) fn send_recall(
        &self,
        cx: &mut Context,
        relay: &mut Relay,
        kept: &Kept,
        number: u64,
        standing: Standing,
    ) -> Result<()> {
        let recall =
            Recall { number, standing, whole: self.is_wholly_recalled(kept).then(|| kept.first..kept.end()) };
        // Its only chance is to overtake.
        let label = self.label(cx, Priority::VeryHigh, Kind::Recall(recall));
        relay.send_control(cx, &label, self.heading.journey())
    }
}

impl Heading {
    pub(crate) fn postmark(&self, terms: &Terms) -> Postmark {
        Postmark { to: self.address(), constraints: self.constraints.clone(), ttl: terms.ttl }
    }
}

impl Outbox {
    pub(crate) fn expire(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        first: u64,
    ) -> Result<()> {
        if self.may_have_left(cx, relay, id, first) {
            // Only its destination can say how it has ended, but it may now be shed for a sender that waits.
            cx.room.freed = true;
            return Ok(());
        }
        self.blank(cx, relay, (id, first), |_, _| true, Some(&Failure::Expired)).map(drop)
    }

    pub(super) fn may_have_left(&self, cx: &Context, relay: &Relay, id: LaneId, first: u64) -> bool {
        !self.lanes[&id].heading.is_unbound() && first < relay.departed(cx, id)
    }

    /// Lets go of a value's content. Its ticket sees to itself, as it would at any other site.
    pub(super) fn supersede(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        first: u64,
    ) -> Result<()> {
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its parcels");
        let kept = lane.kept(&cx.store, first)?;
        debug!("a value is superseded at its origin");
        let empty = |letter: &Letter| Letter { content: Content::default(), ..letter.clone() };
        let body = Letter::write_all(
            &cx.bodies.letters(&cx.store, kept.body)?.iter().map(empty).collect::<Vec<_>>(),
        );
        lane.stop_feeding(cx, relay, &kept)?;
        lane.unhold(cx, &kept)?;
        let (body, cost) = (cx.bodies.add(&mut cx.store, &body), room::cost(body.len()));
        let terms = Terms { edition: None, ..kept.terms };
        lane.hold(cx, &Kept { body, cost, shared: None, superseded: true, blob: None, terms, ..kept })
            .map(drop)
    }

    pub(crate) fn cancel(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        number: u64,
    ) -> Result<Cancelled> {
        self.close_parcels(cx, relay)?;
        let Some(lane) = self.lanes.get(&id) else { return Ok(Cancelled::TooLate) };
        if number < lane.confirmed {
            let in_time = lane.void.get(&number) == Some(&Failure::Cancelled);
            return Ok(if in_time { Cancelled::Yes } else { Cancelled::TooLate });
        }
        let kept = lane.kept(&cx.store, number)?;
        if !self.may_have_left(cx, relay, id, kept.first) {
            self.blank(cx, relay, (id, number), |other, _| other == number, Some(&Failure::Cancelled))?;
            return Ok(Cancelled::Yes);
        }
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("it was just found");
        lane.recalled.insert(number..number + 1);
        lane.save(&mut cx.store);
        debug!("recalling a message that may have left");
        lane.send_recall(cx, relay, &kept, number, standing)?;
        // The copy stays. A destination of release 0.1.0 waits for the parcel all the same, and a probe finds that.
        if lane.is_wholly_recalled(&kept) {
            relay.withdraw(cx, &lane.track(&cx.site), Slot::At(kept.first))?;
            lane.stop_feeding(cx, relay, &kept)?;
        }
        Ok(Cancelled::OutcomeUnknown)
    }

    /// Rebuilds the parcel that holds one number of a lane, with blanks in the places of the letters that `is_chosen`.
    /// Their messages end for `cause`, or with none are returned.
    pub(super) fn blank(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        (id, held): (LaneId, u64),
        is_chosen: impl Fn(u64, &Letter) -> bool,
        cause: Option<&Failure>,
    ) -> Result<Recalled> {
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its parcels");
        let kept = lane.kept(&cx.store, held)?;
        let (mut body, mut letters) = (Letter::write_all(&[]), Vec::new());
        for (number, letter) in (kept.first..).zip(cx.bodies.letters(&cx.store, kept.body)?.iter()) {
            if is_chosen(number, letter) && !letter.blank {
                match cause
                    .map(|cause| if lane.recalled.contains(&number) { &Failure::Cancelled } else { cause })
                {
                    Some(cause) => self.ended.push(lane.undone(cx, &kept, letter, cause.clone())),
                    None => letters.push((lane.message(cx, &kept, letter), letter.clone())),
                }
                lane.blanks.insert(number..number + 1);
                wire::encode_into(&mut body, &Letter { blank: true, ..Letter::default() });
            } else {
                wire::encode_into(&mut body, letter);
            }
        }
        lane.let_go(cx, relay, &kept)?;
        let packed = self.pack(cx, &body, &Content::default(), kept.shared.is_some())?;
        let lane = self.lanes.get_mut(&id).expect("it was just found");
        // What has expired has nothing left to expire.
        let ttl = kept.terms.ttl.filter(|_| cause != Some(&Failure::Expired));
        let terms = Terms { ttl, edition: None, ..kept.terms.clone() };
        lane.keep(cx, relay, standing, (kept.letters(), kept.span), (terms, kept.born), packed)?;
        cx.bodies.release(&mut cx.store, packed.body)?;
        Ok(Recalled {
            heading: lane.heading.clone(),
            terms: Terms { age: cx.now.since(kept.born), ..kept.terms },
            letters,
        })
    }

    /// The lanes for `QUEUE@any` that hold messages which have not left, the earliest first. Those that are bound
    /// come before the others, whose messages are newer.
    pub(crate) fn movable(&mut self, cx: &Context, relay: &Relay) -> Vec<(LaneId, Heading)> {
        self.anywhere.retain(|id| self.lanes[id].first_movable(cx, relay).is_some());
        let mut lanes: Vec<_> = self.anywhere.iter().map(|id| &self.lanes[id]).collect();
        lanes.sort_by_key(|lane| (lane.heading.is_unbound(), lane.rank));
        lanes.into_iter().map(|lane| (lane.id, lane.heading.clone())).collect()
    }

    /// Takes the lowest parcel that has not left out of such a lane. With `None`, there is none.
    pub(crate) fn unbind(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
    ) -> Result<Option<Recalled>> {
        self.close_parcels(cx, relay)?;
        let Some(lane) = self.lanes.get(&id) else { return Ok(None) };
        match lane.first_movable(cx, relay) {
            Some(_) if lane.heading.is_unbound() => self.take_lowest(cx, relay, id).map(Some),
            Some(first) => self.blank(cx, relay, (id, first), |number, _| number >= first, None).map(Some),
            None => Ok(None),
        }
    }

    /// Takes the lowest parcel out of the lanes to `site`, the earliest lane first. With `None`, there are none.
    pub(crate) fn recall(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        site: &SiteName,
    ) -> Result<Option<Recalled>> {
        self.close_parcels(cx, relay)?;
        let unsettled = self.lanes.values().filter(|lane| lane.heading.site == *site && !lane.is_settled());
        let earliest = unsettled.min_by_key(|lane| lane.rank).map(|lane| lane.id);
        earliest.map(|id| self.take_lowest(cx, relay, id)).transpose()
    }

    fn take_lowest(&mut self, cx: &mut Context, relay: &mut Relay, id: LaneId) -> Result<Recalled> {
        let lane = self.lanes.get_mut(&id).expect("the caller has found it");
        let kept = lane.kept(&cx.store, lane.floor)?;
        let mut letters = Vec::new();
        for (number, letter) in (kept.first..).zip(cx.bodies.letters(&cx.store, kept.body)?.iter()) {
            match lane.void.get(&number).cloned() {
                _ if letter.blank => {}
                Some(cause) => self.ended.push(lane.undone(cx, &kept, letter, cause)),
                None if (kept.superseded || lane.recalled.contains(&number)) && number >= lane.confirmed => {
                    self.ended.push(lane.undone(cx, &kept, letter, Failure::Cancelled));
                }
                None if number >= lane.confirmed => {
                    letters.push((lane.message(cx, &kept, letter), letter.clone()))
                }
                None => {}
            }
        }
        lane.give_up(cx, relay, &kept)?;
        lane.release_caller(cx);
        lane.release_holders(cx, relay)?;
        let heading = lane.heading.clone();
        if lane.is_settled() && heading.is_unbound() {
            self.forget(id);
        } else if lane.is_settled() {
            // Relays hold copies that may never get anywhere. This has them let go.
            let probe = Probe { forgotten: true, abandoned: true, ..Probe::of_floor(lane.end) };
            relay.withdraw(cx, &lane.track(&cx.site), Slot::Probe)?;
            relay.send_control(
                cx,
                &heading.label(&cx.site, id, heading.priority, Kind::Probe(probe)),
                heading.journey(),
            )?;
            self.forget(id);
        }
        let terms = Terms { age: cx.now.since(kept.born), ..kept.terms };
        Ok(Recalled { heading, terms, letters })
    }
}
