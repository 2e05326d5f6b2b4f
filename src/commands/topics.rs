//! `waypost subscribe`, `subscription` and `retained`.

use std::num::NonZeroU64;

use serde_json::json;
use waypost_config::filter::Filter;
use waypost_doors::json;
use waypost_doors::words::local_queue;
use waypost_mcl::{Client, Message, Pattern, QueueName};

use super::Target;
use super::connection::Wait;
use super::large;
use super::printing::{Encoding, Printer};
use super::recv::unescape;
use super::report::{Report, table};
use crate::exit::Exit;
use crate::terminal::{print, printable, say};

/// The flags that say which publications a command is about.
#[derive(clap::Args)]
struct Wanted {
    /// Topics: * stands for one word, and a last # for any number, as in 'prices.*.milk' or 'prices.#'
    pattern: Pattern,
    /// Only the publications for which this holds, such as "body.price < 20 AND header.shop = 'oslo'"
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<Filter>,
}

impl Wanted {
    fn filter(&self) -> Option<String> {
        self.filter.as_ref().map(Filter::to_string)
    }
}

/// Print the publications on some topics, and their retained values, for as long as this runs
///
/// It gets what is published once the publisher's site has heard of it. To miss nothing while no program runs,
/// use `waypost subscription add`.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost subscribe 'prices.#'\n  waypost subscribe 'sensors.*' --where 'body.temp > 30' --json"
)]
pub(crate) struct Subscribe {
    #[command(flatten)]
    wanted: Wanted,
    /// Stop after this many; the status is then 4 at --timeout, and otherwise 0
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// What follows each body; \n, \r, \t, \0 and \\ are understood [default: \n]
    #[arg(long, value_name = "TEXT", value_parser = unescape, allow_hyphen_values = true, conflicts_with = "json")]
    delimiter: Option<String>,
    /// Print a line of JSON for each publication
    #[arg(long)]
    json: bool,
    /// How JSON holds a body; one that is not UTF-8 is always base64 [default: utf8]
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
            let consuming = self
                .wanted
                .filter()
                .into_iter()
                .fold(client.subscribe(&self.wanted.pattern), |it, filter| it.filter(filter));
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

/// Have publications enter a queue of this site, whether or not any program runs
#[derive(clap::Args)]
#[command(after_help = SUBSCRIPTION_EXAMPLES)]
pub(crate) struct Subscription {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add one, unless it is there; it applies at each site from when that site hears of it
    Add(Named),
    /// Remove one, or without --where all of its pattern and queue; the queue stays
    Remove(Named),
    /// Show this site's own; `waypost sites` shows those of the whole mesh
    List(Report),
}

#[derive(clap::Args)]
struct Named {
    #[command(flatten)]
    wanted: Wanted,
    /// The queue at this site
    #[arg(long, value_parser = local_queue)]
    queue: QueueName,
    #[command(flatten)]
    report: Report,
}

impl Subscription {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::Add(Named { wanted, queue, report }) => {
                let filter = wanted.filter();
                let add =
                    |client: &Client| client.add_subscription(&wanted.pattern, &queue, filter.as_deref());
                let added = report.ask(target, add).await?;
                let what = if added { "now gets" } else { "already gets" };
                report
                    .show(&json!({ "added": added }), || format!("\"{queue}\" {what} {}", wanted.pattern))
                    .await
            }
            Action::Remove(Named { wanted, queue, report }) => {
                let filter = wanted.filter();
                let remove =
                    |client: &Client| client.remove_subscription(&wanted.pattern, &queue, filter.as_deref());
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
                    client.sites()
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
    let filter = printable(subscription.filter.as_deref().unwrap_or_default()).to_string();
    [subscription.pattern.to_string(), subscription.queue.to_string(), filter]
}

/// Print the retained values that this site has published or is subscribed to
///
/// Each body is followed by a newline, in the order of their topics.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost retained prices.milk\n  waypost retained 'prices.#' --where 'body.price < 20' --json"
)]
pub(crate) struct Retained {
    #[command(flatten)]
    wanted: Wanted,
    /// Print a line of JSON for each value
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Retained {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let (pattern, filter) = (&self.wanted.pattern, self.wanted.filter());
        let show = async |client: &Client| {
            let values = client.retained(pattern, filter.as_deref()).timeout(self.wait.timeout).await?;
            if values.is_empty() {
                say(
                    "this site holds no such value; it has those of other sites only once it subscribes to them",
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
