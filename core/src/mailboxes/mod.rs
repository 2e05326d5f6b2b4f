//! The places where messages arrive: a site's queues and streams, its reply store and its dead letters.
//!
//! The inbox enters messages from other sites here, and the broker enters this site's own. Both ask for space first,
//! since [`Mailboxes::enter`] never refuses. This module resolves aliases, and combines a queue's own limits with the
//! site's quota. Consumers and operators use [`Queues`], [`Replies`] and [`DeadLetters`] directly.

pub(crate) mod dead_letters;
pub(crate) mod queues;
pub(crate) mod replies;

use serde_json::json;
use tracing::warn;
use waypost_mcl::{Address, Full, Place, Priority, QueueName, Refusal};

use crate::model::{Entry, Event, Flow, Life, Mailbox, Result, Source, StoredMessage};
use crate::state::audit::Step;
use crate::txn::Txn;
use dead_letters::DeadLetters;
pub(crate) use dead_letters::DeadRow;
pub(crate) use queues::{BEST_EFFORT, Hold, LeaseOwner, Queues, Registration, Silence, Turn};
pub(crate) use replies::Replies;

pub(crate) struct Mailboxes {
    pub(crate) queues: Queues,
    pub(crate) replies: Replies,
    pub(crate) dead: DeadLetters,
}

impl Mailboxes {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        Ok(Self {
            queues: Queues::recover(tx)?,
            replies: Replies::recover(tx)?,
            dead: DeadLetters::recover(tx)?,
        })
    }

    /// How many messages of these sizes there is space for: at least one, or else why there is none.
    pub(crate) fn space_for(
        &self,
        tx: &Txn,
        mailbox: &Mailbox,
        priority: Priority,
        sizes: impl ExactSizeIterator<Item = u64>,
    ) -> Result<usize, Refusal> {
        // An outcome is never refused. When the reply store is full, new requests wait instead.
        let Mailbox::Queue(name) = mailbox else { return Ok(sizes.len()) };
        let name = tx.settings.resolve(name);
        let flow = tx.quota.local(Mailbox::Queue(name.clone()));
        // An empty queue always takes something, or the parcels that wait for it could use up its quota for ever.
        let is_within_quota = self.queues.is_empty(name) || tx.quota.admits(&flow, priority, true);
        if !is_within_quota || self.queues.awaits_handover(&tx.settings, name) {
            return Err(over_quota(tx, &flow));
        }
        self.queues.space_for(tx, name, sizes)
    }

    /// Drops the oldest messages of a queue that is over its quota, if the queue is set to drop them. A temporary queue
    /// drops old publications for new ones whatever its settings, so that its subscriber never blocks a publisher.
    pub(crate) fn make_space(
        &mut self,
        tx: &mut Txn,
        mailbox: &Mailbox,
        priority: Priority,
        is_publication: bool,
    ) -> Result<()> {
        let Mailbox::Queue(name) = mailbox else { return Ok(()) };
        let name = tx.settings.resolve(name).clone();
        let may_drop = self.queues.drops_oldest(tx, &name) || (is_publication && name.is_temporary());
        let dropped = if may_drop { self.queues.make_space(tx, &name, priority)? } else { 0 };
        if dropped > 0 {
            // If the step ended before enough was dropped, the waiting sender has to try again.
            tx.quota.freed |= tx.should_pause();
            note_dropped(tx, &Address::new(name, Some(tx.site.clone())), dropped);
        }
        Ok(())
    }

    /// Whether the mailbox's own limits would leave space after so many more messages and bytes.
    pub(crate) fn would_take(&self, tx: &Txn, mailbox: &Mailbox, messages: u64, bytes: u64) -> bool {
        let Mailbox::Queue(name) = mailbox else { return true };
        self.queues.would_take(tx, tx.settings.resolve(name), messages, bytes)
    }

    /// The refusal for messages that must enter together, when there is space for only some of them.
    pub(crate) fn batch_refusal(&self, tx: &Txn, mailbox: &Mailbox, sizes: &[u64]) -> Refusal {
        let name = mailbox.as_queue().map(|name| tx.settings.resolve(name));
        let full = name.and_then(|name| self.queues.excess_after(tx, name, sizes));
        full.map_or_else(|| over_quota(tx, &tx.quota.local(mailbox.clone())), Refusal::Full)
    }

    /// Adds messages to a mailbox. Returns the place of the first, if the mailbox is a queue.
    pub(crate) fn enter(&mut self, tx: &mut Txn, mailbox: &Mailbox, entry: Entry) -> Result<Option<Place>> {
        let Mailbox::Queue(name) = mailbox else { return self.replies.enter(tx, &entry).map(|()| None) };
        let name = tx.settings.resolve(name).clone();
        audit_arrival(tx, &name, &entry.source, entry.messages);
        self.queues.enter(tx, &name, entry).map(Some)
    }

    /// Adds best-effort messages to a queue. Requests are dropped, and so are messages for which there is no space.
    pub(crate) fn enter_best_effort(
        &mut self,
        tx: &mut Txn,
        mailbox: &Mailbox,
        source: &Source,
        priority: Priority,
        life: Life,
        messages: &[StoredMessage],
    ) -> Result<()> {
        let Mailbox::Queue(name) = mailbox else { return Ok(()) };
        let name = &tx.settings.resolve(name).clone();
        audit_arrival(tx, name, source, messages);
        let one_way = messages.iter().filter(|stored| stored.reply_to.is_none());
        if !self.queues.is_stream(&tx.settings, name) {
            let mut messages = one_way.map(|stored| stored.to_message(source, priority));
            return messages.try_for_each(|message| self.queues.keep_in_memory(tx, name, (message, life)));
        }
        // A stream keeps messages only in its log, so these are stored. Nobody waits for the commit.
        let messages: &[_] = &Vec::from_iter(one_way.cloned());
        let sizes = messages.iter().map(|stored| stored.content.full_size());
        if messages.is_empty() || tx.is_congested() || self.space_for(tx, mailbox, priority, sizes).is_err() {
            return Ok(());
        }
        let body = tx.store.add_body(StoredMessage::write_all(messages));
        let entry = Entry { source: source.clone(), priority, life, body, start: 0, messages };
        self.queues.enter(tx, name, entry).map(drop)
    }
}

