//! How a site shares out its room.
//!
//! A flow may hold no more than is still free. One that is stalled therefore stops at half the room, two at
//! a third each, and so on: however many there are, some room is left for a flow that moves.

use std::collections::{BTreeMap, BTreeSet};

use waypost_config::settings::Settings;
use waypost_mcl::{Content, Priority};
use waypost_routing::{Router, SiteName};

use super::bodies::BodyId;
use super::parcel::Mailbox;
use super::shares::{Held, Shares};

/// About what the rows that go with a body take up: its label, signature and keys.
const ROW_BYTES: u64 = 512;

/// The room that a body of `size` bytes takes.
pub(crate) fn cost(size: usize) -> u64 {
    size as u64 + ROW_BYTES
}

/// The room that a body takes which holds one message, with any large body of that.
pub(crate) fn cost_with(body: &[u8], content: &Content) -> u64 {
    cost(body.len()) + content.large.as_ref().map_or(0, |large| large.size)
}

/// All that a site holds for one mailbox, its own or another site's. Refusals are made flow by flow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Flow {
    pub(crate) site: SiteName,
    pub(crate) mailbox: Mailbox,
}

/// How much else may wait for a parcel, and so how much of the reserve its origin may borrow for it, in quarters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Claim {
    None = 2,
    /// It is below all that the site holds of its lane.
    Lowest = 3,
    /// So it is, and it lets others move: it can enter its mailbox, or they are held here behind it.
    Unblocking = 4,
}

impl Claim {
    pub(crate) fn of(is_lowest: bool, unblocks: bool) -> Self {
        match (is_lowest, unblocks) {
            (false, _) => Self::None,
            (true, false) => Self::Lowest,
            (true, true) => Self::Unblocking,
        }
    }
}

/// Kept in memory alone: each part of the core charges what it holds as it recovers.
#[derive(Debug)]
pub(crate) struct Room {
    max: u64,
    reserve: u64,
    /// The most that may be used, for all that the disk can take. Others write to it too.
    disk: u64,
    used: u64,
    /// The part of `used` that [gives way](super::reclaim) to live messages, and so counts as free.
    pub(crate) reclaimable: u64,
    /// The part of `used` that other dead letters take.
    pub(crate) dead_letters: u64,
    /// What is left for best-effort messages.
    memory: usize,
    flows: BTreeMap<Flow, u64>,
    sites: BTreeMap<SiteName, u64>,
    /// Those of the sites that are not on the map, and what is held for them together.
    unknown: BTreeSet<SiteName>,
    unknown_bytes: u64,
    /// The most lanes of one origin.
    lanes: u64,
    pub(crate) shares: Shares,
    /// Whether something that was refused might now be admitted.
    pub(crate) freed: bool,
}

