//! What the origin remembers of a lane after its receipts have come. A settled lane's row is kept for a year, for two
//! reasons.
//!
//! A relay may be left with parcels that have reached their destination by another route. It reports them as stranded,
//! and the origin tells it when it may delete them (`forward/releasing.rs`).
//!
//! A destination may [lose](crate::mesh::rollback) messages that it had confirmed. The origin then *checks* its settled
//! lanes to that site: it probes each once more, and the receipt lists what is missing.

use std::ops::Range;
use std::time::Duration;

use rangemap::RangeSet;
use tracing::{debug, warn};
use waypost_mcl::Backoff;
use waypost_routing::{SiteName, Time};

use super::lane::{History, Lane, settled_prefix};
use super::{Egress, Outbox, PROBING};
use crate::mesh::{Directory, Mesh, sealing};
use crate::model::{
    Case, Effect, HopHeader, Kind, LaneId, LaneKey, ParcelHeader, Probe, RECEIPT_RANGES, Receipt, Result,
    Stranded,
};
use crate::store::Store;
use crate::txn::{Txn, Walk};

/// How long the row of a settled lane is kept.
const KEPT_FOR: Duration = Duration::from_hours(366 * 24);

/// The pauses between the rounds of a check, while some lane has had no answer.
const CHECKING: Backoff = Backoff { first: Duration::from_secs(30), ..PROBING };

/// The most relays with stranded parcels that one lane remembers. Any other is answered when it reports again.
const MAX_HOLDERS: usize = 16;

/// The check of the settled lanes to one site. Each round walks over them all, until every one is accounted for.
pub(super) struct Check {
    walk: Walk,
    rounds: u32,
    /// Whether this round has met a lane that the site has not accounted for.
    is_incomplete: bool,
}

/// Deletes the rows of some lanes that were settled long ago, and has a leaf keep listening for rollbacks at the
/// destinations of the others. Returns whether there may be more.
pub(crate) fn sweep_settled(tx: &mut Txn, mesh: &mut Mesh, walk: &mut Walk) -> Result<bool> {
    walk.step(tx, |tx, key, lane: Lane| {
        if tx.now.since(lane.last_progress) >= KEPT_FOR {
            tx.store.delete(key);
            sealing::forget_sent_plain(&mut tx.store, lane.id);
        } else {
            mesh.want_site(tx.now, &lane.key.site);
        }
        Ok(())
    })
}

/// Applies a receipt for a lane that is not in memory. If the destination is stuck, it is told to wait no longer.
pub(super) fn late_receipt(out: &mut Egress<'_>, header: &ParcelHeader, receipt: &Receipt) -> Result<()> {
    if let Some(mut lane) = settled_lane(&out.tx.store, &header.from, header.lane)? {
        lane.record_losses(out.tx, &out.mesh.directory, receipt);
        if receipt.stuck.is_some() && receipt.next < lane.end {
            return lane.send_floor(out);
        }
    }
    // Any numbers that the destination still waits for are unknown here, as after a wipe or a restore.
    let Some(last) = receipt.held.last().filter(|_| receipt.stuck.is_some()) else { return Ok(()) };
    debug!(to = %header.from, "telling a destination not to wait for a lane that this site has forgotten");
    out.answer(header, Probe { forgotten: true, ..Probe::of_floor(last.end) })
}

fn settled_lane(store: &Store, to: &SiteName, id: LaneId) -> Result<Option<Lane>> {
    store.get(&settled_prefix(to).lane(id))
}

impl Egress<'_> {
    /// Sends a probe to the site that has sent a receipt, about a lane of which this site has no record.
    fn answer(&mut self, receipt: &ParcelHeader, probe: Probe) -> Result<()> {
        let key = LaneKey::new(receipt.from.clone(), receipt.mailbox.clone(), receipt.priority);
        self.send_control(&key.header(&self.tx.site, receipt.lane, Kind::Probe(probe)), key.hop_header())
    }
}

