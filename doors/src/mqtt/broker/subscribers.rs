//! The sessions' subscriptions, and which sessions get a copy of each message. This module does no I/O.
//!
//! A session that ends with its connection is handed its copies in memory, as long as it keeps up. All other copies go
//! through the session's queue, and so through a commit.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Notify;
use tokio::time::Instant;
use waypost_config::filter::{Index, Subject};
use waypost_mcl::{Message, MessageId, Pattern, QueueName, SiteName, Topic};

use super::record::{ClientKey, SessionId, Wishes};
use crate::mqtt::codec::{Publish, QoS};
use crate::mqtt::filter::Filter;
use crate::mqtt::publication::CLIENT;

/// The most subscriptions of one session, and of all sessions together.
pub(super) const OF_SESSION: usize = 1000;
pub(super) const OF_SITE: usize = 200_000;

/// The publications that all sessions together may have in memory at one stage of their way, and the most for one session.
const IN_MEMORY: usize = 100_000;
const IN_MEMORY_OF_SESSION: usize = 4096;

/// The most bytes of bodies that one session is handed in memory.
const DIRECT_BYTES: usize = 2 << 20;

struct Subscription {
    wishes: Wishes,
    /// The last publication that a client had stored when the subscription was made. It may still be on its way here.
    since: Option<MessageId>,
    /// When the retained values are to be looked up, unless that has begun.
    lookup_at: Option<Instant>,
    /// The retained values that the subscription has lately been given, so that it gets none twice or out of order.
    given: HashMap<Topic, (MessageId, SystemTime)>,
}

impl Subscription {
    fn has_had(&self, message: &Message, topic: &Topic) -> bool {
        let is_before = |last: &MessageId| {
            (last.origin(), last.epoch()) == (message.id.origin(), message.id.epoch())
                && message.id.counter() <= last.counter()
        };
        let is_outdated_by = |(id, sent): &(MessageId, SystemTime)| {
            *id == message.id || (id.origin() == message.id.origin() && message.sent < *sent)
        };
        (self.since.as_ref().is_some_and(is_before) && message.content.header(CLIENT).is_some())
            || (message.retained && self.given.get(topic).is_some_and(is_outdated_by))
    }
}

pub(super) struct Subscriber {
    key: ClientKey,
    /// Whether a lookup has ended since the session's record was written.
    pub(super) has_looked_up: bool,
    pub(super) queue: QueueName,
    is_durable: bool,
    pub(super) is_online: bool,
    /// The values are boxed, because a map's node has space for eleven and most sessions have one or two.
    subscriptions: BTreeMap<Filter, Box<Subscription>>,
    /// The copies that are handed over in memory, each with its expiry. They are older than any in the queue.
    direct: VecDeque<(Publish, Option<Instant>)>,
    direct_bytes: usize,
    /// How many copies have been put in the queue and not taken out, and whether there has ever been one.
    pub(super) queued: usize,
    pub(super) has_queue: bool,
    /// Whether the session has ever shared a subscription, so that its queue may have messages for other members.
    has_shared: bool,
    pub(super) wake: Arc<Notify>,
}

impl Subscriber {
    pub(super) fn take_direct(&mut self) -> Option<(Publish, Option<Instant>)> {
        let next = self.direct.pop_front().inspect(|(publish, _)| self.direct_bytes -= publish.payload.len());
        if self.direct.is_empty() {
            self.direct = VecDeque::new();
        }
        next
    }

    pub(super) fn subscriptions(&self) -> impl Iterator<Item = (&Filter, Wishes)> {
        self.subscriptions.iter().map(|(filter, it)| (filter, it.wishes))
    }
}

/// How one session is to be sent a message.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Copy {
    pub(super) session: SessionId,
    /// The shared subscription among whose members the session was chosen.
    pub(super) shared: Option<Filter>,
    qos: QoS,
    retain: bool,
    subscription_ids: Vec<NonZeroU32>,
}

impl Copy {
    fn new(session: SessionId, filter: &Filter, wishes: Wishes, is_stored_value: bool) -> Self {
        let (retain, subscription_ids) =
            (is_stored_value || wishes.retain_as_published, Vec::from_iter(wishes.id));
        Self {
            session,
            shared: filter.is_shared().then(|| filter.clone()),
            qos: wishes.qos(),
            retain,
            subscription_ids,
        }
    }

