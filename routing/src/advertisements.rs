//! This site's advertisements.
//!
//! The agent advertises its subscriptions and services as opaque bytes. The router adds the names of the site's leaves.
//! The two kinds never share a page, so that a leaf can be sent the first without the second.

use std::collections::BTreeMap;

use crate::origination::Origination;
use crate::page::{PAGE_ADVERTISEMENTS, Page};
use crate::record::{Advertisement, Record};
use crate::{Identity, Time};

/// The site's advertisements, divided into pages. Each stays on its page, so a change floods only that one page.
#[derive(Debug, Default)]
pub(crate) struct Advertisements {
    pages: BTreeMap<Page, Vec<Advertisement>>,
    places: BTreeMap<Advertisement, Page>,
    /// How many of the first pages for opaque advertisements, and of those for names, are known to have no space.
    filled: [u16; 2],
    pub(crate) origination: Origination,
}

impl Advertisements {
    /// Loads the pages from the site's own store. Unlike link states, advertisements stay valid across a restart.
    pub(crate) fn load<'a>(records: impl Iterator<Item = &'a Record>) -> Self {
        let (mut this, mut misplaced) = (Self::default(), Vec::new());
        for record in records {
            this.places.extend(record.advertisements.iter().map(|it| (it.clone(), record.page)));
            this.pages.insert(record.page, record.advertisements.clone());
            this.origination.skip_past(record.page, record.version.sequence);
            // Release 0.1.0 put both kinds on one page.
            if !record.has_only_names() {
                misplaced.extend(record.advertisements.iter().filter(|it| it.leaf().is_some()));
            }
        }
        misplaced.iter().for_each(|name| this.remove(name));
        misplaced.into_iter().for_each(|name| this.add(name.clone()));
        this
    }

    /// Handles a newer record of one of these pages, which the mesh kept from a lost store. The page's next record
    /// replaces it.
    pub(crate) fn supersede(&mut self, record: &Record) {
        self.origination.skip_past(record.page, record.version.sequence);
        self.origination.mark_stale(record.page);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Advertisement> {
        self.places.keys()
    }

    /// Adds an advertisement, unless it is already present or every page is full.
    pub(crate) fn add(&mut self, advertisement: Advertisement) {
        if !self.places.contains_key(&advertisement)
            && let Some(page) = self.page_for(&advertisement)
        {
            self.pages.entry(page).or_default().push(advertisement.clone());
            self.places.insert(advertisement, page);
            self.origination.mark_stale(page);
        }
    }

    /// The first page that has space, and no advertisement of the other kind.
    fn page_for(&mut self, advertisement: &Advertisement) -> Option<Page> {
        let is_name = advertisement.leaf().is_some();
        let filled = &mut self.filled[usize::from(is_name)];
        loop {
            let page = if is_name { Page::for_names(*filled) } else { Page::for_advertisements(*filled) }?;
            let listed = self.pages.get(&page).map_or(&[][..], Vec::as_slice);
            let is_same_kind = listed.first().is_none_or(|first| first.leaf().is_some() == is_name);
            if is_same_kind && listed.len() < PAGE_ADVERTISEMENTS {
                return Some(page);
            }
            *filled += 1;
        }
    }

    pub(crate) fn remove(&mut self, advertisement: &Advertisement) {
        if let Some(page) = self.places.remove(advertisement) {
            self.pages.entry(page).or_default().retain(|other| other != advertisement);
            self.origination.mark_stale(page);
            self.filled = [0; 2];
        }
    }

    pub(crate) fn next_record(&mut self, now: Time, me: &Identity) -> Option<Record> {
        let (page, sequence) = self.origination.pop_due(now)?;
        let advertisements = self.pages.get(&page).cloned().unwrap_or_default();
        Some(Record { advertisements, ..Record::blank(me, page, sequence) })
    }
}
