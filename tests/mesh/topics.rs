//! Tests publishing to topics, with durable, configured and temporary subscriptions.

use std::fs;

use futures_util::TryStreamExt;
use serde_json::json;
use waypost_mcl::{Ack, Error, Refusal};

use crate::harness::{Mesh, Site, Tap, assert_numbered, next, numbered, numbers, random_bytes, with_client};

#[test]
fn durable_and_configured_subscriptions_survive_crashes() {
    let [mut hq, _relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    let plain = fs::read(shop.dir.join("waypost.toml")).unwrap();
    shop.configure("[[subscription]]\npattern = \"Prices.*\"\nqueue = \"configured\"");
    shop.restart();
    let add = "subscription add prices.# --queue durable --json";
    assert_eq!([shop.json(add), shop.json(add)], [json!({ "added": true }), json!({ "added": false })]);
    shop.crash();
    hq.wait_for_advertised(2, "subscriptions");

    let id = hq.ok("publish PRICES.milk 21");
    hq.crash();
    shop.crash();
    hq.ok("publish prices.oslo.milk 22");
    hq.wait_for_empty_outbox();
    let first = shop.json("recv durable --json");
    assert_eq!(json!([first["id"], first["from"], first["topic"]]), json!([id, "hq", "prices.milk"]));
    assert_eq!([shop.recv_all("durable"), shop.recv_all("configured")], ["22", "21"]);

    shop.command("subscription remove prices.* --queue configured").fails(1, "waypost.toml");
    fs::write(shop.dir.join("waypost.toml"), plain).unwrap();
    shop.crash();
    let left = json!([{ "pattern": "prices.#", "queue": "durable", "where": null }]);
    assert_eq!(shop.json("subscription list --json"), left);
    assert_eq!(shop.ok("subscription remove prices.# --queue durable"), "1 removed");
    shop.command("subscription remove prices.# --queue durable").fails(1, "no such subscription");
    hq.wait_for_advertised(0, "subscriptions");
    let unheard = hq.command("publish prices.milk 23 --ack delivered").run();
    assert!(unheard.stderr.contains("knows of no subscription"), "{unheard:?}");
    assert_eq!(
        hq.wait_for_trace(unheard.ok().trim(), "delivered", "hq"),
        "no subscription matched the message"
    );
}

#[test]
fn temporary_subscription_survives_crashes_and_ends_with_its_client() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    let subscriber = shop.command("subscribe news.*").spawn();
    hq.wait_for_advertised(1, "subscriptions");
    hq.ok("publish news.a one");
    subscriber.wait_for_lines(1);
    shop.kill();
    hq.ok("publish news.b two");
    hq.crash();
    shop.start();
    hq.ok("publish news.c three");
    subscriber.wait_for_lines(3);
    assert_eq!(subscriber.stdout(), "one\ntwo\nthree\n");

    // A message in transit to a temporary subscriber that has left does not become a dead letter.
    hq.wait_for_empty_outbox();
    hq.stop_and_wait_until_noticed_by(&shop);
    drop(subscriber);
    shop.wait_for_advertised(0, "subscriptions");
    shop.stop();
    hq.start();
    hq.ok("publish news.d four");
    assert_eq!(hq.count("outbox"), 1);
    shop.start();
    hq.wait_for_empty_outbox();
    hq.wait_for_advertised(0, "subscriptions");
    assert_eq!((hq.count("dead"), shop.count("dead")), (0, 0));
    assert_eq!(shop.json("queue list --json"), json!([]));
}

