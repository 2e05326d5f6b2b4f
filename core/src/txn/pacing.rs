//! Cuts bulk work into steps, so that the agent keeps serving its clients and links meanwhile.
//!
//! Every loop whose length depends on the backlog asks [`Txn::should_pause`] in each round. `Core` begins a new
//! step for each input and for each of its tasks, and comes back shortly after any step that was cut short.

use std::time::Duration;

use waypost_routing::Time;

use super::Txn;

/// The pause after a step that was cut short. It only has to hand control back to the driver.
const BETWEEN_STEPS: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Pacing {
    /// The store's measure of work when the present step began.
    began: u64,
    resume_at: Option<Time>,
}

impl Txn {
    /// Whether bulk work should stop for now, because its step is used up or the next commit is full.
    pub(crate) fn should_pause(&self) -> bool {
        self.is_step_used_up() || self.is_congested()
    }

    /// Whether the present step is used up. Work that must continue while the next commit is full checks only this.
    pub(crate) fn is_step_used_up(&self) -> bool {
        self.store.work() - self.pacing.began >= self.settings.limits.step_work
    }

    /// Ends the present step, and gives the work that follows a whole step of its own.
    pub(crate) fn next_step(&mut self) {
        if self.is_step_used_up() {
            self.pacing.resume_at = Some(self.now + BETWEEN_STEPS);
        }
        self.pacing.began = self.store.work();
    }

    /// When to resume work that was cut short, if any was.
    pub(crate) fn resume_at(&self) -> Option<Time> {
        self.pacing.resume_at
    }

    /// Begins a round in which every task gets a step, including any task that was cut short.
    pub(crate) fn resume(&mut self) {
        self.pacing = Pacing { began: self.store.work(), resume_at: None };
    }
}
