//! Handing messages to consumers, and what they decide about them.

use std::time::Duration;

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Content, Failure, Lease, Message, Place, Priority};
use waypost_routing::Time;

use super::log::{Hold, Queue};
use super::run::{Aside, Progress, Spot, State};
use super::scan::News;
use super::turn::Turn;
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::io::ClientId;
use crate::core::scheduler::LEVELS;
use crate::core::settings::MAX_ATTEMPTS;
use crate::core::store::Result;

/// The pauses before the third and later attempts. The second comes at once.
const RETRYING: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(60) };

/// The offset in the lease of a best-effort message, which is forgotten as it is delivered.
pub(crate) const FLEETING: u64 = u64::MAX;

/// The next message of a priority, and when it was born.
pub(super) type Head = Option<(Spot, Time)>;

impl Queue {
    /// Leases the next messages, whatever they hold.
    pub(super) fn lease(&mut self, cx: &mut Context, turn: &mut Turn) -> Result<()> {
        let mut heads = self.heads(cx)?;
        while !turn.is_over()
            && self.holds.len() < cx.settings.limits.leases
            && let Some(level) =
                self.scheduler.pick(cx.now, cx.settings.aging, heads.map(|head| Some(head?.1)))
            && let Some((spot, _)) = heads[level.level()]
        {
            if let Some((lease, message)) = self.take(cx, spot, turn.hold)? {
                turn.give(lease, message);
                if heads.iter().flatten().count() == 1 {
                    self.lease_on(cx, spot, turn)?;
                }
                heads[level.level()] = self.head(cx, level)?;
            } else {
                // It has ended, which may have released another at any priority.
                heads = self.heads(cx)?;
            }
        }
        Ok(())
    }

    /// Leases the untouched messages that follow `last` in its run, if no other message could come before them.
    fn lease_on(&mut self, cx: &mut Context, last: Spot, turn: &mut Turn) -> Result<()> {
        let (place, level) = (self.place(last), &mut self.levels[last.priority.level()]);
        let is_plain = level.returned.is_empty() && level.released.is_none() && level.fleeting.is_empty();
        if !is_plain || level.cursor != last.offset || !matches!(turn.hold, Hold::Client(_)) {
            return Ok(());
        }
        let run = self.runs.require(&cx.store, last)?;
        for offset in last.offset + 1..run.offsets().end {
            if turn.is_over()
                || self.holds.len() >= cx.settings.limits.leases
                || run.progress(offset) != Progress::default()
            {
                break;
            }
            *run.change(offset) = Progress { state: State::Leased, attempts: 1, ..Progress::default() };
            self.holds.insert(offset, (last.priority, turn.hold));
            turn.give(
                Lease::new(Place { offset, ..place.clone() }, run.entered, 1),
                run.message(cx, offset)?,
            );
            level.cursor = offset;
        }
        Ok(())
    }

    /// Leases a message, or ends it if it may not be tried again.
    pub(super) fn take(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        hold: Hold,
    ) -> Result<Option<(Lease, Message)>> {
        self.unread_since = cx.running_time();
        if spot.offset == FLEETING {
            let fleeting = self.pop_fleeting(cx, spot.priority).filter(|(_, life)| !life.is_over(cx.now));
            return Ok(fleeting.map(|(message, _)| (Lease::new(self.place(spot), cx.epoch, 1), message)));
        }
        if let Some(failure) = self.hopeless(cx, spot)? {
            return self.finish(cx, spot, Err(failure)).map(|()| None);
        }
        self.set_hold(cx, spot, Some(hold));
        let place = self.place(spot);
        let run = self.runs.require(&cx.store, spot)?;
        let progress = run.change(spot.offset);
        progress.state = State::Leased;
        progress.attempts += 1;
        let attempt = progress.attempts;
        Ok(Some((Lease::new(place, run.entered, attempt), run.message(cx, spot.offset)?)))
    }

