//! Tests with the omniORB client and server of `ledger.idl`: data types, outages, crashes, oneways and forwarding.

use crate::harness::{Invocation, wait_until};
use crate::orb::{Line, VERSIONS, client};

#[test]
fn doubles_wide_strings_exceptions_and_fragments_work_in_every_version() {
    let line = Line::new("", "").started();
    for version in VERSIONS {
        let server = line.ledger();
        let proxy = line.proxy(&server.ior());
        // The last call is 1.6 MB each way, so it travels as a large message.
        let said = client(version, &proxy, "post:12.625 post:-20 doubled:1 doubled:1500 doubled:200000").ok();
        assert_eq!(said, "balance 12.625\noverdrawn ada 12.625\ndoubled\ndoubled\ndoubled\n", "in {version}");
        assert_eq!(server.calls(), ["post ada 12.625", "post ada -20"]);
        // omniORB supports wide strings only in GIOP 1.2. The result through the door must match that of a direct call.
        let texts = client(version, &proxy, "weigh greet weigh").ok();
        assert_eq!(texts, client(version, &server.ior(), "weigh greet weigh").ok(), "in {version}");
        assert!(texts.starts_with("7 bytes\n") && texts.contains("greeted") == (version == "1.2"), "{texts}");
    }
    assert_eq!(line.hq.count("dead"), 0);
}

#[test]
fn code_sets_reach_a_restarted_server() {
    for (version, steps, said) in
        [("1.1", "hold weigh", "7 bytes"), ("1.2", "hold weigh greet", "7 bytes\ngreeted")]
    {
        let line = Line::new("", "").started();
        let server = line.ledger();
        let caller = client(version, &line.proxy(&server.ior()), steps).spawn();
        server.wait_for_calls(1);
        drop(server);
        let _server = line.ledger();
        assert_eq!(caller.wait().ok(), format!("COMM_FAILURE MAYBE\n{said}\n"), "in {version}");
    }
}

#[test]
fn calls_wait_until_the_servers_site_is_up() {
    let mut line = Line::new("", "");
    let proxy = line.proxy(&line.ledger().ior());
    line.shop.start();
    let mut callers = VERSIONS.map(|version| client(version, &proxy, "post:0.5").spawn());
    line.shop.wait_for_count("outbox", 3);

    line.relay.start();
    line.hq.start();
    line.hq.agent().wait_for_stderr("Its messages wait");
    assert!(callers.iter_mut().all(|caller| caller.is_running()));
    let server = line.ledger();
    let mut said = callers.map(|caller| caller.wait().ok());
    said.sort();
    assert_eq!(said, ["balance 0.5\n", "balance 1\n", "balance 1.5\n"]);
    assert_eq!(server.calls().len(), 3);
}

#[test]
fn ticket_connects_client_and_server_that_are_never_up_together() {
    let mut line = Line::new("", "");
    let ior = line.ledger().ior();
    let tickets = VERSIONS.map(|version| (version, line.proxy(&format!("{ior} --ticket"))));
    line.shop.start();
    line.relay.start();
    for ((version, ticket), stored) in tickets.iter().zip(1..) {
        let _caller = client(version, ticket, "post:2.5").spawn();
        line.shop.wait_for_count("outbox", stored);
    }
    line.relay.wait_for_count("in_transit", 3);
    line.shop.kill();

    line.hq.start();
    let server = line.ledger();
    server.wait_for_calls(3);
    wait_until("the replies have left", || line.hq.count("outbox") == 3);
    drop(server);

    line.shop.start();
    for ((version, ticket), balance) in tickets.iter().zip(["2.5", "5", "7.5"]) {
        assert_eq!(
            client(version, ticket, "post:2.5 post:2.5").ok(),
            format!("balance {balance}\n").repeat(2)
        );
    }
    assert_eq!(client("1.1", &tickets[2].1, "post:2.5").ok(), "BAD_INV_ORDER MAYBE\n");
    assert_eq!((line.hq.ready("calls"), line.shop.count("outbox")), (0, 0));
}

