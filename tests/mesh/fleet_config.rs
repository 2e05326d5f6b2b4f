//! Covers the fleet config: who gets which part, what a site refuses, and how it takes back a change that cuts it off.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};

use crate::harness::{Invocation, Mesh, Port, Site, wait_until};

fn fleet(site: &Site, action: &str, text: &str) -> Invocation {
    fs::write(site.scratch("fleet.toml"), text).unwrap();
    site.command(&format!("fleet {action}")).arg(site.scratch("fleet.toml"))
}

/// Waits until a site's part is in `state`, and returns the reason.
#[track_caller]
fn wait_for_state(admin: &Site, site: &str, state: &str) -> String {
    let mut status = Value::Null;
    wait_until(&format!("the part of {site} is {state}"), || {
        status = admin.json(&format!("fleet status {site} --json"));
        status[0]["state"] == state
    });
    status[0]["why"].as_str().unwrap_or_default().into()
}

fn attempts(count: u32) -> String {
    format!("[sites.'shop*'.queue.orders]\nmax_attempts = {count}\n")
}

fn attempts_at(site: &Site) -> Value {
    site.json("check --json")["queue"]["orders"]["max_attempts"].clone()
}

fn dialling(address: SocketAddr, confirm_within: &str) -> String {
    format!("confirm_within = '{confirm_within}'\n[[sites.shop.peer]]\naddress = '{address}'\n")
}

#[test]
fn each_site_gets_only_its_part_and_combines_it_with_its_own_config() {
    let [hq, depot, shop] = Mesh::line(["hq", "depot", "shop-1"]);
    shop.configure("[queue.orders]\nmax_attempts = 9\nmax_messages = 70");
    shop.ok("reload");
    let file = attempts(5)
        + "[[sites.'shop-*'.subscription]]\npattern = 'prices.#'\nqueue = 'prices'\n\
           [sites.depot.queue.only-for-the-depot]\nmax_attempts = 2\n[sites.'dpeot-*'.queue.x]\n";

    let plan = fleet(&hq, "plan", &file).fails(0, "[sites.\"dpeot-*\"] matches no site").text();
    assert!(plan.contains("shop-1:\n  + queue.orders.max_attempts = 5"), "{plan}");
    assert_eq!((hq.json("fleet status --json"), attempts_at(&shop)), (json!([]), json!(9)));
    fleet(&hq, "apply", &file).ok();
    ["shop-1", "depot"].iter().for_each(|site| drop(wait_for_state(&hq, site, "applied")));

    assert_eq!(
        (attempts_at(&shop), &shop.json("check --json")["queue"]["orders"]["max_messages"]),
        (json!(5), &json!(70))
    );
    assert!(
        depot.ok("check").contains("only-for-the-depot") && !shop.ok("check").contains("only-for-the-depot")
    );
    hq.wait_for_advertised(1, "subscriptions");
    hq.ok("publish prices.milk 21");
    assert_eq!(shop.ok("recv prices"), "21");
    shop.wait_for_audit("action", "site hq", "applied");
    assert_eq!(fleet(&hq, "plan", &file).ok(), "Nothing changes at any site.\n");

    let plan = fleet(&hq, "apply", "[sites.depot.queue.only-for-the-depot]\nmax_attempts = 2").ok();
    assert!(plan.starts_with("shop-1:\n  - queue.orders.max_attempts = 5"), "{plan}");
    let only_depot = json!([{ "site": "depot", "state": "applied", "why": null }]);
    wait_until("the shop has no part", || hq.json("fleet status --json") == only_depot);
    assert_eq!(attempts_at(&shop), 9);
    wait_until("no reply is left", || hq.json("replies list --json") == json!([]));
    assert_eq!(hq.count("dead"), 0);
}

#[test]
fn site_that_is_away_new_wiped_or_replaced_gets_the_newest() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.stop_and_wait_until_noticed_by(&hq);
    for count in [3, 4] {
        fleet(&hq, "apply", &attempts(count)).ok();
        hq.wait_for_audit("action", "fleet config", "--on shop fleet config");
    }
    let mut late = Mesh::of(&hq).join("shop-late", &[]);
    assert_eq!(wait_for_state(&hq, "shop-late", "pending"), "the site has not joined yet");
    hq.crash();
    for site in [&mut shop, &mut late] {
        site.start();
        wait_for_state(&hq, &site.name, "applied");
        assert_eq!(attempts_at(site), 4);
    }

    shop.kill();
    shop.wipe();
    shop.join();
    shop.start();
    wait_until("the wiped shop has its part again", || attempts_at(&shop) == 4);

    late.kill();
    late.wipe();
    fs::remove_file(late.invitation()).unwrap();
    hq.command("invite shop-late --replace --out").arg(late.invitation()).ok();
    wait_for_state(&hq, "shop-late", "pending");
    late.join();
    late.start();
    wait_for_state(&hq, "shop-late", "applied");
    assert_eq!(attempts_at(&late), 4);
}

