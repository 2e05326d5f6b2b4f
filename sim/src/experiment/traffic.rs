//! Turning an experiment's traffic into sends.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{Address, Options, ReplyTo};

use super::model::{Experiment, Pace, Traffic};
use super::stage::{Stage, exponential};
use crate::world::Order;

/// The queue that all of an experiment's messages go to.
pub const QUEUE: &str = "traffic";

/// The messages of one sender to one receiver, or to one picked afresh each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stream {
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

    /// Every stream, and when it first sends.
    pub(super) fn streams(&mut self) -> Vec<(Duration, Stream)> {
        let mut streams = Vec::new();
        for (index, traffic) in self.experiment.traffic.iter().enumerate() {
            for &from in &traffic.from {
                let others = traffic.to.iter().filter(|&&to| to != from);
                for &to in others.take(if traffic.scattered { 1 } else { usize::MAX }) {
                    let stream =
                        Stream { traffic: index, from, to: (!traffic.scattered).then_some(to), sent: 0 };
                    let wait = if let Pace::Poisson(mean) = traffic.pace {
                        exponential(&mut self.rng, mean)
                    } else {
                        Duration::ZERO
                    };
                    streams.extend(due(traffic, stream, traffic.start.saturating_add(wait)));
                }
            }
        }
        streams
    }

    /// Sends what is due of a stream. Returns when it sends next.
    pub(super) fn send(&mut self, stage: &mut Stage<'_>, mut stream: Stream) -> Option<(Duration, Stream)> {
        let traffic = &self.experiment.traffic[stream.traffic];
        let mut left = if traffic.pace == Pace::AtOnce { traffic.count.unwrap_or(1) } else { 1 };
        stream.sent += left;
        while left > 0 {
            // Messages that are all alike go as one batch, as a client's would.
            let count = if stream.to.is_some() && traffic.size[0] == traffic.size[1] { left } else { 1 };
            left -= count;
            let to = stream.to.unwrap_or_else(|| {
                loop {
                    let to = *traffic.to.choose(&mut self.rng).expect("a stream has a receiver");
                    if to != stream.from {
                        break to;
                    }
                }
            });
            let mut options = Options::default();
            options.priority = Some(traffic.priority);
            options.ttl = traffic.ttl;
            options.reply_to = traffic.reply_size.map(|_| ReplyTo::Caller);
            let order = Order {
                part_size: None,
                to: Address::new(
                    QUEUE.parse().expect("it is a name"),
                    Some(self.experiment.sites[to].spec.name.clone()),
                )
                .into(),
                options,
                count: count as usize,
                size: self.rng.random_range(traffic.size[0]..=traffic.size[1]),
                reply_size: traffic.reply_size.unwrap_or(0),
                dedup: false,
            };
            stage.world.send(stage.nodes[stream.from], &order);
        }
        let wait = match traffic.pace {
            Pace::AtOnce => return None,
            Pace::Every(interval) => interval,
            Pace::Poisson(mean) => exponential(&mut self.rng, mean),
        };
        due(traffic, stream, stage.now().saturating_add(wait))
    }
}

fn due(traffic: &Traffic, stream: Stream, at: Duration) -> Option<(Duration, Stream)> {
    let goes_on =
        traffic.end.is_none_or(|end| at <= end) && traffic.count.is_none_or(|count| stream.sent < count);
    goes_on.then_some((at, stream))
}
