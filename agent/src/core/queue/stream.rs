//! A stream's log: every message in the order of entry, kept until retention drops it, whoever has read it.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use waypost_config::filter::Subject;
use waypost_config::settings::Retention;
use waypost_mcl::{Lease, Offset, Place, QueueName, Refusal, wire};
use waypost_routing::Time;

use super::groups::IN_ORDER;
use super::log;
use super::run::Logged;
use super::scan::Scan;
use super::sharing::Share;
use super::turn::Turn;
use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::mailboxes::Entry;
use crate::core::parcel::{Letter, Life, Mailbox, Source};
use crate::core::salvage::Salvage;
use crate::core::store::{Key, Result, Table, damaged};

/// The most runs that are dropped at a time.
const TRIMMED: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Stream {
    pub(super) name: QueueName,
    /// Stored, so that a table which is taken out of the config takes no messages with it.
    pub(super) retention: Retention,
    /// The offsets that it has.
    pub(super) first: u64,
    pub(super) next: u64,
    pub(super) bytes: u64,
    pub(super) cost: u64,
}

/// A row of the log. It points to consecutive letters of a body.
#[derive(Serialize, Deserialize)]
pub(super) struct Stretch {
    pub(super) first: Logged,
    count: u32,
    pub(super) source: Source,
    pub(super) life: Life,
    pub(super) body: BodyId,
    /// The index, in the body, of its first message.
    start: u32,
    /// When it entered: on the site's clock, by which it is dropped, and as a date, by which it is found.
    entered: Time,
    date: Duration,
    bytes: u64,
    cost: u64,
    #[serde(deserialize_with = "wire::or_default")]
    share: Option<Share>,
}

/// What a letter counts for in a retention by size. An empty one must count too, or they would pile up for ever.
fn weight(letter: &Letter) -> u64 {
    letter.content.full_size().max(1) as u64
}

impl Stretch {
    pub(super) fn offsets(&self) -> Range<u64> {
        self.first.offset..self.first.offset + u64::from(self.count)
    }

    /// The index, in the body, of the letter at `offset`.
    pub(super) fn index(&self, offset: u64) -> usize {
        self.start as usize + (offset - self.first.offset) as usize
    }

    /// All the letters of its body.
    pub(super) fn letters(&self, cx: &mut Context) -> Result<Rc<Vec<Letter>>> {
        let letters = cx.bodies.letters(&cx.store, self.body)?;
        let is_whole = self.index(self.offsets().end) <= letters.len();
        is_whole.then_some(letters).ok_or_else(|| damaged(&Table::Logs.key(), "points past its body"))
    }
}

impl Stream {
    pub(super) fn new(name: QueueName, retention: Retention) -> Self {
        Self { name, retention, first: 0, next: 0, bytes: 0, cost: 0 }
    }

    pub(super) fn key(&self) -> Key {
        Table::Streams.key().name(self.name.as_str())
    }

    pub(super) fn save(&self, cx: &mut Context) {
        cx.store.put(self.key(), self);
    }

    fn log_key(&self) -> Key {
        Table::Logs.key().name(self.name.as_str())
    }

    /// The row of an offset that it has. Rows are keyed by their end, so a search from there finds it.
    pub(super) fn stretch(&self, cx: &Context, offset: u64) -> Result<Stretch> {
        let from = self.log_key().number(offset + 1);
        let found = cx.store.first::<Stretch>(&self.log_key(), from.clone())?.map(|(_, stretch)| stretch);
        found.filter(|it| it.offsets().contains(&offset)).ok_or_else(|| damaged(&from, "is missing"))
    }

