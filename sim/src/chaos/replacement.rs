//! For some chaos seeds, an extra site whose machine and key are replaced during the run, while messages travel to it.
//!
//! Its origins learn of each new key late, and in any order with the revocation of the old one. Relays meanwhile hold
//! parcels that the new machine cannot decrypt. Every message must still arrive.

use rand::RngExt;
use waypost_mcl::access::Revocation;
use waypost_mcl::{Address, SiteName};

use super::draw::{self, pick};
use super::{ChaosRun, leaves};
use crate::world::{Command, LinkSpec, SendSpec, SiteSpec};

/// Whether a seed's run has the extra site. It has none in the runs that count revocations, or that send to every site.
fn is_enabled(seed: u64) -> bool {
    seed % 7 == 6 && !super::fanout::is_enabled(seed) && !super::admin::is_enabled(seed)
}

fn name() -> SiteName {
    "spare".parse().expect("the name is valid")
}

impl ChaosRun<'_> {
    pub(super) fn prepare_replaced_site(&mut self) {
        // A replacement loses a disk, after which origins must be able to send again.
        if !is_enabled(self.seed) || !self.loses_disks {
            return;
        }
        let mut spec = SiteSpec { leaf: true, ..SiteSpec::new(name()) };
        leaves::take_all(&mut spec.settings);
        let site = self.world.add_site(spec);
        let relay = self.mesh.sites.iter().rposition(|site| !site.leaf).expect("a mesh has a relay");
        let link = self.world.add_link(LinkSpec::new([site, self.nodes[relay]], 1));
        self.world.open(link, [draw::line(&mut self.side_rng); 2]);
        self.replaced_site = Some(site);
    }

    pub(super) fn act_for_replaced_site(&mut self) {
        let Some(site) = self.replaced_site else { return };
        let node = pick(&mut self.side_rng, &self.nodes);
        match self.side_rng.random_range(0..40) {
            0..12 => {
                let to = Address::new(pick(&mut self.side_rng, &draw::queues()), Some(name()));
                let (size, part_size) =
                    pick(&mut self.side_rng, &[(100, None), (100, None), (900, Some(200))]);
                self.send_from(node, &SendSpec { size, part_size, ..SendSpec::plain(to.into()) });
            }
            12..15 => {
                let below = self.world.replace_key(site).into();
                // Some sites hear of the new key before any revocation, or never of one.
                if self.side_rng.random() {
                    let revocation = Revocation { name: name(), below, replaced: true, spared: Vec::new() };
                    self.world.command(node, Command::Revoke(revocation));
                }
                self.count("key replaced");
            }
            _ => {}
        }
    }
}
