//! Copies each message from the door's queue to the sessions that subscribe to it, and gives new subscriptions their
//! retained values.
//!
//! A message is acknowledged in the commit that stores its last copy. If its copies need several commits, a row says how
//! far they have got, so that no session gets a second copy after a crash. When a member of a shared subscription ends,
//! the copies that it has not acknowledged go to the other members.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use tokio::time::{Instant, sleep, sleep_until};
use waypost_config::MqttConfig;
use waypost_mcl::limits::{BATCH, BODY, DOOR_BYTES, DOOR_MESSAGES, LONGEST_TIME};
use waypost_mcl::protocol::{DoorTransaction, Verdict};
use waypost_mcl::{
    Address, Content, Error, ErrorKind, Message, MessageId, Options, Priority, Qos, QueueName, Recipients,
    Topic, wire,
};

use super::clients::Broker;
use super::record::SessionId;
use super::subscribers::Copy;
use crate::budget::Budget;
use crate::door::pause;
use crate::mqtt::codec::{self, Publish, QoS};
use crate::mqtt::feed::{self, Held};
use crate::mqtt::filter::Filter;
use crate::mqtt::publication::to_packet;
use crate::mqtt::retained;
use crate::sends::{LONGEST_PAUSE, Sends};

/// Starts the names of the rows that say how far a message has been copied.
const PROGRESS: &str = "mqtt/progress/";

/// The header of a stored copy that names its shared subscription.
const SHARED: &str = "shared";

/// This is added to the time to live of a copy. The session then drops an expired copy itself, by the agent's safe clock,
/// and it does not become a dead letter.
pub(super) const GRACE: Duration = Duration::from_secs(LONGEST_TIME.as_secs() / 2);

/// A message that is being copied.
struct Original {
    publish: Publish,
    /// The message's id, unless it is a retained value that was looked up.
    id: Option<MessageId>,
    ttl: Option<Duration>,
}

/// Something that the next commits must do, in this order.
enum Task {
    Store(Arc<Original>, Copy),
    Acknowledge(Held),
}

struct FanOut<'a> {
    broker: &'a Broker,
    tasks: VecDeque<Task>,
    task_bytes: usize,
    /// For each message that has been copied in part, the last session that has its copy.
    progress: HashMap<MessageId, SessionId>,
}

pub(super) async fn run(broker: &Broker) -> Infallible {
    loop {
        let mut fan_out = FanOut { broker, tasks: VecDeque::new(), task_bytes: 0, progress: HashMap::new() };
        let Err(error) = fan_out.run().await;
        drop(fan_out);
        broker.health.outage(&error.to_string());
        sleep(LONGEST_PAUSE).await;
    }
}

fn progress_row(id: &MessageId) -> String {
    format!("{PROGRESS}{id}")
}

