//! The consumer groups of a stream.
//!
//! A group is an ordinary queue with a cursor in the stream's log. It draws from there just what its consumers
//! are about to be given, so leases, order keys, attempts and dead letters work as in any queue, and an idle
//! group costs one row. The default group is the queue that bears the stream's own name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waypost_config::filter::{Filter, Subject};
use waypost_mcl::protocol::{Peek, Rest};
use waypost_mcl::{GroupStatus, Offset, Priority, QueueName, Refusal, StreamStatus};

use super::Queues;
use super::log::{Queue, Totals};
use super::run::{Logged, Spot, State};
use super::scan::Scan;
use super::stream::Stream;
use super::turn::Turn;
use crate::core::context::Context;
use crate::core::mailboxes::Entry;
use crate::core::store::Result;

/// The one priority at which a group holds what it draws, so that none of it overtakes.
pub(super) const IN_ORDER: Priority = Priority::Normal;

const DEFAULT: &str = "default";

/// How far a group has read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// The next offset of the log to draw. Retention may have dropped it.
    next: u64,
    /// The messages below `next` that were dropped unread.
    missed: u64,
    /// The group's own offset below which nothing was drawn. A queue may have had a backlog before it had a log.
    since: u64,
}

impl Cursor {
    /// The same, in a log that may have lost its end.
    pub(super) fn at_most(self, end: u64) -> Self {
        Self { next: self.next.min(end), ..self }
    }

    /// The same, moved past what retention has dropped.
    fn within(self, stream: &Stream) -> Self {
        let dropped = stream.first.saturating_sub(self.next);
        Self { next: self.next + dropped, missed: self.missed + dropped, ..self }
    }
}

/// The name by which a message reaches a group alone, and not its stream.
pub(super) fn full_name(queue: &QueueName) -> QueueName {
    queue.with_group(DEFAULT).unwrap_or_else(|_| queue.clone())
}

/// The queue that holds a group's messages.
pub(super) fn queue_of(name: &QueueName) -> QueueName {
    if name.group() == Some(DEFAULT) { name.without_group() } else { name.clone() }
}

/// The entries for a stream's groups, the default one first.
pub(super) fn of_stream<'a, T>(
    by_name: &'a BTreeMap<QueueName, T>,
    stream: &'a QueueName,
) -> impl Iterator<Item = (&'a QueueName, &'a T)> {
    let lowest = stream.with_group("0").ok();
    let named = lowest.into_iter().flat_map(|lowest| by_name.range(lowest..));
    by_name
        .get_key_value(stream)
        .into_iter()
        .chain(named.take_while(|(name, _)| name.without_group() == *stream))
}

impl Queue {
    /// A group that has not read yet starts at the start.
    fn cursor(&self, stream: &Stream) -> Cursor {
        let new = Cursor { next: stream.first, missed: 0, since: self.totals.next_offset };
        self.totals.cursor.map_or(new, |cursor| cursor.within(stream))
    }

    /// The messages of its stream that it has yet to draw.
    pub(super) fn undrawn(&self, stream: &Stream) -> u64 {
        stream.next - self.cursor(stream).next
    }

    /// Has it draw from `next` on. With `None` it stays where it is, and is a group from now on.
    pub(super) fn move_cursor(&mut self, cx: &mut Context, stream: &Stream, next: Option<u64>) {
        let cursor = self.cursor(stream);
        self.totals.cursor = Some(Cursor { next: next.unwrap_or(cursor.next), ..cursor });
        cx.store.put(Totals::key(&self.totals.name), &self.totals);
    }

    /// What is left of the first drawn run from its own offset `from` on, and where in the log that starts.
    fn next_drawn(&mut self, cx: &Context, mut from: u64) -> Result<Option<(Vec<Spot>, u64)>> {
        while let Some(run) = self.runs.at_or_above(&cx.store, Spot { priority: IN_ORDER, offset: from })? {
            let spots = run.spots(|state| state != State::Done);
            if let (Some(logged), Some(first)) = (run.logged, spots.first()) {
                let offset = logged.offset + (first.offset - run.first.offset);
                return Ok(Some((spots, offset)));
            }
            from = run.offsets().end;
        }
        Ok(None)
    }

    /// Lets go of some of what it has drawn, leased or not. Returns whether that was all.
    fn undraw(&mut self, cx: &mut Context) -> Result<bool> {
        let since = self.totals.cursor.map_or(u64::MAX, |cursor| cursor.since);
        let mut from = since;
        while let Some((spots, _)) = self.next_drawn(cx, from)? {
            if from > since && cx.should_pause() {
                return Ok(false);
            }
            for spot in spots {
                self.remove(cx, spot)?;
                from = spot.offset + 1;
            }
            self.save(cx)?;
        }
        Ok(true)
    }
}

impl Queues {
    pub(super) fn stream_status(&self, stream: &Stream) -> StreamStatus {
        let status = |(name, queue): (&QueueName, &Queue)| {
            Some(GroupStatus {
                missed: queue.totals.cursor?.within(stream).missed,
                name: name.group().unwrap_or(DEFAULT).to_owned(),
                lag: queue.totals.messages + queue.undrawn(stream),
                leased: queue.holds.len() as u64,
            })
        };
        let groups = of_stream(&self.queues, &stream.name).filter_map(status).collect();
        StreamStatus { first: stream.first, next: stream.next, bytes: stream.bytes, groups }
    }

