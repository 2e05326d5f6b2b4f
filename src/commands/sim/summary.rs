//! Formats the results of `waypost sim run`, as tables and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde_json::Value;
use waypost_mcl::Priority;
use waypost_sim::experiment::{Explainer, Fate, SiteFigures, Summary, Totals};
use waypost_sim::input::PlanFigures;
use waypost_sim::table::{Cell, Figures, Table};
use waypost_sim::units::{bytes, clock, count, duration};

use super::run::Finished;
use crate::commands::report::columns;
use crate::terminal::printable;

/// How many of the fullest sites are shown for a run.
const SHOWN_SITES: usize = 5;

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
        by_site: BTreeMap<&'a str, SiteFigures>,
    }
    let value = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| text.into());
    let names = built.experiment.sites.iter().map(|site| site.spec.name.as_str());
    serde_json::to_string(&Line {
        file: &variant.file.to_string_lossy(),
        settings: variant.choices.iter().map(|choice| (choice.key.as_str(), value(&choice.value))).collect(),
        totals: results.totals(&built.experiment),
        plan: built.plan,
        summary: results.summary(None),
        by_priority: results.by_priority().into_iter().collect(),
        by_site: names.zip(results.by_site(&built.experiment)).collect(),
    })
}

/// A table row: its labels, and the runs that it sums up.
type Row = (Vec<String>, Vec<Figures>);

fn table(labels: &[String], rows: &[Row]) -> String {
    let table = Table::new(&Vec::from_iter(rows.iter().map(|(_, runs)| runs)));
    let top = labels.iter().cloned().chain(table.headings.iter().map(|heading| heading.to_uppercase()));
    let text = |Cell { text, spread, .. }| spread.map(|spread| format!("{text} ({spread})")).unwrap_or(text);
    let row = |((labels, _), cells): (&Row, Vec<Cell>)| {
        Vec::from_iter(labels.iter().cloned().chain(cells.into_iter().map(text)))
    };
    columns([top.collect()].into_iter().chain(rows.iter().zip(table.rows).map(row)))
}

/// The results of a single run.
pub(super) fn one_run(run @ Finished { built, results, .. }: &Finished) -> String {
    let totals @ Totals { seed, sites, links, .. } = results.totals(&built.experiment);
    let row = |name: String, summary| (vec![name], vec![(summary, None)]);
    let mut rows =
        Vec::from_iter(results.by_priority().into_iter().map(|(priority, it)| row(priority.to_string(), it)));
    if rows.len() != 1 {
        rows.push(row("all".into(), results.summary(None)));
    }
    let time = |seconds| clock(Duration::from_secs_f64(seconds), results.ended);
    let catch_up =
        totals.last_event_s.filter(|_| !results.messages.is_empty()).map(|last| match totals.catch_up_s {
            Some(0.0) => format!("\nNothing was held up after the last event, at {}.", time(last)),
            Some(after) => format!(
                "\nEverything had caught up at {}, {} after the last event.",
                time(last + after),
                duration(after)
            ),
            None => format!("\nNot everything had caught up after the last event, at {}.", time(last)),
        });
    format!(
        "{}: {sites} sites, {links} links, seed {seed}\nEnded after {}; the links carried {}.{}\n\n{}{}",
        printable(&built.experiment.name),
        duration(totals.ended_s),
        bytes(totals.link_bytes as f64),
        catch_up.unwrap_or_default(),
        table(&["PRIORITY".into()], &rows),
        fullest_sites(run).unwrap_or_default(),
    )
}

