//! `waypost dead`: listing, showing, retrying and purging this site's dead letters.

use bytesize::ByteSize;
use waypost_doors::json::{DeadLetter, DeadMessage};
use waypost_mcl::{MessageId, QueueName, Which};

use super::Target;
use super::report::{Report, age, columns, table};
use crate::terminal::printable;

const EXAMPLES: &str = "\
Examples:
  waypost dead list
  waypost dead show $id --json | jq -r .body
  waypost dead retry --queue orders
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
        #[command(flatten)]
        report: Report,
    },
    /// Show a dead letter with its headers and body
    Show {
        /// The message's id
        id: MessageId,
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
    /// All dead letters
    #[arg(long, group = "which")]
    all: bool,
    #[command(flatten)]
    report: Report,
}

impl Selection {
    fn which(&self) -> Which {
        match &self.queue {
            Some(queue) => Which::Queue(queue.clone()),
            None if self.all => Which::All,
            None => Which::Ids(self.ids.clone()),
        }
    }
}

impl Dead {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::List { queue, report } => {
                let which = queue.map_or(Which::All, Which::Queue);
                let letters = report.ask(target, |client| client.dead_letters(which)).await?;
                let entries: Vec<_> = letters.iter().map(DeadLetter::from).collect();
                report.show(&entries, || describe_all(&entries)).await
            }
            Action::Show { id, report } => {
                let (letter, message) = report.ask(target, |client| client.dead_letter(&id)).await?;
                let shown = DeadMessage::of(&letter, &message);
                report.show(&shown, || describe_one(&shown)).await
            }
            Action::Retry(it) => {
                it.report.count(target, |client| client.retry_dead(it.which()), "sent again").await
            }
            Action::Purge(it) => {
                it.report.count(target, |client| client.purge_dead(it.which()), "removed").await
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
