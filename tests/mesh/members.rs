//! Tests membership: inviting, revoking and replacing sites, detecting clones, and retiring a site.

use std::fs;

use serde_json::json;

use crate::harness::{Mesh, Site, wait_until, waypost};

const REVOKED: &str = "has been revoked";

impl Site {
    #[track_caller]
    fn wait_to_forget(&self, name: &str) {
        let is_listed = || self.json("sites --json").as_array().unwrap().iter().any(|it| it["site"] == name);
        wait_until(&format!("{name} has left the map of {}", self.name), || !is_listed());
    }

    fn dial(&self, other: &Self) {
        self.configure(&format!("[[peer]]\naddress = '{}'", other.address()));
    }
}

#[test]
fn invite_reads_names_from_a_spreadsheet_export() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (names, folder) = (hq.scratch("csv"), hq.scratch("invitations"));
    let invite = |text: &str| {
        fs::write(&names, text).unwrap();
        hq.command("invite --leaf --names").arg(&names).arg("--out").arg(&folder)
    };
    invite("one\ntwo words\n").fails(1, "line 2");
    invite("one\nONE\n").fails(1, "given twice");
    assert!(!folder.exists(), "an invalid list created invitations");

    let rows: String = (0..300).map(|number| format!("\"Shop-{number}\",\r\n")).collect();
    invite(&format!("\u{feff}# branches\r\n\r\n{rows}")).ok();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 300);
    let mut shop = mesh.blank("shop-299");
    shop.command("join").arg(folder.join("shop-299.invite")).ok();
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["shop-299"]);
}

#[test]
fn delegated_inviter_invites_and_revokes_without_the_mesh_key() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut north, mut shop) = (mesh.invited_by(&hq, "north", "--can-invite"), mesh.join("shop", &[]));
    let safe = hq.scratch("safe");
    fs::rename(hq.dir.join("mesh.key"), &safe).unwrap();
    hq.command("invite x --out x").fails(1, "--mesh-key");
    shop.command("invite x --out x").fails(1, "--can-invite");

    let mut branch = mesh.invited_by(&north, "branch", "");
    [&mut hq, &mut north, &mut shop, &mut branch].into_iter().for_each(Site::start);
    branch.wait_for_path(&["north", "hq", "shop"]);
    branch.ok("send orders@shop crates");
    assert_eq!(shop.ok("recv orders"), "crates");

    north.command("revoke shop").fails(1, "has no authority");
    north.command("invite hq --replace --out x").fails(1, "has no authority");
    north.ok("revoke branch");
    shop.wait_to_forget("branch");
    hq.command("revoke shop --mesh-key").arg(&safe).ok();
    north.wait_to_forget("shop");
}

#[test]
fn site_joins_with_a_key_that_it_generated_itself() {
    let mut mesh = Mesh::new();
    let (mut hq, mut shop, thief) = (mesh.found("hq"), mesh.blank("shop"), mesh.blank("thief"));
    let public = shop.scratch("pub");
    shop.command("key --out").arg(&public).ok();
    hq.command("invite shop --key").arg(&public).arg("--out").arg(shop.invitation()).ok();

    thief.command("join").arg(shop.invitation()).fails(1, "waypost key");
    shop.join();
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["shop"]);
}

#[test]
fn revocation_cuts_live_links_and_reaches_an_offline_site() {
    let [hq, relay, mut stolen] = Mesh::line(["hq", "relay", "stolen"]);
    let mut ship = Mesh::of(&hq).join("ship", &[&relay]);
    ship.start();
    ship.wait_for_path(&["relay", "stolen"]);
    ship.stop();

    hq.command("revoke stolne").fails(1, "did you mean \"stolen\"");
    hq.ok("revoke stolen");
    stolen.agent().wait_for_stderr(REVOKED);
    relay.wait_to_forget("stolen");
    hq.wait_for_audit("action", "local", "revoke stolen");
    relay.wait_for_audit("refusal", "site stolen", REVOKED);

    drop(hq);
    ship.start();
    ship.wait_to_forget("stolen");
    drop(relay);
    ship.crash();
    stolen.dial(&ship);
    stolen.restart();
    stolen.ok("send orders@ship forged");
    ship.agent().wait_for_stderr(REVOKED);
    ship.assert_empty("orders");
}

#[test]
fn messages_in_transit_from_a_revoked_site_become_dead_letters() {
    let [mut hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send orders@hq doubtful");
    relay.wait_for_count("in_transit", 1);
    let stick = relay.scratch("stick");
    relay.command("export --for hq").arg(&stick).ok();
    hq.ok("revoke shop");
    hq.start();

    hq.wait_for_count("dead", 1);
    hq.assert_empty("orders");
    assert_eq!(hq.json("dead list --json")[0]["failure"], "revoked");
    hq.ok("dead retry --all");
    assert_eq!(hq.ok("recv orders"), "doubtful");

    // A second copy of the message is recognised as a duplicate.
    hq.command("import").arg(&stick).ok();
    assert_eq!(hq.count("dead"), 0);
}

#[test]
fn revoked_client_is_disconnected_at_every_agent() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let file = hq.scratch("client");
    hq.command(&format!("invite till --client --peer {} --out", shop.address())).arg(&file).ok();
    let till = |arguments: &str| waypost(arguments).arg("--agent").arg(&file);
    let reader = till("recv prices --follow").spawn();
    shop.ok("send prices 12");
    reader.wait_for_lines(1);

    hq.ok("revoke till");
    reader.wait().fails(1, REVOKED);
    till("send sales x").fails(1, REVOKED);
}

