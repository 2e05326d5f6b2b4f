//! The checks on topics: subscriptions, their spread through the mesh, and retained and superseded values.
//!
//! A publication must reach each subscription that its origin listed before the publication was submitted, unless the
//! subscription was removed before it was accepted. It must also reach every queue that its trace lists. It may enter
//! only a queue that has had a matching subscription at some time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::{Address, Failure, KnownSite, Message, Recipients, SiteName, Subscription, Topic};

use super::{Entry, Ledger, Serial, serials_in};

/// Publications cycle through this many kinds. Each states its kind in a header, for filters to match.
pub(super) const KINDS: usize = 3;

/// The filter that matches one kind of publication. The ledger cannot evaluate any other filter.
pub fn filter_for(kind: usize) -> String {
    format!("header.kind = {}", kind % KINDS)
}

type Subscriptions = BTreeSet<(SiteName, Subscription)>;

/// The sites and subscriptions that one site has listed, and when it did.
#[derive(Debug)]
struct View {
    at: Duration,
    sites: Vec<SiteName>,
    subscriptions: Subscriptions,
}

#[derive(Debug, Default)]
pub(super) struct Topics {
    asked: Subscriptions,
    /// Every request to remove a subscription.
    removals: Vec<(SiteName, Subscription)>,
    /// The sites that have lost a store, once for each loss.
    losses: Vec<SiteName>,
    /// The time from which all sites agreed, and the length of `removals` then. `current` has the subscriptions that
    /// they agreed on.
    agreed: (Duration, usize),
    current: Option<Subscriptions>,
    views: BTreeMap<SiteName, View>,
    /// The retained or superseding values for each publisher and topic, in order of submission.
    values: BTreeMap<(SiteName, Topic), Vec<Serial>>,
    /// The values that each site has listed as retained.
    retained: BTreeMap<SiteName, BTreeSet<Serial>>,
}

fn queue((site, subscription): &(SiteName, Subscription)) -> Address {
    Address::new(subscription.queue.clone(), Some(site.clone()))
}

fn wants((_, subscription): &(SiteName, Subscription), entry: &Entry) -> bool {
    entry.topic().is_some_and(|topic| subscription.pattern.matches(topic))
        && subscription.filter.as_ref().is_none_or(|filter| *filter == filter_for(entry.mark.0))
}

impl Topics {
    pub(super) fn note(&mut self, entry: &Entry) {
        if let Some(topic) = entry.topic().filter(|_| entry.options.retain || entry.options.supersede) {
            self.values.entry((entry.from.clone(), topic.clone())).or_default().push(entry.mark);
        }
    }

    /// The queues that have ever had a subscription.
    pub(super) fn subscribers(&self) -> impl Iterator<Item = Address> {
        self.asked.iter().map(queue)
    }

    /// Whether all sites knew the same subscriptions and services when a message was sent.
    pub(super) fn had_agreed(&self, entry: &Entry) -> bool {
        self.current.is_some() && entry.submitted >= self.agreed.0
    }

    pub(super) fn has_asked_for(&self, entry: &Entry, to: &Address) -> bool {
        let current = self.current.as_ref().filter(|_| entry.submitted >= self.agreed.0);
        current.unwrap_or(&self.asked).iter().any(|asked| queue(asked) == *to && wants(asked, entry))
    }

    pub(super) fn remove_all_of(&mut self, address: &Address) {
        self.removals.extend(self.asked.iter().filter(|asked| queue(asked) == *address).cloned());
    }

    pub(super) fn store_lost(&mut self, site: &SiteName) {
        self.losses.push(site.clone());
    }

    /// How many times a queue may have lost a subscription, by unsubscribing or because its site lost a store.
    pub(super) fn departures(&self, to: &Address) -> usize {
        self.removals.iter().filter(|removed| queue(removed) == *to).count()
            + to.site().map_or(0, |site| self.losses_of(site))
    }

