//! Copies the readable custody records from a damaged store into a new one.
//!
//! A record that is lost costs only time, because its origin's next probe finds the parcel missing and it is sent
//! again.

use waypost_mcl::wire;
use waypost_routing::{Constraints, Router};

use super::Forwarder;
use super::queue::{CarriedBody, Custody, ForwardQueueRow};
use crate::model::{HopHeader, LaneId, Life, ParcelHeader, Result, Signed};
use crate::store::Table;
use crate::txn::{Salvage, salvage_body};

/// Copies each custody record whose header and body are intact, and counts the relayed messages that are saved.
pub(crate) fn salvage(salvage: &mut Salvage<'_>, router: &mut Router) -> Result<()> {
    let mut forwarder = Forwarder::default();
    for (_, custody) in salvage.old.rows::<Custody>(Table::Custody.key()) {
        let Custody { header: signed, hop_header, since, life, carried, .. } = custody;
        let Ok(header) = wire::decode_known::<ParcelHeader>(&signed.data) else { continue };
        if carried.map_or(Ok(true), |carried| salvage_body(salvage, carried.body, false))? {
            salvage.advance_clock(since);
            let hop_header = HopHeader { age: salvage.tx.now.since(life.born), ..hop_header };
            forwarder.add(&mut salvage.tx, router, &header, signed, hop_header, |_| Ok(carried))?;
            salvage.pace()?;
        }
    }
    let site = &salvage.tx.site;
    let saved = forwarder.backlogs(site).map(|backlog| backlog.messages).sum();
    let before: u64 = old_queues(salvage).filter(|row| row.key.from != *site).map(|row| row.messages).sum();
    // A total below the number saved means that rows of totals were lost too, so the loss is unknown.
    salvage.count("carried for other sites".into(), saved, (before >= saved).then_some(before));
    Ok(())
}

/// The header, life and body of each parcel that was waiting to leave the damaged store's outbox.
pub(crate) fn salvaged_drafts(
    salvage: &Salvage<'_>,
) -> impl Iterator<Item = (Signed, Life, CarriedBody)> + use<> {
    salvage.old.rows::<Custody>(Table::Custody.key()).filter_map(|(_, custody)| {
        let carried = custody.carried.filter(|carried| carried.cost == 0 && carried.messages > 0)?;
        Some((custody.header, custody.life, carried))
    })
}

fn old_queues(salvage: &Salvage<'_>) -> impl Iterator<Item = ForwardQueueRow> + use<> {
    salvage.old.rows(Table::ForwardQueues.key()).map(|(_, row)| row)
}

/// The route policy of one of this site's lanes, if the damaged store has a forward queue for it.
pub(crate) fn salvaged_policy(salvage: &Salvage<'_>, lane: LaneId) -> Option<Constraints> {
    let row = old_queues(salvage).find(|row| row.key.lane == lane && row.key.from == salvage.tx.site)?;
    Some(row.key.constraints)
}
