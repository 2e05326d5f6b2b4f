//! The destination's side of delivery: dropping duplicates, holding back what is early, and saying so.

mod lane;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::warn;
use waypost_routing::Time;

use super::context::Context;
use super::deadlines::{Backoff, Deadlines};
use super::mailboxes::{Entry, Mailboxes};
use super::parcel::{
    Echo, Journey, Kind, Label, Letter, Mailbox, Messages, Parcel, Probe, RECEIPT_RANGES, Receipt, Source,
    Standing,
};
use super::relay::Relay;
use super::room;
use super::store::{Result, Table, damaged};
use super::turns::Turns;
use lane::{Arrived, Lane, LaneName};

/// The pauses between the receipts of a lane that is stuck. An origin that was wiped sends no probes, so
/// only a receipt can draw the answer that ends the wait.
const REMINDING: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(900) };

/// A lane that holds parcels.
#[derive(Default)]
struct Open {
    messages: u64,
    reminders: u32,
}

#[derive(Default)]
pub(crate) struct Inbox {
    open: BTreeMap<LaneName, Open>,
    /// For each mailbox, the lanes that may have something to enter.
    lines: BTreeMap<Mailbox, Turns<LaneName>>,
    /// The mailboxes whose lines may move.
    stirred: BTreeSet<Mailbox>,
    /// For each mailbox, the lanes that wait for a lane of an earlier epoch.
    followers: BTreeMap<Mailbox, BTreeMap<LaneName, waypost_mcl::Priority>>,
    /// The lanes whose origins are owed a receipt.
    owed: BTreeSet<LaneName>,
    receipts: u64,
    reminders: Deadlines<LaneName>,
}

