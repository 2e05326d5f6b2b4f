//! In some runs, traffic that asks for more: pipelines, messages for a date, and priorities that compete.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::{Address, Due, Priority, Qos, Recipients};

use super::Storm;
use super::draw::{self, millis, pick};
use crate::world::{Habit, Order};

pub(super) fn is_in(seed: u64) -> bool {
    seed.is_multiple_of(3)
}

impl Storm<'_> {
    pub(super) fn act_for_demands(&mut self) {
        let (from, mut order) = pick(&mut self.side, &self.orders);
        if !is_in(self.seed) || order.options.qos == Some(Qos::BestEffort) {
            return;
        }
        draw::vary(&mut self.side, &mut order);
        let node = self.nodes[from];
        match self.side.random_range(0..40) {
            0 | 1 => {
                order.count = pick(&mut self.side, &[4, 9, 20]);
                let spoilt = self.side.random_bool(0.3).then(|| self.side.random_range(0..3));
                let serials = self.world.send_in_pipeline(node, &order, spoilt);
                self.sent.extend(serials.into_iter().map(|serial| (node, serial)));
                self.count("pipeline");
            }
            2..6 if self.world.give_up_waiting(node, self.side.random_range(0..3)) => {
                self.count("batch of a pipeline given up")
            }
            6 | 7 => {
                let date = self.world.true_date() + millis(&mut self.side, &[0, 50, 3000, 600_000]);
                (order.options.due, order.options.ttl) = (Some(Due::At(date)), None);
                // What is mistyped goes to the first site in the end.
                let is_its = |site: &_| matches!(&order.to, Recipients::One(to) if to.site() == Some(site));
                self.needs_the_date
                    .insert(self.mesh.sites.iter().position(|it| is_its(&it.name)).unwrap_or(0));
                self.send_from(node, &order);
                self.count("message for a date");
            }
            8..11 => {
                for count in [6, 2] {
                    (order.count, order.options.priority) =
                        (count, Some(pick(&mut self.side, &Priority::ALL)));
                    self.send_from(node, &order);
                }
            }
            11 => self.compete_in_queue(from),
            _ => {}
        }
    }

    /// While a consumer is stalled, gives its queue a backlog, lets that age, and adds more urgent messages.
    fn compete_in_queue(&mut self, site: usize) {
        let (node, queue) = (self.nodes[site], pick(&mut self.side, &draw::queues()));
        self.world.consume(node, &queue, Habit { prefetch: 0, ..Habit::default() });
        let mut order = Order::plain(Address::new(queue.clone(), Some(self.mesh.name(site))).into());
        for (count, priority) in [(2, Priority::Low), (8, Priority::High)] {
            (order.count, order.options.priority) = (count, Some(priority));
            self.send_from(node, &order);
            self.world.run_for(Duration::from_millis(500));
        }
        self.world.consume(
            node,
            &queue,
            Habit { prefetch: pick(&mut self.side, &[1, 1024]), ..Habit::default() },
        );
    }
}
