//! Meshes in which some sites run release 0.1.0, as a fleet does while it upgrades.

use std::fs;

use crate::harness::{Mesh, Site, random_bytes, wait_until};
use crate::{chain, downgrade, old_chain, upgrade};

const SECRET: &str = "DE89370400440532013000";

fn started(old: &[&str]) -> [Site; 3] {
    let mut sites = chain(old);
    sites.iter_mut().for_each(Site::start);
    sites[0].wait_for_path(&["relay", "shop"]);
    sites[2].wait_for_path(&["relay", "hq"]);
    sites
}

fn is_encrypted(site: &Site, id: &str) -> bool {
    site.json(&format!("trace {id} --json"))["encrypted"].as_bool().unwrap()
}

#[test]
fn old_relay_carries_what_it_cannot_read() {
    let ([mut hq, mut relay, mut shop], file) = (started(&["relay"]), random_bytes(1, 3 << 20));
    hq.stop_and_wait_until_noticed_by(&shop);
    let id = shop.ok(&format!("send payments@hq {SECRET} --ack copied"));
    shop.send_file("files@hq --ack copied", "ledger.bin", &file);
    assert!(is_encrypted(&shop, &id));
    [&mut shop, &mut relay].into_iter().for_each(Site::stop);
    let store = fs::read(relay.dir.join("store.redb")).unwrap();
    assert!(
        [SECRET.as_bytes(), &file[1000..1032]]
            .iter()
            .all(|part| memchr::memmem::find(&store, part).is_none())
    );

    [&mut relay, &mut hq].into_iter().for_each(Site::start);
    assert_eq!(hq.ok("recv payments"), SECRET);
    hq.recv_file("files", &file);
}

#[test]
fn old_destination_gets_plain_bodies_and_is_listed_until_it_upgrades() {
    let ([hq, _relay, mut shop], file) = (started(&["shop"]), random_bytes(2, 3 << 20));
    let plain = hq.ok("send prices@shop 12 --ack delivered");
    hq.send_file("files@shop", "prices.bin", &file);
    assert_eq!(shop.ok("recv prices"), "12");
    shop.recv_file("files", &file);
    hq.ok("send ticks@shop tick --qos best-effort");
    assert_eq!(shop.ok("recv ticks"), "tick");
    let server = hq.command("serve shout -- tr a-z A-Z").spawn();
    assert_eq!(shop.ok("call shout@hq tea"), "TEA");
    drop(server);
    hq.wait_for_problem("unencrypted", "shop");

    upgrade(&mut shop);
    hq.wait_for_no_problem("unencrypted");
    let encrypted = hq.ok("send prices@shop 13 --ack delivered");
    assert_eq!([is_encrypted(&hq, &plain), is_encrypted(&hq, &encrypted)], [false, true]);
    assert_eq!(shop.ok("recv prices"), "13");
}

#[test]
fn invited_site_that_proves_to_be_old_gets_its_backlog_whole() {
    let ([mut hq, mut relay, mut shop], file) = (chain(&["shop"]), random_bytes(3, 3 << 20));
    [&mut hq, &mut relay].into_iter().for_each(Site::start);
    relay.wait_for_path(&["hq"]);
    // A default route sends the parcels to the relay, encrypted for the key in the invitation.
    hq.set("default_route = 'relay'");
    hq.ok("reload");
    hq.send_file("files@shop --ack copied", "prices.bin", &file);
    hq.send_numbered("prices@shop --ack copied", 0..100);
    shop.start();
    shop.recv_file("files", &file);
    shop.recv_numbered("prices", 0..100);
    hq.wait_for_empty_outbox();
    assert_eq!(hq.count("dead"), 0);
}

