//! The findings about messages that will not be delivered as they stand: those that are lost, and dead letters.

use waypost_mcl::Loss;
use waypost_mcl::health::Finding;

use super::rules::{Facts, counted};

/// The most runs of ids that a finding names.
const NAMED_RUNS: usize = 3;

pub(super) fn losses(facts: &Facts) -> Vec<Finding> {
    let finding = |loss: &Loss| {
        let Loss { from, to, queue, messages, ids } = loss;
        let is_origin = *from == facts.cx.site;
        let what = match queue {
            Some(queue) => format!("{} from {from} for {queue}@{to}", counted(*messages, "message")),
            None => format!("{} from {from} for callers at {to}", counted(*messages, "outcome")),
        };
        let how = if is_origin {
            format!("{to} had confirmed them, and its store was then restored, damaged or replaced")
        } else {
            format!("the store of this site or of {from} was restored, damaged or replaced")
        };
        let run = |[first, last]: &[_; 2]| {
            if first == last { format!("{first}") } else { format!("{first} to {last}") }
        };
        let mut named = Vec::from_iter(ids.iter().take(NAMED_RUNS).map(run)).join(", ");
        if !named.is_empty() {
            named = format!(" ({named}{})", if ids.len() > NAMED_RUNS { ", and more" } else { "" });
        }
        let action = match (queue, is_origin) {
            (None, _) => format!("the requests that {to} still awaited have failed as lost"),
            (Some(_), true) => {
                "`waypost losses list` has their ids; send again any that were not consumed first, \
                                under the same dedup ids if they had any"
                    .into()
            }
            (Some(_), false) => {
                format!("`waypost losses list` at {from} has the ids that it knows, to send again")
            }
        };
        let remedy = format!("{action}; then `waypost losses forget` ends this report");
        Finding::warning("messages-lost", format!("up to {what} are lost{named}: {how}"), remedy)
    };
    facts.status.losses.iter().map(finding).collect()
}

pub(super) fn dead_letters(facts: &Facts) -> Vec<Finding> {
    let (held, dropped) = (facts.status.dead, facts.status.expired_dropped);
    let held = (held > 0).then(|| {
        let remedy = "`waypost dead list` shows why; then `waypost dead retry` or `waypost dead purge`";
        Finding::warning("dead-letters", counted(held, "dead letter"), remedy)
    });
    let dropped = (dropped > 0).then(|| {
        Finding::warning(
            "expired-dropped",
            format!("the site was short of room, and dropped {}", counted(dropped, "expired message")),
            "have such messages consumed in time, or raise `max_bytes`; `waypost dead purge --all` ends this report",
        )
    });
    held.into_iter().chain(dropped).collect()
}
