//! Where each message that this site has sent is to be found, by its id.
//!
//! A row covers a run of ids that lie one after another, so a steady sender costs few rows. Of a message for
//! several, that row lists the queues, and each copy has rows of its own.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Address, Failure, MessageId, Place};
use waypost_routing::{Epoch, SiteName, Time};

use super::context::Context;
use super::losses;
use super::outbox::Gaps;
use super::parcel::LaneId;
use super::salvage::Salvage;
use super::store::{Key, Result, Table};

/// How long a row is kept once its messages are settled.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Position {
    /// At this number of a lane. A lane that is not in the outbox is settled.
    Lane(LaneId, u64),
    /// In a queue of this site, or done with there.
    Queue(Place),
    Failed(Failure),
    /// It is for several queues. If it is `retained`, later subscriptions may get it too.
    Copies {
        queues: Rc<[Address]>,
        published: bool,
        retained: bool,
    },
}

impl Position {
    fn later(&self, places: u64) -> Self {
        match self {
            Self::Lane(lane, number) => Self::Lane(*lane, number + places),
            Self::Queue(place) => Self::Queue(Place { offset: place.offset + places, ..place.clone() }),
            Self::Failed(_) | Self::Copies { .. } => self.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sent {
    /// The queue, if it tells of one of several copies.
    copy: Option<Address>,
    epoch: Epoch,
    first: u64,
    pub(crate) count: u64,
    /// Where they are going, or where they failed.
    pub(crate) site: SiteName,
    /// That of the first.
    pub(crate) position: Position,
    /// When its day starts. For messages with dedup ids that lies ahead, so that the row lasts as long as the ids do.
    kept_from: Time,
}

/// How much of a message has been lost with a store.
pub(crate) enum Lost {
    Nothing,
    All,
    /// It was for several queues, and these have lost their copies.
    Copies(Vec<Address>),
}

fn prefix(copy: Option<&Address>, epoch: Epoch) -> Key {
    let key = Table::Sent.key().epoch(epoch);
    match copy {
        Some(to) => key.fixed(&[1]).address(to),
        None => key.fixed(&[0]),
    }
}

impl Sent {
    fn end(&self) -> u64 {
        self.first + self.count
    }

    /// Keyed by their end, so that a search from any id finds the row that holds it.
    fn key(&self) -> Key {
        prefix(self.copy.as_ref(), self.epoch).number(self.end())
    }

    fn at_or_above(cx: &Context, prefix: &Key, counter: u64) -> Result<Option<Self>> {
        let found = cx.store.first(prefix, prefix.clone().number(counter.saturating_add(1)))?;
        Ok(found.map(|(_, sent)| sent))
    }

    /// The part of it from `counter` on.
    fn from(&self, counter: u64) -> Self {
        let skipped = counter - self.first;
        Self {
            first: counter,
            count: self.count - skipped,
            position: self.position.later(skipped),
            ..self.clone()
        }
    }

    fn save(&self, cx: &mut Context) {
        if self.count > 0 {
            cx.store.put(self.key(), self);
        }
    }

    /// The run that starts with this message, as far as its row goes.
    pub(crate) fn find(cx: &Context, id: &MessageId, copy: Option<&Address>) -> Result<Option<Self>> {
        let found = Self::at_or_above(cx, &prefix(copy, id.epoch()), id.counter())?;
        Ok(found
            .filter(|sent| sent.first <= id.counter() && *id.origin() == cx.site)
            .map(|sent| sent.from(id.counter())))
    }

    /// Says where so many messages from `first` on are now, if they are this site's.
    pub(crate) fn record(
        cx: &mut Context,
        (first, count): (&MessageId, u64),
        copy: Option<&Address>,
        site: &SiteName,
        position: Position,
        kept_from: Time,
    ) -> Result<()> {
        if *first.origin() != cx.site {
            return Ok(());
        }
        let (epoch, first) = (first.epoch(), first.counter());
        let prefix = prefix(copy, epoch);
        let mut new =
            Self { copy: copy.cloned(), epoch, first, count, site: site.clone(), position, kept_from };
        while let Some(old) = Self::at_or_above(cx, &prefix, first)?.filter(|old| old.first < new.end()) {
            cx.store.delete(old.key());
            new.kept_from = new.kept_from.max(old.kept_from);
            old.from(new.end().min(old.end())).save(cx);
            Self { count: first.saturating_sub(old.first), ..old }.save(cx);
        }
        let continues =
            |before: &Self| before.site == *site && before.position.later(before.count) == new.position;
        if let Some(before) = cx.store.get::<Self>(&prefix.number(first))?.filter(continues)
            && before.count < 64 * BATCH as u64
        {
            cx.store.delete(before.key());
            new = Self {
                count: before.count + count,
                kept_from: before.kept_from.max(new.kept_from),
                ..before
            };
        }
        new.save(cx);
        Ok(())
    }

    /// Says where a message is now, or its copy that was for `was` and is for `is`.
    pub(crate) fn moved(
        cx: &mut Context,
        id: &MessageId,
        (was, is): (&Address, &Address),
        position: Position,
    ) -> Result<()> {
        let site =
            if let Position::Lane(..) = position { is.site().unwrap_or(&cx.site) } else { &cx.site }.clone();
        let Some(Self { position: Position::Copies { queues, published, retained }, site: here, .. }) =
            Self::find(cx, id, None)?
        else {
            return Self::record(cx, (id, 1), None, &site, position, cx.now);
        };
        if was != is {
            let queues = queues.iter().map(|copy| if copy == was { is } else { copy }).cloned().collect();
            Self::record(cx, (id, 1), None, &here, Position::Copies { queues, published, retained }, cx.now)?;
        }
        Self::record(cx, (id, 1), Some(is), &site, position, cx.now)
    }

    /// The first of its messages, from `counter` on, whose number in its lane is one of `numbers`.
    pub(crate) fn first_among(
        &self,
        cx: &Context,
        numbers: &RangeSet<u64>,
        counter: u64,
    ) -> Option<MessageId> {
        let Position::Lane(_, first) = self.position else { return None };
        let own = first + counter.saturating_sub(self.first)..first + self.count;
        let found = numbers.overlapping(&own).next().filter(|_| !own.is_empty())?.start.max(own.start);
        Some(MessageId::new(cx.site.clone(), self.epoch, self.first + (found - first)))
    }

    /// Says that the destination has lost one of the row's messages.
    pub(crate) fn mark_lost(&self, cx: &mut Context, id: &MessageId) -> Result<()> {
        Self::record(cx, (id, 1), self.copy.as_ref(), &self.site, Position::Failed(Failure::Lost), cx.now)
    }

    pub(crate) fn lost(cx: &Context, id: &MessageId) -> Result<Lost> {
        let position = |copy| Self::find(cx, id, copy).map(|sent| sent.map(|sent| sent.position));
        let copies = match position(None)? {
            Some(Position::Failed(Failure::Lost)) => return Ok(Lost::All),
            // A retained value is replayed to a queue that has lost it, unless a newer one has replaced it.
            Some(Position::Copies { queues, retained: false, .. }) => queues,
            _ => return Ok(Lost::Nothing),
        };
        let mut lost = Vec::new();
        for copy in copies.iter() {
            if Self::find(cx, id, Some(copy))?
                .is_some_and(|it| it.position == Position::Failed(Failure::Lost))
            {
                lost.push(copy.clone());
            }
        }
        Ok(if lost.is_empty() { Lost::Nothing } else { Lost::Copies(lost) })
    }

    /// Keeps the row of a message for another day.
    pub(crate) fn keep(cx: &mut Context, id: &MessageId) -> Result<()> {
        if let Some(sent) = Self::at_or_above(cx, &prefix(None, id.epoch()), id.counter())? {
            let key = sent.key();
            sent.sweep(cx, key, true);
        }
        Ok(())
    }

    /// Whether any row is left that tells of these copies of its messages.
    pub(crate) fn has_rows_for(&self, cx: &Context, copies: &[Address]) -> Result<bool> {
        for copy in copies {
            let row = Self::at_or_above(cx, &prefix(Some(copy), self.epoch), self.first)?;
            if row.is_some_and(|row| row.first < self.end()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Deletes the row if its time is up. That starts once its messages are no longer `in_use`.
    pub(crate) fn sweep(self, cx: &mut Context, key: Key, in_use: bool) {
        let idle = cx.now.since(self.kept_from);
        if !in_use && idle >= KEPT_FOR + KEPT_FOR / 2 {
            cx.store.delete(key);
        } else if in_use && idle >= KEPT_FOR / 3 {
            Self { kept_from: cx.now, ..self }.save(cx);
        }
    }
}

/// This site's messages that a damaged store has lost, and that may not have arrived.
#[derive(Default)]
pub(super) struct Doubtful(BTreeMap<Epoch, RangeSet<u64>>);

impl Doubtful {
    pub(super) fn contains(&self, id: &MessageId) -> bool {
        self.0.get(&id.epoch()).is_some_and(|counters| counters.contains(&id.counter()))
    }
}

/// Marks those as lost, since a message that its lane does not hold would pass for delivered.
pub(super) fn salvage(salvage: &mut Salvage<'_>, gaps: &Gaps) -> Result<Doubtful> {
    let mut doubtful = Doubtful::default();
    for (_, sent) in salvage.old.rows::<Sent>(Table::Sent.key()) {
        let (all, mut lost) = (sent.first..sent.end(), RangeSet::new());
        if let Position::Lane(lane, first) = sent.position {
            let numbers = first..first + sent.count;
            let counter = |number: u64| sent.first + (number.clamp(numbers.start, numbers.end) - first);
            match gaps.get(&lane) {
                Some(gaps) => {
                    lost.extend(gaps.overlapping(&numbers).map(|gap| counter(gap.start)..counter(gap.end)))
                }
                // A lane with no row is settled, but only if it surely has none.
                None if salvage.old.lacks(&Table::Lanes.key().lane(lane)) => {}
                None => lost.insert(all.clone()),
            }
        }
        for kept in lost.gaps(&all) {
            Sent { count: kept.end - kept.start, ..sent.from(kept.start) }.save(&mut salvage.cx);
        }
        for lost in lost {
            let position = Position::Failed(Failure::Lost);
            Sent { count: lost.end - lost.start, position, ..sent.from(lost.start) }.save(&mut salvage.cx);
            losses::note_own(&mut salvage.cx);
            let first = MessageId::new(salvage.cx.site.clone(), sent.epoch, lost.start);
            salvage.findings.doubtful.push((first, lost.end - lost.start, sent.site.clone()));
            doubtful.0.entry(sent.epoch).or_default().insert(lost);
        }
        salvage.pace()?;
    }
    Ok(doubtful)
}
