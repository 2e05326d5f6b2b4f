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

/// Withdraws a subscriber's older value, after the value or withdrawal with this `version` has failed to reach it.
/// Nothing is sent if a newer value is on its way there, or if the subscription has ended.
pub(super) fn after_failure(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    (topic, version): (&Topic, Version),
    id: &MessageId,
    (subscriber, priority): (&Address, Priority),
) -> Result<()> {
    let gets_newer = retained::current_value(tx, &mesh.directory, topic)?
        .is_some_and(|(present, subscribers)| present.replaces(version) && subscribers.contains(subscriber));
    if gets_newer || !mesh.directory.watchers(topic).any(|watcher| watcher == *subscriber) {
        return Ok(());
    }
    let targets = [target(tx, subscriber, priority)];
    let withdrawal = StoredMessage::withdrawal(topic.clone(), version);
    broker.submit(tx, mesh, &targets, (id, vec![withdrawal]), Tracking::None)
}

/// Withdraws this site's value of a topic, which is about to expire, from the subscribers that have still to confirm an older
/// one. A subscriber forgets a value that has expired, and would then take the older one for the latest.
pub(super) fn before_expiry(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, topic: &Topic) -> Result<()> {
    let Some(expiring) = retained::own_version(tx, topic)? else { return Ok(()) };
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
