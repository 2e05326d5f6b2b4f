//! Tests that an agent acknowledges a message only after it has synced both the store's contents and the store's name.
//!
//! Links are encrypted, so a trace cannot show when a custody acknowledgement or a receipt is sent. The tests check the
//! state of the disk at the moment when one has been received. Every sync is delayed, so an acknowledgement that did
//! not wait for its sync would arrive long before the sync ends.
//!
//! The store is encrypted too, so a message's write is recognised by its size. No other write to the data file is as large.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Mesh, Process, Site, random_bytes, random_lines, wait_until};
use crate::trace::{Call, Effect, Trace, strace};

const SLOW_SYNCS: &str = "--inject=fsync,fdatasync:delay_enter=200ms";

/// A body's whole blocks are one write, and the rest of it is another.
const BLOCK: usize = 4096;

/// The sizes of a body that is larger than any record of the journal, and of a file in several parts.
const SMALL: usize = 4 * BLOCK;
const FILE: usize = 3 << 20;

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

    /// The present end of the trace.
    fn now(&self) -> usize {
        Trace::read(&self.output).end
    }

    /// Whether bodies of `size` bytes in all, written since the line `since`, would survive a power cut at this moment.
    fn has_durably(&self, since: usize, size: usize) -> bool {
        let trace = Trace::read(&self.output);
        assert_eq!(trace.renamed_before_sync(), [] as [&Path; 0]);
        let files = ["data", "redb"].map(|extension| Effect::Write(self.store.with_extension(extension)));
        let writes = trace.calls.iter().filter(|call| call.began >= since && files.contains(&call.effect));
        // A body counts once the write after it is durable too. In the end that is the commit's own record.
        let durable = Vec::from_iter(writes.take_while(|call| trace.is_durable(call, trace.end)));
        let bodies =
            durable.iter().rev().skip(1).filter(|call| call.effect == files[0] && call.bytes() >= SMALL);
        bodies.map(|call| call.bytes() + BLOCK).sum::<usize>() >= size
            && trace.is_durable(self.store_renames(&trace).last().unwrap(), trace.end)
    }

    /// Checks that bodies of `size` bytes in all have been made durable by the time that `send` returns.
    #[track_caller]
    fn assert_stores<T>(&self, size: usize, send: impl FnOnce() -> T) {
        let since = self.now();
        send();
        assert!(self.has_durably(since, size));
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

/// A body that does not compress.
fn body(size: usize) -> Vec<u8> {
    random_bytes(rand::random(), size)
}

fn send(site: &Site, command: &str, size: usize) {
    site.command(command).stdin(body(size)).ok();
}

#[test]
fn id_is_returned_only_after_the_message_and_store_name_are_synced() {
    let site = Mesh::new().found("solo");
    let web = site.serve_http("");
    let traced = Traced::start(&site);
    site.ok("send orders too-small-to-count");
    assert!(!traced.has_durably(0, SMALL));
    for command in ["send orders", "send orders@away", "publish prices.milk --retain", "call jobs --async"] {
        traced.assert_stores(SMALL, || send(&site, command, SMALL));
    }
    traced.assert_stores(SMALL, || site.command("send orders --lines").stdin(random_lines(40)).ok());
    traced.assert_stores(SMALL, || web.post("/v1/send/orders", body(SMALL)).is(202));
    let lease = site.recv_lease("jobs --lease 1m");
    traced.assert_stores(SMALL, || send(&site, &format!("reply {lease}"), SMALL));
    traced.assert_stores(FILE, || send(&site, "send reports", FILE));
}

#[test]
fn custody_and_receipt_are_sent_only_after_a_sync() {
    let mut mesh = Mesh::new();
    let relay = mesh.found("relay");
    let (mut shop, hq) = (mesh.join("shop", &[&relay]), mesh.join("hq", &[&relay]));
    let (at_relay, at_hq) = (Traced::start(&relay), Traced::start(&hq));
    shop.start();
    shop.wait_for_path(&["relay", "hq"]);

    for size in [SMALL, FILE] {
        at_hq.assert_stores(size, || send(&shop, "send orders@hq --ack delivered", size));
    }
    // With cut-through, a relay may pass on the next site's acknowledgement and write nothing itself.
    let (relay_since, hq_since) = (at_relay.now(), at_hq.now());
    send(&shop, "send orders@hq --ack copied", SMALL);
    assert!(at_relay.has_durably(relay_since, SMALL) || at_hq.has_durably(hq_since, SMALL));

    drop(at_hq.agent);
    at_relay.assert_stores(3 * SMALL, || send(&shop, "send orders@hq --ack copied", 3 * SMALL));
}

#[test]
fn message_leaves_its_origin_only_after_a_sync() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let shop = mesh.join("shop", &[&hq]);
    hq.start();
    let traced = Traced::start(&shop);
    hq.wait_for_path(&["shop"]);
    traced.assert_stores(SMALL, || {
        let _sending = shop.command("send orders@hq").stdin(body(SMALL)).spawn();
        hq.ok("recv orders")
    });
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
    traced.assert_stores(SMALL, || send(&site, "send orders", SMALL));
    assert_eq!(traced.store_renames(&Trace::read(&traced.output)).len(), 1);
}
