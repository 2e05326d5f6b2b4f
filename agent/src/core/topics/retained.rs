//! The last value of each topic, one for each publishing site: this site's own, and copies of those that it is
//! subscribed to.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::filter::{Filter, Subject};
use waypost_mcl::limits::RETAINED;
use waypost_mcl::{Address, Message, MessageId, Options, Pattern, Priority, QueueName, Topic, wire};
use waypost_routing::{SiteName, Time};

use crate::core::alarms::{Alarm, When};
use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::editions::{Retained, Stamp};
use crate::core::mailboxes::Entry;
use crate::core::parcel::{Letter, Life, Mailbox, Source};
use crate::core::room;
use crate::core::salvage::Salvage;
use crate::core::store::{Key, Result, Store, Table, damaged};
use crate::core::walk::Walk;

/// The most values that one step of a search looks at, and the bytes at which it stops.
const STEP_VALUES: usize = 256;
const STEP_BYTES: u64 = 1 << 20;

/// For how long a withdrawal is remembered, against an older value that comes late by another lane.
const WITHDRAWAL_KEPT_FOR: Duration = Duration::from_hours(30 * 24);

/// Names a value. They are stored in this order.
pub(crate) type ValueName = (Topic, SiteName);

#[derive(Serialize, Deserialize)]
pub(super) struct Value {
    pub(super) topic: Topic,
    pub(super) source: Source,
    pub(super) stamp: Stamp,
    pub(super) priority: Priority,
    pub(super) life: Life,
    /// How it was published, if that was here.
    pub(super) options: Option<Options>,
    body: BodyId,
    cost: u64,
}

/// The newest value or withdrawal that one queue has had from one publisher of a topic.
#[derive(Serialize, Deserialize)]
pub(super) struct Given {
    name: ValueName,
    stamp: Stamp,
    /// When it came, if it was a withdrawal. The queue has then not had the value with that stamp.
    #[serde(deserialize_with = "wire::or_default")]
    withdrawn: Option<Time>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) values: u64,
    cost: u64,
}

fn key(topic: &Topic, origin: &SiteName) -> Key {
    Table::Retained.key().name(topic.as_str()).name(origin.as_str())
}

fn totals_key() -> Key {
    Table::Totals.key().name("retained")
}

fn given_key(queue: &QueueName, (topic, origin): &ValueName) -> Key {
    Table::Given.key().name(queue.as_str()).name(topic.as_str()).name(origin.as_str())
}

pub(crate) fn totals(store: &Store) -> Result<Totals> {
    Ok(store.get(&totals_key())?.unwrap_or_default())
}

pub(crate) fn recover(cx: &mut Context) {
    cx.room.charge_site(cx.retained.cost);
}

pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    let mut totals = Totals::default();
    for (key, value) in salvage.old.rows::<Value>(Table::Retained.key()) {
        if salvage.letters(value.body)?.is_some() {
            totals = Totals { values: totals.values + 1, cost: totals.cost + value.cost };
            salvage.cx.store.put(key, &value);
            if let Some(end) = value.life.end() {
                salvage
                    .cx
                    .set_alarm(When::Clock(end), &Alarm::RetainedExpires(value.topic, value.source.origin));
            }
            salvage.pace()?;
        }
    }
    salvage.cx.store.put(totals_key(), &totals);
    let were = salvage.old.get::<Totals>(&totals_key()).map(|old| old.values);
    salvage.count(
        "retained values".into(),
        totals.values,
        were.or(salvage.old.lacks(&totals_key()).then_some(0)),
    );
    Ok(())
}

/// Whether this site may publish a value of the topic to be retained. One that replaces another always may.
pub(crate) fn has_room(cx: &Context, topic: &Topic) -> bool {
    (cx.retained.values < RETAINED && cx.retained.cost < cx.room.free())
        || cx.store.get_bytes(&key(topic, &cx.site)).is_ok_and(|old| old.is_some())
}

