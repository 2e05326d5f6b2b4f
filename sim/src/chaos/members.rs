//! In some runs, a further site that is revoked half way, with messages and requests on their way to it and from it.
//!
//! The mesh stays connected without that site, though the site may have been relaying for it.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::access::Revocation;
use waypost_mcl::{Address, ReplyTo, SiteName};

use super::draw::{self, pick};
use super::{QUIET, Storm};
use crate::world::{Errand, LinkSpec, Node, Order, SiteSpec};

/// What the ledger expects of `@all` and of subscriptions is not modelled for a site that leaves the map.
pub(super) fn is_in(seed: u64) -> bool {
    seed % 7 == 3 && !super::many::is_in(seed)
}

pub(super) fn name() -> SiteName {
    "stolen".parse().expect("it is a name")
}

fn revoke() -> Errand {
    Errand::Revoke(Revocation { name: name(), below: 1, replaced: false, spared: Vec::new() })
}

impl Storm<'_> {
    pub(super) fn prepare_member(&mut self) {
        if !is_in(self.seed) {
            return;
        }
        let mut spec = SiteSpec::new(name());
        // What a revoked relay holds is lost, and only its origin can mend that.
        let all_resend = self.mesh.sites.iter().all(|site| site.settings.limits.resent_parcels > 0);
        spec.leaf = !all_resend || self.side.random();
        let member = self.world.add_site(spec);
        let carriers = (0..self.nodes.len()).filter(|&site| !self.mesh.sites[site].leaf);
        for site in carriers.filter(|&site| site == 0 || self.side.random()).collect::<Vec<_>>() {
            let link = self.world.add_link(LinkSpec::new([member, self.nodes[site]], 1));
            self.world.open(link, [draw::line(&mut self.side); 2]);
            self.links.push(link);
        }
        self.member = Some(member);
    }

    pub(super) fn act_for_member(&mut self) {
        let Some(member) = self.member else { return };
        let site = self.side.random_range(0..self.nodes.len());
        match self.side.random_range(0..50) {
            0..6 => self.send_to_site(self.nodes[site], name()),
            6..12 => self.send_to_site(member, self.mesh.name(site)),
            12 => self.world.errand(self.nodes[site], revoke()),
            _ => {}
        }
    }

    fn send_to_site(&mut self, from: Node, to: SiteName) {
        let mut order = Order::plain(Address::new(pick(&mut self.side, &draw::queues()), Some(to)).into());
        order.count = pick(&mut self.side, &[1, 3]);
        order.options.reply_to = self.side.random_bool(0.4).then_some(ReplyTo::Caller);
        self.send_from(from, &order);
    }

    /// Revokes the site in a calm mesh, in case no revocation has survived. Every site must then cut its links to it.
    pub(super) fn judge_member(&mut self) -> Vec<String> {
        let Some(member) = self.member else { return Vec::new() };
        self.world.errand(self.nodes[0], revoke());
        self.count("member revoked");
        self.world.run_for(QUIET);
        let peers = self.world.core(member).map_or(Vec::new(), |core| core.status().peers);
        let linked = peers.iter().filter(|peer| peer.up);
        let violations = linked.map(|peer| format!("{} is linked to a revoked site", peer.site)).collect();
        self.send_to_site(member, self.mesh.name(0));
        self.world.run_for(Duration::from_secs(10));
        self.world.destroy(member);
        violations
    }
}
