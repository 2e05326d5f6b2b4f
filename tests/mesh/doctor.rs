//! Tests `waypost doctor` and `sites --health`. Each test causes a real fault, and checks that it is reported.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cut, Invocation, Mesh, Shape, Site, random_bytes, tapped, wait_until, waypost};

/// Runs `doctor`, checks that its exit status agrees with its findings, and returns the findings.
#[track_caller]
fn findings(site: &Site) -> Vec<Value> {
    let ended = site.command("doctor --json").run();
    let report: Value = serde_json::from_slice(&ended.stdout).unwrap_or_else(|_| panic!("{}", ended.stderr));
    let findings = report["findings"].as_array().unwrap().clone();
    assert_eq!(ended.status, Some(i32::from(!findings.is_empty())), "{report}");
    findings
}

/// Waits for a finding of this `kind` whose problem text contains `fragment`. Returns its severity and remedy.
#[track_caller]
fn wait_for_finding(site: &Site, kind: &str, fragment: &str) -> [String; 2] {
    let mut found = None;
    wait_until(&format!("doctor finds {kind} with {fragment:?} at {}", site.name), || {
        found = findings(site)
            .into_iter()
            .find(|it| it["kind"] == kind && it["problem"].as_str().unwrap().contains(fragment));
        found.is_some()
    });
    ["severity", "remedy"].map(|field| found.as_ref().unwrap()[field].as_str().unwrap().to_owned())
}

#[track_caller]
fn wait_until_healthy(site: &Site) {
    wait_until(&format!("doctor finds nothing at {}", site.name), || findings(site).is_empty());
}

/// Starts hq with `settings`, and a shop that dials it. Both report trouble after only one second.
fn start_pair(settings: &str) -> (Site, Site) {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[&hq]);
    hq.set(settings);
    for site in [&mut hq, &mut shop] {
        site.set("trouble_after = '1s'");
        site.start();
    }
    shop.wait_for_path(&["hq"]);
    (hq, shop)
}

#[test]
fn new_sites_have_no_findings() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    hq.start();
    assert_eq!(hq.ok("doctor"), "Nothing is wrong at hq.");
    let mut shop = mesh.join("shop", &[&hq]);
    shop.start();
    shop.ok("send orders@hq fresh");
    assert_eq!([findings(&shop), findings(&hq)], [[], []].map(Vec::<Value>::from));
}

#[test]
fn reports_missing_site_and_stopped_or_hung_agent() {
    let mut mesh = Mesh::new();
    mesh.blank("nowhere").command("doctor").fails(1, "there is no site in");
    let mut hq = mesh.found("hq");
    let ended = hq.command("doctor").fails(1, "found 1 problem");
    assert!(ended.text().starts_with("critical [no-agent]: no agent answers"), "{}", ended.text());
    assert!(ended.text().contains("to do: start it with `waypost agent --dir "), "{}", ended.text());

    hq.start();
    hq.agent().signal(Signal::STOP);
    assert!(hq.command("doctor --timeout 500ms").fails(1, "found 1 problem").text().contains("[no-agent]"));
    hq.agent().signal(Signal::CONT);
    wait_until_healthy(&hq);
}

#[test]
fn reports_bad_config_before_a_restart() {
    let mut hq = Mesh::single();
    let good = fs::read(hq.dir.join("waypost.toml")).unwrap();
    hq.set("max_bites = 5");
    wait_for_finding(&hq, "bad-config", "max_bytes");
    // Other sites learn that the config is faulty, but nothing of its contents.
    let fleet = hq.json("sites --health --json");
    assert_eq!(fleet["sites"][0]["why"], "waypost.toml is faulty, so the agent uses the last good config");
    hq.stop();
    assert_eq!(findings(&hq).iter().map(|it| &it["kind"]).collect::<Vec<_>>(), ["bad-config", "no-agent"]);

    fs::write(hq.dir.join("waypost.toml"), good).unwrap();
    fs::write(hq.dir.join("site.key"), "scribbled over").unwrap();
    wait_for_finding(&hq, "bad-folder", "site.key");
}

#[test]
fn suggested_commands_fix_loose_permissions() {
    let hq = Mesh::single();
    for (name, mode) in [
        ("site.key", 0o644),
        ("mesh.key", 0o640),
        ("store.redb", 0o604),
        ("store.data", 0o640),
        ("waypost.toml", 0o666),
        ("", 0o777),
    ] {
        fs::set_permissions(hq.dir.join(name), Permissions::from_mode(mode)).unwrap();
        let [_, remedy] = wait_for_finding(&hq, "loose-permissions", &format!("{name} has mode {mode:o}"));
        Invocation::of("sh").arg("-c").arg(remedy).ok();
        assert_eq!(findings(&hq), [""; 0]);
    }
}

#[test]
fn reports_unreachable_peer_and_stalled_messages() {
    let (mut hq, mut shop) = start_pair("");
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send orders@hq waiting");
    let [severity, _] =
        wait_for_finding(&shop, "peer-unreachable", &format!("hq at {} has been unreachable", hq.address()));
    assert_eq!(severity, "critical");
    wait_for_finding(&shop, "stalled", "the link from shop to hq is down");
    hq.start();
    wait_until_healthy(&shop);

    shop.stop();
    wait_for_finding(&hq, "no-links", "the last was shop");
}

#[test]
fn reports_never_reached_peer_immediately() {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[&hq]);
    shop.start();
    assert_eq!(findings(&shop)[0]["kind"], "peer-unreachable");
}

