//! In some runs, an operator at work: reloading, pausing, draining, revoking and salvaging, with contracts and `allow_from`.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use waypost_agent::core::{Aging, Contract, Level, Sites};
use waypost_mcl::access::Revocation;
use waypost_mcl::health::Whom;
use waypost_mcl::{ContractName, Priority, Qos};

use super::Storm;
use super::draw::{self, Mesh, millis, pick};
use crate::world::{Errand, Order};

/// The table of revocations, by its number in the store's format.
const REVOCATIONS: u8 = 61;

pub(super) fn is_in(seed: u64) -> bool {
    seed % 5 == 3
}

fn contract() -> ContractName {
    "gold".parse().expect("it is a name")
}

#[derive(Default)]
pub(super) struct Upkeep {
    /// The indexes of a site, and of the neighbour to which it has paused its links.
    paused: BTreeSet<[usize; 2]>,
    revoked: usize,
}

impl Upkeep {
    /// Has one queue take messages only from its own site and the first. What a subscription must get is not modelled for a queue that refuses some sites.
    pub(super) fn draw(rng: &mut ChaCha8Rng, mesh: &mut Mesh, has_topics: bool) -> Self {
        for site in &mut mesh.sites {
            let (expected, level) = (millis(rng, &[5, 2000]), Level::Negotiated(None));
            let terms = Contract { expected, maximum: 2 * expected, priority: Priority::High, level };
            site.settings.contracts.insert(contract(), terms);
        }
        let ([_, queue], site) = (draw::queues(), rng.random_range(0..mesh.sites.len()));
        let allowed = Sites(Some([0, site].map(|site| mesh.name(site).to_string()).into()));
        let settings = mesh.sites[site].settings.queues.get_mut(&queue).expect("every site has it");
        if !has_topics && !settings.drops_oldest {
            settings.allow_from = allowed;
        }
        Self::default()
    }
}

impl Storm<'_> {
    pub(super) fn put_under_contract(&mut self, order: &mut Order) {
        if self.upkeep.is_some() && order.options.qos.is_none() && self.rng.random_bool(0.3) {
            order.options.qos = Some(Qos::Contract(contract()));
        }
    }

    pub(super) fn act_for_upkeep(&mut self) {
        let Some(upkeep) = &mut self.upkeep else { return };
        let mut ends = pick(&mut self.rng, &self.mesh.links);
        ends.rotate_left(self.rng.random_range(0..2));
        let (node, settings) = (self.nodes[ends[0]], &self.mesh.sites[ends[0]].settings);
        let is_on = self.rng.random_bool(0.4);
        let fault = match self.rng.random_range(0..40) {
            0 => {
                let aging = Aging { step: millis(&mut self.rng, &[10, 60_000]), ..settings.aging };
                self.world.reload(node, |settings| settings.aging = aging);
                "reload"
            }
            1 | 2 => {
                upkeep.paused.insert(ends);
                self.world.errand(node, Errand::PauseLink(self.mesh.name(ends[1]), is_on));
                "link paused or resumed"
            }
            // A site that is being drained withdraws its subscriptions, which the ledger does not follow.
            3 | 4 if self.many.is_none() => {
                self.world.errand(node, Errand::Drain(is_on));
                "drain begun or cancelled"
            }
            5..8 => {
                self.world.fill_disk(node, is_on);
                "disk filled or freed"
            }
            8 => {
                upkeep.revoked += 1;
                let name = format!("thief-{}", upkeep.revoked).parse().expect("it is a name");
                let revocation = Revocation { name, below: 1, replaced: false, spared: Vec::new() };
                self.world.errand(node, Errand::Revoke(revocation));
                "revocation"
            }
            9 => return self.world.errand(node, Errand::AskHealth(Whom::Due)),
            // What had arrived and not entered is dropped, for its origin to send again.
            10 | 11 if self.mesh.sites.iter().all(|site| site.settings.limits.resent_parcels > 0) => {
                let lost = if self.loses_disks && is_on { 0.05 } else { 0.0 };
                self.world.salvage(node, lost);
                if lost > 0.0 { "salvage that loses rows" } else { "salvage" }
            }
            _ => return,
        };
        self.count(fault);
    }

    /// Undoes all that could keep a message from arriving.
    pub(super) fn end_upkeep(&mut self) {
        let Some(upkeep) = &self.upkeep else { return };
        for &[site, other] in &upkeep.paused {
            self.world.errand(self.nodes[site], Errand::PauseLink(self.mesh.name(other), false));
        }
        for &node in &self.nodes {
            self.world.fill_disk(node, false);
            self.world.errand(node, Errand::Drain(false));
        }
        self.world.run_for(Duration::from_secs(10));
    }

    /// In a mesh at rest, all hold the same revocations.
    pub(super) fn judge_upkeep(&mut self) -> Vec<String> {
        let Some(Upkeep { revoked, .. }) = &self.upkeep else { return Vec::new() };
        let count = |&node| self.world.rows(node).iter().filter(|(key, _)| key[0] == REVOCATIONS).count();
        let held = BTreeSet::from_iter(self.nodes.iter().map(count));
        let revoked = revoked + usize::from(self.member.is_some());
        let is_amiss = held.len() > 1 || (!self.loses_disks && !held.contains(&revoked));
        Vec::from_iter(is_amiss.then(|| format!("of {revoked} revocations, sites hold {held:?}")))
    }
}
