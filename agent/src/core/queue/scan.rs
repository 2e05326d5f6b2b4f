//! Searching a queue for a consumer that wants only some of its messages, or only to look.
//!
//! Such a consumer has cursors of its own, so a backlog is searched once and not for each delivery. The queue
//! tells it of the messages behind them that are worth a second look.

use std::collections::BTreeMap;

use tracing::warn;
use waypost_config::filter::{Filter, Judgement, Subject};
use waypost_mcl::{Lease, Priority};

use super::leasing::{FLEETING, Head};
use super::log::{Queue, Totals};
use super::run::{Aside, Spot, State};
use super::turn::Turn;
use crate::core::context::Context;
use crate::core::scheduler::{LEVELS, Scheduler};
use crate::core::store::Result;

/// The most messages of a priority that a search notes for a second look. Beyond them it goes back instead.
const AGAIN: usize = 4096;

/// What has become of a message that a search may have passed.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// It is due, or no longer held.
    Shown(Spot),
    /// It may be leased, at this priority.
    Offered(Spot, Priority),
}

/// How far one priority has been searched. What lies below each offset does not suit, unless it is in `again`.
#[derive(Default)]
struct Cursors {
    runs: u64,
    released: u64,
    fleeting: u64,
    again: BTreeMap<u64, Spot>,
}

pub(super) struct Scan {
    filter: Option<Filter>,
    pub(super) peeks: bool,
    /// If it peeks at a stream, the next offset in the log. It then has no use for the other cursors.
    pub(super) in_log: Option<u64>,
    /// Whether it has left a message in the queue because its filter could not judge it.
    pub(super) left_unjudged: bool,
    levels: [Cursors; LEVELS],
    scheduler: Scheduler,
}

impl Scan {
    /// One that peeks starts at an offset for each priority.
    pub(super) fn new(filter: Option<Filter>, peeks_from: Option<[u64; LEVELS]>) -> Self {
        Self {
            filter,
            peeks: peeks_from.is_some(),
            in_log: None,
            left_unjudged: false,
            levels: peeks_from.unwrap_or_default().map(|runs| Cursors { runs, ..Cursors::default() }),
            scheduler: Scheduler::default(),
        }
    }

    /// Whether the filter matches a message, or cannot judge it.
    pub(super) fn lets_through(&self, subject: &Subject) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches(subject))
    }

    /// Whether the consumer is to have a message of `queue`. One that its filter cannot judge is shown to a peek, and
    /// given to a group, which has no other use for it. In a queue it stays, for it may be meant for another consumer.
    fn wants(&mut self, queue: &Totals, subject: &Subject) -> bool {
        let Some(filter) = &self.filter else { return true };
        match filter.judge(subject) {
            Judgement::Unjudged if !self.peeks && queue.cursor.is_none() => {
                if !std::mem::replace(&mut self.left_unjudged, true) {
                    warn!(queue = %queue.name, "a consumer's filter cannot judge a message, which stays in the queue");
                }
                false
            }
            judgement => judgement != Judgement::Fails,
        }
    }

    pub(super) fn note(&mut self, news: News) {
        let (spot, priority) = match news {
            News::Shown(spot) if self.peeks => (spot, spot.priority),
            News::Offered(spot, priority) if !self.peeks => (spot, priority),
            _ => return,
        };
        let cursors = &mut self.levels[priority.level()];
        if spot.offset >= cursors.runs.max(cursors.released) {
            return;
        }
        cursors.again.insert(spot.offset, spot);
        if cursors.again.len() > AGAIN
            && let Some((lowest, _)) = std::mem::take(&mut cursors.again).pop_first()
        {
            (cursors.runs, cursors.released) = (cursors.runs.min(lowest), cursors.released.min(lowest));
        }
    }
}

/// One turn of a search.
pub(super) struct Search<'a> {
    pub(super) queue: &'a mut Queue,
    pub(super) scan: &'a mut Scan,
    pub(super) turn: &'a mut Turn,
    /// The filter's work on messages that suit. The turn pays for it only once it has given one, so that it gets on.
    pub(super) owed: usize,
}

