//! Cut-through forwarding: a relay passes a parcel on from memory, without waiting for its own disk.
//!
//! A relay may answer `Taken` once a parcel is on its own disk, or once its next hop has answered `Taken`. While the
//! onward link is up, it makes the custody record as usual but asks for no commit. If the next hop answers promptly,
//! the record is deleted before it is ever written. So a path that is up costs two syncs, however long it is.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_routing::Router;

use super::Forwarder;
use super::queue::{Class, ForwardQueueKey};
use crate::links::Links;
use crate::model::{Frame, LinkId, Output, Parcel, Result, Slot, Transfer};
use crate::time::Deadlines;
use crate::txn::Txn;

/// How long the next hop has to answer, before the parcel is committed here after all.
const ANSWER_WITHIN: Duration = Duration::from_millis(200);

/// The connection on which a parcel arrived, and the sender's name for that parcel.
#[derive(Clone, Copy)]
pub(crate) struct Sender(pub(crate) LinkId, pub(crate) Transfer);

impl Sender {
    /// Makes the `Taken` frame for the sender, unless its connection has ended.
    pub(crate) fn taken(self, links: &mut Links) -> Option<Output> {
        links.site(self.0).is_some().then(|| links.frame(self.0, &Frame::Taken(self.1)))
    }
}

/// The custody records that are in no commit yet, and whose senders have not been answered.
#[derive(Default)]
pub(super) struct CutThrough {
    senders: BTreeMap<Transfer, Sender>,
    /// When to stop waiting for the next hop, and ask for a commit.
    pub(super) deadlines: Deadlines<Transfer>,
}

impl CutThrough {
    pub(super) fn remove(&mut self, transfer: Transfer) -> Option<Sender> {
        self.deadlines.clear(&transfer);
        self.senders.remove(&transfer)
    }
}

impl Forwarder {
    /// Takes custody of a parcel from a neighbour, and arranges to answer `Taken` as soon as that is safe.
    pub(crate) fn take_custody(
        &mut self,
        tx: &mut Txn,
        router: &mut Router,
        links: &mut Links,
        sender: Sender,
        parcel: Parcel,
    ) -> Result<()> {
        let Parcel { header, hop_header, body, .. } = &parcel;
        let (key, slot) = (ForwardQueueKey::of(header, hop_header), Slot::of(&header.kind));
        let class = Class { priority: header.priority, has_body: !body.is_empty() };
        let has_link = || class.route(tx.now, router, links, &key).link.is_some();
        // A probe may have to wait behind other parcels, and a second copy of a parcel may be going round a loop.
        if slot == Slot::Probe || self.holds(&tx.store, &key, slot)? || !self.is_flowing(tx, &key, has_link) {
            self.carry(tx, router, parcel)?;
            sender.taken(links).into_iter().for_each(|taken| tx.after_commit(taken));
            return Ok(());
        }
        tx.provisionally(|tx| self.carry(tx, router, parcel))?;
        let transfer = Transfer { queue: self.ids[&key], slot };
        self.cut_through.deadlines.set(transfer, tx.now + ANSWER_WITHIN);
        if let Some(earlier) = self.cut_through.senders.insert(transfer, sender) {
            earlier.taken(links).into_iter().for_each(|taken| tx.after_commit(taken));
        }
        Ok(())
    }

    /// Whether a new parcel in a queue can expect a prompt answer. `has_link` finds out whether the parcel has a link.
    fn is_flowing(&self, tx: &Txn, key: &ForwardQueueKey, has_link: impl FnOnce() -> bool) -> bool {
        let Some(queue) = self.ids.get(key).map(|id| &self.queues[id]) else { return has_link() };
        let is_short = queue.row.cost < 2 * tx.settings.limits.link_window_bytes as u64;
        (queue.hop.link.is_some() || has_link()) && queue.refused.is_none() && is_short
    }

    /// Has every waiting sender answered after the commit that is about to start, which includes its custody record.
    pub(crate) fn commit_cut_through(&mut self, tx: &mut Txn, links: &mut Links) {
        let senders = std::mem::take(&mut self.cut_through).senders.into_values();
        senders.filter_map(|sender| sender.taken(links)).for_each(|taken| tx.after_commit(taken));
    }
}
