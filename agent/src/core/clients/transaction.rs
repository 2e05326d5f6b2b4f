//! Verdicts and sends in one commit.

use std::collections::BTreeMap;

use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Answer, Batch, Verdict};
use waypost_mcl::{Content, Invalid, Lease, Refusal};

use super::Asker;
use super::accepting::Step;
use super::memo::{self, Memo};
use super::settling::check;
use crate::core::context::Context;
use crate::core::plan::Plan;
use crate::core::post::{Leg, Post};
use crate::core::store::Result;

/// Does all of a transaction or none of it. Everything that could refuse it is looked at first.
pub(super) fn transact(
    cx: &mut Context,
    post: &mut Post,
    asker: Asker,
    mut verdicts: Vec<(Lease, Verdict)>,
    sends: Vec<Batch>,
) -> Result<Answer> {
    let key = memo::key(asker.session, asker.request);
    let committed =
        |memo: Memo| Answer::Transacted(memo.accepted.into_iter().map(|(first, _)| first).collect());
    if let Some(memo) = Memo::recall(cx, &key)? {
        return Ok(committed(memo));
    }
    // A site that is being drained finishes what it holds, and begins nothing.
    if cx.router.is_draining() && verdicts.is_empty() {
        return Ok(Answer::Refused(Refusal::Draining));
    }
    if !post.mailboxes.queues.are_good(cx, verdicts.iter().map(|(lease, _)| lease))? {
        return Ok(Answer::Refused(Refusal::Lapsed));
    }
    let mut plans = match check(cx, &mut verdicts).and_then(|()| plan(cx, post, &sends)) {
        Ok(plans) => plans,
        Err(refusal) => return Ok(Answer::Refused(refusal)),
    };
    if let Err(refusal) = find_room(cx, post, &sends, &mut plans)? {
        return Ok(Answer::Refused(refusal));
    }
    let mut routes = BTreeMap::new();
    for (batch, (_, runs)) in sends.iter().zip(&plans) {
        let Some(key) = &batch.options.order_key else { continue };
        for Leg { heading, .. } in runs.iter().flat_map(|(legs, _)| legs) {
            let route = *routes.entry((heading.flow(), key)).or_insert(&heading.constraints);
            if *route != heading.constraints || !post.outbox.can_follow(cx, heading, key)? {
                return Ok(Answer::Refused(Refusal::KeyOnOtherRoute));
            }
        }
    }

    post.mailboxes.queues.settle(cx, verdicts)?;
    let mut memo = Memo::default();
    for (batch, (plan, runs)) in sends.iter().zip(plans) {
        plan.notices.iter().for_each(|notice| asker.answer(cx, Answer::Notice(notice.clone())));
        let (first, mut done) = (post.issue(cx, batch.messages.len()).later(asker.mark), 0);
        for (legs, count) in runs {
            plan.carry_out(cx, post, legs, &first.later(done as u64), &batch.messages[done..][..count])?;
            done += count;
        }
        memo.accepted.push((first, done as u32));
    }
    memo.write(cx, key);
    Ok(committed(memo))
}

/// The legs of each run of a batch's messages that go the same way, and its length.
type Runs = Vec<(Vec<Leg>, usize)>;

/// Works out where each message of the sends goes.
fn plan(cx: &mut Context, post: &Post, sends: &[Batch]) -> std::result::Result<Vec<(Plan, Runs)>, Refusal> {
    if sends.iter().map(|batch| batch.messages.len()).sum::<usize>() > BATCH {
        return Err(Invalid::TransactionTooLarge.into());
    }
    let mut plans = Vec::new();
    for batch in sends {
        let mut plan = Plan::new(cx, post, batch, &batch.messages)?;
        if !batch.dedup_ids.is_empty() {
            return Err(Invalid::DedupInTransaction.into());
        }
        let (mut runs, mut rest) = (Vec::new(), &batch.messages[..]);
        while !rest.is_empty() {
            let (legs, count) = plan.next(cx, post, rest)?;
            if legs.iter().any(|leg| leg.best_effort) {
                return Err(Invalid::BestEffort.into());
            }
            runs.push((legs, count));
            rest = &rest[count..];
        }
        plans.push((plan, runs));
    }
    Ok(plans)
}

/// Checks that there is room for all the sends together.
fn find_room(cx: &mut Context, post: &mut Post, sends: &[Batch], plans: &mut [(Plan, Runs)]) -> Result<Step> {
    let mut sizes_by_flow = BTreeMap::<_, Vec<_>>::new();
    for (batch, (plan, runs)) in sends.iter().zip(plans) {
        let mut messages = batch.messages.iter();
        for (legs, count) in runs {
            let run: Vec<_> = messages.by_ref().take(*count).map(Content::full_size).collect();
            plan.make_room(cx, post, legs, &run)?;
            for Leg { heading, .. } in legs {
                let sizes = sizes_by_flow.entry(heading.flow()).or_default();
                sizes.extend(&run);
                match plan.room_for(cx, post, heading, sizes) {
                    Ok(fitting) if fitting == sizes.len() || plan.is_for_temporary_subscriber(heading) => {}
                    Ok(_) => return Ok(Err(post.mailboxes.too_small(cx, &heading.mailbox, sizes))),
                    Err(refusal) => return Ok(Err(refusal)),
                }
            }
        }
    }
    Ok(Ok(()))
}
