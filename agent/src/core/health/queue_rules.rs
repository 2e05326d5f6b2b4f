//! What counts as trouble with a site's queues and their consumers.

use std::time::Duration;

use waypost_mcl::health::{Finding, QueueFigures};

use super::roughly;
use super::rules::{BENEFIT_OF_DOUBT, Facts, counted};

pub(super) fn queues(facts: &Facts) -> Vec<Finding> {
    let finding = |queue: &QueueFigures| {
        let (name, time) = (&queue.name, Duration::from_secs(queue.unread_s));
        let waiting = format!("{} waiting for {}", counted(queue.ready, "message"), roughly(time));
        let (kind, problem, remedy) = match queue.consumers {
            0 if queue.ready > 0 && time >= facts.patience() => (
                "queue-unread",
                format!(
                    "nobody reads the queue {name}: {waiting}{}",
                    if queue.full { ", and it is full" } else { "" }
                ),
                format!(
                    "start its consumer; if the name is a mistake, `waypost queue delete {name}` removes it"
                ),
            ),
            consumers if queue.ready > 0 && time >= facts.patience() * BENEFIT_OF_DOUBT => (
                "queue-unread",
                format!(
                    "the queue {name} has {}, but nothing is taken: {waiting}",
                    counted(consumers, "consumer")
                ),
                "see whether a consumer hangs, or its filter passes these messages over".into(),
            ),
            _ if queue.full => (
                "queue-full",
                format!("the queue {name} is full, so its senders must wait"),
                format!("add consumers, or raise its limits in [queue.{name}]"),
            ),
            _ => return None,
        };
        Some(Finding::warning(kind, problem, remedy))
    };
    let mut queues = Vec::from_iter(&facts.queues);
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.ready));
    queues.into_iter().filter_map(finding).collect()
}
