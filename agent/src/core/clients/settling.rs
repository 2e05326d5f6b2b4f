//! What consumers decide about the messages that they hold.

use std::time::Duration;

use waypost_mcl::limits::{LEASE_TIME, REASON};
use waypost_mcl::protocol::{Answer, Verdict};
use waypost_mcl::{Invalid, Lease, Refusal};

use super::Asker;
use super::memo::{self, Memo};
use crate::core::context::Context;
use crate::core::large;
use crate::core::post::Post;
use crate::core::queue::FLEETING;
use crate::core::store::Result;

pub(super) fn check_lease_time(time: Duration) -> std::result::Result<(), Invalid> {
    (!time.is_zero() && time <= LEASE_TIME).then_some(()).ok_or(Invalid::LeaseTime)
}

pub(super) fn check(cx: &Context, verdicts: &mut [(Lease, Verdict)]) -> std::result::Result<(), Refusal> {
    verdicts.iter_mut().try_for_each(|(_, verdict)| match verdict {
        Verdict::Reply(content) if !large::is_here(cx, content) => Err(Refusal::NoSuchBody),
        Verdict::Reply(content) => Ok(content.check()?),
        Verdict::Extend(time) => Ok(check_lease_time(*time)?),
        Verdict::Reject(reason) | Verdict::Fail { reason, .. } => {
            reason.truncate(reason.floor_char_boundary(REASON));
            Ok(())
        }
        Verdict::Ack | Verdict::Nack | Verdict::Release | Verdict::Retry | Verdict::Interrupt => Ok(()),
    })
}

pub(super) fn settle(
    cx: &mut Context,
    post: &mut Post,
    asker: Asker,
    mut verdicts: Vec<(Lease, Verdict)>,
) -> Result<Answer> {
    let key = memo::key(asker.session, asker.request);
    if let Some(memo) = Memo::recall(cx, &key)? {
        return Ok(Answer::Settled { lapsed: memo.lapsed });
    }
    if let Err(refusal) = check(cx, &mut verdicts) {
        return Ok(Answer::Refused(refusal));
    }
    let mut memo = Memo::default();
    if verdicts.iter().any(|(lease, _)| lease.place().offset != FLEETING) {
        memo.lapsed = post.mailboxes.queues.settle(cx, verdicts)?;
        memo.write(cx, key);
    }
    Ok(Answer::Settled { lapsed: memo.lapsed })
}
