//! Probes and receipts, at the origin.
//!
//! Nothing is sent again on a timer, which would flood a path that is merely slow. A timer sends a probe,
//! and a parcel goes again only when a probe that left after it has arrived without it.

use std::ops::Range;
use std::time::Duration;

use rangemap::RangeSet;
use tracing::{debug, info};
use waypost_mcl::limits::BATCH;
use waypost_routing::{Constraints, Time};

use super::{Feeds, Heading, Lane, Outbox};
use crate::core::context::Context;
use crate::core::contracts;
use crate::core::deadlines::Backoff;
use crate::core::parcel::{Echo, Kind, Label, LaneId, Parcel, Probe, Receipt, Standing, Stuck};
use crate::core::relay::{Relay, Slot};
use crate::core::store::Result;

/// The pauses between the probes of a lane that makes no progress.
pub(super) const PROBING: Backoff =
    Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(900) };

/// How long after its way changes a lane is probed: enough for the rest of the news to come.
const AFTER_REROUTE: Duration = Duration::from_millis(200);

/// The fingerprint of the lane's way, if that is up from end to end.
pub(super) fn way(cx: &mut Context, lane: &Lane) -> Option<u64> {
    cx.router
        .way_at(cx.now, lane.heading.priority.level(), &lane.heading.site, &lane.heading.constraints)
        .filter(|path| path.up)
        .map(|path| path.fingerprint)
}

impl Outbox {
    /// Probes the lanes that have a new live way: a site that held their parcels may be gone. Ways that are
    /// not live change with every link on the map, and are left to the timer.
    pub(crate) fn reroute(&mut self, cx: &mut Context) {
        for lane in self.lanes.values_mut().filter(|lane| !lane.is_settled()) {
            let way = way(cx, lane);
            if way != std::mem::replace(&mut lane.way, way) && way.is_some() {
                lane.unanswered = 0;
                self.gauges.entry(lane.heading.site.clone()).or_default().live_since = cx.now;
                self.probes.bring_forward(lane.id, cx.now + AFTER_REROUTE);
            }
        }
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.probes.next()
    }

    /// Whether [`advance`](Self::advance) stopped short.
    pub(crate) fn has_more_to_do(&self) -> bool {
        !self.covered.is_empty() || self.feeds.are_due()
    }

    /// Lets go of what receipts cover, and sends the probes that are due.
    pub(crate) fn advance(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while !cx.should_pause()
            && self.ended.len() < BATCH
            && let Some(id) = self.covered.pop_first()
        {
            self.free(cx, relay, id)?;
        }
        self.feed(cx, relay)?;
        self.fail_requests(cx, relay)?;
        self.run_checks(cx, relay)?;
        self.sweep(cx, relay);
        cx.next_step();
        while !cx.is_step_used_up()
            && let Some(id) = self.probes.pop_due(cx.now)
        {
            self.probe(cx, relay, id)?;
        }
        Ok(())
    }

    fn probe(&mut self, cx: &mut Context, relay: &mut Relay, id: LaneId) -> Result<()> {
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("a lane's timer ends with it");
        if !lane.is_settled() {
            lane.unanswered += 1;
            self.probes.set(id, cx.now + PROBING.after(lane.unanswered));
        }
        cx.router.refresh(Some(&lane.heading.site));
        if lane.heading.is_unbound() || relay.holds(cx, &lane.track(&cx.site), Slot::Probe)? {
            return Ok(());
        }
        lane.probes = lane.probes.saturating_add(1);
        lane.save(&mut cx.store);
        let probe = Probe { number: lane.probes, end: lane.horizon(cx)?, standing, ..Probe::of_floor(0) };
        let label = lane.label(cx, lane.heading.priority, Kind::Probe(probe));
        relay.send_control(cx, &label, lane.heading.journey())
    }

    pub(crate) fn receipt(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        parcel: &Parcel,
        receipt: &Receipt,
    ) -> Result<()> {
        let (label, id) = (&parcel.label, parcel.label.lane);
        if let Some(stranded) = &receipt.remarks.stranded {
            return self.answer_relay(cx, relay, label, stranded);
        }
        if !self.lanes.contains_key(&id) {
            let is_dealt_with = self.take_late_receipt(cx, relay, label, receipt)?;
            return if is_dealt_with { Ok(()) } else { disown(cx, relay, label, receipt) };
        }
        let standing = self.standing(id);
        let lane = self.lanes.get_mut(&id).expect("it was just found");
        if lane.heading.site != label.from {
            return Ok(());
        }
        lane.take_remarks(cx, receipt);
        // A site that was restored may hear of numbers that it does not remember giving.
        let next = receipt.next.min(lane.end);
        if next > lane.confirmed {
            for (range, cause) in &receipt.void {
                let news = range.start.max(lane.confirmed)..range.end.min(next);
                if !news.is_empty() {
                    lane.void.insert(news, cause.clone());
                }
            }
            (lane.confirmed, lane.last_progress) = (next, cx.now - parcel.journey.age);
            // A way that took several probes' time over the last parcel will do so over the next.
            lane.unanswered = if next < lane.end { lane.unanswered.min(4) / 2 } else { 0 };
            self.progressed = true;
            lane.save(&mut cx.store);
            self.covered.insert(id);
            self.probes.set(id, cx.now + PROBING.after(lane.unanswered));
        }
        // The destination waits for what it had and lost, and only a probe can tell it not to.
        let misled = match receipt.stuck {
            Some(Stuck::Gap) => receipt.next < lane.floor,
            Some(Stuck::Predecessor) => standing.follows.is_none(),
            None => false,
        };
        let more_to_resend = match receipt.echo.filter(|echo| echo.number > lane.resent_after) {
            Some(echo) => lane.resend(cx, (relay, &mut self.feeds), standing, receipt, echo)?,
            None => false,
        };
        if misled || more_to_resend {
            self.probes.set(id, cx.now);
        }
        Ok(())
    }

