//! Tests retained values (the last value of a topic) and `--supersede`, which drops older values that are still in
//! transit.

use serde_json::json;

use crate::harness::{Mesh, Site, Tap, random_bytes, wait_until};

/// The bodies of the site's retained values that match `wanted`, separated by spaces.
fn values(site: &Site, wanted: &str) -> String {
    site.ok(&format!("retained {wanted}")).replace('\n', " ")
}

#[test]
fn value_is_replaced_by_the_next_and_found_by_pattern_and_filter() {
    let mut site = Mesh::single();
    site.ok(r#"publish prices.milk {"price":30} --retain"#);
    let id = site.ok(r#"publish prices.milk {"price":21} --retain --header cold=yes"#);
    site.ok(r#"publish prices.milk {"price":99}"#);
    site.ok(r#"publish prices.bread {"price":35} --retain"#);
    site.ok("publish prices all --retain");
    site.ok("publish pricesx other --retain");
    site.crash();

    assert_eq!(values(&site, "prices.#"), r#"all {"price":35} {"price":21}"#);
    assert_eq!(values(&site, "*.bread"), r#"{"price":35}"#);
    assert_eq!(values(&site, "# --where body.price<25"), r#"{"price":21}"#);
    let milk = site.json("retained # --where header.cold='yes' --json");
    let fields = json!([milk["id"], milk["from"], milk["topic"], milk["retained"]]);
    assert_eq!(fields, json!([id, "solo", "prices.milk", true]));
    assert_eq!(values(&site, "prices.cheese"), "");
}

#[test]
fn value_expires_at_every_site() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    shop.ok("subscription add offers.* --queue offers");
    hq.wait_for_advertised(1, "subscriptions");
    let subscriber = shop.command("recv offers --count 3").spawn();
    hq.ok("publish offers.kept old --retain --ttl 1500ms");
    hq.ok("publish offers.kept kept --retain");
    hq.ok("publish offers.short short --retain --ttl 1500ms");
    assert_eq!(subscriber.wait().ok(), "old\nkept\nshort\n");
    for site in [&hq, &shop] {
        wait_until("the short-lived value has expired", || values(site, "#") == "kept");
        assert_eq!(site.count("dead"), 0);
    }
}

#[test]
fn new_subscription_gets_each_publishers_value_once() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut depot = mesh.join("depot", &[]);
    [&mut hq, &mut depot].into_iter().for_each(Site::start);
    for arguments in ["stock.c hq-c", "stock.a stale", "stock.a hq-a", "stock.b hq-b", "other x"] {
        hq.ok(&format!("publish {arguments} --retain"));
    }
    depot.ok("publish stock.a depot-a --retain");
    depot.stop();

    let mut shop = mesh.leaf("shop", &hq, &hq);
    shop.configure("[[subscription]]\npattern = \"stock.*\"\nqueue = \"stock\"");
    shop.start();
    assert_eq!(shop.ok("recv stock --count 3"), "hq-a\nhq-b\nhq-c");
    depot.start();
    assert_eq!(shop.ok("recv stock"), "depot-a");
    assert_eq!(values(&shop, "stock.a"), "depot-a hq-a");
    assert_eq!(values(&shop, "stock.a --where origin='hq'"), "hq-a");
    assert_eq!(values(&hq, "stock.a"), "hq-a");

    // The second queue is offered each value twice, from the shop's copy and from the publisher, and must get it once.
    shop.ok("subscription add stock.a --queue second");
    shop.ok("subscription add stock.# --queue stock");
    for site in [&hq, &depot] {
        site.wait_for_advertised(3, "subscriptions");
    }
    hq.crash();
    shop.crash();
    [&hq, &depot].into_iter().for_each(Site::wait_for_empty_outbox);
    assert_eq!([shop.recv_all("stock"), shop.recv_all("second")], ["", "depot-a hq-a"]);
}

#[test]
fn copy_outlasts_its_publisher_and_is_deleted_with_the_last_subscription() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.ok("publish prices.milk 21 --retain");
    shop.ok("subscription add prices.# --queue prices");
    assert_eq!(shop.ok("recv prices"), "21");
    hq.stop();
    shop.crash();

    assert_eq!(values(&shop, "prices.milk"), "21");
    shop.ok("subscription add prices.milk --queue milk");
    assert_eq!(shop.ok("recv milk"), "21");
    shop.ok("subscription remove prices.# --queue prices");
    assert_eq!(values(&shop, "#"), "21");
    shop.ok("subscription remove prices.milk --queue milk");
    assert_eq!(values(&shop, "#"), "");

    let subscriber = shop.command("subscribe prices.* --count 1").spawn();
    hq.start();
    assert_eq!(subscriber.wait().ok(), "21\n");
}

const LIST_BYTES: u64 = 200_000;

/// Publishes seven price lists while the shop is stopped, and checks that only the last is sent to the shop.
fn assert_only_last_list_is_sent(hq: &mut Site, hub: Option<&mut Site>, mut shop: Site, tap: &Tap) {
    shop.start();
    shop.ok("subscription add prices.* --queue prices");
    hq.wait_for_advertised(1, "subscriptions");
    hq.ok("publish prices.list queued --supersede --ack delivered");
    shop.stop_and_wait_until_noticed_by(hq);

    hq.ok("publish prices.list plain");
    hq.ok("publish prices.milk other --retain");
    // With a hub, each list has reached the hub before the next is published.
    let ack = if hub.is_some() { "copied" } else { "stored" };
    let publish = |day| {
        let flags = if day == 0 { "--retain" } else { "--retain --supersede" };
        let command = hq.command(&format!("publish prices.list {flags} --ack {ack}"));
        command.stdin(random_bytes(day, LIST_BYTES as usize)).ok()
    };
    let ids: Vec<_> = (0..7).map(publish).collect();
    // The origin stores the last list twice: as the retained value, and in the outbox.
    assert!(hq.count("stored_bytes") < 3 * LIST_BYTES);
    hq.crash();
    if let Some(hub) = hub {
        hub.crash();
        assert!(hub.count("stored_bytes") < 2 * LIST_BYTES);
    }

    let before = tap.carried();
    shop.start();
    hq.wait_for_empty_outbox();
    assert!(tap.carried() - before < 3 * LIST_BYTES, "{} bytes crossed", tap.carried() - before);
    assert_eq!(shop.ok("recv prices --count 3"), "queued\nplain\nother");
    assert!(shop.command("recv prices").run().stdout == random_bytes(6, LIST_BYTES as usize));
    shop.assert_empty("prices");
    assert_eq!(shop.json("retained prices.list --json")["id"], ids[6].trim());
    assert_eq!(hq.count("dead"), 0);
    let trace = hq.json(&format!("trace {} --json", ids[0].trim()));
    assert_eq!(trace["state"], "cancelled", "{trace}");
}

#[test]
fn newer_value_supersedes_those_waiting_at_the_origin() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::in_front_of(&hq);
    let shop = mesh.join_dialling("shop", vec![tap.address()]);
    hq.start();
    assert_only_last_list_is_sent(&mut hq, None, shop, &tap);
}

#[test]
fn newer_value_supersedes_those_waiting_at_a_relay() {
    let mut mesh = Mesh::new();
    let mut hub = mesh.found("hub");
    let tap = Tap::in_front_of(&hub);
    let (mut hq, shop) = (mesh.join("hq", &[]), mesh.join_dialling("shop", vec![tap.address()]));
    [&mut hub, &mut hq].into_iter().for_each(Site::start);
    assert_only_last_list_is_sent(&mut hq, Some(&mut hub), shop, &tap);
}

/// Starts a publisher, and a subscriber to `prices.*` with `filter`. The subscriber has a copy of the value
/// `{"price":1}`.
fn start_with_retained_copy(filter: &str) -> [Site; 2] {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    shop.ok(&format!("subscription add prices.* --queue prices {filter}"));
    hq.wait_for_advertised(1, "subscriptions");
    hq.ok(r#"publish prices.milk {"price":1} --retain --ack delivered"#);
    assert_eq!(values(&shop, "#"), r#"{"price":1}"#);
    [hq, shop]
}

#[test]
fn clear_deletes_the_value_everywhere_without_sending_a_message() {
    let [mut hq, mut shop] = start_with_retained_copy("--where body.price>0");
    shop.stop();
    // The clear overtakes a value of lower priority, which must not restore the copy when it arrives.
    hq.ok(r#"publish prices.milk {"price":2} --retain --priority very-low"#);
    hq.ok("publish prices.milk --retain --clear --priority very-high");
    hq.crash();
    assert_eq!(values(&hq, "#"), "");
    shop.start();
    hq.wait_for_empty_outbox();
    assert_eq!(
        (values(&shop, "#"), shop.recv_all("prices")),
        (String::new(), r#"{"price":1} {"price":2}"#.into())
    );
    assert_eq!((hq.count("stored_bytes"), shop.count("stored_bytes")), (0, 0));

    hq.ok(r#"publish prices.milk {"price":3} --retain --ack delivered"#);
    shop.command("publish prices.milk --retain --clear").fails(0, "hq has a retained value of its own");
    assert_eq!(values(&shop, "#"), r#"{"price":3}"#);
    hq.command("publish prices.milk --clear").fails(2, "--retain");
    hq.command("publish prices.milk 4 --retain --clear").fails(2, "cannot be used with");
    hq.command("publish prices.milk --retain --clear --ttl 1s").fails(2, "time to live");
}

#[test]
fn copy_is_deleted_when_its_replacement_fails_the_filter() {
    let [hq, shop] = start_with_retained_copy("--where body.price<10");
    hq.ok(r#"publish prices.milk {"price":20} --retain"#);
    wait_until("the copy has gone", || values(&shop, "#").is_empty());

    // If another subscription matches the new value, the site keeps a copy, in whichever order the updates arrive.
    shop.ok("subscription add prices.* --queue dear --where body.price>=10");
    hq.wait_for_advertised(2, "subscriptions");
    for price in [5, 30, 6] {
        let value = format!(r#"{{"price":{price}}}"#);
        hq.ok(&format!("publish prices.milk {value} --retain"));
        hq.wait_for_empty_outbox();
        assert_eq!(values(&shop, "#"), value);
    }
    shop.ok("subscription remove prices.* --queue prices");
    assert_eq!(values(&shop, "#"), "", "a copy was kept that no remaining subscription matches");
}

#[test]
fn copy_is_deleted_when_its_replacement_expires_or_is_superseded() {
    for failing in [&["2 --retain --ttl 50ms"][..], &["2 --retain", "3 --supersede"]] {
        let [hq, mut shop] = start_with_retained_copy("");
        shop.stop_and_wait_until_noticed_by(&hq);
        failing.iter().for_each(|arguments| drop(hq.ok(&format!("publish prices.milk {arguments}"))));
        wait_until("any time to live has ended", || failing.len() > 1 || hq.count("dead") == 1);
        shop.start();
        wait_until("the copy has gone", || values(&shop, "#").is_empty());
        assert!(!shop.recv_all("prices").contains('2'));
    }
}
