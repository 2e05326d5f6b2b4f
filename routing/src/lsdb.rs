//! The link-state database: the newest record of every page that this site has heard of.
//!
//! All the records of one site have the same key generation, and together fit in that site's quota. The router stores
//! the changes that it takes from here. The indexes let a hub find what concerns one leaf, or only relays, without
//! reading the records of all its leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeInclusive;

use crate::SiteName;
use crate::page::Page;
use crate::record::{RECORDS, Record, RecordKey, SITE_BYTES, SignedRecord, Version};

/// The records, by site and page. They never expire, so a site that starts with no links still has its map.
#[derive(Debug, Default)]
pub(crate) struct Lsdb {
    records: BTreeMap<RecordKey, SignedRecord>,
    /// The total [weight](Record::weight) of each site's records.
    weights: BTreeMap<SiteName, usize>,
    /// The relays that have a page of links or timetables.
    relays: BTreeSet<SiteName>,
    /// The records that every leaf is sent: those of relays, except the pages that are only about leaves.
    common: BTreeSet<RecordKey>,
    /// The relays' pages of the names of leaves.
    names: BTreeSet<RecordKey>,
    /// Each leaf, with the pages on which relays list its link or its timetable.
    mentions: BTreeSet<(SiteName, RecordKey)>,
    unsaved: BTreeSet<RecordKey>,
    pub(crate) removed: Vec<RecordKey>,
}

fn keys(site: &SiteName, pages: RangeInclusive<Page>) -> RangeInclusive<RecordKey> {
    (site.clone(), *pages.start())..=(site.clone(), *pages.end())
}

/// The leaves that a relay's record lists.
fn mentioned(record: &Record) -> impl Iterator<Item = &SiteName> {
    record.neighbours().filter(|_| !record.leaf && record.page.mentions_leaves())
}

impl Lsdb {
    pub(crate) fn load(stored: impl IntoIterator<Item = SignedRecord>) -> Self {
        let mut lsdb = Self::default();
        stored.into_iter().for_each(|signed| lsdb.insert(signed));
        lsdb.unsaved.clear();
        lsdb
    }

    pub(crate) fn get(&self, key: &RecordKey) -> Option<&SignedRecord> {
        self.records.get(key)
    }

    pub(crate) fn version(&self, key: &RecordKey) -> Option<Version> {
        self.get(key).map(|signed| signed.record.version)
    }

