//! This site's own subscriptions, and the advertisements that follow from them and from its config.
//!
//! A subscription comes from a command or from the config. It is stored, and advertised for as long as it exists, so
//! that publishers send to its queue. A new one is sent the retained values (`replay.rs`), and the copies that only an
//! ended one wanted are deleted a step at a time.

mod replay;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_config::filter::Filter;
use waypost_config::settings::Settings;
use waypost_mcl::limits::SUBSCRIPTIONS;
use waypost_mcl::{QueueName, Refusal, Subscription};
use waypost_routing::ADVERTISEMENT_BYTES;

use crate::mesh::{Advertisement, Mesh};
use crate::model::{Refusable, Result};
use crate::send::Broker;
use crate::state::retained;
use crate::store::{Key, Table};
use crate::txn::{Txn, Walk};
pub(crate) use replay::Replays;

/// The most queues that a site advertises as dropping their oldest messages.
const DROPPING_QUEUES: usize = 4096;

/// The largest `allow_from` of a service that a site advertises, in bytes. A page of advertisements must fit in a
/// frame.
const ALLOW_FROM_BYTES: usize = 64 << 10;

const _: () = assert!(SUBSCRIPTIONS + DROPPING_QUEUES < waypost_routing::ADVERTISEMENTS);

/// One of this site's subscriptions, as it is stored.
#[derive(Clone, Serialize, Deserialize)]
struct Own {
    subscription: Subscription,
    id: u64,
    /// Whether the subscription comes from the config, and so ends only when it is removed from there.
    configured: bool,
}

impl Own {
    fn key(&self) -> Key {
        Table::Subscriptions.key().number(self.id)
    }

    fn advertisement(&self) -> Advertisement {
        Advertisement::Subscription(self.subscription.clone(), self.id)
    }
}

#[derive(Default)]
pub(crate) struct Subscriptions {
    pub(crate) replays: Replays,
    by_queue: BTreeMap<QueueName, BTreeMap<Subscription, Own>>,
    count: usize,
    /// The total size of the subscriptions' advertisements.
    bytes: usize,
    /// How many subscriptions have been stored in this epoch. The epoch plus this count gives a new one its id.
    made: u64,
    /// The queues that are advertised as dropping their oldest messages.
    dropping: BTreeSet<QueueName>,
    /// The queues that have lost a subscription, each with its unfinished walk for [`retained::forget_unwanted`].
    cleanups: BTreeMap<QueueName, Walk>,
}

/// The key of the row that has a queue's cleanup start again after a restart.
fn cleanup_key(queue: &QueueName) -> Key {
    Table::Unsubscribed.key().name(queue.ascii())
}

impl Subscriptions {
    /// Loads the subscriptions, and brings them and what the site advertises into line with the config.
    pub(crate) fn recover(tx: &mut Txn, mesh: &mut Mesh, broker: &Broker) -> Result<Self> {
        let mut this = Self { replays: Replays::recover(&tx.store)?, ..Self::default() };
        tx.store.all::<Own>(Table::Subscriptions)?.into_iter().for_each(|own| this.insert(tx, mesh, own));
        for queue in tx.store.all::<QueueName>(Table::Unsubscribed)? {
            this.cleanups.insert(queue.clone(), retained::given_to(&queue));
        }
        this.end_orphans(tx, mesh, broker)?;
        this.follow_settings(tx, mesh)?;
        Ok(this)
    }

    /// Ends the subscriptions of the temporary queues that do not exist, as after a salvage. No consumer would come and go
    /// to end them.
    fn end_orphans(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &Broker) -> Result<()> {
        let is_gone = |queue: &&QueueName| queue.is_temporary() && !broker.mailboxes.queues.exists(queue);
        let gone = Vec::from_iter(self.by_queue.keys().filter(is_gone).cloned());
        gone.iter().try_for_each(|queue| self.queue_deleted(tx, mesh, queue))
    }

