//! The numbering of a site's pages: which list links, which hold timetables, and which hold advertisements.
//!
//! Release 0.1.0 knows the pages below 512, and 1,024 pages of advertisements. It ignores any other page, but reads the
//! links on every page below 512. So a hub fills those before it uses the later ones, and a relay of that release can
//! route to the hub's first 11,776 leaves.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

/// The most links on one page. When a link flaps, only its page is flooded, however many links the site has.
pub(crate) const PAGE_LINKS: usize = 32;

/// The most advertisements on one page.
pub(crate) const PAGE_ADVERTISEMENTS: usize = 32;

/// The most leaves that one site may have links to.
pub const LEAVES: usize = 32_768;

/// The most advertisements that the agent may make. The remaining space is for the names of the site's leaves.
pub const ADVERTISEMENTS: usize = PAGE_ADVERTISEMENTS * ADVERTISEMENT_PAGES as usize - LEAVES;

/// The low pages come in this many groups of four: links to relays, links to leaves, and the timetables of each.
const GROUPS: u16 = 128;

/// In this many groups, the page for the timetables of relays never lists leaves, since every leaf is sent that page.
const RESERVED_GROUPS: u16 = 16;

/// How many of the low pages may list leaves.
const LOW_LEAF_PAGES: u16 = 3 * GROUPS - RESERVED_GROUPS;

const ADVERTISEMENT_PAGES: u16 = 1920;

/// The numbers of the pages of advertisements. Only every fourth exists.
const ADVERTISING: Range<u16> = 4 * GROUPS..4 * (GROUPS + ADVERTISEMENT_PAGES);

/// The pages for the leaves that do not fit on the low pages.
const HIGH_LEAF_PAGES: Range<u16> =
    ADVERTISING.end..ADVERTISING.end + (LEAVES / PAGE_LINKS) as u16 - LOW_LEAF_PAGES;

/// A page of links that has no page for timetables in its group has one with this bit added to its number.
const HIGH_TIMETABLES: u16 = 1 << 15;

/// Identifies one page of a site's records.
///
/// Links to leaves have their own pages, which other leaves do not receive unasked. Each page of links has a companion
/// page for their timetables, which are long and seldom change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Page(u16);

impl Page {
    pub(crate) const FIRST: Self = Self(0);
    /// No record has this page.
    pub(crate) const LAST: Self = Self(u16::MAX);

    pub(crate) const LOW: RangeInclusive<Self> = Self::FIRST..=Self(ADVERTISING.start - 1);
    pub(crate) const ADVERTISING: RangeInclusive<Self> = Self(ADVERTISING.start)..=Self(ADVERTISING.end - 1);
    pub(crate) const HIGH: RangeInclusive<Self> = Self(ADVERTISING.end)..=Self::LAST;

    /// The page for links to relays that is filled after `index` others.
    pub(crate) fn for_relays(index: u16) -> Option<Self> {
        (index < GROUPS).then(|| Self(4 * index))
    }

    /// The page for links to leaves that is filled after `index` others.
    pub(crate) fn for_leaves(index: u16) -> Option<Self> {
        let mut pages = (0..GROUPS)
            .map(|group| 4 * group + 1)
            .chain((RESERVED_GROUPS..GROUPS).map(|group| 4 * group + 2))
            .chain((0..GROUPS).map(|group| 4 * group + 3))
            .chain(HIGH_LEAF_PAGES);
        pages.nth(index.into()).map(Self)
    }

    /// The page for the agent's advertisements that is filled after `index` others.
    pub(crate) fn for_advertisements(index: u16) -> Option<Self> {
        (index < ADVERTISEMENT_PAGES).then(|| Self(ADVERTISING.start + 4 * index))
    }

    /// The page for the names of leaves that is filled after `index` others. Names take the upper half of the pages
    /// that release 0.1.0 knows, from the top down, and then those that it does not know.
    pub(crate) fn for_names(index: u16) -> Option<Self> {
        (512..1024)
            .rev()
            .chain(1024..ADVERTISEMENT_PAGES)
            .nth(index.into())
            .and_then(Self::for_advertisements)
    }

    #[cfg(test)]
    pub(crate) fn every() -> impl Iterator<Item = Self> {
        (0..=u16::MAX).map(Self)
    }

    pub(crate) fn is_advertising(self) -> bool {
        ADVERTISING.contains(&self.0)
    }

    /// Whether this is a valid page number. There are 3,984, which limits the number of records from one site.
    pub(crate) fn exists(self) -> bool {
        if self.is_advertising() {
            return self.0.is_multiple_of(4);
        }
        self.0 < ADVERTISING.start || self.lists_leaves() || self.timetabled().is_some()
    }

    /// Whether any links on this page are links to leaves.
    pub(crate) fn lists_leaves(self) -> bool {
        let (group, place) = (self.0 / 4, self.0 % 4);
        let is_low = group < GROUPS && (place % 2 == 1 || (place == 2 && group >= RESERVED_GROUPS));
        is_low || HIGH_LEAF_PAGES.contains(&self.0)
    }

    /// Whether this page may have links to leaves, or the timetables of such links.
    pub(crate) fn mentions_leaves(self) -> bool {
        self.lists_leaves() || self.timetabled().is_some_and(Self::lists_leaves)
    }

    /// The page for the timetables of the links on this one.
    pub(crate) fn timetables(self) -> Self {
        let is_in_group = self.0 < ADVERTISING.start && self.0 % 4 < 2;
        Self(if is_in_group { self.0 + 2 } else { self.0 | HIGH_TIMETABLES })
    }

    /// The page of links whose timetables this page holds, if there is one.
    pub(crate) fn timetabled(self) -> Option<Self> {
        if self.0 < ADVERTISING.start {
            return (self.0 % 4 >= 2).then(|| Self(self.0 - 2));
        }
        Some(Self(self.0 & !HIGH_TIMETABLES))
            .filter(|links| links.lists_leaves() && links.timetables() == self)
    }

    /// The page's number.
    pub fn number(self) -> u16 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_leaf_has_a_page_for_its_link_and_one_for_its_timetable() {
        let pages: BTreeSet<_> = (0..).map_while(Page::for_leaves).collect();
        assert_eq!(pages.len() * PAGE_LINKS, LEAVES);
        assert_eq!(pages, Page::every().filter(|page| page.lists_leaves()).collect());
        for page in pages.into_iter().chain((0..).map_while(Page::for_relays)) {
            assert!(page.exists() && page.timetables().exists() && !page.timetables().is_advertising());
            assert_eq!(page.timetables().timetabled(), Some(page));
        }
    }

    #[test]
    fn first_leaves_are_on_pages_that_the_first_release_reads() {
        let known = (0..).map_while(Page::for_leaves).take_while(|page| page.number() < 512);
        assert_eq!(known.count() * PAGE_LINKS, 11_776);
    }
}
