//! The destination's side of delivery: dropping duplicates, holding back what is early, and saying so.

mod admitting;
mod entering;
mod gaps;
mod lane;
mod parts;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{debug, warn};
use waypost_mcl::{Failure, Incoming};
use waypost_routing::{Constraints, SiteName, Time};

use super::context::Context;
use super::deadlines::{Backoff, Deadlines};
use super::inquiry::Found;
use super::mailboxes::Mailboxes;
use super::parcel::{
    Echo, Journey, Kind, Label, Mailbox, Messages, Parcel, Probe, RECEIPT_RANGES, Recall, Receipt, Remarks,
    Standing,
};
use super::relay::Relay;
use super::scheduler::Turns;
use super::shares::Held;
use super::store::{Result, Table};
use super::{rollback, room};
use lane::{Arrived, Lane};
pub(crate) use lane::{LaneName, salvage};

/// The pauses between the receipts of a lane that is stuck. An origin that was wiped sends no probes, so
/// only a receipt can draw the answer that ends the wait.
const REMINDING: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(900) };

/// The least time between two receipts of a lane, unless somebody waits for one. Each costs a signature, and a
/// check at every hop.
const PACE: Duration = Duration::from_millis(50);

/// A lane that holds parcels.
#[derive(Default)]
struct Open {
    messages: u64,
    incoming: Option<Incoming>,
    reminders: u32,
    /// Its place among the followers, if it has had one.
    follows: Option<(LaneName, u64)>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    open: BTreeMap<LaneName, Open>,
    /// For each mailbox, the lanes that may have something to enter.
    lines: BTreeMap<Mailbox, Turns<LaneName>>,
    /// The mailboxes whose lines may move.
    stirred: BTreeSet<Mailbox>,
    /// The lanes that have changed and hold nothing. They need no room, and so stand in no line.
    empty: BTreeSet<LaneName>,
    /// The lanes whose parcels wait for a lane of an earlier epoch, by that and the number that it must reach.
    followers: BTreeMap<(LaneName, u64), BTreeSet<LaneName>>,
    /// The lanes whose origins are owed a receipt, and when each last changed.
    owed: BTreeMap<LaneName, Time>,
    /// The lanes that have just had one.
    paced: Deadlines<LaneName>,
    receipts: u64,
    reminders: Deadlines<LaneName>,
}

