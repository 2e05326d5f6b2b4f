//! Sending retained values to a new subscription: this site's own to any, and its copies too to one of its own.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, Options, Qos, QueueName, Recipients, Refusal, wire};
use waypost_routing::{SiteName, Time};

use super::retained::{self, ValueName};
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::directory::Offer;
use crate::core::editions::{Edition, Retained};
use crate::core::plan::Plan;
use crate::core::post::Post;
use crate::core::store::{Key, Result, Table};

/// The pauses while a subscription's queue, or its share of the room, is full.
const WHEN_FULL: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

/// A subscription that is owed values. It is stored, since the news of it comes only once.
#[derive(Serialize, Deserialize)]
struct Replay {
    site: SiteName,
    offer: Offer,
    after: Option<ValueName>,
    #[serde(skip)]
    not_before: Time,
    /// How often in a row it has found no room.
    #[serde(skip)]
    refusals: u32,
}

impl Replay {
    fn key(&self) -> Key {
        Table::Replays.key().name(self.site.as_str()).fixed(&wire::encode(&self.offer))
    }
}

pub(crate) struct Replays(VecDeque<Replay>);

impl Replays {
    pub(crate) fn recover(cx: &Context) -> Result<Self> {
        Ok(Self(cx.store.all(Table::Replays)?.into()))
    }

    pub(super) fn start(&mut self, cx: &mut Context, site: SiteName, offer: Offer) {
        if cx.retained.values > 0 && matches!(offer, Offer::Subscription(..)) {
            let replay = Replay { site, offer, after: None, not_before: cx.now, refusals: 0 };
            cx.store.put(replay.key(), &replay);
            self.0.push_back(replay);
        }
    }

    /// Sends the values again to every subscription of a queue. It is given only those that it has not had.
    pub(crate) fn restart(&mut self, cx: &mut Context, site: &SiteName, queue: &QueueName) {
        let is_of_queue = |offer: &&Offer| matches!(offer, Offer::Subscription(it, _) if it.queue == *queue);
        for offer in cx.directory.offers(site).filter(is_of_queue).cloned().collect::<Vec<_>>() {
            self.0.retain(|replay| (&replay.site, &replay.offer) != (site, &offer));
            self.start(cx, site.clone(), offer);
        }
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.0.iter().map(|replay| replay.not_before).min()
    }
}

/// Gives each replay that is due a step, as far as the next commit has room.
pub(super) fn advance(cx: &mut Context, post: &mut Post) -> Result<()> {
    for _ in 0..post.replays.0.len() {
        let Some(mut replay) = post.replays.0.pop_front_if(|_| !cx.should_pause()) else { break };
        if replay.not_before > cx.now {
            post.replays.0.push_back(replay);
        } else if step(cx, post, &mut replay)? {
            cx.store.put(replay.key(), &replay);
            post.replays.0.push_back(replay);
        } else {
            cx.store.delete(replay.key());
        }
    }
    Ok(())
}

/// Returns whether there may be more.
fn step(cx: &mut Context, post: &mut Post, replay: &mut Replay) -> Result<bool> {
    let (Offer::Subscription(subscription, _), Some(filter)) =
        (&replay.offer, cx.directory.filter(&replay.site, &replay.offer))
    else {
        return Ok(false);
    };
    let to = BTreeSet::from([Address::new(subscription.queue.clone(), Some(replay.site.clone()))]);
    let (found, next) = retained::search(cx, &subscription.pattern, filter.as_ref(), replay.after.as_ref())?;
    for (value, mut letter, message) in found {
        let mut options = match value.options {
            Some(options) => options,
            None if replay.site == cx.site
                && cx.settings.queue_takes(&subscription.queue, &value.source.origin)
                && cx.settings.topic_takes(&value.topic, &value.source.origin) =>
            {
                Options::default()
            }
            None => continue,
        };
        // It is late already, so no contract could be kept.
        (options.priority, options.ttl, options.qos) =
            (Some(value.priority), value.life.ttl, Some(Qos::Assured));
        let supersedes = options.supersede;
        let mut plan = Plan::bare(cx, Recipients::Subscribers(value.topic.clone()), options);
        // Its route policy may rule this subscriber out.
        let Some(mut leg) = plan.legs_to(cx, post, &to).unwrap_or_default().pop() else { continue };
        if let Err(Refusal::Full(_)) = post.room_for(cx, &leg.heading, None, &[letter.content.full_size()]) {
            replay.not_before = cx.now + WHEN_FULL.after(replay.refusals);
            replay.refusals = replay.refusals.saturating_add(1);
            return Ok(true);
        }
        replay.refusals = 0;
        leg.terms.age = cx.now.since(value.life.born);
        leg.terms.edition = Some(Edition::new(&value.topic, value.stamp, supersedes));
        letter.retained = Some(Retained { stamp: value.stamp, replayed: true });
        post.place(cx, &[leg], &message.id, vec![letter])?;
        replay.after = Some((value.topic, value.source.origin));
    }
    replay.after = next;
    Ok(replay.after.is_some())
}
