//! Carries out a [`Plan`]: finds space for its messages at each target, and submits them.

use std::collections::BTreeMap;

use waypost_mcl::{Content, Full, MessageId, Options, QueueName, Refusal, ReplyTo};
use waypost_routing::{Constraints, Router};

use super::broker::{Broker, Tracking};
use super::plan::Plan;
use super::withdrawal;
use crate::mailboxes::{note_dropped, over_quota};
use crate::mesh::Mesh;
use crate::model::{Flow, LaneKey, Mailbox, Refusable, Result, Retained, StoredMessage, Target, Version};
use crate::state::{RetainedId, retained};
use crate::txn::Txn;

/// The messages that have been admitted for one commit and not yet submitted. A transaction needs space for all of its
/// messages together, and one route for each order key.
#[derive(Default)]
pub(crate) struct Admitted {
    sizes: BTreeMap<Flow, Vec<u64>>,
    routes: BTreeMap<(Flow, String), Constraints>,
}

impl Plan {
    /// How many messages of these sizes every target has space for: at least one, or else why there is none. Inside a
    /// transaction there must be space for all of them.
    ///
    /// A queue that drops its oldest messages does so first. A temporary subscriber that still has no space is taken
    /// out of `targets`, so that it never makes a publisher wait.
    pub(crate) fn admit(
        &self,
        tx: &mut Txn,
        mesh: &Mesh,
        broker: &mut Broker,
        (targets, sizes): (&mut Vec<Target>, &[u64]),
        mut transaction: Option<&mut Admitted>,
    ) -> Refusable<usize> {
        for target in targets.iter().filter(|target| !target.best_effort) {
            broker.make_space(tx, &mesh.directory, &target.lane_key, self.topic().is_some())?;
        }
        let must_miss = |Target { lane_key, best_effort, .. }: &mut Target| {
            let may_miss = !*best_effort && self.is_for_temporary_subscriber(lane_key);
            may_miss && matches!(broker.space_for(tx, &mesh.router, lane_key, sizes), Err(Refusal::Full(_)))
        };
        for target in targets.extract_if(.., must_miss).collect::<Vec<_>>() {
            note_dropped(tx, &target.lane_key.address(), sizes.len() as u64);
        }
        let mut count = sizes.len();
        for lane_key in targets.iter().filter(|target| !target.best_effort).map(|target| &target.lane_key) {
            if let Some(key) = &self.options.order_key {
                let earlier = transaction.as_mut().and_then(|admitted| {
                    admitted.routes.insert((lane_key.flow(), key.clone()), lane_key.constraints.clone())
                });
                let conflicts = earlier.is_some_and(|route| route != lane_key.constraints);
                if conflicts || !broker.outbox.can_follow(&tx.store, lane_key, key)? {
                    return Err(Refusal::KeyOnOtherRoute.into());
                }
            }
            let Some(admitted) = &mut transaction else {
                count = self.space_for(tx, &mesh.router, broker, lane_key, &sizes[..count])?;
                continue;
            };
            let all = admitted.sizes.entry(lane_key.flow()).or_default();
            all.extend(sizes);
            let fitting = self.space_for(tx, &mesh.router, broker, lane_key, all)?;
            if fitting < all.len() && !self.is_for_temporary_subscriber(lane_key) {
                return Err(broker.mailboxes.batch_refusal(tx, &lane_key.mailbox, all).into());
            }
        }
        Ok(count)
    }

    /// Submits messages that have the same targets. Their ids count up from `first`.
    pub(crate) fn carry_out(
        &self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        mut targets: Vec<Target>,
        first: &MessageId,
        messages: &[Content],
    ) -> Result<()> {
        let Options { reply_to, order_key, due, retain, supersede, clear, .. } = self.options.clone();
        let mut common = StoredMessage { reply_to, order_key, due, ..StoredMessage::dated(tx.date()) };
        (common.topic, common.sender) = (self.topic().cloned(), self.sender.clone());
        if let Some(topic) = self.topic().filter(|_| retain || supersede) {
            let version = Version::next(tx)?;
            let topic_version = Some(version.of_topic(&tx.store, topic, supersede));
            targets.iter_mut().for_each(|target| target.options.topic_version = topic_version);
            common.retained = retain.then_some(Retained { version, replayed: false });
            if retain {
                withdrawal::from_former_subscribers(tx, mesh, broker, (topic, version))?;
                withdrawal::from_those_left_out(tx, mesh, broker, (topic, version), first, &targets)?;
            }
            if clear {
                common.blank = true;
                retained::expire(tx, &mesh.directory, topic, &tx.site.clone())?;
            } else if retain {
                RetainedId::add(&mut tx.store, first, (topic, version), &self.options.route.avoid);
            }
        }
        let to_stored = |content: &Content| StoredMessage { content: content.clone(), ..common.clone() };
        let messages: Vec<_> = messages.iter().map(to_stored).collect();
        if retain && !clear {
            retained::publish(tx, first, &messages[0], &self.options)?;
        }
        let is_stored = !self.is_best_effort();
        if is_stored {
            tx.calendar.note_use_of_clock();
        }
        let (for_several, kept_from) = (self.to.are_several() && is_stored, tx.now + self.remembered_for);
        broker.submit(tx, mesh, &targets, (first, messages), Tracking::New { for_several, kept_from })
    }

    /// How many messages of these sizes one target has space for. A call also needs space for its reply.
    fn space_for(
        &self,
        tx: &Txn,
        router: &Router,
        broker: &Broker,
        lane_key: &LaneKey,
        sizes: &[u64],
    ) -> Result<usize, Refusal> {
        let replies = tx.quota.local(Mailbox::Replies);
        let is_call = self.options.reply_to == Some(ReplyTo::Caller);
        if is_call && tx.quota.held(&replies) > 0 && !tx.quota.admits(&replies, lane_key.priority, true) {
            return Err(over_quota(tx, &replies));
        }
        // A publisher does not know its subscribers, so the refusal names the one whose backlog is the cause.
        let is_backlog = |full: &Full| {
            matches!(full, Full::QueueMessages(..) | Full::QueueBytes(..) | Full::Quota { held: 1.., .. })
        };
        broker.space_for(tx, router, lane_key, sizes).map_err(|refusal| match refusal {
            Refusal::Full(full) if self.topic().is_some() && is_backlog(&full) => {
                Refusal::Full(Full::Subscriber { to: lane_key.address(), cause: full.to_string() })
            }
            other => other,
        })
    }

    fn is_for_temporary_subscriber(&self, lane_key: &LaneKey) -> bool {
        self.topic().is_some() && lane_key.mailbox.as_queue().is_some_and(QueueName::is_temporary)
    }
}
