//! `QUEUE@any`, and the list of what the mesh's sites offer.

use serde_json::json;

use crate::harness::{Mesh, Site, wait_until};

const SERVICE: &str = "[queue.print]\nservice = true";

/// shop - hub - near, and hub - relay - far. The shop is a leaf, and the last two of the result offer `print`.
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
        site.wait_to_know(2, "services");
        wait_until("both are live", || ["near", "far"].iter().all(|name| site.live_path(name).is_some()));
    }
    sites
}

#[test]
fn the_nearest_live_site_serves_also_for_a_leaf() {
    let [hub, shop, _relay, mut near, far] = two_providers();
    for (site, body) in [(&hub, "a"), (&shop, "b"), (&far, "own")] {
        site.ok(&format!("send print@any {body} --ack delivered"));
    }
    assert_eq!([near.drain("print"), far.drain("print")], ["a b", "own"]);

    // Only the agent can tell that there will be no second copy, and by then it has stored the message.
    far.command("send print@any kept --ack copied").fails(4, "do not send it again");
    assert_eq!(far.drain("print"), "kept");

    near.stop_in_sight_of(&hub);
    let _server = far.command("serve print -- tr a-z A-Z").spawn();
    assert_eq!(hub.ok("call print@any c"), "C");
    wait_until("the leaf misses it", || shop.live_path("near").is_none());
    assert_eq!(shop.ok("call print@any d"), "D");

    near.start();
    hub.wait_for_path(&["near"]);
    let id = hub.ok("send print@any e");
    hub.wait_for_trace(&id, "delivered", "near");
    assert_eq!(near.drain("print"), "e");
}

#[test]
fn a_message_that_has_left_waits_for_its_site_and_is_served_once() {
    let [mut hub, mut shop, mut relay, mut near, far] = two_providers();
    relay.stop_in_sight_of(&hub);
    near.stop_in_sight_of(&hub);
    wait_until("the leaf misses both", || ["near", "far"].iter().all(|name| shop.live_path(name).is_none()));
    // No provider is live, but the first link of the way to one is up.
    let id = shop.ok("send print@any bound --ack copied");
    let bound = hub.json("status --json")["destinations"][0]["site"].clone();
    shop.crash();
    hub.crash();

    let (other, chosen) = if bound == "near" { (&mut relay, &mut near) } else { (&mut near, &mut relay) };
    other.start();
    let live = if bound == "near" { "far" } else { "near" };
    wait_until("the other is live", || shop.live_path(live).is_some());
    shop.ok("send print@any later --ack delivered");
    shop.wait_for_trace(&id, "in-transit", "hub");
    chosen.start();
    shop.settle();
    let expected = if bound == "near" { ["bound", "later"] } else { ["later", "bound"] };
    assert_eq!([near.drain("print"), far.drain("print")], expected);
}

#[test]
fn what_has_not_left_is_rebound_when_its_site_goes_down() {
    let mut mesh = Mesh::new();
    let mut shop = mesh.found("shop");
    let (mut near, mut relay) = (mesh.join("near", &[]), mesh.join("relay", &[]));
    let mut far = mesh.join("far", &[&relay]);
    near.set("max_bytes = \"1MiB\"");
    near.configure(SERVICE);
    far.configure(SERVICE);
    [&mut shop, &mut near, &mut relay, &mut far].into_iter().for_each(Site::start);
    shop.wait_to_know(2, "services");
    shop.wait_for_path(&["near"]);
    shop.wait_for_path(&["relay", "far"]);

    // The near site has room for little of it, and nothing takes from its queue.
    const COUNT: usize = 500;
    let lines: String = (0..COUNT).map(|number| format!("{number:<20000}\n")).collect();
    shop.command("send print@any --lines").stdin(lines).ok();
    wait_until("some have arrived", || near.ready("print") > 0);
    assert_eq!(far.ready("print"), 0);
    near.stop_in_sight_of(&shop);
    wait_until("the rest goes far", || far.ready("print") > 0);
    near.start();
    let receivers = [&near, &far].map(|site| site.command("recv print --follow").spawn());
    shop.settle();
    for site in [&near, &far] {
        wait_until("all is taken", || site.ready("print") + site.leased("print") == 0);
    }

    let served = receivers.map(|receiver| receiver.stdout());
    let number = |line: &str| line[..10].trim().parse::<usize>().unwrap();
    let mut numbers: Vec<_> = served.iter().flat_map(|text| text.lines().map(number)).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..COUNT), "each is served once");
}

#[test]
fn with_no_provider_it_waits_unbound_across_a_restart() {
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
    shop.settle();
    assert_eq!(hq.ok("recv print --peek --count 3"), "first\nsecond\nthird");
    shop.wait_for_trace(&id, "delivered", "hq");
    hq.ok("serve print --timeout 0s -- tr a-z A-Z");
    assert_eq!(shop.ok(&format!("poll {request} --timeout 1m")), "SECOND");
    assert_eq!(shop.count("dead"), 0);
}

#[test]
fn sites_lists_what_each_offers_and_remembers_it() {
    let [mut shop, mut hq] = Mesh::line(["shop", "hq"]);
    hq.configure(SERVICE);
    hq.restart();
    hq.ok("subscription add sales.# --queue ledger --where body.sum>0");
    shop.wait_to_know(1, "subscriptions");
    shop.wait_to_know(1, "services");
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
fn a_provider_that_would_refuse_the_sender_is_passed_over() {
    let mut mesh = Mesh::new();
    let mut near = mesh.found("near");
    let (mut shop, mut far) = (mesh.join("shop", &[]), mesh.join("far", &[]));
    near.configure("[queue.credit]\nservice = true\nallow_from = ['branch-*']");
    far.configure("[queue.credit]\nservice = true\nallow_from = ['sh?p']");
    [&mut near, &mut shop, &mut far].into_iter().for_each(Site::start);
    shop.wait_to_know(2, "services");
    shop.ok("send credit@any first --ack delivered");
    assert_eq!(far.ok("recv credit"), "first");

    // It waits for the provider that takes it, though the other is up.
    far.stop_in_sight_of(&shop);
    shop.ok("send credit@any second");
    far.start();
    assert_eq!((far.ok("recv credit"), shop.count("dead")), ("second".into(), 0));
}
