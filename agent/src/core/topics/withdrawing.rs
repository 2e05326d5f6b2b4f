//! Withdrawing the copies of a retained value that would otherwise stay stale.
//!
//! A subscriber's copy is replaced by the topic's next retained value. Whenever that will not arrive, the publisher sends
//! a [withdrawal](Letter::withdrawal) in its place. A withdrawal travels in the subscriber's lane like any letter, has no
//! time to live, and enters no queue.

use std::collections::BTreeSet;

use waypost_mcl::{Address, MessageId, Options, Priority, Qos, Recipients, Topic};

use super::retained;
use crate::core::context::Context;
use crate::core::editions::Stamp;
use crate::core::outbox::Heading;
use crate::core::parcel::{Letter, Mailbox};
use crate::core::plan::Plan;
use crate::core::post::{Leg, Post, Terms};
use crate::core::store::Result;

/// A new value with this stamp is about to go on `legs`. Withdraws the present value from the subscribers that were sent
/// it and will not get the new one, as when their filter rejects that.
pub(crate) fn from_those_left_out(
    cx: &mut Context,
    post: &mut Post,
    (topic, stamp): (&Topic, Stamp),
    id: &MessageId,
    legs: &[Leg],
) -> Result<()> {
    let Some((_, mut left_out)) = retained::present_value(cx, topic)? else { return Ok(()) };
    let reached: BTreeSet<_> = legs.iter().map(|leg| leg.heading.address()).collect();
    left_out.retain(|subscriber| !reached.contains(subscriber));
    let mut legs = legs_to(cx, post, topic, &left_out, Priority::default());
    legs.retain(|leg| !reached.contains(&leg.heading.address()));
    send(cx, post, &legs, id, Letter::withdrawal(topic.clone(), stamp))
}

/// A value or a withdrawal with this stamp has not reached a subscriber, because it expired, was superseded or was
/// dropped on the way. Withdraws that subscriber's older value, unless a newer one is on its way to it.
pub(crate) fn after_failure(
    cx: &mut Context,
    post: &mut Post,
    (topic, stamp): (&Topic, Stamp),
    id: &MessageId,
    (subscriber, priority): (&Address, Priority),
) -> Result<()> {
    let gets_newer = retained::present_value(cx, topic)?
        .is_some_and(|(present, subscribers)| present.replaces(stamp) && subscribers.contains(subscriber));
    if gets_newer || !cx.directory.watchers(topic).any(|watcher| watcher == *subscriber) {
        return Ok(());
    }
    let site = subscriber.site().unwrap_or(&cx.site).clone();
    let heading =
        Heading::new(site, Mailbox::Queue(subscriber.queue().clone()), priority, Default::default());
    send(
        cx,
        post,
        &[Leg::assured(heading, Terms::plain(priority))],
        id,
        Letter::withdrawal(topic.clone(), stamp),
    )
}

/// The legs of a withdrawal for these subscribers, under the site's rules and permissions.
fn legs_to(
    cx: &mut Context,
    post: &Post,
    topic: &Topic,
    to: &BTreeSet<Address>,
    priority: Priority,
) -> Vec<Leg> {
    let mut options = Options::default();
    (options.priority, options.qos) = (Some(priority), Some(Qos::Assured));
    let mut legs = Plan::bare(cx, Recipients::Subscribers(topic.clone()), options)
        .legs_to(cx, post, to)
        .unwrap_or_default();
    adapt(cx, &mut legs);
    legs
}

/// Makes a publication's legs fit for a withdrawal. This site's own queues need none, and none may expire.
pub(crate) fn adapt(cx: &Context, legs: &mut Vec<Leg>) {
    legs.retain(|leg| leg.heading.site != cx.site);
    legs.iter_mut().for_each(|leg| leg.terms.ttl = None);
}

/// A withdrawal needs no room, since there is at most one for each value that was given room.
fn send(cx: &mut Context, post: &mut Post, legs: &[Leg], id: &MessageId, withdrawal: Letter) -> Result<()> {
    if legs.is_empty() { Ok(()) } else { post.place(cx, legs, id, vec![withdrawal]).map(drop) }
}
