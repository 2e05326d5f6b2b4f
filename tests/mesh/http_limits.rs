//! Tests how the HTTP API treats clients that are broken, slow or too many.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::{Mesh, WAIT_LIMIT, Web, random_bytes, raw_exchange, wait_until};
use crate::http::site_with_api;

#[test]
fn malformed_or_oversized_request_affects_no_other_connection() {
    let (site, api) = site_with_api("", "max_body = '2MiB'");
    let mut bystander = api.events("/v1/queues/q/follow");
    let send = api.head("POST /v1/send/q");
    let chunks = format!("10000\r\n{}\r\n", "x".repeat(1 << 16)).repeat(33);
    for (request, status) in [
        ("\0\u{1}\u{2} nonsense\r\n\r\n".to_owned(), 400),
        (format!("{send}Content-Length: -1\r\n\r\n"), 400),
        (format!("{send}Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx"), 400),
        (format!("{send}Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\nzz\r\n"), 400),
        (format!("{send}X: {}", "x".repeat(64 << 10)), 431),
        (format!("{send}{}\r\n", "X: y\r\n".repeat(101)), 431),
        (format!("{send}Content-Length: 99999999999999\r\n\r\n"), 413),
        (format!("{send}Transfer-Encoding: chunked\r\n\r\n{}", &chunks[..chunks.len() - 65_000]), 413),
    ] {
        let answer = raw_exchange(api.address(), &request);
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{:.200?} was answered with {answer:?}",
            request
        );
    }
    // This client writes its whole body before it reads the response, and must still get the 413.
    api.post("/v1/send/q", vec![0; 32 << 20]).is(413);
    api.post("/v1/send/q?lines", "x\n".repeat(100_001)).problem(413, "100000 lines");
    site.wait_for_count("stored_bytes", 0);
    api.post("/v1/send/q", "whole").is(202);
    assert_eq!(bystander.next().unwrap()["body"], "whole");
}

#[test]
fn slow_clients_are_disconnected_to_admit_others() {
    let (site, api) = site_with_api("", "client_timeout = '1s'\nmax_connections = 2");
    let mut silent = [(); 2].map(|()| TcpStream::connect(api.address()).unwrap());
    silent[0].write_all(b"GET /healthz HT").unwrap();
    api.get("/healthz").is(200);
    for socket in &mut silent {
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }

    let half =
        format!("{}Content-Length: 3000000\r\n\r\n{}", api.head("POST /v1/send/q"), "x".repeat(2_000_000));
    assert!(raw_exchange(api.address(), half).starts_with("HTTP/1.1 408"));
    site.wait_for_count("stored_bytes", 0);

    // Two clients request more than their socket buffers hold, and never read the response.
    site.command("publish big --retain").stdin(random_bytes(1, 12 << 20)).ok();
    let _non_readers = [(); 2].map(|()| {
        let mut socket = TcpStream::connect(api.address()).unwrap();
        write!(socket, "{}\r\n", api.head("GET /v1/retained/big/body")).unwrap();
        socket
    });
    api.get("/healthz").is(200);
}

#[test]
fn disconnect_withdraws_a_poll_and_open_stream_does_not_delay_a_stop() {
    let (mut site, api) = site_with_api("", "");
    let mut poll = TcpStream::connect(api.address()).unwrap();
    write!(poll, "{}\r\n", api.head("POST /v1/queues/_mine/receive?timeout=1h")).unwrap();
    wait_until("the poll has made its queue", || site.ok("queue list").contains("_mine"));
    drop(poll);
    wait_until("the poll is withdrawn", || !site.ok("queue list").contains("_mine"));

    let mut events = api.events("/v1/queues/q/follow");
    site.stop();
    assert_eq!(events.next(), None);
}

#[test]
fn agent_logs_why_the_api_cannot_open() {
    let site = Mesh::new().found("hq");
    let api = site.serve_http("certificate_file = 'waypost.toml'\nkey_file = 'missing.pem'");
    site.command("agent").spawn().wait_for_stderr("holds no valid certificate");
    let _taken = TcpListener::bind(api.address()).unwrap();
    site.command("agent").spawn().wait_for_stderr(&format!("cannot listen on {} (TCP)", api.address()));

    let (site, api) = (Mesh::new().blank("weak"), Web::reserve());
    site.ok(&format!("init --site weak --listen {} --http {}", site.address(), api.address()));
    std::fs::write(site.dir.join("http.token"), "\n").unwrap();
    site.command("agent").spawn().wait_for_stderr("short enough to be guessed");
}
