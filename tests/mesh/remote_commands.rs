//! Covers `waypost --on`, and the HTTP routes that do the same: who may use them, and what becomes of a command.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, random_bytes, wait_until};

/// Makes a dead letter of a message in `queue`, and returns its id.
fn dead_letter(site: &Site, queue: &str, body: &str) -> String {
    let id = site.ok(&format!("send {queue} {body}"));
    site.command(&format!("serve {queue} --timeout 0s -- sh -c")).arg("exit 65").ok();
    id
}

#[test]
fn admin_site_reads_and_retries_a_dead_letter_behind_a_relay_and_both_ends_audit() {
    let [hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    let id = dead_letter(&shop, "orders", "DE89370400440532013000");

    assert_eq!(hq.json("--on shop dead list --json")[0]["id"], id);
    assert_eq!(hq.ok(&format!("--on shop dead show {id} --body")), "DE89370400440532013000");
    hq.command("--on shop doctor").fails(1, "found 1 problem");
    assert_eq!(hq.ok(&format!("dead retry {id} --on shop")), "1 sent again");
    assert_eq!(hq.json("--on shop queue peek orders --json")[0]["id"], id);
    assert_eq!(shop.ok("recv orders"), "DE89370400440532013000");
    hq.command(&format!("--on shop dead show {id}")).fails(1, &id);
    assert_eq!(hq.ok("--on shop doctor"), "Nothing is wrong at shop.");
    assert!(hq.ok("--on shop logs").contains("site \"shop\" is ready"));
    assert_eq!(hq.ok("--on shop logs --lines 1").lines().count(), 1);
    assert_eq!(hq.json("--on shop check --json")["site"], "shop");

    hq.wait_for_audit("action", "local", &format!("--on shop dead retry {id}"));
    shop.wait_for_audit("action", "site hq", &format!("dead retry {id}"));
    for site in [&hq, &relay, &shop] {
        assert!(!site.ok("status").contains("waypost.admin"), "{}", site.name);
    }
}

#[test]
fn token_made_from_afar_works_and_is_in_no_log() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[]);
    let api = shop.serve_http("");
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    let token = hq.ok("--on shop token create till --send sales");
    api.with_token(&token).get("/v1/status").problem(403, "");
    shop.wait_for_audit("action", "site hq", "token create till --send sales");
    hq.ok("--on shop token revoke till");
    api.with_token(&token).get("/v1/status").problem(401, "");
    for site in [&hq, &shop] {
        assert!(!(site.log() + &fs::read_to_string(site.dir.join("audit.log")).unwrap()).contains(&token));
    }
}

#[test]
fn command_for_a_site_that_is_away_is_run_once_and_polled_later() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("send orders first");
    shop.stop_and_wait_until_noticed_by(&hq);
    let waited = hq.command("--on shop --timeout 100ms queue purge orders").fails(4, "waypost poll ");
    let id = waited.stderr.split("waypost poll ").nth(1).unwrap().split(' ').next().unwrap();
    let failing = hq.ok("--on shop --async queue peek missing");
    hq.command(&format!("poll {id}")).fails(4, "no reply yet");

    hq.crash();
    shop.start();
    assert_eq!(hq.ok(&format!("poll {id} --timeout 1m")), "1 removed");
    hq.command(&format!("poll {failing} --timeout 1m")).fails(1, "no queue \"missing\"");
    shop.ok("send orders second");
    shop.crash();
    assert_eq!(hq.ok(&format!("poll {id}")), "1 removed");
    assert_eq!(hq.json("--on shop queue list --json")[0]["ready"], 1);
}

#[test]
fn command_that_is_too_old_or_cancelled_is_never_run() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("send orders kept");
    shop.stop_and_wait_until_noticed_by(&hq);
    let cancelled = hq.ok("--on shop --async queue purge orders");
    assert_eq!(hq.ok(&format!("cancel {cancelled}")), "cancelled");
    hq.command("--on shop --ttl 200ms queue purge orders").fails(5, "within its --ttl");
    shop.start();
    assert_eq!(hq.json("--on shop queue list --json")[0]["ready"], 1);
    assert_eq!((hq.count("dead"), shop.count("dead")), (0, 0));
}

#[test]
fn command_that_a_crash_interrupts_is_not_run_again() {
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    shop.ok("send orders unread");
    let id = hq.ok("--on shop --async drain");
    wait_until("the shop is draining", || shop.json("status --json")["draining"] == true);
    shop.crash();
    hq.command(&format!("poll {id} --timeout 1m")).fails(5, "may have been carried out");
    hq.command("--on shop drain --cancel").fails(0, "back in service");
}