    /// Makes and ends subscriptions to match the config, and advertises the config's services.
    pub(crate) fn follow_settings(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Result<()> {
        let configured = tx.settings.subscriptions.iter().map(|it| resolved(&tx.settings, it.clone()));
        let configured = BTreeSet::from_iter(configured);
        configured.iter().try_for_each(|subscription| self.set(tx, mesh, subscription.clone(), true))?;
        let is_removed = |own: &&Own| own.configured && !configured.contains(&own.subscription);
        let all = self.by_queue.values().flat_map(BTreeMap::values);
        for own in Vec::from_iter(all.filter(is_removed).cloned()) {
            self.end(tx, mesh, &own.subscription.queue, |other| other.id == own.id)?;
        }
        let queues: Vec<_> = self.by_queue.keys().cloned().collect();
        queues.iter().for_each(|queue| self.advertise_dropping(tx, mesh, queue));
        advertise_services(tx, mesh);
        // The router may still have advertisements from the stored record of an earlier start.
        let public = mesh.directory.advertisements(&tx.site).filter(|it| !it.is_local(&tx.settings));
        let current = BTreeSet::from_iter(public.map(Advertisement::encode));
        let advertised = BTreeSet::from_iter(mesh.router.own_advertisements().cloned());
        advertised.difference(&current).for_each(|stale| mesh.router.withdraw_advertisement(stale.clone()));
        current.difference(&advertised).for_each(|missing| mesh.router.advertise(missing.clone()));
        self.replays.follow_settings(tx, mesh)
    }

    /// Tells publishers whether they may drop their oldest publications for a queue when they run out of space.
    fn advertise_dropping(&mut self, tx: &mut Txn, mesh: &mut Mesh, queue: &QueueName) {
        let drops_oldest = tx.settings.queue(queue).is_some_and(|settings| settings.drops_oldest);
        if !drops_oldest || !self.by_queue.contains_key(queue) {
            self.dropping.remove(queue);
        } else if self.dropping.len() < DROPPING_QUEUES {
            self.dropping.insert(queue.clone());
        } else if !self.dropping.contains(queue) && tx.may_warn() {
            warn!(%queue, "publishers will not drop their oldest messages for this queue: a site can ask that for at most {DROPPING_QUEUES} queues");
        }
        mesh.set_advertised(Advertisement::DropsOldest(queue.clone()), self.dropping.contains(queue));
    }

    /// Does a step of cleaning up after ended subscriptions, and of sending retained values to new ones.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
        while !tx.should_pause()
            && let Some(mut cleanup) = self.cleanups.first_entry()
        {
            let queue = cleanup.key().clone();
            if !retained::forget_unwanted(tx, &mesh.directory, &queue, cleanup.get_mut())? {
                cleanup.remove();
                tx.store.delete(cleanup_key(&queue));
            }
        }
        self.replays.advance(tx, mesh, broker)
    }

    fn get(&self, subscription: &Subscription) -> Option<&Own> {
        self.by_queue.get(&subscription.queue)?.get(subscription)
    }

    /// Adds a subscription to memory, and advertises it if it is new.
    fn insert(&mut self, tx: &mut Txn, mesh: &mut Mesh, own: Own) {
        let (advertisement, queue) = (own.advertisement(), own.subscription.queue.clone());
        if self.by_queue.entry(queue.clone()).or_default().insert(own.subscription.clone(), own).is_none() {
            self.count += 1;
            self.bytes += advertisement.encode().len();
            self.advertise_dropping(tx, mesh, &queue);
            if advertisement.is_local(&tx.settings) {
                mesh.directory.add(&tx.site, advertisement);
            } else {
                mesh.set_advertised(advertisement, true);
            }
        }
    }

    /// Makes a subscription, unless it exists. One that a command made becomes the config's if the config has it too.
    fn set(&mut self, tx: &mut Txn, mesh: &mut Mesh, wanted: Subscription, configured: bool) -> Result<()> {
        let old = self.get(&wanted).map(|own| (own.id, own.configured));
        if old.is_some_and(|(_, was_configured)| was_configured || !configured) {
            return Ok(());
        }
        self.made += 1;
        let id = old.map_or(tx.epoch.to_bits().wrapping_add(self.made), |(id, _)| id);
        let own = Own { subscription: wanted, id, configured };
        tx.store.put(own.key(), &own);
        if old.is_none() {
            self.replays.start(tx, tx.site.clone(), own.advertisement())?;
        }
        self.insert(tx, mesh, own);
        Ok(())
    }

