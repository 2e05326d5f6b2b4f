//! Tests streams (queues with a `retention`) and the consumer groups that read them.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use waypost_mcl::{Error, Offset, Refusal};

use crate::harness::{Mesh, Site, assert_numbered, next, wait_until, with_client};

/// Starts a single site with `settings` for the queue `log`.
fn with_log(settings: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.configure(&format!("[queue.log]\n{settings}"));
    site.start();
    site
}

fn stream(site: &Site) -> Value {
    let queues = site.json("queue list --json");
    queues.as_array().unwrap().iter().find(|queue| queue["name"] == "log").unwrap()["stream"].clone()
}

fn lags(site: &Site) -> Value {
    let groups = stream(site)["groups"].as_array().unwrap().clone();
    groups.iter().map(|group| (group["name"].as_str().unwrap(), group["lag"].clone())).collect()
}

/// Receives every remaining message, and returns the bodies with a comma after each.
fn recv_remaining(site: &Site, arguments: &str) -> String {
    site.ok(&format!("recv {arguments} --follow --timeout 0s --delimiter ,"))
}

#[test]
fn each_group_reads_everything_at_its_own_pace_across_crashes() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    hq.configure("[queue.log]\nretention = '7d'");
    hq.restart();
    shop.send_numbered("log@hq --ack delivered", 0..5000);
    hq.recv_numbered("log --group audit", 0..3000);
    hq.recv_numbered("log --group Billing", 0..10);
    hq.crash();
    assert_eq!(lags(&hq), json!({ "audit": 2000, "billing": 4990 }));
    assert!(
        hq.ok("status").lines().any(|line| line.split_whitespace().eq(["log", "audit", "2000", "0", "0"]))
    );

    let follower = hq.command("recv log --group billing --count 9990").spawn();
    follower.wait_for_lines(1);
    hq.crash();
    shop.send_numbered("log@hq", 5000..10_000);
    assert_numbered(&follower.wait().ok(), 10..10_000);
    hq.recv_numbered("log --group audit", 3000..10_000);
    assert_eq!(hq.ready("log"), 10_000);
    hq.recv_numbered("log", 0..10_000);
    assert_eq!(lags(&hq), json!({ "audit": 0, "billing": 0, "default": 0 }));
}

