//! The quotas by which a site divides its space.
//!
//! A flow may grow while it holds less than the space that is still free, so stalled flows always leave some for
//! others. All flows to one destination may hold twice the free space, and all flows to destinations off the map, half
//! of it. A `very-high` parcel needs only its flow to be under twice the free space. So that full sites cannot
//! deadlock, probes, receipts and outcomes are always accepted, and so is a lane's lowest parcel while a reserve beyond
//! `max_bytes` lasts. Parcels over the normal quota are a loan to their origin, which may borrow twice the free space
//! and then up to half of the reserve. An origin also has a limit on its lanes and custody records, and its unfinished
//! large bodies must leave a tenth of the free space.
//!
//! This module keeps the accounts, in memory. Callers ask before they store bytes, and charge them afterwards.
//! `docs/internals/quota.md` has the exact figures, and `tests/floods/quota.rs` shows what each rule guarantees.

mod origins;

use std::collections::{BTreeMap, BTreeSet};

use waypost_config::settings::Settings;
use waypost_mcl::{Content, Priority};
use waypost_routing::SiteName;

use crate::model::{BodyId, Flow, Mailbox, ParcelHeader};
use origins::OriginUsage;
pub(crate) use origins::Usage;

/// The approximate size of the rows that go with a body: its header, signature and keys.
const ROW_BYTES: u64 = 512;

/// The space that a body of `size` bytes takes.
pub(crate) fn cost(size: u64) -> u64 {
    size + ROW_BYTES
}

/// The space that the body of one message takes, with the message's large body if it has one.
pub(crate) fn cost_with(body: &[u8], content: &Content) -> u64 {
    cost(body.len() as u64) + content.large.as_ref().map_or(0, |large| large.size)
}

/// How much depends on a parcel. The value is the number of quarters of its limit on the reserve that the origin may
/// use for the parcel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Claim {
    /// The site stores a lower parcel of the same lane.
    None = 2,
    /// The parcel is below all that the site stores of its lane.
    Lowest = 3,
    /// The parcel is the lowest, and it can enter its mailbox or, at a relay, has later parcels waiting behind it.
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

/// The accounts of a site's space. They are not stored: each part of the core charges for its rows as it recovers.
#[derive(Debug)]
pub(crate) struct Quota {
    site: SiteName,
    max: u64,
    reserve: u64,
    /// The most bytes that the site can store, given the space on its disk. Other programs write to the disk too.
    disk: u64,
    used: u64,
    /// The part of `used` that may be deleted in favour of live messages, and so counts as free.
    pub(crate) reclaimable: u64,
    /// The part of `used` that dead letters take, other than those that are reclaimable.
    pub(crate) dead_letters: u64,
    /// The bytes of memory that are left for best-effort messages.
    memory: usize,
    /// The bytes that are charged to each flow.
    flows: BTreeMap<Flow, u64>,
    /// The bytes that are charged to the flows of each destination.
    sites: BTreeMap<SiteName, u64>,
    /// The destinations in `sites` that are not on the map, and the sum of their bytes.
    unknown: BTreeSet<SiteName>,
    unknown_bytes: u64,
    /// The most lanes that one origin may have.
    lanes: u64,
    pub(crate) origins: OriginUsage,
    /// Whether something that was refused might now be admitted. The core clears this when it retries what waits.
    pub(crate) freed: bool,
}

impl Quota {
    pub(crate) fn new(site: SiteName, settings: &Settings) -> Self {
        let (max, reserve) = (settings.max_bytes, settings.limits.reserve_bytes);
        Self {
            site,
            max,
            reserve,
            disk: u64::MAX,
            used: 0,
            reclaimable: 0,
            dead_letters: 0,
            memory: settings.limits.best_effort_bytes,
            flows: BTreeMap::new(),
            sites: BTreeMap::new(),
            unknown: BTreeSet::new(),
            unknown_bytes: 0,
            lanes: settings.limits.lanes,
            origins: OriginUsage::default(),
            freed: false,
        }
    }

    /// Sets `max_bytes` after a reload. Whatever waits is retried, since the limits of queues may have changed too.
    pub(crate) fn resize(&mut self, max: u64) {
        self.max = max;
        self.freed = true;
    }

    /// Records how many more bytes the disk can take. If it can take none, refunded bytes are not used again until the
    /// disk has been measured again.
    pub(crate) fn set_spare_disk(&mut self, spare: u64) {
        let disk = if spare == 0 { 0 } else { self.used.saturating_add(spare) };
        self.freed |= self.disk < disk.min(self.max.saturating_add(self.reserve));
        self.disk = disk;
    }

    /// Whether the disk limits the site's space, rather than `max_bytes`.
    pub(crate) fn is_short_of_disk(&self) -> bool {
        self.disk < self.max
    }

    /// Whether the disk is so full that even bytes which have been admitted cannot be written.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.disk == 0
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    /// The space that is unused under a limit, or under the disk's if that is lower. Reclaimable bytes count as unused.
    fn space_under(&self, limit: u64) -> u64 {
        limit.min(self.disk).saturating_sub(self.used - self.reclaimable)
    }

