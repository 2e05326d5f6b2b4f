//! The records that a site floods to the mesh, and the digests with which neighbours compare them.
//!
//! A site's links and advertisements are divided into pages, and a record is one version of one page. These types are
//! signed, stored and sent, and are encoded by field position.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::metric::{RecordedMetric, TOP};
use crate::page::{PAGE_ADVERTISEMENTS, PAGE_LINKS, Page};
use crate::{Epoch, Identity, SiteName, Time, Timetable, at_most};

/// The most records on a map. Further ones are ignored. A leaf has two or three.
pub(crate) const RECORDS: usize = 400_000;

/// The most records that a digest lists, so that it fits in a frame. The neighbour sends any others again.
pub(crate) const LISTED_RECORDS: usize = 40_000;

/// The quota for the records of one site, in bytes of [weight](Record::weight). Records beyond it are ignored.
pub(crate) const SITE_BYTES: usize = 32 << 20;

/// The most bytes of advertisements that a site may make. This leaves half of its quota for links.
pub const ADVERTISEMENT_BYTES: usize = SITE_BYTES / 2;

/// The most sites that a leaf may ask about at once. It asks about the others later.
pub(crate) const WANTED: usize = 256;

/// The cost that a draining site reports for its links, so that other paths are preferred.
const DRAINING_COST: u32 = 1 << 24;

/// Orders the records of one page. The epoch separates two records to which a restored site gave the same sequence
/// number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version {
    /// The generation of the signing key. It is compared first, so that a replacement machine's records win, however
    /// high a stolen key has driven the sequence.
    pub(crate) generation: u64,
    pub(crate) sequence: u64,
    pub(crate) epoch: Epoch,
}

/// One entry on a page of advertisements.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Advertisement {
    /// This leaf has linked to the site. Other leaves learn its name from this, without receiving the state of its
    /// link.
    Leaf(SiteName),
    /// An advertisement from the agent, such as a subscription or a service. Routing does not decode it.
    Opaque(Bytes),
}

impl Advertisement {
    pub(crate) fn leaf(&self) -> Option<&SiteName> {
        if let Self::Leaf(leaf) = self { Some(leaf) } else { None }
    }

    pub(crate) fn opaque(&self) -> Option<&Bytes> {
        if let Self::Opaque(bytes) = self { Some(bytes) } else { None }
    }
}

/// One version of one page of a site's links, timetables or advertisements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The site that the record describes. Only that site may sign it.
    pub site: SiteName,
    /// Whether the site is a leaf. This must agree with its certificate.
    pub leaf: bool,
    /// The page that this record is a version of.
    pub page: Page,
    pub(crate) version: Version,
    /// When the site's epoch began, in milliseconds since 1970 by its own clock. This is used only to choose between
    /// clones.
    pub(crate) started: u64,
    #[serde(deserialize_with = "at_most::<_, _, PAGE_LINKS>")]
    pub(crate) links: Vec<LinkState>,
    /// The timetables of the links that the site dials, by neighbour.
    #[serde(deserialize_with = "at_most::<_, _, PAGE_LINKS>")]
    pub(crate) timetables: Vec<(SiteName, Arc<Timetable>)>,
    #[serde(deserialize_with = "at_most::<_, _, PAGE_ADVERTISEMENTS>")]
    pub(crate) advertisements: Vec<Advertisement>,
}

impl Record {
    pub(crate) fn blank(me: &Identity, page: Page, sequence: u64) -> Self {
        let version = Version { generation: me.generation, sequence, epoch: me.epoch };
        let (links, timetables, advertisements) = Default::default();
        Self {
            site: me.site.clone(),
            leaf: me.leaf,
            page,
            version,
            started: 0,
            links,
            timetables,
            advertisements,
        }
    }

    pub(crate) fn opaque_advertisements(&self) -> impl Iterator<Item = &Bytes> {
        self.advertisements.iter().filter_map(Advertisement::opaque)
    }

    /// Whether this is a page of the names of leaves.
    pub(crate) fn has_only_names(&self) -> bool {
        !self.advertisements.is_empty() && self.opaque_advertisements().next().is_none()
    }

    /// Whether this is a relay's page of links or timetables that says nothing about other relays.
    pub(crate) fn is_about_leaves(&self) -> bool {
        let has_timetables_of_relays =
            !self.timetables.is_empty() && self.page.timetabled().is_some_and(|links| !links.lists_leaves());
        !self.leaf && self.page.mentions_leaves() && !has_timetables_of_relays
    }

    /// The bytes that the record counts against its site's quota, given the size of its signed form. Dated contacts are
    /// added, because only they grow much when decoded.
    pub(crate) fn weight(&self, signed_size: usize) -> usize {
        let decoded = self.timetables.iter().map(|(_, timetable)| match &**timetable {
            Timetable::Dated(contacts) => size_of_val(&contacts[..]),
            Timetable::Weekly(_) => 0,
        });
        signed_size + decoded.sum::<usize>()
    }

    /// The generation of the key that signs the record. This must agree with the key's certificate.
    pub fn generation(&self) -> u64 {
        self.version.generation
    }

    /// Changes the record for a draining site: raises its link costs, and removes the agent's advertisements.
    pub(crate) fn mark_draining(&mut self) {
        self.advertisements.retain(|advertisement| advertisement.opaque().is_none());
        for link in &mut self.links {
            let lower = link.lower.iter_mut().filter_map(|(_, metric)| metric.as_mut());
            lower.chain([&mut link.top]).for_each(|metric| metric.cost = metric.cost.max(DRAINING_COST));
        }
    }

