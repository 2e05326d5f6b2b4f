//! Detects clones: two machines that run as the same site at once.
//!
//! Each machine keeps replacing the other's records with higher sequence numbers. A restarted site never returns to an
//! earlier epoch, so a page that keeps alternating between two epochs reveals a clone.

use std::collections::BTreeMap;

use crate::record::{Record, RecordKey};
use crate::{Epoch, SiteName};

/// How many times in a row a page must return to its previous epoch before a clone is reported. A restored site may be
/// overtaken once or twice by its own old records, and that must not count.
const SWITCHES: u32 = 4;

/// The epochs of the two machines that run as one site. Every site that sees both chooses the same one to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClonePair {
    /// The epoch that started first, by each machine's own clock.
    pub kept: Epoch,
    /// The other epoch. Its links are refused while the kept one is reachable.
    pub refused: Epoch,
    /// Whether the latest record is from the refused machine. If so, a path to the site may reach only that machine.
    pub is_unanswered: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Clones {
    /// For each page that has changed epoch: its previous epoch, and how many times in a row it has switched back.
    switches: BTreeMap<RecordKey, (Epoch, u32)>,
    pub(crate) found: BTreeMap<SiteName, ClonePair>,
    /// The cloned sites whose kept machine has issued a record since this list was last taken.
    pub(crate) heard: Vec<SiteName>,
}

impl Clones {
    /// Notes that `new` has replaced `old` as the record of a page of links.
    pub(crate) fn replaced(&mut self, old: &Record, new: &Record) {
        let (was, is) = (old.version.epoch, new.version.epoch);
        if self.found.get(&new.site).is_some_and(|pair| ![pair.kept, pair.refused].contains(&is)) {
            self.found.remove(&new.site);
        }
        if was != is {
            let (previous, count) = self.switches.entry(new.key()).or_insert((was, 0));
            let has_switched_back = *previous == is;
            *count = if has_switched_back { count.saturating_add(1) } else { 0 };
            *previous = was;
            if *count >= SWITCHES {
                let [kept, refused] =
                    if (old.started, was) < (new.started, is) { [was, is] } else { [is, was] };
                self.found.entry(new.site.clone()).or_insert(ClonePair {
                    kept,
                    refused,
                    is_unanswered: false,
                });
            }
        }
        if let Some(pair) = self.found.get_mut(&new.site) {
            pair.is_unanswered = pair.kept != is;
            if pair.kept == is {
                self.heard.push(new.site.clone());
            }
        }
    }

    pub(crate) fn forget(&mut self, site: &SiteName) {
        self.switches.retain(|key, _| key.0 != *site);
        self.found.remove(site);
    }
}
