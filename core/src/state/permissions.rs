//! Decides which sites may put messages into this site's mailboxes, and which may be given this site's messages.
//!
//! The `allow_from` and `allow_to` lists decide wherever one applies. Where none does, every site is allowed, except
//! that leaves are kept apart from each other, and that no leaf is given the events of other sites. No list lets a
//! relay-only site send or receive. A message is judged by the origin that signed it, whichever neighbour it came from.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::settings::{Permission, Settings};
use waypost_mcl::{Address, Outcome, QueueName, ReplyTo, Topic};
use waypost_routing::{SiteName, Time};

use crate::mesh::{Directory, Mesh, Release};
use crate::model::{Mailbox, Result, StoredMessage};
use crate::store::{Key, Table};
use crate::txn::Txn;

/// How long after a leaf's last request it still takes the callee's replies into the queue that the request named.
const REPLIES_TAKEN_FOR: Duration = Duration::from_hours(366 * 24);

/// How old the row of a reply queue must be before another request renews it. This saves a write for each request.
const RENEW_AFTER: Duration = Duration::from_hours(24);

/// Whether this site publishes on a topic to another site.
pub(crate) fn may_publish_to(settings: &Settings, mesh: &Mesh, topic: &Topic, to: &SiteName) -> bool {
    let by_default = if topic.is_for_events() { !mesh.is_other_leaf(to) } else { !mesh.is_kept_apart(to) };
    // A topic that its destination cannot read would block the lane for good.
    let is_readable = topic.fits_first_release() || mesh.membership.release(to) == Some(Release::Current);
    is_readable && !mesh.is_barred(to) && settings.topic_allows_to(topic, to).or(by_default)
}

/// Whether this site shows its health to another site. The config allows that as it would an event.
///
/// An asker of release 0.1.0 gets a plain answer. By default it must be a neighbour, or any relay could ask in its name.
pub(crate) fn may_see_health(settings: &Settings, mesh: &Mesh, asker: &SiteName, is_neighbour: bool) -> bool {
    let by_default = !mesh.is_other_leaf(asker) && (is_neighbour || !mesh.is_sent_plain(asker));
    let topic = "waypost.health".parse().expect("that is a valid topic");
    !mesh.is_relay_only(asker) && settings.topic_allows_to(&topic, asker).or(by_default)
}

/// Whether this site carries out the orders of a site, which may be itself.
pub(crate) fn takes_orders_from(settings: &Settings, mesh: &Mesh, site: &SiteName) -> bool {
    settings.remote_admin && mesh.membership.appointment(site).is_some()
}

/// Whether this site may choose another site for a message that names a queue and no site.
pub(crate) fn may_choose(settings: &Settings, mesh: &Mesh, queue: &QueueName, site: &SiteName) -> bool {
    !mesh.is_barred(site) && settings.queue_allows_to(queue, site).or(!mesh.is_kept_apart(site))
}

/// This site's queues with a subscription whose pattern matches a topic, whatever its filter.
pub(super) fn local_watchers(
    tx: &Txn,
    directory: &Directory,
    topic: &Topic,
) -> impl Iterator<Item = QueueName> {
    let is_here = |watcher: &Address| watcher.site() == Some(&tx.site);
    directory.watchers(topic).filter(is_here).map(|watcher| watcher.queue().clone())
}

/// What one origin may put into one mailbox.
pub(crate) struct Admission<'a> {
    tx: &'a Txn,
    mesh: &'a Mesh,
    /// The queue, unless the mailbox is the store of replies.
    queue: Option<&'a QueueName>,
    origin: &'a SiteName,
    by_queue: Permission,
    is_kept_apart: bool,
    /// Whether this leaf has asked the origin, which is another leaf, to reply to the queue.
    was_asked_to_reply: bool,
}

impl<'a> Admission<'a> {
    pub(crate) fn of(
        tx: &'a Txn,
        mesh: &'a Mesh,
        mailbox: &'a Mailbox,
        origin: &'a SiteName,
    ) -> Result<Self> {
        let (settings, queue, is_kept_apart) = (&tx.settings, mailbox.as_queue(), mesh.is_kept_apart(origin));
        let by_queue = queue.map_or(Permission::Allowed, |queue| settings.allow_from_of(queue).judge(origin));
        let was_asked_to_reply = match queue.filter(|_| is_kept_apart) {
            Some(queue) => tx.store.get::<ReplyQueue>(&ReplyQueue::key(queue, origin))?.is_some(),
            None => false,
        };
        Ok(Self { tx, mesh, queue, origin, by_queue, is_kept_apart, was_asked_to_reply })
    }

