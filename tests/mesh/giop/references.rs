//! Tests `waypost ior`, the tickets that it can put in a reference, and the `[[giop]]` config.

use super::wire::{Call, Cdr, Doors, profile, reply};
use crate::harness::{Mesh, waypost};

/// Extracts the object key from the output of `waypost ior key --ticket`.
fn ticketed_key(ior: &str) -> Vec<u8> {
    let bytes = hex::decode(ior.strip_prefix("IOR:").unwrap()).unwrap();
    let start = bytes.windows(8).position(|window| window == b"waypost:").unwrap();
    bytes[start..start + 35].to_vec()
}

#[test]
fn ticket_calls_each_operation_only_once() {
    let mut doors = Doors::both("", "");
    let key = ticketed_key(&doors.site.ok("ior key --ticket"));
    let call = |key: &[u8], id, operation| {
        Call { key: key.into(), ..Call::new(1, id, operation) }.head().long_long(id.into()).end()
    };
    let [mut first, mut second] = [doors.client(), doors.client()];
    first.send(call(&key, 2, "pay"));
    let mut server = doors.server();
    let mut received = server.receive();
    assert_eq!((received.long_long(), &*received.key), (2, &b"key"[..]));
    second.send(call(&key, 4, "pay"));
    server.send(reply(1, received.id, 0).long_long(42).end());
    assert_eq!((first.receive().long_long(), second.receive().id), (42, 4));

    doors.site.crash();
    let mut later = doors.client();
    assert_eq!(later.exchange(call(&key, 6, "pay")).long_long(), 42);
    later.send(call(&key, 8, "ship"));
    let mut server = doors.server();
    assert_eq!((&*server.serve().operation, later.receive().id), ("ship", 8));
    later.send(call(&ticketed_key(&doors.site.ok("ior key --ticket")), 10, "pay"));
    assert_eq!((server.serve().long_long(), later.receive().id), (10, 10));

    doors.site.ok("replies forget --all");
    assert_eq!(later.exchange(call(&key, 12, "pay")).exception(), "TIMEOUT 3 MAYBE");
    let from_1970 = [&key[..8], &[0; 8], &key[16..]].concat();
    assert_eq!(later.exchange(call(&from_1970, 14, "pay")).exception(), "INV_OBJREF 0 MAYBE");
}

#[test]
fn ior_finds_the_door_or_says_what_is_missing() {
    let site = Mesh::new().found("hq");
    site.command("ior key").fails(1, "no [[giop]] table");
    site.configure("[[giop]]\nlisten = 'a.example:1'\nto = 'a@b'\ntype_ids = ['IDL:A:1.0']");
    site.configure("[[giop]]\nlisten = '0.0.0.0:2'\nto = 'b@b'\ntype_ids = ['IDL:B:1.0']");
    let ior = |type_id| {
        let sets = Cdr::encapsulation().list(&[(1, Cdr(b"sets".into())), (3, Cdr(b"elsewhere".into()))]);
        let ior = Cdr::encapsulation().string(type_id).list(&[(1, sets), (0, profile("server", 9, b"key"))]);
        format!("IOR:{}", hex::encode(ior.0))
    };
    let proxy = site.command("ior -").stdin(ior("IDL:A:1.0") + "\n").ok();
    let has = |ior: &str, text: &str| ior.contains(&hex::encode(text));
    assert_eq!(
        ["a.example", "key", "sets", "server", "elsewhere"].map(|text| has(&proxy, text)),
        [true, true, true, false, false]
    );
    assert!(has(&waypost("ior corbaloc::1.1@x:1/a%2fb --door [::1]:7").ok(), "a/b"));

    site.command("ior").arg(ior("IDL:B:1.0")).fails(2, "say with --door");
    site.command("ior key").fails(2, "choose with --door");
    for wrong in ["IOR:0", "IOR:00000000", "corbaloc::x:1", "corbaloc::1.3@x/k", "corbaname::x#y"] {
        site.command("ior").arg(wrong).fails(2, "give an IOR");
    }
}

#[test]
fn invalid_giop_table_is_explained() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (keys, fragment) in [
        ("listen = 'a:1'", "one end"),
        ("listen = 'a:1'\nto = 'a@b'\nworkers = 2", "one end"),
        ("queue = 'a'\nserver = 'a:1'\nttl = '1h'", "one end"),
        ("queue = 'a'\nserver = 'a:1'\ntype_ids = ['x']", "client's site"),
        ("queue = 'a'\nserver = 'a:1'\nforward_hosts = ['b:2']", "no port"),
        ("queue = 'a'\nserver = 'a:1'\nmax_body = '2GiB'", "at most 1GiB"),
        ("listen = 'a:1'\nto = 'a@all'", "one reply"),
        ("listen = 'a:1'\nto = 'a'\nvia = ['b']", "takes no route"),
        ("listen = 'a:1'\nto = 'a@b'\navoid = ['b']", "told to avoid"),
        ("listen = 'a:1'\nto = 'a@b'\ntype_id = []", "type_ids"),
    ] {
        std::fs::write(&file, format!("[[giop]]\n{keys}")).unwrap();
        waypost("check").arg(file.path()).fails(1, fragment);
    }
}
