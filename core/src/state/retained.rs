//! Retained values: the last value of each topic from each publishing site.
//!
//! A site keeps its own values, and *copies* of other sites' values that its subscriptions want. It also records the
//! newest version that each of its queues has been given, because the same value can reach a queue twice, and an older
//! value can arrive late by another lane. `subscriptions/replay.rs` sends the values to new subscriptions.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::filter::{Filter, Subject};
use waypost_mcl::headers::REMOVED;
use waypost_mcl::limits::RETAINED;
use waypost_mcl::{Address, Message, MessageId, Options, Pattern, Priority, QueueName, Topic, wire};
use waypost_routing::{SiteName, Time};

use super::permissions::{Admission, local_watchers};
use crate::mesh::{Directory, Mesh};
use crate::model::{BodyId, Entry, Life, Mailbox, Result, Retained, Source, StoredMessage, Version};
use crate::quota;
use crate::store::{Key, Store, Table, damaged};
use crate::txn::{Salvage, Timer, Txn, Walk, When};

/// The most values that one step of a search looks at.
const STEP_VALUES: usize = 256;

/// The bytes of matching values after which a step of a search stops.
const STEP_BYTES: u64 = 1 << 20;

/// How long a withdrawal is remembered, in case an older value arrives late by another lane.
const WITHDRAWAL_KEPT_FOR: Duration = Duration::from_hours(30 * 24);

/// The topic and the publishing site of a value. Values are stored in this order.
pub(crate) type ValueName = (Topic, SiteName);

/// A retained value. Its message is in a body of its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Value {
    pub(crate) topic: Topic,
    pub(crate) source: Source,
    pub(crate) version: Version,
    pub(crate) priority: Priority,
    pub(crate) life: Life,
    /// The options with which this site published the value. A copy has none.
    pub(crate) options: Option<Options>,
    body: BodyId,
    /// The bytes that the site is charged for the value.
    cost: u64,
}

/// The newest value or withdrawal that one queue has been given from one publisher of a topic.
#[derive(Serialize, Deserialize)]
pub(crate) struct Given {
    name: ValueName,
    version: Version,
    /// For a withdrawal, the time at which it arrived. The queue has then not been given the value with this version.
    #[serde(deserialize_with = "wire::or_default")]
    withdrawn: Option<Time>,
}

/// The number of values that the site keeps, and their cost in bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) values: u64,
    pub(crate) cost: u64,
}

fn key(topic: &Topic, origin: &SiteName) -> Key {
    Table::Retained.key().topic(topic).name(origin.ascii())
}

fn totals_key() -> Key {
    Table::Totals.key().name("retained")
}

fn given_key(queue: &QueueName, topic: &Topic, origin: &SiteName) -> Key {
    Table::Given.key().name(queue.ascii()).topic(topic).name(origin.ascii())
}

impl Value {
    fn load(store: &Store, topic: &Topic, origin: &SiteName) -> Result<Option<Self>> {
        store.get(&key(topic, origin))
    }

    fn message(&self, store: &mut Store) -> Result<StoredMessage> {
        let message = store.messages_of(self.body)?.first().cloned();
        message.ok_or_else(|| damaged(&key(&self.topic, &self.source.origin), "points to no message"))
    }
}

pub(crate) fn totals(store: &Store) -> Result<Totals> {
    Ok(store.get(&totals_key())?.unwrap_or_default())
}

/// Copies the values whose bodies are intact from a damaged store.
pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    let mut totals = Totals::default();
    for (key, value) in salvage.old.rows::<Value>(Table::Retained.key()) {
        if salvage.messages_of(value.body)?.is_some() {
            totals = Totals { values: totals.values + 1, cost: totals.cost + value.cost };
            salvage.tx.store.put(key, &value);
            set_expiry(&mut salvage.tx, &value.topic, &value.source.origin, value.life);
            salvage.pace()?;
        }
    }
    salvage.tx.store.put(totals_key(), &totals);
    salvage.count_against("retained values", totals.values, &totals_key(), |old: Totals| old.values);
    Ok(())
}

