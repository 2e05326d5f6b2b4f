//! Tests of the data that is embedded in the report. `tests/browser` tests how the page displays it.

use std::time::Duration;

use serde_json::{Value, json};
use waypost_mcl::Priority;

use super::{Run, html, limits, scripts};
use crate::experiment::{Experiment, Fate, Link, LinkResult, MessageResult, Results, Sample, Schedule, Site};
use crate::world::{Line, SiteSpec};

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

/// A delivered message that was sent to the hub at the start.
fn message(from: usize, delay: u64) -> MessageResult {
    MessageResult {
        from,
        to: 0,
        priority: Priority::Normal,
        size: 16,
        sent: secs(0),
        fate: Fate::Delivered,
        delay: Some(secs(delay)),
        least_delay: Some(secs(1)),
        round_trip: None,
        visits: vec![(secs(0), from), (secs(delay), 0)],
        duplicated: false,
        out_of_order: false,
    }
}

fn page(experiment: &Experiment, results: &[&Results]) -> String {
    let runs: Vec<_> =
        results.iter().map(|results| Run { label: "run".into(), experiment, results }).collect();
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
    let sample = |(at, bytes)| Sample { at: secs(at), backlog: vec![Some(3), None], bytes: vec![bytes] };
    let results = Results {
        ended: secs(40),
        links: vec![LinkResult { up: vec![[secs(12), secs(13)], [secs(35), secs(40)]], bytes: [5, 4] }],
        samples: [(0, 0), (10, 0), (20, 7), (30, 7), (40, 9)].map(sample).into(),
        ..Results::default()
    };
    let timeline = &data(&page(&star(1), &[&results]))["runs"][0]["detail"]["timeline"];
    assert_eq!(timeline["links"][0]["states"], json!([0, -1, 1, 0, 2]));
    assert_eq!(timeline["links"][0]["load"], json!([0, -1, 7, 0, 2]));
    assert_eq!(
        timeline["sites"],
        json!([{"backlog": [3, -4], "peak": 3}, {"backlog": [null, -4], "peak": 0}])
    );
}

#[test]
fn one_slow_pair_does_not_hide_others() {
    let messages = (100..200).map(|delay| message(1, delay)).chain([message(2, 5)]).collect();
    let report = data(&page(&star(2), &[&Results { messages, ..Results::default() }]));
    let slowest = report["runs"][0]["detail"]["journeys"]["slowest"].as_array().unwrap();
    let delays: Vec<_> = slowest.iter().map(|journey| &journey["delay"]).collect();
    assert_eq!(delays, [199.0, 198.0, 197.0, 5.0]);
}

#[test]
fn long_journey_keeps_ends_and_longest_wait() {
    let visits =
        (0..1000).map(|nth| (secs(if nth > 700 { nth + 50 } else { nth }), nth as usize % 2)).collect();
    let results =
        Results { messages: vec![MessageResult { visits, ..message(1, 1049) }], ..Results::default() };
    let report = data(&page(&star(1), &[&results]));
    let stops = report["runs"][0]["detail"]["journeys"]["slowest"][0]["stops"].as_array().unwrap();
    assert_eq!(stops.len(), limits::STOPS);
    for stop in [json!([0, 0.0, 1.0]), json!([0, 700.0, 51.0]), json!([1, 1049.0, 0.0])] {
        assert!(stops.contains(&stop), "{stop}");
    }
}

#[test]
fn failed_run_is_always_detailed() {
    let clean = Results::default();
    let broken = Results { violations: vec!["P3".into()], ..Results::default() };
    let mut results = vec![&clean; 2 * limits::RUNS];
    results.push(&broken);
    let report = data(&page(&star(1), &results));
    let runs = report["runs"].as_array().unwrap();
    assert_eq!((runs.len(), &report["total_runs"]), (limits::RUNS, &json!(results.len())));
    assert_eq!(runs[limits::RUNS - 1]["violations"], json!(["P3"]));
    assert!(runs[limits::RUNS - 1]["detail"].is_object());
}

#[test]
fn page_size_is_bounded() {
    const LEAVES: usize = 1000;
    // No value repeats from one moment to the next, so run-length encoding saves nothing.
    let sample = |nth: u64| Sample {
        at: secs(nth * 10),
        backlog: vec![Some(1000 + nth); LEAVES + 1],
        bytes: vec![nth * nth * 1000; LEAVES],
    };
    let flapping = (0..100).map(|nth| [secs(nth * 37), secs(nth * 37 + 11)]).collect();
    let results = Results {
        ended: secs(4000),
        messages: (0..200_000).map(|nth| message(1 + nth % LEAVES, nth as u64 % 4000)).collect(),
        links: vec![LinkResult { up: flapping, bytes: [1 << 30; 2] }; LEAVES],
        samples: (0..=400).map(sample).collect(),
        ..Results::default()
    };
    let page = page(&star(LEAVES), &[&results; 12]);
    assert!(page.len() < 8 << 20, "{} bytes", page.len());
    let run = &data(&page)["runs"][0];
    assert_eq!(run["summary"]["delivered"], 200_000);
    let moments = run["detail"]["timeline"]["moments"].as_array().unwrap();
    assert!((limits::FEWEST_MOMENTS..400).contains(&moments.len()));
    assert_eq!(moments.last().unwrap(), 4000.0);
}
