//! Tests what the origin and the destination report when a site has lost messages that it had confirmed.

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, wait_until};

/// Waits until the site lists a loss of `messages` messages, checks that it lists no other, and returns the loss.
fn wait_for_loss(site: &Site, messages: u64) -> Value {
    let mut losses = Value::Null;
    wait_until(&format!("{} lists {messages} messages as lost", site.name), || {
        losses = site.json("losses list --json");
        losses[0]["messages"] == messages
    });
    assert_eq!(losses.as_array().unwrap().len(), 1, "{losses}");
    losses[0].clone()
}

#[test]
fn both_ends_report_a_loss_after_restore_and_dedup_ids_are_released() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    let mut shop = mesh.leaf("shop", &hq, &relay);
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    let kept = shop.ok("send sales@hq kept --dedup-id kept --ack delivered");
    let backup = hq.back_up("backup");

    let answered = shop.ok("call sales@hq answered --async --dedup-id answered --ack delivered");
    let ids = shop.command("send sales@hq --lines --dedup-id sale --ack delivered").stdin("one\ntwo\n").ok();
    let request = shop.ok("call sales@hq request --async --dedup-id request --ack delivered");
    assert_eq!(hq.ok("recv sales --count 2"), "kept\nanswered");
    shop.ok(&format!("poll {answered} --timeout 30s"));
    // The shop restarts and sends nothing more, so no later message can reveal the gap.
    shop.restart();
    hq.wipe_and_restore(&backup);

    shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
    let first = ids.lines().next().unwrap();
    let expected =
        json!({ "from": "shop", "to": "hq", "queue": "sales", "messages": 4, "ids": [[first, request]] });
    assert_eq!(wait_for_loss(&shop, 4), expected);
    assert_eq!(wait_for_loss(&hq, 4)["from"], "shop");
    assert!(shop.wait_for_trace(first, "failed", "hq").contains("lost"));
    shop.crash();
    for site in [&shop, &hq] {
        let problem = site.findings("messages-lost")[0]["problem"].to_string();
        assert!(problem.contains("up to 4 messages from shop for sales@hq"), "{problem}");
    }

    // A message that was not lost is still reported as a duplicate.
    let repeat = shop.command("send sales@hq kept --dedup-id kept").fails(0, "this is a duplicate");
    assert_eq!(repeat.text().trim(), kept);
    shop.command("call sales@hq answered --async --dedup-id answered").fails(0, "this is a duplicate");
    let again =
        shop.command("send sales@hq --lines --dedup-id sale --ack delivered").stdin("one\ntwo\n").run();
    assert!(again.ok() != ids && again.stderr.is_empty(), "{again:?}");
    shop.ok("call sales@hq request --async --dedup-id request --ack delivered");
    shop.command("send sales@hq --lines --dedup-id sale").stdin("one\ntwo\n").fails(0, "duplicate");
    assert_eq!(hq.recv_all("sales"), "kept one two request");

    shop.ok("losses forget");
    shop.crash();
    assert_eq!((shop.json("losses list --json"), shop.findings("messages-lost")), (json!([]), Vec::new()));
}

#[test]
fn loss_is_detected_after_a_folder_is_rolled_back_or_wiped() {
    for is_wiped in [false, true] {
        let [shop, mut hq] = Mesh::line(["shop", "hq"]);
        hq.stop();
        let copy = hq.copy_folder("copy");
        hq.start();
        let request = shop.ok("call sales@hq request --async --ack delivered");
        // A restart raises the sequence number of hq's link record, which lets the mesh see that the copy is older.
        hq.restart();
        shop.wait_for_path(&["hq"]);
        hq.stop();
        if is_wiped {
            hq.wipe();
            hq.join();
        } else {
            hq.replace_folder(&copy);
        }
        hq.start();
        shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
        wait_for_loss(&hq, 1);
    }
}

#[test]
fn republishing_reaches_only_the_queue_that_lost_the_message() {
    let [mut north, hq, south] = Mesh::line(["north", "hq", "south"]);
    for site in [&north, &south] {
        site.ok("subscription add prices --queue prices");
    }
    hq.wait_for_advertised(2, "subscriptions");
    let backup = north.back_up("backup");
    hq.ok("publish prices 21 --dedup-id monday --ack delivered");
    north.wipe_and_restore(&backup);
    wait_until("hq lists the lost id", || wait_for_loss(&hq, 1)["ids"] != json!([]));

    hq.ok("publish prices 21 --dedup-id monday --ack delivered");
    assert_eq!([north.recv_all("prices"), south.recv_all("prices")], ["21", "21"]);
}

#[test]
fn restored_caller_does_not_wait_for_a_lost_reply() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    let [answered, pending] =
        ["one", "two"].map(|body| shop.ok(&format!("call stock@hq {body} --async --ack delivered")));
    let backup = shop.back_up("backup");
    assert_eq!(hq.ok("recv stock"), "one");
    shop.ok(&format!("poll {answered} --timeout 30s"));
    hq.wait_for_empty_outbox();
    shop.wipe_and_restore(&backup);

    // The shop cannot tell which request had been answered, so both fail. A late reply is kept as a dead letter.
    for request in [&answered, &pending] {
        shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
    }
    assert_eq!(wait_for_loss(&shop, 1)["queue"], Value::Null);
    assert_eq!(hq.ok("recv stock"), "two");
    shop.wait_for_count("dead", 1);
    assert_eq!(shop.json("dead list --json")[0]["failure"], "late-reply");
}

#[test]
fn restored_subscriber_gets_the_current_retained_value() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("subscription add prices --queue prices");
    hq.wait_for_advertised(1, "subscriptions");
    hq.ok("publish prices old --retain --ack delivered");
    let backup = shop.back_up("backup");
    hq.ok("publish prices new --retain --ack delivered");
    shop.wipe_and_restore(&backup);
    wait_until("the copy is the new value", || shop.ok("retained prices") == "new");
}
