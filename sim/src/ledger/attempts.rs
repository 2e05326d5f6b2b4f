//! The checks on delivery attempts.
//!
//! The ledger counts the deliveries of each message and what consumers decided about them. From those counts it checks
//! that no message is delivered after its last attempt, and that a dead letter which blames a rejection or exhausted
//! attempts tells the truth.

use waypost_core::MAX_ATTEMPTS;
use waypost_mcl::{Address, Lease, Message};

use super::{Entry, Ledger, Serial, serials_in};
use crate::model::{Decision, Node, Reply};

/// The deliveries of one message from one queue, or to one group of a stream.
#[derive(Debug, Default)]
pub(super) struct Attempts {
    given: u32,
    /// How often a consumer has asked to release the message unprocessed. `released` counts the releases that the agent
    /// has confirmed.
    releasing: u32,
    released: u32,
    /// How many nacks the agent has confirmed.
    nacked: u32,
    is_rejected: bool,
}

/// The reason that a consumer gives when it rejects a message. It differs for each message, so a mix-up is detected.
pub(crate) fn reason_for(message: &Message) -> String {
    rejection(serials_in(&message.content.body).next())
}

fn rejection(mark: Option<Serial>) -> String {
    format!("{mark:?} is unwanted")
}

impl Ledger {
    fn attempts_mut(&mut self, node: Node, mark: Serial, lease: &Lease) -> &mut Attempts {
        let queue = Address::new(lease.place().queue.clone(), Some(self.names[&node].clone()));
        self.attempts.entry(mark).or_default().entry(queue).or_default()
    }

    /// The attempts at a message in the queue `to`, or in each of its groups.
    fn attempts_at<'a>(&'a self, mark: Serial, to: &'a Address) -> impl Iterator<Item = &'a Attempts> {
        let is_there = |at: &Address| at.site() == to.site() && at.queue().without_group() == *to.queue();
        self.attempts.get(&mark).into_iter().flatten().filter(move |(at, _)| is_there(at)).map(|(_, it)| it)
    }

    /// Counts a delivery from the queue `to`, and checks that the message had an attempt left.
    pub(super) fn check_attempt(&mut self, node: Node, serial: Serial, to: &Address, lease: &Lease) {
        let attempts = self.attempts_mut(node, self.entry(serial).mark, lease);
        attempts.given += 1;
        let (nacked, entry) = (attempts.nacked, self.entry(serial));
        let is_one_entry = self.both_kept_stores(entry) && !entry.is_retried && !entry.options.retain;
        // Only nacks are certain failures. A lease that was lost with its consumer raises the attempt number, but need
        // not count as a failure.
        let used = if is_one_entry { nacked } else { 0 };
        let has_one_left = self.had_queue(to, |queue| used < queue.max_attempts.unwrap_or(MAX_ATTEMPTS));
        self.report(serial, [(!has_one_left, "P7: {} was delivered after its last attempt had failed")]);
    }

    /// Records a consumer's decision, just before the consumer sends it to the agent.
    pub(crate) fn deciding(&mut self, node: Node, lease: &Lease, message: &Message, decision: Decision) {
        self.turns.release_key(node, lease);
        let Some((serial, _)) = self.leased(node, lease, message) else { return };
        let attempts = self.attempts_mut(node, self.entry(serial).mark, lease);
        attempts.releasing += u32::from(decision == Decision::Release);
        attempts.is_rejected |= decision == Decision::End(Reply::Failure);
        self.entries[serial.0].is_being_settled = true;
    }

    /// Records the agent's answer to a decision: committed, or `None` if the lease had lapsed.
    pub(crate) fn decided(
        &mut self,
        node: Node,
        lease: &Lease,
        message: &Message,
        decision: Option<Decision>,
    ) {
        let Some((serial, mark)) = self.leased(node, lease, message) else { return };
        self.entries[serial.0].is_being_settled = false;
        match decision {
            Some(Decision::Release) => self.attempts_mut(node, mark, lease).released += 1,
            Some(Decision::Nack) => self.attempts_mut(node, mark, lease).nacked += 1,
            Some(Decision::End(reply)) if message.offset.is_some() => {
                self.ended_by_group(serial, lease, reply)
            }
            Some(Decision::End(reply)) => self.ended(serial, lease, reply),
            None => {}
        }
    }

    /// The entry of the leased copy, and the entry of the original message. Outcomes and events have no entry.
    fn leased(&mut self, node: Node, lease: &Lease, message: &Message) -> Option<(Serial, Serial)> {
        let mark = serials_in(&message.content.body).next()?;
        let to = Address::new(lease.place().queue.without_group(), Some(self.names[&node].clone()));
        Some((self.copy_at(mark, node, &to, lease), mark))
    }

    fn ended(&mut self, serial: Serial, lease: &Lease, reply: Reply) {
        let earlier = self.entries[serial.0].ended.replace(reply);
        let entry = self.entry(serial);
        if earlier.is_some() && !entry.is_best_effort() && self.both_kept_stores(entry) {
            self.broken(format!("P6: {serial:?} was settled twice, the second time by {lease}"));
        }
        self.check_outcome(serial);
    }

    /// Whether a consumer of the queue `to` has rejected the message with this reason.
    pub(super) fn was_rejected(&self, entry: &Entry, to: &Address, reason: &str) -> bool {
        reason == rejection(Some(entry.mark))
            && self.attempts_at(entry.mark, to).any(|attempts| attempts.is_rejected)
    }

    /// Whether a message may have failed `count` attempts in the queue `to`, and `count` reaches the queue's limit.
    pub(super) fn may_be_exhausted(&self, entry: &Entry, to: &Address, count: u32) -> bool {
        let seen = self.attempts_at(entry.mark, to).map(|it| it.given - it.released).max().unwrap_or(0);
        // A connection that breaks during a delivery costs an attempt that no consumer saw.
        let connections =
            to.site().and_then(|site| self.sites.get(site)).map_or(&[][..], |it| &it.connections);
        let unseen = connections.iter().filter(|&&at| at >= entry.submitted).count() as u32;
        count <= seen + unseen && self.had_queue(to, |it| count >= it.max_attempts.unwrap_or(MAX_ATTEMPTS))
    }

    /// Whether consumers have released a message unprocessed every time it was delivered.
    pub(super) fn is_untouched(&self, entry: &Entry) -> bool {
        let is_untouched = |to| self.attempts_at(entry.mark, to).all(|it| it.given <= it.releasing);
        self.destinations(entry).iter().all(is_untouched)
    }
}
