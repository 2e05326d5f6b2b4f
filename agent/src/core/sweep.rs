//! Deleting the rows that are kept only for a time.
//!
//! They are walked now and then, a page at a time. An alarm for each would cost every request two more
//! writes, to spare a walk that costs less.

use std::time::Duration;

use waypost_mcl::Failure;
use waypost_routing::Time;

use super::clients::Memo;
use super::context::Context;
use super::outbox::sweep_settled;
use super::post::Post;
use super::register::{Position, Sent};
use super::replies;
use super::store::{Key, Result, Table};
use super::topics::retained;
use super::walk::Walk;

const FIRST_WALK: Duration = Duration::from_secs(60);
const BETWEEN_WALKS: Duration = Duration::from_secs(3600);
const BETWEEN_PAGES: Duration = Duration::from_millis(10);

pub(crate) struct Sweeper {
    pub(crate) due: Time,
    memos: Walk,
    replies: Walk,
    sent: Walk,
    order_keys: Walk,
    settled: Walk,
    given: Walk,
}

impl Sweeper {
    pub(crate) fn new(now: Time) -> Self {
        Self::starting(now + FIRST_WALK)
    }

    fn starting(due: Time) -> Self {
        let tables =
            [Table::Memos, Table::Replies, Table::Sent, Table::OrderKeys, Table::Settled, Table::Given];
        let [memos, replies, sent, order_keys, settled, given] = tables.map(|table| Walk::new(table.key()));
        Self { due, memos, replies, sent, order_keys, settled, given }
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
            self.replies.step(cx, |cx, _, row| sweep_request(cx, post, &row))?,
            self.sent.step(cx, |cx, key, sent| sweep_sent(cx, post, key, sent))?,
            self.order_keys.step(cx, |cx, key, last| {
                post.outbox.sweep_key(cx, key, &last);
                Ok(())
            })?,
            sweep_settled(cx, &mut self.settled)?,
            retained::sweep_withdrawals(cx, &mut self.given)?,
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

fn sweep_request(cx: &mut Context, post: &mut Post, row: &replies::Row) -> Result<()> {
    match row.awaited_from() {
        Some(callee) if cx.roll.is_gone(callee) => post.give_up(cx, &row.request, Failure::SiteRevoked),
        // Its place in its lane is needed for as long as its destination may turn out to have lost it.
        Some(_) => Sent::keep(cx, &row.request),
        None => post.mailboxes.replies.sweep(cx, row),
    }
}

fn sweep_sent(cx: &mut Context, post: &mut Post, key: Key, sent: Sent) -> Result<()> {
    let in_use = match &sent.position {
        Position::Lane(lane, first) => post.outbox.is_unconfirmed(*lane, first + sent.count - 1),
        Position::Queue(place) => !post.mailboxes.queues.is_past(cx, place, sent.count)?,
        Position::Copies { queues: copies, .. } => sent.has_rows_for(cx, copies)?,
        Position::Failed(_) => false,
    };
    sent.sweep(cx, key, in_use);
    Ok(())
}
