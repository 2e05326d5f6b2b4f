//! `waypost dead`: listing, showing, retrying and purging this site's dead letters.

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;
use waypost_doors::json::{DeadLetter, DeadMessage};
use waypost_mcl::{Address, Client, MessageId, Query, QueueName, Which};

use super::Target;
use super::large::print_body;
use super::report::{Report, age, columns, table};
use crate::terminal::printable;

const EXAMPLES: &str = "\
Examples:
  waypost dead list
  waypost dead show $id --json | jq -r .body
  waypost dead retry --queue orders
  waypost dead retry --match 'expired'
  waypost dead purge --all";

/// List, show, retry or remove dead letters: messages that have permanently failed at this site
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Dead {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the dead letters, each with its cause
    List {
        /// Only the dead letters that were sent to this queue
        #[arg(long, value_name = "Q")]
        queue: Option<QueueName>,
        /// Only those that have this text in their id, address or cause, in any letter case
        #[arg(long = "match", value_name = "TEXT", allow_hyphen_values = true)]
        words: Option<String>,
        /// Only the newest N, the newest first; the JSON is then {"total": ..., "newest": [...]}
        #[arg(long, value_name = "N")]
        newest: Option<usize>,
        #[command(flatten)]
        report: Report,
    },
    /// Show a dead letter with its headers and body
    Show {
        /// The message's id
        id: MessageId,
        /// Of a message that failed at several addresses, show the copy for this one
        #[arg(long, value_name = "ADDRESS")]
        to: Option<Address>,
        /// Print the exact bytes of the body, and nothing else
        #[arg(long, conflicts_with = "json")]
        body: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Send dead letters again, with their original ids and a new time to live
    ///
    /// A request is resent as a plain message, because its caller has already been told that it failed.
    Retry(Selection),
    /// Remove dead letters permanently
    Purge(Selection),
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true)))]
struct Selection {
    /// The ids of the dead letters
    #[arg(value_name = "ID", group = "which")]
    ids: Vec<MessageId>,
    /// All dead letters that were sent to this queue
    #[arg(long, value_name = "Q", group = "which")]
    queue: Option<QueueName>,
    /// All dead letters that have this text in their id, address or cause, in any letter case
    #[arg(long = "match", value_name = "TEXT", allow_hyphen_values = true, group = "which", value_parser = NonEmptyStringValueParser::new())]
    words: Option<String>,
    /// All dead letters
    #[arg(long, group = "which")]
    all: bool,
    /// Of those, only the copies that were sent to this address
    #[arg(long, value_name = "ADDRESS")]
    to: Option<Address>,
    #[command(flatten)]
    report: Report,
}

impl Selection {
    fn which(&self) -> Which {
        match &self.queue {
            Some(queue) => Which::Queue(queue.clone()),
            None if self.all || self.words.is_some() => Which::All,
            None => Which::Ids(self.ids.clone()),
        }
    }

    /// Acts on the selection with `whole`, or with `copies` if the selection must first be narrowed here.
    async fn act(
        &self,
        target: &Target,
        whole: fn(&Client, Which) -> Query<u64>,
        copies: fn(&Client, &[waypost_mcl::DeadLetter]) -> Query<u64>,
        done: &str,
    ) -> anyhow::Result<()> {
        if self.to.is_none() && self.words.is_none() {
            return self.report.count(target, |client| whole(client, self.which()), done).await;
        }
        let mut letters = list(target, &self.report, self.which(), self.words.as_deref()).await?;
        letters.retain(|letter| self.to.as_ref().is_none_or(|to| letter.to == *to));
        self.report.count(target, |client| copies(client, &letters), done).await
    }
}

async fn list(
    target: &Target,
    report: &Report,
    which: Which,
    words: Option<&str>,
) -> anyhow::Result<Vec<waypost_mcl::DeadLetter>> {
    let mut letters = report.ask(target, |client| client.dead_letters(which)).await?;
    if let Some(words) = words.map(str::to_lowercase) {
        let text = |DeadLetter { id, to, cause, .. }| format!("{id} {to} {cause}").to_lowercase();
        letters.retain(|letter| text(letter.into()).contains(&words));
    }
    Ok(letters)
}

impl Dead {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::List { queue, words, newest, report } => {
                let mut letters =
                    list(target, &report, queue.map_or(Which::All, Which::Queue), words.as_deref()).await?;
                let total = letters.len();
                let Some(newest) = newest else {
                    let entries = Vec::from_iter(letters.iter().map(DeadLetter::from));
                    return report.show(&entries, || describe_all(&entries)).await;
                };
                letters.reverse();
                letters.sort_by_key(|letter| letter.dead_for_s);
                let entries = Vec::from_iter(letters.iter().take(newest).map(DeadLetter::from));
                let describe =
                    || format!("{}\n\nThese are {} of {total}.", describe_all(&entries), entries.len());
                report.show(&json!({ "total": total, "newest": entries }), describe).await
            }
            Action::Show { id, to, body, report } => {
                let show = async |client: &Client| {
                    let query = to.map_or_else(|| client.dead_letter(&id), |to| client.dead_copy(&id, &to));
                    let (letter, message) = query.timeout(report.wait.timeout).await?;
                    if body {
                        return print_body(client, &message.content).await;
                    }
                    let shown = DeadMessage::of(&letter, &message);
                    report.show(&shown, || describe_one(&shown)).await
                };
                report.wait.connected(target, show).await
            }
            Action::Retry(it) => {
                it.act(target, Client::retry_dead, Client::retry_dead_copies, "sent again").await
            }
            Action::Purge(it) => {
                it.act(target, Client::purge_dead, Client::purge_dead_copies, "removed").await
            }
        }
    }
}

fn describe_all(entries: &[DeadLetter]) -> String {
    let row = |it: &DeadLetter| [it.id.clone(), it.to.clone(), age(it.dead_for_s), it.cause.clone()];
    table(["ID", "TO", "DEAD FOR", "CAUSE"], entries.iter().map(row), "No dead letters.")
}

fn describe_one(shown @ DeadMessage { letter: entry, body }: &DeadMessage) -> String {
    let row = |name: &str, value: &str| [name.to_owned(), printable(value)];
    let mut rows = vec![
        row("id", &entry.id),
        row("to", &entry.to),
        row("priority", entry.priority),
        row("dead for", &age(entry.dead_for_s)),
        row("cause", &entry.cause),
    ];
    rows.extend(body.sent.as_deref().map(|time| row("sent", time)));
    rows.extend(body.event_time.as_deref().map(|time| row("event time", time)));
    rows.extend(body.topic.map(|topic| row("topic", topic)));
    rows.extend(body.offset.map(|offset| row("offset", &offset.to_string())));
    rows.extend(body.order_key.map(|key| row("order key", key)));
    rows.extend(body.headers.iter().map(|(name, value)| row("header", &format!("{name}={value}"))));
    if body.is_base64() {
        rows.push(row("encoding", "base64"));
    }
    let Some(text) = &body.body else {
        rows.push(row("size", &ByteSize(shown.letter.size).to_string()));
        return columns(rows);
    };
    let lines: Vec<_> = text.lines().map(printable).collect();
    format!("{}\n\n{}", columns(rows), lines.join("\n"))
}
