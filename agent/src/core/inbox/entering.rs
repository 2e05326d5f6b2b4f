//! Moving what has arrived into its mailbox, in order, and leaving out what is void.

use waypost_mcl::{Failure, Refusal};

use super::lane::{Arrived, Lane, LaneName};
use super::{Inbox, parts};
use crate::core::context::Context;
use crate::core::mailboxes::{Entry, Mailboxes, announce_full};
use crate::core::parcel::Source;
use crate::core::store::{Result, Table};
use crate::core::topics::retained;

impl Inbox {
    /// Moves a lane on by one run. Returns `false`, and leaves it in line, if it waits for room.
    pub(super) fn take_turn(
        &mut self,
        cx: &mut Context,
        mailboxes: &mut Mailboxes,
        name: &LaneName,
    ) -> Result<bool> {
        let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
        let was = lane.next;
        let (mut moved, mut has_room) = (false, true);
        if lane.awaits_predecessor(&cx.store)? {
            // One that holds nothing is lined up by its next parcel or probe.
            if let (Some(open), Some(before)) = (self.open.get_mut(name), lane.follows) {
                let place = (LaneName { lane: before.lane, origin: name.origin.clone() }, before.end);
                self.followers.entry(open.follows.insert(place).clone()).or_default().insert(name.clone());
            }
        } else {
            lane.skip(cx);
            if let Some(lowest) = lane.lowest_held().filter(|&lowest| lowest <= lane.next)
                && parts::is_ready(cx, &mut lane, lowest)?
            {
                moved = step(cx, mailboxes, &mut lane, lowest)?;
                has_room = moved;
            }
        }
        let line = self.lines.entry(lane.mailbox.clone()).or_default();
        if has_room {
            line.leave(name);
        }
        if moved && (lane.next < lane.let_go() || !lane.held.is_empty()) {
            line.join(name.clone(), lane.priority, cx.now);
        }
        if moved || lane.next != was {
            self.changed(cx, &lane);
            let reached = (name.clone(), 0)..=(name.clone(), lane.next);
            let followers: Vec<_> =
                self.followers.extract_if(reached, |_, _| true).flat_map(|it| it.1).collect();
            for follower in followers {
                self.line_up(cx, &cx.store.require(&follower.key(Table::Inboxes))?);
            }
        }
        Ok(has_room)
    }

    /// A parcel that waits has expired. Its lane moves past it out of turn, since that needs no room.
    pub(crate) fn expire(
        &mut self,
        cx: &mut Context,
        mailboxes: &mut Mailboxes,
        name: &LaneName,
        first: u64,
    ) -> Result<()> {
        let mut lane: Lane = cx.store.require(&name.key(Table::Inboxes))?;
        let arrived = lane.arrived(&cx.store, first)?;
        lane.make_void(&(arrived.first + u64::from(arrived.entered)..arrived.end()), &Failure::Expired);
        self.changed(cx, &lane);
        self.line_up(cx, &lane);
        self.take_turn(cx, mailboxes, name).map(drop)
    }
}

/// Enters a run that starts at `number`, or moves past one that is not to enter. Returns whether it could.
fn step(cx: &mut Context, mailboxes: &mut Mailboxes, lane: &mut Lane, number: u64) -> Result<bool> {
    let mut arrived = lane.arrived(&cx.store, number)?;
    let rest = number..arrived.end();
    if arrived.life.is_over(cx.now) {
        lane.make_void(&rest, &Failure::Expired);
    }
    let sound = lane.void.gaps(&rest).next().unwrap_or(rest.end..rest.end);
    let count = match arrived.body.filter(|_| sound.start == number) {
        None => ((if sound.start == number { rest.end } else { sound.start }) - number) as usize,
        Some(body) => {
            let letters = cx.bodies.letters(&cx.store, body)?;
            let letters = &letters[arrived.entered as usize..];
            let letters = &letters[..letters.len().min((sound.end - number) as usize)];
            let alike = letters.iter().take_while(|letter| letter.blank == letters[0].blank).count();
            let allowed = cx.allowed(&lane.mailbox, &lane.name.origin, &letters[..alike]);
            let (Ok(alike) | Err(alike)) = allowed;
            mailboxes.make_room(cx, &lane.mailbox, arrived.priority, letters[0].topic.is_some())?;
            let sizes = letters[..alike].iter().map(|letter| letter.content.full_size());
            match mailboxes.room_for(cx, &lane.mailbox, arrived.priority, sizes) {
                _ if letters[0].blank => {
                    for letter in &letters[..alike] {
                        retained::withdraw(cx, &lane.mailbox, &lane.name.origin, letter)?;
                    }
                    alike
                }
                _ if allowed.is_err() => {
                    cx.audit_turning_away(&lane.mailbox, &lane.name.origin, alike);
                    lane.make_void(&(number..number + alike as u64), &Failure::NotAllowed);
                    alike
                }
                Err(Refusal::Full(full)) => {
                    announce_full(cx, &full);
                    return Ok(false);
                }
                Ok(count) if !mailboxes.queues.is_kept_for_clients(cx, &lane.mailbox) => {
                    let (origin, epoch) = (lane.name.origin.clone(), lane.name.lane.epoch);
                    let source = Source { origin, epoch, hops: arrived.hops, late: arrived.late };
                    let Arrived { priority, life, entered: start, .. } = arrived;
                    let entry = Entry { source, priority, life, body, start, letters: &letters[..count] };
                    if retained::is_news(cx, &lane.mailbox, &entry)? {
                        cx.bodies.share(&mut cx.store, body)?;
                        mailboxes.enter(cx, &lane.mailbox, entry)?;
                    }
                    count
                }
                _ => {
                    lane.make_void(&sound, &Failure::NoSuchQueue);
                    letters.len()
                }
            }
        }
    };
    // The parts of a large message go with its letter.
    let count = if arrived.large.is_some() { arrived.count as usize } else { count };
    arrived.entered += count as u32;
    lane.held.remove(number..number + count as u64);
    lane.next = lane.next.max(number + count as u64);
    if arrived.entered < arrived.count {
        cx.store.put(lane.arrived_key(arrived.end()), &arrived);
        return Ok(true);
    }
    lane.release(cx, &arrived).map(|()| true)
}
