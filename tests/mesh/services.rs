//! Tests services (`QUEUE@any`), and how `waypost sites` lists what each site advertises.

use serde_json::json;

use crate::harness::{Mesh, Site, wait_until};

const SERVICE: &str = "[queue.print]\nservice = true";

/// Starts a hub with the leaf `shop`, the neighbour `near`, and `far` behind a relay. Both `near` and `far` offer the
/// service `print`.
fn two_providers() -> [Site; 5] {
    let mut mesh = Mesh::new();
    let hub = mesh.found("hub");
    let (shop, relay, near) =
        (mesh.leaf("shop", &hub, &hub), mesh.join("relay", &[]), mesh.join("near", &[]));
    let far = mesh.join("far", &[&relay]);
    near.configure(SERVICE);
    far.configure(SERVICE);
    let mut sites = [hub, shop, relay, near, far];
    sites.iter_mut().for_each(Site::start);
    for site in &sites[..2] {
        site.wait_for_advertised(2, "services");
        wait_until("both providers are reachable", || {
            ["near", "far"].iter().all(|name| site.live_path(name).is_some())
        });
    }
    sites
}

#[test]
fn nearest_live_provider_serves_hubs_and_leaves() {
    let [hub, shop, _relay, mut near, far] = two_providers();
    for (site, body) in [(&hub, "a"), (&shop, "b"), (&far, "own")] {
        site.ok(&format!("send print@any {body} --ack delivered"));
    }
    assert_eq!([near.recv_all("print"), far.recv_all("print")], ["a b", "own"]);

    // Only the agent knows that the provider is local and so no copy will be made. By then the message is stored.
    far.command("send print@any kept --ack copied").fails(4, "do not send it again");
    assert_eq!(far.recv_all("print"), "kept");

    near.stop_and_wait_until_noticed_by(&hub);
    let _server = far.command("serve print -- tr a-z A-Z").spawn();
    assert_eq!(hub.ok("call print@any c"), "C");
    wait_until("the leaf has no path to near", || shop.live_path("near").is_none());
    assert_eq!(shop.ok("call print@any d"), "D");

    near.start();
    hub.wait_for_path(&["near"]);
    let id = hub.ok("send print@any e");
    hub.wait_for_trace(&id, "delivered", "near");
    assert_eq!(near.recv_all("print"), "e");
}

#[test]
fn forwarded_message_stays_bound_to_its_provider() {
    let [mut hub, mut shop, mut relay, mut near, far] = two_providers();
    relay.stop_and_wait_until_noticed_by(&hub);
    near.stop_and_wait_until_noticed_by(&hub);
    wait_until("the leaf has no path to a provider", || {
        ["near", "far"].iter().all(|name| shop.live_path(name).is_none())
    });
    // No provider is reachable, but the link to the hub is up, so the message leaves the shop.
    let id = shop.ok("send print@any bound --ack copied");
    let bound = hub.json("status --json")["destinations"][0]["site"].clone();
    shop.crash();
    hub.crash();

    let (other, chosen) = if bound == "near" { (&mut relay, &mut near) } else { (&mut near, &mut relay) };
    other.start();
    let live = if bound == "near" { "far" } else { "near" };
    wait_until("the other provider is reachable", || shop.live_path(live).is_some());
    shop.ok("send print@any later --ack delivered");
    shop.wait_for_trace(&id, "in-transit", "hub");
    chosen.start();
    shop.wait_for_empty_outbox();
    let expected = if bound == "near" { ["bound", "later"] } else { ["later", "bound"] };
    assert_eq!([near.recv_all("print"), far.recv_all("print")], expected);
}

