//! One site's routing, as a state machine.

mod paths;

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;

use crate::adjacency::{Adjacencies, Neighbour, TooManyNeighbours};
use crate::board::Board;
use crate::clones::{Clones, Twins};
use crate::flood::{self, Flood, Gossip};
use crate::grade::LEVELS;
use crate::lsdb::Lsdb;
use crate::maps::Maps;
use crate::record::{Advert, Digest, Posting, Record, RecordKey};
use crate::{Epoch, SiteName, Time};

/// How often, at most, a leaf asks its neighbours for news.
const ASKING_PAUSE: Duration = Duration::from_secs(2);

/// For how long an answer keeps a leaf's map fresh.
const FRESH: Duration = Duration::from_secs(5);

/// The cost of a link over which only sticks have gone.
const BY_HAND: u32 = 1000;

/// The site that a [`Router`] works for.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its name.
    pub site: SiteName,
    /// Whether it carries nothing for others.
    pub leaf: bool,
    /// That of its key, which is higher than that of any machine that it replaces.
    pub generation: u64,
    /// The epoch that it is in.
    pub epoch: Epoch,
    /// Where it sends what is for a site that is not on its map.
    pub default_route: Option<SiteName>,
}

/// A change to what another site has posted.
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// The site has put up this notice.
    Posted(SiteName, Bytes),
    /// It has taken it down.
    Removed(SiteName, Bytes),
}

/// Keeps a site's map and chooses paths on it.
///
/// Tell it about links and gossip, then call [`tick`](Self::tick), store what
/// [`take_unsaved`](Self::take_unsaved) gives, and send the [`gossip`](Self::gossip).
#[derive(Debug)]
pub struct Router {
    me: Identity,
    links: Adjacencies,
    board: Board,
    news: Vec<News>,
    lsdb: Lsdb,
    flood: Flood,
    clones: Clones,
    is_draining: bool,
    /// Whether the mesh has shown it a record of its own that its store did not have, since that was last asked.
    was_overruled: bool,
    /// The date of its first record.
    started: Option<u64>,
    /// Worked out when a path is asked for, so that a site with nothing to send pays nothing for churn.
    maps: Maps,
    changed: bool,
    /// One moment, on the site's clock and as a date.
    date: (Time, Duration),
    may_ask: Time,
    will_ask: bool,
    fresh_until: Time,
}

impl Router {
    /// A router with the records that the site has stored, and all its links down.
    pub fn new(now: Time, me: Identity, stored: impl IntoIterator<Item = Advert>) -> Self {
        let lsdb = Lsdb::load(stored);
        let (mut links, mut board) = (Adjacencies::default(), Board::default());
        for advert in lsdb.pages_of(&me.site) {
            if advert.record.page.is_board() { board.load(&advert.record) } else { links.adopt(now, advert) }
        }
        Self {
            me,
            links,
            board,
            news: Vec::new(),
            lsdb,
            flood: Flood::default(),
            clones: Clones::default(),
            is_draining: false,
            was_overruled: false,
            started: None,
            maps: Maps::default(),
            changed: true,
            date: (now, Duration::ZERO),
            may_ask: now,
            will_ask: false,
            fresh_until: now,
        }
    }

