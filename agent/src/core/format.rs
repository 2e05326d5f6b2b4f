//! The version of the store's format, and the way up from each earlier one.

use serde::{Deserialize, Serialize};
use waypost_mcl::wire;
use waypost_routing::Time;

use super::bodies::BodyId;
use super::calendar::{Anchor, BootTime};
use super::store::{Result, Store, StoreError, Table, Tables, damaged};

/// Rewrites rows as the next format has them. It shares the agent's first commit, so it happens whole or not at all.
/// It must not touch every message: a row that a backlog repeats should take a new table, or a new variant, instead.
type Migration = fn(&mut Store) -> Result<()>;

/// From format 1 on. None is ever changed or removed. A salvage runs them too, on what it can read. If it cannot read
/// which format the store has, it runs them all, so each must leave alone the rows that it has already rewritten.
const MIGRATIONS: &[Migration] = &[to_format_2];

/// Format 1 trusted a date if a neighbour's agreed with it, so its anchor cannot be relied on. Every other change of
/// format 2 is a new table, or a field at the end of a row.
fn to_format_2(store: &mut Store) -> Result<()> {
    if let Ok(Some((_, meta))) = read::<(u32, Meta)>(store) {
        store.put(Table::Meta.key(), &(2_u32, Meta { anchor: None, ..meta }));
    }
    Ok(())
}

const FORMAT: u32 = 1 + MIGRATIONS.len() as u32;

/// What every commit writes, behind the number of the format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    /// The site's clock runs only while its agent does, and owes nothing to the date.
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

/// Brings a store up to this format.
pub(crate) fn open(store: &mut Store) -> Result<Meta> {
    migrate(store, MIGRATIONS)?;
    Ok(read::<(u32, Meta)>(store)?.map(|(_, meta)| meta).unwrap_or_default())
}

/// The rows of a damaged store, as this format has them. Nothing is written to that store.
pub(crate) fn migrated(tables: Box<dyn Tables>) -> Result<Box<dyn Tables>> {
    migrated_by(tables, MIGRATIONS)
}

fn migrated_by(tables: Box<dyn Tables>, migrations: &[Migration]) -> Result<Box<dyn Tables>> {
    let mut store = Store::new(tables);
    let due = match read::<u32>(&store) {
        Ok(Some(_)) => due(&store, migrations)?,
        Ok(None) | Err(_) => migrations,
    };
    due.iter().try_for_each(|migration| migration(&mut store))?;
    Ok(store.into_tables())
}

fn migrate(store: &mut Store, migrations: &[Migration]) -> Result<()> {
    due(store, migrations)?.iter().try_for_each(|migration| migration(store))
}

fn due<'a>(store: &Store, migrations: &'a [Migration]) -> Result<&'a [Migration]> {
    let Some(format) = read::<u32>(store)? else { return Ok(&[]) };
    migrations.get((format as usize).wrapping_sub(1)..).ok_or(StoreError::Newer(format))
}

fn read<T: serde::de::DeserializeOwned>(store: &Store) -> Result<Option<T>> {
    let key = Table::Meta.key();
    let decode = |row: bytes::Bytes| wire::decode_known(&row).map_err(|_| damaged(&key, "does not decode"));
    store.get_bytes(&key)?.map(decode).transpose()
}

/// Fails if a later agent has written the store. Whatever else is wrong with it shows when it is opened.
pub fn check_format(tables: Box<dyn Tables>) -> Result<()> {
    match due(&Store::new(tables), MIGRATIONS) {
        Err(newer @ StoreError::Newer(_)) => Err(newer),
        _ => Ok(()),
    }
}

/// The site's clock at a store's last commit, if that can be read.
pub fn stored_clock(tables: Box<dyn Tables>) -> Option<Time> {
    read::<(u32, Time)>(&Store::new(tables)).ok()?.map(|(_, clock)| clock)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::core::store::Remains;
    use crate::memory::MemoryDisk;

    fn note(store: &mut Store, step: u8) -> Result<()> {
        let mut steps: Vec<u8> = store.get(&Table::Site.key())?.unwrap_or_default();
        steps.push(step);
        store.put(Table::Site.key(), &steps);
        Ok(())
    }

    fn steps_from(format: Option<u32>) -> Result<Vec<u8>> {
        let mut store = Store::new(Box::new(MemoryDisk::new()));
        format.inspect(|format| store.put(Table::Meta.key(), &(format, "anything")));
        migrate(&mut store, &[|store| note(store, 2), |store| note(store, 3)])?;
        Ok(store.get(&Table::Site.key())?.unwrap_or_default())
    }

    #[test]
    fn a_store_takes_each_step_that_it_lacks_and_a_newer_one_is_refused() {
        let steps = [Some(1), Some(2), Some(3), None].map(|format| steps_from(format).unwrap());
        assert_eq!(steps, [vec![2, 3], vec![3], vec![], vec![]]);
        assert!(matches!(steps_from(Some(4)), Err(StoreError::Newer(4))));
    }

    #[test]
    fn a_salvage_reads_rows_as_the_migrations_leave_them() {
        for (format, expected) in [(Some(2_u32), vec![3]), (None, vec![2, 3])] {
            let disk = MemoryDisk::new();
            format.inspect(|format| {
                disk.apply(&Store::batch_of(Table::Meta.key(), wire::encode(format).into()))
            });
            let tables =
                migrated_by(Box::new(disk.clone()), &[|store| note(store, 2), |store| note(store, 3)]);
            let rows: Vec<_> = Remains::new(tables.unwrap()).rows::<Vec<u8>>(Table::Site.key()).collect();
            assert_eq!(rows, [(Table::Site.key(), expected)]);
            assert_eq!(disk.rows().len(), usize::from(format.is_some()));
        }
    }

    #[test]
    fn the_date_that_format_1_trusted_is_forgotten() {
        let mut store = Store::new(Box::new(MemoryDisk::new()));
        let (clock, date) = (Time::ZERO + Duration::from_secs(9), Duration::from_secs(1 << 31));
        store.put(Table::Meta.key(), &(1_u32, clock, Some((clock, date)), 7_u64));
        let meta = open(&mut store).unwrap();
        assert!(meta.anchor.is_none() && meta.boot.is_none());
        assert_eq!((meta.clock, meta.next_body.handle()), (clock, 7));
    }
}
