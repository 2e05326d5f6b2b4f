//! The consumer groups of a stream.
//!
//! A group is an ordinary queue with a cursor in the stream's log. It pulls from the log only what its consumers are
//! about to be given. So leases, order keys, attempts and dead letters work as in any queue, and an idle group costs
//! one row. The default group is the queue that has the stream's own name.

use waypost_mcl::protocol::Rest;
use waypost_mcl::{GroupStatus, Offset, QueueName, StreamStatus};

use super::Queues;
use super::names::{DEFAULT, of_stream};
use super::queue::{Cursor, Queue};
use super::run::{LogPosition, QueueSlot, State};
use super::scan::Scan;
use super::stream::{IN_ORDER, Segment, Stream};
use super::turn::Turn;
use crate::model::{Entry, Refusable, Result};
use crate::store::Store;
use crate::txn::Txn;

impl Queue {
    /// The group's cursor, moved past what retention has dropped. A new group starts at the stream's oldest message.
    fn cursor(&self, stream: &Stream) -> Cursor {
        let new = Cursor { next: stream.first, missed: 0, since: self.totals.next_offset };
        let Cursor { next, missed, since } = self.totals.cursor.unwrap_or(new);
        let dropped = stream.first.saturating_sub(next);
        Cursor { next: next + dropped, missed: missed + dropped, since }
    }

    /// How many of the stream's messages the group has yet to pull.
    pub(super) fn left_in_log(&self, stream: &Stream) -> u64 {
        stream.next - self.cursor(stream).next
    }

    /// Stores a cursor from which the group pulls `next`. With `None`, the group keeps its position.
    fn move_cursor(&mut self, store: &mut Store, stream: &Stream, next: Option<u64>) {
        let cursor = self.cursor(stream);
        self.totals.cursor = Some(Cursor { next: next.unwrap_or(cursor.next), ..cursor });
        self.save_totals(store);
    }

    /// Finds the first pulled run from the group's own offset `from` on. Returns its messages that are not done, and
    /// the offset in the log of the first of those.
    fn next_pulled(&mut self, store: &Store, mut from: u64) -> Result<Option<(Vec<QueueSlot>, u64)>> {
        while let Some(run) = self.runs.at_or_above(store, QueueSlot { priority: IN_ORDER, offset: from })? {
            let slots = run.slots(|state| state != State::Done);
            if let (Some(logged), Some(&first)) = (run.logged, slots.first()) {
                return Ok(Some((slots, logged.offset + (first.offset - run.first.offset))));
            }
            from = run.offsets().end;
        }
        Ok(None)
    }

    /// Removes pulled messages, leased or not, until the step ends. Returns whether none are left.
    fn remove_pulled(&mut self, tx: &mut Txn) -> Result<bool> {
        let since = self.totals.cursor.map_or(u64::MAX, |cursor| cursor.since);
        let mut from = since;
        while let Some((slots, _)) = self.next_pulled(&tx.store, from)? {
            if from > since && tx.should_pause() {
                return Ok(false);
            }
            for slot in slots {
                self.remove(tx, slot)?;
                from = slot.offset + 1;
            }
            self.save(tx)?;
        }
        Ok(true)
    }
}

impl Queues {
    pub(super) fn stream_status(&self, stream: &Stream) -> StreamStatus {
        let status = |(name, queue): (&QueueName, &Queue)| GroupStatus {
            missed: queue.cursor(stream).missed,
            name: name.group().unwrap_or(DEFAULT).to_owned(),
            lag: queue.totals.messages + queue.left_in_log(stream),
            leased: queue.holds.len() as u64,
        };
        let groups = of_stream(&self.queues, &stream.name).filter(|(_, queue)| queue.totals.cursor.is_some());
        let groups = groups.map(status).collect();
        StreamStatus { first: stream.first, next: stream.next, bytes: stream.bytes, groups }
    }

