//! Sends messages again at an operator's request: dead letters, and the outbox for a site that was misnamed or is gone.
//!
//! The messages keep their ids. Each call does one step of work, and its answer says whether there is more.

use std::time::UNIX_EPOCH;

use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Answer, Rest};
use waypost_mcl::{Failure, Full, Message, Refusal};
use waypost_routing::{Constraints, SiteName};

use crate::mailboxes::{DeadRow, Replies};
use crate::mesh::Mesh;
use crate::model::{
    Ended, LaneKey, Mailbox, Refusable, Result, RetryInfo, SendOptions, StoredMessage, Target,
};
use crate::outbox::Recalled;
use crate::send::{Broker, Tracking};
use crate::txn::Txn;

/// Sends dead letters again, as they were first sent. `rest` says where the selection continues after `rows`.
pub(super) fn retry(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    rows: &[DeadRow],
    rest: Rest,
) -> Refusable<Answer> {
    for (done, dead) in rows.iter().enumerate() {
        let RetryInfo { to, constraints, ttl } = dead.retry.clone();
        let lane_key = LaneKey::new(tx.site_of(&to), Mailbox::Queue(to.queue().clone()), dead.priority);
        let lane_key = LaneKey { constraints, anywhere: lane_key.is_unbound(), ..lane_key };
        let Message { content, outcome, order_key, topic, sent, .. } = dead.message(&tx.store)?;
        // The dead letter's own space is about to be free, so only the limits of its queue can refuse it. Otherwise a
        // site that is full of dead letters could retry none.
        let sizes = [content.full_size()];
        let space = match broker.space_for(tx, &mesh.router, &lane_key, &sizes) {
            _ if mesh.is_relay_only(&lane_key.site) => Err(Refusal::RelayOnly(lane_key.site.clone())),
            Err(Refusal::Full(Full::Quota { .. } | Full::DeadLetters { .. })) if lane_key.site == tx.site => {
                broker.mailboxes.queues.space_for(tx, tx.settings.resolve(to.queue()), sizes.into_iter())
            }
            Err(Refusal::Full(Full::Quota { .. } | Full::DeadLetters { .. })) => Ok(1),
            space => space,
        };
        if done > 0 && (space.is_err() || tx.should_pause()) {
            // The next request resumes after the last message whose copies were all retried.
            let last_complete = rows[..done].iter().map(|row| &row.id).rfind(|&id| *id != dead.id);
            return Ok(Answer::Processed(done as u64, Rest::More(last_complete.cloned())));
        }
        space?;
        broker.mailboxes.dead.remove(tx, dead)?;
        Replies::note_retry(&mut tx.store, &dead.id)?;
        let date = sent.duration_since(UNIX_EPOCH).unwrap_or_default();
        let sender = Some("dead retry".into());
        let stored =
            StoredMessage { content, outcome, order_key, topic, sender, ..StoredMessage::dated(date) };
        let target = Target::assured(lane_key, SendOptions { ttl, ..SendOptions::plain(dead.priority) });
        broker.submit(tx, mesh, &[target], (&dead.id, vec![stored]), Tracking::Resent(&to))?;
    }
    Ok(Answer::Processed(rows.len() as u64, rest))
}

/// Sends the unconfirmed messages for the site `from` to the site `to` instead.
pub(super) fn redirect(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    from: &SiteName,
    to: &SiteName,
) -> Result<Answer> {
    let mut moved = 0;
    while let Some(recalled) = broker.outbox.take_for_redirect(tx, mesh, &mut broker.forwarder, from)? {
        let Recalled { lane_key: old, options, messages } = recalled;
        // The route policy was meant for the old site, and may rule out the new one.
        let can_obey = *to != tx.site && !old.constraints.avoid.contains(to);
        let constraints = if can_obey { old.constraints.clone() } else { Constraints::default() };
        let lane_key = LaneKey { site: to.clone(), priority: options.priority, constraints, ..old.clone() };
        let targets = [Target::assured(lane_key, options)];
        for (message, stored) in messages {
            if old.mailbox == Mailbox::Replies {
                // An outcome is of use only at its caller's own site.
                tx.end(Ended::new(message, old.retry(&targets[0].options), Err(Failure::NoSuchQueue)));
            } else if message.reply_to.is_some() && !old.anywhere && mesh.membership.is_gone(from) {
                // The outbox was about to fail this request, and its caller may have been told so already.
                tx.end(Ended::new(message, old.retry(&targets[0].options), Err(Failure::SiteRevoked)));
            } else if message.id.is_of_order() {
                // An order is meant for one site, and may hold that site's secrets.
                tx.end(Ended::new(message, old.retry(&targets[0].options), Err(Failure::Cancelled)));
            } else {
                let tracking = Tracking::Resent(&old.address());
                broker.submit(tx, mesh, &targets, (&message.id, vec![stored]), tracking)?;
                moved += 1;
            }
        }
        if tx.should_pause() || moved >= BATCH as u64 {
            return Ok(Answer::Processed(moved, Rest::More(None)));
        }
    }
    broker.forwarder.release_own_to(tx, from);
    Ok(Answer::Processed(moved, Rest::Done))
}
