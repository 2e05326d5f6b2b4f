//! `waypost outbox`, `queue` and `replies`: listing and cleaning up what this site stores.

use std::collections::BTreeMap;

use waypost_doors::json;
use waypost_doors::parse::local_queue;
use waypost_mcl::{Client, KeptReply, MessageId, QueueName, QueueStatus, SiteName, Which};

use super::Target;
use super::peek::Peek;
use super::recv::{group_name, in_group};
use super::report::{Report, age, describe_destinations, describe_queues, table};
use super::trace::state_name;
use crate::exit::Exit;
use crate::terminal::say;

/// List the messages that are waiting for other sites, or redirect this site's own
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost outbox list\n  waypost outbox redirect qh hq    # a mistyped site"
)]
pub(crate) struct Outbox {
    #[command(subcommand)]
    action: OutboxAction,
}

#[derive(clap::Subcommand)]
enum OutboxAction {
    /// List each destination, with the age of its oldest message and the time since a message last moved
    List(Report),
    /// Redirect this site's unconfirmed messages from a mistyped or retired site to another site
    ///
    /// The messages keep their ids. A message that had already reached SITE may be processed at both sites.
    Redirect {
        /// The original destination
        site: SiteName,
        /// The new destination, which must be on this site's map
        new_site: SiteName,
        #[command(flatten)]
        report: Report,
    },
}

impl Outbox {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            OutboxAction::List(report) => {
                let destinations = report.ask(target, Client::status).await?.destinations;
                report.show(&destinations, || describe_destinations(&destinations)).await
            }
            OutboxAction::Redirect { site, new_site, .. } if site == new_site => {
                Err(Exit::Usage.because(format!("both sites are {site}; name another as NEW_SITE")))
            }
            OutboxAction::Redirect { site, new_site, report } => {
                let count = report.ask(target, |client| client.redirect(&site, &new_site)).await?;
                if count > 0 {
                    say(format!("any message that had already reached {site} may be served at both sites"));
                }
                report.show_count(count, &format!("redirected to {new_site}")).await
            }
        }
    }
}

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

/// List or forget the requests whose replies this site keeps for `waypost poll`
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost replies list\n  waypost replies forget $id")]
pub(crate) struct Replies {
    #[command(subcommand)]
    action: RepliesAction,
}

#[derive(clap::Subcommand)]
enum RepliesAction {
    /// List the requests, each with its state and whether its reply has been read
    List(Report),
    /// Forget requests and their replies; this does not cancel a request that is still in transit
    #[command(group(clap::ArgGroup::new("which").required(true)))]
    Forget {
        /// The ids of the requests
        #[arg(value_name = "ID", group = "which")]
        ids: Vec<MessageId>,
        /// All requests
        #[arg(long, group = "which")]
        all: bool,
        #[command(flatten)]
        report: Report,
    },
}

impl Replies {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            RepliesAction::List(report) => {
                let replies = report.ask(target, Client::replies).await?;
                let row = |it: &KeptReply| {
                    [it.id.to_string(), state_name(it.state), if it.read { "yes" } else { "no" }.to_owned()]
                };
                let describe =
                    || table(["ID", "STATE", "READ"], replies.iter().map(row), "No replies are kept.");
                report.show(&Vec::from_iter(replies.iter().map(json::kept_reply)), describe).await
            }
            RepliesAction::Forget { ids, all, report } => {
                let target = &if ids.iter().any(MessageId::is_of_order) {
                    target.administering()
                } else {
                    target.clone()
                };
                let which = if all { Which::All } else { Which::Ids(ids) };
                report.count(target, |client| client.forget_replies(which), "forgotten").await
            }
        }
    }
}
