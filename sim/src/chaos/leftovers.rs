//! The last check of a run: when all that is kept on purpose is deleted, every site has its room back.

use super::Storm;
use crate::world::{Errand, World};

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
            let Some(core) = self.world.core(node) else { continue };
            let status = core.status();
            // A copy for a site that is on no map stays where it is, if the word to let go takes another way.
            // If it is a part, it counts as no message.
            let has_ticket = |world: &World| world.rows(node).iter().any(|(key, _)| key[0] == TICKETS);
            if core.backlog() > 0 || (self.freight.has_large_bodies && has_ticket(self.world)) {
                continue;
            }
            self.world.stop(node);
            self.world.start(node);
            let recovered = self.world.core(node).map(|core| core.status().stored_bytes);
            let (name, rows) = (&site.name, self.world.rows(node));
            for (_, table) in PASSING.iter().filter(|(table, _)| rows.iter().any(|(key, _)| key[0] == *table))
            {
                found.push(format!("{name} still has rows of {table}"));
            }
            let bodies = rows.iter().filter(|(key, _)| key[0] == BODIES);
            let costs: Vec<_> = bodies.map(|(_, body)| body.len() as u64 - CHECKSUM + ROW_BYTES).collect();
            let (values, cost) = (self.world.ledger().retained_at(name).len(), costs.iter().sum());
            if costs.len() != values || status.stored_bytes != cost || recovered != Some(cost) {
                found.push(format!(
                    "{name} retains {values} values, has bodies that cost {costs:?}, and counts {} bytes, or {recovered:?} after a restart",
                    status.stored_bytes
                ));
            }
        }
        found
    }
}