impl Inbox {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut inbox = Self::default();
        for name in cx.store.all::<LaneName>(Table::OpenInboxes)? {
            let lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
            cx.room.charge(&cx.local(lane.mailbox.clone()), lane.cost);
            inbox.open.insert(name.clone(), Open { messages: lane.messages_held(), reminders: 0 });
            inbox.reminders.set(name, cx.now + REMINDING.first);
            inbox.line_up(&lane);
        }
        Ok(inbox)
    }

    /// The messages that have arrived and not entered their mailbox.
    pub(crate) fn arriving(&self) -> u64 {
        self.open.values().map(|open| open.messages).sum()
    }

    /// Whether there is room for a parcel. A duplicate needs none, and the lowest number of a lane may use
    /// the reserve: what fills the room may be waiting for it.
    pub(crate) fn admits(
        &self,
        cx: &Context,
        mailboxes: &Mailboxes,
        label: &Label,
        run: &Messages,
    ) -> Result<bool> {
        let lane = Lane::load(&cx.store, label, run.standing)?;
        let flow = cx.local(lane.mailbox.clone());
        Ok(lane.is_duplicate(&run.numbers())
            || (cx.room.has_reserve() && lane.lowest_held().is_none_or(|lowest| run.first < lowest))
            || (cx.admits(&flow, lane.priority)
                && mailboxes.would_take(cx, &lane.mailbox, lane.messages_held(), lane.cost)))
    }

    pub(crate) fn arrive(&mut self, cx: &mut Context, parcel: &Parcel, run: &Messages) -> Result<()> {
        let mut lane = Lane::load(&cx.store, &parcel.label, run.standing)?;
        if !lane.is_duplicate(&run.numbers()) {
            // Relays do not read bodies, so the neighbour is not to blame for a bad one.
            let sound = |letters: &Vec<Letter>| {
                letters.len() == run.count as usize
                    && letters.iter().all(|letter| letter.content.check().is_ok())
            };
            let Some(letters) = Letter::read_all(&parcel.body).filter(sound) else {
                warn!(origin = %parcel.label.from, "dropping a parcel that its origin filled with no valid messages");
                return Ok(());
            };
            let arrived = Arrived {
                first: run.first,
                count: run.count,
                entered: 0,
                body: cx.bodies.add(&mut cx.store, &parcel.body),
                cost: room::cost(parcel.body.len()),
                hops: parcel.journey.hops,
                late: run.first < lane.next,
            };
            cx.bodies.remember(arrived.body, parcel.body.len(), letters);
            cx.room.charge(&cx.local(lane.mailbox.clone()), arrived.cost);
            cx.store.put(lane.arrived_key(run.numbers().end), &arrived);
            lane.cost += arrived.cost;
            lane.held.insert(run.numbers());
            lane.passed.remove(run.numbers());
        }
        self.line_up(&lane);
        self.changed(cx, &lane);
        Ok(())
    }

    pub(crate) fn probed(&mut self, cx: &mut Context, parcel: &Parcel, probe: &Probe) -> Result<()> {
        let Standing { floor, follows } = probe.standing;
        let standing = Standing { floor: if probe.forgotten { 0 } else { floor }, follows };
        let mut lane = Lane::load(&cx.store, &parcel.label, standing)?;
        if probe.forgotten {
            lane.forgotten = lane.forgotten.max(floor);
        } else {
            let horizon = parcel.journey.overtook.map_or(probe.end, |overtook| overtook.min(probe.end));
            lane.echo = Some(Echo { number: probe.number, horizon });
        }
        self.line_up(&lane);
        self.changed(cx, &lane);
        Ok(())
    }

    fn line_up(&mut self, lane: &Lane) {
        self.lines.entry(lane.mailbox.clone()).or_default().join(lane.name.clone(), lane.priority);
        self.stirred.insert(lane.mailbox.clone());
    }

    /// Stores a lane, and owes its origin a receipt in the same commit.
    fn changed(&mut self, cx: &mut Context, lane: &Lane) {
        let name = &lane.name;
        lane.save(&mut cx.store);
        if !lane.held.is_empty() {
            if !self.open.contains_key(name) {
                cx.store.put(name.key(Table::OpenInboxes), name);
            }
            self.open.entry(name.clone()).or_default().messages = lane.messages_held();
        } else if self.open.remove(name).is_some() {
            cx.store.delete(name.key(Table::OpenInboxes));
            self.reminders.clear(name);
        }
        self.owed.insert(name.clone());
        cx.hurry();
    }

    /// Room has been freed, which any mailbox may have been waiting for. Returns how many were.
    pub(crate) fn stir(&mut self) -> usize {
        self.stirred.extend(self.lines.keys().cloned());
        self.lines.len()
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.reminders.next()
    }

    /// Enters what is next in order and has room.
    pub(crate) fn advance(&mut self, cx: &mut Context, mailboxes: &mut Mailboxes) -> Result<()> {
        while let Some(name) = self.reminders.pop_due(cx.now) {
            if cx.store.require::<Lane>(&name.key(Table::Inboxes))?.stuck(&cx.store)?.is_some() {
                self.open.entry(name.clone()).or_default().reminders += 1;
                self.owed.insert(name);
                cx.hurry();
            }
        }
        while !cx.is_congested()
            && let Some(mailbox) = self.stirred.first().cloned()
        {
            let Some(name) = self.lines.get(&mailbox).and_then(Turns::peek).cloned() else {
                self.lines.remove(&mailbox);
                self.stirred.remove(&mailbox);
                continue;
            };
            if !self.take_turn(cx, mailboxes, &name)? {
                self.stirred.remove(&mailbox);
            }
        }
        Ok(())
    }

    /// Enters one parcel of the lane at the head of a line, or as much of it as fits. Returns `false`, and
    /// leaves the lane there, if none of it does.
    fn take_turn(&mut self, cx: &mut Context, mailboxes: &mut Mailboxes, name: &LaneName) -> Result<bool> {
        let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
        let was = lane.next;
        let mut entered = false;
        let mut has_room = true;
        if lane.awaits_predecessor(&cx.store)? {
            self.followers.entry(lane.mailbox.clone()).or_default().insert(name.clone(), lane.priority);
        } else {
            lane.skip();
            if let Some(lowest) = lane.lowest_held().filter(|&lowest| lowest <= lane.next) {
                entered = enter(cx, mailboxes, &mut lane, lowest)?;
                has_room = entered;
            }
        }
        let line = self.lines.get_mut(&lane.mailbox).expect("the lane is at its head");
        if has_room {
            line.leave(name);
        }
        if entered {
            line.join(name.clone(), lane.priority);
        }
        if entered || lane.next != was {
            for (follower, priority) in self.followers.remove(&lane.mailbox).unwrap_or_default() {
                line.join(follower, priority);
            }
            self.changed(cx, &lane);
        }
        Ok(has_room)
    }

    /// Makes the receipts that are owed, so that they share the commit that is about to start.
    pub(crate) fn send_receipts(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while let Some(name) = self.owed.pop_first() {
            let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
            let stuck = lane.stuck(&cx.store)?;
            if let Some(open) =
                self.open.get(&name).filter(|_| stuck.is_some() && !self.reminders.contains(&name))
            {
                self.reminders.set(name.clone(), cx.now + REMINDING.after(open.reminders));
            }
            let (next, held) = lane.possessed();
            let mut held = held.into_iter();
            let listed = held.by_ref().take(RECEIPT_RANGES).collect();
            let unlisted = held.next().map_or(u64::MAX, |range| range.start);
            self.receipts += 1;
            let receipt = Receipt {
                epoch: cx.epoch,
                serial: self.receipts,
                next,
                held: listed,
                stuck,
                echo: lane.echo.map(|echo| Echo { horizon: echo.horizon.min(unlisted), ..echo }),
            };
            let (from, kind) = (cx.site.clone(), Kind::Receipt(receipt));
            let label = Label {
                from,
                to: name.origin,
                lane: name.lane,
                mailbox: lane.mailbox,
                priority: lane.priority,
                kind,
            };
            relay.send_control(cx, &label, Journey::default())?;
        }
        Ok(())
    }
}

