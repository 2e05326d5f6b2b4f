//! Which of a relay's connected leaves are kept informed of which advertisements.
//!
//! Every leaf is sent the advertisements of relays. It is sent those of another leaf only if it *follows* that leaf. It
//! follows each site whose advertisements it holds, so that whatever it holds stays current, and whatever else it asks
//! for. A leaf of release 0.1.0 follows everything. This state ends with the leaf's connection.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::SiteName;
use crate::lsdb::Lsdb;
use crate::record::{Record, SignedRecord};

/// The most feeds that one leaf follows. Beyond that, they are replaced by one that includes them all.
const FEEDS: usize = 2048;

/// Advertisements that a leaf is sent only if it follows them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Feed {
    /// The advertisements of one leaf.
    Site(SiteName),
    /// The advertisements of every leaf whose name starts with this ASCII text.
    Prefix(SmolStr),
    /// The names of all leaves.
    Names,
}

impl Feed {
    /// The advertisements of all leaves.
    pub const ALL_LEAVES: Self = Self::Prefix(SmolStr::new_inline(""));

    /// The narrowest feed that has a record, or `None` if every leaf is sent the record.
    pub(crate) fn of(record: &Record) -> Option<Self> {
        if record.leaf {
            Some(Self::Site(record.site.clone()))
        } else {
            record.has_only_names().then_some(Self::Names)
        }
    }

    /// The text with which the name of each of the feed's leaves starts.
    fn start(&self) -> Option<&str> {
        match self {
            Self::Site(site) => Some(site.ascii()),
            Self::Prefix(start) => Some(start),
            Self::Names => None,
        }
    }

    /// This feed, and every other that includes it.
    pub(crate) fn and_wider(&self) -> impl Iterator<Item = Self> {
        let prefixes = self.start().into_iter().flat_map(|text| {
            (0..=text.len().min(SiteName::MAX_LEN)).filter_map(move |length| text.get(..length))
        });
        prefixes.map(|prefix| Self::Prefix(prefix.into())).chain([self.clone()])
    }

    pub(crate) fn records<'a>(&self, lsdb: &'a Lsdb) -> Vec<&'a SignedRecord> {
        let is_advertised_by_leaf = |it: &&SignedRecord| it.record.leaf && it.record.page.is_advertising();
        match self {
            Self::Site(site) => lsdb.advertisements_of(site).filter(is_advertised_by_leaf).collect(),
            Self::Prefix(start) => lsdb.starting_with(start).filter(is_advertised_by_leaf).collect(),
            Self::Names => lsdb.names().collect(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Followers {
    /// Every connected leaf, and what it follows. No feed of a leaf includes another.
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
        feeds.iter().for_each(|feed| self.unlist(leaf, feed));
        true
    }

    fn unlist(&mut self, leaf: &SiteName, feed: &Feed) {
        if self.by_feed.get_mut(feed).is_some_and(|leaves| leaves.remove(leaf) && leaves.is_empty()) {
            self.by_feed.remove(feed);
        }
    }

    /// Whether a leaf follows a feed, or one that includes it.
    pub(crate) fn covers(&self, leaf: &SiteName, feed: &Feed) -> bool {
        self.by_leaf.get(leaf).is_some_and(|feeds| feed.and_wider().any(|it| feeds.contains(&it)))
    }

    /// What a leaf must begin to follow in order to get a feed: that feed, or at the limit a wider one. This is `None`
    /// if the leaf gets the feed already, or is not connected.
    pub(crate) fn lacking(&self, leaf: &SiteName, feed: Feed) -> Option<Feed> {
        let feeds = self.by_leaf.get(leaf).filter(|_| !self.covers(leaf, &feed))?;
        if feeds.len() < FEEDS || feed == Feed::Names {
            return Some(feed);
        }
        let includes_all = |wider: &Feed| {
            let starts = || feeds.iter().filter_map(Feed::start);
            matches!(wider, Feed::Prefix(prefix) if starts().all(|start| start.starts_with(&**prefix)))
        };
        feed.and_wider().filter(includes_all).last()
    }

    /// Has a connected leaf follow a feed.
    pub(crate) fn follow(&mut self, leaf: &SiteName, feed: Feed) {
        let Some(feed) = self.lacking(leaf, feed) else { return };
        let feeds = self.by_leaf.entry(leaf.clone()).or_default();
        let mut included = Vec::new();
        if let Feed::Prefix(prefix) = &feed {
            included
                .extend(feeds.extract_if(.., |it| it.start().is_some_and(|it| it.starts_with(&**prefix))));
        }
        feeds.insert(feed.clone());
        included.iter().for_each(|feed| self.unlist(leaf, feed));
        self.by_feed.entry(feed).or_default().insert(leaf.clone());
    }

    pub(crate) fn feeds(&self, leaf: &SiteName) -> impl Iterator<Item = &Feed> + use<'_> {
        self.by_leaf.get(leaf).into_iter().flatten()
    }

    /// The leaves that follow the site of a record. Every leaf follows every relay.
    pub(crate) fn of(&self, record: &Record) -> Vec<SiteName> {
        match Feed::of(record) {
            Some(feed) => {
                feed.and_wider().filter_map(|it| self.by_feed.get(&it)).flatten().cloned().collect()
            }
            None => self.by_leaf.keys().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_feeds_are_replaced_by_their_common_prefix() {
        let (mut followers, leaf) = (Followers::default(), "till".parse().unwrap());
        let site = |name: &str| Feed::Site(name.parse().unwrap());
        followers.add(&leaf);
        followers.follow(&leaf, Feed::Names);
        (0..2 * FEEDS).for_each(|number| followers.follow(&leaf, site(&format!("shop-{number}"))));
        assert!(followers.feeds(&leaf).eq(&[Feed::Prefix("shop-".into()), Feed::Names]));
        assert_eq!(["shop-x", "shop"].map(|name| followers.covers(&leaf, &site(name))), [true, false]);
        assert!(followers.remove(&leaf) && followers.by_feed.is_empty());
    }
}
