//! This site's own subscriptions, and all that it posts on its board.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_config::filter::Filter;
use waypost_mcl::limits::SUBSCRIPTIONS;
use waypost_mcl::{QueueName, Refusal, Subscription};
use waypost_routing::NOTICE_BYTES;

use super::{Replays, retained};
use crate::core::context::Context;
use crate::core::directory::Offer;
use crate::core::store::{Key, Result, Table};
use crate::core::walk::Walk;

/// The most queues of which a site tells publishers that they drop their oldest.
const DROPPING_QUEUES: usize = 4096;

/// The largest `allow_from` of a service that a site tells the mesh, in bytes. A whole page of notices must fit in a frame.
const ALLOW_FROM_BYTES: usize = 64 << 10;

const _: () = assert!(SUBSCRIPTIONS + DROPPING_QUEUES < waypost_routing::NOTICES);

#[derive(Clone, Serialize, Deserialize)]
struct Own {
    subscription: Subscription,
    id: u64,
    /// Whether it comes from the config, and so ends when that no longer has it.
    configured: bool,
}

impl Own {
    fn key(&self) -> Key {
        Table::Subscriptions.key().number(self.id)
    }

    fn offer(&self) -> Offer {
        Offer::Subscription(self.subscription.clone(), self.id)
    }
}

#[derive(Default)]
pub(crate) struct Subscriptions {
    by_queue: BTreeMap<QueueName, BTreeMap<Subscription, Own>>,
    count: usize,
    /// Those of their notices.
    bytes: usize,
    made: u64,
    /// The queues of which publishers have been told that they drop their oldest.
    dropping: BTreeSet<QueueName>,
    /// The queues that have lost a subscription, and the walk over the retained values that each has been given.
    reviews: BTreeMap<QueueName, Walk>,
}

fn review_key(queue: &QueueName) -> Key {
    Table::Unsubscribed.key().name(queue.as_str())
}

impl Subscriptions {
    /// Fills the directory, and brings the subscriptions and the board into line with the config.
    pub(crate) fn recover(cx: &mut Context, replays: &mut Replays) -> Result<Self> {
        for news in cx.router.notices() {
            cx.directory.hear(news);
        }
        let mut this = Self::default();
        cx.store.all::<Own>(Table::Subscriptions)?.into_iter().for_each(|own| this.insert(cx, own));
        for queue in cx.store.all(Table::Unsubscribed)? {
            let walk = retained::given_to(&queue);
            this.reviews.insert(queue, walk);
        }
        this.follow_settings(cx, replays)?;
        Ok(this)
    }

    pub(crate) fn follow_settings(&mut self, cx: &mut Context, replays: &mut Replays) -> Result<()> {
        let configured: BTreeSet<_> =
            cx.settings.subscriptions.iter().map(|it| resolved(cx, it.clone())).collect();
        for subscription in &configured {
            self.set(cx, replays, subscription.clone(), true);
        }
        let is_gone = |own: &&Own| own.configured && !configured.contains(&own.subscription);
        let all = self.by_queue.values().flat_map(BTreeMap::values);
        for own in all.filter(is_gone).cloned().collect::<Vec<_>>() {
            self.end(cx, &own.subscription.queue, |other| other.id == own.id)?;
        }
        let queues: Vec<_> = self.by_queue.keys().cloned().collect();
        queues.iter().for_each(|queue| self.offer_to_drop(cx, queue));
        offer_services(cx);
        let current: BTreeSet<_> = cx.directory.offers(&cx.site).map(Offer::notice).collect();
        for stale in cx.router.posted().filter(|&it| !current.contains(it)).cloned().collect::<Vec<_>>() {
            cx.router.unpost(stale);
        }
        Ok(())
    }

    /// Tells publishers whether they may drop the oldest of what they hold for a queue.
    fn offer_to_drop(&mut self, cx: &mut Context, queue: &QueueName) {
        let drops =
            self.by_queue.contains_key(queue) && cx.settings.queue(queue).is_some_and(|it| it.drops_oldest);
        if !drops {
            self.dropping.remove(queue);
        } else if self.dropping.len() < DROPPING_QUEUES {
            self.dropping.insert(queue.clone());
        } else if !self.dropping.contains(queue) && cx.may_warn() {
            warn!(%queue, "publishers keep all for this queue, since {DROPPING_QUEUES} subscribers here drop their oldest");
        }
        cx.set_offer(Offer::DropsOldest(queue.clone()), self.dropping.contains(queue));
    }

    /// Goes on with forgetting the retained values that ended subscriptions had brought.
    pub(super) fn review_values(&mut self, cx: &mut Context) -> Result<()> {
        while !cx.should_pause()
            && let Some(mut review) = self.reviews.first_entry()
        {
            let queue = review.key().clone();
            if !retained::forget_unwanted(cx, &queue, review.get_mut())? {
                review.remove();
                cx.store.delete(review_key(&queue));
            }
        }
        Ok(())
    }

