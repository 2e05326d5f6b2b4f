//! Dead letters: messages that could not be done, kept so that nothing vanishes.
//!
//! Only those of expired messages are ever dropped unasked, when live messages need their room (`reclaim.rs`). The dead
//! letters of one message for several queues share one stored body, and one of them is charged for it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;
use waypost_mcl::{Address, DeadLetter, Failure, Message, MessageId, Priority, Topic, wire};
use waypost_routing::{Constraints, Time};

use super::bodies::BodyId;
use super::context::Context;
use super::events::Event;
use super::reclaim::Item;
use super::room;
use super::salvage::Salvage;
use super::store::{Key, Result, Table, damaged};

/// The least time between two warnings. A backlog may expire all at once.
const WARNING_PAUSE: Duration = Duration::from_secs(1);

/// The least time between two warnings that dead letters are being dropped.
const DROP_WARNING_PAUSE: Duration = Duration::from_secs(60);

/// How a message was sent, so that it can be sent so again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Postmark {
    /// It names a site.
    pub(crate) to: Address,
    pub(crate) constraints: Constraints,
    pub(crate) ttl: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Dead {
    pub(crate) id: MessageId,
    pub(crate) priority: Priority,
    size: u64,
    failure: Failure,
    pub(crate) postmark: Postmark,
    died: Time,
    message: BodyId,
    cost: u64,
    /// Whether it is listed as reclaimable.
    #[serde(deserialize_with = "wire::or_default")]
    is_listed: bool,
}

impl Dead {
    /// A message for several may have a dead letter for each.
    fn key(id: &MessageId, to: &Address) -> Key {
        Table::Dead.key().message(id).address(to)
    }

    fn item(&self) -> Item {
        Item::DeadLetter(self.id.clone(), self.postmark.to.clone())
    }

    /// The first dead letter of a message that `is_wanted`.
    fn find(cx: &Context, id: &MessageId, is_wanted: impl Fn(&Self) -> bool) -> Result<Option<Self>> {
        let prefix = Table::Dead.key().message(id);
        let mut from = prefix.clone();
        while let Some((key, dead)) = cx.store.first(&prefix, from)? {
            if is_wanted(&dead) {
                return Ok(Some(dead));
            }
            from = key.next();
        }
        Ok(None)
    }

    pub(crate) fn report(&self, cx: &Context) -> DeadLetter {
        DeadLetter {
            id: self.id.clone(),
            to: self.postmark.to.clone(),
            priority: self.priority,
            size: self.size,
            failure: self.failure.clone(),
            dead_for_s: cx.now.since(self.died).as_secs(),
        }
    }

    pub(crate) fn message(&self, cx: &Context) -> Result<Message> {
        let encoded = cx.bodies.bytes(&cx.store, self.message)?;
        wire::decode(&encoded)
            .map_err(|_| damaged(&Self::key(&self.id, &self.postmark.to), "points to no message"))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeadLetters {
    pub(crate) count: u64,
    cost: u64,
    /// The part of that cost which is reclaimable.
    #[serde(deserialize_with = "wire::or_default")]
    listed_cost: u64,
    /// How many expired messages have been dropped to make room, since all dead letters were last purged.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) dropped: u64,
    #[serde(skip)]
    may_warn: Time,
    #[serde(skip)]
    may_warn_of_drops: Time,
}

fn totals_key() -> Key {
    Table::Totals.key().name("dead")
}

impl DeadLetters {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let dead: Self = cx.store.get(&totals_key())?.unwrap_or_default();
        cx.room.charge_site(dead.cost);
        cx.room.reclaimable += dead.listed_cost;
        cx.room.dead_letters = dead.cost - dead.listed_cost;
        Ok(dead)
    }

    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        message: &Message,
        postmark: Postmark,
        cause: Failure,
    ) -> Result<()> {
        // A site that was restored may meet the same message's end twice.
        if let Some(earlier) = cx.store.get(&Dead::key(&message.id, &postmark.to))? {
            self.remove(cx, &earlier)?;
        }
        if cx.now >= self.may_warn {
            self.may_warn = cx.now + WARNING_PAUSE;
            warn!(id = %message.id, to = %postmark.to, %cause, earlier = self.count, "dead letter");
        }
        // An event about an event could go on for ever.
        if !message.topic.as_ref().is_some_and(Topic::is_of_events) {
            let (id, to) = (message.id.to_string(), postmark.to.to_string());
            cx.announce(
                Event::DeadLetter,
                json!({ "id": id, "to": to, "failure": cause.kind(), "cause": cause.to_string() }),
            );
        }
        cx.vitals.counters.dead += 1;
        let is_listed = cause == Failure::Expired;
        // It would be the next to go, and on a full disk even writing it might fail.
        if is_listed && (cx.room.is_disk_full() || (cx.room.is_crowded() && cx.room.reclaimable == 0)) {
            self.count_drop(cx);
            return Ok(());
        }
        let (body, cost) = store_message(cx, message)?;
        let dead = Dead {
            id: message.id.clone(),
            priority: message.priority,
            size: message
                .content
                .large
                .as_ref()
                .map_or(message.content.body.len() as u64, |large| large.size),
            failure: cause,
            postmark,
            died: cx.now,
            message: body,
            cost,
            is_listed,
        };
        self.insert_row(cx, &dead);
        Ok(())
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, dead: &Dead) -> Result<()> {
        // The caller's copy of the row may be from before it was charged for a shared body.
        let dead: Dead = cx.store.require(&Dead::key(&dead.id, &dead.postmark.to))?;
        self.remove_row(cx, &dead);
        let body_cost = dead.cost.saturating_sub(room::cost(0));
        if body_cost > 0
            && cx.bodies.is_shared(&cx.store, dead.message)?
            && let Some(heir) = Dead::find(cx, &dead.id, |other| other.message == dead.message)?
        {
            self.remove_row(cx, &heir);
            self.insert_row(cx, &Dead { cost: heir.cost + body_cost, ..heir });
        }
        cx.bodies.release(&mut cx.store, dead.message)
    }