    /// The packet for this session.
    pub(super) fn of(&self, original: &Publish) -> Publish {
        let mut publish = Publish {
            qos: self.qos.min(original.qos),
            retain: self.retain && original.retain,
            ..original.clone()
        };
        publish.properties.get_or_insert_default().subscription_ids.clone_from(&self.subscription_ids);
        publish
    }
}

pub(super) struct Subscribers {
    site: SiteName,
    sessions: HashMap<SessionId, Subscriber>,
    index: Index<(SessionId, Filter)>,
    count: usize,
    /// Whether any subscription has been made or ended since the last sweep.
    has_changed: bool,
    /// For each shared filter, the member that was chosen last.
    turns: HashMap<Filter, SessionId>,
    /// The subscriptions whose retained values are to be looked up, by when.
    pub(super) lookups: BTreeSet<(Instant, SessionId, Filter)>,
    /// The queues of the sessions that have ended, until their shared copies have been passed to other members.
    pub(super) ended: BTreeMap<SessionId, QueueName>,
}

impl Subscribers {
    pub(super) fn new(site: SiteName) -> Self {
        let (sessions, index, turns, lookups, ended) = Default::default();
        Self { site, sessions, index, count: 0, has_changed: false, turns, lookups, ended }
    }

    /// Adds a session with no subscriptions.
    pub(super) fn insert(&mut self, id: SessionId, key: &ClientKey, is_durable: bool, wake: Arc<Notify>) {
        let subscriber = Subscriber {
            key: key.clone(),
            has_looked_up: false,
            queue: id.queue(key),
            is_durable,
            is_online: false,
            subscriptions: BTreeMap::new(),
            direct: VecDeque::new(),
            direct_bytes: 0,
            queued: 0,
            has_queue: false,
            has_shared: false,
            wake,
        };
        self.sessions.insert(id, subscriber);
    }

    fn remove(&mut self, id: SessionId) -> Option<Subscriber> {
        for filter in Vec::from_iter(self.sessions.get(&id)?.subscriptions.keys().cloned()) {
            self.unsubscribe(id, &filter);
        }
        self.sessions.remove(&id)
    }

    pub(super) fn get(&mut self, id: SessionId) -> Option<&mut Subscriber> {
        self.sessions.get_mut(&id)
    }

    /// How many publications one session may have in memory at one stage.
    pub(super) fn share_of_memory(&self) -> usize {
        (IN_MEMORY / self.sessions.len().max(1)).clamp(8, IN_MEMORY_OF_SESSION)
    }

    /// Whether a session may subscribe to a filter, within the limits.
    pub(super) fn has_space(&self, id: SessionId, filter: &Filter) -> bool {
        let own = &self.sessions[&id].subscriptions;
        own.contains_key(filter) || (own.len() < OF_SESSION && self.count < OF_SITE)
    }

    /// Makes a subscription, or changes its wishes. Returns whether it is new.
    pub(super) fn subscribe(
        &mut self,
        id: SessionId,
        filter: &Filter,
        wishes: Wishes,
        since: Option<MessageId>,
    ) -> bool {
        let Subscriber { subscriptions, has_shared, .. } =
            self.sessions.get_mut(&id).expect("a session subscribes for itself");
        *has_shared |= filter.is_shared();
        if let Some(existing) = subscriptions.get_mut(filter) {
            existing.wishes = Wishes { awaits_retained: existing.wishes.awaits_retained, ..wishes };
            return false;
        }
        subscriptions.insert(
            filter.clone(),
            Box::new(Subscription { wishes, since, lookup_at: None, given: HashMap::new() }),
        );
        self.index.insert(&filter.pattern, None, (id, filter.clone()));
        (self.count, self.has_changed) = (self.count + 1, true);
        true
    }

    /// Ends a subscription. Returns whether it existed.
    pub(super) fn unsubscribe(&mut self, id: SessionId, filter: &Filter) -> bool {
        let existed = self.sessions.get_mut(&id).is_some_and(|it| it.subscriptions.remove(filter).is_some());
        if existed {
            self.index.remove(&filter.pattern, None, &(id, filter.clone()));
            self.turns.remove(filter);
            (self.count, self.has_changed) = (self.count - 1, true);
        }
        existed
    }

