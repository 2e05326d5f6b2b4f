//! Tests who may use the broker, and what becomes of a client that breaks the protocol.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::device::*;
use crate::harness::{Mesh, WAIT_LIMIT, random_bytes};

fn with_password(name: &str, password: &str) -> Connect {
    Connect { username: Some(name.into()), password: Some(password.to_owned().into()), ..lasting("device") }
}

#[test]
fn mqtt_token_is_confined_to_its_patterns_and_cut_off_when_revoked() {
    let site = Mesh::single();
    let broker = Broker::with(&site, "");
    let token =
        site.ok("token create press --send Plant1/# --send dev/+/temp --recv orders.press.* --recv cmd/+");
    let refusal = |connect| broker.greet(connect).1.reason_code;
    assert_eq!(refusal(lasting("device")), ConnectAckReason::NotAuthorized);
    let wrong = [with_password("press", "guess"), with_password("other", &token)];
    assert_eq!(wrong.map(refusal), [ConnectAckReason::BadUserNameOrPassword; 2]);

    let mut press = broker.connect(with_password("press", &token));
    let answers =
        ["Plant1/Line 2", "Plant1.x/y", "waypost/x"].map(|topic| press.try_publish(message(topic, "x")));
    assert_eq!(answers.map(u8::from), [0, 0x87, 0x87]);
    let answers =
        ["orders/press/#", "orders/+/1", "#"].map(|filter| press.try_subscribe(filter, QoS::AtLeastOnce));
    assert_eq!(answers.map(u8::from), [1, 0x87, 0x87]);

    let answers =
        ["Plant1", "dev/1/temp", "dev/1/admin/temp", "$SYS/x"].map(|it| press.try_publish(message(it, "x")));
    assert_eq!(answers.map(u8::from), [0, 0, 0x87, 0]);
    let answers = ["cmd/+", "cmd/#", "cmd/a/b"].map(|filter| press.try_subscribe(filter, QoS::AtLeastOnce));
    assert_eq!(answers.map(u8::from), [1, 0x87, 0x87]);

    // Another token's client of the same id has a session of its own.
    let other = site.ok("token create other");
    assert!(!broker.greet(with_password("other", &other)).1.session_present);
    site.ok("token revoke press");
    assert_eq!(press.dismissal(), DisconnectReasonCode::NotAuthorized);
    assert_eq!(refusal(with_password("press", &token)), ConnectAckReason::BadUserNameOrPassword);
    site.wait_for_audit("refusal", "token press", "revoked");
    assert!(!site.log().contains(&token));
}

#[test]
fn bridge_with_overlapping_imports_is_refused() {
    let site = Mesh::new().blank("unused");
    let config = site.scratch("bridge.toml");
    std::fs::write(&config, "[[mqtt_bridge]]\nbroker = 'mqtt://127.0.0.1'\nimport = ['a/+/c', 'x', 'a/b/#']")
        .unwrap();
    site.command("check").arg(&config).fails(1, "\"a/+/c\" and \"a/b/#\" overlap");
}

#[test]
fn bridge_reports_a_refused_filter_and_imports_the_others() {
    let (plant, hq) = (Mesh::single(), Mesh::single());
    let broker = Broker::with(&plant, "anonymous = true\nrecv = ['open/#']");
    hq.ok("subscription add open.# --queue seen");
    hq.configure(&format!(
        "[[mqtt_bridge]]\nbroker = 'mqtt://{}'\nimport = ['secret/#', 'open/#']",
        broker.0.address()
    ));
    hq.ok("reload");
    hq.wait_for_problem("door-refused", "cannot import \"secret/#\"");
    plant.ok("publish open.door imported");
    assert_eq!(hq.ok("recv seen"), "imported");
}

#[test]
fn anonymous_clients_need_limits_beyond_loopback() {
    let site = Mesh::single();
    let config = site.scratch("open.toml");
    std::fs::write(&config, "[mqtt]\nlisten = '0.0.0.0:1883'\nanonymous = true").unwrap();
    site.command("check").arg(&config).fails(1, "add send and recv");

    let mut device = Broker::with(&site, "anonymous = true\nsend = ['sensors/#']").client("device");
    assert_eq!(
        ["sensors/a", "orders"].map(|topic| u8::from(device.try_publish(message(topic, "x")))),
        [0, 0x87]
    );
    assert_eq!(device.try_subscribe("sensors/#", QoS::AtMostOnce), SubscribeAckReason::NotAuthorized);
}

