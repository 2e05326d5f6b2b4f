//! A relay's side of the exchange of interests: what each connected leaf has asked about, and what it is owed.
//!
//! The relay has a leaf follow every other leaf whose advertisements match one of its interests, now or later. It also
//! gives each leaf a summary of the others' subscriptions. Nothing here is stored, since a leaf repeats its interests
//! on every connection.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::Pattern;
use waypost_routing::{Feed, Router, SiteName};

use super::directory::{Advertisement, Directory};
use crate::model::{Bucket, INTERESTS, Interest, InterestSync, MultiMap, Summary};

/// The most interests that are kept for one leaf. A leaf has more than its own limit here only if its `Forget` was
/// lost, and is then sent everything.
const KEPT_INTERESTS: usize = 2 * INTERESTS;

/// A connected leaf that asks for what it needs.
#[derive(Default)]
struct Asker {
    interests: BTreeSet<Interest>,
    summary: Summary,
    is_summary_sent: bool,
    /// The serial of the last `Ask`, until it has been answered.
    unanswered: Option<u64>,
}

#[derive(Default)]
pub(super) struct Askers {
    by_leaf: BTreeMap<SiteName, Asker>,
    by_interest: MultiMap<Interest, SiteName>,
    /// The leaves that have been owed a frame, since the links last took this set.
    pub(super) listeners: BTreeSet<SiteName>,
}

impl Askers {
    /// Starts to serve a leaf whose digest says that it asks, unless that has been done on this connection.
    pub(super) fn open(&mut self, router: &mut Router, directory: &Directory, leaf: &SiteName) {
        if !self.by_leaf.contains_key(leaf) {
            let summary = directory.summary(|site| site != leaf && router.is_leaf(site));
            self.by_leaf.insert(leaf.clone(), Asker { summary, ..Asker::default() });
            self.listeners.insert(leaf.clone());
            directory.event_feeds().for_each(|feed| router.follow(leaf, feed));
        }
    }

    /// Forgets a leaf's interests. Its next digest opens the exchange again.
    pub(super) fn close(&mut self, leaf: &SiteName) {
        for interest in self.by_leaf.remove(leaf).into_iter().flat_map(|asker| asker.interests) {
            self.by_interest.remove(&interest, leaf);
        }
        self.listeners.remove(leaf);
    }

    /// Sends a leaf its summary again, because the last one may have been lost.
    pub(super) fn repeat_to(&mut self, leaf: &SiteName) {
        if let Some(asker) = self.by_leaf.get_mut(leaf) {
            asker.is_summary_sent = false;
            self.listeners.insert(leaf.clone());
        }
    }

    /// Adds a leaf's interests, and queues the records that match them.
    pub(super) fn receive_ask(
        &mut self,
        router: &mut Router,
        directory: &Directory,
        leaf: &SiteName,
        serial: u64,
        interests: Vec<(Interest, bool)>,
    ) {
        self.open(router, directory, leaf);
        let asker = self.by_leaf.get_mut(leaf).expect("the exchange has just been opened");
        for (interest, is_new) in interests {
            if let (Interest::Site(site), true) = (&interest, is_new) {
                router.send_links(leaf, site);
            }
            let interest =
                if asker.interests.len() < KEPT_INTERESTS { interest } else { Interest::Everything };
            if asker.interests.insert(interest.clone()) {
                directory.feeds(&interest).into_iter().for_each(|feed| router.follow(leaf, feed));
                self.by_interest.insert(&interest, leaf.clone());
            }
        }
        asker.unanswered = asker.unanswered.max(Some(serial));
        self.listeners.insert(leaf.clone());
    }

    /// Acts on a new advertisement of the leaf `site`, which is in the directory already.
    pub(super) fn advertised(
        &mut self,
        router: &mut Router,
        directory: &Directory,
        site: &SiteName,
        advertisement: &Advertisement,
    ) {
        let interested = match advertisement {
            Advertisement::Service(queue) => {
                Vec::from_iter(self.by_interest.get(&Interest::Service(queue.clone())))
            }
            Advertisement::Subscription(subscription, _) => {
                let bucket = Bucket::of_pattern(&subscription.pattern);
                // Once two other leaves are in a bucket, every summary has it.
                let others =
                    directory.subscribers_in(bucket).filter(|&other| other != site && router.is_leaf(other));
                if others.take(2).count() < 2 {
                    self.add_to_summaries(bucket, site);
                }
                self.publishers(&subscription.pattern)
            }
            Advertisement::AllowFrom(..) | Advertisement::DropsOldest(_) | Advertisement::Rollback(_) => {
                return;
            }
        };
        interested.into_iter().for_each(|leaf| router.follow(leaf, Feed::Site(site.clone())));
    }

    fn add_to_summaries(&mut self, bucket: Bucket, subscriber: &SiteName) {
        for (leaf, asker) in self.by_leaf.iter_mut().filter(|(leaf, _)| *leaf != subscriber) {
            if asker.summary.insert(bucket) {
                asker.is_summary_sent = false;
                self.listeners.insert(leaf.clone());
            }
        }
    }

    /// The leaves that may publish on a topic that a pattern matches.
    fn publishers(&self, pattern: &Pattern) -> Vec<&SiteName> {
        let bucket = Bucket::of_pattern(pattern);
        if bucket == Bucket::EVENTS {
            return self.by_leaf.keys().collect();
        }
        let is_match = |interest: &Interest| match interest {
            Interest::Topic(topic) => pattern.matches(topic),
            _ => bucket == Bucket::WILDCARD,
        };
        // Every match starts with the text before the first wildcard, less its last dot, because `a.#` also matches `a`.
        let start = pattern.as_str().split(['*', '#']).next().unwrap_or_default().trim_end_matches('.');
        let lowest = start.parse().map_or(Interest::Bucket(Bucket::WILDCARD), Interest::Topic);
        let candidates = self.by_interest.starting_at(lowest).take_while(
            |(interest, _)| !matches!(interest, Interest::Topic(topic) if !topic.as_str().starts_with(start)),
        );
        let matches = candidates.filter(|(interest, _)| is_match(interest)).flat_map(|(_, leaves)| leaves);
        matches.chain(self.by_interest.get(&Interest::Bucket(bucket))).collect()
    }

    /// The summary, if a leaf has not been sent it.
    pub(super) fn next_summary(&mut self, leaf: &SiteName) -> Option<InterestSync> {
        let asker = self.by_leaf.get_mut(leaf)?;
        (!std::mem::replace(&mut asker.is_summary_sent, true)).then_some(InterestSync::Summary(asker.summary))
    }

    /// The answer that a leaf is owed, if any. Call this only when no record waits to be sent to the leaf.
    pub(super) fn next_answer(&mut self, leaf: &SiteName) -> Option<InterestSync> {
        self.by_leaf.get_mut(leaf)?.unanswered.take().map(InterestSync::Answer)
    }
}
