//! The site's post office: all that holds messages, the one way in for them, and the one way out.

use std::time::Duration;

use waypost_mcl::limits::BATCH;
use waypost_mcl::{
    Cancelled, Content, ContractName, Failure, Message, MessageId, Outcome, Priority, Refusal, ReplyTo,
};
use waypost_routing::Constraints;

use super::alarms::Alarm;
use super::context::Context;
use super::contracts;
use super::dead::{DeadLetters, Postmark};
use super::inbox::Inbox;
use super::mailboxes::{self, Entry, Mailboxes};
use super::outbox::{Heading, Outbox};
use super::parcel::{Letter, Life, Mailbox, Source};
use super::register::{Position, Sent};
use super::relay::Relay;
use super::replies::Replies;
use super::store::Result;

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
}

impl Terms {
    pub(crate) fn plain(priority: Priority) -> Self {
        Self { priority, ttl: None, contract: None, awaited: false, age: Duration::ZERO }
    }
}

/// A message that has come to its end and needs more done: a request, or one that failed.
pub(crate) struct Ended {
    pub(crate) message: Message,
    pub(crate) postmark: Postmark,
    pub(crate) result: std::result::Result<Content, Failure>,
}

pub(crate) struct Post {
    pub(crate) outbox: Outbox,
    pub(crate) relay: Relay,
    pub(crate) inbox: Inbox,
    pub(crate) mailboxes: Mailboxes,
    pub(crate) dead: DeadLetters,
    /// The messages that have been given an id in this epoch.
    counter: u64,
}