/// The sites that filled first, and then those that stored most, unless none stored anything.
fn fullest_sites(Finished { built, results, .. }: &Finished) -> Option<String> {
    let sites = built.experiment.sites.iter().zip(results.by_site(&built.experiment));
    let mut sites = Vec::from_iter(sites.filter(|(_, it)| it.peak_bytes > 0));
    let full_at = |it: &SiteFigures| it.full_at_s.map(Duration::from_secs_f64);
    sites.sort_by_key(|(_, it)| (full_at(it).unwrap_or(Duration::MAX), Reverse(it.peak_bytes)));
    let rows = sites.iter().take(SHOWN_SITES).map(|(site, it)| {
        let stored = format!("{} of {}", bytes(it.peak_bytes as f64), bytes(it.max_bytes as f64));
        let full = full_at(it).map_or("-".into(), |at| clock(at, results.ended));
        [site.spec.name.to_string(), count(it.peak_backlog as f64), stored, full]
    });
    let top = ["FULLEST SITES", "PEAK BACKLOG", "PEAK BYTES", "OUT OF ROOM AT"].map(String::from);
    (!sites.is_empty()).then(|| format!("\n\n{}", columns([top].into_iter().chain(rows))))
}

/// Says where the message with this number waited, and why.
pub(super) fn explanation(
    Finished { built, results, .. }: &Finished,
    number: usize,
) -> anyhow::Result<String> {
    let all = &results.messages;
    let message = number.checked_sub(1).and_then(|index| all.get(index));
    let message = message.with_context(|| {
        format!("there is no message {number}; this run has {}, numbered from 1", all.len())
    })?;
    let explainer = Explainer::new(&built.experiment, results);
    let (name, time) =
        (|site: usize| built.experiment.sites[site].spec.name.as_str(), |at| clock(at, results.ended));
    let mut rows = vec![["SITE", "REACHED", "WAITED", "WHY"].map(String::from)];
    for stop in explainer.stops(message) {
        let mut place = [name(stop.site).to_owned(), time(stop.reached)];
        for wait in &stop.waits {
            let [site, reached] = std::mem::take(&mut place);
            rows.push([
                site,
                reached,
                duration(wait.time.as_secs_f64()),
                explainer.sentence(message, &stop, wait, name),
            ]);
        }
    }
    let fate = match message.fate {
        Fate::Delivered => "was delivered",
        Fate::Undelivered => "was still stored",
        Fate::Expired => "expired",
        Fate::Lost => "was lost",
        Fate::NotAccepted => "had still not been accepted",
    };
    Ok(format!(
        "Message {number}, of {} from {} to {}, {fate} after {}.\n\n{}",
        bytes(message.size as f64),
        name(message.from),
        name(message.to),
        duration((message.ended - message.sent).as_secs_f64()),
        columns(rows),
    ))
}

/// A table that compares variants, with one row for all the seeds of each.
pub(super) struct Comparison {
    several_files: bool,
    seeds: usize,
    labels: Vec<String>,
    rows: Vec<Row>,
}

impl Comparison {
    pub(super) fn new(several_files: bool, seeds: u64) -> Self {
        Self { several_files, seeds: seeds as usize, labels: Vec::new(), rows: Vec::new() }
    }

    /// Adds a run. The seeds of one variant must be added one after another.
    pub(super) fn add(&mut self, Finished { variant, built, results }: &Finished) {
        if self.rows.last().is_none_or(|(_, runs)| runs.len() == self.seeds) {
            let file =
                self.several_files.then(|| ("FILE".to_owned(), printable(&variant.file.to_string_lossy())));
            let swept =
                variant.choices.iter().filter(|it| it.swept).map(|it| (it.key.clone(), printable(&it.value)));
            let seeds = (self.seeds > 1).then(|| ("SEEDS".to_owned(), self.seeds.to_string()));
            let values;
            (self.labels, values) = file.into_iter().chain(swept).chain(seeds).unzip();
            self.rows.push((values, Vec::new()));
        }
        let (_, runs) = self.rows.last_mut().expect("the run's row has been added");
        runs.push((results.summary(None), Some(results.totals(&built.experiment))));
    }

    /// The table, sorted by a figure if one is named. Rows that lack the figure come last.
    pub(super) fn table(mut self, sort: Option<&str>) -> Option<String> {
        if let Some(field) = sort {
            let mean = |(_, runs): &Row| Table::mean(field, runs).unwrap_or(f64::INFINITY);
            self.rows.sort_by(|a, b| mean(a).total_cmp(&mean(b)));
        }
        (!self.rows.is_empty()).then(|| table(&self.labels, &self.rows))
    }
}