#[test]
fn oneways_stay_in_order_across_workers_and_precede_the_next_call() {
    let line = Line::new("", "workers = 8").started();
    for version in VERSIONS {
        let server = line.ledger();
        let proxy = line.proxy(&server.ior());
        assert_eq!(client(version, &proxy, "notes:50 post:1").ok(), "balance 1\n");
        // This client exits while its oneways are still in the socket's buffer.
        client(version, &proxy, "notes:50").ok();
        server.wait_for_calls(101);
        let notes = || (0..50).map(|number| format!("note {number}"));
        assert_eq!(server.calls(), Vec::from_iter(notes().chain(["post ada 1".into()]).chain(notes())));
        wait_until("the last oneway is confirmed", || line.hq.leased("calls") == 0);
    }
}

#[test]
fn oneways_arrive_with_confirm_oneways_off() {
    let line = Line::new("", "confirm_oneways = false").started();
    let server = line.ledger();
    for version in VERSIONS {
        assert_eq!(client(version, &line.proxy(&server.ior()), "notes:5 doubled:1").ok(), "doubled\n");
    }
    server.wait_for_calls(15);
    assert_eq!(line.hq.count("dead"), 0);
}

#[test]
fn location_forward_to_a_longer_key_is_followed_at_the_servers_site() {
    let line = Line::new("", "").started();
    let server = line.ledger();
    let proxy = line.proxy(&server.old_ior());
    for (version, balance) in VERSIONS.into_iter().zip(["0.25", "0.5", "0.75"]) {
        assert_eq!(
            client(version, &proxy, "post:0.25 doubled:1500").ok(),
            format!("balance {balance}\ndoubled\n")
        );
    }
    assert_eq!(client("1.2", &proxy, "greet").ok(), "greeted\n");
}

#[test]
fn call_is_not_repeated_after_the_servers_agent_crashes() {
    let mut line = Line::new("", "").started();
    for (version, dead) in VERSIONS.into_iter().zip(1..) {
        let server = line.ledger();
        let caller = client(version, &line.proxy(&server.ior()), "hold post:1").spawn();
        server.wait_for_calls(1);
        line.hq.crash();
        assert_eq!(caller.wait().ok(), "COMM_FAILURE MAYBE\nbalance 1\n");
        assert_eq!((server.calls(), line.hq.count("dead")), (vec!["hold".into(), "post ada 1".into()], dead));
    }
}

#[test]
fn at_least_once_call_is_repeated_after_a_crash() {
    let mut line = Line::new("", "at_least_once = ['hold']").started();
    let server = line.ledger();
    let caller = client("1.2", &line.proxy(&server.ior()), "hold").spawn();
    server.wait_for_calls(1);
    line.hq.crash();
    assert_eq!(caller.wait().ok(), "held\n");
    assert_eq!(server.calls(), ["hold", "hold"]);
}

#[test]
fn ticketed_call_survives_a_crash_of_the_clients_agent() {
    let mut line = Line::new("", "");
    let ticket = line.proxy(&format!("{} --ticket", line.ledger().ior()));
    line.shop.start();
    let caller = client("1.2", &ticket, "post:3").spawn();
    line.shop.wait_for_count("outbox", 1);
    line.shop.kill();
    assert_eq!(caller.wait().ok(), "COMM_FAILURE MAYBE\n");

    let line = line.started();
    let server = line.ledger();
    assert_eq!(client("1.2", &ticket, "post:3").ok(), "balance 3\n");
    assert_eq!(server.calls(), ["post ada 3"]);
}

#[test]
fn concurrent_callers_each_get_their_own_replies() {
    let line = Line::new("", "workers = 16").started();
    let server = line.ledger();
    for sharing in
        ["-ORBmaxGIOPConnectionPerServer 75", "-ORBoneCallPerConnection 0 -ORBmaxGIOPConnectionPerServer 1"]
    {
        let times = client("1.2", &line.proxy(&server.ior()), &format!("measure 75 1 {sharing}")).ok();
        assert!(times.lines().count() >= 75);
    }
}

#[test]
fn proxy_reference_keeps_only_type_key_and_code_sets() {
    let line = Line::new("", "");
    let shown = Invocation::of("catior").arg(line.proxy(&line.ledger().ior())).ok();
    let profile = format!("IIOP 1.2 127.0.0.1 {} \"Ledger\"", line.door().port());
    for fragment in ["IDL:Bank/Ledger:1.0", &profile, "TAG_CODE_SETS", "UTF-16"] {
        assert!(shown.contains(fragment), "{fragment:?} is not in {shown}");
    }
    assert_eq!(shown.matches("TAG_").count(), 1, "{shown}");
}