impl Outbox {
    /// Starts a check of the settled lanes to a site, in place of any that is under way.
    pub(crate) fn check_settled(&mut self, tx: &Txn, site: SiteName) {
        self.schedule_round(site, 0, tx.now);
    }

    fn schedule_round(&mut self, site: SiteName, rounds: u32, at: Time) {
        let walk = Walk::new(settled_prefix(&site));
        self.checks.insert(site.clone(), Check { walk, rounds, is_incomplete: false });
        self.check_times.set(site, at);
    }

    pub(crate) fn next_check(&self) -> Option<Time> {
        self.check_times.next()
    }

    /// Continues the checks that are due.
    pub(super) fn run_checks(&mut self, Egress { tx, mesh, forwarder }: &mut Egress<'_>) -> Result<()> {
        while !tx.should_pause()
            && let Some(site) = self.check_times.pop_due(tx.now)
            && let Some(Check { mut walk, rounds, mut is_incomplete }) = self.checks.remove(&site)
        {
            let has_more = walk.step(tx, |tx, _, stored: Lane| {
                // A lane that is in use again is checked by its own probes, and when it next settles.
                let lane = self.lanes.get(&stored.id).unwrap_or(&stored);
                if lane.is_settled() && lane.needs_check(&mesh.directory) {
                    is_incomplete = true;
                    lane.send_floor(&mut Egress { tx, mesh, forwarder })?;
                }
                Ok(())
            })?;
            if has_more {
                self.check_times.set(site.clone(), tx.now);
                self.checks.insert(site, Check { walk, rounds, is_incomplete });
            } else if is_incomplete {
                self.schedule_round(site, rounds + 1, tx.now + CHECKING.after(rounds));
            }
        }
        Ok(())
    }

    /// Whether this site has deleted its copy of the parcel that starts at `first`, in the lane of one of its own headers.
    pub(crate) fn has_released(&self, store: &Store, header: &ParcelHeader, first: u64) -> Result<bool> {
        match self.lanes.get(&header.lane) {
            Some(lane) => Ok(first < lane.floor),
            None => Ok(settled_lane(store, &header.to, header.lane)?.is_some_and(|lane| first < lane.floor)),
        }
    }

    /// Answers a relay that has stranded parcels, or remembers to answer it when they have been confirmed. If this site
    /// has lost its record of them, the relay is told so. It may have the only copies.
    pub(super) fn answer_relay(
        &mut self,
        out: &mut Egress<'_>,
        report @ ParcelHeader { lane: id, from: relay, .. }: &ParcelHeader,
        Stranded { to, lowest }: &Stranded,
    ) -> Result<()> {
        let Some(lane) = self.lanes.get_mut(id).filter(|lane| lane.key.site == *to) else {
            return match settled_lane(&out.tx.store, to, *id)?.filter(|lane| lane.floor > *lowest) {
                Some(lane) => lane.send_release(out, relay.clone()),
                None => out.answer(report, Probe { releases: true, forgotten: true, ..Probe::default() }),
            };
        };
        if lane.floor > *lowest {
            return lane.send_release(out, relay.clone());
        }
        let stranded_at = &mut lane.history.stranded_at;
        let has_space = stranded_at.len() < MAX_HOLDERS || stranded_at.contains_key(relay);
        if has_space && stranded_at.insert(relay.clone(), *lowest) != Some(*lowest) {
            lane.save(&mut out.tx.store);
        }
        Ok(())
    }
}

impl Lane {
    /// Whether the destination has announced a rollback since it last accounted for this lane.
    pub(super) fn needs_check(&self, directory: &Directory) -> bool {
        let rollback = directory.rollback(&self.key.site);
        rollback.is_some() && rollback != self.history.checked
    }

    /// Tells the destination where a settled lane's floor is. The probe follows no parcel, so it may take any route.
    fn send_floor(&self, out: &mut Egress<'_>) -> Result<()> {
        let probe = Kind::Probe(Probe::of_floor(self.floor));
        out.send_control(&self.header(out.tx, self.key.priority, probe), HopHeader::default())
    }

