//! Tests the routes of the HTTP API, as a program in any language would use them.

use std::fs;
use std::thread;

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, Web, file_mode, random_bytes, wait_until};

/// Starts a single site with `config`, and with the TOML `keys` in its `[http]` table. Returns it with an API client.
pub(crate) fn site_with_api(config: &str, keys: &str) -> (Site, Web) {
    let mut site = Mesh::new().found("solo");
    site.configure(config);
    let api = site.serve_http(keys);
    site.start();
    (site, api)
}

fn text<'a>(value: &'a Value, key: &str) -> &'a str {
    value[key].as_str().unwrap()
}

fn bodies(messages: &Value) -> Vec<&str> {
    messages.as_array().unwrap().iter().map(|message| text(message, "body")).collect()
}

#[test]
fn init_creates_a_private_token_that_is_required_and_never_logged() {
    let (mut site, api) = (Mesh::new().blank("hq"), Web::reserve());
    site.ok(&format!("init --site hq --listen {} --http {}", site.address(), api.address()));
    let path = site.dir.join("http.token");
    assert_eq!(file_mode(&path), 0o600);
    let token = fs::read_to_string(path).unwrap();
    site.start();

    assert_eq!(api.get("/healthz").is(200).text(), "ok\n");
    assert_eq!(api.get("/v1/status").is(401).header("www-authenticate"), "Bearer realm=\"waypost\"");
    api.with_token(&token.trim()[1..]).post("/v1/send/q", "x").problem(401, "http.token");
    assert_eq!(api.with_token(token.trim()).get("/v1/status").json(200), site.json("status --json"));
    assert!(!site.log().contains(token.trim()) && !site.log().contains("without TLS"));
}

#[test]
fn request_and_reply_cross_sites_that_are_never_up_together() {
    let mut mesh = Mesh::new();
    let mut relay = mesh.found("relay");
    let (mut shop, mut hq) = (mesh.join("shop", &[]), mesh.join("hq", &[]));
    let (at_shop, at_hq) = (shop.serve_http(""), hq.serve_http(""));
    relay.start();
    shop.start();
    let traced = at_shop.with("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01");
    let call = traced.post("/v1/call/Orders@HQ?priority=high&header=unit%3Dcrate&ack=copied", "two");
    let (place, accepted) = (call.header("location").to_owned(), call.json(202));
    assert_eq!(place, format!("/v1/replies/{}", text(&accepted, "id")));
    assert!(accepted["warnings"][0].as_str().unwrap().contains("not on this site's map"));
    at_shop.get(&place).is(202);
    shop.kill();

    hq.start();
    let order = at_hq.post("/v1/queues/orders/receive?timeout=1m&lease=1m", "").json(200)[0].take();
    assert_eq!([&order["body"], &order["from"], &order["priority"]], ["two", "shop", "high"]);
    assert_eq!(order["headers"]["unit"], "crate");
    assert!(text(&order["headers"], "traceparent").contains("4bf92f35"));
    let reply = format!("/v1/leases/{}/reply?header=note%3Da,%0Ab", text(&order, "lease"));
    at_hq.post(&reply, b"\xff84").is(204);
    at_hq.post(&reply, "again").problem(409, "lapsed");
    relay.wait_for_count("in_transit", 1);
    hq.kill();

    shop.start();
    let reply = at_shop.get(&format!("{place}?timeout=1m")).is(200);
    assert_eq!((&reply.body[..], reply.header("waypost-header")), (&b"\xff84"[..], "note=a%2C%0Ab"));
    assert_eq!(at_shop.get(&place.replace("replies", "trace")).json(200)["state"], "replied");
    at_shop.request("DELETE", &place, "").is(204);
    at_shop.get(&place).problem(404, "no request");
}

#[test]
fn idempotency_key_stores_once_across_a_crash_and_refuses_another_body() {
    let (mut site, api) = site_with_api("", "");
    let keyed = api.with("idempotency-key", "invoice 7");
    let first = keyed.with("traceparent", "one span").post("/v1/send/pay", "84.00").json(202);
    site.crash();
    let again = keyed.with("traceparent", "another").post("/v1/send/pay", "84.00").json(202);
    assert_eq!((&again["id"], &again["duplicate"]), (&first["id"], &json!(true)));
    assert!(first.get("duplicate").is_none());
    assert_eq!(
        keyed.post("/v1/send/pay", "85.00").problem(409, text(&first, "id"))["kind"],
        "dedup-conflict"
    );
    assert_eq!(site.ready("pay"), 1);
}

