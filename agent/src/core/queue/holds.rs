//! The messages of a queue that are leased, or that pause between two attempts, and who holds each lease.
//!
//! All of this is in memory. `Queue::set_hold` also stores the holds that end at a set time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use waypost_mcl::Priority;
use waypost_mcl::limits::BATCH;
use waypost_routing::Time;

use super::run::Spot;
use crate::core::io::ClientId;

/// Tells apart the consumers that have joined in this epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SeatId(pub(super) u64);

/// Why a message that is not done is not to be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// The message was sent to this consumer's client, which may not show it to its application before claiming it.
    Offered(SeatId),
    /// The message is leased for as long as this connection lasts.
    Client(ClientId),
    /// The message is leased, or pausing between attempts, until a time.
    Until(Time),
}

/// The owner of leases that are lost together when an application dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Connection(ClientId),
    /// A consumer with timed leases. Its connection may be a door's, which serves many applications.
    Consumer(SeatId),
}

struct Held {
    priority: Priority,
    hold: Hold,
    /// A pause has no holder, and a timed lease has none after a restart.
    holder: Option<Holder>,
    /// Rises with each hold that begins.
    serial: u64,
}

/// The leases of one holder. It exists only while there are some.
pub(super) struct Holding {
    pub(super) count: usize,
    /// The serial and offset of each lease, oldest first, among some that have ended.
    order: VecDeque<(u64, u64)>,
    /// A lapse of the leases below this serial has already been blamed on one of them.
    blamed_below: u64,
    /// If the holder was given suspects, the time until which it gets nothing more.
    pub(super) trial_ends: Option<Time>,
    /// When the first lease was given or the latest one ended, on the running time.
    pub(super) active_at: Time,
}

#[derive(Default)]
pub(super) struct Holds {
    by_offset: BTreeMap<u64, Held>,
    pub(super) holdings: BTreeMap<Holder, Holding>,
    next_serial: u64,
}

impl Holds {
    pub(super) fn len(&self) -> usize {
        self.by_offset.len()
    }

    pub(super) fn contains(&self, offset: u64) -> bool {
        self.by_offset.contains_key(&offset)
    }

    pub(super) fn get(&self, offset: u64) -> Option<(Spot, Hold)> {
        self.by_offset.get(&offset).map(|held| (Spot { priority: held.priority, offset }, held.hold))
    }

    /// The lowest offset from `from` on that is not held.
    pub(super) fn first_free(&self, from: u64) -> u64 {
        let held = self.by_offset.range(from..).zip(from..).take_while(|((offset, _), next)| *offset == next);
        from + held.count() as u64
    }

    /// Begins the hold of a message that has none.
    pub(super) fn begin(&mut self, now: Time, spot: Spot, hold: Hold, holder: Option<Holder>) {
        let serial = self.next_serial;
        self.next_serial += 1;
        self.by_offset.insert(spot.offset, Held { priority: spot.priority, hold, holder, serial });
        let Some(holder) = holder else { return };
        let holding = self.holdings.entry(holder).or_insert_with(|| Holding {
            count: 0,
            order: VecDeque::new(),
            blamed_below: 0,
            trial_ends: None,
            active_at: now,
        });
        holding.count += 1;
        holding.order.push_back((serial, spot.offset));
        if holding.order.len() > 2 * holding.count + BATCH {
            holding.order.retain(|&lease| current(&self.by_offset, lease).is_some());
        }
    }

    /// Changes the kind of a hold, and keeps its holder. Returns the old kind, or `None` if the message is not held.
    pub(super) fn change(&mut self, offset: u64, hold: Hold) -> Option<Hold> {
        self.by_offset.get_mut(&offset).map(|held| std::mem::replace(&mut held.hold, hold))
    }

    /// Gives a connection those of the messages at `offsets` that are offered to its consumer.
    pub(super) fn claim(&mut self, offsets: RangeInclusive<u64>, seat: SeatId, client: ClientId) {
        for (_, held) in self.by_offset.range_mut(offsets) {
            if held.hold == Hold::Offered(seat) {
                held.hold = Hold::Client(client);
            }
        }
    }

    /// Ends a hold, and returns its kind.
    pub(super) fn end(&mut self, now: Time, offset: u64) -> Option<Hold> {
        let held = self.by_offset.remove(&offset)?;
        if let Some(holder) = held.holder {
            let holding = self.holdings.get_mut(&holder).expect("a lease is counted for its holder");
            holding.count -= 1;
            holding.active_at = now;
            holding.order.pop_front_if(|(serial, _)| *serial == held.serial);
            if holding.count == 0 {
                self.holdings.remove(&holder);
            }
        }
        Some(held.hold)
    }

    /// A holder's leases, oldest first.
    pub(super) fn of(&self, holder: Holder) -> impl Iterator<Item = (Spot, Hold)> {
        let order = self.holdings.get(&holder).into_iter().flat_map(|holding| &holding.order);
        order.filter_map(|&lease| current(&self.by_offset, lease))
    }

    /// The message to blame for the lapse of the lease at `offset`: the oldest of its holder's leases that have run out.
    /// There is none if the holder already had this lease when an earlier lapse was blamed.
    pub(super) fn blame_for_lapse(&mut self, now: Time, offset: u64) -> Option<Spot> {
        let &Held { holder, serial, .. } = self.by_offset.get(&offset)?;
        let holding = self.holdings.get_mut(&holder?).filter(|holding| serial >= holding.blamed_below)?;
        holding.blamed_below = self.next_serial;
        let has_run_out = |hold| matches!(hold, Hold::Until(until) if until <= now);
        self.of(holder?).find(|&(_, hold)| has_run_out(hold)).map(|(spot, _)| spot)
    }
}

/// The hold with this serial and offset, unless it has ended.
fn current(by_offset: &BTreeMap<u64, Held>, (serial, offset): (u64, u64)) -> Option<(Spot, Hold)> {
    let held = by_offset.get(&offset).filter(|held| held.serial == serial)?;
    Some((Spot { priority: held.priority, offset }, held.hold))
}
