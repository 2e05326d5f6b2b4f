//! What operators do: with dead letters, replies, queues, subscriptions and the outbox. Each request does a page of
//! work.

use std::time::UNIX_EPOCH;

use serde::de::DeserializeOwned;
use waypost_config::filter::Filter;
use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Answer, Rest, Selection, Tend};
use waypost_mcl::{Failure, Full, MessageId, Refusal};
use waypost_routing::{Constraints, SiteName};

use crate::core::context::Context;
use crate::core::dead::Dead;
use crate::core::draining;
use crate::core::health::{self, Asking};
use crate::core::io::AuditKind;
use crate::core::links::Links;
use crate::core::losses;
use crate::core::outbox::{Heading, Recalled};
use crate::core::parcel::{Letter, Mailbox};
use crate::core::post::{Ended, Leg, Post, Terms};
use crate::core::replies::{self, Replies};
use crate::core::status;
use crate::core::store::{Result, Table};
use crate::core::topics::retained;

/// Some rows and where to go on, or the id that was named and is not there.
type Page<T> = std::result::Result<(Vec<T>, Rest), MessageId>;

fn select<T: DeserializeOwned>(
    cx: &Context,
    table: Table,
    selection: &Selection,
    id: fn(&T) -> &MessageId,
) -> Result<Page<T>> {
    if selection.ids.is_empty() {
        let from =
            selection.after.as_ref().map_or(table.key(), |after| table.key().message(after).past_prefix());
        let mut rows: Vec<T> =
            cx.store.page(&table.key(), from, BATCH)?.into_iter().map(|(_, row)| row).collect();
        let Some(last) = rows.get(BATCH - 1).map(|last| id(last).clone()) else {
            return Ok(Ok((rows, Rest::Done)));
        };
        // A message for several may have many rows, and a page ends only after the last of them.
        rows.retain(|row| *id(row) != last);
        rows.extend(cx.store.all_under(&table.key().message(&last))?);
        let rest = Rest::More(Some(last));
        return Ok(Ok((rows, rest)));
    }
    let mut ids: Vec<_> = selection.ids.iter().filter(|&id| Some(id) > selection.after.as_ref()).collect();
    ids.sort();
    ids.dedup();
    let mut rows = Vec::new();
    for id in ids {
        let found = cx.store.all_under(&table.key().message(id))?;
        if found.is_empty() {
            return Ok(Err(id.clone()));
        }
        rows.extend(found);
    }
    Ok(Ok((rows, Rest::Done)))
}