#[test]
fn offline_leaf_publishes_to_its_last_known_subscriptions() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut ship, mut till) = (mesh.leaf("ship", &hq, &hq), mesh.leaf("till", &hq, &hq));
    ship.configure("[topic.'catch.#']\nallow_to = ['till']");
    till.configure("[topic.'catch.#']\nallow_from = ['ship']");
    [&mut hq, &mut ship, &mut till].into_iter().for_each(Site::start);
    till.ok("subscription add catch.# --queue known");
    ship.wait_for_advertised(1, "subscriptions");
    ship.kill();
    till.ok("subscription add catch.# --queue newer");
    hq.wait_for_advertised(2, "subscriptions");
    hq.stop();

    ship.start();
    ship.ok("publish catch.cod early");
    hq.start();
    ship.wait_for_advertised(2, "subscriptions");
    ship.ok("publish catch.cod late");
    ship.wait_for_empty_outbox();
    assert_eq!([till.recv_all("known"), till.recv_all("newer")], ["early late", "late"]);
}

#[test]
fn overlapping_subscriptions_give_one_copy_in_order_across_crashes() {
    let [mut hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    shop.configure("[queue.old]\nalias = \"all\"");
    shop.restart();
    for wanted in ["# --queue all", "a.* --queue all", "*.x --queue old --where priority>'low'"] {
        shop.ok(&format!("subscription add {wanted}"));
    }
    // Some topics also match a second queue, so the same lane carries both shared and unshared bodies.
    relay.ok("subscription add b.# --queue some");
    hq.wait_for_advertised(4, "subscriptions");

    for (turn, topic) in ["a.x", "b.x", "c", "a.y", "b", "a.x"].into_iter().enumerate() {
        hq.command(&format!("publish {topic} --lines")).stdin(numbered(turn * 500..turn * 500 + 500)).ok();
        match turn {
            1 => relay.crash(),
            2 => hq.crash(),
            4 => shop.crash(),
            _ => {}
        }
    }
    hq.wait_for_empty_outbox();
    assert_numbered(&shop.ok("recv all --follow --timeout 0s"), 0..3000);
    relay.recv_numbered("some", 500..1000);
    relay.recv_numbered("some", 2000..2500);
    relay.assert_empty("some");
}

#[test]
fn filtered_out_message_crosses_no_link() {
    const SIZE: usize = 300_000;
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::in_front_of(&hq);
    let mut shop = mesh.join_dialling("shop", vec![tap.address()]);
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    shop.ok("subscription add scans.* --queue wanted --where header.shop='oslo'");
    shop.ok("subscription add sensors.* --queue wanted --where body.temp>30");
    hq.wait_for_advertised(2, "subscriptions");

    let before = tap.carried();
    for arguments in ["scans.a --header shop=bergen", "scans.a", "sensors.hall", "other --header shop=oslo"] {
        hq.command(&format!("publish {arguments}")).stdin(random_bytes(1, SIZE)).ok();
    }
    let readings = [18, 34, 35, 30, 31].map(|temp| format!("{{\"temp\":{temp}}}\n")).concat();
    hq.command("publish sensors.hall --lines --ack delivered").stdin(readings).ok();
    assert_eq!(shop.recv_all("wanted"), r#"{"temp":34} {"temp":35} {"temp":31}"#);
    assert!(tap.carried() - before < SIZE as u64 / 4, "{} bytes crossed", tap.carried() - before);

    hq.command("publish scans.a --header shop=oslo --ack delivered").stdin(random_bytes(1, SIZE)).ok();
    assert!(tap.carried() - before > SIZE as u64);
}

#[test]
fn each_extra_subscribed_queue_costs_only_a_header_and_a_receipt() {
    const QUEUES: u64 = 50;
    const SIZE: u64 = 20_000;
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::in_front_of(&hq);
    let mut shop = mesh.join_dialling("shop", vec![tap.address()]);
    (0..QUEUES).for_each(|n| shop.configure(&format!("[[subscription]]\npattern = 'news'\nqueue = 'q{n}'")));
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_advertised(QUEUES as usize, "subscriptions");

    let before = tap.carried();
    hq.command("publish news --ack delivered").stdin(random_bytes(1, SIZE as usize)).ok();
    let each = (tap.carried() - before - SIZE) / QUEUES;
    assert!(each < 2000, "{each} bytes for each queue, both ways together");
    assert_eq!([shop.ready("q0"), shop.ready("q49")], [1, 1]);
}

#[test]
fn subscription_applies_locally_at_once_and_ends_with_its_queue() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    hq.ok("publish news before");
    for site in [&hq, &shop] {
        site.ok("subscription add news --queue inbox");
    }
    hq.wait_for_advertised(2, "subscriptions");
    hq.ok("publish news near --avoid shop");
    hq.ok("publish news both --ack delivered");
    assert_eq!([hq.recv_all("inbox"), shop.recv_all("inbox")], ["near both", "both"]);
    shop.ok("queue delete inbox");
    hq.wait_for_advertised(1, "subscriptions");
}

#[test]
fn invalid_topics_patterns_and_filters_are_refused() {
    let site = Mesh::single();
    for (arguments, fragment) in [
        ("publish a.* x", "only a pattern has wildcards"),
        ("publish a..b x", "one of its words is empty"),
        ("publish a@hq x", "cannot contain '@'"),
        (&format!("publish {} x", ["a"; 65].join(".")), "64 words"),
        ("publish a x --retain --qos best-effort", "not as a request or by best effort"),
        ("subscribe a.#.b", "'#' as its last"),
        ("retained a*", "in place of a whole word"),
        ("subscription add a --queue q@hq", "--queue"),
        ("subscription add a --queue q --where body.x>>", "character"),
        ("subscribe a --where bdy.x=1", "character 1"),
        ("retained a --where xpath('//[')", "character"),
    ] {
        site.command(arguments).fails(2, fragment);
    }
    site.command("subscription add a --queue _mine").fails(5, "temporary queue");
    assert_eq!(site.ok("subscription list"), "No subscriptions.");

    for (table, fragment) in [
        ("pattern = 'a.#.b'\nqueue = 'q'", "'#' as its last"),
        ("pattern = 'a'\nqueue = '_q'", "created only by consumers"),
        ("pattern = 'a'\nqueue = 'q'\nwhere = 'body.x >'", "line 5"),
        ("pattern = 'a'\nqueue = 'q'\nwher = 'body.x'", "where"),
    ] {
        let file = site.scratch("toml");
        fs::write(&file, format!("site = 'solo'\n[[subscription]]\n{table}")).unwrap();
        site.command("check").arg(file).fails(1, fragment);
    }
}

#[test]
fn rust_client_publishes_and_subscribes() {
    with_client(Mesh::single(), async |site, client| {
        assert!(client.add_subscription("n.#", "kept", Some("body >= 98")).await.unwrap());
        let bad = client.add_subscription("n.#", "kept", Some("body >")).await;
        assert!(matches!(bad, Err(Error::Refused(Refusal::Filter(_)))), "{bad:?}");
        assert!(matches!(client.publish("n.*", "x").await, Err(Error::Topic(_))));

        let mut live = client.subscribe("n.*").filter("body < 2").await.unwrap();
        let ids = client.publish_all("n.a", numbers(100)).ack(Ack::Delivered).await.unwrap();
        let ids: Vec<_> = ids.try_collect().await.unwrap();
        for id in &ids[..2] {
            let delivery = next(&mut live).await;
            assert_eq!(delivery.message().id, *id);
            delivery.ack().await.unwrap();
        }
        assert_eq!((site.recv_all("kept"), site.ready(live.queue().as_str())), ("98 99".into(), 0));
        assert_eq!(client.remove_subscription("n.#", "kept", None).await.unwrap(), 1);
    });
}

#[test]
fn strict_publish_without_a_matching_subscription_is_refused() {
    let site = Mesh::single();
    site.command("publish sensors.roof 1 --strict").fails(5, "no queue would get a message for sensors.roof");
    site.ok("publish sensors.roof 1 --strict --retain");
    site.ok("subscription add sensors.hall --queue alarms --where body.temp>30");
    site.command(r#"publish sensors.hall {"temp":18} --strict"#).fails(5, "no queue would get");
    site.ok(r#"publish sensors.hall {"temp":34} --strict"#);
    assert_eq!(site.recv_all("alarms"), r#"{"temp":34}"#);
}
