//! Large bodies and sticks in chaos runs.
//!
//! The seed's remainder decides whether a run has either, so other seeds make no draws here.

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use waypost_mcl::Qos;

use super::ChaosRun;
use super::draw::{Mesh, pick};
use crate::world::{SendSpec, StickNo};

/// Which of large bodies and sticks a run has.
pub(super) struct Bulk {
    pub(super) has_large_bodies: bool,
    /// The sticks written so far, each with the index of the site that it is for. `None` in a run without sticks.
    sticks: Option<Vec<(usize, StickNo)>>,
}

impl Bulk {
    pub(super) fn draw(seed: u64, rng: &mut ChaCha8Rng, mesh: &mut Mesh) -> Self {
        let (has_large_bodies, has_sticks) = (matches!(seed % 11, 4 | 5), seed % 11 == 5 || seed % 13 == 9);
        for limits in mesh.sites.iter_mut().map(|site| &mut site.settings.limits) {
            if has_large_bodies {
                limits.parts_in_custody = pick(rng, &[1, 3, limits.parts_in_custody]);
            }
            if has_sticks {
                limits.page_bytes = pick(rng, &[600, 3000, limits.page_bytes]);
                // A relay may keep parcels for a later stick that never comes. Only a resend by the origin can deliver
                // those.
                limits.resent_parcels = limits.resent_parcels.max(1);
            }
        }
        Self { has_large_bodies, sticks: has_sticks.then(Vec::new) }
    }
}

impl ChaosRun<'_> {
    /// Gives large bodies to some of the messages that the site `from` sends.
    pub(super) fn enlarge(&mut self, from: usize, send_spec: &mut SendSpec) {
        let options = &send_spec.options;
        // The destination learns that a half-sent value was superseded only through a probe and a resend.
        let resends = self.mesh.sites[from].settings.limits.resent_parcels > 0;
        let may_be_large =
            options.qos != Some(Qos::BestEffort) && (resends || !(options.supersede || options.retain));
        if self.bulk.has_large_bodies && may_be_large && self.rng.random_bool(0.6) {
            send_spec.size = pick(&mut self.rng, &[16, 200, 1500, 5000]);
            send_spec.part_size = Some(send_spec.size.div_ceil(pick(&mut self.rng, &[1, 2, 5, 12])));
            send_spec.count = send_spec.count.min(3);
            send_spec.reply_size = pick(&mut self.side_rng, &[8, 300, 3000]);
        }
    }

    /// Sometimes writes a stick or reads one. The stick that is read is usually recent, and may have lost pages.
    pub(super) fn act_for_sticks(&mut self) {
        let Some(sticks) = &mut self.bulk.sticks else { return };
        match self.rng.random_range(0..12) {
            0 | 1 => {
                let [from, to] = [(); 2].map(|()| self.rng.random_range(0..self.nodes.len()));
                if from != to {
                    sticks.push((to, self.world.export(self.nodes[from], &self.mesh.name(to))));
                }
            }
            2..5 => {
                let oldest = sticks.len().saturating_sub(pick(&mut self.rng, &[1, 2, usize::MAX]));
                let Some(&(to, stick)) = sticks[oldest..].choose(&mut self.rng) else { return };
                let legible = pick(&mut self.rng, &[1.0, 1.0, 0.6]);
                self.world.import(self.nodes[to], stick, |_| self.rng.random_bool(legible));
                let fault = if legible < 1.0 { "damaged stick" } else { "stick" };
                self.count(fault);
            }
            _ => {}
        }
    }
}
