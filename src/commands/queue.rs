//! `waypost queue`: listing, looking into, emptying and removing this site's queues.

use std::collections::BTreeMap;

use waypost_doors::parse::local_queue;
use waypost_mcl::{Client, QueueName, QueueStatus};

use super::Target;
use super::peek::Peek;
use super::recv::{group_name, in_group};
use super::report::{Report, age, table};
use super::status::describe_queues;

/// List, look into, empty or remove this site's queues
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost queue list\n  waypost queue peek orders\n  waypost queue purge readings\n  waypost queue delete ordres"
)]
pub(crate) struct Queue {
    #[command(subcommand)]
    action: QueueAction,
}

#[derive(clap::Subcommand)]
enum QueueAction {
    /// List the queues, with the number of messages in each
    List {
        /// Also show each queue's consumers, and for how long its messages have gone unread
        #[arg(long)]
        health: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Show the start of each message that is ready, without consuming any or moving a group
    Peek(Peek),
    /// Remove every message from a queue, including leased ones; any requests among them fail
    Purge(OneQueue),
    /// Purge a queue, and remove it
    Delete(OneQueue),
}

#[derive(clap::Args)]
struct OneQueue {
    /// A queue at this site
    #[arg(value_parser = local_queue)]
    queue: QueueName,
    /// Act only on this consumer group of a stream; purging a group moves it to the end of the stream
    #[arg(long, value_name = "G", value_parser = group_name)]
    group: Option<String>,
    #[command(flatten)]
    report: Report,
}

impl Queue {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            QueueAction::Peek(peek) => peek.run(target).await,
            QueueAction::List { health: true, report } => list_with_health(target, &report).await,
            QueueAction::List { health: false, report } => {
                let queues = report.ask(target, Client::status).await?.queues;
                report.show(&queues, || describe_queues(&queues)).await
            }
            QueueAction::Purge(it) => {
                let name = in_group(&it.queue, it.group.as_deref())?;
                it.report.count(target, |client| client.purge_queue(name), "removed").await
            }
            QueueAction::Delete(it) => {
                let name = in_group(&it.queue, it.group.as_deref())?;
                let done = if name.group().is_some() {
                    "left unread by the group"
                } else {
                    "removed with the queue"
                };
                it.report.count(target, |client| client.delete_queue(name), done).await
            }
        }
    }
}

async fn list_with_health(target: &Target, report: &Report) -> anyhow::Result<()> {
    let ask = async |client: &Client| {
        let timeout = report.wait.timeout;
        Ok((client.status().timeout(timeout).await?.queues, client.checkup().timeout(timeout).await?.queues))
    };
    let (queues, figures) = report.wait.connected(target, ask).await?;
    let figures =
        BTreeMap::from_iter(figures.iter().map(|it| (&it.name, (it.consumers, it.unread_s, it.full))));
    let health = |queue: &QueueStatus| figures.get(&queue.name).copied().unwrap_or_default();
    let entry = |queue| {
        let (mut entry, (consumers, unread_s, full)) = (serde_json::json!(queue), health(queue));
        (entry["consumers"], entry["unread_s"], entry["full"]) =
            (consumers.into(), unread_s.into(), full.into());
        entry
    };
    let row = |it: &QueueStatus| {
        let (consumers, unread_s, full) = health(it);
        let [ready, leased, delayed, consumers] =
            [it.ready, it.leased, it.delayed, consumers].map(|n| n.to_string());
        let unread = if unread_s == 0 { "-".into() } else { age(unread_s) };
        [
            it.name.to_string(),
            ready,
            leased,
            delayed,
            consumers,
            unread,
            if full { "yes" } else { "no" }.into(),
        ]
    };
    let header = ["QUEUE", "READY", "LEASED", "DELAYED", "CONSUMERS", "UNREAD FOR", "FULL"];
    let describe = || table(header, queues.iter().map(row), "No queue has been used yet.");
    report.show(&Vec::from_iter(queues.iter().map(entry)), describe).await
}
