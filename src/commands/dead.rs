//! `waypost dead`.

use bytesize::ByteSize;
use serde::Serialize;
use waypost_mcl::{DeadLetter, Failure, MessageId, Priority, QueueName, Which};

use super::Target;
use super::printing::Body;
use super::report::{Report, age, columns, table};
use crate::terminal::printable;

const EXAMPLES: &str = "\
Examples:
  waypost dead list
  waypost dead show $id --json | jq -r .body
  waypost dead retry --queue orders
  waypost dead purge --all";

/// List, show, retry or remove the messages that failed for good at this site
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
        /// Only those that were sent to this queue
        #[arg(long, value_name = "Q")]
        queue: Option<QueueName>,
        #[command(flatten)]
        report: Report,
    },
    /// Show a dead letter with its headers and body
    Show {
        /// Its id
        id: MessageId,
        #[command(flatten)]
        report: Report,
    },
    /// Send dead letters again, under their own ids and with a fresh time to live
    ///
    /// A request has had its one outcome, so it goes as a plain message.
    Retry(Chosen),
    /// Remove dead letters for good
    Purge(Chosen),
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true)))]
struct Chosen {
    /// Their ids
    #[arg(value_name = "ID", group = "which")]
    ids: Vec<MessageId>,
    /// All that were sent to this queue
    #[arg(long, value_name = "Q", group = "which")]
    queue: Option<QueueName>,
    /// All of them
    #[arg(long, group = "which")]
    all: bool,
    #[command(flatten)]
    report: Report,
}

impl Chosen {
    fn which(&self) -> Which {
        match &self.queue {
            Some(queue) => Which::Queue(queue.clone()),
            None if self.all => Which::All,
            None => Which::Ids(self.ids.clone()),
        }
    }
}

/// A dead letter as `--json` prints it.
#[derive(Serialize)]
struct Entry {
    id: String,
    from: String,
    to: String,
    priority: Priority,
    size: u64,
    kind: &'static str,
    cause: String,
    dead_for_s: u64,
}

impl From<&DeadLetter> for Entry {
    fn from(letter: &DeadLetter) -> Self {
        Self {
            id: letter.id.to_string(),
            from: letter.id.origin().to_string(),
            to: letter.to.to_string(),
            priority: letter.priority,
            size: letter.size,
            kind: kind(&letter.cause),
            cause: letter.cause.to_string(),
            dead_for_s: letter.dead_for_s,
        }
    }
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    entry: Entry,
    #[serde(flatten)]
    body: Body<'a>,
}

fn kind(cause: &Failure) -> &'static str {
    match cause {
        Failure::Rejected(_) => "rejected",
        Failure::Expired => "expired",
        Failure::Cancelled => "cancelled",
        Failure::Exhausted(_) => "exhausted",
        Failure::NoSuchQueue => "no-such-queue",
        Failure::Dropped => "dropped",
        Failure::Purged => "purged",
        _ => "other",
    }
}

impl Dead {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::List { queue, report } => {
                let which = queue.map_or(Which::All, Which::Queue);
                let letters = report.ask(target, |client| client.dead_letters(which)).await?;
                let entries: Vec<_> = letters.iter().map(Entry::from).collect();
                report.show(&entries, || describe_all(&entries)).await
            }
            Action::Show { id, report } => {
                let (letter, message) = report.ask(target, |client| client.dead_letter(&id)).await?;
                let shown = Shown { entry: Entry::from(&letter), body: Body::of(&message, false) };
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

fn describe_all(entries: &[Entry]) -> String {
    let row = |it: &Entry| [it.id.clone(), it.to.clone(), age(it.dead_for_s), it.cause.clone()];
    table(["ID", "TO", "DEAD FOR", "CAUSE"], entries.iter().map(row), "No dead letters.")
}

fn describe_one(Shown { entry, body }: &Shown) -> String {
    let row = |name: &str, value: &str| [name.to_owned(), printable(value)];
    let mut rows = vec![
        row("id", &entry.id),
        row("to", &entry.to),
        row("priority", entry.priority.as_str()),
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
        rows.extend(body.size.map(|size| row("size", &ByteSize(size).to_string())));
        return columns(rows);
    };
    let lines: Vec<_> = text.lines().map(printable).collect();
    format!("{}\n\n{}", columns(rows), lines.join("\n"))
}
