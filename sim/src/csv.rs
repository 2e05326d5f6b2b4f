//! Writes the results of experiments as four CSV files, with one row for each run, message, site and link.
//!
//! `waypost sim run --csv` calls this module. The field names of the row types are the column names that users see.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use csv::{Reader, Writer, WriterBuilder};
use serde::Serialize;
use waypost_mcl::Priority;

use crate::experiment::{Experiment, Explainer, Fate, Results, SiteFigures, Stop, Summary, Totals};
use crate::units;

#[derive(Default, Serialize)]
struct MessageRow<'a> {
    from: &'a str,
    to: &'a str,
    priority: Priority,
    size: usize,
    sent_s: f64,
    fate: Fate,
    delay_s: Option<f64>,
    least_delay_s: Option<f64>,
    round_trip_s: Option<f64>,
    duplicated: bool,
    out_of_order: bool,
    path: String,
    message: usize,
    waits: String,
}

#[derive(Default, Serialize)]
struct SiteName<'a> {
    site: &'a str,
}

#[derive(Default, Serialize)]
struct LinkRow<'a> {
    a: &'a str,
    b: &'a str,
    a_label: String,
    b_label: String,
    connections: usize,
    up_s: f64,
    bytes_a_to_b: u64,
    bytes_b_to_a: u64,
}

/// The four files, open for writing.
pub struct Tables {
    runs: Writer<File>,
    messages: Writer<File>,
    sites: Writer<File>,
    links: Writer<File>,
    written: u64,
}

impl Tables {
    /// The names of the files.
    pub const FILES: [&str; 4] = ["runs.csv", "messages.csv", "sites.csv", "links.csv"];

    /// Creates the folder and the files, and writes their headers. `keys` name the extra columns that tell runs apart.
    pub fn create(dir: &Path, keys: &[&str]) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let [runs, messages, sites, links] = Self::FILES.map(|name| dir.join(name));
        Ok(Self {
            runs: create::<(Totals, Summary)>(&runs, keys)?,
            messages: create::<MessageRow<'_>>(&messages, &[])?,
            sites: create::<(SiteName<'_>, SiteFigures)>(&sites, &[])?,
            links: create::<LinkRow<'_>>(&links, &[])?,
            written: 0,
        })
    }

    /// Writes one run. `values` has one value for each key that was given to [`create`](Self::create).
    pub fn add(&mut self, values: &[&str], experiment: &Experiment, results: &Results) -> io::Result<()> {
        self.written += 1;
        let run = self.written;
        let values: Vec<_> = values.iter().copied().map(as_text).collect();
        self.runs.serialize((run, values, results.totals(experiment), results.summary(None)))?;

        let name = |site: usize| experiment.sites[site].spec.name.as_str();
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        let explainer = Explainer::new(experiment, results);
        for (message, number) in results.messages.iter().zip(1..) {
            let stops = explainer.stops(message);
            let describe = |stop: &Stop| {
                Vec::from_iter(stop.waits.iter().map(|wait| {
                    let (time, why) = (
                        units::duration(wait.time.as_secs_f64()),
                        explainer.sentence(message, stop, wait, name),
                    );
                    format!("{time} at {}: {why}", name(stop.site))
                }))
            };
            let row = MessageRow {
                from: name(message.from),
                to: name(message.to),
                priority: message.priority,
                size: message.size,
                sent_s: message.sent.as_secs_f64(),
                fate: message.fate,
                delay_s: seconds(message.delay()),
                least_delay_s: seconds(message.least_delay),
                round_trip_s: seconds(message.round_trip),
                duplicated: message.duplicated,
                out_of_order: message.out_of_order,
                path: Vec::from_iter(stops.iter().map(|stop| name(stop.site))).join(" "),
                message: number,
                waits: Vec::from_iter(stops.iter().flat_map(describe)).join(" "),
            };
            self.messages.serialize((run, row))?;
        }
        for (site, figures) in results.by_site(experiment).into_iter().enumerate() {
            self.sites.serialize((run, SiteName { site: name(site) }, figures))?;
        }
        for (link, result) in experiment.links.iter().zip(&results.links) {
            let ([a, b], [bytes_a_to_b, bytes_b_to_a]) = (link.ends.map(name), result.bytes);
            let [a_label, b_label] = link.ends.map(|site| as_text(&experiment.sites[site].label));
            let up_s = result.up.iter().map(|&[from, to]| to - from).sum::<Duration>().as_secs_f64();
            let connections = result.up.len();
            self.links.serialize((
                run,
                LinkRow { a, b, a_label, b_label, connections, up_s, bytes_a_to_b, bytes_b_to_a },
            ))?;
        }
        [&mut self.runs, &mut self.messages, &mut self.sites, &mut self.links]
            .into_iter()
            .try_for_each(Writer::flush)
    }
}

/// Creates a file whose columns are the run's number, `keys`, and the fields of `Row`.
fn create<Row: Default + Serialize>(path: &Path, keys: &[&str]) -> io::Result<Writer<File>> {
    // The csv crate writes a header only with a first row, and only if every column is a struct field. So serialise a
    // sample row to learn the names.
    let mut sample = Writer::from_writer(Vec::new());
    sample.serialize(Row::default())?;
    sample.flush()?;
    let fields = Reader::from_reader(sample.get_ref().as_slice()).headers()?.clone();

    let mut writer = WriterBuilder::new().has_headers(false).from_path(path)?;
    writer.write_record(["run"].into_iter().chain(keys.iter().copied()).chain(&fields))?;
    writer.flush()?;
    Ok(writer)
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. Many spreadsheets also start a new cell at
/// a semicolon or a tab, so the text after those is checked too.
fn as_text(cell: &str) -> String {
    let is_formula =
        |part: &str| part.trim_start().starts_with(['=', '+', '-', '@']) || part.starts_with(['\t', '\r']);
    cell.split_inclusive([';', '\t'])
        .flat_map(|part| [if is_formula(part) { "'" } else { "" }, part])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formula_cells_are_escaped() {
        let cells = ["Oslo-1; east", "=1+1", " @A1", "+1", "-1", "a;=1", "a\t-1"];
        assert_eq!(cells.map(as_text), ["Oslo-1; east", "'=1+1", "' @A1", "'+1", "'-1", "a;'=1", "a\t'-1"]);
    }
}
