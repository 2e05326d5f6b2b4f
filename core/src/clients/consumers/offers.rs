//! Offers: deliveries that a client may not show to its application before it has claimed them.
//!
//! The agent cannot tell a suspended consumer from a slow one, and need not. What is claimed stays with the consumer
//! however long it takes. What is only offered can be taken back at any time, since a claim that comes too late is not
//! granted. A *reset* takes back a consumer's offers and its credit, and the consumer is ignored until it says that it has seen the
//! reset. So a request that crosses a reset is never applied to later offers.

use std::collections::VecDeque;
use std::time::Duration;

use waypost_mcl::Backoff;
use waypost_mcl::limits::CLAIM;
use waypost_mcl::protocol::Answer;
use waypost_routing::Time;

use super::{Consumer, Consumers};
use crate::clients::handle::RequestHandle;
use crate::mailboxes::{Queues, Silence};
use crate::model::Result;
use crate::txn::Txn;

/// How long a consumer may leave its offers unclaimed. The time grows with each reset that takes some back, so that a
/// slow consumer, or one on a slow link, is not sent the same messages over and over.
const CLAIM_TIME: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(600) };

/// How often a consumer that only holds leases is asked whether it is still running.
const PROBE_EVERY: Duration = Duration::from_secs(60);

/// How a consumer is given its messages.
#[derive(Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// The client has never asked for offers, so each message is leased as it is sent.
    #[default]
    Direct,
    /// The client takes offers.
    Offering,
    /// The client takes offers, but has been sent a reset that it has not yet seen.
    Reset,
}

/// The offers of one consumer.
#[derive(Default)]
pub(super) struct Offers {
    pub(super) mode: Mode,
    /// The offsets of the unclaimed offers, oldest first.
    pub(super) unclaimed: VecDeque<u64>,
    /// When the consumer last asked for messages, on the running time.
    pub(super) asked_at: Time,
    /// When the consumer said that its application is waiting, unless it has been sent a message or given credit since.
    pub(super) idle_since: Option<Time>,
    /// When the consumer last showed that it is running, on the running time.
    heard_at: Time,
    /// How many resets have taken offers back.
    resets: u32,
}

impl Offers {
    /// When to reset the consumer, if it claims nothing from now on.
    pub(super) fn deadline(&self, tx: &Txn) -> Time {
        tx.running_time() + CLAIM_TIME.after(self.resets)
    }
}

impl Consumers {
    /// Notes that a consumer has asked for messages, and that its client takes offers.
    pub(in crate::clients) fn enable_offers(&mut self, tx: &Txn, handle: RequestHandle) {
        let Some(Consumer { offers, .. }) = self.get_mut(handle) else { return };
        if offers.mode == Mode::Direct {
            offers.mode = Mode::Offering;
        }
        (offers.asked_at, offers.idle_since) = (tx.running_time(), None);
        offers.heard_at = tx.running_time();
    }

    /// Notes that a consumer's application waits for a message, unless some are already on their way to it.
    pub(in crate::clients) fn note_waiting(&mut self, tx: &Txn, handle: RequestHandle) {
        let Some(Consumer { offers, .. }) = self.in_mode(handle, Mode::Offering) else { return };
        if offers.unclaimed.is_empty() {
            offers.idle_since = Some(tx.running_time());
        }
    }

    /// The consumer with this handle, if it is in this mode.
    fn in_mode(&mut self, handle: RequestHandle, mode: Mode) -> Option<&mut Consumer> {
        self.get_mut(handle).filter(|consumer| consumer.offers.mode == mode)
    }

    /// Turns a consumer's next `count` offers into leases.
    pub(in crate::clients) fn claim(
        &mut self,
        tx: &mut Txn,
        queues: &mut Queues,
        handle: RequestHandle,
        count: u32,
    ) {
        let Some(consumer) = self.in_mode(handle, Mode::Offering) else { return };
        let (hold, is_timed) = (consumer.hold(tx), consumer.lease.is_some());
        let Consumer { offers, registration, .. } = consumer;
        let count = offers.unclaimed.len().min(count as usize).min(CLAIM);
        queues.claim(tx, registration, &Vec::from_iter(offers.unclaimed.drain(..count)), hold);
        offers.heard_at = tx.running_time();
        let (deadline, answer) = (offers.deadline(tx), Answer::Claimed(count as u32));
        self.resets.set(handle, deadline);
        // The attempt was stored with the offer. Only a timed lease has more to store: the time at which it ends.
        if is_timed { handle.answer(tx, answer) } else { handle.answer_at_once(tx, answer) }
    }

    /// Notes that a consumer has seen its reset, so that its requests count again.
    pub(in crate::clients) fn resume(&mut self, tx: &Txn, queues: &mut Queues, handle: RequestHandle) {
        let Some(consumer) = self.in_mode(handle, Mode::Reset) else { return };
        consumer.offers.mode = Mode::Offering;
        consumer.offers.heard_at = tx.running_time();
        queues.set_silence(&consumer.registration, None);
        self.resets.set(handle, tx.running_time() + PROBE_EVERY);
    }

    /// Resets the consumers that have messages, and have claimed none for too long.
    pub(super) fn reset_overdue(&mut self, tx: &mut Txn, queues: &mut Queues) -> Result<()> {
        while let Some(handle) = self.resets.pop_due(tx.running_time()) {
            let Some(consumer) = self.get_mut(handle) else { continue };
            let queue = &consumer.registration.queue;
            let has_untimed_leases = consumer.lease.is_none() && queues.held_by(queue, consumer.holder()) > 0;
            if has_untimed_leases || !consumer.offers.unclaimed.is_empty() {
                self.reset(tx, queues, handle)?;
            }
        }
        Ok(())
    }

    /// Takes back a consumer's offers and its credit, if its client takes offers and it is not reset already.
    pub(super) fn reset(&mut self, tx: &mut Txn, queues: &mut Queues, handle: RequestHandle) -> Result<()> {
        let Some(consumer) = self.in_mode(handle, Mode::Offering) else { return Ok(()) };
        let (holder, offers) = (consumer.holder(), &mut consumer.offers);
        let unclaimed = std::mem::take(&mut offers.unclaimed);
        let taken_back = unclaimed.len() as u64;
        offers.mode = Mode::Reset;
        offers.resets += u32::from(taken_back > 0);
        let silence = Silence { since: offers.heard_at, reset: tx.running_time(), holder, taken_back };
        queues.set_silence(&consumer.registration, Some(silence));
        queues.take_back(tx, &consumer.registration, unclaimed.into_iter())?;
        self.take_credit(handle);
        handle.answer(tx, Answer::Reset);
        Ok(())
    }
}
