//! Clock faults for chaos runs: one site with a wrong clock, or several sites that share a bad time source.

use rand::RngExt;

use super::ChaosRun;
use super::draw::{YEAR, millis, pick};
use crate::world::MONDAY;

const HOUR: i64 = 3600;

/// The clock errors to choose from, in seconds: none, small ones, over a year, ten years, and back to 1970.
pub(super) const SKEWS: [i64; 8] = {
    let year = YEAR.as_secs() as i64;
    [0, 2, -2, HOUR, -HOUR, year + HOUR, 10 * year, -(MONDAY.as_secs() as i64)]
};

impl ChaosRun<'_> {
    pub(super) fn set_clock(&mut self, site: usize, skew: i64) {
        let old = self.skews.insert(site, skew).unwrap_or(0);
        if skew != old {
            self.world.step_clock(self.nodes[site], skew - old);
        }
    }

    /// Occasionally halts most sites, and restarts them with clocks that are all wrong by the same amount.
    pub(super) fn act_for_clocks(&mut self) {
        if !self.side_rng.random_bool(0.015) {
            return;
        }
        let sites: Vec<_> = (0..self.nodes.len()).filter(|_| self.side_rng.random_bool(0.8)).collect();
        let (skew, loses_power) = (pick(&mut self.side_rng, &SKEWS), self.side_rng.random());
        for &site in &sites {
            if loses_power {
                self.world.crash(self.nodes[site])
            } else {
                self.world.kill(self.nodes[site])
            }
            self.set_clock(site, skew);
        }
        // A site and its clone keep displacing each other, which makes long pauses slow to simulate.
        let pauses = if self.clone.is_some() { &[0, 5000][..] } else { &[0, 5000, 200_000] };
        self.world.run_for(millis(&mut self.side_rng, pauses));
        sites.iter().for_each(|&site| self.world.start(self.nodes[site]));
        self.count(if loses_power {
            "clocks wrong together after power loss"
        } else {
            "clocks wrong together after a kill"
        });
    }

    /// Corrects the clocks whose error would legitimately keep a link closed or a message waiting. The others stay
    /// wrong.
    pub(super) fn correct_clocks(&mut self) {
        for site in self.needs_correct_clock.clone() {
            self.set_clock(site, 0);
        }
    }
}
