//! The version of the store's format, the row that records it, and the migrations from earlier versions.

use std::rc::Rc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use waypost_mcl::trust::Cipher;
use waypost_mcl::wire;
use waypost_routing::Time;

use super::bodies::plain_bodies_key;
use super::damaged::DamagedStore;
use super::key::{Key, Table};
use super::{Store, damaged, row};
use crate::model::{BodyId, Result, StoreError, Tables};
use crate::time::{Anchor, BootTime};

/// Rewrites rows from one format to the next. A migration shares the agent's first commit, so it is atomic. It must not
/// touch every message: to change a row that a backlog repeats, add a table or a variant instead.
type Migration = fn(&mut Store) -> Result<()>;

/// The migrations in order, starting from format 1. Never change or remove one.
///
/// A salvage runs them too, on the rows that it can read. If it cannot read the store's format it runs them all, so a
/// migration must not harm rows that it has already rewritten.
const MIGRATIONS: &[Migration] = &[to_format_2];

/// Format 1 trusted a date if a neighbour's date agreed, so its anchor is unreliable. Its rows are not encrypted, and are
/// read as they are. Every other change in format 2 is a new table, or a new field at the end of a row.
fn to_format_2(store: &mut Store) -> Result<()> {
    if let Ok(Some((_, meta))) = read::<(u32, Meta)>(store) {
        store.put(Table::Meta.key(), &(2_u32, Meta { anchor: None, ..meta }));
        store.put(plain_texts_key(), &());
        store.put(plain_bodies_key(), &(0..meta.next_body.0));
    }
    Ok(())
}

/// The key of the row which says that the store began in format 1.
fn plain_texts_key() -> Key {
    Table::Site.key().name("plain-texts")
}

const FORMAT: u32 = 1 + MIGRATIONS.len() as u32;

/// The row that every commit writes, after the number of the format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    /// The site's clock at the commit.
    pub(crate) clock: Time,
    pub(crate) anchor: Option<Anchor>,
    pub(crate) next_body: BodyId,
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) boot: Option<BootTime>,
}

impl Meta {
    pub(crate) fn save(&self, store: &mut Store) {
        store.put(Table::Meta.key(), &(FORMAT, self));
    }
}

/// Migrates a store to the present format, and reads its [`Meta`] row.
pub(crate) fn open(store: &mut Store) -> Result<Meta> {
    due(store, MIGRATIONS)?.iter().try_for_each(|migration| migration(store))?;
    let meta = read::<(u32, Meta)>(store)?.map(|(_, meta)| meta).unwrap_or_default();
    store.bodies.next = meta.next_body;
    store.has_plain_texts = store.get_bytes(&plain_texts_key())?.is_some();
    Ok(meta)
}

/// Opens a damaged store in the present format. The migrations' writes stay in memory, and are never committed.
pub(crate) fn migrated(tables: Box<dyn Tables>, cipher: Rc<dyn Cipher>) -> Result<DamagedStore> {
    migrated_by(Store::new(tables, cipher), MIGRATIONS)
}

fn migrated_by(mut store: Store, migrations: &[Migration]) -> Result<DamagedStore> {
    let has_format = matches!(read::<u32>(&store), Ok(Some(_)));
    let due = if has_format { due(&store, migrations)? } else { migrations };
    due.iter().try_for_each(|migration| migration(&mut store))?;
    DamagedStore::new(store)
}

/// The migrations that a store has not had yet. A new store needs none.
fn due<'a>(store: &Store, migrations: &'a [Migration]) -> Result<&'a [Migration]> {
    let Some(format) = read::<u32>(store)? else { return Ok(&[]) };
    migrations.get((format as usize).wrapping_sub(1)..).ok_or(StoreError::Newer(format))
}

/// Decodes the first fields of the meta row.
fn read<T: DeserializeOwned>(store: &Store) -> Result<Option<T>> {
    store.get_bytes(&Table::Meta.key())?.map(decode).transpose()
}

fn decode<T: DeserializeOwned>(row: Bytes) -> Result<T> {
    wire::decode_known(&row).map_err(|_| damaged(&Table::Meta.key(), "does not decode"))
}

/// Decodes the first fields of the meta row without the site's key, if that row can be read.
fn peek<T: DeserializeOwned>(tables: &dyn Tables) -> Option<T> {
    let key = Table::Meta.key();
    decode(row::read(None, key.as_slice(), &tables.get(key.as_slice()).ok()??).ok()??).ok()
}

/// Fails if a later release wrote the store. Any other fault is left to show when the store is opened.
pub fn check_format(tables: Box<dyn Tables>) -> Result<()> {
    peek(&*tables)
        .filter(|format| !(1..=FORMAT).contains(format))
        .map_or(Ok(()), |it| Err(StoreError::Newer(it)))
}

/// Returns the site's clock at a store's last commit, if that can be read.
pub fn stored_clock(tables: Box<dyn Tables>) -> Option<Time> {
    peek::<(u32, Time)>(&*tables).map(|(_, clock)| clock)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::memory::MemoryDisk;

    const STEPS: &[Migration] = &[|store| note(store, 2), |store| note(store, 3)];

    fn note(store: &mut Store, step: u8) -> Result<()> {
        let mut steps: Vec<u8> = store.get(&Table::Site.key())?.unwrap_or_default();
        steps.push(step);
        store.put(Table::Site.key(), &steps);
        Ok(())
    }

    fn steps_from(format: Option<u32>) -> Result<Vec<u8>> {
        let mut store = Store::in_memory(&MemoryDisk::new());
        format.inspect(|format| store.put(Table::Meta.key(), &(format, "anything")));
        due(&store, STEPS)?.iter().try_for_each(|migration| migration(&mut store))?;
        Ok(store.get(&Table::Site.key())?.unwrap_or_default())
    }

    #[test]
    fn store_gets_the_migrations_that_it_lacks_and_newer_store_is_refused() {
        let steps = [Some(1), Some(2), Some(3), None].map(|format| steps_from(format).unwrap());
        assert_eq!(steps, [vec![2, 3], vec![3], vec![], vec![]]);
        assert!(matches!(steps_from(Some(4)), Err(StoreError::Newer(4))));
    }

    #[test]
    fn salvage_reads_migrated_rows() {
        for (format, expected) in [(Some(2_u32), vec![3]), (None, vec![2, 3])] {
            let disk = MemoryDisk::new();
            let mut store = Store::in_memory(&disk);
            format.inspect(|format| store.put(Table::Meta.key(), format));
            disk.apply(&store.begin_commit());
            let old = migrated_by(Store::in_memory(&disk), STEPS);
            let rows: Vec<_> = old.unwrap().rows::<Vec<u8>>(Table::Site.key()).collect();
            assert_eq!(rows, [(Table::Site.key(), expected)]);
            assert_eq!(disk.rows().len(), usize::from(format.is_some()));
        }
    }

    #[test]
    fn anchor_of_format_1_is_dropped() {
        let mut store = Store::in_memory(&MemoryDisk::new());
        let (clock, date) = (Time::ZERO + Duration::from_secs(9), Duration::from_secs(1 << 31));
        store.put(Table::Meta.key(), &(1_u32, clock, Some((clock, date)), 7_u64));
        let meta = open(&mut store).unwrap();
        assert!(meta.anchor.is_none() && meta.boot.is_none());
        assert_eq!((meta.clock, meta.next_body.0), (clock, 7));
    }
}
