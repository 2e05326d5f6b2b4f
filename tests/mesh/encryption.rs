//! Tests that only a message's origin and destinations can read it, on its way and on a disk.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::harness::{CAPTURE_LIMIT, Mesh, Shape, Site, random_bytes, tapped, wait_until};

/// Every secret in these tests contains this.
const SECRET: &str = "DE89370400440532013000";

fn shows_secret(bytes: &[u8]) -> bool {
    memchr::memmem::find(bytes, SECRET.as_bytes()).is_some()
}

/// Checks that no file in a site's folder contains the secret.
#[track_caller]
fn assert_hidden(dir: &Path) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        assert!(!shows_secret(&fs::read(&path).unwrap()), "{path:?} shows the secret");
    }
}

/// A large body that does not compress, with the secret in each part.
fn secret_file() -> Vec<u8> {
    (0..20).flat_map(|seed| [random_bytes(seed, 100_000), SECRET.into()].concat()).collect()
}

/// Moves a site's key out of its folder, and returns where it is now.
fn move_key_away(site: &Site) -> std::path::PathBuf {
    let path = site.scratch("key");
    fs::rename(site.dir.join("site.key"), &path).unwrap();
    path
}

#[test]
fn messages_of_every_kind_are_unreadable_in_every_store() {
    let [mut hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.ok("subscription add accounts.# --queue accounts");
    shop.wait_for_advertised(1, "subscriptions");
    let request = hq.ok("call lookup@shop who --async --ack delivered");
    hq.stop_and_wait_until_noticed_by(&shop);

    let options = format!("--header iban={SECRET} --order-key {SECRET} --dedup-id {SECRET}");
    let id = shop.ok(&format!("send payments@hq {SECRET} {options}"));
    shop.ok(&format!("publish accounts.tea {SECRET} --retain"));
    shop.ok(&format!("serve lookup --timeout 0s -- echo {SECRET}"));
    shop.send_file("files@hq", "ledger.bin", &secret_file());
    shop.ok(&format!("send local {SECRET} {options}"));
    shop.ok(&format!("send broken {SECRET}"));
    shop.ok(&format!("reject {} {SECRET}", shop.recv_lease("broken --lease 1m")));
    relay.wait_for_count("in_transit", 4);
    assert_eq!(shop.json(&format!("trace {id} --json"))["encrypted"], true);
    for site in [&mut relay, &mut shop] {
        assert!(!shows_secret(&fs::read(site.back_up("backup")).unwrap()));
        site.kill();
        assert_hidden(&site.dir);
    }

    [&mut relay, &mut hq].into_iter().for_each(Site::start);
    ["payments", "accounts", "files"].into_iter().for_each(|queue| hq.wait_for_ready(queue, 1));
    hq.stop();
    assert_hidden(&hq.dir);
    hq.start();
    let payment = hq.json("recv payments --json");
    assert_eq!([&payment["body"], &payment["headers"]["iban"], &payment["order_key"]], [SECRET; 3]);
    assert_eq!([hq.ok("recv accounts"), hq.ok(&format!("poll {request} --timeout 1m"))], [SECRET; 2]);
    hq.recv_file("files", &secret_file());
}

#[test]
fn link_shows_no_content() {
    let (hq, shop, tap) = tapped(Shape::CLEAR, "transport = 'quic'");
    shop.ok(&format!("send {SECRET}@hq {SECRET} --ack delivered"));
    assert_eq!(hq.ok(&format!("recv {SECRET}")), SECRET);
    assert!(tap.captured().len() < CAPTURE_LIMIT, "the capture is incomplete");
    assert!(!tap.captured().is_empty() && !shows_secret(&tap.captured()));
}

#[test]
fn message_waits_at_its_origin_until_the_key_is_known() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["hq"]);
    let id = shop.ok("send orders@ship crates");
    assert!(shop.wait_for_trace(&id, "waiting", "shop").contains("the key of ship is not known yet"));
    shop.crash();
    shop.wait_for_path(&["hq"]);
    assert_eq!(hq.count("in_transit"), 0);

    // The inviter answers for a site that has never run, so the two ends need never be up together.
    let mut ship = mesh.join("ship", &[]);
    hq.wait_for_count("in_transit", 1);
    shop.stop();
    ship.start();
    assert_eq!(ship.ok("recv orders"), "crates");
}

#[test]
fn first_stick_for_an_invited_site_carries_its_files() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join_dialling("ship", vec!["127.0.0.1:9".parse().unwrap()]);
    [&mut hq, &mut ship].into_iter().for_each(Site::start);
    hq.send_file("files@ship", "ledger.bin", &secret_file());
    hq.command("export --for ship").arg(hq.scratch("stick")).ok();
    assert!(!shows_secret(&fs::read(hq.scratch("stick")).unwrap()));
    ship.command("import").arg(hq.scratch("stick")).ok();
    ship.recv_file("files", &secret_file());
}

