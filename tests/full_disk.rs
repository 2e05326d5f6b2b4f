//! Sites on real volumes: ones that are small and fill up, one that hangs, and one with the limits of FAT.
//!
//! Run it with `cargo test --test full_disk`, as root. It needs loop devices, FUSE, e2fsprogs, exfatprogs and exfat-fuse,
//! and fails without them.

#[path = "full_disk/fat.rs"]
mod fat;
#[path = "full_disk/frozen.rs"]
mod frozen;
#[expect(dead_code, unused_imports, reason = "the tests of the mesh use the rest")]
#[path = "mesh/harness/mod.rs"]
mod harness;
#[path = "full_disk/volume.rs"]
mod volume;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use harness::{Mesh, Site, assert_numbered, noise, numbered, wait_until};
use volume::Volume;

impl Volume {
    /// Starts another program, which takes all that is free and then whatever becomes so.
    fn hog(&self) -> Hog {
        let (path, stop) = (self.path.join("hog"), Arc::new(AtomicBool::new(false)));
        let mut file = File::create(&path).unwrap();
        let mut gorge = move || std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err);
        assert_eq!(gorge().map(|error| error.kind()), Some(ErrorKind::StorageFull));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            while !stopped.load(Relaxed) {
                thread::sleep(Duration::from_millis(5));
                gorge();
            }
        });
        Hog { path, stop, thread: Some(thread) }
    }
}

