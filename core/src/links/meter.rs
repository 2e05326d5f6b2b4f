//! Counts a connection's bytes, and keeps it within its rate and its budget.
//!
//! Each frame is counted in the connection's [`Meter`], which is cheap. The state machine has the counts added to the
//! links' accounts in every round and before every commit. A budget counts both directions, and a rate only what this
//! end sends.

use std::time::Duration;

use waypost_mcl::Priority;
use waypost_routing::Time;

use super::{Links, Lost};
use crate::mesh::Mesh;
use crate::model::LinkId;
use crate::time::LEVELS;
use crate::txn::Txn;

/// How far a link may get ahead of its rate, so that a late timer costs it no throughput.
const BURST: Duration = Duration::from_millis(50);

/// The bytes that are charged against a rate for the headers of each packet.
const PACKET_HEADERS: usize = 64;
/// The bytes of frames that one packet is assumed to hold.
const PACKET_PAYLOAD: usize = 1200;

#[derive(Default)]
pub(super) struct Meter {
    /// The bytes of all the frames that the connection has sent and received.
    frames: u64,
    /// The connection's bytes on the wire, as the driver last reported. The greater of this and `frames` counts.
    wire: u64,
    /// How many bytes have been added to the link's account.
    accounted: u64,
    /// The bytes of messages that have not been added to the account, for each priority.
    by_priority: [u64; LEVELS],
    /// What was left of the budget when the account was last updated.
    budget_left: Option<u64>,
    /// When the rate will have paid for all that was sent before the account was last updated.
    paid_at: Time,
    /// The bytes that have been charged against the rate since then.
    unpaid: u64,
}

impl Meter {
    /// Counts a frame in either direction. `priority` is that of its messages, if it has any.
    pub(super) fn count(&mut self, bytes: usize, priority: Option<Priority>) {
        self.frames += bytes as u64;
        priority.into_iter().for_each(|priority| self.by_priority[priority.level()] += bytes as u64);
    }

    pub(super) fn charge_rate(&mut self, bytes: usize) {
        self.unpaid += (bytes + PACKET_HEADERS * bytes.div_ceil(PACKET_PAYLOAD)) as u64;
    }

    fn unaccounted(&self) -> u64 {
        self.frames.max(self.wire) - self.accounted
    }

    /// When the rate will have paid for all that has been sent.
    fn paid_at(&self, now: Time, rate: u64) -> Time {
        self.paid_at.max(now) + Duration::from_secs_f64(self.unpaid as f64 / rate as f64)
    }

    /// Whether the budget and the rate allow another frame now.
    pub(super) fn allows_more(&self, now: Time, rate: Option<u64>) -> bool {
        self.budget_left.is_none_or(|left| self.unaccounted() < left)
            && rate.is_none_or(|rate| self.paid_at(now, rate) <= now + BURST)
    }
}

impl Links {
    /// Counts a frame that has arrived. `priority` is that of its messages, if it has any.
    pub(crate) fn received(&mut self, id: LinkId, bytes: usize, priority: Option<Priority>) {
        self.busy_link(id).meter.count(bytes, priority);
    }

    /// Records the driver's count of all the bytes that a connection has had on the wire.
    pub(crate) fn set_wire(&mut self, id: LinkId, bytes: u64) {
        if self.links.contains_key(&id) {
            let meter = &mut self.busy_link(id).meter;
            meter.wire = meter.wire.max(bytes);
        }
    }

    /// Adds the bytes that have been counted since the last call to their links' accounts.
    pub(crate) fn update_accounts(&mut self, tx: &mut Txn) {
        while let Some(id) = self.paced.pop_due(tx.now) {
            self.unblock(id);
        }
        while let Some(id) = self.busy.pop_first() {
            self.update_account(tx, id);
        }
    }

    pub(super) fn update_account(&mut self, tx: &mut Txn, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let is_metered = link.peer.policy.rate.is_some() || link.peer.policy.budget.is_some();
        let (key, meter) = (link.peer.key(), &mut link.meter);
        let bytes = meter.unaccounted();
        meter.accounted += bytes;
        meter.budget_left = self.accounts.add(tx, &key, bytes, std::mem::take(&mut meter.by_priority));
        if let Some(rate) = link.peer.policy.rate {
            (meter.paid_at, meter.unpaid) = (meter.paid_at(tx.now, rate.get()), 0);
            if meter.paid_at > tx.now + BURST {
                self.paced.set(id, meter.paid_at - BURST);
            }
        }
        if is_metered {
            self.unblock(id);
        }
    }

    /// Closes one connection whose link is paused or has used up its budget, if there is any.
    pub(crate) fn close_suspended(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Option<Lost> {
        while let Some(id) = self.accounts.to_check.pop() {
            let Some(link) = self.links.get(&id) else { continue };
            if let Some(reason) = self.suspensions().refusal(&tx.site, &link.peer) {
                return self.close(tx, mesh, id, Some(reason));
            }
        }
        None
    }
}
