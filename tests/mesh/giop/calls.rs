//! Tests calls that pass through a client-side door and a server-side door.

use super::wire::{CANCEL, CLOSE, Call, Cdr, Doors, ERROR, FRAGMENT, LOCATE, REQUEST, profile, reply};
use crate::harness::wait_until;

const EIGHT_BYTES: u64 = 0x0102_0304_0506_0708;

#[test]
fn big_endian_call_and_reply_work_in_every_version() {
    let doors = Doors::both("", "");
    let mut client = doors.client();
    for minor in 0..3 {
        client.send(Call::new(minor, 77, "add").head().long_long(EIGHT_BYTES).end());
        let mut server = doors.server();
        let mut call = server.receive();
        assert_eq!((call.minor(), &*call.operation, &*call.key), (minor, "add", &b"key"[..]));
        assert_eq!(call.long_long(), EIGHT_BYTES);
        server.send(reply(minor, call.id, 1).long_long(5).end());
        let mut answer = client.receive();
        assert_eq!((answer.minor(), answer.id, answer.status, answer.long_long()), (minor, 77, 1, 5));
    }
    wait_until("the replies are forgotten", || doors.site.ok("replies list --json") == "[]");
}

#[test]
fn door_answers_locate_is_a_and_non_existent_without_a_server() {
    let doors = Doors::new("to = 'calls@away'\ntype_ids = ['IDL:A:1.0']", None);
    let mut client = doors.client();
    for minor in 0..3 {
        let locate = Cdr::message(minor, LOCATE).long(4);
        let mut here =
            client.exchange(if minor == 2 { locate.short(0) } else { locate }.octets(b"key").end());
        assert_eq!((here.kind(), here.minor(), here.long(), here.long()), (4, minor, 4, 1));
        for known in ["IDL:A:1.0", "IDL:omg.org/CORBA/Object:1.0"] {
            assert_eq!(
                client.exchange(Call::new(minor, 6, "_is_a").head().string(known).end()).take(1, 1),
                [1]
            );
        }
        assert_eq!(client.exchange(Call::new(minor, 8, "_non_existent").head().end()).take(1, 1), [0]);
    }
    assert_eq!(doors.site.count("outbox"), 0);
}

#[test]
fn target_may_be_a_profile_or_a_whole_reference() {
    let doors = Doors::both("", "");
    let (mut client, iiop) = (doors.client(), profile("door", 1, b"inner"));
    let call = |target: &dyn Fn(Cdr) -> Cdr| {
        target(Cdr::message(2, REQUEST).long(2).raw(&[3, 0, 0, 0]))
            .string("op")
            .long(0)
            .long_long(EIGHT_BYTES)
            .end()
    };
    assert_eq!(client.exchange(call(&|head| head.short(1).long(99).octets(b"?"))).status, 5);
    client.send(call(&|head| head.short(1).long(0).octets(&iiop.0)));
    client.send(call(&|head| {
        head.short(2).long(1).string("").list(&[(99, Cdr::default()), (0, iiop.clone())])
    }));
    let mut server = doors.server();
    for mut received in [server.serve(), server.serve()] {
        assert_eq!((received.long_long(), &*received.key), (EIGHT_BYTES, &b"inner"[..]));
    }
}

#[test]
fn code_sets_are_remembered_from_a_call_that_the_door_answers() {
    let (doors, sets) = (Doors::both("", ""), Cdr::encapsulation().long(0x0501_0001).long(0x0001_0109));
    let mut client = doors.client();
    client.exchange(Call { contexts: vec![(1, sets)], ..Call::new(2, 2, "_non_existent") }.head().end());
    client.send(
        Call { contexts: vec![(5, Cdr::encapsulation().long(0))], ..Call::new(2, 4, "op") }.head().end(),
    );

    let mut server = doors.server();
    let (opener, call) = (server.serve(), server.serve());
    assert_eq!(opener.contexts, [(1, vec![0, 0, 0, 0, 5, 1, 0, 1, 0, 1, 1, 9])]);
    assert_eq!((&*opener.operation, &*call.operation, call.contexts.len()), ("_non_existent", "op", 0));

    // A client that has named no code sets must get a different connection to the server.
    let mut other = doors.client();
    other.send(Call::new(2, 2, "plain").head().end());
    assert_eq!(doors.server().serve().operation, "plain");
}

