//! A consumer's turn: one batch of deliveries, with limits on its size and on the work of finding its messages.
//!
//! The client session makes a [`Turn`] from the consumer's credit, and [`Queues::serve`](super::Queues::serve) fills
//! it.

use waypost_config::settings::Settings;
use waypost_mcl::{Lease, Message};

use super::holds::{Hold, LeaseOwner};

/// Reading this many bytes counts as one step of a search.
const STEP_BYTES: usize = 256;

pub(crate) struct Turn {
    /// How many more messages the turn may take.
    pub(super) messages: usize,
    /// How many more bytes the turn may take. Its last message may exceed this.
    pub(super) bytes: usize,
    /// The hold that each message gets as it is leased.
    pub(super) hold: Hold,
    pub(super) holder: LeaseOwner,
    /// How many more steps of searching the turn may take.
    steps: usize,
    pub(super) given: Vec<(Lease, Message)>,
}

impl Turn {
    pub(crate) fn new(
        settings: &Settings,
        count: usize,
        bytes: usize,
        hold: Hold,
        holder: LeaseOwner,
    ) -> Self {
        Self { messages: count, bytes, hold, holder, steps: settings.limits.search_steps, given: Vec::new() }
    }

    pub(super) fn give(&mut self, lease: Lease, message: Message) {
        self.messages -= 1;
        self.bytes = self.bytes.saturating_sub(message.content.size());
        self.given.push((lease, message));
    }

    /// Counts the work of looking at one message, and of reading so many of its bytes.
    pub(super) fn spend(&mut self, bytes: usize) {
        self.steps = self.steps.saturating_sub(1 + bytes / STEP_BYTES);
    }

    /// Counts the work of reading bytes, without the step for a further message.
    pub(super) fn spend_bytes(&mut self, bytes: usize) {
        self.steps = self.steps.saturating_sub(bytes / STEP_BYTES);
    }

    /// Ends the turn before the end of the queue. The consumer gets another soon.
    pub(super) fn cut_short(&mut self) {
        self.steps = 0;
    }

    /// Whether the turn has no steps left, so that messages may remain which it has not reached.
    pub(super) fn is_spent(&self) -> bool {
        self.steps == 0
    }

    pub(super) fn is_over(&self) -> bool {
        self.messages == 0 || self.bytes == 0 || self.is_spent()
    }
}
