//! Tells the simulator what each forward queue is waiting for, so that it can explain a message's delay.

use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::Forwarder;
use crate::model::ForwardQueueId;

/// The state of a forward queue, after a step that may have changed it.
#[derive(Debug)]
pub struct QueueHop {
    /// The origin of the queue's parcels.
    pub from: SiteName,
    /// Their destination.
    pub to: SiteName,
    /// The priority of the parcel that is next.
    pub priority: Priority,
    /// The neighbour that the parcels are routed to, if there is a route.
    pub next: Option<SiteName>,
    /// Whether that neighbour has said that it has no space for them.
    pub is_refused: bool,
}

impl Forwarder {
    /// Returns the states that have been noted since the last call. None are noted before the first call.
    pub(crate) fn take_hops(&mut self) -> Vec<QueueHop> {
        std::mem::take(self.watched.get_or_insert_default())
    }

    pub(super) fn note_hop(&mut self, id: ForwardQueueId) {
        let Some(watched) = &mut self.watched else { return };
        let queue = &self.queues[&id];
        watched.push(QueueHop {
            from: queue.row.key.from.clone(),
            to: queue.row.key.to.clone(),
            priority: queue.class.priority,
            next: queue.hop.site.clone(),
            is_refused: queue.refused.is_some(),
        });
    }
}
