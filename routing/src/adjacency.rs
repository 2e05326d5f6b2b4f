//! A site's own adjacencies: the state of its links to each neighbour, and the page on which each is listed.
//!
//! The router reports link changes here, and takes new records from here. An adjacency stays when its links go down, so
//! that paths can still be planned through it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::metric::{LEVELS, Metric, TOP};
use crate::origination::Origination;
use crate::page::{PAGE_LINKS, Page};
use crate::record::{LinkState, Record, SignedRecord};
use crate::{Identity, SiteName, Time, Timetable};

/// A site to which at least one link is up, as the agent describes it to the router.
#[derive(Clone, Debug)]
pub struct Neighbour {
    /// The neighbour's name.
    pub name: SiteName,
    /// Whether the neighbour is a leaf, which does not relay for other sites.
    pub leaf: bool,
    /// For each priority level, the cost of the cheapest link that is up and allows that level.
    pub costs: [Option<u32>; LEVELS],
    /// The lowest priority level that any link to the neighbour allows, whether it is up or not.
    pub lowest: usize,
    /// Whether this end dialled.
    pub dialled: bool,
    /// The timetable by which this end dials the link, if it has one.
    pub timetable: Option<Arc<Timetable>>,
}

/// The site's pages cannot list another neighbour.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the site has reached its limit of neighbours")]
pub struct TooManyNeighbours;

/// All the links to one neighbour, treated as one link at each priority level.
#[derive(Debug)]
pub(crate) struct Adjacency {
    page: Page,
    pub(crate) dialled: bool,
    /// The metric at the highest level, which every link allows.
    pub(crate) top: Metric,
    /// The metric at each lower level, or `None` where no link allows that level.
    lower: [Option<Metric>; TOP],
    pub(crate) timetable: Option<Arc<Timetable>>,
}

impl Adjacency {
    pub(crate) fn is_up(&self) -> bool {
        self.top.down_since.is_none()
    }

    pub(crate) fn at(&self, level: usize) -> Option<Metric> {
        self.lower.get(level).map_or(Some(self.top), |&metric| metric)
    }

    pub(crate) fn state(&self, now: Time, neighbour: &SiteName) -> LinkState {
        let lower = self.lower.map(|metric| metric.map(|metric| metric.state(now)));
        LinkState::new(neighbour.clone(), self.top.state(now), lower)
    }

    pub(crate) fn to_leaf(&self) -> bool {
        self.page.lists_leaves()
    }
}

/// The adjacency to every neighbour that the site has had a link to.
#[derive(Debug, Default)]
pub(crate) struct Adjacencies {
    links: BTreeMap<SiteName, Adjacency>,
    pages: BTreeMap<Page, Vec<SiteName>>,
    /// The neighbours that are not leaves.
    relays: BTreeSet<SiteName>,
    /// How many of the first pages for relays, and of those for leaves, are known to be full.
    filled: [u16; 2],
    pub(crate) origination: Origination,
}

impl Adjacencies {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&SiteName, &Adjacency)> {
        self.links.iter()
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = &SiteName> {
        self.relays.iter()
    }

    pub(crate) fn get(&self, neighbour: &SiteName) -> Option<&Adjacency> {
        self.links.get(neighbour)
    }

    pub(crate) fn up(&mut self, now: Time, neighbour: &Neighbour) -> Result<(), TooManyNeighbours> {
        let link = self.list(&neighbour.name, neighbour.leaf, None)?;
        link.top.up(now, neighbour.costs[TOP].expect("every link allows the top level"));
        for (level, metric) in link.lower.iter_mut().enumerate() {
            match neighbour.costs[level] {
                Some(cost) => metric.get_or_insert_with(Metric::new).up(now, cost),
                None if level < neighbour.lowest => *metric = None,
                None => metric.iter_mut().for_each(|metric| metric.down(now)),
            }
        }
        link.dialled = neighbour.dialled;
        let page = link.page;
        if neighbour.dialled && link.timetable != neighbour.timetable {
            link.timetable.clone_from(&neighbour.timetable);
            self.origination.mark_stale(page.timetables());
        }
        self.origination.mark_stale(page);
        Ok(())
    }

