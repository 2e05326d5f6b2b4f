//! How messages end: done, failed, expired or cancelled.
//!
//! The layer in which a message ends raises [`Effect::Ended`], and the state machine passes that to [`Broker::end`]. So
//! a request's outcome is sent, and a failed message's dead letter is made, in the same commit as the end itself.

use waypost_mcl::headers::{REPLY_OPTIONAL, inherit};
use waypost_mcl::{Address, Cancelled, Content, Failure, MessageId, Outcome, Priority, ReplyTo};

use super::broker::{Broker, Tracking};
use super::withdrawal;
use crate::mailboxes::replies;
use crate::mesh::Mesh;
use crate::model::{Effect, Ended, LaneKey, Mailbox, Result, SendOptions, Source, StoredMessage, Target};
use crate::outbox::Egress;
use crate::state::{Admission, Position, Sent, retained};
use crate::txn::{Timer, Txn};

impl Broker {
    /// Cancels a message, or only its copy for one address. Returns `None` if the id is unknown. For a message with
    /// several copies, the result is the worst of theirs.
    pub(crate) fn cancel(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        id: &MessageId,
        copy: Option<&Address>,
    ) -> Result<Option<Cancelled>> {
        let Some(sent) = Sent::find(tx, id, copy)? else { return Ok(None) };
        Ok(Some(match sent.position {
            Position::Lane(lane, number) => {
                self.outbox.cancel(&mut Egress { tx, mesh, forwarder: &mut self.forwarder }, lane, number)?
            }
            Position::Queue(place) if self.mailboxes.queues.cancel(tx, &place, id)? => Cancelled::Yes,
            Position::Failed(Failure::Cancelled) => Cancelled::Yes,
            Position::Queue(_) | Position::Failed(_) => Cancelled::TooLate,
            // A retained value can only be replaced by a newer one, here and at the sites that keep a copy.
            Position::Copies { retained: true, .. } => Cancelled::TooLate,
            Position::Copies { queues: copies, .. } => {
                let cancel = |copy| Ok(self.cancel(tx, mesh, id, Some(copy))?.unwrap_or(Cancelled::TooLate));
                let results = copies.iter().map(cancel).collect::<Result<Vec<_>>>()?;
                let worst_first = [Cancelled::TooLate, Cancelled::OutcomeUnknown];
                worst_first.into_iter().find(|result| results.contains(result)).unwrap_or(Cancelled::Yes)
            }
        }))
    }

    /// Acts on a stored timer that is due.
    pub(crate) fn fire(&mut self, tx: &mut Txn, mesh: &mut Mesh, timer: &Timer) -> Result<()> {
        let Self { outbox, forwarder, inbox, mailboxes, .. } = self;
        match timer {
            Timer::KeptExpires(id, first) => outbox.expire(&mut Egress { tx, mesh, forwarder }, *id, *first),
            Timer::KeptOverdue(id, first) => outbox.mark_overdue(&mut tx.store, *id, *first),
            Timer::CustodyExpires(transfer) => forwarder.make_tombstone(tx, *transfer),
            Timer::RetainedExpires(topic, origin) => {
                if *origin == tx.site {
                    withdrawal::before_expiry(tx, mesh, self, topic)?;
                }
                retained::expire(tx, &mesh.directory, topic, origin)
            }
            Timer::ArrivedExpires(lane, first) => inbox.expire(tx, mesh, mailboxes, lane, *first),
            Timer::RunExpires(place) | Timer::Due(place) | Timer::HoldEnds(place) => {
                mailboxes.queues.timer(tx, timer, place)
            }
        }
    }

    /// Fails a request that is still awaited here, because its outcome will never come.
    pub(crate) fn give_up(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        request: &MessageId,
        cause: Failure,
    ) -> Result<()> {
        if replies::find(&tx.store, request)?.is_none_or(|row| row.awaited_from().is_none()) {
            return Ok(());
        }
        let lane_key = LaneKey::new(tx.site.clone(), Mailbox::Replies, Priority::default());
        self.send_outcome(tx, mesh, lane_key, Outcome::new(request.clone(), Some(cause)), Content::default())
    }

