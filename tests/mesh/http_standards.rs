//! Tests that the HTTP API follows the standards for server-sent events, half-closed connections and headers.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::{Value, json};

use crate::harness::wait_until;
use crate::http::site_with_api;

const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

fn bodies(events: impl Iterator<Item = Value>) -> Vec<Value> {
    events.map(|event| event["body"].clone()).collect()
}

#[test]
fn subscription_resumes_from_last_event_id() {
    let (site, api) = site_with_api("", "");
    let mut first = api.events("/v1/subscribe/news");
    site.command("publish news --lines").stdin("a\nb\nc").ok();
    assert_eq!(first.next().unwrap()["body"], "a");
    let back = api.with("last-event-id", &first.last_id);
    drop(first);
    site.ok("publish news d");
    assert_eq!(bodies(back.events("/v1/subscribe/news").take(3)), ["b", "c", "d"]);

    let too_late = api.with("last-event-id", "1-1").events("/v1/subscribe/news").next().unwrap();
    assert!(too_late["detail"].as_str().unwrap().contains("missed"));
}

#[test]
fn peek_resumes_from_last_event_id_in_streams_and_queues() {
    let (site, api) = site_with_api("[queue.log]\nretention = '1h'", "");
    for (queue, target) in
        [("log", "/v1/queues/log/follow?peek&offset=start"), ("q", "/v1/queues/q/follow?peek")]
    {
        site.command(&format!("send {queue} --lines")).stdin("a\nb\nc").ok();
        let mut first = api.events(target);
        assert_eq!(bodies(first.by_ref().take(2)), ["a", "b"]);
        assert_eq!(bodies(api.with("last-event-id", &first.last_id).events(target).take(1)), ["c"]);
    }
}

#[test]
fn head_request_or_reconnection_does_not_move_a_group() {
    let (site, api) = site_with_api("[queue.log]\nretention = '1h'", "");
    site.command("send log --lines").stdin("a\nb").ok();
    assert_eq!(site.ok("recv log --group g"), "a");
    let target = "/v1/queues/log/follow?group=g&offset=start";
    assert_eq!(api.request("HEAD", target, "").is(200).header("content-type"), "text/event-stream");
    assert_eq!(bodies(api.with("last-event-id", "any").events(target).take(1)), ["b"]);
}

#[test]
fn half_closed_client_is_answered_and_closed_client_takes_no_message() {
    let (site, api) = site_with_api("", "");
    let ask = |line: &str| {
        let mut socket = TcpStream::connect(api.address()).unwrap();
        socket.write_all(format!("{}Content-Length: 1\r\n\r\nx", api.head(line)).as_bytes()).unwrap();
        socket
    };
    let answer = |mut socket: TcpStream, meanwhile: &dyn Fn()| {
        socket.shutdown(Shutdown::Write).unwrap();
        let mut text = vec![0];
        socket.read_exact(&mut text).unwrap();
        meanwhile();
        socket.read_to_end(&mut text).unwrap();
        String::from_utf8(text).unwrap()
    };
    assert!(answer(ask("POST /v1/send/first"), &|| ()).starts_with("HTTP/1.1 202"));
    let polled = answer(ask("POST /v1/queues/q/receive?timeout=1m"), &|| drop(site.ok("send q late")));
    assert!(polled.starts_with("HTTP/1.1 200") && polled.contains("late"), "{polled}");

    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", site.agent().id())).unwrap().count();
    let gone = ask("POST /v1/queues/other/receive?timeout=1h");
    wait_until("the long poll is waiting", || site.ok("status --json").contains("\"other\""));
    let before = descriptors();
    drop(gone);
    wait_until("the agent has closed the connection", || descriptors() < before);
    site.ok("send other kept");
    assert_eq!(site.ok("recv other"), "kept");
}

#[test]
fn send_keeps_content_type_and_valid_trace_context() {
    let (site, api) = site_with_api("", "");
    let caller = api.with("content-type", "text/csv").with("tracestate", "a=1");
    caller.with("traceparent", "junk").post("/v1/send/q", "x").is(202);
    assert_eq!(site.json("recv q --json")["headers"], json!({ "content-type": "text/csv" }));

    let place =
        caller.with("traceparent", TRACE).post("/v1/call/q", "x").is(202).header("location").to_owned();
    site.ok("recv q");
    let reply = api.get(&format!("{place}?timeout=1m")).is(200);
    assert_eq!([reply.header("traceparent"), reply.header("tracestate")], [TRACE, "a=1"]);
}

#[test]
fn quoted_and_bare_idempotency_keys_are_equal() {
    let (_site, api) = site_with_api("", "");
    let [bare, quoted] =
        ["k", "\"k\""].map(|key| api.with("idempotency-key", key).post("/v1/send/q", "x").json(202));
    assert_eq!((&quoted["id"], &quoted["duplicate"]), (&bare["id"], &json!(true)));
}

#[test]
fn look_only_token_reads_no_message_and_changes_nothing() {
    let (site, api) = site_with_api("", "");
    site.ok("send q secret");
    let looker = api.with_token(&site.ok("token create prometheus --look"));
    for route in ["/metrics?fleet=true", "/v1/status", "/v1/doctor", "/v1/links", "/v1/fleet", "/v1/routes"] {
        looker.get(route).is(200);
    }
    for route in ["/v1/send/q", "/v1/queues/q/receive?peek", "/v1/queues/q/purge", "/v1/dead/purge?all"] {
        looker.post(route, "x").problem(403, "--look");
    }
    ["/v1/dead", "/v1/retained/%23", "/v1/subscribe/%23"]
        .iter()
        .for_each(|route| drop(looker.get(route).is(403)));
    assert_eq!(site.ready("q"), 1);
}
