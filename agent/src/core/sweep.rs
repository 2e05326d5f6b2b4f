//! Deleting the rows that are kept only for a time.
//!
//! They are walked now and then, a page at a time. An index by time would cost every request two more
//! writes, to spare a walk that costs less.

use std::time::Duration;

use waypost_routing::Time;

use super::clients::Memo;
use super::context::Context;
use super::replies::{self, Replies};
use super::store::{Key, Result, Table};

const FIRST_WALK: Duration = Duration::from_secs(60);
const BETWEEN_WALKS: Duration = Duration::from_secs(3600);
const BETWEEN_PAGES: Duration = Duration::from_millis(10);
const PAGE: usize = 512;

pub(crate) struct Sweeper {
    pub(crate) due: Time,
    /// Where each walk goes on, unless it has ended.
    memos: Option<Key>,
    replies: Option<Key>,
}

impl Sweeper {
    pub(crate) fn new(now: Time) -> Self {
        Self::starting(now + FIRST_WALK)
    }

    fn starting(due: Time) -> Self {
        Self { due, memos: Some(Table::Requests.key()), replies: Some(Table::Replies.key()) }
    }

    pub(crate) fn advance(&mut self, cx: &mut Context, replies: &mut Replies) -> Result<()> {
        if cx.now < self.due {
            return Ok(());
        }
        if let Some(from) = self.memos.take() {
            for (key, memo) in cx.store.page::<Memo>(&Table::Requests.key(), from, PAGE)? {
                self.memos = Some(key.clone().next());
                memo.sweep(cx, key);
            }
        }
        if let Some(from) = self.replies.take() {
            for (key, row) in cx.store.page::<replies::Row>(&Table::Replies.key(), from, PAGE)? {
                self.replies = Some(key.clone().next());
                replies.sweep(cx, key, &row)?;
            }
        }
        self.due = cx.now + BETWEEN_PAGES;
        if self.memos.is_none() && self.replies.is_none() {
            *self = Self::starting(cx.now + BETWEEN_WALKS);
            // Every commit stores the site's clock, so a crash sets an idle site back an hour at most.
            cx.hurry();
        }
        Ok(())
    }
}
