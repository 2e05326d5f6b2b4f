//! The broker: the places where a message can be at this site, and the one way into them.
//!
//! A message for another site goes into the outbox, or straight to the forwarder if it is best effort. A message for
//! this site enters its mailbox. Callers check for space first, because some messages are never refused.

use waypost_mcl::limits::BATCH;
use waypost_mcl::{Address, MessageId, QueueName, Refusal, ReplyTo};
use waypost_routing::{Router, Time};

use super::rules::Rules;
use crate::forward::Forwarder;
use crate::inbox::Inbox;
use crate::mailboxes::{Mailboxes, Replies, over_quota};
use crate::mesh::{Advertisement, Directory, Mesh};
use crate::model::{Effect, Entry, LaneKey, Life, Result, SendOptions, Source, StoredMessage, Target};
use crate::outbox::{Egress, Outbox, Shedding};
use crate::state::audit::Step;
use crate::state::{Lists, Position, ReplyQueue, Sent, Uploads, contracts, retained, sharing};
use crate::txn::Txn;

/// What [`Broker::submit`] records, so that messages can be traced, cancelled and confirmed by their ids.
pub(crate) enum Tracking<'a> {
    /// The messages are new. With `for_several`, each copy gets its own row. A row's age counts from `kept_from`.
    New { for_several: bool, kept_from: Time },
    /// The message is sent again with the same id. This is its previous address.
    Resent(&'a Address),
    /// The message is a retained value, and is sent to a later subscription.
    Replayed,
    /// Nobody can ask about the message: it is an outcome or a withdrawal.
    None,
}

pub(crate) struct Broker {
    pub(crate) outbox: Outbox,
    pub(crate) forwarder: Forwarder,
    pub(crate) inbox: Inbox,
    pub(crate) mailboxes: Mailboxes,
    pub(crate) uploads: Uploads,
    pub(crate) lists: Lists,
    pub(crate) rules: Rules,
    /// How many messages have been given an id in this epoch.
    issued: u64,
}

impl Broker {
    pub(crate) fn recover(tx: &mut Txn, mesh: &mut Mesh) -> Result<Self> {
        let mut broker = Self {
            outbox: Outbox::recover(tx, mesh)?,
            forwarder: Forwarder::recover(tx, &mesh.router)?,
            inbox: Inbox::recover(tx)?,
            mailboxes: Mailboxes::recover(tx)?,
            uploads: Uploads::recover(tx)?,
            lists: Lists::recover(&tx.store)?,
            rules: Rules::new(&tx.settings),
            issued: 0,
        };
        mesh.directory.rolled_back().for_each(|site| broker.outbox.check_settled(tx, site.clone()));
        tx.quota.charge_site(retained::totals(&tx.store)?.cost);
        sharing::recover(tx)?;
        Ok(broker)
    }

    /// How many messages of these sizes there is space for: at least one, or else why there is none.
    pub(crate) fn space_for(
        &self,
        tx: &Txn,
        router: &Router,
        lane_key: &LaneKey,
        sizes: &[u64],
    ) -> Result<usize, Refusal> {
        let (flow, is_local) = (lane_key.flow(), lane_key.site == tx.site);
        if !is_local && tx.quota.admits(&flow, lane_key.priority, router.knows(&lane_key.site)) {
            Ok(sizes.len())
        } else if is_local && tx.quota.has_reserve() && tx.quota.dead_letters < tx.settings.max_bytes {
            self.mailboxes.space_for(tx, &lane_key.mailbox, lane_key.priority, sizes.iter().copied())
        } else {
            Err(over_quota(tx, &flow))
        }
    }

    /// Frees space for a queue that is over its quota, by dropping the oldest of the messages that may be dropped.
    pub(super) fn make_space(
        &mut self,
        tx: &mut Txn,
        directory: &Directory,
        lane_key: &LaneKey,
        is_publication: bool,
    ) -> Result<()> {
        if lane_key.site == tx.site {
            return self.mailboxes.make_space(tx, &lane_key.mailbox, lane_key.priority, is_publication);
        }
        let drops_oldest = |queue: &QueueName| {
            queue.is_temporary() || directory.has(&lane_key.site, &Advertisement::DropsOldest(queue.clone()))
        };
        let sheds_oldest = is_publication && lane_key.mailbox.as_queue().is_some_and(drops_oldest);
        let shedding = if sheds_oldest { Shedding::Oldest } else { Shedding::Expired };
        self.outbox.shed(tx, &mut self.forwarder, lane_key, shedding)
    }

    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    /// Gives consecutive ids to `count` new messages, and returns the first.
    pub(crate) fn issue(&mut self, tx: &Txn, count: usize) -> MessageId {
        let first = MessageId::new(tx.site.clone(), tx.epoch, self.issued + 1);
        self.issued += count as u64;
        first
    }

