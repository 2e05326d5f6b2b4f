//! The queues of a damaged store. Runs enter again at their old offsets, and in their old order, on which the chains
//! of order keys rest. They enter in another epoch, so every lease lapses.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::{Priority, QueueName};

use super::log::{Queue, Totals};
use super::run::{self, Run, Spot, State};
use super::stream::Stream;
use crate::core::mailboxes::Entry;
use crate::core::salvage::Salvage;
use crate::core::store::{Result, Table};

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
    let cursor = old.as_ref().and_then(|old| Some(old.cursor?.at_most(end_of_stream?)));
    let mut queue = Queue::new(salvage.cx.now, Totals { cursor, ..Totals::new(name.clone(), 0) });
    let runs_of =
        |priority| salvage.old.rows::<Run>(run::prefix(&name, priority)).map(|(_, run)| run).peekable();
    let mut levels = Priority::ALL.map(runs_of);
    loop {
        let heads = levels.iter_mut().filter_map(|level| Some((level.peek()?.first.offset, level)));
        let Some(run) = heads.min_by_key(|(offset, _)| *offset).and_then(|(_, level)| level.next()) else {
            break;
        };
        enter_again(salvage, &mut queue, run)?;
        salvage.pace()?;
    }
    queue.totals.next_offset = queue.totals.next_offset.max(old.as_ref().map_or(0, |old| old.next_offset));
    salvage.cx.store.put(Totals::key(&name), &queue.totals);
    salvage.count(format!("in queue {name}"), queue.totals.messages, old.map(|old| old.messages));
    Ok(())
}

fn enter_again(salvage: &mut Salvage<'_>, queue: &mut Queue, run: Run) -> Result<()> {
    let Some(letters) = salvage.letters(run.body)? else { return Ok(()) };
    let tallies: Vec<_> = run.offsets().map(|offset| run.tally(offset)).collect();
    let Run { first, source, life, body, start, logged, progress, .. } = run;
    let Some(letters) = letters.get(start as usize..start as usize + progress.len()) else {
        return salvage.cx.bodies.release(&mut salvage.cx.store, body);
    };
    salvage.saw(life.born);
    let cx = &mut salvage.cx;
    queue.totals.next_offset = first.offset;
    queue.enter(cx, Entry { source, priority: first.priority, life, body, start, letters }, logged)?;
    for ((offset, progress), tally) in (first.offset..).zip(progress).zip(tallies) {
        let spot = Spot { offset, ..first };
        queue.runs.require(&cx.store, spot)?.carry_over(offset, (progress, tally));
        if progress.state == State::Done {
            queue.remove(cx, spot)?;
        }
    }
    queue.news.clear();
    queue.save(cx)
}
