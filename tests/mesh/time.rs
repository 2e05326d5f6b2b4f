//! Tests messages that expire (`--ttl`), are delayed (`--delay`, `--at`) or are cancelled.

use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::harness::{Mesh, wait_until};

#[test]
fn message_that_expires_at_its_origin_is_a_dead_letter_and_blocks_nothing() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send work@hq before");
    let id = shop.ok("send work@hq stale --ttl 100ms");
    shop.ok("send work@hq after");
    shop.command("call work@hq question --ttl 100ms").fails(5, "expired");
    shop.wait_for_count("dead", 2);
    shop.wait_for_trace(&id, "expired", "shop");

    hq.start();
    assert_eq!(hq.ok("recv work --count 2 --delimiter ,"), "before,after,");
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("work");
}

#[test]
fn message_that_expires_at_a_relay_fails_once_its_destination_confirms() {
    let [mut hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let id = shop.ok("call work@hq stale --ttl 2s --async");
    shop.ok("send work@hq fresh");
    relay.wait_for_count("in_transit", 2);
    shop.crash();
    wait_until("the message has expired", || shop.ok(&format!("trace {id}")).contains("outcome unknown"));
    shop.command(&format!("poll {id}")).fails(4, "no reply yet");

    hq.start();
    shop.command(&format!("poll {id} --timeout 1m")).fails(5, "expired");
    assert_eq!(shop.json("dead list --json")[0]["id"], *id);
    assert_eq!(hq.ok("recv work"), "fresh");
    hq.assert_empty("work");
}

#[test]
fn message_that_expires_in_its_queue_is_a_dead_letter_there() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let id = shop.ok("call work@hq stale --ttl 2s --async --ack delivered");
    hq.crash();
    shop.command(&format!("poll {id} --timeout 1m")).fails(5, "expired");
    assert_eq!(hq.json("dead list --json")[0]["failure"], "expired");
    hq.assert_empty("work");
}

#[test]
fn agent_downtime_counts_toward_ttl_and_delay() {
    let mut site = Mesh::single();
    for arguments in ["brief x --ttl 3s", "soon x --delay 3s", "lasting x --ttl 2m", "later x --delay 2m"] {
        site.ok(&format!("send {arguments}"));
    }
    let sent = Instant::now();
    site.kill();
    wait_until("the time to live has passed", || sent.elapsed() > Duration::from_secs(3));
    site.start();
    assert_eq!(site.ok("recv brief --follow --timeout 0s"), "");
    assert_eq!([site.ready("soon"), site.ready("lasting"), site.delayed("later")], [1, 1, 1]);
    assert_eq!(site.json("dead list --json")[0]["failure"], "expired");
}

#[test]
fn delayed_message_travels_at_once_and_is_hidden_until_due() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    let start = Instant::now();
    for flags in ["tomorrow --delay 1d", "soon --delay 1500ms", "now"] {
        shop.ok(&format!("send work@hq {flags} --ack delivered"));
    }
    shop.stop();
    hq.crash();

    let mut bodies = [hq.ok("recv work"), hq.ok("recv work")];
    bodies.sort();
    assert_eq!(bodies, ["now", "soon"]);
    assert!(start.elapsed() >= Duration::from_millis(1500));
    assert_eq!((hq.ready("work"), hq.delayed("work")), (0, 1));
}

#[test]
fn at_accepts_an_offset_or_the_local_time_zone() {
    let mut site = Mesh::single();
    let due = SystemTime::now() + Duration::from_millis(1500);
    let utc = Timestamp::try_from(due).unwrap();
    let local = TimeZone::get("Asia/Tokyo").unwrap().to_datetime(utc);
    site.ok(&format!("send work utc --at {utc}"));
    site.command(&format!("send work local --at {local}")).env("TZ", "Asia/Tokyo").ok();
    site.ok("send past past --at 2001-01-01T00:00:00Z");
    site.crash();

    assert_eq!(site.ok("recv past"), "past");
    let first = site.ok("recv work");
    assert!(SystemTime::now() >= due);
    assert_ne!(first, site.ok("recv work"));
}

#[test]
fn unsent_message_is_cancelled_immediately_and_durably() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let ids = shop.command("call work@hq --lines --async").stdin("one\ntwo\nthree\n").ok();
    let id = ids.lines().nth(1).unwrap();
    assert_eq!(shop.ok(&format!("cancel {id}")), "cancelled");
    shop.crash();
    shop.command(&format!("poll {id}")).fails(5, "cancelled");
    shop.wait_for_trace(id, "cancelled", "shop");

    hq.start();
    shop.wait_for_count("outbox", 0);
    assert_eq!(hq.ok("recv work --follow --timeout 0s --delimiter ,"), "one,three,");
    assert_eq!(shop.count("dead"), 0);
}

#[test]
fn forwarded_message_is_cancelled_or_delivered_and_trace_says_which() {
    let [mut hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let id = shop.ok("send work@hq regretted");
    relay.wait_for_count("in_transit", 1);
    let cancel = shop.command(&format!("cancel {id} --json")).run().fails(0, "outcome unknown");
    assert!(cancel.text().contains(r#""result":"outcome-unknown""#));
    shop.crash();

    hq.start();
    shop.wait_for_count("outbox", 0);
    let state = if hq.ready("work") == 1 { "delivered" } else { "cancelled" };
    assert_eq!(shop.json(&format!("trace {id} --json"))["state"], state);
}

#[test]
fn leased_or_delivered_message_cannot_be_cancelled() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let [leased, waiting] = ["leased", "waiting"].map(|body| shop.ok(&format!("send work {body}")));
    let delayed = shop.ok("send work delayed --delay 1h");
    shop.ok("recv work --lease 1h");
    let delivered = shop.ok("send work@hq delivered --ack delivered");

    for id in [&leased, &delivered] {
        assert_eq!(shop.command(&format!("cancel {id}")).fails(5, "too late").text(), "too-late\n");
    }
    for id in [waiting, delayed] {
        assert_eq!(shop.json(&format!("cancel {id} --json"))["result"], "cancelled");
    }
    assert_eq!((shop.ready("work"), shop.delayed("work"), hq.ready("work")), (0, 0, 1));
    hq.command(&format!("cancel {leased}")).fails(1, "no record");
}
