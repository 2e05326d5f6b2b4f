//! What both ends are told when a site has lost messages that it had confirmed.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::clogging::finding;
use crate::harness::{Mesh, Site, wait_until};

fn back_up(site: &Site) -> PathBuf {
    site.command("backup").arg(site.scratch("backup")).ok();
    site.scratch("backup")
}

fn restore(site: &mut Site, backup: &PathBuf) {
    site.kill();
    site.wipe();
    site.command("restore").arg(backup).ok();
    site.start();
}

/// Waits until a site lists one loss, of at most so many messages, and returns it.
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
fn after_a_restore_both_ends_report_the_loss_and_the_dedup_ids_can_be_used_again() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    let mut shop = mesh.leaf("shop", &hq, &relay);
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    let kept = shop.ok("send sales@hq kept --dedup-id kept --ack delivered");
    let backup = back_up(&hq);

    let answered = shop.ok("call sales@hq answered --async --dedup-id answered --ack delivered");
    let ids = shop.command("send sales@hq --lines --dedup-id sale --ack delivered").stdin("one\ntwo\n").ok();
    let request = shop.ok("call sales@hq request --async --dedup-id request --ack delivered");
    assert_eq!(hq.ok("recv sales --count 2"), "kept\nanswered");
    shop.ok(&format!("poll {answered} --timeout 30s"));
    // The shop has restarted since, and sends nothing more that could show the gap.
    shop.restart();
    restore(&mut hq, &backup);

    shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
    let first = ids.lines().next().unwrap();
    let expected =
        json!({ "from": "shop", "to": "hq", "queue": "sales", "messages": 4, "ids": [[first, request]] });
    assert_eq!(wait_for_loss(&shop, 4), expected);
    assert_eq!(wait_for_loss(&hq, 4)["from"], "shop");
    assert!(shop.wait_for_trace(first, "failed", "hq").contains("lost"));
    shop.crash();
    for site in [&shop, &hq] {
        let problem = finding(site, "messages-lost").unwrap()["problem"].to_string();
        assert!(problem.contains("up to 4 messages from shop for sales@hq"), "{problem}");
    }

    // What was not lost is still a duplicate, and says so.
    let repeat = shop.command("send sales@hq kept --dedup-id kept").fails(0, "this is a duplicate");
    assert_eq!(repeat.text().trim(), kept);
    shop.command("call sales@hq answered --async --dedup-id answered").fails(0, "this is a duplicate");
    let again =
        shop.command("send sales@hq --lines --dedup-id sale --ack delivered").stdin("one\ntwo\n").run();
    assert!(again.ok() != ids && again.stderr.is_empty(), "{again:?}");
    shop.ok("call sales@hq request --async --dedup-id request --ack delivered");
    shop.command("send sales@hq --lines --dedup-id sale").stdin("one\ntwo\n").fails(0, "duplicate");
    assert_eq!(hq.drain("sales"), "kept one two request");

    shop.ok("losses forget");
    shop.crash();
    assert_eq!((shop.json("losses list --json"), finding(&shop, "messages-lost")), (json!([]), None));
}

#[test]
fn a_folder_that_is_put_back_or_wiped_is_noticed_too() {
    for is_wiped in [false, true] {
        let [shop, mut hq] = Mesh::line(["shop", "hq"]);
        hq.stop();
        let copy = hq.copy_folder("copy");
        hq.start();
        let request = shop.ok("call sales@hq request --async --ack delivered");
        // A restart raises the number of its record, by which the mesh can tell that the copy is behind.
        hq.restart();
        shop.wait_for_path(&["hq"]);
        hq.stop();
        if is_wiped {
            hq.wipe();
            hq.join();
        } else {
            hq.put_back(&copy);
        }
        hq.start();
        shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
        wait_for_loss(&hq, 1);
    }
}

#[test]
fn a_publication_is_sent_again_only_to_the_queue_that_lost_it() {
    let [mut north, hq, south] = Mesh::line(["north", "hq", "south"]);
    for site in [&north, &south] {
        site.ok("subscription add prices --queue prices");
    }
    hq.wait_to_know(2, "subscriptions");
    let backup = back_up(&north);
    hq.ok("publish prices 21 --dedup-id monday --ack delivered");
    restore(&mut north, &backup);
    wait_until("hq has the id", || wait_for_loss(&hq, 1)["ids"] != json!([]));

    hq.ok("publish prices 21 --dedup-id monday --ack delivered");
    assert_eq!([north.drain("prices"), south.drain("prices")], ["21", "21"]);
}

#[test]
fn a_restored_caller_does_not_wait_for_a_reply_that_it_has_lost() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    let [answered, pending] =
        ["one", "two"].map(|body| shop.ok(&format!("call stock@hq {body} --async --ack delivered")));
    let backup = back_up(&shop);
    assert_eq!(hq.ok("recv stock"), "one");
    shop.ok(&format!("poll {answered} --timeout 30s"));
    hq.settle();
    restore(&mut shop, &backup);

    // The shop cannot tell which of the two had been answered. A reply that comes after all is kept.
    for request in [&answered, &pending] {
        shop.command(&format!("poll {request} --timeout 50s")).fails(5, "was lost with a store");
    }
    assert_eq!(wait_for_loss(&shop, 1)["queue"], Value::Null);
    assert_eq!(hq.ok("recv stock"), "two");
    shop.wait_for_count("dead", 1);
    assert_eq!(shop.json("dead list --json")[0]["failure"], "late-reply");
}

#[test]
fn a_restored_subscriber_gets_the_retained_value_that_it_has_lost() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("subscription add prices --queue prices");
    hq.wait_to_know(1, "subscriptions");
    hq.ok("publish prices old --retain --ack delivered");
    let backup = back_up(&shop);
    hq.ok("publish prices new --retain --ack delivered");
    restore(&mut shop, &backup);
    wait_until("the copy is the new value", || shop.ok("retained prices") == "new");
}