    /// Pulls messages from one segment of the log into a group's queue. It skips those that have expired, and those
    /// that none of the group's consumers wants. Returns whether the group's cursor was updated.
    pub(super) fn pull(&mut self, tx: &mut Txn, name: &QueueName, turn: &mut Turn) -> Result<bool> {
        let Some(stream) = self.streams.get(&name.without_group()) else { return Ok(false) };
        let Some(queue) = self.queues.get_mut(name) else { return Ok(false) };
        let Some(consumers) = self.consumers.get(name) else { return Ok(false) };
        // The messages that wait behind order keys double with each pull, so that a long chain takes few rows.
        let window = tx.settings.limits.group_window.saturating_sub(queue.ready());
        let (mut count, mut bytes) = (queue.ready().max(turn.messages as u64).min(window), turn.bytes as u64);
        let mut next = queue.cursor(stream).next;
        if count == 0 || next == stream.next {
            return Ok(false);
        }
        let segment = stream.segment(&tx.store, next)?;
        let Segment { first, life, body, .. } = segment;
        if life.is_over(tx.now) {
            turn.spend(0);
            queue.move_cursor(&mut tx.store, stream, Some(segment.offsets().end));
            return Ok(true);
        }
        let messages = segment.body_messages(&tx.store)?;
        let mut wanted = Vec::new();
        while next < segment.offsets().end && count > 0 && bytes > 0 && !turn.is_spent() {
            let stored = &messages[segment.body_index(next)];
            let subject = segment.subject(stored);
            let is_taken_by = |scan: &Scan| !scan.peeks && scan.lets_through(&subject);
            if consumers.plain > 0 || consumers.scans.values().any(is_taken_by) {
                wanted.push(next);
                count -= 1;
                bytes = bytes.saturating_sub(stored.content.full_size());
            }
            turn.spend(stored.content.size() + subject.work());
            next += 1;
        }
        queue.move_cursor(&mut tx.store, stream, Some(next));
        for span in wanted.chunk_by(|one, next| one + 1 == *next) {
            let (source, start) = (segment.source.clone(), segment.body_index(span[0]));
            let messages = &messages[start..][..span.len()];
            let entry = Entry { source, priority: IN_ORDER, life, body, start: start as u32, messages };
            tx.store.share_body(body)?;
            queue.enter(tx, entry, Some(LogPosition { offset: span[0], ..first }))?;
        }
        self.save(tx, name).map(|_| true)
    }

    /// Creates a queue or group as a consumer would. With `at`, it also makes the group read from that offset on, which
    /// may take several calls.
    pub(crate) fn open_at(&mut self, tx: &mut Txn, name: &QueueName, at: Option<Offset>) -> Refusable<Rest> {
        let Some(offset) = at else { return Ok(self.open(tx, name).map(|_| Rest::Done)?) };
        let stream = self.open_stream(tx, name)?;
        let next = self.streams[&stream].locate(&tx.store, offset)?;
        let name = self.open(tx, name)?;
        if !self.update(tx, &name, Queue::remove_pulled)? {
            return Ok(Rest::More(None));
        }
        self.move_group(&mut tx.store, &name, Some(next));
        Ok(Rest::Done)
    }

    /// Makes a group pull `next` as its next offset. With `None`, it only gives a cursor to a group that has none. A
    /// queue that belongs to no stream is left alone.
    pub(super) fn move_group(&mut self, store: &mut Store, name: &QueueName, next: Option<u64>) {
        let Some(stream) = self.streams.get(&name.without_group()) else { return };
        let Some(queue) = self.queues.get_mut(name) else { return };
        if queue.totals.cursor.is_none_or(|cursor| next.is_some_and(|next| next != cursor.next)) {
            queue.move_cursor(store, stream, next);
        }
    }

    /// The offset in the log below which a group has finished every message.
    pub(super) fn oldest_unfinished(&mut self, tx: &mut Txn, group: &QueueName) -> Result<u64> {
        self.update(tx, group, |queue, tx| {
            let Some(cursor) = queue.totals.cursor else { return Ok(0) };
            Ok(queue.next_pulled(&tx.store, cursor.since)?.map_or(cursor.next, |(_, offset)| offset))
        })
    }
}
