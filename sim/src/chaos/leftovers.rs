//! The last check of a run: when all that is kept on purpose is deleted, every site has its room back.

use super::Storm;
use crate::world::Errand;

/// The tables that hold rows only while messages are on their way, by their numbers in the store's format.
const PASSING: [(u8, &str); 12] = [
    (3, "kept parcels"),
    (8, "arrived parcels"),
    (REPLAYS, "replays"),
    (27, "siblings"),
    (28, "sharers"),
    (29, "editions"),
    (30, "large bodies"),
    (31, "parts"),
    (32, "garbage"),
    (33, "uploads"),
    (34, "feeds"),
    (253, "owners"),
];

/// Those of them that a large retained value uses too.
const OF_LARGE_VALUES: [u8; 3] = [30, 31, 253];

const TICKETS: u8 = 5;
const REPLAYS: u8 = 25;
const BODIES: u8 = 254;

/// What a body is charged beside its bytes, and the checksum that it is stored with.
const ROW_BYTES: u64 = 512;
const CHECKSUM: u64 = 4;

impl Storm<'_> {
    /// Whether retained values wait for room to be sent to a new subscription. No status shows that.
    pub(super) fn is_replaying(&self) -> bool {
        self.many.is_some()
            && self.nodes.iter().any(|&node| self.world.rows(node).iter().any(|(key, _)| key[0] == REPLAYS))
    }

    pub(super) fn leftovers(&mut self) -> Vec<String> {
        [Errand::PurgeDead, Errand::ForgetReplies, Errand::ListRetained]
            .iter()
            .for_each(|it| self.everywhere(it));
        let mut found = Vec::new();
        for (&node, site) in self.nodes.iter().zip(&self.mesh.sites) {
            let Some(status) = self.world.core(node).map(|core| core.status()) else { continue };
            // A relay keeps a stranded copy whose origin no longer knows it, since that may be the only one.
            let has_ticket = self.world.rows(node).iter().any(|(key, _)| key[0] == TICKETS);
            // The part of a large body counts as no message.
            let has_copy = status.in_transit > 0 || (self.freight.has_large_bodies && has_ticket);
            if has_copy && (self.loses_disks || self.member.is_some()) {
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
            let passing =
                PASSING.iter().filter(|(table, _)| !(has_large_value && OF_LARGE_VALUES.contains(table)));
            for (_, table) in passing.filter(|(table, _)| rows.iter().any(|(key, _)| key[0] == *table)) {
                found.push(format!("{name} still has rows of {table}"));
            }
            let bodies = rows.iter().filter(|(key, _)| key[0] == BODIES);
            let costs: Vec<_> = bodies.map(|(_, body)| body.len() as u64 - CHECKSUM + ROW_BYTES).collect();
            let (values, cost) = (ledger.retained_at(name).len(), costs.iter().sum::<u64>());
            // The parts of a large value are bodies too.
            let is_explained = has_large_value || (costs.len() == values && status.stored_bytes == cost);
            if !is_explained || recovered != Some(status.stored_bytes) {
                found.push(format!(
                    "{name} retains {values} values, has bodies that cost {costs:?}, and counts {} bytes, or {recovered:?} after a restart",
                    status.stored_bytes
                ));
            }
        }
        found
    }
}
