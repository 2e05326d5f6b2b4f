//! Generates an experiment's traffic.
//!
//! Each [`Traffic`](super::Traffic) is split into sources, one for each sender and receiver. The run asks a source to send when it is
//! due, and is told when it is due next.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{Address, Options, ReplyTo};

use super::model::{Experiment, Pace};
use super::testbed::{Testbed, exponential};
use crate::world::SendSpec;

/// The queue that all of an experiment's messages go to.
pub const QUEUE: &str = "traffic";

/// The messages from one sender to one receiver, or to a random receiver each time if `to` is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Source {
    traffic: usize,
    from: usize,
    to: Option<usize>,
    sent: u64,
}

pub(super) struct Senders<'a> {
    experiment: &'a Experiment,
    rng: ChaCha8Rng,
}

impl<'a> Senders<'a> {
    pub(super) fn new(experiment: &'a Experiment, seed: u64) -> Self {
        Self { experiment, rng: ChaCha8Rng::seed_from_u64(!seed) }
    }

    /// Every source, with the time of its first send.
    pub(super) fn sources(&mut self) -> Vec<(Duration, Source)> {
        let mut sources = Vec::new();
        for (index, traffic) in self.experiment.traffic.iter().enumerate() {
            for &from in &traffic.from {
                let others = traffic.to.iter().filter(|&&to| to != from);
                for &to in others.take(if traffic.scattered { 1 } else { usize::MAX }) {
                    let source =
                        Source { traffic: index, from, to: (!traffic.scattered).then_some(to), sent: 0 };
                    let wait = if let Pace::Poisson(mean) = traffic.pace {
                        exponential(&mut self.rng, mean)
                    } else {
                        Duration::ZERO
                    };
                    sources.extend(self.due(source, traffic.start.saturating_add(wait)));
                }
            }
        }
        sources
    }

    /// Sends the messages that are due from a source. Returns the time of its next send, unless it has finished.
    pub(super) fn send(
        &mut self,
        testbed: &mut Testbed<'_>,
        mut source: Source,
    ) -> Option<(Duration, Source)> {
        let traffic = &self.experiment.traffic[source.traffic];
        let mut left = if traffic.pace == Pace::AtOnce { traffic.count.unwrap_or(1) } else { 1 };
        source.sent += left;
        while left > 0 {
            // Messages with the same receiver and size go as one batch, as a real client would send them.
            let count = if source.to.is_some() && traffic.size[0] == traffic.size[1] { left } else { 1 };
            left -= count;
            let to = source.to.unwrap_or_else(|| {
                loop {
                    let to = *traffic.to.choose(&mut self.rng).expect("traffic has at least one receiver");
                    if to != source.from {
                        break to;
                    }
                }
            });
            let mut options = Options::default();
            options.priority = Some(traffic.priority);
            options.ttl = traffic.ttl;
            options.reply_to = traffic.reply_size.map(|_| ReplyTo::Caller);
            let send_spec = SendSpec {
                part_size: None,
                to: Address::new(
                    QUEUE.parse().expect("the name is valid"),
                    Some(self.experiment.sites[to].spec.name.clone()),
                )
                .into(),
                options,
                count: count as usize,
                size: self.rng.random_range(traffic.size[0]..=traffic.size[1]),
                reply_size: traffic.reply_size.unwrap_or(0),
                dedup: false,
            };
            testbed.world.send(testbed.nodes[source.from], &send_spec);
        }
        let wait = match traffic.pace {
            Pace::AtOnce => return None,
            Pace::Every(interval) => interval,
            Pace::Poisson(mean) => exponential(&mut self.rng, mean),
        };
        self.due(source, testbed.now().saturating_add(wait))
    }

    /// A source with the time of its next send, unless it has finished by then. Nothing is sent at the very end of a run,
    /// since no agent could accept it.
    fn due(&self, source: Source, at: Duration) -> Option<(Duration, Source)> {
        let traffic = &self.experiment.traffic[source.traffic];
        let is_in_time =
            traffic.end.is_none_or(|end| at <= end) && self.experiment.until.is_none_or(|end| at < end);
        (is_in_time && traffic.count.is_none_or(|count| source.sent < count)).then_some((at, source))
    }
}
