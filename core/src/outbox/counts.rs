//! Counts the messages that this site sends to each other site, for a [survey](waypost_mcl::survey).

use std::collections::BTreeMap;

use waypost_mcl::survey::TrafficCount;
use waypost_mcl::{Priority, QueueName};
use waypost_routing::SiteName;

use crate::model::{LaneKey, StoredMessage};

/// With this many counts, messages for sites that are not on the map are left out, since there is no end to such names.
const MOST_COUNTS: usize = 4096;

/// A number of messages, and the bytes of their contents.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    messages: u64,
    bytes: u64,
}

impl Amount {
    /// Adds a message, unless it is the reply to an admin site's order.
    pub(super) fn add(&mut self, message: &StoredMessage) {
        if message.outcome.as_ref().is_none_or(|outcome| !outcome.request.is_of_order()) {
            self.messages += 1;
            self.bytes += message.content.size() as u64;
        }
    }

    /// The same messages, in a body that compression has taken from `plain` bytes to `packed`.
    pub(super) fn compressed(self, plain: usize, packed: usize) -> Self {
        Self { bytes: self.bytes * packed.min(plain) as u64 / plain as u64, ..self }
    }
}

/// What has been sent in this epoch, by destination, priority, and whether the bodies were large.
#[derive(Default)]
pub(crate) struct Counts(BTreeMap<(SiteName, Priority, bool), Amount>);

impl Counts {
    /// Counts the messages of one parcel. `large` is the size of its large body, if it has one.
    pub(super) fn add(&mut self, lane: &LaneKey, amount: Amount, large: Option<u64>) {
        if amount.messages > 0 && !lane.mailbox.as_queue().is_some_and(QueueName::is_for_admins) {
            let total = self.0.entry((lane.site.clone(), lane.priority, large.is_some())).or_default();
            total.messages += amount.messages;
            total.bytes += amount.bytes + large.unwrap_or(0);
        }
    }

    /// Whether a message can be counted although its destination is not on the map yet.
    pub(super) fn has_room(&self) -> bool {
        self.0.len() < MOST_COUNTS
    }

    pub(crate) fn report(&self) -> Vec<TrafficCount> {
        let count = |((to, priority, is_large), &Amount { messages, bytes }): (&(SiteName, _, _), _)| {
            TrafficCount { to: to.clone(), priority: *priority, is_large: *is_large, messages, bytes }
        };
        self.0.iter().map(count).collect()
    }
}
