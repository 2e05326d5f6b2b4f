//! Tests the delivery options of a send: acknowledgement levels, best effort and dedup ids.

use rustix::process::Signal;

use crate::harness::{Mesh, numbered};
use crate::messages::site_with_a_small_queue;

#[test]
fn send_returns_only_when_its_ack_level_is_reached() {
    let [mut hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    relay.stop_and_wait_until_noticed_by(&shop);
    let timed_out =
        shop.command("send work@hq first --ack copied --timeout 100ms").fails(4, "may still be delivered");
    assert!(timed_out.stdout.is_empty() && timed_out.stderr.contains("waypost trace shop-"));

    let copied = shop.command("send work@hq second --ack copied").spawn();
    shop.wait_for_count("outbox", 2);
    let mut delivered = shop.command("send work@hq --lines --ack delivered").stdin("third\nfourth\n").spawn();
    shop.wait_for_count("outbox", 4);
    shop.crash();
    relay.start();
    copied.wait().ok();
    relay.wait_for_count("in_transit", 4);
    assert!(delivered.is_running() && delivered.stdout().is_empty());

    hq.start();
    assert_eq!(delivered.wait().ok().lines().count(), 2);
    assert_eq!(hq.ok("recv work --follow --timeout 0s --delimiter ,"), "first,second,third,fourth,");
}

#[test]
fn unconfirmed_send_reports_the_failure_or_the_pending_id() {
    let site = Mesh::single();
    site.command("send work@away x --ack delivered --ttl 100ms").fails(5, "expired");
    site.wait_for_count("outbox", 0);
    let lines = site.command("send work@away --lines --ack delivered --timeout 100ms").stdin("a\nb\n");
    lines.fails(4, "after 0 messages were confirmed");

    let waiting = site.command("send work@away x --ack delivered").spawn();
    site.wait_for_count("outbox", 3);
    waiting.signal(Signal::INT);
    waiting.wait().fails(4, "waypost trace solo-");
}

#[test]
fn best_effort_needs_a_live_path_and_is_never_stored() {
    let [mut hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    shop.wait_for_path(&["relay", "hq"]);
    shop.ok("send readings@hq live --qos best-effort");
    assert_eq!(hq.ok("recv readings"), "live");
    shop.ok("send readings@hq unread --qos best-effort");
    hq.wait_for_ready("readings", 1);

    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send readings@hq dropped --qos best-effort");
    assert_eq!((shop.count("outbox"), relay.count("in_transit")), (0, 0));
    hq.start();
    shop.ok("send readings@hq assured --qos assured --ack delivered");
    assert_eq!(hq.ok("recv readings --follow --timeout 0s"), "assured");
}

#[test]
fn dedup_id_stores_once_per_address_across_delivery_and_a_crash() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    let send = "send work@hq pay --dedup-id invoice-7 --ack delivered";
    let id = shop.ok(send);
    assert_eq!(hq.ok("recv work"), "pay");
    shop.crash();

    assert_eq!(shop.ok(send), id);
    shop.command("send work@hq other --dedup-id invoice-7").fails(5, &id);
    assert_ne!(shop.ok("send audit@hq pay --dedup-id invoice-7 --ack delivered"), id);
    hq.assert_empty("work");
}

#[test]
fn rerun_of_lines_with_a_dedup_id_resumes_where_it_stopped() {
    let mut site = site_with_a_small_queue();
    let send = "send small --lines --dedup-id batch --timeout 100ms";
    let first = site.command(send).stdin(numbered(0..15)).fails(5, "after storing 10").text();
    site.recv_numbered("small", 0..10);
    site.crash();

    let second = site.command(send).stdin(numbered(0..15)).ok();
    assert!(second.starts_with(&first) && second.lines().count() == 15, "{second}");
    let third = site.command("send small --dedup-id batch:3").arg(numbered(2..3).trim_end()).ok();
    assert_eq!(third.lines().next(), first.lines().nth(2));

    let edited = numbered(0..12) + &numbered(100..110);
    let refused = site.command(send).stdin(edited).fails(5, "content differs");
    assert!(refused.text().lines().eq(second.lines().take(12)));
    site.recv_numbered("small", 10..15);
    site.assert_empty("small");
}

#[test]
fn conflicting_options_are_refused_before_storing() {
    let site = Mesh::single();
    let long_key = format!("send q x --order-key {}", "k".repeat(257));
    let in_a_day = jiff::Timestamp::now() + std::time::Duration::from_secs(86_400);
    for (arguments, fragment) in [
        ("send q x --ttl 1m --delay 2m", "before it is due"),
        (&format!("send q x --ttl 1m --at {in_a_day}"), "before it is due"),
        ("send q x --ttl 0s", "must be above zero"),
        ("send q x --delay 100years", "ten years"),
        ("send q x --at 9000-01-01T00:00:00Z", "ten years"),
        ("send q x --at noon", "not a date and time"),
        ("send q x --delay 1s --at 2030-01-01T00:00:00Z", "cannot be used with"),
        ("send q x --dedup-id=", "from 1 to 256"),
        (&long_key, "from 1 to 256"),
        ("send q x --ack copied", "no second site"),
        ("call q@solo x --ack copied", "no second site"),
        ("send q x --ack safe", "stored, copied or delivered"),
        ("send q@hq x --qos best-effort --ack delivered", "best-effort"),
        ("send q --lines --qos best-effort --dedup-id a", "best-effort"),
        ("send q x --qos best-effort --order-key a", "best-effort"),
        ("call q x --qos best-effort", "best-effort"),
    ] {
        site.command(arguments).fails(2, fragment);
    }
    site.command("send q x --qos gold").fails(1, "no contract");
    assert_eq!(site.count("stored_bytes"), 0);
}
