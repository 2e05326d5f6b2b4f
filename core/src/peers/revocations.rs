//! Spreads revocations to every site, and acts on changes to the membership.
//!
//! Revocations are not link-state records, because a record's signer can withdraw or lose it. Instead every site stores
//! all revocations, sends each new one to its neighbours, and compares its set with a neighbour's when a link comes up.

use serde_json::json;
use tracing::warn;

use crate::links::{Links, Lost};
use crate::mesh::{KeyStatus, Mesh};
use crate::model::{Case, Effect, Event, Frame, LinkId, Result, RevocationSync, Violation};
use crate::send::Broker;
use crate::txn::Txn;

/// Handles one step of the comparison of revocations: a checksum is answered with a list of ids if it differs, and a
/// list with the revocations that it lacks.
pub(super) fn sync(
    tx: &mut Txn,
    mesh: &mut Mesh,
    links: &mut Links,
    link: LinkId,
    step: RevocationSync,
) -> Result<(), Violation> {
    let done = links.is_to_current(link).then_some(RevocationSync::Done);
    let mut answer = |step| tx.emit(links.frame(link, &Frame::Membership(step)));
    match step {
        RevocationSync::Sum(checksum) if checksum == mesh.membership.checksum() => links.compared(link),
        RevocationSync::Sum(_) => answer(RevocationSync::Held(mesh.membership.revocation_ids())),
        RevocationSync::Held(ids) => {
            mesh.membership.missing_from(ids).map(RevocationSync::Revocation).chain(done).for_each(answer)
        }
        RevocationSync::Done => links.compared(link),
        RevocationSync::Revocation(statement) if mesh.enrol(&mut tx.store, &statement) => {}
        RevocationSync::Revocation(_) => return Err(Violation::Forged),
    }
    Ok(())
}

/// Acts on the changes to the membership. Returns the connections that it has closed, or `None` if nothing has changed.
pub(crate) fn advance(
    tx: &mut Txn,
    mesh: &mut Mesh,
    links: &mut Links,
    broker: &mut Broker,
) -> Result<Option<Vec<Lost>>> {
    let changed = std::mem::take(&mut mesh.membership.changed);
    let unsent = std::mem::take(&mut mesh.membership.unsent);
    if changed.is_empty() && unsent.is_empty() {
        return Ok(None);
    }
    tx.request_commit();
    let closed = links.close_rejected(tx, mesh);
    for statement in unsent {
        links.broadcast(tx, &mesh.router, &Frame::Membership(RevocationSync::Revocation(statement)));
    }
    for (name, status) in changed {
        let has_valid_key = mesh.membership.holder(&name).is_some();
        if has_valid_key {
            // The records that this key signed may have been rejected so far, so the neighbours must send them again.
            let neighbours: Vec<_> = mesh.router.neighbours().map(|(site, _)| site.clone()).collect();
            neighbours.iter().for_each(|site| mesh.router.compare_with(site));
        }
        if status == KeyStatus::Valid {
            continue;
        }
        let is_replaced = status == KeyStatus::Replaced;
        // A new site receives every revocation that there has ever been. Its operator is told only of keys that it
        // knew.
        if mesh.membership.has_seen(&name) {
            warn!(site = %name, "a key has been {}", if is_replaced { "replaced" } else { "revoked" });
            tx.announce(Event::Revoked, json!({ "name": name, "replaced": is_replaced }));
        }
        broker.inbox.give_up_on(tx, &name)?;
        if !is_replaced && !has_valid_key && name != tx.site {
            links.forget(tx, &mut mesh.router, &name);
            broker.outbox.fail_requests_to(&name);
            tx.raise(Effect::Unresolved(Case::Revoked(name)));
        }
    }
    Ok(Some(closed))
}