#[test]
fn reports_why_a_peer_refuses() {
    let (hq, shop) = start_pair("");
    hq.ok("link pause shop");
    wait_for_finding(&shop, "peer-refuses", "the link is paused at");
    let [_, remedy] = wait_for_finding(&hq, "link-paused", "the link to shop is paused");
    hq.ok(remedy.split('`').nth(1).unwrap().trim_start_matches("waypost"));
    wait_until_healthy(&shop);

    let mut other = Mesh::new();
    let _founder = other.found("elsewhere");
    let mut stranger = other.join("stranger", &[&hq]);
    stranger.start();
    wait_for_finding(&stranger, "peer-refuses", "mesh");
}

#[test]
fn reports_blocked_udp_unless_tcp_is_configured() {
    let no_udp = Shape { cut: Cut::Udp, ..Shape::CLEAR };
    let (_hq, ship, _tap) = tapped(no_udp, "");
    wait_for_finding(&ship, "udp-blocked", "UDP does not reach hq");
    let (_hq, ship, _tap) = tapped(no_udp, "transport = 'tcp'");
    wait_until_healthy(&ship);
}

#[test]
fn reports_exhausted_link_budget() {
    let (_hq, ship, _tap) = tapped(Shape::CLEAR, "budget = '40KiB/1d'");
    ship.command("send charts@hq").stdin(random_bytes(1, 200_000)).ok();
    wait_until("either end has closed the link", || {
        findings(&ship).iter().any(|it| it["problem"].as_str().unwrap().contains("budget is used up"))
    });
}

#[test]
fn reports_unknown_site_unread_queue_and_dead_letter() {
    let (hq, shop) = start_pair("");
    shop.ok("send orders@hx astray");
    let [_, remedy] = wait_for_finding(&shop, "stalled", "no such site is on the map");
    assert!(remedy.contains("waypost outbox redirect hx"), "{remedy}");
    shop.ok("outbox redirect hx hq");
    wait_until_healthy(&shop);

    wait_for_finding(&hq, "queue-unread", "nobody reads the queue orders: 1 message waiting");
    let idler = hq.command("recv orders --where priority='high'").spawn();
    wait_for_finding(&hq, "queue-unread", "has 1 consumer, but nothing is taken");
    drop(idler);
    hq.ok("recv orders");
    wait_until_healthy(&hq);

    hq.ok("send orders stale --ttl 1ms");
    wait_for_finding(&hq, "dead-letters", "1 dead letter");
    hq.ok("dead purge --all");
    wait_until_healthy(&hq);
}

#[test]
fn reports_full_queue_and_the_lane_stalled_behind_it() {
    let (mut hq, shop) = start_pair("");
    hq.configure("[queue.orders]\nmax_messages = 1");
    hq.restart();
    shop.ok("send orders@hq first");
    hq.ok("recv orders --lease 1h");
    wait_for_finding(&hq, "queue-full", "the queue orders is full");
    shop.ok("send orders@hq second");
    wait_for_finding(&shop, "stalled", "1 message for hq made no progress");
}

#[test]
fn reports_full_site() {
    let (hq, shop) = start_pair("max_bytes = '1MiB'");
    for _ in 0..4 {
        shop.command("send orders@hq").stdin(random_bytes(1, 400_000)).ok();
    }
    assert_eq!(wait_for_finding(&hq, "site-full", "messages for orders@hq take")[0], "critical");
    wait_for_finding(&shop, "stalled", "hq has no space for more");
    hq.command("recv orders --count 4").ok();
    wait_until_healthy(&hq);
    wait_until_healthy(&shop);
}

#[test]
fn findings_beyond_ten_of_a_kind_are_counted_for_a_remote_client() {
    let (hq, _shop) = start_pair("");
    (0..12).for_each(|nth| drop(hq.ok(&format!("send queue-{nth} unread"))));
    wait_until("all twelve problems are found", || {
        hq.command("doctor").run().stderr.contains("found 12 problems")
    });

    let credentials = hq.scratch("credentials");
    hq.command("invite till --client --out").arg(&credentials).ok();
    let ended = waypost("doctor --agent").arg(&credentials).fails(1, "found 12 problems");
    assert_eq!(ended.text().matches("[queue-unread]").count(), 10);
    assert!(ended.text().ends_with("2 more findings of these kinds are not shown.\n"));
}

#[test]
fn fleet_health_lists_worst_first_with_last_report_of_unreachable_sites() {
    let [hq, relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    for site in [&relay, &shop] {
        site.ok("send orders stale --ttl 1ms");
        site.wait_for_count("dead", 1);
    }
    let rows = |fleet: &Value| {
        let row = |it: &Value| {
            format!("{} {} {}", it["site"], it["condition"], it["health"]["dead"]).replace('"', "")
        };
        Vec::from_iter(fleet["sites"].as_array().unwrap().iter().map(row))
    };
    assert_eq!(rows(&hq.json("sites --health --json")), ["relay warning 1", "shop warning 1", "hq ok 0"]);

    shop.stop_and_wait_until_noticed_by(&hq);
    assert_eq!(rows(&hq.json("sites --health --json")), ["shop unreachable 1", "relay warning 1", "hq ok 0"]);
    let table = hq.ok("sites --health");
    assert!(
        table.lines().nth(1).unwrap().contains("the link from relay to shop has been down for"),
        "{table}"
    );
}

#[test]
fn reports_damaged_store_until_its_report_is_deleted() {
    let mut site = Mesh::single();
    site.stop();
    fs::write(site.dir.join("store.redb"), [0; 5000]).unwrap();
    site.start();
    let [_, remedy] = wait_for_finding(&site, "store-damaged", "rebuilt");
    assert!(remedy.contains("store.damaged.1.txt"), "{remedy}");
    fs::remove_file(site.dir.join("store.damaged.1.txt")).unwrap();
    wait_until_healthy(&site);
}
