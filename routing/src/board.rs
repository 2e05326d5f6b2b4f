//! What a site posts for every other site to read, leaves too.

use std::collections::BTreeMap;

use crate::issue::Issues;
use crate::record::{PAGE_POSTINGS, Page, Posting, Record};
use crate::{Identity, Time};

/// A posting stays on its page, so a change costs the mesh one page however many the site has.
#[derive(Debug, Default)]
pub(crate) struct Board {
    pages: BTreeMap<Page, Vec<Posting>>,
    places: BTreeMap<Posting, Page>,
    pub(crate) issues: Issues,
}

impl Board {
    /// Takes up a page from the site's own store. Unlike links, postings are still true after a restart.
    pub(crate) fn load(&mut self, record: &Record) {
        self.places.extend(record.postings.iter().map(|posting| (posting.clone(), record.page)));
        self.pages.insert(record.page, record.postings.clone());
        self.issues.go_past(record.page, record.version.sequence);
    }

    /// The mesh holds a newer record of one of these pages, from a store that is lost. The next replaces it.
    pub(crate) fn overrule(&mut self, record: &Record) {
        self.issues.go_past(record.page, record.version.sequence);
        self.issues.outdate(record.page);
    }

    pub(crate) fn postings(&self) -> impl Iterator<Item = &Posting> {
        self.places.keys()
    }

    /// Does nothing if the posting is there, or every page is full.
    pub(crate) fn post(&mut self, posting: Posting) {
        let has_room =
            |page: &Page| self.pages.get(page).is_none_or(|postings| postings.len() < PAGE_POSTINGS);
        if !self.places.contains_key(&posting)
            && let Some(page) = Page::board().find(has_room)
        {
            self.pages.entry(page).or_default().push(posting.clone());
            self.places.insert(posting, page);
            self.issues.outdate(page);
        }
    }

    pub(crate) fn remove(&mut self, posting: &Posting) {
        if let Some(page) = self.places.remove(posting) {
            self.pages.entry(page).or_default().retain(|other| other != posting);
            self.issues.outdate(page);
        }
    }

    pub(crate) fn next_record(&mut self, now: Time, me: &Identity) -> Option<Record> {
        let (page, sequence) = self.issues.pop_due(now)?;
        let postings = self.pages.get(&page).cloned().unwrap_or_default();
        Some(Record { postings, ..Record::blank(me, page, sequence) })
    }
}
