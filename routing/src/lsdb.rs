//! The link-state database: the newest record of every page that this site has heard of.
//!
//! All the records of one site have the same key generation, and together fit in that site's quota. The router stores
//! the changes that it takes from here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use crate::SiteName;
use crate::record::{Page, RECORDS, Record, RecordKey, SITE_BYTES, SignedRecord, Version};

/// The records, by site and page. They never expire, so a site that starts with no links still has its map.
#[derive(Debug, Default)]
pub(crate) struct Lsdb {
    records: BTreeMap<RecordKey, SignedRecord>,
    unsaved: BTreeSet<RecordKey>,
    pub(crate) removed: Vec<RecordKey>,
}

impl Lsdb {
    pub(crate) fn load(stored: impl IntoIterator<Item = SignedRecord>) -> Self {
        let records = stored.into_iter().map(|signed| (signed.record.key(), signed)).collect();
        Self { records, ..Self::default() }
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

    pub(crate) fn pages_of(&self, site: &SiteName) -> impl Iterator<Item = &SignedRecord> + use<'_> {
        self.records.range((site.clone(), Page::FIRST)..=(site.clone(), Page::LAST)).map(|(_, signed)| signed)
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
        let others = self.pages_of(&record.site).filter(|held| held.record.page != record.page);
        let held: usize = others.map(|held| held.record.weight(held.bytes.len())).sum();
        held + record.weight(signed_size) <= SITE_BYTES
    }

    /// The key generation of the site's records, if it has any.
    pub(crate) fn generation(&self, site: &SiteName) -> Option<u64> {
        self.pages_of(site).next().map(|signed| signed.record.generation())
    }

    pub(crate) fn remove_all(&mut self, site: &SiteName) -> Vec<SignedRecord> {
        let keys: Vec<_> = self.pages_of(site).map(|signed| signed.record.key()).collect();
        self.unsaved.retain(|key| key.0 != *site);
        self.removed.extend_from_slice(&keys);
        keys.iter().filter_map(|key| self.records.remove(key)).collect()
    }

    pub(crate) fn insert(&mut self, signed: SignedRecord) {
        let key = signed.record.key();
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
        for (size, kept) in [(0, 1536), (3 << 20, 10)] {
            let (mut lsdb, bytes) = (Lsdb::default(), Bytes::from(vec![0; size]));
            for record in Page::every().map(|page| record("thief", 0, page)) {
                if lsdb.is_news(&record, size) {
                    lsdb.insert(SignedRecord { record, bytes: bytes.clone(), born: Time::ZERO });
                }
            }
            assert_eq!(lsdb.iter().count(), kept);
            let last = Page::advertising().last().unwrap();
            assert!(
                lsdb.is_news(&record("other", 0, last), size)
                    && lsdb.is_news(&record("thief", 1, last), size)
            );
        }
    }
}
