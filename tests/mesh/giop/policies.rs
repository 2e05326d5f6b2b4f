//! Tests how a call's send options come from the door's config, from rules and from CORBA Messaging policies.

use std::time::{Duration, Instant, SystemTime};

use super::wire::{Call, Cdr, Doors, Peer};
use crate::harness::{Mesh, Port};

/// One second in CORBA's unit of time, which is 100 ns.
const SECOND: u64 = 10_000_000;

fn call(flags: u8, policies: &[(u32, Cdr)]) -> Vec<u8> {
    Call { flags, contexts: vec![(7, Cdr::encapsulation().list(policies))], ..Call::new(2, 2, "op") }
        .head()
        .end()
}

fn range(least: i16, most: i16) -> Cdr {
    Cdr::encapsulation().short(least).short(most)
}

fn short(number: i16) -> Cdr {
    Cdr::encapsulation().short(number)
}

fn span(steps: u64) -> Cdr {
    Cdr::encapsulation().long_long(steps)
}

fn date_in(seconds: i64) -> Cdr {
    let now = 122_192_928_000_000_000 + SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64 / 100;
    span(now.saturating_add_signed(seconds * SECOND as i64)).long(0).short(0).short(0)
}

#[test]
fn priority_comes_from_the_request_then_the_door_then_a_rule() {
    let rule = "[[rule]]\nmatch = 'calls'\npriority = 'very-low'";
    for (keys, usual) in [("", "very-low"), ("priority = 'low'", "low")] {
        let doors = Doors::new(&format!("to = 'calls'\n{keys}\n{rule}"), None);
        for (policies, priority) in [
            (vec![(99, Cdr::default())], usual),
            (vec![(25, range(-5, 5))], "normal"),
            (vec![(25, range(-9, -2))], "very-low"),
            (vec![(25, range(-1, -1)), (26, range(1, 9))], "high"),
            (vec![(25, range(100, 200))], "high"),
        ] {
            assert_eq!(doors.client().exchange(call(1, &policies)).status, 0);
            assert_eq!(doors.site.json("recv calls --json")["priority"], priority);
        }
    }
}

#[test]
fn unsatisfiable_policy_fails_with_completed_no() {
    let doors = Doors::new("to = 'calls@away'", None);
    for (policy, exception) in [
        ((28, date_in(-1)), "TIMEOUT 2 NO"),
        ((30, date_in(-1)), "TIMEOUT 2 NO"),
        ((31, span(SECOND / 10)), "TIMEOUT 2 NO"),
        ((33, range(0, 0)), "TRANSIENT 0 NO"),
        ((33, range(0, 1)), "TRANSIENT 0 NO"),
        ((33, range(3, 4)), "INV_POLICY 0 NO"),
        ((34, short(0)), "INV_POLICY 0 NO"),
        ((35, short(8)), "INV_POLICY 0 NO"),
        ((25, range(1, 0)), "INV_POLICY 0 NO"),
        ((31, Cdr::encapsulation()), "INV_POLICY 0 NO"),
    ] {
        let number = policy.0;
        assert_eq!(doors.client().exchange(call(3, &[policy])).exception(), exception, "policy {number}");
    }
    assert_eq!(doors.site.count("dead"), 1);
}

#[test]
fn policies_cannot_extend_the_doors_ttl_or_wait() {
    let ever = [(32, span(u64::MAX)), (33, range(0, 2))];
    let doors = Doors::new("to = 'calls@away'\nttl = '100ms'", None);
    assert_eq!(doors.client().exchange(call(3, &ever)).exception(), "TIMEOUT 2 NO");

    let doors = Doors::new("to = 'calls@away'\nwait = '100ms'", None);
    assert_eq!(doors.client().exchange(call(3, &ever)).exception(), "TIMEOUT 1 MAYBE");
    assert_eq!(doors.site.count("outbox"), 1);
}

#[test]
fn round_trip_timeout_applies_while_the_server_has_the_call() {
    let doors = Doors::both("", "");
    let mut client = doors.client();
    client.send(call(3, &[(32, span(2 * SECOND))]));
    let mut server = doors.server();
    server.receive();
    assert_eq!(client.receive().exception(), "TIMEOUT 1 MAYBE");
}

#[test]
fn call_that_expires_after_an_attempt_fails_with_completed_maybe() {
    let doors = Doors::new("to = 'calls'\nttl = '2s'", None);
    let mut client = doors.client();
    client.send(call(3, &[]));
    doors.site.ok("recv calls --lease 3s");
    assert_eq!(client.receive().exception(), "TIMEOUT 2 MAYBE");
}

#[test]
fn start_time_policies_delay_the_request_and_the_reply() {
    let doors = Doors::both("", "");
    doors.client().exchange(call(1, &[(27, date_in(3600))]));
    assert_eq!(doors.site.delayed("calls"), 1);

    let (mut client, start) = (doors.client(), Instant::now());
    client.send(call(3, &[(29, date_in(1))]));
    doors.server().serve();
    assert_eq!(client.receive().status, 0);
    assert!(start.elapsed() > Duration::from_millis(900));
}

#[test]
fn oneways_and_the_next_call_are_ordered_unless_a_policy_overrides() {
    let doors = Doors::new("to = 'calls'", None);
    let mut client = doors.client();
    for (flags, order, is_ordered) in [
        (3, None, false),
        (0, None, true),
        (3, None, true),
        (3, None, false),
        (3, Some(2), true),
        (0, Some(1), false),
    ] {
        client.send(call(flags, &Vec::from_iter(order.map(|bits| (35, short(bits))))));
        assert_eq!(
            doors.site.json("recv calls --json")["order_key"].is_string(),
            is_ordered,
            "{flags} {order:?}"
        );
    }
}

#[test]
fn routing_and_hop_policies_are_checked_against_the_map() {
    let [far, _relay, mut near] = Mesh::line(["far", "relay", "near"]);
    let port = Port::reserve();
    near.configure(&format!("[[giop]]\nlisten = '{}'\nto = 'calls@far'", port.address()));
    near.restart();
    near.wait_for_path(&["relay", "far"]);
    let mut client = Peer::to(port.address());

    assert_eq!(client.exchange(call(1, &[(33, range(0, 0))])).exception(), "TRANSIENT 0 NO");
    for policy in [(34, short(1)), (34, short(2)), (33, range(1, 1))] {
        assert_eq!(client.exchange(call(1, &[policy, (35, short(1))])).status, 0);
    }
    far.wait_for_ready("calls", 2);
    near.wait_for_count("outbox", 1);
}
