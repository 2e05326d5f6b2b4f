//! The state of a salvage in progress, with which each part of the core copies its rows from a damaged store to a new
//! one. [`salvage`](crate::salvage()) calls those parts in turn.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use waypost_mcl::{Message, MessageId};
use waypost_routing::{SiteName, Time};

use super::Txn;
use crate::model::{BodyId, Output, Result, StoredMessage, WriteBatch};
use crate::store::bodies::StoredMessages;
use crate::store::{Blob, DamagedStore, Key, Owners, Part, Table, damaged};

/// What a salvage has saved, and what it has lost.
#[derive(Debug, Default)]
pub struct Findings {
    /// The counts of messages, by a description of where they were.
    pub counts: BTreeMap<String, Count>,
    /// The runs of this site's own messages that were lost here and may not have arrived. Each has its first id, its
    /// length and its destination.
    pub doubtful: Vec<(MessageId, u64, SiteName)>,
}

/// How many of the messages in one place were saved, and how many lost.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    /// The messages that are in the new store.
    pub saved: u64,
    /// The messages that were lost, if the row that counted them has survived.
    pub lost: Option<u64>,
}

pub(crate) struct Salvage<'a> {
    pub(crate) old: DamagedStore,
    /// The transaction on the new store.
    pub(crate) tx: Txn,
    pub(crate) findings: Findings,
    pub(crate) commit: &'a mut dyn FnMut(WriteBatch) -> Result<()>,
}

impl Salvage<'_> {
    /// Writes everything that is pending to the new store.
    pub(crate) fn commit(&mut self) -> Result<()> {
        self.tx.begin_commit();
        while let Some(output) = self.tx.next_output() {
            if let Output::Write(batch) = output {
                (self.commit)(batch)?;
            }
        }
        self.tx.committed();
        Ok(())
    }

    /// Commits if the next batch is full, which bounds memory. This is safe at any point, since the new store is used
    /// only once it is complete.
    pub(crate) fn pace(&mut self) -> Result<()> {
        if self.tx.is_congested() { self.commit() } else { Ok(()) }
    }

    /// Advances the site's clock to a time found in a row, in case the row with the clock itself is lost. A clock that
    /// resumes too early only makes messages expire late.
    pub(crate) fn advance_clock(&mut self, time: Time) {
        self.tx.now = self.tx.now.max(time);
    }

    /// Records that `saved` messages were saved in a place that had `were`, if that is known.
    pub(crate) fn count(&mut self, place: String, saved: u64, were: Option<u64>) {
        let count = self.findings.counts.entry(place).or_insert(Count { saved: 0, lost: Some(0) });
        count.saved += saved;
        count.lost = count.lost.zip(were).map(|(lost, were)| lost + were.saturating_sub(saved));
    }

    /// Records how many rows of a table were saved, against the count in the table's old row of totals.
    pub(crate) fn count_against<T: DeserializeOwned>(
        &mut self,
        what: &str,
        saved: u64,
        totals: &Key,
        count: fn(T) -> u64,
    ) {
        let were = self.old.get(totals).map(count).or(self.old.lacks(totals).then_some(0));
        self.count(what.into(), saved, were);
    }

    /// Salvages a body of stored messages, and makes the caller an owner. Returns the messages if the body is intact.
    pub(crate) fn messages_of(&mut self, body: BodyId) -> Result<Option<StoredMessages>> {
        let Some(bytes) = self.old.bytes(&body.key(Table::Bodies)) else { return Ok(None) };
        let plain = self.tx.store.encryption.plain(bytes);
        let Some(messages) = plain.as_ref().and_then(StoredMessage::read_all) else { return Ok(None) };
        let is_large = messages.first().is_some_and(|message| message.content.large.is_some());
        salvage_body(self, body, is_large)?.then(|| self.tx.store.messages_of(body)).transpose()
    }

    /// Salvages a body that encodes one [`Message`], and makes the caller an owner. Returns whether the body is intact.
    pub(crate) fn message(&mut self, body: BodyId) -> Result<bool> {
        let Some(message) = self.old.get::<Message>(&body.key(Table::Bodies)) else { return Ok(false) };
        salvage_body(self, body, message.content.large.is_some())
    }
}

/// Copies a body and any large body to the new store, and makes the caller an owner. Returns whether both are intact.
pub(crate) fn salvage_body(salvage: &mut Salvage<'_>, id: BodyId, is_large: bool) -> Result<bool> {
    if salvage.tx.store.has_body(id)? {
        return salvage.tx.store.share_body(id).map(|()| true);
    }
    let Some(bytes) = salvage.old.bytes(&id.key(Table::Bodies)) else { return Ok(false) };
    let blob = salvage.old.get::<Owners>(&id.key(Table::Owners)).and_then(|(_, blob)| blob);
    if !blob.map_or(Ok(!is_large), |blob| salvage_large(salvage, blob))? {
        return Ok(false);
    }
    let store = &mut salvage.tx.store;
    store.put_bytes(id.key(Table::Bodies), bytes);
    store.set_owners(id, (1, blob));
    // The old store's next id may be lost. No site counts up to 2^48, so an id that high came from `new_handle`.
    if id.0 < 1 << 48 {
        store.bodies.next = store.bodies.next.max(BodyId(id.0 + 1));
    }
    Ok(true)
}

/// Copies a large body to the new store, and makes the caller an owner. Returns whether every part is intact.
fn salvage_large(salvage: &mut Salvage<'_>, blob: BodyId) -> Result<bool> {
    let (key, old) = (blob.key(Table::Blobs), salvage.old.clone());
    if let Some(row) = salvage.tx.store.get::<Blob>(&key)? {
        salvage.tx.store.put(key, &Blob { owners: row.owners + 1, ..row });
        return Ok(true);
    }
    let parts = || old.rows::<Part>(blob.key(Table::Parts));
    let intact = || parts().filter(|(_, part)| old.bytes(&part.body.key(Table::Bodies)).is_some()).count();
    let is_complete = |row: &Blob| intact() == row.parts as usize;
    let Some(row) = old.get(&key).filter(is_complete) else { return Ok(false) };
    for (key, part) in parts() {
        if !salvage_body(salvage, part.body, false)? {
            return Err(damaged(&key, "became unreadable during the salvage"));
        }
        salvage.tx.store.put(key, &part);
        salvage.pace()?;
    }
    salvage.tx.store.put(key, &Blob { owners: 1, ..row });
    Ok(true)
}
