//! `waypost status` and `waypost routes`.

use std::path::Path;

use bytesize::ByteSize;
use comfy_table::{Row, Table, presets};
use serde::Serialize;
use waypost_mcl::{Client, Query, Route, SiteName};

use super::connection::Wait;
use crate::terminal::print_line;

#[derive(clap::Args)]
struct Report {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Report {
    async fn print<T: Serialize + 'static>(
        self,
        dir: &Path,
        ask: impl FnOnce(&Client) -> Query<T>,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let print = async |client: &Client| {
            let report = ask(client).timeout(self.wait.timeout).await?;
            Ok(print_line(if self.json { serde_json::to_string(&report)? } else { for_people(&report) })
                .await?)
        };
        self.wait.connected(dir, print).await
    }
}

/// Show this site's links and queues, and what it holds
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost status\n  waypost status --json | jq .outbox")]
pub(crate) struct Status {
    #[command(flatten)]
    report: Report,
}

impl Status {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        self.report.print(dir, Client::status, describe_site).await
    }
}

/// Show the path to every site on the map
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost routes\n  waypost routes --json | jq '.[] | select(.up | not)'")]
pub(crate) struct Routes {
    #[command(flatten)]
    report: Report,
}

impl Routes {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        self.report.print(dir, Client::routes, |routes| describe_routes(routes)).await
    }
}

fn describe_site(status: &waypost_mcl::Status) -> String {
    let row =
        |name: &str, value: &dyn ToString, meaning: &str| [name.into(), value.to_string(), meaning.into()];
    let summary = [
        row("site", &status.site, ""),
        row("outbox", &status.outbox, "sent from here, and not yet confirmed by their destination"),
        row("in transit", &status.in_transit, "held for other sites"),
        row("arriving", &status.arriving, "here, and waiting to enter a queue"),
        row("dead", &status.dead, "failed for good"),
        row("stored", &ByteSize(status.stored_bytes), &format!("of {}", ByteSize(status.max_bytes))),
    ];
    let peers = status.peers.iter().map(|peer| [peer.site.to_string(), up_or_down(peer.up)]);
    let queues =
        status.queues.iter().map(|it| [it.name.to_string(), it.ready.to_string(), it.leased.to_string()]);
    [
        columns(summary),
        table(["PEER", "LINK"], peers, "No other site has been met yet."),
        table(["QUEUE", "READY", "LEASED"], queues, "No queue has been used yet."),
    ]
    .join("\n\n")
}

fn describe_routes(routes: &[Route]) -> String {
    let row = |route: &Route| {
        let path: Vec<_> = route.path.iter().map(SiteName::as_str).collect();
        [route.site.to_string(), up_or_down(route.up), path.join(" > ")]
    };
    table(["SITE", "STATE", "PATH"], routes.iter().map(row), "No other site is on the map yet.")
}

fn up_or_down(up: bool) -> String {
    if up { "up" } else { "down" }.to_owned()
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    if_empty: &str,
) -> String {
    if rows.len() == 0 {
        if_empty.to_owned()
    } else {
        columns([header.map(String::from)].into_iter().chain(rows))
    }
}

pub(super) fn columns(rows: impl IntoIterator<Item: Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
