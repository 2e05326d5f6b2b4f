//! Where each message that this site has sent is to be found, by its id.
//!
//! A row covers a run of ids that lie one after another, so a steady sender costs few rows.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Failure, MessageId, Place};
use waypost_routing::{Epoch, SiteName, Time};

use super::context::Context;
use super::parcel::LaneId;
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
}

impl Position {
    fn later(&self, places: u64) -> Self {
        match self {
            Self::Lane(lane, number) => Self::Lane(*lane, number + places),
            Self::Queue(place) => Self::Queue(Place { offset: place.offset + places, ..place.clone() }),
            Self::Failed(_) => self.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sent {
    epoch: Epoch,
    first: u64,
    pub(crate) count: u64,
    /// Where they are going, or where they failed.
    pub(crate) site: SiteName,
    /// That of the first.
    pub(crate) position: Position,
    written: Time,
}

/// Keyed by their end, so that a search from any id finds the row that holds it.
fn key(epoch: Epoch, end: u64) -> Key {
    Table::Sent.key().epoch(epoch).number(end)
}

impl Sent {
    fn end(&self) -> u64 {
        self.first + self.count
    }

    fn at_or_above(cx: &Context, epoch: Epoch, counter: u64) -> Result<Option<Self>> {
        let found = cx.store.first(&Table::Sent.key().epoch(epoch), key(epoch, counter.saturating_add(1)))?;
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
            cx.store.put(key(self.epoch, self.end()), self);
        }
    }

    /// The run that starts with this message, as far as its row goes.
    pub(crate) fn find(cx: &Context, id: &MessageId) -> Result<Option<Self>> {
        let found = Self::at_or_above(cx, id.epoch(), id.counter())?;
        Ok(found
            .filter(|sent| sent.first <= id.counter() && *id.origin() == cx.site)
            .map(|sent| sent.from(id.counter())))
    }

    /// Says where so many messages from `first` on are now, if they are this site's.
    pub(crate) fn record(
        cx: &mut Context,
        first: &MessageId,
        count: u64,
        site: &SiteName,
        position: Position,
    ) -> Result<()> {
        if *first.origin() != cx.site {
            return Ok(());
        }
        let (epoch, first) = (first.epoch(), first.counter());
        let mut new = Self { epoch, first, count, site: site.clone(), position, written: cx.now };
        while let Some(old) = Self::at_or_above(cx, epoch, first)?.filter(|old| old.first < new.end()) {
            cx.store.delete(key(epoch, old.end()));
            old.from(new.end().min(old.end())).save(cx);
            Self { count: first.saturating_sub(old.first), ..old }.save(cx);
        }
        let continues =
            |before: &Self| before.site == *site && before.position.later(before.count) == new.position;
        if let Some(before) = cx.store.get::<Self>(&key(epoch, first))?.filter(continues)
            && before.count < 64 * BATCH as u64
        {
            cx.store.delete(key(epoch, first));
            new = Self { count: before.count + count, written: cx.now, ..before };
        }
        new.save(cx);
        Ok(())
    }

    /// Deletes the row if its time is up. That starts once its messages are no longer `in_use`.
    pub(crate) fn sweep(self, cx: &mut Context, key: Key, in_use: bool) {
        let idle = cx.now.since(self.written);
        if !in_use && idle >= KEPT_FOR + KEPT_FOR / 2 {
            cx.store.delete(key);
        } else if in_use && idle >= KEPT_FOR / 3 {
            Self { written: cx.now, ..self }.save(cx);
        }
    }
}
