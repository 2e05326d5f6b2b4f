//! Nothing fills a site, or stays at a relay, for good.

use serde_json::Value;

use crate::harness::{Mesh, Site, noise, noisy_lines, wait_until};

const MIB: u64 = 1 << 20;

/// A site by itself with 1 MiB of room, and this further config.
fn small_site(config: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.set("max_bytes = '1MiB'");
    site.configure(config);
    site.start();
    site
}

/// The finding of this kind that `doctor` has for a site, if there is one.
pub(crate) fn finding(site: &Site, kind: &str) -> Option<Value> {
    let report: Value = serde_json::from_slice(&site.command("doctor --json").run().stdout).unwrap();
    report["findings"].as_array().unwrap().iter().find(|finding| finding["kind"] == kind).cloned()
}

/// Lines of 10,000 bytes that each start with their number.
fn lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{number} {}\n", hex::encode(noise(number, 5000)))).collect()
}

/// The numbers of the lines that are ready in a queue, which is left empty.
fn take_numbers(site: &Site, queue: &str) -> Vec<u64> {
    let text = site.ok(&format!("recv {queue} --follow --timeout 0s"));
    text.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn expired_messages_give_way_oldest_first_and_other_dead_letters_stay() {
    let mut site = small_site("[queue.poison]\nmax_attempts = 1");
    let rejected = site.ok("send poison bad");
    let lease = site.json("recv poison --lease 1m --json");
    site.ok(&format!("nack {}", lease["lease"].as_str().unwrap()));

    let ids = site.command("send readings --lines --ttl 50ms").stdin(lines(0..400)).ok();
    wait_until("all have expired", || site.count("dead") + site.count("expired_dropped") == 401);
    site.crash();
    assert!(site.count("stored_bytes") <= MIB && site.count("expired_dropped") >= 300);
    let dead = site.json("dead list --json");
    let kept: Vec<_> = dead.as_array().unwrap().iter().map(|letter| letter["id"].as_str().unwrap()).collect();
    let ids: Vec<_> = ids.lines().collect();
    assert_eq!((kept[0], &kept[1..]), (&*rejected, &ids[401 - kept.len()..]));

    // A queue gets the half of the room that it would get at an empty site.
    site.command("send orders --lines --timeout 30s").stdin(lines(0..45)).ok();
    let dropped = site.count("expired_dropped");
    let problem = finding(&site, "expired-dropped").unwrap()["problem"].to_string();
    assert!(problem.contains(&format!("{dropped} expired messages")), "{problem}");
    site.ok("dead purge --all");
    assert_eq!((site.count("expired_dropped"), finding(&site, "expired-dropped")), (0, None));
}

#[test]
fn a_site_that_is_full_of_other_dead_letters_says_so_and_keeps_them() {
    let site = small_site("[queue.poison]\nmax_attempts = 1");
    let _consumer = site.command("serve poison -- false").spawn();
    let sent = site
        .command("send poison --lines --timeout 2s")
        .stdin(lines(0..400))
        .fails(5, "full of dead letters");
    site.wait_for_count("dead", sent.text().lines().count() as u64);
    assert!(site.count("stored_bytes") < 3 * MIB / 2);
    site.ok("dead purge --all");
    site.ok("send orders next");
}

#[test]
fn replies_that_were_read_give_way_and_those_that_were_not_stay() {
    let mut mesh = Mesh::new();
    let mut site = mesh.found("solo");
    site.set("max_bytes = '8MiB'");
    site.start();
    let _server = site.command("serve echo -- cat").spawn();
    let unread = site.ok("call echo first --async");
    let (small, large) = (noise(1, 900_000), noise(2, 2_000_000));
    for body in [[&small; 12].as_slice(), &[&large; 6]].concat() {
        let reply = site.command("call echo --timeout 30s").stdin(body).run();
        assert!(reply.status == Some(0) && reply.stdout == *body, "{}", reply.stderr);
    }
    assert!(site.count("stored_bytes") <= 8 * MIB);
    assert_eq!(site.ok(&format!("poll {unread}")), "first");
}

#[test]
fn the_dead_letters_of_one_message_for_many_queues_share_its_body() {
    let subscriptions =
        (0..20).map(|queue| format!("[[subscription]]\npattern = 'news'\nqueue = 'q{queue}'\n"));
    let mut site = Mesh::new().found("solo");
    site.configure(&subscriptions.collect::<String>());
    site.start();
    let body = noise(1, 500_000);
    let id = site.command("publish news --ttl 50ms").stdin(&body).ok();
    site.wait_for_count("dead", 20);
    assert!(site.count("stored_bytes") < 550_000);

    // Whichever goes first, those that are left still account for the body.
    site.ok("dead purge --queue q0");
    site.ok("dead purge --queue q7");
    site.crash();
    assert!((500_000..550_000).contains(&site.count("stored_bytes")));
    assert_eq!(site.json(&format!("dead show {} --json", id.trim()))["size"], 500_000);
    site.ok("dead purge --all");
    assert_eq!(site.count("stored_bytes"), 0);
}

#[test]
fn a_relay_lets_go_of_cancelled_messages_and_can_then_be_drained() {
    let [mut hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_in_sight_of(&shop);
    let small = shop.ok("send orders@hq cancelled");
    let large = shop.command("send orders@hq").stdin(noise(1, 2_000_000)).ok();
    let request = shop.ok("call orders@hq cancelled --async");
    relay.wait_for_count("in_transit", 3);
    for id in [&small, large.trim(), &request] {
        shop.command(&format!("cancel {id}")).run();
    }
    relay.wait_for_count("stored_bytes", 0);
    relay.ok("drain --timeout 30s");
    relay.ok("drain --cancel");

    // The destination needs no parcel for what was cancelled, even while the origin is away.
    let mut shop = shop;
    shop.ok("send orders@hq kept");
    relay.wait_for_count("in_transit", 1);
    shop.stop();
    hq.start();
    assert_eq!(hq.ok("recv orders"), "kept");
    shop.start();
    shop.settle();
    shop.command(&format!("poll {request}")).fails(5, "cancelled");
    assert_eq!((hq.ready("orders"), shop.count("dead")), (0, 0));
}

#[test]
fn a_relay_lets_go_of_what_a_stick_has_delivered_and_can_then_be_drained() {
    let [mut ship, relay, hq] = Mesh::line(["ship", "relay", "hq"]);
    ship.stop_in_sight_of(&hq);
    hq.command("send orders@ship --lines").stdin(noisy_lines(3)).ok();
    relay.wait_for_count("in_transit", 3);

    // The ship comes back with no port, so that only sticks reach it.
    std::fs::write(ship.dir.join("waypost.toml"), "").unwrap();
    ship.start();
    for (from, to) in [(&hq, &ship), (&ship, &hq)] {
        from.command(&format!("export --for {}", to.name)).arg(from.scratch("stick")).ok();
        to.command("import").arg(from.scratch("stick")).ok();
    }
    assert_eq!((ship.ready("orders"), hq.count("outbox")), (3, 0));
    relay.ok("drain --timeout 50s");
    assert_eq!(relay.count("stored_bytes"), 0);

    // The ship's own receipt never gets an answer, but it has been put on a stick.
    ship.drain("orders");
    ship.ok("drain --timeout 30s");
}

#[test]
fn requests_to_a_revoked_site_fail_and_plain_messages_wait_to_be_redirected() {
    let [hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    let delivered = hq.ok("call stock@shop delivered --async --ack delivered");
    shop.stop_in_sight_of(&hq);
    let waiting = hq.ok("call stock@shop waiting --async");
    hq.ok("call stock@shop answered --reply-to answers");
    hq.ok("send stock@shop plain");
    relay.wait_for_count("in_transit", 3);

    hq.ok("revoke shop");
    for request in [delivered, waiting] {
        hq.command(&format!("poll {request} --timeout 30s")).fails(5, "has been revoked");
    }
    assert_eq!(hq.json("recv answers --json")["failure"], "site-revoked");
    hq.command("call stock@shop new").fails(5, "has been revoked");
    relay.wait_for_count("stored_bytes", 0);

    assert_eq!((hq.count("outbox"), hq.count("dead")), (1, 2));
    hq.ok("outbox redirect shop relay");
    hq.settle();
    assert_eq!(relay.drain("stock"), "plain");
}

/// A publisher with 1 MiB of room, and a site that it has heard of whose queue `slow` has this config and subscribes.
fn publisher_and_subscriber(config: &str) -> [Site; 2] {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    hq.set("max_bytes = '1MiB'");
    shop.configure(&format!("[[subscription]]\npattern = 'prices'\nqueue = 'slow'\n[queue.slow]\n{config}"));
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_to_know(1, "subscriptions");
    [hq, shop]
}

#[test]
fn the_subscriber_that_holds_a_publisher_back_is_named_with_the_remedy() {
    let [hq, mut shop] = publisher_and_subscriber("");
    shop.stop();
    let refused = hq.command("publish prices --lines --timeout 300ms").stdin(lines(0..200));
    let error = refused.fails(5, "the subscriber slow@shop holds publishers back").stderr;
    assert!(error.contains("when_full = \"drop-oldest\""), "{error}");
    let finding = finding(&hq, "subscriber-backlog").unwrap();
    assert!(finding["problem"].as_str().unwrap().contains("slow@shop"), "{finding}");
    assert!(finding["remedy"].as_str().unwrap().contains("drop-oldest"), "{finding}");
}

#[test]
fn a_subscriber_that_drops_its_oldest_gets_the_newest_after_an_outage() {
    let [hq, mut shop] = publisher_and_subscriber("when_full = 'drop-oldest'");
    shop.stop();
    let ids = hq.command("publish prices --lines --timeout 30s").stdin(lines(0..300)).ok();
    assert!(hq.count("stored_bytes") < MIB);
    let first = hq.json(&format!("trace {} --json", ids.lines().next().unwrap()));
    assert_eq!(first["state"], "failed", "{first}");

    shop.start();
    hq.settle();
    let numbers = take_numbers(&shop, "slow");
    assert!(numbers.len() >= 30 && numbers == Vec::from_iter(300 - numbers.len() as u64..300), "{numbers:?}");
    for site in [&hq, &shop] {
        assert_eq!((site.count("dead"), site.json("losses list --json")), (0, Value::Array(Vec::new())));
    }
}

#[test]
fn a_suspended_temporary_subscriber_holds_no_publisher_back() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    for site in [&mut hq, &mut shop] {
        site.set("max_bytes = '1MiB'");
        site.start();
    }
    let subscribers = [&hq, &shop].map(|site| site.command("subscribe prices").spawn());
    hq.wait_to_know(2, "subscriptions");
    subscribers.iter().for_each(|subscriber| subscriber.signal(rustix::process::Signal::STOP));

    hq.command("publish prices --lines --timeout 30s").stdin(lines(0..400)).ok();
    hq.ok("send orders@shop other --ack delivered --timeout 30s");
    for subscriber in subscribers {
        subscriber.signal(rustix::process::Signal::CONT);
        wait_until("the subscriber gets what is published once it reads again", || {
            hq.ok("publish prices again");
            subscriber.stdout().contains("again")
        });
    }
    assert!(hq.log().contains("dropping messages for a queue"));
}

#[test]
fn expired_messages_that_wait_for_a_destination_give_way_too() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    let mut shop = mesh.join("shop", &[&relay]);
    shop.set("max_bytes = '1MiB'");
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["relay", "hq"]);
    hq.stop_in_sight_of(&shop);

    // The relay takes them, so the shop cannot know that they never arrived.
    shop.command("send readings@hq --lines --ttl 200ms --timeout 30s").stdin(lines(0..300)).ok();
    shop.ok("send readings@hq 300 --timeout 30s");
    assert!(shop.count("stored_bytes") <= MIB && shop.count("expired_dropped") > 0);
    hq.start();
    shop.settle();
    assert_eq!(take_numbers(&hq, "readings").last(), Some(&300));
    for site in [&hq, &shop] {
        assert_eq!(site.json("losses list --json"), Value::Array(Vec::new()));
    }
}
