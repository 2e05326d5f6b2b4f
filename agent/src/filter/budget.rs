//! How much work one filter may do on one message.

use std::cell::Cell;

/// The steps that a filter may take on any message. A step is about the work of comparing one character.
const STEPS: usize = 250_000;

/// And for each byte of the message, so that a filter may read a large one a few times over, but its cost
/// never grows faster than the message does.
const STEPS_PER_BYTE: usize = 16;

/// The steps that are left. It counts work and not time, so that every site gives the same answer.
pub(super) struct Budget(Cell<Option<usize>>);

impl Budget {
    pub(super) fn for_message(bytes: usize) -> Self {
        Self(Cell::new(Some(STEPS + STEPS_PER_BYTE * bytes)))
    }

    /// Pays for work that is about to be done. After one `None`, nothing more can be paid for.
    pub(super) fn spend(&self, steps: usize) -> Option<()> {
        self.0.set(self.0.get()?.checked_sub(steps));
        self.0.get().map(drop)
    }

    pub(super) fn is_spent(&self) -> bool {
        self.0.get().is_none()
    }
}
