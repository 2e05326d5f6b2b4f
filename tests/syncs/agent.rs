//! Tests that an agent acknowledges a message only after it has synced both the store's contents and the store's name.
//!
//! Links are encrypted, so a trace cannot show when a custody acknowledgement or a receipt is sent. The tests check the
//! state of the disk at the moment when one has been received. Every sync is delayed, so an acknowledgement that did
//! not wait for its sync would arrive long before the sync ends.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Mesh, Process, Site, random_bytes, wait_until};
use crate::trace::{Call, Effect, Trace, strace};

const SLOW_SYNCS: &str = "--inject=fsync,fdatasync:delay_enter=200ms";

/// An agent that runs under strace, with slow syncs.
struct Traced {
    agent: Process,
    output: PathBuf,
    store: PathBuf,
}

impl Traced {
    fn start(site: &Site) -> Self {
        let output = site.scratch("trace");
        // With `--daemonize`, strace runs as a grandchild, so the process that the harness kills is the agent.
        let command =
            strace(&output).args(["--daemonize", SLOW_SYNCS, env!("CARGO_BIN_EXE_waypost"), "agent"]);
        let agent = command.env("WAYPOST_DIR", &site.dir).spawn();
        agent.wait_for_stderr("is ready");
        Self { agent, output, store: site.dir.join("store.redb") }
    }

    /// Whether every one of `markers` would be in the store after a power cut at this moment.
    fn has_durably(&self, markers: &[&str]) -> bool {
        let trace = Trace::read(&self.output);
        assert_eq!(trace.renamed_before_sync(), [] as [&Path; 0]);
        let is_written = |marker: &&str| {
            let files = ["redb", "data"].map(|extension| Effect::Write(self.store.with_extension(extension)));
            let writes = |call: &&Call| files.contains(&call.effect) && call.text.contains(marker);
            trace.calls.iter().filter(writes).any(|call| trace.is_durable(call, trace.end))
        };
        let store_renames = self.store_renames(&trace);
        markers.iter().all(is_written) && trace.is_durable(store_renames.last().unwrap(), trace.end)
    }

    /// The calls that renamed or linked a file to the store's path.
    fn store_renames<'a>(&self, trace: &'a Trace) -> Vec<&'a Call> {
        trace
            .calls
            .iter()
            .filter(|call| matches!(&call.effect, Effect::Name(_, it) if *it == self.store))
            .collect()
    }
}

/// Writes a file that does not compress, and returns markers that are spread through all its parts.
fn marked_file(path: &Path) -> Vec<String> {
    let markers = Vec::from_iter((0..12).map(|index| format!("part-{index}-of-the-file")));
    let pieces =
        (0..).zip(&markers).map(|(seed, marker)| [marker.as_bytes(), &random_bytes(seed, 64 << 10)].concat());
    fs::write(path, Vec::from_iter(pieces).concat()).unwrap();
    markers
}

#[test]
fn id_is_returned_only_after_the_message_and_store_name_are_synced() {
    let site = Mesh::new().found("solo");
    let web = site.serve_http("");
    let traced = Traced::start(&site);
    assert!(!traced.has_durably(&["first-of-all"]));
    for (command, marker) in [("send orders", "first-of-all"), ("send orders@away", "for-elsewhere")] {
        site.ok(&format!("{command} {marker}"));
        assert!(traced.has_durably(&[marker]), "{command}");
    }
    site.command("send orders --lines").stdin("line-one\nline-two\n").ok();
    assert!(traced.has_durably(&["line-one", "line-two"]));
    site.ok("publish prices.milk kept-value --retain");
    assert!(traced.has_durably(&["kept-value"]));
    web.post("/v1/send/orders", "over-http").is(202);
    assert!(traced.has_durably(&["over-http"]));

    site.ok("call jobs the-request --async");
    assert!(traced.has_durably(&["the-request"]));
    let lease = site.recv_lease("jobs --lease 1m");
    site.ok(&format!("reply {lease} the-reply"));
    assert!(traced.has_durably(&["the-reply"]));

    let markers = marked_file(&site.scratch("file"));
    site.command("send reports --file").arg(site.scratch("file")).ok();
    assert!(traced.has_durably(&Vec::from_iter(markers.iter().map(String::as_str))));
}

#[test]
fn custody_and_receipt_are_sent_only_after_a_sync() {
    let mut mesh = Mesh::new();
    let relay = mesh.found("relay");
    let (mut shop, hq) = (mesh.join("shop", &[&relay]), mesh.join("hq", &[&relay]));
    let (at_relay, at_hq) = (Traced::start(&relay), Traced::start(&hq));
    shop.start();
    shop.wait_for_path(&["relay", "hq"]);

    shop.ok("send orders@hq to-be-receipted --ack delivered");
    assert!(at_hq.has_durably(&["to-be-receipted"]));
    let markers = marked_file(&shop.scratch("file"));
    shop.command("send reports@hq --ack delivered --file").arg(shop.scratch("file")).ok();
    assert!(at_hq.has_durably(&Vec::from_iter(markers.iter().map(String::as_str))));
    // With cut-through, a relay may pass on the next site's acknowledgement and write nothing itself.
    shop.ok("send orders@hq passed-along --ack copied");
    assert!(at_relay.has_durably(&["passed-along"]) || at_hq.has_durably(&["passed-along"]));

    drop(at_hq.agent);
    shop.ok("send orders@hq left-at-the-relay --ack copied");
    assert!(at_relay.has_durably(&["left-at-the-relay"]));
}

#[test]
fn message_leaves_its_origin_only_after_a_sync() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let shop = mesh.join("shop", &[&hq]);
    hq.start();
    let traced = Traced::start(&shop);
    hq.wait_for_path(&["shop"]);
    let _sending = shop.command("send orders@hq on-its-way").spawn();
    assert_eq!(hq.ok("recv orders"), "on-its-way");
    assert!(traced.has_durably(&["on-its-way"]));
}

#[test]
fn compacted_store_has_its_name_synced_before_the_next_id() {
    // A restore puts even large bodies in redb's file.
    let (mut site, backup) = (Mesh::single(), "backup");
    site.send_file("reports", "survey", &random_bytes(1, 6 << 20));
    site.command("backup").arg(site.scratch(backup)).ok();
    site.stop();
    site.wipe();
    site.command("restore").arg(site.scratch(backup)).ok();
    let traced = Traced::start(&site);
    let first_file = fs::File::open(&traced.store).unwrap();
    site.ok("queue purge reports");
    wait_until("the store is replaced", || rustix::fs::fstat(&first_file).unwrap().st_nlink == 0);
    site.ok("send orders in-the-copy");
    assert!(traced.has_durably(&["in-the-copy"]));
    assert_eq!(traced.store_renames(&Trace::read(&traced.output)).len(), 1);
}
