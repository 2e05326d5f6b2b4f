//! Where lanes end: a site's queues, and its store of replies.

use serde_json::json;
use tracing::warn;
use waypost_mcl::{Address, Full, Place, Priority, Refusal};

use super::bodies::BodyId;
use super::context::Context;
use super::events::Event;
use super::parcel::{Letter, Life, Mailbox, Source};
use super::queue::Queues;
use super::replies::Replies;
use super::room::Flow;
use super::store::Result;

/// A run of letters on its way into a mailbox, which takes over one share of their body.
pub(crate) struct Entry<'a> {
    pub(crate) source: Source,
    pub(crate) priority: Priority,
    pub(crate) life: Life,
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
        let name = cx.settings.resolve(name);
        let flow = cx.local(Mailbox::Queue(name.clone()));
        // An empty queue always takes something, or parcels that wait for it could keep it full for ever.
        if (self.queues.is_empty(name) || cx.admits(&flow, priority)) && !self.queues.is_inheriting(cx, name)
        {
            self.queues.room_for(cx, name, sizes)
        } else {
            Err(over_share(cx, &flow))
        }
    }

    /// Has a queue that is over its share of the room drop its oldest messages, if it is set to do so. A temporary queue
    /// does so for publications whatever its settings, so that its subscriber never holds a publisher back.
    pub(crate) fn make_room(
        &mut self,
        cx: &mut Context,
        mailbox: &Mailbox,
        priority: Priority,
        is_publication: bool,
    ) -> Result<()> {
        let Mailbox::Queue(name) = mailbox else { return Ok(()) };
        let name = cx.settings.resolve(name).clone();
        let dropped = self.queues.make_room(cx, &name, priority, is_publication && name.is_temporary())?;
        if dropped > 0 {
            // Whoever waits for the rest must be looked at again.
            cx.room.freed |= cx.should_pause();
            note_dropped(cx, &Address::new(name, Some(cx.site.clone())), dropped);
        }
        Ok(())
    }

    /// Whether the mailbox's own limits would leave room after so many more messages and bytes.
    pub(crate) fn would_take(&self, cx: &Context, mailbox: &Mailbox, messages: u64, bytes: u64) -> bool {
        match mailbox {
            Mailbox::Queue(name) => self.queues.would_take(cx, cx.settings.resolve(name), messages, bytes),
            Mailbox::Replies => true,
        }
    }

    /// Why a queue that has room for some of these messages has none for them all.
    pub(crate) fn too_small(&self, cx: &Context, mailbox: &Mailbox, sizes: &[usize]) -> Refusal {
        let full = if let Mailbox::Queue(name) = mailbox {
            self.queues.excess_after(cx, cx.settings.resolve(name), sizes)
        } else {
            None
        };
        full.map_or_else(|| over_share(cx, &cx.local(mailbox.clone())), Refusal::Full)
    }

    /// Returns the place of the first letter, if the mailbox is a queue.
    pub(crate) fn enter(
        &mut self,
        cx: &mut Context,
        mailbox: &Mailbox,
        entry: Entry<'_>,
    ) -> Result<Option<Place>> {
        match mailbox {
            Mailbox::Queue(name) => {
                let name = cx.settings.resolve(name).clone();
                self.queues.enter(cx, &name, entry).map(Some)
            }
            Mailbox::Replies => self.replies.enter(cx, &entry).map(|()| None),
        }
    }

    /// Enters as many best-effort letters as there is room for.
    pub(crate) fn enter_fleeting(
        &mut self,
        cx: &mut Context,
        mailbox: &Mailbox,
        source: &Source,
        priority: Priority,
        life: Life,
        letters: &[Letter],
    ) -> Result<()> {
        let Mailbox::Queue(name) = mailbox else { return Ok(()) };
        let name = &cx.settings.resolve(name).clone();
        let mut plain = letters.iter().filter(|letter| letter.reply_to.is_none());
        if self.queues.is_stream(cx, name) {
            // A stream has nowhere to keep them but its log. Nobody waits for that write.
            let letters: Vec<_> = plain.cloned().collect();
            let sizes = letters.iter().map(|letter| letter.content.size());
            if !letters.is_empty()
                && !cx.is_congested()
                && self.room_for(cx, mailbox, priority, sizes).is_ok()
            {
                let body = cx.bodies.add(&mut cx.store, &Letter::write_all(&letters));
                let entry =
                    Entry { source: source.clone(), priority, life, body, start: 0, letters: &letters };
                self.queues.enter(cx, name, entry)?;
            }
            return Ok(());
        }
        plain.try_for_each(|letter| {
            self.queues.enter_fleeting(cx, name, letter.to_message(source, priority), life)
        })
    }
}

/// What to tell a sender when a flow has had its share of the room.
pub(crate) fn over_share(cx: &Context, flow: &Flow) -> Refusal {
    let (held, free) = (cx.room.held(flow), cx.room.free());
    Refusal::Full(match &flow.mailbox {
        _ if cx.room.dead_letters > cx.settings.max_bytes / 2 => {
            Full::DeadLetters { held: cx.room.dead_letters }
        }
        _ if cx.room.is_short_of_disk() => Full::Disk { free },
        Mailbox::Queue(queue) => {
            Full::Share { to: Address::new(queue.clone(), Some(flow.site.clone())), held, free }
        }
        Mailbox::Replies => Full::Replies { held, free },
    })
}

/// Reports that messages for a queue have been dropped, because it had used up its share of this site's room.
pub(crate) fn note_dropped(cx: &mut Context, to: &Address, messages: u64) {
    if cx.may_warn() {
        warn!(%to, messages, "dropping messages for a queue that has used up its share of this site's room");
    }
    cx.announce(Event::QueueFull, json!({ "queue": to.queue(), "at": to.site() }));
}

/// Somebody has to wait for room.
pub(crate) fn announce_full(cx: &mut Context, full: &Full) {
    let queue = match full {
        Full::QueueMessages(queue, _) | Full::QueueBytes(queue, _) => {
            Address::new(queue.clone(), Some(cx.site.clone()))
        }
        Full::Share { to, .. } | Full::Subscriber { to, .. } => to.clone(),
        _ => return,
    };
    cx.announce(Event::QueueFull, json!({ "queue": queue.queue(), "at": queue.site() }));
}
