//! Sends parcels on links, in the order that each link's schedule gives, and acts on the next hop's answers.
//!
//! A parcel is in flight until it is taken or refused, or its connection ends. Only `Taken` ends custody. In the other
//! cases the parcel goes back into its queue. The state machine calls [`Forwarder::dispatch`] in every round, and again
//! just before a commit.

use std::time::Duration;

use tracing::debug;
use waypost_mcl::Backoff;
use waypost_routing::{SiteName, Time};

use super::queue::{Custody, ForwardQueueKey};
use super::{Contender, Forwarder, carried};
use crate::links::{Leaving, Links, Lost};
use crate::mesh::Mesh;
use crate::model::{
    Effect, FRAME_HEADER_BYTES, ForwardQueueId, Frame, HopHeader, LinkId, Result, Signed, Slot, Transfer,
    header_bytes,
};
use crate::store::Store;
use crate::time::Turns;
use crate::txn::Txn;

/// How long a parcel is parked each time that it seems to be in a routing loop. A parcel that has been at a site for
/// the first of these delays, for any reason, counts as having waited.
const PARKING: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(900) };

/// What a frame says about each of its parcels.
type FrameEntry = (Transfer, Signed, HopHeader);

impl Forwarder {
    pub(crate) fn next_wakeup(&self, store: &Store) -> Option<Time> {
        // No commit can start while one is in flight, and the end of that one wakes the core anyway.
        let commit_due = self.cut_through.deadlines.next().filter(|_| !store.is_writing());
        self.parked.next().into_iter().chain(commit_due).min()
    }

    /// Gives each link as many parcels as it can take.
    pub(crate) fn dispatch(&mut self, tx: &mut Txn, mesh: &mut Mesh, links: &mut Links) -> Result<()> {
        while let Some(id) = self.parked.pop_due(tx.now) {
            self.schedule_queue(id);
        }
        if self.cut_through.deadlines.next().is_some_and(|due| due <= tx.now) {
            tx.request_commit();
        }
        std::mem::take(&mut self.uncommitted).into_iter().for_each(|split| self.schedule_split(split));
        self.schedule_best_effort(&mut tx.quota, links);
        self.unfilled.append(&mut links.unblocked);
        // A queue may move to a link that has already been filled, which then needs another pass.
        while !self.unfilled.is_empty() || !self.unrouted.is_empty() {
            self.route_changed(tx, mesh, links)?;
            for link in std::mem::take(&mut self.unfilled) {
                self.fill(tx, mesh, links, link)?;
                self.unfilled.remove(&link);
                if self.schedules.get(&link).is_some_and(Turns::is_empty) {
                    self.schedules.remove(&link);
                }
            }
        }
        Ok(())
    }

    /// Gives turns to the contenders for one link while it takes parcels.
    fn fill(&mut self, tx: &mut Txn, mesh: &mut Mesh, links: &mut Links, link: LinkId) -> Result<()> {
        while let Some(schedule) = self.schedules.get_mut(&link).filter(|schedule| !schedule.is_empty())
            && links.takes_parcels(tx, link)
            && let Some(next) = schedule.next(tx.now, tx.settings.aging)
        {
            schedule.leave(&next);
            match next {
                Contender::Queue(id) => {
                    let queue = self.queue_mut(id);
                    let Some(custody) = queue.next(&tx.store)? else { continue };
                    // A probe that overtakes refused parcels takes their link. On another, they would be tried again first.
                    let overtakes = custody.slot == Slot::Probe && queue.refused.is_some();
                    let class = if overtakes { queue.class } else { custody.class() };
                    if std::mem::replace(&mut queue.class, class) != class && self.route(tx, mesh, links, id)
                    {
                        self.schedule_queue(id);
                    } else {
                        self.send(tx, mesh, links, link, id, custody)?;
                    }
                }
                Contender::BestEffort(priority) => self.send_bundle(tx, links, link, priority),
                Contender::Split(split) => self.send_piece(tx, links, split),
            }
        }
        Ok(())
    }