    /// Drops the dead letter of an expired message, whose room is needed.
    pub(crate) fn drop_expired(&mut self, cx: &mut Context, id: &MessageId, to: &Address) -> Result<()> {
        self.remove(cx, &cx.store.require(&Dead::key(id, to))?)?;
        self.count_drop(cx);
        Ok(())
    }

    /// An operator has purged all dead letters, and with them the report of those that were dropped.
    pub(crate) fn forget_dropped(&mut self, cx: &mut Context) {
        self.dropped = 0;
        self.save(cx);
    }

    pub(crate) fn list_if_expired(&mut self, cx: &mut Context, dead: Dead) -> Result<()> {
        if dead.failure == Failure::Expired && !dead.is_listed {
            self.remove_row(cx, &dead);
            self.insert_row(cx, &Dead { is_listed: true, ..dead });
        }
        Ok(())
    }

    /// Counts an expired message that has been dropped to make room.
    pub(crate) fn count_drop(&mut self, cx: &mut Context) {
        self.dropped += 1;
        self.save(cx);
        if cx.now >= self.may_warn_of_drops {
            self.may_warn_of_drops = cx.now + DROP_WARNING_PAUSE;
            warn!(
                dropped = self.dropped,
                "the site is short of room, so it drops the oldest of the messages that have expired"
            );
        }
    }

    fn insert_row(&mut self, cx: &mut Context, dead: &Dead) {
        cx.room.charge_site(dead.cost);
        self.count += 1;
        self.cost += dead.cost;
        if dead.is_listed {
            self.listed_cost += dead.cost;
            dead.item().list(cx, dead.died, dead.cost);
        }
        cx.store.put(Dead::key(&dead.id, &dead.postmark.to), dead);
        self.save(cx);
    }

    fn remove_row(&mut self, cx: &mut Context, dead: &Dead) {
        cx.room.refund_site(dead.cost);
        self.count -= 1;
        self.cost -= dead.cost;
        if dead.is_listed {
            self.listed_cost -= dead.cost;
            dead.item().unlist(cx, dead.died, dead.cost);
        }
        cx.store.delete(Dead::key(&dead.id, &dead.postmark.to));
        self.save(cx);
    }

    fn save(&self, cx: &mut Context) {
        cx.room.dead_letters = self.cost - self.listed_cost;
        cx.store.put(totals_key(), self);
    }
}

/// Stores a message, or takes a share in the body of its dead letter for another queue. Returns the body, and the room
/// that the new dead letter takes.
fn store_message(cx: &mut Context, message: &Message) -> Result<(BodyId, u64)> {
    let encoded = wire::encode(message);
    match Dead::find(cx, &message.id, |_| true)? {
        Some(other) if cx.bodies.bytes(&cx.store, other.message)? == encoded => {
            cx.bodies.share(&mut cx.store, other.message)?;
            Ok((other.message, room::cost(0)))
        }
        _ => {
            let body = cx.bodies.add_for(&mut cx.store, &encoded, &message.content)?;
            Ok((body, room::cost_with(&encoded, &message.content)))
        }
    }
}

pub(super) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    let mut totals = DeadLetters::default();
    for (key, dead) in salvage.old.rows::<Dead>(Table::Dead.key()) {
        if salvage.message(dead.message)? {
            (totals.count, totals.cost) = (totals.count + 1, totals.cost + dead.cost);
            salvage.cx.store.put(key, &Dead { is_listed: false, ..dead });
            salvage.pace()?;
        }
    }
    totals.dropped = salvage.old.get::<DeadLetters>(&totals_key()).map_or(0, |old| old.dropped);
    salvage.cx.store.put(totals_key(), &totals);
    let were = salvage.old.get::<DeadLetters>(&totals_key()).map(|old| old.count);
    salvage.count(
        "dead letters".into(),
        totals.count,
        were.or(salvage.old.lacks(&totals_key()).then_some(0)),
    );
    Ok(())
}