    /// Why no consumer may start on a message, if none may.
    fn hopeless(&mut self, cx: &Context, spot: Spot) -> Result<Option<Failure>> {
        let run = self.runs.require(&cx.store, spot)?;
        let attempts = run.progress(spot.offset).attempts;
        Ok(if attempts >= self.settings.max_attempts.unwrap_or(MAX_ATTEMPTS) {
            Some(Failure::Exhausted(attempts))
        } else {
            run.life.is_over(cx.now).then_some(Failure::Expired)
        })
    }

    fn heads(&mut self, cx: &Context) -> Result<[Head; LEVELS]> {
        let mut heads = [None; LEVELS];
        for priority in Priority::ALL {
            heads[priority.level()] = self.head(cx, priority)?;
        }
        Ok(heads)
    }

    /// Of the stored messages that are ready at a priority, the first to have entered; or a best-effort one,
    /// if that is older.
    fn head(&mut self, cx: &Context, priority: Priority) -> Result<Head> {
        let stored = [self.next_in_runs(cx, priority)?, self.next_released(cx, priority)?];
        let stored = match stored.into_iter().flatten().min_by_key(|spot| spot.offset) {
            Some(spot) => Some((spot, self.runs.require(&cx.store, spot)?.life.born)),
            None => None,
        };
        let fleeting = self.levels[priority.level()].fleeting.values().next();
        let fleeting = fleeting.map(|(_, life)| (Spot { priority, offset: FLEETING }, life.born));
        Ok(stored.into_iter().chain(fleeting).min_by_key(|&(_, born)| born))
    }

    fn next_in_runs(&mut self, cx: &Context, priority: Priority) -> Result<Option<Spot>> {
        let level = &mut self.levels[priority.level()];
        if let Some(&offset) = level.returned.first() {
            return Ok(Some(Spot { priority, offset }));
        }
        while level.cursor < level.end {
            let Some(run) = self.runs.at_or_above(&cx.store, Spot { priority, offset: level.cursor })? else {
                level.cursor = level.end;
                break;
            };
            let offsets = run.offsets();
            let ready = (level.cursor.max(offsets.start)..offsets.end).find(|offset| {
                let progress = run.progress(*offset);
                progress.state != State::Done
                    && progress.aside == Aside::No
                    && !self.holds.contains_key(offset)
            });
            level.cursor = ready.unwrap_or(offsets.end);
            if let Some(offset) = ready {
                return Ok(Some(Spot { priority, offset }));
            }
            // A backlog that all stands aside must not end up in memory.
            if !run.changed {
                self.runs.open.remove(&(priority, offsets.end));
            }
        }
        Ok(None)
    }

    fn next_released(&mut self, cx: &Context, priority: Priority) -> Result<Option<Spot>> {
        while let Some(cursor) = self.levels[priority.level()].released {
            let prefix = self.released_key(priority);
            let next = cx.store.first::<Spot>(&prefix, prefix.clone().number(cursor))?.map(|(_, spot)| spot);
            let held = next.is_some_and(|spot| self.holds.contains_key(&spot.offset));
            self.levels[priority.level()].released = next.map(|spot| spot.offset + u64::from(held));
            if !held {
                return Ok(next);
            }
        }
        Ok(None)
    }

    /// Whether the message that [`drop_oldest`](Self::drop_oldest) would drop is a publication, or best effort.
    pub(super) fn is_oldest_a_publication(&mut self, cx: &mut Context) -> Result<bool> {
        match self.heads(cx)?.into_iter().flatten().min_by_key(|(spot, _)| spot.offset) {
            Some((spot, _)) if spot.offset != FLEETING => {
                self.runs.require(&cx.store, spot)?.read(cx, spot.offset, |letter| letter.topic.is_some())
            }
            oldest => Ok(oldest.is_some()),
        }
    }

