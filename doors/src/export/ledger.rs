//! The batches that a backend has, or may have, and whose messages are not yet known to be acknowledged.
//!
//! Each batch is one of the doors' rows in the site's store, so the ledger survives a crash and follows a failover.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, Error, MessageId, wire};

use super::Token;

/// The most batches. A crash between an acknowledgement and the removal of its batch leaves that batch behind for good, so
/// the oldest are dropped. Only as many further crashes could push out one whose messages are still to come again.
const MOST_BATCHES: usize = 64;

#[derive(Serialize, Deserialize)]
struct Batch {
    /// The token, while it is unknown whether the backend has the batch.
    doubtful: Option<Token>,
    ids: HashSet<MessageId>,
}

pub(super) struct Ledger {
    prefix: String,
    /// The batches, numbered in the order in which they began.
    batches: BTreeMap<u64, Batch>,
    /// The numbers of the batches whose rows in the store are out of date.
    changed: BTreeSet<u64>,
}

impl Ledger {
    pub(super) async fn load(client: &Client, prefix: &str) -> Result<Self, Error> {
        let rows = client.door_rows(prefix).await?.into_iter();
        let batches = rows
            .filter_map(|(name, row)| Some((name[prefix.len()..].parse().ok()?, wire::decode(&row).ok()?)));
        Ok(Self { prefix: prefix.into(), batches: batches.collect(), changed: BTreeSet::new() })
    }

    /// Settles the doubtful batch, if there is one, by the token of the last batch that the backend has committed.
    pub(super) fn resolve(&mut self, last_written: Option<Token>) {
        self.batches.retain(|number, batch| {
            let Some(token) = batch.doubtful.take() else { return true };
            self.changed.insert(*number);
            last_written == Some(token)
        });
    }

    /// Whether the backend has this message. No batch may be doubtful.
    pub(super) fn is_written(&self, id: &MessageId) -> bool {
        self.batches.values().any(|batch| batch.ids.contains(id))
    }

    /// Stores a new batch, and returns its token. The same commit settles the earlier batches, before the backend's token
    /// can change.
    pub(super) async fn begin(&mut self, client: &Client, ids: HashSet<MessageId>) -> Result<Token, Error> {
        let (number, token) = (self.batches.last_key_value().map_or(0, |(last, _)| last + 1), rand::random());
        self.batches.insert(number, Batch { doubtful: Some(token), ids });
        self.changed.insert(number);
        if self.batches.len() > MOST_BATCHES {
            self.changed.extend(self.batches.pop_first().map(|(oldest, _)| oldest));
        }
        self.save(client).await.map(|()| token)
    }

    /// Forgets messages whose acknowledgements have been committed.
    pub(super) async fn remove(&mut self, client: &Client, ids: &[MessageId]) -> Result<(), Error> {
        self.batches.retain(|number, batch| {
            ids.iter().for_each(|id| _ = batch.ids.remove(id));
            self.changed.extend(batch.ids.is_empty().then_some(*number));
            !batch.ids.is_empty()
        });
        if self.changed.is_empty() { Ok(()) } else { self.save(client).await }
    }

    async fn save(&mut self, client: &Client) -> Result<(), Error> {
        let row = |number| (format!("{}{number}", self.prefix), self.batches.get(number).map(wire::encode));
        let rows = self.changed.iter().map(row).collect();
        client.commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() }).await?;
        self.changed.clear();
        Ok(())
    }
}