    /// The space that is free, without the reserve.
    pub(crate) fn free(&self) -> u64 {
        self.space_under(self.max)
    }

    /// The bytes that the site can store, without the reserve.
    pub(crate) fn space(&self) -> u64 {
        self.max.min(self.disk)
    }

    /// Whether more than nine tenths of the space is in use, so that reclaimable rows should be deleted.
    pub(crate) fn is_crowded(&self) -> bool {
        let space = self.space();
        self.used > space - space / 10
    }

    /// The flows that hold any bytes.
    pub(crate) fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.keys()
    }

    /// Whether a flow that drops its oldest messages should do so now. It starts once the flows to its destination have
    /// used half of their joint quota, which leaves the other half to flows whose senders wait instead.
    pub(crate) fn should_shed(&self, flow: &Flow) -> bool {
        self.held(flow) > 0 && self.sites[&flow.site] >= self.free()
    }

    pub(crate) fn held(&self, flow: &Flow) -> u64 {
        self.flows.get(flow).copied().unwrap_or(0)
    }

    /// The flow that holds the most bytes, and how many.
    pub(crate) fn largest(&self) -> Option<(&Flow, u64)> {
        self.flows.iter().map(|(flow, &held)| (flow, held)).max_by_key(|&(_, held)| held)
    }

    /// The flow that ends in one of this site's mailboxes.
    pub(crate) fn local(&self, mailbox: Mailbox) -> Flow {
        Flow { site: self.site.clone(), mailbox }
    }

    pub(crate) fn admits_local(&self, mailbox: &Mailbox, priority: Priority) -> bool {
        self.admits(&self.local(mailbox.clone()), priority, true)
    }

    /// Whether a flow is within its quota, and so may have one more parcel. `is_known` says whether its destination is
    /// on the map.
    pub(crate) fn admits(&self, flow: &Flow, priority: Priority, is_known: bool) -> bool {
        if priority == Priority::VeryHigh {
            // A doubled quota and a part of the reserve keep a backlog from shutting urgent messages out.
            let limit = self.max.saturating_add(self.reserve.min(self.max) / 4);
            return self.held(flow) < self.space_under(limit).saturating_mul(2);
        }
        let free = self.free();
        self.held(flow) < free
            && self.sites.get(&flow.site).is_none_or(|&held| held / 2 < free)
            // Mistyped site names may be many and never drain, so they share one small quota.
            && (is_known || self.unknown_bytes < free.div_ceil(2))
    }

    /// Works out again which destinations are off the map, after the map has changed.
    pub(crate) fn follow_map(&mut self, is_known: impl Fn(&SiteName) -> bool) {
        self.unknown = self.sites.keys().filter(|site| !is_known(site)).cloned().collect();
        self.unknown_bytes = self.unknown.iter().map(|site| self.sites[site]).sum();
        self.freed = true;
    }

    /// As [`follow_map`](Self::follow_map), for one site.
    pub(crate) fn follow_site(&mut self, site: &SiteName, is_known: bool) {
        let Some(&held) = self.sites.get(site) else {
            // A sender may be waiting for the quota of unknown sites, though nothing is stored for this one.
            self.freed |= is_known && self.unknown_bytes > 0;
            return;
        };
        if is_known && self.unknown.remove(site) {
            self.unknown_bytes -= held;
            self.freed = true;
        } else if !is_known && self.unknown.insert(site.clone()) {
            self.unknown_bytes += held;
        }
    }

    /// The space for one more large body, from a sender that already has `promised` bytes set aside for others. Those
    /// bodies may never arrive, so together they must leave a tenth of the space that would otherwise be free.
    pub(crate) fn space_for_large(&self, promised: u64) -> u64 {
        self.free().saturating_sub(self.free().saturating_add(promised) / 10)
    }

    /// The space that is free, with the reserve.
    pub(crate) fn left(&self) -> u64 {
        self.space_under(self.max.saturating_add(self.reserve))
    }

    /// Whether any space is left, if only in the reserve.
    pub(crate) fn has_reserve(&self) -> bool {
        self.left() > 0
    }

    /// Where an origin's next loan comes from: the free space, until it has borrowed twice that, and then the reserve.
    fn next_loan(&self, origin: &SiteName) -> Usage {
        let may_overdraw = self.origins.get(origin, Usage::Overdraft) / 2 < self.free();
        if may_overdraw { Usage::Overdraft } else { Usage::Reserve }
    }

    /// Whether an origin may borrow space for one more parcel that is over its flow's quota.
    pub(crate) fn lends_to(&self, origin: &SiteName, claim: Claim) -> bool {
        let most = (self.reserve / 2).min(self.left()) / 4 * claim as u64;
        self.next_loan(origin) == Usage::Overdraft || self.origins.get(origin, Usage::Reserve) <= most
    }

    /// Whether a parcel may be accepted on loan, when its flow is over the quota for normal priority.
    pub(crate) fn admits_on_loan(&self, header: &ParcelHeader, claim: Claim, is_known: bool) -> bool {
        let may_use_reserve = claim != Claim::None && self.has_reserve();
        let fits = may_use_reserve || self.admits(&header.flow(), header.priority, is_known);
        fits && self.lends_to(&header.from, claim)
    }

    /// Whether an origin may have one more lane.
    pub(crate) fn has_lane_for(&self, origin: &SiteName) -> bool {
        self.origins.get(origin, Usage::Lanes) < self.lanes
    }

    /// Whether an origin may have one more custody record, for a parcel with `ahead` others before it in its lane.
    ///
    /// The limit is more records than the site has space to store bodies for, so only tombstones and recalls reach it.
    /// It is doubled near the front of a lane, so that tombstones for an absent site do not block the origin's other
    /// lanes.
    pub(crate) fn has_custody_for(&self, origin: &SiteName, ahead: u64) -> bool {
        let most = self.lanes + self.max / ROW_BYTES;
        let factor = if ahead <= most / 1000 { 2 } else { 1 };
        self.origins.get(origin, Usage::Custody) / factor < most
    }

    /// Charges bytes that have come from another site. If the flow is over its quota, they are a loan to their origin.
    pub(crate) fn charge_for(&mut self, origin: &SiteName, flow: &Flow, bytes: u64, is_known: bool) {
        if bytes > 0 && !self.admits(flow, Priority::Normal, is_known) {
            self.origins.lend(origin, flow, bytes, self.next_loan(origin));
        }
        self.charge(flow, bytes, is_known);
    }

    /// Lends an origin a body that several flows share. The body is stored once, so it is lent once.
    pub(crate) fn lend_body(&mut self, origin: &SiteName, body: BodyId, bytes: u64) {
        self.origins.lend_body(origin, body, bytes, self.next_loan(origin));
    }

    /// Undoes [`charge_for`](Self::charge_for).
    pub(crate) fn refund_for(&mut self, origin: &SiteName, flow: &Flow, bytes: u64) {
        self.origins.repay(origin, flow, bytes);
        self.refund(flow, bytes);
    }

    pub(crate) fn charge_local(&mut self, mailbox: &Mailbox, bytes: u64) {
        self.charge(&self.local(mailbox.clone()), bytes, true);
    }

    pub(crate) fn refund_local(&mut self, mailbox: &Mailbox, bytes: u64) {
        self.refund(&self.local(mailbox.clone()), bytes);
    }

    /// Charges bytes to a flow, without any loan. `is_known` says whether its destination is on the map.
    pub(crate) fn charge(&mut self, flow: &Flow, bytes: u64, is_known: bool) {
        if bytes > 0 {
            self.used += bytes;
            *self.flows.entry(flow.clone()).or_default() += bytes;
            *self.sites.entry(flow.site.clone()).or_default() += bytes;
            if !is_known && self.unknown.insert(flow.site.clone()) {
                self.unknown_bytes += self.sites[&flow.site];
            } else if self.unknown.contains(&flow.site) {
                self.unknown_bytes += bytes;
            }
        }
    }

    /// Charges bytes that belong to no flow, such as dead letters, retained values and uploads.
    pub(crate) fn charge_site(&mut self, bytes: u64) {
        self.used += bytes;
    }

    pub(crate) fn refund_site(&mut self, bytes: u64) {
        self.used -= bytes;
        self.freed = true;
    }

    /// Deducts bytes that are stored once, but were charged to several of this site's queues.
    pub(crate) fn discount(&mut self, bytes: u64) {
        if bytes > 0 {
            self.used -= bytes;
            subtract(&mut self.sites, &self.site, bytes);
        }
    }

    /// Undoes a discount, before one of the queues that shared the bytes is refunded.
    pub(crate) fn end_discount(&mut self, bytes: u64) {
        self.used += bytes;
        *self.sites.entry(self.site.clone()).or_default() += bytes;
    }

    /// Takes memory for a best-effort message or parcel. Returns whether there was enough.
    pub(crate) fn charge_memory(&mut self, size: usize) -> bool {
        self.memory.checked_sub(cost(size as u64) as usize).map(|left| self.memory = left).is_some()
    }

    pub(crate) fn refund_memory(&mut self, size: usize) {
        self.memory += cost(size as u64) as usize;
    }

    pub(crate) fn refund(&mut self, flow: &Flow, bytes: u64) {
        if bytes > 0 {
            self.refund_site(bytes);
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

/// Takes bytes off an account, and removes the account once it is empty.
fn subtract<K: Ord>(accounts: &mut BTreeMap<K, u64>, key: &K, bytes: u64) {
    let held = accounts.get_mut(key).expect("only what was charged is refunded");
    *held = held.checked_sub(bytes).expect("only what was charged is refunded");
    if *held == 0 {
        accounts.remove(key);
    }
}
