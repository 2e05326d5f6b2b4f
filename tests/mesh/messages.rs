//! Tests the input, output, errors and exit statuses of `send` and `recv`.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Mesh, Site, numbered, waypost};

const ID: &str = "solo-0000000000000007-1";
const LEASE: &str = "work.0000000000000007.2.0.1";

#[test]
fn body_is_delivered_byte_for_byte() {
    let site = Mesh::single();
    let body = b"\xEF\xBB\xBF\0\xFF\r\n\n";
    site.command("send Work@SOLO").stdin(body).ok();
    assert_eq!(site.command("recv WORK").run().stdout, body);

    site.command("send work --allow-empty").ok();
    site.ok("send work -5");
    assert_eq!(site.ok(r"recv work --count 2 --delimiter \0"), "\0-5\0");
}

#[test]
fn recv_json_describes_the_message() {
    let site = Mesh::single();
    let id = site.ok("send work héllo --priority HIGH --header unit=C --header sum=1+1=2");
    let expected = json!({
        "id": id, "from": "solo", "priority": "high", "headers": { "unit": "C", "sum": "1+1=2" },
        "attempt": 1, "encoding": "utf8", "body": "héllo",
    });
    let mut message = site.json("recv work --json");
    let sent = message.as_object_mut().unwrap().remove("sent").unwrap();
    assert!(sent.as_str().unwrap().parse::<jiff::Timestamp>().unwrap() <= jiff::Timestamp::now());
    assert_eq!(message, expected);

    for (body, flags, encoded) in [(&b"\xFF"[..], "", "/w=="), (b"hi", "--encoding base64", "aGk=")] {
        site.command("send work").stdin(body).ok();
        let message = site.json(&format!("recv work --json {flags}"));
        assert_eq!([&message["encoding"], &message["body"]], ["base64", encoded]);
    }
}

#[test]
fn lines_are_sent_as_they_are_read() {
    let site = Mesh::single();
    let mut sender = site.command("send work --lines").piped().spawn();
    let mut input = sender.input();
    input.write_all("\u{feff}one\r\n\r\ntw".as_bytes()).unwrap();
    sender.wait_for_lines(1);
    input.write_all(b"o").unwrap();
    drop(input);

    let ids = sender.wait().ok();
    for (id, body) in ids.lines().zip(["one", "two"]) {
        let message = site.json("recv work --json");
        assert_eq!([&message["id"], &message["body"]], [id, body]);
    }
    site.assert_empty("work");
}

#[test]
fn endless_line_is_refused_after_earlier_lines_are_sent() {
    let site = Mesh::single();
    let mut sender = site.command("send work --lines").piped().spawn();
    let mut input = sender.input();
    input.write_all(numbered(0..10).as_bytes()).unwrap();
    while input.write_all(&[b'x'; 4096]).is_ok() {}

    assert_eq!(sender.wait().fails(1, "line 11 is over the limit").text().lines().count(), 10);
    site.recv_numbered("work", 0..10);
    site.assert_empty("work");
}

/// Starts a single site whose queue `small` is limited to ten messages.
pub(crate) fn site_with_a_small_queue() -> Site {
    let mut site = Mesh::new().found("solo");
    site.configure("[queue.small]\nmax_messages = 10");
    site.start();
    site
}

#[test]
fn timed_out_send_stores_exactly_the_printed_ids() {
    let site = site_with_a_small_queue();
    let sender = site.command("send small --lines --timeout 100ms").stdin(numbered(0..5000));
    let refused = sender.fails(5, "stopped after storing 10 messages: queue \"small\" is full");
    assert_eq!(refused.stderr.matches("waiting for space").count(), 1);
    assert_eq!(refused.text().lines().count(), 10);

    site.recv_numbered("small", 0..10);
    site.assert_empty("small");
}

#[test]
fn timeout_while_the_agent_is_down_reports_an_unknown_outcome() {
    let mut site = site_with_a_small_queue();
    site.send_numbered("small", 0..10);
    let sender = site.command("send small more --timeout 2s").spawn();
    sender.wait_for_stderr("waiting for space");
    site.kill();
    sender.wait().fails(3, "the outcome is unknown");
}

