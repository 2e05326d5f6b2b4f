//! One batch, which is accepted a run at a time.

use std::collections::BTreeSet;

use waypost_mcl::protocol::{Answer, Batch};
use waypost_mcl::{Address, Content, MessageId, Notice, Refusal};

use super::Asker;
use super::memo::{self, Memo};
use crate::core::context::Context;
use crate::core::plan::Plan;
use crate::core::post::Post;
use crate::core::register::Lost;
use crate::core::store::{Key, Result};

/// A step that went through, or why it cannot.
pub(super) type Step = std::result::Result<(), Refusal>;

pub(super) struct Accepting {
    pub(super) asker: Asker,
    pub(super) batch: Batch,
    /// How many of its messages have been accepted.
    done: usize,
    memo: Memo,
    dedup_scope: Option<Key>,
    /// If the next message repeats one for several queues, those of them that have lost their copies.
    lost_copies: Option<Vec<Address>>,
}

impl Accepting {
    /// Takes up a batch, and answers again for what was accepted of it on an earlier connection.
    pub(super) fn resume(cx: &mut Context, asker: Asker, batch: Batch) -> Result<Self> {
        let memo = Memo::recall(cx, &memo::key(asker.session, asker.request))?.unwrap_or_default();
        let dedup_scope = batch.dedup_ids.first().map(|_| memo::dedup_scope(cx, &batch.to));
        let mut send = Self { asker, batch, done: 0, memo, dedup_scope, lost_copies: None };
        for (first, count) in send.memo.accepted.clone() {
            send.acknowledge(cx, first, count as usize);
        }
        Ok(send)
    }

    pub(super) fn rest(&self) -> &[Content] {
        self.batch.messages.get(self.done..).unwrap_or_default()
    }

    /// What it costs in memory while it waits.
    pub(super) fn bytes(&self) -> usize {
        let contents = self.batch.messages.iter().map(|content| content.size() + size_of::<Content>());
        contents.chain(self.batch.dedup_ids.iter().map(String::len)).sum()
    }

    fn dedup_key(&self, index: usize) -> Option<Key> {
        Some(self.dedup_scope.clone()?.text(self.batch.dedup_ids.get(index)?))
    }

    /// Answers for the next messages as long as they are duplicates. That needs no room. A message whose first sending
    /// has been lost is no duplicate.
    pub(super) fn skip_known(&mut self, cx: &mut Context) -> Result<Step> {
        let (mut duplicates, mut step) = (Vec::new(), Ok(()));
        self.lost_copies = None;
        while let index = self.done + duplicates.len()
            && let Some(key) = self.dedup_key(index)
            && let Some(memo) = Memo::recall(cx, &key)?
            && let Some((id, _)) = memo.accepted.last()
        {
            match memo.lost(cx)? {
                Lost::All => break,
                _ if memo.fingerprint != Some(memo::fingerprint(&self.batch.messages[index])) => {
                    step = Err(Refusal::DedupConflict(id.clone()));
                    break;
                }
                Lost::Copies(queues) => {
                    self.lost_copies = Some(queues);
                    break;
                }
                Lost::Nothing => duplicates.push(id.clone()),
            }
        }
        if let Some(first) = duplicates.first().cloned() {
            self.asker
                .answer(cx, Answer::Notice(Notice::Duplicate { first, count: duplicates.len() as u32 }));
        }
        for id in duplicates {
            self.memo.accepted.push((id.clone(), 1));
            self.acknowledge(cx, id, 1);
        }
        Ok(step)
    }

    /// Accepts the next run. Room is granted a parcel at a time, so that no flow goes far beyond its share.
    pub(super) fn accept(&mut self, cx: &mut Context, post: &mut Post, plan: &mut Plan) -> Result<Step> {
        let known = self.skip_known(cx)?;
        if known.is_err() || self.rest().is_empty() {
            return Ok(known);
        }
        let sizes = self.next_sizes(cx)?;
        let next = plan.next(cx, post, &self.rest()[..sizes.len()]);
        plan.notices.drain(..).for_each(|notice| self.asker.answer(cx, Answer::Notice(notice)));
        let (mut legs, mut count) = match next {
            Ok(next) => next,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if let Some(lost) = &self.lost_copies {
            legs.retain(|leg| lost.contains(&leg.heading.address()));
            count = 1;
        }
        plan.make_room(cx, post, &mut legs, &sizes[..count])?;
        for heading in legs.iter().filter(|leg| !leg.best_effort).map(|leg| &leg.heading) {
            if let Some(key) = &self.batch.options.order_key
                && !post.outbox.can_follow(cx, heading, key)?
            {
                return Ok(Err(Refusal::KeyOnOtherRoute));
            }
            count = match plan.room_for(cx, post, heading, &sizes[..count]) {
                Ok(count) => count,
                Err(refusal) => return Ok(Err(refusal)),
            };
        }
        if self.dedup_scope.is_some() {
            plan.remembered_for = memo::KEPT_FOR;
        }
        let first = post.issue(cx, count).later(self.asker.mark);
        plan.carry_out(cx, post, legs, &first, &self.rest()[..count])?;
        if !plan.is_best_effort() {
            self.remember(cx, &first, count);
        }
        self.acknowledge(cx, first, count);
        Ok(Ok(()))
    }

    /// The sizes of the next messages that fit in a parcel, up to one whose dedup id is known.
    fn next_sizes(&self, cx: &Context) -> Result<Vec<usize>> {
        let (mut sizes, mut left, mut ids) = (Vec::new(), cx.settings.limits.parcel_bytes, BTreeSet::new());
        for (index, content) in (self.done..).zip(self.rest()) {
            let repeats = match self.dedup_key(index) {
                Some(key) => !ids.insert(&self.batch.dedup_ids[index]) || Memo::recall(cx, &key)?.is_some(),
                None => false,
            };
            if !sizes.is_empty() && (repeats || content.full_size() > left) {
                break;
            }
            left = left.saturating_sub(content.full_size());
            sizes.push(content.full_size());
        }
        Ok(sizes)
    }

    fn remember(&mut self, cx: &mut Context, first: &MessageId, count: usize) {
        for (places, content) in self.rest()[..count].iter().enumerate() {
            let Some(key) = self.dedup_key(self.done + places) else { break };
            let mut memo = Memo::default();
            memo.accepted.push((first.later(places as u64), 1));
            memo.fingerprint = Some(memo::fingerprint(content));
            memo.write(cx, key);
        }
        self.memo.accepted.push((first.clone(), count as u32));
        self.memo.write(cx, memo::key(self.asker.session, self.asker.request));
    }

    fn acknowledge(&mut self, cx: &mut Context, first: MessageId, count: usize) {
        self.asker.answer(cx, Answer::Accepted { offset: self.done as u32, count: count as u32, first });
        self.done += count;
    }
}