#[test]
fn batch_is_sent_received_and_acknowledged_in_order() {
    let (site, api) = site_with_api("", "");
    let lines: Vec<_> = (0..3000).map(|number| format!("{number:0300}")).collect();
    let saved = format!("\u{feff}{}\r\n\r\n", lines.join("\r\n"));
    let ids = api.post("/v1/send/q?lines", saved).json(202)["ids"].take();
    let taken = api.post("/v1/queues/q/receive?count=5000", "").json(200);
    assert_eq!(bodies(&taken), lines);
    let all = |key| Value::from_iter(taken.as_array().unwrap().iter().map(|it| it[key].clone()));
    assert_eq!(all("id"), ids);

    api.post(&format!("/v1/leases/{}/nack", text(&taken[7], "lease")), "").is(204);
    assert_eq!(
        api.post("/v1/leases/ack", all("lease").to_string()).json(200),
        json!({ "lapsed": [taken[7]["lease"]] })
    );
    assert_eq!((site.ready("q"), site.leased("q")), (1, 0));
}

#[test]
fn partly_stored_batch_reports_the_stored_ids() {
    let (site, api) = site_with_api("[queue.small]\nmax_messages = 2", "");
    let refused = api.post("/v1/send/small?lines&timeout=50ms", "a\nb\nc\n");
    assert_eq!(refused.header("retry-after"), "1");
    assert_eq!(refused.problem(503, "is full")["ids"].as_array().unwrap().len(), 2);
    assert_eq!(site.ok("recv small --count 2"), "a\nb");
}

#[test]
fn long_poll_returns_the_first_message_and_its_lease_can_lapse() {
    let (site, api) = site_with_api("", "");
    assert_eq!(api.post("/v1/queues/other/receive", "").json(200), json!([]));
    let taken = thread::scope(|scope| {
        let poll = scope.spawn(|| api.post("/v1/queues/q/receive?timeout=1m&count=10&lease=1h", ""));
        wait_until("the poll has made its queue", || site.ok("queue list --json").contains("\"q\""));
        site.ok("send q late");
        poll.join().unwrap().json(200)
    });
    assert_eq!(bodies(&taken), ["late"]);
    let lease = text(&taken[0], "lease");
    api.post(&format!("/v1/leases/{lease}/extend?lease=1ms"), "").is(204);
    assert_eq!(api.post("/v1/queues/q/receive?timeout=1m", "").json(200)[0]["attempt"], 2);
    api.post(&format!("/v1/leases/{lease}/ack"), "").problem(409, "lapsed");
    api.get(&format!("/v1/leases/{lease}/body")).problem(409, "lapsed");
}

#[test]
fn follow_leases_at_most_count_messages_at_a_time() {
    let (site, api) = site_with_api("", "");
    api.post("/v1/send/q?lines", "a\nb\nc\nd").is(202);
    let mut events = api.events("/v1/queues/q/follow?count=2&lease=1h");
    let first = Value::from_iter(events.by_ref().take(2));
    assert_eq!((bodies(&first), site.ready("q")), (vec!["a", "b"], 2));
    api.post(&format!("/v1/leases/{}/ack", text(&first[0], "lease")), "").is(204);
    assert_eq!((text(&events.next().unwrap(), "body"), site.ready("q")), ("c", 1));
}

