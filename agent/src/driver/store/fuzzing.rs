//! Entry points through which the fuzz targets use a store without an agent.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::overlay::PAST_ALL_KEYS;
use super::writer::Writer;
use waypost_core::{StoreError, Tables, Trust, WriteBatch};

/// Creates a store, with one commit for each batch of rows. All but the first are left in the journal.
pub fn write(path: &Path, batches: &[&[(Bytes, Bytes)]]) -> Result<(), StoreError> {
    let mut writer = Writer::open(path, &Arc::default())?;
    for rows in batches {
        let rows = rows.iter().map(|(key, value)| (key.clone(), Some(value.clone())));
        writer.commit(&WriteBatch::new(rows.collect()))?;
    }
    Ok(())
}

/// Opens a store as an agent would, and reads every row.
pub fn read(path: &Path) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
    Writer::open(path, &Arc::default())?.view().scan(&[0], PAST_ALL_KEYS, usize::MAX)
}

/// Replaces a store with what can be salvaged from it.
pub fn salvage(path: &Path, trust: Box<dyn Trust>) -> Result<(), StoreError> {
    super::salvage(path, &Arc::default(), trust, "it was asked for")
}