/// Whether this site has space to retain a value of its own. There is always space for one that replaces another.
pub(crate) fn has_space(tx: &Txn, topic: &Topic) -> Result<bool> {
    let Totals { values, cost } = totals(&tx.store)?;
    Ok((values < RETAINED && cost < tx.quota.free()) || tx.store.get_bytes(&key(topic, &tx.site))?.is_some())
}

/// Retains a value that this site is publishing.
pub(crate) fn publish(tx: &mut Txn, id: &MessageId, value: &StoredMessage, options: &Options) -> Result<()> {
    let (source, life) = (Source::local(&tx.site, tx.epoch), Life { born: tx.now, ttl: options.ttl });
    let message = StoredMessage { counter: id.counter(), ..value.clone() };
    keep(tx, &message, source, (options.priority.unwrap_or_default(), life), Some(options.clone()))
}

/// Decides whether messages should enter a mailbox. For a retained value, this also updates the site's copy and the
/// record of what the queue has been given.
///
/// A retained value is kept out if the queue has been given it already, as when a new subscription gets it both from its
/// publisher and from this site's copy. A replayed value is also kept out if it is a [mark of removal](REMOVED), is older
/// than one that the queue has been given, or is for a subscription that has ended.
pub(crate) fn should_enter(
    tx: &mut Txn,
    directory: &Directory,
    to: &Mailbox,
    entry: &Entry<'_>,
) -> Result<bool> {
    let ([message], Mailbox::Queue(queue)) = (entry.messages, to) else { return Ok(true) };
    let Some((topic, Retained { version, replayed })) = as_value(message) else { return Ok(true) };
    let (queue, origin) = (tx.settings.resolve(queue).clone(), &entry.source.origin);
    // The subscription may have ended while the value was in transit. Nothing would then keep a copy up to date, or
    // record that the queue has been given the value.
    if !local_watchers(tx, directory, topic).any(|watcher| watcher == queue) {
        return Ok(!replayed);
    }
    let given_key = given_key(&queue, topic, origin);
    let given = tx.store.get::<Given>(&given_key)?;
    let is_repeat = given.as_ref().is_some_and(|given| given.version == version && given.withdrawn.is_none());
    let is_current = given.is_none_or(|given| given.version == version || version.replaces(given.version));
    let is_newest = is_current && !is_repeat;
    let should_enter =
        if replayed { is_newest && message.content.header(REMOVED).is_none() } else { !is_repeat };

    let is_copy = *origin != tx.site;
    let Totals { values, cost } = totals(&tx.store)?;
    let has_space =
        cost < tx.quota.left() && (values < RETAINED || tx.store.get_bytes(&key(topic, origin))?.is_some());
    if is_copy && !has_space {
        // The value is still delivered, but an older copy must not pass for the last value.
        if is_newest {
            expire(tx, directory, topic, origin)?;
        }
        return Ok(should_enter);
    }
    if is_newest {
        tx.store.put(given_key, &Given { name: (topic.clone(), origin.clone()), version, withdrawn: None });
    }
    // The filter that let the value through may have changed meanwhile. Nothing would then replace a copy.
    let subject = Subject::new(&message.content, entry.priority, origin, Some(topic));
    if is_copy && is_current && is_wanted_here(tx, directory, topic, &subject) {
        keep(tx, message, entry.source.clone(), (entry.priority, entry.life), None)?;
    } else if is_copy {
        remove_older(tx, topic, origin, version)?;
    }
    Ok(should_enter)
}

/// The topic and the version of a retained value or a withdrawal. Any other message gives `None`.
fn as_value(message: &StoredMessage) -> Option<(&Topic, Retained)> {
    message.topic.as_ref().zip(message.retained)
}

/// Applies a withdrawal, by which `origin` takes back its older values of a topic. A placeholder does nothing.
pub(crate) fn withdraw(
    tx: &mut Txn,
    mesh: &Mesh,
    mailbox: &Mailbox,
    origin: &SiteName,
    message: &StoredMessage,
) -> Result<()> {
    let Mailbox::Queue(queue) = mailbox else { return Ok(()) };
    let Some((topic, Retained { version, .. })) = as_value(message) else { return Ok(()) };
    let queue = tx.settings.resolve(queue).clone();
    let key = given_key(&queue, topic, origin);
    if Admission::of(tx, mesh, mailbox, origin)?.allows(message)
        && local_watchers(tx, &mesh.directory, topic).any(|watcher| watcher == queue)
        && tx.store.get::<Given>(&key)?.is_none_or(|given| version.replaces(given.version))
    {
        tx.store.put(key, &Given { name: (topic.clone(), origin.clone()), version, withdrawn: Some(tx.now) });
    }
    remove_older(tx, topic, origin, version)
}

