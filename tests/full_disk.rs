//! Tests of sites on real file systems: small ones that fill up, one that hangs, and exFAT.
//!
//! Run them with `cargo test --test full_disk`, as root. They need loop devices, FUSE, e2fsprogs, exfatprogs and
//! exfat-fuse, and fail without them.

#[path = "full_disk/fat.rs"]
mod fat;
#[path = "full_disk/frozen.rs"]
mod frozen;
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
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

use harness::{Mesh, Site, assert_numbered, numbered, random_bytes, wait_until};
use volume::Volume;

impl Volume {
    /// Fills the volume, and starts a thread that takes any space that becomes free, as another program might.
    fn keep_full(&self) -> Filler {
        let (path, stop) = (self.path.join("filler"), Arc::new(AtomicBool::new(false)));
        let mut file = File::create(&path).unwrap();
        let mut fill = move || std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err);
        assert_eq!(fill().map(|error| error.kind()), Some(ErrorKind::StorageFull));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            while !stopped.load(Relaxed) {
                thread::sleep(Duration::from_millis(5));
                fill();
            }
        });
        Filler { path, stop, thread: Some(thread) }
    }
}

/// A file that keeps a volume full. Dropping it deletes the file.
struct Filler {
    path: PathBuf,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Filler {
    /// Stops the file from growing. The space that it has taken stays in use.
    fn stop_growing(&mut self) {
        self.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        self.stop_growing();
        fs::remove_file(&self.path).unwrap();
    }
}

const FULL: &str = "this site's disk is too full";

#[test]
fn site_with_max_bytes_above_disk_size_applies_backpressure() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.set("max_bytes = '10GiB'");
        shop.start();
        let body = |number: u64| random_bytes(number, 300_000);
        let send = |number| shop.command("send orders@hq --timeout 1s").stdin(body(number));
        let stored = (0..200).take_while(|&number| send(number).run().status == Some(0)).count() as u64;
        assert!((20..160).contains(&stored), "{stored}");
        send(stored).fails(5, FULL);
        shop.command("send files@hq").stdin(random_bytes(0, 50 << 20)).fails(5, FULL);

        let waiting = shop.command("send orders@hq").stdin(body(stored)).spawn();
        waiting.wait_for_stderr(FULL);
        hq.start();
        waiting.wait().ok();
        (0..=stored).for_each(|number| assert!(hq.command("recv orders").run().stdout == body(number)));
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn agent_starts_and_delivers_on_a_full_disk_and_then_recovers() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.start();
        shop.send_numbered("orders@hq", 0..10_000);
        shop.send_numbered("local", 0..10_000);
        shop.ok("call shout question --async");

        let filler = volume.keep_full();
        wait_until("the agent notices the full disk", || {
            shop.count("outbox") > 0 && shop.log().contains("the disk is full")
        });
        shop.command("send local x --timeout 100ms").fails(5, FULL);
        shop.crash();
        shop.restart();
        let waiting = shop.command("send orders@hq --lines").stdin(numbered(10_000..10_100)).spawn();
        waiting.wait_for_stderr(FULL);

        hq.start();
        hq.send_numbered("inward@shop", 0..1000);
        hq.recv_numbered("orders", 0..10_000);
        shop.recv_numbered("local", 0..10_000);
        assert_eq!(shop.ok("recv shout"), "question");
        shop.wait_for_count("outbox", 0);

        drop(filler);
        waiting.wait().ok();
        hq.recv_numbered("orders", 10_000..10_100);
        shop.recv_numbered("inward", 0..1000);
        shop.agent().wait_for_stderr("the disk has space again");
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn expiry_on_a_full_disk_does_not_stop_delivery() {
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
        let filler = volume.keep_full();
        wait_until("the agent notices the full disk", || shop.log().contains("the disk is full"));
        wait_until("the messages have expired", || shop.ready("stale") == 0);

        hq.start();
        shop.recv_numbered("local", 0..1000);
        hq.recv_numbered("orders", 0..1000);
        drop(filler);
        shop.wait_for_count("outbox", 0);
        assert_eq!(shop.count("dead") + shop.count("expired_dropped"), 10_000);
        assert!(!shop.log().contains("the store failed"), "{}", shop.log());
    }
}

#[test]
fn files_wait_in_order_for_a_full_folder() {
    for volume in Volume::each() {
        let (mut site, saved) = (Mesh::new().found("hq"), volume.path.join("hq"));
        site.configure(&format!(
            "[queue.files]\nmax_attempts = 1\n[[folder]]\nqueue = 'files'\nsave = {:?}",
            volume.path
        ));
        let filler = volume.keep_full();
        site.start();
        let bodies = [harness::random_bytes(1, 3 << 20), harness::random_bytes(2, 100_000)];
        bodies.iter().for_each(|body| drop(site.send_file("files", "report", body)));
        site.wait_for_problem("door-outage", "No space left on device");

        drop(filler);
        wait_until("both files are saved", || saved.join("report.1").exists());
        assert!(["report", "report.1"].map(|name| fs::read(saved.join(name)).unwrap()) == bodies);
        assert_eq!(site.count("dead"), 0);
    }
}

#[test]
fn space_of_consumed_messages_is_reused_on_a_full_disk() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let hq = mesh.found("hq");
        let mut shop = volume.site(&mesh, &hq);
        shop.start();
        // The queue `stays` is so large that there is no space to compact the store into a copy.
        shop.send_numbered("stays", 0..20_000);
        shop.send_numbered("drains", 0..25_000);
        let mut filler = volume.keep_full();
        filler.stop_growing();
        let waiting = shop.command("send new --lines").stdin(numbered(0..100));
        wait_until("the agent notices the full disk", || {
            shop.count("outbox") == 0 && shop.log().contains("the disk is full")
        });
        let waiting = waiting.spawn();
        waiting.wait_for_stderr(FULL);

        shop.recv_numbered("drains", 0..25_000);
        waiting.wait().ok();
        shop.crash();
        shop.recv_numbered("new", 0..100);
        shop.recv_numbered("stays", 0..20_000);
    }
}

#[test]
fn disk_that_fills_and_empties_under_load_loses_no_message() {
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
            let filler = volume.keep_full();
            let status = || shop.command("send probes x --timeout 100ms").run().status;
            wait_until("sends are refused", || status() == Some(5));
            drop(filler);
            wait_until("sends are accepted again", || status() == Some(0));
        }
        drop(input);
        assert_numbered(&consumer.wait().ok(), 0..60_000);
    }
}

#[test]
fn new_site_waits_for_space_and_failed_backup_leaves_no_file() {
    for volume in Volume::each() {
        let mut mesh = Mesh::new();
        let hq = mesh.found("hq");
        let shop = volume.site(&mesh, &hq);
        let filler = volume.keep_full();
        let agent = shop.command("agent").spawn();
        agent.wait_for_stderr("No space left on device");
        hq.command("backup").arg(volume.path.join("backup")).fails(1, "No space left on device");
        assert!(
            fs::read_dir(&volume.path).unwrap().all(|it| !it
                .unwrap()
                .path()
                .to_string_lossy()
                .contains("backup"))
        );
        drop(filler);
        agent.wait_for_stderr("is ready");
        shop.ok("send orders crates");
        assert_eq!(shop.ok("recv orders"), "crates");
    }
}