    /// Sends the outcome of a request that has ended, and makes a dead letter of a message that has failed.
    ///
    /// An outcome is never refused for lack of space. The work is done, and two full sites that owed each other replies
    /// would otherwise both stop.
    pub(crate) fn end(&mut self, tx: &mut Txn, mesh: &mut Mesh, ended: Ended) -> Result<()> {
        let Ended { message, retry, result, reply_lane, version, is_withdrawal } = ended;
        let failure = result.as_ref().err().cloned();
        if let Some(value) = message.topic.as_ref().zip(version) {
            withdrawal::after_failure(tx, mesh, self, value, &message.id, (&retry.to, message.priority))?;
        }
        if is_withdrawal {
            return Ok(());
        }
        // A request that was signed with a revoked key gets no outcome, since the caller may be a thief.
        let is_suspect = failure == Some(Failure::Revoked) && *message.id.origin() != tx.site;
        let is_unwanted = !matches!(result, Ok(Some(_))) && message.content.header(REPLY_OPTIONAL).is_some();
        if let Some(reply_to) = message.reply_to.as_ref().filter(|_| !is_suspect && !is_unwanted) {
            let caller = message.id.origin();
            let (site, mailbox) = match reply_to {
                ReplyTo::Queue(to) => (to.site().unwrap_or(caller), Mailbox::Queue(to.queue().clone())),
                _ => (caller, Mailbox::Replies),
            };
            let lane_key = LaneKey::new(site.clone(), mailbox, message.priority);
            let mut content = result.ok().flatten().unwrap_or_default();
            inherit(&mut content, &message.content);
            let outcome = Outcome::new(message.id.clone(), failure.clone());
            self.send_outcome(tx, mesh, lane_key, outcome, content)?;
        } else if let Some((lane_key, reply)) = reply_lane.zip(message.outcome.as_ref()) {
            // This reply was too large for the caller's site, so the caller gets a failure in its place.
            let outcome = Outcome::new(reply.request.clone(), Some(Failure::ReplyTooLarge));
            self.send_outcome(tx, mesh, lane_key, outcome, Content::default())?;
        }
        let Some(cause) = failure else { return Ok(()) };
        Sent::moved(tx, &message.id, (&retry.to, &retry.to), Position::Failed(cause.clone()))?;
        tx.raise(Effect::Progressed);
        let subscriber_has_left = matches!(cause, Failure::NoSuchQueue | Failure::NotAllowed)
            && message.topic.is_some()
            && retry.to.queue().is_temporary();
        // There is no dead letter if a sender, an operator or a subscriber has chosen to do without the message.
        match cause {
            _ if subscriber_has_left => {}
            // An order must never be carried out late, or at a second attempt. Its sender gets the failure.
            _ if retry.to.queue().is_for_admins() => {}
            Failure::Cancelled | Failure::Superseded | Failure::Dropped | Failure::Purged => {}
            Failure::ExpiredUnconfirmed => self.mailboxes.dead.count_drop(tx),
            _ => self.mailboxes.dead.add(tx, &message, retry, cause)?,
        }
        Ok(())
    }

    /// Submits the outcome of a request. It fails instead if it is for a local queue that the caller may not send to, or
    /// for a relay-only site.
    fn send_outcome(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        lane_key: LaneKey,
        outcome: Outcome,
        content: Content,
    ) -> Result<()> {
        let caller = outcome.request.origin().clone();
        let stored = StoredMessage { content, outcome: Some(outcome), ..StoredMessage::dated(tx.date()) };
        let (id, options) = (self.issue(tx, 1), SendOptions::plain(lane_key.priority));
        let LaneKey { site, mailbox, .. } = &lane_key;
        let is_closed = *site == tx.site && !Admission::of(tx, mesh, mailbox, site)?.allows(&stored);
        if is_closed || mesh.is_relay_only(site) {
            tx.audit_not_allowed(mailbox, &caller, 1);
            let stored = StoredMessage { counter: id.counter(), ..stored };
            let message = stored.to_message(&Source::local(&tx.site, tx.epoch), lane_key.priority);
            let ended = Ended::new(message, lane_key.retry(&options), Err(Failure::NotAllowed));
            return self.end(tx, mesh, ended);
        }
        let targets = [Target::assured(lane_key, options)];
        self.submit(tx, mesh, &targets, (&id, vec![stored]), Tracking::None)?;
        if targets[0].lane_key.mailbox != Mailbox::Replies {
            self.outbox.charge_caller(&mut tx.quota, &targets[0].lane_key, &caller);
        }
        Ok(())
    }
}
