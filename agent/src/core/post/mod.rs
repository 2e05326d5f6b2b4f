//! The site's post office: all that holds messages, the one way in for them, and the one way out.

mod ending;

use std::time::Duration;

use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::Answer;
use waypost_mcl::{Address, ContractName, LargeBody, MessageId, Priority, QueueName, Refusal, ReplyTo};
use waypost_routing::Time;

use super::context::Context;
use super::contracts;
use super::dead::DeadLetters;
use super::directory::Offer;
use super::editions::Edition;
use super::inbox::Inbox;
use super::large::{self, Uploads};
use super::lists::Lists;
use super::losses::Resolving;
use super::mailboxes::{self, Entry, Mailboxes};
use super::outbox::{Heading, Outbox, Shedding};
use super::parcel::{Letter, Life, Mailbox, Source};
use super::reclaim::Listing;
use super::register::{Position, Sent};
use super::relay::Relay;
use super::replies::Replies;
use super::rollback;
use super::sharing;
use super::store::Result;
use super::topics::{Replays, Subscriptions, retained};

pub(crate) use ending::Ended;

/// What the messages of one parcel share.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Terms {
    /// It is not their lane's if they follow an earlier message with their order key.
    pub(crate) priority: Priority,
    pub(crate) ttl: Option<Duration>,
    pub(crate) contract: Option<ContractName>,
    /// Whether their sender waits to hear that they are delivered.
    pub(crate) awaited: bool,
    /// The age that they have already, if they are redirected.
    pub(crate) age: Duration,
    pub(crate) edition: Option<Edition>,
}

impl Terms {
    pub(crate) fn plain(priority: Priority) -> Self {
        Self { priority, ttl: None, contract: None, awaited: false, age: Duration::ZERO, edition: None }
    }
}

/// How messages go to one queue.
#[derive(Clone, Debug)]
pub(crate) struct Leg {
    pub(crate) heading: Heading,
    pub(crate) terms: Terms,
    pub(crate) best_effort: bool,
}

impl Leg {
    pub(crate) fn assured(heading: Heading, terms: Terms) -> Self {
        Self { heading, terms, best_effort: false }
    }
}

/// How the [register](super::register) is to note where some new messages are.
pub(crate) struct Filing {
    /// Whether each copy gets a row of its own.
    pub(crate) for_several: bool,
    pub(crate) kept_from: Time,
}

pub(crate) struct Post {
    pub(crate) outbox: Outbox,
    pub(crate) relay: Relay,
    pub(crate) inbox: Inbox,
    pub(crate) mailboxes: Mailboxes,
    pub(crate) dead: DeadLetters,
    pub(crate) subscriptions: Subscriptions,
    pub(crate) replays: Replays,
    pub(crate) lists: Lists,
    pub(crate) uploads: Uploads,
    /// The walks that are under way, for what may give way and for what was lost.
    pub(crate) listing: Option<Listing>,
    pub(crate) resolving: Option<Resolving>,
    /// The messages that have been given an id in this epoch.
    counter: u64,
}