pub(super) fn tend(
    cx: &mut Context,
    links: &mut Links,
    post: &mut Post,
    asking: &mut Asking,
    tend: Tend,
) -> Result<Answer> {
    match &tend {
        Tend::ShowDead(id) => Ok(match cx.store.all_under::<Dead>(&Table::Dead.key().message(id))?.first() {
            Some(dead) => Answer::DeadLetter(dead.report(cx).into(), dead.message(cx)?.into()),
            None => Answer::Refused(Refusal::UnknownDeadLetter(id.clone())),
        }),
        Tend::ListDead(selection) | Tend::RetryDead(selection) | Tend::PurgeDead(selection) => {
            let (mut rows, rest) = match select::<Dead>(cx, Table::Dead, selection, |dead| &dead.id)? {
                Ok(page) => page,
                Err(id) => return Ok(Answer::Refused(Refusal::UnknownDeadLetter(id))),
            };
            rows.retain(|dead| {
                let to = dead.postmark.to.queue();
                selection.queue.as_ref().is_none_or(|queue| queue == to || *queue == to.without_group())
            });
            match tend {
                Tend::ListDead(_) => {
                    Ok(Answer::DeadLetters(rows.iter().map(|dead| dead.report(cx)).collect(), rest))
                }
                Tend::RetryDead(_) => retry(cx, post, &rows, rest),
                _ => {
                    rows.iter().try_for_each(|dead| post.dead.remove(cx, dead))?;
                    if selection.ids.is_empty() && selection.queue.is_none() {
                        post.dead.forget_dropped(cx);
                    }
                    Ok(Answer::Tended(rows.len() as u64, rest))
                }
            }
        }
        Tend::ListReplies(selection) | Tend::ForgetReplies(selection) => {
            let (mut rows, rest) =
                match select::<replies::Row>(cx, Table::Replies, selection, |row| &row.request)? {
                    Ok(page) => page,
                    Err(id) => return Ok(Answer::Refused(Refusal::UnknownRequest(id))),
                };
            rows.retain(|row| selection.queue.is_none() && Replies::report(row).is_some());
            if matches!(tend, Tend::ListReplies(_)) {
                return Ok(Answer::Replies(rows.iter().filter_map(Replies::report).collect(), rest));
            }
            rows.iter().try_for_each(|row| post.mailboxes.replies.forget(cx, row))?;
            Ok(Answer::Tended(rows.len() as u64, rest))
        }
        Tend::PurgeQueue { queue, delete } => {
            let queues = &mut post.mailboxes.queues;
            let queue = queues.find(cx, queue);
            if !queues.knows(&queue) {
                return Ok(Answer::Refused(Refusal::NoSuchQueue(queue)));
            }
            let (removed, done) = queues.purge(cx, &queue, *delete)?;
            Ok(Answer::Tended(removed, if done { Rest::Done } else { Rest::More(None) }))
        }
        Tend::OpenQueue { queue, offset } => {
            let opened = post.mailboxes.queues.open_at(cx, queue, *offset)?;
            Ok(opened.map_or_else(Answer::Refused, |rest| Answer::Tended(0, rest)))
        }
        Tend::Subscribe(subscription) => {
            let queue = cx.settings.resolve(&subscription.queue).clone();
            let added = (post.mailboxes.queues.check_exists(cx, &queue))
                .and_then(|()| post.subscriptions.add(cx, &mut post.replays, subscription.clone()));
            if added.is_ok() {
                post.mailboxes.queues.create(cx, &queue);
            }
            Ok(counted(added))
        }
        Tend::Unsubscribe(subscription) => post.subscriptions.remove(cx, subscription.clone()).map(counted),
        Tend::SetList(name, sites) => Ok(counted(post.lists.set(cx, name.clone(), sites.clone()))),
        Tend::ShowLeased(lease) => {
            let message = post.mailboxes.queues.leased(cx, lease)?;
            Ok(message.map_or(Answer::Refused(Refusal::Lapsed), |message| Answer::Leased(Box::new(message))))
        }
        Tend::Roll => Ok(Answer::Roll(cx.roll.enrolments())),
        Tend::Enrol(papers) => {
            Ok(Answer::Tended(papers.iter().filter(|paper| cx.enrol(paper)).count() as u64, Rest::Done))
        }
        Tend::Drain(is_draining) => {
            if draining::set(cx, *is_draining) {
                cx.audit(
                    AuditKind::Action,
                    "local",
                    if *is_draining { "drain" } else { "drain --cancel" }.into(),
                );
            }
            Ok(Answer::Tended(draining::left(cx, post)?, Rest::Done))
        }
        Tend::ForgetLosses => {
            let (forgotten, is_done) = losses::forget(cx);
            Ok(Answer::Tended(forgotten, if is_done { Rest::Done } else { Rest::More(None) }))
        }
        Tend::Lists => Ok(Answer::Lists(post.lists.all())),
        Tend::Links => Ok(Answer::Links(links.statuses(cx))),
        Tend::PauseLink { name, paused } => Ok(links.pause(cx, name.clone(), *paused)),
        Tend::Checkup => Ok(Answer::Checkup(Box::new(health::checkup(cx, links, post)))),
        Tend::Fleet(whom) => asking.fleet(cx, links, post, whom),
        Tend::Sites => Ok(Answer::Sites(status::sites(cx))),
        Tend::Retained { pattern, filter, after } => {
            match filter.as_deref().map(str::parse::<Filter>).transpose() {
                Ok(filter) => retained::query(cx, pattern, filter.as_ref(), after.as_ref())
                    .map(|(values, next)| Answer::Retained(values, next)),
                Err(bad) => Ok(Answer::Refused(bad.into())),
            }
        }
        Tend::Reload | Tend::Backup(_) => unreachable!("these are the driver's chores"),
        Tend::Redirect { from, to } if from == to => Ok(Answer::Tended(0, Rest::Done)),
        Tend::Redirect { to, .. } if !cx.router.knows(to) && !cx.trust.member().leaf => {
            Ok(Answer::Refused(Refusal::UnknownSite(to.clone())))
        }
        Tend::Redirect { from, to } => redirect(cx, post, from, to),
    }
}

