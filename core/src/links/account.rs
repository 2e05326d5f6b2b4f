//! The stored account of one link: its policy, its bytes for each day, and what it has spent of its budget.
//!
//! A budget runs on the site's own clock, so a wrong date neither frees nor withholds any of it. The date only
//! decides to which day the bytes are added. `accounts.rs` owns the accounts, and decides when to save them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::survey::PathFigures;
use waypost_mcl::{LinkDay, LinkPolicy};
use waypost_routing::{Time, Timetable};

use super::history::History;
use crate::model::LinkId;
use crate::time::LEVELS;

/// How many days of use are kept: enough to check two monthly bills.
const DAYS: usize = 62;

/// The number of intervals into which a budget's period is divided. The bytes of one interval come back together.
const INTERVALS: u32 = 30;

/// The most bytes that a crash may leave uncounted on a link with no budget.
const MAX_UNSAVED: u64 = 256 << 20;

/// How long counts may stay unsaved. It is long so that keep-alives do not wear out a disk.
pub(super) const SAVE_WITHIN: Duration = Duration::from_secs(3600);

/// The bytes that were spent in one interval. They count against the budget until one period after `last`.
#[derive(Serialize, Deserialize)]
struct Spending {
    first: Time,
    last: Time,
    bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Account {
    pub(super) cost: u32,
    pub(super) policy: LinkPolicy,
    /// The configured addresses that have led to this link.
    pub(super) addresses: BTreeSet<String>,
    /// When the link last came up or went down.
    pub(super) since: Time,
    pub(super) days: VecDeque<LinkDay>,
    spending: VecDeque<Spending>,
    /// Whether the budget has run out, and too little has come back to be worth a connection.
    pub(super) is_spent: bool,
    #[serde(skip)]
    pub(super) connection: Option<LinkId>,
    #[serde(skip)]
    pub(super) timetable: Option<Arc<Timetable>>,
    /// The bytes that have been added since the account was last saved.
    #[serde(skip)]
    pub(super) unsaved: u64,
    /// The number of connections in this epoch.
    #[serde(skip)]
    pub(super) connections: u64,
    /// The bytes that have crossed the link in this epoch.
    #[serde(skip)]
    pub(super) bytes: u64,
    /// The part of `bytes` that was in frames of messages.
    #[serde(skip)]
    pub(super) message_bytes: u64,
    /// What has been measured of the link's path in this epoch.
    #[serde(skip)]
    pub(super) path: PathFigures,
    #[serde(skip)]
    pub(super) history: History,
}

impl Account {
    /// Adds bytes that have crossed the link. `by_priority` is the part of them that was in frames of messages.
    pub(super) fn add(&mut self, now: Time, date: Duration, bytes: u64, by_priority: [u64; LEVELS]) {
        let day = u32::try_from(date.as_secs() / 86_400).unwrap_or(u32::MAX);
        let index = self.days.iter().rposition(|known| known.day == day).unwrap_or_else(|| {
            self.days.drain(..self.days.len().saturating_sub(DAYS - 1));
            self.days.push_back(LinkDay { day, ..LinkDay::default() });
            self.days.len() - 1
        });
        let today = &mut self.days[index];
        today.bytes += bytes;
        today.by_priority.iter_mut().zip(by_priority).for_each(|(sum, bytes)| *sum += bytes);
        self.unsaved += bytes;
        self.bytes += bytes;
        self.message_bytes += by_priority.iter().sum::<u64>();

        let Some(budget) = self.policy.budget else { return };
        // This bounds the list, which grows so long only if the budget's period keeps changing.
        let is_full = self.spending.len() >= 2 * INTERVALS as usize;
        match self.spending.back_mut() {
            Some(spent) if is_full || now.since(spent.first) < budget.period / INTERVALS => {
                (spent.last, spent.bytes) = (now, spent.bytes + bytes);
            }
            _ => self.spending.push_back(Spending { first: now, last: now, bytes }),
        }
    }

    /// The bytes that are left of the budget, if the link has one.
    pub(super) fn budget_left(&self, now: Time) -> Option<u64> {
        let budget = self.policy.budget?;
        let counted = self.spending.iter().filter(|spent| now < spent.last + budget.period);
        Some(budget.bytes.get().saturating_sub(counted.map(|spent| spent.bytes).sum()))
    }

    /// Brings [`is_spent`](Self::is_spent) up to date. Returns whether it has changed.
    pub(super) fn review(&mut self, now: Time) -> bool {
        let period = self.policy.budget.map_or(Duration::ZERO, |budget| budget.period);
        self.spending.retain(|spent| now < spent.last + period);
        let needed = if self.is_spent { self.step() } else { 1 };
        let is_spent = self.budget_left(now).is_some_and(|left| left < needed);
        std::mem::replace(&mut self.is_spent, is_spent) != is_spent
    }

    /// When to review a budget that is used up: when some of it comes back, or sooner.
    ///
    /// The site's clock is stored only with a commit. Each review makes one, so that a restart does not lose the wait.
    pub(super) fn next_review(&self, now: Time) -> Option<Time> {
        let oldest = self.spending.front().filter(|_| self.is_spent)?;
        Some((oldest.last + self.policy.budget?.period).min(now + SAVE_WITHIN))
    }

    /// How many bytes are worth saving the account for, or reconnecting for: a hundredth of any budget.
    pub(super) fn step(&self) -> u64 {
        self.policy.budget.map_or(MAX_UNSAVED, |budget| budget.bytes.get().div_ceil(100))
    }
}
