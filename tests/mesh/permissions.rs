//! Tests the permissions of sites, tokens and remote clients, and the audit log.

use std::fs;

use crate::harness::{Mesh, Site, file_mode, waypost};
use crate::http::site_with_api;

impl Site {
    fn reconfigure(&self, toml: &str) {
        self.configure(toml);
        self.ok("reload");
    }
}

#[test]
fn queue_allow_from_checks_the_origin_and_tells_a_refused_sender() {
    let [hq, relay, shop] = Mesh::line(["hq", "relay", "shop-1"]);
    hq.reconfigure("[queue.payments]\nallow_from = ['Shop-*']\n[queue.pay]\nalias = 'payments'\n[queue.relayed]\nallow_from = ['relay']");
    shop.ok("send payments@hq allowed");
    assert_eq!(hq.ok("recv payments"), "allowed");

    shop.command("send relayed@hq x --ack delivered").fails(5, "allow_from");
    relay.command("call pay@hq x").fails(5, "allow_from");
    hq.command("send payments x").fails(5, "allow_from");
    assert_eq!(shop.json("dead list --json")[0]["failure"], "not-allowed");
    hq.wait_for_audit("refusal", "site shop-1", "relayed");

    // A reply address cannot be used to bypass `allow_from`.
    let _server = shop.command("serve echo -- cat").spawn();
    relay.ok("call echo@shop-1 x --reply-to payments@hq");
    hq.wait_for_audit("refusal", "site shop-1", "payments");
    ["payments", "relayed"].into_iter().for_each(|queue| hq.assert_empty(queue));
}

#[test]
fn queue_with_a_table_of_its_own_keeps_the_restrictions_of_a_pattern() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    hq.reconfigure("[queue.'*']\nallow_from = ['hq']\naudit = true\n[queue.payments]\nmax_attempts = 5");
    shop.command("send payments@hq x --ack delivered").fails(5, "allow_from");
    let id = hq.ok("send payments own");
    assert_eq!(hq.ok("recv payments"), "own");
    hq.wait_for_audit("delivery", "local", &id);
}

