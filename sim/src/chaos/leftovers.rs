//! The last check of a chaos run, which looks for leaked rows and space.
//!
//! Once dead letters and replies are deleted, a site must store no message but its retained values, and must count the
//! same number of bytes after a restart. The check reads stored rows directly, so it depends on the table numbers in
//! the store's format.

use super::ChaosRun;
use crate::world::{Command, Node};

/// The number and name of each table that has rows only while messages are in transit.
const TRANSIENT: [(u8, &str); 12] = [
    (3, "kept parcels"),
    (8, "arrived parcels"),
    (REPLAYS, "replays"),
    (27, "sibling parcels"),
    (28, "shared bodies"),
    (29, "topic versions"),
    (30, "large bodies"),
    (31, "parts"),
    (32, "garbage"),
    (33, "uploads"),
    (34, "feeds"),
    (253, "owners"),
];

/// The tables in [`TRANSIENT`] that a large retained value also uses.
const OF_LARGE_VALUES: [u8; 3] = [30, 31, 253];

const CUSTODY: u8 = 5;
const REPLAYS: u8 = 25;
const BODIES: u8 = 254;

/// The overhead that each stored body is charged. `SEAL` is what the simulator's cipher and the checksum add to a row.
const ROW_BYTES: u64 = 512;
const SEAL: u64 = 8;

impl ChaosRun<'_> {
    fn has_rows(&self, node: Node, table: u8) -> bool {
        self.world.rows(node).iter().any(|(key, _)| key[0] == table)
    }

    /// Whether retained values are waiting for space to be sent to a new subscription. The status does not show this.
    pub(super) fn is_replaying(&self) -> bool {
        self.fanout.is_some() && self.nodes.iter().any(|&node| self.has_rows(node, REPLAYS))
    }

    /// Deletes dead letters and replies, restarts each site, and reports the rows and bytes that are left over.
    pub(super) fn check_leftovers(&mut self) -> Vec<String> {
        [Command::PurgeDead, Command::ForgetReplies, Command::ListRetained]
            .iter()
            .for_each(|it| self.everywhere(it));
        let mut found = Vec::new();
        for (&node, site) in self.nodes.iter().zip(&self.mesh.sites) {
            let Some(status) = self.world.core(node).map(|core| core.status()) else { continue };
            // A relay keeps a stranded copy that its origin has forgotten, because it may be the only copy.
            let has_custody = self.has_rows(node, CUSTODY);
            // `in_transit` counts messages, and so misses the parts of a large body.
            let has_copy = status.in_transit > 0 || (self.bulk.has_large_bodies && has_custody);
            if has_copy && (self.loses_disks || self.revoked_site.is_some()) {
                *self.faults.entry("stranded copy of an origin that lost its store").or_default() += 1;
                continue;
            }
            self.world.stop(node);
            self.world.start(node);
            let recovered = self.world.core(node).map(|core| core.status().stored_bytes);
            let (name, rows) = (&site.name, self.world.rows(node));
            let ledger = self.world.ledger();
            let has_large_value =
                ledger.retained_at(name).iter().any(|&value| ledger.entry(value).parts() > 0);
            let transient =
                TRANSIENT.iter().filter(|(table, _)| !(has_large_value && OF_LARGE_VALUES.contains(table)));
            for (_, table) in transient.filter(|(table, _)| rows.iter().any(|(key, _)| key[0] == *table)) {
                found.push(format!("{name} still has rows in its table of {table}"));
            }
            let bodies = rows.iter().filter(|(key, _)| key[0] == BODIES);
            let costs: Vec<_> = bodies.map(|(_, body)| body.len() as u64 - SEAL + ROW_BYTES).collect();
            let (values, cost) = (ledger.retained_at(name).len(), costs.iter().sum::<u64>());
            // Each part of a large value is stored as a body, so the count of bodies cannot be checked then.
            let is_explained = has_large_value || (costs.len() == values && status.stored_bytes == cost);
            if !is_explained || recovered != Some(status.stored_bytes) {
                found.push(format!(
                    "{name} retains {values} values, has bodies that cost {costs:?}, \
                     and counts {} bytes, or {recovered:?} after a restart",
                    status.stored_bytes
                ));
            }
        }
        found
    }
}
