//! Rollbacks: telling the mesh that this site's store may have lost messages that it had confirmed.
//!
//! An origin deletes a message when its receipt arrives, and has no reason to ask about it again. So a site whose store
//! may have gone back in time advertises the epoch in which it found that out. Every origin that sees a new rollback
//! probes its settled lanes to that site (`outbox/settled.rs`), and both ends then learn what is missing. A false alarm
//! costs only those probes.
//!
//! A new store begins with a rollback, because nothing in it shows whether it has replaced another.

use bytes::Bytes;
use waypost_mcl::wire;
use waypost_routing::Epoch;

use super::{Advertisement, Mesh};
use crate::model::Result;
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The key of the row that holds the epoch of the last rollback. An empty row marks a rollback that is yet to be
/// announced, and so does a missing one.
fn key() -> Key {
    Table::Site.key().name("rolled-back")
}

/// The key and value of the row that a restore adds to a store, so that the agent announces a rollback when it starts.
pub fn restored_row() -> [Bytes; 2] {
    Store::row(key(), Vec::new())
}

/// Has the agent announce a rollback when it next starts on this store.
pub(crate) fn mark(store: &mut Store) {
    store.put_bytes(key(), Vec::new());
}

/// Advertises the site's last rollback again, or a new one if the store is new or marked.
pub(super) fn recover(tx: &mut Txn, mesh: &mut Mesh) -> Result<()> {
    match tx.store.get_bytes(&key())?.map(|row| wire::decode(&row)) {
        Some(Ok(last)) => mesh.set_advertised(Advertisement::Rollback(last), true),
        Some(Err(_)) | None => announce(tx, mesh),
    }
    Ok(())
}

/// Announces that the store may be behind what it once held. This does nothing the second time in one epoch.
pub(crate) fn announce(tx: &mut Txn, mesh: &mut Mesh) {
    match last(mesh) {
        Some(epoch) if epoch == tx.epoch => return,
        Some(earlier) => mesh.set_advertised(Advertisement::Rollback(earlier), false),
        None => {}
    }
    mesh.set_advertised(Advertisement::Rollback(tx.epoch), true);
    tx.store.put(key(), &tx.epoch);
    // The store may also have lost the news that a site has been upgraded.
    mesh.membership.review_releases(&mut tx.store, tx.now, true);
}

/// The epoch of this site's last rollback, if it has had one.
pub(crate) fn last(mesh: &Mesh) -> Option<Epoch> {
    mesh.directory.rollback(mesh.site())
}