impl FanOut<'_> {
    async fn run(&mut self) -> Result<Infallible, Error> {
        let Broker { client, table, health, .. } = self.broker;
        self.progress.extend(
            client.door_rows(PROGRESS).await?.iter().filter_map(|(_, row)| wire::decode_known(row).ok()),
        );
        let mut feed =
            feed::open(client, &MqttConfig::queue(), 4 * BATCH, table.max_packet.bytes(), Budget::default());
        health.clear();
        loop {
            while let Some((session, queue)) = self.first_ended() {
                Box::pin(self.pass_on(&queue)).await?;
                self.broker.shared().subscribers.ended.remove(&session);
                // The queue may never have been created. If it is not deleted now, it is when the door next opens.
                let _ = client.delete_queue(queue).await;
            }
            // Lookups take turns with new messages, since each may search many values.
            let lookup = self.broker.shared().subscribers.begin_due_lookup();
            if let Some((session, filter)) = lookup {
                self.give_retained(session, &filter).await?;
            }
            let due = self.broker.shared().subscribers.lookups.first().map(|(time, ..)| *time);
            let mut next = tokio::select! {
                biased;
                next = feed.try_next() => next?,
                () = self.broker.fan_out.notified() => None,
                () = std::future::ready(()), if due.is_some_and(|due| due <= Instant::now()) => None,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => None,
            };
            let mut taken = 0;
            while let Some((held, body)) = next.take() {
                self.route(held, body).await?;
                taken += 1;
                if taken < BATCH && !self.is_full() {
                    next = feed.try_next().now_or_never().transpose()?.flatten();
                }
            }
            self.commit().await?;
            // The sessions get a turn to send what they were handed, before they would seem too slow.
            tokio::task::yield_now().await;
        }
    }

    fn first_ended(&self) -> Option<(SessionId, QueueName)> {
        self.broker.shared().subscribers.ended.first_key_value().map(|(id, queue)| (*id, queue.clone()))
    }

    /// Empties the queue of a session that has ended, and gives its shared copies to other members.
    async fn pass_on(&mut self, queue: &QueueName) -> Result<(), Error> {
        let broker @ Broker { client, .. } = self.broker;
        let route_again = |message: &Message, topic: &Topic, shared| {
            broker.shared().subscribers.route_again(message, topic, shared)
        };
        let mut left = client.consume(queue).timeout(Duration::ZERO).await?;
        loop {
            let held = match left.try_next().await {
                Ok(Some(delivery)) => Held::new(delivery),
                Ok(None) | Err(Error::TimedOut) => return self.commit().await,
                Err(error) => return Err(error),
            };
            let message = held.message();
            if let Some(shared) = message.content.header(SHARED).and_then(|it| Filter::parse(it).ok())
                && let Some(publish) =
                    feed::body_of(client, &message.content, u64::MAX).await.ok().and_then(codec::load)
                && let Ok(topic) = Topic::from_levels(&publish.topic)
                && let ttl = message.extra.time_left.map(|left| left.saturating_sub(GRACE))
                && ttl != Some(Duration::ZERO)
                && let Some(copy) = route_again(message, &topic, shared)
            {
                if publish.qos == QoS::ExactlyOnce && held.attempt() > 1 {
                    held.into_delivery()
                        .reject("its MQTT session ended, and QoS 2 lets no other member have it");
                    continue;
                }
                self.add_copies(Original { publish, id: None, ttl }, vec![copy]);
            }
            self.tasks.push_back(Task::Acknowledge(held));
            if self.is_full() {
                self.commit().await?;
            }
        }
    }

    fn is_full(&self) -> bool {
        self.tasks.len() >= 2 * BATCH || self.task_bytes >= BODY
    }

    async fn give_retained(&mut self, session: SessionId, filter: &Filter) -> Result<(), Error> {
        let Broker { client, table, .. } = self.broker;
        let mut topics = Box::pin(client.retained_by_topic(filter.pattern.clone(), None, None));
        while let Some(values) = topics.try_next().await? {
            let Some(value) = retained::newest(values) else { continue };
            let Some(copy) = self.broker.shared().subscribers.copy_of_value(session, filter, &value) else {
                continue;
            };
            match feed::body_of(client, &value.content, table.max_packet.bytes()).await {
                Ok(body) => self.distribute(&value, None, body, vec![copy]),
                Err(why) => self
                    .broker
                    .audit_refusal("an MQTT client", &format!("the retained value {}: {why}", value.id)),
            }
            if self.is_full() {
                self.commit().await?;
            }
        }
        self.commit().await?;
        self.broker.shared().subscribers.end_lookup(session, filter);
        Ok(())
    }

    async fn route(&mut self, held: Held, body: Result<Bytes, String>) -> Result<(), Error> {
        let message = held.message();
        let lookups = self.broker.shared().subscribers.begin_lookups_before(message);
        for (session, filter) in lookups {
            Box::pin(self.give_retained(session, &filter)).await?;
        }
        let mut copies = match &message.topic {
            // This site's own values are found by the lookups.
            Some(_) if message.extra.is_replayed && *message.id.origin() == self.broker.client.site() => {
                Vec::new()
            }
            Some(topic) => self.broker.shared().subscribers.route(message, topic),
            None => {
                held.into_delivery().reject("only publications are passed to MQTT clients");
                return Ok(());
            }
        };
        // A value that arrives after its subscription's lookup is passed on only if it is the topic's newest.
        if !copies.is_empty() && retained::is_outdated(&self.broker.client, message).await? {
            copies.clear();
        }
        let done_through = self.progress.get(&message.id).copied();
        copies.retain(|copy| copy.shared.is_some() || Some(copy.session) > done_through);
        let before = self.tasks.len();
        match body {
            _ if copies.is_empty() => {}
            Ok(body) => self.distribute(message, Some(message.id.clone()), body, copies),
            Err(why) => {
                held.into_delivery().reject(why);
                return Ok(());
            }
        }
        if self.tasks.len() == before && done_through.is_none() {
            held.into_delivery().ack();
        } else {
            self.tasks.push_back(Task::Acknowledge(held));
        }
        Ok(())
    }

    fn distribute(&mut self, message: &Message, id: Option<MessageId>, body: Bytes, copies: Vec<Copy>) {
        let (Some(topic), ttl) = (&message.topic, message.extra.time_left) else { return };
        self.add_copies(Original { publish: to_packet(message, topic, body), id, ttl }, copies);
    }

    /// Hands each copy over in memory, or adds a task that stores it.
    fn add_copies(&mut self, original: Original, mut copies: Vec<Copy>) {
        let expires = original.ttl.map(|ttl| Instant::now() + ttl);
        let subscribers = &mut self.broker.shared().subscribers;
        copies.retain(|copy| !subscribers.hand_over(copy, &original.publish, expires));
        if !copies.is_empty() {
            self.task_bytes += original.publish.payload.len();
            let original = Arc::new(original);
            self.tasks.extend(copies.into_iter().map(|copy| Task::Store(original.clone(), copy)));
        }
    }

    /// Commits all the tasks. While a session's queue is full, this waits, and so do all the other sessions.
    async fn commit(&mut self) -> Result<(), Error> {
        let (mut most, mut refusals) = (BATCH, 0);
        while !self.tasks.is_empty() {
            let count = self.fitting(most);
            match self.commit_first(count).await {
                Ok(()) => most = BATCH.min(most * 2),
                Err(error)
                    if error.kind() == ErrorKind::Lapsed
                        || error.kind() == ErrorKind::TooLarge && most == 1 =>
                {
                    return Err(error);
                }
                Err(_) if most > 1 => most /= 2,
                Err(error) => {
                    self.broker.health.outage(&format!("a session's messages cannot be stored: {error}"));
                    sleep(pause(refusals, LONGEST_PAUSE)).await;
                    refusals += 1;
                }
            }
        }
        if refusals > 0 {
            self.broker.health.clear();
        }
        self.task_bytes = 0;
        Ok(())
    }

    /// How many tasks fit in a commit that stores at most so many copies.
    fn fitting(&self, most: usize) -> usize {
        let (mut copies, mut acknowledged, mut bytes, mut was_shared) = (0, 0, 0, false);
        let fits = |task: &&Task| match task {
            Task::Store(original, copy) => {
                (copies, bytes) = (copies + 1, bytes + codec::size(&original.publish).min(BODY + 1));
                // The row of progress does not cover a message's shared copies, so they stay in one commit.
                let belongs_to_last = std::mem::replace(&mut was_shared, copy.shared.is_some());
                copies == 1
                    || (copies <= most && bytes <= BODY)
                    || (belongs_to_last && bytes <= DOOR_BYTES && copies <= DOOR_MESSAGES)
            }
            Task::Acknowledge(_) => {
                (acknowledged, was_shared) = (acknowledged + 1, false);
                acknowledged <= BATCH
            }
        };
        self.tasks.iter().take_while(fits).count()
    }

    async fn commit_first(&mut self, count: usize) -> Result<(), Error> {
        let (mut transaction, mut copies, mut partial) = (DoorTransaction::default(), Vec::new(), None);
        for task in self.tasks.range(..count) {
            match task {
                Task::Store(original, copy) => {
                    copies.push((copy, original));
                    partial = original
                        .id
                        .as_ref()
                        .filter(|_| copy.shared.is_none())
                        .map(|id| (id, copy.session))
                        .or(partial);
                }
                Task::Acknowledge(held) => {
                    let id = &held.message().id;
                    transaction.verdicts.push((held.lease().clone(), Verdict::Ack));
                    transaction.rows.extend(self.progress.contains_key(id).then(|| (progress_row(id), None)));
                    partial = None;
                }
            }
        }
        let partial = partial.map(|(id, session)| (id.clone(), session));
        transaction.rows.extend(partial.iter().map(|it| (progress_row(&it.0), Some(wire::encode(it)))));

        // Each session's copies are stored together, in their order.
        copies.sort_by_key(|(copy, _)| copy.session);
        let (mut sends, mut sessions) = (Sends::default(), Vec::new());
        for of_session in copies.chunk_by(|(one, _), (next, _)| one.session == next.session) {
            let session = of_session[0].0.session;
            let Some(queue) = self.broker.shared().subscribers.queue_of(session) else {
                continue;
            };
            let to = Recipients::One(Address::new(queue, None));
            for (copy, original) in of_session {
                let mut options = Options::default();
                (options.qos, options.priority) = (Some(Qos::Assured), Some(Priority::Normal));
                options.ttl = original.ttl.map(|ttl| ttl.min(GRACE) + GRACE);
                let mut content = Content::new(codec::store(copy.of(&original.publish)));
                content.headers.extend(copy.shared.as_ref().map(|it| (SHARED.into(), it.as_str().into())));
                sends.add(&self.broker.client, &to, options, content).await?;
            }
            sessions.resize(sends.batches.len(), session);
        }
        // A session that has ended during an upload has had its queue deleted, which a copy would create again.
        let mut of_batch = sessions.iter();
        sends.batches.retain(|_| {
            of_batch.next().is_some_and(|it| self.broker.shared().subscribers.queue_of(*it).is_some())
        });
        transaction.sends = sends.batches;
        self.broker.client.commit_for_door(transaction).await?;

        self.progress.extend(partial);
        for task in self.tasks.drain(..count) {
            if let Task::Acknowledge(held) = task {
                self.progress.remove(&held.message().id);
                held.into_delivery().settled();
            }
        }
        let subscribers = &mut self.broker.shared().subscribers;
        sessions
            .into_iter()
            .for_each(|id| subscribers.get(id).into_iter().for_each(|it| it.wake.notify_one()));
        Ok(())
    }
}
