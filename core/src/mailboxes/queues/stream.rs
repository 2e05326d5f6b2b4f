//! A stream's log: its messages in their order of entry, kept until retention drops them, whoever has read them.
//!
//! The log is stored as [`Segment`]s, which cover its offsets with no gap. Consumers read it through the groups in
//! `groups.rs`, and only a peek reads it directly.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use waypost_config::filter::Subject;
use waypost_config::settings::Retention;
use waypost_mcl::{Lease, Offset, Place, Priority, QueueName, Refusal, wire};
use waypost_routing::Time;

use super::queue;
use super::run::LogPosition;
use super::scan::Scan;
use super::turn::Turn;
use crate::model::{BodyId, Entry, Life, Mailbox, Refusable, Result, Source, StoredMessage};
use crate::state::SharedCharge;
use crate::store::{Key, Store, Table, damaged};
use crate::txn::{Salvage, Txn};

/// The most segments that one call drops.
const MAX_DROPPED: usize = 1024;

/// The priority at which a group queues all that it pulls, so that no message overtakes another.
pub(super) const IN_ORDER: Priority = Priority::Normal;

#[derive(Serialize, Deserialize)]
pub(super) struct Stream {
    pub(super) name: QueueName,
    /// The retention is stored, so that removing the stream from the config loses no messages.
    pub(super) retention: Retention,
    /// The offset of the oldest message in the log.
    pub(super) first: u64,
    /// The offset that the next message will get.
    pub(super) next: u64,
    /// The size of the log, as retention counts it.
    pub(super) bytes: u64,
    /// The space that is charged for the log.
    pub(super) cost: u64,
}

/// A row of the log. It points to consecutive messages in a stored body.
#[derive(Serialize, Deserialize)]
pub(super) struct Segment {
    pub(super) first: LogPosition,
    count: u32,
    pub(super) source: Source,
    pub(super) life: Life,
    pub(super) body: BodyId,
    /// The index of the segment's first message in `body`.
    start: u32,
    /// When the segment entered, on the site's clock. Retention by time counts from this.
    entered: Time,
    /// When the segment entered, as a time since 1970. Readers that start at a date search by this.
    date: Duration,
    bytes: u64,
    cost: u64,
    #[serde(deserialize_with = "wire::or_default")]
    share: Option<SharedCharge>,
}

/// The size of a message for retention. An empty message counts as one byte, or such messages would pile up for ever.
fn weight(stored: &StoredMessage) -> u64 {
    stored.content.full_size().max(1)
}

impl Segment {
    pub(super) fn offsets(&self) -> Range<u64> {
        self.first.offset..self.first.offset + u64::from(self.count)
    }

    /// The index in the body of the message at `offset`.
    pub(super) fn body_index(&self, offset: u64) -> usize {
        self.start as usize + (offset - self.first.offset) as usize
    }

    /// All the messages of the segment's body, including any that are not in the segment.
    pub(super) fn body_messages(&self, store: &Store) -> Result<Rc<Vec<StoredMessage>>> {
        let messages = store.messages_of(self.body)?;
        let fits = self.body_index(self.offsets().end) <= messages.len();
        fits.then_some(messages).ok_or_else(|| damaged(&Table::Logs.key(), "points past the end of its body"))
    }

    /// One of the segment's messages, as a filter sees it.
    pub(super) fn subject<'a>(&'a self, stored: &'a StoredMessage) -> Subject<'a> {
        stored.subject(&self.source, self.first.priority)
    }
}