    /// Every record, sorted by site and page.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &SignedRecord> {
        self.records.values()
    }

    pub(crate) fn after(&self, key: Option<&RecordKey>) -> Option<&SignedRecord> {
        self.records.range((key.map_or(Unbounded, Excluded), Unbounded)).next().map(|(_, signed)| signed)
    }

    /// The records of the sites whose names start with some text.
    pub(crate) fn starting_with<'a>(&'a self, start: &str) -> impl Iterator<Item = &'a SignedRecord> {
        let from = self.records.range((SiteName::lowest_starting_with(start), Page::FIRST)..);
        from.take_while(move |((site, _), _)| site.ascii().starts_with(start)).map(|(_, signed)| signed)
    }

    pub(crate) fn pages_of(&self, site: &SiteName) -> impl Iterator<Item = &SignedRecord> + use<'_> {
        self.within(site, Page::FIRST..=Page::LAST)
    }

    fn within(
        &self,
        site: &SiteName,
        pages: RangeInclusive<Page>,
    ) -> impl Iterator<Item = &SignedRecord> + use<'_> {
        self.records.range(keys(site, pages)).map(|(_, signed)| signed)
    }

    pub(crate) fn advertisements_of(&self, site: &SiteName) -> impl Iterator<Item = &SignedRecord> + use<'_> {
        self.within(site, Page::ADVERTISING)
    }

    /// A site's first page of links, which decides its role and its epoch.
    pub(crate) fn first_links(&self, site: &SiteName) -> Option<&Record> {
        let first = self.within(site, Page::LOW).next().or_else(|| self.within(site, Page::HIGH).next());
        first.map(|signed| &signed.record)
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = &SiteName> {
        self.relays.iter()
    }

    /// The records that every leaf is sent.
    pub(crate) fn common(&self) -> impl Iterator<Item = &SignedRecord> {
        self.common.iter().map(|key| &self.records[key])
    }

    /// The relays' pages of the names of leaves.
    pub(crate) fn names(&self) -> impl Iterator<Item = &SignedRecord> {
        self.names.iter().map(|key| &self.records[key])
    }

    /// The pages on which relays list a leaf.
    fn mentioning<'a>(&'a self, leaf: &'a SiteName) -> impl Iterator<Item = &'a SignedRecord> {
        let from = self.mentions.range((leaf.clone(), (SiteName::lowest_starting_with(""), Page::FIRST))..);
        from.take_while(move |(other, _)| other == leaf).map(|(_, key)| &self.records[key])
    }

    /// Both ends' records of the links of a leaf.
    pub(crate) fn links_of_leaf<'a>(&'a self, leaf: &'a SiteName) -> impl Iterator<Item = &'a SignedRecord> {
        self.within(leaf, Page::LOW).filter(|signed| signed.record.leaf).chain(self.mentioning(leaf))
    }

    /// The pages of links and timetables of `site`, less those on which a relay lists only leaves other than `leaf`.
    pub(crate) fn links_about<'a>(
        &'a self,
        site: &'a SiteName,
        leaf: &'a SiteName,
    ) -> impl Iterator<Item = &'a SignedRecord> {
        let of_leaf = self.within(site, Page::LOW).take_while(|signed| signed.record.leaf);
        let of_relay = self.common.range(keys(site, Page::LOW)).map(|key| &self.records[key]);
        of_leaf.chain(of_relay).chain(self.mentioning(leaf).filter(move |signed| signed.record.site == *site))
    }

    /// Whether to keep `record`, whose signed form has this many bytes: it must be newer, and within the limits.
    pub(crate) fn is_news(&self, record: &Record, signed_size: usize) -> bool {
        match (self.generation(&record.site), self.version(&record.key())) {
            _ if !record.page.exists() => false,
            // A record from a newer key replaces all of the site's records, even if a stolen key has filled the quota.
            (Some(held), _) if held != record.generation() => held < record.generation(),
            (_, Some(held)) => record.version > held && self.has_space_for(record, signed_size),
            (_, None) => self.records.len() < RECORDS && self.has_space_for(record, signed_size),
        }
    }

    fn has_space_for(&self, record: &Record, signed_size: usize) -> bool {
        let replaced = self.get(&record.key()).map_or(0, |held| held.record.weight(held.bytes.len()));
        let held = self.weights.get(&record.site).map_or(0, |total| total - replaced);
        held + record.weight(signed_size) <= SITE_BYTES
    }

    /// The key generation of the site's records, if it has any.
    pub(crate) fn generation(&self, site: &SiteName) -> Option<u64> {
        self.pages_of(site).next().map(|signed| signed.record.generation())
    }

    pub(crate) fn remove(&mut self, key: &RecordKey) -> Option<SignedRecord> {
        let signed = self.take(key)?;
        for leaf in mentioned(&signed.record) {
            self.mentions.remove(&(leaf.clone(), key.clone()));
        }
        if self.first_links(&key.0).is_none() {
            self.relays.remove(&key.0);
        }
        if self.pages_of(&key.0).next().is_none() {
            self.weights.remove(&key.0);
        }
        self.unsaved.remove(key);
        self.removed.push(key.clone());
        Some(signed)
    }

    /// Takes a record out, and out of the indexes that depend on its version.
    fn take(&mut self, key: &RecordKey) -> Option<SignedRecord> {
        let signed = self.records.remove(key)?;
        *self.weights.entry(key.0.clone()).or_default() -= signed.record.weight(signed.bytes.len());
        self.common.remove(key);
        self.names.remove(key);
        Some(signed)
    }

    pub(crate) fn insert(&mut self, signed: SignedRecord) {
        let (record, key) = (&signed.record, signed.record.key());
        let old = self.take(&key);
        let before = || old.iter().flat_map(|old| mentioned(&old.record));
        // A page lists the same leaves after a flap.
        if !before().eq(mentioned(record)) {
            before().for_each(|leaf| _ = self.mentions.remove(&(leaf.clone(), key.clone())));
            self.mentions.extend(mentioned(record).map(|leaf| (leaf.clone(), key.clone())));
        }
        if !record.leaf && record.page.is_advertising() && record.has_only_names() {
            self.names.insert(key.clone());
        } else if !record.leaf && !record.is_about_leaves() {
            self.common.insert(key.clone());
        }
        if !record.leaf && !record.page.is_advertising() {
            self.relays.insert(key.0.clone());
        }
        *self.weights.entry(key.0.clone()).or_default() += record.weight(signed.bytes.len());
        self.unsaved.insert(key.clone());
        self.records.insert(key, signed);
    }

    pub(crate) fn take_unsaved(&mut self) -> impl Iterator<Item = &SignedRecord> {
        std::mem::take(&mut self.unsaved).into_iter().map(|key| &self.records[&key])
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::{Epoch, Identity, Time};

    fn record(site: &str, generation: u64, page: Page) -> Record {
        let (site, epoch) = (site.parse().unwrap(), Epoch::from_bits(1));
        Record::blank(&Identity { site, leaf: false, generation, epoch, default_route: None }, page, 1)
    }

    #[test]
    fn full_quota_blocks_neither_other_sites_nor_a_replacement_key() {
        for (size, kept) in [(0, 3984), (3 << 20, 10)] {
            let (mut lsdb, bytes) = (Lsdb::default(), Bytes::from(vec![0; size]));
            for record in Page::every().map(|page| record("thief", 0, page)) {
                if lsdb.is_news(&record, size) {
                    lsdb.insert(SignedRecord { record, bytes: bytes.clone(), born: Time::ZERO });
                }
            }
            assert_eq!(lsdb.iter().count(), kept);
            let last = Page::for_names(0).unwrap();
            assert!(
                lsdb.is_news(&record("other", 0, last), size)
                    && lsdb.is_news(&record("thief", 1, last), size)
            );
        }
    }
}
