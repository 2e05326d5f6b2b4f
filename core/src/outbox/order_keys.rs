//! Keeps the messages that share an order key in order while they travel.
//!
//! A lane keeps order, but each priority has its own lane. So while the last message with a key is unconfirmed, the
//! next one goes in the same lane, whatever its own priority. If that priority is higher, every hop raises the lane's
//! priority until the message has passed.

use serde::{Deserialize, Serialize};

use super::Outbox;
use crate::model::{LaneId, LaneKey, Result};
use crate::store::{Key, Store, Table};

/// The row for an order key: where the last message with that key is.
#[derive(Serialize, Deserialize)]
pub(crate) struct LastOfKey {
    pub(super) lane: LaneId,
    pub(super) number: u64,
}

pub(super) fn key(store: &Store, lane_key: &LaneKey, order_key: &str) -> Result<Key> {
    let queue = lane_key.mailbox.as_queue().map_or("", |queue| queue.as_str());
    store.key_with_text(Table::OrderKeys.key().name(lane_key.site.ascii()).name(queue), order_key)
}

impl Outbox {
    /// The lane key of the unconfirmed message that a new one with this order key must follow, if there is one.
    pub(super) fn leader(&self, store: &Store, to: &LaneKey, order_key: &str) -> Result<Option<&LaneKey>> {
        let last = store.get::<LastOfKey>(&key(store, to, order_key)?)?;
        let unconfirmed = last.filter(|last| self.is_unconfirmed(last.lane, last.number));
        Ok(unconfirmed.map(|last| &self.lanes[&last.lane].key))
    }

    /// Whether a message can follow the last one with its order key, and still obey its own route policy.
    pub(crate) fn can_follow(&self, store: &Store, to: &LaneKey, order_key: &str) -> Result<bool> {
        Ok(self.leader(store, to, order_key)?.is_none_or(|leader| leader.constraints == to.constraints))
    }

    /// Deletes an order key's row if its message is confirmed.
    pub(crate) fn sweep_key(&self, store: &mut Store, key: Key, last: &LastOfKey) {
        if !self.is_unconfirmed(last.lane, last.number) {
            store.delete(key);
        }
    }
}
