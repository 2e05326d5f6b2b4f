//! The distribution of a run's delays, as cumulative curves for the report's delay chart.

use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use super::limits::{CURVE_POINTS, thin};
use crate::experiment::Results;

/// Points of a cumulative distribution: a delay in seconds, and the number of messages with at most that delay.
type Curve = Vec<(f64, usize)>;

#[derive(Serialize)]
pub(super) struct Delays {
    all: Curve,
    /// The least possible delays of all messages that had a path, whether or not they arrived.
    least: Curve,
    /// The delays for each priority, indexed by its level.
    priorities: [Curve; Priority::ALL.len()],
}

impl Delays {
    pub(super) fn new(results: &Results) -> Self {
        let messages = || results.messages.iter();
        Self {
            all: curve(messages().filter_map(|message| message.delay())),
            least: curve(messages().filter_map(|message| message.least_delay)),
            priorities: Priority::ALL.map(|priority| {
                curve(
                    messages().filter_map(|message| message.delay().filter(|_| message.priority == priority)),
                )
            }),
        }
    }
}

fn curve(delays: impl Iterator<Item = Duration>) -> Curve {
    let mut delays: Vec<_> = delays.collect();
    delays.sort_unstable();
    thin(&delays, CURVE_POINTS).map(|(index, delay)| (delay.as_secs_f64(), index + 1)).collect()
}
