//! The size of the batches that the PostgreSQL and Kafka doors move in one transaction.
//!
//! A transaction is refused as a whole. Halving the batch finds the one message at fault in a few tries, and keeping the
//! smaller size for the next batch means that a run of faulty messages costs one try each.

/// A batch ends at about this many bytes.
pub(crate) const BATCH_BYTES: usize = 8 << 20;

/// The largest body, in bytes. A row or a record is held in memory whole.
pub(crate) const LARGEST_BODY: u64 = 64 << 20;

/// The most messages in the next batch.
pub(crate) struct BatchSize(usize);

impl Default for BatchSize {
    fn default() -> Self {
        Self(Self::MOST)
    }
}

impl BatchSize {
    pub(crate) const MOST: usize = 4096;

    pub(crate) fn get(&self) -> usize {
        self.0
    }

    /// Notes that a batch was taken.
    pub(crate) fn grow(&mut self) {
        self.0 = (2 * self.0).min(Self::MOST);
    }

    /// Notes that a batch of `refused` messages was not. Returns whether there is a smaller one to try.
    pub(crate) fn shrink_below(&mut self, refused: usize) -> bool {
        self.0 = (refused / 2).max(1);
        refused > 1
    }
}
