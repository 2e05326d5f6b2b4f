//! A store that is removed or replaced under a running agent. Failed and hanging syncs are in `tests/syncs`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::{Mesh, Process, Site, wait_until};

fn store(site: &Site) -> PathBuf {
    site.dir.join("store.redb")
}

/// What `doctor` prints. It must find something.
#[track_caller]
fn diagnosis(site: &Site) -> String {
    site.command("doctor").fails(1, "found").text()
}

/// An agent that is expected to end by itself.
fn start(site: &Site) -> Process {
    let agent = site.command("agent").spawn();
    agent.wait_to_say("is ready");
    agent
}

#[test]
fn a_store_that_is_deleted_renamed_or_replaced_is_put_back_before_the_next_id() {
    let mut site = Mesh::single();
    let (path, other) = (store(&site), site.scratch("other"));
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
    assert_eq!(fs::read_to_string(site.dir.join("store.removed.3.redb")).unwrap(), "another file");
}

#[test]
fn an_idle_or_stopping_agent_puts_its_store_back_too() {
    let mut site = Mesh::single();
    site.ok("send orders first");
    fs::remove_file(store(&site)).unwrap();
    site.agent().wait_to_say("it has been put back");
    site.ok("send orders second");
    fs::remove_file(store(&site)).unwrap();
    site.restart();
    assert_eq!(site.ok("recv orders --count 2 --delimiter ,"), "first,second,");
    assert!(!site.log().contains("the store failed"), "{}", site.log());
}

#[test]
fn no_id_is_given_while_the_store_cannot_be_put_back() {
    let mut site = Mesh::single();
    site.ok("send orders first");
    // The copy is built under this name.
    fs::create_dir(site.dir.join("store.new")).unwrap();
    fs::remove_file(store(&site)).unwrap();
    let mut sender = site.command("send orders second").spawn();
    site.agent().wait_to_say("Trying again in 800ms");
    assert!(sender.is_running() && sender.stdout().is_empty());

    fs::remove_dir(site.dir.join("store.new")).unwrap();
    sender.wait().ok();
    site.crash();
    assert_eq!(site.ok("recv orders --count 2 --delimiter ,"), "first,second,");
}

#[test]
fn a_store_that_is_overwritten_in_place_is_reported_and_later_sends_are_kept() {
    let mut site = Mesh::single();
    site.ok("send orders early");
    site.stop();
    let older = fs::read(store(&site)).unwrap();
    site.start();
    for (contents, left) in [(older, "early,later,"), (Vec::new(), "later,")] {
        site.ok("send orders overwritten");
        // Otherwise the agent could see half of the file, and would salvage that.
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
fn an_agent_whose_folder_is_removed_saves_its_store_and_ends() {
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

    // As the report says.
    site.command("restore").arg(&backup).ok();
    fs::rename(site.dir.join("store.removed.1.redb"), store(&site)).unwrap();
    site.start();
    assert_eq!(site.ok("recv orders"), "before");
}

#[test]
fn an_agent_whose_folder_is_moved_ends_and_its_store_is_whole_in_the_new_place() {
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
