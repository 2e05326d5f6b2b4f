//! Entry points through which the fuzz targets use a store file without an agent.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::file::File;
use super::{Reader, store_error};
use waypost_core::{StoreError, Tables, Trust};

/// Creates a store, with one commit for each batch of rows.
pub fn write(path: &Path, batches: &[&[(Bytes, Bytes)]]) -> Result<(), StoreError> {
    let mut file = File::create(path, &Arc::default()).map_err(store_error)?;
    for rows in batches {
        file.commit(rows.iter().map(|(key, value)| (&key[..], Some(&value[..])))).map_err(store_error)?;
    }
    Ok(())
}

/// Opens a store as an agent would, and reads every row.
pub fn read(path: &Path) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
    let snapshot = File::open(path, &Arc::default()).and_then(|file| file.snapshot()).map_err(store_error)?;
    Reader(Rc::new(RefCell::new(snapshot))).scan(&[0], &[u8::MAX], usize::MAX)
}

/// Replaces a store with what can be salvaged from it.
pub fn salvage(path: &Path, trust: Box<dyn Trust>) -> Result<(), StoreError> {
    super::salvage(path, &Arc::default(), trust, "it was asked for")
}
