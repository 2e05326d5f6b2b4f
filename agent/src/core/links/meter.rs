//! Counting a connection's bytes, and keeping it to its rate and budget.

use std::time::Duration;

use waypost_mcl::Priority;
use waypost_routing::Time;

use super::{Links, Lost};
use crate::core::context::Context;
use crate::core::io::LinkId;
use crate::core::scheduler::LEVELS;

/// How far a link may get ahead of its rate, so that a timer that is late costs it nothing.
const BURST: Duration = Duration::from_millis(50);

/// What a rate is charged for the headers of a packet, and the bytes that one holds.
const HEADERS: usize = 64;
const PACKET: usize = 1200;

#[derive(Default)]
pub(super) struct Meter {
    /// The connection's bytes so far: in frames, and on the wire as the driver last said. The greater counts.
    frames: u64,
    wire: u64,
    /// How many of them are in its account.
    entered: u64,
    /// Those of messages that are not.
    by_priority: [u64; LEVELS],
    /// What the budget had left at the last entry.
    left: Option<u64>,
    /// When the rate will have paid for what was sent up to that entry, and the bytes sent since.
    paid_at: Time,
    unpaid: u64,
}

impl Meter {
    pub(super) fn count(&mut self, bytes: usize, priority: Option<Priority>) {
        self.frames += bytes as u64;
        priority.into_iter().for_each(|priority| self.by_priority[priority.level()] += bytes as u64);
    }

    pub(super) fn charge_rate(&mut self, bytes: usize) {
        self.unpaid += (bytes + HEADERS * bytes.div_ceil(PACKET)) as u64;
    }

    fn fresh(&self) -> u64 {
        self.frames.max(self.wire) - self.entered
    }

    fn paid_at(&self, now: Time, rate: u64) -> Time {
        self.paid_at.max(now) + Duration::from_secs_f64(self.unpaid as f64 / rate as f64)
    }

    pub(super) fn allows_more(&self, now: Time, rate: Option<u64>) -> bool {
        self.left.is_none_or(|left| self.fresh() < left)
            && rate.is_none_or(|rate| self.paid_at(now, rate) <= now + BURST)
    }
}

impl Links {
    /// Counts a frame that has arrived, and the priority of the messages in it.
    pub(crate) fn received(&mut self, id: LinkId, bytes: usize, priority: Option<Priority>) {
        self.busy_link(id).meter.count(bytes, priority);
    }

    pub(crate) fn set_wire(&mut self, id: LinkId, bytes: u64) {
        if self.links.contains_key(&id) {
            let meter = &mut self.busy_link(id).meter;
            meter.wire = meter.wire.max(bytes);
        }
    }

    /// Enters the bytes that have crossed in their links' accounts.
    pub(crate) fn enter_bytes(&mut self, cx: &mut Context) {
        while self.paced.pop_due(cx.now).is_some() {}
        while let Some(id) = self.busy.pop_first() {
            self.enter(cx, id);
        }
    }

    pub(super) fn enter(&mut self, cx: &mut Context, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let (key, meter) = (link.peer.key(), &mut link.meter);
        let bytes = meter.fresh();
        meter.entered += bytes;
        meter.left = self.accounts.enter(cx, &key, bytes, std::mem::take(&mut meter.by_priority));
        if let Some(rate) = link.peer.policy.rate {
            (meter.paid_at, meter.unpaid) = (meter.paid_at(cx.now, rate.get()), 0);
            if meter.paid_at > cx.now + BURST {
                self.paced.set(id, meter.paid_at - BURST);
            }
        }
    }

    /// Closes a connection that is paused or has spent its budget, if there is one.
    pub(crate) fn close_withheld(&mut self, cx: &mut Context) -> Option<Lost> {
        while let Some(id) = self.accounts.doubtful.pop() {
            let reason =
                self.links.get(&id).and_then(|link| self.accounts.holds.refusal(&cx.site, &link.peer));
            if reason.is_some() {
                return self.close(cx, id, reason);
            }
        }
        None
    }
}
