//! Offers: deliveries that a client may not show to its application before it has claimed them.
//!
//! The agent cannot tell a suspended consumer from a slow one, and need not. What is claimed stays with the consumer
//! however long it takes. What is only offered can be recalled at any time, since a claim that comes too late is not
//! granted. A recall also takes the consumer's credit, and the consumer is ignored until it says that it has seen the
//! recall. So a request that crosses a recall is never applied to later offers.

use std::collections::VecDeque;
use std::time::Duration;

use waypost_mcl::limits::CLAIM;
use waypost_mcl::protocol::Answer;
use waypost_routing::Time;

use super::Asker;
use super::consumers::Consumers;
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::queue::{Queues, Silence};
use crate::core::store::Result;

/// How long a consumer may leave its offers unclaimed. The time grows with each recall that takes some back, so that a
/// slow consumer, or one on a slow link, is not sent the same messages over and over.
const CLAIM_TIME: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(600) };

/// How often a consumer that only holds leases is asked whether it is still running.
const PROBE_EVERY: Duration = Duration::from_secs(60);

/// The state of a consumer whose client takes offers.
#[derive(Default)]
pub(super) struct Offers {
    /// The offsets of its unclaimed offers, oldest first.
    pub(super) unclaimed: VecDeque<u64>,
    /// When it last asked for messages, and when it last did so or claimed some, on the running time.
    pub(super) asked_at: Time,
    pub(super) heard_at: Time,
    /// The recalls that have taken offers back.
    recalls: u32,
    pub(super) is_recalled: bool,
}

impl Offers {
    /// When to recall the consumer, if it claims nothing from now on.
    pub(super) fn deadline(&self, cx: &Context) -> Time {
        cx.running_time() + CLAIM_TIME.after(self.recalls)
    }
}

impl Consumers {
    /// Leases a consumer its next `count` offers.
    pub(super) fn claim(&mut self, cx: &mut Context, queues: &mut Queues, asker: Asker, count: u32) {
        let Some(consumer) = self.get_mut(asker) else { return };
        let (hold, is_timed) = (consumer.hold(cx, asker), consumer.lease.is_some());
        let Some(offers) = consumer.offers.as_mut().filter(|offers| !offers.is_recalled) else { return };
        let count = offers.unclaimed.len().min(count as usize).min(CLAIM);
        queues.claim(cx, &consumer.seat, &Vec::from_iter(offers.unclaimed.drain(..count)), hold);
        offers.heard_at = cx.running_time();
        let (deadline, answer) = (offers.deadline(cx), Answer::Claimed(count as u32));
        self.recalls.set(asker, deadline);
        // The attempt was stored with the offer. Only the end of a timed lease has still to be.
        if is_timed { asker.answer(cx, answer) } else { asker.answer_at_once(cx, answer) }
    }

    /// A consumer has seen its recall.
    pub(super) fn resume(&mut self, cx: &Context, queues: &mut Queues, asker: Asker) {
        let Some(consumer) = self.get_mut(asker) else { return };
        let Some(offers) = consumer.offers.as_mut().filter(|offers| offers.is_recalled) else { return };
        (offers.is_recalled, offers.heard_at) = (false, cx.running_time());
        queues.set_silence(&consumer.seat, None);
        self.recalls.set(asker, cx.running_time() + PROBE_EVERY);
    }

    /// Recalls the consumers that have messages, and have claimed none for too long.
    pub(super) fn recall_overdue(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        while let Some(asker) = self.recalls.pop_due(cx.running_time()) {
            let Some(consumer) = self.get_mut(asker) else { continue };
            let has_offers = consumer.offers.as_ref().is_some_and(|offers| !offers.unclaimed.is_empty());
            let has_leases =
                consumer.lease.is_none() && queues.held_by(&consumer.seat.queue, consumer.holder(asker)) > 0;
            if has_offers || has_leases {
                self.recall(cx, queues, asker)?;
            }
        }
        Ok(())
    }

    /// Takes a consumer's offers and its credit, if its client takes offers.
    pub(super) fn recall(&mut self, cx: &mut Context, queues: &mut Queues, asker: Asker) -> Result<()> {
        let Some(consumer) = self.get_mut(asker) else { return Ok(()) };
        let holder = consumer.holder(asker);
        let Some(offers) = consumer.offers.as_mut().filter(|offers| !offers.is_recalled) else {
            return Ok(());
        };
        let unclaimed = std::mem::take(&mut offers.unclaimed);
        let taken_back = unclaimed.len() as u64;
        offers.is_recalled = true;
        offers.recalls += u32::from(taken_back > 0);
        let silence = Silence { since: offers.heard_at, recalled: cx.running_time(), holder, taken_back };
        queues.set_silence(&consumer.seat, Some(silence));
        queues.take_back(cx, &consumer.seat, unclaimed.into_iter())?;
        self.take_credit(asker);
        asker.answer(cx, Answer::Recalled);
        Ok(())
    }
}