    fn get(&self, subscription: &Subscription) -> Option<&Own> {
        self.by_queue.get(&subscription.queue)?.get(subscription)
    }

    fn insert(&mut self, cx: &mut Context, own: Own) {
        let (offer, queue) = (own.offer(), own.subscription.queue.clone());
        if self
            .by_queue
            .entry(own.subscription.queue.clone())
            .or_default()
            .insert(own.subscription.clone(), own)
            .is_none()
        {
            self.count += 1;
            self.bytes += offer.notice().len();
            self.offer_to_drop(cx, &queue);
            cx.set_offer(offer, true);
        }
    }

    /// Makes a subscription, or hands one that a command made over to the config.
    fn set(&mut self, cx: &mut Context, replays: &mut Replays, subscription: Subscription, configured: bool) {
        let old = self.get(&subscription).map(|own| (own.id, own.configured));
        if old.is_some_and(|(_, was)| was || !configured) {
            return;
        }
        self.made += 1;
        let id = old.map_or(cx.epoch.to_bits().wrapping_add(self.made), |(id, _)| id);
        let own = Own { subscription, id, configured };
        cx.store.put(own.key(), &own);
        if old.is_none() {
            replays.start(cx, cx.site.clone(), own.offer());
        }
        self.insert(cx, own);
    }

    /// Returns whether it is new. Its queue exists.
    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        replays: &mut Replays,
        subscription: Subscription,
    ) -> std::result::Result<bool, Refusal> {
        let subscription = resolved(cx, subscription);
        subscription.filter.as_deref().map(str::parse::<Filter>).transpose()?;
        let is_new = self.get(&subscription).is_none();
        if is_new && (self.count >= SUBSCRIPTIONS || self.bytes >= NOTICE_BYTES) {
            return Err(Refusal::TooManySubscriptions);
        }
        self.set(cx, replays, subscription, false);
        Ok(is_new)
    }

    /// Removes a subscription, or with no filter all of its queue and pattern. Returns how many.
    pub(crate) fn remove(
        &mut self,
        cx: &mut Context,
        asked: Subscription,
    ) -> Result<std::result::Result<u64, Refusal>> {
        let Subscription { queue, pattern, filter, .. } = resolved(cx, asked);
        let is_meant = |own: &Own| {
            own.subscription.pattern == pattern && (filter.is_none() || own.subscription.filter == filter)
        };
        if self
            .by_queue
            .get(&queue)
            .is_some_and(|all| all.values().any(|own| own.configured && is_meant(own)))
        {
            return Ok(Err(Refusal::ConfiguredSubscription));
        }
        self.end(cx, &queue, is_meant).map(Ok)
    }

    /// A queue has been deleted. What the config says would make it again at the next start, so that stays.
    pub(super) fn end_with(&mut self, cx: &mut Context, queue: &QueueName) -> Result<()> {
        self.end(cx, queue, |own| !own.configured).map(drop)
    }

    fn end(&mut self, cx: &mut Context, queue: &QueueName, is_meant: impl Fn(&Own) -> bool) -> Result<u64> {
        let Some(all) = self.by_queue.get_mut(queue) else { return Ok(0) };
        let mut ended = 0;
        for (_, own) in all.extract_if(.., |_, own| is_meant(own)) {
            cx.store.delete(own.key());
            cx.set_offer(own.offer(), false);
            self.bytes -= own.offer().notice().len();
            ended += 1;
        }
        if all.is_empty() {
            self.by_queue.remove(queue);
        }
        self.count -= ended;
        self.offer_to_drop(cx, queue);
        let mut walk = retained::given_to(queue);
        if retained::forget_unwanted(cx, queue, &mut walk)? {
            cx.store.put(review_key(queue), queue);
            self.reviews.insert(queue.clone(), walk);
        }
        Ok(ended as u64)
    }
}

/// Offers the services that the config names, each with the sites that it takes messages from, and no others.
fn offer_services(cx: &mut Context) {
    let mut wanted = Vec::new();
    for queue in cx.settings.services() {
        let allow_from = cx.settings.queues[queue].allow_from.0.clone();
        let limit = allow_from.map(|patterns| Offer::AllowFrom(queue.clone(), patterns));
        wanted.extend(limit.filter(|offer| offer.notice().len() <= ALLOW_FROM_BYTES));
        wanted.push(Offer::Service(queue.clone()));
    }
    wanted.iter().for_each(|offer| cx.set_offer(offer.clone(), true));
    let wanted = BTreeSet::from_iter(wanted);
    let is_stale =
        |offer: &&Offer| matches!(offer, Offer::Service(_) | Offer::AllowFrom(..)) && !wanted.contains(offer);
    for stale in cx.directory.offers(&cx.site).filter(is_stale).cloned().collect::<Vec<_>>() {
        cx.set_offer(stale, false);
    }
}

/// Publishers are told the queue's own name, so that two names for it bring one copy.
fn resolved(cx: &Context, mut subscription: Subscription) -> Subscription {
    subscription.queue = cx.settings.resolve(&subscription.queue).clone();
    subscription
}
