//! The [`Router`]: one site's routing, as a state machine with no I/O.
//!
//! The agent's core gives it link changes and received records, and takes from it the records to store, the gossip to
//! send and the paths.

mod leaves;
mod paths;

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;

use crate::adjacency::{Adjacencies, Neighbour, TooManyNeighbours};
use crate::advertisements::Advertisements;
use crate::cache::PathCache;
use crate::changes::{PathChanges, Reviews};
use crate::clones::{ClonePair, Clones};
use crate::flood::{Flood, Gossip};
use crate::followers::Followers;
use crate::lsdb::Lsdb;
use crate::metric::LEVELS;
use crate::record::{Advertisement, Digest, Record, RecordKey, SignedRecord};
use crate::{Epoch, SiteName, Time};

/// The shortest time between two requests from a leaf for routing updates.
const ASKING_PAUSE: Duration = Duration::from_secs(2);

/// How long a leaf's map counts as fresh after an answer.
const FRESH: Duration = Duration::from_secs(5);

/// The cost of a link between two sites that have only exchanged sticks.
const STICK_COST: u32 = 1000;

/// The site that a [`Router`] works for.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The site's name.
    pub site: SiteName,
    /// Whether the site is a leaf, which does not relay for other sites.
    pub leaf: bool,
    /// The generation of the site's key, which is higher than that of any machine that it replaced.
    pub generation: u64,
    /// The agent's current epoch.
    pub epoch: Epoch,
    /// Where to send parcels for sites that are not on the map.
    pub default_route: Option<SiteName>,
}

/// A change to another site's advertisements.
#[derive(Debug, PartialEq, Eq)]
pub enum AdvertisementChange {
    /// The site has added this advertisement.
    Added(SiteName, Bytes),
    /// The site has withdrawn this advertisement.
    Removed(SiteName, Bytes),
}

/// Keeps a site's map and chooses paths on it.
///
/// Report link changes and received gossip to it. Then call [`tick`](Self::tick), store the records from
/// [`take_unsaved`](Self::take_unsaved), and send the [`gossip`](Self::gossip).
#[derive(Debug)]
pub struct Router {
    me: Identity,
    links: Adjacencies,
    advertisements: Advertisements,
    news: Vec<AdvertisementChange>,
    lsdb: Lsdb,
    flood: Flood,
    followers: Followers,
    clones: Clones,
    is_draining: bool,
    /// Whether the mesh has shown this site one of its own records that its store lacked, since this flag was last
    /// taken.
    was_overruled: bool,
    /// The date of the first record in this epoch, in milliseconds.
    started: Option<u64>,
    /// Paths are computed on demand, so that a site with nothing to send does no work when links flap.
    cache: PathCache,
    reviews: Reviews,
    changed: PathChanges,
    /// One moment as both a time on the site's clock and a date, from which later dates are derived.
    date: (Time, Duration),
    may_ask: Time,
    will_ask: bool,
    fresh_until: Time,
}

impl Router {
    /// A router that starts from the site's stored records, with all its links down.
    pub fn new(now: Time, me: Identity, stored: impl IntoIterator<Item = SignedRecord>) -> Self {
        let lsdb = Lsdb::load(stored);
        let own = lsdb.advertisements_of(&me.site).map(|signed| &signed.record);
        let (mut links, advertisements) = (Adjacencies::default(), Advertisements::load(own));
        for signed in lsdb.pages_of(&me.site).filter(|signed| !signed.record.page.is_advertising()) {
            links.adopt(now, signed);
        }
        Self {
            me,
            links,
            advertisements,
            news: Vec::new(),
            lsdb,
            flood: Flood::default(),
            followers: Followers::default(),
            clones: Clones::default(),
            is_draining: false,
            was_overruled: false,
            started: None,
            cache: PathCache::default(),
            reviews: Reviews::default(),
            changed: PathChanges::All,
            date: (now, Duration::ZERO),
            may_ask: now,
            will_ask: false,
            fresh_until: now,
        }
    }

    /// Sets the date, as the time since 1970. Paths depend on it only through timetables. Returns whether the date has
    /// jumped. A change of up to half a second forward is ignored, but only one of a millisecond back, because a date that is
    /// ahead would make things happen early.
    pub fn set_date(&mut self, now: Time, date: Duration) -> bool {
        let expected = self.date(now);
        let tolerance = Duration::from_millis(if date > expected { 500 } else { 1 });
        let jumped = expected.abs_diff(date) > tolerance;
        if jumped {
            self.date = (now, date);
            self.invalidate();
        }
        jumped
    }

