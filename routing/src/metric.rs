//! The metric of an adjacency at one priority level: its cost, its state and its history of outages.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::record::Outages;

/// The number of priority levels. Level 0 is the least urgent, and a link may exclude the lower levels.
pub const LEVELS: usize = 5;

/// The level that every link allows.
pub(crate) const TOP: usize = LEVELS - 1;

/// The links to one neighbour that allow one priority level, treated as a single link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Metric {
    pub(crate) cost: u32,
    pub(crate) down_since: Option<Time>,
    pub(crate) outages: Outages,
}

/// A [`Metric`] as it is written in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordedMetric {
    pub(crate) cost: u32,
    /// How long the link had been down when the record was made. A duration, unlike a date, means the same at every
    /// site.
    pub(crate) down_for: Option<Duration>,
    pub(crate) outages: Outages,
}

impl Metric {
    pub(crate) fn new() -> Self {
        Self { cost: 1, down_since: None, outages: Outages::default() }
    }

    pub(crate) fn up(&mut self, now: Time, cost: u32) {
        if let Some(since) = self.down_since.take() {
            self.outages.add(now.since(since));
        }
        self.cost = cost;
    }

    pub(crate) fn down(&mut self, now: Time) {
        self.down_since.get_or_insert(now);
    }

    pub(crate) fn state(&self, now: Time) -> RecordedMetric {
        RecordedMetric {
            cost: self.cost,
            down_for: self.down_since.map(|since| now.since(since)),
            outages: self.outages,
        }
    }
}

impl RecordedMetric {
    /// The metric with which a site resumes in a later epoch, given a record made at `made`. The link counts as down
    /// until it comes up again.
    pub(crate) fn adopted(self, now: Time, made: Time) -> Metric {
        let down_since = Some(self.down_for.map_or(now, |down_for| made - down_for));
        Metric { cost: self.cost, down_since, outages: self.outages }
    }
}
