//! Takes the entries of finished messages out of the ledger, so that a long run needs little memory for each message.
//!
//! An entry is retired only when its message is on no disk. If the message were delivered again, it would match no entry, which
//! is a violation too.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::{Entry, Ledger, Serial};

/// The entries, by the numbers of their serials. A retired entry leaves a gap.
#[derive(Debug, Default)]
pub(super) struct Entries {
    all: Vec<Option<Box<Entry>>>,
    pub(super) retired: usize,
}

impl Entries {
    /// The number of entries, including the retired ones.
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.all.push(Some(entry.into()));
    }

    pub(super) fn get(&self, index: usize) -> Option<&Entry> {
        self.all.get(index)?.as_deref()
    }

    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut Entry> {
        self.all.get_mut(index)?.as_deref_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.all.iter().filter_map(Option::as_deref)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.all.iter_mut().filter_map(Option::as_deref_mut)
    }

    pub(super) fn with_serials(&self) -> impl Iterator<Item = (Serial, &Entry)> {
        self.all.iter().enumerate().filter_map(|(index, entry)| Some((Serial(index), entry.as_deref()?)))
    }

    pub(super) fn with_serials_mut(&mut self) -> impl Iterator<Item = (Serial, &mut Entry)> {
        self.all
            .iter_mut()
            .enumerate()
            .filter_map(|(index, entry)| Some((Serial(index), entry.as_deref_mut()?)))
    }
}

impl Index<usize> for Entries {
    type Output = Entry;

    fn index(&self, index: usize) -> &Entry {
        self.get(index).expect("nothing refers to a retired entry")
    }
}

impl IndexMut<usize> for Entries {
    fn index_mut(&mut self, index: usize) -> &mut Entry {
        self.get_mut(index).expect("nothing refers to a retired entry")
    }
}

impl Entry {
    /// Whether a message for one queue had been delivered and answered by a time, and has been settled.
    fn was_finished_by(&self, time: Duration) -> bool {
        let last_step = if self.options.reply_to.is_some() { self.answered } else { self.delivered };
        let is_settled = self.accepted.is_some() && self.ended.is_some() && !self.is_being_settled;
        is_settled && !self.recipients.are_several() && last_step.is_some_and(|at| at < time)
    }
}

impl Ledger {
    /// The number of entries that have not been retired.
    pub(crate) fn kept(&self) -> usize {
        self.entries.len() - self.entries.retired
    }

    /// Retires the entries of the messages that had finished by a time, and are not in `stored`. Shows each to `visit`.
    pub(crate) fn retire(&mut self, by: Duration, stored: &BTreeSet<Serial>, mut visit: impl FnMut(&Entry)) {
        // The last message of each lane stays, so that an earlier one which arrives after it is still found out.
        let last =
            BTreeSet::from_iter(self.offsets.values().filter_map(|lane| Some(lane.last_key_value()?.1.0)));
        let is_needed = |entry: &Entry| stored.contains(&entry.mark) || last.contains(&entry.mark);
        for slot in &mut self.entries.all {
            if let Some(entry) = slot.take_if(|entry| entry.was_finished_by(by) && !is_needed(entry)) {
                self.entries.retired += 1;
                visit(&entry);
            }
        }
        let is_kept = |serial: Serial| self.entries.get(serial.0).is_some();
        self.ids.retain(|_, serial| is_kept(*serial));
        self.attempts.retain(|serial, _| is_kept(*serial));
        self.offsets.values_mut().for_each(|lane| lane.retain(|_, (serial, _)| is_kept(*serial)));
        self.turns.retain_in_queues(is_kept);
    }
}
