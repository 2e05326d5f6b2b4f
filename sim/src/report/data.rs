//! The data that is embedded in a report: which runs are listed, which of those are shown in detail, and the figures of
//! each.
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
use crate::experiment::Summary;

#[derive(Serialize)]
pub(super) struct Report {
    runs: Vec<Figures>,
    total_runs: usize,
    broken_runs: usize,
    /// Each distinct mesh, stored once, because the runs of a sweep usually share one.
    meshes: Vec<Mesh>,
}

#[derive(Serialize)]
struct Figures {
    label: String,
    name: String,
    /// The seed as text, because a JavaScript number would round it.
    seed: String,
    ended: f64,
    sites: usize,
    links: usize,
    bytes: u64,
    not_accepted: u64,
    summary: Summary,
    /// A summary for each priority that was used, the most urgent first.
    priorities: Vec<(Priority, Summary)>,
    violations: Vec<String>,
    total_violations: usize,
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
        let mut listed: Vec<_> = broken.iter().chain(&clean).copied().take(limits::RUNS).collect();
        let (detailed, moments) = share_cells(runs, &listed);
        listed.sort_unstable();

        let mut meshes = Vec::new();
        let figures = |index: usize| {
            let run = &runs[index];
            Figures::new(run, detailed.contains(&index).then(|| Detail::new(run, moments, &mut meshes)))
        };
        Self {
            runs: listed.into_iter().map(figures).collect(),
            total_runs: runs.len(),
            broken_runs: broken.len(),
            meshes,
        }
    }
}

/// Chooses the runs to show in detail, taking candidates in order while they fit in [`limits::CELLS`]. Also returns the
/// number of moments that each timeline can have.
fn share_cells(runs: &[Run<'_>], candidates: &[usize]) -> (Vec<usize>, usize) {
    let mut detailed = Vec::new();
    let mut cells_a_moment = 0;
    for &index in candidates.iter().take(limits::DETAILED_RUNS) {
        let experiment = runs[index].experiment;
        let with_this_run = cells_a_moment + experiment.sites.len() + 2 * experiment.links.len();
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
        let Run { label, experiment, results } = run;
        let quoted = if detail.is_some() { limits::VIOLATIONS } else { 1 };
        let text = |text: &String| clip(text, limits::TEXT_CHARS);
        Self {
            label: text(label),
            name: text(&experiment.name),
            seed: results.seed.to_string(),
            ended: results.ended.as_secs_f64(),
            sites: experiment.sites.len(),
            links: experiment.links.len(),
            bytes: results.links.iter().flat_map(|link| link.bytes).sum(),
            not_accepted: results.not_accepted,
            summary: results.summary(None),
            priorities: (Priority::ALL.into_iter().rev())
                .map(|priority| (priority, results.summary(Some(priority))))
                .filter(|(_, summary)| summary.sent > 0)
                .collect(),
            violations: results.violations.iter().take(quoted).map(text).collect(),
            total_violations: results.violations.len(),
            detail,
        }
    }
}

impl Detail {
    fn new(run: &Run<'_>, moments: usize, meshes: &mut Vec<Mesh>) -> Self {
        let mesh = Mesh::new(run.experiment);
        let timeline = Timeline::new(run, &mesh, moments);
        let mesh = meshes.iter().position(|known| *known == mesh).unwrap_or_else(|| {
            meshes.push(mesh);
            meshes.len() - 1
        });
        Self { mesh, timeline, delays: Delays::new(run.results), journeys: Journeys::new(run.results) }
    }
}
