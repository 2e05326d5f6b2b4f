//! Tests the effect of config on messages: rules, contracts, aging, and queue policies.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::{Mesh, Site, wait_until};

/// Starts a single site with these top-level settings and tables in its config.
fn solo(settings: &str, tables: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.set(settings);
    site.configure(tables);
    site.start();
    site
}

/// Starts hq and a shop that is linked to it. `hq_config` holds hq's top-level settings, and then its tables.
fn hq_and_shop(hq_config: [&str; 2], shop_tables: &str) -> [Site; 2] {
    let mut mesh = Mesh::new();
    let (mut hq, mut shop) = (mesh.found("hq"), mesh.join("shop", &[]));
    hq.set(hq_config[0]);
    hq.configure(hq_config[1]);
    shop.configure(shop_tables);
    hq.start();
    shop.start();
    shop.wait_for_path(&["hq"]);
    [hq, shop]
}

/// Waits for the site's only dead letter.
fn dead_letter(site: &Site) -> Value {
    site.wait_for_count("dead", 1);
    site.json("dead list --json")[0].take()
}

#[test]
fn rules_set_only_options_that_are_still_unset() {
    let site = solo(
        "",
        "[[rule]]\nmatch = 'pay-??'\npriority = 'high'
         [[rule]]\nmatch = 'pay*@solo'\npriority = 'low'
         [[rule]]\nmatch = 'ticks'\nttl = '1ms'",
    );
    for (queue, flag, priority) in [
        ("pay-eu", "", "high"),
        ("pay-eu", "--priority normal", "normal"),
        ("payroll", "", "low"),
        ("other", "", "normal"),
    ] {
        site.ok(&format!("send {queue} x {flag}"));
        assert_eq!(site.json(&format!("recv {queue} --json"))["priority"], priority, "{queue} {flag}");
    }

    site.ok("send ticks kept --ttl 1h");
    let short_lived = site.ok("send ticks fleeting");
    let dead = dead_letter(&site);
    assert_eq!([&dead["id"], &dead["failure"]], [&short_lived, "expired"]);
    assert_eq!(site.ok("recv ticks"), "kept");
}

#[test]
fn rule_rewrites_the_address() {
    let rules = "[[rule]]\nmatch = '*@depot'\nto = '*@hq'
                 [[rule]]\nmatch = 'old@hq'\nto = 'new@*'
                 [[rule]]\nmatch = 'debug'\nto = 'bin'";
    let [hq, shop] = hq_and_shop(["", ""], rules);
    for (address, site, queue) in
        [("orders@depot", &hq, "orders"), ("old@hq", &hq, "new"), ("debug@hq", &shop, "bin")]
    {
        shop.ok(&format!("send {address} {address}"));
        assert_eq!(site.ok(&format!("recv {queue}")), address);
    }
}

#[test]
fn rule_with_via_is_followed_although_a_shorter_path_is_up() {
    let mut mesh = Mesh::new();
    let (mut hq, mut relay) = (mesh.found("hq"), mesh.join("relay", &[]));
    let mut shop = mesh.join("shop", &[&hq, &relay]);
    shop.configure("[[rule]]\nmatch = 'audited@hq'\nvia = ['relay']");
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["relay"]);
    shop.wait_for_path(&["hq"]);
    relay.stop();

    shop.ok("send audited@hq roundabout");
    shop.ok("send plain@hq direct --ack delivered");
    hq.assert_empty("audited");
    relay.start();
    assert_eq!(hq.ok("recv audited"), "roundabout");
}

#[test]
fn contracts_refuse_or_fall_back_when_the_destination_is_down() {
    let contracts = "[contract.firm]\nexpected = '400ms'\nmaximum = '400ms'\nlevel = 'guaranteed'
                     [contract.gold]\nexpected = '400ms'\nmaximum = '400ms'\nfallback = 'tin'
                     [contract.tin]\nexpected = '1d'\nmaximum = '30d'\npriority = 'low'
                     [[rule]]\nmatch = 'quotes'\nqos = 'gold'";
    let [mut hq, shop] = hq_and_shop(["", ""], contracts);
    hq.stop();
    wait_until("the link is down", || shop.live_path("hq").is_none());

    shop.command("send quotes@hq x --qos firm").fails(5, "the predicted delay is");
    assert_eq!(shop.count("outbox"), 0);
    let sent = shop.command("send quotes@hq y").run();
    sent.ok();
    assert!(sent.stderr.contains("is sent under contract \"tin\" instead"), "{}", sent.stderr);

    hq.start();
    let message = hq.json("recv quotes --json");
    assert_eq!([&message["body"], &message["priority"]], ["y", "low"]);
    let count = |name: &str, field: &str| {
        let status = shop.json("status --json");
        let contract = status["contracts"].as_array().unwrap().iter().find(|it| it["name"] == name);
        contract.unwrap()[field].as_u64().unwrap()
    };
    wait_until("the delivery is counted", || count("tin", "on_time") == 1);
    assert_eq!([count("firm", "refused"), count("gold", "degraded"), count("gold", "on_time")], [1, 1, 0]);
}

#[test]
fn aged_message_overtakes_new_urgent_ones() {
    for (share, first) in [(1, "old"), (0, "urgent")] {
        let site = solo(&format!("aging = '20ms'\naging_share = {share}"), "");
        site.ok("send q old --priority very-low");
        let sent = Instant::now();
        wait_until("the message has aged several steps", || sent.elapsed() > Duration::from_millis(200));
        site.ok("send q urgent --priority very-high");
        assert_eq!(site.ok("recv q"), first, "with a share of {share}");
    }
}

#[test]
fn full_queue_refuses_or_drops_its_oldest() {
    let site = solo(
        "",
        "[queue.orders]\nmax_messages = 2\nwhen_full = 'refuse'
         [queue.ticks]\nmax_messages = 2\nwhen_full = 'drop-oldest'",
    );
    site.send_numbered("orders", 0..2);
    site.command("send orders x --timeout 10ms").fails(5, "is full");
    site.recv_numbered("orders", 0..2);

    site.send_numbered("ticks", 0..5);
    site.recv_numbered("ticks", 3..5);
    site.assert_empty("ticks");
}

#[test]
fn request_fails_after_max_attempts_while_others_are_served() {
    let [hq, shop] = hq_and_shop(["", "[queue.jobs]\nmax_attempts = 3"], "");
    let poison = shop.ok("call jobs@hq bad --async");
    let server = hq.command("serve jobs -- grep good").spawn();
    assert_eq!(shop.ok("call jobs@hq good"), "good");

    shop.command(&format!("poll {poison} --timeout 60s")).fails(5, "not done in 3 attempts");
    let dead = dead_letter(&hq);
    assert_eq!([&dead["id"], &dead["failure"]], [&poison, "exhausted"]);
    assert_eq!(server.stderr().matches("failed: ").count(), 3);
}

#[test]
fn without_auto_create_only_configured_queues_exist() {
    let [hq, shop] = hq_and_shop(["auto_create = false", "[queue.orders]"], "");
    hq.command("send odrers x").fails(5, "has no queue \"odrers\"");
    hq.command("recv odrers").fails(5, "has no queue \"odrers\"");

    let stray = shop.ok("send odrers@hq x");
    shop.ok("send orders@hq y");
    let dead = dead_letter(&shop);
    assert_eq!([&dead["id"], &dead["failure"]], [&stray, "no-such-queue"]);
    assert_eq!(hq.ok("recv orders"), "y");
    assert_eq!(hq.json("status --json")["queues"].as_array().unwrap().len(), 1);
}
