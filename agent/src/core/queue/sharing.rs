//! The room of messages that are in several of a site's queues and streams.
//!
//! Each queue answers for all of their bytes, since it alone may come to keep them. The site stores them once, and so
//! counts them once. `core::sharing` does the same for lanes.

use serde::{Deserialize, Serialize};

use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::mailboxes::Entry;
use crate::core::store::{Key, Result, Table};

/// The least content that is worth a row to count its sharers.
const WORTH_SHARING: u64 = 4 << 10;

/// One queue's share in some consecutive letters of a body.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Share {
    body: BodyId,
    start: u32,
    count: u32,
    bytes: u64,
}

/// The bytes that queues are charged beyond what is stored.
fn overlap_key() -> Key {
    Table::Totals.key().name("queue overlap")
}

fn overlap(cx: &Context) -> Result<u64> {
    Ok(cx.store.get(&overlap_key())?.unwrap_or(0))
}

fn put_or_delete(cx: &mut Context, key: Key, number: u64) {
    if number == 0 { cx.store.delete(key) } else { cx.store.put(key, &number) }
}

/// Takes the overlap off, once every queue has been charged what it holds.
pub(super) fn recover(cx: &mut Context) -> Result<()> {
    let overlap = overlap(cx)?;
    cx.room.discount(&cx.site, overlap);
    Ok(())
}

impl Share {
    pub(super) fn of(entry: &Entry<'_>) -> Option<Self> {
        let bytes = entry.letters.iter().map(|letter| letter.content.full_size() as u64).sum();
        let count = entry.letters.len() as u32;
        (bytes >= WORTH_SHARING).then_some(Self { body: entry.body, start: entry.start, count, bytes })
    }

    fn key(self) -> Key {
        self.body.key(Table::QueueSharers).fixed(&self.start.to_be_bytes()).fixed(&self.count.to_be_bytes())
    }

    /// Stores that there is one more sharer. Returns whether there were others.
    pub(super) fn record(self, cx: &mut Context) -> Result<bool> {
        let others: u64 = cx.store.get(&self.key())?.unwrap_or(0);
        cx.store.put(self.key(), &(others + 1));
        if others > 0 {
            put_or_delete(cx, overlap_key(), overlap(cx)? + self.bytes);
        }
        Ok(others > 0)
    }

    /// One more queue has been charged for these letters.
    pub(super) fn join(self, cx: &mut Context) -> Result<()> {
        if self.record(cx)? {
            cx.room.discount(&cx.site, self.bytes);
        }
        Ok(())
    }

    /// One of the queues is about to be refunded.
    pub(super) fn leave(self, cx: &mut Context) -> Result<()> {
        let others = cx.store.require::<u64>(&self.key())?.saturating_sub(1);
        put_or_delete(cx, self.key(), others);
        if others > 0 {
            put_or_delete(cx, overlap_key(), overlap(cx)?.saturating_sub(self.bytes));
            cx.room.end_discount(&cx.site, self.bytes);
        }
        Ok(())
    }
}