#[test]
fn bad_mqtt_packet_closes_only_its_own_connection() {
    let site = Mesh::single();
    let broker = Broker::with(&site, "anonymous = true\nmax_packet = '64KiB'");
    let mut bystander = broker.client("bystander").subscribed("t");
    for (bytes, reason) in [
        (&b"\x30\xff\xff\xff\x7f"[..], DisconnectReasonCode::PacketTooLarge),
        (b"\x30\x06\0\x03a/+\0", DisconnectReasonCode::TopicNameInvalid),
        (b"\x30\x05\0\x02\xff\xfe\0", DisconnectReasonCode::MalformedPacket),
        (b"\x30\x06\0\0\x03\x23\0\x09", DisconnectReasonCode::ProtocolError),
        (b"\x82\x09\0\x01\0\0\x03#/a\0", DisconnectReasonCode::TopicFilterInvalid),
        (b"\x00\x00", DisconnectReasonCode::MalformedPacket),
    ] {
        let mut device = broker.client("bad");
        device.socket.write_all(bytes).unwrap();
        assert_eq!(device.dismissal(), reason);
    }
    for seed in 0..200 {
        let mut socket = if seed % 2 == 0 {
            broker.client("noise").socket
        } else {
            TcpStream::connect(broker.address()).unwrap()
        };
        let _ = socket.write_all(&random_bytes(seed, 300));
    }
    assert_eq!(
        broker.client("long").try_publish(message(&"a".repeat(2000), "x")),
        PublishAckReason::TopicNameInvalid
    );
    site.ok("publish t x");
    assert_eq!((&*bystander.text(), site.problems("door-failed").len()), ("t=x", 0));
}

#[test]
fn client_of_mqtt_3_is_disconnected_instead_of_being_told_that_a_refused_message_is_stored() {
    let site = Mesh::single();
    let broker = Broker::with(&site, "anonymous = true\nsend = ['a']");
    let answer = |bytes: &[u8]| {
        let (mut socket, mut answer) = (TcpStream::connect(broker.address()).unwrap(), Vec::new());
        socket.set_read_timeout(Some(WAIT_LIMIT)).and(socket.write_all(bytes)).unwrap();
        socket.read_to_end(&mut answer).map(|_| answer).unwrap()
    };
    let packets = b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01c\x32\x05\0\x01a\0\x01\x32\x05\0\x01b\0\x02\x32\x05\0\x01a\0\x03";
    site.ok("subscription add a --queue seen");
    assert_eq!(answer(packets), b"\x20\x02\0\0\x40\x02\0\x01");
    assert_eq!(site.ready("seen"), 1);
    assert_eq!(answer(b"\x10\x0d\0\x04MQTT\x09\x02\0\0\0\x01c"), b"\x20\x02\0\x01");
    assert_eq!(answer(b"\x10\x0c\0\x04MQTT\x04\0\0\0\0\0"), b"\x20\x02\0\x02");
}

#[test]
fn foreign_web_page_cannot_connect_anonymously() {
    let site = Mesh::single();
    let broker = Broker::with(&site, "anonymous = true\nallow_origins = ['https://panel.example']");
    let return_code = |origin: &str| {
        let mut socket = TcpStream::connect(broker.address()).unwrap();
        let head = "GET /mqtt HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
                    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nHost: rebound.example";
        write!(socket, "{head}\r\nOrigin: {origin}\r\n\r\n").unwrap();
        let mut read = Vec::new();
        while !read.ends_with(b"\r\n\r\n") {
            read.push(0);
            socket.read_exact(read.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        socket.write_all(b"\x82\x8f\0\0\0\0\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01c").unwrap();
        let mut frame = [0; 6];
        socket.read_exact(&mut frame).map(|()| frame[5]).unwrap()
    };
    assert_eq!(
        ["https://panel.example", "https://evil.example", "http://rebound.example"].map(return_code),
        [0, 5, 5]
    );
}
