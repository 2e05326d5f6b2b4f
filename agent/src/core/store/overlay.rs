//! A store's uncommitted writes, laid over its rows for a reader that wants plain [`Tables`].

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use bytes::Bytes;

use super::{Result, Store, Tables};

struct Overlay {
    rows: Box<dyn Tables>,
    writes: BTreeMap<Bytes, Option<Bytes>>,
}

impl Store {
    /// The rows as they would be after the next commit, which never comes.
    pub(crate) fn into_tables(self) -> Box<dyn Tables> {
        Box::new(Overlay { rows: self.tables, writes: self.pending })
    }
}

impl Tables for Overlay {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.writes.get(key).map_or_else(|| self.rows.get(key), |written| Ok(written.clone()))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>> {
        let writes = self.writes.range::<[u8], _>((Included(from), Excluded(to)));
        // Each deletion may hide one of the rows that are read.
        let deleted = writes.clone().filter(|(_, value)| value.is_none()).count();
        let read = self.rows.scan(from, to, limit + deleted)?;
        let mut rows: BTreeMap<_, _> = read.into_iter().map(|(key, value)| (key, Some(value))).collect();
        rows.extend(writes.map(|(key, value)| (key.clone(), value.clone())));
        Ok(rows.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect())
    }
}
