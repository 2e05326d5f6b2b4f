//! Which deliveries count toward a queue's `max_attempts`.
//!
//! A lease's attempt number rises with every delivery that an application may have seen, so that it can recognise a
//! repeat. But a consumer that dies loses all that it had prefetched, and at most one of those messages killed it. So
//! `max_attempts` limits a separate count of failures. A delivery is a failure in three cases:
//!
//! - The consumer says so, with a nack.
//! - The message was the only one that its holder had. This failure is counted as the lease begins, in case the message
//!   kills the agent.
//! - The lease is the oldest of a connection that is lost, or the oldest of timed leases that lapse together.
//!
//! The oldest lease may be innocent, if its acknowledgement died with the consumer. So all the messages of a lost
//! holder are *suspects*, and are delivered in small batches called *trials*: first one message, then twice as many
//! each time. A holder gets nothing more until it has settled its trial. An innocent suspect is done after its trial,
//! and a poison message ends up in a trial by itself.

use std::time::Duration;

use waypost_config::settings::MAX_ATTEMPTS;
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Backoff, Lease};

use super::queue::Queue;
use super::run::{Failures, QueueSlot, State};
use super::turn::Turn;
use crate::model::Result;
use crate::store::Store;
use crate::txn::Txn;

/// How long a trial may last. It must end, because an application may gather several messages before it settles any.
/// The time grows with the suspect's failures, so that a message which is slow to kill is also tried alone in the end.
const TRIAL: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

impl Queue {
    pub(super) fn max_attempts(&self) -> u32 {
        self.settings.max_attempts.unwrap_or(MAX_ATTEMPTS)
    }

    /// Leases a stored message and adds it to the turn. If it is a suspect, the turn may become a trial.
    pub(super) fn begin_attempt(&mut self, tx: &mut Txn, slot: QueueSlot, turn: &mut Turn) -> Result<()> {
        let place = self.place(slot);
        let holds_nothing = !self.holds.by_holder.contains_key(&turn.holder);
        let run = self.runs.require(&tx.store, slot)?;
        let failures = run.failures(slot.offset).without_lease(run.progress(slot.offset).state);
        let begins_trial = failures.is_suspect && holds_nothing && self.trial_size < BATCH;
        if begins_trial {
            turn.messages = turn.messages.min(self.trial_size);
            self.trial_size *= 2;
        }
        let is_alone = holds_nothing && turn.messages == 1;
        run.set_failures(slot.offset, if is_alone { failures.counted() } else { failures });
        let progress = run.change(slot.offset);
        progress.state = State::Leased;
        progress.attempts = progress.attempts.saturating_add(1);
        let lease = Lease::new(place, run.entered, run.progress(slot.offset).attempts);
        self.begin_hold(tx, slot, turn.hold, Some(turn.holder));
        if begins_trial && let Some(leases) = self.holds.by_holder.get_mut(&turn.holder) {
            leases.trial_ends = Some(tx.now + TRIAL.after(failures.count.saturating_sub(1)));
        }
        turn.give(lease, self.runs.require(&tx.store, slot)?.delivery(tx, slot.offset)?);
        Ok(())
    }

    /// Counts a failure for the message that is the likeliest cause of a holder's loss. If one failure would end the
    /// message, nothing is counted, and its trial decides.
    pub(super) fn blame(&mut self, store: &Store, slot: QueueSlot) -> Result<()> {
        self.trial_size = 1;
        if self.max_attempts() > 1 {
            let run = self.runs.require(store, slot)?;
            run.set_failures(slot.offset, run.failures(slot.offset).counted());
        }
        Ok(())
    }

    /// Ends the timed leases and the pauses that are over, in the run that holds `slot`.
    pub(super) fn end_lapsed_holds(&mut self, tx: &mut Txn, slot: QueueSlot) -> Result<()> {
        for offset in self.runs.require(&tx.store, slot)?.offsets() {
            if !self.holds.has_lapsed(tx.now, offset) {
                continue;
            }
            let slot = QueueSlot { offset, ..slot };
            let run = self.runs.require(&tx.store, slot)?;
            if run.progress(offset).state == State::Leased {
                run.set_failures(offset, Failures { is_suspect: true, ..run.failures(offset) });
                if let Some(likeliest) = self.holds.blame_for_lapse(tx.now, offset) {
                    self.blame(&tx.store, likeliest)?;
                }
            }
            self.give_back(tx, slot, None)?;
        }
        Ok(())
    }
}
