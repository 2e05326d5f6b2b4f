//! The bodies of the parcels in custody: their charge against the quota, their expiry, and the parcels that share them.
//!
//! [`ForwardQueue::remove_body`] undoes all that [`ForwardQueue::add_body`] does. Parcels that share a body are called
//! siblings. They are indexed by that body, so that those which wait for the same link can be sent in one frame.

use tracing::debug;
use waypost_mcl::{Priority, wire};
use waypost_routing::Router;

use super::queue::{CarriedBody, Custody, ForwardQueue};
use super::{Contender, Forwarder};
use crate::model::{BodyId, ForwardQueueId, Result, Transfer};
use crate::state::{BodyOwner, SharedCharge};
use crate::store::{Key, Store, Table};
use crate::time::Turns;
use crate::txn::{Timer, Txn, When};

impl ForwardQueue {
    /// Accounts for the body of a new custody record, if it has one. Returns the holders of the values it supersedes.
    pub(super) fn add_body(
        &mut self,
        tx: &mut Txn,
        router: &Router,
        new: &Custody,
    ) -> Result<Vec<BodyOwner>> {
        let Some(carried) = new.carried else { return Ok(Vec::new()) };
        let transfer = Transfer { queue: self.row.id, slot: new.slot };
        self.row.messages += u64::from(carried.messages);
        self.row.cost += carried.cost;
        let (origin, flow) = (&self.row.key.from, self.flow());
        let (shared, is_known) = (shared_cost(carried), router.knows(&flow.site));
        tx.quota.charge_for(origin, &flow, carried.cost - shared, is_known);
        if shared > 0 && !tx.quota.admits(&flow, Priority::Normal, is_known) {
            tx.quota.lend_body(origin, carried.body, shared);
        }
        tx.quota.charge(&flow, shared, is_known);
        if let Some(size) = carried.shared {
            tx.store.put(sibling_key(carried.body, transfer), &transfer);
            if carried.cost > 0 {
                SharedCharge::of_body(carried.body, size).join(tx)?;
            }
        }
        if let Some(end) = new.life.end() {
            tx.set_timer(When::Clock(end), &Timer::CustodyExpires(transfer));
        }
        let Some(topic_version) = carried.topic_version else { return Ok(Vec::new()) };
        topic_version.note(&mut tx.store, origin, &flow, BodyOwner::Custody(transfer))
    }

    /// Takes the body out of a custody record, if it has one, and releases it.
    pub(super) fn remove_body(&mut self, tx: &mut Txn, custody: &mut Custody) -> Result<()> {
        let Some(carried) = custody.carried.take() else { return Ok(()) };
        let transfer = Transfer { queue: self.row.id, slot: custody.slot };
        if let Some(size) = carried.shared {
            tx.store.delete(sibling_key(carried.body, transfer));
            if carried.cost > 0 {
                SharedCharge::of_body(carried.body, size).leave(tx)?;
            }
        }
        self.row.messages -= u64::from(carried.messages);
        self.row.cost -= carried.cost;
        let (origin, flow) = (&self.row.key.from, self.flow());
        tx.quota.refund_for(origin, &flow, carried.cost - shared_cost(carried));
        tx.quota.refund(&flow, shared_cost(carried));
        if let Some(end) = custody.life.end() {
            tx.clear_timer(When::Clock(end), &Timer::CustodyExpires(transfer));
        }
        if let Some(topic_version) = carried.topic_version {
            topic_version.forget(&mut tx.store, origin, &flow, BodyOwner::Custody(transfer));
        }
        tx.store.release_body(carried.body)
    }
}

/// The part of a record's cost that is for a body which other parcels share.
fn shared_cost(carried: CarriedBody) -> u64 {
    carried.shared.map_or(0, |size| carried.cost.min(size))
}

fn sibling_key(body: BodyId, transfer: Transfer) -> Key {
    body.key(Table::Siblings).number(transfer.queue.0).fixed(&wire::encode(&transfer.slot))
}

/// The first parcel with this body whose queue is in `schedule`, and has an id of at least `from`.
///
/// The search leaps between the two sorted sets, so its cost depends only on the smaller. A hub that sends to one leaf
/// pays nothing for the siblings that wait for its other leaves.
pub(super) fn next_sibling(
    store: &Store,
    body: BodyId,
    schedule: &Turns<Contender>,
    mut from: ForwardQueueId,
) -> Result<Option<Transfer>> {
    let siblings = body.key(Table::Siblings);
    while let Some(&Contender::Queue(waiting)) = schedule.at_or_above(&Contender::Queue(from)) {
        match store.seek::<Transfer>(&siblings, waiting.0)? {
            Some(transfer) if transfer.queue != waiting => from = transfer.queue,
            found => return Ok(found),
        }
    }
    Ok(None)
}

impl Forwarder {
    /// Turns a parcel that has expired or been superseded into a tombstone.
    pub(crate) fn make_tombstone(&mut self, tx: &mut Txn, transfer: Transfer) -> Result<()> {
        let Some(mut custody) = tx.store.get::<Custody>(&transfer.key())? else { return Ok(()) };
        self.messages -= custody.messages();
        let queue = self.queue_mut(transfer.queue);
        queue.remove_body(tx, &mut custody)?;
        debug!(%transfer, "a parcel becomes a tombstone");
        custody.hop_header.tombstone = true;
        queue.save(&mut tx.store);
        tx.store.put(transfer.key(), &custody);
        // A next hop that had no space for the body may take the tombstone.
        queue.refused = None;
        self.note_hop(transfer.queue);
        self.schedule_queue(transfer.queue);
        Ok(())
    }
}