/// Dropping it frees its space.
struct Hog {
    path: PathBuf,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Hog {
    /// Keeps what it has, and takes no more.
    fn rest(&mut self) {
        self.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Hog {
    fn drop(&mut self) {
        self.rest();
        fs::remove_file(&self.path).unwrap();
    }
}

const FULL: &str = "this site's disk is too full";

#[test]
fn a_site_whose_room_is_larger_than_its_disk_pushes_back_and_never_fails() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.set("max_bytes = '10GiB'");
        shop.start();
        let body = |number: u64| noise(number, 300_000);
        let send = |number| shop.command("send orders@hq --timeout 1s").stdin(body(number));
        let stored = (0..200).take_while(|&number| send(number).run().status == Some(0)).count() as u64;
        assert!((20..160).contains(&stored), "{stored}");
        send(stored).fails(5, FULL);
        shop.command("send files@hq").stdin(noise(0, 50 << 20)).fails(5, FULL);

        let waiting = shop.command("send orders@hq").stdin(body(stored)).spawn();
        waiting.wait_to_say(FULL);
        hq.start();
        waiting.wait().ok();
        (0..=stored).for_each(|number| assert!(hq.command("recv orders").run().stdout == body(number)));
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn on_a_disk_that_another_program_keeps_full_the_agent_starts_and_drains_and_then_resumes() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.start();
        shop.send_numbered("orders@hq", 0..10_000);
        shop.send_numbered("local", 0..10_000);
        shop.ok("call shout question --async");

        let hog = volume.hog();
        wait_until("it notices", || shop.count("outbox") > 0 && shop.log().contains("the disk is full"));
        shop.command("send local x --timeout 100ms").fails(5, FULL);
        shop.crash();
        shop.restart();
        let waiting = shop.command("send orders@hq --lines").stdin(numbered(10_000..10_100)).spawn();
        waiting.wait_to_say(FULL);

        hq.start();
        hq.send_numbered("inward@shop", 0..1000);
        hq.recv_numbered("orders", 0..10_000);
        shop.recv_numbered("local", 0..10_000);
        assert_eq!(shop.ok("recv shout"), "question");
        shop.wait_for_count("outbox", 0);

        drop(hog);
        waiting.wait().ok();
        hq.recv_numbered("orders", 10_000..10_100);
        shop.recv_numbered("inward", 0..1000);
        shop.agent().wait_to_say("the disk has space again");
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn messages_that_expire_on_a_full_disk_do_not_stop_delivery() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.start();
        shop.send_numbered("local", 0..1000);
        shop.send_numbered("orders@hq", 0..1000);
        for to in ["stale", "stale@hq"] {
            shop.command(&format!("send {to} --lines --ttl 3s")).stdin(numbered(0..5000)).ok();
        }
        let hog = volume.hog();
        wait_until("it notices", || shop.log().contains("the disk is full"));
        wait_until("they have expired", || shop.ready("stale") == 0);

        hq.start();
        shop.recv_numbered("local", 0..1000);
        hq.recv_numbered("orders", 0..1000);
        drop(hog);
        shop.wait_for_count("outbox", 0);
        assert_eq!(shop.count("dead") + shop.count("expired_dropped"), 10_000);
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn files_wait_in_order_for_a_folder_that_is_full() {
    for volume in Volume::each() {
        let (mut site, saved) = (Mesh::new().found("hq"), volume.path.join("hq"));
        site.configure(&format!(
            "[queue.files]\nmax_attempts = 1\n[[folder]]\nqueue = 'files'\nsave = {:?}",
            volume.path
        ));
        let hog = volume.hog();
        site.start();
        let bodies = [harness::noise(1, 3 << 20), harness::noise(2, 100_000)];
        bodies.iter().for_each(|body| drop(site.send_file("files", "report", body)));
        site.wait_for_problem("door-outage", "No space left on device");

        drop(hog);
        wait_until("both are saved", || saved.join("report.1").exists());
        assert!(["report", "report.1"].map(|name| fs::read(saved.join(name)).unwrap()) == bodies);
        assert_eq!(site.count("dead"), 0);
    }
}

#[test]
fn what_has_drained_makes_room_though_nothing_else_is_freed() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.start();
        // So much stays that there is no space for a copy of the store.
        shop.send_numbered("stays", 0..20_000);
        shop.send_numbered("drains", 0..25_000);
        let mut hog = volume.hog();
        hog.rest();
        let waiting = shop.command("send new --lines").stdin(numbered(0..100));
        wait_until("it notices", || shop.count("outbox") == 0 && shop.log().contains("the disk is full"));
        let waiting = waiting.spawn();
        waiting.wait_to_say(FULL);

        shop.recv_numbered("drains", 0..25_000);
        waiting.wait().ok();
        shop.crash();
        shop.recv_numbered("new", 0..100);
        shop.recv_numbered("stays", 0..20_000);
    }
}

#[test]
fn a_disk_that_fills_and_empties_under_load_costs_no_message() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        [&mut hq, &mut shop].into_iter().for_each(Site::start);
        let consumer = shop.command("recv orders --count 60000").spawn();
        let mut sender = hq.command("send orders@shop --lines").piped().spawn();
        let mut input = sender.input();
        for round in 0..3 {
            input.write_all(numbered(20_000 * round..20_000 * (round + 1)).as_bytes()).unwrap();
            let hog = volume.hog();
            let status = || shop.command("send probes x --timeout 100ms").run().status;
            wait_until("it notices", || status() == Some(5));
            drop(hog);
            wait_until("it resumes", || status() == Some(0));
        }
        drop(input);
        assert_numbered(&consumer.wait().ok(), 0..60_000);
    }
}

#[test]
fn a_new_site_waits_for_space_and_a_backup_that_does_not_fit_leaves_nothing() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let hq = mesh.found("hq");
        let shop = volume.site(&mesh, &hq);
        let hog = volume.hog();
        let agent = shop.command("agent").spawn();
        agent.wait_to_say("No space left on device");
        hq.command("backup").arg(volume.path.join("backup")).fails(1, "No space left on device");
        assert!(
            fs::read_dir(&volume.path).unwrap().all(|it| !it
                .unwrap()
                .path()
                .to_string_lossy()
                .contains("backup"))
        );
        drop(hog);
        agent.wait_to_say("is ready");
        shop.ok("send orders crates");
        assert_eq!(shop.ok("recv orders"), "crates");
    }
}
