//! The data that is embedded in a report: the figures of each run and each variant, and the detail of some runs.
//!
//! The field names must match the types in `page/data.js`.

use serde::Serialize;
use waypost_mcl::Priority;

use super::Run;
use super::delays::Delays;
use super::journeys::Journeys;
use super::limits::{self, clip};
use super::mesh::Mesh;
use super::timeline::Timeline;
use crate::experiment::{Summary, Totals};
use crate::table::{self, Table};

#[derive(Serialize)]
pub(super) struct Report {
    runs: Vec<Figures>,
    /// For each variant, the indexes of its runs.
    variants: Vec<Vec<usize>>,
    /// A row for each variant.
    comparison: Table,
    /// Each distinct mesh, stored once, because the runs of a sweep usually share one.
    meshes: Vec<Mesh>,
}

#[derive(Serialize)]
struct Figures {
    variant: String,
    name: String,
    /// The seed as text, because a JavaScript number would round it.
    seed: String,
    totals: Totals,
    summary: Summary,
    /// A summary for each priority that was used, the most urgent first.
    priorities: Vec<(Priority, Summary)>,
    /// A row for each of those priorities.
    by_priority: Table,
    violations: Vec<String>,
    detail: Option<Detail>,
}

#[derive(Serialize)]
struct Detail {
    mesh: usize,
    timeline: Timeline,
    delays: Delays,
    journeys: Journeys,
}

impl Report {
    pub(super) fn new(runs: &[Run<'_>]) -> Self {
        let (broken, clean): (Vec<_>, Vec<_>) =
            (0..runs.len()).partition(|&run| !runs[run].results.violations.is_empty());
        let (detailed, moments) = share_cells(runs, &[broken, clean].concat());
        let (mut meshes, waits) = (Vec::new(), limits::WAITS / detailed.len().max(1));
        let figures = |(index, run)| {
            Figures::new(
                run,
                detailed.contains(&index).then(|| Detail::new(run, moments, waits, &mut meshes)),
            )
        };
        let figures = Vec::from_iter(runs.iter().enumerate().map(figures));

        let indexes = Vec::from_iter(0..runs.len());
        let variants =
            Vec::from_iter(indexes.chunk_by(|&a, &b| runs[a].variant == runs[b].variant).map(<[_]>::to_vec));
        let of_run = |&run: &usize| (figures[run].summary.clone(), Some(figures[run].totals.clone()));
        let rows: Vec<Vec<table::Figures>> =
            variants.iter().map(|runs| runs.iter().map(of_run).collect()).collect();
        Self { runs: figures, variants, comparison: Table::new(&rows), meshes }
    }
}

/// Chooses the runs to show in detail, taking candidates in order while they fit in [`limits::CELLS`]. Also returns the
/// number of moments that each timeline can have.
fn share_cells(runs: &[Run<'_>], candidates: &[usize]) -> (Vec<usize>, usize) {
    let mut detailed = Vec::new();
    let mut cells_a_moment = 0;
    for &index in candidates.iter().take(limits::DETAILED_RUNS) {
        let experiment = runs[index].experiment;
        let with_this_run = cells_a_moment + experiment.sites.len() + 3 * experiment.links.len();
        if !detailed.is_empty() && with_this_run * limits::FEWEST_MOMENTS > limits::CELLS {
            break;
        }
        detailed.push(index);
        cells_a_moment = with_this_run;
    }
    (detailed, (limits::CELLS / cells_a_moment.max(1)).min(limits::MOMENTS))
}

impl Figures {
    fn new(run: &Run<'_>, detail: Option<Detail>) -> Self {
        let Run { variant, experiment, results } = run;
        let priorities = results.by_priority();
        let quoted = if detail.is_some() { limits::VIOLATIONS } else { 1 };
        let text = |text: &String| clip(text, limits::TEXT_CHARS);
        Self {
            variant: text(variant),
            name: text(&experiment.name),
            seed: results.seed.to_string(),
            totals: results.totals(experiment),
            summary: results.summary(None),
            by_priority: Table::new(&Vec::from_iter(
                priorities.iter().map(|(_, summary)| [(summary.clone(), None)]),
            )),
            priorities,
            violations: results.violations.iter().take(quoted).map(text).collect(),
            detail,
        }
    }
}

impl Detail {
    fn new(run: &Run<'_>, moments: usize, waits: usize, meshes: &mut Vec<Mesh>) -> Self {
        let mesh = Mesh::new(run.experiment);
        let (timeline, journeys) = (Timeline::new(run, &mesh, moments), Journeys::new(run, &mesh, waits));
        let mesh = meshes.iter().position(|known| *known == mesh).unwrap_or_else(|| {
            meshes.push(mesh);
            meshes.len() - 1
        });
        Self { mesh, timeline, delays: Delays::new(run.results), journeys }
    }
}
