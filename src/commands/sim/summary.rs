//! Formats the results of `waypost sim run`, as tables and as JSON.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use waypost_mcl::Priority;
use waypost_sim::csv::Totals;
use waypost_sim::experiment::{Results, Summary};
use waypost_sim::input::PlanFigures;

use super::run::Finished;
use crate::commands::report::columns;

/// Replaces control characters, so that text from a file is safe to print on a terminal.
pub(super) fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Formats seconds in a unit that gives about three significant digits.
pub(super) fn time(seconds: f64) -> String {
    let (amount, unit) = match seconds {
        ..1.0 => (seconds * 1e3, "ms"),
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        ..172_800.0 => (seconds / 3600.0, "h"),
        _ => (seconds / 86_400.0, "d"),
    };
    let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
    format!("{amount:.decimals$} {unit}")
}

/// The priorities that had any messages, the most urgent first.
fn priorities(results: &Results) -> impl Iterator<Item = (Priority, Summary)> {
    let all = Priority::ALL.into_iter().rev().map(|priority| (priority, results.summary(Some(priority))));
    all.filter(|(_, summary)| summary.sent > 0)
}

pub(super) fn json(Finished { variant, built, results }: &Finished) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Line<'a> {
        file: &'a str,
        settings: BTreeMap<&'a str, Value>,
        #[serde(flatten)]
        totals: Totals,
        #[serde(flatten)]
        plan: Option<PlanFigures>,
        #[serde(flatten)]
        summary: Summary,
        by_priority: BTreeMap<Priority, Summary>,
    }
    let value = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| text.into());
    serde_json::to_string(&Line {
        file: &variant.file.to_string_lossy(),
        settings: variant.choices.iter().map(|choice| (choice.key.as_str(), value(&choice.value))).collect(),
        totals: Totals::of(&built.experiment, results),
        plan: built.plan,
        summary: results.summary(None),
        by_priority: priorities(results).collect(),
    })
}

/// A table row: its labels, its figures, and the number of messages that no agent accepted.
type Row = (Vec<String>, Summary, u64);

/// Formats a table. A figure that is usually zero gets a column only if some row has a value for it.
fn table(headings: &[String], rows: &[Row]) -> String {
    fn delay(seconds: Option<f64>) -> Option<String> {
        seconds.map(time)
    }
    fn some(count: u64) -> Option<String> {
        (count > 0).then(|| count.to_string())
    }
    type Figure = fn(&Row) -> Option<String>;
    let figures: [(&str, Figure); 14] = [
        ("SENT", |(_, it, _)| Some(it.sent.to_string())),
        ("DELIVERED", |(_, it, _)| Some(it.delivered.to_string())),
        ("UNDELIVERED", |(_, it, _)| some(it.undelivered)),
        ("EXPIRED", |(_, it, _)| some(it.expired)),
        ("LOST", |(_, it, _)| some(it.lost)),
        ("DUPLICATED", |(_, it, _)| some(it.duplicated)),
        ("OUT OF ORDER", |(_, it, _)| some(it.out_of_order)),
        ("NOT ACCEPTED", |&(.., not_accepted)| some(not_accepted)),
        ("MEAN", |(_, it, _)| delay(it.mean_delay_s)),
        ("P50", |(_, it, _)| delay(it.p50_delay_s)),
        ("P99", |(_, it, _)| delay(it.p99_delay_s)),
        ("BEST MEAN", |(_, it, _)| delay(it.mean_least_delay_s)),
        ("REPLIED", |(_, it, _)| some(it.replied)),
        ("ROUND TRIP", |(_, it, _)| delay(it.mean_round_trip_s)),
    ];
    let shown: Vec<_> =
        figures.iter().filter(|(_, figure)| rows.iter().any(|row| figure(row).is_some())).collect();
    let top = headings.iter().cloned().chain(shown.iter().map(|(heading, _)| heading.to_string())).collect();
    let cells = |row: &Row| {
        let figures = shown.iter().map(|(_, figure)| figure(row).unwrap_or_else(|| "-".into()));
        row.0.iter().cloned().chain(figures).collect::<Vec<_>>()
    };
    columns([top].into_iter().chain(rows.iter().map(cells)))
}

