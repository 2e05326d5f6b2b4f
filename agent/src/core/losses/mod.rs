//! Messages that were lost with a store, and the record of them that both ends keep for their operators.
//!
//! A destination finds a loss as a gap below its origin's floor, and lists the numbers in its receipts. The origin then
//! looks up which messages had those numbers (`resolving.rs`). `rollback.rs` sees to it that both happen even if no
//! further message is sent.

mod resolving;

use std::collections::BTreeMap;

use waypost_mcl::{Loss, MessageId, QueueName};
use waypost_routing::{SiteName, Time};

use super::context::Context;
use super::parcel::Mailbox;
use super::store::{Key, Result, Store, Table};
pub(crate) use resolving::{Case, Resolving, advance};

/// The most records that a site keeps. Further losses are only logged.
const RECORDS: usize = 20_000;

/// The most runs of ids in one record. `trace` still tells of the others.
const RUNS: usize = 1024;

/// Names a record: the origin, the destination and the queue.
type Name = (SiteName, SiteName, Option<QueueName>);

fn name(loss: &Loss) -> Name {
    (loss.from.clone(), loss.to.clone(), loss.queue.clone())
}

fn key((from, to, queue): &Name) -> Key {
    Table::Losses
        .key()
        .name(from.as_str())
        .name(to.as_str())
        .name(queue.as_ref().map_or("", QueueName::as_str))
}

fn last_key() -> Key {
    Table::Site.key().name("last-loss")
}

pub(crate) struct Losses {
    records: BTreeMap<Name, Loss>,
    /// When one of this site's own messages was last marked as lost.
    pub(crate) last_own: Option<Time>,
    /// Whether there may be a [`Case`] that has not been taken up.
    has_new_cases: bool,
}

impl Losses {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        let records = store.all(Table::Losses)?.into_iter().map(|loss| (name(&loss), loss)).collect();
        Ok(Self { records, last_own: store.get(&last_key())?, has_new_cases: true })
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Loss> {
        self.records.values()
    }

    pub(crate) fn has_new_cases(&self) -> bool {
        self.has_new_cases
    }
}

/// Records that up to so many messages from one site to a mailbox at another are lost. A temporary queue would have
/// ended with its consumer anyway, so nothing is recorded for one, though its requests fail.
pub(crate) fn record(cx: &mut Context, (from, to): (&SiteName, &SiteName), mailbox: &Mailbox, messages: u64) {
    if mailbox.as_queue().is_some_and(QueueName::is_temporary) {
        return;
    }
    let name = (from.clone(), to.clone(), mailbox.as_queue().cloned());
    if cx.losses.records.len() < RECORDS || cx.losses.records.contains_key(&name) {
        let new =
            Loss { from: from.clone(), to: to.clone(), queue: name.2.clone(), messages: 0, ids: Vec::new() };
        let loss = cx.losses.records.entry(name.clone()).or_insert(new);
        loss.messages = loss.messages.saturating_add(messages);
        cx.store.put(key(&name), loss);
    }
}

/// Adds the id of one of this site's own messages to the record of its queue.
fn record_id(cx: &mut Context, to: &SiteName, mailbox: &Mailbox, id: &MessageId) {
    let name = (cx.site.clone(), to.clone(), mailbox.as_queue().cloned());
    let Some(loss) = cx.losses.records.get_mut(&name) else { return };
    let has_room = loss.ids.len() < RUNS;
    match loss.ids.last_mut() {
        Some([_, last]) if last.later(1) == *id => *last = id.clone(),
        _ if has_room => loss.ids.push([id.clone(), id.clone()]),
        _ => return,
    }
    cx.store.put(key(&name), loss);
}

/// Notes that one of this site's own messages has just been marked as lost.
pub(crate) fn note_own(cx: &mut Context) {
    cx.losses.last_own = Some(cx.now);
    cx.store.put(last_key(), &cx.now);
}

/// Forgets some of the records. Returns how many, and whether that was all.
pub(crate) fn forget(cx: &mut Context) -> (u64, bool) {
    let mut forgotten = 0;
    while let Some((name, _)) = cx.losses.records.pop_first() {
        cx.store.delete(key(&name));
        forgotten += 1;
        if cx.should_pause() {
            break;
        }
    }
    (forgotten, cx.losses.records.is_empty())
}