#[test]
fn stream_replays_from_an_offset_or_time_in_arrival_order() {
    let mut site = with_log("retention = '7d'");
    site.ok("send log a --priority very-low");
    site.ok("send log b --priority very-high");
    let between = jiff::Timestamp::now();
    site.ok("send log c --qos best-effort");
    site.ok("send log d");
    assert_eq!(recv_remaining(&site, "log --group g"), "a,b,c,d,");
    assert_eq!(recv_remaining(&site, "log --group g"), "");
    assert_eq!(recv_remaining(&site, "log --group g --offset start"), "a,b,c,d,");
    assert_eq!(recv_remaining(&site, &format!("log --group g --offset {between}")), "c,d,");
    assert_eq!(recv_remaining(&site, "log --group new --offset end"), "");
    let second = site.json("recv log --group g --offset 1 --lease 1h");
    assert_eq!(json!([second["offset"], second["priority"], second["body"]]), json!([1, "very-high", "b"]));
    second["sent"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();

    // A peek starts at its group's position, and does not move the group.
    assert_eq!(recv_remaining(&site, "log --group g --peek"), "b,c,d,");
    assert_eq!(recv_remaining(&site, "log --group g --peek --offset 3"), "d,");
    assert_eq!(recv_remaining(&site, "log --group nobody --peek"), "a,b,c,d,");
    assert_eq!(lags(&site), json!({ "g": 3, "new": 0 }));

    // `--offset` moves the group only once, even if the consumer reconnects.
    let follower = site.command("recv log --group g --offset 2 --count 3").spawn();
    follower.wait_for_lines(2);
    site.command(&format!("ack {}", second["lease"].as_str().unwrap())).fails(5, "lapsed");
    site.crash();
    site.ok("send log e");
    assert_eq!(follower.wait().ok(), "c\nd\ne\n");

    site.command("recv log --offset 6").fails(5, "up to 5");
    site.command("recv log --offset soon").fails(2, "start, end, a number or a time");
    site.command("recv log --group a/b").fails(2, "use letters");
    site.command("recv _brief --group g").fails(2, "cannot have groups");
    for flags in ["--group g", "--offset start", "--peek --offset 0"] {
        site.command(&format!("recv plain {flags}")).fails(5, "set `retention`");
    }
}

#[test]
fn group_consumers_share_by_order_key_and_take_over_from_a_dead_one() {
    let site = with_log("retention = '7d'");
    for key in ["a", "b", "c"] {
        let lines: String = (0..20).map(|number| format!("{key}{number}\n")).collect();
        site.command(&format!("send log --lines --order-key {key}")).stdin(lines).ok();
    }
    // The command hangs on its first message for as long as `serve` runs.
    let hang = "while kill -0 $PPID; do sleep 0.1; done";
    let stuck = site.command("serve log --group g -- sh -c").arg(hang).spawn();
    wait_until("a0 is leased", || stream(&site)["groups"][0]["leased"] == 1);
    let other = site.command("recv log --group g --count 60").spawn();
    other.wait_for_lines(40);
    assert!(!other.stdout().contains('a'));
    drop(stuck);

    let mut by_key = BTreeMap::<_, Vec<u32>>::new();
    for line in other.wait().ok().lines() {
        by_key.entry(line[..1].to_owned()).or_default().push(line[1..].parse().unwrap());
    }
    assert_eq!(Vec::from_iter(by_key.into_values()), vec![Vec::from_iter(0..20); 3]);
}

#[test]
fn retention_bounds_a_stream_and_counts_what_a_group_missed() {
    let mut site = with_log("retention = ['25KiB', '7d']\n[queue.brief]\nretention = '200ms'");
    site.send_numbered("log", 0..50);
    site.recv_numbered("log --group slow", 0..10);
    site.send_numbered("log", 50..2000);
    site.crash();
    let groups = [json!({ "name": "slow", "lag": 100, "leased": 0, "missed": 1890 })];
    assert_eq!(stream(&site), json!({ "first": 1900, "next": 2000, "bytes": 25_600, "groups": groups }));
    site.recv_numbered("log --group slow", 1900..2000);
    site.recv_numbered("log --offset 5", 1900..2000);

    assert_eq!(site.ok("queue purge log"), "100 removed");
    site.send_numbered("brief", 0..100);
    site.wait_for_count("stored_bytes", 0);
}

#[test]
fn failure_is_retried_for_one_group_and_request_is_answered_on_arrival() {
    let site = with_log("retention = '7d'");
    let request = site.ok("call log question --async");
    assert_eq!(site.ok(&format!("poll {request}")), "");
    site.command(&format!("cancel {request}")).run().fails(5, "");
    assert_eq!(recv_remaining(&site, "log --group other"), "question,");
    for (flags, to) in [("--group g", "log~g@solo"), ("", "log~default@solo")] {
        site.command(&format!("serve log {flags} --timeout 0s -- sh -c")).arg("exit 65").ok();
        assert_eq!(site.json("dead list --queue log --json")[0]["to"], to);
        assert_eq!(site.ok("dead retry --queue log"), "1 sent again");
        assert_eq!(recv_remaining(&site, &format!("log {flags}")), "question,");
    }
    assert_eq!(recv_remaining(&site, "log --group other"), "");
    assert_eq!(site.ok(&format!("poll {request}")), "");
}

#[test]
fn queue_becomes_a_stream_with_its_backlog_until_it_is_deleted() {
    let mut site = with_log("# retention");
    let config = site.dir.join("waypost.toml");
    let plain = std::fs::read_to_string(&config).unwrap();
    site.ok("send log before --priority low");
    site.configure("retention = '7d'");
    site.restart();
    site.ok("send log after");
    std::fs::write(&config, plain).unwrap();
    site.restart();
    assert!(site.log().contains("stays a stream"));
    assert_eq!(recv_remaining(&site, "log"), "before,after,");
    assert_eq!(recv_remaining(&site, "log --group g"), "after,");

    site.ok("send log last");
    assert_eq!(site.ok("queue purge log --group default"), "1 removed");
    assert_eq!(site.ok("queue delete log --group g"), "1 left unread by the group");
    site.command("queue delete log --group g").fails(5, "no queue");
    assert_eq!(lags(&site), json!({ "default": 0 }));
    let follower = site.command("recv log --group g --follow").spawn();
    follower.wait_for_lines(2);
    assert_eq!(site.ok("queue delete log"), "2 removed with the queue");
    follower.wait().fails(5, "was deleted");
    site.crash();
    assert_eq!((site.json("queue list --json"), site.count("stored_bytes")), (json!([]), 0));
    site.command("recv log --group g").fails(5, "not a stream");
}

#[test]
fn group_skips_messages_that_no_consumers_filter_matches() {
    with_client(with_log("retention = '7d'"), async |site, client| {
        let reader = |colour| client.consume("log").group("g").filter(format!("header.colour = '{colour}'"));
        let (mut red, mut blue) = (reader("red").await.unwrap(), reader("blue").await.unwrap());
        for colour in ["blue", "green", "red"] {
            client.send("log", colour).header("colour", colour).await.unwrap();
        }
        for (consumer, offset) in [(&mut red, 2), (&mut blue, 0)] {
            let delivery = next(consumer).await;
            assert_eq!(delivery.message().offset, Some(offset));
            delivery.ack().await.unwrap();
        }
        assert_eq!(lags(site), json!({ "g": 0 }));

        let mut look = client.consume("log").peek().offset(Offset::At(1)).await.unwrap();
        let green = next(&mut look).await;
        assert_eq!(green.body(), "green");
        assert!(matches!(green.ack().await, Err(Error::Lapsed)));
        let mut wrong = client.consume("log").filter("body.a >").await.unwrap();
        assert!(matches!(wrong.try_next().await, Err(Error::Refused(Refusal::Filter(_)))));
    });
}