pub(super) fn by_priority(Finished { built, results, .. }: &Finished) -> String {
    let Totals { seed, sites, links, ended_s, link_bytes, not_accepted, .. } =
        Totals::of(&built.experiment, results);
    let mut rows: Vec<Row> =
        priorities(results).map(|(priority, it)| (vec![priority.to_string()], it, 0)).collect();
    if rows.len() != 1 || not_accepted > 0 {
        rows.push((vec!["all".into()], results.summary(None), not_accepted));
    }
    format!(
        "{}: {sites} sites, {links} links, seed {seed}\nEnded after {}; the links carried {}.\n\n{}",
        plain(&built.experiment.name),
        time(ended_s),
        bytesize::ByteSize(link_bytes),
        table(&["PRIORITY".into()], &rows),
    )
}

/// A table that compares runs: a row for each run, and a row that pools all the seeds of each variant.
pub(super) struct Comparison {
    several_files: bool,
    seeds: u64,
    runs: u64,
    headings: Vec<String>,
    rows: Vec<Row>,
}

impl Comparison {
    pub(super) fn new(several_files: bool, seeds: u64) -> Self {
        Self { several_files, seeds, runs: 0, headings: Vec::new(), rows: Vec::new() }
    }

    pub(super) fn add(&mut self, Finished { variant, results, .. }: &Finished) {
        let file = self.several_files.then(|| ("FILE".to_owned(), plain(&variant.file.to_string_lossy())));
        let swept =
            variant.choices.iter().filter(|choice| choice.swept).map(|it| (it.key.clone(), plain(&it.value)));
        let seed = (self.seeds > 1).then(|| ("SEED".to_owned(), results.seed.to_string()));
        let mut names: Vec<_>;
        (self.headings, names) = file.into_iter().chain(swept).chain(seed).unzip();
        self.rows.push((names.clone(), results.summary(None), results.not_accepted));
        self.runs += 1;
        if self.seeds > 1 && self.runs.is_multiple_of(self.seeds) {
            names.splice(names.len() - 1.., ["all".to_owned()]);
            let seeds = &self.rows[self.rows.len() - self.seeds as usize..];
            self.rows.push((names, pooled(seeds), seeds.iter().map(|row| row.2).sum()));
        }
    }

    pub(super) fn table(&self) -> Option<String> {
        (self.runs > 0).then(|| table(&self.headings, &self.rows))
    }
}

/// Pools the figures of several runs. Percentiles are left out, because they cannot be combined.
fn pooled(rows: &[Row]) -> Summary {
    type Count = fn(&Summary) -> u64;
    let sum = |count: Count| rows.iter().map(|row| count(&row.1)).sum();
    let mean = |mean: fn(&Summary) -> Option<f64>, count: Count| {
        let weighted = rows.iter().filter_map(|row| Some(mean(&row.1)? * count(&row.1) as f64));
        weighted.reduce(|a, b| a + b).map(|total| total / sum(count) as f64)
    };
    Summary {
        sent: sum(|it| it.sent),
        delivered: sum(|it| it.delivered),
        undelivered: sum(|it| it.undelivered),
        expired: sum(|it| it.expired),
        lost: sum(|it| it.lost),
        duplicated: sum(|it| it.duplicated),
        out_of_order: sum(|it| it.out_of_order),
        mean_delay_s: mean(|it| it.mean_delay_s, |it| it.delivered),
        p50_delay_s: None,
        p99_delay_s: None,
        mean_least_delay_s: mean(|it| it.mean_least_delay_s, |it| it.delivered),
        replied: sum(|it| it.replied),
        mean_round_trip_s: mean(|it| it.mean_round_trip_s, |it| it.replied),
    }
}