    /// Drops the ready message that entered first. Returns whether there was one.
    pub(super) fn drop_oldest(&mut self, cx: &mut Context) -> Result<bool> {
        match self.heads(cx)?.into_iter().flatten().min_by_key(|(spot, _)| spot.offset) {
            Some((spot, _)) if spot.offset == FLEETING => drop(self.pop_fleeting(cx, spot.priority)),
            Some((spot, _)) => self.finish(cx, spot, Err(Failure::Dropped))?,
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Makes a message that was held ready again, in its old place, unless it is not to be tried again.
    pub(super) fn give_back(&mut self, cx: &mut Context, spot: Spot, pause: Option<Duration>) -> Result<()> {
        if let Some(failure) = self.hopeless(cx, spot)? {
            return self.finish(cx, spot, Err(failure));
        }
        self.runs.require(&cx.store, spot)?.change(spot.offset).state = State::Ready;
        self.set_hold(cx, spot, pause.map(|pause| Hold::Until(cx.now + pause)));
        if pause.is_none() { self.offer_again(cx, spot) } else { Ok(()) }
    }

    fn offer_again(&mut self, cx: &Context, spot: Spot) -> Result<()> {
        let level = &mut self.levels[spot.priority.level()];
        let aside = self.runs.require(&cx.store, spot)?.progress(spot.offset).aside;
        let priority = if let Aside::Released(priority) = aside { priority } else { spot.priority };
        self.news.extend([News::Shown(spot), News::Offered(spot, priority)]);
        match aside {
            Aside::Released(priority) => self.rewind_released(priority, spot.offset),
            _ if spot.offset < level.cursor => drop(level.returned.insert(spot.offset)),
            _ => {}
        }
        Ok(())
    }

    /// Offers again what a connection held. Its client may yet come back and reclaim it.
    pub(super) fn client_gone(&mut self, cx: &Context, client: ClientId) -> Result<()> {
        let held: Vec<_> = self.holds.extract_if(.., |_, (_, hold)| *hold == Hold::Client(client)).collect();
        held.into_iter()
            .try_for_each(|(offset, (priority, _))| self.offer_again(cx, Spot { priority, offset }))
    }

    /// The message of a lease that is the last one given for it, and has not ended.
    pub(super) fn leased(&mut self, cx: &Context, lease: &Lease) -> Result<Option<Spot>> {
        let spot = Spot { priority: lease.place().priority, offset: lease.place().offset };
        let Some(run) = self.runs.find(&cx.store, spot)? else { return Ok(None) };
        let progress = run.progress(spot.offset);
        let timed_out =
            matches!(self.holds.get(&spot.offset), Some(&(_, Hold::Until(until))) if until <= cx.now);
        let is_last = run.entered == lease.entered() && progress.attempts == lease.attempt();
        Ok((is_last && progress.state == State::Leased && !timed_out).then_some(spot))
    }

    pub(super) fn settle(&mut self, cx: &mut Context, spot: Spot, verdict: Verdict) -> Result<()> {
        let progress = self.runs.require(&cx.store, spot)?.change(spot.offset);
        cx.vitals.counters.acknowledged += u64::from(matches!(verdict, Verdict::Ack | Verdict::Reply(_)));
        match verdict {
            Verdict::Ack => self.finish(cx, spot, Ok(Content::default())),
            Verdict::Reply(content) => self.finish(cx, spot, Ok(content)),
            Verdict::Reject(reason) => self.finish(cx, spot, Err(Failure::Rejected(reason))),
            Verdict::Extend(time) => {
                self.set_hold(cx, spot, Some(Hold::Until(cx.now + time)));
                Ok(())
            }
            Verdict::Nack => {
                let pause = progress.attempts.checked_sub(2).map(|repeats| RETRYING.after(repeats));
                self.give_back(cx, spot, pause)
            }
            Verdict::Retry => self.give_back(cx, spot, None),
            Verdict::Release => {
                progress.attempts -= 1;
                self.give_back(cx, spot, None)
            }
        }
    }
}
