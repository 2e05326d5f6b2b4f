//! What the links to one neighbour offer at each level of priority.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::record::Outages;

/// The levels of priority, of which 0 is the least urgent. A link may keep the lower ones off.
pub const LEVELS: usize = 5;

/// The level that every link allows.
pub(crate) const TOP: usize = LEVELS - 1;

/// The links to a neighbour that allow one level, taken as one link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grade {
    pub(crate) cost: u32,
    pub(crate) down_since: Option<Time>,
    pub(crate) outages: Outages,
}

/// The same, as a record has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GradeState {
    pub(crate) cost: u32,
    /// How long it had been down when the record was made. A length of time, unlike a date, means the same at
    /// every site.
    pub(crate) down_for: Option<Duration>,
    pub(crate) outages: Outages,
}

impl Grade {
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

    pub(crate) fn state(&self, now: Time) -> GradeState {
        GradeState {
            cost: self.cost,
            down_for: self.down_since.map(|since| now.since(since)),
            outages: self.outages,
        }
    }
}

impl GradeState {
    /// What a site makes of it in a later epoch, in which the link has not yet been up.
    pub(crate) fn adopted(self, now: Time, made: Time) -> Grade {
        let down_since = Some(self.down_for.map_or(now, |down_for| made - down_for));
        Grade { cost: self.cost, down_since, outages: self.outages }
    }
}
