//! Telling the mesh that this site's store may have lost what it had confirmed.
//!
//! An origin lets go of a message when its receipt comes, and has no reason to ask about it again. So a site whose store
//! may have gone back in time posts a notice that names the epoch in which it found out. Every origin that hears of a
//! new one tells it how far each settled lane had got (`outbox/settled.rs`), and both ends then see what is missing. A
//! false alarm costs only those probes.

use bytes::Bytes;
use waypost_mcl::wire;
use waypost_routing::Epoch;

use super::context::Context;
use super::directory::Offer;
use super::store::{Key, Result, Store, Table};

/// Its row holds the epoch of the last rollback, or nothing while a new one has still to be announced.
fn key() -> Key {
    Table::Site.key().name("rolled-back")
}

/// The key and value of the row that a restore adds to a store, so that the agent knows of it when it starts.
pub fn restored_row() -> [Bytes; 2] {
    Store::row(key(), Vec::new())
}

/// Has the agent announce a rollback when it next starts on this store.
pub(crate) fn mark(store: &mut Store) {
    store.put_bytes(key(), Vec::new());
}

/// Posts the site's last rollback again, or a new one if the store is marked.
pub(crate) fn recover(cx: &mut Context) -> Result<()> {
    match cx.store.get_bytes(&key())?.map(|row| wire::decode(&row)) {
        Some(Ok(last)) => cx.set_offer(Offer::Rollback(last), true),
        Some(Err(_)) => announce(cx),
        // A machine that replaces another starts without what that one had confirmed.
        None if cx.trust.member().lineage.holder.generation > 0 => announce(cx),
        None => {}
    }
    Ok(())
}

/// The site has seen a sign that its store is behind what it once held.
pub(crate) fn announce(cx: &mut Context) {
    if last(cx) != Some(cx.epoch) {
        last(cx).into_iter().for_each(|earlier| cx.set_offer(Offer::Rollback(earlier), false));
        cx.set_offer(Offer::Rollback(cx.epoch), true);
        cx.store.put(key(), &cx.epoch);
    }
}

/// The last rollback of this site, if it has had one.
pub(crate) fn last(cx: &Context) -> Option<Epoch> {
    cx.directory.rollback(&cx.site)
}
