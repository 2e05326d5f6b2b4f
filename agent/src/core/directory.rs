//! What the sites of the mesh want and offer: their subscriptions and services, as they were last heard of.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_config::filter::{Filter, Index, Subject};
use waypost_config::settings::Sites;
use waypost_mcl::{Address, Content, Priority, QueueName, Subscription, Topic, wire};
use waypost_routing::{Epoch, News, SiteName};

use super::context::Context;

/// What a site posts on its board.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Offer {
    /// The number tells it from an earlier one that was just like it, which has had the retained values.
    Subscription(Subscription, u64),
    Service(QueueName),
    /// A service takes messages only from the sites that match these patterns.
    AllowFrom(QueueName, Vec<String>),
    /// A queue with subscriptions would rather lose its oldest publications than hold publishers back.
    DropsOldest(QueueName),
    /// The site found in this epoch that its store may have [lost what it had confirmed](super::rollback).
    Rollback(Epoch),
}

impl Context {
    /// Puts an offer on this site's board or takes it down, unless that is so already.
    pub(crate) fn set_offer(&mut self, offer: Offer, is_made: bool) {
        match (self.directory.has(&self.site, &offer), is_made) {
            (false, true) => {
                self.router.post(offer.notice());
                self.directory.add(&self.site, offer);
            }
            (true, false) => {
                self.router.unpost(offer.notice());
                self.directory.remove(&self.site, &offer);
            }
            _ => {}
        }
    }
}

impl Offer {
    pub(crate) fn notice(&self) -> Bytes {
        wire::encode(self)
    }
}

#[derive(Default)]
struct Indexes {
    subscribers: Index<(Address, u64)>,
    /// The same with no filters.
    patterns: Index<(Address, u64)>,
}

#[derive(Default)]
pub(crate) struct Directory {
    /// With the number of pages that each is on: it may be on two while a site that was wiped starts afresh.
    offers: BTreeMap<SiteName, BTreeMap<Offer, (u32, Option<Filter>)>>,
    /// For applications' topics, and for the agents' own, which `#` alone does not ask for.
    indexes: [Indexes; 2],
    filters: usize,
    providers: BTreeMap<QueueName, BTreeSet<SiteName>>,
    /// The sites with a filter that cannot be read. Each is logged once.
    warned_of: BTreeSet<SiteName>,
}

impl Directory {
    /// Takes note of a change to another site's board. Returns its offer, if that is new.
    pub(crate) fn hear(&mut self, news: News) -> Option<(SiteName, Offer)> {
        match news {
            News::Posted(site, notice) => {
                let offer = wire::decode_known::<Offer>(&notice).ok()?;
                self.add(&site, offer.clone()).then_some((site, offer))
            }
            News::Removed(site, notice) => {
                self.remove(&site, &wire::decode_known(&notice).ok()?);
                None
            }
        }
    }

    /// Returns whether it is new.
    pub(crate) fn add(&mut self, site: &SiteName, offer: Offer) -> bool {
        let entry = match self.offers.entry(site.clone()).or_default().entry(offer) {
            Entry::Vacant(entry) => entry,
            Entry::Occupied(mut entry) => {
                entry.get_mut().0 += 1;
                return false;
            }
        };
        let mut filter = None;
        match entry.key() {
            Offer::Service(queue) => self.providers.entry(queue.clone()).or_default().extend([site.clone()]),
            Offer::Subscription(subscription, id) => {
                // A newer agent may know more of the language. Too much is better than nothing.
                let unreadable = |error| {
                    if self.warned_of.insert(site.clone()) {
                        warn!(%site, %error, "a subscription gets all of its topics, unfiltered");
                    }
                };
                filter =
                    subscription.filter.as_deref().and_then(|text| text.parse().map_err(unreadable).ok());
                let value = (Address::new(subscription.queue.clone(), Some(site.clone())), *id);
                let indexes = &mut self.indexes[usize::from(subscription.pattern.is_of_events())];
                indexes.patterns.insert(&subscription.pattern, None, value.clone());
                indexes.subscribers.insert(&subscription.pattern, filter.as_ref(), value);
                self.filters += usize::from(filter.is_some());
            }
            Offer::AllowFrom(..) | Offer::DropsOldest(_) | Offer::Rollback(_) => {}
        }
        entry.insert((1, filter));
        true
    }