#[test]
fn interleaved_fragments_are_joined_and_replies_may_overtake() {
    let doors = Doors::both("", "workers = 2");
    let mut client = doors.client();
    let rest = |id: u32| Cdr::message(2, FRAGMENT).long(id).long_long(id.into());
    let pieces = [2, 4, 6].map(|id| Call::new(2, id, "op").head().long_long(1).more()).concat();
    let cancel = Cdr::message(2, CANCEL).long(6).end();
    // The messages are written one byte at a time.
    [pieces, rest(4).more(), cancel, rest(2).end(), rest(4).end()]
        .concat()
        .chunks(1)
        .for_each(|byte| client.send(byte));

    let mut servers = [doors.server(), doors.server()].map(|mut server| (server.receive(), server));
    servers.sort_by_key(|(call, _)| std::cmp::Reverse(call.bytes.len()));
    for ((mut call, mut server), id) in servers.into_iter().zip([4, 2]) {
        assert_eq!((call.bytes[6], call.long_long(), call.long_long()), (0, 1, id.into()));
        server.send(
            [reply(2, call.id, 0).more(), Cdr::message(2, FRAGMENT).long(call.id).long_long(9).end()]
                .concat(),
        );
        let mut answer = client.receive();
        assert_eq!((answer.id, answer.long_long()), (id, 9));
    }
}

#[test]
fn giop_1_1_fragments_keep_their_boundaries() {
    let doors = Doors::both("", "");
    let (mut client, rest) = (doors.client(), Cdr::message(1, FRAGMENT).long_long(EIGHT_BYTES).end());
    client.send([Call::new(1, 2, "op").head().raw(b"odd").more(), rest.clone()].concat());
    let mut server = doors.server();
    let mut call = server.receive();
    assert_eq!((call.bytes[6], call.take(1, 3), server.receive().bytes), (2, &b"odd"[..], rest.clone()));
    server.send([reply(1, call.id, 0).more(), rest.clone()].concat());
    assert_eq!((client.receive().id, client.receive().bytes), (2, rest));
}

#[test]
fn location_forward_keeps_arguments_and_goes_only_to_allowed_hosts() {
    let doors = Doors::both("", "");
    let (mut client, port) = (doors.client(), doors.server_address().port());
    let forward =
        |minor, id, host, key| reply(minor, id, 3).string("").list(&[(0, profile(host, port, key))]).end();
    for minor in 0..3 {
        let call = Call::new(minor, 2, "op").head().long_long(EIGHT_BYTES).end();
        client.send(&call);
        let mut server = doors.server();
        let id = server.receive().id;
        server.send(forward(minor, id, "127.0.0.1", b"longer"));
        let mut again = server.serve();
        assert_eq!(
            (again.long_long(), &*again.key, client.receive().status),
            (EIGHT_BYTES, &b"longer"[..], 0)
        );

        for (host, times) in [("elsewhere.invalid", 1), ("127.0.0.1", 5)] {
            client.send(&call);
            for _ in 0..times {
                let id = server.receive().id;
                server.send(forward(minor, id, host, b"key"));
            }
            assert_eq!(client.receive().exception(), "TRANSIENT 0 NO");
        }
    }
    assert!(doors.site.ok("dead list --json").contains("forward_hosts"));
}

#[test]
fn call_is_resent_only_if_the_server_says_it_did_not_run() {
    let doors = Doors::both("", "timeout = '2s'");
    let (mut client, call) = (doors.client(), Call::new(2, 2, "pay").head().end());
    client.send(&call);
    let mut server = doors.server();
    server.receive();
    server.send(Cdr::message(2, CLOSE).end());
    let mut server = doors.server();
    server.serve();
    assert_eq!(client.receive().status, 0);

    let bad_responses =
        [Cdr::message(2, ERROR).end(), reply(2, 999, 0).end(), b"nonsense".to_vec(), Vec::new()];
    for (bad_response, dead) in bad_responses.into_iter().zip(1..) {
        client.send(&call);
        if dead > 1 {
            server = doors.server();
        }
        server.receive();
        server.send(bad_response);
        assert_eq!(
            (client.receive().exception(), doors.site.count("dead")),
            ("COMM_FAILURE 0 MAYBE".into(), dead)
        );
    }
}

