//! Where lanes end: a site's queues, and its store of replies.

use waypost_mcl::{Address, Full, Priority, Refusal};

use super::bodies::BodyId;
use super::context::Context;
use super::parcel::{Letter, Mailbox, Source};
use super::queue::Queues;
use super::replies::Replies;
use super::room::Flow;
use super::store::Result;

/// A run of letters on its way into a mailbox, which takes over one share of their body.
pub(crate) struct Entry<'a> {
    pub(crate) source: Source,
    pub(crate) priority: Priority,
    pub(crate) body: BodyId,
    /// The index, in the body, of the first of `letters`.
    pub(crate) start: u32,
    pub(crate) letters: &'a [Letter],
}

pub(crate) struct Mailboxes {
    pub(crate) queues: Queues,
    pub(crate) replies: Replies,
}

impl Mailboxes {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        Ok(Self { queues: Queues::recover(cx)?, replies: Replies::recover(cx)? })
    }

    /// How many messages of these sizes may enter now: at least one, or else why none may.
    pub(crate) fn room_for(
        &self,
        cx: &Context,
        mailbox: &Mailbox,
        priority: Priority,
        sizes: impl ExactSizeIterator<Item = usize>,
    ) -> std::result::Result<usize, Refusal> {
        // It is calls that wait for room in the reply store. Outcomes never do.
        let Mailbox::Queue(name) = mailbox else { return Ok(sizes.len()) };
        let flow = cx.local(mailbox.clone());
        // An empty queue always takes something, or parcels that wait for it could keep it full for ever.
        if self.queues.is_empty(name) || cx.admits(&flow, priority) {
            self.queues.room_for(cx, name, sizes)
        } else {
            Err(over_share(cx, &flow))
        }
    }

    /// Whether the mailbox's own limits would leave room after so many more messages and bytes.
    pub(crate) fn would_take(&self, cx: &Context, mailbox: &Mailbox, messages: u64, bytes: u64) -> bool {
        match mailbox {
            Mailbox::Queue(name) => self.queues.would_take(cx, name, messages, bytes),
            Mailbox::Replies => true,
        }
    }

    pub(crate) fn enter(&mut self, cx: &mut Context, mailbox: &Mailbox, entry: Entry<'_>) -> Result<()> {
        match mailbox {
            Mailbox::Queue(name) => {
                self.queues.enter(cx, name, entry);
                Ok(())
            }
            Mailbox::Replies => self.replies.enter(cx, &entry),
        }
    }
}

/// What to tell a sender when a flow has had its share of the room.
pub(crate) fn over_share(cx: &Context, flow: &Flow) -> Refusal {
    let (held, free) = (cx.room.held(flow), cx.room.free());
    Refusal::Full(match &flow.mailbox {
        Mailbox::Queue(queue) => {
            Full::Share { to: Address::new(queue.clone(), Some(flow.site.clone())), held, free }
        }
        Mailbox::Replies => Full::Replies { held, free },
    })
}
