//! The directory: an index of what sites advertise, including this one. A relay has the advertisements of every site,
//! and a leaf has those of the relays and of the leaves that it has an interest in.
//!
//! Advertisements travel in link-state records, so the directory is as fresh as the map, and is rebuilt from the stored
//! map at each start. Senders ask it for the subscribers of a topic and the providers of a service.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_config::filter::{Filter, Index, Subject};
use waypost_config::settings::{Permission, Settings, Sites};
use waypost_mcl::{Address, Content, Priority, QueueName, Subscription, Topic, wire};
use waypost_routing::{AdvertisementChange, Epoch, SiteName};

/// Something that a site tells the whole mesh about itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Advertisement {
    /// A subscription and its id. One that is ended and made again gets a new id, and so is sent retained values again.
    Subscription(Subscription, u64),
    Service(QueueName),
    /// A service accepts messages only from the sites that match these patterns.
    AllowFrom(QueueName, Vec<String>),
    /// Publishers may drop their oldest publications for this queue, instead of waiting for space.
    DropsOldest(QueueName),
    /// The site found in this epoch that its store may have [lost what it had confirmed](super::rollback).
    /// This variant must sort last, because [`Directory::rollback`] looks only at a site's last advertisement.
    Rollback(Epoch),
}

impl Advertisement {
    pub(crate) fn encode(&self) -> Bytes {
        wire::encode(self)
    }

    /// Whether this is a subscription to topics that stay at this site, of which other sites are not told.
    pub(crate) fn is_local(&self, settings: &Settings) -> bool {
        matches!(self, Self::Subscription(it, _) if settings.local_topics.iter().any(|local| local.covers(&it.pattern)))
    }

    pub(crate) fn is_subscription_of(&self, queue: &QueueName) -> bool {
        matches!(self, Self::Subscription(subscription, _) if subscription.queue == *queue)
    }
}

/// Finds subscriptions by topic. Each entry is the address of a subscription's queue, and the subscription's id.
#[derive(Default)]
struct Indexes {
    subscribers: Index<(Address, u64)>,
    /// The same subscriptions without their filters.
    patterns: Index<(Address, u64)>,
}

#[derive(Default)]
pub(crate) struct Directory {
    /// Each site's advertisements, with the number of its record pages that list each, and any parsed filter. Two pages
    /// may list the same advertisement while a site that was wiped starts afresh.
    advertisements: BTreeMap<SiteName, BTreeMap<Advertisement, (u32, Option<Filter>)>>,
    /// The indexes for the topics of applications, and for those of events. They are apart so that `#` gets no events.
    indexes: [Indexes; 2],
    /// How many subscriptions have a filter.
    filters: usize,
    providers: BTreeMap<QueueName, BTreeSet<SiteName>>,
    /// The sites that have advertised a filter which this agent cannot parse. Each is logged once.
    warned_of: BTreeSet<SiteName>,
}

impl Directory {
    /// Applies a change to another site's advertisements. Returns the advertisement if it is new. A kind that only a
    /// later release knows is ignored.
    pub(crate) fn apply_change(&mut self, change: AdvertisementChange) -> Option<(SiteName, Advertisement)> {
        match change {
            AdvertisementChange::Added(site, bytes) => {
                let advertisement = wire::decode_known::<Advertisement>(&bytes).ok()?;
                self.add(&site, advertisement.clone()).then_some((site, advertisement))
            }
            AdvertisementChange::Removed(site, bytes) => {
                self.remove(&site, &wire::decode_known(&bytes).ok()?);
                None
            }
        }
    }

    /// Adds an advertisement, or counts one more page that lists it. Returns whether it is new.
    pub(crate) fn add(&mut self, site: &SiteName, advertisement: Advertisement) -> bool {
        let entry = match self.advertisements.entry(site.clone()).or_default().entry(advertisement) {
            Entry::Vacant(entry) => entry,
            Entry::Occupied(mut entry) => {
                entry.get_mut().0 += 1;
                return false;
            }
        };
        let mut filter = None;
        match entry.key() {
            Advertisement::Service(queue) => {
                self.providers.entry(queue.clone()).or_default().extend([site.clone()])
            }
            Advertisement::Subscription(subscription, id) => {
                // A newer agent may know more of the filter language. Sending it too much is better than sending
                // nothing.
                let warn_once = |error| {
                    if self.warned_of.insert(site.clone()) {
                        warn!(%site, %error, "cannot parse a subscriber's filter, so it gets every publication that matches its pattern; upgrade this agent");
                    }
                };
                filter = subscription.filter.as_deref().and_then(|text| text.parse().map_err(warn_once).ok());
                let value = (Address::new(subscription.queue.clone(), Some(site.clone())), *id);
                let indexes = &mut self.indexes[usize::from(subscription.pattern.is_for_events())];
                indexes.patterns.insert(&subscription.pattern, None, value.clone());
                indexes.subscribers.insert(&subscription.pattern, filter.as_ref(), value);
                self.filters += usize::from(filter.is_some());
            }
            Advertisement::AllowFrom(..) | Advertisement::DropsOldest(_) | Advertisement::Rollback(_) => {}
        }
        entry.insert((1, filter));
        true
    }