#[test]
fn many_sites_answer_together_and_the_absent_ones_are_named() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shops = ["shop-1", "shop-2", "shop-3"].map(|name| mesh.invited_by(&hq, name, "--leaf"));
    hq.start();
    shops[..2].iter_mut().for_each(Site::start);
    ["shop-1", "shop-2"].iter().for_each(|shop| hq.wait_for_path(&[shop]));
    shops[1].ok("send orders one");

    let all = hq.command("--on Shop-* queue list").fails(0, "such as \"shop-3\", are left out").text();
    assert!(all.starts_with("== shop-1\nNo queue") && all.contains("== shop-2\nQUEUE"), "{all}");
    let sites = |answers: Value| {
        Value::from_iter(answers.as_array().unwrap().iter().map(|it| it["output"]["site"].clone()))
    };
    assert_eq!(sites(hq.json("--on all status --json")), json!(["hq", "shop-1", "shop-2"]));
    hq.ok("list set north shop-2");
    assert_eq!(sites(hq.json("--on hq,list:north status --json")), json!(["hq", "shop-2"]));
    hq.command("--on shop-1,shop-2 queue peek orders").fails(1, "failed at 1 of 2 sites");

    let partly =
        hq.command("--on shop-3,hq --timeout 2s status --json").fails(4, "of 2 sites have not answered");
    let absent = &serde_json::from_slice::<Value>(&partly.stdout).unwrap()[1];
    assert!(absent["site"] == "shop-3" && absent["exit"].is_null(), "{absent}");
    shops[2].start();
    assert_eq!(hq.json(&format!("poll {} --timeout 1m", absent["id"].as_str().unwrap()))["site"], "shop-3");

    hq.command("--on shpo-1 status").fails(1, "did you mean \"shop-1\"");
    hq.command("--on depot-* status").fails(1, "no site that has joined matches");
}

#[test]
fn only_admin_sites_may_command_and_a_site_can_opt_out() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut sites = [("support", "--admin"), ("north", "--can-invite"), ("shop", "")]
        .map(|(name, flags)| mesh.invited_by(&hq, name, flags));
    hq.start();
    sites.iter_mut().for_each(Site::start);
    let [support, north, shop] = &sites;
    support.wait_for_path(&["hq", "shop"]);

    assert_eq!(support.json("--on shop status --json")["site"], "shop");
    north.command("--on shop status").fails(5, "not an admin site");
    north.command("invite crook --admin --out").arg(north.scratch("crook")).fails(1, "only the mesh key");
    north.command("appoint north").fails(1, "mesh key");
    hq.ok("appoint north");
    wait_until("north is an admin site", || north.command("--on shop status").run().status == Some(0));

    shop.set("remote_admin = false");
    shop.ok("reload");
    hq.command("--on shop status").fails(5, "remote_admin = false");
    shop.wait_for_audit("refusal", "site hq", "waypost.admin.commands");

    let ordinary = support.scratch("ordinary");
    hq.command("invite support --replace --ordinary --out").arg(ordinary).ok();
    let members = hq.json("members --json");
    assert!(
        members.as_array().unwrap().iter().any(|it| it["site"] == "support" && it["admin"] == false),
        "{members}"
    );
}

#[test]
fn no_application_at_an_admin_site_can_send_or_read_an_order() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut shop, api) = (mesh.join("shop", &[]), hq.serve_http(""));
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    let id = hq.ok("--on shop --async token create till");
    hq.ok(&format!("poll {id} --timeout 1m"));

    let token = api.with_token(&hq.ok("token create app"));
    token.get(&format!("/v1/replies/{id}")).problem(403, "");
    token.get(&format!("/v1/commands/{id}")).problem(403, "http.token");
    token.post("/v1/on/shop", r#"["status"]"#).problem(403, "http.token");
    for command in [
        "call waypost.admin.commands@shop x",
        "send waypost.admin.config@shop x",
        "recv waypost.admin.commands",
    ] {
        assert_ne!(hq.command(command).run().status, Some(0), "{command}");
    }
    hq.command("call q@shop x --reply-to waypost.admin.config@hq").fails(5, "--on");

    let [plain, admin] = [("till", ""), ("laptop", "--admin")].map(|(name, flag)| {
        hq.command(&format!("invite {name} --client {flag} --out")).arg(hq.scratch(name)).ok();
        crate::harness::waypost("--on shop status --agent").arg(hq.scratch(name))
    });
    plain.fails(5, "invited with --admin");
    assert!(admin.ok().contains("shop"));
}

