//! Reads a damaged store for a salvage. Any row that cannot be read, verified or decoded is skipped.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::rc::Rc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use waypost_mcl::wire;

use super::key::{Key, Table};
use super::{Store, row};
use crate::model::{Result, StoreError};

/// A read-only view of a damaged store. The store's pending writes, which are those of its migrations, are visible.
#[derive(Clone)]
pub(crate) struct DamagedStore(Rc<Store>);

impl DamagedStore {
    /// Fails if the store was written with another key, since a salvage would then skip nearly every row. Every start
    /// writes the site's own link record, so that table has an encrypted row unless it is lost.
    pub(super) fn new(store: Store) -> Result<Self> {
        let (this, table) = (Self(store.into()), Table::Records.key());
        let mut from = table.clone();
        while let Some((key, row)) = this.first(&from, &table.past_prefix()) {
            if let Err(other_key @ StoreError::OtherKey) = this.0.open_row(&key, &row) {
                return Err(other_key);
            }
            from = key.next();
        }
        Ok(this)
    }
    pub(crate) fn bytes(&self, key: &Key) -> Option<Bytes> {
        self.0.get_bytes(key).ok()?
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        self.0.get(key).ok()?
    }

    /// Whether the row is certainly absent, rather than unreadable.
    pub(crate) fn lacks(&self, key: &Key) -> bool {
        matches!(self.0.get_bytes(key), Ok(None))
    }

    /// The first row with `from <= key < to`, not yet verified.
    fn first(&self, from: &Key, to: &Key) -> Option<(Key, Bytes)> {
        let (from, to) = (from < to).then_some((from.as_slice(), to.as_slice()))?;
        let writes = self.0.pending.range::<[u8], _>((Included(from), Excluded(to)));
        // Each pending deletion may hide one committed row.
        let deleted = writes.clone().filter(|(_, value)| value.is_none()).count();
        let committed = self.0.tables.scan(from, to, 1 + deleted).ok()?;
        let mut rows = BTreeMap::from_iter(committed.into_iter().map(|(key, value)| (key, Some(value))));
        rows.extend(
            writes.map(|(key, value)| (key.clone(), value.clone().map(|it| row::write(None, key, it)))),
        );
        rows.into_iter().find_map(|(key, value)| Some((Key::from_stored(&key), value?)))
    }

    /// The intact rows with `from <= key < to`.
    fn between(&self, mut from: Key, to: Key) -> impl Iterator<Item = (Key, Bytes)> + use<> {
        let (this, store) = (self.clone(), self.0.clone());
        let next = move || this.first(&from, &to).inspect(|(key, _)| from = key.clone().next());
        std::iter::from_fn(next)
            .filter_map(move |(key, row)| store.open_row(&key, &row).ok().map(|value| (key, value)))
    }

    /// The rows under a prefix, in order.
    pub(crate) fn rows<T: DeserializeOwned>(&self, prefix: Key) -> impl Iterator<Item = (Key, T)> + use<T> {
        let to = prefix.past_prefix();
        self.between(prefix, to).filter_map(|(key, value)| Some((key, wire::decode(&value).ok()?)))
    }

    /// The rows of every table that is not in `tables`.
    pub(crate) fn rows_outside(&self, tables: Vec<Table>) -> impl Iterator<Item = (Key, Bytes)> + use<> {
        let this = self.clone();
        let others = (0..u8::MAX).filter(move |&number| tables.iter().all(|&table| table as u8 != number));
        others.flat_map(move |table| this.between(Key::from_stored(&[table]), Key::from_stored(&[table + 1])))
    }

    /// The distinct names with which the keys of a table start.
    pub(crate) fn names(&self, table: Table) -> Vec<String> {
        let (mut names, mut from, to) = (Vec::new(), table.key(), table.key().past_prefix());
        while let Some((key, _)) = self.between(from, to.clone()).next() {
            let name = key.as_slice()[1..].split(|&byte| byte == 0).next().unwrap_or_default();
            // A zero byte ends the name, so this skips every other key with the same name.
            from = table.key().fixed(name).fixed(&[1]);
            names.extend(str::from_utf8(name).map(str::to_owned));
        }
        names
    }
}