#[test]
fn backlog_of_an_upgraded_origin_is_encrypted_as_it_leaves() {
    let ([hq, mut relay, mut shop], file) = (started(&["relay", "shop"]), random_bytes(4, 3 << 20));
    relay.stop_and_wait_until_noticed_by(&shop);
    shop.ok(&format!("send payments@hq {SECRET} --order-key k --dedup-id d"));
    shop.send_file("files@hq", "ledger.bin", &file);
    ["first", "second"]
        .into_iter()
        .for_each(|body| drop(shop.ok(&format!("send jobs {body} --order-key k"))));
    upgrade(&mut shop);
    shop.ok(&format!("send payments@hq {SECRET} --order-key k --dedup-id d"));
    shop.ok("send jobs third --order-key k --priority high");
    assert_eq!(shop.recv_all("jobs"), "first second third");

    hq.ok("link pause relay");
    relay.start();
    wait_until("the relay has the payment and the file", || relay.count("in_transit") > 12);
    relay.stop();
    let store = fs::read(relay.dir.join("store.redb")).unwrap();
    assert!(
        [SECRET.as_bytes(), &file[1000..1032]]
            .iter()
            .all(|part| memchr::memmem::find(&store, part).is_none())
    );
    hq.ok("link resume relay");
    relay.start();
    hq.recv_file("files", &file);
    assert_eq!(hq.ok("recv payments"), SECRET);
    shop.wait_for_empty_outbox();
    hq.assert_empty("payments");
}

#[test]
fn old_site_carries_and_receives_names_and_topics_in_any_script() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("总部");
    let mut relay = mesh.join("relay", &[&hq]);
    let mut branch = mesh.join("北京分行", &[&relay]);
    // The old release reads the inviter's name only in its ASCII form.
    let config = relay.dir.join("waypost.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("default_route", "# default_route"))
        .unwrap();
    downgrade(&mut relay);
    [&mut hq, &mut relay, &mut branch].into_iter().for_each(Site::start);
    hq.ok("subscription add Plant1/+/温度 --queue 读数");
    relay.ok("subscription add plant1.# --queue seen");
    branch.wait_for_advertised(2, "subscriptions");
    let too_long = format!("Plant1/{}/温度", "Line".repeat(100));
    [&too_long, "Plant1/Line.2/温度"]
        .into_iter()
        .for_each(|topic| drop(branch.ok(&format!("publish {topic} x"))));
    let received = hq.json_lines("recv 读数 --count 2 --json");
    assert_eq!([&received[0]["topic"], &received[1]["from"]], [&too_long, "北京分行"]);
    assert!(
        relay.json("recv seen --json")["topic"].as_str().unwrap().starts_with("u--_50lant1.u--_4cine_2e2.")
    );
}

#[test]
fn sticks_pass_both_ways() {
    let [mut hq, _, mut shop] = chain(&["shop"]);
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    for (from, to) in [(&hq, &shop), (&shop, &hq)] {
        from.ok(&format!("send mail@{} from-{}", to.name, from.name));
        from.command(&format!("export --for {}", to.name)).arg(from.scratch("stick")).ok();
        to.command("import").arg(from.scratch("stick")).ok();
        assert_eq!(to.ok("recv mail"), format!("from-{}", from.name));
    }
}

#[test]
fn mesh_of_the_old_release_names_its_admin_and_is_run_through_an_old_relay() {
    let [mut hq, mut relay, mut shop] = old_chain();
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["relay", "shop"]);

    upgrade(&mut hq);
    hq.command("--on shop status").fails(5, "waypost appoint hq");
    hq.ok("appoint hq");
    hq.wait_for_path(&["relay", "shop"]);
    hq.command("--on shop status").fails(1, "runs release 0.1.0");
    fs::write(hq.scratch("fleet"), "[sites.shop.queue.orders]\nmax_attempts = 5").unwrap();
    hq.command("fleet apply").arg(hq.scratch("fleet")).ok();
    assert!(hq.ok("fleet status").contains("once it is upgraded"));

    upgrade(&mut shop);
    wait_until("the shop has its part", || hq.json("fleet status --json")[0]["state"] == "applied");
    assert_eq!(hq.json("--on shop check --json")["queue"]["orders"]["max_attempts"], 5);
    shop.ok("send sales@hq still --ack delivered");
}
