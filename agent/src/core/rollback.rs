//! Telling the mesh that this site's store may have lost what it had confirmed.

use bytes::Bytes;

use super::store::{Key, Store, Table};

fn key() -> Key {
    Table::Site.key().name("rolled-back")
}

/// The key and value of the row that a restore adds to a store, so that the agent knows of it when it starts.
pub fn restored_row() -> [Bytes; 2] {
    Store::row(key(), Vec::new())
}
