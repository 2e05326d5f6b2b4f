//! Which deliveries count toward a queue's `max_attempts`.
//!
//! A lease's attempt number rises with every delivery that an application may have seen, so that a repeat shows. But
//! a consumer that dies loses all that it had fetched ahead, and at most one of those messages killed it. So
//! `max_attempts` is held against a separate count of failures. A delivery is a failure in three cases:
//!
//! - The consumer says so, with a nack.
//! - The message was all that its holder had. It is counted with the lease, in case the agent is what it kills.
//! - It is the oldest lease of a connection that is lost, or of timed leases that lapse together.
//!
//! The oldest lease may be innocent, if its acknowledgement died with the consumer. So the messages of a lost holder are
//! suspects, and go out in trials: first one, then twice as many each time, and the holder gets nothing more until it has
//! settled them. An innocent suspect is done after its trial, and a poison message ends up alone in one.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::settings::MAX_ATTEMPTS;
use waypost_mcl::limits::BATCH;

use super::log::Queue;
use super::run::{Run, Spot, State};
use super::turn::Turn;
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::store::Result;

/// How long a trial may last. An application may gather several messages before it settles any, and must get them in
/// the end. The time grows with the suspect's failures, so that a slow one comes to be tried alone too.
const TRIAL: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

/// What the deliveries of one message have come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) failures: u32,
    /// Whether `failures` includes the latest lease.
    is_counted: bool,
    /// Whether a lease was lost with no verdict, and no consumer has given one since.
    is_suspect: bool,
}

impl Tally {
    /// The tally of a message that enters a queue again, with its leases gone.
    pub(super) fn carried_over(self, state: State) -> Self {
        Self { is_counted: false, is_suspect: self.is_suspect || state == State::Leased, ..self }
    }

    fn count(&mut self) {
        self.failures += u32::from(!std::mem::replace(&mut self.is_counted, true));
    }
}

impl Run {
    /// The consumer has given up on its attempt at a message. Returns the failures so far.
    pub(super) fn note_failure(&mut self, offset: u64) -> u32 {
        self.change_tally(offset, |tally| {
            tally.count();
            tally.is_suspect = false;
        });
        self.tally(offset).failures
    }

    /// No application has seen the latest delivery of a message.
    pub(super) fn undo_attempt(&mut self, offset: u64) {
        self.change(offset).attempts -= 1;
        self.forgive(offset);
    }

    /// The latest delivery of a message is no failure, though it may have been counted as one ahead of time.
    pub(super) fn forgive(&mut self, offset: u64) {
        self.change_tally(offset, |tally| tally.failures -= u32::from(std::mem::take(&mut tally.is_counted)));
    }
}

impl Queue {
    pub(super) fn max_attempts(&self) -> u32 {
        self.settings.max_attempts.unwrap_or(MAX_ATTEMPTS)
    }

    /// Leases a message to the holder whose turn it is, and returns the attempt's number. A suspect may cut the turn short.
    pub(super) fn begin_attempt(&mut self, cx: &mut Context, spot: Spot, turn: &mut Turn) -> Result<u32> {
        let holds_nothing = !self.holds.holdings.contains_key(&turn.holder);
        let run = self.runs.require(&cx.store, spot)?;
        let mut tally = run.tally(spot.offset).carried_over(run.progress(spot.offset).state);
        let mut trial_ends = None;
        if tally.is_suspect && holds_nothing && self.trial_size < BATCH {
            turn.messages = turn.messages.min(self.trial_size);
            self.trial_size *= 2;
            trial_ends = Some(cx.now + TRIAL.after(tally.failures.saturating_sub(1)));
        }
        if holds_nothing && turn.messages == 1 {
            tally.count();
        }
        run.change_tally(spot.offset, |old| *old = tally);
        let progress = run.change(spot.offset);
        progress.state = State::Leased;
        progress.attempts = progress.attempts.saturating_add(1);
        let attempt = progress.attempts;
        self.begin_hold(cx, spot, turn.hold, Some(turn.holder));
        if trial_ends.is_some() {
            self.holds.holdings.entry(turn.holder).and_modify(|holding| holding.trial_ends = trial_ends);
        }
        Ok(attempt)
    }

    /// A holder was lost, and this message is the likeliest cause. Where one failure is the end of a message, that is
    /// left to its trial.
    pub(super) fn blame(&mut self, cx: &Context, spot: Spot) -> Result<()> {
        self.trial_size = 1;
        if self.max_attempts() > 1 {
            self.runs.require(&cx.store, spot)?.change_tally(spot.offset, Tally::count);
        }
        Ok(())
    }

    /// Ends the timed leases and the pauses that have run out, in the run that holds `spot`.
    pub(super) fn end_holds(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        for offset in self.runs.require(&cx.store, spot)?.offsets() {
            let spot = Spot { offset, ..spot };
            if !self.has_run_out(cx, spot) {
                continue;
            }
            let run = self.runs.require(&cx.store, spot)?;
            if run.progress(offset).state == State::Leased {
                run.change_tally(offset, |tally| tally.is_suspect = true);
                if let Some(likeliest) = self.holds.blame_for_lapse(cx.now, offset) {
                    self.blame(cx, likeliest)?;
                }
            }
            self.give_back(cx, spot, None)?;
        }
        Ok(())
    }
}