#[test]
fn unsent_messages_are_rebound_when_their_provider_goes_down() {
    let mut mesh = Mesh::new();
    let mut shop = mesh.found("shop");
    let (mut near, mut relay) = (mesh.join("near", &[]), mesh.join("relay", &[]));
    let mut far = mesh.join("far", &[&relay]);
    near.set("max_bytes = \"1MiB\"");
    near.configure(SERVICE);
    far.configure(SERVICE);
    [&mut shop, &mut near, &mut relay, &mut far].into_iter().for_each(Site::start);
    shop.wait_for_advertised(2, "services");
    shop.wait_for_path(&["near"]);
    shop.wait_for_path(&["relay", "far"]);

    // The near site has space for only a few of the messages, and nothing consumes its queue.
    const COUNT: usize = 500;
    let lines: String = (0..COUNT).map(|number| format!("{number:<20000}\n")).collect();
    shop.command("send print@any --lines").stdin(lines).ok();
    wait_until("some messages have arrived", || near.ready("print") > 0);
    assert_eq!(far.ready("print"), 0);
    near.stop_and_wait_until_noticed_by(&shop);
    wait_until("messages reach the far provider", || far.ready("print") > 0);
    near.start();
    let receivers = [&near, &far].map(|site| site.command("recv print --follow").spawn());
    shop.wait_for_empty_outbox();
    for site in [&near, &far] {
        wait_until("the queue is empty", || site.ready("print") + site.leased("print") == 0);
    }

    let served = receivers.map(|receiver| receiver.stdout());
    let number = |line: &str| line[..10].trim().parse::<usize>().unwrap();
    let mut numbers: Vec<_> = served.iter().flat_map(|text| text.lines().map(number)).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..COUNT), "a message was lost or served twice");
}

#[test]
fn message_waits_for_a_provider_across_a_restart() {
    let [mut shop, mut hq] = Mesh::line(["shop", "hq"]);
    shop.command("send print@any x --strict").fails(5, "no site is known to offer");
    let sent = shop.command("send print@any first").run();
    assert!(sent.stderr.contains("kept until one sets"), "{sent:?}");
    let id = sent.ok().trim().to_owned();
    let cancelled = shop.ok("send print@any never");
    let request = shop.ok("call print@any second --async");
    shop.crash();
    assert!(shop.wait_for_trace(&id, "waiting", "shop").contains("no site that offers"));
    assert_eq!(shop.ok(&format!("cancel {cancelled}")), "cancelled");
    shop.ok("send print@any third");

    hq.configure(SERVICE);
    hq.restart();
    shop.wait_for_empty_outbox();
    assert_eq!(hq.ok("recv print --peek --count 3"), "first\nsecond\nthird");
    shop.wait_for_trace(&id, "delivered", "hq");
    hq.ok("serve print --timeout 0s -- tr a-z A-Z");
    assert_eq!(shop.ok(&format!("poll {request} --timeout 1m")), "SECOND");
    assert_eq!(shop.count("dead"), 0);
}

#[test]
fn sites_lists_services_and_subscriptions_across_a_crash() {
    let [mut shop, mut hq] = Mesh::line(["shop", "hq"]);
    hq.configure(SERVICE);
    hq.restart();
    hq.ok("subscription add sales.# --queue ledger --where body.sum>0");
    shop.wait_for_advertised(1, "subscriptions");
    shop.wait_for_advertised(1, "services");
    hq.stop();
    shop.crash();

    let subscription = json!({ "pattern": "sales.#", "queue": "ledger", "where": "body.sum>0" });
    let expected = json!([
        { "site": "hq", "up": false, "services": ["print"], "subscriptions": [subscription] },
        { "site": "shop", "up": true, "services": [], "subscriptions": [] },
    ]);
    assert_eq!(shop.json("sites --json"), expected);
    let words = shop.ok("sites").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains("hq down print") && words.ends_with("sales.# ledger@hq body.sum>0"), "{words}");
}

#[test]
fn provider_that_would_refuse_the_sender_is_skipped() {
    let mut mesh = Mesh::new();
    let mut near = mesh.found("near");
    let (mut shop, mut far) = (mesh.join("shop", &[]), mesh.join("far", &[]));
    near.configure("[queue.credit]\nservice = true\nallow_from = ['branch-*']");
    far.configure("[queue.credit]\nservice = true\nallow_from = ['sh?p']");
    [&mut near, &mut shop, &mut far].into_iter().for_each(Site::start);
    shop.wait_for_advertised(2, "services");
    shop.ok("send credit@any first --ack delivered");
    assert_eq!(far.ok("recv credit"), "first");

    // The message waits for the provider that allows the shop, although the other provider is up.
    far.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send credit@any second");
    far.start();
    assert_eq!((far.ok("recv credit"), shop.count("dead")), ("second".into(), 0));
}
