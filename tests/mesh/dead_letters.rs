//! Tests how messages become dead letters, and the `dead` commands that show, retry and purge them.

use serde_json::json;

use crate::harness::{Mesh, Site};

fn reject_all(site: &Site, queue: &str) {
    site.command(&format!("serve {queue} --timeout 0s -- sh -c")).arg("exit 65").ok();
}

#[test]
fn dead_letter_is_shown_in_full_and_retried_with_the_same_id() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let send = shop.command("send work@hq --header unit=kg --priority high --ack delivered");
    let id = send.stdin("red \x1b[31m").ok().trim().to_owned();
    reject_all(&hq, "work");
    hq.crash();

    let shown = hq.json(&format!("dead show {id} --json"));
    let fields =
        ["id", "from", "to", "priority", "failure", "headers", "encoding", "body"].map(|name| &shown[name]);
    let expected =
        json!([id, "shop", "work@hq", "high", "rejected", { "unit": "kg" }, "utf8", "red \x1b[31m"]);
    assert_eq!(json!(fields), expected);
    assert!(shown["cause"].as_str().unwrap().starts_with("its consumer rejected it"));
    assert!(hq.ok(&format!("dead show {id}")).ends_with(r"red \u{1b}[31m"));
    assert!(hq.ok("dead list").contains(&id));

    assert_eq!(hq.ok(&format!("dead retry {id}")), "1 sent again");
    hq.crash();
    let again = hq.json("recv work --json");
    assert_eq!(json!([again["id"], again["attempt"], again["body"]]), json!([id, 1, shown["body"]]));
    hq.command(&format!("dead retry {id}")).fails(1, "no dead letter");
    hq.command(&format!("dead show {id}")).fails(1, "no dead letter");
}

#[test]
fn poison_message_becomes_a_dead_letter_and_fails_its_caller() {
    let mut site = Mesh::new().found("solo");
    site.configure("[queue.work]\nmax_attempts = 3");
    site.start();
    let poison = site.ok("call work poison --async");
    let _server = site.command("serve work -- grep good").spawn();
    assert_eq!(site.ok("call work good"), "good");
    site.command(&format!("poll {poison} --timeout 1m")).fails(5, "3 attempts");
    assert_eq!(site.json("dead list --json")[0]["failure"], "exhausted");
}

#[test]
fn message_that_expired_at_its_origin_arrives_when_retried() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let id = shop.ok("send work@hq stale --ttl 1500ms");
    shop.wait_for_count("dead", 1);
    shop.crash();
    hq.start();
    shop.wait_for_path(&["hq"]);

    let receiver = hq.command("recv work --json").spawn();
    assert_eq!(shop.json("dead retry --all --json"), json!({ "count": 1 }));
    assert!(receiver.wait().ok().contains(&id));
    shop.wait_for_count("outbox", 0);
    assert_eq!(shop.count("dead"), 0);
}

#[test]
fn dead_letters_are_purged_by_id_by_queue_or_all() {
    let mut site = Mesh::single();
    site.send_numbered("many --ttl 1ms", 0..5000);
    site.send_numbered("few --ttl 1ms", 0..3);
    site.wait_for_count("dead", 5003);
    let listed = site.json("dead list --queue many --json");
    let ids: Vec<_> = listed.as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap()).collect();
    assert_eq!(ids.len(), 5000);

    for arguments in ["purge", "retry", "purge --all --queue few", &format!("purge {} --all", ids[0])] {
        site.command(&format!("dead {arguments}")).fails(2, "error");
    }
    assert_eq!(site.ok(&format!("dead purge {}", ids[..2000].join(" "))), "2000 removed");
    site.command(&format!("dead purge {} {}", ids[0], ids[2000])).fails(1, "no dead letter");
    assert_eq!(site.ok("dead purge --queue few"), "3 removed");
    site.crash();
    assert_eq!(site.ok("dead purge --all"), "3000 removed");
    assert_eq!(site.ok("dead list --json"), "[]");
}