    pub(crate) fn down(&mut self, now: Time, neighbour: &SiteName) {
        if let Some(link) = self.links.get_mut(neighbour) {
            link.lower.iter_mut().flatten().chain([&mut link.top]).for_each(|metric| metric.down(now));
            let page = link.page;
            self.origination.mark_stale(page);
        }
    }

    pub(crate) fn remove(&mut self, neighbour: &SiteName) {
        if let Some(Adjacency { page, timetable, .. }) = self.links.remove(neighbour) {
            self.unlist(neighbour, page);
            if timetable.is_some() {
                self.origination.mark_stale(page.timetables());
            }
        }
    }

    /// Loads a record that this site made in another epoch, from its own store or from the mesh after the store was
    /// lost. The record's links stay on the map, and the page's next record gets a higher sequence number.
    pub(crate) fn adopt(&mut self, now: Time, signed: &SignedRecord) {
        let record = &signed.record;
        for state in &record.links {
            if self.links.contains_key(&state.neighbour) {
                continue;
            }
            if let Ok(link) = self.list(&state.neighbour, record.page.lists_leaves(), Some(record.page)) {
                link.top = state.top.adopted(now, signed.born);
                link.lower = std::array::from_fn(|level| Some(state.at(level)?.adopted(now, signed.born)));
            }
        }
        for (neighbour, timetable) in &record.timetables {
            // A link that was dialled in this epoch has a newer timetable than the record.
            if let Some(link) = self.links.get_mut(neighbour).filter(|link| !link.dialled) {
                link.timetable = Some(timetable.clone());
            }
        }
        self.origination.skip_past(record.page, record.version.sequence);
        self.origination.mark_stale(record.page);
    }

    fn unlist(&mut self, neighbour: &SiteName, page: Page) {
        self.pages.entry(page).or_default().retain(|name| name != neighbour);
        self.relays.remove(neighbour);
        self.filled = [0; 2];
        self.origination.mark_stale(page);
    }

    fn has_space(&self, page: Page) -> bool {
        self.pages.get(&page).is_none_or(|listed| listed.len() < PAGE_LINKS)
    }

    /// The first page that has space for a link to a leaf, or else for one to a relay.
    fn free_page(&mut self, leaf: bool) -> Result<Page, TooManyNeighbours> {
        let nth = if leaf { Page::for_leaves } else { Page::for_relays };
        loop {
            let page = nth(self.filled[usize::from(leaf)]).ok_or(TooManyNeighbours)?;
            if self.has_space(page) {
                return Ok(page);
            }
            self.filled[usize::from(leaf)] += 1;
        }
    }

    /// Finds or creates the adjacency to `neighbour`, and lists it on a page of the right kind. A link that was on the
    /// page `former` in another epoch goes back there, so that a restart moves no link from one record to another.
    fn list(
        &mut self,
        neighbour: &SiteName,
        leaf: bool,
        former: Option<Page>,
    ) -> Result<&mut Adjacency, TooManyNeighbours> {
        let listed = self.links.get(neighbour).map(|link| link.page);
        let page = match listed.filter(|page| page.lists_leaves() == leaf) {
            Some(page) => page,
            None => {
                let former = former.filter(|&page| self.has_space(page));
                let page = former.map_or_else(|| self.free_page(leaf), Ok)?;
                if let Some(old) = listed {
                    self.unlist(neighbour, old);
                }
                self.pages.entry(page).or_default().push(neighbour.clone());
                self.relays.extend((!leaf).then(|| neighbour.clone()));
                self.origination.mark_stale(page);
                page
            }
        };
        let new = Adjacency { page, dialled: false, top: Metric::new(), lower: [None; TOP], timetable: None };
        let link = self.links.entry(neighbour.clone()).or_insert(new);
        link.page = page;
        Ok(link)
    }

    /// A new record for a stale page whose pause has passed.
    pub(crate) fn next_record(&mut self, now: Time, me: &Identity) -> Option<Record> {
        let (page, sequence) = self.origination.pop_due(now)?;
        let mut record = Record::blank(me, page, sequence);
        let listed = |page: Page| self.pages.get(&page).into_iter().flatten();
        record.links.extend(listed(page).map(|neighbour| self.links[neighbour].state(now, neighbour)));
        for neighbour in page.timetabled().into_iter().flat_map(listed) {
            record
                .timetables
                .extend(self.links[neighbour].timetable.clone().map(|it| (neighbour.clone(), it)));
        }
        Some(record)
    }
}