    fn subscription(&mut self, id: SessionId, filter: &Filter) -> Option<&mut Subscription> {
        Some(self.sessions.get_mut(&id)?.subscriptions.get_mut(filter)?)
    }

    /// Has a subscription's retained values looked up at a time, unless that is arranged already.
    pub(super) fn ask_for_retained(&mut self, id: SessionId, filter: Filter, at: Instant) {
        if let Some(subscription) = self.subscription(id, &filter).filter(|it| !it.wishes.awaits_retained) {
            (subscription.wishes.awaits_retained, subscription.given) = (true, HashMap::new());
            subscription.lookup_at = Some(at);
            self.lookups.insert((at, id, filter));
        }
    }

    /// Begins the first lookup that is due.
    pub(super) fn begin_due_lookup(&mut self) -> Option<(SessionId, Filter)> {
        self.lookups.first().filter(|(time, ..)| *time <= Instant::now())?;
        let (_, id, filter) = self.lookups.pop_first()?;
        self.subscription(id, &filter).into_iter().for_each(|it| it.lookup_at = None);
        Some((id, filter))
    }

    /// Begins the lookups of the subscriptions that a new message matches, since their retained values must come first.
    pub(super) fn begin_lookups_before(&mut self, message: &Message) -> Vec<(SessionId, Filter)> {
        let is_new = !self.lookups.is_empty() && !message.extra.is_replayed && !message.retained;
        let Some(topic) = message.topic.as_ref().filter(|_| is_new) else { return Vec::new() };
        let mut matches = self.matches(message, topic);
        matches.retain(|(id, filter)| {
            let at = self.subscription(*id, filter).and_then(|it| it.lookup_at.take());
            at.is_some_and(|at| self.lookups.remove(&(at, *id, filter.clone())))
        });
        matches
    }

    /// The copy of a value that a lookup has found, unless the subscription has had a value of that topic.
    pub(super) fn copy_of_value(&mut self, id: SessionId, filter: &Filter, value: &Message) -> Option<Copy> {
        let subscription = self.subscription(id, filter)?;
        let topic = value
            .topic
            .clone()
            .filter(|topic| filter.matches(topic) && !subscription.given.contains_key(topic))?;
        subscription.given.insert(topic, (value.id.clone(), value.sent));
        Some(Copy::new(id, filter, subscription.wishes, true))
    }

    /// Ends a lookup whose values are all stored or handed over.
    pub(super) fn end_lookup(&mut self, id: SessionId, filter: &Filter) {
        self.subscription(id, filter).into_iter().for_each(|it| it.wishes.awaits_retained = false);
        if let Some(session) = self.get(id).filter(|it| it.is_durable) {
            session.has_looked_up = true;
            session.wake.notify_one();
        }
    }

    fn matches(&self, message: &Message, topic: &Topic) -> Vec<(SessionId, Filter)> {
        let subject = Subject::new(&message.content, message.priority, message.id.origin(), None);
        self.index.matches(topic, &subject).into_iter().filter(|(_, filter)| filter.matches(topic)).collect()
    }

    /// Forgets which values were given lately. Returns the patterns of all subscriptions, if they have changed.
    pub(super) fn sweep(&mut self) -> Option<Vec<&Pattern>> {
        let subscriptions = self.sessions.values_mut().flat_map(|it| it.subscriptions.values_mut());
        subscriptions.filter(|it| !it.wishes.awaits_retained).for_each(|it| it.given = HashMap::new());
        let filters = self.sessions.values().flat_map(|it| it.subscriptions.keys());
        std::mem::take(&mut self.has_changed).then(|| filters.map(|filter| &filter.pattern).collect())
    }