    /// Sends a parcel, together with the others that have the same body and wait for the same link.
    fn send(
        &mut self,
        tx: &mut Txn,
        mesh: &Mesh,
        links: &mut Links,
        link: LinkId,
        id: ForwardQueueId,
        custody: Custody,
    ) -> Result<()> {
        let Custody { carried, priority, life, .. } = custody;
        let queue = &self.queues[&id];
        let queue_priority = queue.priority().expect("the queue has this custody record");
        // A parcel must not overtake an earlier one of its queue that is being sent in pieces.
        if let Some(earlier) = queue.split.filter(|it| it.0 == link && self.splits.contains_key(it)) {
            self.wait_for(earlier, Contender::Queue(id), queue_priority);
            return Ok(());
        }
        let Some(wire_body) = custody.wire_body(&tx.store, mesh)? else {
            self.wait_for_key(id);
            return Ok(());
        };
        let body = wire_body.bytes.clone();
        if let Some(blocker) = links.blocker(link, priority, body.len()) {
            self.wait_for(blocker, Contender::Queue(id), queue_priority);
            return Ok(());
        }
        let custody =
            custody.sealed(&mut tx.store, mesh, &wire_body)?.expect("the body has the form that it needs");
        let Some(first) = self.depart(tx, id, custody, body.len()) else { return Ok(()) };
        let shared_body = carried.filter(|carried| carried.shared.is_some()).map(|carried| carried.body);
        let mut bytes = header_bytes(&first.1, &first.2);
        let (mut headers, mut from) = (vec![first], ForwardQueueId(0));
        while let Some(shared) = shared_body.filter(|_| bytes < FRAME_HEADER_BYTES)
            && let Some(sibling) = carried::next_sibling(&tx.store, shared, &self.schedules[&link], from)?
        {
            from = ForwardQueueId(sibling.queue.0 + 1);
            if matches!(sibling.slot, Slot::At(number) if self.queues[&sibling.queue].may_send(number))
                && let custody = tx.store.require::<Custody>(&sibling.key())?
                && links.allows(link, custody.priority)
                && let Some(custody) = custody.sealed(&mut tx.store, mesh, &wire_body)?
                && let Some(entry) = self.depart(tx, sibling.queue, custody, body.len())
            {
                bytes += header_bytes(&entry.1, &entry.2);
                headers.push(entry);
            }
        }
        let transfers: Vec<_> = headers.iter().map(|entry| entry.0).collect();
        let needs_commit = transfers.iter().any(|transfer| self.needs_commit(tx, transfer));
        match links.start(tx, link, &Frame::Parcels { headers, body }, Some(priority)) {
            Leaving::Whole(output) if needs_commit => tx.after_commit(output),
            Leaving::Whole(output) => tx.emit(output),
            Leaving::InPieces(split) => {
                self.begin_split(split, queue_priority, life.born);
                transfers.iter().for_each(|transfer| self.queue_mut(transfer.queue).split = Some(split));
            }
        }
        Ok(())
    }

    /// Marks a parcel as in flight, and returns its entry for the frame. Returns `None` if it parks the queue instead.
    fn depart(&mut self, tx: &Txn, id: ForwardQueueId, custody: Custody, bytes: usize) -> Option<FrameEntry> {
        let Custody { slot, header, mut hop_header, since, life, carried, .. } = custody;
        let limit = tx.settings.limits.hops_without_wait;
        let is_looping = hop_header.hops_without_wait >= limit;
        let is_rerouted = self.queues[&id].rerouted_at.is_some_and(|at| since <= at);
        if is_looping {
            let until = || since + PARKING.after((hop_header.hops / limit).saturating_sub(1));
            if !is_rerouted && tx.now < until() {
                self.parked.set(id, until());
                return None;
            }
            debug!("a parcel has gone round a loop");
        }
        // A first loop may only mean that a change to the map is still spreading. A second means that sites disagree
        // about timetables, so the parcel is then routed without them. A loop over a busy link includes waits, and
        // shows only as a very long path.
        let tolerance = if is_looping { 2 } else { 4 };
        hop_header.constraints.untimed |= hop_header.hops / tolerance >= limit;
        if is_rerouted || tx.now.since(since) >= PARKING.first {
            hop_header.hops_without_wait = 0;
        }
        hop_header.age = tx.now.since(life.born);

        let queue = self.queue_mut(id);
        queue.in_flight.insert(tx.now, slot, bytes);
        let ForwardQueueKey { lane, ref from, recalls, .. } = queue.row.key;
        let is_own = *from == tx.site && !recalls;
        if let (Slot::At(first), true) = (slot, is_own) {
            let count = carried.map_or(1, |carried| carried.messages.max(1));
            self.mark_departed(tx, lane, first.saturating_add(count.into()));
        }
        self.schedule_queue(id);
        Some((Transfer { queue: id, slot }, header, hop_header))
    }

