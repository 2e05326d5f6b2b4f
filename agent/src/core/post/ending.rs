//! How messages end: done, failed, expired or cancelled. A request that ends sends its outcome from here.

use waypost_mcl::headers::inherit_trace;
use waypost_mcl::{Address, Cancelled, Content, Failure, Message, MessageId, Outcome, Priority, ReplyTo};
use waypost_routing::Constraints;

use super::{Leg, Post, Terms};
use crate::core::alarms::Alarm;
use crate::core::context::Context;
use crate::core::dead::Postmark;
use crate::core::editions::Stamp;
use crate::core::outbox::Heading;
use crate::core::parcel::{Letter, Mailbox, Source};
use crate::core::register::{Position, Sent};
use crate::core::replies;
use crate::core::store::Result;
use crate::core::topics::{retained, withdrawing};

/// A message that has come to its end and needs more done: a request, or one that failed.
pub(crate) struct Ended {
    pub(crate) message: Message,
    pub(crate) postmark: Postmark,
    pub(crate) result: std::result::Result<Content, Failure>,
    /// If it is a reply that its destination had no room for: where its caller must be told so.
    pub(crate) unanswered: Option<Heading>,
    /// If it is a retained value or a withdrawal that did not reach its subscriber's site: its stamp.
    pub(crate) stamp: Option<Stamp>,
    /// Whether it is a withdrawal, which no application has sent as a message.
    pub(crate) is_withdrawal: bool,
}

impl Ended {
    pub(crate) fn new(
        message: Message,
        postmark: Postmark,
        result: std::result::Result<Content, Failure>,
    ) -> Self {
        Self { message, postmark, result, unanswered: None, stamp: None, is_withdrawal: false }
    }
}

impl Post {
    /// Of a message for several, it is the least that can be said of every copy.
    pub(crate) fn cancel(
        &mut self,
        cx: &mut Context,
        id: &MessageId,
        copy: Option<&Address>,
    ) -> Result<Option<Cancelled>> {
        let Some(sent) = Sent::find(cx, id, copy)? else { return Ok(None) };
        Ok(Some(match sent.position {
            Position::Lane(lane, number) => self.outbox.cancel(cx, &mut self.relay, lane, number)?,
            Position::Queue(place) if self.mailboxes.queues.cancel(cx, &place, id)? => Cancelled::Yes,
            Position::Failed(Failure::Cancelled) => Cancelled::Yes,
            Position::Queue(_) | Position::Failed(_) => Cancelled::TooLate,
            // Only a newer value takes its place, here and at the sites that keep a copy.
            Position::Copies { retained: true, .. } => Cancelled::TooLate,
            Position::Copies { queues: copies, .. } => {
                let each = copies
                    .iter()
                    .map(|copy| Ok(self.cancel(cx, id, Some(copy))?.unwrap_or(Cancelled::TooLate)));
                let each = each.collect::<Result<Vec<_>>>()?;
                let worse = [Cancelled::TooLate, Cancelled::OutcomeUnknown];
                worse.into_iter().find(|result| each.contains(result)).unwrap_or(Cancelled::Yes)
            }
        }))
    }