#[test]
fn stick_for_a_site_with_an_unknown_key_has_no_messages_and_asks_for_the_key() {
    let mut mesh = Mesh::new();
    let _hq = mesh.found("hq");
    let nowhere = || vec!["127.0.0.1:9".parse().unwrap()];
    let [mut shop, mut ship] = ["shop", "ship"].map(|name| mesh.join_dialling(name, nowhere()));
    [&mut shop, &mut ship].into_iter().for_each(Site::start);
    let carry = |from: &Site, to: &Site, name: &str| {
        let export = from.command(&format!("export --for {}", to.name)).arg(from.scratch(name)).run();
        to.command("import").arg(from.scratch(name)).ok();
        export.stderr
    };
    shop.ok("send orders@ship crates");
    assert!(carry(&shop, &ship, "first").contains("has no messages for that site"));
    ship.assert_empty("orders");
    assert_eq!([carry(&ship, &shop, "answer"), carry(&shop, &ship, "second")], ["", ""]);
    assert!(fs::read(shop.scratch("second")).unwrap().starts_with(b"waypost stick 2\n"));
    assert_eq!(ship.ok("recv orders"), "crates");
}

#[test]
fn key_can_be_kept_elsewhere_and_a_backup_then_lacks_it() {
    let mut site = Mesh::single();
    site.ok("send orders crates");
    site.stop();
    site.set(&format!("key_file = {:?}", site.scratch("key")));
    site.command("agent").fails(1, "move that file out");
    let key = move_key_away(&site);
    site.start();
    site.wait_for_problem("mesh-key-exposed", "mesh.key");
    fs::remove_file(site.dir.join("mesh.key")).unwrap();
    site.wait_for_no_problem("mesh-key-exposed");

    let backup = site.scratch("backup");
    let written = site.command("backup --json").arg(&backup).run();
    assert!(!written.ok().contains(".key") && written.stderr.contains("key is not in the backup"));
    site.kill();
    site.wipe();
    let kept = site.scratch("kept");
    fs::rename(&key, &kept).unwrap();
    site.command("restore").arg(&backup).ok();
    site.command("agent").fails(1, "the site's key is not at");

    // A credential comes before `key_file`, which the agent need not be able to read.
    let credentials = site.scratch("credentials");
    fs::create_dir(&credentials).unwrap();
    fs::rename(&kept, credentials.join("site.key")).unwrap();
    site.start_as(site.command("agent").env("CREDENTIALS_DIRECTORY", &credentials));
    assert_eq!(site.ok("recv orders"), "crates");
}

#[test]
fn store_needs_its_own_key_which_a_replaced_site_can_name() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("send orders crates");
    shop.ok("link pause hq");
    shop.ok("send sales@hq receipt");
    shop.stop();
    let spare = Mesh::of(&hq).blank("spare");
    hq.command("invite shop --replace --out").arg(spare.invitation()).ok();
    spare.join();
    let old_key = move_key_away(&shop);
    fs::copy(spare.dir.join("site.key"), shop.dir.join("site.key")).unwrap();
    shop.command("agent").fails(1, "store_key_file");

    // A salvage with the wrong key would keep nothing, so damage must not start one.
    let store = fs::File::options().write(true).open(shop.dir.join("store.redb")).unwrap();
    store.write_all_at(b"damage", 0).unwrap();
    shop.command("agent").fails(1, "store_key_file");

    shop.set(&format!("store_key_file = {old_key:?}"));
    shop.start();
    shop.ok("link resume hq");
    assert_eq!([shop.ok("recv orders"), hq.ok("recv sales")], ["crates", "receipt"]);
}

#[test]
fn leaf_sees_the_health_of_a_site_only_once_that_names_it() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.leaf("shop", &hq, &hq);
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    let row = |asker: &Site, name: &str| {
        let report: serde_json::Value =
            serde_json::from_slice(&asker.command("sites --health --json").run().stdout).unwrap();
        report["sites"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["site"] == name)
            .cloned()
            .unwrap_or_default()
    };
    wait_until("hq sees the shop's health", || row(&hq, "shop")["health"].is_object());
    wait_until("hq has refused the shop", || row(&shop, "hq")["why"].to_string().contains("waypost.health"));
    assert!(row(&shop, "hq")["health"].is_null());

    hq.configure("[topic.'waypost.health']\nallow_to = ['shop']");
    hq.ok("reload");
    wait_until("the shop sees hq's health", || row(&shop, "hq")["health"].is_object());
}
