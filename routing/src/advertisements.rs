//! This site's advertisements, which every other site receives, including leaves.
//!
//! The agent advertises its subscriptions and services as opaque bytes. The router adds the names of the site's leaves.

use std::collections::BTreeMap;

use crate::origination::Origination;
use crate::record::{Advertisement, PAGE_ADVERTISEMENTS, Page, Record};
use crate::{Identity, Time};

/// The site's advertisements, divided into pages. Each stays on its page, so a change floods only that one page.
#[derive(Debug, Default)]
pub(crate) struct Advertisements {
    pages: BTreeMap<Page, Vec<Advertisement>>,
    places: BTreeMap<Advertisement, Page>,
    pub(crate) origination: Origination,
}

impl Advertisements {
    /// Loads a page from the site's own store. Unlike link states, advertisements stay valid across a restart.
    pub(crate) fn load(&mut self, record: &Record) {
        self.places
            .extend(record.advertisements.iter().map(|advertisement| (advertisement.clone(), record.page)));
        self.pages.insert(record.page, record.advertisements.clone());
        self.origination.skip_past(record.page, record.version.sequence);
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
        let has_space = |page: &Page| {
            self.pages.get(page).is_none_or(|advertisements| advertisements.len() < PAGE_ADVERTISEMENTS)
        };
        if !self.places.contains_key(&advertisement)
            && let Some(page) = Page::advertising().find(has_space)
        {
            self.pages.entry(page).or_default().push(advertisement.clone());
            self.places.insert(advertisement, page);
            self.origination.mark_stale(page);
        }
    }

    pub(crate) fn remove(&mut self, advertisement: &Advertisement) {
        if let Some(page) = self.places.remove(advertisement) {
            self.pages.entry(page).or_default().retain(|other| other != advertisement);
            self.origination.mark_stale(page);
        }
    }

    pub(crate) fn next_record(&mut self, now: Time, me: &Identity) -> Option<Record> {
        let (page, sequence) = self.origination.pop_due(now)?;
        let advertisements = self.pages.get(&page).cloned().unwrap_or_default();
        Some(Record { advertisements, ..Record::blank(me, page, sequence) })
    }
}
