//! Flooding: tracks which records must still be sent to each neighbour.
//!
//! Relays (sites that are not leaves) send each other every new record at once. They push to a leaf only the advertisements
//! and the first links of the sites that it [follows](crate::followers), so an idle leaf is not troubled by flaps.
//!
//! A leaf asks for the rest by sending a digest. The answer holds the links between relays, and the links of the other
//! leaves that it asked about. It ends with the relay's digest of the leaf's own pages, and of any advertisements of
//! which the leaf has a newer version.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::lsdb::Lsdb;
use crate::record::{Digest, LISTED_RECORDS, RecordKey, SignedRecord, Version, WANTED};
use crate::{Identity, SiteName, Time};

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
    pending: BTreeMap<SiteName, Pending>,
    /// The neighbours for which something has been queued, since the agent last took this set.
    pub(crate) listeners: BTreeSet<SiteName>,
    /// On a leaf, the sites to ask about in its next digest.
    wanted: BTreeSet<SiteName>,
}

impl Flood {
    pub(crate) fn add_relay(&mut self, neighbour: &SiteName) {
        self.relays.insert(neighbour.clone());
        self.pending_for(neighbour).digest = true;
    }

    pub(crate) fn remove(&mut self, neighbour: &SiteName) {
        self.relays.remove(neighbour);
        self.listeners.remove(neighbour);
        self.pending.remove(neighbour);
    }

    fn pending_for(&mut self, neighbour: &SiteName) -> &mut Pending {
        self.listeners.insert(neighbour.clone());
        self.pending.entry(neighbour.clone()).or_default()
    }

    pub(crate) fn send(&mut self, neighbour: &SiteName, key: RecordKey) {
        self.pending_for(neighbour).records.insert(key);
    }

    /// Queues a page for every connected relay, and for these leaves.
    pub(crate) fn spread(&mut self, key: &RecordKey, leaves: &[SiteName]) {
        for neighbour in self.relays.iter().chain(leaves) {
            self.listeners.insert(neighbour.clone());
            self.pending.entry(neighbour.clone()).or_default().records.insert(key.clone());
        }
    }

    /// Cancels the sending of a page, because the neighbour has shown that it has the same version.
    pub(crate) fn cancel(&mut self, neighbour: &SiteName, key: &RecordKey) {
        if let Some(pending) = self.pending.get_mut(neighbour) {
            pending.records.remove(key);
        }
    }

    /// Cancels the sending of pages that have been removed.
    pub(crate) fn forget(&mut self, keys: &[RecordKey]) {
        for pending in self.pending.values_mut() {
            keys.iter().for_each(|key| _ = pending.records.remove(key));
        }
    }

    pub(crate) fn want(&mut self, site: &SiteName) {
        if self.wanted.len() < WANTED {
            self.wanted.insert(site.clone());
        }
    }

    pub(crate) fn ask_relays(&mut self) {
        for neighbour in &self.relays {
            self.listeners.insert(neighbour.clone());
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

    pub(crate) fn next<'a>(
        &mut self,
        now: Time,
        me: &Identity,
        neighbour: &SiteName,
        lsdb: &'a Lsdb,
    ) -> Option<Gossip<'a>> {
        let pending = self.pending.get_mut(neighbour)?;
        if std::mem::take(&mut pending.digest) {
            let selective = me.leaf.then(|| Digest::selective_entry(&me.site));
            let held = selective.into_iter().chain(versions(now, lsdb.iter())).take(LISTED_RECORDS).collect();
            let wanted = self.wanted.iter().cloned().collect();
            if me.leaf && !self.pending.values().any(|pending| pending.digest) {
                self.wanted.clear();
            }
            return Some(Gossip::Digest(Digest { held, wanted }));
        }
        let Some(key) = pending.records.pop_first() else {
            let wanted = self.pending.remove(neighbour)?.closing?;
            let pages = wanted.iter().chain([neighbour]).flat_map(|site| lsdb.pages_of(site));
            let selective = Digest::selective_entry(&me.site);
            let held = [selective].into_iter().chain(versions(now, pages)).take(LISTED_RECORDS).collect();
            return Some(Gossip::Digest(Digest { held, wanted }));
        };
        Some(Gossip::SignedRecord(lsdb.get(&key).expect("removing a record also cancels its pending sends")))
    }
}

fn versions<'a>(
    now: Time,
    records: impl Iterator<Item = &'a SignedRecord>,
) -> impl Iterator<Item = (RecordKey, Version, u32)> {
    let age =
        move |signed: &SignedRecord| u32::try_from(now.since(signed.born).as_secs()).unwrap_or(u32::MAX);
    records.map(move |signed| (signed.record.key(), signed.record.version, age(signed)))
}