    /// Handles a `Taken` frame from the neighbour `site`: the parcel is on its disk, or on that of a site beyond it.
    pub(crate) fn taken(
        &mut self,
        tx: &mut Txn,
        links: &mut Links,
        site: &SiteName,
        transfer: Transfer,
    ) -> Result<()> {
        let queue = self.queue_mut(transfer.queue);

        if queue.row.key.from == tx.site {
            tx.raise(Effect::Progressed);
            if let (Slot::At(number), false) = (transfer.slot, queue.row.key.recalls) {
                tx.raise(Effect::Taken(queue.row.key.lane, number, site.clone()));
            }
        }
        let has_come_back = queue.in_flight.taken(tx.now, transfer.slot);
        if has_come_back {
            queue.rewind(transfer.slot);
        } else if let Some(sender) = self.cut_through.remove(transfer) {
            tx.provisionally(|tx| self.end_custody(tx, transfer))?;
            sender.taken(links).into_iter().for_each(|taken| tx.emit(taken));
        } else {
            self.end_custody(tx, transfer)?;
        }
        self.review(transfer.queue);
        Ok(())
    }

    /// Handles a `NoSpace` frame from the neighbour `site`. The queue stops at that parcel until there is space.
    pub(crate) fn refused(&mut self, link: LinkId, site: &SiteName, transfer: Transfer) {
        let queue = self.queue_mut(transfer.queue);
        if let Slot::At(number) = transfer.slot
            && queue.hop.site.as_ref() == Some(site)
        {
            // The next hop offers space for the lowest parcel first, and does so on the link that brought that parcel.
            queue.refused = queue.refused.filter(|&(_, lowest)| lowest < number).or(Some((link, number)));
            debug!(%site, "a next hop has no space");
            queue.in_flight.slow_down();
            self.note_hop(transfer.queue);
        }
        self.requeue(transfer);
    }

    /// Handles a `Space` frame: the neighbour that refused a queue's parcels on this link would now take them.
    pub(crate) fn space_freed(&mut self, link: LinkId, id: ForwardQueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        if queue.refused.take_if(|(refused_on, _)| *refused_on == link).is_some() {
            self.note_hop(id);
            self.schedule_queue(id);
        }
    }

    /// Requeues all that was in flight on a connection that has ended, and forgets the refusals that came over it.
    pub(crate) fn link_lost(&mut self, lost: &Lost) {
        // These queues find another link when they are next routed.
        let routed_there: Vec<_> = self.by_next_hop.get(&lost.site).copied().collect();
        for &id in &routed_there {
            self.queue_mut(id).hop.link.take_if(|link| *link == lost.link);
        }
        lost.splits.iter().for_each(|&number| self.end_split((lost.link, number), &[]));
        lost.unanswered.iter().for_each(|&transfer| self.requeue(transfer));
        routed_there.into_iter().for_each(|id| self.space_freed(lost.link, id));
        self.schedules.remove(&lost.link);
    }

    /// Puts a parcel that was in flight back in its queue, to be sent again.
    fn requeue(&mut self, transfer: Transfer) {
        let queue = self.queue_mut(transfer.queue);
        queue.in_flight.remove(transfer.slot);
        queue.rewind(transfer.slot);
        self.review(transfer.queue);
    }
}
