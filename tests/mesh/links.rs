//! Tests which sites may link, and how links start and end.

use std::net::UdpSocket;
use std::time::Duration;

use futures_util::StreamExt;
use rustix::process::Signal;
use waypost_agent::driver::{Connected, Dialling, Disconnect, Network, greet};
use waypost_config::PeerConfig;
use waypost_routing::Epoch;

use crate::harness::{Mesh, Site, WAIT_LIMIT, wait_until, wait_until_steady, wait_within};

fn dial(from: &Site, to: &Site, cost: u32) {
    from.configure(&format!("[[peer]]\naddress = '{}'\ncost = {cost}", to.address()));
}

/// Counts the connections that the site has logged as ended. Closing a redundant connection is not logged.
fn ended_connections(site: &Site) -> usize {
    site.log().matches("has ended").count()
}

#[test]
fn site_of_another_mesh_is_rejected_and_both_log_it_once() {
    let mut hq = Mesh::new().found("hq");
    let mut stranger = Mesh::new().found("stranger");
    dial(&stranger, &hq, 1);
    hq.start();
    for start in 1..=3 {
        stranger.start();
        wait_until("the stranger is told", || stranger.log().matches("different meshes").count() == start);
        assert!(stranger.json("status --json")["peers"].as_array().unwrap().is_empty());
        stranger.stop();
    }
    assert!(hq.json("status --json")["peers"].as_array().unwrap().is_empty());
    assert_eq!(hq.log().matches("different meshes").count(), 1);
    assert!(!stranger.log().contains("\"hq\""));
}

#[test]
fn site_that_dials_itself_logs_an_error() {
    let mut hq = Mesh::new().found("hq");
    dial(&hq, &hq, 1);
    hq.start();
    hq.agent().wait_for_stderr("cannot be its own peer");
}

#[test]
fn site_added_to_a_running_mesh_gets_its_waiting_messages() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    hq.start();
    relay.start();
    hq.wait_for_path(&["relay"]);
    hq.ok("send inbox@shop welcome");

    let mut shop = mesh.join("shop", &[]);
    shop.wipe();
    shop.command(&format!("join --peer localhost:{}", relay.address().port())).arg(shop.invitation()).ok();
    shop.start();
    hq.wait_for_path(&["relay", "shop"]);
    assert_eq!(shop.ok("recv inbox"), "welcome");
}

#[test]
fn sites_that_dial_each_other_keep_one_link() {
    let mut mesh = Mesh::new();
    let mut a = mesh.found("a");
    let mut b = mesh.join("b", &[]);
    dial(&a, &b, 10);
    a.start();
    b.start();
    for round in 0..4 {
        let (up, killed) = if round % 2 == 0 { (&a, &mut b) } else { (&b, &mut a) };
        killed.kill();
        up.ok(&format!("send inbox@{} {round}", killed.name));
        killed.start();
        assert_eq!(killed.ok("recv inbox"), round.to_string());
        up.wait_for_count("outbox", 0);
    }

    // If the two sites kept replacing each other's connection, they would log several new links in this time.
    let logged = || (a.log().lines().count() + b.log().lines().count()) as u64;
    wait_until_steady("both logs are quiet", Duration::from_secs(3), 0, logged);
    assert!(a.live_path("b").is_some() && b.live_path("a").is_some());
    assert!(!(a.log() + &b.log()).contains("WARN"));
}

#[test]
fn leaf_does_not_relay() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut depot = mesh.join("depot", &[]);
    let mut till = mesh.blank("till");
    hq.command("invite till --leaf --out").arg(till.invitation()).ok();
    till.join();
    // The path through the till would be by far the cheapest.
    dial(&depot, &hq, 100);
    dial(&till, &hq, 1);
    dial(&till, &depot, 1);
    [&mut hq, &mut depot, &mut till].into_iter().for_each(Site::start);

    hq.wait_for_path(&["till"]);
    depot.wait_for_path(&["till"]);
    till.ok("send sales@depot one");
    assert_eq!(depot.ok("recv sales"), "one");
    depot.ok("send prices@till two");
    assert_eq!(till.ok("recv prices"), "two");
    hq.wait_for_path(&["depot"]);
    depot.wait_for_path(&["hq"]);
}