    /// Returns the offset of the first message.
    pub(super) fn append(&mut self, cx: &mut Context, entry: Entry<'_>) -> Result<u64> {
        cx.calendar.note_use_of_clock();
        let stretch = Stretch {
            share: Share::of(&entry),
            first: Logged { offset: self.next, priority: entry.priority },
            count: entry.letters.len() as u32,
            source: entry.source,
            life: entry.life,
            body: entry.body,
            start: entry.start,
            entered: cx.now,
            date: cx.router.date(cx.now),
            bytes: entry.letters.iter().map(weight).sum(),
            cost: log::cost(entry.letters),
        };
        self.next = stretch.offsets().end;
        self.bytes += stretch.bytes;
        self.cost += stretch.cost;
        cx.charge(&cx.local(Mailbox::Queue(self.name.clone())), stretch.cost);
        stretch.share.map_or(Ok(()), |share| share.join(cx))?;
        cx.store.put(self.log_key().number(self.next), &stretch);
        self.save(cx);
        Ok(stretch.first.offset)
    }

    /// Stores what is left of one in a damaged store. Returns the offset of its next message.
    pub(super) fn salvage(salvage: &mut Salvage<'_>, name: QueueName) -> Result<u64> {
        let mut stream = Self::new(name, Retention::default());
        let old = salvage.old.get::<Self>(&stream.key());
        let (mut last, mut saved) = (None, 0);
        for (key, stretch) in salvage.old.rows::<Stretch>(stream.log_key()) {
            if salvage.letters(stretch.body)?.is_some() {
                salvage.saw(stretch.entered);
                stream.pass_to(&mut salvage.cx, last, stretch.first.offset);
                stream.next = stretch.offsets().end;
                (stream.bytes, stream.cost) = (stream.bytes + stretch.bytes, stream.cost + stretch.cost);
                salvage.cx.store.put(key, &stretch);
                stretch.share.map(|share| share.record(&mut salvage.cx)).transpose()?;
                (saved, last) = (saved + u64::from(stretch.count), Some(stretch));
                salvage.pace()?;
            }
        }
        if let Some(old) = &old {
            stream.retention = old.retention;
            stream.pass_to(&mut salvage.cx, last, old.next);
        }
        stream.save(&mut salvage.cx);
        salvage.count(format!("in stream {}", stream.name), saved, old.map(|old| old.next - old.first));
        Ok(stream.next)
    }

