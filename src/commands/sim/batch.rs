//! Running many simulations: choosing their seeds, spreading them over the cores, and showing progress.

use std::cell::RefCell;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::panic;
use std::sync::Arc;
use std::thread::available_parallelism;

use futures_util::{Stream, StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::Semaphore;

use crate::terminal::{print_line, say};

/// The seed of a single run, and the first of several.
pub(super) const FIRST_SEED: u64 = 1;

#[derive(clap::Args)]
pub(super) struct Seeds {
    /// Run this one seed. The same seed gives the same result
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u64>,
    /// Run the seeds from 1 to N
    #[arg(long, value_name = "N", conflicts_with = "seed")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    seeds: Option<u64>,
}

impl Seeds {
    /// The seeds that the user asked for, or else the first `count` seeds.
    pub(super) fn or(&self, count: u64) -> RangeInclusive<u64> {
        self.seed.map_or(FIRST_SEED..=self.seeds.unwrap_or(count), |seed| seed..=seed)
    }
}

thread_local! {
    static RUNNING: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs the jobs in parallel on all cores, and yields their results in the order of the jobs. Only a few jobs for each
/// core are buffered.
///
/// Each job has a name, which is printed if the job panics.
pub(super) fn in_order<T: Send + 'static>(
    jobs: impl Iterator<Item = (String, impl FnOnce() -> T + Send + 'static)>,
) -> impl Stream<Item = T> {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        RUNNING.with_borrow(|name| (!name.is_empty()).then(|| say(format!("The panic happened in {name}."))));
    }));
    let cores = available_parallelism().map_or(1, NonZeroUsize::get);
    let free = Arc::new(Semaphore::new(cores));
    let start = move |(name, job): (String, _)| {
        let (free, job): (_, Box<dyn FnOnce() -> T + Send>) = (free.clone(), Box::new(job));
        async move {
            let _core = free.acquire().await;
            let work = move || {
                RUNNING.set(name);
                job()
            };
            tokio::task::spawn_blocking(work)
                .await
                .unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
        }
    };
    stream::iter(jobs).map(start).buffered(4 * cores)
}

/// A progress bar that shows if stderr is a terminal, and is cleared when it is dropped.
pub(super) fn progress_bar(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>3}  {wide_msg}")
        .expect("the template is valid");
    ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Prints a line of results without garbling the progress bar.
pub(super) async fn print_above(bar: &ProgressBar, line: String) -> anyhow::Result<()> {
    if io::stdout().is_terminal() {
        return Ok(bar.suspend(|| writeln!(io::stdout(), "{line}"))?);
    }
    Ok(print_line(line).await?)
}
