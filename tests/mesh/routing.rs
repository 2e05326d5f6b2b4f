//! Tests priorities, route policies and link windows: which message goes first, and by which path.

use std::time::SystemTime;

use serde_json::json;

use crate::harness::{Mesh, Site, Tap, wait_until};

#[test]
fn queue_delivers_by_priority_and_then_in_order() {
    let site = Mesh::single();
    for round in 1..=2 {
        for priority in ["normal", "very-low", "very-high", "low", "high"] {
            site.ok(&format!("send work {priority}{round} --priority {priority}"));
        }
    }
    let expected = ["very-high", "high", "normal", "low", "very-low"].map(|it| format!("{it}1,{it}2,"));
    assert_eq!(site.ok("recv work --count 10 --delimiter ,"), expected.concat());
}

#[test]
fn urgent_message_overtakes_a_backlog_at_origin_and_relay() {
    let mut mesh = Mesh::new();
    let mut relay = mesh.found("relay");
    let mut shop = mesh.join("shop", &[&relay]);
    let taps = [(); 2].map(|()| Tap::in_front_of(&relay));
    relay.start();
    shop.start();

    // The link to each destination is cut long before the whole backlog could have crossed it.
    for (origin, tap, name) in [(&relay, &taps[0], "near"), (&shop, &taps[1], "far")] {
        let mut destination = mesh.join_dialling(name, vec![tap.address()]);
        origin.send_numbered(&format!("work@{name} --priority low"), 0..10_000);
        origin.ok(&format!("send work@{name} urgent --priority high"));
        relay.wait_for_count("in_transit", if name == "far" { 10_001 } else { 0 });

        tap.cut_after(500_000);
        destination.start();
        assert_eq!(destination.ok("recv work"), "urgent");
        assert!(destination.ready("work") < 10_000);
    }
}

/// Starts a mesh in which the shop reaches hq through `short`, or through `long1` and `long2`.
fn two_paths() -> [Site; 5] {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let [short, long2] = ["short", "long2"].map(|name| mesh.join(name, &[&hq]));
    let long1 = mesh.join("long1", &[&long2]);
    let shop = mesh.join("shop", &[&short, &long1]);
    let mut sites = [hq, short, long2, long1, shop];
    sites.iter_mut().for_each(Site::start);
    sites[4].wait_for_path(&["short", "hq"]);
    sites[4].wait_for_path(&["long1", "long2"]);
    sites
}

#[test]
fn message_waits_for_a_path_that_its_policy_allows() {
    let [hq, mut short, _long2, mut long1, shop] = two_paths();
    let overtaken_by_a_free_message = || {
        shop.ok("send free@hq free");
        assert_eq!(hq.ok("recv free"), "free");
        hq.assert_empty("bound");
    };

    long1.stop();
    shop.ok("send bound@hq via --via long1,long2");
    shop.ok("send bound@hq avoid --avoid short");
    overtaken_by_a_free_message();
    long1.start();
    hq.wait_for_ready("bound", 2);
    hq.ok("recv bound --count 2");

    short.stop();
    shop.ok("send bound@hq near --max-hops 2");
    overtaken_by_a_free_message();
    short.start();
    assert_eq!(hq.ok("recv bound"), "near");
}

#[test]
fn status_and_routes_describe_the_mesh() {
    let [shop, _relay, mut hq] = Mesh::line(["shop", "relay", "hq"]);
    hq.stop();
    shop.ok("send orders@hq waiting");
    shop.ok("send notes here");
    let routes = json!([
        { "site": "hq", "path": ["relay", "hq"], "up": false },
        { "site": "relay", "path": ["relay"], "up": true },
    ]);
    wait_until("the shop knows that hq is down", || shop.json("routes --json") == routes);

    assert_eq!(shop.ok("routes"), "SITE   STATE  PATH\nhq     down   relay > hq\nrelay  up     relay");
    let status = shop.json("status --json");
    assert_eq!((&status["site"], &status["outbox"]), (&json!("shop"), &json!(1)));
    assert_eq!(status["peers"], json!([{ "site": "relay", "up": true }]));
    let table = shop.ok("status");
    let middle = "PEER   LINK\nrelay  up\n\nQUEUE  READY  LEASED  DELAYED\nnotes  1      0       0\n\n";
    assert!(table.contains(&format!("{middle}DESTINATION")), "{table}");
}

#[test]
fn link_is_up_only_in_its_window() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    hq.start();
    let hour = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() / 3600;
    let [mut later, mut now] = [("later", 6), ("now", 23)].map(|(name, opens_in)| {
        let site = mesh.join(name, &[&hq]);
        let [from, to] = [0, 3].map(|hours| (hour + opens_in + hours) % 24);
        site.configure(&format!(
            "[[peer]]\naddress = \"{}\"\nwindows = [\"{from}:00-{to}:00\"]",
            hq.address()
        ));
        site
    });
    for site in [&mut later, &mut now] {
        site.start();
        site.ok("send news@hq hello");
    }
    now.wait_for_count("outbox", 0);
    assert_eq!(hq.json("status --json")["peers"], json!([{"site": "now", "up": true}]));
    assert_eq!(later.count("outbox"), 1);

    later.configure("[[peer]]\naddress = \"127.0.0.1:1\"\nwindows = [\"Mon-Fry 1:00-2:00\"]");
    later.command("check").fails(1, "\"Fry\" is not a day");
}
