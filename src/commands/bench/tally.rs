//! The bookkeeping of one benchmark run: which messages were sent, which have arrived, and their latencies.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::sync::Notify;

use super::{Mode, body};

/// The bits of a message's number from this one up hold the index of its sender.
const SENDER_SHIFT: u32 = 48;

/// What a run sends. The run ends after `count` messages or after `time`, whichever comes first.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) mode: Mode,
    pub(super) size: usize,
    pub(super) count: u64,
    pub(super) time: Duration,
}

/// The state of a run. The senders and the consumer share it within one task, so it needs no locks.
pub(super) struct Tally {
    pub(super) plan: Plan,
    /// The first message's number, so that no two runs send the same bodies.
    first: u64,
    start: Cell<Instant>,
    sent: Cell<u64>,
    /// For each sender, the number and send time of each message in transit, oldest first.
    in_transit: RefCell<Vec<VecDeque<(u64, Instant)>>>,
    /// Latencies in microseconds.
    latencies: RefCell<Histogram<u64>>,
    emptied: Notify,
}

/// What a run measured. The field names are those of the JSON.
#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) mode: &'static str,
    pub(super) senders: usize,
    pub(super) messages: u64,
    seconds: f64,
    pub(super) messages_per_s: f64,
    pub(super) mb_per_s: f64,
    pub(super) p50_ms: f64,
    pub(super) p90_ms: f64,
    pub(super) p99_ms: f64,
    pub(super) max_ms: f64,
}

impl Tally {
    /// `earlier` is the number of messages that previous runs sent.
    pub(super) fn new(plan: Plan, earlier: u64) -> Self {
        Self {
            plan,
            first: earlier + 1,
            start: Cell::new(Instant::now()),
            sent: Cell::new(0),
            in_transit: RefCell::new(vec![VecDeque::new(); plan.mode.senders()]),
            latencies: RefCell::new(Histogram::new(3).expect("three digits are allowed")),
            emptied: Notify::new(),
        }
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent.get()
    }

    pub(super) fn missing(&self) -> u64 {
        self.sent() - self.latencies.borrow().len()
    }

    /// Returns the next body for a sender, or `None` once the run is over. The first call starts the run's clock.
    pub(super) fn depart(&self, sender: usize) -> Option<Vec<u8>> {
        let (sent, now) = (self.sent(), Instant::now());
        if sent == 0 {
            self.start.set(now);
        }
        if sent == self.plan.count || now - self.start.get() > self.plan.time {
            return None;
        }
        let number = (sender as u64) << SENDER_SHIFT | (self.first + sent);
        self.sent.set(sent + 1);
        self.in_transit.borrow_mut()[sender].push_back((number, now));
        Some(body::make(number, self.plan.size))
    }

    /// Records the arrival of a sender's oldest message in transit, and returns its number.
    pub(super) fn arrive(&self, sender: usize) -> Option<u64> {
        let (number, left) = self.in_transit.borrow_mut().get_mut(sender)?.pop_front()?;
        let latency = left.elapsed().as_micros() as u64;
        self.latencies.borrow_mut().record(latency).expect("the histogram grows as needed");
        if self.missing() == 0 {
            self.emptied.notify_one();
        }
        Some(number)
    }

    /// Records a body that the consumer received. It must be intact, and the next in its sender's order.
    pub(super) fn receive(&self, body: &[u8]) -> anyhow::Result<()> {
        let number = body::check(body, self.plan.size).context("a message arrived damaged")?;
        let due = self.arrive((number >> SENDER_SHIFT) as usize);
        ensure!(due == Some(number), "a message was lost, duplicated or delivered out of order");
        Ok(())
    }

    pub(super) async fn until_all_arrived(&self) {
        while self.missing() > 0 {
            self.emptied.notified().await;
        }
    }

    /// The figures of a run whose last message has just arrived.
    pub(super) fn figures(&self) -> Figures {
        let (seconds, latencies) = (self.start.get().elapsed().as_secs_f64(), self.latencies.borrow());
        let messages_per_s = latencies.len() as f64 / seconds;
        let ms = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e3;
        Figures {
            mode: self.plan.mode.name(),
            senders: self.plan.mode.senders(),
            messages: latencies.len(),
            seconds,
            messages_per_s,
            mb_per_s: messages_per_s * self.plan.size as f64 / 1e6,
            p50_ms: ms(0.5),
            p90_ms: ms(0.9),
            p99_ms: ms(0.99),
            max_ms: ms(1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run in which sender 0 sent the first two bodies, and sender 1 the third.
    fn three_in_transit() -> (Tally, [Vec<u8>; 3]) {
        let tally = Tally::new(Plan { mode: Mode::Senders(2), size: 32, count: 3, time: Duration::MAX }, 0);
        let bodies = [0, 0, 1].map(|sender| tally.depart(sender).unwrap());
        assert_eq!(tally.depart(1), None);
        (tally, bodies)
    }

    #[test]
    fn only_the_order_within_a_sender_counts() {
        let (tally, [first, second, other]) = three_in_transit();
        for body in [other, first, second] {
            tally.receive(&body).unwrap();
        }
        assert_eq!((tally.missing(), tally.figures().messages), (0, 3));
    }

    #[test]
    fn a_gap_a_repeat_and_damage_are_noticed() {
        let (tally, [_, second, mut other]) = three_in_transit();
        assert!(tally.receive(&second).is_err());
        tally.receive(&other).unwrap();
        assert!(tally.receive(&other).is_err());
        other[20] ^= 1;
        assert!(tally.receive(&other).unwrap_err().to_string().contains("damaged"));
    }
}
