//! Chooses the neighbour and the link for each forward queue, and puts the queue in that link's schedule.
//!
//! The next hop belongs to the queue and not to its custody records, so a backlog follows a change of route without
//! being rewritten. A queue is in at most one schedule. A queue is routed again when its path may have changed.

use waypost_mcl::Priority;
use waypost_routing::{PathChanges, Router, SiteName, Time};

use super::queue::{Class, ForwardQueueKey, Hop};
use super::{Contender, Forwarder};
use crate::links::Links;
use crate::mesh::Mesh;
use crate::model::{ForwardQueueId, LinkId, Result};
use crate::time::Turns;
use crate::txn::Txn;

impl ForwardQueueKey {
    /// The sites to which the router may look up a path for the queue, apart from the default route.
    pub(super) fn routed_toward(&self) -> impl Iterator<Item = &SiteName> {
        self.constraints.via.first().into_iter().chain([&self.to])
    }
}

impl Class {
    /// Finds the next hop for a parcel of this class in the queue with this key.
    ///
    /// A parcel with no body takes the same route as its lane if it can, so that a probe stays behind the parcels that
    /// it asks about. Failing that it may use any link, whatever the link's `min_priority`.
    pub(super) fn route(self, now: Time, router: &mut Router, links: &Links, key: &ForwardQueueKey) -> Hop {
        let fallback = (!self.has_body).then_some(Priority::VeryHigh);
        let priorities = || [self.priority].into_iter().chain(fallback);
        let path = priorities().find_map(|it| router.route_at(now, it.level(), &key.to, &key.constraints));
        let site = path.and_then(|path| path.sites.into_iter().next());
        let link = site.as_ref().and_then(|site| priorities().find_map(|it| links.carrying(site, it)));
        Hop { site, link }
    }
}

impl Forwarder {
    /// Routes the queues again that a change to the map affects. Parked ones are retried, since their loop may be gone.
    pub(crate) fn reroute(&mut self, tx: &mut Txn, mesh: &mut Mesh, links: &Links, changes: &PathChanges) {
        let affected: Vec<_> = match changes {
            PathChanges::All => self.queues.keys().copied().collect(),
            PathChanges::To(leaves) => {
                leaves.iter().flat_map(|leaf| self.by_destination.get(leaf)).copied().collect()
            }
        };
        for id in affected {
            let moved = self.route(tx, mesh, links, id);
            let unparked = self.parked.clear(&id);
            if unparked {
                self.queue_mut(id).rerouted_at = Some(tx.now);
            }
            if moved || unparked {
                self.schedule_queue(id);
            }
        }
    }

    /// Chooses a queue's next hop. Returns whether that has changed, in which case the queue is left unscheduled.
    pub(super) fn route(&mut self, tx: &Txn, mesh: &mut Mesh, links: &Links, id: ForwardQueueId) -> bool {
        let queue = &self.queues[&id];
        let hop = queue.class.route(tx.now, &mut mesh.router, links, &queue.row.key);
        let moved = hop != queue.hop;
        if moved {
            self.unschedule_queue(id);
            self.queues[&id].hop.site.iter().for_each(|site| self.by_next_hop.remove(site, &id));
            hop.site.iter().for_each(|site| self.by_next_hop.insert(site, id));
            let queue = self.queue_mut(id);
            if hop.site != queue.hop.site {
                queue.in_flight.forget_refusals();
            }
            (queue.hop, queue.refused) = (hop, None);
        }
        self.note_hop(id);
        self.check_stranded(tx, &mesh.membership, id);
        moved
    }

    /// Routes the queues that have changed while they had no link. The parcel that is now next may have one.
    pub(super) fn route_changed(&mut self, tx: &Txn, mesh: &mut Mesh, links: &Links) -> Result<()> {
        for id in std::mem::take(&mut self.unrouted) {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.class = queue.next(&tx.store)?.map_or(queue.class, |next| next.class());
            self.route(tx, mesh, links, id);
            if self.queues[&id].hop.link.is_some() {
                self.schedule_queue(id);
            }
        }
        Ok(())
    }

    pub(super) fn schedule(&mut self, link: LinkId) -> &mut Turns<Contender> {
        self.unfilled.insert(link);
        self.schedules.entry(link).or_default()
    }

    /// Puts a queue that has records in its link's schedule, or marks it for routing if it has no link.
    pub(super) fn schedule_queue(&mut self, id: ForwardQueueId) {
        let queue = &self.queues[&id];
        let (Some(priority), oldest) = (queue.priority(), queue.row.oldest) else { return };
        match queue.hop.link {
            Some(link) => self.schedule(link).join(Contender::Queue(id), priority, oldest),
            None => self.unrouted.extend([id]),
        }
    }

    pub(super) fn unschedule_queue(&mut self, id: ForwardQueueId) {
        if let Some(schedule) = self.queues[&id].hop.link.and_then(|link| self.schedules.get_mut(&link)) {
            schedule.leave(&Contender::Queue(id));
        }
    }
}
