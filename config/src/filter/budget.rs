//! How much work one filter may do on one message.

use std::cell::Cell;

/// The steps that a filter may take on any message. A step is about the work of comparing one character.
const STEPS: usize = 250_000;

/// And for each byte of the message, so that a filter may read a large one a few times over, but its cost
/// never grows faster than the message does.
const STEPS_PER_BYTE: usize = 16;

/// The steps that are left. It counts work and not time, so that every site gives the same answer.
pub(super) struct Budget {
    granted: usize,
    left: Cell<Option<usize>>,
}

impl Budget {
    pub(super) fn for_message(bytes: usize) -> Self {
        let granted = STEPS + STEPS_PER_BYTE * bytes;
        Self { granted, left: Cell::new(Some(granted)) }
    }

    /// Pays for work that is about to be done. After one `None`, nothing more can be paid for.
    pub(super) fn spend(&self, steps: usize) -> Option<()> {
        self.left.set(self.left.get()?.checked_sub(steps));
        self.left.get().map(drop)
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.get().is_none()
    }

    pub(super) fn used(&self) -> usize {
        self.granted - self.left.get().unwrap_or(0)
    }
}
