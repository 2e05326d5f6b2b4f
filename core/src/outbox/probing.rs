//! Probes and receipts at the origin: when and how a message is sent again.
//!
//! Once a next hop has taken a parcel, the origin sends it again only when a probe that left after it has arrived without
//! it. (Retries over a single hop are in `forward/dispatch.rs`, and spare copies in `spares.rs`.) Resending on a timer would flood a route that is merely
//! slow, or a relay that is storing the parcel until its next link comes up. The steps are:
//!
//! 1. Every lane with unconfirmed messages has a probe timer. It fires after 2 s without progress, and then at pauses
//!    that double up to 15 minutes. It also fires soon after the lane gets a new route that is up from end to end.
//! 2. The outbox sends a numbered probe, unless the lane's last one is still waiting to leave this site. At every hop,
//!    the probe queues behind the lane's parcels, so whatever has not arrived before it is lost and not just late.
//! 3. The destination's next receipt lists the numbers that have arrived. It also echoes the probe's number and its
//!    *horizon*, the number below which the probe overtook nothing. (A probe does overtake parcels that the next hop
//!    has refused, and lowers its horizon when it does.)
//! 4. Every kept parcel below the horizon that the receipt does not list is given to the forwarder again, with the same
//!    numbers, unless it is still waiting to leave. Should both copies arrive, the destination drops the second.
//! 5. Further echoes of that probe, or of earlier ones, are ignored. They cannot know about the new copies.
//!
//! A lost probe or receipt needs no remedy of its own, because the timer keeps running until receipts have confirmed
//! the whole lane.

use std::ops::Range;
use std::time::Duration;

use rangemap::RangeSet;
use tracing::{debug, info};
use waypost_mcl::limits::BATCH;
use waypost_routing::{PathChanges, Time};

use super::lane::Lane;
use super::{Egress, Outbox, PROBING, settled};
use crate::forward::Forwarder;
use crate::links::Links;
use crate::mesh::Mesh;
use crate::model::{Echo, Effect, Kind, LaneId, Parcel, Probe, Receipt, Result, Slot, Stuck};
use crate::state::audit::Step;
use crate::state::contracts;
use crate::txn::Txn;

/// How long after its route changes a lane is probed. This leaves time for related changes to the map to arrive.
pub(super) const AFTER_REROUTE: Duration = Duration::from_millis(200);

/// The fingerprint of a lane's route, if that is up from end to end.
pub(super) fn live_route(now: Time, mesh: &mut Mesh, lane: &Lane) -> Option<u64> {
    mesh.route(now, &lane.key).filter(|path| path.up).map(|path| path.fingerprint)
}

impl Outbox {
    /// Schedules a probe for each lane that has a new live route, since a relay that stored its parcels may be gone.
    /// Routes that are down change with every link on the map, so those lanes wait for their timers, but may send spares.
    pub(crate) fn reroute(
        &mut self,
        out: &mut Egress<'_>,
        links: &Links,
        changes: &PathChanges,
    ) -> Result<()> {
        let affected: Vec<_> = match changes {
            PathChanges::All => self.lanes.keys().copied().collect(),
            PathChanges::To(leaves) => {
                leaves.iter().flat_map(|leaf| self.by_site.get(leaf)).copied().collect()
            }
        };
        for id in affected {
            let Some(lane) = self.lanes.get_mut(&id).filter(|lane| !lane.is_finished()) else { continue };
            let (now, route) = (out.tx.now, live_route(out.tx.now, out.mesh, lane));
            if route.is_none() {
                lane.send_spares(out, links)?;
            }
            if route != std::mem::replace(&mut lane.live_route, route) && route.is_some() {
                lane.unanswered = 0;
                self.estimators.entry(lane.key.site.clone()).or_default().live_since = now;
                self.probes.bring_forward(lane.id, now + AFTER_REROUTE);
            }
        }
        Ok(())
    }