    pub(super) fn losses_of(&self, site: &SiteName) -> usize {
        self.losses.iter().filter(|&other| other == site).count()
    }

    fn was_removed(&self, (site, subscription): &(SiteName, Subscription)) -> bool {
        self.removals[self.agreed.1..].iter().any(|(at, removed)| {
            (at, &removed.queue, &removed.pattern) == (site, &subscription.queue, &subscription.pattern)
                && (removed.filter.is_none() || removed.filter == subscription.filter)
        })
    }
}

impl Ledger {
    pub(crate) fn subscribing(&mut self, site: &SiteName, subscription: &Subscription) {
        self.topics.asked.insert((site.clone(), subscription.clone()));
    }

    pub(crate) fn unsubscribing(&mut self, site: &SiteName, subscription: &Subscription) {
        self.topics.removals.push((site.clone(), subscription.clone()));
    }

    /// Records the sites and subscriptions that a site has listed.
    pub(crate) fn sites_listed(&mut self, at: Duration, site: &SiteName, sites: Vec<KnownSite>) {
        let mut view = View { at, sites: Vec::new(), subscriptions: BTreeSet::new() };
        for KnownSite { site, subscriptions, .. } in sites {
            view.subscriptions.extend(subscriptions.into_iter().map(|it| (site.clone(), it)));
            view.sites.push(site);
        }
        self.topics.views.insert(site.clone(), view);
    }

    /// Checks that all sites have listed the same subscriptions. Later publications must go to exactly those.
    pub(crate) fn agree(&mut self, now: Duration) {
        let Topics { views, current, agreed, removals, .. } = &mut self.topics;
        let own =
            views.iter().flat_map(|(site, view)| view.subscriptions.iter().filter(move |(at, _)| at == site));
        let current = current.insert(own.cloned().collect());
        *agreed = (now, removals.len());
        for (site, view) in views.iter() {
            if let Some((at, subscription)) = view.subscriptions.symmetric_difference(current).next() {
                self.broken.push(format!("{site} and {at} never agreed on {subscription:?}"));
            }
            if !view.sites.iter().eq(views.keys()) {
                self.broken.push(format!("{site} knows only these sites: {:?}", view.sites));
            }
        }
    }

    /// The recipients that the origin certainly knows of, for a message that is sent to `@all` or to a topic.
    pub(super) fn known_queues(&self, entry: &Entry) -> Vec<Address> {
        let view =
            self.topics.views.get(&entry.from).filter(|view| self.has_kept_store_since(&entry.from, view.at));
        // A site that has lost its store withdraws its old advertisements.
        let is_steady = |site: &SiteName| self.has_kept_store_since(site, self.topics.agreed.0);
        let mut queues = match (view, &entry.recipients) {
            (Some(view), Recipients::All(queue)) if view.sites.iter().all(is_steady) => {
                view.sites.iter().map(|site| Address::new(queue.clone(), Some(site.clone()))).collect()
            }
            (Some(view), Recipients::Subscribers(_)) => {
                let lasting =
                    view.subscriptions.iter().filter(|it| is_steady(&it.0) && !self.topics.was_removed(it));
                lasting.filter(|it| wants(it, entry)).map(queue).collect()
            }
            _ => Vec::new(),
        };
        queues.retain(|to| !self.may_leave_out(entry, to));
        queues
    }

    pub(super) fn is_still_known(&self, copy: &Entry) -> bool {
        self.has_kept_store(&copy.from, copy) && self.known_queues(copy).contains(&copy.to)
    }

    /// Whether a retained value can have reached a queue only as a live publication, and not as a replay to a new
    /// subscription.
    pub(super) fn came_live(&self, copy: &Entry) -> bool {
        copy.was_known
            && copy.owed
            && !self.is_justified(self.now, copy, &Failure::Dropped)
            && self.topics.asked.iter().filter(|asked| queue(asked) == copy.to).count() == 1
    }

