//! Checks the metrics and the example alerts with Prometheus's own tool.
//!
//! Run the tests with `cargo test --test prometheus`. They need `promtool` on the `PATH`.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "mesh/harness/mod.rs"]
mod harness;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use harness::{Invocation, Mesh, wait_until};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn promtool(arguments: &str) -> Invocation {
    Invocation::of("promtool").args(arguments.split(' ')).current_dir(Path::new(ROOT).join("monitoring"))
}

/// The names of the metrics that appear in `text`.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words.filter(|word| word.starts_with("waypost_")).collect()
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

#[test]
fn example_alerts_are_valid_and_each_is_tested() {
    promtool("check config --syntax-only prometheus.yml").ok();
    promtool("check rules alerts.yml").ok();
    promtool("test rules alerts.test.yml").ok();
    let (alerts, tests) = (read("monitoring/alerts.yml"), read("monitoring/alerts.test.yml"));
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {alert}\n")), "{alert} has no test");
    }
}

#[test]
fn exported_metrics_are_valid_and_match_the_manual() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join_with("ship", hq.address(), "name = 'satellite'\nbudget = '1GB/30d'");
    hq.configure("[queue.log]\nretention = '1h'\n[contract.alarm]\nexpected = '1s'\nmaximum = '1m'");
    let web = hq.serve_http("");
    hq.start();
    ship.start();
    for command in [
        "send log entry",
        "recv log --group audit",
        "send orders@elsewhere lost",
        "send orders stale --ttl 1ms",
    ] {
        hq.ok(command);
    }
    let mut page = String::new();
    wait_until("the ship has answered, and the dead letter is found", || {
        page = web.get("/metrics?fleet=true").is(200).text();
        page.contains("waypost_fleet_age_seconds{site=\"ship\"}") && page.contains("kind=\"dead-letters\"")
    });
    promtool("check metrics").stdin(&page).ok();
    promtool("check metrics").stdin(web.get("/metrics").is(200).body).ok();

    let samples = String::from_iter(page.split_inclusive('\n').filter(|line| !line.starts_with('#')));
    assert_eq!(names(&samples), names(&page), "a metric has no sample");
    assert_eq!(names(&samples), names(&read("docs/reference/monitoring.md")));
    for file in ["monitoring/alerts.yml", "monitoring/alerts.test.yml"] {
        assert_eq!(&names(&read(file)) - &names(&samples), BTreeSet::new(), "{file}");
    }
}
