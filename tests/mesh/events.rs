//! Tests the events that a site publishes on the `waypost.#` topics.

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, wait_until};

/// Receives events until one has all of `fields`.
#[track_caller]
fn wait_for(watcher: &Site, fields: Value) {
    wait_until(&format!("the event {fields}"), || {
        let event = watcher.json("recv events --timeout 1m");
        fields.as_object().unwrap().iter().all(|(key, value)| event[key] == *value)
    });
}

#[test]
fn events_reach_a_subscriber_at_another_site() {
    let [hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.ok("subscription add # --queue everything");
    hq.ok("subscription add waypost.# --queue events");
    for site in [&relay, &shop] {
        wait_until("the subscription is known", || site.ok("sites --json").contains("waypost.#"));
    }
    relay.command("publish waypost.link.down x").fails(2, "own events");

    relay.configure("[queue.small]\nmax_messages = 1");
    relay.ok("reload");
    relay.ok("send small one");
    let _waiting = relay.command("send small two").spawn();
    wait_for(&hq, json!({ "event": "queue.full", "site": "relay", "queue": "small" }));

    let id = relay.ok("send nowhere x --ttl 1ms");
    wait_for(&hq, json!({ "event": "dead-letter", "site": "relay", "id": id, "failure": "expired" }));

    hq.ok("send orders@shop x --ack delivered");
    shop.stop();
    wait_for(&hq, json!({ "event": "link.down", "site": "relay", "peer": "shop" }));
    shop.start();
    wait_for(&hq, json!({ "event": "link.up", "site": "relay", "peer": "shop" }));

    shop.stop();
    shop.wipe();
    shop.join();
    shop.start();
    wait_until("the subscription is known", || shop.ok("sites --json").contains("waypost.#"));
    hq.ok("send orders@shop y");
    wait_for(
        &hq,
        json!({ "event": "gap", "site": "shop", "from": "hq", "messages": 1, "lost_by": "destination" }),
    );

    hq.ok("revoke shop");
    wait_for(&hq, json!({ "event": "revoked", "name": "shop" }));
    hq.assert_empty("everything");
}
