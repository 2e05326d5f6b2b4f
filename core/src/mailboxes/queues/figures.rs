//! The figures about queues and their consumers that the health checks in `admin/health/` use.

use std::time::Duration;

use waypost_mcl::QueueName;
use waypost_mcl::health::{QueueFigures, Stall};

use super::consumers::QueueConsumers;
use super::holds::LeaseOwner;
use super::queue::{Queue, Totals};
use super::{Queues, names};
use crate::txn::Txn;

/// How long a consumer has to answer a reset.
const ANSWER_TIME: Duration = Duration::from_secs(1);

impl Queues {
    /// The figures of every queue and group. A stream's default group is left out until it has had a reader.
    pub(crate) fn figures(&self, tx: &Txn) -> Vec<QueueFigures> {
        let is_in_use = |totals: &Totals| totals.cursor.is_some() || !self.streams.contains_key(&totals.name);
        self.queues
            .values()
            .filter(|it| is_in_use(&it.totals) && !it.totals.name.is_for_admins())
            .map(|it| self.figures_of(tx, it))
            .collect()
    }

    fn figures_of(&self, tx: &Txn, queue: &Queue) -> QueueFigures {
        let name = &queue.totals.name;
        let ready = self.ready(name);
        let nobody = QueueConsumers::default();
        let consumers = self.consumers.get(name).unwrap_or(&nobody);
        QueueFigures {
            name: name.clone(),
            ready,
            consumers: (consumers.plain + consumers.scans.values().filter(|scan| !scan.peeks).count()) as u64,
            unread_s: queue
                .totals
                .unread_since
                .filter(|_| ready > 0)
                .map_or(0, |since| tx.now.since(since).as_secs()),
            full: !self.would_take(tx, name, 0, 0),
            stalled: longest_stall(tx, queue, consumers),
            unjudged: ready > 0 && consumers.scans.values().any(|scan| scan.left_unjudged),
        }
    }

    /// Call this before a stream grows. For each group that has read everything, it restarts the time spent unread.
    pub(super) fn note_growth(&mut self, tx: &mut Txn, stream: &QueueName) {
        let up_to_date = names::of_stream(&self.queues, stream).filter(|(name, _)| self.ready(name) == 0);
        for name in up_to_date.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.queues.entry(name).and_modify(|group| {
                group.totals.unread_since = Some(tx.now);
                group.save_totals(&mut tx.store);
            });
        }
    }
}

/// The longest stall of a consumer that has ignored a reset, or else of one that sits on prefetched messages.
fn longest_stall(tx: &Txn, queue: &Queue, consumers: &QueueConsumers) -> Option<Stall> {
    let (now, patience) = (tx.running_time(), tx.settings.trouble_after);
    let silent = consumers.silent.values().filter_map(|silence| {
        let held = queue.holds.by_holder.get(&silence.holder).map_or(0, |leases| leases.count as u64);
        let stalled = now.since(silence.since);
        // A program that blocks while it works on a message does not answer either, so it is given longer.
        let is_overdue = held > 0 && stalled >= patience;
        let lost_offers = silence.taken_back > 0 && now.since(silence.reset) >= ANSWER_TIME;
        let stall = Stall { stalled_s: stalled.as_secs(), held, taken_back: silence.taken_back };
        (is_overdue || lost_offers).then_some(stall)
    });
    // A client that takes no offers is never reset. Its only sign of life is that it settles messages.
    let hoarding = queue.holds.by_holder.iter().filter_map(|(holder, leases)| {
        let stalled = now.since(leases.active_at);
        let has_prefetched = leases.count > 1 && matches!(holder, LeaseOwner::Connection(_));
        let stall = Stall { stalled_s: stalled.as_secs(), held: leases.count as u64, taken_back: 0 };
        (has_prefetched && stalled >= patience).then_some(stall)
    });
    silent.max_by_key(|stall| stall.stalled_s).or_else(|| hoarding.max_by_key(|stall| stall.stalled_s))
}
