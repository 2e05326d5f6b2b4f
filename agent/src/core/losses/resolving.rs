//! Finding the messages and requests that a loss or a revocation concerns.
//!
//! Nothing indexes them by lane or by callee, since that would cost every message a row for a rare event. So each event
//! is stored as a [`Case`], and one walk over the sent messages and the awaited requests serves all cases so far.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use waypost_mcl::{Failure, wire};
use waypost_routing::{Epoch, SiteName};

use crate::core::context::Context;
use crate::core::parcel::{LaneId, Mailbox};
use crate::core::post::Post;
use crate::core::register::{Position, Sent};
use crate::core::replies;
use crate::core::store::{Key, Result, Table};
use crate::core::walk::Walk;

/// The most cases that one walk serves. The next walk serves the rest.
const CASES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(crate) enum Case {
    /// The destination of one of this site's lanes has lost these numbers.
    Messages(LaneId, SiteName, Mailbox, Range<u64>),
    /// Replies from a site were lost, as was found in this epoch. Any request of an earlier one may have had its reply.
    Replies(SiteName, Epoch),
    /// A site has been revoked, and will reply to nothing.
    Revoked(SiteName),
}

impl Case {
    pub(crate) fn open(&self, cx: &mut Context) {
        cx.store.put(Table::Unresolved.key().fixed(&wire::encode(self)), self);
        cx.losses.has_new_cases = true;
    }
}

/// The walk for some cases.
pub(crate) struct Resolving {
    cases: Vec<Key>,
    lanes: BTreeMap<LaneId, (Mailbox, RangeSet<u64>)>,
    lost_replies: BTreeMap<SiteName, Epoch>,
    revoked: BTreeSet<SiteName>,
    /// The row of sent messages to look at next, and the counter to start from in it. With `None`, all have been seen.
    sent: Option<(Key, u64)>,
    requests: Option<Walk>,
}

/// Takes up new cases, and does one step of their walk.
pub(crate) fn advance(cx: &mut Context, post: &mut Post) -> Result<()> {
    while !cx.should_pause() {
        let mut walk = match post.resolving.take() {
            Some(walk) => walk,
            None if cx.losses.has_new_cases => Resolving::start(cx, post)?,
            None => break,
        };
        if walk.step(cx, post)? {
            post.resolving = Some(walk);
        } else {
            walk.cases.into_iter().for_each(|case| cx.store.delete(case));
        }
    }
    Ok(())
}

impl Resolving {
    fn start(cx: &mut Context, post: &mut Post) -> Result<Self> {
        let page = cx.store.page::<Case>(&Table::Unresolved.key(), Table::Unresolved.key(), CASES)?;
        cx.losses.has_new_cases = page.len() == CASES;
        let (mut cases, mut lanes, mut queues) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        let (mut lost_replies, mut revoked) = (BTreeMap::new(), BTreeSet::new());
        for (key, case) in page {
            cases.push(key);
            match case {
                Case::Messages(lane, site, mailbox, numbers) => {
                    queues.extend(mailbox.as_queue().map(|queue| (site, queue.clone())));
                    lanes.entry(lane).or_insert((mailbox, RangeSet::new())).1.insert(numbers)
                }
                Case::Replies(callee, epoch) => drop(lost_replies.insert(callee, epoch)),
                Case::Revoked(callee) => drop(revoked.insert(callee)),
            }
        }
        // Retained values may be among what they have lost.
        queues.into_iter().for_each(|(site, queue)| post.replays.restart(cx, &site, &queue));
        let sent = (!lanes.is_empty()).then(|| (Table::Sent.key(), 0));
        let requests =
            (!lost_replies.is_empty() || !revoked.is_empty()).then(|| Walk::new(Table::Replies.key()));
        Ok(Self { cases, lanes, lost_replies, revoked, sent, requests })
    }

    /// Returns whether there may be more to do.
    fn step(&mut self, cx: &mut Context, post: &mut Post) -> Result<bool> {
        if let Some((from, counter)) = self.sent.take() {
            self.sent = self.mark_next_message(cx, post, from, counter)?;
            return Ok(true);
        }
        let Self { requests: Some(requests), lost_replies, revoked, .. } = self else { return Ok(false) };
        requests.step(cx, |cx, _, row: replies::Row| {
            let Some(callee) = row.awaited_from() else { return Ok(()) };
            let is_earlier = |found_in: &Epoch| ![*found_in, cx.epoch].contains(&row.request.epoch());
            if revoked.contains(callee) && cx.roll.is_gone(callee) {
                post.give_up(cx, &row.request, Failure::SiteRevoked)
            } else if lost_replies.get(callee).is_some_and(is_earlier) {
                post.give_up(cx, &row.request, Failure::Lost)
            } else {
                Ok(())
            }
        })
    }

    /// Marks the next lost message of one row, if it has one from `counter` on. Returns where to go on.
    fn mark_next_message(
        &self,
        cx: &mut Context,
        post: &mut Post,
        from: Key,
        counter: u64,
    ) -> Result<Option<(Key, u64)>> {
        let Some((key, sent)) = cx.store.first::<Sent>(&Table::Sent.key(), from)? else { return Ok(None) };
        let lane = if let Position::Lane(lane, _) = &sent.position { self.lanes.get(lane) } else { None };
        let found = lane.and_then(|(mailbox, lost)| Some((mailbox, sent.first_among(cx, lost, counter)?)));
        let Some((mailbox, id)) = found else { return Ok(Some((key.next(), 0))) };
        // A request that has had its outcome was done before the store was lost.
        if !replies::find(cx, &id)?.is_some_and(|request| request.has_ended()) {
            sent.mark_lost(cx, &id)?;
            super::record_id(cx, &sent.site, mailbox, &id);
            super::note_own(cx);
            post.give_up(cx, &id, Failure::Lost)?;
        }
        Ok(Some((key, id.counter() + 1)))
    }
}
