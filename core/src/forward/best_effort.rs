//! Forwards best-effort parcels, which have no number, custody record or receipt, and are never stored.
//!
//! They wait in memory for their next hop, and take turns on its link with the forward queues. A parcel is dropped
//! without notice if its destination's key is unknown, or it has no path that is up, does not fit in memory, expires, or has made too many hops.

use std::collections::BTreeMap;

use waypost_mcl::Priority;
use waypost_routing::{Router, SiteName};

use super::{Contender, Forwarder};
use crate::links::{Leaving, Links};
use crate::mesh::{Mesh, WireBody};
use crate::model::{
    FRAME_HEADER_BYTES, Frame, HopHeader, Kind, LaneId, Life, LinkId, MessageRun, Parcel, StoredMessage,
    Target, compression, header_bytes,
};
use crate::quota::Quota;
use crate::txn::Txn;

/// One or more parcels that have the same body, and will be sent in one frame.
pub(super) type Bundle = Vec<(Parcel, Life)>;

/// The next hop and the priority of a bundle.
pub(super) type BundleKey = (SiteName, Priority);

fn bundle_bytes(bundle: &Bundle) -> usize {
    let headers = bundle.iter().map(|(parcel, _)| header_bytes(&parcel.signed, &parcel.hop_header));
    bundle[0].0.body.len() + headers.sum::<usize>()
}

impl Forwarder {
    /// Packs this site's messages into one body, and sends a best-effort parcel with it to each target.
    pub(crate) fn send_best_effort(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        targets: &[&Target],
        messages: &[StoredMessage],
    ) {
        let packed = compression::pack(StoredMessage::write_all(messages), tx.settings.limits.compresses);
        let (old, current): (Vec<&Target>, Vec<_>) =
            targets.iter().partition(|it| mesh.is_sent_plain(&it.lane_key.site));
        let plain = (!old.is_empty()).then(|| (old, WireBody::plain(packed.clone().into())));
        let encrypted = (current, WireBody::encrypted(&tx.store, &tx.store.encryption.encrypt(packed)));
        let lane = LaneId { epoch: tx.epoch, index: 0 };
        for (targets, body) in plain.into_iter().chain([encrypted]) {
            let parcel = |Target { lane_key, options, .. }: &Target| {
                let run =
                    MessageRun { count: messages.len() as u32, ttl: options.ttl, ..MessageRun::default() };
                let header = lane_key.header(&tx.site, lane, Kind::BestEffort(run));
                mesh.want_site(tx.now, &lane_key.site);
                let (signed, hop_header) =
                    (mesh.seal(&mut tx.store, header.clone(), &body)?, lane_key.hop_header());
                let body = body.bytes.clone();
                Some(Parcel {
                    header,
                    signed,
                    hop_header,
                    body,
                    ciphertext: None,
                    is_unreadable: false,
                    shared: None,
                    rejection: None,
                })
            };
            let parcels = targets.into_iter().filter_map(parcel).collect();
            self.carry_best_effort(tx, &mut mesh.router, parcels);
        }
    }

    /// Queues parcels that have the same body for their next hops, or drops them.
    pub(crate) fn carry_best_effort(&mut self, tx: &mut Txn, router: &mut Router, parcels: Vec<Parcel>) {
        let mut bundles = BTreeMap::<BundleKey, (usize, Bundle)>::new();
        let max_hops = tx.settings.limits.hops_without_wait;
        for parcel in parcels.into_iter().filter(|parcel| parcel.hop_header.hops < max_hops) {
            let Parcel { header, signed, hop_header, .. } = &parcel;
            let path = router.route_at(tx.now, header.priority.level(), &header.to, &hop_header.constraints);
            let Some(next_hop) = path.as_ref().filter(|path| path.up).and_then(|path| path.sites.first())
            else {
                continue;
            };
            let (key, life) = ((next_hop.clone(), header.priority), parcel.life(tx.now));
            let (bytes, bundle) = bundles.entry(key.clone()).or_default();
            *bytes += header_bytes(signed, hop_header);
            bundle.push((parcel, life));
            if *bytes >= FRAME_HEADER_BYTES {
                let (_, full) = bundles.remove(&key).expect("the bundle has just been added to");
                self.queue_bundle(&mut tx.quota, key, full);
            }
        }
        bundles.into_iter().for_each(|(key, (_, bundle))| self.queue_bundle(&mut tx.quota, key, bundle));
    }

    fn queue_bundle(&mut self, quota: &mut Quota, key: BundleKey, bundle: Bundle) {
        if quota.charge_memory(bundle_bytes(&bundle)) {
            self.best_effort.entry(key).or_default().push_back(bundle);
        }
    }

    /// Uses a turn on a link to send the oldest bundle of a priority.
    pub(super) fn send_bundle(&mut self, tx: &mut Txn, links: &mut Links, link: LinkId, priority: Priority) {
        let next_hop = links.site(link).expect("a schedule is removed with its link").clone();
        let Some(waiting) = self.best_effort.get_mut(&(next_hop, priority)) else { return };
        let Some(body_len) = waiting.front().map(|next| next[0].0.body.len()) else { return };
        // A bundle must not overtake an earlier one that is being sent in pieces.
        let earlier = links.best_effort_split(link, priority);
        if let Some(split) = earlier.or_else(|| links.blocker(link, priority, body_len)) {
            return self.wait_for(split, Contender::BestEffort(priority), priority);
        }
        let bundle = waiting.pop_front().expect("a bundle is waiting");
        if let Some(next_born) = waiting.front().map(|next| next[0].1.born) {
            self.schedule(link).join(Contender::BestEffort(priority), priority, next_born);
        }
        tx.quota.refund_memory(bundle_bytes(&bundle));
        let (body, born) = (bundle[0].0.body.clone(), bundle[0].1.born);
        let mut headers = Vec::new();
        for (parcel, life) in bundle.into_iter().filter(|(_, life)| !life.is_over(tx.now)) {
            headers.push((parcel.signed, HopHeader { age: tx.now.since(life.born), ..parcel.hop_header }));
        }
        if headers.is_empty() {
            return;
        }
        match links.start(tx, link, &Frame::BestEffort { headers, body }, Some(priority)) {
            Leaving::Whole(output) => tx.emit(output),
            Leaving::InPieces(split) => self.begin_split(split, priority, born),
        }
    }

    /// Puts the waiting bundles in the schedules of their links, and drops those that have no link.
    pub(super) fn schedule_best_effort(&mut self, quota: &mut Quota, links: &Links) {
        self.best_effort.retain(|&(ref next_hop, priority), waiting| {
            let (Some(link), Some(next)) = (links.carrying(next_hop, priority), waiting.front()) else {
                waiting.iter().for_each(|bundle| quota.refund_memory(bundle_bytes(bundle)));
                return false;
            };
            self.unfilled.insert(link);
            let schedule = self.schedules.entry(link).or_default();
            schedule.join(Contender::BestEffort(priority), priority, next[0].1.born);
            true
        });
    }
}
