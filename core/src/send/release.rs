//! Sends [deferred](super::deferral) messages on, in order, once their recipients are known.
//!
//! The messages keep their ids and their age, so one whose time to live has passed meanwhile expires in its real lane.
//! They take space in the outbox already, and their copies share one body, so no space is checked.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::debug;
use waypost_config::filter::Subject;
use waypost_mcl::{Address, Failure, Message, Qos, Recipients};

use super::broker::{Broker, Tracking};
use super::deferral::{Audience, Deferral, Traced};
use super::plan::{Plan, adapt_for_withdrawal};
use super::withdrawal;
use crate::mesh::Mesh;
use crate::model::{Effect, Ended, Result, RetryInfo, StoredMessage, Target};
use crate::outbox::{Egress, Recalled};
use crate::txn::Txn;

/// Messages with consecutive ids that have the same recipients.
type Run = [(BTreeSet<Address>, (Message, StoredMessage))];

/// Releases deferred parcels until one must wait for an answer, or the work has to pause.
pub(crate) fn advance(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
    while !tx.should_pause()
        && let Some((lane, first)) = broker.outbox.first_deferred(&tx.store)?
    {
        let deferral = Deferral::find(&tx.store, lane, first)?;
        let audience = deferral.as_ref().and_then(|deferral| deferral.audience.as_ref());
        if audience.is_some_and(|audience| mesh.awaits_recipients(tx.now, &audience.to)) {
            break;
        }
        debug!("releasing messages that waited for a relay to name their recipients");
        let out = &mut Egress { tx, mesh, forwarder: &mut broker.forwarder };
        let Recalled { lane_key, options, messages } = broker.outbox.take_lowest(out, lane)?;
        let next = broker.outbox.first_deferred(&tx.store)?.filter(|(next, _)| *next == lane);
        Deferral::delete_below(&mut tx.store, lane, next.map_or(u64::MAX, |(_, first)| first))?;
        tx.raise(Effect::Progressed);
        tx.request_commit();
        let Some(deferral) = &deferral else {
            for (message, _) in messages.into_iter().filter(|(_, stored)| !stored.blank) {
                tx.end(Ended::new(message, lane_key.retry(&options), Err(Failure::Lost)));
            }
            continue;
        };
        let with_recipients = |message: (Message, StoredMessage)| {
            let found = audience.map(|audience| recipients(tx, mesh, broker, audience, &message.1));
            (found.unwrap_or_default(), message)
        };
        let messages: Vec<_> = messages.into_iter().map(with_recipients).collect();
        for run in messages.chunk_by(|(a, (first, _)), (b, (next, _))| a == b && first.id.later(1) == next.id)
        {
            release(tx, mesh, broker, deferral, run, options.age)?;
        }
    }
    Ok(())
}

/// The queues of an audience that a message is for, and that it has no target for yet.
fn recipients(
    tx: &Txn,
    mesh: &Mesh,
    broker: &Broker,
    audience: &Audience,
    message: &StoredMessage,
) -> BTreeSet<Address> {
    let mut queues = match &audience.to {
        Recipients::Subscribers(topic) if audience.options.clear => mesh.directory.watchers(topic).collect(),
        Recipients::Subscribers(topic) => {
            let priority = audience.options.priority.unwrap_or_default();
            mesh.directory
                .subscribers(topic, &Subject::new(&message.content, priority, &tx.site, Some(topic)))
        }
        Recipients::All(queue) => mesh
            .router
            .sites()
            .into_iter()
            .map(|site| Address::new(queue.clone(), Some(site.clone())))
            .collect(),
        _ => BTreeSet::new(),
    };
    queues.retain(|queue| is_new(tx, broker, audience, queue));
    queues
}

fn is_new(tx: &Txn, broker: &Broker, audience: &Audience, queue: &Address) -> bool {
    broker.deferrals.covers(tx, &tx.site_of(queue)) && !audience.known.contains(queue)
}

/// Submits a run to the targets that it was deferred with, and to the further recipients that have been found.
fn release(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    Deferral { targets, audience, traced, .. }: &Deferral,
    run: &Run,
    waited: Duration,
) -> Result<()> {
    let (found, (first, stored)) = &run[0];
    let mut targets: Vec<_> =
        targets.iter().cloned().map(|(key, options)| Target::assured(key, options)).collect();
    if let Some(audience) = audience {
        targets.extend(further_targets(tx, mesh, broker, audience, run));
        // A subscriber whose filter rejects this value may have been sent an earlier one that was deferred too.
        if let (Some(topic), Some(retained), false) = (&stored.topic, stored.retained, stored.blank) {
            let is_left_out = |queue: &Address| !found.contains(queue) && is_new(tx, broker, audience, queue);
            let left_out = mesh.directory.watchers(topic).filter(is_left_out).collect();
            let targets = withdrawal::targets(tx, mesh, broker, topic, &left_out);
            let withdrawal = StoredMessage::withdrawal(topic.clone(), retained.version);
            broker.submit(
                tx,
                mesh,
                &targets,
                (&first.id, vec![withdrawal]),
                Tracking::Released(Traced::No),
            )?;
        }
    }
    targets.iter_mut().for_each(|target| target.options.age += waited);
    let messages = run.iter().map(|(_, (_, stored))| stored.clone()).collect();
    broker.submit(tx, mesh, &targets, (&first.id, messages), Tracking::Released(*traced))
}

/// The targets for the recipients that have been found for a run.
///
/// The messages have been accepted, so nothing can refuse them now. They go without a contract that cannot be kept, and
/// become dead letters for a queue whose rules conflict with their options.
fn further_targets(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &Broker,
    audience: &Audience,
    run: &Run,
) -> Vec<Target> {
    let contents = || run.iter().map(|(_, (_, stored))| &stored.content);
    let plan = |tx: &Txn, qos| Plan::resumed(tx, audience, qos, contents());
    let (mut as_asked, mut assured) = (plan(tx, audience.options.qos.clone()), plan(tx, Some(Qos::Assured)));
    let (mut targets, mut reached) = (Vec::new(), audience.known.clone());
    for queue in &run[0].0 {
        let one = BTreeSet::from([queue.clone()]);
        let planned = as_asked.targets_for(tx, mesh, broker, &one);
        match planned.or_else(|_| assured.targets_for(tx, mesh, broker, &one)) {
            // A rule may lead several addresses to one queue.
            Ok(planned) => {
                targets.extend(planned.into_iter().filter(|it| reached.insert(it.lane_key.address())))
            }
            Err(_) => {
                let retry = RetryInfo::local(&tx.site_of(queue), queue.queue(), audience.options.ttl);
                for (_, (message, _)) in run.iter().filter(|(_, (_, stored))| !stored.blank) {
                    tx.end(Ended::new(message.clone(), retry.clone(), Err(Failure::NotAllowed)));
                }
            }
        }
    }
    if audience.options.clear {
        adapt_for_withdrawal(tx, &mut targets);
    }
    targets.iter_mut().for_each(|target| target.options.topic_version = audience.topic_version);
    targets
}
