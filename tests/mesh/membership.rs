//! Covers what an operator can see and do about a whole fleet's members: listing and inviting them, addressing them by
//! pattern, tracing a message to all of them, and rebuilding the site that invited them.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, wait_until};

fn member(at: &Site, name: &str) -> Value {
    at.json("members --json")
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["site"] == name)
        .cloned()
        .unwrap_or_default()
}

fn peers(site: &Site) -> Vec<Value> {
    site.json("check --json")["peer"].as_array().unwrap().iter().map(|peer| peer["address"].clone()).collect()
}

#[test]
fn members_lists_the_invited_the_joined_and_the_revoked() {
    let [hq, _relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    for (name, flags) in [("new", "--leaf"), ("gone", "--relay-only"), ("till", "--client")] {
        hq.command(&format!("invite {name} {flags} --out")).arg(hq.scratch(name)).ok();
    }
    hq.ok("revoke gone");
    let row = |site, role, admin, state, has_joined: bool| {
        let (version, heard) = (has_joined.then_some(env!("CARGO_PKG_VERSION")), has_joined.then_some(0));
        json!({ "site": site, "role": role, "admin": admin, "state": state, "version": version, "last_heard_s": heard })
    };
    let expected = json!([
        row("gone", "relay-only", false, "revoked", false),
        row("hq", "site", true, "joined", true),
        row("new", "leaf", false, "invited", false),
        row("relay", "site", false, "joined", true),
        row("shop", "site", false, "joined", true),
        row("till", "client", false, "invited", false),
    ]);
    assert_eq!(hq.json("members --json"), expected);
    assert!(hq.ok("members").contains("site, admin"));

    crate::harness::waypost("status --agent").arg(hq.scratch("till")).ok();
    assert_eq!(member(&hq, "till")["state"], "joined");
    shop.stop();
    wait_until("the shop has been silent for a while", || {
        member(&hq, "shop")["last_heard_s"].as_u64() > Some(0)
    });
}

#[test]
fn pattern_reaches_invited_sites_and_all_says_whom_it_leaves_out() {
    let [hq, shop, depot] = Mesh::line(["hq", "shop-1", "depot"]);
    let mut late = Mesh::of(&hq).join("shop-2", &[]);
    hq.command("send notices@all everyone").fails(0, "such as \"shop-2\", have not joined");
    let id = hq.ok("send notices@Shop-* shops");
    hq.command("send notices@store-* nobody").fails(5, "waypost members");
    let states = || {
        Vec::from_iter(
            hq.json(&format!("trace {id} --json"))["copies"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["state"].clone()),
        )
    };
    wait_until("only the first shop has it", || states() == ["delivered", "waiting"]);

    late.start();
    assert_eq!(late.ok("recv notices"), "shops");
    assert_eq!(
        (shop.ok("recv notices --count 2"), depot.ok("recv notices")),
        ("everyone\nshops".into(), "everyone".into())
    );
    assert_eq!(depot.ready("notices"), 0);
}

#[test]
fn spreadsheet_gives_each_site_its_peer_and_role_and_a_replacement_keeps_them() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (north, mut oslo) = (mesh.join("north", &[]), mesh.blank("oslo"));
    let table = format!(
        "\u{feff}Branches;;\r\n\r\nName;Peer;Leaf\r\nOslo;{};TRUE\r\n;;\r\nrome;;\r\n",
        north.address()
    );
    fs::write(hq.scratch("csv"), table).unwrap();
    hq.command("invite --names").arg(hq.scratch("csv")).arg("--out").arg(hq.scratch("out")).ok();
    hq.command("invite support --admin --out").arg(hq.scratch("support")).ok();
    hq.command("invite till --client --send sales --out").arg(hq.scratch("till")).ok();
    hq.start();
    assert_eq!([&member(&hq, "oslo")["role"], &member(&hq, "rome")["role"]], ["leaf", "site"]);

    for (name, flags) in [("oslo", ""), ("support", ""), ("till", "--client")] {
        hq.command(&format!("invite {name} --replace {flags} --out")).arg(mesh.blank(name).invitation()).ok();
    }
    oslo.join();
    oslo.start();
    assert_eq!((peers(&oslo), &member(&hq, "oslo")["role"]), (vec![json!(north.address())], &json!("leaf")));
    assert_eq!(member(&hq, "support")["admin"], true);
    crate::harness::waypost("send refunds x --agent")
        .arg(mesh.blank("till").invitation())
        .fails(5, "may not");
}