#[test]
fn leaves_are_kept_apart_until_their_configs_name_each_other() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut oslo, mut rome) = (mesh.leaf("oslo", &hq, &hq), mesh.leaf("rome", &hq, &hq));
    rome.configure(
        "[queue.credit]\nservice = true\nallow_from = ['*']\n[[subscription]]\npattern = '#'\nqueue = 'all'",
    );
    [&mut hq, &mut oslo, &mut rome].into_iter().for_each(Site::start);
    oslo.wait_for_advertised(1, "subscriptions");

    oslo.command("send payments@rome x --ack delivered").fails(5, "allow_from");
    let advice =
        r#"at rome, list "oslo" and every other sending site in allow_from under [queue."payments"]"#;
    assert!(oslo.ok("dead list").contains(advice));
    assert!(
        oslo.command("publish sales.tea 1").run().stderr.contains(r#"in allow_to under [topic."sales.tea"]"#)
    );
    assert!(oslo.command("send credit@any 1").run().stderr.contains(r#"under [queue."credit"]"#));
    oslo.ok("send credit@rome 2 --ack delivered");
    assert_eq!((rome.recv_all("credit"), rome.ready("all")), ("2".into(), 0));

    rome.reconfigure("[queue.payments]\nallow_from = ['oslo']\n[topic.'sales.#']\nallow_from = ['oslo']");
    oslo.reconfigure("[queue.credit]\nallow_to = ['rome']\n[topic.'sales.#']\nallow_to = ['rome']");
    oslo.ok("dead retry --all");
    oslo.ok("publish sales.tea 3");
    assert_eq!(["payments", "credit", "all"].map(|queue| rome.ok(&format!("recv {queue}"))), ["x", "1", "3"]);
    oslo.command("send credit@hq 4").fails(5, "allow_to");
}

#[test]
fn relay_only_site_carries_messages_and_has_none_of_its_own() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut carrier = mesh.invited_by(&hq, "carrier", "--relay-only");
    let mut shop = mesh.leaf("shop", &hq, &carrier);
    [&mut hq, &mut carrier, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["carrier", "hq"]);
    hq.wait_for_path(&["carrier", "shop"]);
    shop.ok("send sales@hq 12");
    assert_eq!(hq.ok("recv sales"), "12");

    let own = ["send sales@hq 1", "send sales 1", "publish news 1", "recv sales"];
    for command in own.into_iter().chain(["subscription add # --queue all"]) {
        carrier.command(command).fails(5, "\"carrier\" was invited with --relay-only");
    }
    for command in ["send q@carrier 1", "call q@hq 1 --reply-to q@carrier", "outbox redirect typo carrier"] {
        shop.command(command).fails(5, "\"carrier\" was invited with --relay-only");
    }
    assert_eq!(carrier.ok("sites --health").matches("--relay-only may not ask").count(), 2);

    let till = hq.scratch("till");
    hq.command(&format!("invite till --client --peer {} --out", carrier.address())).arg(&till).ok();
    waypost("status --agent").arg(&till).fails(1, "may not serve clients");
    carrier.configure("[queue.credit]\nservice = true");
    carrier.command("check").fails(1, "has a `queue` table");
}

#[test]
fn service_serves_only_allowed_sites() {
    let [hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.reconfigure("[queue.rates]\nservice = true\nallow_from = ['shop']");
    let _server = hq.command("serve rates -- tr a-z A-Z").spawn();
    assert_eq!(shop.ok("call rates@any eur"), "EUR");
    relay.command("call rates@any eur").fails(5, "allow_from");
}

#[test]
fn topic_is_limited_to_allowed_publishers_and_subscribers() {
    let [hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.reconfigure("[topic.'prices.#']\nallow_to = ['shop']");
    shop.reconfigure("[topic.'prices.#']\nallow_from = ['hq']");
    for site in [&relay, &shop] {
        site.ok("subscription add # --queue all");
    }
    for site in [&hq, &relay] {
        crate::harness::wait_until("the subscriptions are known", || {
            site.ok("sites --json").matches('#').count() == 2
        });
    }
    hq.ok("publish prices.tea secret --retain");
    hq.ok("publish news open");
    assert_eq!([shop.ok("recv all"), shop.ok("recv all"), relay.ok("recv all")], ["secret", "open", "open"]);

    relay.ok("subscription add prices.tea --queue late");
    relay.ok("publish prices.tea false");
    relay.wait_for_count("dead", 1);
    shop.assert_empty("all");
    assert_eq!(relay.ok("recv late"), "false");
    relay.assert_empty("late");
}

#[test]
fn limited_token_is_confined_to_its_patterns() {
    let (site, owner) = site_with_api("", "");
    let token = site.ok("token create till --send sales-* --send echo --recv prices");
    let till = owner.with_token(&token);
    till.post("/v1/send/sales-north", "x").is(202);
    till.post("/v1/send/payroll", "x").problem(403, "--send");
    till.post("/v1/call/echo?reply_to=payroll", "x").problem(403, "--send");
    till.post("/v1/queues/sales-north/receive", "").problem(403, "--recv");
    till.get("/v1/status").is(403);
    site.ok("send prices 12");
    assert_eq!(till.post("/v1/queues/prices/receive", "").json(200)[0]["body"], "12");

    let [own, other] =
        [&till, &owner].map(|api| api.post("/v1/call/echo", "x").header("location").to_owned());
    till.get(&own).is(202);
    till.get(&other).problem(403, "did not send");
    site.wait_for_audit("refusal", "token till", "payroll");

    let mut stream = till.events("/v1/queues/prices/follow");
    assert!(site.ok("token list").contains("sales-*"));
    site.ok("token revoke till");
    assert!(stream.all(|event| event.get("body").is_none()), "a revoked token got a message");
    till.post("/v1/send/sales-north", "x").is(401);
    for file in ["tokens", "audit.log"].map(|name| site.dir.join(name)) {
        assert!(!fs::read_to_string(&file).unwrap().contains(&token));
        assert_eq!(file_mode(&file), 0o600);
    }
}

#[test]
fn limited_credentials_are_confined_to_their_patterns() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let file = hq.scratch("client");
    hq.command("invite till --client --send sales@shop --recv prices.* --out").arg(&file).ok();
    let till = |arguments: &str| waypost(arguments).arg("--agent").arg(&file);
    let _server = shop.command("serve sales -- tr a-z A-Z").spawn();
    assert_eq!(till("call sales@shop tea").ok(), "TEA");
    hq.ok("publish prices.tea 12 --retain");
    assert_eq!(till("subscribe prices.tea --count 1").ok().trim(), "12");

    let other = hq.ok("call sales@shop x --async");
    for refused in [
        "send sales x",
        "send sales@all x",
        "publish prices.tea 0",
        "subscribe #",
        "recv sales",
        "queue purge prices.x",
        "dead list",
        &format!("poll {other}"),
    ] {
        till(refused).fails(5, "may not");
    }
}

#[test]
fn audit_log_records_actions_and_audited_deliveries() {
    let site = Mesh::single();
    site.reconfigure("[queue.payments]\naudit = true");
    let ids = ["payments", "notes"].map(|queue| site.ok(&format!("send {queue} secret-body")));
    for queue in ["payments", "notes"] {
        site.ok(&format!("recv {queue}"));
    }
    site.ok("queue purge notes");

    site.wait_for_audit("action", "local", "reload");
    site.wait_for_audit("delivery", "local", &ids[0]);
    site.wait_for_audit("action", "local", "queue purge notes");
    let log = fs::read_to_string(site.dir.join("audit.log")).unwrap();
    assert!(!log.contains(&ids[1]) && !log.contains("secret-body"), "{log}");
}
