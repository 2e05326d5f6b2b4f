//! Transactions: a client's verdicts and sends, and a door's rows, applied in one commit or not at all.
//!
//! A transaction never waits for space, as a plain send does. Its dedup record makes a repeat return the same ids.

use std::sync::Arc;

use waypost_mcl::protocol::{Answer, Batch, DoorTransaction};
use waypost_mcl::{Content, Invalid, Refusal};

use super::handle::RequestHandle;
use super::settling;
use crate::mesh::Mesh;
use crate::model::{Refusable, Target};
use crate::send::{Admitted, Broker, Plan};
use crate::state::{DedupRecord, door_rows};
use crate::txn::Txn;

/// Checks that a transaction sends at most so many messages.
pub(super) fn check_size(sends: &[Batch], most: usize) -> Result<(), Invalid> {
    let count = sends.iter().map(|batch| batch.messages.len()).sum::<usize>();
    (count <= most).then_some(()).ok_or(Invalid::TransactionTooLarge)
}

/// Applies a whole transaction, or refuses it. Everything that could refuse it is checked before anything is changed.
pub(super) fn transact(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    handle: RequestHandle,
    sender: Option<Arc<str>>,
    DoorTransaction { mut verdicts, sends, rows, .. }: DoorTransaction,
) -> Refusable<Answer> {
    let first_ids = |record: DedupRecord| record.accepted.into_iter().map(|(first, _)| first).collect();
    if let Some(record) = tx.store.get(&handle.dedup_key())? {
        return Ok(Answer::Transacted(first_ids(record)));
    }
    // A site that is being drained lets consumers finish their messages, but starts no new work.
    if mesh.router.is_draining() && verdicts.is_empty() && !sends.is_empty() {
        return Err(Refusal::Draining.into());
    }
    if !broker.mailboxes.queues.are_valid(tx, verdicts.iter().map(|(lease, _)| lease))? {
        return Err(Refusal::Lapsed.into());
    }
    settling::check(&tx.store, &mut verdicts)?;

    let mut plans = sends.iter().map(|batch| plan(tx, mesh, broker, batch)).collect::<Refusable<Vec<_>>>()?;
    let mut admitted = Admitted::default();
    for (plan, runs) in &mut plans {
        for (targets, messages) in runs {
            let sizes = Vec::from_iter(messages.iter().map(Content::full_size));
            plan.admit(tx, mesh, broker, (targets, &sizes), Some(&mut admitted))?;
        }
    }

    broker.mailboxes.queues.settle(tx, verdicts)?;
    door_rows::write(&mut tx.store, rows);
    let mut record = DedupRecord::default();
    for (batch, (mut plan, runs)) in sends.iter().zip(plans) {
        plan.sender.clone_from(&sender);
        plan.notices.iter().for_each(|notice| handle.answer(tx, Answer::Notice(notice.clone())));
        let (first, mut done) = (broker.issue(tx, batch.messages.len()).later(handle.mark), 0);
        for (targets, messages) in runs {
            plan.carry_out(tx, mesh, broker, targets, &first.later(done), messages)?;
            done += messages.len() as u64;
        }
        record.accepted.push((first, done as u32));
    }
    record.write(tx, handle.dedup_key());
    Ok(Answer::Transacted(first_ids(record)))
}

/// A batch's messages, split into runs whose messages have the same targets.
type Runs<'a> = Vec<(Vec<Target>, &'a [Content])>;

/// Works out where each message of a batch goes.
fn plan<'a>(tx: &mut Txn, mesh: &mut Mesh, broker: &Broker, batch: &'a Batch) -> Refusable<(Plan, Runs<'a>)> {
    let mut plan = Plan::new(tx, mesh, broker, batch, &batch.messages)?;
    if !batch.dedup_ids.is_empty() {
        return Err(Invalid::DedupInTransaction.into());
    }
    let (mut runs, mut rest) = (Vec::new(), &batch.messages[..]);
    while !rest.is_empty() {
        let (targets, count) = plan.next(tx, mesh, broker, rest)?;
        if targets.iter().any(|target| target.best_effort) {
            return Err(Invalid::BestEffort.into());
        }
        runs.push((targets, &rest[..count]));
        rest = &rest[count..];
    }
    Ok((plan, runs))
}