    /// When the next probe is due.
    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.probes.next()
    }

    /// Whether [`advance`](Self::advance) has parcels to delete or parts to send.
    pub(crate) fn has_more_to_do(&self) -> bool {
        !self.covered.is_empty() || self.feeds.are_due()
    }

    /// Does a step of the outbox's background work, and then sends the probes that are due in a step of their own.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh, forwarder: &mut Forwarder) -> Result<()> {
        let out = &mut Egress { tx, mesh, forwarder };
        while !out.tx.should_pause()
            && out.tx.effects().len() < BATCH
            && let Some(id) = self.covered.pop_first()
        {
            self.free_confirmed(out, id)?;
        }
        self.feed(out)?;
        self.fail_requests(out)?;
        self.run_checks(out)?;
        self.sweep(&out.tx.settings, out.forwarder);
        out.tx.next_step();
        while !out.tx.is_step_used_up()
            && let Some(id) = self.probes.pop_due(out.tx.now)
        {
            self.probe(out, id)?;
        }
        Ok(())
    }

    /// Sends a probe for a lane whose timer has fired, and sets the timer again.
    fn probe(&mut self, out: &mut Egress<'_>, id: LaneId) -> Result<()> {
        if self.abandon_if_unwanted(out, id)? {
            return Ok(());
        }
        let lane_state = self.lane_state(id);
        let lane = self.lanes.get_mut(&id).expect("a forgotten lane has no probe timer");
        let site = &lane.key.site;
        // A site that is not on the map may yet appear, and earlier messages must then still come first.
        let is_mistyped = !out.mesh.router.knows(site) && lane_state.follows.is_none();
        let will_never_answer = is_mistyped || out.mesh.membership.is_gone(site);
        if lane.is_settled() && lane.history.has_unconfirmed_drops && will_never_answer {
            lane.confirm_drops(&mut out.tx.store);
            self.covered.insert(id);
            return Ok(());
        }
        if !lane.is_finished() {
            lane.unanswered += 1;
            self.probes.set(id, out.tx.now + PROBING.after(lane.unanswered));
        }
        out.mesh.router.refresh(Some(&lane.key.site));
        out.challenge(&lane.key.site)?;
        let queue = lane.forward_queue(&out.tx.site);
        if lane.key.is_unbound() || out.forwarder.holds(&out.tx.store, &queue, Slot::Probe)? {
            return Ok(());
        }
        lane.last_probe = lane.last_probe.saturating_add(1);
        lane.save(&mut out.tx.store);
        let (end, wants_key) =
            (lane.horizon(&out.tx.store)?, out.mesh.membership.holder(&lane.key.site).is_none());
        let probe =
            Kind::Probe(Probe { number: lane.last_probe, end, lane_state, wants_key, ..Probe::default() });
        out.send_control(&lane.header(out.tx, lane.key.priority, probe), lane.key.hop_header())
    }

    /// Applies a receipt: confirms the numbers that it covers, and sends again what a probe has found missing. The
    /// confirmed parcels are deleted later, by [`advance`](Self::advance).
    pub(crate) fn receipt(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        forwarder: &mut Forwarder,
        parcel: &Parcel,
        receipt: &Receipt,
    ) -> Result<()> {
        let out = &mut Egress { tx, mesh, forwarder };
        let (header, id) = (&parcel.header, parcel.header.lane);
        out.check_answer(header, receipt);
        if let Some(certificate) = &receipt.extension.certificate {
            out.mesh.enrol(&mut out.tx.store, certificate);
            return Ok(());
        }
        if let Some(stranded) = &receipt.extension.stranded {
            return self.answer_relay(out, header, stranded);
        }
        let Some(lane) = self.lanes.get_mut(&id) else { return settled::late_receipt(out, header, receipt) };
        if lane.key.site != header.from {
            return Ok(());
        }
        lane.record_losses(out.tx, &out.mesh.directory, receipt);
        lane.history.is_audited = receipt.extension.is_audited;
        // A site that was restored may hear of numbers that it does not remember using.
        let next = receipt.next.min(lane.end);
        if next > lane.confirmed {
            for (range, cause) in &receipt.skipped {
                let newly_skipped = range.start.max(lane.confirmed)..range.end.min(next);
                if !newly_skipped.is_empty() {
                    lane.skipped.insert(newly_skipped, cause.clone());
                }
            }
            (lane.confirmed, lane.last_progress) = (next, out.tx.now - parcel.hop_header.age);
            // A route that was slow for the last parcel will be slow for the next, so some back-off is kept.
            lane.unanswered = if next < lane.end { lane.unanswered.min(4) / 2 } else { 0 };
            out.tx.raise(Effect::Progressed);
            lane.save(&mut out.tx.store);
            self.covered.insert(id);
            self.probes.set(id, out.tx.now + PROBING.after(lane.unanswered));
        }
        if lane.history.has_unconfirmed_drops && receipt.next >= lane.floor {
            lane.confirm_drops(&mut out.tx.store);
            self.covered.insert(id);
        }
        let new_echo = receipt.echo.filter(|echo| echo.number > lane.resent_after);
        // The destination may be waiting for parcels that this site has deleted. Only a probe can tell it to stop.
        let waits_in_vain = match receipt.stuck {
            Some(Stuck::Gap) => receipt.next < lane.floor,
            Some(Stuck::Predecessor) => self.lane_state(id).follows.is_none(),
            None => false,
        };
        let more_to_resend = new_echo.map_or(Ok(false), |echo| self.resend(out, id, receipt, echo))?;
        if waits_in_vain || more_to_resend {
            self.probes.set(id, out.tx.now);
        }
        Ok(())
    }

    /// Sends again what a probe has found missing. Returns whether to probe again at once, because it stopped at a limit.
    fn resend(&mut self, out: &mut Egress<'_>, id: LaneId, receipt: &Receipt, echo: Echo) -> Result<bool> {
        let lane_state = self.lane_state(id);
        let lane = self.lanes.get_mut(&id).expect("the receipt's lane is in memory");
        // After a restore, the echo may be of a probe that this site does not remember.
        lane.last_probe = lane.last_probe.max(echo.number);
        let asked = receipt.next.max(lane.floor)..echo.horizon.min(lane.end);
        if asked.is_empty() {
            return Ok(false);
        }
        let arrived: RangeSet<u64> = receipt.held.iter().cloned().collect();
        let queue = lane.forward_queue(&out.tx.site);
        let (mut parcels, mut messages, mut are_all_recalled) = (0, 0, true);
        let is_at_limit = |tx: &Txn, parcels| {
            parcels == tx.settings.limits.resent_parcels || (parcels > 0 && tx.is_step_used_up())
        };
        for mut gap in arrived.gaps(&asked) {
            while !gap.is_empty() && !is_at_limit(out.tx, parcels) {
                let kept = lane.kept(&out.tx.store, gap.start)?;
                // The recalls of the parcel's messages may have been lost with it.
                let recalled = lane.recalled.overlapping(kept.message_numbers()).flat_map(Range::clone);
                for number in recalled.filter(|number| kept.message_numbers().contains(number)) {
                    lane.send_recall(out, &kept, number, lane_state)?;
                }
                self.feeds.add(&mut out.tx.store, lane, &kept, gap.clone())?;
                // The parts of a large message that has ended are never sent. The parcel itself goes, to say so.
                let needs_parcel = gap.start < kept.message_numbers().end || kept.blob.is_none();
                if needs_parcel && !out.forwarder.holds(&out.tx.store, &queue, Slot::At(kept.first))? {
                    lane.send(out, &kept)?;
                    messages += u64::from(kept.count);
                }
                parcels += 1;
                are_all_recalled &= lane.is_wholly_recalled(&kept);
                gap.start = kept.end();
            }
        }
        if parcels > 0 {
            info!(to = %lane.key.site, messages, "sending again what did not arrive");
            lane.resent_after = lane.last_probe;
            lane.save(&mut out.tx.store);
        }
        // A relay drops a recalled parcel that a full destination refuses, so the next probe would find it missing again.
        Ok(!are_all_recalled && is_at_limit(out.tx, parcels))
    }

    /// Deletes a lane's confirmed parcels from the floor up, and fails those of their messages that were skipped.
    fn free_confirmed(&mut self, out: &mut Egress<'_>, id: LaneId) -> Result<()> {
        let lane = self.lanes.get_mut(&id).expect("a forgotten lane is not listed as covered");
        while !lane.is_settled() {
            let tx = &mut *out.tx;
            let kept = lane.kept(&tx.store, lane.floor)?;
            if kept.first > lane.floor {
                // These numbers were lost with a damaged store. A probe tells the destination not to wait for them.
                debug!("raising a lane's floor past a hole that a salvage left");
                lane.raise_floor(&mut tx.store, kept.first);
                self.probes.set(id, tx.now);
            }
            if kept.end() > lane.confirmed {
                lane.oldest = kept.born;
                break;
            }
            let mut entered = lane.messages_in(&kept.numbers());
            if lane.is_audited(tx) || lane.skipped.overlaps(&kept.numbers()) {
                for (number, message) in kept.numbers().zip(tx.store.messages_of(kept.body)?.iter()) {
                    if let Some(cause) = lane.skipped.get(&number).filter(|_| !message.is_placeholder()) {
                        lane.fail(tx, &kept, message, cause.clone());
                        entered = entered.saturating_sub(1);
                    } else {
                        lane.audit(tx, &kept, message, Step::Delivered);
                    }
                }
            }
            let route = self.estimators.entry(lane.key.site.clone()).or_default();
            let delay = route.measure(kept.born, kept.cost, lane.last_progress, lane.live_route.is_some());
            contracts::arrived(tx, &kept.options, entered, Some(delay));
            lane.release(tx, out.forwarder, &kept)?;
            lane.raise_floor(&mut tx.store, kept.end());
            if tx.should_pause() || tx.effects().len() >= BATCH {
                self.covered.insert(id);
                return Ok(());
            }
        }
        lane.release_stranded(out)?;
        if lane.is_finished() {
            self.probes.clear(&id);
            lane.refund_caller(&mut out.tx.quota);
            out.forwarder.withdraw_own(out.tx, id, Slot::Probe)?;
            if let Some(site) = lane.needs_check(&out.mesh.directory).then(|| lane.key.site.clone()) {
                self.check_settled(out.tx, site);
            }
            // A follower whose parcels were dropped has only its probes to tell the destination that it may go on.
            if id.epoch != out.tx.epoch
                && let Some(follower) = self.forget(id)
                && self.lanes[&follower].history.has_unconfirmed_drops
            {
                self.probes.set(follower, out.tx.now);
            }
        }
        Ok(())
    }
}