    /// Changes the [default route](Identity::default_route).
    pub fn set_default_route(&mut self, site: Option<SiteName>) {
        if self.me.default_route != site {
            self.me.default_route = site;
            self.invalidate();
        }
    }

    /// The current date, as the time since 1970.
    pub fn date(&self, now: Time) -> Duration {
        self.date.1.saturating_add(now.since(self.date.0))
    }

    /// Reports that the first link to a neighbour has come up, or that its only link has a new connection.
    pub fn link_up(&mut self, now: Time, neighbour: &Neighbour) -> Result<(), TooManyNeighbours> {
        self.links_changed(now, neighbour)?;
        self.flood.remove(&neighbour.name);
        self.followers.remove(&neighbour.name);
        if !neighbour.leaf {
            self.flood.add_relay(&neighbour.name);
            if self.me.leaf {
                // Send this leaf's links at once. Waiting for the neighbour's digest would cost a round trip.
                for signed in self.lsdb.pages_of(&self.me.site).filter(|it| !it.record.page.is_advertising())
                {
                    self.flood.send(&neighbour.name, signed.record.key());
                }
            }
        } else if !self.me.leaf {
            self.followers.add(&neighbour.name);
            self.advertisements.add(Advertisement::Leaf(neighbour.name.clone()));
        }
        Ok(())
    }

    /// Reports that one of several links to a neighbour has come up or gone down, while another stayed up.
    pub fn links_changed(&mut self, now: Time, neighbour: &Neighbour) -> Result<(), TooManyNeighbours> {
        if neighbour.leaf {
            self.invalidate_site(&neighbour.name)
        } else {
            self.invalidate()
        }
        self.links.up(now, neighbour)?;
        // Gossip may now take another of the links.
        self.flood.listeners.insert(neighbour.name.clone());
        Ok(())
    }

    /// Sends a digest to a connected relay, as when its link came up, so that it sends any records that were lost.
    pub fn compare_with(&mut self, neighbour: &SiteName) {
        if self.links.get(neighbour).is_some_and(|link| link.is_up() && !link.to_leaf()) {
            self.flood.add_relay(neighbour);
        }
    }

    /// Reports that the last link to a neighbour has gone down. The link stays on the map.
    pub fn link_down(&mut self, now: Time, neighbour: &SiteName) {
        self.links.down(now, neighbour);
        self.flood.remove(neighbour);
        self.followers.remove(neighbour);
        self.invalidate_site(neighbour);
    }

    /// Reports that a stick has come from `site`. If the two sites have no link, this adds one that is down.
    pub fn add_stick_link(&mut self, now: Time, site: &SiteName, leaf: bool) {
        let neighbour = Neighbour {
            name: site.clone(),
            leaf,
            costs: [Some(STICK_COST); LEVELS],
            lowest: 0,
            dialled: false,
            timetable: None,
        };
        if self.links.get(site).is_none() && self.link_up(now, &neighbour).is_ok() {
            self.link_down(now, site);
        }
    }

    /// The record that follows `key` in the database, or the first record if there is no key.
    pub fn record_after(&self, key: Option<&RecordKey>) -> Option<&SignedRecord> {
        self.lsdb.after(key)
    }

    /// Handles a digest from a neighbour, by queuing the records that it lacks.
    pub fn receive_digest(&mut self, now: Time, from: &SiteName, digest: &Digest) {
        match self.links.get(from) {
            Some(link) if self.me.leaf && link.to_leaf() => {}
            Some(_) if self.me.leaf => {
                let sites = digest.wanted.iter().chain([&self.me.site]);
                self.flood.answer(now, from, digest, sites.flat_map(|site| self.lsdb.pages_of(site)));
                self.fresh_until = now + FRESH;
            }
            Some(link) if link.to_leaf() => self.answer_leaf(now, from, digest),
            Some(_) => self.flood.answer(now, from, digest, self.lsdb.iter()),
            None => {}
        }
    }

    /// Whether [`receive`](Self::receive) would keep this record, whose signed form has this many bytes. The caller
    /// needs to verify the signature only if so.
    pub fn is_news(&self, record: &Record, signed_size: usize) -> bool {
        self.lsdb.is_news(record, signed_size)
    }

