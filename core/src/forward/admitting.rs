//! Admission control: which parcels a relay accepts, and how many custody records one origin may have.
//!
//! Probes and receipts are control parcels. They lead to space being freed, so none is refused. A later probe makes up
//! for the loss of either kind, so beyond a limit for each site a new one replaces the oldest. All other parcels count
//! against their origin's quota. `peers/arrivals.rs` calls [`Forwarder::admits`] before it hands such a parcel over.

use waypost_mcl::Priority;
use waypost_routing::{Router, SiteName};

use super::Forwarder;
use super::queue::{ForwardQueue, ForwardQueueKey};
use crate::model::{HopHeader, Kind, ParcelHeader, Result, Slot, Transfer};
use crate::quota::{Claim, Quota, Usage};
use crate::txn::Txn;

impl ForwardQueueKey {
    /// The site that the queue's control parcels count against: their signer, or their destination if `site` signed.
    fn charged_site(&self, site: &SiteName) -> &SiteName {
        if self.from == *site { &self.to } else { &self.from }
    }
}

impl Forwarder {
    /// Whether there is space to carry the messages, tombstone or recall whose number is `first`.
    ///
    /// A parcel that is lower than all that this site holds of its lane may use the reserve. The parcels that fill the
    /// space, here or further on, may be waiting for just that one. A copy of a parcel in custody is always admitted.
    pub(crate) fn admits(
        &mut self,
        tx: &Txn,
        router: &Router,
        header: &ParcelHeader,
        hop_header: &HopHeader,
        first: u64,
    ) -> Result<bool> {
        let (origin, is_known) = (&header.from, router.knows(&header.to));
        let has_body = matches!(header.kind, Kind::Messages(_)) && !hop_header.tombstone;
        let is_in_quota = !has_body || tx.quota.admits(&header.flow(), Priority::Normal, is_known);
        if is_in_quota && tx.quota.has_lane_for(origin) && tx.quota.has_custody_for(origin, u64::MAX) {
            return Ok(true);
        }
        let key = ForwardQueueKey::of(header, hop_header);
        let (lowest, parcels) = match self.ids.get(&key).and_then(|id| self.queues.get_mut(id)) {
            Some(queue) if queue.parcels > 0 => (queue.lowest(&tx.store)?, queue.parcels),
            _ => (None, 0),
        };
        let is_lowest = lowest.is_none_or(|lowest| first < lowest);
        let has_lane = lowest.is_some() || tx.quota.has_lane_for(origin);
        let has_record = has_lane && tx.quota.has_custody_for(origin, if is_lowest { 0 } else { parcels });
        let has_space =
            is_in_quota || tx.quota.admits_on_loan(header, Claim::of(is_lowest, lowest.is_some()), is_known);
        Ok((has_record && has_space) || self.holds(&tx.store, &key, Slot::At(first))?)
    }

    /// Deletes a site's oldest control parcel, if a new one in this slot would exceed its limit.
    pub(super) fn evict_control(&mut self, tx: &mut Txn, key: &ForwardQueueKey, slot: Slot) -> Result<()> {
        let Some(all) = self.control.get(key.charged_site(&tx.site)) else { return Ok(()) };
        match all.first().filter(|_| all.len() as u64 >= tx.settings.limits.lanes) {
            Some(&oldest) if !self.holds(&tx.store, key, slot)? => self.discard(tx, oldest),
            _ => Ok(()),
        }
    }

    /// Whether a slot holds a probe or a receipt.
    pub(super) fn is_control(&self, tx: &Txn, transfer: Transfer) -> bool {
        let site = self.queues[&transfer.queue].row.key.charged_site(&tx.site);
        self.control.get(site).is_some_and(|all| all.contains(&transfer))
    }

    /// Counts a new custody record against the limits of the site that is charged for it.
    pub(super) fn count(&mut self, tx: &mut Txn, transfer: Transfer, is_control: bool) {
        let queue = self.queues.get_mut(&transfer.queue).expect("a queue outlives its custody records");
        if is_control {
            self.control.entry(queue.row.key.charged_site(&tx.site).clone()).or_default().insert(transfer);
        } else {
            queue.count_parcels(&mut tx.quota, 1);
        }
    }

    /// Stops counting a custody record that has been deleted.
    pub(super) fn uncount(&mut self, tx: &mut Txn, transfer: Transfer) {
        let queue = self.queues.get_mut(&transfer.queue).expect("a queue outlives its custody records");
        let key = &queue.row.key;
        if !self.control.get_mut(key.charged_site(&tx.site)).is_some_and(|all| all.remove(&transfer)) {
            queue.parcels -= 1;
            tx.quota.origins.remove(&key.from, Usage::Custody, 1);
            tx.quota.origins.remove(&key.from, Usage::Lanes, (queue.parcels == 0).into());
        }
    }

    /// Counts the custody records of a recovered queue. It stops reading them at the first that is not a receipt.
    pub(super) fn recount(&mut self, tx: &mut Txn, queue: &mut ForwardQueue) -> Result<()> {
        let mut slots = Vec::from_iter(queue.row.probe_end.map(|_| Slot::Probe));
        let mut next = (queue.row.messages == 0).then_some(0);
        while let Some(from) = next
            && let Some((number, custody)) = queue.at_or_above(&tx.store, from)?
            && matches!(custody.kind(), Some(Kind::Receipt(_)))
        {
            slots.push(custody.slot);
            next = number.checked_add(1);
        }
        queue.count_parcels(&mut tx.quota, queue.row.records.iter().sum::<u64>() - slots.len() as u64);
        let control = self.control.entry(queue.row.key.charged_site(&tx.site).clone()).or_default();
        control.extend(slots.into_iter().map(|slot| Transfer { queue: queue.row.id, slot }));
        Ok(())
    }
}

impl ForwardQueue {
    /// Counts parcels against their origin's quota. The queue counts as one of its lanes while it has any.
    fn count_parcels(&mut self, quota: &mut Quota, added: u64) {
        quota.origins.add(&self.row.key.from, Usage::Custody, added);
        quota.origins.add(&self.row.key.from, Usage::Lanes, (self.parcels == 0 && added > 0).into());
        self.parcels += added;
    }
}
