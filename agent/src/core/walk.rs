//! Visiting every row of a table, a step at a time.

use serde::de::DeserializeOwned;

use super::context::Context;
use super::store::{Key, Result};

/// The most rows that one step visits.
const STEP_ROWS: usize = 512;

/// The rows that are read at a time. A step that is cut short has read the rest of them in vain.
const PAGE: usize = 32;

/// A walk over the rows under a prefix, in the order of their keys.
pub(crate) struct Walk {
    prefix: Key,
    /// Where the walk goes on, unless it has ended.
    from: Option<Key>,
}

impl Walk {
    pub(crate) fn new(prefix: Key) -> Self {
        Self { from: Some(prefix.clone()), prefix }
    }

    /// Visits the next rows, and at least one. Returns whether there may be more.
    ///
    /// Rows are read ahead, so `visit` must not change any of them but the one that it is given.
    pub(crate) fn step<T: DeserializeOwned>(
        &mut self,
        cx: &mut Context,
        mut visit: impl FnMut(&mut Context, Key, T) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..STEP_ROWS / PAGE {
            let Some(from) = self.from.take() else { break };
            let page = cx.store.page(&self.prefix, from, PAGE)?;
            self.from = page.get(PAGE - 1).map(|(last, _)| last.clone().next());
            for (key, row) in page {
                visit(cx, key.clone(), row)?;
                if cx.should_pause() {
                    self.from = Some(key.next());
                    return Ok(true);
                }
            }
        }
        Ok(self.from.is_some())
    }
}