fn counted(result: std::result::Result<impl Into<u64>, Refusal>) -> Answer {
    result.map_or_else(Answer::Refused, |count| Answer::Tended(count.into(), Rest::Done))
}

fn retry(cx: &mut Context, post: &mut Post, rows: &[Dead], rest: Rest) -> Result<Answer> {
    for (done, dead) in rows.iter().enumerate() {
        let (to, priority) = (&dead.postmark.to, dead.priority);
        let (site, mailbox) = (to.site().unwrap_or(&cx.site).clone(), Mailbox::Queue(to.queue().clone()));
        let heading = Heading::new(site, mailbox, priority, dead.postmark.constraints.clone());
        let heading = Heading { anywhere: heading.is_unbound(), ..heading };
        let message = dead.message(cx)?;
        // Its own room is about to be free, or a site that is full of dead letters could retry none.
        let sizes = [message.content.full_size()];
        let room = match post.room_for(cx, &heading, None, &sizes) {
            Err(Refusal::Full(Full::Share { .. } | Full::DeadLetters { .. })) if heading.site == cx.site => {
                post.mailboxes.queues.room_for(cx, cx.settings.resolve(to.queue()), sizes.into_iter())
            }
            Err(Refusal::Full(Full::Share { .. } | Full::DeadLetters { .. })) => Ok(1),
            room => room,
        };
        match (room, done.checked_sub(1)) {
            (Err(refusal), None) => return Ok(Answer::Refused(refusal)),
            (room, Some(_)) if room.is_err() || cx.should_pause() => {
                // The next request must take up the other copies of this message too.
                let whole = rows[..done].iter().map(|row| &row.id).rfind(|&id| *id != dead.id);
                return Ok(Answer::Tended(done as u64, Rest::More(whole.cloned())));
            }
            _ => {}
        }
        post.dead.remove(cx, dead)?;
        let letter = Letter {
            content: message.content,
            outcome: message.outcome,
            order_key: message.order_key,
            topic: message.topic,
            sent: message.sent.duration_since(UNIX_EPOCH).map_or(0, |sent| sent.as_millis() as u64),
            ..Letter::default()
        };
        let leg = Leg::assured(heading, Terms { ttl: dead.postmark.ttl, ..Terms::plain(priority) });
        post.send_again(cx, to, leg, &message.id, letter)?;
    }
    Ok(Answer::Tended(rows.len() as u64, rest))
}

fn redirect(cx: &mut Context, post: &mut Post, from: &SiteName, to: &SiteName) -> Result<Answer> {
    let mut moved = 0;
    while let Some(Recalled { heading: old, terms, letters }) =
        post.outbox.recall(cx, &mut post.relay, from)?
    {
        // The policy was for the way to the old site, and may rule out the new one.
        let obeyable = *to != cx.site && !old.constraints.avoid.contains(to);
        let constraints = if obeyable { old.constraints.clone() } else { Constraints::default() };
        let heading = Heading { site: to.clone(), priority: terms.priority, constraints, ..old.clone() };
        for (message, letter) in letters {
            if heading.mailbox == Mailbox::Replies {
                // Only the caller's own site has any use for these.
                post.outbox.ended.push(Ended::new(message, old.postmark(&terms), Err(Failure::NoSuchQueue)));
            } else {
                post.send_again(
                    cx,
                    &old.address(),
                    Leg::assured(heading.clone(), terms.clone()),
                    &message.id,
                    letter,
                )?;
                moved += 1;
            }
        }
        if cx.should_pause() || moved >= BATCH as u64 {
            return Ok(Answer::Tended(moved, Rest::More(None)));
        }
    }
    post.relay.release_own_to(cx, from);
    Ok(Answer::Tended(moved, Rest::Done))
}
