//! The report's lists of the slowest messages and the undelivered ones, each with the sites that it reached and its
//! wait at each.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use super::limits::{JOURNEYS, JOURNEYS_PER_PAIR, STOPS};
use crate::experiment::{Fate, MessageResult, Results};

#[derive(Serialize)]
pub(super) struct Journeys {
    /// Delivered messages, the slowest first.
    slowest: Vec<Journey>,
    /// Undelivered messages: the lost ones first, and then the oldest.
    missing: Vec<Journey>,
    per_pair: usize,
}

#[derive(Serialize)]
struct Journey {
    from: usize,
    to: usize,
    priority: Priority,
    size: usize,
    sent: f64,
    fate: Fate,
    delay: Option<f64>,
    least_delay: Option<f64>,
    stops: Vec<Stop>,
    total_stops: usize,
}

/// A site's index, when the message reached that site, and how long it then took to reach the next site or to end.
#[derive(Serialize)]
struct Stop(usize, f64, f64);

impl Journeys {
    pub(super) fn new(results: &Results) -> Self {
        let (mut slowest, mut missing): (Vec<_>, Vec<_>) =
            results.messages.iter().partition(|message| message.fate == Fate::Delivered);
        slowest.sort_by_key(|message| Reverse(message.delay));
        missing.sort_by_key(|message| message.fate != Fate::Lost);
        Self {
            slowest: pick(slowest, results.ended),
            missing: pick(missing, results.ended),
            per_pair: JOURNEYS_PER_PAIR,
        }
    }
}

fn pick(messages: Vec<&MessageResult>, ended: Duration) -> Vec<Journey> {
    let mut pairs = BTreeMap::new();
    let is_within_pair_limit = |message: &&MessageResult| {
        let seen = pairs.entry((message.from, message.to)).or_insert(0);
        *seen += 1;
        *seen <= JOURNEYS_PER_PAIR
    };
    messages
        .into_iter()
        .filter(is_within_pair_limit)
        .take(JOURNEYS)
        .map(|one| Journey::new(one, ended))
        .collect()
}

impl Journey {
    fn new(message: &MessageResult, ended: Duration) -> Self {
        let visits = &message.visits;
        let end = message.delay.map_or(ended, |delay| message.sent + delay);
        let wait = |nth: usize| visits.get(nth + 1).map_or(end, |next| next.0).saturating_sub(visits[nth].0);

        let mut kept: Vec<_> = (0..visits.len()).collect();
        kept.sort_by_key(|&nth| Reverse((nth == 0 || nth + 1 == visits.len(), wait(nth))));
        kept.truncate(STOPS);
        kept.sort_unstable();
        let stop = |nth: usize| Stop(visits[nth].1, visits[nth].0.as_secs_f64(), wait(nth).as_secs_f64());

        Self {
            from: message.from,
            to: message.to,
            priority: message.priority,
            size: message.size,
            sent: message.sent.as_secs_f64(),
            fate: message.fate,
            delay: message.delay.as_ref().map(Duration::as_secs_f64),
            least_delay: message.least_delay.as_ref().map(Duration::as_secs_f64),
            stops: kept.into_iter().map(stop).collect(),
            total_stops: visits.len(),
        }
    }
}
