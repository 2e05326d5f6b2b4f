//! What health needs to know of queues.

use std::time::Duration;

use waypost_mcl::QueueName;
use waypost_mcl::health::{QueueFigures, Stall};
use waypost_routing::Time;

use super::holds::Holder;
use super::log::Queue;
use super::{Queues, groups};
use crate::core::context::Context;

/// How long a consumer has to answer a recall.
const ANSWER_TIME: Duration = Duration::from_secs(1);

impl Queues {
    /// A stream that no group has read owes nobody anything, and is left out.
    pub(crate) fn figures(&self, cx: &Context) -> Vec<QueueFigures> {
        let read = (self.queues.iter())
            .filter(|(name, queue)| queue.totals.cursor.is_some() || !self.streams.contains_key(*name));
        let figures = read.map(|(name, queue)| {
            let ready = self.ready(name);
            let consumers = self.audiences.get(name).map_or(0, |audience| {
                audience.plain + audience.scans.values().filter(|scan| !scan.peeks).count()
            });
            QueueFigures {
                name: name.clone(),
                ready,
                consumers: consumers as u64,
                unread_s: if ready > 0 { cx.running_time().since(queue.unread_since).as_secs() } else { 0 },
                full: !self.would_take(cx, name, 0, 0),
                stalled: self.longest_stall(cx, queue),
                unjudged: ready > 0
                    && self
                        .audiences
                        .get(name)
                        .is_some_and(|it| it.scans.values().any(|it| it.left_unjudged)),
            }
        });
        figures.collect()
    }

    fn longest_stall(&self, cx: &Context, queue: &Queue) -> Option<Stall> {
        let (name, now, patience) = (&queue.totals.name, cx.running_time(), cx.settings.trouble_after);
        let silent = self.audiences.get(name).into_iter().flat_map(|audience| audience.silent.values());
        let silent = silent.filter_map(|silence| {
            let held = self.held_by(name, silence.holder) as u64;
            // A program that blocks while it works on a message does not answer either.
            let is_overdue = held > 0 && now.since(silence.since) >= patience;
            let lost_offers = silence.taken_back > 0 && now.since(silence.recalled) >= ANSWER_TIME;
            let stalled_s = now.since(silence.since).as_secs();
            (is_overdue || lost_offers).then_some(Stall { stalled_s, held, taken_back: silence.taken_back })
        });
        // A client that takes no offers is never recalled, and shows its state only by what it settles.
        let hoarding = queue.holds.holdings.iter().filter_map(|(holder, holding)| {
            let (time, held) = (now.since(holding.active_at), holding.count as u64);
            let has_prefetched = held > 1 && matches!(holder, Holder::Connection(_));
            (has_prefetched && time >= patience).then_some(Stall {
                stalled_s: time.as_secs(),
                held,
                taken_back: 0,
            })
        });
        silent.max_by_key(|stall| stall.stalled_s).or_else(|| hoarding.max_by_key(|stall| stall.stalled_s))
    }

    /// A stream is about to grow. Its groups that have read it all have nothing unread until now.
    pub(super) fn note_growth(&mut self, now: Time, stream: &QueueName) {
        let done = groups::of_stream(&self.queues, stream).filter(|(name, _)| self.ready(name) == 0);
        for name in done.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.queues.entry(name).and_modify(|queue| queue.unread_since = now);
        }
    }
}