/// Keeps a value that is being published here.
pub(crate) fn publish(cx: &mut Context, id: &MessageId, letter: &Letter, options: &Options) -> Result<()> {
    let (source, life) = (Source::local(&cx.site, cx.epoch), Life { born: cx.now, ttl: options.ttl });
    let letter = Letter { counter: id.counter(), ..letter.clone() };
    keep(cx, &letter, source, (options.priority.unwrap_or_default(), life), Some(options.clone()))
}

/// Whether letters are to enter their mailbox. A retained value is not, if the queue has had that very one: a
/// new subscription is sent it both by its publisher and from this site's copy. Nor is a replay, if the
/// queue has had a newer value.
pub(crate) fn is_news(cx: &mut Context, mailbox: &Mailbox, entry: &Entry<'_>) -> Result<bool> {
    let (
        [letter @ Letter { topic: Some(topic), retained: Some(Retained { stamp, replayed }), .. }],
        Mailbox::Queue(queue),
    ) = (entry.letters, mailbox)
    else {
        return Ok(true);
    };
    let (queue, name) = (cx.settings.resolve(queue).clone(), (topic.clone(), entry.source.origin.clone()));
    // It may have been on its way when the subscription ended, and then nothing would keep it up to date.
    if !watchers(cx, topic).any(|other| other == queue) {
        return Ok(true);
    }
    let given = cx.store.get::<Given>(&given_key(&queue, &name))?;
    let is_repeat = given.as_ref().is_some_and(|given| given.stamp == *stamp && given.withdrawn.is_none());
    let is_current = given.is_none_or(|given| given.stamp == *stamp || stamp.replaces(given.stamp));
    let is_newest = is_current && !is_repeat;
    let is_copy = name.1 != cx.site;
    let has_place =
        !is_copy || cx.retained.values < RETAINED || cx.store.get_bytes(&key(topic, &name.1))?.is_some();
    if !has_place || (is_copy && cx.retained.cost >= cx.room.left()) {
        // It is delivered all the same. An older copy must not pass for the last value.
        if is_newest {
            expire(cx, topic, &name.1)?;
        }
    } else {
        if is_newest {
            cx.store
                .put(given_key(&queue, &name), &Given { name: name.clone(), stamp: *stamp, withdrawn: None });
        }
        // The filter that let it through may have been changed meanwhile, and then nothing would replace it.
        if is_copy && is_current && is_wanted_here(cx, letter, entry.priority, &name) {
            keep(cx, letter, entry.source.clone(), (entry.priority, entry.life), None)?;
        } else if is_copy {
            remove_older(cx, &name, *stamp)?;
        }
    }
    Ok(is_newest || (!replayed && !is_repeat))
}

/// Acts on a letter from another site that withdraws its values of a topic. Any other blank letter does nothing.
pub(crate) fn withdraw(
    cx: &mut Context,
    mailbox: &Mailbox,
    origin: &SiteName,
    letter: &Letter,
) -> Result<()> {
    let (Some(topic), Some(Retained { stamp, .. }), Mailbox::Queue(queue)) =
        (&letter.topic, letter.retained, mailbox)
    else {
        return Ok(());
    };
    let (queue, name) = (cx.settings.resolve(queue).clone(), (topic.clone(), origin.clone()));
    let key = given_key(&queue, &name);
    if cx.settings.queue_takes(&queue, origin)
        && watchers(cx, topic).any(|other| other == queue)
        && cx.store.get::<Given>(&key)?.is_none_or(|given| stamp.replaces(given.stamp))
    {
        cx.store.put(key, &Given { name: name.clone(), stamp, withdrawn: Some(cx.now) });
    }
    remove_older(cx, &name, stamp)
}

/// Removes a value if it is older than `stamp`. The one with that stamp may have come for another subscription.
fn remove_older(cx: &mut Context, (topic, origin): &ValueName, stamp: Stamp) -> Result<()> {
    let is_older =
        cx.store.get::<Value>(&key(topic, origin))?.is_some_and(|value| stamp.replaces(value.stamp));
    if is_older { remove(cx, topic, origin) } else { Ok(()) }
}