#[test]
fn topics_can_be_published_followed_subscribed_and_retained() {
    let (site, api) = site_with_api("", "");
    let mut events = api.events("/v1/subscribe/prices.%23?where=body.price%3C20");
    assert_eq!(api.request("PUT", "/v1/subscriptions/prices.*?queue=kept", "").json(200)["added"], true);
    api.post("/v1/publish/prices.milk?retain", r#"{"price":21}"#).is(202);
    api.post("/v1/publish/prices.tea", "{\n\"price\":9}").is(202);
    let event = events.next().unwrap();
    assert_eq!([&event["topic"], &event["body"]], ["prices.tea", "{\n\"price\":9}"]);
    assert_eq!(site.ready("kept"), 2);
    assert_eq!(bodies(&api.get("/v1/retained/prices.*").json(200)), [r#"{"price":21}"#]);
    assert_eq!(api.get("/v1/retained/prices.milk/body").is(200).text(), r#"{"price":21}"#);
    api.post("/v1/publish/prices.milk?retain&clear", "a body").is(400);
    api.post("/v1/publish/prices.milk?retain&clear", "").is(202);
    assert_eq!((api.get("/v1/retained/prices.*").json(200), site.ready("kept")), (json!([]), 2));

    assert_eq!(api.request("DELETE", "/v1/subscriptions/prices.*?queue=kept", "").json(200)["count"], 1);
    drop(events);
    wait_until("the stream's subscription has ended", || api.get("/v1/subscriptions").json(200) == json!([]));
}

#[test]
fn large_body_round_trips_and_refused_body_uses_no_space() {
    let (site, api) = site_with_api("", "");
    let (body, keyed) = (random_bytes(1, 5 << 20), api.with("idempotency-key", "k"));
    let id = keyed.post("/v1/call/files", &body).json(202)["id"].take();
    let stored = site.count("stored_bytes");
    assert_eq!(keyed.post("/v1/call/files", &body).json(202)["id"], id);
    api.post("/v1/send/files@nowhere?strict", &body).problem(404, "not on this site's map");
    site.wait_for_count("stored_bytes", stored);

    let message = api.post("/v1/queues/files/receive", "").json(200)[0].take();
    assert!(message["size"] == body.len() && message.get("body").is_none());
    let lease = format!("/v1/leases/{}", text(&message, "lease"));
    assert!(api.get(&format!("{lease}/body")).is(200).body == body);
    api.post(&format!("{lease}/reply"), random_bytes(2, 3 << 20)).is(204);
    assert!(
        api.get(&format!("/v1/replies/{}", id.as_str().unwrap())).is(200).body == random_bytes(2, 3 << 20)
    );
}

#[test]
fn transaction_is_all_or_nothing() {
    let (site, api) = site_with_api("", "");
    let request = site.ok("call orders two --async");
    let lease = api.post("/v1/queues/orders/receive", "").json(200)[0]["lease"].take();
    let commit = |options: Value| {
        let messages = json!([{ "send": "picking", "body": "/w==", "encoding": "base64" }, { "call": "billing", "body": "84", "options": options }]);
        api.post(
            "/v1/transactions",
            json!({ "replies": [{ "lease": lease, "body": "ok" }], "messages": messages }).to_string(),
        )
    };
    commit(json!({ "priorty": "high" })).problem(400, "did you mean \"priority\"");
    commit(json!({ "qos": "gold" })).problem(404, "no contract");
    assert_eq!((site.ready("picking"), site.leased("orders")), (0, 1));

    let ids = commit(json!({ "priority": "high", "strict": true })).json(200)["ids"].take();
    commit(json!({})).problem(409, "lapsed");
    assert_eq!((site.ok(&format!("poll {request}")), site.ready("picking")), ("ok".into(), 1));
    let bill = site.json("recv billing --json");
    assert_eq!(
        [&bill["id"], &bill["priority"], &bill["expects_reply"]],
        [&ids[1], &json!("high"), &json!(true)]
    );
    assert_eq!(site.command("recv picking").run().stdout, [0xff]);
}

#[test]
fn rejected_request_fails_its_caller_and_can_be_retried() {
    let (site, api) = site_with_api("", "");
    let id = site.ok("call q <b> --async");
    let lease = api.post("/v1/queues/q/receive", "").json(200)[0]["lease"].take();
    api.post(&format!("/v1/leases/{}/reject?reason=no+stock", lease.as_str().unwrap()), "").is(204);
    assert_eq!(api.get(&format!("/v1/replies/{id}")).problem(410, "no stock")["kind"], "rejected");
    assert_eq!(api.get("/v1/dead?queue=q").json(200)[0]["id"], id);
    let body = api.get(&format!("/v1/dead/{id}/body")).is(200);
    assert_eq!((&*body.text(), body.header("content-type")), ("<b>", "application/octet-stream"));

    api.post("/v1/dead/retry", "").problem(400, "say which");
    assert_eq!(api.post(&format!("/v1/dead/retry?id={id}"), "").json(200)["count"], 1);
    assert_eq!(bodies(&api.post("/v1/queues/q/receive?peek", "").json(200)), ["<b>"]);
    assert_eq!(api.request("DELETE", "/v1/queues/q", "").json(200)["count"], 1);
    let waiting = site.ok("send q@away x");
    assert_eq!(api.post(&format!("/v1/cancel/{waiting}"), "").json(200)["result"], "cancelled");
}

#[test]
fn invalid_request_is_explained_and_stores_nothing() {
    let (site, api) = site_with_api("", "");
    for (target, fragment) in [
        ("/v1/send/q?priorty=high", "did you mean \"priority\"?"),
        ("/v1/send/q?retain", "unknown parameter \"retain\""),
        ("/v1/send/q?priority=urgent", "\"priority\" is wrong: not a priority"),
        ("/v1/send/q?priority=low&priority=high", "priority"),
        ("/v1/send/q?ttl=", "is empty"),
        ("/v1/send/q?ttl=1s&delay=1h", "expire before it is due"),
        ("/v1/send/q?header=novalue", "NAME=VALUE"),
        ("/v1/send/a%20b@hq", "the queue's name is wrong"),
        ("/v1/send/%ff", "UTF-8"),
        ("/v1/call/q@all", "several"),
        ("/v1/queues/q@hq/receive", "its own site"),
        ("/v1/queues/q/receive?where=body.a+%3E", "character"),
        ("/v1/transactions", "not the JSON"),
    ] {
        api.post(target, "x").problem(400, fragment);
    }
    api.post("/v1/send/q", "").problem(400, "allow-empty");
    api.post("/v1/sned/q", "x").problem(404, "no such route");
    assert_eq!(api.get("/v1/send/q").is(405).header("allow"), "POST");
    assert_eq!(site.json("status --json")["queues"], json!([]));

    api.post("/v1/send/q?Allow_Empty=1&PRIORITY=High&ttl=2+hours", "").is(202);
    assert_eq!(site.json("recv q --json")["priority"], "high");
}
