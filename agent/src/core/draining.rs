//! Emptying a site that is to be switched off for good.

use super::context::Context;
use super::post::Post;
use super::store::{Key, Result, Table};

fn key() -> Key {
    Table::Site.key().name("draining")
}

pub(crate) fn recover(cx: &mut Context) -> Result<()> {
    cx.router.set_draining(cx.store.get(&key())?.unwrap_or(false));
    Ok(())
}

/// Returns whether that is a change.
pub(crate) fn set(cx: &mut Context, is_draining: bool) -> bool {
    let changes = cx.router.is_draining() != is_draining;
    if changes {
        cx.store.put(key(), &is_draining);
        cx.router.set_draining(is_draining);
        // What has been refused meanwhile is asked for again.
        cx.room.freed = true;
    }
    changes
}

/// The messages that would be lost with the site. Its own receipts and recalls count as one: without them, origins would
/// send again what has been served, and what was cancelled would be served. Cancelled messages do not count.
pub(crate) fn left(cx: &Context, post: &Post) -> Result<u64> {
    let status = super::status::status(cx, post);
    let queued = status.queues.iter().map(|queue| match &queue.stream {
        Some(stream) => stream.groups.iter().map(|group| group.lag).sum(),
        None => queue.ready + queue.leased + queue.delayed,
    });
    let owes = post.inbox.owes_receipts() || post.relay.owes_word(cx)?;
    let outbox = status.outbox.saturating_sub(post.outbox.recalled());
    Ok((outbox + status.in_transit + status.arriving + queued.sum::<u64>()).max(owes.into()))
}