impl Inbox {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut inbox = Self::default();
        for name in cx.store.all::<LaneName>(Table::OpenInboxes)? {
            let lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
            cx.charge(&cx.local(lane.mailbox.clone()), lane.cost);
            inbox.open.insert(
                name.clone(),
                Open { messages: lane.messages_held(), incoming: lane.incoming(), ..Open::default() },
            );
            cx.room.shares.add(&name.origin, Held::Lanes, 1);
            inbox.reminders.set(name, cx.now + REMINDING.first);
            inbox.line_up(cx, &lane);
        }
        Ok(inbox)
    }

    /// The messages that have arrived and not entered their mailbox.
    pub(crate) fn arriving(&self) -> u64 {
        self.open.values().map(|open| open.messages).sum()
    }

    pub(crate) fn incoming(&self) -> Vec<Incoming> {
        self.open.values().filter_map(|open| open.incoming.clone()).collect()
    }

    pub(crate) fn arrive(
        &mut self,
        cx: &mut Context,
        mailboxes: &Mailboxes,
        parcel: &Parcel,
        run: &Messages,
    ) -> Result<()> {
        let mut lane = Lane::load(&cx.store, &parcel.label, run.standing)?;
        if run.awaited {
            self.paced.clear(&lane.name);
        }
        if let Some(span) = run.span {
            parts::arrive(cx, mailboxes, &mut lane, parcel, run, span)?;
        } else if !lane.is_duplicate(&run.numbers()) || lane.entered_of(&run.numbers()).is_some() {
            let mut arrived = Arrived::new(cx, &lane, parcel, run.numbers(), room::cost(parcel.body.len()));
            if let Some(entered) = lane.entered_of(&run.numbers()) {
                (arrived.entered, arrived.late) = (entered, false);
            }
            if parcel.journey.tombstone {
                let rest = run.first + u64::from(arrived.entered)..arrived.end();
                lane.make_void(&rest, &cause_of_tombstone(cx, parcel, run));
            } else if let Some(letters) = cx.bodies.open(&parcel.body, run) {
                let body = parcel.store_body(cx)?;
                cx.bodies.remember(body, letters);
                arrived.body = Some(body);
            } else {
                // Relays do not read bodies, so the neighbour is not to blame for a bad one.
                if cx.may_warn() {
                    warn!(origin = %parcel.label.from, "dropping a parcel that its origin filled with no valid messages");
                }
                return Ok(());
            }
            lane.hold(cx, &arrived);
        } else {
            debug!(origin = %parcel.label.from, "dropping a duplicate");
        }
        self.line_up(cx, &lane);
        self.changed(cx, &lane);
        Ok(())
    }

    pub(crate) fn probed(&mut self, cx: &mut Context, parcel: &Parcel, probe: &Probe) -> Result<()> {
        // The origin lacks a receipt. A leaf that has had a stick from it may know only that way back.
        let origin = &parcel.label.from;
        if cx.router.path(cx.now, origin, &Constraints::default()).is_some_and(|path| !path.up) {
            cx.router.refresh(Some(origin));
        }
        let Standing { floor, follows } = probe.standing;
        let standing = Standing { floor: if probe.forgotten { 0 } else { floor }, follows };
        let mut lane = Lane::load(&cx.store, &parcel.label, standing)?;
        if probe.forgotten {
            lane.is_redirected |= probe.abandoned;
            lane.forgotten = parts::abandon(cx, &mut lane, floor)?.max(lane.forgotten);
        } else {
            let horizon = parcel.journey.overtook.map_or(probe.end, |overtook| overtook.min(probe.end));
            lane.echo = Some(Echo { number: probe.number, horizon });
            parts::abandon(cx, &mut lane, floor)?;
        }
        self.line_up(cx, &lane);
        self.changed(cx, &lane);
        Ok(())
    }

    pub(crate) fn recalled(&mut self, cx: &mut Context, parcel: &Parcel, recall: &Recall) -> Result<()> {
        let label = &parcel.label;
        let mut lane = Lane::load(&cx.store, label, recall.standing)?;
        // Relays have let go of such a parcel, so the recall stands in for it, as a tombstone would.
        match recall.whole.clone() {
            Some(numbers) if lane.can_stand_in(cx, &numbers) => {
                lane.make_void(&numbers, &Failure::Cancelled);
                let arrived = Arrived::new(cx, &lane, parcel, numbers, room::cost(0));
                lane.hold(cx, &Arrived { priority: lane.priority, ..arrived });
            }
            Some(numbers) if !lane.is_duplicate(&numbers) => {
                debug!("a recall has no room to stand in for its parcel; the origin will send that again");
            }
            _ => {}
        }
        if !lane.has_entered(recall.number) {
            debug!(origin = %label.from, "a recall has overtaken its message");
            lane.make_void(&(recall.number..recall.number + 1), &Failure::Cancelled);
        }
        self.line_up(cx, &lane);
        self.changed(cx, &lane);
        Ok(())
    }

    pub(crate) fn has_had(&self, cx: &Context, label: &Label, run: &Messages) -> Result<bool> {
        let lane = cx.store.get::<Lane>(&LaneName::of(label).key(Table::Inboxes))?;
        Ok(lane.is_some_and(|lane| lane.is_duplicate(&run.numbers())))
    }

    /// An origin has been revoked, and will never fill its gaps. What has arrived from it waits no longer.
    pub(crate) fn give_up_on(&mut self, cx: &mut Context, origin: &SiteName) -> Result<()> {
        for name in self.open.keys().filter(|name| name.origin == *origin).cloned().collect::<Vec<_>>() {
            let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
            let end = lane.held.last().map_or(0, |held| held.end);
            lane.forgotten = parts::abandon(cx, &mut lane, end)?.max(lane.forgotten);
            lane.follows = None;
            self.line_up(cx, &lane);
            self.changed(cx, &lane);
        }
        Ok(())
    }

    pub(crate) fn owes_receipts(&self) -> bool {
        !self.owed.is_empty()
    }

    /// What it has of one number of a lane. A message counts as entered or void only once that is on the disk.
    pub(crate) fn find(&self, cx: &Context, name: &LaneName, number: u64) -> Result<Option<Found>> {
        let key = name.key(Table::Inboxes);
        let Some(mut lane) = cx.store.get::<Lane>(&key)? else { return Ok(None) };
        let is_decided = |lane: &Lane| lane.void.contains_key(&number) || lane.has_entered(number);
        if is_decided(&lane) && !cx.store.get_durable(&key)?.as_ref().is_some_and(is_decided) {
            return Ok(None);
        }
        Ok(match lane.void.get(&number) {
            Some(cause) => Some(Found::Void(cause.clone())),
            None if lane.held.contains(&number) => match lane.arrived(&cx.store, number)?.large {
                Some((span, _)) if lane.wanted.overlaps(&span.numbers()) => {
                    Some(Found::Arriving(span.bytes_but(lane.missing(&span.numbers()))))
                }
                _ => Some(Found::Arrived(lane.stuck(&cx.store)?)),
            },
            None => lane.has_entered(number).then_some(Found::Entered),
        })
    }

    fn line_up(&mut self, cx: &Context, lane: &Lane) {
        if lane.held.is_empty() {
            self.empty.insert(lane.name.clone());
        } else {
            self.lines.entry(lane.mailbox.clone()).or_default().join(
                lane.name.clone(),
                lane.priority,
                cx.now,
            );
        }
        self.stirred.insert(lane.mailbox.clone());
    }

    /// Stores a lane, and owes its origin a receipt.
    fn changed(&mut self, cx: &mut Context, lane: &Lane) {
        let name = &lane.name;
        lane.save(&mut cx.store);
        if !lane.held.is_empty() {
            if !self.open.contains_key(name) {
                cx.store.put(name.key(Table::OpenInboxes), name);
                cx.room.shares.add(&name.origin, Held::Lanes, 1);
            }
            let open = self.open.entry(name.clone()).or_default();
            (open.messages, open.incoming) = (lane.messages_held(), lane.incoming());
        } else if let Some(open) = self.open.remove(name) {
            if let Some(Entry::Occupied(mut followers)) = open.follows.map(|it| self.followers.entry(it))
                && followers.get_mut().remove(name)
                && followers.get().is_empty()
            {
                followers.remove();
            }
            cx.room.shares.remove(&name.origin, Held::Lanes, 1);
            cx.store.delete(name.key(Table::OpenInboxes));
            self.reminders.clear(name);
        }
        self.owed.insert(name.clone(), cx.now);
        cx.hurry();
    }

    /// Room has been freed, which any mailbox may have been waiting for. Returns how many were.
    pub(crate) fn stir(&mut self) -> usize {
        self.stirred.extend(self.lines.keys().cloned());
        self.lines.len()
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.reminders.next().into_iter().chain(self.paced.next()).min()
    }

    /// Enters what is next in order and has room.
    pub(crate) fn advance(&mut self, cx: &mut Context, mailboxes: &mut Mailboxes) -> Result<()> {
        while let Some(name) = self.paced.pop_due(cx.now) {
            if self.owed.contains_key(&name) {
                cx.hurry();
            }
        }
        while let Some(name) = self.reminders.pop_due(cx.now) {
            if cx.store.require::<Lane>(&name.key(Table::Inboxes))?.stuck(&cx.store)?.is_some() {
                self.open.entry(name.clone()).or_default().reminders += 1;
                self.owed.insert(name, cx.now);
                cx.hurry();
            }
        }
        while let Some(name) = self.empty.pop_first() {
            self.take_turn(cx, mailboxes, &name)?;
        }
        while !cx.should_pause()
            && let Some(mailbox) = self.stirred.first().cloned()
        {
            let Some(name) =
                self.lines.get_mut(&mailbox).and_then(|line| line.next(cx.now, cx.settings.aging))
            else {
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

    /// Makes the receipts that are owed, so that they share the commit that is about to start.
    pub(crate) fn send_receipts(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        let due: Vec<_> = self.owed.keys().filter(|name| !self.paced.contains(name)).cloned().collect();
        for (made, name) in due.into_iter().enumerate() {
            if made > 0 && cx.is_step_used_up() {
                // Its timer asks for another commit, in which the rest are made.
                self.paced.set(name, cx.now);
                break;
            }
            let changed = self.owed.remove(&name).expect("it was just listed");
            self.paced.set(name.clone(), cx.now + PACE);
            let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
            let stuck = lane.stuck(&cx.store)?;
            if let Some(open) =
                self.open.get(&name).filter(|_| stuck.is_some() && !self.reminders.contains(&name))
            {
                self.reminders.set(name.clone(), cx.now + REMINDING.after(open.reminders));
            }
            let (mut next, mut held) = lane.possessed();
            // The origin must not let go of a number without hearing that it is void.
            let mut void = lane
                .void
                .iter()
                .filter(|(range, _)| range.start < next)
                .map(|(range, cause)| (range.clone(), cause.clone()));
            let (void, untold) = (void.by_ref().take(RECEIPT_RANGES).collect(), void.next());
            if let Some((untold, _)) = untold {
                held.insert(untold.start..next);
                next = untold.start;
            }
            let mut held = held.into_iter();
            let listed = held.by_ref().take(RECEIPT_RANGES).collect();
            let unlisted = held.next().map_or(u64::MAX, |range| range.start);
            self.receipts += 1;
            let receipt = Receipt {
                epoch: cx.epoch,
                serial: self.receipts,
                next,
                void,
                held: listed,
                stuck,
                echo: lane.echo.map(|echo| Echo { horizon: echo.horizon.min(unlisted), ..echo }),
                remarks: Remarks {
                    rollback: rollback::last(cx),
                    lost: lane.lost.iter().cloned().collect(),
                    stranded: None,
                },
            };
            let (from, kind) = (cx.site.clone(), Kind::Receipt(receipt));
            let label = Label {
                from,
                to: name.origin,
                lane: name.lane,
                mailbox: lane.mailbox,
                priority: lane.priority,
                kind,
                given_up: 0..0,
            };
            relay.send_control(cx, &label, Journey { age: cx.now.since(changed), ..Journey::default() })?;
        }
        Ok(())
    }
}

fn cause_of_tombstone(cx: &Context, parcel: &Parcel, run: &Messages) -> Failure {
    if run.edition.is_some() && !parcel.life(cx.now).is_over(cx.now) {
        Failure::Superseded
    } else {
        Failure::Expired
    }
}
