//! Accounts for the bytes that are stored once for several flows.
//!
//! Each flow is charged for all of the bytes, since it may end up as the only one that keeps them. The site's total
//! must count them once. So a row counts the flows that share the bytes, and the *overlap*, which is the sum of the
//! repeated charges, is taken off the total. The overlap is stored, so that it can be taken off again after a restart.

use serde::{Deserialize, Serialize};

use crate::model::{BodyId, Entry, Result};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The fewest bytes of messages in a queue that are worth a row to count the flows that share them.
const WORTH_SHARING: u64 = 4 << 10;

/// One flow's claim to bytes that other flows may be charged for too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SharedCharge {
    body: BodyId,
    /// For one of this site's queues: the index of its first message in the body, and the number of its messages. A
    /// lane has `None`, since it claims the whole body.
    messages: Option<(u32, u32)>,
    bytes: u64,
}

/// The key of the row that holds the overlap of queues, or that of lanes.
fn overlap_key(is_for_queues: bool) -> Key {
    Table::Totals.key().name(if is_for_queues { "queue overlap" } else { "overlap" })
}

/// Takes the stored overlap off the site's total. Call this after every flow has been charged for what it stores.
pub(crate) fn recover(tx: &mut Txn) -> Result<()> {
    tx.quota.discount(tx.store.get(&overlap_key(true))?.unwrap_or(0));
    tx.quota.refund_site(tx.store.get(&overlap_key(false))?.unwrap_or(0));
    Ok(())
}

impl SharedCharge {
    /// A lane's claim to a whole body.
    pub(crate) fn of_body(body: BodyId, bytes: u64) -> Self {
        Self { body, messages: None, bytes }
    }

    /// A queue's claim to the messages that enter it, unless they are too small to be worth sharing.
    pub(crate) fn of(entry: &Entry<'_>) -> Option<Self> {
        let bytes = entry.messages.iter().map(|message| message.content.full_size()).sum();
        let messages = Some((entry.start, entry.messages.len() as u32));
        (bytes >= WORTH_SHARING).then_some(Self { body: entry.body, messages, bytes })
    }

    fn key(self) -> Key {
        let Some((start, count)) = self.messages else { return self.body.key(Table::Sharers) };
        self.body.key(Table::Sharers).fixed(&start.to_be_bytes()).fixed(&count.to_be_bytes())
    }

    /// Notes that one more flow has been charged for the bytes.
    pub(crate) fn join(self, tx: &mut Txn) -> Result<()> {
        let (sharers, bytes) = tx.store.get(&self.key())?.unwrap_or((0_u64, self.bytes));
        tx.store.put(self.key(), &(sharers + 1, bytes));
        if sharers == 0 {
            return Ok(());
        }
        match self.messages {
            Some(_) => tx.quota.discount(bytes),
            None => tx.quota.refund_site(bytes),
        }
        self.change_overlap(&mut tx.store, |overlap| overlap + bytes)
    }

    /// Notes that one of the flows is about to be refunded.
    pub(crate) fn leave(self, tx: &mut Txn) -> Result<()> {
        let (sharers, bytes): (u64, u64) = tx.store.require(&self.key())?;
        if sharers <= 1 {
            tx.store.delete(self.key());
            if self.messages.is_none() {
                tx.quota.origins.repay_body(self.body);
            }
            return Ok(());
        }
        tx.store.put(self.key(), &(sharers - 1, bytes));
        match self.messages {
            Some(_) => tx.quota.end_discount(bytes),
            None => tx.quota.charge_site(bytes),
        }
        self.change_overlap(&mut tx.store, |overlap| overlap.saturating_sub(bytes))
    }

    fn change_overlap(self, store: &mut Store, change: impl FnOnce(u64) -> u64) -> Result<()> {
        let key = overlap_key(self.messages.is_some());
        match change(store.get(&key)?.unwrap_or(0)) {
            0 => store.delete(key),
            overlap => store.put(key, &overlap),
        }
        Ok(())
    }
}