    /// The site and page, which all versions of this record share.
    pub fn key(&self) -> RecordKey {
        (self.site.clone(), self.page)
    }

    pub(crate) fn neighbours(&self) -> impl Iterator<Item = &SiteName> {
        self.links
            .iter()
            .map(|link| &link.neighbour)
            .chain(self.timetables.iter().map(|(neighbour, _)| neighbour))
    }
}

/// A site and one of its pages: the key under which the newest record is kept.
pub type RecordKey = (SiteName, Page);

/// One end's view of its links to a neighbour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LinkState {
    pub(crate) neighbour: SiteName,
    /// The metric at the highest priority level, which every link allows.
    pub(crate) top: RecordedMetric,
    /// The levels whose metric differs from the level above, highest first. `None` means that no link allows the level.
    #[serde(deserialize_with = "at_most::<_, _, TOP>")]
    pub(crate) lower: Vec<(u8, Option<RecordedMetric>)>,
}

impl LinkState {
    pub(crate) fn new(
        neighbour: SiteName,
        top: RecordedMetric,
        lower: [Option<RecordedMetric>; TOP],
    ) -> Self {
        let mut state = Self { neighbour, top, lower: Vec::new() };
        for (level, metric) in lower.into_iter().enumerate().rev() {
            if metric != state.at(level) {
                state.lower.push((level as u8, metric));
            }
        }
        state
    }

    pub(crate) fn at(&self, level: usize) -> Option<RecordedMetric> {
        let differing = self.lower.iter().rfind(|(from, _)| level <= usize::from(*from));
        differing.map_or(Some(self.top), |&(_, metric)| metric)
    }
}

/// A link's history of outages, summarised to predict the next one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outages {
    /// Σ(d²/2) / Σd over past outages d: the mean wait of a parcel that finds the link down.
    usual_wait_ms: u64,
    /// Σd. Both sums decay by a tenth at each outage.
    total_ms: u64,
}

impl Outages {
    pub(crate) fn add(&mut self, outage: Duration) {
        let outage = outage.as_secs_f64() * 1e3;
        let past = self.total_ms as f64 * 0.9;
        let total = (past + outage).max(1.0);
        self.usual_wait_ms = ((self.usual_wait_ms as f64 * past + outage * outage / 2.0) / total) as u64;
        self.total_ms = total as u64;
    }

    pub(crate) fn usual_wait(self) -> Duration {
        Duration::from_millis(self.usual_wait_ms)
    }
}

/// A record with its signed form and its age, as a site stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignedRecord {
    /// The decoded record.
    pub record: Record,
    /// The record as its site encoded and signed it. These are the bytes that are stored and forwarded.
    pub bytes: Bytes,
    /// When the record was made, on this site's clock.
    pub born: Time,
}

impl SignedRecord {
    /// Whether this record reports an outage, and is older than a copy born at `born` by more than flooding can
    /// explain.
    ///
    /// A site's clock stops while the site is off, so after a restart every outage on its map looks shorter than it
    /// does to its neighbours. They would then pass parcels back and forth, so a greater age is flooded like a new
    /// version.
    pub(crate) fn is_older_than(&self, born: Time) -> bool {
        let is_down = |metric: RecordedMetric| metric.down_for.is_some();
        born.since(self.born) > Duration::from_secs(10)
            && (self.record.links.iter())
                .any(|link| (0..=TOP).any(|level| link.at(level).is_some_and(is_down)))
    }
}

/// A summary of the records that a site has, so that a neighbour can send it the missing ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// The key, version and age in seconds of each record.
    #[serde(deserialize_with = "at_most::<_, _, LISTED_RECORDS>")]
    pub(crate) held: Vec<(RecordKey, Version, u32)>,
    /// The sites whose records the sender asks for. A leaf names the other leaves that it has parcels for.
    #[serde(deserialize_with = "at_most::<_, _, WANTED>")]
    pub(crate) wanted: Vec<SiteName>,
}

impl Digest {
    /// The entry that starts each digest between a leaf and a relay, and says that its sender knows of
    /// [`Feed`](crate::Feed)s. It names a page that does not exist, so release 0.1.0 ignores it.
    pub(crate) fn selective_entry(sender: &SiteName) -> (RecordKey, Version, u32) {
        ((sender.clone(), Page::LAST), Version { generation: 0, sequence: 0, epoch: Epoch::from_bits(0) }, 0)
    }

    /// Whether the sender of a digest between a leaf and a relay expects the leaf to ask for what it needs to know of
    /// other leaves. In release 0.1.0, a relay sends a leaf all advertisements unasked.
    pub fn is_selective(&self) -> bool {
        self.held.first().is_some_and(|((_, page), ..)| *page == Page::LAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_wait_weighs_long_and_recent_outages_most() {
        let mut outages = Outages::default();
        outages.add(Duration::from_secs(100));
        assert_eq!(outages.usual_wait(), Duration::from_secs(50));
        outages.add(Duration::from_secs(10));
        // (0.9 × 100²/2 + 10²/2) / (0.9 × 100 + 10)
        assert_eq!(outages.usual_wait(), Duration::from_millis(45_500));
    }
}
