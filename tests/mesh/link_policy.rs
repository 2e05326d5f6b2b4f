//! Tests several links between two sites: their costs, minimum priorities and budgets, and pausing them.

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, random_bytes, wait_until};

/// Starts a ship and hq. The ship dials hq once for each entry of `tables`, which holds the keys of a `[[peer]]`.
fn ship_and_hq(tables: &[&str]) -> [Site; 2] {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join("ship", &[&hq]);
    for table in tables {
        ship.configure(&format!("[[peer]]\naddress = '{}'\n{table}", hq.address()));
    }
    hq.start();
    ship.start();
    [ship, hq]
}

fn link(site: &Site, name: &str) -> Value {
    site.json("links --json")
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["name"] == name)
        .cloned()
        .unwrap_or_default()
}

fn wait_for_link(site: &Site, name: &str, up: bool) {
    wait_until(&format!("{name} is up: {up}"), || link(site, name)["up"] == up);
}

fn carried(site: &Site, name: &str, priority: &str) -> u64 {
    let days = link(site, name)["days"].as_array().unwrap().clone();
    days.iter().map(|day| day["by_priority"][priority].as_u64().unwrap()).sum()
}

#[test]
fn bulk_waits_for_the_cheap_link_and_urgent_messages_use_the_costly_one() {
    let [mut ship, hq] =
        ship_and_hq(&["name = 'wifi'\ncost = 1", "name = 'sat'\ncost = 100\nmin_priority = 'high'"]);
    ["wifi", "sat"].into_iter().for_each(|name| wait_for_link(&hq, name, true));
    assert_eq!(link(&hq, "sat")["min_priority"], "high");
    assert_eq!(link(&hq, "sat")["transport"], "quic");

    ship.ok("link pause wifi");
    ship.crash();
    wait_for_link(&ship, "sat", true);
    assert!(ship.ok("links").contains("waypost link resume wifi"));
    let bulk = hq.ok("send work@ship bulk");
    hq.ok("send work@ship urgent --priority high");
    assert_eq!(ship.ok("recv work"), "urgent");
    assert!(hq.wait_for_trace(bulk.trim(), "waiting", "hq").contains("min_priority"));

    ship.ok("link resume wifi");
    assert_eq!(ship.ok("recv work"), "bulk");
    for site in [&ship, &hq] {
        let used = [("sat", "high"), ("sat", "normal"), ("wifi", "high"), ("wifi", "normal")];
        assert_eq!(
            used.map(|(name, priority)| carried(site, name, priority) > 0),
            [true, false, false, true]
        );
    }
}

#[test]
fn listening_site_can_pause_a_link_and_it_returns_at_once_when_resumed() {
    for transport in ["quic", "tcp"] {
        // With this `keepalive`, a dialler that had only been refused would stay away for an hour.
        pause_and_resume_at_hq(&format!("name = 'sat'\nkeepalive = '1h'\ntransport = '{transport}'"));
    }
}

fn pause_and_resume_at_hq(table: &str) {
    let [ship, hq] = ship_and_hq(&[table]);
    wait_for_link(&hq, "sat", true);
    hq.command("link pause nowhere").run().fails(1, "see `waypost links`");
    hq.ok("link pause ship");
    ship.ok("send work@hq later");
    wait_until("the dialler is refused", || ship.log().contains("cannot link to"));
    assert!(ship.log().contains("the link is paused at"));
    assert_eq!((&link(&ship, "sat")["up"], ship.count("outbox")), (&json!(false), 1));
    hq.ok("link resume ship");
    assert_eq!(hq.ok("recv work"), "later");
}

#[test]
fn exhausted_budget_closes_the_link_until_it_is_raised() {
    let [mut ship, hq] = ship_and_hq(&["name = 'cell'\nbudget = '100kB/30d'\nrate = '8Mbit/s'"]);
    ship.command("send work@hq").stdin(random_bytes(1, 200_000)).ok();
    // The two ends count bytes slightly differently, so either may be the first to exhaust the budget.
    let is_spent = |site: &Site| link(site, "cell")["why"] == "its budget is used up";
    wait_until("the budget is spent", || is_spent(&ship) || is_spent(&hq));
    ship.restart();
    assert!(link(&ship, "cell")["budget_left_bytes"].as_u64().unwrap() < 20_000);
    assert_eq!((link(&ship, "cell")["up"].clone(), hq.ready("work")), (json!(false), 0));

    ship.configure(&format!("[[peer]]\naddress = '{}'\nname = 'cell'\nbudget = '1MB/30d'", hq.address()));
    ship.restart();
    hq.wait_for_ready("work", 1);
}