#[test]
fn remote_commands_are_no_shell_and_cannot_cut_the_site_off() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[&hq]);
    let (mut shop, api) = (mesh.join("shop", &[&relay]), hq.serve_http(""));
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    hq.wait_for_path(&["relay", "shop"]);

    let refused =
        ["serve q -- id", "check /etc/passwd", "backup out", "send q x", "recv q", "fleet apply f", "agent"];
    for command in refused {
        hq.command(&format!("--on shop {command}")).fails(2, "cannot be run from elsewhere");
    }
    // The site itself refuses them too, whatever the sender has checked.
    for command in refused.into_iter().chain(["status --dir /tmp", "--on hq status", "status --agent f"]) {
        let answer = api.post("/v1/on/shop", json!(Vec::from_iter(command.split(' '))).to_string()).json(200);
        assert_eq!((&answer["exit"], &answer["output"]), (&json!(2), &json!("")), "{command}");
    }
    hq.command("--on shop link pause relay").fails(1, "would cut this site off");
    hq.command("--on relay link pause hq").fails(1, "would cut this site off");
    assert_eq!(hq.ok("--on relay link pause shop"), "1 paused");
    assert_eq!(hq.ok("--on relay link resume shop"), "1 resumed");
    hq.command("--async status").fails(2, "only with --on");
}

#[test]
fn large_binary_output_arrives_whole_by_command_and_by_http() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut shop, api) = (mesh.join("shop", &[]), hq.serve_http(""));
    hq.start();
    let waiting = api.post("/v1/on/shop?timeout=0s", r#"["status", "--json"]"#).json(202);
    shop.start();
    let polled = api.get(&format!("/v1/commands/{}?timeout=1m", waiting["id"].as_str().unwrap())).json(200);
    assert!(
        polled["exit"] == 0 && polled["output"].as_str().unwrap().contains("\"site\":\"shop\""),
        "{polled}"
    );

    let body = random_bytes(1, 3 << 20);
    shop.send_file("scans", "scan.bin", &body);
    let listed = &hq.json("--on shop queue peek scans --json")[0];
    assert_eq!(listed["size"], body.len());
    let id = listed["id"].as_str().unwrap();
    assert!(hq.command(&format!("--on shop queue peek scans --body {id}")).run().stdout == body);
    let answer =
        api.post("/v1/on/shop", json!(["queue", "peek", "scans", "--body", id]).to_string()).json(200);
    assert_eq!((&answer["encoding"], answer["output"].as_str().unwrap().len()), (&json!("base64"), 4 << 20));
}

#[test]
fn named_token_runs_only_what_the_agent_allows_it() {
    let mut hq = Mesh::new().found("hq");
    let api = hq.serve_http("");
    hq.start();
    hq.ok("send orders one");
    let exit = |flags: &str, command: &str| {
        let name = format!("t{}", rand::random::<u32>());
        let token = api.with_token(&hq.ok(&format!("token create {name} {flags}")));
        token.post("/v1/on/hq", json!(Vec::from_iter(command.split(' '))).to_string()).json(200)["exit"]
            .clone()
    };
    assert_eq!(exit("--look", "queue list --health"), 0);
    for command in ["queue peek orders", "queue purge orders", "dead list"] {
        assert_eq!(exit("--look", command), 5, "{command}");
    }
    for command in ["token create more", "logs", "check", "reload", "fleet status"] {
        assert_eq!(exit("", command), 5, "{command}");
    }
    assert_ne!(exit("", "drain --timeout 0s"), 0);
    assert_eq!(hq.json("status --json")["draining"], false);
    assert_eq!((exit("", "queue purge orders"), hq.ready("orders")), (json!(0), 0));
}

#[test]
fn one_copy_of_a_dead_letter_or_only_the_matching_ones_can_be_retried() {
    let mut hq = Mesh::new().found("hq");
    let api = hq.serve_http("");
    hq.start();
    let id = hq.ok("send orders@oslo,rome,wien x --ttl 1ms");
    let rejected = dead_letter(&hq, "refunds", "y");
    hq.wait_for_count("dead", 4);

    assert_eq!(hq.json(&format!("dead show {id} --to orders@rome --json"))["to"], "orders@rome");
    assert_eq!(api.get(&format!("/v1/dead/{id}?to=orders@wien")).json(200)["to"], "orders@wien");
    let newest = hq.json("dead list --match EXPIRED --newest 2 --json");
    assert_eq!((&newest["total"], newest["newest"].as_array().unwrap().len()), (&json!(3), 2));
    assert_eq!(hq.ok(&format!("dead purge {id} --to orders@rome")), "1 removed");
    assert_eq!(api.post(&format!("/v1/dead/purge?id={id}&to=orders@wien"), "").json(200)["count"], 1);
    assert_eq!(hq.ok("dead retry --match refunds@"), "1 sent again");
    assert_eq!(hq.json("recv refunds --json")["id"], rejected);
    assert_eq!(
        hq.json("dead list --json").as_array().unwrap().iter().map(|it| &it["to"]).collect::<Vec<_>>(),
        ["orders@oslo"]
    );
}