/// Removes a value if it is older than `version`. A value with that very version stays, since it may have arrived for
/// another subscription.
fn remove_older(tx: &mut Txn, topic: &Topic, origin: &SiteName, version: Version) -> Result<()> {
    let is_older = Value::load(&tx.store, topic, origin)?.is_some_and(|old| version.replaces(old.version));
    if is_older { remove(tx, topic, origin) } else { Ok(()) }
}

/// Deletes the record of a withdrawal if it is older than [`WITHDRAWAL_KEPT_FOR`].
pub(crate) fn sweep_withdrawal(tx: &mut Txn, key: Key, given: Given) -> Result<()> {
    if given.withdrawn.is_some_and(|withdrawn| tx.now.since(withdrawn) >= WITHDRAWAL_KEPT_FOR) {
        tx.store.delete(key);
    }
    Ok(())
}

/// The version of this site's own value of a topic, if it has one, and the queues that want that value.
pub(crate) fn current_value(
    tx: &mut Txn,
    directory: &Directory,
    topic: &Topic,
) -> Result<Option<(Version, BTreeSet<Address>)>> {
    let Some(value) = Value::load(&tx.store, topic, &tx.site)? else { return Ok(None) };
    let message = value.message(&mut tx.store)?;
    let subject = Subject::new(&message.content, value.priority, &tx.site, Some(topic));
    Ok(Some((value.version, directory.subscribers(topic, &subject))))
}

/// The version of this site's own value of a topic, if it has one.
pub(crate) fn own_version(tx: &Txn, topic: &Topic) -> Result<Option<Version>> {
    Ok(Value::load(&tx.store, topic, &tx.site)?.map(|value| value.version))
}

/// Another site whose value of a topic this site has a copy of, if there is one.
pub(crate) fn other_publisher(tx: &Txn, topic: &Topic) -> Result<Option<SiteName>> {
    let prefix = Table::Retained.key().topic(topic);
    let values = tx.store.page::<Value>(&prefix, prefix.clone(), 2)?;
    Ok(values.into_iter().map(|(_, value)| value.source.origin).find(|origin| *origin != tx.site))
}

/// Whether the pattern and the filter of any of this site's subscriptions match a value.
fn is_wanted_here(tx: &Txn, directory: &Directory, topic: &Topic, subject: &Subject) -> bool {
    directory.subscribers(topic, subject).iter().any(|subscriber| subscriber.site() == Some(&tx.site))
}

/// Stores a value in place of its publisher's last one, unless that one is at least as new.
fn keep(
    tx: &mut Txn,
    message: &StoredMessage,
    source: Source,
    (priority, life): (Priority, Life),
    options: Option<Options>,
) -> Result<()> {
    let Some((topic, Retained { version, .. })) = as_value(message) else { return Ok(()) };
    let key = key(topic, &source.origin);
    if tx.store.get::<Value>(&key)?.is_some_and(|old| !version.replaces(old.version)) {
        return Ok(());
    }
    remove(tx, topic, &source.origin)?;
    set_expiry(tx, topic, &source.origin, life);
    let encoded = bytes::Bytes::from(StoredMessage::write_all(std::slice::from_ref(message)));
    let body = tx.store.add_body_for(encoded.clone(), &message.content)?;
    let (cost, old) = (quota::cost_with(&encoded, &message.content), totals(&tx.store)?);
    tx.quota.charge_site(cost);
    tx.store.put(totals_key(), &Totals { values: old.values + 1, cost: old.cost + cost });
    tx.store.put(key, &Value { topic: topic.clone(), source, version, priority, life, options, body, cost });
    Ok(())
}

fn set_expiry(tx: &mut Txn, topic: &Topic, origin: &SiteName, life: Life) {
    let Some(end) = life.end() else { return };
    tx.set_timer(When::Clock(end), &Timer::RetainedExpires(topic.clone(), origin.clone()));
}

