//! Holds: the messages of a queue that are offered, leased, or pausing between two attempts, and who has each lease.
//!
//! A held message is not delivered. [`Holds`] is in memory only, and `queue.rs` also stores the timed holds, so that
//! they survive a restart.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use waypost_mcl::Priority;
use waypost_mcl::limits::BATCH;
use waypost_routing::Time;

use super::run::QueueSlot;
use crate::model::ClientId;

/// Identifies a consumer within this epoch. A consumer that joins later has a higher id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConsumerId(pub(super) u64);

/// Why a message is held, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// The message was sent to this consumer's client, which may not show it to its application before claiming it.
    Offered(ConsumerId),
    /// The message is leased for as long as this connection lasts.
    Client(ClientId),
    /// The message is leased, or pausing between attempts, until a time.
    Until(Time),
}

/// The owner of leases that are lost together when an application dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeaseOwner {
    Connection(ClientId),
    /// A consumer with timed leases. Its connection may be a door's, which serves many applications.
    Consumer(ConsumerId),
}

struct Held {
    priority: Priority,
    hold: Hold,
    /// The owner of the lease. A pause has none, and a timed lease has none after a restart.
    holder: Option<LeaseOwner>,
    /// A number that rises with each hold that begins.
    serial: u64,
}

/// The leases of one holder. The record exists only while the holder has some.
#[derive(Default)]
pub(super) struct HolderLeases {
    pub(super) count: usize,
    /// The serial and offset of each lease, oldest first. Leases that have ended are removed lazily.
    order: VecDeque<(u64, u64)>,
    /// A lapse of the leases below this serial has already been blamed on one of them.
    blamed_below: u64,
    /// The time until which the holder gets nothing more, if it was given suspect messages.
    pub(super) trial_ends: Option<Time>,
    /// When the first lease was given or the latest one ended, on the running time.
    pub(super) active_at: Time,
}

#[derive(Default)]
pub(super) struct Holds {
    by_offset: BTreeMap<u64, Held>,
    pub(super) by_holder: BTreeMap<LeaseOwner, HolderLeases>,
    next_serial: u64,
}

impl Holds {
    pub(super) fn len(&self) -> usize {
        self.by_offset.len()
    }

    pub(super) fn contains(&self, offset: u64) -> bool {
        self.by_offset.contains_key(&offset)
    }

    /// The slot of the message at `offset`, if it has exactly this hold.
    pub(super) fn held_as(&self, offset: u64, hold: Hold) -> Option<QueueSlot> {
        let held = self.by_offset.get(&offset)?;
        (held.hold == hold).then_some(QueueSlot { priority: held.priority, offset })
    }

    /// Whether the message at `offset` has a timed lease or a pause that is over.
    pub(super) fn has_lapsed(&self, now: Time, offset: u64) -> bool {
        matches!(self.by_offset.get(&offset), Some(&Held { hold: Hold::Until(until), .. }) if until <= now)
    }

    /// The lowest offset from `from` on that is not held.
    pub(super) fn first_free(&self, from: u64) -> u64 {
        let held = self.by_offset.range(from..).zip(from..).take_while(|((offset, _), next)| *offset == next);
        from + held.count() as u64
    }

    /// Begins the hold of a message that has none.
    pub(super) fn begin(&mut self, now: Time, slot: QueueSlot, hold: Hold, holder: Option<LeaseOwner>) {
        let serial = self.next_serial;
        self.next_serial += 1;
        self.by_offset.insert(slot.offset, Held { priority: slot.priority, hold, holder, serial });
        let Some(holder) = holder else { return };
        let no_leases = || HolderLeases { active_at: now, ..HolderLeases::default() };
        let leases = self.by_holder.entry(holder).or_insert_with(no_leases);
        leases.count += 1;
        leases.order.push_back((serial, slot.offset));
        if leases.order.len() > 2 * leases.count + BATCH {
            leases.order.retain(|&lease| current(&self.by_offset, lease).is_some());
        }
    }

    /// Changes the kind of a hold, and keeps its holder. Returns the old kind, or `None` if the message is not held.
    pub(super) fn change(&mut self, offset: u64, hold: Hold) -> Option<Hold> {
        self.by_offset.get_mut(&offset).map(|held| std::mem::replace(&mut held.hold, hold))
    }

    /// Turns a consumer's offers within `offsets` into leases that last as long as its connection.
    pub(super) fn claim(&mut self, offsets: RangeInclusive<u64>, consumer: ConsumerId, client: ClientId) {
        for (_, held) in self.by_offset.range_mut(offsets) {
            if held.hold == Hold::Offered(consumer) {
                held.hold = Hold::Client(client);
            }
        }
    }

    /// Ends a hold, and returns its kind.
    pub(super) fn end(&mut self, now: Time, offset: u64) -> Option<Hold> {
        let held = self.by_offset.remove(&offset)?;
        if self.by_offset.is_empty() {
            // An emptied map keeps a node, which adds up over thousands of idle queues.
            (self.by_offset, self.by_holder) = Default::default();
            return Some(held.hold);
        }
        let Some(holder) = held.holder else { return Some(held.hold) };
        let leases = self.by_holder.get_mut(&holder).expect("every lease is counted for its holder");
        leases.count -= 1;
        leases.active_at = now;
        leases.order.pop_front_if(|(serial, _)| *serial == held.serial);
        if leases.count == 0 {
            self.by_holder.remove(&holder);
        }
        Some(held.hold)
    }

    /// A holder's leases, oldest first.
    pub(super) fn of(&self, holder: LeaseOwner) -> impl Iterator<Item = (QueueSlot, Hold)> {
        let order = self.by_holder.get(&holder).into_iter().flat_map(|leases| &leases.order);
        order.filter_map(|&lease| current(&self.by_offset, lease))
    }

    /// The message to blame for the lapse of the lease at `offset`: the oldest of its holder's leases that have lapsed.
    /// There is none if the holder already had this lease when an earlier lapse was blamed.
    pub(super) fn blame_for_lapse(&mut self, now: Time, offset: u64) -> Option<QueueSlot> {
        let &Held { holder, serial, .. } = self.by_offset.get(&offset)?;
        let leases = self.by_holder.get_mut(&holder?).filter(|leases| serial >= leases.blamed_below)?;
        leases.blamed_below = self.next_serial;
        self.of(holder?).map(|(slot, _)| slot).find(|slot| self.has_lapsed(now, slot.offset))
    }
}

/// The hold with this serial and offset, unless it has ended.
fn current(by_offset: &BTreeMap<u64, Held>, (serial, offset): (u64, u64)) -> Option<(QueueSlot, Hold)> {
    let held = by_offset.get(&offset).filter(|held| held.serial == serial)?;
    Some((QueueSlot { priority: held.priority, offset }, held.hold))
}