    /// Counts one page fewer that lists an advertisement, and removes the advertisement with the last.
    pub(super) fn remove(&mut self, site: &SiteName, advertisement: &Advertisement) {
        let Some(advertisements) = self.advertisements.get_mut(site) else { return };
        let Some((pages, filter)) = advertisements.remove(advertisement) else { return };
        match advertisement {
            _ if pages > 1 => drop(advertisements.insert(advertisement.clone(), (pages - 1, filter))),
            Advertisement::Service(queue) => {
                if self.providers.get_mut(queue).is_some_and(|sites| sites.remove(site) && sites.is_empty()) {
                    self.providers.remove(queue);
                }
            }
            Advertisement::Subscription(subscription, id) => {
                let value = (Address::new(subscription.queue.clone(), Some(site.clone())), *id);
                let indexes = &mut self.indexes[usize::from(subscription.pattern.is_for_events())];
                indexes.patterns.remove(&subscription.pattern, None, &value);
                indexes.subscribers.remove(&subscription.pattern, filter.as_ref(), &value);
                self.filters -= usize::from(filter.is_some());
            }
            Advertisement::AllowFrom(..) | Advertisement::DropsOldest(_) | Advertisement::Rollback(_) => {}
        }
    }

    pub(crate) fn has(&self, site: &SiteName, advertisement: &Advertisement) -> bool {
        self.advertisements.get(site).is_some_and(|advertisements| advertisements.contains_key(advertisement))
    }

    /// What the advertised `allow_from` of a site's service says about `sender`.
    pub(crate) fn service_allows(&self, site: &SiteName, queue: &QueueName, sender: &SiteName) -> Permission {
        let lowest = Advertisement::AllowFrom(queue.clone(), Vec::new());
        match self.advertisements.get(site).and_then(|advertisements| advertisements.range(lowest..).next()) {
            Some((Advertisement::AllowFrom(service, patterns), _)) if service == queue => {
                Sites::judge_by(patterns, sender)
            }
            _ => Permission::Unset,
        }
    }

    /// The epoch of the last rollback that a site has announced.
    pub(crate) fn rollback(&self, site: &SiteName) -> Option<Epoch> {
        match self.advertisements.get(site)?.last_key_value()? {
            (&Advertisement::Rollback(epoch), _) => Some(epoch),
            _ => None,
        }
    }

    /// The sites that have announced a rollback.
    pub(crate) fn rolled_back(&self) -> impl Iterator<Item = &SiteName> {
        self.advertisements.keys().filter(|site| self.rollback(site).is_some())
    }

    /// Whether a site's queue has any subscription.
    pub(crate) fn is_subscriber(&self, site: &SiteName, queue: &QueueName) -> bool {
        self.advertisements(site).any(|advertisement| advertisement.is_subscription_of(queue))
    }

    pub(crate) fn advertisements(&self, site: &SiteName) -> impl Iterator<Item = &Advertisement> {
        self.advertisements.get(site).into_iter().flat_map(BTreeMap::keys)
    }

    /// The parsed filter of a subscription. The outer `None` means that the site does not advertise the subscription.
    pub(crate) fn filter(&self, site: &SiteName, advertisement: &Advertisement) -> Option<Option<Filter>> {
        self.advertisements.get(site)?.get(advertisement).map(|(_, filter)| filter.clone())
    }

    /// The sites that offer a service.
    pub(crate) fn providers(&self, queue: &QueueName) -> impl Iterator<Item = &SiteName> {
        self.providers.get(queue).into_iter().flatten()
    }

    /// Whether any subscription has a filter. If none has, all publications on one topic go to the same queues.
    pub(crate) fn has_filters(&self) -> bool {
        self.filters > 0
    }

    /// The queues with a subscription whose pattern and filter both match a publication.
    pub(crate) fn subscribers(&self, topic: &Topic, subject: &Subject) -> BTreeSet<Address> {
        let index = &self.indexes[usize::from(topic.is_for_events())].subscribers;
        index.matches(topic, subject).into_iter().map(|(address, _)| address).collect()
    }

    /// The queues with a subscription whose pattern matches a topic, whatever its filter. A queue may be listed twice.
    pub(crate) fn watchers(&self, topic: &Topic) -> impl Iterator<Item = Address> + use<> {
        let index = &self.indexes[usize::from(topic.is_for_events())].patterns;
        let (content, origin) = (Content::default(), SiteName::ANY);
        let found = index.matches(topic, &Subject::new(&content, Priority::Normal, &origin, None));
        found.into_iter().map(|(address, _)| address)
    }
}
