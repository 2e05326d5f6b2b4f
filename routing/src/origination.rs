//! Decides when each of a site's own pages gets a new record, and with which sequence number.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::page::Page;
use crate::{Backoff, Time};

/// The pause between two records of one page. It grows while the page keeps changing, so that neither a flapping link
/// nor a clone can keep the mesh busy.
const PAUSE: Backoff = Backoff { first: Duration::from_millis(20), longest: Duration::from_secs(4) };

/// The state of one page after its last record.
#[derive(Debug, Default)]
struct PageState {
    /// The highest sequence number that the page is known to have had.
    sequence: u64,
    pause: Duration,
    not_before: Time,
}

/// The sequence numbers and pacing of a set of pages.
#[derive(Debug, Default)]
pub(crate) struct Origination {
    last: BTreeMap<Page, PageState>,
    /// The pages whose last record is out of date, each after the earliest time for its next record.
    stale: BTreeSet<(Time, Page)>,
}

impl Origination {
    pub(crate) fn mark_stale(&mut self, page: Page) {
        self.stale.insert((self.last.entry(page).or_default().not_before, page));
    }

    pub(crate) fn mark_all_stale(&mut self) {
        self.stale.extend(self.last.iter().map(|(&page, last)| (last.not_before, page)));
    }

    /// Notes that the page had this sequence number in another epoch, so that its next record gets a higher one.
    pub(crate) fn skip_past(&mut self, page: Page, sequence: u64) {
        let last = self.last.entry(page).or_default();
        last.sequence = last.sequence.max(sequence);
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.stale.first().map(|&(due, _)| due)
    }

    /// Takes a stale page whose pause has passed, with the sequence number for its new record.
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<(Page, u64)> {
        self.next_due().filter(|&due| due <= now)?;
        let (_, page) = self.stale.pop_first()?;
        let last = self.last.entry(page).or_default();
        let has_been_quiet = now.since(last.not_before) > last.pause;
        last.pause = if has_been_quiet { PAUSE.first } else { PAUSE.next(last.pause) };
        last.not_before = now + last.pause;
        last.sequence = last.sequence.saturating_add(1);
        Some((page, last.sequence))
    }
}