impl Post {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        Ok(Self {
            outbox: Outbox::recover(cx)?,
            relay: Relay::recover(cx)?,
            inbox: Inbox::recover(cx)?,
            mailboxes: Mailboxes::recover(cx)?,
            dead: DeadLetters::recover(cx)?,
            counter: 0,
        })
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
        } else if heading.site == cx.site && cx.room.has_reserve() {
            self.mailboxes.room_for(cx, &heading.mailbox, heading.priority, sizes.iter().copied())
        } else {
            Err(mailboxes::over_share(cx, &flow))
        }
    }

    /// Gives ids to so many new messages. Returns the first.
    pub(crate) fn issue(&mut self, cx: &Context, count: usize) -> MessageId {
        let first = MessageId::new(cx.site.clone(), cx.epoch, self.counter + 1);
        self.counter += count as u64;
        first
    }

    /// Puts letters on their way. Their ids follow `first`, and they have one order key or none.
    pub(crate) fn send(
        &mut self,
        cx: &mut Context,
        heading: &Heading,
        terms: &Terms,
        first: &MessageId,
        mut letters: Vec<Letter>,
    ) -> Result<()> {
        assert!((1..=BATCH).contains(&letters.len()), "letters come in batches");
        let count = letters.len() as u64;
        for (places, letter) in (0..).zip(&mut letters) {
            letter.counter = first.counter() + places;
            letter.epoch = Some(first.epoch()).filter(|&epoch| epoch != cx.epoch);
            if letter.reply_to == Some(ReplyTo::Caller) {
                Replies::expect(cx, &first.later(places), &heading.site);
            }
        }
        // Nobody is given an outcome's id, to ask after it.
        let is_outcome = letters[0].outcome.is_some();
        let position = if heading.site != cx.site {
            let (lane, number) = self.outbox.post(cx, &mut self.relay, heading, terms, &letters)?;
            Some(Position::Lane(lane, number))
        } else {
            let encoded = Letter::write_all(&letters);
            let body = cx.bodies.add(&mut cx.store, &encoded);
            let letters = cx.bodies.remember(body, encoded.len(), letters);
            let source = Source::local(first.origin(), cx.epoch);
            let life = Life { born: cx.now - terms.age, ttl: terms.ttl };
            let entry = Entry { source, priority: terms.priority, life, body, start: 0, letters: &letters };
            contracts::arrived(cx, terms, count, Some(terms.age));
            self.mailboxes.enter(cx, &heading.mailbox, entry)?.map(Position::Queue)
        };
        match position.filter(|_| !is_outcome) {
            Some(position) => Sent::record(cx, first, count, &heading.site, position),
            None => Ok(()),
        }
    }

    /// Sends best-effort letters, or drops them.
    pub(crate) fn send_fleeting(
        &mut self,
        cx: &mut Context,
        heading: &Heading,
        terms: &Terms,
        first: &MessageId,
        mut letters: Vec<Letter>,
    ) -> Result<()> {
        (0..).zip(&mut letters).for_each(|(places, letter)| letter.counter = first.counter() + places);
        if heading.site != cx.site {
            self.relay.send_fleeting(cx, heading, terms.ttl, &letters);
            return Ok(());
        }
        let source = Source::local(&cx.site, cx.epoch);
        let life = Life { born: cx.now, ttl: terms.ttl };
        self.mailboxes.enter_fleeting(cx, &heading.mailbox, &source, terms.priority, life, &letters)
    }

    pub(crate) fn cancel(&mut self, cx: &mut Context, id: &MessageId) -> Result<Option<Cancelled>> {
        let Some(sent) = Sent::find(cx, id)? else { return Ok(None) };
        Ok(Some(match sent.position {
            Position::Lane(lane, number) => self.outbox.cancel(cx, &mut self.relay, lane, number)?,
            Position::Queue(place) if self.mailboxes.queues.cancel(cx, &place, id)? => Cancelled::Yes,
            Position::Failed(Failure::Cancelled) => Cancelled::Yes,
            Position::Queue(_) | Position::Failed(_) => Cancelled::TooLate,
        }))
    }

    /// Does what is due, as far as the next commit has room.
    pub(crate) fn ring_alarms(&mut self, cx: &mut Context) -> Result<()> {
        while !cx.is_congested()
            && let Some(alarm) = cx.pop_alarm()?
        {
            match &alarm {
                Alarm::KeptExpires(lane, first) => self.outbox.expire(cx, &mut self.relay, *lane, *first)?,
                Alarm::TicketExpires(transfer) => self.relay.expire(cx, *transfer)?,
                Alarm::ArrivedExpires(lane, first) => {
                    self.inbox.expire(cx, &mut self.mailboxes, lane, *first)?
                }
                Alarm::RunExpires(place) | Alarm::Due(place) | Alarm::HoldEnds(place) => {
                    self.mailboxes.queues.alarm(cx, &alarm, place)?;
                }
            }
            self.conclude(cx)?;
        }
        Ok(())
    }

    /// Sends the outcomes of the requests that have ended, and makes dead letters of what has failed. It
    /// must be called before the commit that ends them.
    ///
    /// An outcome is never refused for want of room: the work is done, and two full sites that owed each
    /// other replies would otherwise both stop.
    pub(crate) fn conclude(&mut self, cx: &mut Context) -> Result<()> {
        loop {
            let mut ended = std::mem::take(&mut self.mailboxes.queues.ended);
            ended.append(&mut self.outbox.ended);
            if ended.is_empty() {
                return Ok(());
            }
            ended.into_iter().try_for_each(|ended| self.conclude_one(cx, ended))?;
        }
    }

    fn conclude_one(&mut self, cx: &mut Context, Ended { message, postmark, result }: Ended) -> Result<()> {
        let failure = result.as_ref().err().cloned();
        if let Some(reply_to) = &message.reply_to {
            let caller = message.id.origin();
            let (site, mailbox) = match reply_to {
                ReplyTo::Queue(address) => {
                    (address.site().unwrap_or(caller), Mailbox::Queue(address.queue().clone()))
                }
                _ => (caller, Mailbox::Replies),
            };
            let heading = Heading {
                site: site.clone(),
                mailbox,
                priority: message.priority,
                constraints: Constraints::default(),
            };
            let outcome = Some(Outcome::new(message.id.clone(), failure.clone()));
            let letter = Letter { content: result.unwrap_or_default(), outcome, ..Letter::default() };
            let id = self.issue(cx, 1);
            self.send(cx, &heading, &Terms::plain(message.priority), &id, vec![letter])?;
        }
        let Some(cause) = failure else { return Ok(()) };
        let site = cx.site.clone();
        Sent::record(cx, &message.id, 1, &site, Position::Failed(cause.clone()))?;
        self.outbox.progressed = true;
        // These were asked for, by a sender or an operator.
        if matches!(cause, Failure::Cancelled | Failure::Dropped | Failure::Purged) {
            return Ok(());
        }
        self.dead.add(cx, &message, postmark, cause)
    }
}
