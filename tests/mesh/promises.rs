//! Tests the delivery guarantees (once, in order and without loss) under outages, crashes, lost disks and full queues.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use crate::harness::{
    Mesh, Site, Tap, assert_numbered, numbered, wait_until, wait_until_steady, wait_within,
};

#[test]
fn request_and_reply_cross_sites_that_are_never_up_together() {
    let mut mesh = Mesh::new();
    let mut relay = mesh.found("relay");
    let [mut shop, mut hq] = ["shop", "hq"].map(|name| mesh.join(name, &[&relay]));

    shop.start();
    shop.send_numbered("orders@hq", 0..1000);
    let request = shop.ok("call prices@hq crates --async");
    assert_eq!(shop.json("routes --json"), serde_json::json!([]), "the shop already has a route");
    relay.start();
    relay.wait_for_count("in_transit", 1001);
    shop.stop();
    relay.restart();

    hq.start();
    hq.recv_numbered("orders", 0..1000);
    hq.wait_for_ready("prices", 1);
    relay.wait_for_count("in_transit", 0);
    relay.restart();

    hq.ok("serve prices --timeout 0s -- tr a-z A-Z");
    relay.wait_for_count("in_transit", 1);
    hq.stop();
    relay.restart();

    shop.start();
    assert_eq!(shop.ok(&format!("poll {request} --timeout 1m")), "CRATES");
    shop.wait_for_count("outbox", 0);
    shop.stop();
    relay.restart();

    hq.start();
    hq.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
    hq.assert_empty("prices");
}

#[test]
fn messages_arrive_once_and_in_order_while_each_agent_crashes() {
    const KILLS: usize = 18;
    const ROUND: usize = 3000;
    let mut mesh = Mesh::new();
    let relay = mesh.found("relay");
    let taps = [(); 2].map(|()| Tap::in_front_of(&relay));
    let [shop, hq] =
        [("shop", 0), ("hq", 1)].map(|(name, at)| mesh.join_dialling(name, vec![taps[at].address()]));
    let mut sites = [shop, relay, hq];
    sites.iter_mut().for_each(Site::start);

    let receiver = sites[2].command(&format!("recv orders --count {}", KILLS * ROUND)).spawn();
    let mut sender = sites[0].command("send orders@hq --lines").piped().spawn();
    let mut input = sender.input();
    for round in 0..KILLS {
        // Waiting for the first message shows that the whole path is up again, so the rest are in flight at the kill.
        let first = round * ROUND;
        input.write_all(numbered(first..first + 1).as_bytes()).unwrap();
        receiver.wait_for_lines(first + 1);
        let (before, after) = (first + 1..first + ROUND * (round / 3 + 1) / 6, first + ROUND);
        input.write_all(numbered(before.clone()).as_bytes()).unwrap();
        sites[round % 3].kill();
        sites[round % 3].start();
        input.write_all(numbered(before.end..after).as_bytes()).unwrap();
    }
    drop(input);

    let (sent, received) = (sender.wait(), receiver.wait());
    assert_numbered(&received.ok(), 0..KILLS * ROUND);
    assert_eq!(sent.ok().lines().collect::<HashSet<_>>().len(), KILLS * ROUND);
    assert!([sent, received].iter().all(|command| command.stderr.contains("lost the agent")));

    for site in &sites {
        ["outbox", "in_transit", "arriving"].into_iter().for_each(|held| site.wait_for_count(held, 0));
    }
    sites[2].assert_empty("orders");
    sites[0].wait_for_path(&["relay", "hq"]);
    let carried = || taps.iter().map(Tap::carried).sum::<u64>();
    wait_until_steady("the links carry only keep-alives", Duration::from_secs(3), 2000, carried);
}

/// A shop and hq, with two parallel relays between them.
struct Diamond {
    shop: Site,
    in_use: Site,
    spare: Site,
    hq: Site,
}

impl Diamond {
    fn start() -> Self {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let mut relays = ["north", "south"].map(|name| mesh.join(name, &[&hq]));
        let mut shop = mesh.join("shop", &[&relays[0], &relays[1]]);
        [&mut hq].into_iter().chain(&mut relays).chain([&mut shop]).for_each(Site::start);
        for relay in &relays {
            shop.wait_for_path(&[&relay.name]);
            hq.wait_for_path(&[&relay.name]);
        }
        // Once a message has taken each path, the shop's map is certain to contain both.
        for relay in &relays {
            shop.ok(&format!("send survey@hq x --via {}", relay.name));
        }
        hq.wait_for_ready("survey", 2);
        shop.wait_for_count("outbox", 0);
        let next = shop.live_path("hq").unwrap().remove(0);
        relays.sort_by_key(|relay| relay.name != next);
        let [in_use, spare] = relays;
        Self { shop, in_use, spare, hq }
    }
}