    /// Sends messages to every target. Their ids count up from `first`, and they all have the same order key or none.
    pub(crate) fn submit(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        targets: &[Target],
        (first, mut messages): (&MessageId, Vec<StoredMessage>),
        tracking: Tracking<'_>,
    ) -> Result<()> {
        assert!((1..=BATCH).contains(&messages.len()), "messages are submitted in batches");
        for (offset, message) in (0..).zip(&mut messages) {
            message.counter = first.counter() + offset;
            message.epoch = Some(first.epoch()).filter(|&epoch| epoch != tx.epoch);
            if let (Some(ReplyTo::Caller), [target]) = (&message.reply_to, targets) {
                Replies::expect(&mut tx.store, &first.later(offset), &target.lane_key.site)?;
            }
        }
        let StoredMessage { content, topic, retained, outcome, reply_to, .. } = &messages[0];
        if let Some(ReplyTo::Queue(to)) = reply_to
            && to.site() == Some(&tx.site)
        {
            targets
                .iter()
                .try_for_each(|target| ReplyQueue::open(tx, mesh, to.queue(), &target.lane_key.site))?;
        }
        if let Some(large) = &content.large {
            self.uploads.finish(tx, large)?;
        }
        let source = Source::local(first.origin(), tx.epoch);
        for Target { lane_key, .. } in targets {
            if tx.audits(&lane_key.mailbox) {
                messages
                    .iter()
                    .for_each(|it| tx.audit_message(Step::Accepted, &lane_key.address(), &source, it));
            }
        }
        let ids = (first, messages.len() as u64);
        let (published, retained, is_outcome) = (topic.is_some(), retained.is_some(), outcome.is_some());
        let (local, remote): (Vec<_>, _) = targets.iter().partition(|target| target.lane_key.site == tx.site);
        let mut placed = self.send_remote(tx, mesh, remote, &messages)?;
        placed.extend(self.enter(tx, &mesh.directory, local, &source, messages)?);
        match tracking {
            Tracking::New { for_several, kept_from } => {
                let mut copies = Vec::new();
                for (lane_key, position) in placed {
                    let copy = for_several.then(|| lane_key.address());
                    Sent::new(ids, copy.as_ref(), &lane_key.site, position, kept_from).add(&mut tx.store)?;
                    copies.extend(copy);
                }
                if for_several && (targets.is_empty() || !copies.is_empty()) {
                    let position = Position::Copies { queues: copies.into(), published, retained };
                    Sent::new(ids, None, &tx.site, position, kept_from).add(&mut tx.store)?;
                }
            }
            Tracking::Resent(was) if !is_outcome => {
                // The message may have entered a queue of this site, while its sender waits to hear so.
                tx.raise(Effect::Progressed);
                for (lane_key, position) in placed {
                    Sent::moved(tx, first, (was, &lane_key.address()), position)?;
                }
            }
            Tracking::Replayed => {
                for (lane_key, position) in placed {
                    Sent::record(tx, first, Some(&lane_key.address()), &lane_key.site, position)?;
                }
            }
            Tracking::Resent(_) | Tracking::None => {}
        }
        Ok(())
    }

    /// Sends messages to queues at other sites. Returns the position of the first in each lane.
    fn send_remote<'a>(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        targets: Vec<&'a Target>,
        messages: &[StoredMessage],
    ) -> Result<Placed<'a>> {
        let (best_effort, assured): (Vec<_>, Vec<_>) = targets.into_iter().partition(|it| it.best_effort);
        if !best_effort.is_empty() {
            self.forwarder.send_best_effort(tx, mesh, &best_effort, messages);
        }
        if assured.is_empty() {
            return Ok(Vec::new());
        }
        let out = &mut Egress { tx, mesh, forwarder: &mut self.forwarder };
        let firsts = self.outbox.add(out, &assured, messages)?;
        let positions = firsts.into_iter().map(|(lane, number)| Position::Lane(lane, number));
        Ok(assured.into_iter().map(|target| &target.lane_key).zip(positions).collect())
    }

    /// Puts messages into mailboxes of this site, which share one body. Returns the first's position in each queue.
    fn enter<'a>(
        &mut self,
        tx: &mut Txn,
        directory: &Directory,
        targets: Vec<&'a Target>,
        source: &Source,
        messages: Vec<StoredMessage>,
    ) -> Result<Placed<'a>> {
        let now = tx.now;
        let life = |options: &SendOptions| Life { born: now - options.age, ttl: options.ttl };
        let (best_effort, assured): (Vec<_>, Vec<_>) = targets.into_iter().partition(|it| it.best_effort);
        for Target { lane_key, options, .. } in best_effort {
            let (priority, life) = (options.priority, life(options));
            self.mailboxes.enter_best_effort(tx, &lane_key.mailbox, source, priority, life, &messages)?;
        }
        let mut placed = Vec::new();
        if assured.is_empty() {
            return Ok(placed);
        }
        let body = tx.store.add_body_for(StoredMessage::write_all(&messages), &messages[0].content)?;
        let messages = tx.store.cache_messages(body, messages);
        for Target { lane_key, options, .. } in assured {
            let (source, priority, life) = (source.clone(), options.priority, life(options));
            let entry = Entry { source, priority, life, body, start: 0, messages: &messages };
            if retained::should_enter(tx, directory, &lane_key.mailbox, &entry)? {
                contracts::arrived(tx, options, messages.len() as u64, Some(options.age));
                tx.store.share_body(body)?;
                let place = self.mailboxes.enter(tx, &lane_key.mailbox, entry)?;
                placed.extend(place.map(|place| (lane_key, Position::Queue(place))));
            }
        }
        tx.store.release_body(body).map(|()| placed)
    }
}

/// The position of a batch's first message, for each target that has stored the batch.
type Placed<'a> = Vec<(&'a LaneKey, Position)>;