    /// Does what is due, as far as the next commit has room.
    pub(crate) fn ring_alarms(&mut self, cx: &mut Context) -> Result<()> {
        while !cx.should_pause()
            && let Some(alarm) = cx.pop_alarm()?
        {
            match &alarm {
                Alarm::KeptExpires(lane, first) => self.outbox.expire(cx, &mut self.relay, *lane, *first)?,
                Alarm::TicketExpires(transfer) => self.relay.bury(cx, *transfer)?,
                Alarm::RetainedExpires(topic, origin) => retained::expire(cx, topic, origin)?,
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
            ended.append(&mut self.mailboxes.replies.late);
            if ended.is_empty() {
                return Ok(());
            }
            ended.into_iter().try_for_each(|ended| self.conclude_one(cx, ended))?;
        }
    }

    pub(crate) fn is_concluded(&self) -> bool {
        self.mailboxes.queues.ended.is_empty()
            && self.outbox.ended.is_empty()
            && self.mailboxes.replies.late.is_empty()
    }

    /// Fails a request that is still awaited here, because its outcome will never come.
    pub(crate) fn give_up(&mut self, cx: &mut Context, request: &MessageId, cause: Failure) -> Result<()> {
        if replies::find(cx, request)?.is_none_or(|row| row.awaited_from().is_none()) {
            return Ok(());
        }
        let heading =
            Heading::new(cx.site.clone(), Mailbox::Replies, Priority::default(), Constraints::default());
        self.send_outcome(cx, heading, request, Content::default(), Some(cause))
    }

    fn conclude_one(&mut self, cx: &mut Context, ended: Ended) -> Result<()> {
        let Ended { message, postmark, result, unanswered, stamp, is_withdrawal } = ended;
        let failure = result.as_ref().err().cloned();
        if let Some(value) = message.topic.as_ref().zip(stamp) {
            withdrawing::after_failure(cx, self, value, &message.id, (&postmark.to, message.priority))?;
        }
        if is_withdrawal {
            return Ok(());
        }
        if let Some(reply_to) = &message.reply_to {
            let caller = message.id.origin();
            let (site, mailbox) = match reply_to {
                ReplyTo::Queue(address) => {
                    (address.site().unwrap_or(caller), Mailbox::Queue(address.queue().clone()))
                }
                _ => (caller, Mailbox::Replies),
            };
            let heading = Heading::new(site.clone(), mailbox, message.priority, Constraints::default());
            let mut content = result.unwrap_or_default();
            inherit_trace(&mut content, &message.content);
            self.send_outcome(cx, heading, &message.id, content, failure.clone())?;
        } else if let Some((heading, reply)) = unanswered.zip(message.outcome.as_ref()) {
            self.send_outcome(cx, heading, &reply.request, Content::default(), Some(Failure::ReplyTooLarge))?;
        }
        let Some(cause) = failure else { return Ok(()) };
        Sent::moved(cx, &message.id, (&postmark.to, &postmark.to), Position::Failed(cause.clone()))?;
        self.outbox.progressed = true;
        // These were asked for, by a sender or an operator, or by a subscriber that has left.
        let unwanted = matches!(cause, Failure::NoSuchQueue | Failure::NotAllowed)
            && message.topic.is_some()
            && postmark.to.queue().is_temporary();
        if unwanted
            || matches!(cause, Failure::Cancelled | Failure::Superseded | Failure::Dropped | Failure::Purged)
        {
            return Ok(());
        }
        if cause == Failure::ExpiredUnconfirmed {
            self.dead.count_drop(cx);
            return Ok(());
        }
        self.dead.add(cx, &message, postmark, cause)
    }

    fn send_outcome(
        &mut self,
        cx: &mut Context,
        heading: Heading,
        request: &MessageId,
        content: Content,
        failure: Option<Failure>,
    ) -> Result<()> {
        let outcome = Some(Outcome::new(request.clone(), failure));
        let letter = Letter { content, outcome, ..Letter::dated(cx) };
        let (id, terms) = (self.issue(cx, 1), Terms::plain(heading.priority));
        let Heading { site, mailbox, .. } = &heading;
        if *site == cx.site && cx.allowed(mailbox, site, std::slice::from_ref(&letter)).is_err() {
            cx.audit_turning_away(mailbox, request.origin(), 1);
            let letter = Letter { counter: id.counter(), ..letter };
            let outcome = letter.to_message(&Source::local(site, cx.epoch), heading.priority);
            return self.dead.add(cx, &outcome, heading.postmark(&terms), Failure::NotAllowed);
        }
        let legs = [Leg::assured(heading, terms)];
        self.place(cx, &legs, &id, vec![letter])?;
        if legs[0].heading.mailbox != Mailbox::Replies {
            self.outbox.hold_against(cx, &legs[0].heading, request.origin());
        }
        Ok(())
    }
}