fn audit_arrival(tx: &mut Txn, queue: &QueueName, source: &Source, messages: &[StoredMessage]) {
    if tx.settings.is_audited(&queue.without_group()) {
        let to = Address::new(queue.clone(), Some(tx.site.clone()));
        messages.iter().for_each(|message| tx.audit_message(Step::Arrived, &to, source, message));
    }
}

/// The refusal for a sender whose flow has used up its quota. It names the likeliest cause.
pub(crate) fn over_quota(tx: &Txn, flow: &Flow) -> Refusal {
    let (held, free) = (tx.quota.held(flow), tx.quota.free());
    let dead_letters = tx.quota.dead_letters;
    let address = |queue| Address::new(queue, Some(flow.site.clone()));
    Refusal::Full(match &flow.mailbox {
        _ if dead_letters > tx.settings.max_bytes / 2 => Full::DeadLetters { held: dead_letters },
        _ if tx.quota.is_short_of_disk() => Full::Disk { free },
        Mailbox::Queue(queue) => Full::Quota { to: address(queue.clone()), held, free },
        Mailbox::Replies => Full::Replies { held, free },
    })
}

/// Logs and announces that messages for a queue were dropped, because the queue had used up its quota at this site.
pub(crate) fn note_dropped(tx: &mut Txn, to: &Address, messages: u64) {
    if tx.may_warn() {
        warn!(%to, messages, "dropping messages for a queue that has used up its quota at this site");
    }
    tx.announce(Event::QueueFull, json!({ "queue": to.queue(), "at": to.site() }));
}

/// Announces that messages have to wait for space, if the limit that stops them belongs to one queue.
pub(crate) fn announce_full(tx: &mut Txn, full: &Full) {
    let (queue, site) = match full {
        Full::QueueMessages(queue, _) | Full::QueueBytes(queue, _) => (queue, Some(&tx.site)),
        Full::Quota { to, .. } | Full::Subscriber { to, .. } => (to.queue(), to.site()),
        _ => return,
    };
    tx.announce(Event::QueueFull, json!({ "queue": queue, "at": site }));
}