impl Search<'_> {
    /// Nothing is given once the turn's steps are spent, for something more urgent may not have been reached.
    pub(super) fn run(mut self, cx: &mut Context) -> Result<()> {
        let mut heads = [None; LEVELS];
        for priority in Priority::ALL {
            heads[priority.level()] = self.head(cx, priority)?;
        }
        while !self.turn.is_over()
            && (self.scan.peeks || self.queue.holds.len() < cx.settings.limits.leases)
            && let Some(level) =
                self.scan.scheduler.pick(cx.now, cx.settings.aging, heads.map(|head| Some(head?.1)))
            && let Some((spot, _)) = heads[level.level()]
        {
            self.give(cx, spot)?;
            self.turn.spend_bytes(std::mem::take(&mut self.owed));
            if !self.turn.is_over() {
                heads[level.level()] = self.head(cx, level)?;
            }
        }
        Ok(())
    }

    fn give(&mut self, cx: &mut Context, spot: Spot) -> Result<()> {
        let Self { queue, scan, turn, .. } = self;
        let cursors = &mut scan.levels[spot.priority.level()];
        let lease = Lease::new(queue.place(spot), cx.epoch, u32::from(!scan.peeks));
        let fleeting = &mut queue.levels[spot.priority.level()].fleeting;
        match (spot.offset, scan.peeks) {
            (FLEETING, true) => {
                turn.give(lease, fleeting[&cursors.fleeting].0.clone());
                cursors.fleeting += 1;
            }
            (FLEETING, false) => {
                let (message, _) = fleeting.remove(&cursors.fleeting).expect("the cursor stopped at it");
                cx.room.refund_memory(super::log::memory(&message));
                turn.give(lease, message);
            }
            (offset, true) => {
                turn.give(lease, queue.runs.require(&cx.store, spot)?.message(cx, offset)?);
                cursors.again.remove(&offset);
                cursors.runs = cursors.runs.max(offset + 1);
            }
            (_, false) => drop(queue.take(cx, spot, turn)?),
        }
        Ok(())
    }

    /// As the queue's own head, but of the messages that suit.
    fn head(&mut self, cx: &mut Context, priority: Priority) -> Result<Head> {
        let stored = [
            self.next_again(cx, priority)?,
            self.next_in_runs(cx, priority)?,
            self.next_released(cx, priority)?,
        ];
        let stored = match stored.into_iter().flatten().min_by_key(|spot| spot.offset) {
            Some(spot) => Some((spot, self.queue.runs.require(&cx.store, spot)?.life.born)),
            None => None,
        };
        Ok(stored.into_iter().chain(self.next_fleeting(cx, priority)).min_by_key(|&(_, born)| born))
    }

    /// Whether a message is to be had at this priority, and wanted.
    fn suits(&mut self, cx: &mut Context, spot: Spot, priority: Priority) -> Result<bool> {
        let run = self.queue.runs.find(&cx.store, spot)?.filter(|run| {
            let progress = run.progress(spot.offset);
            let in_line = match progress.aside {
                Aside::No => true,
                Aside::Hidden => false,
                Aside::Behind => self.scan.peeks,
                Aside::Released(at) => self.scan.peeks || at == priority,
            };
            in_line && progress.state != State::Done && !self.queue.holds.contains(spot.offset)
        });
        let (suits, size, work) = match run {
            Some(run) => run.read(cx, spot.offset, |letter| {
                let subject =
                    Subject::new(&letter.content, run.priority(), &run.source.origin, letter.topic.as_ref());
                (self.scan.wants(&self.queue.totals, &subject), letter.content.size(), subject.work())
            })?,
            None => (false, 0, 0),
        };
        if suits {
            self.owed += work;
        } else {
            self.turn.spend(size + work);
        }
        Ok(suits)
    }

    fn cursors(&mut self, priority: Priority) -> &mut Cursors {
        &mut self.scan.levels[priority.level()]
    }

    fn next_again(&mut self, cx: &mut Context, priority: Priority) -> Result<Option<Spot>> {
        while !self.turn.is_spent()
            && let Some((_, &spot)) = self.cursors(priority).again.first_key_value()
        {
            if self.suits(cx, spot, priority)? {
                return Ok(Some(spot));
            }
            self.cursors(priority).again.pop_first();
        }
        Ok(None)
    }

    fn next_in_runs(&mut self, cx: &mut Context, priority: Priority) -> Result<Option<Spot>> {
        let end = self.queue.levels[priority.level()].end;
        while !self.turn.is_spent() && self.cursors(priority).runs < end {
            let from = Spot { priority, offset: self.cursors(priority).runs };
            let Some(run) = self.queue.runs.at_or_above(&cx.store, from)? else {
                self.cursors(priority).runs = end;
                break;
            };
            let spot = Spot { priority, offset: from.offset.max(run.first.offset) };
            let suits = self.suits(cx, spot, priority)?;
            self.cursors(priority).runs = spot.offset + u64::from(!suits);
            if suits {
                return Ok(Some(spot));
            }
        }
        Ok(None)
    }

    /// Finds the messages that their order key has lifted to this priority. The runs show all the others.
    fn next_released(&mut self, cx: &mut Context, priority: Priority) -> Result<Option<Spot>> {
        let end = self.queue.totals.next_offset;
        while !self.scan.peeks && !self.turn.is_spent() && self.cursors(priority).released < end {
            let prefix = self.queue.released_key(priority);
            let next = match self.queue.levels[priority.level()].released {
                Some(unheld) => {
                    let from = prefix.clone().number(self.cursors(priority).released.max(unheld));
                    cx.store.first::<Spot>(&prefix, from)?
                }
                None => None,
            };
            let Some((_, spot)) = next else {
                self.cursors(priority).released = end;
                break;
            };
            let suits = self.suits(cx, spot, priority)?;
            self.cursors(priority).released = spot.offset + u64::from(!suits);
            if suits {
                return Ok(Some(spot));
            }
        }
        Ok(None)
    }

    fn next_fleeting(&mut self, cx: &Context, priority: Priority) -> Head {
        let from = self.cursors(priority).fleeting;
        for (&number, (message, life)) in self.queue.levels[priority.level()].fleeting.range(from..) {
            self.scan.levels[priority.level()].fleeting = number;
            if self.turn.is_spent() {
                break;
            }
            let subject =
                Subject::new(&message.content, priority, message.id.origin(), message.topic.as_ref());
            if !life.is_over(cx.now) && self.scan.wants(&self.queue.totals, &subject) {
                self.owed += subject.work();
                return Some((Spot { priority, offset: FLEETING }, life.born));
            }
            self.scan.levels[priority.level()].fleeting = number + 1;
            self.turn.spend(message.content.size() + subject.work());
        }
        None
    }
}