    /// Records and reports the numbers that a receipt lists as lost. Call this before the receipt confirms anything.
    pub(super) fn record_losses(&mut self, tx: &mut Txn, directory: &Directory, receipt: &Receipt) {
        let History { checked, lost, .. } = &mut self.history;
        let LaneKey { site, mailbox, .. } = &self.key;
        let reported = receipt.extension.lost.iter().map(|range| range.start..range.end.min(self.floor));
        // A parcel that was partly confirmed is still here, and is sent again to a destination that has lost it. If it is
        // skipped this time, as when it has expired meanwhile, the confirmed part is lost too.
        let confirmed =
            |(range, _): &(Range<u64>, _)| range.start.max(self.floor)..range.end.min(self.confirmed);
        let skipped = receipt.skipped.iter().map(confirmed).filter(|range| !range.is_empty());
        let skipped_anew = skipped.flat_map(|range| Vec::from_iter(self.skipped.gaps(&range)));
        let reported: RangeSet<u64> =
            reported.chain(skipped_anew).filter(|range| !range.is_empty()).collect();
        let newly_lost: Vec<_> = reported.iter().flat_map(|range| lost.gaps(range)).collect();
        // A receipt that was made before the rollback may arrive after one that was made since.
        let is_current = receipt.extension.rollback == directory.rollback(site);
        let was_checked = *checked;
        if was_checked != receipt.extension.rollback {
            // A store that has gone back may have skipped stale copies of messages that had entered before. The search passes
            // over those whose failure this site has been told of.
            for (skipped, _) in receipt.skipped.iter().filter(|(skipped, _)| skipped.start < self.floor) {
                let numbers = skipped.start..skipped.end.min(self.floor);
                tx.raise(Effect::Unresolved(Case::Messages(self.id, site.clone(), mailbox.clone(), numbers)));
            }
        }
        if receipt.next > self.confirmed || (receipt.next == self.confirmed && is_current) {
            // The receipt accounts for every number that was ever confirmed.
            *checked = receipt.extension.rollback;
        }
        let has_changed = was_checked != *checked || !newly_lost.is_empty();
        for numbers in newly_lost {
            if lost.len() >= RECEIPT_RANGES {
                lost.remove(0..lost.first().map_or(0, |oldest| oldest.end));
            }
            lost.insert(numbers.clone());
            let messages = numbers.end - numbers.start;
            if tx.may_warn() {
                let to = self.key.address();
                let noun = if messages == 1 { "message" } else { "messages" };
                warn!(%to, "the destination has lost up to {messages} {noun} that it had confirmed");
            }
            tx.raise(Effect::Lost(tx.site.clone(), self.key.flow(), messages));
            tx.raise(Effect::Unresolved(Case::Messages(self.id, site.clone(), mailbox.clone(), numbers)));
        }
        if has_changed {
            self.save(&mut tx.store);
        }
    }

    /// Answers the relays whose lowest stranded parcel is now below the floor.
    pub(super) fn release_stranded(&mut self, out: &mut Egress<'_>) -> Result<()> {
        let passed: Vec<_> =
            self.history.stranded_at.extract_if(.., |_, lowest| *lowest < self.floor).collect();
        if !passed.is_empty() {
            self.save(&mut out.tx.store);
        }
        passed.into_iter().try_for_each(|(relay, _)| self.send_release(out, relay))
    }

    /// Tells a relay that it may delete the lane's parcels below the floor.
    fn send_release(&self, out: &mut Egress<'_>, relay: SiteName) -> Result<()> {
        let probe = Kind::Probe(Probe { releases: true, ..Probe::of_floor(self.floor) });
        let header = ParcelHeader { to: relay, ..self.header(out.tx, self.key.priority, probe) };
        out.send_control(&header, HopHeader::default())
    }
}
