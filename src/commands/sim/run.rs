//! `waypost sim run`: runs every variant of a scenario with every seed, and prints or saves the results.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use indicatif::ProgressBar;
use waypost_sim::experiment::{self, Progress, Results};
use waypost_sim::input::{Built, Setting, Study, Variant};

use super::batch::{Seeds, in_order, print_above, progress_bar};
use super::outputs::Outputs;
use super::summary::{self, Comparison, plain, time};
use crate::exit::Exit;
use crate::terminal::{print_line, say};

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
  waypost sim run mine.toml --set links.loss=0,0.02 --seeds 5
  waypost sim run Abilene.graphml plan.ionrc --traffic all-pairs --json
  waypost sim run Abilene.graphml --scenario outages.toml --csv results")]
pub(super) struct Run {
    /// A scenario (TOML), a topology (GraphML, GML) or a contact plan (ION)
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
    /// Write runs.csv, messages.csv and links.csv into this folder
    #[arg(long, value_name = "DIR")]
    csv: Option<PathBuf>,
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
            match (self.json, runs) {
                (true, _) => print_above(&bar, summary::json(&run)?).await?,
                (false, 1) => print_above(&bar, summary::by_priority(&run)).await?,
                (false, _) => comparison.add(&run),
            }
            outputs.add(run)?;
        }
        bar.finish_and_clear();
        outputs.finish()?;
        if let Some(table) = comparison.table() {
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
            let remark = plain(&format!("{}: {remark}", variant.file.display()));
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
        bar.set_message(format!("at {}: {sent} sent, {delivered} arrived", time(now.as_secs_f64())));
    });
    bar.inc(STEPS - shown);
    Ok(Finished { variant, built, results })
}

/// The name of a run: its file, settings and seed.
pub(super) fn label(variant: &Variant, seed: u64) -> String {
    let choices: String =
        variant.choices.iter().map(|choice| format!(", {}={}", choice.key, choice.value)).collect();
    plain(&format!("{}{choices}, seed {seed}", variant.file.display()))
}

fn violations(Finished { variant, results, .. }: &Finished) -> String {
    let (seed, more) = (results.seed, results.violations.len().saturating_sub(SHOWN));
    let shown =
        results.violations.iter().take(SHOWN).cloned().chain((more > 0).then(|| format!("and {more} more")));
    let list: String = shown.map(|violation| format!("\n  {violation}")).collect();
    format!("A promise broke in {}; replay it with --seed {seed}{list}", label(variant, seed))
}