    /// The copies of a message, by session and with the shared ones last. Overlapping subscriptions make one copy.
    pub(super) fn route(&mut self, message: &Message, topic: &Topic) -> Vec<Copy> {
        let is_replayed = message.extra.is_replayed;
        let is_local = *message.id.origin() == self.site;
        let is_from = |key: &ClientKey| {
            key.headers().iter().all(|(name, value)| message.content.header(name) == *value)
        };
        let (mut copies, mut groups) = (Vec::<Copy>::new(), BTreeMap::<Filter, Vec<(bool, Copy)>>::new());
        for (id, filter) in self.matches(message, topic) {
            let session = self.sessions.get_mut(&id).expect("subscriptions end with their session");
            let subscription = session.subscriptions.get_mut(&filter).expect("the index lists what exists");
            let wishes = subscription.wishes;
            let is_unwanted = (wishes.no_local && is_local && is_from(&session.key))
                || (wishes.qos() == QoS::AtMostOnce && !session.is_online)
                || (is_replayed && (wishes.awaits_retained || !wishes.wants_retained));
            if is_unwanted || subscription.has_had(message, topic) {
                continue;
            }
            if message.retained && wishes.awaits_retained {
                subscription.given.insert(topic.clone(), (message.id.clone(), message.sent));
            }
            let copy = Copy::new(id, &filter, wishes, is_replayed);
            match copies.last_mut().filter(|last| last.session == id) {
                _ if copy.shared.is_some() => {
                    groups.entry(filter).or_default().push((session.is_online, copy))
                }
                Some(last) => {
                    (last.qos, last.retain) = (last.qos.max(copy.qos), last.retain || copy.retain);
                    last.subscription_ids.extend(copy.subscription_ids);
                }
                None => copies.push(copy),
            }
        }
        copies.extend(groups.into_iter().filter_map(|(filter, members)| self.choose(filter, members)));
        copies
    }

    /// Chooses among the members of a shared subscription, which come with whether they are online. They take turns, and
    /// one that is away is chosen only if all are.
    fn choose(&mut self, filter: Filter, members: Vec<(bool, Copy)>) -> Option<Copy> {
        let last = self.turns.get(&filter).copied();
        let rank = |(is_online, copy): &(bool, Copy)| (!is_online, Some(copy.session) <= last, copy.session);
        let (_, chosen) = members.into_iter().min_by_key(rank)?;
        self.turns.insert(filter, chosen.session);
        Some(chosen)
    }

    /// Chooses another member of a shared subscription, for a message that a session has left behind.
    pub(super) fn route_again(&mut self, message: &Message, topic: &Topic, shared: Filter) -> Option<Copy> {
        let members = self.matches(message, topic).into_iter().filter(|(_, filter)| *filter == shared);
        let as_member = |(id, filter): (SessionId, Filter)| {
            let session = &self.sessions[&id];
            (session.is_online, Copy::new(id, &filter, session.subscriptions[&filter].wishes, false))
        };
        self.choose(shared.clone(), members.map(as_member).collect())
    }

    /// The queue of a session, for as long as copies may be stored there.
    pub(super) fn queue_of(&self, id: SessionId) -> Option<QueueName> {
        self.sessions.get(&id).map(|session| &session.queue).or(self.ended.get(&id)).cloned()
    }

    /// Ends a session. Returns its queue if that is to be deleted at once.
    pub(super) fn end(&mut self, id: SessionId) -> Option<QueueName> {
        let Subscriber { queue, has_shared, .. } = self.remove(id).filter(|it| it.has_queue)?;
        if !has_shared {
            return Some(queue);
        }
        self.ended.insert(id, queue);
        None
    }

    /// Hands a copy to its session in memory. Returns `false` if it must go through the session's queue instead.
    pub(super) fn hand_over(&mut self, copy: &Copy, original: &Publish, expires: Option<Instant>) -> bool {
        let share = self.share_of_memory();
        let Some(session) = self.sessions.get_mut(&copy.session) else { return true };
        let keeps_up =
            session.queued == 0 && session.direct.len() < share && session.direct_bytes < DIRECT_BYTES;
        // A shared copy is kept until it is acknowledged, because another member gets it if this session ends first.
        let may_move = copy.shared.is_some() && copy.qos.min(original.qos) != QoS::AtMostOnce;
        if session.is_durable || may_move || !keeps_up {
            (session.queued, session.has_queue) = (session.queued + 1, true);
            return false;
        }
        session.direct_bytes += original.payload.len();
        session.direct.push_back((copy.of(original), expires));
        session.wake.notify_one();
        true
    }
}
