//! The files that `waypost sim run` writes: the HTML report and the CSV tables.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use waypost_sim::csv::Tables;
use waypost_sim::input::{Study, Variant};
use waypost_sim::report;

use super::run::{Finished, variant_label};
use crate::exit::Exit;
use crate::terminal::say;

/// The most runs in a report, and the most messages in all of them. They are kept in memory until the report is
/// written.
const REPORT_RUNS: u64 = 100;
const REPORT_MESSAGES: u64 = waypost_sim::input::limits::MESSAGES;

pub(super) struct Outputs {
    report: Option<(PathBuf, Vec<Finished>)>,
    csv: Option<(PathBuf, Tables)>,
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

impl Outputs {
    /// Checks that the files can be written, before any time is spent on simulating.
    pub(super) fn prepare(
        report: Option<PathBuf>,
        csv: Option<PathBuf>,
        study: &Study,
        first: &Variant,
        runs: u64,
        messages: u64,
    ) -> anyhow::Result<Self> {
        if report.is_some() && (runs > REPORT_RUNS || messages > REPORT_MESSAGES) {
            return Err(Exit::Usage.because(format!(
                "a report holds at most {REPORT_RUNS} runs and {REPORT_MESSAGES} messages, not {runs} and {messages}; \
                 run fewer, or use --csv"
            )));
        }
        let tables = csv.iter().flat_map(|dir| Tables::FILES.map(|name| dir.join(name)));
        for output in tables.chain(report.clone()).filter_map(|path| path.canonicalize().ok()) {
            if study
                .files
                .iter()
                .chain(&study.scenario)
                .any(|input| input.canonicalize().is_ok_and(|it| it == output))
            {
                return Err(
                    Exit::Usage.because(format!("{} is an input; write to another file", output.display()))
                );
            }
        }
        // The CSV folder is created first, because the report may be inside it.
        if let Some(dir) = &csv {
            fs::create_dir_all(dir).with_context(|| cannot_write(dir))?;
        }
        if let Some(path) = &report {
            try_writing(path).with_context(|| cannot_write(path))?;
        }
        let keys: Vec<_> =
            ["file"].into_iter().chain(first.choices.iter().map(|choice| choice.key.as_str())).collect();
        let tables = csv
            .as_ref()
            .map(|dir| Tables::create(dir, &keys).with_context(|| cannot_write(dir)))
            .transpose()?;
        Ok(Self { report: report.map(|path| (path, Vec::new())), csv: csv.zip(tables) })
    }

    pub(super) fn add(&mut self, run: Finished) -> anyhow::Result<()> {
        if let Some((dir, tables)) = &mut self.csv {
            let file = run.variant.file.to_string_lossy();
            let values: Vec<_> =
                [&*file].into_iter().chain(run.variant.choices.iter().map(|it| it.value.as_str())).collect();
            tables.add(&values, &run.built.experiment, &run.results).with_context(|| cannot_write(dir))?;
        }
        if let Some((_, runs)) = &mut self.report {
            runs.push(run);
        }
        Ok(())
    }

    pub(super) fn finish(self) -> anyhow::Result<()> {
        let Some((path, runs)) = self.report else { return Ok(()) };
        let runs = runs.iter().map(|Finished { variant, built, results }| report::Run {
            variant: variant_label(variant),
            experiment: &built.experiment,
            results,
        });
        fs::write(&path, report::html(&runs.collect::<Vec<_>>())).with_context(|| cannot_write(&path))?;
        say(format!("The report is {}; open it in a browser.", path.display()));
        Ok(())
    }
}

/// Checks that a file can be written, without changing it. An interrupted run then does not destroy the previous
/// report.
fn try_writing(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().append(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    }
}
