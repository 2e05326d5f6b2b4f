//! Tests a store that is removed or replaced under a running agent. `tests/syncs` covers syncs that fail or hang.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::{Mesh, Process, Site, wait_until};

fn store(site: &Site) -> PathBuf {
    site.dir.join("store.redb")
}

/// Runs `doctor`, checks that it finds a problem, and returns its output.
#[track_caller]
fn diagnosis(site: &Site) -> String {
    site.command("doctor").fails(1, "found").text()
}

/// Starts an agent that the test expects to exit by itself.
fn start(site: &Site) -> Process {
    let agent = site.command("agent").spawn();
    agent.wait_for_stderr("is ready");
    agent
}

#[test]
fn deleted_renamed_or_replaced_store_is_restored_before_the_next_id() {
    for extension in ["redb", "data"] {
        removed_file_is_restored(extension);
    }
}

fn removed_file_is_restored(extension: &str) {
    let mut site = Mesh::single();
    let (path, other) = (store(&site).with_extension(extension), site.scratch("other"));
    let removals: [&dyn Fn() -> std::io::Result<()>; 3] =
        [&|| fs::remove_file(&path), &|| fs::rename(&path, &other), &|| {
            fs::write(&other, "another file").and_then(|()| fs::rename(&other, &path))
        }];
    for (round, remove) in removals.into_iter().enumerate() {
        site.send_numbered("orders", 0..100);
        remove().unwrap();
        site.send_numbered("orders", 100..200);
        site.crash();
        site.recv_numbered("orders", 0..200);
        let found = diagnosis(&site);
        assert!(found.contains(&format!("store.removed.{}.txt", round + 1)), "{found}");
        assert!(!found.contains("store-damaged"), "{found}");
    }
    let kept = site.dir.join(format!("store.removed.3.{extension}"));
    assert_eq!(fs::read_to_string(kept).unwrap(), "another file");
}

#[test]
fn idle_or_stopping_agent_restores_a_deleted_store() {
    let mut site = Mesh::single();
    site.ok("send orders first");
    fs::remove_file(store(&site)).unwrap();
    site.agent().wait_for_stderr("it has been put back");
    site.ok("send orders second");
    fs::remove_file(store(&site)).unwrap();
    site.restart();
    assert_eq!(site.ok("recv orders --count 2 --delimiter ,"), "first,second,");
    assert!(!site.log().contains("the store failed"), "{}", site.log());
}

#[test]
fn send_waits_while_the_store_cannot_be_restored() {
    let mut site = Mesh::single();
    site.ok("send orders first");
    // The agent writes the replacement store to `store.new`, so a folder with that name makes it fail.
    fs::create_dir(site.dir.join("store.new")).unwrap();
    fs::remove_file(store(&site)).unwrap();
    let mut sender = site.command("send orders second").spawn();
    site.agent().wait_for_stderr("Trying again in 800ms");
    assert!(sender.is_running() && sender.stdout().is_empty());

    fs::remove_dir(site.dir.join("store.new")).unwrap();
    sender.wait().ok();
    site.crash();
    assert_eq!(site.ok("recv orders --count 2 --delimiter ,"), "first,second,");
}

#[test]
fn store_overwritten_in_place_is_reported_and_later_sends_are_kept() {
    let mut site = Mesh::single();
    site.ok("send orders early");
    site.stop();
    let older = fs::read(store(&site)).unwrap();
    site.start();
    for (contents, left) in [(older, "early,later,"), (Vec::new(), "later,")] {
        site.ok("send orders overwritten");
        // The agent is paused so that it cannot see, and salvage, a half-written file.
        site.agent().signal(Signal::STOP);
        fs::write(store(&site), contents).unwrap();
        site.agent().signal(Signal::CONT);
        site.ok("send orders later");
        site.crash();
        assert_eq!(site.ok("recv orders --follow --timeout 0s --delimiter ,"), left);
    }
    let found = diagnosis(&site);
    assert!(found.contains("store.damaged.1.txt") && found.contains("store.damaged.2.txt"), "{found}");
}

#[test]
fn data_file_overwritten_in_place_is_reported_and_later_sends_are_kept() {
    let mut site = Mesh::single();
    site.send_numbered("overwritten", 0..100);
    site.agent().signal(Signal::STOP);
    fs::write(site.dir.join("store.data"), "").unwrap();
    site.agent().signal(Signal::CONT);
    site.ok("send orders later");
    site.crash();
    assert_eq!(site.ok("recv orders"), "later");
    assert!(diagnosis(&site).contains("store.damaged.1.txt"));
}

#[test]
fn agent_saves_its_store_and_exits_when_its_folder_is_removed() {
    let mut site = Mesh::new().found("solo");
    let (agent, backup) = (start(&site), site.scratch("backup"));
    site.command("backup").arg(&backup).ok();
    let mut sender = site.command("send orders --lines").piped().spawn();
    let mut input = sender.input();
    input.write_all(b"before\n").unwrap();
    sender.wait_for_lines(1);

    agent.signal(Signal::STOP);
    site.wipe();
    input.write_all(b"after\n").unwrap();
    agent.signal(Signal::CONT);
    agent.wait().fails(1, "has been removed or moved");
    assert_eq!(sender.stdout().lines().count(), 1);
    drop(sender);

    // These are the recovery steps that the agent's report gives.
    site.command("restore").arg(&backup).ok();
    for extension in ["redb", "data"] {
        let saved = site.dir.join(format!("store.removed.1.{extension}"));
        fs::rename(saved, store(&site).with_extension(extension)).unwrap();
    }
    site.start();
    assert_eq!(site.ok("recv orders"), "before");
}

#[test]
fn agent_exits_with_an_intact_store_when_its_folder_is_moved() {
    let mut site = Mesh::new().found("solo");
    let agent = start(&site);
    site.ok("send orders crates");
    let moved = site.scratch("moved");
    let old = std::mem::replace(&mut site.dir, moved);
    fs::rename(&old, &site.dir).unwrap();
    agent.wait().fails(1, "has been removed or moved");
    assert!(!old.exists());

    site.start();
    assert_eq!(site.ok("recv orders"), "crates");
    wait_until("doctor finds nothing", || site.command("doctor").run().status == Some(0));
}
