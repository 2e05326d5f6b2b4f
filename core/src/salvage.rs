//! Builds a valid store from what is left of a damaged one. The driver calls this while no core is running.
//!
//! Rows point to each other, and totals count them, so the surviving rows cannot simply be copied. Each part of the
//! core adds its own rows again, with the code that first stored them, so every total, index, timer and owner count is
//! worked out anew. A table that is not in [`REBUILT`] is copied as it is, and so must not depend on any other.

use waypost_config::settings::Settings;
use waypost_mcl::trust::Trust;
use waypost_routing::Epoch;

use crate::mailboxes::{dead_letters, queues, replies};
use crate::mesh::{Mesh, rollback};
use crate::model::{Result, Tables, WriteBatch};
use crate::state::{retained, sent};
use crate::store::{Store, Table, format};
use crate::txn::{Findings, Salvage, Txn};
use crate::{forward, inbox, outbox};

/// The tables that are rebuilt or left empty, rather than copied. Each line has the tables of one part of the core.
const REBUILT: &[&[Table]] = {
    use crate::store::Table::*;
    &[
        &[Meta, Timers, Totals],
        &[Bodies, Owners, Blobs, Parts, Garbage],
        &[Sent, Retained, TopicVersions, Sharers, Uploads],
        &[Queues, Runs, Holds, Chains, Released, Streams, Logs],
        &[Replies, DeadLetters, Reclaimable],
        &[ForwardQueues, Custody, Siblings],
        &[Lanes, KeptParcels, Feeds],
        &[Inboxes, OpenInboxes, Arrived],
    ]
};

/// Copies what can be read of `old` to `new`, which must be empty. `commit` must write each batch to `new`, so that
/// reads see the batch as soon as `commit` returns.
pub fn salvage(
    old: Box<dyn Tables>,
    new: Box<dyn Tables>,
    trust: Box<dyn Trust>,
    seed: u64,
    commit: &mut dyn FnMut(WriteBatch) -> Result<()>,
) -> Result<Findings> {
    let old = format::migrated(old, trust.cipher())?;
    if let Some(meta) = old.bytes(&Table::Meta.key()) {
        let [key, value] = Store::row(Table::Meta.key(), meta.into());
        commit(WriteBatch::new([(key, Some(value))].into()))?;
    }
    let site = trust.member().name.clone();
    let new = Store::new(new, trust.cipher());
    let tx = Txn::recover(site, Epoch::from_bits(seed), Settings::with_max_bytes(u64::MAX), new)?;
    let mesh = &mut Mesh::recover(&tx, trust)?;
    let mut salvage = Salvage { old, tx, findings: Findings::default(), commit };
    for (key, value) in salvage.old.rows_outside(REBUILT.concat()) {
        salvage.tx.store.put_bytes(key, value);
        salvage.pace()?;
    }
    mesh.salvage(&mut salvage)?;
    inbox::salvage(&mut salvage)?;
    queues::salvage(&mut salvage)?;
    let gaps = outbox::salvage(&mut salvage, &mesh.router)?;
    let doubtful = sent::salvage(&mut salvage, &gaps)?;
    replies::salvage(&mut salvage, &doubtful)?;
    dead_letters::salvage(&mut salvage)?;
    retained::salvage(&mut salvage)?;
    // Custody records come last, since they do not say whether their body refers to a large body.
    forward::salvage(&mut salvage, &mut mesh.router)?;
    rollback::mark(&mut salvage.tx.store);
    salvage.commit()?;
    Ok(salvage.findings)
}
