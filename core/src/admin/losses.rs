//! The record of the messages that were lost with a store, which both ends keep for their operators.
//!
//! A destination finds a loss as a gap below its origin's floor, and lists the numbers in its receipts. The origin then
//! looks up which messages had those numbers (`maintenance/losses.rs`). A [rollback](crate::mesh::rollback) makes both
//! happen even if no further message is sent.

use std::collections::BTreeMap;

use waypost_mcl::{Loss, MessageId, QueueName};
use waypost_routing::SiteName;

use crate::model::{Flow, Mailbox, Result};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The most records that a site keeps. Further losses are only logged.
const RECORDS: usize = 20_000;

/// The most runs of consecutive ids in one record. `trace` still reports the other messages as lost.
const RUNS: usize = 1024;

/// Names a record: the origin, the destination, and the queue (or `None` for replies).
type Name = (SiteName, SiteName, Option<QueueName>);

fn key((from, to, queue): &Name) -> Key {
    let queue = queue.as_ref().map_or("", QueueName::ascii);
    Table::Losses.key().name(from.ascii()).name(to.ascii()).name(queue)
}

/// The site's loss records. Each is in memory and in the store, until an operator runs `waypost losses forget`.
pub(crate) struct Losses(BTreeMap<Name, Loss>);

impl Losses {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let named = |loss: Loss| ((loss.from.clone(), loss.to.clone(), loss.queue.clone()), loss);
        Ok(Self(store.all(Table::Losses)?.into_iter().map(named).collect()))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Loss> {
        self.0.values()
    }

    /// Records that up to `messages` messages from a site to a flow's mailbox are lost. A temporary queue would have
    /// ended with its consumer anyway, so nothing is recorded for one, though its requests still fail.
    /// Nor is anything recorded for an admin site's orders: a command fails to its sender, and a config is sent again.
    pub(crate) fn record(&mut self, store: &mut Store, from: SiteName, to: Flow, messages: u64) {
        let name = (from, to.site, to.mailbox.as_queue().cloned());
        let fits = self.0.len() < RECORDS || self.0.contains_key(&name);
        if fits && !name.2.as_ref().is_some_and(|queue| queue.is_temporary() || queue.is_for_admins()) {
            let (from, to, queue) = name.clone();
            let empty = Loss { from, to, queue, messages: 0, ids: Vec::new() };
            let loss = self.0.entry(name.clone()).or_insert(empty);
            loss.messages = loss.messages.saturating_add(messages);
            store.put(key(&name), loss);
        }
    }

    /// Adds the id of one of this site's own messages to the record of its queue.
    pub(crate) fn record_id(&mut self, store: &mut Store, to: &SiteName, mailbox: &Mailbox, id: &MessageId) {
        let name = (id.origin().clone(), to.clone(), mailbox.as_queue().cloned());
        let Some(loss) = self.0.get_mut(&name) else { return };
        let fits = loss.ids.len() < RUNS;
        match loss.ids.last_mut() {
            Some([_, last]) if last.later(1) == *id => *last = id.clone(),
            _ if fits => loss.ids.push([id.clone(), id.clone()]),
            _ => return,
        }
        store.put(key(&name), loss);
    }

    /// Deletes as many records as one step allows. Returns how many, and whether that was all of them.
    pub(super) fn forget(&mut self, tx: &mut Txn) -> (u64, bool) {
        let mut forgotten = 0;
        while let Some((name, _)) = self.0.pop_first() {
            tx.store.delete(key(&name));
            forgotten += 1;
            if tx.should_pause() {
                break;
            }
        }
        (forgotten, self.0.is_empty())
    }
}