    /// Moves messages from the log into a group, and passes over those that have expired or that none of its
    /// consumers wants. Returns whether it got any further.
    pub(super) fn draw(&mut self, cx: &mut Context, name: &QueueName, turn: &mut Turn) -> Result<bool> {
        let Some(stream) = self.streams.get(&name.without_group()) else { return Ok(false) };
        let (Some(queue), Some(audience)) = (self.queues.get_mut(name), self.audiences.get(name)) else {
            return Ok(false);
        };
        // What waits behind order keys doubles each time, so that a long chain takes few rows.
        let room = cx.settings.limits.group_window.saturating_sub(queue.ready());
        let (mut messages, mut bytes) = (queue.ready().max(turn.messages as u64).min(room), turn.bytes);
        let mut next = queue.cursor(stream).next;
        if messages == 0 || next == stream.next {
            return Ok(false);
        }
        let stretch = stream.stretch(cx, next)?;
        let (source, priority, end) = (&stretch.source, stretch.first.priority, stretch.offsets().end);
        if stretch.life.is_over(cx.now) {
            turn.spend(0);
            queue.move_cursor(cx, stream, Some(end));
            return Ok(true);
        }
        let letters = stretch.letters(cx)?;
        let is_wanted = |subject: &Subject| {
            audience.plain > 0
                || audience.scans.values().any(|scan| !scan.peeks && scan.lets_through(subject))
        };
        let mut wanted = Vec::new();
        while next < end && messages > 0 && bytes > 0 && !turn.is_spent() {
            let letter = &letters[stretch.index(next)];
            let subject = Subject::new(&letter.content, priority, &source.origin, letter.topic.as_ref());
            if is_wanted(&subject) {
                wanted.push(next);
                (messages, bytes) = (messages - 1, bytes.saturating_sub(letter.content.full_size()));
            }
            turn.spend(letter.content.size() + subject.work());
            next += 1;
        }
        queue.move_cursor(cx, stream, Some(next));
        for span in wanted.chunk_by(|one, next| one + 1 == *next) {
            let (start, life, body) = (stretch.index(span[0]), stretch.life, stretch.body);
            let letters = &letters[start..][..span.len()];
            let entry = Entry {
                source: source.clone(),
                priority: IN_ORDER,
                life,
                body,
                start: start as u32,
                letters,
            };
            cx.bodies.share(&mut cx.store, body)?;
            queue.enter(cx, entry, Some(Logged { offset: span[0], priority }))?;
        }
        self.wrap_up(cx, name).map(|_| true)
    }

    /// Makes a queue or group as a consumer would, and has a group read from `offset` on.
    pub(crate) fn open_at(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        offset: Option<Offset>,
    ) -> Result<std::result::Result<Rest, Refusal>> {
        let Some(offset) = offset else { return Ok(self.open(cx, name).map(|_| Rest::Done)) };
        let next = match self.open_stream(cx, name) {
            Ok(stream) => self.streams[&stream].locate(cx, offset)?,
            Err(refusal) => Err(refusal),
        };
        let (next, name) = match next.and_then(|next| Ok((next, self.open(cx, name)?))) {
            Ok(opened) => opened,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if !self.with(cx, &name, Queue::undraw)? {
            return Ok(Ok(Rest::More(None)));
        }
        self.move_group(cx, &name, Some(next));
        Ok(Ok(Rest::Done))
    }

    pub(super) fn move_group(&mut self, cx: &mut Context, name: &QueueName, next: Option<u64>) {
        if let (Some(stream), Some(queue)) =
            (self.streams.get(&name.without_group()), self.queues.get_mut(name))
            && queue.totals.cursor.is_none_or(|cursor| next.is_some_and(|next| next != cursor.next))
        {
            queue.move_cursor(cx, stream, next);
        }
    }

    /// Finds the queue, or the stream, for a consumer that only looks. It makes no group.
    pub(super) fn open_to_peek(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        filter: Option<Filter>,
        peek: &Peek,
    ) -> Result<std::result::Result<(QueueName, Scan), Refusal>> {
        let stream = match self.open_stream(cx, name) {
            Err(Refusal::NotAStream(_)) if name.group().is_none() && peek.from.is_none() => {
                return Ok(self.open(cx, name).map(|name| {
                    let end = self.queues[&name].totals.next_offset;
                    (name, Scan::new(filter, Some(peek.seen.map(|seen| seen.min(end)))))
                }));
            }
            Err(refusal) => return Ok(Err(refusal)),
            Ok(stream) => stream,
        };
        let log = &self.streams[&stream];
        let start = match (peek.seen[IN_ORDER.level()], peek.from) {
            (0, Some(offset)) => log.locate(cx, offset)?,
            (0, None) => Ok(self.oldest_unfinished(cx, &queue_of(&self.find(cx, name)))?),
            (seen, _) => Ok(seen.min(log.next)),
        };
        let mut scan = Scan::new(filter, Some(Default::default()));
        Ok(start.map(|start| {
            scan.in_log = Some(start);
            (stream, scan)
        }))
    }

    /// The offset in the log below which a group is done.
    fn oldest_unfinished(&mut self, cx: &mut Context, group: &QueueName) -> Result<u64> {
        self.with(cx, group, |queue, cx| {
            let Some(cursor) = queue.totals.cursor else { return Ok(0) };
            Ok(queue.next_drawn(cx, cursor.since)?.map_or(cursor.next, |(_, offset)| offset))
        })
    }
}