#[test]
fn traffic_fails_over_to_the_other_path_in_order() {
    let Diamond { shop, mut in_use, spare, hq } = Diamond::start();
    let receiver = hq.command("recv orders --count 20000").spawn();
    let mut sender = shop.command("send orders@hq --lines").piped().spawn();
    let mut input = sender.input();

    input.write_all(numbered(0..5000).as_bytes()).unwrap();
    receiver.wait_for_lines(1);
    input.write_all(numbered(5000..10_000).as_bytes()).unwrap();
    in_use.kill();
    input.write_all(numbered(10_000..20_000).as_bytes()).unwrap();
    drop(input);

    sender.wait().ok();
    assert_numbered(&receiver.wait().ok(), 0..20_000);
    shop.wait_for_path(&[&spare.name, "hq"]);
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
}

#[test]
fn backlog_of_a_destroyed_relay_arrives_by_the_other_relay() {
    let Diamond { shop, in_use, spare, mut hq } = Diamond::start();
    hq.stop();
    let mut relays = [in_use, spare];
    relays
        .iter()
        .for_each(|relay| wait_until("the relay has no path to hq", || relay.live_path("hq").is_none()));
    shop.send_numbered("orders@hq", 0..5000);
    let holds_it = |relay: &Site| relay.count("in_transit") == 5000;
    let mut holder = None;
    wait_until("a relay stores the backlog", || {
        holder = relays.iter().position(holds_it);
        holder.is_some()
    });

    let holder = &mut relays[holder.unwrap()];
    holder.kill();
    holder.wipe();
    hq.start();
    wait_within(Duration::from_secs(30), "the backlog has arrived", || hq.ready("orders") == 5000);
    hq.recv_numbered("orders", 0..5000);
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
}

/// A line of shop, relay and hq. A fourth site founds the mesh, so that each of the three can be wiped and join again.
struct Chain {
    sites: [Site; 3],
    sent: usize,
    _founder: Site,
}

impl Chain {
    fn start() -> Self {
        let mut mesh = Mesh::new();
        let mut founder = mesh.found("founder");
        let relay = mesh.join("relay", &[&founder]);
        let [shop, hq] = ["shop", "hq"].map(|name| mesh.join(name, &[&relay]));
        let mut sites = [shop, relay, hq];
        [&mut founder].into_iter().chain(&mut sites).for_each(Site::start);
        let mut chain = Self { sites, sent: 0, _founder: founder };
        chain.check_flow();
        chain
    }

    /// Sends 300 new messages, and checks that exactly those arrive.
    #[track_caller]
    fn check_flow(&mut self) {
        let ([shop, _, hq], numbers) = (&self.sites, self.sent..self.sent + 300);
        shop.send_numbered("orders@hq", numbers.clone());
        hq.recv_numbered("orders", numbers.clone());
        shop.wait_for_count("outbox", 0);
        hq.assert_empty("orders");
        self.sent = numbers.end;
    }
}

#[test]
fn delivery_resumes_after_each_site_is_wiped_and_rejoins() {
    let mut chain = Chain::start();
    for at in 0..3 {
        let site = &mut chain.sites[at];
        site.kill();
        site.wipe();
        site.join();
        site.start();
        chain.check_flow();
    }
}

#[test]
fn delivery_resumes_after_each_site_is_rolled_back() {
    let mut chain = Chain::start();
    for at in 0..3 {
        chain.sites[at].stop();
        let copy = chain.sites[at].copy_folder("older");
        chain.sites[at].start();
        chain.check_flow();

        chain.sites[at].kill();
        chain.sites[at].replace_folder(&copy);
        chain.sites[at].start();
        chain.check_flow();
    }
}

#[test]
fn stalled_queue_applies_backpressure_without_blocking_other_queues() {
    let [mut shop, mut relay, mut hq] = Mesh::line(["shop", "relay", "hq"]);
    hq.configure("[queue.stalled]\nmax_messages = 100");
    for site in [&mut shop, &mut relay, &mut hq] {
        site.set("max_bytes = \"4MiB\"");
        site.restart();
    }
    shop.wait_for_path(&["relay", "hq"]);
    shop.ok("send stalled@hq first");
    let stalled = hq.command("serve stalled -- sh -c").arg("while kill -0 $PPID; do sleep 0.1; done").spawn();

    let sender = shop.command("send stalled@hq --lines").stdin(numbered(0..40_000)).spawn();
    sender.wait_for_stderr("waiting for space");
    hq.wait_for_ready("stalled", 99);
    let more = shop.command("send stalled@hq --timeout 200ms").stdin(vec![b'x'; 1 << 20]);
    assert_eq!(more.fails(5, "this site is full for stalled@hq").text(), "");

    // This is more than any of the sites can store, so it arrives only if the messages keep moving.
    let receiver = hq.command("recv moving --count 40000").spawn();
    shop.send_numbered("moving@hq", 0..40_000);
    assert_numbered(&receiver.wait().ok(), 0..40_000);
    assert_eq!((hq.ready("stalled"), hq.leased("stalled")), (99, 1));
    assert!(sender.stdout().lines().count() < 40_000);

    drop(stalled);
    hq.wait_for_ready("stalled", 100);
    assert_eq!(hq.ok("recv stalled"), "first");
    hq.recv_numbered("stalled", 0..40_000);
    sender.wait().ok();
}
