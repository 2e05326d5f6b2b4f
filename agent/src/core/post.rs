//! The site's post office: all that holds messages, and the one way in which a new message gets there.

use waypost_mcl::limits::BATCH;
use waypost_mcl::{Content, MessageId, Outcome, Refusal, ReplyTo, wire};
use waypost_routing::Constraints;

use super::context::Context;
use super::dead::DeadLetters;
use super::inbox::Inbox;
use super::mailboxes::{self, Entry, Mailboxes};
use super::outbox::{Heading, Outbox};
use super::parcel::{Letter, Mailbox, Source};
use super::queue::Ended;
use super::relay::Relay;
use super::replies::Replies;
use super::store::Result;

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

    /// How many of a client's messages there is room for: at least one, or else why none.
    pub(crate) fn room_for<'a>(
        &self,
        cx: &Context,
        heading: &Heading,
        reply_to: Option<&ReplyTo>,
        messages: impl Iterator<Item = &'a Content>,
    ) -> std::result::Result<usize, Refusal> {
        let replies = cx.local(Mailbox::Replies);
        if reply_to == Some(&ReplyTo::Caller)
            && cx.room.held(&replies) > 0
            && !cx.admits(&replies, heading.priority)
        {
            return Err(mailboxes::over_share(cx, &replies));
        }
        // Room is granted a parcel at a time, so that no flow goes far beyond its share.
        let mut left = cx.settings.limits.parcel_bytes;
        let mut sizes = Vec::new();
        for size in messages.take(BATCH).map(Content::size) {
            if size > left && !sizes.is_empty() {
                break;
            }
            left = left.saturating_sub(size);
            sizes.push(size);
        }
        let flow = heading.flow();
        let over_share = || mailboxes::over_share(cx, &flow);
        if heading.site != cx.site {
            cx.admits(&flow, heading.priority).then_some(sizes.len()).ok_or_else(over_share)
        } else if cx.room.has_reserve() {
            self.mailboxes.room_for(cx, &heading.mailbox, heading.priority, sizes.into_iter())
        } else {
            Err(over_share())
        }
    }

    /// Gives messages their ids, and puts them on their way. Returns the id of the first.
    pub(crate) fn send(
        &mut self,
        cx: &mut Context,
        heading: &Heading,
        reply_to: Option<&ReplyTo>,
        messages: impl Iterator<Item = (Content, Option<Outcome>)>,
    ) -> Result<MessageId> {
        let first = MessageId::new(cx.site.clone(), cx.epoch, self.counter + 1);
        let letter = |(content, outcome)| {
            self.counter += 1;
            Letter { counter: self.counter, content, reply_to: reply_to.cloned(), outcome }
        };
        let letters: Vec<_> = messages.map(letter).collect();
        if reply_to == Some(&ReplyTo::Caller) {
            (0..letters.len() as u64).for_each(|n| Replies::expect(cx, &first.later(n), &heading.site));
        }
        if heading.site != cx.site {
            self.outbox.post(cx, &mut self.relay, heading, &letters)?;
            return Ok(first);
        }
        let mut encoded = Vec::new();
        letters.iter().for_each(|letter| wire::encode_into(&mut encoded, letter));
        let body = cx.bodies.add(&mut cx.store, &encoded);
        let letters = cx.bodies.remember(body, encoded.len(), letters);
        let source = Source { origin: cx.site.clone(), epoch: cx.epoch, hops: 0, late: false };
        let entry = Entry { source, priority: heading.priority, body, start: 0, letters: &letters };
        self.mailboxes.enter(cx, &heading.mailbox, entry)?;
        Ok(first)
    }

    /// Sends a request's outcome, and makes a dead letter of what failed, in the commit that settles it.
    ///
    /// An outcome is never refused for want of room: the work is done, and two full sites that owed each
    /// other replies would otherwise both stop.
    pub(crate) fn conclude(&mut self, cx: &mut Context, ended: Ended) -> Result<()> {
        let Ended { queue, message, result } = ended;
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
            let outcome = Outcome::new(message.id.clone(), failure.clone());
            self.send(cx, &heading, None, [(result.unwrap_or_default(), Some(outcome))].into_iter())?;
        }
        if let Some(cause) = failure {
            self.dead.add(cx, queue, message, cause);
        }
        Ok(())
    }
}
