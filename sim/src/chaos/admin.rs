//! Administration during one chaos seed in five: reloads, paused links, drains, revocations, full disks and salvages.
//!
//! These runs also send some messages under a contract, and may restrict one queue with `allow_from`.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use waypost_core::{Aging, Contract, Level, Sites};
use waypost_mcl::access::Revocation;
use waypost_mcl::health::FleetTargets;
use waypost_mcl::{ContractName, Priority, Qos};

use super::ChaosRun;
use super::draw::{self, Mesh, millis, pick};
use crate::world::{Command, SendSpec};

/// The number of the revocations table in the store's format.
const REVOCATIONS: u8 = 61;

pub(super) fn is_enabled(seed: u64) -> bool {
    seed % 5 == 3
}

fn contract() -> ContractName {
    "gold".parse().expect("the name is valid")
}

#[derive(Default)]
pub(super) struct Admin {
    /// The links that may be paused, each as the index of the site that paused it and the index of the neighbour.
    paused: BTreeSet<[usize; 2]>,
    revoked: usize,
}

impl Admin {
    /// Gives every site a contract, and restricts one queue to messages from its own site and the first site. The
    /// restriction is left out in runs with topics, because the ledger does not model it for subscriptions.
    pub(super) fn draw(rng: &mut ChaCha8Rng, mesh: &mut Mesh, has_topics: bool) -> Self {
        for site in &mut mesh.sites {
            let (expected, level) = (millis(rng, &[5, 2000]), Level::Negotiated(None));
            let terms = Contract { expected, maximum: 2 * expected, priority: Priority::High, level };
            site.settings.contracts.insert(contract(), terms);
        }
        let ([_, queue], site) = (draw::queues(), rng.random_range(0..mesh.sites.len()));
        let allowed = Sites(Some([0, site].map(|site| mesh.name(site).to_string()).into()));
        let settings =
            mesh.sites[site].settings.queues.get_mut(&queue).expect("every site declares this queue");
        if !has_topics && !settings.drops_oldest {
            settings.allow_from = allowed;
        }
        Self::default()
    }
}

impl ChaosRun<'_> {
    pub(super) fn put_under_contract(&mut self, send_spec: &mut SendSpec) {
        if self.admin.is_some() && send_spec.options.qos.is_none() && self.rng.random_bool(0.3) {
            send_spec.options.qos = Some(Qos::Contract(contract()));
        }
    }

    pub(super) fn act_for_admin(&mut self) {
        let Some(admin) = &mut self.admin else { return };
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
                admin.paused.insert(ends);
                self.world.command(node, Command::PauseLink(self.mesh.name(ends[1]), is_on));
                "link paused or resumed"
            }
            // A draining site withdraws its subscriptions, which the ledger does not model.
            3 | 4 if self.fanout.is_none() => {
                self.world.command(node, Command::Drain(is_on));
                "drain begun or cancelled"
            }
            5..8 => {
                self.world.fill_disk(node, is_on);
                "disk filled or freed"
            }
            8 => {
                admin.revoked += 1;
                let name = format!("thief-{}", admin.revoked).parse().expect("the name is valid");
                let revocation = Revocation { name, below: 1, replaced: false, spared: Vec::new() };
                self.world.command(node, Command::Revoke(revocation));
                "revocation"
            }
            9 => return self.world.command(node, Command::AskHealth(FleetTargets::Due)),
            // A salvage drops the parcels that have arrived but not entered a queue, so every origin must be able to
            // resend.
            10 | 11 if self.mesh.sites.iter().all(|site| site.settings.limits.resent_parcels > 0) => {
                let lost = if self.loses_disks && is_on { 0.05 } else { 0.0 };
                self.world.salvage(node, lost);
                if lost > 0.0 { "salvage that loses rows" } else { "salvage" }
            }
            _ => return,
        };
        self.count(fault);
    }

    /// Undoes everything that could keep a message from arriving: paused links, full disks and drains.
    pub(super) fn end_admin(&mut self) {
        let Some(admin) = &self.admin else { return };
        for &[site, other] in &admin.paused {
            self.world.command(self.nodes[site], Command::PauseLink(self.mesh.name(other), false));
        }
        for &node in &self.nodes {
            self.world.fill_disk(node, false);
            self.world.command(node, Command::Drain(false));
        }
        self.world.run_for(Duration::from_secs(10));
    }

    /// Checks that all sites in a settled mesh store the same number of revocations, and that none is missing unless
    /// disks were lost.
    pub(super) fn check_revocations(&mut self) -> Vec<String> {
        let Some(Admin { revoked, .. }) = &self.admin else { return Vec::new() };
        let count = |&node| self.world.rows(node).iter().filter(|(key, _)| key[0] == REVOCATIONS).count();
        let counts = BTreeSet::from_iter(self.nodes.iter().map(count));
        let revoked = revoked + usize::from(self.revoked_site.is_some());
        let is_wrong = counts.len() > 1 || (!self.loses_disks && !counts.contains(&revoked));
        Vec::from_iter(is_wrong.then(|| {
            format!("there were {revoked} revocations, but sites store these numbers of them: {counts:?}")
        }))
    }
}
