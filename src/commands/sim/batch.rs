//! Many runs: their seeds, their share of the cores, and their progress bar.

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
    #[arg(long, value_name = "N", conflicts_with = "seed", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    seeds: Option<u64>,
}

impl Seeds {
    /// The seeds that were asked for, or else so many.
    pub(super) fn or(&self, count: u64) -> RangeInclusive<u64> {
        self.seed.map_or(FIRST_SEED..=self.seeds.unwrap_or(count), |seed| seed..=seed)
    }
}

thread_local! {
    static RUNNING: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Does the jobs on every core, and yields their results in order. A few for each core wait their turn.
///
/// Each job comes with what to call it. That is said at once if the job panics.
pub(super) fn in_order<T: Send + 'static>(
    jobs: impl Iterator<Item = (String, impl FnOnce() -> T + Send + 'static)>,
) -> impl Stream<Item = T> {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        RUNNING.with_borrow(|name| (!name.is_empty()).then(|| say(format!("That was in {name}."))));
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

/// A bar on stderr, if that is a terminal. It goes when it is dropped.
pub(super) fn progress_bar(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>3}  {wide_msg}")
        .expect("the template is valid");
    ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Prints a line of results while a bar may be showing.
pub(super) async fn print_above(bar: &ProgressBar, line: String) -> anyhow::Result<()> {
    if io::stdout().is_terminal() {
        return Ok(bar.suspend(|| writeln!(io::stdout(), "{line}"))?);
    }
    Ok(print_line(line).await?)
}
