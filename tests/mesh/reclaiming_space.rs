//! Tests that a site's space is never used up for good: expired messages, read replies, cancelled messages and slow
//! subscribers all release their space, or are reported with a remedy.

use serde_json::Value;

use crate::harness::{Mesh, Site, random_bytes, random_lines, wait_until};

const MIB: u64 = 1 << 20;

/// Starts a single site with 1 MiB of space, and with `config` appended to its config.
fn small_site(config: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.set("max_bytes = '1MiB'");
    site.configure(config);
    site.start();
    site
}

/// Lines of about 10,000 bytes, each of which starts with its number.
fn lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{number} {}\n", hex::encode(random_bytes(number, 5000)))).collect()
}

/// Receives every ready message of `queue`, and returns the numbers that they start with.
fn take_numbers(site: &Site, queue: &str) -> Vec<u64> {
    let text = site.ok(&format!("recv {queue} --follow --timeout 0s"));
    text.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn expired_dead_letters_are_evicted_oldest_first_and_others_stay() {
    let mut site = small_site("[queue.poison]\nmax_attempts = 1");
    let rejected = site.ok("send poison bad");
    let lease = site.json("recv poison --lease 1m --json");
    site.ok(&format!("nack {}", lease["lease"].as_str().unwrap()));

    let ids = site.command("send readings --lines --ttl 50ms").stdin(lines(0..400)).ok();
    wait_until("all the messages have expired", || site.count("dead") + site.count("expired_dropped") == 401);
    site.crash();
    assert!(site.count("stored_bytes") <= MIB && site.count("expired_dropped") >= 300);
    let dead = site.json("dead list --json");
    let kept: Vec<_> = dead.as_array().unwrap().iter().map(|letter| letter["id"].as_str().unwrap()).collect();
    let ids: Vec<_> = ids.lines().collect();
    assert_eq!((kept[0], &kept[1..]), (&*rejected, &ids[401 - kept.len()..]));

    // The queue can still use half of the site's space, as it could at an empty site.
    site.command("send orders --lines --timeout 30s").stdin(lines(0..45)).ok();
    let dropped = site.count("expired_dropped");
    let problem = site.findings("expired-dropped")[0]["problem"].to_string();
    assert!(problem.contains(&format!("{dropped} expired messages")), "{problem}");
    site.ok("dead purge --all");
    assert_eq!((site.count("expired_dropped"), site.findings("expired-dropped")), (0, Vec::new()));
}

#[test]
fn site_full_of_failed_messages_keeps_them_and_says_why() {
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
fn read_replies_are_evicted_and_unread_replies_stay() {
    let mut mesh = Mesh::new();
    let mut site = mesh.found("solo");
    site.set("max_bytes = '8MiB'");
    site.start();
    let _server = site.command("serve echo -- cat").spawn();
    let unread = site.ok("call echo first --async");
    let (small, large) = (random_bytes(1, 900_000), random_bytes(2, 2_000_000));
    for body in [[&small; 12].as_slice(), &[&large; 6]].concat() {
        let reply = site.command("call echo --timeout 30s").stdin(body).run();
        assert!(reply.status == Some(0) && reply.stdout == *body, "{}", reply.stderr);
    }
    assert!(site.count("stored_bytes") <= 8 * MIB);
    assert_eq!(site.ok(&format!("poll {unread}")), "first");
}

#[test]
fn dead_letters_of_one_publication_share_its_body() {
    let subscriptions =
        (0..20).map(|queue| format!("[[subscription]]\npattern = 'news'\nqueue = 'q{queue}'\n"));
    let mut site = Mesh::new().found("solo");
    site.configure(&subscriptions.collect::<String>());
    site.start();
    let body = random_bytes(1, 500_000);
    let id = site.command("publish news --ttl 50ms").stdin(&body).ok();
    site.wait_for_count("dead", 20);
    assert!(site.count("stored_bytes") < 550_000);

    // The shared body still counts as stored, whichever of the dead letters are purged first.
    site.ok("dead purge --queue q0");
    site.ok("dead purge --queue q7");
    site.crash();
    assert!((500_000..550_000).contains(&site.count("stored_bytes")));
    assert_eq!(site.json(&format!("dead show {} --json", id.trim()))["size"], 500_000);
    site.ok("dead purge --all");
    assert_eq!(site.count("stored_bytes"), 0);
}

#[test]
fn relay_deletes_cancelled_messages_and_can_be_drained() {
    let [mut hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let small = shop.ok("send orders@hq cancelled");
    let large = shop.command("send orders@hq").stdin(random_bytes(1, 2_000_000)).ok();
    let request = shop.ok("call orders@hq cancelled --async");
    relay.wait_for_count("in_transit", 3);
    for id in [&small, large.trim(), &request] {
        shop.command(&format!("cancel {id}")).run();
    }
    relay.wait_for_count("stored_bytes", 0);
    relay.ok("drain --timeout 30s");
    relay.ok("drain --cancel");

    // The destination does not wait for the cancelled messages, even while their origin is down.
    let mut shop = shop;
    shop.ok("send orders@hq kept");
    relay.wait_for_count("in_transit", 1);
    shop.stop();
    hq.start();
    assert_eq!(hq.ok("recv orders"), "kept");
    shop.start();
    shop.wait_for_empty_outbox();
    shop.command(&format!("poll {request}")).fails(5, "cancelled");
    assert_eq!((hq.ready("orders"), shop.count("dead")), (0, 0));
}

#[test]
fn relay_deletes_messages_delivered_by_stick_and_can_be_drained() {
    let [mut ship, relay, hq] = Mesh::line(["ship", "relay", "hq"]);
    ship.stop_and_wait_until_noticed_by(&hq);
    hq.command("send orders@ship --lines").stdin(random_lines(3)).ok();
    relay.wait_for_count("in_transit", 3);

    // The ship restarts without a listening port, so only sticks can reach it.
    std::fs::write(ship.dir.join("waypost.toml"), "").unwrap();
    ship.start();
    for (from, to) in [(&hq, &ship), (&ship, &hq)] {
        from.command(&format!("export --for {}", to.name)).arg(from.scratch("stick")).ok();
        to.command("import").arg(from.scratch("stick")).ok();
    }
    assert_eq!((ship.ready("orders"), hq.count("outbox")), (3, 0));
    relay.ok("drain --timeout 50s");
    assert_eq!(relay.count("stored_bytes"), 0);

    // No neighbour ever takes the ship's receipt, but exporting it on a stick is enough for the drain.
    ship.recv_all("orders");
    ship.ok("drain --timeout 30s");
}

#[test]
fn requests_to_a_revoked_site_fail_and_messages_can_be_redirected() {
    let [hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    let delivered = hq.ok("call stock@shop delivered --async --ack delivered");
    shop.stop_and_wait_until_noticed_by(&hq);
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
    hq.wait_for_empty_outbox();
    assert_eq!(relay.recv_all("stock"), "plain");
}

/// Starts a publisher with 1 MiB of space, and a site whose queue `slow` has `config` and subscribes to `prices`.
/// Returns once the publisher knows of the subscription.
fn publisher_and_subscriber(config: &str) -> [Site; 2] {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    hq.set("max_bytes = '1MiB'");
    shop.configure(&format!("[[subscription]]\npattern = 'prices'\nqueue = 'slow'\n[queue.slow]\n{config}"));
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_advertised(1, "subscriptions");
    [hq, shop]
}

#[test]
fn subscriber_that_blocks_a_publisher_is_named_with_a_remedy() {
    let [hq, mut shop] = publisher_and_subscriber("");
    shop.stop();
    let refused = hq.command("publish prices --lines --timeout 300ms").stdin(lines(0..200));
    let error = refused.fails(5, "the subscriber slow@shop is blocking publishers").stderr;
    assert!(error.contains("when_full = \"drop-oldest\""), "{error}");
    let finding = &hq.findings("subscriber-backlog")[0];
    assert!(finding["problem"].as_str().unwrap().contains("slow@shop"), "{finding}");
    assert!(finding["remedy"].as_str().unwrap().contains("drop-oldest"), "{finding}");
}

#[test]
fn drop_oldest_subscriber_gets_the_newest_after_an_outage() {
    let [hq, mut shop] = publisher_and_subscriber("when_full = 'drop-oldest'");
    shop.stop();
    let ids = hq.command("publish prices --lines --timeout 30s").stdin(lines(0..300)).ok();
    assert!(hq.count("stored_bytes") < MIB);
    let first = hq.json(&format!("trace {} --json", ids.lines().next().unwrap()));
    assert_eq!(first["state"], "failed", "{first}");

    shop.start();
    hq.wait_for_empty_outbox();
    let numbers = take_numbers(&shop, "slow");
    assert!(numbers.len() >= 30 && numbers == Vec::from_iter(300 - numbers.len() as u64..300), "{numbers:?}");
    for site in [&hq, &shop] {
        assert_eq!((site.count("dead"), site.json("losses list --json")), (0, Value::Array(Vec::new())));
    }
}

#[test]
fn suspended_temporary_subscriber_does_not_block_the_publisher() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    for site in [&mut hq, &mut shop] {
        site.set("max_bytes = '1MiB'");
        site.start();
    }
    let subscribers = [&hq, &shop].map(|site| site.command("subscribe prices").spawn());
    hq.wait_for_advertised(2, "subscriptions");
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
fn expired_messages_in_the_outbox_are_evicted() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    let mut shop = mesh.join("shop", &[&relay]);
    shop.set("max_bytes = '1MiB'");
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["relay", "hq"]);
    hq.stop_and_wait_until_noticed_by(&shop);

    // The relay takes custody of the messages, so the shop cannot know that they were never delivered.
    shop.command("send readings@hq --lines --ttl 200ms --timeout 30s").stdin(lines(0..300)).ok();
    shop.ok("send readings@hq 300 --timeout 30s");
    assert!(shop.count("stored_bytes") <= MIB && shop.count("expired_dropped") > 0);
    hq.start();
    shop.wait_for_empty_outbox();
    assert_eq!(take_numbers(&hq, "readings").last(), Some(&300));
    for site in [&hq, &shop] {
        assert_eq!(site.json("losses list --json"), Value::Array(Vec::new()));
    }
}