impl Stream {
    pub(super) fn new(name: QueueName) -> Self {
        Self { name, retention: Retention::default(), first: 0, next: 0, bytes: 0, cost: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first == self.next
    }

    pub(super) fn key(&self) -> Key {
        Table::Streams.key().name(self.name.ascii())
    }

    pub(super) fn save(&self, store: &mut Store) {
        store.put(self.key(), self);
    }

    fn log_key(&self) -> Key {
        Table::Logs.key().name(self.name.ascii())
    }

    /// The segment that holds an offset of the log. Segments are keyed by their end, so one search finds it.
    pub(super) fn segment(&self, store: &Store, offset: u64) -> Result<Segment> {
        let segment = store.covering::<Segment>(&self.log_key(), offset)?;
        let holds_offset = segment.offsets().contains(&offset);
        holds_offset.then_some(segment).ok_or_else(|| damaged(&self.log_key(), "has a gap in its offsets"))
    }

    /// Adds messages as one segment, and returns the offset of the first.
    pub(super) fn append(&mut self, tx: &mut Txn, entry: Entry<'_>) -> Result<u64> {
        tx.calendar.note_use_of_clock();
        let segment = Segment {
            share: SharedCharge::of(&entry),
            first: LogPosition { offset: self.next, priority: entry.priority },
            count: entry.messages.len() as u32,
            source: entry.source,
            life: entry.life,
            body: entry.body,
            start: entry.start,
            entered: tx.now,
            date: tx.date(),
            bytes: entry.messages.iter().map(weight).sum(),
            cost: queue::cost(entry.messages),
        };
        self.push_segment(tx, &segment)?;
        self.save(&mut tx.store);
        Ok(segment.first.offset)
    }

    /// Stores a segment at the end of the log, and charges for its space.
    fn push_segment(&mut self, tx: &mut Txn, segment: &Segment) -> Result<()> {
        self.next = segment.offsets().end;
        self.bytes += segment.bytes;
        self.cost += segment.cost;
        tx.quota.charge_local(&Mailbox::Queue(self.name.clone()), segment.cost);
        segment.share.map_or(Ok(()), |share| share.join(tx))?;
        tx.store.put(self.log_key().number(self.next), segment);
        Ok(())
    }

    /// Copies the intact segments of a stream out of a damaged store. Returns the offset of its next message.
    pub(super) fn salvage(salvage: &mut Salvage<'_>, name: QueueName) -> Result<u64> {
        let mut stream = Self::new(name);
        let old = salvage.old.get::<Self>(&stream.key());
        let (mut last, mut saved) = (None, 0);
        for (_, segment) in salvage.old.rows::<Segment>(stream.log_key()) {
            if salvage.messages_of(segment.body)?.is_some() {
                salvage.advance_clock(segment.entered);
                stream.skip_to(&mut salvage.tx, last, segment.first.offset);
                stream.push_segment(&mut salvage.tx, &segment)?;
                saved += u64::from(segment.count);
                last = Some(segment);
                salvage.pace()?;
            }
        }
        if let Some(old) = &old {
            stream.retention = old.retention;
            stream.skip_to(&mut salvage.tx, last, old.next);
        }
        stream.save(&mut salvage.tx.store);
        salvage.count(format!("in stream {}", stream.name), saved, old.map(|old| old.next - old.first));
        Ok(stream.next)
    }

    /// Skips the lost offsets below `next`. A log has no gaps, so those after the `last` segment are filled with
    /// expired segments, which every reader skips. If there is no such segment, the log starts at `next`.
    fn skip_to(&mut self, tx: &mut Txn, last: Option<Segment>, next: u64) {
        let Some(last) = last else { return (self.first, self.next) = (next, next) };
        while self.next < next {
            // An ordinary id could clash with a body that has yet to be salvaged. A handle cannot.
            let body = tx.store.new_handle(tx.epoch);
            tx.store.put_bytes(body.key(Table::Bodies), StoredMessage::write_all(&[]));
            let hole = Segment {
                first: LogPosition { offset: self.next, ..last.first },
                count: u32::try_from(next - self.next).unwrap_or(u32::MAX),
                source: last.source.clone(),
                life: Life { born: last.entered, ttl: Some(Duration::ZERO) },
                body,
                start: 0,
                bytes: 0,
                cost: 0,
                share: None,
                ..last
            };
            self.next = hole.offsets().end;
            tx.store.put(self.log_key().number(self.next), &hole);
        }
    }

    /// By how many bytes the log exceeds its retention.
    pub(super) fn surplus(&self) -> u64 {
        self.retention.bytes.map_or(0, |max| self.bytes.saturating_sub(max))
    }

    /// Drops some of the messages that retention does not keep. Returns when there will be more to drop, if nothing
    /// enters meanwhile.
    pub(super) fn trim(&mut self, tx: &mut Txn) -> Result<Option<Time>> {
        for _ in 0..MAX_DROPPED {
            if self.is_empty() {
                return Ok(None);
            }
            let oldest = self.segment(&tx.store, self.first)?;
            let ends = self.retention.time.map(|time| oldest.entered + time);
            let is_all_surplus = oldest.offsets().end != self.next && oldest.bytes <= self.surplus();
            if is_all_surplus || ends.is_some_and(|end| end <= tx.now) {
                self.drop_segment(tx, &oldest)?;
            } else if self.surplus() == 0 || !self.shorten(tx, oldest)? {
                return Ok(ends);
            }
        }
        Ok(Some(tx.now))
    }

    /// Drops messages from the oldest segment while the log is too large, but never the log's newest message. Returns
    /// whether the whole segment was dropped.
    fn shorten(&mut self, tx: &mut Txn, mut oldest: Segment) -> Result<bool> {
        let messages = oldest.body_messages(&tx.store)?;
        while self.surplus() > 0 && oldest.count > 0 && self.first + 1 < self.next {
            let bytes = weight(&messages[oldest.start as usize]);
            (self.first, self.bytes) = (self.first + 1, self.bytes - bytes);
            (oldest.first.offset, oldest.bytes) = (self.first, oldest.bytes - bytes);
            (oldest.start, oldest.count) = (oldest.start + 1, oldest.count - 1);
        }
        if oldest.count == 0 {
            return self.drop_segment(tx, &oldest).map(|()| true);
        }
        tx.store.put(self.log_key().number(oldest.offsets().end), &oldest);
        self.save(&mut tx.store);
        Ok(false)
    }

    fn drop_segment(&mut self, tx: &mut Txn, oldest: &Segment) -> Result<()> {
        self.first = oldest.offsets().end;
        self.bytes -= oldest.bytes;
        self.cost -= oldest.cost;
        oldest.share.map_or(Ok(()), |share| share.leave(tx))?;
        tx.quota.refund_local(&Mailbox::Queue(self.name.clone()), oldest.cost);
        tx.store.delete(self.log_key().number(self.first));
        self.save(&mut tx.store);
        tx.store.release_body(oldest.body)
    }

    /// Drops some of the oldest messages, whatever the retention. Returns how many.
    pub(super) fn purge(&mut self, tx: &mut Txn) -> Result<u64> {
        let old_first = self.first;
        for _ in 0..MAX_DROPPED {
            if !self.is_empty() {
                let oldest = self.segment(&tx.store, self.first)?;
                self.drop_segment(tx, &oldest)?;
            }
        }
        Ok(self.first - old_first)
    }

    /// The offset in the log at which a reader starts, given the position that it asked for.
    pub(super) fn locate(&self, store: &Store, offset: Offset) -> Refusable<u64> {
        Ok(match offset {
            Offset::At(offset) if offset > self.next => return Err(Refusal::OffsetAhead(self.next).into()),
            Offset::At(offset) => offset.max(self.first),
            Offset::Time(time) => self.first_since(store, time)?,
            Offset::End => self.next,
            _ => self.first,
        })
    }

    /// The first offset that entered at `time` or later, by binary search. If the site's date was ever set back, the
    /// log may pass that time more than once, and this finds one of those places.
    fn first_since(&self, store: &Store, time: SystemTime) -> Result<u64> {
        let date = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let (mut low, mut high) = (self.first, self.next);
        while low < high {
            let middle = self.segment(store, low.midpoint(high))?;
            if middle.date < date { low = middle.offsets().end } else { high = middle.first.offset }
        }
        Ok(low)
    }

    /// Fills the turn of a consumer that peeks, straight from the log.
    pub(super) fn peek(&self, tx: &Txn, scan: &mut Scan, turn: &mut Turn) -> Result<()> {
        let mut next = scan.in_log.unwrap_or_default().max(self.first);
        while next < self.next && !turn.is_over() {
            let segment = self.segment(&tx.store, next)?;
            if segment.life.is_over(tx.now) {
                turn.spend(0);
                next = segment.offsets().end;
                continue;
            }
            let messages = segment.body_messages(&tx.store)?;
            while next < segment.offsets().end && !turn.is_over() {
                let stored = &messages[segment.body_index(next)];
                let subject = segment.subject(stored);
                let is_wanted = scan.lets_through(&subject);
                turn.spend(subject.work());
                if is_wanted {
                    let place = Place { queue: self.name.clone(), priority: IN_ORDER, offset: next };
                    let message = segment.first.message(next - segment.first.offset, stored, &segment.source);
                    turn.give(Lease::new(place, tx.epoch, 0), message);
                } else {
                    turn.spend_bytes(stored.content.size());
                }
                next += 1;
            }
        }
        scan.in_log = Some(next);
        Ok(())
    }
}
