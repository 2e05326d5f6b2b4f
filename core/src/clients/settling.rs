//! Applies the verdicts with which consumers settle their leases.
//!
//! A dedup record makes each request apply once, so a client that repeats it after a lost connection gets the same
//! answer.

use std::time::Duration;

use waypost_mcl::limits::{LEASE_TIME, REASON};
use waypost_mcl::protocol::{Answer, Verdict};
use waypost_mcl::{Invalid, Lease};

use super::handle::RequestHandle;
use crate::mailboxes::{BEST_EFFORT, Queues};
use crate::model::{Refusable, Result};
use crate::state::DedupRecord;
use crate::store::Store;
use crate::store::bodies::large;
use crate::txn::Txn;

pub(super) fn check_lease_time(time: Duration) -> Result<(), Invalid> {
    (!time.is_zero() && time <= LEASE_TIME).then_some(()).ok_or(Invalid::LeaseTime)
}

/// Checks that verdicts are valid, and truncates any reason that is too long.
pub(super) fn check(store: &Store, verdicts: &mut [(Lease, Verdict)]) -> Refusable<()> {
    verdicts.iter_mut().try_for_each(|(_, verdict)| match verdict {
        Verdict::Reply(content) => large::check_complete(store, content).and_then(|()| Ok(content.check()?)),
        Verdict::Extend(time) => Ok(check_lease_time(*time)?),
        Verdict::Reject(reason) | Verdict::Fail { reason, .. } => {
            reason.truncate(reason.floor_char_boundary(REASON));
            Ok(())
        }
        Verdict::Ack | Verdict::Nack | Verdict::Release | Verdict::Retry | Verdict::Interrupt => Ok(()),
    })
}

/// Applies verdicts. The answer lists those that had no effect, because their leases had lapsed.
pub(super) fn settle(
    tx: &mut Txn,
    queues: &mut Queues,
    handle: RequestHandle,
    mut verdicts: Vec<(Lease, Verdict)>,
) -> Refusable<Answer> {
    let key = handle.dedup_key();
    if let Some(record) = tx.store.get::<DedupRecord>(&key)? {
        return Ok(Answer::Settled { lapsed: record.lapsed });
    }
    check(&tx.store, &mut verdicts)?;
    let mut record = DedupRecord::default();
    // Best-effort messages are not stored, so settling only those must cause no write.
    if verdicts.iter().any(|(lease, _)| lease.place().offset != BEST_EFFORT) {
        record.lapsed = queues.settle(tx, verdicts)?;
        record.write(tx, key);
    }
    Ok(Answer::Settled { lapsed: record.lapsed })
}