    /// Whether a newer value that supersedes this one may have been sent to the same queue.
    pub(super) fn is_superseded(&self, entry: &Entry) -> bool {
        let Some(values) =
            entry.topic().and_then(|topic| self.topics.values.get(&(entry.from.clone(), topic.clone())))
        else {
            return false;
        };
        let rank = |value: Serial| self.entry(value).id.as_ref().map(|id| self.rank(id));
        let is_newer = |other: Serial| {
            other != entry.mark
                && (rank(other).is_none_or(|other| Some(other) > rank(entry.mark))
                    || !self.has_kept_store(&entry.from, self.entry(other)))
        };
        let is_original = *entry.destination() == SiteName::ANY;
        values.contains(&entry.mark)
            && values.iter().filter(|&&other| is_newer(other)).map(|&other| self.entry(other)).any(|newer| {
                newer.options.supersede && (is_original || self.topics.has_asked_for(newer, &entry.to))
            })
    }

    /// Records the values that a site has listed as retained.
    pub(crate) fn retained_listed(&mut self, site: &SiteName, values: &[Message]) {
        let serials = values.iter().flat_map(|value| serials_in(&value.content.body));
        self.topics.retained.insert(site.clone(), serials.collect());
    }

    /// The values that a site last listed as retained.
    pub fn retained_at(&self, site: &SiteName) -> Vec<Serial> {
        self.topics.retained.get(site).into_iter().flatten().copied().collect()
    }

    /// Reports retained values that are out of date: those that a site keeps after they were replaced or cleared, and
    /// latest values that are missing at their publisher, at a subscriber's site or in its queue.
    ///
    /// Call this on a settled mesh that agrees on its subscriptions, after every site has listed its retained values
    /// and dead letters.
    pub fn stale(&self) -> Vec<String> {
        let mut stale = Vec::new();
        for values in self.topics.values.values() {
            let retained = values.iter().map(|&value| self.entry(value)).filter(|entry| entry.options.retain);
            let last = retained.max_by_key(|entry| entry.id.as_ref().map(|id| self.rank(id)));
            let is_known =
                |last: &&Entry| last.id.is_some() && self.has_kept_store(&last.from, self.entry(values[0]));
            let Some(last) = last.filter(is_known) else { continue };
            for (site, held) in
                self.topics.retained.iter().filter(|(site, _)| self.has_kept_store(site, last))
            {
                let older = values.iter().find(|&value| *value != last.mark && held.contains(value));
                stale
                    .extend(older.map(|older| {
                        format!("{site} retains {older:?}, which {:?} has replaced", last.mark)
                    }));
            }
            if last.options.clear || self.may_have_expired(last, self.now) {
                continue;
            }
            let lacks = |site: &SiteName| !self.retained_at(site).contains(&last.mark);
            if lacks(&last.from) {
                stale.push(format!("{} does not retain its latest value, {:?}", last.from, last.mark));
            }
            for asked in self
                .topics
                .current
                .iter()
                .flatten()
                .filter(|asked| wants(asked, last) && self.has_kept_store(&asked.0, last))
            {
                let (to, mut copies) = (queue(asked), last.copies.iter().map(|&copy| self.entry(copy)));
                let was_given = copies.any(|copy| copy.to == to && (copy.delivered.is_some() || copy.dead));
                let copy = Entry { to: to.clone(), destroyed: false, ..last.clone() };
                // A value leaves no copy if it was too large, or if its publisher dropped it for lack of space.
                let may_fail = |cause| self.is_justified(self.now, &copy, &cause);
                let may_lack_value = may_fail(Failure::TooLarge)
                    || (self.is_short_of_space(&last.from) && may_fail(Failure::Dropped));
                let is_missed =
                    (lacks(&asked.0) && !may_lack_value) || !(was_given || self.may_vanish(&copy));
                if is_missed && !self.is_superseded(&copy) {
                    stale.push(format!("{to} lacks the latest value, {:?}", last.mark));
                }
            }
        }
        stale
    }
}
