//! The index of the rows that may be dropped when live messages need their space.
//!
//! Dead letters and replies list their own rows here, and `maintenance/reclaim.rs` drops them, oldest first.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, MessageId, wire};
use waypost_routing::Time;

use crate::store::{Key, Table};
use crate::txn::Txn;

/// A row that may be dropped.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reclaimable {
    /// The dead letter of a message that expired, and the address that the message was for.
    DeadLetter(MessageId, Address),
    /// The outcome of a request, which its caller has read.
    Outcome(MessageId),
}

impl Reclaimable {
    fn key(&self, since: Time) -> Key {
        let micros = u64::try_from(since.since(Time::ZERO).as_micros()).unwrap_or(u64::MAX);
        let (Self::DeadLetter(id, _) | Self::Outcome(id)) = self;
        Table::Reclaimable.key().number(micros).number(id.counter()).fixed(&wire::encode(self))
    }

    /// Adds the row to the index. It has not been needed `since` that time, and dropping it frees `cost` bytes.
    pub(crate) fn list(&self, tx: &mut Txn, since: Time, cost: u64) {
        tx.store.put(self.key(since), &(since, self));
        tx.quota.reclaimable += cost;
    }

    /// Removes the row from the index. `since` and `cost` must be those with which it was listed.
    pub(crate) fn unlist(&self, tx: &mut Txn, since: Time, cost: u64) {
        tx.store.delete(self.key(since));
        tx.quota.reclaimable -= cost;
    }
}
