//! Finds the dead letters or replies that an operator has selected, a page at a time.
//!
//! A page is filtered after it is read, so it may be empty even though more pages follow.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Rest, Selection};
use waypost_mcl::{Address, MessageId, Refusal};

use crate::mailboxes::replies::Row;
use crate::mailboxes::{DeadRow, Replies};
use crate::model::{Refusable, Result};
use crate::store::{Store, Table};

/// One page of the selected rows of a table that is keyed by message id, and where the next page starts.
/// `unknown` is the refusal for an id that was named and has no row.
fn select<T: DeserializeOwned>(
    store: &Store,
    table: Table,
    selection: &Selection,
    id_of: fn(&T) -> &MessageId,
    unknown: fn(MessageId) -> Refusal,
) -> Refusable<(Vec<T>, Rest)> {
    let rows_of = |id: &MessageId| store.all_under::<T>(&table.key().message(id));
    let after = selection.after.as_ref();
    if selection.ids.is_empty() {
        let from = after.map_or(table.key(), |after| table.key().message(after).past_prefix());
        let mut rows = Vec::from_iter(store.page(&table.key(), from, BATCH)?.into_iter().map(|(_, row)| row));
        let Some(last) = rows.get(BATCH - 1).map(id_of).cloned() else { return Ok((rows, Rest::Done)) };
        // A message for several queues may have many rows, and a page ends only after the last of them.
        rows.retain(|row| *id_of(row) != last);
        rows.extend(rows_of(&last)?);
        return Ok((rows, Rest::More(Some(last))));
    }
    let mut rows = Vec::new();
    for id in BTreeSet::from_iter(selection.ids.iter().filter(|&id| Some(id) > after)) {
        let found = rows_of(id)?;
        if found.is_empty() {
            return Err(unknown(id.clone()).into());
        }
        rows.extend(found);
    }
    Ok((rows, Rest::Done))
}

/// One page of the selected dead letters. Selecting a stream selects its consumer groups too.
pub(super) fn dead_letters(store: &Store, selection: &Selection) -> Refusable<(Vec<DeadRow>, Rest)> {
    let (mut rows, rest) =
        select::<DeadRow>(store, Table::DeadLetters, selection, |it| &it.id, Refusal::UnknownDeadLetter)?;
    if let Some(queue) = &selection.queue {
        rows.retain(|dead| queue == dead.retry.to.queue() || *queue == dead.retry.to.queue().without_group());
    }
    Ok((rows, rest))
}

/// Those of the named dead letters that exist, each once.
pub(super) fn dead_copies(store: &Store, copies: Vec<(MessageId, Address)>) -> Result<Vec<DeadRow>> {
    let mut seen = BTreeSet::new();
    let distinct = copies.iter().filter(|copy| seen.insert(*copy));
    distinct.filter_map(|(id, to)| DeadRow::load(store, id, to).transpose()).collect()
}

/// One page of the selected replies. A reply is in no queue, so a selection by queue matches none.
pub(super) fn replies(store: &Store, selection: &Selection) -> Refusable<(Vec<Row>, Rest)> {
    let (mut rows, rest) =
        select::<Row>(store, Table::Replies, selection, |it| &it.request, Refusal::UnknownRequest)?;
    // Orders are selected only by their ids, so that forgetting all replies does not lose track of them.
    let is_selected = |row: &Row| !selection.ids.is_empty() || !row.request.is_of_order();
    rows.retain(|row| selection.queue.is_none() && Replies::report(row).is_some() && is_selected(row));
    Ok((rows, rest))
}