impl Post {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut replays = Replays::recover(cx)?;
        rollback::recover(cx)?;
        let mut post = Self {
            outbox: Outbox::recover(cx)?,
            relay: Relay::recover(cx)?,
            inbox: Inbox::recover(cx)?,
            mailboxes: Mailboxes::recover(cx)?,
            dead: DeadLetters::recover(cx)?,
            subscriptions: Subscriptions::recover(cx, &mut replays)?,
            replays,
            lists: Lists::recover(cx)?,
            uploads: Uploads::recover(cx)?,
            listing: Listing::recover(cx)?,
            resolving: None,
            counter: 0,
        };
        for site in cx.directory.rolled_back().cloned().collect::<Vec<_>>() {
            post.outbox.check_settled(cx, site);
        }
        retained::recover(cx);
        sharing::recover(cx)?;
        Ok(post)
    }

    /// How many messages of these sizes there is room for: at least one, or else why none.
    pub(crate) fn room_for(
        &self,
        cx: &Context,
        heading: &Heading,
        reply_to: Option<&ReplyTo>,
        sizes: &[usize],
    ) -> std::result::Result<usize, Refusal> {
        let replies = cx.local(Mailbox::Replies);
        if reply_to == Some(&ReplyTo::Caller)
            && cx.room.held(&replies) > 0
            && !cx.admits(&replies, heading.priority)
        {
            return Err(mailboxes::over_share(cx, &replies));
        }
        let flow = heading.flow();
        if heading.site != cx.site && cx.admits(&flow, heading.priority) {
            Ok(sizes.len())
        } else if heading.site == cx.site
            && cx.room.has_reserve()
            && cx.room.dead_letters < cx.settings.max_bytes
        {
            self.mailboxes.room_for(cx, &heading.mailbox, heading.priority, sizes.iter().copied())
        } else {
            Err(mailboxes::over_share(cx, &flow))
        }
    }

    /// Makes room for a queue that is over its share, by dropping the oldest of what may give way.
    pub(crate) fn make_room(
        &mut self,
        cx: &mut Context,
        heading: &Heading,
        is_publication: bool,
    ) -> Result<()> {
        if heading.site == cx.site {
            return self.mailboxes.make_room(cx, &heading.mailbox, heading.priority, is_publication);
        }
        let drops_oldest = |queue: &QueueName| {
            queue.is_temporary() || cx.directory.has(&heading.site, &Offer::DropsOldest(queue.clone()))
        };
        let sheds_oldest = is_publication && heading.mailbox.as_queue().is_some_and(drops_oldest);
        self.outbox.shed(
            cx,
            &mut self.relay,
            heading,
            if sheds_oldest { Shedding::Oldest } else { Shedding::Expired },
        )
    }

    /// Answers a client's request for one part of a large body.
    pub(crate) fn download(&mut self, cx: &mut Context, body: &LargeBody, index: u32) -> Result<Answer> {
        let Some(part) = large::read(cx, body, index)? else {
            return Ok(Answer::Refused(Refusal::NoSuchBody));
        };
        if index.checked_add(1) == Some(body.parts) {
            self.mailboxes.replies.downloaded(cx, body)?;
        }
        Ok(Answer::Part(part))
    }

    /// The messages that have been given an id in this epoch.
    pub(crate) fn issued(&self) -> u64 {
        self.counter
    }

    /// Gives ids to so many new messages. Returns the first.
    pub(crate) fn issue(&mut self, cx: &Context, count: usize) -> MessageId {
        let first = MessageId::new(cx.site.clone(), cx.epoch, self.counter + 1);
        self.counter += count as u64;
        first
    }

    /// Sends new letters, and notes where they are. Their ids follow `first`, and they have one order key or none.
    pub(crate) fn send(
        &mut self,
        cx: &mut Context,
        legs: &[Leg],
        Filing { for_several, kept_from }: Filing,
        first: &MessageId,
        letters: Vec<Letter>,
    ) -> Result<()> {
        let (ids, mut copies) = ((first, letters.len() as u64), Vec::new());
        let (published, retained) = (letters[0].topic.is_some(), letters[0].retained.is_some());
        for (leg, position) in self.place(cx, legs, first, letters)? {
            let copy = for_several.then(|| leg.heading.address());
            Sent::record(cx, ids, copy.as_ref(), &leg.heading.site, position, kept_from)?;
            copies.extend(copy);
        }
        if for_several && (legs.is_empty() || !copies.is_empty()) {
            Sent::record(
                cx,
                ids,
                None,
                &cx.site.clone(),
                Position::Copies { queues: copies.into(), published, retained },
                kept_from,
            )?;
        }
        Ok(())
    }

    /// Sends a letter that was for `was` once more, under its own id.
    pub(crate) fn send_again(
        &mut self,
        cx: &mut Context,
        was: &Address,
        leg: Leg,
        id: &MessageId,
        letter: Letter,
    ) -> Result<()> {
        let placed = self.place(cx, std::slice::from_ref(&leg), id, vec![letter])?;
        // It may have entered a queue of this site, while its sender waits to hear so.
        self.outbox.progressed = true;
        placed
            .into_iter()
            .try_for_each(|(leg, position)| Sent::moved(cx, id, (was, &leg.heading.address()), position))
    }

    /// Puts letters on their way. Returns where the first is, for each leg on which it can be asked after.
    pub(crate) fn place<'a>(
        &mut self,
        cx: &mut Context,
        legs: &'a [Leg],
        first: &MessageId,
        mut letters: Vec<Letter>,
    ) -> Result<Vec<(&'a Leg, Position)>> {
        assert!((1..=BATCH).contains(&letters.len()), "letters come in batches");
        for (places, letter) in (0..).zip(&mut letters) {
            letter.counter = first.counter() + places;
            letter.epoch = Some(first.epoch()).filter(|&epoch| epoch != cx.epoch);
            if let (Some(ReplyTo::Caller), [leg]) = (&letter.reply_to, legs) {
                Replies::expect(cx, &first.later(places), &leg.heading.site)?;
            }
        }
        if let Some(large) = &letters[0].content.large {
            self.uploads.taken(cx, large)?;
        }
        let (local, remote): (Vec<_>, Vec<_>) = legs.iter().partition(|leg| leg.heading.site == cx.site);
        let (fleeting, remote): (Vec<_>, Vec<_>) = remote.into_iter().partition(|leg| leg.best_effort);
        if !fleeting.is_empty() {
            self.relay.send_fleeting(cx, &fleeting, &letters);
        }
        let mut placed = Vec::new();
        if !remote.is_empty() {
            let firsts = self.outbox.add(cx, &mut self.relay, &remote, &letters)?;
            placed.extend(
                remote
                    .into_iter()
                    .zip(firsts)
                    .map(|(leg, (lane, number))| (leg, Position::Lane(lane, number))),
            );
        }
        // Nobody is given an outcome's id, to ask after it.
        let is_outcome = letters[0].outcome.is_some();
        placed.extend(self.enter(cx, local, &Source::local(first.origin(), cx.epoch), letters)?);
        placed.retain(|_| !is_outcome);
        Ok(placed)
    }

    /// Enters letters in mailboxes of this site, which share one body.
    fn enter<'a>(
        &mut self,
        cx: &mut Context,
        legs: Vec<&'a Leg>,
        source: &Source,
        letters: Vec<Letter>,
    ) -> Result<Vec<(&'a Leg, Position)>> {
        let life = |cx: &Context, terms: &Terms| Life { born: cx.now - terms.age, ttl: terms.ttl };
        let (fleeting, legs): (Vec<_>, Vec<_>) = legs.into_iter().partition(|leg| leg.best_effort);
        for Leg { heading, terms, .. } in fleeting {
            self.mailboxes.enter_fleeting(
                cx,
                &heading.mailbox,
                source,
                terms.priority,
                life(cx, terms),
                &letters,
            )?;
        }
        let mut placed = Vec::new();
        if legs.is_empty() {
            return Ok(placed);
        }
        let encoded = Letter::write_all(&letters);
        let body = cx.bodies.add_for(&mut cx.store, &encoded, &letters[0].content)?;
        let letters = cx.bodies.remember(body, letters);
        for leg @ Leg { heading, terms, .. } in legs {
            let (source, priority, life) = (source.clone(), terms.priority, life(cx, terms));
            let entry = Entry { source, priority, life, body, start: 0, letters: &letters };
            if retained::is_news(cx, &heading.mailbox, &entry)? {
                contracts::arrived(cx, terms, letters.len() as u64, Some(terms.age));
                cx.bodies.share(&mut cx.store, body)?;
                placed.extend(
                    self.mailboxes
                        .enter(cx, &heading.mailbox, entry)?
                        .map(|place| (leg, Position::Queue(place))),
                );
            }
        }
        cx.bodies.release(&mut cx.store, body).map(|()| placed)
    }
}
