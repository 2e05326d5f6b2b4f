//! Checks the simulator's results on published topologies and contact plans against their expected figures.
//!
//! Run the tests with `cargo test --test public_data`. They read the data from the folder that `WAYPOST_DATA` names, or
//! else from `../shared/data`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

/// Runs `waypost sim` on each file in `folder`. `faults` compares the figures with the expected ones, and the test
/// fails with every difference that it returns.
fn check(folder: &str, arguments: &[&str], faults: fn(&Value, &Value) -> Vec<String>) {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data");
    let data = env::var_os("WAYPOST_DATA").map_or_else(beside, PathBuf::from);
    let index = fs::read(data.join("expected.json"))
        .unwrap_or_else(|error| panic!("no public data in {} ({error}); set WAYPOST_DATA", data.display()));
    let mut files: BTreeMap<String, Value> = serde_json::from_slice(&index).unwrap();
    files.retain(|file, _| file.starts_with(folder));
    assert!(!files.is_empty(), "expected.json lists nothing in {folder}");

    let mut all = Vec::new();
    for (file, expected) in files {
        let mut command = Command::new(env!("CARGO_BIN_EXE_waypost"));
        let output = command.arg("sim").args(arguments).arg(data.join(&file)).arg("--json").output().unwrap();
        assert!(output.status.success(), "{file}: {}", String::from_utf8_lossy(&output.stderr));
        let found = serde_json::from_slice(&output.stdout).unwrap();
        all.extend(faults(&found, &expected).iter().map(|fault| format!("{file}: {fault}")));
    }
    assert!(all.is_empty(), "{}", all.join("\n"));
}

fn differences(fields: &[&str], found: &Value, expected: &Value) -> Vec<String> {
    let differing =
        fields.iter().filter(|&&field| !found[field].is_number() || found[field] != expected[field]);
    differing.map(|&field| format!("{field} is {}, not {}", found[field], expected[field])).collect()
}

#[test]
fn routes_are_shortest_on_every_topology() {
    check("topologies/", &["routes"], |found, expected| {
        differences(&["sites", "links", "reachable_pairs", "sum_hops", "diameter_hops"], found, expected)
    });
}

#[test]
fn every_contact_plan_meets_its_expected_deliveries_and_delay() {
    check("contact-plans/", &["run", "--traffic", "all-pairs"], |found, expected| {
        let mut faults = differences(&["sites", "contacts"], found, expected);
        assert_eq!(found["sent"], expected["pairs"]);
        let [delivered, practical, ideal] =
            [&found["delivered"], &expected["practical_pairs"], &expected["ideal_pairs"]]
                .map(|it| it.as_u64().unwrap());
        if !(practical..=ideal).contains(&delivered) {
            faults.push(format!("{delivered} were delivered, not from {practical} to {ideal}"));
        }
        let delays = found["mean_delay_s"].as_f64().zip(expected["practical_mean_arrival_s"].as_f64());
        if let Some((mean, target)) = delays.filter(|_| practical == ideal)
            && (mean - target).abs() > target * 0.1 + 5.0
        {
            faults.push(format!("the mean delay is {mean} s, not within 10% plus 5 s of {target} s"));
        }
        faults
    });
}