    pub(crate) fn remove(&mut self, site: &SiteName, offer: &Offer) {
        let Some(offers) = self.offers.get_mut(site) else { return };
        let Some((pages, filter)) = offers.remove(offer) else { return };
        match offer {
            _ if pages > 1 => drop(offers.insert(offer.clone(), (pages - 1, filter))),
            Offer::Service(queue) => {
                if self.providers.get_mut(queue).is_some_and(|sites| sites.remove(site) && sites.is_empty()) {
                    self.providers.remove(queue);
                }
            }
            Offer::Subscription(subscription, id) => {
                let value = (Address::new(subscription.queue.clone(), Some(site.clone())), *id);
                let indexes = &mut self.indexes[usize::from(subscription.pattern.is_of_events())];
                indexes.patterns.remove(&subscription.pattern, None, &value);
                indexes.subscribers.remove(&subscription.pattern, filter.as_ref(), &value);
                self.filters -= usize::from(filter.is_some());
            }
            Offer::AllowFrom(..) | Offer::DropsOldest(_) | Offer::Rollback(_) => {}
        }
    }

    pub(crate) fn has(&self, site: &SiteName, offer: &Offer) -> bool {
        self.offers.get(site).is_some_and(|offers| offers.contains_key(offer))
    }

    /// Whether a site's service takes messages from `sender`, as far as that site has said.
    pub(crate) fn service_takes(&self, site: &SiteName, queue: &QueueName, sender: &SiteName) -> bool {
        let lowest = Offer::AllowFrom(queue.clone(), Vec::new());
        match self.offers.get(site).and_then(|offers| offers.range(lowest..).next()) {
            Some((Offer::AllowFrom(of, patterns), _)) if of == queue => Sites::any_matches(patterns, sender),
            _ => true,
        }
    }

    /// The last rollback that a site has announced.
    pub(crate) fn rollback(&self, site: &SiteName) -> Option<Epoch> {
        match self.offers.get(site)?.last_key_value()? {
            (&Offer::Rollback(epoch), _) => Some(epoch),
            _ => None,
        }
    }

    /// The sites that have announced one.
    pub(crate) fn rolled_back(&self) -> impl Iterator<Item = &SiteName> {
        self.offers.keys().filter(|site| self.rollback(site).is_some())
    }

    /// Whether a site's queue has any subscription.
    pub(crate) fn is_subscriber(&self, site: &SiteName, queue: &QueueName) -> bool {
        self.offers(site).any(|offer| matches!(offer, Offer::Subscription(it, _) if it.queue == *queue))
    }

    pub(crate) fn offers(&self, site: &SiteName) -> impl Iterator<Item = &Offer> {
        self.offers.get(site).into_iter().flat_map(BTreeMap::keys)
    }

    /// The filter of a subscription, if the site still has that.
    pub(crate) fn filter(&self, site: &SiteName, offer: &Offer) -> Option<Option<Filter>> {
        self.offers.get(site)?.get(offer).map(|(_, filter)| filter.clone())
    }

    pub(crate) fn providers(&self, queue: &QueueName) -> impl Iterator<Item = &SiteName> {
        self.providers.get(queue).into_iter().flatten()
    }

    /// Whether two publications on one topic may be for different queues.
    pub(crate) fn has_filters(&self) -> bool {
        self.filters > 0
    }

    /// The queues that want a publication.
    pub(crate) fn subscribers(&self, topic: &Topic, subject: &Subject) -> BTreeSet<Address> {
        self.indexes[usize::from(topic.is_of_events())]
            .subscribers
            .matches(topic, subject)
            .into_iter()
            .map(|(address, _)| address)
            .collect()
    }

    /// The queues that want some of the publications on a topic.
    pub(crate) fn watchers(&self, topic: &Topic) -> impl Iterator<Item = Address> + use<> {
        let (content, origin) = (Content::default(), SiteName::ANY);
        let watchers = self.indexes[usize::from(topic.is_of_events())]
            .patterns
            .matches(topic, &Subject::new(&content, Priority::Normal, &origin, None));
        watchers.into_iter().map(|(address, _)| address)
    }
}
