//! The limit on the work that one filter may do on one message. Each evaluation starts with a new [`Budget`].

use std::cell::Cell;

/// The steps allowed for any message. A step is about the work of comparing one character.
const STEPS: usize = 250_000;

/// The extra steps allowed for each byte of the message. A filter can therefore read a large message a few times, but
/// its cost grows at most linearly with the size.
const STEPS_PER_BYTE: usize = 16;

/// The steps that an evaluation has left. The limit is on steps and not time, so that every site gets the same result.
pub(super) struct Budget {
    granted: usize,
    left: Cell<Option<usize>>,
}

impl Budget {
    pub(super) fn for_message(bytes: usize) -> Self {
        let granted = STEPS + STEPS_PER_BYTE * bytes;
        Self { granted, left: Cell::new(Some(granted)) }
    }

    /// Deducts the cost of work that is about to be done. Returns `None` if the budget is too small, and always after
    /// that.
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
