//! Moves held messages into their mailbox in the order of their numbers, leaving out those that are skipped.
//!
//! The lanes to one mailbox take turns, and each turn deals with one run of messages from one parcel.

use waypost_mcl::{Failure, Refusal};

use super::lane::{Arrived, Lane};
use super::{Inbox, parts};
use crate::mailboxes::{Mailboxes, announce_full};
use crate::mesh::Mesh;
use crate::model::{Entry, LaneName, Result, Source};
use crate::state::{Admission, retained};
use crate::txn::Txn;

impl Inbox {
    /// Moves a lane on by one run. If its mailbox is full, this returns `false` and the lane keeps its turn.
    pub(super) fn take_turn(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        mailboxes: &mut Mailboxes,
        name: &LaneName,
    ) -> Result<bool> {
        let mut lane = Lane::require(&tx.store, name)?;
        let old_next = lane.next;
        let (mut moved, mut has_space) = (false, true);
        if lane.awaits_predecessor(&tx.store)? {
            // A lane that holds no parcels need not be woken. Its next parcel or probe schedules it.
            if let (Some(open), Some(before)) = (self.open.get_mut(name), lane.follows) {
                let awaited = (LaneName { lane: before.lane, origin: name.origin.clone() }, before.end);
                self.followers.entry(open.follows.insert(awaited).clone()).or_default().insert(name.clone());
            }
        } else {
            lane.pass_abandoned(tx, mesh);
            if let Some(lowest) = lane.lowest_held().filter(|&lowest| lowest <= lane.next)
                && parts::is_ready(tx, &mut lane, lowest)?
            {
                moved = enter_run(tx, mesh, mailboxes, &mut lane, lowest)?;
                has_space = moved;
            }
        }
        let schedule = self.schedules.entry(lane.mailbox.clone()).or_default();
        if has_space {
            schedule.leave(name);
        }
        if moved && (lane.next < lane.abandoned_below() || !lane.held.is_empty()) {
            schedule.join(name.clone(), lane.priority, tx.now);
        }
        if moved || lane.next != old_next {
            self.save(tx, &lane);
            let reached = (name.clone(), 0)..=(name.clone(), lane.next);
            let woken = self.followers.extract_if(reached, |_, _| true);
            for follower in woken.flat_map(|(_, followers)| followers).collect::<Vec<_>>() {
                self.schedule(tx, &Lane::require(&tx.store, &follower)?);
            }
        }
        Ok(has_space)
    }

    /// Skips the rest of a held parcel that has expired. Its lane gets a turn at once, since skipping needs no space.
    pub(crate) fn expire(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        mailboxes: &mut Mailboxes,
        name: &LaneName,
        first: u64,
    ) -> Result<()> {
        let mut lane = Lane::require(&tx.store, name)?;
        lane.mark_skipped(&lane.arrived(&tx.store, first)?.remaining(), &Failure::Expired);
        self.update(tx, &lane);
        self.take_turn(tx, mesh, mailboxes, name).map(drop)
    }
}

/// Enters or skips the run of held messages that starts at `number`. Returns `false` if the mailbox is full.
fn enter_run(
    tx: &mut Txn,
    mesh: &Mesh,
    mailboxes: &mut Mailboxes,
    lane: &mut Lane,
    number: u64,
) -> Result<bool> {
    let mut arrived = lane.arrived(&tx.store, number)?;
    let rest = number..arrived.end();
    if arrived.life.is_over(tx.now) {
        lane.mark_skipped(&rest, &Failure::Expired);
    }
    let unskipped = lane.skipped.gaps(&rest).next().unwrap_or(rest.end..rest.end);
    let count = match arrived.body {
        _ if unskipped.start != number => (unskipped.start - number) as usize,
        None => (rest.end - number) as usize,
        Some(body) => {
            let messages = tx.store.messages_of(body)?;
            let messages = &messages[arrived.entered as usize..];
            let messages = &messages[..messages.len().min((unskipped.end - number) as usize)];
            // A run is all messages, or all placeholders and withdrawals. It is also all allowed or all forbidden.
            let alike = messages.iter().take_while(|message| message.blank == messages[0].blank).count();
            let allowed =
                Admission::of(tx, mesh, &lane.mailbox, &lane.name.origin)?.leading(&messages[..alike]);
            let (Ok(alike) | Err(alike)) = allowed;
            mailboxes.make_space(tx, &lane.mailbox, arrived.priority, messages[0].topic.is_some())?;
            let sizes = messages[..alike].iter().map(|message| message.content.full_size());
            match mailboxes.space_for(tx, &lane.mailbox, arrived.priority, sizes) {
                _ if messages[0].blank => {
                    for message in &messages[..alike] {
                        retained::withdraw(tx, mesh, &lane.mailbox, &lane.name.origin, message)?;
                    }
                    alike
                }
                _ if allowed.is_err() => {
                    tx.audit_not_allowed(&lane.mailbox, &lane.name.origin, alike);
                    lane.mark_skipped(&(number..number + alike as u64), &Failure::NotAllowed);
                    alike
                }
                Err(Refusal::Full(full)) => {
                    announce_full(tx, &full);
                    return Ok(false);
                }
                Ok(count) if !mailboxes.queues.is_kept_for_clients(&tx.settings, &lane.mailbox) => {
                    let Arrived { priority, life, entered: start, hops, late, .. } = arrived;
                    let (origin, epoch) = (lane.name.origin.clone(), lane.name.lane.epoch);
                    let source = Source { origin, epoch, hops, late };
                    let entry = Entry { source, priority, life, body, start, messages: &messages[..count] };
                    if retained::should_enter(tx, &mesh.directory, &lane.mailbox, &entry)? {
                        tx.store.share_body(body)?;
                        mailboxes.enter(tx, &lane.mailbox, entry)?;
                    }
                    count
                }
                _ => {
                    lane.mark_skipped(&unskipped, &Failure::NoSuchQueue);
                    messages.len()
                }
            }
        }
    };
    // The numbers of a large message's parts are dealt with together with the message.
    let count = if arrived.large.is_some() { arrived.count as usize } else { count };
    arrived.entered += count as u32;
    lane.held.remove(number..number + count as u64);
    lane.next = lane.next.max(number + count as u64);
    if arrived.entered < arrived.count {
        tx.store.put(lane.arrived_key(&arrived), &arrived);
        return Ok(true);
    }
    lane.release(tx, &arrived).map(|()| true)
}