impl Room {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (max, reserve) = (settings.max_bytes, settings.limits.reserve_bytes);
        Self {
            max,
            reserve,
            disk: u64::MAX,
            used: 0,
            reclaimable: 0,
            dead_letters: 0,
            memory: settings.limits.fleeting_bytes,
            flows: BTreeMap::new(),
            sites: BTreeMap::new(),
            unknown: BTreeSet::new(),
            unknown_bytes: 0,
            lanes: settings.limits.lanes,
            shares: Shares::default(),
            freed: false,
        }
    }

    /// Whatever waits is looked at again, for the limits of queues may have changed too.
    pub(crate) fn resize(&mut self, max: u64) {
        (self.max, self.freed) = (max, true);
    }

    /// The disk can take so many more bytes. With none, what is refunded is not lent again before it is measured.
    pub(crate) fn set_spare_disk(&mut self, spare: u64) {
        let disk = if spare == 0 { 0 } else { self.used.saturating_add(spare) };
        self.freed |= self.disk < disk.min(self.max.saturating_add(self.reserve));
        self.disk = disk;
    }

    /// Whether it is the disk that limits the room, and not the settings.
    pub(crate) fn is_short_of_disk(&self) -> bool {
        self.disk < self.max
    }

    /// Whether even what has been granted its room cannot be written.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.disk == 0
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    /// The bytes that cannot be had by dropping what is reclaimable.
    fn needed(&self) -> u64 {
        self.used - self.reclaimable
    }

    pub(crate) fn free(&self) -> u64 {
        self.max.min(self.disk).saturating_sub(self.needed())
    }

    /// Whether more than nine tenths of the room is in use, so that what is reclaimable should go.
    pub(crate) fn is_crowded(&self) -> bool {
        let room = self.max.min(self.disk);
        self.used > room - room / 10
    }

    /// The flows that hold anything.
    pub(crate) fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.keys()
    }

    /// Whether a flow that drops its oldest should do so. It starts when its destination's flows together have half of
    /// their share, so that it leaves the other half to those that wait instead.
    pub(crate) fn should_shed(&self, flow: &Flow) -> bool {
        self.held(flow) > 0 && self.sites[&flow.site] >= self.free()
    }

    pub(crate) fn held(&self, flow: &Flow) -> u64 {
        self.flows.get(flow).copied().unwrap_or(0)
    }

    /// The flow that holds most, and how much.
    pub(crate) fn largest(&self) -> Option<(&Flow, u64)> {
        self.flows.iter().map(|(flow, &held)| (flow, held)).max_by_key(|&(_, held)| held)
    }

    /// Whether the flow is within its share, and may have one more parcel.
    pub(crate) fn admits(&self, flow: &Flow, priority: Priority, router: &Router) -> bool {
        let free = self.free();
        if priority == Priority::VeryHigh {
            // Twice the share, and a part of the reserve, so that a backlog does not keep the urgent out.
            let limit = self.max.saturating_add(self.reserve.min(self.max) / 4).min(self.disk);
            let free = limit.saturating_sub(self.needed());
            return self.held(flow) < free.saturating_mul(2);
        }
        self.held(flow) < free
            && self.sites.get(&flow.site).is_none_or(|&held| held / 2 < free)
            // Mistyped names are many and never drain, so they share one small quota.
            && (router.knows(&flow.site) || self.unknown_bytes < free.div_ceil(2))
    }

    /// The map has changed. A destination that has come onto it has a quota of its own.
    pub(crate) fn survey(&mut self, router: &Router) {
        self.unknown = self.sites.keys().filter(|site| !router.knows(site)).cloned().collect();
        self.unknown_bytes = self.unknown.iter().map(|site| self.sites[site]).sum();
        self.freed = true;
    }

    /// The room for one more large body of somebody who has been `promised` so much. Those bodies may never come, so
    /// they leave a tenth.
    pub(crate) fn for_large(&self, promised: u64) -> u64 {
        self.free().saturating_sub(self.free().saturating_add(promised) / 10)
    }

    /// What is free, with the reserve.
    pub(crate) fn left(&self) -> u64 {
        self.max.saturating_add(self.reserve).min(self.disk).saturating_sub(self.needed())
    }

    /// Whether a parcel that others wait for may be taken, though its flow is over its share.
    pub(crate) fn has_reserve(&self) -> bool {
        self.left() > 0
    }

    fn may_overdraw(&self, origin: &SiteName) -> bool {
        self.shares.get(origin, Held::Overdraft) / 2 < self.free()
    }

    /// Whether an origin may have one more parcel beyond its flow's share.
    pub(crate) fn lends_to(&self, origin: &SiteName, claim: Claim) -> bool {
        let most = (self.reserve / 2).min(self.left()) / 4 * claim as u64;
        self.may_overdraw(origin) || self.shares.get(origin, Held::Reserve) <= most
    }

    pub(crate) fn has_lane_for(&self, origin: &SiteName) -> bool {
        self.shares.get(origin, Held::Lanes) < self.lanes
    }

    /// An origin may have more tickets than the room could hold bodies for. It may have twice that for a parcel with
    /// few `ahead` of it in its lane, so that tombstones for a site that is away do not slow its other lanes.
    pub(crate) fn has_ticket_for(&self, origin: &SiteName, ahead: u64) -> bool {
        let most = self.lanes + self.max / ROW_BYTES;
        self.shares.get(origin, Held::Tickets) / if ahead <= most / 1000 { 2 } else { 1 } < most
    }

    /// Charges what has come from another site, and lends it whatever is beyond the flow's ordinary share.
    pub(crate) fn charge_for(&mut self, origin: &SiteName, flow: &Flow, bytes: u64, router: &Router) {
        if bytes > 0 && !self.admits(flow, Priority::Normal, router) {
            self.shares.lend(origin, flow, bytes, self.may_overdraw(origin));
        }
        self.charge(flow, bytes, router);
    }

    /// The same for a body that several flows share. It is stored once, and so lent once, until the last lets go.
    pub(crate) fn charge_shared(
        &mut self,
        origin: &SiteName,
        flow: &Flow,
        (body, bytes): (BodyId, u64),
        router: &Router,
    ) {
        if !self.admits(flow, Priority::Normal, router) {
            self.shares.lend_body(origin, body, bytes, self.may_overdraw(origin));
        }
        self.charge(flow, bytes, router);
    }

    pub(crate) fn refund_for(&mut self, origin: &SiteName, flow: &Flow, bytes: u64) {
        self.shares.repay(origin, flow, bytes);
        self.refund(flow, bytes);
    }

    pub(crate) fn charge(&mut self, flow: &Flow, bytes: u64, router: &Router) {
        if bytes > 0 {
            self.used += bytes;
            *self.flows.entry(flow.clone()).or_default() += bytes;
            *self.sites.entry(flow.site.clone()).or_default() += bytes;
            if !router.knows(&flow.site) && self.unknown.insert(flow.site.clone()) {
                self.unknown_bytes += self.sites[&flow.site];
            } else if self.unknown.contains(&flow.site) {
                self.unknown_bytes += bytes;
            }
        }
    }

    /// Charges what belongs to no flow: dead letters.
    pub(crate) fn charge_site(&mut self, bytes: u64) {
        self.used += bytes;
    }

    pub(crate) fn refund_site(&mut self, bytes: u64) {
        self.used -= bytes;
        self.freed = true;
    }

    /// Takes off bytes that several flows of one site were charged for, and that are stored once.
    pub(crate) fn discount(&mut self, site: &SiteName, bytes: u64) {
        if bytes > 0 {
            self.used -= bytes;
            subtract(&mut self.sites, site, bytes);
            self.unknown_bytes -= if self.unknown.contains(site) { bytes } else { 0 };
        }
    }

    /// Undoes a discount, before one of those flows is refunded.
    pub(crate) fn end_discount(&mut self, site: &SiteName, bytes: u64) {
        self.used += bytes;
        *self.sites.entry(site.clone()).or_default() += bytes;
        self.unknown_bytes += if self.unknown.contains(site) { bytes } else { 0 };
    }

    /// Takes memory for a best-effort message or parcel. Returns whether there was enough.
    pub(crate) fn charge_memory(&mut self, size: usize) -> bool {
        self.memory.checked_sub(cost(size) as usize).map(|left| self.memory = left).is_some()
    }

    pub(crate) fn refund_memory(&mut self, size: usize) {
        self.memory += cost(size) as usize;
    }

    pub(crate) fn refund(&mut self, flow: &Flow, bytes: u64) {
        if bytes > 0 {
            self.used -= bytes;
            self.freed = true;
            subtract(&mut self.flows, flow, bytes);
            subtract(&mut self.sites, &flow.site, bytes);
            if self.unknown.contains(&flow.site) {
                self.unknown_bytes -= bytes;
                if !self.sites.contains_key(&flow.site) {
                    self.unknown.remove(&flow.site);
                }
            }
        }
    }
}

fn subtract<K: Ord>(accounts: &mut BTreeMap<K, u64>, key: &K, bytes: u64) {
    let held = accounts.get_mut(key).expect("only what was charged is refunded");
    *held = held.checked_sub(bytes).expect("only what was charged is refunded");
    if *held == 0 {
        accounts.remove(key);
    }
}