/// Forgets some of the withdrawals that are too old to matter. Returns whether there may be more.
pub(crate) fn sweep_withdrawals(cx: &mut Context, walk: &mut Walk) -> Result<bool> {
    walk.step(cx, |cx, key, given: Given| {
        if given.withdrawn.is_some_and(|withdrawn| cx.now.since(withdrawn) >= WITHDRAWAL_KEPT_FOR) {
            cx.store.delete(key);
        }
        Ok(())
    })
}

/// The stamp of this site's own value of a topic, if it has one, and the queues that want that value.
pub(super) fn present_value(cx: &mut Context, topic: &Topic) -> Result<Option<(Stamp, BTreeSet<Address>)>> {
    let Some(value) = cx.store.get::<Value>(&key(topic, &cx.site))? else { return Ok(None) };
    let letter = value.letter(cx)?;
    let subject = Subject::new(&letter.content, value.priority, &cx.site, Some(topic));
    Ok(Some((value.stamp, cx.directory.subscribers(topic, &subject))))
}

/// Another site whose value of a topic this site holds, if there is one.
pub(crate) fn other_publisher(cx: &Context, topic: &Topic) -> Option<SiteName> {
    let prefix = Table::Retained.key().name(topic.as_str());
    // A store that cannot be read fails the commit, or the next read.
    let values = cx.store.page::<Value>(&prefix, prefix.clone(), 2).unwrap_or_default();
    values.into_iter().map(|(_, value)| value.source.origin).find(|origin| *origin != cx.site)
}

/// Whether any of this site's subscriptions wants a value, filters included.
fn is_wanted_here(cx: &Context, letter: &Letter, priority: Priority, (topic, origin): &ValueName) -> bool {
    let subject = Subject::new(&letter.content, priority, origin, Some(topic));
    cx.directory.subscribers(topic, &subject).iter().any(|subscriber| subscriber.site() == Some(&cx.site))
}

impl Value {
    fn letter(&self, cx: &mut Context) -> Result<Letter> {
        let letter = cx.bodies.letters(&cx.store, self.body)?.first().cloned();
        letter.ok_or_else(|| damaged(&key(&self.topic, &self.source.origin), "points to no message"))
    }
}

/// This site's queues that are subscribed to a topic.
fn watchers(cx: &Context, topic: &Topic) -> impl Iterator<Item = QueueName> {
    let is_here = |watcher: &Address| watcher.site() == Some(&cx.site);
    cx.directory.watchers(topic).filter(is_here).map(|watcher| watcher.queue().clone())
}

fn keep(
    cx: &mut Context,
    letter: &Letter,
    source: Source,
    (priority, life): (Priority, Life),
    options: Option<Options>,
) -> Result<()> {
    let (Some(topic), Some(Retained { stamp, .. })) = (letter.topic.clone(), letter.retained) else {
        return Ok(());
    };
    let key = key(&topic, &source.origin);
    if cx.store.get::<Value>(&key)?.is_some_and(|old| !stamp.replaces(old.stamp)) {
        return Ok(());
    }
    remove(cx, &topic, &source.origin)?;
    if let Some(end) = life.end() {
        cx.set_alarm(When::Clock(end), &Alarm::RetainedExpires(topic.clone(), source.origin.clone()));
    }
    let encoded = Letter::write_all(std::slice::from_ref(letter));
    let (body, cost) = (
        cx.bodies.add_for(&mut cx.store, &encoded, &letter.content)?,
        room::cost_with(&encoded, &letter.content),
    );
    cx.room.charge_site(cost);
    cx.retained = Totals { values: cx.retained.values + 1, cost: cx.retained.cost + cost };
    cx.store.put(totals_key(), &cx.retained);
    cx.store.put(key, &Value { topic, source, stamp, priority, life, options, body, cost });
    Ok(())
}