#[test]
fn older_fleet_file_never_replaces_a_newer_one() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut support, mut shop) = (mesh.invited_by(&hq, "support", "--admin"), mesh.join("shop", &[]));
    [&mut hq, &mut support, &mut shop].into_iter().for_each(Site::start);
    support.wait_for_path(&["hq", "shop"]);
    support.ok("link pause hq");
    fleet(&support, "apply", &attempts(3)).ok();
    fleet(&hq, "apply", &attempts(4)).ok();
    wait_for_state(&hq, "shop", "applied");

    shop.restart();
    support.ok("link resume hq");
    assert!(wait_for_state(&support, "shop", "refused").contains("newer fleet file"));
    assert_eq!(attempts_at(&shop), 4);
    fleet(&support, "apply", &attempts(3)).ok();
    wait_for_state(&support, "shop", "applied");
    assert_eq!(attempts_at(&shop), 3);

    for (admin, other) in [(&hq, &support), (&support, &hq), (&hq, &support)] {
        fleet(other, "apply", &attempts(3)).ok();
        wait_until("the shop has a part", || attempts_at(&shop) == 3);
        fleet(admin, "apply", "[sites.hq.queue.orders]\nmax_attempts = 2").ok();
        wait_until("a file that does not mention the shop has removed it", || attempts_at(&shop).is_null());
    }
}

#[test]
fn site_refuses_a_part_that_it_cannot_or_may_not_run_and_keeps_its_config() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    fleet(&hq, "apply", &attempts(5)).ok();
    wait_for_state(&hq, "shop", "applied");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let trigger = "[[sites.shop.trigger]]\nqueue = 'jobs'\ncommand = ['echo', 'ran']\n";
    for (tables, cause) in [
        (format!("[sites.shop.http]\nlisten = '{}'", taken.local_addr().unwrap()), "cannot listen"),
        ("[[sites.shop.rule]]\nmatch = '*'\nqos = 'no-such-contract'".into(), "no-such-contract"),
        (trigger.into(), "fleet_host_access = true"),
    ] {
        fleet(&hq, "apply", &(attempts(6) + &tables)).ok();
        let why = wait_for_state(&hq, "shop", "refused");
        assert!(why.contains(cause), "{why}");
        assert_eq!(attempts_at(&shop), 5);
    }
    assert!(fleet(&hq, "plan", &attempts(6)).ok().contains("- queue.orders.max_attempts = 5"));

    shop.set("fleet_host_access = true");
    shop.ok("reload");
    fleet(&hq, "apply", trigger).ok();
    assert_eq!(hq.ok("call jobs@shop x"), "ran");

    shop.set("remote_admin = false");
    shop.ok("reload");
    assert!(!shop.ok("check").contains("trigger"));
    fleet(&hq, "apply", &attempts(7)).ok();
    assert!(wait_for_state(&hq, "shop", "refused").contains("remote_admin = false"));
}

#[test]
fn faulty_fleet_file_is_refused_with_its_line_and_nothing_is_sent() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    fleet(&hq, "apply", "\n[sites.shop.queue.orders]\nmax_atempts = 5").fails(1, "line 3");
    fleet(&hq, "apply", "[sites.shop]\nremote_admin = true").fails(1, "own waypost.toml");
    fleet(&hq, "apply", "[queue.orders]\nmax_attempts = 5").fails(1, "queue");
    fleet(&shop, "apply", &attempts(5)).fails(5, "not an admin site");
    assert_eq!(hq.json("fleet status --json"), json!([]));

    let secret = "[[sites.shop.webhook]]\nqueue = 'q'\nurl = 'http://127.0.0.1:9/x'\nheaders = { authorization = 'hunter2' }";
    let plan = fleet(&hq, "plan", &format!("\u{feff}{}", secret.replace('\n', "\r\n"))).ok();
    assert!(plan.contains("webhook") && !plan.contains("hunter2"), "{plan}");
}

#[test]
fn change_that_cuts_a_site_off_is_taken_back() {
    let ([hq, shop], nowhere) = (Mesh::line(["hq", "shop"]), Port::reserve());
    fleet(&hq, "apply", &attempts(5)).ok();
    wait_for_state(&hq, "shop", "applied");
    fleet(&hq, "apply", &(dialling(nowhere.address(), "1s") + &attempts(6))).ok();
    let why = wait_for_state(&hq, "shop", "rolled-back");
    assert!(why.contains("within 1s") && why.contains(&nowhere.address().to_string()), "{why}");
    assert_eq!(attempts_at(&shop), 5);
    assert_eq!(hq.json("--on shop links --json")[0]["addresses"], json!([hq.address()]));
}

#[test]
fn change_is_taken_back_across_a_crash() {
    let ([hq, mut shop], nowhere) = (Mesh::line(["hq", "shop"]), Port::reserve());
    fleet(&hq, "apply", &dialling(nowhere.address(), "4s")).ok();
    wait_until("the change is on trial", || shop.log().contains("on trial"));
    shop.crash();
    wait_for_state(&hq, "shop", "rolled-back");
    shop.restart();
    assert_eq!(hq.json("--on shop check --json")["peer"][0]["address"], json!(hq.address()));
}

