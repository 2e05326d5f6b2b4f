//! Handing messages to consumers, and what they decide about them.

use std::time::Duration;

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Content, Failure, Lease, Place, Priority};
use waypost_routing::Time;

use super::holds::Hold;
use super::log::Queue;
use super::run::{Aside, Progress, Spot, State};
use super::scan::News;
use super::turn::Turn;
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::scheduler::LEVELS;
use crate::core::store::Result;

/// The pauses before the third and later attempts. The second comes at once.
const RETRYING: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(60) };

/// The rows that a look for the next message may pass even when its step is used up, so that every turn gets on.
const PASSED_AT_ONCE: usize = 16;

/// The offset in the lease of a best-effort message, which is forgotten as it is delivered.
pub(crate) const FLEETING: u64 = u64::MAX;

/// The next message of a priority, and when it was born.
pub(super) type Head = Option<(Spot, Time)>;

/// What a look for the next message has come to.
enum Next<T> {
    Found(T),
    /// The step was used up in passing over messages that are not ready. The next look goes on from there.
    Paused,
}

impl Queue {
    /// Leases the next messages, whatever they hold.
    pub(super) fn lease(&mut self, cx: &mut Context, turn: &mut Turn) -> Result<()> {
        let mut next = self.heads(cx)?;
        while !turn.is_over() && self.holds.len() < cx.settings.limits.leases {
            let Next::Found(mut heads) = next else {
                turn.cut_short();
                break;
            };
            let level = self.scheduler.pick(cx.now, cx.settings.aging, heads.map(|head| Some(head?.1)));
            let Some((level, (spot, _))) = level.and_then(|level| Some((level, heads[level.level()]?)))
            else {
                break;
            };
            if !self.take(cx, spot, turn)? {
                // It has ended, which may have released another at any priority.
                next = self.heads(cx)?;
                continue;
            }
            if heads.iter().flatten().count() == 1 {
                self.lease_on(cx, spot, turn)?;
            }
            next = match self.head(cx, level)? {
                Next::Found(head) => {
                    heads[level.level()] = head;
                    Next::Found(heads)
                }
                Next::Paused => Next::Paused,
            };
        }
        Ok(())
    }

    /// Leases the untouched messages that follow `last` in its run, if no other message could come before them.
    fn lease_on(&mut self, cx: &mut Context, last: Spot, turn: &mut Turn) -> Result<()> {
        let (place, level) = (self.place(last), &mut self.levels[last.priority.level()]);
        let is_plain = level.returned.is_empty() && level.released.is_none() && level.fleeting.is_empty();
        if !is_plain || level.cursor != last.offset || matches!(turn.hold, Hold::Until(_)) {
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
            self.holds.begin(cx.running_time(), Spot { offset, ..last }, turn.hold, Some(turn.holder));
            turn.give(
                Lease::new(Place { offset, ..place.clone() }, run.entered, 1),
                run.message(cx, offset)?,
            );
            level.cursor = offset;
        }
        Ok(())
    }

    /// Adds a message to the turn, or ends it if it may not be tried again. Returns whether it was added.
    pub(super) fn take(&mut self, cx: &mut Context, spot: Spot, turn: &mut Turn) -> Result<bool> {
        self.unread_since = cx.running_time();
        if spot.offset == FLEETING {
            let fleeting = self.pop_fleeting(cx, spot.priority).filter(|(_, life)| !life.is_over(cx.now));
            let Some((message, _)) = fleeting else {
                turn.spend(0);
                return Ok(false);
            };
            turn.give(Lease::new(self.place(spot), cx.epoch, 1), message);
            return Ok(true);
        }
        if let Some(failure) = self.hopeless(cx, spot)? {
            self.finish(cx, spot, Err(failure))?;
            if cx.should_pause() {
                turn.cut_short();
            }
            return Ok(false);
        }
        let (attempt, place) = (self.begin_attempt(cx, spot, turn)?, self.place(spot));
        let run = self.runs.require(&cx.store, spot)?;
        turn.give(Lease::new(place, run.entered, attempt), run.message(cx, spot.offset)?);
        Ok(true)
    }

