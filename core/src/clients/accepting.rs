//! Accepts the messages of one send request, a run at a time.
//!
//! Each run gets its ids, is submitted, and is noted in a dedup record, all in one commit. So a client that repeats the
//! request after a lost connection gets the same ids, and nothing is stored twice. `waiting.rs` decides when a send has
//! its turn.

use std::collections::BTreeSet;
use std::sync::Arc;

use waypost_mcl::protocol::{Answer, Batch};
use waypost_mcl::{Address, Content, MessageId, Notice, Refusal};

use super::handle::RequestHandle;
use crate::mesh::Mesh;
use crate::model::{Refusable, Result};
use crate::send::{Broker, Plan};
use crate::state::{DedupRecord, Lost, dedup};
use crate::store::{Key, Store};
use crate::txn::Txn;

/// A send request that has not been accepted in full.
pub(super) struct PendingSend {
    pub(super) handle: RequestHandle,
    pub(super) batch: Batch,
    sender: Option<Arc<str>>,
    /// How many messages of the batch have been accepted.
    done: usize,
    /// The request's own dedup record, which lists the runs accepted so far.
    record: DedupRecord,
    /// The prefix of the keys of the batch's dedup ids, if it has any.
    dedup_scope: Option<Key>,
    /// If the next message repeats one that went to several queues: the queues whose copies were lost.
    lost_copies: Option<Vec<Address>>,
}

impl PendingSend {
    /// Starts on a batch, and repeats the answers for any runs that were accepted on an earlier connection.
    pub(super) fn resume(
        tx: &mut Txn,
        handle: RequestHandle,
        sender: Option<Arc<str>>,
        batch: Batch,
    ) -> Result<Self> {
        let record = tx.store.get(&handle.dedup_key())?.unwrap_or_default();
        let dedup_scope = batch.dedup_ids.first().map(|_| dedup::dedup_scope(tx, &batch.to));
        let mut send = Self { handle, batch, sender, done: 0, record, dedup_scope, lost_copies: None };
        for (first, count) in send.record.accepted.clone() {
            send.acknowledge(tx, first, count as usize);
        }
        Ok(send)
    }

    /// The messages that have not been accepted yet.
    pub(super) fn rest(&self) -> &[Content] {
        self.batch.messages.get(self.done..).unwrap_or_default()
    }

    /// The memory that the batch takes while it waits.
    pub(super) fn bytes(&self) -> usize {
        let contents = self.batch.messages.iter().map(|content| content.size() + size_of::<Content>());
        contents.chain(self.batch.dedup_ids.iter().map(String::len)).sum()
    }

    /// The key of the dedup record for the message at `index`, if the message has a dedup id.
    fn dedup_key(&self, store: &Store, index: usize) -> Result<Option<Key>> {
        let scope_and_id = self.dedup_scope.clone().zip(self.batch.dedup_ids.get(index));
        scope_and_id.map(|(scope, id)| store.key_with_text(scope, id)).transpose()
    }

    /// Answers for the next messages as long as they are duplicates, which need no space. A message is not a duplicate
    /// if the original has been lost.
    pub(super) fn skip_duplicates(&mut self, tx: &mut Txn) -> Refusable<()> {
        let (mut duplicates, mut result) = (Vec::new(), Ok(()));
        self.lost_copies = None;
        while let index = self.done + duplicates.len()
            && let Some(key) = self.dedup_key(&tx.store, index)?
            && let Some(record) = tx.store.get::<DedupRecord>(&key)?
            && let Some((id, _)) = record.accepted.last()
        {
            match record.lost(tx)? {
                Lost::All => break,
                _ if record.fingerprint != Some(dedup::fingerprint(&self.batch.messages[index])) => {
                    result = Err(Refusal::DedupConflict(id.clone()));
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
            let count = duplicates.len() as u32;
            self.handle.answer(tx, Answer::Notice(Notice::Duplicate { first, count }));
        }
        for id in duplicates {
            self.record.accepted.push((id.clone(), 1));
            self.acknowledge(tx, id, 1);
        }
        Ok(result?)
    }

    /// Accepts the next run. Space is granted a parcel at a time, so that no flow goes far beyond its quota.
    pub(super) fn accept(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        plan: &mut Plan,
    ) -> Refusable<()> {
        self.skip_duplicates(tx)?;
        if self.rest().is_empty() {
            return Ok(());
        }
        let sizes = self.next_sizes(tx)?;
        let next = plan.next(tx, mesh, broker, &self.rest()[..sizes.len()]);
        plan.notices.drain(..).for_each(|notice| self.handle.answer(tx, Answer::Notice(notice)));
        let (mut targets, mut count) = next?;
        if let Some(lost) = &self.lost_copies {
            targets.retain(|target| lost.contains(&target.lane_key.address()));
            count = 1;
        }
        let count = plan.admit(tx, mesh, broker, (&mut targets, &sizes[..count]), None)?;
        if self.dedup_scope.is_some() {
            plan.remembered_for = dedup::KEPT_FOR;
        }
        plan.sender.clone_from(&self.sender);
        let first = broker.issue(tx, count).later(self.handle.mark);
        plan.carry_out(tx, mesh, broker, targets, &first, &self.rest()[..count])?;
        if !plan.is_best_effort() {
            self.remember(tx, &first, count)?;
        }
        self.acknowledge(tx, first, count);
        Ok(())
    }

    /// The sizes of the next messages that fit in a parcel. The run ends before a dedup id that has been used already.
    fn next_sizes(&self, tx: &Txn) -> Result<Vec<u64>> {
        let (mut sizes, mut left, mut ids) =
            (Vec::new(), tx.settings.limits.parcel_bytes as u64, BTreeSet::new());
        for (index, content) in (self.done..).zip(self.rest()) {
            let is_repeat = match self.dedup_key(&tx.store, index)? {
                Some(key) => !ids.insert(&self.batch.dedup_ids[index]) || tx.store.get_bytes(&key)?.is_some(),
                None => false,
            };
            if !sizes.is_empty() && (is_repeat || content.full_size() > left) {
                break;
            }
            left = left.saturating_sub(content.full_size());
            sizes.push(content.full_size());
        }
        Ok(sizes)
    }

    /// Writes the dedup records for an accepted run: one for each dedup id, and the request's own.
    fn remember(&mut self, tx: &mut Txn, first: &MessageId, count: usize) -> Result<()> {
        for (index, content) in self.rest()[..count].iter().enumerate() {
            let Some(key) = self.dedup_key(&tx.store, self.done + index)? else { break };
            let mut record = DedupRecord::default();
            record.accepted.push((first.later(index as u64), 1));
            record.fingerprint = Some(dedup::fingerprint(content));
            record.write(tx, key);
        }
        self.record.accepted.push((first.clone(), count as u32));
        self.record.write(tx, self.handle.dedup_key());
        Ok(())
    }

    /// Tells the client the ids of the next `count` messages, and moves past them.
    fn acknowledge(&mut self, tx: &mut Txn, first: MessageId, count: usize) {
        self.handle.answer(tx, Answer::Accepted { offset: self.done as u32, count: count as u32, first });
        self.done += count;
    }
}
