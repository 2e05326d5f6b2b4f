//! `waypost queue peek`: shows the messages that are ready in a queue, without consuming them.

use std::time::Duration;

use anyhow::bail;
use bytesize::ByteSize;
use futures_util::TryStreamExt;
use serde_json::Value;
use waypost_doors::json;
use waypost_mcl::{Client, Consumer, Delivery, Error, MessageId};

use super::Target;
use super::large::print_body;
use super::recv::Source;
use super::report::{Report, table};
use crate::terminal::printable;

/// The most bytes of a body in the JSON, and the most characters of it in the table.
const PREVIEW_BYTES: usize = 16 << 10;
const PREVIEW_CHARACTERS: usize = 60;

#[derive(clap::Args)]
pub(super) struct Peek {
    #[command(flatten)]
    source: Source,
    /// Show at most this many messages
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: u16,
    /// Print the whole body of the message with this id, and nothing else
    #[arg(long, value_name = "ID", conflicts_with_all = ["count", "json"])]
    body: Option<MessageId>,
    #[command(flatten)]
    report: Report,
}

impl Peek {
    pub(super) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.report.wait.connected(target, async |client| self.peek(client).await).await
    }

    async fn peek(&self, client: &Client) -> anyhow::Result<()> {
        let name = self.source.queue();
        // A consumer would create the queue.
        if client
            .status()
            .timeout(self.report.wait.timeout)
            .await?
            .queues
            .iter()
            .all(|queue| queue.name != name.without_group())
        {
            bail!("this site has no queue \"{name}\"; see `waypost queue list`");
        }
        let limit = self.body.is_none().then_some(self.count.into());
        let mut messages = self.source.consume(client)?.peek().count(limit).timeout(Duration::ZERO).await?;
        let mut previews = Vec::new();
        while let Some(delivery) = next(&mut messages).await? {
            match &self.body {
                Some(id) if *id == delivery.message().id => {
                    return print_body(client, &delivery.message().content).await;
                }
                Some(_) => {}
                None => {
                    previews.push(serde_json::to_value(json::Delivery::preview(&delivery, PREVIEW_BYTES))?)
                }
            }
        }
        if let Some(id) = &self.body {
            bail!("the message {id} is not ready in \"{name}\"; a consumer may have taken it");
        }
        let describe = || {
            table(
                ["ID", "PRIORITY", "SIZE", "BODY"],
                previews.iter().map(row),
                "No matching message is ready.",
            )
        };
        self.report.show(&previews, describe).await
    }
}

async fn next(messages: &mut Consumer) -> Result<Option<Delivery>, Error> {
    match messages.try_next().await {
        Err(Error::TimedOut) => Ok(None),
        next => next,
    }
}

fn row(preview: &Value) -> [String; 4] {
    let text = |key: &str| preview[key].as_str().unwrap_or_default();
    let start = match text("encoding") {
        "utf8" => printable(&String::from_iter(text("body").chars().take(PREVIEW_CHARACTERS))),
        _ => "(large, or not text)".into(),
    };
    [
        text("id").into(),
        text("priority").into(),
        ByteSize(preview["size"].as_u64().unwrap_or(0)).to_string(),
        start,
    ]
}