#[test]
fn right_to_administer_is_never_given_by_accident() {
    let mut hq = Mesh::new().found("hq");
    hq.start();
    let files = std::cell::Cell::new(0);
    let invite = |words: &str| {
        let file = hq.scratch(&format!("invitation-{}", files.replace(files.get() + 1)));
        hq.command(&format!("invite {words} --out")).arg(file)
    };
    for words in ["north --admin", "south", "support --client --admin", "gone --admin"] {
        invite(words).ok();
    }
    invite("north").fails(1, "invited already");
    invite("south --admin").fails(1, "invited already");
    invite("support --client --replace").ok();
    hq.ok("revoke gone");
    invite("gone --replace").ok();
    let admins = ["north", "south", "support", "gone"].map(|name| member(&hq, name)["admin"] == true);
    assert_eq!(admins, [true, false, false, false]);
}

#[test]
fn first_site_is_rebuilt_from_the_mesh_key_alone() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let mesh = Mesh::of(&hq);
    let [mut unused, mut kept, mut back] = ["unused", "kept", "back"].map(|name| mesh.join(name, &[]));
    hq.ok("revoke back");
    wait_until("the shop knows of the revocation", || member(&shop, "back")["state"] == "revoked");
    fs::copy(hq.dir.join("mesh.key"), hq.scratch("mesh.key")).unwrap();
    hq.kill();
    hq.wipe();
    shop.ok("send sales@hq meanwhile");

    hq.command(&format!("init --site hq --listen {} --mesh-key", hq.address()))
        .arg(hq.scratch("mesh.key"))
        .ok();
    let mut mistaken = mesh.join("mistaken", &[]);
    hq.ok("revoke mistaken");
    hq.start();
    assert_eq!(hq.ok("recv sales"), "meanwhile");
    assert_eq!(hq.json("--on shop status --json")["site"], "shop");

    hq.ok("revoke unused");
    for site in [&mut unused, &mut mistaken] {
        site.start();
        wait_until("the invitation is refused", || site.log().contains("revoked"));
    }
    back.wipe();
    fs::remove_file(back.invitation()).unwrap();
    hq.command("invite back --out").arg(back.invitation()).ok();
    back.join();
    for site in [&mut back, &mut kept] {
        site.start();
        site.ok("send sales@shop hello --ack delivered");
    }
}

#[test]
fn trace_of_a_retained_value_includes_those_who_subscribed_later() {
    let [hq, early, late] = Mesh::line(["hq", "early", "late"]);
    early.ok("subscription add prices.# --queue prices");
    hq.wait_for_advertised(1, "subscriptions");
    let id = hq.ok("publish prices.milk 21 --retain");
    late.ok("subscription add prices.* --queue milk");
    assert_eq!(late.ok("recv milk"), "21");
    wait_until("the trace shows both", || {
        let trace = hq.json(&format!("trace {id} --json"));
        let copies =
            trace["copies"].as_array().into_iter().flatten().map(|it| json!([it["site"], it["state"]]));
        Value::from_iter(copies) == json!([["early", "delivered"], ["late", "delivered"]])
    });
}

#[test]
fn trace_names_the_last_known_holder_when_that_is_off() {
    let [hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    shop.stop_and_wait_until_noticed_by(&hq);
    let id = hq.ok("send orders@shop one --ack copied");
    relay.stop_and_wait_until_noticed_by(&hq);
    assert!(hq.wait_for_trace(&id, "in-transit", "relay").contains("last site that is known"));
}

#[test]
fn stranded_messages_are_overdue_and_a_restart_keeps_the_age_of_unread_ones() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    hq.configure("[contract.alarm]\nexpected = '500ms'\nmaximum = '1s'");
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["shop"]);
    shop.agent().signal(rustix::process::Signal::STOP);
    hq.command("send alarms@shop --lines --qos alarm").stdin("a\nb\nc\n").ok();
    hq.ok("send orders unread");
    let figures = |hq: &Site| {
        let (status, queues) = (hq.json("status --json"), hq.json("queue list --health --json"));
        (status["contracts"][0]["overdue"].as_u64().unwrap(), queues[0]["unread_s"].as_u64().unwrap())
    };
    wait_until("they are overdue", || matches!(figures(&hq), (3, 3..)));
    hq.restart();
    assert!(matches!(figures(&hq), (3, 2..)), "{:?}", figures(&hq));

    shop.agent().signal(rustix::process::Signal::CONT);
    wait_until("they count as late", || hq.json("status --json")["contracts"][0]["late"] == 3);
    assert_eq!(figures(&hq).0, 0);
}
