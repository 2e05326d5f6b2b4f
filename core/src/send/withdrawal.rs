//! Withdraws the copies of a retained value that would otherwise stay stale.
//!
//! A subscriber's copy is replaced by the topic's next retained value. Whenever that will not arrive, the publisher
//! sends a [withdrawal](StoredMessage::withdrawal) in its place. A withdrawal travels in the subscriber's lane like any
//! message, has no time to live, and enters no queue. It is sent without a check for space, since there is at most one
//! for each value that was given space.

use std::collections::BTreeSet;

use waypost_mcl::{Address, MessageId, Options, Priority, Topic};

use super::broker::{Broker, Tracking};
use super::plan::{Plan, adapt_for_withdrawal};
use crate::mesh::Mesh;
use crate::model::{LaneKey, Mailbox, Result, SendOptions, StoredMessage, Target, Version};
use crate::state::retained;
use crate::txn::Txn;

/// Withdraws a topic's present value from the subscribers that were sent it and will not get the new `version`, which
/// is about to go to `targets`. A subscriber is left out when its filter rejects the new value, for example.
pub(super) fn from_those_left_out(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    (topic, version): (&Topic, Version),
    id: &MessageId,
    targets: &[Target],
) -> Result<()> {
    let Some((_, mut left_out)) = retained::current_value(tx, &mesh.directory, topic)? else { return Ok(()) };
    let reached: BTreeSet<_> = targets.iter().map(|target| target.lane_key.address()).collect();
    left_out.retain(|subscriber| !reached.contains(subscriber));
    let mut options = Options::default();
    options.priority = Some(Priority::default());
    let mut plan = Plan::assured(tx, topic.clone(), options);
    let mut targets = plan.targets_for(tx, mesh, broker, &left_out).unwrap_or_default();
    adapt_for_withdrawal(tx, &mut targets);
    targets.retain(|target| !reached.contains(&target.lane_key.address()));
    let withdrawal = StoredMessage::withdrawal(topic.clone(), version);
    broker.submit(tx, mesh, &targets, (id, vec![withdrawal]), Tracking::None)
}

/// Withdraws the values older than `version` that are still on their way to queues whose subscriptions have ended. Such a queue
/// may subscribe again before a value arrives, and its site would then take that value for the latest.
pub(super) fn from_former_subscribers(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    (topic, version): (&Topic, Version),
) -> Result<()> {
    let newest = version.of_topic(&tx.store, topic, false);
    let watchers = BTreeSet::from_iter(mesh.directory.watchers(topic));
    let (mut targets, mut flow) = (Vec::new(), None);
    while let Some(lane) = newest.next_lane_in_outbox(tx, flow.as_ref())? {
        let lane_key = broker.outbox.key_of(lane);
        let flow = flow.insert(lane_key.flow());
        if !watchers.contains(&lane_key.address()) {
            // A withdrawal in the value's own lane cannot overtake it.
            let lanes =
                newest.mark_older_withdrawn(tx, flow)?.into_iter().map(|lane| broker.outbox.key_of(lane));
            targets.extend(lanes.map(|key| Target::assured(key.clone(), SendOptions::plain(key.priority))));
        }
    }
    for target in targets {
        let (id, withdrawal) = (broker.issue(tx, 1), StoredMessage::withdrawal(topic.clone(), version));
        broker.submit(tx, mesh, &[target], (&id, vec![withdrawal]), Tracking::None)?;
    }
    Ok(())
}

/// Withdraws a subscriber's older value, after the value or withdrawal with this `version` has failed to reach it.
/// Nothing is sent if a newer value is on its way there. If the subscription has ended, the site may still keep its copy for
/// another queue, so the withdrawal goes to that one.
pub(super) fn after_failure(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    (topic, version): (&Topic, Version),
    id: &MessageId,
    (subscriber, priority): (&Address, Priority),
) -> Result<()> {
    let at_site = mesh.directory.watchers(topic).filter(|watcher| watcher.site() == subscriber.site());
    let Some(watcher) = at_site.max_by_key(|watcher| watcher == subscriber) else { return Ok(()) };
    let gets_newer = retained::current_value(tx, &mesh.directory, topic)?
        .is_some_and(|(present, subscribers)| present.replaces(version) && subscribers.contains(&watcher));
    if gets_newer {
        return Ok(());
    }
    let targets = [target(tx, &watcher, priority)];
    let withdrawal = StoredMessage::withdrawal(topic.clone(), version);
    broker.submit(tx, mesh, &targets, (id, vec![withdrawal]), Tracking::None)
}

/// Withdraws this site's value of a topic, which is about to expire, from the subscribers that have still to confirm an older
/// one. A subscriber forgets a value that has expired, and would then take the older one for the latest.
pub(super) fn before_expiry(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, topic: &Topic) -> Result<()> {
    let Some(expiring) = retained::own_version(tx, topic)? else { return Ok(()) };
    from_former_subscribers(tx, mesh, broker, (topic, expiring))?;
    let expiring = expiring.of_topic(&tx.store, topic, false);
    let mut targets = Vec::new();
    for subscriber in BTreeSet::from_iter(mesh.directory.watchers(topic)) {
        let target = target(tx, &subscriber, Priority::default());
        if expiring.has_older_in_outbox(tx, &target.lane_key.flow())? {
            targets.push(target);
        }
    }
    if targets.is_empty() {
        return Ok(());
    }
    let (id, withdrawal) =
        (broker.issue(tx, 1), StoredMessage::withdrawal(topic.clone(), Version::next(tx)?));
    broker.submit(tx, mesh, &targets, (&id, vec![withdrawal]), Tracking::None)
}

fn target(tx: &Txn, subscriber: &Address, priority: Priority) -> Target {
    let lane_key = LaneKey::new(tx.site_of(subscriber), Mailbox::Queue(subscriber.queue().clone()), priority);
    Target::assured(lane_key, SendOptions::plain(priority))
}