    /// Handles a record from a neighbour. If the record [is news](Self::is_news), the caller must have verified its
    /// signature.
    pub fn receive(&mut self, now: Time, from: &SiteName, mut signed: SignedRecord) {
        let key = signed.record.key();
        let same = self.lsdb.get(&key).filter(|held| held.record.version == signed.record.version);
        if let Some(held) = same.filter(|held| key.0 != self.me.site && signed.is_older_than(held.born)) {
            // The same version needs no signature check, so take only its age and keep the verified copy.
            signed = SignedRecord { born: signed.born, ..held.clone() };
        } else if !self.is_news(&signed.record, signed.bytes.len()) {
            match self.lsdb.version(&key) {
                // The neighbour has lost its store, and must learn its highest sequence number. With no link, a stick
                // tells it.
                Some(held)
                    if held > signed.record.version
                        && signed.record.site == *from
                        && self.links.get(from).is_some_and(|link| link.is_up()) =>
                {
                    self.flood.send(from, key);
                }
                Some(held) if held == signed.record.version => self.flood.cancel(from, &key),
                _ => {}
            }
            return;
        }
        let is_advertising = key.1.is_advertising();
        if key.0 != self.me.site {
            if self.lsdb.generation(&key.0).is_some_and(|held| held < signed.record.generation()) {
                self.drop_site(&key.0);
            }
            if let Some(old) = self.lsdb.get(&key).filter(|_| !is_advertising) {
                self.clones.replaced(&old.record, &signed.record);
            }
            if !self.me.leaf {
                // Leaves are not told of links, except for the first page of a site, which puts it on their maps.
                let is_pushed = is_advertising || !self.has_links_of(&key.0);
                let mut leaves = if is_pushed { self.followers.of(&signed.record) } else { Vec::new() };
                // A leaf that has lost its store must be shown a record of its earlier epoch, so that it can replace it.
                let is_other_epoch =
                    self.lsdb.version(&key).is_none_or(|held| held.epoch != signed.record.version.epoch);
                leaves.extend(
                    (signed.record.leaf && is_other_epoch && self.is_linked(&key.0)).then(|| key.0.clone()),
                );
                self.flood.spread(&key, &leaves);
                self.flood.cancel(from, &key);
            }
            if !is_advertising {
                self.invalidate_for(&signed.record);
            }
            self.note_news(&signed.record);
            self.lsdb.insert(signed);
        } else if signed.record.generation() != self.me.generation {
            // The record is from a machine that this one has replaced, or that has replaced it.
        } else if is_advertising {
            self.was_overruled = true;
            self.advertisements.supersede(&signed.record);
        } else {
            self.was_overruled = true;
            self.links.adopt(now, &signed);
            self.invalidate();
        }
    }

    fn drop_site(&mut self, site: &SiteName) {
        self.invalidate_site(site);
        self.drop_records(&Vec::from_iter(self.lsdb.pages_of(site).map(|signed| signed.record.key())));
        self.clones.forget(site);
    }

    fn drop_records(&mut self, keys: &[RecordKey]) {
        for signed in keys.iter().filter_map(|key| self.lsdb.remove(key)) {
            let site = &signed.record.site;
            let withdrawn: BTreeSet<_> = signed.record.opaque_advertisements().collect();
            self.news.extend(
                withdrawn
                    .into_iter()
                    .map(|advertisement| AdvertisementChange::Removed(site.clone(), advertisement.clone())),
            );
        }
        self.flood.forget(keys);
    }

    /// Removes another site and its advertisements from the map. No link to it may be up.
    pub fn forget(&mut self, site: &SiteName) {
        self.drop_site(site);
        self.links.remove(site);
        self.advertisements.remove(&Advertisement::Leaf(site.clone()));
    }

    /// The keys of the records that were removed since the last call. Delete them from the store before saving new
    /// records.
    pub fn take_removed(&mut self) -> Vec<RecordKey> {
        std::mem::take(&mut self.lsdb.removed)
    }

    /// The other sites that are running on two machines at once.
    pub fn clones(&self) -> impl Iterator<Item = (&SiteName, ClonePair)> {
        self.clones.found.iter().map(|(site, &pair)| (site, pair))
    }

    /// The cloned sites whose kept machine has issued a record since the last call.
    pub fn take_heard_clones(&mut self) -> Vec<SiteName> {
        std::mem::take(&mut self.clones.heard)
    }