#[test]
fn oneway_waits_while_the_server_raises_transient() {
    let doors = Doors::both("", "");
    let mut client = doors.client();
    client.send(Call { flags: 0, ..Call::new(2, 2, "note") }.head().end());
    let mut server = doors.server();
    let id = server.receive().id;
    server.send(reply(2, id, 2).string("IDL:omg.org/CORBA/TRANSIENT:1.0").long(0).long(1).end());
    doors.site.wait_for_problem("door-outage", "raised TRANSIENT");

    server.serve();
    doors.site.wait_for_no_problem("door-outage");
    assert_eq!(doors.site.count("dead"), 0);
}

#[test]
fn forwarded_clients_get_an_exception_that_they_will_not_retry() {
    let doors = Doors::both("forwarded_clients = true", "");
    let mut client = doors.client();
    client.send(Call::new(2, 2, "pay").head().end());
    doors.server().receive();
    assert_eq!(client.receive().exception(), "UNKNOWN 0 MAYBE");
}

#[test]
fn oneway_is_confirmed_by_the_server_and_failure_is_a_dead_letter() {
    let doors = Doors::both("", "");
    let mut client = doors.client();
    client.send(Call { flags: 0, ..Call::new(2, 2, "first") }.head().end());
    let receipt = client.exchange(Call { flags: 1, ..Call::new(2, 4, "second") }.head().end());
    assert_eq!((receipt.id, receipt.status), (4, 0));

    let mut server = doors.server();
    let (first, second) = (server.serve(), server.receive());
    assert_eq!(
        [(&*first.operation, first.status), (&*second.operation, second.status)],
        [("first", 3), ("second", 3)]
    );
    server.send(reply(2, second.id, 2).string("IDL:omg.org/CORBA/MARSHAL:1.0").long(0).long(1).end());
    doors.site.wait_for_count("dead", 1);
    assert!(doors.site.ok("dead list --json").contains("the server raised MARSHAL"));
}

#[test]
fn only_cancel_withdraws_a_call_and_closing_door_invites_no_retry() {
    let mut doors = Doors::new("to = 'calls@away'", None);
    let [mut cancels, mut leaves, mut stays] = [(); 3].map(|()| doors.client());
    for client in [&mut cancels, &mut leaves, &mut stays] {
        client.send(Call::new(2, 2, "op").head().end());
    }
    doors.site.wait_for_count("outbox", 3);
    leaves.send(Cdr::message(2, CLOSE).end());
    assert!(leaves.is_closed());
    cancels.send(Cdr::message(2, CANCEL).long(2).end());
    wait_until("one call is withdrawn", || {
        doors.site.json("replies list --json").as_array().unwrap().len() == 2
    });

    doors.site.stop();
    assert_eq!(stays.receive().exception(), "TIMEOUT 1 MAYBE");
    assert!(stays.is_closed() && cancels.is_closed());
}

#[test]
fn doors_reject_invalid_giop_from_the_mesh() {
    let doors = Doors::both("", "");
    let two_calls = Call::new(2, 2, "op").head().end().repeat(2);
    for body in [&b"no GIOP"[..], &two_calls, &reply(2, 2, 0).end()] {
        doors.site.command("call calls").stdin(body).fails(5, "not carried out");
    }
    let disguised = doors.site.command("call calls --header giop.operation=_is_a");
    disguised.stdin(Call::new(2, 2, "pay").head().end()).fails(5, "another operation");

    let doors = Doors::new("to = 'calls'", None);
    let mut client = doors.client();
    for body in [b"no GIOP".to_vec(), reply(2, 2, 3).end()] {
        client.send(Call::new(2, 2, "op").head().end());
        let lease = doors.site.recv_lease("calls --lease 1m --json");
        doors.site.command(&format!("reply {lease}")).stdin(body).ok();
        assert_eq!(client.receive().exception(), "UNKNOWN 0 MAYBE");
    }
}