#[test]
fn silent_peer_is_detected_and_used_again_when_it_answers() {
    let [hq, relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    relay.agent().signal(Signal::STOP);
    shop.ok("send orders@hq crates");
    // The agents need eight seconds to notice. The rest is a margin for a busy machine.
    wait_within(Duration::from_secs(15), "both ends notice", || {
        [&hq, &shop].iter().all(|site| site.live_path("relay").is_none())
    });
    relay.agent().signal(Signal::CONT);
    assert_eq!(hq.ok("recv orders"), "crates");
}

#[test]
fn restarted_peer_is_used_again_before_any_timeout() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    hq.kill();
    hq.start();
    hq.wait_for_path(&["shop"]);
    assert!(!shop.log().contains("does not answer"));
}

#[test]
fn signal_stops_an_agent_cleanly_and_notifies_its_peers() {
    let [hq, mut relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    relay.stop();
    for told in [&hq, &shop] {
        told.agent().wait_for_stderr("the other end has stopped");
        wait_until("the link is down", || told.live_path("relay").is_none());
    }

    let agent = relay.command("agent").spawn();
    hq.wait_for_path(&["relay", "shop"]);
    agent.signal(Signal::INT);
    agent.wait().ok();
    assert!(!relay.dir.join("agent.sock").exists());
    assert!(!(hq.log() + &shop.log()).contains("does not answer"));
}

#[tokio::test]
async fn garbage_from_a_peer_closes_only_that_connection() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut shop, rogue) = (mesh.join("shop", &[]), mesh.join("rogue", &[]));
    hq.start();
    shop.start();
    hq.wait_for_path(&["shop"]);

    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    for first_byte in 0..=255 {
        socket.send_to(&[first_byte; 1200], hq.address()).unwrap();
    }

    let rogue = waypost_site::Site::open(&rogue.dir).unwrap();
    let network = Network::new(rogue.identity().keys());
    let (too_long, no_frame) = (&[0xff; 8], b"\0\0\0\x04\x01\xfa\xfa\xfa");
    let config: PeerConfig = serde_json::from_value(serde_json::json!({"address": hq.address()})).unwrap();
    let connect = async || network.connect(hq.address(), Dialling::default()).await.unwrap();
    let link_up = async || {
        let (connection, keys) = (connect().await, rogue.identity().keys());
        let link = greet(Connected::Quic(connection.clone()), keys, Epoch::from_bits(1), Some(&config)).await;
        (connection, link.unwrap())
    };
    let misbehave = async {
        for garbage in [too_long, no_frame] {
            let connection = connect().await;
            let mut stream = connection.open_bi().await.unwrap();
            stream.0.write_all(garbage).await.unwrap();
            let ending = Disconnect::from(connection.closed().await);
            assert!(ending.to_string().contains("protocol violation"), "in place of a hello: {ending}");

            let (connection, mut link) = link_up().await;
            link.send.write(vec![garbage.to_vec().into()]).await.unwrap();
            while let Some(Ok(_)) = link.frames.next().await {}
            let ending = Disconnect::from(connection.closed().await);
            assert!(ending.to_string().contains("protocol violation"), "after the hello: {ending}");
        }
        let (connection, _link) = link_up().await;
        connection.close(2_u32.into(), b"\x1b[2J\nERROR forged");
        connection.closed().await;
        // The wait is asynchronous because the runtime must keep running to send the closing packet.
        while !hq.log().contains("forged") {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(WAIT_LIMIT, misbehave).await.unwrap();

    assert!(hq.log().contains(r"\u{1b}[2J\nERROR forged") && !hq.log().contains('\x1b'));
    shop.ok("send orders@hq crates");
    assert_eq!(hq.ok("recv orders"), "crates");
    assert_eq!(ended_connections(&shop), 0);
}
