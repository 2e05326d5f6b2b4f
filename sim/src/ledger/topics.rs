//! The checks on topics: who has subscribed, who knows of it, and what is retained or superseded.
//!
//! A publication is owed to a subscription that its site had listed before it was handed in, unless that has been
//! removed by the time it is accepted. It is owed to whatever its trace lists, too. It may enter only a queue that
//! has asked for it at some time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::{Address, Failure, KnownSite, Message, Recipients, SiteName, Subscription, Topic};

use super::{Entry, Ledger, Serial, serials_in};

/// Publications are of so many kinds in turn, and say which in a header.
pub(super) const KINDS: usize = 3;

/// The filter for one kind of publication. The ledger understands no other.
pub fn filter_for(kind: usize) -> String {
    format!("header.kind = {}", kind % KINDS)
}

type Subscriptions = BTreeSet<(SiteName, Subscription)>;

/// What a site has listed, and when.
#[derive(Debug)]
struct View {
    at: Duration,
    sites: Vec<SiteName>,
    subscriptions: Subscriptions,
}

#[derive(Debug, Default)]
pub(super) struct Topics {
    asked: Subscriptions,
    /// Every request to remove one.
    removals: Vec<(SiteName, Subscription)>,
    /// A site for each store that has been lost.
    losses: Vec<SiteName>,
    /// From when all sites knew the same, how many removals there had been, and the subscriptions then.
    agreed: (Duration, usize),
    current: Option<Subscriptions>,
    views: BTreeMap<SiteName, View>,
    /// The values of each site and topic, as they were handed in.
    values: BTreeMap<(SiteName, Topic), Vec<Serial>>,
    /// What each site has said that it retains.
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
        self.current.is_some() && entry.ordered >= self.agreed.0
    }

    pub(super) fn has_asked_for(&self, entry: &Entry, to: &Address) -> bool {
        let current = self.current.as_ref().filter(|_| entry.ordered >= self.agreed.0);
        current.unwrap_or(&self.asked).iter().any(|asked| queue(asked) == *to && wants(asked, entry))
    }

    pub(super) fn remove_all_of(&mut self, address: &Address) {
        self.removals.extend(self.asked.iter().filter(|asked| queue(asked) == *address).cloned());
    }

    pub(super) fn store_lost(&mut self, site: &SiteName) {
        self.losses.push(site.clone());
    }

    /// How often a queue may have lost a subscription: by asking to, or with its site's store.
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

    /// A site has listed the sites and subscriptions that it knows.
    pub(crate) fn shown(&mut self, at: Duration, site: &SiteName, sites: Vec<KnownSite>) {
        let mut view = View { at, sites: Vec::new(), subscriptions: BTreeSet::new() };
        for KnownSite { site, subscriptions, .. } in sites {
            view.subscriptions.extend(subscriptions.into_iter().map(|it| (site.clone(), it)));
            view.sites.push(site);
        }
        self.topics.views.insert(site.clone(), view);
    }

    /// Every site must have listed the same. From now on, a publication is for just those subscriptions.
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
                self.broken.push(format!("{site} has heard of only {:?}", view.sites));
            }
        }
    }

    /// The queues that the sender's site is known to know of, for a message that does not name them.
    pub(super) fn known_queues(&self, entry: &Entry) -> Vec<Address> {
        let view =
            self.topics.views.get(&entry.from).filter(|view| self.has_kept_since(&entry.from, view.at));
        // A site that has lost its store takes back what it had posted.
        let is_steady = |site: &SiteName| self.has_kept_since(site, self.topics.agreed.0);
        match (view, &entry.ordered_to) {
            (Some(view), Recipients::All(queue)) if view.sites.iter().all(is_steady) => {
                view.sites.iter().map(|site| Address::new(queue.clone(), Some(site.clone()))).collect()
            }
            (Some(view), Recipients::Subscribers(_)) => {
                let lasting =
                    view.subscriptions.iter().filter(|it| is_steady(&it.0) && !self.topics.was_removed(it));
                lasting.filter(|it| wants(it, entry)).map(queue).collect()
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn is_still_known(&self, copy: &Entry) -> bool {
        self.has_kept(&copy.from, copy) && self.known_queues(copy).contains(&copy.to)
    }

    /// Whether a retained value can have reached a queue only as any publication does.
    pub(super) fn came_live(&self, copy: &Entry) -> bool {
        copy.foreseen
            && copy.owed
            && self.topics.asked.iter().filter(|asked| queue(asked) == copy.to).count() == 1
    }

    /// Whether a newer value, which supersedes, may have been on its way to the same queue.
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
                    || !self.has_kept(&entry.from, self.entry(other)))
        };
        let is_whole = *entry.destination() == SiteName::ANY;
        values.contains(&entry.mark)
            && values.iter().filter(|&&other| is_newer(other)).map(|&other| self.entry(other)).any(|newer| {
                newer.options.supersede && (is_whole || self.topics.has_asked_for(newer, &entry.to))
            })
    }

    /// A site has listed the values that it retains.
    pub(crate) fn retains(&mut self, site: &SiteName, values: &[Message]) {
        let serials = values.iter().flat_map(|value| serials_in(&value.content.body));
        self.topics.retained.insert(site.clone(), serials.collect());
    }

    /// The values that a site last said it retains.
    pub fn retained_at(&self, site: &SiteName) -> Vec<Serial> {
        self.topics.retained.get(site).into_iter().flatten().copied().collect()
    }

    /// The values that a site still retains though they have been replaced or cleared, and the last values that their
    /// publisher, a subscriber's site or its queue lacks. It holds in a settled mesh that agrees on its subscriptions,
    /// and whose values and dead letters are all listed.
    pub fn stale(&self) -> Vec<String> {
        let mut stale = Vec::new();
        for values in self.topics.values.values() {
            let retained = values.iter().map(|&value| self.entry(value)).filter(|entry| entry.options.retain);
            let last = retained.max_by_key(|entry| entry.id.as_ref().map(|id| self.rank(id)));
            let is_known =
                |last: &&Entry| last.id.is_some() && self.has_kept(&last.from, self.entry(values[0]));
            let Some(last) = last.filter(is_known) else { continue };
            for (site, held) in self.topics.retained.iter().filter(|(site, _)| self.has_kept(site, last)) {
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
                stale.push(format!("{} does not retain its last value, {:?}", last.from, last.mark));
            }
            for asked in self
                .topics
                .current
                .iter()
                .flatten()
                .filter(|asked| wants(asked, last) && self.has_kept(&asked.0, last))
            {
                let (to, mut copies) = (queue(asked), last.copies.iter().map(|&copy| self.entry(copy)));
                let was_given = copies.any(|copy| copy.to == to && (copy.delivered.is_some() || copy.dead));
                let copy = Entry { to: to.clone(), destroyed: false, ..last.clone() };
                // A value that its publisher has dropped for want of room, or that was too large, leaves no copy.
                let may_fail = |cause| self.is_fair(self.now, &copy, &cause);
                let may_lack_it = may_fail(Failure::TooLarge)
                    || (self.is_cramped(&last.from) && may_fail(Failure::Dropped));
                let is_missed = (lacks(&asked.0) && !may_lack_it) || !(was_given || self.may_vanish(&copy));
                if is_missed && !self.is_superseded(&copy) {
                    stale.push(format!("{to} lacks the last value, {:?}", last.mark));
                }
            }
        }
        stale
    }
}
