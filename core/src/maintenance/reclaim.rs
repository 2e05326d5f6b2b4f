//! Frees space for live messages, by dropping what the site keeps only as a courtesy.
//!
//! Two kinds of row may be dropped: the dead letters of expired messages, which their senders no longer wanted, and
//! outcomes that their callers have read. Their space counts as free when a message asks for space. Once the site is
//! nine tenths full they are dropped, oldest first.

use std::time::Duration;

use waypost_routing::Time;

use crate::mailboxes::Mailboxes;
use crate::model::Result;
use crate::state::Reclaimable;
use crate::store::{Key, Store, Table};
use crate::txn::{Txn, Walk};

/// How long an outcome is spared after it was read, since the answer may not have reached its caller.
const JUST_READ: Duration = Duration::from_secs(60);

pub(crate) struct Reclaimer {
    /// The walks that add old dead letters and replies to the index of [`Reclaimable`] rows. A store lacks that index
    /// if it was salvaged or written in format 1. The row at [`listed_key`] records that the walks have ended.
    listing: Option<(Walk, Walk)>,
}

fn listed_key() -> Key {
    Table::Totals.key().name("listed")
}

impl Reclaimer {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        let walks = || (Walk::new(Table::DeadLetters.key()), Walk::new(Table::Replies.key()));
        Ok(Self { listing: store.get::<()>(&listed_key())?.is_none().then(walks) })
    }

    /// Drops the oldest rows for as long as the site is short of space.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mailboxes: &mut Mailboxes) -> Result<()> {
        let Mailboxes { dead, replies, .. } = mailboxes;
        while let Some((dead_rows, reply_rows)) = self.listing.as_mut().filter(|_| !tx.should_pause()) {
            let has_more = dead_rows.step(tx, |tx, _, row| dead.list_if_expired(tx, row))?
                || reply_rows.step(tx, |tx, _, row| replies.sweep(tx, row))?;
            if !has_more {
                // A new site has no reason to commit for this row alone.
                tx.provisionally(|tx| tx.store.put(listed_key(), &()));
                self.listing = None;
            }
        }
        while tx.quota.reclaimable > 0
            && tx.quota.is_crowded()
            && !tx.should_pause()
            && let Some((since, row)) = tx.store.lowest::<(Time, Reclaimable)>(&Table::Reclaimable.key())?
        {
            let is_recent = tx.now.since(since) < JUST_READ;
            let can_spare = is_recent && tx.quota.reclaimable <= tx.settings.max_bytes / 10;
            match row {
                Reclaimable::DeadLetter(id, to) => dead.drop_expired(tx, &id, &to)?,
                Reclaimable::Outcome(_) if can_spare => break,
                Reclaimable::Outcome(request) => replies.drop_read(tx, &request)?,
            }
        }
        Ok(())
    }
}
