//! Timers that outlive the agent. There may be one for every stored parcel, so only the next is in memory.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Place, Topic, wire};
use waypost_routing::{SiteName, Time};

use super::context::Context;
use super::inbox::LaneName;
use super::parcel::LaneId;
use super::relay::Transfer;
use super::store::{Key, Result, Store, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum When {
    /// On the site's own clock.
    Clock(Time),
    /// As a time since 1970.
    Date(Duration),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Alarm {
    /// A parcel's time to live ends: at its origin, by its lane and first number; on a ticket; or at its
    /// destination before it has entered.
    KeptExpires(LaneId, u64),
    TicketExpires(Transfer),
    ArrivedExpires(LaneName, u64),
    /// That of the run which starts at this place.
    RunExpires(Place),
    /// That of the value which a site has retained of a topic.
    RetainedExpires(Topic, SiteName),
    /// A delayed message is due.
    Due(Place),
    /// A timed lease, or the pause between two attempts, is over.
    HoldEnds(Place),
}

impl When {
    /// Its index in [`Alarms::next`], and the time on that scale.
    fn parts(self) -> (usize, Duration) {
        match self {
            Self::Clock(time) => (0, time.since(Time::ZERO)),
            Self::Date(date) => (1, date),
        }
    }

    fn key(self, alarm: &Alarm) -> Key {
        let (scale, at) = self.parts();
        prefix(scale).number(u64::try_from(at.as_micros()).unwrap_or(u64::MAX)).fixed(&wire::encode(alarm))
    }
}

fn prefix(scale: usize) -> Key {
    Table::Alarms.key().fixed(&[scale as u8])
}

fn first(store: &Store, scale: usize) -> Result<Option<(Key, (When, Alarm))>> {
    store.first(&prefix(scale), prefix(scale))
}

/// For each scale of time, a moment before which no alarm is due.
pub(crate) struct Alarms {
    next: [Option<When>; 2],
}

impl Alarms {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        let next = |scale| first(store, scale).map(|first| first.map(|(_, (when, _))| when));
        Ok(Self { next: [next(0)?, next(1)?] })
    }
}

impl Context {
    pub(crate) fn set_alarm(&mut self, when: When, alarm: &Alarm) {
        self.calendar.note_use_of_clock();
        self.store.put(when.key(alarm), &(when, alarm));
        let (scale, at) = when.parts();
        if self.alarms.next[scale].is_none_or(|next| at < next.parts().1) {
            self.alarms.next[scale] = Some(when);
        }
    }

    pub(crate) fn clear_alarm(&mut self, when: When, alarm: &Alarm) {
        self.store.delete(when.key(alarm));
    }

    /// The moment on the site's clock.
    pub(crate) fn time_of(&self, when: When) -> Time {
        match when {
            When::Clock(time) => time,
            When::Date(date) => self.now + date.saturating_sub(self.router.date(self.now)),
        }
    }

    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.alarms.next.into_iter().flatten().map(|when| self.time_of(when)).min()
    }

    pub(crate) fn pop_alarm(&mut self) -> Result<Option<Alarm>> {
        for scale in 0..2 {
            if self.alarms.next[scale].is_none_or(|next| self.time_of(next) > self.now) {
                continue;
            }
            // Starting there skips the rows that have been deleted and not yet committed.
            let (_, from) = self.alarms.next[scale].map_or((0, Duration::ZERO), When::parts);
            let from = prefix(scale).number(u64::try_from(from.as_micros()).unwrap_or(u64::MAX));
            let found = self.store.first::<(When, Alarm)>(&prefix(scale), from)?;
            self.alarms.next[scale] = found.as_ref().map(|(_, (when, _))| *when);
            if let Some((key, (_, alarm))) = found.filter(|(_, (when, _))| self.time_of(*when) <= self.now) {
                self.store.delete(key);
                return Ok(Some(alarm));
            }
        }
        Ok(None)
    }
}
