//! For some chaos seeds, an extra site that is revoked during the run, while messages and requests travel to and from
//! it.
//!
//! The site may relay for others, but the mesh stays connected without it.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::access::Revocation;
use waypost_mcl::{Address, ReplyTo, SiteName};

use super::draw::{self, pick};
use super::{ChaosRun, QUIET, leaves};
use crate::world::{Command, LinkSpec, Node, SendSpec, SiteSpec};

/// Whether a seed's run has the extra site. Runs with fan-out traffic do not, because the ledger does not model `@all`
/// or subscriptions for a site that leaves the map.
pub(super) fn is_enabled(seed: u64) -> bool {
    seed % 7 == 3 && !super::fanout::is_enabled(seed)
}

pub(super) fn name() -> SiteName {
    "stolen".parse().expect("the name is valid")
}

fn revoke() -> Command {
    Command::Revoke(Revocation { name: name(), below: 1, replaced: false, spared: Vec::new() })
}

impl ChaosRun<'_> {
    pub(super) fn prepare_revoked_site(&mut self) {
        if !is_enabled(self.seed) {
            return;
        }
        let mut spec = SiteSpec::new(name());
        // The parcels on a revoked relay are lost, so the site may relay only if every origin can resend.
        let all_resend = self.mesh.sites.iter().all(|site| site.settings.limits.resent_parcels > 0);
        spec.leaf = !all_resend || self.side_rng.random();
        // The ledger takes every message that has not been delivered here to be redirected, so none may be refused.
        leaves::take_all(&mut spec.settings);
        let revoked_site = self.world.add_site(spec);
        let relays = (0..self.nodes.len()).filter(|&site| !self.mesh.sites[site].leaf);
        for site in relays.filter(|&site| site == 0 || self.side_rng.random()).collect::<Vec<_>>() {
            let link = self.world.add_link(LinkSpec::new([revoked_site, self.nodes[site]], 1));
            self.world.open(link, [draw::line(&mut self.side_rng); 2]);
            self.links.push(link);
        }
        self.revoked_site = Some(revoked_site);
    }

    pub(super) fn act_for_revoked_site(&mut self) {
        let Some(revoked_site) = self.revoked_site else { return };
        let site = self.side_rng.random_range(0..self.nodes.len());
        match self.side_rng.random_range(0..50) {
            0..6 => self.send_to_site(self.nodes[site], name()),
            6..12 => self.send_to_site(revoked_site, self.mesh.name(site)),
            12 => self.world.command(self.nodes[site], revoke()),
            _ => {}
        }
    }

    fn send_to_site(&mut self, from: Node, to: SiteName) {
        let mut send_spec =
            SendSpec::plain(Address::new(pick(&mut self.side_rng, &draw::queues()), Some(to)).into());
        send_spec.count = pick(&mut self.side_rng, &[1, 3]);
        send_spec.options.reply_to = self.side_rng.random_bool(0.4).then_some(ReplyTo::Caller);
        self.send_from(from, &send_spec);
    }

    /// Revokes the site again after the faults have ended, in case every earlier revocation was lost. Checks that every
    /// site then closes its links to it.
    pub(super) fn check_revoked_site(&mut self) -> Vec<String> {
        let Some(revoked_site) = self.revoked_site else { return Vec::new() };
        self.world.command(self.nodes[0], revoke());
        self.count("member revoked");
        self.world.run_for(QUIET);
        let peers = self.world.core(revoked_site).map_or(Vec::new(), |core| core.status().peers);
        let linked = peers.iter().filter(|peer| peer.up);
        let violations = linked.map(|peer| format!("{} is linked to a revoked site", peer.site)).collect();
        self.send_to_site(revoked_site, self.mesh.name(0));
        self.world.run_for(Duration::from_secs(10));
        self.world.destroy(revoked_site);
        violations
    }
}