    /// A log has no holes, so lost offsets become a row that has expired, which every reader passes over.
    fn pass_to(&mut self, cx: &mut Context, last: Option<Stretch>, next: u64) {
        let Some(last) = last else { return (self.first, self.next) = (next, next) };
        while self.next < next {
            // Numbered bodies have still to be salvaged, and a handle is none of their numbers.
            let body = cx.bodies.new_handle(cx.epoch);
            cx.store.put_bytes(body.key(Table::Bodies), Letter::write_all(&[]));
            let hole = Stretch {
                first: Logged { offset: self.next, ..last.first },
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
            cx.store.put(self.log_key().number(self.next), &hole);
        }
    }

    /// By how many bytes it is over its retention.
    pub(super) fn surplus(&self) -> u64 {
        self.retention.bytes.map_or(0, |max| self.bytes.saturating_sub(max))
    }

    /// Drops some of what is beyond its retention. Returns when there will be more to drop, if nothing enters.
    pub(super) fn trim(&mut self, cx: &mut Context) -> Result<Option<Time>> {
        for _ in 0..TRIMMED {
            if self.first == self.next {
                return Ok(None);
            }
            let oldest = self.stretch(cx, self.first)?;
            let ends = self.retention.time.map(|time| oldest.entered + time);
            let is_last = oldest.offsets().end == self.next;
            let has_ended = ends.is_some_and(|end| end <= cx.now);
            if !has_ended && (is_last || oldest.bytes > self.surplus()) {
                let emptied = self.surplus() > 0 && self.shorten(cx, oldest)?;
                if !emptied {
                    return Ok(ends);
                }
            } else {
                self.drop_stretch(cx, &oldest)?;
            }
        }
        Ok(Some(cx.now))
    }

    /// Drops as many messages of the oldest row as its size demands. Returns whether that was all of them.
    fn shorten(&mut self, cx: &mut Context, mut oldest: Stretch) -> Result<bool> {
        let letters = oldest.letters(cx)?;
        while self.surplus() > 0 && oldest.count > 0 && self.first + 1 < self.next {
            let bytes = weight(&letters[oldest.start as usize]);
            (self.first, self.bytes) = (self.first + 1, self.bytes - bytes);
            (oldest.first.offset, oldest.bytes) = (self.first, oldest.bytes - bytes);
            (oldest.start, oldest.count) = (oldest.start + 1, oldest.count - 1);
        }
        if oldest.count == 0 {
            return self.drop_stretch(cx, &oldest).map(|()| true);
        }
        cx.store.put(self.log_key().number(oldest.offsets().end), &oldest);
        self.save(cx);
        Ok(false)
    }

    fn drop_stretch(&mut self, cx: &mut Context, oldest: &Stretch) -> Result<()> {
        self.first = oldest.offsets().end;
        self.bytes -= oldest.bytes;
        self.cost -= oldest.cost;
        oldest.share.map_or(Ok(()), |share| share.leave(cx))?;
        cx.room.refund(&cx.local(Mailbox::Queue(self.name.clone())), oldest.cost);
        cx.store.delete(self.log_key().number(self.first));
        self.save(cx);
        cx.bodies.release(&mut cx.store, oldest.body)
    }

    /// Drops some of its oldest messages, whatever its retention. Returns how many.
    pub(super) fn purge(&mut self, cx: &mut Context) -> Result<u64> {
        let was = self.first;
        for _ in 0..TRIMMED {
            if self.first < self.next {
                let oldest = self.stretch(cx, self.first)?;
                self.drop_stretch(cx, &oldest)?;
            }
        }
        Ok(self.first - was)
    }

    pub(super) fn locate(&self, cx: &Context, offset: Offset) -> Result<std::result::Result<u64, Refusal>> {
        Ok(Ok(match offset {
            Offset::At(offset) if offset > self.next => return Ok(Err(Refusal::OffsetAhead(self.next))),
            Offset::At(offset) => offset.max(self.first),
            Offset::Time(time) => {
                self.first_since(cx, time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())?
            }
            Offset::End => self.next,
            _ => self.first,
        }))
    }

    /// If the site's date was ever set back, this finds one of the places at which the log passes `date`.
    fn first_since(&self, cx: &Context, date: Duration) -> Result<u64> {
        let (mut low, mut high) = (self.first, self.next);
        while low < high {
            let middle = self.stretch(cx, low.midpoint(high))?;
            if middle.date < date { low = middle.offsets().end } else { high = middle.first.offset }
        }
        Ok(low)
    }

    /// Shows the next messages to a consumer that only looks.
    pub(super) fn peek(&self, cx: &mut Context, scan: &mut Scan, turn: &mut Turn) -> Result<()> {
        let mut next = scan.in_log.unwrap_or_default().max(self.first);
        while next < self.next && !turn.is_over() {
            let stretch = self.stretch(cx, next)?;
            if stretch.life.is_over(cx.now) {
                turn.spend(0);
                next = stretch.offsets().end;
                continue;
            }
            let (letters, Stretch { first, source, .. }) = (stretch.letters(cx)?, &stretch);
            while next < stretch.offsets().end && !turn.is_over() {
                let letter = &letters[stretch.index(next)];
                let subject =
                    Subject::new(&letter.content, first.priority, &source.origin, letter.topic.as_ref());
                let is_wanted = scan.lets_through(&subject);
                turn.spend(subject.work());
                if is_wanted {
                    let place = Place { queue: self.name.clone(), priority: IN_ORDER, offset: next };
                    turn.give(
                        Lease::new(place, cx.epoch, 0),
                        first.message(next - first.offset, letter, source),
                    );
                } else {
                    turn.spend_bytes(letter.content.size());
                }
                next += 1;
            }
        }
        scan.in_log = Some(next);
        Ok(())
    }
}
