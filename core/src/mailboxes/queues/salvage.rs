//! Copying the queues and streams out of a damaged store.
//!
//! Each intact run enters its queue again at its old offset. Runs enter in their old order, because the chains of order
//! keys depend on that. They enter in a new epoch, so every lease lapses.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::{Priority, QueueName};

use super::queue::{Cursor, Queue, Totals};
use super::run::{self, QueueSlot, Run, State};
use super::stream::Stream;
use crate::model::Result;
use crate::store::Table;
use crate::txn::Salvage;

pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    let old = salvage.old.clone();
    let names = |tables: &[Table]| -> BTreeSet<QueueName> {
        tables.iter().flat_map(|&table| old.names(table)).filter_map(|name| name.parse().ok()).collect()
    };
    let mut ends = BTreeMap::new();
    for name in names(&[Table::Streams, Table::Logs]) {
        ends.insert(name.clone(), Stream::salvage(salvage, name)?);
    }
    for name in names(&[Table::Queues, Table::Runs, Table::Streams, Table::Logs]) {
        let end = ends.get(&name.without_group()).copied();
        salvage_queue(salvage, name, end)?;
    }
    Ok(())
}

fn salvage_queue(salvage: &mut Salvage<'_>, name: QueueName, end_of_stream: Option<u64>) -> Result<()> {
    let old = salvage.old.get::<Totals>(&Totals::key(&name));
    let cursor = old.as_ref().and_then(|old| old.cursor).zip(end_of_stream);
    // The log may have lost its end, and a group's cursor must not point beyond it.
    let cursor = cursor.map(|(cursor, end)| Cursor { next: cursor.next.min(end), ..cursor });
    let mut queue = Queue::new(salvage.tx.now, Totals { cursor, ..Totals::new(name.clone(), 0) });
    let rows_of = |priority| salvage.old.rows::<Run>(run::prefix(&name, priority)).peekable();
    let mut levels = Priority::ALL.map(rows_of);
    loop {
        let heads = levels.iter_mut().filter_map(|level| Some((level.peek()?.1.first.offset, level)));
        let earliest = heads.min_by_key(|(offset, _)| *offset).and_then(|(_, level)| level.next());
        let Some((_, run)) = earliest else { break };
        enter_again(salvage, &mut queue, &run)?;
        salvage.pace()?;
    }
    queue.totals.next_offset = queue.totals.next_offset.max(old.as_ref().map_or(0, |old| old.next_offset));
    queue.save_totals(&mut salvage.tx.store);
    salvage.count(format!("in queue {name}"), queue.totals.messages, old.map(|old| old.messages));
    Ok(())
}

/// Copies a run into the new queue, if its body is intact.
fn enter_again(salvage: &mut Salvage<'_>, queue: &mut Queue, run: &Run) -> Result<()> {
    let Some(messages) = salvage.messages_of(run.body)? else { return Ok(()) };
    let Some(messages) = messages.get(run.start as usize..run.body_index(run.offsets().end)) else {
        return salvage.tx.store.release_body(run.body);
    };
    salvage.advance_clock(run.life.born);
    let tx = &mut salvage.tx;
    queue.totals.next_offset = run.first.offset;
    queue.enter(tx, run.entry(run.first.offset, messages), run.logged)?;
    for offset in run.offsets() {
        let slot = QueueSlot { offset, ..run.first };
        queue.runs.require(&tx.store, slot)?.carry_over(offset, run, offset);
        if run.progress(offset).state == State::Done {
            queue.remove(tx, slot)?;
        }
    }
    queue.newly_available.clear();
    queue.save(tx)
}