/// Enters the parcel that holds `number`, as far as there is room. Returns whether there was any.
fn enter(cx: &mut Context, mailboxes: &mut Mailboxes, lane: &mut Lane, number: u64) -> Result<bool> {
    let from = lane.arrived_key(number + 1);
    let found = cx.store.first::<Arrived>(&lane.name.key(Table::Arrived), from.clone())?;
    let (key, mut arrived) = found.ok_or_else(|| damaged(&from, "is missing"))?;
    let letters = cx.bodies.letters(&cx.store, arrived.body)?;
    let waiting = &letters[arrived.entered as usize..];
    let sizes = waiting.iter().map(|letter| letter.content.size());
    let Ok(count) = mailboxes.room_for(cx, &lane.mailbox, lane.priority, sizes) else { return Ok(false) };

    let (origin, epoch) = (lane.name.origin.clone(), lane.name.lane.epoch);
    let source = Source { origin, epoch, hops: arrived.hops, late: arrived.late };
    let start = arrived.entered;
    arrived.entered += count as u32;
    // With its last message the parcel's share of the body passes to the mailbox.
    if arrived.entered < arrived.count {
        cx.bodies.share(&mut cx.store, arrived.body)?;
        cx.store.put(key, &arrived);
    } else {
        cx.store.delete(key);
        cx.room.refund(&cx.local(lane.mailbox.clone()), arrived.cost);
        lane.cost -= arrived.cost;
    }
    let entry =
        Entry { source, priority: lane.priority, body: arrived.body, start, letters: &waiting[..count] };
    mailboxes.enter(cx, &lane.mailbox, entry)?;
    let end = arrived.first + u64::from(arrived.entered);
    lane.held.remove(number..end);
    lane.next = lane.next.max(end);
    Ok(true)
}
