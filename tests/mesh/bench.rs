//! `waypost bench` sends what it says, cleans up after itself, and leaves other people's messages alone.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Mesh, waypost};

/// The processes whose working folder is, or was, within `folder`.
fn processes_in(folder: &std::path::Path) -> usize {
    let folders =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    folders.filter(|cwd| cwd.starts_with(folder)).count()
}

#[test]
fn a_temporary_line_is_measured_in_each_way_and_removed() {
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
fn a_signal_leaves_no_agent_and_no_folder() {
    let temporary = tempfile::tempdir().unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let bench =
            waypost("bench --one-at-a-time --count 100000000").env("TMPDIR", temporary.path()).spawn();
        bench.wait_to_say("Timing");
        assert_eq!(processes_in(temporary.path()), 3);
        bench.signal(signal);

        bench.wait().fails(1, "interrupted");
        assert_eq!((fs::read_dir(&temporary).unwrap().count(), processes_in(temporary.path())), (0, 0));
    }
}

#[test]
fn in_a_real_mesh_it_only_adds_to_the_queue_and_says_so() {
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
fn what_cannot_be_measured_is_refused_before_anything_is_sent() {
    let site = Mesh::single();
    site.command("bench trial@nowhere").fails(4, "nothing was sent");
    for (flags, words) in [
        ("--size 7", "from 8 bytes"),
        ("--size 2MiB", "from 8 bytes"),
        ("--count 0", "--count"),
        ("--senders 501", "--senders"),
        ("--sites 17", "--sites"),
        ("--senders 2 --one-at-a-time", "cannot be used with"),
        ("trial --sites 2", "cannot be used with"),
    ] {
        site.command(&format!("bench {flags}")).fails(2, words);
    }
    assert_eq!(site.count("outbox"), 0);
    waypost("bench --agent till.client").fails(2, "temporary mesh");
}