#[test]
fn replacement_site_gets_waiting_messages_and_old_key_gets_none() {
    let [hq, relay, mut old] = Mesh::line(["hq", "relay", "shop"]);
    hq.send_numbered("orders@shop", 0..10);
    old.recv_numbered("orders", 0..10);
    hq.wait_for_count("outbox", 0);
    old.stop_and_wait_until_noticed_by(&hq);
    hq.send_numbered("orders@shop", 10..500);
    relay.wait_for_count("in_transit", 490);

    let mut new = Mesh::of(&hq).blank("spare");
    hq.command(&format!("invite shop --replace --peer {} --out", relay.address())).arg(new.invitation()).ok();
    relay.agent().wait_for_stderr("replaced");
    old.start();
    old.agent().wait_for_stderr(REVOKED);
    new.join();
    new.start();

    new.recv_numbered("orders", 10..500);
    old.assert_empty("orders");
    new.ok("send sales@hq again");
    assert_eq!(hq.ok("recv sales"), "again");
    hq.wait_for_count("outbox", 0);
}

#[test]
fn replaced_inviter_keeps_its_members_but_old_key_cannot_invite() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut north = mesh.invited_by(&hq, "north", "--can-invite");
    let mut branch = mesh.invited_by(&north, "branch", "");
    branch.dial(&hq);
    [&mut hq, &mut north, &mut branch].into_iter().for_each(Site::start);
    hq.wait_for_path(&["branch"]);
    hq.wait_for_path(&["north"]);
    north.stop();

    let replaced = hq.command("invite north --replace --can-invite --out").arg(hq.scratch("north")).run();
    assert!(replaced.stderr.contains("stay in the mesh; revoke any that you do not recognise: branch"));
    let mut mole = mesh.invited_by(&north, "mole", "");
    mole.dial(&hq);
    mole.start();
    mole.agent().wait_for_stderr(REVOKED);
    branch.restart();
    branch.ok("send sales@hq still-here");
    assert_eq!(hq.ok("recv sales"), "still-here");
}

#[test]
fn inviter_can_be_revoked_with_all_its_members() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let north = mesh.invited_by(&hq, "north", "--can-invite");
    let mut branch = mesh.invited_by(&north, "branch", "");
    branch.dial(&hq);
    [&mut hq, &mut branch].into_iter().for_each(Site::start);
    hq.wait_for_path(&["branch"]);
    hq.ok("revoke north --and-invited");
    branch.agent().wait_for_stderr(REVOKED);
    hq.wait_to_forget("branch");
}

#[test]
fn clone_is_reported_and_blocked_until_the_original_stops() {
    for is_at_the_same_neighbour in [true, false] {
        let [hq, relay, mut first] = Mesh::line(["hq", "relay", "shop"]);
        let mut second = Mesh::of(&hq).blank("copy");
        first.stop();
        fs::rename(first.copy_folder("image"), &second.dir).unwrap();
        let neighbour = if is_at_the_same_neighbour { &relay } else { &hq };
        fs::write(second.dir.join("waypost.toml"), "").unwrap();
        second.dial(neighbour);
        first.start();
        hq.wait_for_path(&["relay", "shop"]);
        second.start();

        second.agent().wait_for_stderr("has a clone");
        for site in [&first, &relay, neighbour] {
            wait_until(&format!("{} reports the clone", site.name), || {
                site.json("status --json")["clones"] == json!(["shop"])
            });
        }
        for site in [&first, &second, &relay] {
            let doctor = || String::from_utf8(site.command("doctor").run().stdout).unwrap();
            wait_until(&format!("doctor finds the clone at {}", site.name), || {
                doctor().contains("has a clone")
            });
        }
        hq.wait_for_path(&["relay", "shop"]);
        second.ok("send sales@hq second");
        first.ok("send sales@hq first");
        assert_eq!(hq.ok("recv sales"), "first");
        hq.send_numbered("orders@shop", 0..100);
        first.recv_numbered("orders", 0..100);

        first.stop();
        assert_eq!(hq.ok("recv sales"), "second");
        hq.assert_empty("sales");
    }
}

#[test]
fn site_can_be_drained_and_retired() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send sales@hq last");
    shop.ok("send notes unread");
    shop.command("drain --timeout 1ms").fails(4, "2 messages");
    shop.crash();
    shop.command("send sales@hq more").fails(5, "being drained");

    hq.start();
    let drain = shop.command("drain").spawn();
    assert_eq!([hq.ok("recv sales"), shop.ok("recv notes")], ["last", "unread"]);
    assert!(drain.wait().stderr.contains("is empty"));
    hq.ok("send orders@shop late");
    shop.ok("drain --cancel");
    assert_eq!(shop.ok("recv orders"), "late");

    shop.ok("drain");
    shop.stop();
    hq.ok("revoke shop");
    hq.wait_to_forget("shop");
    hq.wait_for_count("outbox", 0);
}
