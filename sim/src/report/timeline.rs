//! The state of each site and link over a run, at a bounded number of moments, for the report's map and charts.

use std::time::Duration;

use serde::Serialize;

use super::Run;
use super::limits::{EVENTS, thin};
use super::mesh::Mesh;
use crate::experiment::{Event, LinkResult, Sample, SiteFigures};

#[derive(Serialize)]
pub(super) struct Timeline {
    /// The time of each moment, in seconds. A step is the time from one moment to the next, and its values are stored
    /// at the later moment.
    moments: Vec<f64>,
    total_moments: usize,
    /// The most messages that waited in the whole mesh, and when.
    peak: (u64, f64),
    sites: Vec<SiteHistory>,
    links: Vec<LinkHistory>,
    events: Vec<(f64, String)>,
    total_events: usize,
}

#[derive(Serialize)]
struct SiteHistory {
    /// The backlog at each moment, or `None` while the site is off.
    backlog: Series,
    /// The exact peaks, which may lie between two moments.
    #[serde(flatten)]
    figures: SiteFigures,
}

#[derive(Serialize)]
struct LinkHistory {
    /// The [`LinkState`] at each moment.
    states: Series,
    /// The bytes carried in each step, from the site that dials and from the other.
    loads: [Series; 2],
    bytes: u64,
    /// The total time for which the link had a connection, in whole milliseconds.
    up_ms: u128,
    connections: usize,
}

#[derive(Clone, Copy)]
enum LinkState {
    Down = 0,
    /// Down at this moment, but up earlier in the step. Without this state, a short contact could be missed.
    Brief = 1,
    Up = 2,
}

/// A value for each moment, run-length encoded: an entry of `-n` repeats the previous value `n` more times.
#[derive(Serialize)]
struct Series(Vec<Option<i128>>);

impl FromIterator<Option<u64>> for Series {
    fn from_iter<I: IntoIterator<Item = Option<u64>>>(values: I) -> Self {
        let values: Vec<_> = values.into_iter().collect();
        let mut entries = Vec::new();
        for same in values.chunk_by(PartialEq::eq) {
            entries.push(same[0].map(i128::from));
            if same.len() > 1 {
                entries.push(Some(1 - same.len() as i128));
            }
        }
        Self(entries)
    }
}

impl Timeline {
    pub(super) fn new(run: &Run<'_>, mesh: &Mesh, moments: usize) -> Self {
        let Run { experiment, results, .. } = run;
        let kept: Vec<_> = thin(&results.samples, moments).map(|(_, sample)| sample).collect();
        let site = |(site, figures): (usize, _)| SiteHistory {
            backlog: kept.iter().map(|sample| sample.backlog[site]).collect(),
            figures,
        };
        let link = |(index, link)| LinkHistory::new(index, link, &kept, results.ended);

        let mut events: Vec<_> = experiment.events.iter().filter(|(at, _)| *at <= results.ended).collect();
        events.sort_by_key(|(at, _)| *at);
        Self {
            moments: kept.iter().map(|sample| sample.at.as_secs_f64()).collect(),
            total_moments: results.samples.len(),
            peak: (results.observed.peak_backlog.value, results.observed.peak_backlog.at.as_secs_f64()),
            sites: results.by_site(experiment).into_iter().enumerate().map(site).collect(),
            links: results.links.iter().enumerate().map(link).collect(),
            total_events: events.len(),
            events: (events.into_iter().take(EVENTS))
                .map(|(at, event)| (at.as_secs_f64(), describe(event, mesh)))
                .collect(),
        }
    }
}

impl LinkHistory {
    fn new(index: usize, link: &LinkResult, samples: &[&Sample], ended: Duration) -> Self {
        let steps = || (0..samples.len()).map(|nth| (samples[nth.saturating_sub(1)], samples[nth]));
        let state = |before: Duration, now: Duration| {
            let begun = link.up.partition_point(|[from, _]| *from <= now);
            match link.up[..begun].last() {
                // A connection that was still open at the end is recorded as ending then, but is shown as up.
                Some(&[_, until]) if until > now || until >= ended => LinkState::Up,
                Some(&[_, until]) if until > before => LinkState::Brief,
                _ => LinkState::Down,
            }
        };
        let up: Duration = link.up.iter().map(|[from, until]| until.saturating_sub(*from)).sum();
        Self {
            states: steps().map(|(before, now)| Some(state(before.at, now.at) as u64)).collect(),
            loads: [0, 1].map(|side| {
                steps()
                    .map(|(before, now)| {
                        Some(now.bytes[index][side].saturating_sub(before.bytes[index][side]))
                    })
                    .collect()
            }),
            bytes: link.bytes.iter().sum(),
            up_ms: up.as_millis(),
            connections: link.up.len(),
        }
    }
}

fn describe(event: &Event, mesh: &Mesh) -> String {
    match event {
        Event::Crash(site) => format!("{} loses power", mesh.site_label(*site)),
        Event::Restart(site) => format!("{} restarts", mesh.site_label(*site)),
        Event::Wipe(site) => format!("{} loses its disk", mesh.site_label(*site)),
        Event::Cut(link) => format!("{} is cut", mesh.link_label(*link)),
        Event::Mend(link) => format!("{} is mended", mesh.link_label(*link)),
        Event::Partition(sites) => match sites[..] {
            [site] => format!("{} is cut off", mesh.site_label(site)),
            _ => format!("{} sites are cut off", sites.len()),
        },
        Event::Heal => "every partition ends".to_owned(),
        Event::ClockStep(site, by) => format!("the clock of {} jumps by {by} s", mesh.site_label(*site)),
    }
}
