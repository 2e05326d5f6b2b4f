//! The rows in which doors keep their own state, such as the sessions of their clients.
//!
//! A door writes them in a transaction, so its state changes in the same commit as the messages that it sends and settles.
//! The core does not read them. Each door bounds its own rows, which do not count against `max_bytes`.

use bytes::Bytes;

use crate::model::Result;
use crate::store::{Key, Store, Table};

/// The most rows in one answer.
const PAGE: usize = 16;

fn key(name: &str) -> Key {
    Table::DoorRows.key().fixed(name.as_bytes())
}

/// Writes rows, and deletes those that have no value.
pub(crate) fn write(store: &mut Store, rows: Vec<(String, Option<Bytes>)>) {
    for (name, value) in rows {
        match value {
            Some(value) => store.put(key(&name), &(&name, value)),
            None => store.delete(key(&name)),
        }
    }
}

/// The next rows whose names start with `prefix`. There are none after the last.
pub(crate) fn page(store: &Store, prefix: &str, after: Option<&str>) -> Result<Vec<(String, Bytes)>> {
    let from = after.map_or(key(prefix), |name| key(name).next());
    Ok(store.page(&key(prefix), from, PAGE)?.into_iter().map(|(_, row)| row).collect())
}
