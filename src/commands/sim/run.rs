//! `waypost sim run`: runs every variant of a scenario with every seed, and prints or saves the results.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use futures_util::StreamExt;
use indicatif::ProgressBar;
use waypost_sim::experiment::{self, Progress, Results};
use waypost_sim::input::{Built, Setting, Study, Variant};
use waypost_sim::table::Table;
use waypost_sim::units;

use super::batch::{Seeds, in_order, print_above, progress_bar};
use super::outputs::Outputs;
use super::summary::{self, Comparison};
use crate::exit::Exit;
use crate::terminal::{print_line, printable, say};

/// The most runs in one command. A table row is kept in memory for each.
const RUNS: u64 = 100_000;

/// The steps of the progress bar in one run.
const STEPS: u64 = 1000;

/// The most violations that are shown for one run.
const SHOWN: usize = 20;

/// Send traffic over a simulated mesh, and report deliveries and delays
#[derive(clap::Args)]
#[command(after_help = "Examples:
  waypost sim run mine.toml --report mine.html
  waypost sim run mine.toml --set links.loss=0,0.02 --seeds 5 --sort p99_delay_s
  waypost sim run mine.toml --explain 17
  waypost sim run Abilene.graphml plan.ionrc --traffic all-pairs --json
  waypost sim run Abilene.graphml --scenario outages.toml --csv results")]
pub(super) struct Run {
    /// A scenario (TOML), a topology (GraphML, GML) or a contact plan (ION, HDTN)
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    seeds: Seeds,
    /// Apply this scenario to each FILE
    #[arg(long, value_name = "S")]
    scenario: Option<PathBuf>,
    /// Set a key of the scenario; give several values (KEY=A,B, or repeat the option) to compare them
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// Replace the scenario's traffic with one small message from every site to every other, sent at the start
    #[arg(long, value_parser = ["all-pairs"], ignore_case = true)]
    traffic: Option<String>,
    /// Stop at this simulated time, such as 90s or 7d
    #[arg(long, value_name = "D", value_parser = waypost_config::units::duration)]
    until: Option<Duration>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "OUT.html")]
    report: Option<PathBuf>,
    /// Write runs.csv, messages.csv, sites.csv and links.csv into this folder
    #[arg(long, value_name = "DIR")]
    csv: Option<PathBuf>,
    /// Sort the table of a comparison by this field of the JSON, the lowest first
    #[arg(long, value_name = "FIELD", conflicts_with = "json", hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(Table::fields()))]
    sort: Option<String>,
    /// Say where the message with this number waited and why, instead of printing the figures
    #[arg(long, value_name = "N", conflicts_with_all = ["json", "sort"])]
    explain: Option<usize>,
    /// Print a line of JSON for each run
    #[arg(long)]
    json: bool,
}

/// The inputs and results of one completed run.
pub(super) struct Finished {
    pub(super) variant: Arc<Variant>,
    pub(super) built: Built,
    pub(super) results: Results,
}

impl Run {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let study = Study {
            files: self.files,
            scenario: self.scenario,
            all_pairs: self.traffic.is_some(),
            until: self.until.map(|until| humantime::format_duration(until).to_string()),
            settings: self.settings,
        };
        let variants: Vec<_> = study.variants()?.into_iter().map(Arc::new).collect();
        if study.until.is_some() && variants[0].choices.iter().any(|choice| choice.key == "until") {
            return Err(Exit::Usage.because("--until and --set until both say when to stop; keep one"));
        }
        let seeds = self.seeds.or(1);
        let each = seeds.end() - seeds.start() + 1;
        let runs = each * variants.len() as u64;
        if runs > RUNS {
            return Err(Exit::Usage
                .because(format!("this would be {runs} runs, and the limit is {RUNS}; use fewer seeds")));
        }
        if self.explain.is_some() && runs > 1 {
            return Err(Exit::Usage.because(
                "--explain needs a single run; give one file, one seed and one value of each setting",
            ));
        } else if self.sort.is_some() && variants.len() == 1 {
            return Err(Exit::Usage.because(
                "--sort needs something to compare; give several files, or several values with --set",
            ));
        }
        let messages = check(&variants, *seeds.start())? * each;
        let mut outputs = Outputs::prepare(self.report, self.csv, &study, &variants[0], runs, messages)?;