/// A value has outlived its time, or its publisher has cleared it here. What remembers it goes too, or ever new topics would fill the store.
pub(crate) fn expire(cx: &mut Context, topic: &Topic, origin: &SiteName) -> Result<()> {
    for queue in watchers(cx, topic).collect::<Vec<_>>() {
        cx.store.delete(given_key(&queue, &(topic.clone(), origin.clone())));
    }
    remove(cx, topic, origin)
}

fn remove(cx: &mut Context, topic: &Topic, origin: &SiteName) -> Result<()> {
    let Some(value) = cx.store.get::<Value>(&key(topic, origin))? else { return Ok(()) };
    if let Some(end) = value.life.end() {
        cx.clear_alarm(When::Clock(end), &Alarm::RetainedExpires(topic.clone(), origin.clone()));
    }
    cx.room.refund_site(value.cost);
    cx.retained = Totals { values: cx.retained.values - 1, cost: cx.retained.cost - value.cost };
    cx.store.put(totals_key(), &cx.retained);
    cx.store.delete(key(topic, origin));
    cx.bodies.release(&mut cx.store, value.body)
}

/// The walk over the values that a queue has been given.
pub(super) fn given_to(queue: &QueueName) -> Walk {
    Walk::new(Table::Given.key().name(queue.as_str()))
}

/// A subscription of the queue has ended. Forgets some of what it brought, unless another keeps that up to date. Returns
/// whether there may be more.
pub(super) fn forget_unwanted(cx: &mut Context, queue: &QueueName, walk: &mut Walk) -> Result<bool> {
    walk.step(cx, |cx, given_key, Given { name, .. }| {
        if !watchers(cx, &name.0).any(|watcher| watcher == *queue) {
            cx.store.delete(given_key);
        }
        let Some(copy) = cx.store.get::<Value>(&key(&name.0, &name.1))?.filter(|_| name.1 != cx.site) else {
            return Ok(());
        };
        let letter = copy.letter(cx)?;
        if is_wanted_here(cx, &letter, copy.priority, &name) { Ok(()) } else { remove(cx, &name.0, &name.1) }
    })
}

/// What one step of a search has found, and where to go on if there may be more.
pub(super) type Found = (Vec<(Value, Letter, Message)>, Option<ValueName>);

/// Looks at the next values after `after`.
pub(super) fn search(
    cx: &mut Context,
    pattern: &Pattern,
    filter: Option<&Filter>,
    after: Option<&ValueName>,
) -> Result<Found> {
    // `a.#` covers `a` too, so the last dot is no part of what all matches start with.
    let start = pattern.as_str().split(['*', '#']).next().unwrap_or_default().trim_end_matches('.');
    let prefix = Table::Retained.key().fixed(start.as_bytes());
    let from = after.map_or(prefix.clone(), |(topic, origin)| key(topic, origin).next());
    let page = cx.store.page::<Value>(&prefix, from, STEP_VALUES)?;
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (looked_at, (_, value)) in (1..).zip(page) {
        let name = (value.topic.clone(), value.source.origin.clone());
        if pattern.matches(&value.topic) && !value.life.is_over(cx.now) {
            bytes += value.cost;
            let letter = value.letter(cx)?;
            let subject = Subject::new(&letter.content, value.priority, &name.1, Some(&name.0));
            if filter.is_none_or(|filter| filter.matches(&subject)) {
                let message = letter.to_message(&value.source, value.priority);
                found.push((value, letter.clone(), message));
            }
        }
        if looked_at == STEP_VALUES || bytes >= STEP_BYTES {
            return Ok((found, Some(name)));
        }
    }
    Ok((found, None))
}

/// One step of a client's query.
pub(crate) fn query(
    cx: &mut Context,
    pattern: &Pattern,
    filter: Option<&Filter>,
    after: Option<&ValueName>,
) -> Result<(Vec<Message>, Option<ValueName>)> {
    let (found, next) = search(cx, pattern, filter, after)?;
    Ok((found.into_iter().map(|(.., message)| message).collect(), next))
}
