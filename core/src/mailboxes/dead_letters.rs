//! Dead letters: messages that have failed for good, kept with the cause until an operator retries or purges them.
//!
//! The broker adds a dead letter in the commit that ends its message. Only the dead letters of expired messages are
//! ever dropped automatically, when live messages need their space (`maintenance/reclaim.rs`). A message that fails at
//! several queues has a dead letter for each. These share one stored body, and one of them is charged for it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;
use waypost_mcl::{Address, DeadLetter, Failure, Message, MessageId, Priority, Topic, wire};
use waypost_routing::Time;

use crate::model::{BodyId, Event, Result, RetryInfo};
use crate::quota;
use crate::state::Reclaimable;
use crate::store::{Key, Store, Table};
use crate::txn::{Salvage, Txn};

/// The least time between two warnings of a new dead letter, since a whole backlog may expire at once.
const WARNING_PAUSE: Duration = Duration::from_secs(1);

/// The least time between two warnings that dead letters are being dropped.
const DROP_WARNING_PAUSE: Duration = Duration::from_secs(60);

/// One dead letter, as it is stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct DeadRow {
    pub(crate) id: MessageId,
    pub(crate) priority: Priority,
    size: u64,
    failure: Failure,
    pub(crate) retry: RetryInfo,
    died: Time,
    message: BodyId,
    cost: u64,
    /// Whether the row is in the [`Reclaimable`] index.
    #[serde(deserialize_with = "wire::or_default")]
    is_reclaimable: bool,
}

impl DeadRow {
    /// The key includes the address, because a message for several queues may have a dead letter for each.
    fn key(id: &MessageId, to: &Address) -> Key {
        Table::DeadLetters.key().message(id).address(to)
    }

    pub(crate) fn load(store: &Store, id: &MessageId, to: &Address) -> Result<Option<Self>> {
        store.get(&Self::key(id, to))
    }

    fn index_entry(&self) -> Reclaimable {
        Reclaimable::DeadLetter(self.id.clone(), self.retry.to.clone())
    }

    /// The first of a message's dead letters for which `is_wanted` is true.
    fn find(store: &Store, id: &MessageId, is_wanted: impl Fn(&Self) -> bool) -> Result<Option<Self>> {
        let prefix = Table::DeadLetters.key().message(id);
        let mut from = prefix.clone();
        while let Some((key, dead)) = store.first(&prefix, from)? {
            if is_wanted(&dead) {
                return Ok(Some(dead));
            }
            from = key.next();
        }
        Ok(None)
    }

    pub(crate) fn report(&self, tx: &Txn) -> DeadLetter {
        DeadLetter {
            id: self.id.clone(),
            to: self.retry.to.clone(),
            priority: self.priority,
            size: self.size,
            failure: self.failure.clone(),
            dead_for_s: tx.now.since(self.died).as_secs(),
        }
    }

    pub(crate) fn message(&self, store: &Store) -> Result<Message> {
        store.require(&self.message.key(Table::Bodies))
    }
}

/// The totals of all dead letters. They are stored as one row.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeadLetters {
    pub(crate) count: u64,
    cost: u64,
    /// The part of `cost` that belongs to reclaimable dead letters.
    #[serde(deserialize_with = "wire::or_default")]
    reclaimable_cost: u64,
    /// How many expired messages have been dropped to free space, since all dead letters were last purged.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) dropped: u64,
    #[serde(skip)]
    next_warning: Time,
    #[serde(skip)]
    next_drop_warning: Time,
}

fn totals_key() -> Key {
    Table::Totals.key().name("dead")
}

