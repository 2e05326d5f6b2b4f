//! Making room for live messages, by dropping what the site keeps only as a courtesy.
//!
//! Two kinds of row give way: the dead letters of expired messages, which their senders no longer wanted, and outcomes
//! that their callers have read. Their room counts as free when a message asks for room. Once the site is nine tenths
//! full they are dropped, oldest first. `dead.rs` and `replies.rs` list them here.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, MessageId, wire};
use waypost_routing::Time;

use super::context::Context;
use super::post::Post;
use super::store::{Key, Result, Table};
use super::walk::Walk;

/// How long an outcome is spared after it was read, since its answer may not have reached the caller.
const JUST_READ: Duration = Duration::from_secs(60);

/// A row that may be dropped.
#[derive(Serialize, Deserialize)]
pub(crate) enum Item {
    DeadLetter(MessageId, Address),
    Outcome(MessageId),
}

impl Item {
    fn key(&self, since: Time) -> Key {
        let micros = u64::try_from(since.since(Time::ZERO).as_micros()).unwrap_or(u64::MAX);
        let (Self::DeadLetter(id, _) | Self::Outcome(id)) = self;
        Table::Reclaimable.key().number(micros).number(id.counter()).fixed(&wire::encode(self))
    }

    /// Lets it give way from now on. It has not been needed `since` then, and takes `cost` bytes of the site's room.
    pub(crate) fn list(&self, cx: &mut Context, since: Time, cost: u64) {
        cx.store.put(self.key(since), &(since, self));
        cx.room.reclaimable += cost;
    }

    pub(crate) fn unlist(&self, cx: &mut Context, since: Time, cost: u64) {
        cx.store.delete(self.key(since));
        cx.room.reclaimable -= cost;
    }
}

/// The walks that list the rows of a store which was salvaged, or which format 1 wrote.
pub(crate) struct Listing {
    dead: Walk,
    replies: Walk,
}

/// The row under this key says that those walks have ended.
fn listed_key() -> Key {
    Table::Totals.key().name("listed")
}

impl Listing {
    pub(crate) fn recover(cx: &Context) -> Result<Option<Self>> {
        let walks = || Self { dead: Walk::new(Table::Dead.key()), replies: Walk::new(Table::Replies.key()) };
        Ok(cx.store.get::<()>(&listed_key())?.is_none().then(walks))
    }
}

/// Drops the oldest rows for as long as the site is short of room.
pub(crate) fn advance(cx: &mut Context, post: &mut Post) -> Result<()> {
    list_older_rows(cx, post)?;
    let table = Table::Reclaimable.key();
    while cx.room.reclaimable > 0
        && cx.room.is_crowded()
        && !cx.should_pause()
        && let Some((_, (since, item))) = cx.store.first::<(Time, Item)>(&table, table.clone())?
    {
        let can_spare = cx.now.since(since) < JUST_READ && cx.room.reclaimable <= cx.settings.max_bytes / 10;
        match item {
            Item::DeadLetter(id, to) => post.dead.drop_expired(cx, &id, &to)?,
            Item::Outcome(_) if can_spare => break,
            Item::Outcome(request) => post.mailboxes.replies.drop_read(cx, &request)?,
        }
    }
    Ok(())
}

fn list_older_rows(cx: &mut Context, post: &mut Post) -> Result<()> {
    let Post { listing, dead, mailboxes, .. } = post;
    while let Some(walks) = listing.as_mut().filter(|_| !cx.should_pause()) {
        let has_more = walks.dead.step(cx, |cx, _, row| dead.list_if_expired(cx, row))?
            || walks.replies.step(cx, |cx, _, row| mailboxes.replies.list_if_read(cx, row))?;
        if !has_more {
            // A new site has no reason to commit for this alone.
            cx.provisionally(|cx| cx.store.put(listed_key(), &()));
            *listing = None;
        }
    }
    Ok(())
}