    /// Makes a subscription for a command. Its queue must exist. Returns whether the subscription is new.
    pub(crate) fn add(&mut self, tx: &mut Txn, mesh: &mut Mesh, asked: Subscription) -> Refusable<bool> {
        let subscription = resolved(&tx.settings, asked);
        subscription.filter.as_deref().map(str::parse::<Filter>).transpose().map_err(Refusal::from)?;
        let is_new = self.get(&subscription).is_none();
        if is_new && (self.count >= SUBSCRIPTIONS || self.bytes >= ADVERTISEMENT_BYTES) {
            return Err(Refusal::TooManySubscriptions.into());
        }
        self.set(tx, mesh, subscription, false)?;
        Ok(is_new)
    }

    /// Ends a subscription for a command. If `asked` has no filter, this ends every subscription with its queue and
    /// pattern. Returns how many have ended.
    pub(crate) fn remove(&mut self, tx: &mut Txn, mesh: &mut Mesh, asked: Subscription) -> Refusable<u64> {
        let Subscription { queue, pattern, filter, .. } = resolved(&tx.settings, asked);
        let is_meant = |own: &Own| {
            own.subscription.pattern == pattern && (filter.is_none() || own.subscription.filter == filter)
        };
        let mut all = self.by_queue.get(&queue).into_iter().flat_map(BTreeMap::values);
        if all.any(|own| own.configured && is_meant(own)) {
            return Err(Refusal::ConfiguredSubscription.into());
        }
        Ok(self.end(tx, mesh, &queue, is_meant)?)
    }

    /// Ends the subscriptions of a deleted queue. Those from the config stay, since the next start would make them
    /// again.
    pub(crate) fn queue_deleted(&mut self, tx: &mut Txn, mesh: &mut Mesh, queue: &QueueName) -> Result<()> {
        self.end(tx, mesh, queue, |own| !own.configured).map(drop)
    }

    /// Ends those subscriptions of a queue that `is_meant` picks, and starts cleaning up after them. Returns how many.
    fn end(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        queue: &QueueName,
        is_meant: impl Fn(&Own) -> bool,
    ) -> Result<u64> {
        let Some(all) = self.by_queue.get_mut(queue) else { return Ok(0) };
        let mut ended = 0;
        for (_, own) in all.extract_if(.., |_, own| is_meant(own)) {
            tx.store.delete(own.key());
            mesh.set_advertised(own.advertisement(), false);
            self.bytes -= own.advertisement().encode().len();
            ended += 1;
        }
        if all.is_empty() {
            self.by_queue.remove(queue);
        }
        self.count -= ended;
        self.advertise_dropping(tx, mesh, queue);
        let mut walk = retained::given_to(queue);
        if retained::forget_unwanted(tx, &mesh.directory, queue, &mut walk)? {
            tx.store.put(cleanup_key(queue), queue);
            self.cleanups.insert(queue.clone(), walk);
        }
        Ok(ended as u64)
    }
}

/// Advertises exactly the services that the config names, each with the sites from which it accepts messages.
fn advertise_services(tx: &mut Txn, mesh: &mut Mesh) {
    let mut wanted = Vec::new();
    for queue in tx.settings.services() {
        let allow_from = tx.settings.allow_from_of(queue).0.clone();
        let limit = allow_from.map(|patterns| Advertisement::AllowFrom(queue.clone(), patterns));
        wanted.extend(limit.filter(|advertisement| advertisement.encode().len() <= ALLOW_FROM_BYTES));
        wanted.push(Advertisement::Service(queue.clone()));
    }
    wanted.iter().for_each(|advertisement| mesh.set_advertised(advertisement.clone(), true));
    let wanted = BTreeSet::from_iter(wanted);
    let unwanted = mesh.directory.advertisements(&tx.site).filter(|it| !wanted.contains(it));
    let stale = unwanted.filter(|it| matches!(it, Advertisement::Service(_) | Advertisement::AllowFrom(..)));
    Vec::from_iter(stale.cloned()).into_iter().for_each(|stale| mesh.set_advertised(stale, false));
}

/// Replaces an alias with the queue's own name, so that subscriptions under two names for one queue bring one copy.
fn resolved(settings: &Settings, mut subscription: Subscription) -> Subscription {
    subscription.queue = settings.resolve(&subscription.queue).clone();
    subscription
}
