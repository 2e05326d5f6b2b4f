//! Which of a relay's connected leaves are kept informed of which advertisements.
//!
//! Every leaf is sent the advertisements of relays. It is sent those of another leaf only if it *follows* that leaf. It
//! follows each site whose advertisements it holds, so that whatever it holds stays current, and whatever else the
//! agent has it follow. A leaf of release 0.1.0 follows everything. This state ends with the leaf's connection.

use std::collections::{BTreeMap, BTreeSet};

use crate::SiteName;
use crate::lsdb::Lsdb;
use crate::record::{Record, SignedRecord};

/// Advertisements that a leaf is sent only if it follows them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feed {
    /// The advertisements of one leaf.
    Site(SiteName),
    /// The names of all leaves.
    Names,
    /// The names and the advertisements of all leaves.
    Everything,
}

impl Feed {
    /// The feed that has a page of advertisements, or `None` if every leaf is sent the page.
    pub(crate) fn of(record: &Record) -> Option<Self> {
        if record.leaf {
            Some(Self::Site(record.site.clone()))
        } else {
            record.has_only_names().then_some(Self::Names)
        }
    }

    pub(crate) fn records<'a>(&self, lsdb: &'a Lsdb) -> Vec<&'a SignedRecord> {
        match self {
            Self::Site(site) => lsdb.advertisements_of(site).filter(|it| it.record.leaf).collect(),
            Self::Names => lsdb.names().collect(),
            Self::Everything => {
                let pages = lsdb.iter().filter(|it| it.record.page.is_advertising());
                pages.filter(|it| Self::of(&it.record).is_some()).collect()
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Followers {
    /// Every connected leaf, and what it follows.
    by_leaf: BTreeMap<SiteName, BTreeSet<Feed>>,
    by_feed: BTreeMap<Feed, BTreeSet<SiteName>>,
}

impl Followers {
    /// Adds a leaf that follows nothing yet.
    pub(crate) fn add(&mut self, leaf: &SiteName) {
        self.by_leaf.entry(leaf.clone()).or_default();
    }

    /// Removes a leaf. Returns whether it was connected.
    pub(crate) fn remove(&mut self, leaf: &SiteName) -> bool {
        let Some(feeds) = self.by_leaf.remove(leaf) else { return false };
        for feed in feeds {
            if self.by_feed.get_mut(&feed).is_some_and(|leaves| leaves.remove(leaf) && leaves.is_empty()) {
                self.by_feed.remove(&feed);
            }
        }
        true
    }

    /// Has a connected leaf follow a feed. Returns whether the leaf may lack the feed's records.
    pub(crate) fn follow(&mut self, leaf: &SiteName, feed: Feed) -> bool {
        let Some(feeds) = self.by_leaf.get_mut(leaf) else { return false };
        let has_everything = feeds.contains(&Feed::Everything);
        let is_new = !has_everything && feeds.insert(feed.clone());
        if is_new {
            self.by_feed.entry(feed).or_default().insert(leaf.clone());
        }
        is_new
    }

    /// Whether a leaf follows this very feed, and not just one that includes it.
    pub(crate) fn has(&self, leaf: &SiteName, feed: &Feed) -> bool {
        self.by_leaf.get(leaf).is_some_and(|feeds| feeds.contains(feed))
    }

    pub(crate) fn feeds(&self, leaf: &SiteName) -> impl Iterator<Item = &Feed> + use<'_> {
        self.by_leaf.get(leaf).into_iter().flatten()
    }

    pub(crate) fn all(&self) -> Vec<SiteName> {
        self.by_leaf.keys().cloned().collect()
    }

    /// The leaves that are sent a page of advertisements when it changes.
    pub(crate) fn of(&self, record: &Record) -> Vec<SiteName> {
        let Some(feed) = Feed::of(record) else { return self.all() };
        [feed, Feed::Everything].iter().filter_map(|feed| self.by_feed.get(feed)).flatten().cloned().collect()
    }
}
