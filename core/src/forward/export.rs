//! Copies parcels to a stick, and ends their custody when a receipt comes back on one.
//!
//! No next hop answers `Taken` for a parcel on a stick, and the stick may be lost. So the custody record stays until
//! the destination's receipt is imported. `peers/stick/` is the caller.

use std::ops::Range;

use waypost_routing::{Constraints, SiteName};

use super::Forwarder;
use super::queue::Custody;
use crate::mesh::Mesh;
use crate::model::{ForwardQueueId, HopHeader, Item, ParcelHeader, Receipt, Result, Slot, Transfer};
use crate::txn::Txn;

impl Forwarder {
    /// Takes one step of an export. Returns a parcel, if the step found one, and the `after` for the next step.
    ///
    /// Only the queues that `is_wanted` selects are copied, each with its probe last. This site's own messages are left
    /// out, because the outbox exports them. Returns `None` after the last queue.
    pub(crate) fn copy(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        after: Option<Transfer>,
        is_wanted: impl Fn(&mut Mesh, &SiteName, &Constraints) -> bool,
    ) -> Result<Option<(Option<Item>, Transfer)>> {
        let (start, from) = match after {
            None => (0, Some(0)),
            Some(Transfer { queue, slot: Slot::Probe }) => (queue.0.saturating_add(1), Some(0)),
            Some(Transfer { queue, slot: Slot::At(number) }) => (queue.0, number.checked_add(1)),
        };
        let Some((&id, queue)) = self.queues.range_mut(ForwardQueueId(start)..).next() else {
            return Ok(None);
        };
        let (key, last) = (&queue.row.key, Transfer { queue: id, slot: Slot::Probe });
        if !is_wanted(mesh, &key.to, &key.constraints) {
            return Ok(Some((None, last)));
        }
        queue.is_on_stick = true;
        let from = if id.0 == start { from } else { Some(0) };
        let custody = match from.map_or(Ok(None), |from| queue.at_or_above(&tx.store, from))? {
            Some((_, custody)) if key.from != tx.site || custody.carried.is_none() => Some(custody),
            _ => tx.store.get::<Custody>(&last.key())?,
        };
        let Some(custody) = custody else { return Ok(Some((None, last))) };
        let transfer = Transfer { queue: id, slot: custody.slot };
        let Some(body) = custody.wire_body(&tx.store, mesh)? else { return Ok(Some((None, transfer))) };
        let item = custody.sealed(&mut tx.store, mesh, &body)?.map(
            |Custody { header, hop_header, life, .. }| {
                Item::Parcel(header, HopHeader { age: tx.now.since(life.born), ..hop_header }, body.bytes)
            },
        );
        Ok(Some((item, transfer)))
    }

    /// Ends custody of the parcels that a receipt says have arrived. `header` is the receipt's own.
    ///
    /// The lane's probe is deleted too, so that the next stick carries a fresh one.
    pub(crate) fn settle(&mut self, tx: &mut Txn, header: &ParcelHeader, receipt: &Receipt) -> Result<()> {
        for id in self.queues_of(header.lane, &header.to) {
            if self.queues[&id].row.key.to == header.from {
                receipt.held.iter().try_for_each(|arrived| self.end_arrived(tx, id, arrived.clone()))?;
                self.release_with_probe(tx, id, receipt.next)?;
            }
        }
        Ok(())
    }

    /// Ends custody of messages that have arrived at their destination, but have not entered their mailbox.
    ///
    /// A large message enters only when it is whole, so its first parts must free their space for the rest before that.
    /// Recalls and tombstones stay, since a destination that has their numbers may still need them.
    fn end_arrived(&mut self, tx: &mut Txn, id: ForwardQueueId, mut numbers: Range<u64>) -> Result<()> {
        while let Some((number, custody)) = self.queues[&id].first_in(&tx.store, &numbers)? {
            if custody.carried.is_some() {
                self.end_custody(tx, Transfer { queue: id, slot: Slot::At(number) })?;
            }
            numbers.start = number + 1;
        }
        Ok(())
    }
}