    /// Why no consumer may start on a message, if none may.
    fn hopeless(&mut self, cx: &Context, spot: Spot) -> Result<Option<Failure>> {
        let max_attempts = self.max_attempts();
        let run = self.runs.require(&cx.store, spot)?;
        let failures = run.tally(spot.offset).failures;
        Ok(if failures >= max_attempts {
            Some(Failure::Exhausted(failures))
        } else {
            run.life.is_over(cx.now).then_some(Failure::Expired)
        })
    }

    fn heads(&mut self, cx: &Context) -> Result<Next<[Head; LEVELS]>> {
        let mut heads = [None; LEVELS];
        for priority in Priority::ALL {
            let Next::Found(head) = self.head(cx, priority)? else { return Ok(Next::Paused) };
            heads[priority.level()] = head;
        }
        Ok(Next::Found(heads))
    }

    /// Of the stored messages that are ready at a priority, the first to have entered; or a best-effort one,
    /// if that is older.
    fn head(&mut self, cx: &Context, priority: Priority) -> Result<Next<Head>> {
        let (Next::Found(in_runs), Next::Found(released)) =
            (self.next_in_runs(cx, priority)?, self.next_released(cx, priority)?)
        else {
            return Ok(Next::Paused);
        };
        let stored = match in_runs.into_iter().chain(released).min_by_key(|spot| spot.offset) {
            Some(spot) => Some((spot, self.runs.require(&cx.store, spot)?.life.born)),
            None => None,
        };
        let fleeting = self.levels[priority.level()].fleeting.values().next();
        let fleeting = fleeting.map(|(_, life)| (Spot { priority, offset: FLEETING }, life.born));
        Ok(Next::Found(stored.into_iter().chain(fleeting).min_by_key(|&(_, born)| born)))
    }

    fn next_in_runs(&mut self, cx: &Context, priority: Priority) -> Result<Next<Option<Spot>>> {
        let level = &mut self.levels[priority.level()];
        if let Some(&offset) = level.returned.first() {
            return Ok(Next::Found(Some(Spot { priority, offset })));
        }
        let mut passed = 0;
        while level.cursor < level.end {
            if passed >= PASSED_AT_ONCE && cx.should_pause() {
                return Ok(Next::Paused);
            }
            let Some(run) = self.runs.at_or_above(&cx.store, Spot { priority, offset: level.cursor })? else {
                level.cursor = level.end;
                break;
            };
            let offsets = run.offsets();
            let ready = (level.cursor.max(offsets.start)..offsets.end).find(|&offset| {
                let progress = run.progress(offset);
                progress.state != State::Done && progress.aside == Aside::No && !self.holds.contains(offset)
            });
            level.cursor = ready.unwrap_or(offsets.end);
            if let Some(offset) = ready {
                return Ok(Next::Found(Some(Spot { priority, offset })));
            }
            // A backlog that all stands aside must not end up in memory.
            if !run.changed {
                self.runs.open.remove(&(priority, offsets.end));
            }
            passed += 1;
        }
        Ok(Next::Found(None))
    }

    fn next_released(&mut self, cx: &Context, priority: Priority) -> Result<Next<Option<Spot>>> {
        let mut passed = 0;
        while let Some(cursor) = self.levels[priority.level()].released {
            if passed >= PASSED_AT_ONCE && cx.should_pause() {
                return Ok(Next::Paused);
            }
            let prefix = self.released_key(priority);
            let next = cx.store.first::<Spot>(&prefix, prefix.clone().number(cursor))?.map(|(_, spot)| spot);
            let free = next.map(|spot| self.holds.first_free(spot.offset));
            self.levels[priority.level()].released = free;
            if free == next.map(|spot| spot.offset) {
                return Ok(Next::Found(next));
            }
            passed += 1;
        }
        Ok(Next::Found(None))
    }

    /// Whether the message that [`drop_oldest`](Self::drop_oldest) would drop is a publication, or best effort.
    pub(super) fn is_oldest_a_publication(&mut self, cx: &mut Context) -> Result<bool> {
        let Next::Found(heads) = self.heads(cx)? else {
            cx.room.freed = true;
            return Ok(false);
        };
        match heads.into_iter().flatten().min_by_key(|(spot, _)| spot.offset) {
            Some((spot, _)) if spot.offset != FLEETING => {
                self.runs.require(&cx.store, spot)?.read(cx, spot.offset, |letter| letter.topic.is_some())
            }
            oldest => Ok(oldest.is_some()),
        }
    }

