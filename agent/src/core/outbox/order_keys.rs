//! Order keys on the way.
//!
//! Lanes keep order, and different priorities have different lanes. So while a key's last message is
//! unconfirmed, the next one goes in that message's lane, whatever its own priority. If that is higher, the
//! lane is lifted at every hop until it has passed.

use serde::{Deserialize, Serialize};

use super::{Heading, Outbox};
use crate::core::context::Context;
use crate::core::parcel::{LaneId, Mailbox};
use crate::core::store::{Key, Result, Table};

/// The last message that was sent with a key.
#[derive(Serialize, Deserialize)]
pub(crate) struct LastOfKey {
    pub(super) lane: LaneId,
    pub(super) number: u64,
}

pub(super) fn key(heading: &Heading, order_key: &str) -> Key {
    let queue = if let Mailbox::Queue(queue) = &heading.mailbox { queue.as_str() } else { "" };
    Table::OrderKeys.key().name(heading.site.as_str()).name(queue).text(order_key)
}

impl Outbox {
    /// The heading of the unconfirmed message that one with this key must follow, if there is one.
    pub(super) fn leader(
        &self,
        cx: &Context,
        heading: &Heading,
        order_key: &str,
    ) -> Result<Option<&Heading>> {
        let last = cx.store.get::<LastOfKey>(&key(heading, order_key))?;
        Ok(last
            .filter(|last| self.is_unconfirmed(last.lane, last.number))
            .map(|last| &self.lanes[&last.lane].heading))
    }

    /// Whether a message could follow its key's last one and still obey its route policy.
    pub(crate) fn can_follow(&self, cx: &Context, heading: &Heading, order_key: &str) -> Result<bool> {
        Ok(self
            .leader(cx, heading, order_key)?
            .is_none_or(|leader| leader.constraints == heading.constraints))
    }

    /// Deletes the row if its message is confirmed.
    pub(crate) fn sweep_key(&self, cx: &mut Context, key: Key, last: &LastOfKey) {
        if !self.is_unconfirmed(last.lane, last.number) {
            cx.store.delete(key);
        }
    }
}