/// Removes a value that has expired or been cleared. The records of which queues were given it go too, or a stream of
/// new topics would fill the store.
pub(crate) fn expire(tx: &mut Txn, directory: &Directory, topic: &Topic, origin: &SiteName) -> Result<()> {
    for queue in local_watchers(tx, directory, topic).collect::<Vec<_>>() {
        tx.store.delete(given_key(&queue, topic, origin));
    }
    remove(tx, topic, origin)
}

fn remove(tx: &mut Txn, topic: &Topic, origin: &SiteName) -> Result<()> {
    let Some(value) = Value::load(&tx.store, topic, origin)? else { return Ok(()) };
    if let Some(end) = value.life.end() {
        tx.clear_timer(When::Clock(end), &Timer::RetainedExpires(topic.clone(), origin.clone()));
    }
    tx.quota.refund_site(value.cost);
    let old = totals(&tx.store)?;
    tx.store.put(totals_key(), &Totals { values: old.values - 1, cost: old.cost - value.cost });
    tx.store.delete(key(topic, origin));
    tx.store.release_body(value.body)
}

/// A walk over the records of the values that a queue has been given, for [`forget_unwanted`].
pub(crate) fn given_to(queue: &QueueName) -> Walk {
    Walk::new(Table::Given.key().name(queue.ascii()))
}

/// Does one step of cleaning up after a subscription of `queue` has ended. It deletes the records and the copies that
/// no other subscription keeps up to date. Returns whether there may be more to do.
pub(crate) fn forget_unwanted(
    tx: &mut Txn,
    directory: &Directory,
    queue: &QueueName,
    walk: &mut Walk,
) -> Result<bool> {
    walk.step(tx, |tx, given_key, Given { name: (topic, origin), .. }| {
        if !local_watchers(tx, directory, &topic).any(|watcher| watcher == *queue) {
            tx.store.delete(given_key);
        }
        let value = Value::load(&tx.store, &topic, &origin)?;
        let Some(copy) = value.filter(|_| origin != tx.site) else { return Ok(()) };
        let message = copy.message(&mut tx.store)?;
        let subject = Subject::new(&message.content, copy.priority, &origin, Some(&topic));
        if is_wanted_here(tx, directory, &topic, &subject) { Ok(()) } else { remove(tx, &topic, &origin) }
    })
}

/// The values that one step of a search has found, each with its message as it is stored and as clients see it. The
/// name says where to continue, if there may be more.
pub(crate) type Found = (Vec<(Value, StoredMessage, Message)>, Option<ValueName>);

/// Does one step of a search for the live values that match a pattern and a filter, starting after the name `after`.
pub(crate) fn search(
    tx: &mut Txn,
    pattern: &Pattern,
    filter: Option<&Filter>,
    after: Option<&ValueName>,
) -> Result<Found> {
    // Every match starts with the text before the first wildcard, less its last dot, because `a.#` also matches `a`.
    let folded = pattern.folded();
    let start = folded.split(['*', '#']).next().unwrap_or_default().trim_end_matches('.');
    let prefix = Table::Retained.key().fixed(start.as_bytes());
    let from = after.map_or(prefix.clone(), |(topic, origin)| key(topic, origin).next());
    let page = tx.store.page::<Value>(&prefix, from, STEP_VALUES)?;
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (looked_at, (_, value)) in (1..).zip(page) {
        let name = (value.topic.clone(), value.source.origin.clone());
        if pattern.matches(&value.topic) && !value.life.is_over(tx.now) {
            bytes += value.cost;
            let stored = value.message(&mut tx.store)?;
            let subject = || Subject::new(&stored.content, value.priority, &name.1, Some(&name.0));
            if filter.is_none_or(|filter| filter.matches(&subject())) {
                let mut message = stored.to_message(&value.source, value.priority);
                message.extra.time_left = value.life.left(tx.now);
                found.push((value, stored, message));
            }
        }
        if looked_at == STEP_VALUES || bytes >= STEP_BYTES {
            return Ok((found, Some(name)));
        }
    }
    Ok((found, None))
}
