//! Taking messages back: because they expire, are cancelled, or are to go elsewhere.
//!
//! A parcel that has never left can be rebuilt, and its messages end here and now. Of one that may have left,
//! only its destination can say what came first.

use std::ops::Range;

use waypost_mcl::{Address, Cancelled, Failure, Message, Priority, wire};
use waypost_routing::SiteName;

use super::{Heading, Kept, Lane, Outbox};
use crate::core::context::Context;
use crate::core::contracts;
use crate::core::dead::Postmark;
use crate::core::parcel::{Kind, LaneId, Letter, Mailbox, Probe, Recall, Source, Standing};
use crate::core::post::{Ended, Terms};
use crate::core::relay::{Relay, Slot};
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

    /// The end of a message that never entered its queue.
    pub(super) fn undone(&self, cx: &mut Context, kept: &Kept, letter: &Letter, cause: Failure) -> Ended {
        if cause != Failure::Cancelled {
            contracts::arrived(cx, &kept.terms, 1, None);
        }
        let postmark = self.heading.postmark(&kept.terms);
        Ended { message: self.message(cx, kept, letter), postmark, result: Err(cause) }
    }
}

impl Heading {
    pub(crate) fn postmark(&self, terms: &Terms) -> Postmark {
        let queue = match &self.mailbox {
            Mailbox::Queue(queue) => queue.clone(),
            Mailbox::Replies => "replies".parse().expect("it is a name"),
        };
        Postmark {
            to: Address::new(queue, Some(self.site.clone())),
            constraints: self.constraints.clone(),
            ttl: terms.ttl,
        }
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
        if relay.may_have_left(cx, id, first) {
            return Ok(());
        }
        self.blank(cx, relay, id, first..u64::MAX, &Failure::Expired)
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
        if !relay.may_have_left(cx, id, lane.kept(&cx.store, number)?.first) {
            self.blank(cx, relay, id, number..number + 1, &Failure::Cancelled)?;
            return Ok(Cancelled::Yes);
        }
        let recall = Recall { number, standing: self.standing(id) };
        let lane = self.lanes.get_mut(&id).expect("it was just found");
        lane.recalled.insert(number..number + 1);
        lane.save(&mut cx.store);
        // Its only chance is to overtake.
        let label = lane.heading.label(&cx.site, id, Priority::VeryHigh, Kind::Recall(recall));
        relay.send_control(cx, &label, lane.heading.journey())?;
        Ok(Cancelled::OutcomeUnknown)
    }

    /// Rebuilds the parcel that holds the first of `numbers`, with blanks in their places.
    fn blank(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        id: LaneId,
        numbers: Range<u64>,
        cause: &Failure,
    ) -> Result<()> {
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("a lane stays for the whole of its epoch");
        let kept = lane.kept(&cx.store, numbers.start)?;
        let mut body = Vec::new();
        for (number, letter) in (kept.first..).zip(cx.bodies.letters(&cx.store, kept.body)?.iter()) {
            if numbers.contains(&number) && !letter.blank {
                self.ended.push(lane.undone(cx, &kept, letter, cause.clone()));
                lane.blanks.insert(number..number + 1);
                wire::encode_into(&mut body, &Letter { blank: true, ..Letter::default() });
            } else {
                wire::encode_into(&mut body, letter);
            }
        }
        lane.let_go(cx, relay, &kept)?;
        // What has expired has nothing left to expire.
        let terms = Terms { ttl: kept.terms.ttl.filter(|_| *cause != Failure::Expired), ..kept.terms };
        lane.keep(
            cx,
            relay,
            standing,
            kept.first..kept.first + u64::from(kept.count),
            (terms, kept.born),
            &body,
        )
    }

    /// Takes the lowest parcel out of the lanes to `site`, the earliest lane first. With `None`, there are none.
    pub(crate) fn recall(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        site: &SiteName,
    ) -> Result<Option<Recalled>> {
        self.close_parcels(cx, relay)?;
        let unsettled =
            self.lanes.values_mut().filter(|lane| lane.heading.site == *site && !lane.is_settled());
        let Some(lane) = unsettled.min_by_key(|lane| lane.rank) else { return Ok(None) };
        let kept = lane.kept(&cx.store, lane.floor)?;
        let mut letters = Vec::new();
        for (number, letter) in (kept.first..).zip(cx.bodies.letters(&cx.store, kept.body)?.iter()) {
            match lane.void.get(&number).cloned() {
                _ if letter.blank => {}
                Some(cause) => self.ended.push(lane.undone(cx, &kept, letter, cause)),
                None if lane.recalled.contains(&number) && number >= lane.confirmed => {
                    self.ended.push(lane.undone(cx, &kept, letter, Failure::Cancelled));
                }
                None if number >= lane.confirmed => {
                    letters.push((lane.message(cx, &kept, letter), letter.clone()))
                }
                None => {}
            }
        }
        lane.let_go(cx, relay, &kept)?;
        lane.raise_floor(cx, kept.end());
        let (id, heading) = (lane.id, lane.heading.clone());
        if lane.is_settled() {
            // Relays hold copies that may never get anywhere. This has them let go.
            let standing = Standing { floor: lane.end, follows: None };
            let probe = Probe { number: 0, end: 0, standing, forgotten: true, abandoned: true };
            relay.withdraw(cx, &lane.track(&cx.site), Slot::Probe)?;
            relay.send_control(
                cx,
                &heading.label(&cx.site, id, heading.priority, Kind::Probe(probe)),
                heading.journey(),
            )?;
            self.forget(id);
        }
        let terms = Terms { age: cx.now.since(kept.born), ..kept.terms };
        Ok(Some(Recalled { heading, terms, letters }))
    }
}
