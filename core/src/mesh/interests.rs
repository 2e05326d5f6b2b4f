//! A leaf's interests: the feeds of other leaves that it needs, and how far each of its relays has been told of them.
//!
//! A leaf tells each relay its interests on every connection. The relay answers once it has sent their records, and
//! then sends every change. Interests are not stored, because they follow from the config and from the lanes. One that
//! is not renewed lapses after a day. A site that is not a leaf has none.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_routing::{Feed, SiteName, Time};

use crate::model::{INTERESTS, InterestSync};

/// How long an interest lasts after it was last taken. The hourly sweep takes those again that are still needed.
const LASTS_FOR: Duration = Duration::from_hours(24);

struct Interest {
    /// Orders the interests, so that a relay is told each only once.
    serial: u64,
    /// When the interest was first taken.
    since: Time,
    until: Time,
}

/// The state of the exchange with a connected relay that answers interests.
#[derive(Default)]
struct Exchange {
    /// The serial of the last `Ask`, unless the relay must be told every interest.
    told: Option<u64>,
    /// An answer with a lower serial may have overtaken its records, on another link to the relay.
    valid_from: u64,
    must_forget: bool,
}

#[derive(Default)]
pub(super) struct Interests {
    all: BTreeMap<Feed, Interest>,
    serial: u64,
    exchanges: BTreeMap<SiteName, Exchange>,
    /// The connected relays of release 0.1.0 that have answered a digest. They send everything unasked.
    pushing: BTreeSet<SiteName>,
    /// The highest serial that a relay has answered.
    heard: u64,
    /// The value of `heard` when the directory was last brought up to date with the records that have arrived.
    answered: u64,
    /// When a link to a relay last came up.
    linked_at: Time,
}

impl Interests {
    pub(super) fn contains(&self, feed: &Feed) -> bool {
        self.all.contains_key(feed)
    }

    /// Takes or renews an interest, or one in all leaves if there are too many. If it has had no answer yet, this
    /// returns the time from which an answer could be expected.
    pub(super) fn take(&mut self, now: Time, feed: Feed) -> Option<Time> {
        let has_space = self.all.len() < INTERESTS || self.contains(&feed) || feed == Feed::Names;
        let interest = self.all.entry(if has_space { feed } else { Feed::ALL_LEAVES }).or_insert_with(|| {
            self.serial += 1;
            Interest { serial: self.serial, since: now, until: now }
        });
        interest.until = now + LASTS_FOR;
        let is_awaited = interest.serial > self.answered && self.pushing.is_empty();
        is_awaited.then(|| interest.since.max(self.linked_at))
    }

    /// Whether every interest has been answered.
    pub(super) fn are_answered(&self) -> bool {
        self.answered == self.serial
    }

    /// Whether a relay that answers interests is connected, and none that would send everything again.
    pub(super) fn may_forget(&self) -> bool {
        !self.exchanges.is_empty() && self.pushing.is_empty()
    }

    /// Drops the interests that have lapsed. Returns whether there were any.
    pub(super) fn expire(&mut self, now: Time) -> bool {
        self.all.extract_if(.., |_, interest| interest.until <= now).count() > 0
    }

    /// Has every connected relay forget what this leaf follows. Returns those relays.
    pub(super) fn start_afresh(&mut self) -> Vec<SiteName> {
        self.exchanges.values_mut().for_each(|exchange| exchange.must_forget = true);
        self.exchanges.keys().cloned().collect()
    }

    /// Tells a relay every interest again, because frames to or from it may have been lost or overtaken.
    pub(super) fn repeat_to(&mut self, relay: &SiteName) {
        if let Some(exchange) = self.exchanges.get_mut(relay) {
            self.serial += 1;
            (exchange.told, exchange.valid_from) = (None, self.serial);
        }
    }

    /// Ends the exchange with a neighbour, because its last connection has ended or been replaced.
    pub(super) fn reset(&mut self, now: Time, neighbour: &SiteName) {
        self.exchanges.remove(neighbour);
        self.pushing.remove(neighbour);
        self.linked_at = now;
    }

    /// Notes that a relay has answered this leaf's digest, and whether it `is_selective`. If not, it has sent all that
    /// it has.
    pub(super) fn receive_digest(&mut self, relay: &SiteName, is_selective: bool) {
        if is_selective {
            self.exchanges.entry(relay.clone()).or_default();
        } else {
            self.pushing.insert(relay.clone());
        }
    }

    pub(super) fn receive_answer(&mut self, relay: &SiteName, serial: u64) {
        if self.exchanges.get(relay).is_some_and(|it| it.valid_from <= serial && Some(serial) <= it.told) {
            self.heard = self.heard.max(serial);
        }
    }

    /// Counts the answers that have arrived, once the records that came before them are in the directory.
    pub(super) fn apply_answers(&mut self) {
        self.answered = self.heard;
    }

    /// The relays that have not been told every interest.
    pub(super) fn listeners(&self) -> impl Iterator<Item = &SiteName> {
        self.exchanges.iter().filter(|(_, it)| it.told != Some(self.serial)).map(|(relay, _)| relay)
    }

    /// The step that must reach a relay before this leaf's next digest, if there is one.
    pub(super) fn next_before_digest(&mut self, relay: &SiteName) -> Option<InterestSync> {
        std::mem::take(&mut self.exchanges.get_mut(relay)?.must_forget).then_some(InterestSync::Forget)
    }

    /// The interests that a relay has not been told, if there are any. `is_known` says whether a site is on the map.
    pub(super) fn next_ask(
        &mut self,
        relay: &SiteName,
        is_known: impl Fn(&SiteName) -> bool,
    ) -> Option<InterestSync> {
        let told = self.exchanges.get_mut(relay)?.told.replace(self.serial);
        if told == Some(self.serial) {
            return None;
        }
        let untold = self.all.iter().filter(|(_, interest)| Some(interest.serial) > told);
        let needs_links = |feed: &Feed| matches!(feed, Feed::Site(site) if !is_known(site));
        let feeds: Vec<_> = untold.map(|(feed, _)| (feed.clone(), needs_links(feed))).collect();
        (!feeds.is_empty()).then_some(InterestSync::Ask { serial: self.serial, feeds })
    }
}
