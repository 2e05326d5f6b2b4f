//! Tests the commands that locate a message or a fault: `trace`, `ping`, and the destinations in `status`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Mesh, wait_until};

#[test]
fn trace_follows_a_request_through_each_state_and_names_the_down_link() {
    let [mut hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    relay.stop_and_wait_until_noticed_by(&shop);
    let id = shop.ok("call work@hq question --async");
    let why = shop.wait_for_trace(&id, "waiting", "shop");
    assert!(why.contains("relay") && why.contains("down"), "{why}");

    relay.start();
    relay.wait_for_count("in_transit", 1);
    shop.crash();
    let why = shop.wait_for_trace(&id, "in-transit", "relay");
    assert!(why.contains("hq") && why.contains("down"), "{why}");
    assert!(shop.json(&format!("trace {id} --json"))["waiting_s"].is_u64());
    assert!(shop.ok(&format!("trace {id}")).starts_with("in-transit, at relay for "));

    hq.start();
    shop.wait_for_trace(&id, "delivered", "hq");
    hq.ok("serve work --timeout 0s -- cat");
    shop.ok(&format!("poll {id} --timeout 1m"));
    shop.crash();
    assert_eq!(shop.json(&format!("trace {id} --json"))["state"], "replied");
    relay.command(&format!("trace {id}")).fails(1, "no record");
}

#[test]
fn trace_gives_the_cause_of_a_failure() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let id = shop.ok("call work@hq question --async --ack delivered");
    hq.command("serve work --timeout 0s -- sh -c").arg("exit 65").ok();
    shop.command(&format!("poll {id} --timeout 1m")).fails(5, "rejected");
    let trace = shop.json(&format!("trace {id} --json"));
    assert!(trace["state"] == "failed" && trace["why"].as_str().unwrap().contains("rejected"), "{trace}");
}

#[test]
fn ping_shows_each_hop_and_where_the_path_ends() {
    let [mut hq, _relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    let sites = |ping: &Value| -> Value {
        let hops = ping["hops"].as_array().unwrap().iter();
        hops.inspect(|hop| assert!(hop["round_trip_ms"].is_f64())).map(|hop| hop["site"].clone()).collect()
    };
    shop.wait_for_path(&["relay", "hq"]);
    assert_eq!(sites(&shop.json("ping hq --json")), json!(["relay", "hq"]));
    assert!(shop.ok("ping hq").ends_with(" ms"));
    shop.ok("ping shop");

    hq.agent().signal(Signal::STOP);
    shop.command("ping hq --timeout 100ms").fails(4, "did not answer");
    hq.agent().signal(Signal::CONT);

    hq.stop_and_wait_until_noticed_by(&shop);
    let stopped = shop.command("ping hq --json").fails(4, "down");
    assert_eq!(sites(&serde_json::from_slice(&stopped.stdout).unwrap()), json!(["relay"]));
    shop.command("ping qh").fails(4, "not on this site's map");
}

#[test]
fn stalled_destination_is_still_shown_after_a_restart() {
    let [mut hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send work@hq old --ack copied");
    let stalled = |destination: &Value| {
        assert_eq!(destination["site"], "hq");
        ["oldest_s", "last_progress_s"].iter().all(|field| destination[field].as_u64().unwrap() >= 2)
    };
    for site in [&shop, &relay] {
        wait_until("hq has stalled", || stalled(&site.json("status --json")["destinations"][0]));
    }
    shop.ok("send work@hq new");
    shop.restart();
    let destination = &shop.json("outbox list --json")[0];
    assert!(stalled(destination) && destination["outbox"] == 2, "{destination}");
    assert!(shop.ok("status").contains("LAST PROGRESS"));

    hq.start();
    wait_until("nothing waits", || shop.json("status --json")["destinations"] == json!([]));
}
