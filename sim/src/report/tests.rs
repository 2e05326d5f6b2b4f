//! Tests of the data that is embedded in the report. `tests/browser` tests how the page displays it.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Run, html, limits, scripts};
use crate::experiment::{Experiment, Fate, Link, LinkResult, MessageResult, Results, Sample, Schedule, Site};
use crate::world::{Line, Observations, SiteSpec};

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn star(leaves: usize) -> Experiment {
    let site = |index| Site {
        spec: SiteSpec::new(format!("s{index}").parse().unwrap()),
        label: String::new(),
        position: None,
    };
    let link = |leaf| Link {
        ends: [leaf, 0],
        cost: 1,
        line: Line::default(),
        schedule: Schedule::Always,
        outages: None,
    };
    Experiment {
        sites: (0..=leaves).map(site).collect(),
        links: (1..=leaves).map(link).collect(),
        ..Experiment::default()
    }
}

/// The results of a run of `experiment` in which nothing happened.
fn empty(experiment: &Experiment) -> Results {
    let mut observed = Observations::default();
    observed.sites.resize(experiment.sites.len(), Default::default());
    Results { observed, ..Results::default() }
}

/// A message for the hub, which was sent at the start and never left its origin.
fn message(from: usize, fate: Fate, ended: u64) -> MessageResult {
    let (accepted, least_delay) = (Some(secs(0)), Some(secs(1)));
    MessageResult { from, fate, ended: secs(ended), accepted, least_delay, ..MessageResult::default() }
}

fn page(experiment: &Experiment, results: &[&Results]) -> String {
    let runs: Vec<_> =
        results.iter().map(|results| Run { variant: "run".into(), experiment, results }).collect();
    html(&runs)
}

fn data(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"id="data">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn imported_scripts_are_embedded() {
    for (path, source) in scripts() {
        for import in source.split(r##"from "#"##).skip(1).filter_map(|rest| rest.split('"').next()) {
            assert!(scripts().any(|(known, _)| *known == import), "{path} imports {import}");
        }
    }
}

#[test]
fn labels_cannot_close_the_script_element() {
    let label = r#"</script><!-- "{data}" <script>"#;
    let mut experiment = star(1);
    experiment.sites[0].label = label.into();
    let page = page(&experiment, &[&Results::default()]);
    assert!(!page.contains("<!--"));
    let sites = &data(&page)["meshes"][0]["sites"];
    assert_eq!([&sites[0]["label"], &sites[1]["label"]], [label, "s1"]);
}

#[test]
fn contact_between_samples_is_shown() {
    let sample = |(at, bytes)| Sample { at: secs(at), backlog: vec![Some(3), None], bytes: vec![[bytes, 0]] };
    let results = Results {
        ended: secs(40),
        links: vec![LinkResult {
            up: vec![[secs(12), secs(13)], [secs(35), secs(40)]],
            bytes: [5, 4],
            ..LinkResult::default()
        }],
        samples: [(0, 0), (10, 0), (20, 7), (30, 7), (40, 9)].map(sample).into(),
        ..empty(&star(1))
    };
    let timeline = &data(&page(&star(1), &[&results]))["runs"][0]["detail"]["timeline"];
    assert_eq!(timeline["links"][0]["states"], json!([0, -1, 1, 0, 2]));
    assert_eq!(timeline["links"][0]["loads"], json!([[0, -1, 7, 0, 2], [0, -4]]));
    assert_eq!([0, 1].map(|site| &timeline["sites"][site]["backlog"]), [&json!([3, -4]), &json!([null, -4])]);
}

#[test]
fn every_message_is_listed_or_else_the_slowest_the_missing_and_a_spread_of_all() {
    let listed = |count: usize| {
        let mut messages = vec![message(1, Fate::Delivered, 5); count];
        (messages[77], messages[501]) = (message(1, Fate::Delivered, 6), message(1, Fate::Lost, 1));
        let report = data(&page(&star(1), &[&Results { messages, ..empty(&star(1)) }]));
        let journeys = report["runs"][0]["detail"]["journeys"]["messages"].as_array().unwrap();
        Vec::from_iter(journeys.iter().map(|journey| journey[0].as_u64().unwrap()))
    };
    assert_eq!(listed(1000), Vec::from_iter(1..=1000));
    let some = listed(3 * limits::WAITS);
    assert!(some.len() == limits::WAITS && some.contains(&78) && some.contains(&502));
    assert!(some.windows(2).all(|pair| pair[1] - pair[0] < 20));
}

#[test]
fn failed_run_is_always_detailed() {
    let clean = Results::default();
    let broken = Results { violations: vec!["P3".into()], ..Results::default() };
    let mut results = vec![&clean; 2 * limits::DETAILED_RUNS];
    results.push(&broken);
    let report = data(&page(&star(1), &results));
    let runs = report["runs"].as_array().unwrap();
    assert_eq!((runs.len(), &runs[runs.len() - 1]["violations"]), (results.len(), &json!(["P3"])));
    assert!(runs[runs.len() - 1]["detail"].is_object());
}

#[test]
fn page_size_is_bounded() {
    const LEAVES: usize = 1000;
    // No value repeats from one moment to the next, so run-length encoding saves nothing.
    let sample = |nth: u64| Sample {
        at: secs(nth * 10),
        backlog: vec![Some(1000 + nth); LEAVES + 1],
        bytes: vec![[nth * nth * 1000; 2]; LEAVES],
    };
    let flapping = (0..100).map(|nth| [secs(nth * 37), secs(nth * 37 + 11)]).collect();
    let results = Results {
        ended: secs(4000),
        messages: (0..200_000)
            .map(|nth| message(1 + nth % LEAVES, Fate::Delivered, nth as u64 % 4000))
            .collect(),
        links: vec![LinkResult { up: flapping, bytes: [1 << 30; 2], ..LinkResult::default() }; LEAVES],
        samples: (0..=400).map(sample).collect(),
        ..empty(&star(LEAVES))
    };
    let page = page(&star(LEAVES), &[&results; 12]);
    assert!(page.len() < 20 << 20, "{} bytes", page.len());
    let run = &data(&page)["runs"][0];
    assert_eq!(run["summary"]["delivered"], 200_000);
    let moments = run["detail"]["timeline"]["moments"].as_array().unwrap();
    assert!((limits::FEWEST_MOMENTS..400).contains(&moments.len()));
    assert_eq!(moments.last().unwrap(), 4000.0);
}
