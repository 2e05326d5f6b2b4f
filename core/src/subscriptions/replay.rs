//! Replays: sending the retained values to a new subscription.
//!
//! A site sends its own values to a new subscription at any site. To a new subscription of its own, it also sends its
//! copies of other sites' values. Replays take turns, a step each, and one that finds no space pauses and tries again.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::settings::Sites;
use waypost_mcl::{Address, Backoff, Options, Pattern, Refusal, wire};
use waypost_routing::{SiteName, Time};

use crate::mesh::{Advertisement, Mesh};
use crate::model::{Mailbox, Result, Retained};
use crate::send::{Broker, Plan, Tracking};
use crate::state::{Admission, ValueName, retained};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The pauses between attempts while a subscription's queue is full or over its quota.
const WHEN_FULL: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

/// A subscription that has yet to be sent some values. It is stored, because a subscription is seen as new only once.
#[derive(Serialize, Deserialize)]
struct Replay {
    site: SiteName,
    advertisement: Advertisement,
    /// The last value that the replay has dealt with.
    after: Option<ValueName>,
    #[serde(skip)]
    not_before: Time,
    /// How many times in a row the replay has found no space.
    #[serde(skip)]
    refusals: u32,
}

impl Replay {
    fn key(&self) -> Key {
        Table::Replays.key().name(self.site.ascii()).fixed(&wire::encode(&self.advertisement))
    }
}

#[derive(Default)]
pub(crate) struct Replays(VecDeque<Replay>);

impl Replays {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        Ok(Self(store.all(Table::Replays)?.into()))
    }

    /// Starts a replay for a new advertisement, if that is a subscription and this site has any retained values.
    pub(crate) fn start(&mut self, tx: &mut Txn, site: SiteName, advertisement: Advertisement) -> Result<()> {
        let is_subscription = matches!(advertisement, Advertisement::Subscription(..));
        if is_subscription && retained::totals(&tx.store)?.values > 0 {
            let replay = Replay { site, advertisement, after: None, not_before: tx.now, refusals: 0 };
            tx.store.put(replay.key(), &replay);
            self.0.push_back(replay);
        }
        Ok(())
    }

    /// Starts a subscription's replay afresh. The subscriber's site keeps out the values that its queue has had.
    pub(crate) fn restart(&mut self, tx: &mut Txn, site: &SiteName, wanted: &Advertisement) -> Result<()> {
        self.cancel(&mut tx.store, |replay| replay.site == *site && replay.advertisement == *wanted);
        self.start(tx, site.clone(), wanted.clone())
    }

    fn cancel(&mut self, store: &mut Store, is_chosen: impl Fn(&Replay) -> bool) {
        self.0.iter().filter(|replay| is_chosen(replay)).for_each(|replay| store.delete(replay.key()));
        self.0.retain(|replay| !is_chosen(replay));
    }

    /// Starts a replay for each subscription of the other sites that the topics' `allow_to` lists treat differently than
    /// before. Such a site may be allowed values that were withheld from it. The lists are stored, because they may also
    /// change while the agent is stopped.
    pub(super) fn follow_settings(&mut self, tx: &mut Txn, mesh: &Mesh) -> Result<()> {
        type Lists = Vec<(Pattern, Vec<String>)>;
        let key = Table::Site.key().name("allow-to");
        let old: Lists = tx.store.get(&key)?.unwrap_or_default();
        let tables = tx.settings.topics.iter();
        let new: Lists = tables.filter_map(|it| Some((it.pattern.clone(), it.allow_to.0.clone()?))).collect();
        if old == new {
            return Ok(());
        }
        tx.store.put(key, &new);
        let verdicts = |lists: &Lists, site: &SiteName| {
            Vec::from_iter(
                lists.iter().map(|(pattern, sites)| (pattern.clone(), Sites::judge_by(sites, site))),
            )
        };
        let mut sites = mesh.router.sites();
        sites.retain(|site| **site != tx.site && verdicts(&old, site) != verdicts(&new, site));
        self.cancel(&mut tx.store, |replay| sites.contains(&replay.site));
        for site in sites {
            mesh.directory
                .advertisements(site)
                .try_for_each(|it| self.start(tx, site.clone(), it.clone()))?;
        }
        Ok(())
    }

    /// Whether a subscription of this queue has still to be sent some values.
    pub(crate) fn is_pending(&self, to: &Address) -> bool {
        self.0.iter().any(|it| Some(&it.site) == to.site() && it.advertisement.is_subscription_of(to.queue()))
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.0.iter().map(|replay| replay.not_before).min()
    }

    /// Gives one step to each replay that is due, until the work has to pause.
    pub(super) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
        for _ in 0..self.0.len() {
            let Some(mut replay) = self.0.pop_front_if(|_| !tx.should_pause()) else { break };
            if replay.not_before > tx.now {
                self.0.push_back(replay);
            } else if step(tx, mesh, broker, &mut replay)? {
                tx.store.put(replay.key(), &replay);
                self.0.push_back(replay);
            } else {
                tx.store.delete(replay.key());
            }
        }
        Ok(())
    }
}

/// Sends the next values of a replay. Returns whether there may be more, which is not so if the subscription has ended.
fn step(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, replay: &mut Replay) -> Result<bool> {
    let Advertisement::Subscription(subscription, _) = &replay.advertisement else { return Ok(false) };
    let Some(filter) = mesh.directory.filter(&replay.site, &replay.advertisement) else { return Ok(false) };
    let (queue, mailbox) = (&subscription.queue, Mailbox::Queue(subscription.queue.clone()));
    let to = BTreeSet::from([Address::new(queue.clone(), Some(replay.site.clone()))]);
    let (found, next) = retained::search(tx, &subscription.pattern, filter.as_ref(), replay.after.as_ref())?;
    for (value, mut stored, message) in found {
        let (topic, origin) = (&value.topic, &value.source.origin);
        // A value with no options is a copy of another site's, and goes only to this site's own queues.
        let mut options = match value.options {
            Some(options) => options,
            None if replay.site == tx.site && Admission::of(tx, mesh, &mailbox, origin)?.allows(&stored) => {
                Options::default()
            }
            None => continue,
        };
        (options.priority, options.ttl) = (Some(value.priority), value.life.ttl);
        let topic_version = value.version.of_topic(&tx.store, topic, options.supersede);
        // The value is late already, so it is sent with no contract. Its route policy may rule the subscriber out.
        let targets = Plan::assured(tx, topic.clone(), options).targets_for(tx, mesh, broker, &to);
        let Some(mut target) = targets.unwrap_or_default().pop() else { continue };
        let sizes = [stored.content.full_size()];
        if let Err(Refusal::Full(_)) = broker.space_for(tx, &mesh.router, &target.lane_key, &sizes) {
            replay.not_before = tx.now + WHEN_FULL.after(replay.refusals);
            replay.refusals = replay.refusals.saturating_add(1);
            return Ok(true);
        }
        replay.refusals = 0;
        target.options.age = tx.now.since(value.life.born);
        target.options.topic_version = Some(topic_version);
        stored.retained = Some(Retained { version: value.version, replayed: true });
        broker.submit(tx, mesh, &[target], (&message.id, vec![stored]), Tracking::Replayed)?;
        replay.after = Some((value.topic, value.source.origin));
    }
    replay.after = next;
    Ok(replay.after.is_some())
}
