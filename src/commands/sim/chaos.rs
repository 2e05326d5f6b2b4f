//! `waypost sim chaos`: runs the simulator's random fault scenarios, and reports any broken delivery promise with its
//! seed.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::StreamExt;
use serde::Serialize;
use waypost_sim::chaos::{self, Verdict};

use super::batch::{Seeds, in_order, progress_bar};
use crate::commands::report::columns;
use crate::terminal::{Interrupt, print_line, say};

const SEEDS: u64 = 1000;

/// Simulate random meshes, traffic and faults (1,000 seeds by default), and check every delivery promise
///
/// Ctrl-C stops early, and prints the counts so far.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost sim chaos --seeds 20000\n  waypost sim chaos --seed 417")]
pub(super) struct Chaos {
    #[command(flatten)]
    seeds: Seeds,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Tally {
    runs: u64,
    violations: usize,
    failed_runs: u64,
    delivered: u64,
    faults: BTreeMap<&'static str, u64>,
    paths: BTreeMap<String, u64>,
}

impl Tally {
    fn add(&mut self, verdict: &Verdict) {
        self.runs += 1;
        self.violations += verdict.violations.len();
        self.failed_runs += u64::from(!verdict.violations.is_empty());
        self.delivered += verdict.delivered;
        verdict.faults.iter().for_each(|(fault, count)| *self.faults.entry(fault).or_default() += count);
        verdict.paths.iter().for_each(|(path, count)| *self.paths.entry(path.clone()).or_default() += count);
    }

    fn describe(&self) -> String {
        let faults = self.faults.iter().map(|(fault, count)| [fault.to_string(), count.to_string()]);
        let paths = self.paths.iter().map(|(path, count)| [path.clone(), count.to_string()]);
        let totals = [
            ("runs", self.runs),
            ("messages delivered", self.delivered),
            ("violations", self.violations as u64),
        ];
        format!(
            "{}\n\n{}\n\n{}",
            columns([["FAULT", "TIMES"].map(String::from)].into_iter().chain(faults)),
            columns([["PATH", "TIMES"].map(String::from)].into_iter().chain(paths)),
            columns(totals.map(|(name, count)| [name.to_owned(), count.to_string()])),
        )
    }
}

impl Chaos {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let seeds = self.seeds.or(SEEDS);
        let count = seeds.end() - seeds.start() + 1;
        let bar = progress_bar(count);
        let job = |seed| (format!("seed {seed}: {}", replay(seed)), move || (seed, chaos::run(seed, false)));
        let (mut verdicts, mut tally) = (pin!(in_order(seeds.map(job))), Tally::default());
        let mut interrupt = Interrupt::catch()?;
        while let Some(Some((seed, verdict))) = interrupt.unless(verdicts.next()).await {
            tally.add(&verdict);
            if !verdict.violations.is_empty() {
                let trace = if tally.failed_runs == 1 { chaos::run(seed, true).trace } else { Vec::new() };
                bar.suspend(|| say(failure(seed, &verdict.violations, &trace, self.seeds.seed.is_some())));
            }
            bar.set_message(format!("{} runs, {} violations", tally.runs, tally.violations));
            bar.inc(1);
        }
        bar.finish_and_clear();
        print_line(if self.json { serde_json::to_string(&tally)? } else { tally.describe() }).await?;
        anyhow::ensure!(
            tally.failed_runs == 0,
            "a promise broke in {} of {} runs",
            tally.failed_runs,
            tally.runs
        );
        anyhow::ensure!(tally.runs == count, "interrupted after {} of {count} runs", tally.runs);
        Ok(())
    }
}

fn replay(seed: u64) -> String {
    format!("replay it with `waypost sim chaos --seed {seed}`")
}

/// Describes a failed run. The trace comes first, so that the violations stay on the screen after it has scrolled by.
fn failure(seed: u64, violations: &[String], trace: &[String], in_full: bool) -> String {
    let mut lines: Vec<_> = trace.iter().filter(|line| in_full || !is_detail(line)).cloned().collect();
    lines.push(format!("Seed {seed} broke a promise; {}", replay(seed)));
    lines.extend(violations.iter().map(|violation| format!("  {violation}")));
    lines.join("\n")
}

/// Whether a trace line is a detail, which is marked by indented text. The text follows the time and the site's name,
/// which is padded to six columns.
fn is_detail(line: &str) -> bool {
    let rest = line.split_once("s  ").map_or(line, |(_, rest)| rest);
    let name = rest.find(' ').unwrap_or(rest.len());
    rest.get(name.max(6) + 1..).is_some_and(|text| text.starts_with(' '))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_shows_seed_and_trace_and_details_only_in_full() {
        let (trace, violations) = (chaos::run(7, true).trace, ["P3: m1 came twice".to_owned()]);
        let [brief, full] = [false, true].map(|in_full| failure(7, &violations, &trace, in_full));
        assert!(brief.ends_with("`waypost sim chaos --seed 7`\n  P3: m1 came twice"));
        assert!(brief.contains(" sends ") && brief.contains(" delivers ") && !brief.contains("   from "));
        assert!(full.contains("   from "));
    }
}