impl DeadLetters {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        let dead: Self = tx.store.get(&totals_key())?.unwrap_or_default();
        tx.quota.charge_site(dead.cost);
        tx.quota.reclaimable += dead.reclaimable_cost;
        tx.quota.dead_letters = dead.cost - dead.reclaimable_cost;
        Ok(dead)
    }

    /// Makes a dead letter of a message that has failed. An expired message is only counted if space is short.
    pub(crate) fn add(
        &mut self,
        tx: &mut Txn,
        message: &Message,
        retry: RetryInfo,
        cause: Failure,
    ) -> Result<()> {
        // At a site that was restored from a copy, the same message may fail twice.
        if let Some(earlier) = DeadRow::load(&tx.store, &message.id, &retry.to)? {
            self.remove(tx, &earlier)?;
        }
        if tx.now >= self.next_warning {
            self.next_warning = tx.now + WARNING_PAUSE;
            warn!(id = %message.id, to = %retry.to, %cause, earlier = self.count, "dead letter");
        }
        // An event that fails causes no further event, or the chain might never end.
        if !message.topic.as_ref().is_some_and(Topic::is_for_events) {
            let (id, to) = (message.id.to_string(), retry.to.to_string());
            let details = json!({ "id": id, "to": to, "failure": cause.kind(), "cause": cause.to_string() });
            tx.announce(Event::DeadLetter, details);
        }
        tx.counters.dead += 1;
        let is_reclaimable = cause == Failure::Expired;
        // On a full disk the write might fail, and on a crowded site this dead letter would be the next to be dropped.
        let lacks_space = tx.quota.is_disk_full() || (tx.quota.is_crowded() && tx.quota.reclaimable == 0);
        if is_reclaimable && lacks_space {
            self.count_drop(tx);
            return Ok(());
        }
        let Message { id, priority, content, .. } = message;
        let size = content.body_size();
        let (id, priority, died) = (id.clone(), *priority, tx.now);
        let (message, cost) = store_message(&mut tx.store, message)?;
        let dead = DeadRow { id, priority, size, failure: cause, retry, died, message, cost, is_reclaimable };
        self.insert_row(tx, &dead);
        Ok(())
    }

    /// Deletes a dead letter. If it was charged for a shared body, the charge passes to another that shares the body.
    pub(crate) fn remove(&mut self, tx: &mut Txn, dead: &DeadRow) -> Result<()> {
        // The caller's copy of the row may be from before it was charged for a shared body.
        let dead: DeadRow = tx.store.require(&DeadRow::key(&dead.id, &dead.retry.to))?;
        self.remove_row(tx, &dead);
        let body_cost = dead.cost.saturating_sub(quota::cost(0));
        if body_cost > 0
            && tx.store.is_body_shared(dead.message)?
            && let Some(heir) = DeadRow::find(&tx.store, &dead.id, |other| other.message == dead.message)?
        {
            self.remove_row(tx, &heir);
            self.insert_row(tx, &DeadRow { cost: heir.cost + body_cost, ..heir });
        }
        tx.store.release_body(dead.message)
    }

    /// Drops the dead letter of an expired message, because its space is needed.
    pub(crate) fn drop_expired(&mut self, tx: &mut Txn, id: &MessageId, to: &Address) -> Result<()> {
        self.remove(tx, &tx.store.require(&DeadRow::key(id, to))?)?;
        self.count_drop(tx);
        Ok(())
    }

    /// Resets the count of dropped messages, when an operator has purged all dead letters.
    pub(crate) fn forget_dropped(&mut self, tx: &mut Txn) {
        self.dropped = 0;
        self.save(tx);
    }

    /// Adds the dead letter of an expired message to the [`Reclaimable`] index, if it is missing there.
    pub(crate) fn list_if_expired(&mut self, tx: &mut Txn, dead: DeadRow) -> Result<()> {
        if dead.failure == Failure::Expired && !dead.is_reclaimable {
            self.remove_row(tx, &dead);
            self.insert_row(tx, &DeadRow { is_reclaimable: true, ..dead });
        }
        Ok(())
    }

    /// Counts an expired message that has been dropped to free space.
    pub(crate) fn count_drop(&mut self, tx: &mut Txn) {
        self.dropped += 1;
        self.save(tx);
        if tx.now >= self.next_drop_warning {
            self.next_drop_warning = tx.now + DROP_WARNING_PAUSE;
            warn!(dropped = self.dropped, "the site is short of space; dropping the oldest expired messages");
        }
    }

    fn insert_row(&mut self, tx: &mut Txn, dead: &DeadRow) {
        tx.quota.charge_site(dead.cost);
        self.count += 1;
        self.cost += dead.cost;
        if dead.is_reclaimable {
            self.reclaimable_cost += dead.cost;
            dead.index_entry().list(tx, dead.died, dead.cost);
        }
        tx.store.put(DeadRow::key(&dead.id, &dead.retry.to), dead);
        self.save(tx);
    }

    fn remove_row(&mut self, tx: &mut Txn, dead: &DeadRow) {
        tx.quota.refund_site(dead.cost);
        self.count -= 1;
        self.cost -= dead.cost;
        if dead.is_reclaimable {
            self.reclaimable_cost -= dead.cost;
            dead.index_entry().unlist(tx, dead.died, dead.cost);
        }
        tx.store.delete(DeadRow::key(&dead.id, &dead.retry.to));
        self.save(tx);
    }

    fn save(&self, tx: &mut Txn) {
        tx.quota.dead_letters = self.cost - self.reclaimable_cost;
        tx.store.put(totals_key(), self);
    }
}

/// Stores a message, or shares the body of its dead letter for another queue. Returns the body, and the space that the
/// new dead letter is charged.
fn store_message(store: &mut Store, message: &Message) -> Result<(BodyId, u64)> {
    let encoded = wire::encode(message);
    if let Some(other) = DeadRow::find(store, &message.id, |_| true)?
        && store.body(other.message)? == encoded
    {
        store.share_body(other.message)?;
        return Ok((other.message, quota::cost(0)));
    }
    let body = store.add_body_for(encoded.clone(), &message.content)?;
    Ok((body, quota::cost_with(&encoded, &message.content)))
}

/// Copies the intact dead letters of a damaged store. They are indexed as reclaimable only later.
pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    let mut totals = DeadLetters::default();
    for (key, dead) in salvage.old.rows::<DeadRow>(Table::DeadLetters.key()) {
        if salvage.message(dead.message)? {
            totals.count += 1;
            totals.cost += dead.cost;
            salvage.tx.store.put(key, &DeadRow { is_reclaimable: false, ..dead });
            salvage.pace()?;
        }
    }
    totals.dropped = salvage.old.get::<DeadLetters>(&totals_key()).map_or(0, |old| old.dropped);
    salvage.tx.store.put(totals_key(), &totals);
    salvage.count_against("dead letters", totals.count, &totals_key(), |old: DeadLetters| old.count);
    Ok(())
}
