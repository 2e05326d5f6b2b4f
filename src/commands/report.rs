//! The code with which every command prints a report as a table or as JSON.

use std::time::Duration;

use comfy_table::{Row, Table, presets};
use serde::Serialize;
use waypost_mcl::{Client, Query};

use super::Target;
use super::connection::Wait;
use crate::terminal::print_line;

/// The options of a command that sends the agent one query and prints the answer.
#[derive(clap::Args)]
pub(super) struct Report {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub(super) wait: Wait,
}

impl Report {
    pub(super) async fn ask<T: 'static>(
        &self,
        target: &Target,
        query: impl FnOnce(&Client) -> Query<T>,
    ) -> anyhow::Result<T> {
        self.wait.connected(target, async |client| Ok(query(client).timeout(self.wait.timeout).await?)).await
    }

    pub(super) async fn show(
        &self,
        for_scripts: &impl Serialize,
        for_people: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        Ok(print_line(if self.json { serde_json::to_string(for_scripts)? } else { for_people() }).await?)
    }

    pub(super) async fn print<T: Serialize + 'static>(
        &self,
        target: &Target,
        query: impl FnOnce(&Client) -> Query<T>,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let answer = self.ask(target, query).await?;
        self.show(&answer, || for_people(&answer)).await
    }

    /// Sends a request that returns a count, and prints the count followed by `done`, as in "3 removed".
    pub(super) async fn count(
        &self,
        target: &Target,
        order: impl FnOnce(&Client) -> Query<u64>,
        done: &str,
    ) -> anyhow::Result<()> {
        self.show_count(self.ask(target, order).await?, done).await
    }

    pub(super) async fn show_count(&self, count: u64, done: &str) -> anyhow::Result<()> {
        self.show(&serde_json::json!({ "count": count }), || format!("{count} {done}")).await
    }
}

/// Formats a duration in its two largest units, such as `2h 14m`.
pub(super) fn age(seconds: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    Vec::from_iter(exact.split(' ').take(2)).join(" ")
}

pub(super) fn table<const N: usize>(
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
