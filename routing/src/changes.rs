//! Tracks which paths may have changed, so that the agent need not route all its parcels again when one leaf flaps.

use std::collections::{BTreeMap, BTreeSet};

use crate::{SiteName, Time};

/// The paths that may have changed.
#[derive(Debug, PartialEq, Eq)]
pub enum PathChanges {
    /// Any path may have changed.
    All,
    /// Only the paths that end at these leaves may have changed.
    To(BTreeSet<SiteName>),
}

impl PathChanges {
    pub(crate) const NONE: Self = Self::To(BTreeSet::new());

    pub(crate) fn add(&mut self, leaf: &SiteName) {
        if let Self::To(leaves) = self {
            leaves.insert(leaf.clone());
        }
    }
}

/// When each path to a leaf that has been looked up will change by itself, as an outage grows or a contact is missed.
#[derive(Debug, Default)]
pub(crate) struct Reviews {
    by_leaf: BTreeMap<SiteName, Time>,
    by_time: BTreeSet<(Time, SiteName)>,
}

impl Reviews {
    /// Sets the time of a leaf's review, unless it has an earlier one.
    pub(crate) fn bring_forward(&mut self, leaf: &SiteName, at: Time) {
        if self.by_leaf.get(leaf).is_none_or(|&set| at < set) {
            self.cancel(leaf);
            self.by_leaf.insert(leaf.clone(), at);
            self.by_time.insert((at, leaf.clone()));
        }
    }

    pub(crate) fn cancel(&mut self, leaf: &SiteName) {
        if let Some((leaf, at)) = self.by_leaf.remove_entry(leaf) {
            self.by_time.remove(&(at, leaf));
        }
    }

    pub(crate) fn next(&self) -> Option<&(Time, SiteName)> {
        self.by_time.first()
    }
}
