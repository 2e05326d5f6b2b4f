//! The distribution of a run's delays, as cumulative curves.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use super::limits::{CURVE_POINTS, thin};
use crate::experiment::Results;

/// Delays in seconds, each with the number of messages up to and including it.
type Curve = Vec<(f64, usize)>;

#[derive(Serialize)]
pub(super) struct Delays {
    all: Curve,
    /// Of every message that had a path, whether or not it arrived.
    least: Curve,
    /// By level.
    priorities: [Curve; Priority::ALL.len()],
}

impl Delays {
    pub(super) fn new(results: &Results) -> Self {
        let messages = || results.messages.iter();
        Self {
            all: curve(messages().filter_map(|message| message.delay)),
            least: curve(messages().filter_map(|message| message.least_delay)),
            priorities: Priority::ALL.map(|priority| {
                curve(messages().filter_map(|message| message.delay.filter(|_| message.priority == priority)))
            }),
        }
    }
}

fn curve(delays: impl Iterator<Item = Duration>) -> Curve {
    let mut delays: Vec<_> = delays.collect();
    delays.sort_unstable();
    thin(&delays, CURVE_POINTS).map(|(index, delay)| (delay.as_secs_f64(), index + 1)).collect()
}
