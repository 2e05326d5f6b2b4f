//! What the HTTP API does with clients that are broken, slow or many.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::{Mesh, PATIENCE, Web, noise, raw_exchange, wait_until};
use crate::http::served;

#[test]
fn what_is_malformed_or_too_large_gets_its_status_and_disturbs_no_other_connection() {
    let (site, api) = served("", "max_body = '2MiB'");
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
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{:.200?} drew {answer:?}", request);
    }
    // This client writes all of its body before it reads.
    api.post("/v1/send/q", vec![0; 32 << 20]).is(413);
    api.post("/v1/send/q?lines", "x\n".repeat(100_001)).problem(413, "100000 lines");
    site.wait_for_count("stored_bytes", 0);
    api.post("/v1/send/q", "whole").is(202);
    assert_eq!(bystander.next().unwrap()["body"], "whole");
}

#[test]
fn slow_clients_are_dropped_and_their_places_go_to_others() {
    let (site, api) = served("", "client_timeout = '1s'\nmax_connections = 2");
    let mut silent = [(); 2].map(|()| TcpStream::connect(api.address()).unwrap());
    silent[0].write_all(b"GET /healthz HT").unwrap();
    api.get("/healthz").is(200);
    for socket in &mut silent {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }

    let half =
        format!("{}Content-Length: 3000000\r\n\r\n{}", api.head("POST /v1/send/q"), "x".repeat(2_000_000));
    assert!(raw_exchange(api.address(), half).starts_with("HTTP/1.1 408"));
    site.wait_for_count("stored_bytes", 0);

    // Two that ask for more than their sockets hold, and never read.
    site.command("publish big --retain").stdin(noise(1, 12 << 20)).ok();
    let _deaf = [(); 2].map(|()| {
        let mut socket = TcpStream::connect(api.address()).unwrap();
        write!(socket, "{}\r\n", api.head("GET /v1/retained/big/body")).unwrap();
        socket
    });
    api.get("/healthz").is(200);
}

#[test]
fn a_client_that_hangs_up_takes_nothing_and_an_open_stream_does_not_hold_up_a_stop() {
    let (mut site, api) = served("", "");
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
fn an_agent_that_cannot_open_its_door_says_why() {
    let site = Mesh::new().found("hq");
    let api = site.serve_http("certificate_file = 'waypost.toml'\nkey_file = 'missing.pem'");
    site.command("agent").spawn().wait_to_say("holds no sound certificate");
    let _taken = TcpListener::bind(api.address()).unwrap();
    site.command("agent").spawn().wait_to_say(&format!("cannot listen on {} (TCP)", api.address()));

    let (site, api) = (Mesh::new().blank("weak"), Web::reserve());
    site.ok(&format!("init --site weak --listen {} --http {}", site.address(), api.address()));
    std::fs::write(site.dir.join("http.token"), "\n").unwrap();
    site.command("agent").spawn().wait_to_say("short enough to be guessed");
}