#[test]
fn timeout_ends_the_wait_for_a_suspended_agent() {
    let site = Mesh::single();
    site.agent().signal(Signal::STOP);
    site.command("status --timeout 1s").fails(3, "suspended");
}

#[test]
fn recv_that_times_out_short_of_count_acknowledges_what_it_printed() {
    let site = Mesh::single();
    site.ok("send work only");
    assert_eq!(site.command("recv work --count 3 --timeout 50ms").fails(4, "after 1 of 3").text(), "only\n");
    assert_eq!(site.ok("recv work --follow --timeout 50ms"), "");
    site.assert_empty("work");
}

#[test]
fn send_to_an_unknown_site_warns() {
    let site = Mesh::single();
    let sent = site.command("send work@hg x").run();
    sent.ok();
    assert!(sent.stderr.contains("site \"hg\" is not on this site's map"), "{}", sent.stderr);
}

#[test]
fn invalid_input_gets_a_status_and_remedy_and_stores_nothing() {
    let site = Mesh::single();
    for (arguments, status, fragment) in [
        ("send @hq x", 2, "an address reads QUEUE@SITE"),
        ("send work@h/q x", 2, "use letters, digits"),
        ("send work x --priority urgent", 2, "use very-low, low"),
        ("send work x --header unit", 2, "NAME=VALUE"),
        ("send work x --header a=1 --header a=2", 2, "give it once"),
        ("send work x --lines", 2, "cannot be used with"),
        ("send work x --timeout soon", 2, "write it as 500ms"),
        ("send work@hq x --via a --avoid a", 2, "take it off the sites to avoid"),
        ("send work@hq x --via a,b --max-hops 2", 2, "at least 3 hops"),
        ("send work x --via a", 2, "leave the route options out"),
        ("send work", 1, "pass --allow-empty"),
        ("call work --lines", 2, "--async"),
        ("recv work@hq", 2, "leave out the @SITE"),
        ("recv work --count 0", 2, "--count"),
        ("recv work --count 2 --follow", 2, "cannot be used with"),
        ("recv work --encoding base64", 2, "--json"),
        ("recv work --delimiter ,", 2, "--count"),
        ("recv work --follow --json --delimiter ,", 2, "cannot be used with"),
        ("recv work --lease 8d", 2, "7 days at most"),
        ("serve work", 2, "COMMAND"),
        ("poll solo-7", 2, "give the whole id"),
        (&format!("poll {ID}"), 1, "poll where the call was made"),
        (&format!("ack {ID}"), 2, "not a lease"),
        (&format!("ack {LEASE}"), 5, "the lease has lapsed"),
        (&format!("reply {LEASE}"), 1, "the body is empty"),
    ] {
        assert_eq!(site.command(arguments).fails(status, fragment).text(), "");
    }
    site.command("send work --lines").stdin(vec![b'x'; (1 << 20) + 1]).fails(1, "1048576 bytes");
    assert_eq!((site.ready("work"), site.count("outbox")), (0, 0));
}

#[test]
fn every_command_reports_a_missing_agent() {
    let mut site = Mesh::single();
    site.kill();
    let by_id = [format!("poll {ID}"), format!("reply {LEASE} x")];
    let by_lease = ["ack", "nack", "extend"].map(|verdict| format!("{verdict} {LEASE}"));
    let plain = ["send work x", "call work x", "recv work", "serve work -- cat", "status", "routes"];
    for arguments in by_id.iter().chain(&by_lease).map(String::as_str).chain(plain) {
        site.command(arguments).fails(3, "start it with `waypost agent`");
    }
    waypost("status --dir").arg(site.scratch("nowhere")).fails(3, "solo.nowhere");
}

#[test]
fn long_folder_path_works_by_flag_or_environment() {
    let mut site = Mesh::new().found("solo");
    let deep = site.scratch(&"deep".repeat(60));
    std::fs::rename(&site.dir, &deep).unwrap();
    site.dir = deep;
    site.start();

    waypost("send work found --dir").arg(&site.dir).env("WAYPOST_DIR", site.scratch("nowhere")).ok();
    assert_eq!(waypost("recv work").env("WAYPOST_DIR", &site.dir).ok(), "found");
}
