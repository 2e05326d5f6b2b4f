//! Visits every row under a prefix, one step at a time, for background tasks such as the sweep.

use serde::de::DeserializeOwned;

use super::Txn;
use crate::model::Result;
use crate::store::Key;

/// The most rows that one step visits.
const STEP_ROWS: usize = 512;

/// How many rows are read at a time. A step that is cut short wastes the rest of its page, so pages are small.
const PAGE: usize = 32;

/// A walk over the rows under a prefix, in the order of their keys.
pub(crate) struct Walk {
    prefix: Key,
    /// The key from which the walk continues, unless it has ended.
    from: Option<Key>,
}

impl Walk {
    pub(crate) fn new(prefix: Key) -> Self {
        Self { from: Some(prefix.clone()), prefix }
    }

    /// Visits the next rows, and at least one if any is left. Returns whether there may be more.
    ///
    /// Rows are read ahead, so `visit` must not change any row under the prefix but the one that it is given.
    pub(crate) fn step<T: DeserializeOwned>(
        &mut self,
        tx: &mut Txn,
        mut visit: impl FnMut(&mut Txn, Key, T) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..STEP_ROWS / PAGE {
            let Some(from) = self.from.take() else { break };
            let page = tx.store.page(&self.prefix, from, PAGE)?;
            self.from = page.get(PAGE - 1).map(|(last, _)| last.clone().next());
            for (key, row) in page {
                visit(tx, key.clone(), row)?;
                if tx.should_pause() {
                    self.from = Some(key.next());
                    return Ok(true);
                }
            }
        }
        Ok(self.from.is_some())
    }
}
