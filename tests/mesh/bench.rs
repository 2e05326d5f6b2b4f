//! Tests that `waypost bench` sends what it reports, cleans up after itself, and leaves other messages alone.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Mesh, waypost};

/// Counts the processes whose working folder is inside `folder`, even if that has been deleted.
fn processes_in(folder: &std::path::Path) -> usize {
    let folders =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    folders.filter(|cwd| cwd.starts_with(folder)).count()
}

#[test]
fn each_mode_runs_on_a_temporary_mesh_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    for (flags, mode, senders) in [
        ("--size 70KiB", "pipelined", 1),
        ("--senders 7 --sites 2 --size 13", "senders", 7),
        ("--one-at-a-time --sites 1", "one-at-a-time", 1),
    ] {
        let printed =
            waypost(&format!("bench --count 50 --json {flags}")).env("TMPDIR", temporary.path()).ok();
        let results: Value = serde_json::from_str(&printed).unwrap();
        let [run] = &results["runs"].as_array().unwrap()[..] else { panic!("{printed}") };
        assert!(run["mode"] == mode && run["senders"] == senders && run["messages"] == 50, "{printed}");
        let latencies = ["p50_ms", "p90_ms", "p99_ms", "max_ms"].map(|field| run[field].as_f64().unwrap());
        assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{printed}");
    }
    assert_eq!((fs::read_dir(&temporary).unwrap().count(), processes_in(temporary.path())), (0, 0));
}

#[test]
fn interrupted_bench_leaves_no_agent_or_folder() {
    let temporary = tempfile::tempdir().unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let bench =
            waypost("bench --one-at-a-time --count 100000000").env("TMPDIR", temporary.path()).spawn();
        bench.wait_for_stderr("Timing");
        assert_eq!(processes_in(temporary.path()), 3);
        bench.signal(signal);

        bench.wait().fails(1, "interrupted");
        assert_eq!((fs::read_dir(&temporary).unwrap().count(), processes_in(temporary.path())), (0, 0));
    }
}

#[test]
fn bench_on_a_real_mesh_only_adds_messages_and_reports_them() {
    let [shop, hq] = Mesh::line(["shop", "hq"]);
    shop.ok("send trial@hq precious --ack delivered");

    let bench = shop.command("bench trial@hq").run();
    let table = bench.ok();
    assert!(["pipelined", "100 senders", "one-at-a-time"].iter().all(|row| table.contains(row)), "{table}");
    let stay = format!("\n{} messages stay in trial@hq", hq.ready("trial") - 1);
    assert!(bench.stderr.contains(&stay), "{}", bench.stderr);
    assert_eq!(hq.ok("recv trial"), "precious");
    assert_eq!(hq.json("recv trial --json")["headers"]["waypost-bench"], "1");
}

#[test]
fn invalid_options_are_refused_before_sending() {
    let site = Mesh::single();
    site.command("bench trial@nowhere").fails(4, "nothing was sent");
    for (flags, fragment) in [
        ("--size 7", "from 8 bytes"),
        ("--size 2MiB", "from 8 bytes"),
        ("--count 0", "--count"),
        ("--senders 501", "--senders"),
        ("--sites 17", "--sites"),
        ("--senders 2 --one-at-a-time", "cannot be used with"),
        ("trial --sites 2", "cannot be used with"),
    ] {
        site.command(&format!("bench {flags}")).fails(2, fragment);
    }
    assert_eq!(site.count("outbox"), 0);
    waypost("bench --agent till.client").fails(2, "temporary mesh");
}
