//! What a relay sends to its leaves, and how a leaf forgets what it no longer needs.
//!
//! The cost of serving one leaf depends on the [`Feed`]s that it holds and asks for, and not on the number of other
//! leaves.

use std::collections::BTreeSet;

use super::Router;
use crate::followers::Feed;
use crate::record::{Digest, Record, RecordKey, SignedRecord, WANTED};
use crate::{SiteName, Time};

impl Router {
    /// Answers the digest of a leaf.
    pub(super) fn answer_leaf(&mut self, now: Time, leaf: &SiteName, digest: &Digest) {
        let Self { lsdb, flood, followers, .. } = self;
        if !digest.is_selective() {
            [Feed::ALL_LEAVES, Feed::Names].into_iter().for_each(|feed| followers.follow(leaf, feed));
        }
        let held = || digest.held.iter().filter(|(key, ..)| key.1.is_advertising());
        let held_here = || held().filter_map(|(key, ..)| lsdb.get(key));
        let (names, sites): (Vec<_>, Vec<_>) =
            held_here().filter_map(|signed| Feed::of(&signed.record)).partition(|feed| *feed == Feed::Names);
        // Every leaf is sent a page of names while that is empty, so holding a few of them shows no interest in names.
        let has_most_names = 2 * names.len() > lsdb.names().count();
        for feed in sites.into_iter().chain(has_most_names.then_some(Feed::Names)) {
            followers.follow(leaf, feed);
        }
        followers.follow(leaf, Feed::Site(leaf.clone()));
        let followed = followers.feeds(leaf).flat_map(|feed| feed.records(lsdb));
        let asked_about =
            BTreeSet::from_iter(&digest.wanted).into_iter().flat_map(|site| lsdb.links_of_leaf(site));
        let offer = lsdb.common().chain(lsdb.pages_of(leaf)).chain(held_here()).chain(followed);
        flood.answer(now, leaf, digest, offer.chain(asked_about));

        // A site of which the leaf has a newer page than this relay may have lost that page in a crash or with its store.
        // It must then be shown the page, or the leaf would ignore its new records as old.
        let newer = digest.held.iter().filter(|(key, version, _)| {
            key.0 != *leaf && lsdb.version(key).map_or(key.1.is_advertising(), |it| it < *version)
        });
        let ahead: BTreeSet<_> = newer.map(|(key, ..)| &key.0).collect();
        let ahead: Vec<_> = ahead.into_iter().take(WANTED).cloned().collect();
        ahead.iter().for_each(|site| followers.follow(leaf, Feed::Site(site.clone())));
        flood.close_answer(leaf, ahead);
    }

    /// Sends a connected leaf the records of a feed, unless it follows that already, and from now on every change.
    pub fn follow(&mut self, leaf: &SiteName, feed: Feed) {
        let Some(feed) = self.followers.lacking(leaf, feed) else { return };
        for SignedRecord { record, .. } in feed.records(&self.lsdb) {
            if !Feed::of(record).is_some_and(|own| self.followers.covers(leaf, &own)) {
                self.flood.send(leaf, record.key());
            }
        }
        self.followers.follow(leaf, feed);
    }

    /// Has a connected leaf follow nothing, because it has forgotten records that it was sent.
    pub fn unfollow_all(&mut self, leaf: &SiteName) {
        if self.followers.remove(leaf) {
            self.followers.add(leaf);
        }
    }

    /// Sends a connected leaf the links of another leaf, once.
    pub fn send_links(&mut self, leaf: &SiteName, of: &SiteName) {
        self.lsdb.links_of_leaf(of).for_each(|signed| self.flood.send(leaf, signed.record.key()));
    }

    /// On a leaf, deletes the pages of advertisements that are in no feed which `is_wanted` picks. Returns whether there
    /// were any.
    pub fn forget_feeds(&mut self, is_wanted: impl Fn(&Feed) -> bool) -> bool {
        let pages = self.lsdb.iter().map(|signed| &signed.record);
        let pages = pages.filter(|record| record.page.is_advertising() && record.site != self.me.site);
        let is_unwanted = |feed: Feed| !feed.and_wider().any(|it| is_wanted(&it));
        let unwanted = pages.filter(|record| Feed::of(record).is_some_and(is_unwanted));
        let keys: Vec<RecordKey> = unwanted.map(|record| record.key()).collect();
        self.drop_records(&keys);
        !keys.is_empty()
    }

    /// On a leaf, deletes the pages about the links of other leaves, unless `is_wanted` picks one of those leaves. A stick
    /// or a relay of release 0.1.0 gives a leaf all of them.
    pub fn forget_links(&mut self, is_wanted: impl Fn(&SiteName) -> bool) {
        let is_needed = |site: &SiteName| *site == self.me.site || is_wanted(site);
        let is_unwanted = |record: &&Record| match record.leaf {
            true => !is_needed(&record.site),
            false => record.is_about_leaves() && !record.neighbours().any(is_needed),
        };
        let pages = self.lsdb.iter().map(|signed| &signed.record).filter(|it| !it.page.is_advertising());
        let keys: Vec<RecordKey> = pages.filter(is_unwanted).map(Record::key).collect();
        if !keys.is_empty() {
            self.invalidate();
            self.drop_records(&keys);
        }
    }

    /// Whether a site is known to relay. A site that is not on the map is not.
    pub fn is_relay(&self, site: &SiteName) -> bool {
        let recorded = self.lsdb.pages_of(site).next().map(|signed| !signed.record.leaf);
        recorded.or_else(|| self.links.get(site).map(|link| !link.to_leaf())).unwrap_or(false)
    }

    /// The relays on the map. A site may be listed twice.
    pub fn relays(&self) -> impl Iterator<Item = &SiteName> {
        self.lsdb.relays().chain(self.links.relays())
    }
}
