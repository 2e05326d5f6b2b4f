//! `waypost subscribe`, `subscription` and `retained`: receiving publications. `publish` is in `send.rs`.

use std::num::NonZeroU64;

use serde_json::json;
use waypost_config::filter::Filter;
use waypost_doors::json;
use waypost_doors::parse::local_queue;
use waypost_mcl::{Client, Message, Pattern, QueueName};

use super::Target;
use super::connection::Wait;
use super::large;
use super::printing::{Encoding, Printer};
use super::recv::unescape;
use super::report::{Report, table};
use crate::exit::Exit;
use crate::terminal::{print, printable, say};

/// The options that select publications.
#[derive(clap::Args)]
struct Selection {
    /// A topic pattern: * matches one word, and a final # any number of words, as in 'prices.*.milk' or 'prices.#'
    pattern: Pattern,
    /// Only the publications that match this filter, such as "body.price < 20 AND header.shop = 'oslo'"
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<Filter>,
}

impl Selection {
    fn filter(&self) -> Option<String> {
        self.filter.as_ref().map(Filter::to_string)
    }
}

/// Print publications and retained values on matching topics, until interrupted
///
/// The subscription lasts only while the command runs, and takes effect at each publishing site once that site learns
/// of it. To miss nothing while no program is running, use `waypost subscription add`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost subscribe 'prices.#'
  waypost subscribe 'sensors.*' --where 'body.temp > 30' --json")]
pub(crate) struct Subscribe {
    #[command(flatten)]
    selection: Selection,
    /// Stop after this many publications; the exit status is 4 if --timeout comes first
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// What follows each body; \n, \r, \t, \0 and \\ are understood [default: \n]
    #[arg(long, value_name = "TEXT", value_parser = unescape, allow_hyphen_values = true, conflicts_with = "json")]
    delimiter: Option<String>,
    /// Print a line of JSON for each publication
    #[arg(long)]
    json: bool,
    /// How to encode bodies in JSON; a body that is not UTF-8 is always base64 [default: utf8]
    #[arg(long, requires = "json", ignore_case = true)]
    encoding: Option<Encoding>,
    #[command(flatten)]
    wait: Wait,
}

impl Subscribe {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let printer = Printer {
            limit: self.count.map(NonZeroU64::get),
            delimiter: Some(self.delimiter.unwrap_or_else(|| "\n".into())),
            json: self.json.then(|| self.encoding.unwrap_or(Encoding::Utf8)),
            save: None,
            lease: None,
            peek: false,
            timeout: self.wait.timeout,
        };
        let subscribe = async |client: &Client| {
            let mut consuming = client.subscribe(&self.selection.pattern);
            if let Some(filter) = self.selection.filter() {
                consuming = consuming.filter(filter);
            }
            printer.print(client, printer.start(consuming).await?).await
        };
        self.wait.connected(target, subscribe).await
    }
}

const SUBSCRIPTION_EXAMPLES: &str = "\
Examples:
  waypost subscription add 'prices.#' --queue prices
  waypost subscription add 'sensors.*' --queue alarms --where 'body.temp > 30'
  waypost subscription remove 'prices.#' --queue prices";

/// Manage durable subscriptions, which deliver publications to a queue at this site even while no program is running
#[derive(clap::Args)]
#[command(after_help = SUBSCRIPTION_EXAMPLES)]
pub(crate) struct Subscription {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a subscription, unless it exists; it takes effect at each site once that site learns of it
    Add(Named),
    /// Remove a subscription, or without --where every subscription with this pattern and queue; the queue stays
    Remove(Named),
    /// List this site's subscriptions; `waypost sites` lists those of the whole mesh
    List(Report),
}

#[derive(clap::Args)]
struct Named {
    #[command(flatten)]
    selection: Selection,
    /// The queue at this site
    #[arg(long, value_parser = local_queue)]
    queue: QueueName,
    #[command(flatten)]
    report: Report,
}

impl Subscription {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::Add(Named { selection, queue, report }) => {
                let filter = selection.filter();
                let add =
                    |client: &Client| client.add_subscription(&selection.pattern, &queue, filter.as_deref());
                let added = report.ask(target, add).await?;
                let what = if added { "now gets" } else { "already gets" };
                report
                    .show(&json!({ "added": added }), || format!("\"{queue}\" {what} {}", selection.pattern))
                    .await
            }
            Action::Remove(Named { selection, queue, report }) => {
                let filter = selection.filter();
                let remove = |client: &Client| {
                    client.remove_subscription(&selection.pattern, &queue, filter.as_deref())
                };
                match report.ask(target, remove).await? {
                    0 => Err(Exit::Error
                        .because("this site has no such subscription; see `waypost subscription list`")),
                    count => report.show_count(count, "removed").await,
                }
            }
            Action::List(report) => {
                let mut here = None;
                let ask = |client: &Client| {
                    here = Some(client.site());
                    client.known_sites()
                };
                let sites = report.ask(target, ask).await?;
                let own = sites.into_iter().filter(|site| Some(&site.site) == here.as_ref());
                let own: Vec<_> = own.flat_map(|site| site.subscriptions).collect();
                let rows = own.iter().map(subscription_row);
                let json: Vec<_> = own.iter().map(json::subscription).collect();
                report.show(&json, || table(["PATTERN", "QUEUE", "WHERE"], rows, "No subscriptions.")).await
            }
        }
    }
}

pub(super) fn subscription_row(subscription: &waypost_mcl::Subscription) -> [String; 3] {
    let filter = printable(subscription.filter.as_deref().unwrap_or_default());
    [subscription.pattern.to_string(), subscription.queue.to_string(), filter]
}

/// Print the retained values that this site has published or is subscribed to
///
/// The bodies are printed in the order of their topics, each followed by a newline.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost retained prices.milk
  waypost retained 'prices.#' --where 'body.price < 20' --json")]
pub(crate) struct Retained {
    #[command(flatten)]
    selection: Selection,
    /// Print a line of JSON for each value
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Retained {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let (pattern, filter) = (&self.selection.pattern, self.selection.filter());
        let show = async |client: &Client| {
            let values = client.retained(pattern, filter.as_deref()).timeout(self.wait.timeout).await?;
            if values.is_empty() {
                say(
                    "this site has no matching retained value; it gets other sites' values only after it subscribes \
                     to their topics",
                );
            }
            for value @ Message { content, .. } in &values {
                if self.json {
                    let line = json::Retained::of(value);
                    large::print_json(client, serde_json::to_vec(&line)?, content).await?;
                } else {
                    large::print_body(client, content).await?;
                    print("\n").await?;
                }
            }
            Ok(())
        };
        self.wait.connected(target, show).await
    }
}
