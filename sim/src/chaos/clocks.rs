//! Wrong clocks: one site's alone, or those of several sites that share a bad time source.

use rand::RngExt;

use super::Storm;
use super::draw::{YEAR, millis, pick};
use crate::world::MONDAY;

const HOUR: i64 = 3600;

/// By how many seconds a clock may be wrong: a little, over a year, ten years, or so much that it reads 1970.
pub(super) const SKEWS: [i64; 8] = {
    let year = YEAR.as_secs() as i64;
    [0, 2, -2, HOUR, -HOUR, year + HOUR, 10 * year, -(MONDAY.as_secs() as i64)]
};

impl Storm<'_> {
    pub(super) fn set_clock(&mut self, site: usize, skew: i64) {
        let old = self.skews.insert(site, skew).unwrap_or(0);
        if skew != old {
            self.world.step_clock(self.nodes[site], skew - old);
        }
    }

    /// Now and then has most sites go off, and come back with clocks that are all wrong by the same amount.
    pub(super) fn act_for_clocks(&mut self) {
        if !self.side.random_bool(0.015) {
            return;
        }
        let sites: Vec<_> = (0..self.nodes.len()).filter(|_| self.side.random_bool(0.8)).collect();
        let (skew, loses_power) = (pick(&mut self.side, &SKEWS), self.side.random());
        for &site in &sites {
            if loses_power {
                self.world.crash(self.nodes[site])
            } else {
                self.world.kill(self.nodes[site])
            }
            self.set_clock(site, skew);
        }
        // A site and its clone keep taking each other's place, which makes long pauses dear to simulate.
        let pauses = if self.clone.is_some() { &[0, 5000][..] } else { &[0, 5000, 200_000] };
        self.world.run_for(millis(&mut self.side, pauses));
        sites.iter().for_each(|&site| self.world.start(self.nodes[site]));
        self.count(if loses_power {
            "clocks wrong together after power loss"
        } else {
            "clocks wrong together after a kill"
        });
    }

    /// Sets right the clocks that would rightly keep a link shut or a message waiting. The others stay wrong.
    pub(super) fn calm_clocks(&mut self) {
        for site in self.needs_the_date.clone() {
            self.set_clock(site, 0);
        }
    }
}