#[test]
fn head_office_moves_to_another_address_without_losing_a_shop() {
    let ([mut hq, mut shop], new) = (Mesh::line(["hq", "shop"]), Port::reserve());
    let (path, old) = (hq.dir.join("waypost.toml"), format!("\"{}\"", hq.address()));
    let config = fs::read_to_string(&path).unwrap();
    let mut listen_on = |addresses: String| {
        fs::write(&path, config.replace(&old, &addresses)).unwrap();
        hq.restart();
        fleet(&hq, "apply", &dialling(new.address(), "1m")).ok();
        wait_for_state(&hq, "shop", "applied");
    };
    listen_on(format!("[{old}, \"{}\"]", new.address()));
    listen_on(format!("\"{}\"", new.address()));
    shop.restart();
    shop.ok("send sales@hq one --ack delivered");
}

#[test]
fn site_can_be_moved_to_another_relay_and_its_replacement_dials_that() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut north, mut south) = (mesh.join("north", &[]), mesh.join("south", &[]));
    let mut shop = mesh.leaf("shop", &hq, &north);
    [&mut hq, &mut north, &mut south, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["north", "shop"]);
    fleet(&hq, "apply", &dialling(south.address(), "1m")).ok();
    wait_for_state(&hq, "shop", "applied");
    hq.wait_for_path(&["south", "shop"]);

    shop.kill();
    shop.wipe();
    fs::remove_file(shop.invitation()).unwrap();
    for count in [3, 4] {
        let orders = || {
            fs::read_to_string(hq.dir.join("audit.log")).unwrap().matches("--on shop fleet config").count()
        };
        let before = orders();
        fleet(&hq, "apply", &(dialling(south.address(), "1m") + &attempts(count))).ok();
        wait_until("the part is sent", || orders() > before);
    }
    hq.kill();
    hq.command("invite shop --replace --out").arg(shop.invitation()).fails(1, "only a running agent");
    hq.start();
    hq.command("invite shop --replace --out").arg(shop.invitation()).ok();
    shop.join();
    assert_eq!(shop.json("check --json")["peer"][0]["address"], json!(south.address()));
    shop.start();
    wait_for_state(&hq, "shop", "applied");
    assert_eq!(shop.json("losses list --json"), json!([]));
}

#[test]
fn relay_takes_back_a_change_that_cuts_off_a_site_that_it_dials() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut shop, mut depot) = (mesh.join("shop", &[]), mesh.join("depot", &[]));
    let config = fs::read_to_string(depot.dir.join("waypost.toml")).unwrap();
    let nowhere = Port::reserve();
    let isolated = config.replace(&hq.address().to_string(), &nowhere.address().to_string());
    fs::write(depot.dir.join("waypost.toml"), isolated).unwrap();
    shop.configure(&format!("[[peer]]\naddress = '{}'", depot.address()));
    [&mut hq, &mut shop, &mut depot].into_iter().for_each(Site::start);
    hq.wait_for_path(&["shop", "depot"]);
    fleet(&hq, "apply", &dialling(hq.address(), "3s")).ok();
    wait_for_state(&hq, "shop", "rolled-back");
    hq.ok("--on depot status");
}

#[test]
fn admin_site_can_drop_its_own_last_peer() {
    let ([hq, _shop], nowhere) = (Mesh::line(["hq", "shop"]), Port::reserve());
    fleet(&hq, "apply", &format!("[[sites.hq.peer]]\naddress = '{}'", nowhere.address())).ok();
    wait_for_state(&hq, "hq", "applied");
    fleet(&hq, "apply", "[sites.hq.queue.orders]\nmax_attempts = 2").ok();
    wait_for_state(&hq, "hq", "applied");
    assert_eq!(attempts_at(&hq), 2);
}

#[test]
fn damaged_part_is_restored_from_the_store() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    fleet(&hq, "apply", &attempts(5)).ok();
    wait_for_state(&hq, "shop", "applied");
    shop.kill();
    fs::File::options().write(true).open(shop.dir.join("fleet")).unwrap().set_len(200).unwrap();
    shop.start();
    wait_until("the file is whole again", || fs::metadata(shop.dir.join("fleet")).unwrap().len() > 200);
    assert_eq!(attempts_at(&shop), 5);
    shop.wait_for_no_problem("bad-config");
}

#[test]
fn agent_with_a_broken_config_starts_with_the_last_good_one_and_says_so() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.configure("[queue.orders]\nmax_messages = 1");
    shop.ok("reload");
    shop.configure("[queue.refunds\n");
    shop.crash();

    assert!(hq.ok("--on shop logs").contains("starts with the last good config"));
    assert!(hq.command("--on shop doctor").fails(1, "problem").text().contains("uses the last good config"));
    hq.command("--on shop check").fails(1, "line ");
    shop.ok("send orders one");
    shop.command("send orders two --timeout 0s").fails(5, "full");
    fleet(&hq, "apply", &attempts(5)).ok();
    wait_for_state(&hq, "shop", "applied");

    fs::copy(shop.dir.join("last-good.toml"), shop.dir.join("waypost.toml")).unwrap();
    hq.ok("--on shop reload");
    shop.wait_for_no_problem("bad-config");
    assert_eq!(attempts_at(&shop), 5);
}
