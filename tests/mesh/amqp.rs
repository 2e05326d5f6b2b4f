//! Tests what becomes of an AMQP client that breaks the protocol. `amqp_peers.rs` has the tests with real clients.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::harness::{Mesh, Port, WAIT_LIMIT, random_bytes};

const HEADER: &[u8] = b"AMQP\0\x01\0\0";

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), &[2, 0, 0, 0], body].concat()
}

/// Sends some bytes, and returns all that the broker answers.
fn exchange(port: &Port, bytes: &[u8]) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(port.address()).unwrap(), Vec::new());
    socket
        .set_read_timeout(Some(WAIT_LIMIT))
        .and(socket.write_all(bytes))
        .and(socket.shutdown(Shutdown::Write))
        .unwrap();
    socket.read_to_end(&mut answer).unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
fn bad_amqp_frame_is_answered_with_its_error_and_closes_only_its_connection() {
    let (site, port) = (Mesh::single(), Port::reserve());
    site.configure(&format!("[amqp]\nlisten = '{}'\nanonymous = true", port.address()));
    site.ok("reload");
    let open = [HEADER, &frame(b"\0\x53\x10\xc0\x04\x01\xa1\x01c")].concat();
    let begin = frame(b"\0\x53\x11\xc0\x07\x04\x40\x43\x52\x09\x52\x09");
    let transfer = frame(b"\0\x53\x14\xc0\x07\x04\x43\x43\xa0\x01t\x43\0\x53\x77\xa1\x02hi");
    let nested = [b"\0\x44".repeat(30_000), vec![0x40]].concat();
    for (bytes, condition) in [
        (b"\xff\xff\xff\xff\x02\0\0\0".to_vec(), "amqp:connection:framing-error"),
        (frame(&nested), "amqp:decode-error"),
        (frame(b"\0\x53\x11\xd0\0\0\0\x04\xff\xff\xff\xff"), "amqp:decode-error"),
        (transfer.clone(), "amqp:illegal-state"),
        ([&begin[..], &transfer].concat(), "amqp:session:unattached-handle"),
        ([&begin[..], &begin].concat(), "amqp:connection:framing-error"),
    ] {
        assert!(exchange(&port, &[&open[..], &bytes].concat()).contains(condition), "{condition}");
    }
    assert_eq!(exchange(&port, b"AMQP\0\0\x09\x01"), "AMQP\x03\x01\0\0");
    (0..100).for_each(|seed| {
        drop(exchange(&port, &[&open[..], &begin, &frame(&random_bytes(seed, 200))].concat()))
    });

    let attach = frame(
        b"\0\x53\x12\xc0\x15\x0a\xa1\x01l\x43\x42\x40\x40\x40\0\x53\x29\xc0\x04\x01\xa1\x01q\x40\x40\x43",
    );
    exchange(&port, &[open, begin, attach, transfer].concat());
    assert_eq!((&*site.ok("recv q"), site.problems("door-failed").len()), ("hi", 0));
}

#[test]
fn anonymous_amqp_clients_need_limits_beyond_loopback() {
    let site = Mesh::new().blank("unused");
    let config = site.scratch("open.toml");
    std::fs::write(&config, "[amqp]\nlisten = '0.0.0.0:5672'\nanonymous = true").unwrap();
    site.command("check").arg(&config).fails(1, "add send and recv");
}
