//! The health rules about the site's queues and their consumers.

use std::time::Duration;

use waypost_config::settings::SESSION_QUEUES;
use waypost_mcl::health::{Finding, QueueFigures, Stall};

use super::facts::{Facts, UNEXPLAINED_FACTOR, counted};
use crate::time::roughly;

/// Reports the problems of every queue, starting with the queue that has the most messages ready.
pub(super) fn queues(facts: &Facts) -> Vec<Finding> {
    let limit = facts.tx.settings.trouble_after;
    let mut queues = Vec::from_iter(&facts.queues);
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.ready));
    let unread =
        |it: &QueueFigures| unread(it, limit).filter(|_| !it.name.as_str().starts_with(SESSION_QUEUES));
    let findings = |it| [stalled_consumer(it), failed_filter(it), unread(it).or_else(|| full(it))];
    queues.into_iter().flat_map(findings).flatten().collect()
}

fn unread(queue: &QueueFigures, trouble_after: Duration) -> Option<Finding> {
    let (name, time) = (&queue.name, Duration::from_secs(queue.unread_s));
    let limit = if queue.consumers == 0 { trouble_after } else { trouble_after * UNEXPLAINED_FACTOR };
    if queue.ready == 0 || time < limit {
        return None;
    }
    let waiting = format!("{} waiting for {}", counted(queue.ready, "message"), roughly(time));
    if queue.consumers == 0 {
        let full = if queue.full { ", and the queue is full" } else { "" };
        let problem = format!("nobody reads the queue {name}: {waiting}{full}");
        let delete = format!("`waypost queue delete {name}` deletes the queue and its messages");
        let remedy = format!("start its consumer; if the name is a mistake, {delete}");
        return Some(Finding::warning("queue-unread", problem, remedy));
    }
    let consumers = counted(queue.consumers, "consumer");
    let problem = format!("the queue {name} has {consumers}, but nothing is taken: {waiting}");
    let remedy = "check whether a consumer has hung, or has a filter that matches none of the messages";
    Some(Finding::warning("queue-unread", problem, remedy))
}

fn full(QueueFigures { name, full, .. }: &QueueFigures) -> Option<Finding> {
    full.then(|| {
        let problem = format!("the queue {name} is full, so its senders must wait");
        let remedy = format!("add consumers, or raise `max_messages` or `max_bytes` in [queue.\"{name}\"]");
        Finding::warning("queue-full", problem, remedy)
    })
}

fn stalled_consumer(queue: &QueueFigures) -> Option<Finding> {
    let Stall { stalled_s, held, taken_back } = queue.stalled?;
    let time = roughly(Duration::from_secs(stalled_s));
    let mut problem = format!("a consumer of the queue {} has made no progress for {time}", queue.name);
    if taken_back > 0 {
        problem += &format!("; the queue took back {}", counted(taken_back, "prefetched message"));
    }
    if held > 0 {
        problem += &format!("; the consumer may still be working on {}", counted(held, "message"));
    }
    let remedy = "check whether its process is suspended or has hung; once it exits, its messages are \
                  delivered again";
    Some(Finding::warning("consumer-stalled", problem, remedy))
}

fn failed_filter(QueueFigures { name, unjudged, .. }: &QueueFigures) -> Option<Finding> {
    unjudged.then(|| {
        let problem = format!("the queue {name} has messages too large or complex for a consumer's filter");
        let remedy = format!("take them with `waypost recv {name}`, and filter on a header, not the body");
        Finding::warning("filter-unjudged", problem, remedy)
    })
}
