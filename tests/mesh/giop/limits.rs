//! Tests GIOP messages that are malformed or exceed a limit.

use super::wire::{CANCEL, Call, Cdr, Doors, ERROR, FRAGMENT, REQUEST, reply};

#[test]
fn malformed_message_gets_an_error_and_affects_no_other_connection() {
    let doors = Doors::both("", "");
    let mut bystander = doors.client();
    bystander.send(Call::new(2, 2, "op").head().end());
    let mut server = doors.server();
    let waiting = server.receive();

    let call = |minor| Call::new(minor, 2, "op");
    let cases = [
        b"GET /\r\n".to_vec(),
        b"GIOP\x02\x00\x00\x00\0\0\0\0".to_vec(),
        b"GIOP\x01\x03\x00\x00\0\0\0\0".to_vec(),
        b"GIOP\x01\x02\x00\x00\xff\xff\xff\xff".to_vec(),
        Cdr::message(2, 8).end(),
        Cdr::message(2, REQUEST).end(),
        Cdr::message(2, CANCEL).end(),
        Cdr::message(1, REQUEST).long(u32::MAX).end(),
        Cdr::message(2, REQUEST).long(2).long(0).short(0).long(u32::MAX).end(),
        Cdr::message(2, REQUEST).long(2).long(0).short(3).long(0).end(),
        Cdr::message(2, FRAGMENT).long(2).end(),
        reply(2, 2, 0).end(),
        call(0).head().more(),
        call(2).head().raw(b"odd").more(),
        call(2).head().more().repeat(2),
        [call(1).head().more(), Cdr::message(2, FRAGMENT).long(2).end()].concat(),
        (0..257).flat_map(|id| Call::new(2, id, "op").head().more()).collect(),
        Call { key: vec![1; 4097], ..call(2) }.head().end(),
        Call { contexts: vec![(9, Cdr::default()); 257], ..call(2) }.head().end(),
        Call { contexts: vec![(1, Cdr::encapsulation())], ..call(2) }.head().end(),
    ];
    for (number, bytes) in cases.into_iter().enumerate() {
        let mut client = doors.client();
        assert_eq!(client.exchange(bytes).kind(), ERROR, "case {number}");
        assert!(client.is_closed(), "case {number}");
    }
    server.send(reply(2, waiting.id, 0).end());
    assert_eq!((bystander.receive().status, doors.site.ready("calls")), (0, 0));
}

#[test]
fn oversized_request_is_refused_and_its_connection_stays_open() {
    let doors = Doors::both("max_body = '100KiB'", "max_body = '200KiB'");
    let (mut client, fragment) = (doors.client(), Cdr::message(2, FRAGMENT).long(4).raw(&[0; 8000]));
    assert_eq!(
        client.exchange(Call::new(0, 2, "op").head().raw(&[0; 200_000]).end()).exception(),
        "IMP_LIMIT 0 NO"
    );
    let pieces = [Call::new(2, 4, "op").head().more(), fragment.clone().more().repeat(2000), fragment.end()];
    assert_eq!(client.exchange(pieces.concat()).exception(), "IMP_LIMIT 0 NO");

    client.send(Call::new(2, 6, "small").head().end());
    let mut server = doors.server();
    for (size, exception) in [(150_000, "IMP_LIMIT 0 MAYBE"), (210_000, "COMM_FAILURE 0 MAYBE")] {
        let call = server.receive();
        assert_eq!(call.operation, "small");
        // The door may close the connection before the write is complete.
        let _ = std::io::Write::write_all(&mut server.0, &reply(2, call.id, 0).raw(&vec![0; size]).end());
        assert_eq!(client.receive().exception(), exception);
        client.send(Call::new(2, 6, "small").head().end());
    }
}

#[test]
fn stalled_large_messages_use_bounded_memory_and_block_no_small_call() {
    let doors = Doors::both("", "");
    let resident_kib = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", doors.site.agent().id())).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    let (before, whole) = (resident_kib(), Call::new(2, 2, "op").head().raw(&vec![0; 15 << 20]).end());
    let stalled = [(); 100].map(|()| {
        let mut client = doors.client();
        client.send(&whole[..90_000]);
        client
    });
    let mut client = doors.client();
    client.send(Call::new(2, 2, "small").head().end());
    let mut server = doors.server();
    assert_eq!((&*server.serve().operation, client.receive().status), ("small", 0));
    assert!(resident_kib() < before + (64 << 10), "{} KiB, from {before}", resident_kib());

    drop(stalled);
    client.send(Call::new(2, 4, "large").head().raw(&vec![7; 2 << 20]).end());
    let mut call = loop {
        // The door may have closed its first connection to the server for being idle.
        match server.0.peek(&mut [0]).unwrap() {
            0 => server = doors.server(),
            _ => break server.serve(),
        }
    };
    assert!(call.take(8, 2 << 20).iter().all(|byte| *byte == 7));
}

#[test]
fn pending_calls_are_limited_per_connection() {
    let doors = Doors::new("to = 'calls@away'", None);
    let calls: Vec<_> = (0..=1024).flat_map(|id| Call::new(2, id, "op").head().end()).collect();
    let refusal = doors.client().exchange(calls);
    assert_eq!((refusal.id, &*refusal.exception()), (1024, "TRANSIENT 0 NO"));
    doors.site.wait_for_count("outbox", 1024);
}

#[test]
fn full_queue_refuses_calls_and_blocks_oneways() {
    let doors = Doors::new("to = 'calls'\n[queue.calls]\nmax_messages = 1", None);
    let mut oneways = doors.client();
    for operation in ["first", "second", "third"] {
        oneways.send(Call { flags: 0, ..Call::new(2, 2, operation) }.head().end());
    }
    drop(oneways);
    doors.site.wait_for_ready("calls", 1);
    assert_eq!(doors.client().exchange(Call::new(2, 2, "op").head().end()).exception(), "TRANSIENT 0 NO");
    for operation in ["first", "second", "third"] {
        assert_eq!(doors.site.json("recv calls --json")["headers"]["giop.operation"], operation);
    }
}
