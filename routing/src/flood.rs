//! Flooding: tracks which records must still be sent to each neighbour.
//!
//! Relays (sites that are not leaves) send each other every new record at once. They push only advertisements and new
//! sites to a leaf, so an idle leaf is not troubled by links that flap.
//!
//! A leaf asks for the rest by sending a digest. The answer holds the links between relays, then the links of the other
//! leaves that it asked about. It ends with the relay's digest of the leaf's own pages, and of any advertisements of
//! which the leaf has a newer version.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::lsdb::Lsdb;
use crate::record::{Digest, RecordKey, SignedRecord, Version, WANTED};
use crate::{SiteName, Time};

/// A routing message to send to a neighbour.
#[derive(Debug)]
pub enum Gossip<'a> {
    /// A summary of the records that this site has.
    Digest(Digest),
    /// A record that the neighbour lacks.
    SignedRecord(&'a SignedRecord),
}

/// What must still be sent to one neighbour. This holds keys instead of records, so that however slow the link is, each
/// page is queued once and is sent in its newest version.
#[derive(Debug, Default)]
struct Pending {
    digest: bool,
    records: BTreeSet<RecordKey>,
    /// If set, the answer to a leaf ends with a digest, which asks the leaf for its records of these sites.
    closing: Option<Vec<SiteName>>,
}

/// The flooding state for all connected neighbours.
#[derive(Debug, Default)]
pub(crate) struct Flood {
    /// The connected neighbours that are not leaves.
    relays: BTreeSet<SiteName>,
    leaves: BTreeSet<SiteName>,
    pending: BTreeMap<SiteName, Pending>,
    /// On a leaf, the sites to ask about in its next digest.
    wanted: BTreeSet<SiteName>,
}

impl Flood {
    pub(crate) fn add_relay(&mut self, neighbour: &SiteName) {
        self.relays.insert(neighbour.clone());
        self.pending_for(neighbour).digest = true;
    }

    pub(crate) fn add_leaf(&mut self, neighbour: &SiteName) {
        self.leaves.insert(neighbour.clone());
    }

    pub(crate) fn remove(&mut self, neighbour: &SiteName) {
        self.relays.remove(neighbour);
        self.leaves.remove(neighbour);
        self.pending.remove(neighbour);
    }

    fn pending_for(&mut self, neighbour: &SiteName) -> &mut Pending {
        self.pending.entry(neighbour.clone()).or_default()
    }

    pub(crate) fn send(&mut self, neighbour: &SiteName, key: RecordKey) {
        self.pending_for(neighbour).records.insert(key);
    }

    pub(crate) fn spread(&mut self, key: &RecordKey, to_leaves: bool) {
        let leaves = to_leaves.then_some(&self.leaves).into_iter().flatten();
        for neighbour in self.relays.iter().chain(leaves) {
            self.pending.entry(neighbour.clone()).or_default().records.insert(key.clone());
        }
    }

    /// Cancels the sending of a page, because the neighbour has shown that it has the same version.
    pub(crate) fn cancel(&mut self, neighbour: &SiteName, key: &RecordKey) {
        if let Some(pending) = self.pending.get_mut(neighbour) {
            pending.records.remove(key);
        }
    }

    pub(crate) fn forget(&mut self, site: &SiteName) {
        self.pending.values_mut().for_each(|pending| pending.records.retain(|key| key.0 != *site));
    }

    pub(crate) fn want(&mut self, site: &SiteName) {
        if self.wanted.len() < WANTED {
            self.wanted.insert(site.clone());
        }
    }

    pub(crate) fn ask_relays(&mut self) {
        for neighbour in &self.relays {
            self.pending.entry(neighbour.clone()).or_default().digest = true;
        }
    }

    /// Queues for the neighbour those records in `offer` that its digest shows to be missing or out of date.
    pub(crate) fn answer<'a>(
        &mut self,
        now: Time,
        neighbour: &SiteName,
        digest: &Digest,
        offer: impl Iterator<Item = &'a SignedRecord>,
    ) {
        let held: BTreeMap<_, _> =
            digest.held.iter().map(|(key, version, age)| (key, (*version, *age))).collect();
        for signed in offer {
            let key = signed.record.key();
            let lacks = |&(version, age): &(Version, u32)| match version.cmp(&signed.record.version) {
                Ordering::Equal => {
                    signed.record.site != *neighbour
                        && signed.is_older_than(now - Duration::from_secs(age.into()))
                }
                other => other.is_lt(),
            };
            if held.get(&key).is_none_or(lacks) {
                self.send(neighbour, key);
            }
        }
    }

    pub(crate) fn close_answer(&mut self, leaf: &SiteName, wanted: Vec<SiteName>) {
        self.pending_for(leaf).closing = Some(wanted);
    }

    pub(crate) fn neighbours_with_pending(&self) -> impl Iterator<Item = &SiteName> {
        self.pending.keys()
    }

    pub(crate) fn next<'a>(&mut self, now: Time, neighbour: &SiteName, lsdb: &'a Lsdb) -> Option<Gossip<'a>> {
        let pending = self.pending.get_mut(neighbour)?;
        if std::mem::take(&mut pending.digest) {
            let held = versions(now, lsdb.iter());
            let wanted = self.wanted.iter().cloned().collect();
            if !self.pending.values().any(|pending| pending.digest) {
                self.wanted.clear();
            }
            return Some(Gossip::Digest(Digest { held, wanted }));
        }
        let Some(key) = pending.records.pop_first() else {
            let wanted = self.pending.remove(neighbour)?.closing?;
            let pages = wanted.iter().chain([neighbour]).flat_map(|site| lsdb.pages_of(site));
            return Some(Gossip::Digest(Digest { held: versions(now, pages), wanted }));
        };
        Some(Gossip::SignedRecord(lsdb.get(&key).expect("removing a record also cancels its pending sends")))
    }
}

fn versions<'a>(
    now: Time,
    records: impl Iterator<Item = &'a SignedRecord>,
) -> Vec<(RecordKey, Version, u32)> {
    let age = |signed: &SignedRecord| u32::try_from(now.since(signed.born).as_secs()).unwrap_or(u32::MAX);
    records.map(|signed| (signed.record.key(), signed.record.version, age(signed))).collect()
}

/// The other sites of which the leaf `asker` has a newer page of advertisements than this site. Such a site may have
/// lost its store. It must then be shown that page, or the leaf would ignore its new records as old.
pub(crate) fn ahead_at_leaf(lsdb: &Lsdb, asker: &SiteName, digest: &Digest) -> Vec<SiteName> {
    let newer = digest.held.iter().filter(|(key, version, _)| {
        key.0 != *asker && key.1.is_advertising() && lsdb.version(key).is_none_or(|held| held < *version)
    });
    let sites: BTreeSet<_> = newer.map(|(key, ..)| &key.0).collect();
    sites.into_iter().take(WANTED).cloned().collect()
}

/// The records that may be sent to the leaf `asker`, when it asks about the sites in `wanted`.
pub(crate) fn for_leaf<'a>(
    lsdb: &'a Lsdb,
    asker: &'a SiteName,
    wanted: &'a [SiteName],
) -> impl Iterator<Item = &'a SignedRecord> {
    let wanted: BTreeSet<_> = wanted.iter().collect();
    lsdb.iter().filter(move |SignedRecord { record, .. }| {
        if record.page.is_advertising() {
            true
        } else if record.leaf {
            record.site == *asker || wanted.contains(&record.site)
        } else {
            !record.page.lists_leaves() || record.neighbours().any(|site| wanted.contains(site))
        }
    })
}
