//! What counts as trouble with a site's queues and their consumers.

use std::time::Duration;

use waypost_mcl::health::{Finding, QueueFigures, Stall};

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
    queues.into_iter().flat_map(|queue| [stalled(queue), unjudged(queue), finding(queue)]).flatten().collect()
}

fn stalled(queue: &QueueFigures) -> Option<Finding> {
    let Stall { stalled_s, held, taken_back } = queue.stalled?;
    let time = roughly(Duration::from_secs(stalled_s));
    let mut problem = format!("a consumer of the queue {} has stood still for {time}", queue.name);
    if taken_back > 0 {
        problem += &format!("; it has lost {} that it had prefetched", counted(taken_back, "message"));
    }
    if held > 0 {
        problem += &format!("; it holds {} that it may be working on", counted(held, "message"));
    }
    let remedy =
        "see whether its process is suspended or hangs; once it ends, all that it holds is delivered again";
    Some(Finding::warning("consumer-stalled", problem, remedy))
}

fn unjudged(queue: &QueueFigures) -> Option<Finding> {
    let name = &queue.name;
    queue.unjudged.then(|| {
        Finding::warning(
            "filter-unjudged",
            format!("a consumer's filter has left messages in the queue {name} that are too large or complex to judge"),
            format!("take them with `waypost recv {name}`, and have the filter read a header in place of the body"),
        )
    })
}