    /// Starts or stops draining. A draining site asks the mesh to route around it, and withdraws its advertisements.
    pub fn set_draining(&mut self, is_draining: bool) {
        if std::mem::replace(&mut self.is_draining, is_draining) != is_draining {
            self.links.origination.mark_all_stale();
            self.advertisements.origination.mark_all_stale();
        }
    }

    /// Whether the site is draining.
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    fn note_news(&mut self, record: &Record) {
        let old =
            self.lsdb.get(&record.key()).into_iter().flat_map(|held| held.record.opaque_advertisements());
        let (old, new): (BTreeSet<_>, BTreeSet<_>) =
            (old.collect(), record.opaque_advertisements().collect());
        self.news.extend(
            new.difference(&old).map(|&it| AdvertisementChange::Added(record.site.clone(), it.clone())),
        );
        self.news.extend(
            old.difference(&new).map(|&it| AdvertisementChange::Removed(record.site.clone(), it.clone())),
        );
    }

    /// Adds an advertisement for this site, unless it is present. The site may have up to [`ADVERTISEMENTS`](crate::ADVERTISEMENTS).
    pub fn advertise(&mut self, advertisement: Bytes) {
        self.advertisements.add(Advertisement::Opaque(advertisement));
    }

    /// Withdraws one of this site's advertisements.
    pub fn withdraw_advertisement(&mut self, advertisement: Bytes) {
        self.advertisements.remove(&Advertisement::Opaque(advertisement));
    }

    /// This site's advertisements.
    pub fn own_advertisements(&self) -> impl Iterator<Item = &Bytes> {
        self.advertisements.iter().filter_map(Advertisement::opaque)
    }

    /// The advertisements of all other sites, each reported as if it had just been added.
    pub fn remote_advertisements(&self) -> impl Iterator<Item = AdvertisementChange> {
        let others =
            self.lsdb.iter().map(|signed| &signed.record).filter(|record| record.site != self.me.site);
        others.flat_map(|record| {
            let distinct: BTreeSet<_> = record.opaque_advertisements().collect();
            distinct
                .into_iter()
                .map(|advertisement| AdvertisementChange::Added(record.site.clone(), advertisement.clone()))
        })
    }

    /// The changes to other sites' advertisements since the last call.
    pub fn take_advertisement_changes(&mut self) -> Vec<AdvertisementChange> {
        std::mem::take(&mut self.news)
    }

    /// Every site that this one has heard of, including itself.
    pub fn sites(&self) -> BTreeSet<&SiteName> {
        let mut sites: BTreeSet<_> = self.links.iter().map(|(name, _)| name).chain([&self.me.site]).collect();
        for record in self.lsdb.iter().map(|signed| &signed.record) {
            sites.insert(&record.site);
            sites.extend(record.advertisements.iter().filter_map(Advertisement::leaf));
        }
        sites
    }

    /// Whether the map shows the current state of links. A leaf's map does so only shortly after it has asked for
    /// updates.
    pub fn is_fresh(&self, now: Time) -> bool {
        !self.me.leaf || now < self.fresh_until
    }

    /// Makes a leaf ask its neighbours for updates, including those about `site`. A relay gets updates without asking.
    pub fn refresh(&mut self, site: Option<&SiteName>) {
        if self.me.leaf {
            if let Some(site) = site {
                self.flood.want(site);
            }
            self.will_ask = true;
        }
    }