    /// Frees whole parcels from the floor up, so that what is kept has no holes.
    fn free(&mut self, cx: &mut Context, relay: &mut Relay, id: LaneId) -> Result<()> {
        let lane = self.lanes.get_mut(&id).expect("a lane is not covered once it is gone");
        let track = lane.track(&cx.site);
        while !lane.is_settled() {
            let kept = lane.kept(&cx.store, lane.floor)?;
            if kept.first > lane.floor {
                // These were lost with a damaged store. Only the floor can tell the destination not to wait.
                debug!("passing a hole that a salvage left in the outbox");
                lane.raise_floor(cx, kept.first);
                self.probes.set(id, cx.now);
            }
            if kept.end() > lane.confirmed {
                lane.oldest = kept.born;
                break;
            }
            let numbers = kept.first..kept.end();
            let mut entered: u64 = lane.blanks.gaps(&numbers).map(|gap| gap.end - gap.start).sum();
            if lane.void.overlaps(&numbers) {
                for (number, letter) in numbers.zip(cx.bodies.letters(&cx.store, kept.body)?.iter()) {
                    if let Some(cause) = lane.void.get(&number).filter(|_| !letter.is_placeholder()) {
                        self.ended.push(lane.undone(cx, &kept, letter, cause.clone()));
                        entered = entered.saturating_sub(1);
                    }
                }
            }
            let gauge = self.gauges.entry(lane.heading.site.clone()).or_default();
            let delay = gauge.measure(kept.born, kept.cost, lane.last_progress, lane.way.is_some());
            contracts::arrived(cx, &kept.terms, entered, Some(delay));
            lane.let_go(cx, relay, &kept)?;
            lane.raise_floor(cx, kept.end());
            if cx.should_pause() || self.ended.len() >= BATCH {
                self.covered.insert(id);
                return Ok(());
            }
        }
        lane.release_holders(cx, relay)?;
        if lane.is_settled() {
            self.probes.clear(&id);
            lane.release_caller(cx);
            relay.withdraw(cx, &track, Slot::Probe)?;
            if let Some(site) = lane.needs_check(cx).then(|| lane.heading.site.clone()) {
                self.check_settled(cx, site);
            }
            if id.epoch != cx.epoch {
                self.forget(id);
            }
        }
        Ok(())
    }
}

impl Lane {
    /// Sends again what a probe found missing. Returns whether it had to stop short.
    fn resend(
        &mut self,
        cx: &mut Context,
        (relay, feeds): (&mut Relay, &mut Feeds),
        standing: Standing,
        receipt: &Receipt,
        echo: Echo,
    ) -> Result<bool> {
        // After a restore, the echo may be of a probe that this site does not remember.
        self.probes = self.probes.max(echo.number);
        let asked = receipt.next.max(self.floor)..echo.horizon.min(self.end);
        if asked.is_empty() {
            return Ok(false);
        }
        let held: RangeSet<u64> = receipt.held.iter().cloned().collect();
        let track = self.track(&cx.site);
        let (mut found, mut messages) = (0, 0);
        let has_done_enough = |cx: &Context, found| {
            found == cx.settings.limits.resent_parcels || (found > 0 && cx.is_step_used_up())
        };
        for mut gap in held.gaps(&asked) {
            while !gap.is_empty() && !has_done_enough(cx, found) {
                let kept = self.kept(&cx.store, gap.start)?;
                // Its recalls may have been lost with it.
                for number in self.recalled.overlapping(kept.letters()).flat_map(Range::clone) {
                    if kept.letters().contains(&number) {
                        self.send_recall(cx, relay, &kept, number, standing)?;
                    }
                }
                feeds.add(cx, self, &kept, gap.clone())?;
                // The parts of a message that has ended are never sent, and its letter says so.
                let lacks_letter = gap.start < kept.letters().end || kept.blob.is_none();
                if lacks_letter && !relay.holds(cx, &track, Slot::At(kept.first))? {
                    self.send(cx, relay, &kept)?;
                    messages += u64::from(kept.count);
                }
                found += 1;
                gap.start = kept.end();
            }
        }
        if found > 0 {
            info!(to = %self.heading.site, messages, "sending again what did not arrive");
            self.resent_after = self.probes;
            self.save(&mut cx.store);
        }
        Ok(found > 0 && has_done_enough(cx, found))
    }
}

/// Answers a destination that waits for numbers of a lane which this site no longer knows.
fn disown(cx: &mut Context, relay: &mut Relay, label: &Label, receipt: &Receipt) -> Result<()> {
    let Some(last) = receipt.held.last().filter(|_| receipt.stuck.is_some()) else { return Ok(()) };
    debug!(to = %label.from, "disowning a lane of an earlier epoch");
    let heading =
        Heading::new(label.from.clone(), label.mailbox.clone(), label.priority, Constraints::default());
    let probe = Probe { forgotten: true, ..Probe::of_floor(last.end) };
    let label = heading.label(&cx.site, label.lane, heading.priority, Kind::Probe(probe));
    relay.send_control(cx, &label, heading.journey())
}
