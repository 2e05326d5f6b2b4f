//! Dedup records, which remember what was done for a client's request or for a dedup id.
//!
//! A client repeats a request if it loses its connection before the answer. The record shares the commit of the work,
//! so `clients/` can answer the repeat from it and do nothing twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::headers::UNCOMPARED;
use waypost_mcl::protocol::{RequestId, Session};
use waypost_mcl::{Content, MessageId, Recipients, wire};
use waypost_routing::Time;

use super::sent::{self, Lost, Sent};
use crate::model::Result;
use crate::store::{Key, Table};
use crate::txn::Txn;

/// How long a record is kept. A request's record is deleted sooner if its client confirms that it has the answer.
pub(crate) const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DedupRecord {
    written: Time,
    /// The first id and the length of each run of messages that has been accepted.
    pub(crate) accepted: Vec<(MessageId, u32)>,
    /// For a request that settles leases: the indexes of the verdicts that had no effect.
    pub(crate) lapsed: Vec<u32>,
    /// For a dedup id: the [`fingerprint`] of its message.
    pub(crate) fingerprint: Option<[u8; 16]>,
}

/// The key of the record for a client's request.
pub(crate) fn key(session: Session, request: RequestId) -> Key {
    Table::Dedup.key().fixed(&[0]).fixed(&session.0).number(request.0)
}

/// The prefix of the keys of the dedup ids for these recipients. They are hashed, since there may be thousands.
pub(crate) fn dedup_scope(tx: &Txn, to: &Recipients) -> Key {
    let to = if let Recipients::One(to) = to { tx.with_site(to).to_string() } else { to.to_string() };
    Table::Dedup.key().fixed(&[1]).fixed(&blake3::hash(to.as_bytes()).as_bytes()[..16])
}

/// A hash of a message's content, which shows whether a dedup id is being used again for a different message.
pub(crate) fn fingerprint(content: &Content) -> [u8; 16] {
    let large = content.large.as_ref().map(|large| large.hash);
    let headers = content.headers.iter().filter(|(name, _)| !UNCOMPARED.contains(&&**name));
    let head = wire::encode(&(Vec::from_iter(headers), large));
    let hash = blake3::Hasher::new().update(&head).update(&content.body).finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}

impl DedupRecord {
    /// For a dedup id: how much of its message has been lost with a store. That much may be sent again under the same
    /// id.
    pub(crate) fn lost(&self, tx: &Txn) -> Result<Lost> {
        match self.accepted.last() {
            Some((id, _)) if sent::last_loss(&tx.store)? >= Some(self.written) => Sent::lost(tx, id),
            _ => Ok(Lost::Nothing),
        }
    }

    pub(crate) fn write(&mut self, tx: &mut Txn, key: Key) {
        self.written = tx.now;
        tx.store.put(key, self);
    }
}

/// Deletes a record if it is older than [`KEPT_FOR`].
pub(crate) fn sweep(tx: &mut Txn, key: Key, record: DedupRecord) -> Result<()> {
    if tx.now.since(record.written) >= KEPT_FOR {
        tx.store.delete(key);
    }
    Ok(())
}