        let bar = progress_bar(runs * STEPS);
        let jobs = variants.iter().flat_map(|variant| seeds.clone().map(move |seed| (variant.clone(), seed)));
        let mut finished = pin!(in_order(jobs.map(|(variant, seed)| {
            let bar = bar.clone();
            (label(&variant, seed), move || simulate(variant, seed, &bar))
        })));
        let (mut comparison, mut broken) = (Comparison::new(study.files.len() > 1, each), 0);
        while let Some(run) = finished.next().await {
            let run = run?;
            if !run.results.violations.is_empty() {
                broken += 1;
                bar.suspend(|| say(violations(&run)));
            }
            match (self.explain, self.json, runs) {
                (Some(number), ..) => print_above(&bar, summary::explanation(&run, number)?).await?,
                (_, true, _) => print_above(&bar, summary::json(&run)?).await?,
                (_, false, 1) => print_above(&bar, summary::one_run(&run)).await?,
                (_, false, _) => comparison.add(&run),
            }
            outputs.add(run)?;
        }
        bar.finish_and_clear();
        outputs.finish()?;
        if let Some(table) = comparison.table(self.sort.as_deref()) {
            print_line(table).await?;
        }
        anyhow::ensure!(broken == 0, "a promise broke in {broken} of {runs} runs");
        Ok(())
    }
}

/// Builds every variant once, so that an error in the last one is found before a long sweep. Returns the total number
/// of messages.
fn check(variants: &[Arc<Variant>], seed: u64) -> anyhow::Result<u64> {
    const NO_TRAFFIC: &str =
        "nothing is sent; add --traffic all-pairs, or [[traffic]] as in `waypost sim example`";
    let (mut messages, mut said) = (0, BTreeSet::new());
    for variant in variants {
        let built = variant.build(seed)?;
        messages += built.messages;
        let idle = built.experiment.traffic.is_empty().then(|| NO_TRAFFIC.to_owned());
        for remark in built.remarks.into_iter().chain(idle) {
            let remark = printable(&format!("{}: {remark}", variant.file.display()));
            if said.insert(remark.clone()) {
                say(remark);
            }
        }
    }
    Ok(messages)
}

fn simulate(variant: Arc<Variant>, seed: u64, bar: &ProgressBar) -> anyhow::Result<Finished> {
    let built = variant.build(seed).with_context(|| format!("with seed {seed}"))?;
    let mut shown = 0;
    let results = experiment::run(&built.experiment, seed, &mut |Progress { now, sent, delivered, done }| {
        let steps = ((done * STEPS as f64) as u64).clamp(shown, STEPS);
        bar.inc(steps - std::mem::replace(&mut shown, steps));
        bar.set_message(format!(
            "at {}: {sent} sent, {delivered} arrived",
            units::duration(now.as_secs_f64())
        ));
    });
    bar.inc(STEPS - shown);
    Ok(Finished { variant, built, results })
}

/// The name of a variant: its file and settings.
pub(super) fn variant_label(variant: &Variant) -> String {
    let choices: String =
        variant.choices.iter().map(|choice| format!(", {}={}", choice.key, choice.value)).collect();
    printable(&format!("{}{choices}", variant.file.display()))
}

/// The name of a run: its variant and seed.
fn label(variant: &Variant, seed: u64) -> String {
    format!("{}, seed {seed}", variant_label(variant))
}

fn violations(Finished { variant, results, .. }: &Finished) -> String {
    let (seed, more) = (results.seed, results.violations.len().saturating_sub(SHOWN));
    let shown =
        results.violations.iter().take(SHOWN).cloned().chain((more > 0).then(|| format!("and {more} more")));
    let list: String = shown.map(|violation| format!("\n  {violation}")).collect();
    format!("A promise broke in {}; replay it with --seed {seed}{list}", label(variant, seed))
}