    /// Issues the records and requests that are due. `sign` encodes and signs one of this site's records.
    pub fn tick(&mut self, now: Time, mut sign: impl FnMut(&Record) -> Bytes) {
        while let Some(mut record) =
            self.links.next_record(now, &self.me).or_else(|| self.advertisements.next_record(now, &self.me))
        {
            let date = self.date(now).as_millis() as u64;
            record.started = *self.started.get_or_insert(date);
            if self.is_draining {
                record.mark_draining();
            }
            // The record may be sent before it is stored. After a crash the mesh sends it back, and the site skips past
            // its number.
            let leaves = if record.page.is_advertising() { self.followers.of(&record) } else { Vec::new() };
            self.flood.spread(&record.key(), &leaves);
            self.lsdb.insert(SignedRecord { bytes: sign(&record), record, born: now });
        }
        if self.will_ask && self.may_ask <= now {
            self.flood.ask_relays();
            (self.will_ask, self.may_ask) = (false, now + ASKING_PAUSE);
        }
        if self.cache.valid_until().is_some_and(|until| until <= now) {
            self.invalidate();
        }
        while let Some((_, leaf)) = self.reviews.next().filter(|(at, _)| *at <= now).cloned() {
            self.invalidate_site(&leaf);
        }
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn next_wakeup(&self) -> Option<Time> {
        let asking = self.will_ask.then_some(self.may_ask);
        let aging = self.cache.valid_until().into_iter().chain(self.reviews.next().map(|&(at, _)| at)).min();
        [self.links.origination.next_due(), self.advertisements.origination.next_due(), asking, aging]
            .into_iter()
            .flatten()
            .min()
    }

    /// The records that have changed since the last call.
    pub fn take_unsaved(&mut self) -> impl Iterator<Item = &SignedRecord> {
        self.lsdb.take_unsaved()
    }

    /// Whether the mesh has shown this site a record of its own that its store lacked, since the last call. That means that
    /// its store has lost writes: in a crash, or by being wiped or restored from an older copy.
    pub fn take_overruled(&mut self) -> bool {
        std::mem::take(&mut self.was_overruled)
    }

    /// The paths that may have changed since the last call.
    pub fn take_changed(&mut self) -> PathChanges {
        std::mem::replace(&mut self.changed, PathChanges::NONE)
    }

    /// The neighbours for which there may be new [`gossip`](Self::gossip) since the last call. A caller that cannot
    /// send it all at once must remember to come back.
    pub fn take_listeners(&mut self) -> BTreeSet<SiteName> {
        std::mem::take(&mut self.flood.listeners)
    }

    /// The next routing message for a neighbour. Call this only when the link can send, so that records are as new as
    /// possible.
    pub fn gossip(&mut self, now: Time, neighbour: &SiteName) -> Option<Gossip<'_>> {
        self.flood.next(now, &self.me, neighbour, &self.lsdb)
    }

    /// Every site that this one has had a link to, and whether the link is up.
    pub fn neighbours(&self) -> impl Iterator<Item = (&SiteName, bool)> {
        self.links.iter().map(|(name, link)| (name, link.is_up()))
    }

    /// Whether a link to `site` is up.
    pub fn is_linked(&self, site: &SiteName) -> bool {
        self.links.get(site).is_some_and(|link| link.is_up())
    }

    /// How long the link to a neighbour has been down. This is zero if the link is up or unknown.
    pub fn down_for(&self, now: Time, neighbour: &SiteName) -> Duration {
        self.links
            .get(neighbour)
            .and_then(|link| link.top.down_since)
            .map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Whether `site` is on the map.
    pub fn knows(&self, site: &SiteName) -> bool {
        *site == self.me.site || self.links.get(site).is_some() || self.has_links_of(site)
    }

    fn has_links_of(&self, site: &SiteName) -> bool {
        self.lsdb.first_links(site).is_some()
    }

    /// Notes that any path may have changed.
    fn invalidate(&mut self) {
        (self.cache, self.reviews) = Default::default();
        self.changed = PathChanges::All;
    }

    /// Notes a change to the links of one site. If the site is a leaf, only the paths to that leaf can depend on them.
    fn invalidate_site(&mut self, site: &SiteName) {
        let is_relay = self.links.get(site).is_some_and(|link| !link.to_leaf())
            || self.lsdb.first_links(site).is_some_and(|record| !record.leaf);
        if is_relay || *site == self.me.site || self.me.default_route.as_ref() == Some(site) {
            return self.invalidate();
        }
        self.reviews.cancel(site);
        self.changed.add(site);
    }

    /// Notes the paths that another site's page of links will change, before it replaces its last version.
    fn invalidate_for(&mut self, record: &Record) {
        if record.leaf {
            return self.invalidate_site(&record.site);
        }
        let versions = || self.lsdb.get(&record.key()).map(|old| &old.record).into_iter().chain([record]);
        let is_same_epoch = self
            .lsdb
            .first_links(&record.site)
            .is_some_and(|first| first.version.epoch == record.version.epoch);
        if !is_same_epoch || !versions().all(Record::is_about_leaves) {
            return self.invalidate();
        }
        let leaves: BTreeSet<_> = versions().flat_map(Record::neighbours).cloned().collect();
        leaves.iter().for_each(|leaf| self.invalidate_site(leaf));
    }
}
