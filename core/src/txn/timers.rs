//! Timers that survive a restart. There may be one for every stored parcel, so they are rows, sorted by time, and
//! memory has only the time of the next. `Core` pops the timers that are due.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Place, Topic, wire};
use waypost_routing::{SiteName, Time};

use super::Txn;
use crate::model::{LaneId, LaneName, Result, Transfer};
use crate::store::{Key, Store, Table};

/// A moment on one of two time scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum When {
    /// A time on the site's own clock.
    Clock(Time),
    /// A date, as a time since 1970.
    Date(Duration),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Timer {
    /// The time to live of a parcel in the outbox ends. The parcel is named by its lane and first number.
    KeptExpires(LaneId, u64),
    /// The time to live of a parcel in a forward queue ends.
    CustodyExpires(Transfer),
    /// The time to live of a parcel ends at its destination, before the parcel has entered its mailbox.
    ArrivedExpires(LaneName, u64),
    /// The time to live of the run that starts at this place ends.
    RunExpires(Place),
    /// The time to live of a site's retained value for a topic ends.
    RetainedExpires(Topic, SiteName),
    /// A delayed message is due.
    Due(Place),
    /// A timed lease, or the pause between two attempts, is over.
    HoldEnds(Place),
    /// The messages of a parcel in the outbox reach the maximum delay of their contract.
    KeptOverdue(LaneId, u64),
}

impl When {
    /// The index of the moment's time scale, and the time on that scale.
    fn parts(self) -> (usize, Duration) {
        match self {
            Self::Clock(time) => (0, time.since(Time::ZERO)),
            Self::Date(date) => (1, date),
        }
    }

    fn key(self, timer: &Timer) -> Key {
        let (scale, at) = self.parts();
        key_at(scale, at).fixed(&wire::encode(timer))
    }
}

fn prefix(scale: usize) -> Key {
    Table::Timers.key().fixed(&[scale as u8])
}

/// The prefix of the timers that are due at one moment.
fn key_at(scale: usize, at: Duration) -> Key {
    prefix(scale).number(u64::try_from(at.as_micros()).unwrap_or(u64::MAX))
}

/// Finds when the first timer on each time scale is due.
pub(super) fn recover(store: &Store) -> Result<[Option<When>; 2]> {
    let first = |scale| store.lowest::<(When, Timer)>(&prefix(scale));
    Ok([first(0)?, first(1)?].map(|row| row.map(|(when, _)| when)))
}

impl Txn {
    pub(crate) fn set_timer(&mut self, when: When, timer: &Timer) {
        self.calendar.note_use_of_clock();
        self.store.put(when.key(timer), &(when, timer));
        let (scale, at) = when.parts();
        if self.next_timers[scale].is_none_or(|next| at < next.parts().1) {
            self.next_timers[scale] = Some(when);
        }
    }

    pub(crate) fn clear_timer(&mut self, when: When, timer: &Timer) {
        self.store.delete(when.key(timer));
    }

    /// Converts a moment to the site's clock.
    pub(crate) fn time_of(&self, when: When) -> Time {
        match when {
            When::Clock(time) => time,
            When::Date(date) => self.now + date.saturating_sub(self.date()),
        }
    }

    /// When a timer may next be due.
    pub(crate) fn next_timer(&self) -> Option<Time> {
        self.next_timers.into_iter().flatten().map(|when| self.time_of(when)).min()
    }

    /// Deletes and returns a timer that is due, if there is one.
    pub(crate) fn pop_timer(&mut self) -> Result<Option<Timer>> {
        for scale in 0..2 {
            let is_due = |when: &When| self.time_of(*when) <= self.now;
            let Some(next) = self.next_timers[scale].filter(is_due) else { continue };
            // Starting from the next time skips the rows whose deletion is not yet committed.
            let found = self.store.first::<(When, Timer)>(&prefix(scale), key_at(scale, next.parts().1))?;
            self.next_timers[scale] = found.as_ref().map(|(_, (when, _))| *when);
            if let Some((key, (_, timer))) = found.filter(|(_, (when, _))| self.time_of(*when) <= self.now) {
                self.store.delete(key);
                return Ok(Some(timer));
            }
        }
        Ok(None)
    }
}
