//! Large bodies, and sticks. Each is in a share of the seeds; the others stay as they were, since tests name them.

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use waypost_mcl::Qos;

use super::Storm;
use super::draw::{Mesh, pick};
use crate::world::{Order, StickNo};

pub(super) struct Freight {
    pub(super) has_large_bodies: bool,
    /// The sticks so far, with the indexes of the sites that they are for.
    sticks: Option<Vec<(usize, StickNo)>>,
}

impl Freight {
    pub(super) fn draw(seed: u64, rng: &mut ChaCha8Rng, mesh: &mut Mesh) -> Self {
        let (has_large_bodies, has_sticks) = (matches!(seed % 11, 4 | 5), seed % 11 == 5 || seed % 13 == 9);
        for limits in mesh.sites.iter_mut().map(|site| &mut site.settings.limits) {
            if has_large_bodies {
                limits.ticketed_parts = pick(rng, &[1, 3, limits.ticketed_parts]);
            }
            if has_sticks {
                limits.page_bytes = pick(rng, &[600, 3000, limits.page_bytes]);
                // A relay may hold parcels for a next stick that never comes. Only their origin can mend that.
                limits.resent_parcels = limits.resent_parcels.max(1);
            }
        }
        Self { has_large_bodies, sticks: has_sticks.then(Vec::new) }
    }
}

impl Storm<'_> {
    /// Gives some orders of the site `from` large bodies.
    pub(super) fn enlarge(&mut self, from: usize, order: &mut Order) {
        let options = &order.options;
        // That a half-sent value is superseded reaches its destination by way of a probe, and sending again.
        let resends = self.mesh.sites[from].settings.limits.resent_parcels > 0;
        let may = options.qos != Some(Qos::BestEffort) && (resends || !(options.supersede || options.retain));
        if self.freight.has_large_bodies && may && self.rng.random_bool(0.6) {
            order.size = pick(&mut self.rng, &[16, 200, 1500, 5000]);
            order.part_size = Some(order.size.div_ceil(pick(&mut self.rng, &[1, 2, 5, 12])));
            order.count = order.count.min(3);
            order.reply_size = pick(&mut self.side, &[8, 300, 3000]);
        }
    }

    /// Writes a stick, or reads one: mostly a recent one, and at times with pages lost.
    pub(super) fn act_for_sticks(&mut self) {
        let Some(sticks) = &mut self.freight.sticks else { return };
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
