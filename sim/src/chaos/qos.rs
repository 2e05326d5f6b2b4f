//! Extra traffic for one chaos seed in three: pipelines, messages that are due at a date, and competing priorities.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::{Address, Due, Priority, Qos, Recipients};

use super::ChaosRun;
use super::draw::{self, millis, pick};
use crate::world::{Behaviour, SendSpec};

pub(super) fn is_enabled(seed: u64) -> bool {
    seed.is_multiple_of(3)
}

impl ChaosRun<'_> {
    pub(super) fn act_for_qos(&mut self) {
        let (from, mut send_spec) = pick(&mut self.side_rng, &self.send_specs);
        if !is_enabled(self.seed) || send_spec.options.qos == Some(Qos::BestEffort) {
            return;
        }
        draw::vary(&mut self.side_rng, &mut send_spec);
        let node = self.nodes[from];
        match self.side_rng.random_range(0..40) {
            0 | 1 => {
                send_spec.count = pick(&mut self.side_rng, &[4, 9, 20]);
                let invalid = self.side_rng.random_bool(0.3).then(|| self.side_rng.random_range(0..3));
                let serials = self.world.send_in_pipeline(node, &send_spec, invalid);
                self.sent.extend(serials.into_iter().map(|serial| (node, serial)));
                self.count("pipeline");
            }
            2..6 if self.world.give_up_waiting(node, self.side_rng.random_range(0..3)) => {
                self.count("batch of a pipeline given up")
            }
            6 | 7 => {
                let date = self.world.true_date() + millis(&mut self.side_rng, &[0, 50, 3000, 600_000]);
                (send_spec.options.due, send_spec.options.ttl) = (Some(Due::At(date)), None);
                // Messages for a mistyped site are redirected to the first site at the end of the run.
                let is_destination =
                    |site: &_| matches!(&send_spec.to, Recipients::One(to) if to.site() == Some(site));
                let destination = self.mesh.sites.iter().position(|it| is_destination(&it.name));
                self.needs_correct_clock.insert(destination.unwrap_or(0));
                self.send_from(node, &send_spec);
                self.count("message for a date");
            }
            8..11 => {
                for count in [6, 2] {
                    (send_spec.count, send_spec.options.priority) =
                        (count, Some(pick(&mut self.side_rng, &Priority::ALL)));
                    self.send_from(node, &send_spec);
                }
            }
            11 => self.compete_in_queue(from),
            _ => {}
        }
    }

    /// Stalls a consumer, lets low-priority messages age in its queue, adds high-priority ones, and restarts the
    /// consumer.
    fn compete_in_queue(&mut self, site: usize) {
        let (node, queue) = (self.nodes[site], pick(&mut self.side_rng, &draw::queues()));
        self.world.consume(node, &queue, Behaviour { prefetch: 0, ..Behaviour::default() });
        let mut send_spec = SendSpec::plain(Address::new(queue.clone(), Some(self.mesh.name(site))).into());
        for (count, priority) in [(2, Priority::Low), (8, Priority::High)] {
            (send_spec.count, send_spec.options.priority) = (count, Some(priority));
            self.send_from(node, &send_spec);
            self.world.run_for(Duration::from_millis(500));
        }
        self.world.consume(
            node,
            &queue,
            Behaviour { prefetch: pick(&mut self.side_rng, &[1, 1024]), ..Behaviour::default() },
        );
    }
}
