//! Tests that a door or a port that cannot open does not stop the site, and that each door has its own thread.

use std::fs;
use std::net::{TcpListener, UdpSocket};

use crate::harness::{Mesh, WebServer};

#[test]
fn site_whose_port_is_in_use_works_and_listens_once_it_is_free() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[&hq]);
    let mut shop = mesh.join("shop", &[&relay]);
    let taken = (UdpSocket::bind(relay.address()).unwrap(), TcpListener::bind(relay.address()).unwrap());
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(|site| site.start());
    relay.wait_for_problem("cannot-listen", &relay.address().to_string());
    relay.ok("send orders@hq first");
    assert_eq!(hq.ok("recv orders"), "first");

    drop(taken);
    shop.wait_for_path(&["relay", "hq"]);
    relay.wait_for_no_problem("cannot-listen");
}

#[test]
fn doors_that_fail_to_open_are_reported_and_retried() {
    let (mut site, server) = (Mesh::new().found("hq"), WebServer::reserve());
    let api = site.serve_http("");
    site.configure(&format!(
        "[[webhook]]\nqueue = 'q'\nurl = 'http://{}'\nsecret_file = 'later'",
        server.address()
    ));
    let taken = TcpListener::bind(api.address()).unwrap();
    server.start(|_| Some(("200 OK", Vec::new())));
    site.start();
    site.wait_for_problem("door-closed", "the HTTP API cannot open: cannot listen");
    site.wait_for_problem("door-closed", "the webhook of \"q\" cannot open: cannot read");
    site.ok("send q kept");
    // The failing doors are unchanged in the new config, so they do not make the reload fail.
    site.configure("[queue.other]");
    site.ok("reload");

    drop(taken);
    fs::write(site.dir.join("later"), "a secret that is long enough").unwrap();
    site.wait_for_no_problem("door-closed");
    api.get("/healthz").is(200);
    assert_eq!(server.wait_for(1)[0].text(), "kept");
}

#[test]
fn each_door_has_its_own_thread() {
    let mut site = Mesh::new().found("hq");
    site.configure(
        "[[trigger]]\nqueue = 'a'\ncommand = ['cat']\n[[trigger]]\nqueue = 'b'\ncommand = ['cat']",
    );
    site.start();
    assert_eq!([site.ok("call a 1"), site.ok("call b 2")], ["1", "2"]);
    let threads = fs::read_dir(format!("/proc/{}/task", site.agent().id())).unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    assert!(names.filter(|name| name == "door\n").count() >= 2);
}
