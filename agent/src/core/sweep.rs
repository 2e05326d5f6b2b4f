//! Deleting the rows that are kept only for a time.
//!
//! They are walked now and then, a page at a time. An alarm for each would cost every request two more
//! writes, to spare a walk that costs less.

use std::time::Duration;

use serde::de::DeserializeOwned;
use waypost_routing::Time;

use super::clients::Memo;
use super::context::Context;
use super::post::Post;
use super::register::{Position, Sent};
use super::store::{Key, Result, Table};

const FIRST_WALK: Duration = Duration::from_secs(60);
const BETWEEN_WALKS: Duration = Duration::from_secs(3600);
const BETWEEN_PAGES: Duration = Duration::from_millis(10);
const PAGE: usize = 512;

pub(crate) struct Sweeper {
    pub(crate) due: Time,
    memos: Walk,
    replies: Walk,
    sent: Walk,
    order_keys: Walk,
}

struct Walk {
    table: Table,
    /// Where it goes on, unless it has ended.
    from: Option<Key>,
}

impl Walk {
    /// Visits the next page. Returns whether there may be more.
    fn step<T: DeserializeOwned>(
        &mut self,
        cx: &mut Context,
        mut visit: impl FnMut(&mut Context, Key, T) -> Result<()>,
    ) -> Result<bool> {
        let Some(from) = self.from.take() else { return Ok(false) };
        let page = cx.store.page(&self.table.key(), from, PAGE)?;
        self.from = page.get(PAGE - 1).map(|(last, _)| last.clone().next());
        page.into_iter().try_for_each(|(key, row)| visit(cx, key, row))?;
        Ok(self.from.is_some())
    }
}

impl Sweeper {
    pub(crate) fn new(now: Time) -> Self {
        Self::starting(now + FIRST_WALK)
    }

    fn starting(due: Time) -> Self {
        let tables = [Table::Memos, Table::Replies, Table::Sent, Table::OrderKeys];
        let [memos, replies, sent, order_keys] = tables.map(|table| Walk { table, from: Some(table.key()) });
        Self { due, memos, replies, sent, order_keys }
    }

    pub(crate) fn advance(&mut self, cx: &mut Context, post: &mut Post) -> Result<()> {
        if cx.now < self.due {
            return Ok(());
        }
        let more = [
            self.memos.step(cx, |cx, key, memo: Memo| {
                memo.sweep(cx, key);
                Ok(())
            })?,
            self.replies.step(cx, |cx, _, row| post.mailboxes.replies.sweep(cx, &row))?,
            self.sent.step(cx, |cx, key, sent: Sent| {
                let in_use = match &sent.position {
                    Position::Lane(lane, first) => post.outbox.is_unconfirmed(*lane, first + sent.count - 1),
                    Position::Queue(place) => !post.mailboxes.queues.is_past(cx, place, sent.count)?,
                    Position::Copies { queues: copies, .. } => sent.has_rows_for(cx, copies)?,
                    Position::Failed(_) => false,
                };
                sent.sweep(cx, key, in_use);
                Ok(())
            })?,
            self.order_keys.step(cx, |cx, key, last| {
                post.outbox.sweep_key(cx, key, &last);
                Ok(())
            })?,
        ];
        self.due = cx.now + BETWEEN_PAGES;
        if !more.contains(&true) {
            *self = Self::starting(cx.now + BETWEEN_WALKS);
            // Every commit stores the site's clock, so a crash sets an idle site back an hour at most.
            cx.hurry();
        }
        Ok(())
    }
}
