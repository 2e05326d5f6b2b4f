//! Temporary queues for one chaos seed in four. Their consumers come and go while messages and publications are sent to
//! them.

use rand::RngExt;
use waypost_mcl::{Address, QueueName, ReplyTo};

use super::draw::{self, pick};
use super::{ChaosRun, fanout};
use crate::world::{Behaviour, Command, SendSpec};

fn is_enabled(seed: u64) -> bool {
    matches!(seed % 8, 1 | 2)
}

fn queue() -> QueueName {
    "_watch".parse().expect("the name is valid")
}

impl ChaosRun<'_> {
    pub(super) fn act_for_temporary(&mut self) {
        if !is_enabled(self.seed) {
            return;
        }
        // Only two sites use the queue, so that it often exists when a message arrives.
        let site = pick(&mut self.side_rng, &[0, self.nodes.len() - 1]);
        let node = self.nodes[site];
        match self.side_rng.random_range(0..30) {
            0..3 => {
                self.world.consume(node, &queue(), draw::behaviour(&mut self.side_rng));
                self.temporary.insert(site);
                if self.fanout.is_some() {
                    self.world
                        .command(node, Command::Subscribe(fanout::subscription(&mut self.side_rng, queue())));
                }
            }
            3 if self.temporary.remove(&site) => {
                self.world.withdraw(node, &queue());
                self.count("temporary queue deserted");
            }
            4..8 => {
                let mut send_spec = SendSpec::plain(Address::new(queue(), Some(self.mesh.name(site))).into());
                send_spec.count = pick(&mut self.side_rng, &[1, 3]);
                send_spec.options.reply_to = self.side_rng.random_bool(0.4).then_some(ReplyTo::Caller);
                let from = pick(&mut self.side_rng, &self.nodes);
                self.send_from(from, &send_spec);
            }
            _ => {}
        }
    }

    /// Gives the remaining consumers the default behaviour, so that they empty their queues.
    pub(super) fn unstall_temporary(&mut self) {
        self.temporary
            .iter()
            .for_each(|&site| self.world.consume(self.nodes[site], &queue(), Behaviour::default()));
    }
}