    /// Whether any rows are left in which the next message has not been looked for.
    pub(super) fn is_looking(&self) -> bool {
        self.levels.iter().any(|level| level.cursor < level.end || level.released.is_some())
    }

    /// Drops the ready message that entered first. Returns whether it found one in this step.
    pub(super) fn drop_oldest(&mut self, cx: &mut Context) -> Result<bool> {
        let Next::Found(heads) = self.heads(cx)? else {
            // Whoever waits for the room is to ask again.
            cx.room.freed = true;
            return Ok(false);
        };
        match heads.into_iter().flatten().min_by_key(|(spot, _)| spot.offset) {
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
        self.set_hold(cx, spot, None);
        let Some(pause) = pause else { return self.offer_again(cx, spot) };
        self.begin_hold(cx, spot, Hold::Until(cx.now + pause), None);
        Ok(())
    }

    pub(super) fn offer_again(&mut self, cx: &Context, spot: Spot) -> Result<()> {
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

    /// Whether a message's timed lease, or its pause, is over.
    pub(super) fn has_run_out(&self, cx: &Context, spot: Spot) -> bool {
        matches!(self.holds.get(spot.offset), Some((_, Hold::Until(until))) if until <= cx.now)
    }

    /// The message of a lease that is the last one given for it, and has not ended.
    pub(super) fn leased(&mut self, cx: &Context, lease: &Lease) -> Result<Option<Spot>> {
        let spot = Spot { priority: lease.place().priority, offset: lease.place().offset };
        let timed_out = self.has_run_out(cx, spot);
        let Some(run) = self.runs.find(&cx.store, spot)? else { return Ok(None) };
        let progress = run.progress(spot.offset);
        let is_last = run.entered == lease.entered() && progress.attempts == lease.attempt();
        Ok((is_last && progress.state == State::Leased && !timed_out).then_some(spot))
    }

    /// Counts a failed attempt. The message pauses before its next, unless it `keeps_place`.
    fn fail(&mut self, cx: &mut Context, spot: Spot, reason: Option<&str>, keeps_place: bool) -> Result<()> {
        let failures = self.runs.require(&cx.store, spot)?.note_failure(spot.offset);
        if let Some(reason) = reason.filter(|_| failures >= self.max_attempts()) {
            return self.finish(cx, spot, Err(Failure::exhausted_by(failures, reason)));
        }
        let repeats = failures.checked_sub(2).filter(|_| !keeps_place);
        self.give_back(cx, spot, repeats.map(|repeats| RETRYING.after(repeats)))
    }

    pub(super) fn settle(&mut self, cx: &mut Context, spot: Spot, verdict: Verdict) -> Result<()> {
        cx.vitals.counters.acknowledged += u64::from(matches!(verdict, Verdict::Ack | Verdict::Reply(_)));
        match verdict {
            Verdict::Ack => self.finish(cx, spot, Ok(Content::default())),
            Verdict::Reply(content) => self.finish(cx, spot, Ok(content)),
            Verdict::Reject(reason) => self.finish(cx, spot, Err(Failure::Rejected(reason))),
            Verdict::Extend(time) => {
                self.set_hold(cx, spot, Some(Hold::Until(cx.now + time)));
                Ok(())
            }
            Verdict::Nack => self.fail(cx, spot, None, false),
            Verdict::Retry => self.fail(cx, spot, None, true),
            Verdict::Fail { reason, keeps_place } => self.fail(cx, spot, Some(&reason), keeps_place),
            Verdict::Interrupt => {
                self.runs.require(&cx.store, spot)?.forgive(spot.offset);
                self.give_back(cx, spot, None)
            }
            Verdict::Release => {
                self.runs.require(&cx.store, spot)?.undo_attempt(spot.offset);
                self.give_back(cx, spot, None)
            }
        }
    }
}