    /// Whether a message may enter the mailbox.
    pub(crate) fn allows(&self, StoredMessage { topic, outcome, reply_to, .. }: &StoredMessage) -> bool {
        if self.mesh.is_barred(self.origin) {
            return false;
        }
        if self.is_for_admins() {
            // Any site can have an admin site send it a publication or an outcome, but none of those is a call.
            let is_call = topic.is_none() && outcome.is_none() && *reply_to == Some(ReplyTo::Caller);
            return is_call && takes_orders_from(&self.tx.settings, self.mesh, self.origin);
        }
        let Some(queue) = self.queue else {
            // The store of replies also takes outcomes that it does not expect, but not from another leaf. If the row
            // cannot be read, the store of replies reports that.
            let row =
                |outcome: &Outcome| self.tx.store.get_bytes(&Table::Replies.key().message(&outcome.request));
            return !self.is_kept_apart || !matches!(outcome.as_ref().map(row), Some(Ok(None)));
        };
        let by_topic = topic.as_ref().map(|topic| self.by_topic(queue, topic));
        let permission = self.by_queue.max(by_topic.unwrap_or(Permission::Unset));
        let Some(caller) = outcome.as_ref().map(|outcome| outcome.request.origin()) else {
            return permission.or(!self.is_kept_apart);
        };
        let answers_own_request = self.was_asked_to_reply && caller == self.mesh.site();
        // A caller chooses where its reply goes, and must not use that to reach a queue that it may not send to.
        let for_caller = self.tx.settings.allow_from_of(queue).judge(caller);
        permission.or(!self.is_kept_apart || answers_own_request)
            && for_caller.or(!self.mesh.is_kept_apart(caller))
    }

    fn is_for_admins(&self) -> bool {
        self.queue.is_some_and(QueueName::is_for_admins)
    }

    /// What a topic's lists say. The origin chooses the queue, so they open only a queue that subscribes to the topic.
    fn by_topic(&self, queue: &QueueName, topic: &Topic) -> Permission {
        let Txn { settings, .. } = self.tx;
        let subscribes =
            || local_watchers(self.tx, &self.mesh.directory, topic).any(|it| it == *settings.resolve(queue));
        match settings.topic_allows_from(topic, self.origin) {
            Permission::Allowed if self.is_kept_apart && !subscribes() => Permission::Unset,
            permission => permission,
        }
    }

    /// Whether some message could be allowed. The parts of a large body may arrive before their message does.
    pub(crate) fn may_allow_any(&self) -> bool {
        let may_publish =
            || self.tx.settings.topics.iter().any(|it| it.allow_from.judge(self.origin).or(false));
        let by_default = !self.is_kept_apart || self.was_asked_to_reply || may_publish();
        !self.mesh.is_barred(self.origin) && !self.is_for_admins() && self.by_queue.or(by_default)
    }

    /// Checks the leading messages. Returns `Ok` with the number in a row that may enter the mailbox, or `Err` with the
    /// number in a row that may not.
    pub(crate) fn leading(&self, messages: &[StoredMessage]) -> Result<usize, usize> {
        let is_allowed = messages.first().is_none_or(|first| self.allows(first));
        let count = messages.iter().take_while(|message| self.allows(message) == is_allowed).count();
        if is_allowed { Ok(count) } else { Err(count) }
    }
}

/// The row which says that a leaf has named one of its queues as the reply address of a request to another leaf.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReplyQueue {
    pub(crate) queue: QueueName,
    asked_at: Time,
}

impl ReplyQueue {
    fn key(queue: &QueueName, callee: &SiteName) -> Key {
        Table::ReplyQueues.key().name(queue.ascii()).name(callee.ascii())
    }

    /// Lets the replies of `callee` into a queue, if the two sites are kept apart.
    pub(crate) fn open(tx: &mut Txn, mesh: &Mesh, queue: &QueueName, callee: &SiteName) -> Result<()> {
        if *callee == SiteName::ANY || !mesh.is_kept_apart(callee) {
            return Ok(());
        }
        let key = Self::key(queue, callee);
        if tx.store.get::<Self>(&key)?.is_none_or(|row| tx.now.since(row.asked_at) >= RENEW_AFTER) {
            tx.store.put(key, &Self { queue: queue.clone(), asked_at: tx.now });
        }
        Ok(())
    }

    /// Whether no more replies are expected. A temporary queue's row lasts only for as long as the queue `exists`.
    pub(crate) fn has_lapsed(&self, now: Time, exists: bool) -> bool {
        let is_gone = self.queue.is_temporary() && !exists;
        now.since(self.asked_at) >= if is_gone { RENEW_AFTER } else { REPLIES_TAKEN_FOR }
    }
}

impl Txn {
    /// Records in the audit log that so many messages from `origin` were not allowed into a mailbox.
    pub(crate) fn audit_not_allowed(&mut self, mailbox: &Mailbox, origin: &SiteName, count: usize) {
        let Mailbox::Queue(queue) = mailbox else { return };
        let noun = if count == 1 { "message" } else { "messages" };
        let why = match queue.is_for_admins() {
            true => "the site is no admin site, or remote_admin is off here",
            false => "the site is not in allow_from, or one end is relay-only",
        };
        self.audit_refusal(origin, format!("{count} {noun} for {queue}: {why}"));
    }
}