    /// Says what date it is: the time since 1970. Only timetables depend on it. Returns whether it has jumped.
    pub fn set_date(&mut self, now: Time, date: Duration) -> bool {
        let jumped = self.date(now).abs_diff(date) > Duration::from_millis(500);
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

    /// The date, as the site believes it to be.
    pub fn date(&self, now: Time) -> Duration {
        self.date.1.saturating_add(now.since(self.date.0))
    }

    /// The first link to a neighbour has come up, or its only one has a new connection.
    pub fn link_up(&mut self, now: Time, neighbour: &Neighbour) -> Result<(), TooManyNeighbours> {
        self.links.up(now, neighbour)?;
        self.flood.remove(&neighbour.name);
        if !neighbour.leaf {
            self.flood.add_carrier(&neighbour.name);
            if self.me.leaf {
                // The answer to its digest would show what the neighbour lacks, but a round trip later.
                for advert in self.lsdb.pages_of(&self.me.site).filter(|it| !it.record.page.is_board()) {
                    self.flood.send(&neighbour.name, advert.record.key());
                }
            }
        } else if !self.me.leaf {
            self.flood.add_leaf(&neighbour.name);
            self.board.post(Posting::Leaf(neighbour.name.clone()));
        }
        self.invalidate();
        Ok(())
    }

    /// One of several links to a neighbour has come up or gone down, and some link was up all the while.
    pub fn links_changed(&mut self, now: Time, neighbour: &Neighbour) -> Result<(), TooManyNeighbours> {
        self.invalidate();
        self.links.up(now, neighbour)
    }

    /// Sends a neighbour a digest, as when its link came up, so that it makes good any gossip that was lost.
    pub fn compare_with(&mut self, neighbour: &SiteName) {
        if self.links.get(neighbour).is_some_and(|link| link.is_up() && !link.to_leaf()) {
            self.flood.add_carrier(neighbour);
        }
    }

    /// The last link to a neighbour has gone down. It stays on the map.
    pub fn link_down(&mut self, now: Time, neighbour: &SiteName) {
        self.links.down(now, neighbour);
        self.flood.remove(neighbour);
        self.invalidate();
    }

    /// Something has come from `site` by hand. Unless they have a link, they get one that is down.
    pub fn met(&mut self, now: Time, site: &SiteName, leaf: bool) {
        let neighbour = Neighbour {
            name: site.clone(),
            leaf,
            costs: [Some(BY_HAND); LEVELS],
            lowest: 0,
            dialled: false,
            timetable: None,
        };
        if self.links.get(site).is_none() && self.link_up(now, &neighbour).is_ok() {
            self.link_down(now, site);
        }
    }

    /// The records that it holds, one at a time.
    pub fn record_after(&self, key: Option<&RecordKey>) -> Option<&Advert> {
        self.lsdb.after(key)
    }

    /// A neighbour has said what it holds.
    pub fn receive_digest(&mut self, now: Time, from: &SiteName, digest: &Digest) {
        match self.links.get(from) {
            Some(link) if self.me.leaf && link.to_leaf() => {}
            Some(_) if self.me.leaf => {
                let sites = digest.wanted.iter().chain([&self.me.site]);
                self.flood.answer(now, from, digest, sites.flat_map(|site| self.lsdb.pages_of(site)));
                self.fresh_until = now + FRESH;
            }
            Some(link) if link.to_leaf() => {
                self.flood.answer(now, from, digest, flood::for_leaf(&self.lsdb, from, &digest.wanted));
                self.flood.close_answer(from, flood::ahead_at_leaf(&self.lsdb, from, digest));
            }
            Some(_) => self.flood.answer(now, from, digest, self.lsdb.iter()),
            None => {}
        }
    }

    /// Whether [`receive`](Self::receive) would keep this record, which is sealed in so many bytes. No other needs its
    /// signature checked.
    pub fn is_news(&self, record: &Record, sealed: usize) -> bool {
        self.lsdb.is_news(record, sealed)
    }

    /// A neighbour has sent a record.
    pub fn receive(&mut self, now: Time, from: &SiteName, mut advert: Advert) {
        let key = advert.record.key();
        let same = self.lsdb.get(&key).filter(|held| held.record.version == advert.record.version);
        if let Some(held) = same.filter(|held| key.0 != self.me.site && advert.is_older_than(held.born)) {
            // Only its age is taken, since nothing else of it has been checked.
            advert = Advert { born: advert.born, ..held.clone() };
        } else if !self.is_news(&advert.record, advert.sealed.len()) {
            match self.lsdb.version(&key) {
                // A site that lost its store must learn how far its numbers had got. With no link, a stick tells it.
                Some(held)
                    if held > advert.record.version
                        && advert.record.site == *from
                        && self.links.get(from).is_some_and(|link| link.is_up()) =>
                {
                    self.flood.send(from, key);
                }
                Some(held) if held == advert.record.version => self.flood.spare(from, &key),
                _ => {}
            }
            return;
        }
        let is_board = key.1.is_board();
        if key.0 != self.me.site {
            if self.lsdb.generation(&key.0).is_some_and(|held| held < advert.record.generation()) {
                self.drop_records(&key.0);
            }
            if let Some(old) = self.lsdb.get(&key).filter(|_| !is_board) {
                self.clones.replaced(&old.record, &advert.record);
            }
            let for_leaves = is_board || (!advert.record.leaf && !self.has_links_of(&key.0));
            self.note_news(&advert.record);
            self.lsdb.insert(advert);
            if !self.me.leaf {
                self.flood.spread(&key, for_leaves);
                self.flood.spare(from, &key);
            }
        } else if advert.record.generation() != self.me.generation {
            return;
        } else if is_board {
            self.was_overruled = true;
            self.board.overrule(&advert.record);
        } else {
            self.was_overruled = true;
            self.links.adopt(now, &advert);
        }
        if !is_board {
            self.invalidate();
        }
    }

    fn drop_records(&mut self, site: &SiteName) {
        for advert in self.lsdb.remove_all(site) {
            let notices: BTreeSet<_> = advert.record.notices().collect();
            self.news.extend(notices.into_iter().map(|notice| News::Removed(site.clone(), notice.clone())));
        }
        self.flood.forget(site);
        self.clones.forget(site);
        self.invalidate();
    }

    /// Takes another site off the map, with all that it has posted. No link to it may be up.
    pub fn forget(&mut self, site: &SiteName) {
        self.drop_records(site);
        self.links.remove(site);
        self.board.remove(&Posting::Leaf(site.clone()));
    }

    /// The records that have left the map since the last call. They are to be deleted before any is saved.
    pub fn take_removed(&mut self) -> Vec<RecordKey> {
        std::mem::take(&mut self.lsdb.removed)
    }

    /// The other sites that run on two machines.
    pub fn clones(&self) -> impl Iterator<Item = (&SiteName, Twins)> {
        self.clones.found.iter().map(|(site, &twins)| (site, twins))
    }

    /// Those of them whose kept machine has issued a record since the last call.
    pub fn take_heard_clones(&mut self) -> Vec<SiteName> {
        std::mem::take(&mut self.clones.heard)
    }

    /// Has the mesh go round this site where it can, and hides its notices.
    pub fn set_draining(&mut self, is_draining: bool) {
        if std::mem::replace(&mut self.is_draining, is_draining) != is_draining {
            self.links.issues.outdate_all();
            self.board.issues.outdate_all();
        }
    }

    /// Whether it does so.
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    fn note_news(&mut self, record: &Record) {
        let old = self.lsdb.get(&record.key()).into_iter().flat_map(|held| held.record.notices());
        let (old, new): (BTreeSet<_>, BTreeSet<_>) = (old.collect(), record.notices().collect());
        self.news.extend(new.difference(&old).map(|&it| News::Posted(record.site.clone(), it.clone())));
        self.news.extend(old.difference(&new).map(|&it| News::Removed(record.site.clone(), it.clone())));
    }

    /// Puts a notice on this site's board, unless it is there. It may have [`NOTICES`](crate::NOTICES).
    pub fn post(&mut self, notice: Bytes) {
        self.board.post(Posting::Notice(notice));
    }

    /// Takes one down.
    pub fn unpost(&mut self, notice: Bytes) {
        self.board.remove(&Posting::Notice(notice));
    }

    /// Those that are up.
    pub fn posted(&self) -> impl Iterator<Item = &Bytes> {
        self.board.postings().filter_map(Posting::notice)
    }

    /// What other sites have posted, as if it were all new.
    pub fn notices(&self) -> impl Iterator<Item = News> {
        let others =
            self.lsdb.iter().map(|advert| &advert.record).filter(|record| record.site != self.me.site);
        others.flat_map(|record| {
            let distinct: BTreeSet<_> = record.notices().collect();
            distinct.into_iter().map(|notice| News::Posted(record.site.clone(), notice.clone()))
        })
    }

    /// How that has changed since the last call.
    pub fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    /// Every site that this one has heard of, itself too.
    pub fn sites(&self) -> BTreeSet<&SiteName> {
        let mut sites: BTreeSet<_> = self.links.iter().map(|(name, _)| name).chain([&self.me.site]).collect();
        for record in self.lsdb.iter().map(|advert| &advert.record) {
            sites.insert(&record.site);
            sites.extend(record.postings.iter().filter_map(Posting::leaf));
        }
        sites
    }

    /// Whether the map shows which links are up now. A leaf's does only just after it has asked.
    pub fn is_fresh(&self, now: Time) -> bool {
        !self.me.leaf || now < self.fresh_until
    }

    /// Has a leaf ask its neighbours for news, about `site` too. Other sites have it already.
    pub fn refresh(&mut self, site: Option<&SiteName>) {
        if self.me.leaf {
            site.into_iter().for_each(|site| self.flood.want(site));
            self.will_ask = true;
        }
    }

    /// Does what is due. `seal` encodes and signs a record of this site.
    pub fn tick(&mut self, now: Time, mut seal: impl FnMut(&Record) -> Bytes) {
        while let Some(mut record) =
            self.links.next_record(now, &self.me).or_else(|| self.board.next_record(now, &self.me))
        {
            let date = self.date(now).as_millis() as u64;
            record.started = *self.started.get_or_insert(date);
            if self.is_draining {
                record.make_unattractive();
            }
            // This may leave before it is stored. If we crash, the mesh shows it to us and we go past it.
            let key = record.key();
            self.lsdb.insert(Advert { sealed: seal(&record), record, born: now });
            self.flood.spread(&key, key.1.is_board());
        }
        if self.will_ask && self.may_ask <= now {
            self.flood.ask_carriers();
            (self.will_ask, self.may_ask) = (false, now + ASKING_PAUSE);
        }
        if self.maps.valid_until().is_some_and(|until| until <= now) {
            self.invalidate();
        }
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn next_wakeup(&self) -> Option<Time> {
        let asking = self.will_ask.then_some(self.may_ask);
        let aging = self.maps.valid_until();
        [self.links.issues.next_due(), self.board.issues.next_due(), asking, aging]
            .into_iter()
            .flatten()
            .min()
    }

    /// The records that have changed since the last call.
    pub fn take_unsaved(&mut self) -> impl Iterator<Item = &Advert> {
        self.lsdb.take_unsaved()
    }

    /// Whether the mesh has shown the site a newer record of its own than it had, since the last call. Its store is then
    /// behind what it once did: by a crash, or because it was wiped or put back to an older copy.
    pub fn take_overruled(&mut self) -> bool {
        std::mem::take(&mut self.was_overruled)
    }

    /// Whether any path may have changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    /// The neighbours for which there may be [`gossip`](Self::gossip).
    pub fn listeners(&self) -> impl Iterator<Item = &SiteName> {
        self.flood.creditors()
    }

    /// The next thing to tell a neighbour. Ask only when its link has room.
    pub fn gossip(&mut self, now: Time, neighbour: &SiteName) -> Option<Gossip<'_>> {
        self.flood.next(now, neighbour, &self.lsdb)
    }

    /// Every site that this one has had a link to, and whether the link is up.
    pub fn neighbours(&self) -> impl Iterator<Item = (&SiteName, bool)> {
        self.links.iter().map(|(name, link)| (name, link.is_up()))
    }

    /// How long the link to a neighbour has been down.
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
        self.lsdb.pages_of(site).next().is_some_and(|first| !first.record.page.is_board())
    }

    fn invalidate(&mut self) {
        self.maps = Maps::default();
        self.changed = true;
    }
}
