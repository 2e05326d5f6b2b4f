//! Tests the administration commands `outbox`, `queue` and `replies`.

use serde_json::json;

use crate::harness::{Mesh, wait_until};

#[test]
fn redirect_delivers_misaddressed_messages_and_empties_the_relay() {
    let [relay, hq, mut shop] = Mesh::line(["relay", "hq", "shop"]);
    // The site has been invited, so messages for it can be encrypted and leave.
    relay.command("invite qh --out").arg(relay.scratch("qh")).ok();
    shop.command("send work@qh never --strict").fails(5, "not on this site's map");
    let request = shop.ok("call ask@qh question --async");
    shop.send_numbered("work@qh", 0..1000);
    // Messages for an unknown site take the default route, toward the site that invited the shop.
    relay.wait_for_count("in_transit", 1001);
    shop.crash();
    let listed = shop.json("outbox list --json");
    assert_eq!(json!([listed[0]["site"], listed[0]["outbox"]]), json!(["qh", 1001]));

    shop.command("outbox redirect qh hp").fails(5, "not on this site's map");
    shop.command("outbox redirect hq HQ").fails(2, "both sites");
    let redirected = shop.command("outbox redirect qh hq").run().fails(0, "may be served at both");
    assert_eq!(redirected.text(), "1001 redirected to hq\n");
    shop.crash();

    hq.recv_numbered("work", 0..1000);
    let _server = hq.command("serve ask -- cat").spawn();
    assert_eq!(shop.ok(&format!("poll {request} --timeout 1m")), "question");
    relay.wait_for_count("in_transit", 0);
    wait_until("the outbox is empty", || shop.ok("outbox list --json") == "[]");
    hq.assert_empty("work");
}

#[test]
fn purge_removes_messages_and_fails_requests_and_delete_removes_the_queue() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let request = shop.ok("call work@hq question --async --ack delivered");
    hq.send_numbered("work --priority high", 0..5000);
    hq.ok("send work later --delay 1h");
    hq.ok("send other kept");
    let lease = hq.recv_lease("work --lease 1h");
    let work = json!({ "name": "work", "ready": 5000, "leased": 1, "delayed": 1, "stream": null });
    assert_eq!(hq.json("queue list --json")[1], work);

    assert_eq!(hq.ok("queue purge work"), "5002 removed");
    hq.crash();
    shop.command(&format!("poll {request} --timeout 1m")).fails(5, "purged");
    hq.command(&format!("ack {lease}")).fails(5, "lapsed");
    assert_eq!(
        hq.json("queue list --json")[1],
        json!({ "name": "work", "ready": 0, "leased": 0, "delayed": 0, "stream": null })
    );

    hq.ok("send work again");
    assert_eq!(hq.json("queue delete work --json"), json!({ "count": 1 }));
    hq.crash();
    assert!(!hq.ok("queue list").contains("work"));
    hq.command("queue purge wrok").fails(5, "no queue");
    assert_eq!(hq.ok("recv other"), "kept");
}

#[test]
fn replies_are_listed_until_they_are_forgotten() {
    let mut site = Mesh::single();
    let [read, unread, waiting] = ["echo", "echo", "idle"].map(|to| site.ok(&format!("call {to} x --async")));
    site.ok("serve echo --timeout 0s -- cat");
    site.ok(&format!("poll {read}"));
    site.crash();
    let expected = json!([
        { "id": read, "state": "replied", "read": true },
        { "id": unread, "state": "replied", "read": false },
        { "id": waiting, "state": "waiting", "read": false },
    ]);
    assert_eq!(site.json("replies list --json"), expected);

    site.command("replies forget").fails(2, "--all");
    assert_eq!(site.ok(&format!("replies forget {unread}")), "1 forgotten");
    site.crash();
    site.command(&format!("poll {unread}")).fails(1, "no request");
    site.command(&format!("replies forget {unread}")).fails(1, "no request");
    assert_eq!(site.ok("replies forget --all"), "2 forgotten");
    assert_eq!(site.ok("replies list"), "No replies are kept.");
}
