//! In some runs, temporary queues: their consumers come and go, while messages and publications are sent to them.

use rand::RngExt;
use waypost_mcl::{Address, QueueName, ReplyTo};

use super::draw::{self, pick};
use super::{Storm, many};
use crate::world::{Errand, Habit, Order};

fn is_in(seed: u64) -> bool {
    matches!(seed % 8, 1 | 2)
}

fn queue() -> QueueName {
    "_watch".parse().expect("it is a name")
}

impl Storm<'_> {
    pub(super) fn act_for_temporary(&mut self) {
        if !is_in(self.seed) {
            return;
        }
        // Only two sites have the queue, so that messages often find it.
        let site = pick(&mut self.side, &[0, self.nodes.len() - 1]);
        let node = self.nodes[site];
        match self.side.random_range(0..30) {
            0..3 => {
                self.world.consume(node, &queue(), draw::habit(&mut self.side));
                self.temporary.insert(site);
                if self.many.is_some() {
                    self.world.errand(node, Errand::Subscribe(many::subscription(&mut self.side, queue())));
                }
            }
            3 if self.temporary.remove(&site) => {
                self.world.withdraw(node, &queue());
                self.count("temporary queue deserted");
            }
            4..8 => {
                let mut order = Order::plain(Address::new(queue(), Some(self.mesh.name(site))).into());
                order.count = pick(&mut self.side, &[1, 3]);
                order.options.reply_to = self.side.random_bool(0.4).then_some(ReplyTo::Caller);
                let from = pick(&mut self.side, &self.nodes);
                self.send_from(from, &order);
            }
            _ => {}
        }
    }

    /// Has the consumers that remain take all.
    pub(super) fn calm_temporary(&mut self) {
        self.temporary
            .iter()
            .for_each(|&site| self.world.consume(self.nodes[site], &queue(), Habit::default()));
    }
}
